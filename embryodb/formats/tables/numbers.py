"""Numbers and ids from cells of text, with decimal points or decimal commas."""

import pyarrow as pa
import pyarrow.compute as pc

MISSING = ["na", "n/a", "#n/a", "nan", "<na>", "none", "null", "nil", "-", "\u2013", "\u2014"]
AMBIGUOUS = r"^[-+]?[1-9]\d?\d?[.,]\d{3}$"  # has a decimal mark, or one between thousands
_SPACES = " '\u2019\xa0\u202f"  # between thousands, whatever the decimal mark
_SAMPLE = 1000


def decimal_mark(columns: list[pa.Array], separator: str | None = None) -> str | None:
    """The mark that the first numbers of some columns use. None if they show no comma, or do not tell."""
    cells = pa.chunked_array([c[:_SAMPLE] for c in columns if c.type == pa.string()], pa.string())
    if not _any(cells, r"^\S?[\d.]*,[\d,.]+([eE][-+]?\d+)?$"):
        return None
    comma, point = (_any(cells, _surely_decimal(mark, other)) for mark, other in (",.", ".,"))
    if comma != point:
        return "," if comma else "."
    return "," if separator == ";" and not point else None


def _surely_decimal(mark: str, other: str) -> str:
    """A pattern for numbers in which `mark` cannot be the one between thousands."""
    after = rf"\d*[{mark}](\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)"
    before = rf"(0?|\d{{4,}}|\d+([{other}{_SPACES}]\d{{3}})+)[{mark}]\d+"
    return rf"^[-+\x{{2212}}]?({after}|{before})$"


def _any(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _cast(cells: pa.Array, *kinds: pa.DataType) -> pa.Array | None:
    for kind in kinds:
        try:
            cells[:100].cast(kind)  # a cast that fails goes through all its cells, slowly
            return cells.cast(kind)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            continue
    return None


def without_missing(cells: pa.Array) -> pa.Array:
    """Text with null for `NA` and the like."""
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)), None, cells)


def to_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | int:
    """The cells as integers or floats, or else the first row that is no number."""
    if cells.type != pa.string():
        numbers = _cast(cells, pa.float64())
        return 0 if numbers is None else numbers
    if decimal == "," and (pointed := pc.match_substring(cells, ".")).true_count:
        sure = pointed.false_count or _any(cells, r",|\..*\.")
        return _spelled_numbers(cells, decimal) if sure else pc.index(pointed, True).as_py()
    numbers = _cast(
        pc.replace_substring(cells, ",", ".") if decimal == "," else cells, pa.int64(), pa.float64()
    )
    if numbers is not None:
        return numbers
    return _spelled_numbers(cells, decimal or decimal_mark([cells.filter(pc.match_substring(cells, ","))]))


def _spelled_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | int:
    """`to_numbers` for cells with `NA`, a typeset minus or marks between thousands."""
    if len(cells) > 100 and isinstance(early := _spelled_numbers(cells[:100], decimal), int):
        return early
    cells = pc.replace_substring(without_missing(cells), "\u2212", "-")
    between = "[" + _SPACES + {",": ".", ".": ",", None: ""}[decimal] + "]"
    grouped = pc.match_substring_regex(cells, rf"^[-+]?[1-9]\d?\d?({between}\d{{3}})+([.,]\d*)?$")
    if grouped.true_count:
        cells = pc.if_else(grouped, pc.replace_substring_regex(cells, between, ""), cells)
    mark = decimal or "."
    valid = pc.match_substring_regex(cells, rf"(?i)^[-+]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[-+]?\d+)?|inf)$")
    if valid.false_count:
        return pc.index(valid, False).as_py()
    return _cast(pc.replace_substring(cells, ",", "."), pa.int64(), pa.float64())


def is_padded(cells: pa.Array) -> bool:
    """Whether some cell is a code such as `007`, which a number would not keep."""
    return cells.type == pa.string() and _any(cells.filter(pc.starts_with(cells, "0")), r"^0[\dxX]")


def to_ids(cells: pa.Array, decimal: str | None) -> pa.Array:
    """The cells as integers if all are whole numbers, else as text."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    if is_padded(cells):
        return without_missing(cells)
    if (whole := _cast(cells, pa.int64())) is not None:
        return whole
    text = without_missing(cells.cast(pa.string()))
    numbers = to_numbers(text, decimal)
    exact = not isinstance(numbers, int) and (pc.max(pc.abs(numbers)).as_py() or 0) < 2**53
    if exact and (whole := _cast(numbers, pa.int64())) is not None:
        return whole
    return pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
