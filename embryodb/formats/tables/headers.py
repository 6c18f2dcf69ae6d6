"""What a header means, however it is spelled."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from embryodb.formats.units import DURATIONS, LENGTHS, VOXELS, unit_word


@lru_cache(4096)
def key(header: str) -> str:
    """A header without letter case, spaces or punctuation: `Parent ID` and `parent_id` give `parentid`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header).casefold())


@lru_cache(4096)
def split_unit(header: str) -> tuple[str, str | None]:
    """The name and the unit of `x (µm)`, `x [px]`, `x_um` or `time/s`."""
    if found := re.fullmatch(r"(.+?)[(\[]([^(\[]*)[)\]]", header[:200]):
        return found[1].strip(), found[2].strip()
    if found := re.fullmatch(r"(.+?)(?: in |[ _/.])([^ _/.]+)", header[:200]):
        timed = key(found[1]) == "t" or key(found[1]).endswith(("time", "age", "start", "interval", "step"))
        word = unit_word(found[2].rstrip("3³"))
        if word in (DURATIONS if timed else LENGTHS.keys() | VOXELS):
            return found[1], found[2]
    return header, None


def keys(cells: Iterable[str]) -> set[str]:
    """The keys of some cells, with and without their units."""
    return {key(name) for cell in cells for name in (cell, split_unit(cell.strip())[0])} - {""}
