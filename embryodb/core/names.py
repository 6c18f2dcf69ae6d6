"""Match a name that a user typed to one that is stored."""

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
