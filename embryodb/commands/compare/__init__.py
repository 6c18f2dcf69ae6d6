"""The `compare` command, the rows of its tables, and its report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.compare.reading import Reader, column_of, control_value, require_column
from embryodb.comparison.differences import Contrast, MeanTree, Tests
from embryodb.comparison.linear_model import Design
from embryodb.comparison.parameters import FATE_EVIDENCE, SIGNIFICANT
from embryodb.core.arrays import Flags
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.options import several
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.core.statistics import mean
from embryodb.core.text import aligned, counted, printable
from embryodb.spec import Key, arrow_schema
from embryodb.spec.tables.comparison import TABLES
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, lineage_keys, read_specimen

BATCH = "batch"  # the column that is allowed for without being asked
NOTABLE_PACE = 0.01  # log2


def table_of(table: str, labels: dict[str, object], columns: dict[str, object], count: int) -> pa.Table:
    """With `labels` the same in every row, and NaN as null."""
    schema = arrow_schema(table)
    arrays = [
        pa.repeat(pa.scalar(labels[field.name], field.type), count)
        if field.name in labels
        else pa.array(columns[field.name], field.type, from_pandas=True)
        for field in schema
    ]
    return pa.table(arrays, names=schema.names)


def difference_rows(labels: dict[str, object], tests: Tests, treated: Flags) -> tuple[pa.Table, pa.Table]:
    """Of `differences` and `difference_values`."""
    assert tests.q is not None
    known = np.isfinite(tests.values)
    kept = np.isfinite(tests.effect) & known[treated].any(axis=0) & known[~treated].any(axis=0)
    values, count = tests.values[:, kept], int(kept.sum())
    labels = labels | {"level": tests.level, "measure": tests.measure, "gene": tests.gene}
    columns: dict[str, object] = {
        "name": tests.names[kept],
        "n": known[treated].sum(axis=0)[kept],
        "n_control": known[~treated].sum(axis=0)[kept],
        "mean": mean(values[treated]),
        "mean_control": mean(values[~treated]),
        "effect": tests.effect[kept],
        "ci_low": tests.low[kept],
        "ci_high": tests.high[kept],
        "p": tests.p[kept],
        "q": tests.q[kept],
        "by_embryo": pa.ListArray.from_arrays(
            np.arange(count + 1) * len(values), pa.array(values.T.ravel(), from_pandas=True)
        ),
    }
    return table_of("differences", labels, columns, count), table_of(
        "difference_values", labels, columns, count
    )


def fate_rows(labels: dict[str, object], contrast: Contrast) -> pa.Table:
    changes = contrast.fate_changes()
    columns: dict[str, object] = {
        key: [getattr(change, key) for change in changes] for key in ("name", "resembles", "probability")
    }
    columns |= {
        f"{kind}_evidence": [change.evidence.get(kind) for change in changes] for kind in FATE_EVIDENCE
    }
    return table_of("fate_changes", labels, columns, len(changes))


def tree_rows(labels: dict[str, object], contrast: Contrast, tree: MeanTree) -> pa.Table:
    cohort, shown = contrast.cohort, tree.shown
    mothers = np.array([cohort.names[one] if one >= 0 and shown[one] else None for one in cohort.parent])
    columns = {"name": cohort.names, "mother": mothers, "birth_time": tree.birth, "end_time": tree.end}
    columns |= {"dies": tree.died, **dict(zip("xyz", tree.position.T, strict=True))}
    return table_of(
        "compared_cells", labels, {key: one[shown] for key, one in columns.items()}, int(shown.sum())
    )


LEVELS = ("embryo", "clade", "cell")
LIKELY = 0.5  # the probability from which a fate change is printed
MOST_FATES = 6


@dataclass(frozen=True)
class Compared(Report):
    """The stored rows of a comparison. `table` is `differences`."""

    comparisons: pa.Table
    differences: pa.Table
    fate_changes: pa.Table

    def records(self) -> Iterable[Record]:
        return list(self.differences.to_pylist())

    def __str__(self) -> str:
        designs = self.comparisons.to_pylist()
        name = designs[0]["comparison"].replace("'", "''")
        query = f"FROM differences WHERE comparison = '{name}' AND q < {SIGNIFICANT} ORDER BY p"
        return "\n\n".join([*map(self._condition, designs), f"See them with: {printable(query)}"])

    def _condition(self, design: dict[str, Any]) -> str:
        own = pc.field("condition") == design["condition"]
        rows: dict[str, dict[str, list[dict[str, Any]]]] = {}
        for row in self.differences.filter(own).to_pylist():
            measure = row["measure"] + f" of {row['gene']}" * bool(row["gene"])
            rows.setdefault(measure, {level: [] for level in LEVELS})[row["level"]].append(row)
        lines = [
            printable(
                f"{design['condition']} ({counted(len(design['specimens']), 'embryo')}) against "
                f"{design['control']} ({len(design['controls'])}): tests with q < {SIGNIFICANT}"
            ),
            aligned(
                ["measure", *LEVELS, "strongest (effect)"],
                [
                    [measure, *map(_share, tests.values()), _strongest(tests)]
                    for measure, tests in rows.items()
                ],
            ),
        ]
        fates = self.fate_changes.filter(own & (pc.field("probability") >= LIKELY)).to_pylist()
        if fates:
            words = (
                f"{one['name']} resembles {one['resembles']} ({one['probability']:.2f})" for one in fates
            )
            lines.append(printable(f"Fate changes: {listing(words, MOST_FATES)}."))
        return "\n".join([*lines, *([printable(design["note"])] if design["note"] else [])])


def _significant(tests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in tests if row["q"] is not None and row["q"] < SIGNIFICANT]


def _share(tests: list[dict[str, Any]]) -> str:
    return f"{len(_significant(tests))} of {len(tests)}" if tests else ""


def _strongest(tests: dict[str, list[dict[str, Any]]]) -> str:
    """The findings whose intervals lie furthest from no effect. The least p often belongs to a tiny one."""
    found = next(filter(None, (_significant(tests[level]) for level in ("cell", "clade", "embryo"))), [])
    found = sorted(found, key=lambda row: (-max(row["ci_low"], -row["ci_high"]), row["p"]))
    return ", ".join(f"{row['name']} ({row['effect']:+.2f})" for row in found[:3])


def compare(
    atlas: AtlasLike,
    *,
    by: str,
    control: str,
    on: str | None = None,
    name: str | None = None,
    batch: str | None = None,
    gene: str | Sequence[str] = (),
    cell_type: str | Sequence[str] = (),
) -> Compared:
    """Test what differs between each condition and a control: in embryos, clades and cells.

    Pace, cycle lengths, positions, division axes, presence and genes' levels go to the table `differences`, and
    clones that have taken on another's fate to `fate_changes`. One embryo of a condition is enough.

    Args:
        by: The column of `specimens` that holds the conditions. Specimens with no value in it are left out.
        control: The value that marks the controls.
        on: Identify cells by their matches in this specimen, from `pool` or `register`, and not by their names.
        name: Of the comparison, which replaces an earlier one of that name. By default the column's.
        batch: A column within whose values embryos are compared. By default `batch`, if there is one.
        gene: Test only these genes. By default all that both groups have.
        cell_type: A feature that sorts the cells of fixed embryos into types, which are counted. By default
            every text feature with a few values.
    """
    options = {"by": by, "control": control, "on": on, "name": name, "batch": batch}
    with transaction(
        atlas, "compare", options | {"gene": several(gene), "cell_type": several(cell_type)}
    ) as run:
        snapshot = run.snapshot
        every = [read_specimen(snapshot, one) for one in sorted(snapshot.specimens) if one != on]
        specimens = {one.specimen: one for one in every if one.kind != "canonical"}
        by, conditions = require_column(list(specimens.values()), by)
        control, name = control_value(control, by, list(conditions.values())), by if name is None else name
        if not name.strip() or not name.isprintable():
            raise EmbryoDBError(f"{name!r} cannot name a comparison. Use printable characters.")
        grouped = [specimens[one] for one in conditions]
        batch, batches = require_column(grouped, batch) if batch else column_of(grouped, BATCH) or (None, {})
        if batch == by and not options["batch"]:
            batch, batches = None, {}
        reader = Reader(snapshot, on and snapshot.require(on), _genes(snapshot, gene), several(cell_type))
        groups, unmatched = _groups(snapshot, grouped, conditions, control, reader.on)
        compared = [one for group in groups.values() for one in group]
        embryos = {one.specimen: reader.read(one) for one in progress(compared, "Reading embryos")}
        if cell_type and not any(len(embryo.census.counts) > 1 for embryo in embryos.values()):
            raise EmbryoDBError(
                f"No fixed specimen has the feature {listing(several(cell_type))}. See `features`."
            )

        tables, controls = defaultdict(list), groups.pop(control)
        for condition, group in progress(groups.items(), "Comparing conditions"):
            members = [*group, *controls]
            labels: dict[str, object] = {"comparison": name, "condition": condition}
            strata = [f"{one.kind} {batches.get(one.specimen, '')}" for one in members]
            design = Design(np.arange(len(members)) < len(group), np.unique(strata, return_inverse=True)[1])
            measured = [embryos[one.specimen] for one in members]
            contrast = Contrast(
                measured, design, reader.mother_of, staged=not reader.lent_names, space=reader.space
            )
            for table, rows in _results(labels, contrast, members, reader):
                tables[table].append(rows)
            row = {
                "control": control,
                "grouped_by": by,
                "batch": batch,
                "matched_to": reader.on,
                "specimens": [one.specimen for one in group],
                "controls": [one.specimen for one in controls],
                "confounded": bool(contrast.confounded),
                "note": " ".join(_notes(contrast, members, batch, unmatched[condition] + unmatched[control]))
                or None,
            }
            tables["comparisons"].append(table_of("comparisons", labels | row, {}, 1))
        if not any(map(len, tables["differences"])):
            raise EmbryoDBError(
                f"Nothing was measured in both {control!r} and another {by}. Are they tracked?"
            )

        inputs = [key for one in embryos for key in reader.inputs(one)]
        inputs += [*lineage_keys(reader.on), Key("cell_names", reader.on)] if reader.on else []
        stored = {}
        for one in TABLES:  # the first lists the inputs, and the rest go when it goes
            stored[one.name] = pa.concat_tables(tables[one.name] or [arrow_schema(one.name).empty_table()])
            run.put(one.name, stored[one.name], name=name, inputs=inputs)
            inputs = [Key(TABLES[0].name, name=name)]
    return Compared(stored["comparisons"], stored["differences"], stored["fate_changes"])


def _genes(snapshot: Snapshot, asked: str | Sequence[str]) -> list[str]:
    found = {gene: snapshot.gene(gene) for gene in several(asked)}
    if missing := [gene for gene, spelling in found.items() if spelling not in snapshot.genes]:
        raise EmbryoDBError(
            f"No specimen has {listing(missing)}. The genes are: {listing(snapshot.genes, 20) or 'none'}."
        )
    return list(map(str, found.values()))


def _groups(
    snapshot: Snapshot,
    specimens: Sequence[Specimen],
    conditions: dict[str, str],
    control: str,
    on: str | None,
) -> tuple[dict[str, list[Specimen]], dict[str, list[str]]]:
    """The specimens of each condition, and the names of those that are left out for having no matches."""
    groups: dict[str, list[Specimen]] = {condition: [] for condition in sorted(set(conditions.values()))}
    unmatched = defaultdict(list)
    for one in specimens:
        if not snapshot.parts("cells", one.specimen):
            raise EmbryoDBError(f"{one.specimen} has no nuclei yet. Run `embryodb segment`.")
        if on and not snapshot.row_count("matches", one.specimen, target=on):
            unmatched[conditions[one.specimen]].append(one.specimen)
        else:
            groups[conditions[one.specimen]].append(one)
    if empty := [condition for condition, group in groups.items() if not group]:
        raise EmbryoDBError(
            f"No specimen of {listing(empty)} has matches in {on}. Run `embryodb pool --compare` or "
            "`embryodb register` on them, or leave out --on to go by names."
        )
    return groups, unmatched


def _results(
    labels: dict[str, object], contrast: Contrast, members: Sequence[Specimen], reader: Reader
) -> Iterator[tuple[str, pa.Table]]:
    for tests in contrast.differences():
        if tests.measure != "pace" or len(_clocks(members)) == 1:
            yield from zip(
                ("differences", "difference_values"),
                difference_rows(labels, tests, contrast.treated),
                strict=True,
            )
    if contrast.identified:
        yield "fate_changes", fate_rows(labels, contrast)
        for is_control, group in ((False, contrast.treated), (True, ~contrast.treated)):
            tree = contrast.mean_tree(group)
            if reader.target and not _clocks(members):
                tree = _on_target(tree, contrast, reader)
            yield "compared_cells", tree_rows(labels | {"is_control": is_control}, contrast, tree)


def _on_target(tree: MeanTree, contrast: Contrast, reader: Reader) -> MeanTree:
    """Stains have no times, so they take the target's."""
    assert reader.target
    number = {name: cell for cell, name in enumerate(reader.target_names)}
    cells = np.array([number.get(name, -1) for name in contrast.cohort.names])
    birth, end = reader.target.lifetimes
    return replace(tree, shown=cells >= 0, birth=birth[cells], end=end[cells])


