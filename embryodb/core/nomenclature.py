"""Systematic names of cells, which say who a cell's mother is: Sulston's in nematodes, and Conklin's in ascidians."""

import re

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
