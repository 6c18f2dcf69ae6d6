"""The `references` command, and references into and out of an atlas."""

import textwrap
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import several
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.formats import reference as files
from embryodb.formats.files import checked, reading
from embryodb.formats.reference import EXPRESSION, HELD, Card, Reference, Statement
from embryodb.measure.cells import estimate_contacts
from embryodb.query.session import Session
from embryodb.spec import Key
from embryodb.store.annotations import resolve_annotations
from embryodb.store.curation import resolve_names
from embryodb.store.genes import LEVELS, STATES
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, read_lineage, read_specimen, write_specimen
from embryodb.store.transaction import Transaction
from embryodb.store.validation import broken_rules

if TYPE_CHECKING:
    from embryodb.registration.summary import Member

CARDS, ARRAYS = "reference_cards", "reference_arrays"
WIDTH = 110  # of a card's lines

# What a reference gives up to be small. tests/references shows that it names cells as its pool does.
MOST_FACTORS = 64  # of the members' covariance
POSITION_STEPS = 1024  # at least, in the positions' standard deviation
FACTOR_STEPS = 4  # at least, in the root mean square of the factors
BITS = 7  # of the mantissa of other measurements
CONTACT_STEP = 0.25  # cell cycles between the frames whose contacts are kept
CONTACT_EMBRYOS = 16  # that are looked at in each
RAREST_CONTACT = 0.1  # share of them


@dataclass(frozen=True)
class References(Report):
    cards: dict[str, Card]

    def records(self) -> list[Record]:
        return [{"reference": name, **card.model_dump()} for name, card in self.cards.items()]

    def __str__(self) -> str:
        return "\n\n".join("\n".join(_lines(name, card)) for name, card in self.cards.items())


def references(*which: str | Sequence[str]) -> References:
    """List the built-in references, with their stages, sources, terms and accuracy.

    Args:
        which: Names of built-in references, or paths or URLs of others, to list in place of all.
    """
    paths = [find_reference(one) for one in several(which)] or files.built_in().values()
    return References({files.name_of(path): files.read(path, tables=False).card for path in paths})


def _lines(name: str, card: Card) -> Iterator[str]:
    yield f"{name}: {card.species or 'species not stated'}, from {card.n_embryos} embryos"
    stages = "{} to {} cells".format(*card.cells)
    entries = {
        "stages": [stages + (", {:.0f} to {:.0f} min".format(*card.minutes) if card.minutes else "")],
        "about": [card.description],
        "annotations": [", ".join(card.annotations)],
        "genes": [listing(card.genes, 50)],
        "sources": card.sources or ["Not stated."],
        "terms": [card.terms],
        "accuracy": card.accuracy or ["Not stated."],
    }
    margin = max(map(len, entries)) + 2
    for heading, texts in entries.items():
        for place, text in enumerate(filter(None, texts)):
            first = f"  {'' if place else heading:{margin}}"
            yield textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=" " * (len(first) + 2))


def find_reference(given: str | Path) -> Path:
    """The file or address of a reference."""
    path = files.locate(given)
    if not (path.is_file() or files.address_of(path)):
        raise EmbryoDBError(
            f"There is no reference {str(given)!r}. Give a file, a URL, or one of {listing(files.built_in())}."
        )
    return path


def stored_references(snapshot: Snapshot) -> dict[str, str]:
    """The specimens that came from reference files, each with its file's SHA-256."""
    return {row["specimen"]: row["sha256"] for row in snapshot.read(CARDS).to_pylist()}