def _clocks(members: Sequence[Specimen]) -> set[bool]:
    """Whether the movies' times are minutes."""
    return {one.time_calibrated for one in members if one.kind == "live"}


def _notes(
    contrast: Contrast, members: Sequence[Specimen], batch: str | None, unmatched: list[str]
) -> Iterator[str]:
    if contrast.confounded:
        shared = (
            batch
            if len({one.kind for one in members}) == 1
            else f"{batch + ' and ' if batch else ''}kind of specimen"
        )
        yield (
            f"Condition is confounded with {shared} for {listing(contrast.confounded, 6)}: no batch has both groups, "
            "so a difference may be one between batches."
        )
    if alone := [one.specimen for one, paired in zip(members, contrast.paired, strict=True) if not paired]:
        yield f"Without the other group in their batch, these count in n but not in effects: {listing(alone)}."
    if len(members) < 3:
        yield "One embryo against one gives effects, but no p-values."
    if len(clocks := _clocks(members)) > 1:
        yield "Pace is not compared, as only some movies have times in minutes."
    elif clocks == {False}:
        yield "Times count frames, so pace assumes that all movies have one frame interval."
    if contrast.identified and abs(contrast.timing.staged_pace[0]) > NOTABLE_PACE:
        yield "The pace differs between stages. Only the part that all of them share is taken out of cycle lengths."
    if np.isfinite(contrast.cohort.position).any() and not all(one.space_calibrated for one in members):
        yield "Not all positions are in micrometres, so distances and angles are not true: see `annotate --voxel-size`."
    if not contrast.identified:
        yield "The groups share no named cell, so only whole embryos are compared. --on identifies cells by matches."
    elif nameless := [
        one.specimen for one, embryo in zip(members, contrast.embryos, strict=True) if not len(embryo.names)
    ]:
        yield f"No cell of {listing(nameless)} is identified."
    for one, embryo in zip(members, contrast.embryos, strict=True):
        if embryo.repeated and one.kind == "live":
            yield f"{one.specimen} has several cells named {listing(embryo.repeated)}, which are left out."
    if unmatched:
        yield f"Left out for having no matches: {listing(unmatched)}."
