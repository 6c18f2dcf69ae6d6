"""Names: matching one that a user typed, and Sulston's and Conklin's, which say who a cell's mother is."""

import re
import unicodedata
from collections.abc import Collection

from embryodb.core.errors import EmbryoDBError


def composed(name: str) -> str:
    """In Unicode's normal form C, since macOS writes the accents of file names as separate characters."""
    return unicodedata.normalize("NFC", name)


def other_spellings(name: str, among: Collection[str]) -> list[str]:
    """Those that are the same but for letter case or Unicode form."""
    return [other for other in among if composed(other).lower() == composed(name).lower()]


def find_name(name: str, among: Collection[str]) -> str | None:
    """The exact spelling, else the only one that differs in letter case, else None.

    Raises:
        EmbryoDBError: Several differ from it in case alone, as `dl` and `Dl` do from `DL`.
    """
    if name in among:
        return name
    close = other_spellings(name, among)
    close = [other for other in close if composed(other) == composed(name)][:1] or sorted(set(close))
    if len(close) > 1:
        raise EmbryoDBError(f"{name!r} could mean {' or '.join(map(repr, close))}. Give the exact spelling.")
    return close[0] if close else None


def find_cell_name(name: str, among: Collection[str | None]) -> str | None:
    """As `find_name`, but either spelling of one of Conklin's names finds the other."""
    names = [*filter(None, among)]
    return find_name(name, names) or next((one for one in names if name_key(one) == name_key(name)), None)


def gene_to_write(name: str, known: Collection[str]) -> str:
    """The spelling under which a gene is stored: its own, since case tells genes such as `dl` and `Dl` apart.

    A word in capitals says nothing about case, so `PHA-4` and `pha-4` are one gene, in the first spelling seen.
    """
    if name in known:
        return name
    for other in (close := other_spellings(name, known)):
        if composed(other) == composed(name):
            return other
    if len(close) == 1 and any(word.isupper() and not word.istitle() for word in (name, *close)):
        return close[0]
    return composed(name)


_DAUGHTERS = {"P0": "AB P1", "P1": "EMS P2", "EMS": "MS E", "P2": "C P3", "P3": "D P4", "P4": "Z2 Z3"}
_MOTHERS = {daughter: mother for mother, pair in _DAUGHTERS.items() for daughter in pair.split()}
# The worm's tables of adult cells put a space or a dot after the founder.
_SULSTON = re.compile(r"(P[0-4]|EMS|AB|MS|E|C|D|Z[23])[ .]?([aplrdv]*)", re.IGNORECASE)
# A7.4 on the left and A7.4* on the right, which ASTEC spells a7.0004_ and a7.0004*. `_name_key.sql` has them too.
_CONKLIN = re.compile(r"([ab])(\d{1,2})\.0*([1-9]\d{0,8})(?:_|(\*))?", re.IGNORECASE)
_FIRST_CONKLIN = 3  # the generation of A3 and B3, in the embryo of four cells


def standard_name(name: str) -> str | None:
    """A systematic name in its usual spelling, or None if this is none."""
    if found := _SULSTON.fullmatch(name):
        return found[1].upper() + found[2].lower()
    if found := _CONKLIN.fullmatch(name):
        return _conklin(found[1], int(found[2]), int(found[3]), found[4] or "")
    return None


def _conklin(letter: str, generation: int, number: int, side: str) -> str:
    """The first half of a generation's numbers are vegetal, and have a capital."""
    vegetal = number <= 2 ** max(generation - _FIRST_CONKLIN - 1, 0)
    return f"{letter.upper() if vegetal else letter.lower()}{generation}.{number}{side}"


def name_key(name: str | None) -> str | None:
    """What all spellings of one cell's name share. Only Conklin's have several that are all kept as given."""
    return standard_name(name) if name and _CONKLIN.fullmatch(name) else name


def mother_name(name: str) -> str | None:
    """In the usual spelling. AceTree also adds a letter to name the daughters of cells that have no Sulston name."""
    if found := _CONKLIN.fullmatch(name):
        generation, number = int(found[2]) - 1, (int(found[3]) + 1) // 2
        return (
            _conklin(found[1], generation, number, found[4] or "") if generation >= _FIRST_CONKLIN else None
        )
    return _MOTHERS.get(name) or (name[:-1] if name.endswith(tuple("aplrdv")) else None)
