"""Numbers and ids from cells of text, with decimal points or decimal commas."""

import pyarrow as pa
import pyarrow.compute as pc

MISSING = pa.array(["na", "n/a", "#n/a", "nan", "<na>", "none", "null", "nil", "-", "\u2013", "\u2014"])
_SPACES = " '\u2019\xa0\u202f"  # between thousands, whatever the decimal mark


def decimal_mark(columns: list[pa.Array], separator: str | None) -> str | None:
    """The mark that a table's numbers use. None if all of its commas could as well part thousands."""
    texts = [cells for cells in columns if pa.types.is_string(cells.type) and len(cells)]
    commas = [cells for cells in texts if b"," in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()]
    if not _any(commas, r"^\S?[\d.]*,[\d,.]+([eE][-+]?\d+)?$"):
        return "."
    for mark, other, cells in ((",", ".", commas), (".", ",", texts)):
        short_or_long = rf"\d*[{mark}](\d\d?|\d{{4,}})|\d*[{mark}]\d+[eE][-+]?\d+"
        no_group = rf"(0?|\d{{4,}}|\d+[{other}{_SPACES}]\d{{3}})[{mark}]\d+"
        if _any(cells, rf"^[-+\x{{2212}}]?({short_or_long}|{no_group})$"):
            return mark
    return "," if separator == ";" else None


def _any(columns: list[pa.Array], pattern: str) -> bool:
    return any(pc.match_substring_regex(cells, pattern).true_count for cells in columns)


def _cast(cells: pa.Array, *kinds: pa.DataType) -> pa.Array | None:
    for kind in kinds:
        try:
            cells[:200].cast(kind)  # a cast that fails goes through all its cells, slowly
            return cells.cast(kind)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            continue
    return None


def without_missing(cells: pa.Array) -> pa.Array:
    """Text with null for `NA` and the like."""
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), MISSING), None, cells)


def to_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | int:
    """The cells as integers or floats, or else the first row that is no number."""
    if not pa.types.is_string(cells.type):
        numbers = _cast(cells, pa.float64())
        return 0 if numbers is None else numbers
    numbers = _cast(cells, pa.int64(), *([] if decimal == "," else [pa.float64()]))
    return _spelled_numbers(cells, decimal) if numbers is None else numbers


def _spelled_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | int:
    if len(cells) > 200 and isinstance(early := _spelled_numbers(cells[:200], decimal), int):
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


def to_ids(cells: pa.Array, decimal: str | None) -> pa.Array:
    """The cells as integers if all are whole numbers, else as text."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    if (whole := _cast(cells, pa.int64())) is not None:
        return whole
    text = without_missing(cells.cast(pa.string()))
    numbers = to_numbers(text, decimal)
    # A float holds neither all digits of a long id nor those that a spreadsheet dropped in `1.2E+11`.
    exact = not isinstance(numbers, int) and (pc.max(pc.abs(numbers)).as_py() or 0) < 2**53
    if exact and (whole := _cast(numbers, pa.int64())) is not None:
        return whole
    return pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
