"""A stereotyped body plan, drawn from a seed: which cell divides when, where it goes, and which genes it turns on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints, Texts
from embryodb.core.errors import EmbryoDBError
from embryodb.core.forest import levels_of
from embryodb.simulate.packing import UnplacedCells, grow

CYCLE_MINUTES = 60.0
CELL_VOLUME = 7000.0  # the mean at the end, in cubic micrometres: 300 cells fill an egg 160 across
KEYS = 24  # times at which the packing is solved


@dataclass(frozen=True)
class Species:
    """A body plan. Arrays have an entry for each cell, mothers before daughters; times are minutes."""

    name: Texts  # the founder's, then `a` or `p` for each division
    parent: Ints  # -1 at a founder
    birth: Floats
    cycle: Floats  # from birth to division, which for the last cells comes after `duration`
    volume: Floats  # of the whole cell
    path: Floats  # (cells, keys, 3): places at evenly spaced times from 0 to `duration`
    duration: float
    radius: float  # of a sphere as large as the egg

    @cached_property
    def levels(self) -> list[Ints]:
        """The cells of each generation."""
        return levels_of(self.parent)

    def inherit(self, own: Floats) -> Floats:
        """For each cell, the sum of its own value and its ancestors'."""
        total = own.copy()
        for level in self.levels[1:]:
            total[level] += total[self.parent[level]]
        return total

    def position(self, cell: Ints, time: Floats) -> Floats:
        """Where cells are at the given times."""
        keys = self.path.shape[1]
        at = np.clip(time / self.duration, 0, 1) * (keys - 1)
        key = np.minimum(at.astype(int), keys - 2)
        part = (at - key)[..., None]
        return (1 - part) * self.path[cell, key] + part * self.path[cell, key + 1]


@dataclass(frozen=True)
class _Founders:
    name: list[str]
    kind: Ints  # founders of one kind develop alike
    turn: Floats  # about z, from the kind's own frame
    place: Floats  # in the unit ball
    size: Floats
    pace: Floats  # cycle length, relative to the usual one
    egg: Floats  # relative semi-axes


def make_species(seed: int = 0, *, cells: int = 300, founders: int = 38, spiralian: bool = False) -> Species:
    """Draw a body plan in which `founders` cells divide until there are `cells`.

    A spiralian is round, chiral and nearly four-fold symmetric about z, with four large, deep macromeres
    (`A0` to `D0`) that never divide. Any other species is an ellipsoid without symmetry.
    """
    if not (8 if spiralian else 4) <= founders < cells:
        raise EmbryoDBError(f"Give at least {8 if spiralian else 4} founders, and more cells than founders.")
    rng = np.random.default_rng([seed, 1])
    first = (_spiral_founders if spiralian else _scattered_founders)(founders, rng)
    tree = _divide(first, int(np.log2(cells / founders)) + 3, rng)
    divisions = np.sort(tree.birth[founders:])[::2]
    duration = float(divisions[cells - founders - 1 : cells - founders + 1].mean())
    kept = tree.birth <= duration
    tree = tree._replace(
        parent=np.where(tree.parent < 0, -1, (np.cumsum(kept) - 1)[tree.parent]),
        volume=tree.volume * CELL_VOLUME * cells / first.size.sum(),
    )
    tree = UnplacedCells._make(column[kept] for column in tree)
    radius = float(np.cbrt(3 * CELL_VOLUME * cells / (4 * np.pi)))
    egg = radius * first.egg / np.cbrt(first.egg.prod())
    path = grow(tree, first.place * egg, egg, np.ceil(tree.birth / duration * (KEYS - 1)).astype(int))
    return Species(tree.name, tree.parent, tree.birth, tree.cycle, tree.volume, path, duration, radius)


def _scattered_founders(count: int, rng: np.random.Generator) -> _Founders:
    return _Founders(
        name=[f"F{number + 1:02}" for number in range(count)],
        kind=np.arange(count),
        turn=np.zeros(count),
        place=rng.uniform(-0.55, 0.55, (count, 3)),
        size=rng.lognormal(0, 0.25, count),
        pace=rng.lognormal(0, 0.15, count),
        egg=np.array([1.4, 1.0, 0.85]),
    )