def export_reference(snapshot: Snapshot, specimen: str, out: Path, card: str | Path | None = None) -> None:
    """Write a canonical specimen without its members."""
    from embryodb.commands.register.stored import pooled_members
    from embryodb.registration.summary import summarise

    about = read_specimen(snapshot, specimen := snapshot.require(specimen))
    if about.kind != "canonical":
        raise EmbryoDBError(
            f"{specimen} is one {about.kind} embryo, and a reference is a pool. Run `pool` first."
        )
    earlier = snapshot.read(CARDS, specimen).to_pylist()
    said = {key: row[key] for row in earlier for key in Statement.model_fields}
    if card is not None:
        with reading(card, "a card in TOML"):
            said |= tomllib.loads(Path(card).expanduser().read_text("utf-8-sig"))
            said |= {key: several(said[key]) for key in ("sources", "accuracy") if key in said}
            said = checked(Statement, said, "card").model_dump()
    lineage = read_lineage(snapshot, specimen)
    if len(members := pooled_members(snapshot, specimen, lineage)) == 1:
        raise EmbryoDBError(
            f"{specimen} has one member, whose tracks a reference would give away. Pool more."
        )
    tables = {table: snapshot.read(table, specimen) for table in HELD}
    query = "SELECT cell, key, value, share FROM cell_annotations WHERE specimen = ? ORDER BY ALL"
    annotations = Session(snapshot).relation(query, [specimen]).to_arrow_table()
    tables["reference_annotations"] = annotations
    if members:  # or else it is a reference already
        tables[ARRAYS] = _arrays(vars(summarise(lineage, members).truncated(MOST_FACTORS)))
        tables["reference_contacts"] = _contacts(lineage, members)
    _without_members(tables, lineage)
    counts = np.bincount(lineage.frame_index)
    with reading(specimen, "a reference"):
        described = said | {
            "species": about.species,
            "n_embryos": len(members) or earlier[0]["n_embryos"],
            "cells": (int(counts[0]), int(counts.max())),
            "minutes": lineage.times[[0, -1]].tolist() if about.time_calibrated and len(counts) > 1 else None,
            "genes": sorted(tables[STATES]["gene"].unique().to_pylist(), key=str.casefold)[: files.LISTED],
            "annotations": sorted(annotations["key"].unique().to_pylist())[: files.LISTED],
        }
        written = checked(Card, described, "card")
    files.write(Reference(written, {name: _rounded(rows) for name, rows in tables.items() if len(rows)}), out)
    files.read(out)  # so that a pool past the limits is refused here, and not by those who are given it


def _without_members(tables: dict[str, pa.Table], lineage: Lineage) -> None:
    """Take out the members' names and files, and put curated names in the place of those that they correct."""

    def put(table: str, column: str, values: object) -> None:
        rows = tables[table]
        filled = pa.nulls(len(rows)) if values is None else pa.array(values)
        tables[table] = rows.set_column(
            rows.column_names.index(column), column, filled.cast(rows[column].type)
        )

    markers = tables["curated_axes"]["cell_name"].to_pylist()
    renamed = dict(zip(tables["cells"]["name"].to_pylist(), lineage.cells.name, strict=True))
    put("curated_axes", "cell_name", [renamed.get(name, name) for name in markers])
    put("cells", "name", lineage.cells.name)
    put("cells", "given_name", lineage.cells.given_name)
    sources = np.unique(tables["expression_sources"]["source"].to_numpy(), return_inverse=True)[1]
    put("expression_sources", "source", [f"embryo {number + 1}" for number in sources])
    put("specimens", "source", None)
    put("nuclei", "source_id", None)
    step = _step(lineage.position.std() / POSITION_STEPS)
    for axis, values in zip("xyz", lineage.position.T, strict=True):
        put("nuclei", axis, np.round(values / step) * step)


def _step(most: float) -> float:
    """The largest power of two up to this, whose multiples have few bits."""
    return float(np.ldexp(1.0, np.frexp(most)[1] - 1)) if most else np.finfo(float).eps


def _rounded(rows: pa.Table) -> pa.Table:
    """With only the leading bits of measurements. Positions have a step of their own, and shares must add up."""
    for place, field in enumerate(rows.schema):
        if field.type == pa.float32() and field.name not in ("x", "y", "z", "share", "presence"):
            mantissa, exponent = np.frexp(rows[field.name].to_numpy())
            values = np.ldexp(np.round(np.ldexp(mantissa, BITS)), exponent - BITS)
            rows = rows.set_column(place, field, pa.array(values, field.type, from_pandas=True))
    return rows


