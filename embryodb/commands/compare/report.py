"""What `compare` prints."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from embryodb.comparison.parameters import SIGNIFICANT
from embryodb.core.errors import listing
from embryodb.core.report import Record, Report
from embryodb.core.text import aligned, counted, printable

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