def _spiral_founders(count: int, rng: np.random.Generator) -> _Founders:
    """Quartets in a spiral from the animal pole down; what is left over goes to the D quadrant."""
    quartets, extra = divmod(count, 4)
    tier = np.concatenate([np.repeat(np.arange(quartets), 4), quartets + np.arange(extra)])
    quadrant = np.concatenate([np.tile(np.arange(4), quartets), np.full(extra, 3)])
    macromere, odd = tier == 0, tier >= quartets
    height = np.where(macromere | odd, -0.6, 1 - 1.6 * (tier - 0.5) / (quartets - 1))
    angle = (quadrant + 0.382 * tier) * np.pi / 2
    ring = np.sqrt(1 - height**2)
    direction = np.column_stack([ring * np.cos(angle), ring * np.sin(angle), height])
    size, pace = rng.lognormal(0, 0.15, (2, quartets + extra))[:, tier]
    return _Founders(
        name=[f"{'ABCD'[side]}{number}" for side, number in zip(quadrant, tier, strict=True)],
        kind=tier,
        turn=quadrant * np.pi / 2,
        place=direction * np.where(macromere, 0.4, 0.8)[:, None],
        size=np.where(macromere, count / 9, np.where(odd, 0.4, 1) * size),
        pace=np.where(macromere, 1e3, pace),
        egg=np.ones(3),
    )


def _divide(first: _Founders, rounds: int, rng: np.random.Generator) -> UnplacedCells:
    """Divide every cell, some number of times."""
    count = len(first.kind)

    def draw(level: int, *shape: int) -> Floats:
        """Normal values for a generation, nearly equal in founders of one kind."""
        shared = rng.normal(size=(first.kind.max() + 1, 2**level, *shape))[first.kind]
        return (shared + 0.1 * rng.normal(size=shared.shape)).reshape(-1, *shape)

    name, size, cycle = np.array(first.name, object), first.size, CYCLE_MINUTES * first.pace
    birth = -cycle * np.clip(0.45 + 0.2 * draw(0), 0.05, 0.8)
    twin, turn = first.kind + count, first.turn
    generations = [
        UnplacedCells(name, np.full(count, -1), birth, cycle, size, np.zeros((count, 3)), twin, turn)
    ]
    sign = np.array([1, -1])
    for level in range(rounds):
        axis = Rotation.from_rotvec(np.outer(turn, [0, 0, 1])).apply(draw(level, 3))
        axis /= np.linalg.norm(axis, axis=1, keepdims=True)
        spindle = (axis[:, None] * sign[:, None]).reshape(-1, 3)
        share = 0.5 + np.outer(0.12 * np.tanh(draw(level)), sign).ravel()
        mother, side = np.divmod(np.arange(2 * len(name)), 2)
        name = name[mother] + np.array(["a", "p"], object)[side]
        birth, size = (birth + cycle)[mother], size[mother] * share
        cycle = cycle[mother] * 1.12 * np.exp(0.08 * draw(level + 1)) * (2 * share) ** -0.3
        twin, turn = 2 * twin[mother] + side, turn[mother]
        generations.append(
            UnplacedCells(name, mother + count * (2**level - 1), birth, cycle, size, spindle, twin, turn)
        )
    return UnplacedCells(*map(np.concatenate, zip(*generations, strict=True)))


@dataclass(frozen=True)
class Gene:
    name: str
    origins: Ints  # the species's cells in which it comes on, independently; all others inherit it
    onset: Floats  # for each of the species's cells, when it or its ancestor came on; infinite if never


def make_genes(species: Species, count: int = 3, seed: int = 0, *, origins: int = 6) -> list[Gene]:
    """Draw `gene1`, `gene2` and so on. Each comes on in up to `origins` unrelated cells, early to late."""
    rng = np.random.default_rng([seed, 2])
    genes = []
    for number in range(count):
        own = np.zeros(len(species.parent))
        for time in np.sort(rng.uniform(0.03, 0.6, origins)) * species.duration:
            alive = (species.birth <= time) & (time < species.birth + species.cycle)
            if len(free := np.flatnonzero(alive & (species.inherit(own) == 0))):
                own[rng.choice(free)] = time
        onset = species.inherit(own)
        genes.append(Gene(f"gene{number + 1}", np.flatnonzero(own), np.where(onset > 0, onset, np.inf)))
    return genes
