"""Text for people: reports, query results and spreadsheets."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

# The start of a text that a spreadsheet would run. Our CSV files put an apostrophe before it. Numbers do not match.
FORMULA = r"^(?:[=@\t\r]|[+-].*[^\d.])"


def aligned(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table with numbers to the right and text to the left. Control characters are shown escaped."""
    rows = list(rows)
    numeric = [
        all(isinstance(row[index], int | float | None) for row in rows) for index in range(len(header))
    ]
    lines = [[_shown(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            text.rjust(width) if right else text.ljust(width)
            for text, width, right in zip(line, widths, numeric, strict=True)
        ).rstrip()
        for line in lines
    )


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e6 else f"{value:.10g}"
    if isinstance(value, bool):
        return str(value).lower()
    return printable("" if value is None else str(value))


def printable(text: str) -> str:
    """With control characters escaped."""
    return text if text.isprintable() else repr(text)[1:-1]


def inert(texts: "pa.Array") -> "pa.Array":
    """With an apostrophe before each text that a spreadsheet would run."""
    import pyarrow.compute as pc  # `embryodb sql` needs this module, and must not load numpy

    return pc.replace_substring_regex(texts, FORMULA, r"'\0")


def bytes_text(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