def _arrays(arrays: dict[str, Floats]) -> pa.Table:
    step = _step(np.sqrt(np.mean(arrays["factors"] ** 2)) / FACTOR_STEPS)
    arrays = arrays | {name: np.round(arrays[name] / step) * step + 0.0 for name in ("means", "factors")}
    numbers = pa.array([array.ravel("F").astype(float) for array in arrays.values()])
    return pa.table(
        {"name": list(arrays), "shape": [array.shape for array in arrays.values()], "numbers": numbers}
    )


def read_arrays(snapshot: Snapshot, specimen: str) -> dict[str, Floats | Ints]:
    """The fields of a reference's `Summary`, unchecked; none if the specimen is no reference."""
    arrays = {}
    for name, shape, numbers in zip(*snapshot.read(ARRAYS, specimen).columns[1:], strict=True):
        array = numbers.values.to_numpy().reshape(shape.as_py(), order="F").copy()
        arrays[name.as_py()] = array if (array % 1).any() else array.astype(int)
    return arrays


def _contacts(canonical: Lineage, members: Sequence["Member"]) -> pa.Table:
    """In some frames, the share of members in which each two cells touch, as `neighbours` gives it for a pool."""
    times, cells, found = canonical.times, canonical.cells, []
    age = np.r_[0, np.cumsum(np.diff(times) / canonical.cycle_length(times[1:]))]
    for index in progress(np.unique(age // CONTACT_STEP, return_index=True)[1].tolist(), "Counting contacts"):
        alive, now = canonical.cell[canonical.frame_index == index], times[index]
        filmed = [
            one for one in members if len(times) == 1 or one.lineage.times[0] <= now <= one.lineage.times[-1]
        ]
        has, pairs = np.zeros((CONTACT_EMBRYOS, len(cells)), bool), []
        drawn = np.random.default_rng(index).permutation(len(filmed))[:CONTACT_EMBRYOS]
        for number, which in enumerate(drawn):
            lineage, own = filmed[which]
            label = np.full(len(lineage.cells), -1)
            for cell in alive[own[alive] >= 0]:  # a cell that has divided early stands for its mother
                label[own[cell] : lineage.cells.subtree_end[own[cell]]] = cell
            rows = lineage.rows_near(now)
            has[number, np.setdiff1d(label[lineage.cell[rows]], -1)] = True
            ends, area, measured = _touching(lineage, rows)
            a, b = label[lineage.cell[ends.T]]
            columns = {"a": a, "b": b, "area": area, "embryo": np.full(len(a), number)}
            columns["measured"] = np.full(len(a), measured)
            pairs.append(pa.table(columns).filter((a >= 0) & (b >= 0) & (a != b)))
        if pairs:
            found.append(_shares(pa.concat_tables(pairs), has, canonical.frames[index]))
    return pa.concat_tables(found) if found else files.schema_of("reference_contacts").empty_table()


def _touching(lineage: Lineage, rows: Ints) -> tuple[Ints, Floats, bool]:
    """Ordered pairs of the rows of one frame, their areas, and whether they were measured."""
    if (masks := lineage.contacts) and (now := np.isin(masks.rows[:, 0], rows)).any():
        return np.r_[masks.rows[now], masks.rows[now, ::-1]], np.tile(masks.area[now], 2), True
    if len(rows) < 2:
        return np.zeros((0, 2), int), np.zeros(0), False
    estimated = estimate_contacts(lineage.position[rows], lineage.cells.parent[lineage.cell[rows]])
    return rows[estimated.rows], estimated.area, False


def _shares(pairs: pa.Table, has: Flags, frame: int) -> pa.Table:
    """An estimate may see a contact from one side only, which counts as half."""
    sides = pairs.group_by(["a", "b", "embryo", "measured"], use_threads=False).aggregate([("area", "sum")])
    sides = sides.append_column("cell_a", pc.min_element_wise(sides["a"], sides["b"]))
    sides = sides.append_column("cell_b", pc.max_element_wise(sides["a"], sides["b"]))
    both = sides.group_by(["cell_a", "cell_b"], use_threads=False).aggregate(
        [("area_sum", "mean"), ("measured", "all"), ([], "count_all")]
    )
    a, b, area, measured, shown = (column.to_numpy() for column in both.columns)
    able = (has[:, a] & has[:, b]).sum(axis=0)
    share = shown / 2 / able
    columns = [np.full(len(a), frame), a, b, pa.array(area, from_pandas=True), share, measured, able]
    schema = files.schema_of("reference_contacts")
    rows = pa.table(columns, schema.names).cast(schema).filter(share >= RAREST_CONTACT)
    return rows.sort_by([("cell_a", "ascending"), ("cell_b", "ascending")])


def store_reference(run: Transaction, name: str, reference: Reference, source: str) -> None:
    """Stage a reference as a canonical specimen, in place of any of that name, if it obeys every rule."""
    tables, cells = dict(reference.tables), [Key("cells", name)]
    rows = tables.pop("specimens")
    if rows["kind"].to_pylist() != ["canonical"]:
        raise EmbryoDBError(f"{source} is no sound reference: it does not hold one canonical specimen.")
    run.clear(name)
    run.delete(Key("curated_axes", name))
    write_specimen(run, Specimen(name, **rows.to_pylist()[0] | {"source": source}))
    card = reference.card.model_dump() | {"sha256": reference.sha256}
    tables[CARDS] = pa.Table.from_pylist([card], files.schema_of(CARDS))
    for table, rows in tables.items():
        if table in EXPRESSION:
            for gene in rows["gene"].unique().to_pylist():
                inputs = cells if table == STATES else [Key(STATES, name, gene)]
                run.put(table, rows.filter(pc.field("gene") == gene), specimen=name, gene=gene, inputs=inputs)
        elif len(rows):
            rests_on_nothing = table in ("frames", "cells", "nuclei", "contacts", "curated_axes")
            run.put(table, rows, specimen=name, inputs=[] if rests_on_nothing else cells)
    staged = run.staged
    if broken := broken_rules(staged, {key for key in staged.by_key if key.specimen == name}):
        raise EmbryoDBError("\n".join([f"{source} is no sound reference.", *map(str, broken)]))
    lineage = read_lineage(staged, name)
    with reading(source, "a reference"):
        _check_complete(staged, name, lineage)
    resolve_names(run, name, lineage)
    resolve_annotations(run, name, lineage)


def _check_complete(staged: Snapshot, name: str, lineage: Lineage) -> None:
    """What holds by construction in a pool, and so is no rule of the atlas."""
    from embryodb.registration.summary import Summary

    def rows(table: pa.Table, frame: str = "frame") -> Ints:
        return lineage.rows_in(table["cell"].to_numpy(), table[frame].to_numpy())

    arrays = read_arrays(staged, name)
    if arrays.keys() != {field.name for field in fields(Summary)}:
        raise ValueError(f"{ARRAYS} has the wrong names")
    summary = Summary(**arrays).checked(len(lineage.cells))  # type: ignore[arg-type]
    sound = {
        ARRAYS: max(summary.sizes.shape[1], len(summary.component)) <= MOST_FACTORS,
        "nuclei": lineage.has_positions and len(np.unique(lineage.frame)) == len(lineage.frames),
        "canonical_cells": len(staged.read("canonical_cells", name)) == len(lineage.cells),
        "canonical_positions": np.array_equal(
            rows(staged.read("canonical_positions", name)), range(len(lineage))
        ),
        LEVELS: (rows(staged.read(LEVELS, name)) >= 0).all(),
    }
    for part in staged.parts(STATES, name):
        spans = staged.read(STATES, name, gene=part["gene"])
        first, last = rows(spans, "first_frame"), rows(spans, "last_frame")
        sound[f"{STATES} of {part['gene']}"] = np.array_equal(np.r_[first, len(lineage)], np.r_[0, last + 1])
    if faulty := [table for table, fits in sound.items() if not fits]:
        raise ValueError(f"the rows of {listing(faulty)} do not fit its embryo")
