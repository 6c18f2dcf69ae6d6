"""Names: numbering the given ones, electing canonical cells' by vote, and making up the rest."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count

import numpy as np

from embryodb.core.arrays import Floats, Ints, Texts, sums_by_key
from embryodb.core.graphs import greedy
from embryodb.core.lineage import Cells
from embryodb.core.names import name_key
from embryodb.core.transforms import Matches

MADE_UP = re.compile(r"F\d+|.+\.\d+")


def numbered(each: Sequence[Texts]) -> tuple[list[Ints], Texts]:
    """A number for each name, or -1, and the names by number, ending in None for -1.

    The spellings of one of Conklin's names are one name. Letter case is ignored,
    unless some embryo has two names that differ in nothing else.
    """
    used = [set(names.tolist()) - {None} for names in each]
    keys = {name: str(name_key(name)) for one in used for name in one}
    if all(len({keys[name].casefold() for name in one}) == len({keys[name] for name in one}) for one in used):
        keys = {name: key.casefold() for name, key in keys.items()}
    spellings, uses = np.unique(np.array([name for one in used for name in one], object), return_counts=True)
    usual = {keys[name]: name for name in spellings[np.argsort(uses, kind="stable")]}
    number = {key: index for index, key in enumerate(sorted(usual))}
    lookup = {name: number[keys[name]] for name in spellings} | {None: -1}
    words = np.array([*(usual[key] for key in number), None], object)
    return [np.array([lookup[name] for name in names.tolist()], int) for names in each], words


def elect(cells: int, cell: Ints, name: Ints, weight: Floats) -> Ints:
    """Each cell's name by vote, or -1. A name goes to one cell, and never to one that few gave it to."""
    named = (name >= 0) & (cell >= 0)
    choices, votes = sums_by_key(name[named] * cells + cell[named], weight[named])
    name, cell = np.divmod(choices, cells)
    most = np.zeros(name.max(initial=0) + 1)
    np.maximum.at(most, name, votes)
    serious = np.flatnonzero(2 * votes >= most[name])
    won = serious[greedy(-votes[serious], cell[serious], ~name[serious])]
    elected = np.full(cells, -1)
    elected[cell[won]] = name[won]
    return elected


def completed(
    parent: Ints, given: Texts, *, reserved: Iterable[str | None], earlier: Mapping[str, int] | None = None
) -> Texts:
    """A different name for each cell of a forest in pre-order: roots are F1, F2; daughters of X are X.1, X.2.

    Args:
        reserved: Names that people gave, which are never made up.
        earlier: Every name that earlier pools gave, latest first, with its cell now or -1. A made-up one stays
            on its cell, unless an ancestor has since been given a name, and never goes to another.
    """
    names, descends = given.copy(), np.zeros(len(parent) + 1, bool)
    taken = {name.casefold() for name in (*given, *reserved) if name}
    promised, former = {name.casefold() for name in earlier or ()}, defaultdict(list)
    for name, cell in (earlier or {}).items():
        if MADE_UP.fullmatch(name):
            former[cell].append(name)
    roots = count(1)
    for cell, mother in enumerate(parent.tolist()):
        descends[cell] = given[cell] is not None or descends[mother]
        if given[cell] is not None:
            continue
        stem = "F" if mother < 0 else f"{names[mother]}."
        kept = (name for name in former[cell] if name.startswith(stem) or not descends[mother])
        made = (f"{stem}{number}" for number in (roots if mother < 0 else count(1)))
        fresh = (name for name in made if name.casefold() not in promised)
        name = next(name for name in chain(kept, fresh) if name.casefold() not in taken)
        names[cell] = name
        taken.add(name.casefold())
    return names


def conflicts(cells: Cells, matches: Matches, canonical: Cells) -> Ints:
    """The best matches of the cells whose given name is not that of any cell that they run through."""
    (own, theirs), _ = numbered([cells.given_name, canonical.given_name])
    given, found = own[matches.cell], theirs[matches.target]
    best = matches.target[np.searchsorted(matches.cell, matches.cell)]
    lineal = canonical.parent[matches.target] != canonical.parent[best]  # run through, and not a sister
    agrees = np.bincount(matches.cell, (given == found) & ((matches.rank == 1) | lineal), len(cells)) > 0
    contested = (found >= 0) | np.isin(given, theirs)
    return np.flatnonzero((matches.rank == 1) & (given >= 0) & contested & ~agrees[matches.cell])
