"""The results of a comparison: the rows of its tables, and its report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.comparison.cohort import mean
from embryodb.comparison.differences import Contrast, MeanTree, Tests
from embryodb.comparison.parameters import FATE_EVIDENCE, SIGNIFICANT
from embryodb.core.errors import listing
from embryodb.core.lineage import Flags
from embryodb.core.report import Record, Report
from embryodb.core.text import aligned, counted, printable
from embryodb.spec import arrow_schema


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
