"""What Sulston's names for the cells of *C. elegans* say about their mothers."""

import re

_DAUGHTERS = {"P0": "AB P1", "P1": "EMS P2", "EMS": "MS E", "P2": "C P3", "P3": "D P4", "P4": "Z2 Z3"}
_MOTHERS = {daughter: mother for mother, pair in _DAUGHTERS.items() for daughter in pair.split()}
_NAME = re.compile(r"(P[0-4]|EMS|AB|MS|E|C|D|Z[23])([aplrdv]*)", re.IGNORECASE)


def spelled(name: str) -> str | None:
    """A Sulston name in its usual letter case, or None if this is none."""
    found = _NAME.fullmatch(name)
    return found[1].upper() + found[2].lower() if found else None


def mother(name: str) -> str | None:
    """The name of a cell's mother. AceTree also adds a letter to name the daughters of other cells."""
    return _MOTHERS.get(name) or (name[:-1] if name.endswith(tuple("aplrdv")) else None)
