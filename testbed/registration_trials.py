"""Registration through an atlas, scored against names that the atlas never sees."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import embryodb
from embryodb.commands.register.stored import pooled_members, read_target
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts
from embryodb.formats import read_lineage
from embryodb.simulate import disguise
from testbed.data import data
from testbed.pooling_trials import real, store


@cache
def epic(first, last):
    """In a fixed random order: 20 to pool, 20 more for tuning, and 29 held out."""
    paths = sorted(data("lineage", "celegans_epic").glob("*.gz"))
    return [real(paths[number]) for number in np.random.default_rng(0).permutation(len(paths))[first:last]]


@cache
def murray():
    paths = sorted(data("lineage", "celegans_murray", "wild_type").glob("CD*"))
    return [real(path, (0.087, 0.087, 0.5)) for path in paths]


@cache
def ascidians():
    return [real(path, 0.3) for path in sorted(data("lineage", "phallusia_astec").glob("*.mastodon"))]


@cache
def larvae(folder):
    """Positions and names of the 558 nuclei alone."""
    found = []
    for path in sorted(data("lineage", "celegans_l1", folder).iterdir()):
        larva = read_lineage(path)
        names = pd.Series(larva.cells.name[larva.cell]).str.upper()
        kept = ~names.str.fullmatch(r"F\d+", na=True).to_numpy(bool)
        found.append(cloud(larva.position[kept], names=names[kept]))
    return found


def tuning_sets():
    return {
        "worms": epic(0, 20),
        "other worms": epic(20, 40),
        "two labs": epic(0, 20) + murray(),
        "ascidians": ascidians(),
        "larvae": larvae("train100"),
    }


def pooled_atlas(path, lineages):
    """An atlas of `embryo 000`, `embryo 001`, ... and their `canonical`."""
    named = {f"embryo {number:03}": lineage for number, lineage in enumerate(lineages)}
    embryodb.pool(store(path, named), *named)
    return path


def pooled(path, lineages):
    """The canonical embryo of some lineages, its members in their order, and each cell's presence."""
    snapshot = embryodb.open(pooled_atlas(path, lineages)).snapshot
    target = read_target(snapshot, "canonical")
    return target.lineage, pooled_members(snapshot, "canonical", target.lineage), target.presence


def cloud(position, **columns):
    return build_lineage(frame=np.zeros(len(position)), position=position, **columns)


def still(lineage, count, seed, **disguises):
    """The first frame with so many nuclei, unnamed, turned, scaled and shuffled; None if there is none."""
    frames, counts = np.unique(lineage.frame, return_counts=True)
    if counts.max() < count:
        return None
    scale = np.random.default_rng(seed).uniform(0.7, 1.4)
    bare = replace(lineage, volume=None, features={})
    return disguise(bare, seed, frame=frames[np.argmax(counts >= count)], scale=scale, **disguises)


def partial_stack(hidden, original, share, direction):
    """A still without the share of its nuclei that lay furthest along a direction in the original."""
    depth = original.position[hidden.source] @ direction
    kept = np.sort(np.argsort(depth)[: round(len(depth) * (1 - share))])
    lineage = cloud(hidden.lineage.position[kept])
    return replace(hidden, lineage=lineage, source=hidden.source[kept], true_name=hidden.true_name[kept])


@dataclass(frozen=True)
class Scored:
    outcome: object
    right: np.ndarray  # by row: whether the best match has the true name
    probability: np.ndarray
    named: np.ndarray  # whether it has a true name; spurious nuclei have none

    @property
    def share(self):
        return float(self.right[self.named].mean())


def registered(atlas, hidden, to, stage=None, **options):
    """Store disguised specimens, register them, and score each. Failures score nothing."""
    specimens = {f"still {number}": one for number, one in enumerate(hidden)}
    store(atlas, specimens, stage=dict.fromkeys(specimens, stage))
    outcomes = embryodb.register(atlas, *specimens, to=to, **options).outcomes
    best = embryodb.open(atlas).sql(
        """SELECT m.specimen, m.cell, c.name, m.probability FROM matches m
        JOIN cells c ON c.specimen = m.target AND c.cell = m.target_cell WHERE m.target = ? AND m.rank = 1""",
        [to],
    )
    scored = []
    for name, one in specimens.items():
        own = best[best.specimen == name].set_index("cell").reindex(one.lineage.cell)
        named = one.true_name.astype(bool)
        right = named & (own.name.fillna("").to_numpy(object) == one.true_name)
        scored.append(Scored(outcomes[name], right, own.probability.fillna(0).to_numpy(), named))
    return scored


def sure(scored):
    """The share of nuclei that are given 0.9 or more, and the share of those that are right."""
    right, probability = (
        np.concatenate([getattr(one, key) for one in scored]) for key in ("right", "probability")
    )
    return float(np.mean(probability >= 0.9)), float(
        right[probability >= 0.9].mean()
    ) if probability.max() >= 0.9 else 1.0


def with_contacts(lineage, reach=6):
    """Each nucleus touches its few nearest neighbours in its frame."""
    pairs = []
    for frame in np.unique(lineage.frame):
        rows = lineage.rows_at(frame)
        near = KDTree(lineage.position[rows]).query(lineage.position[rows], range(2, reach + 2))[1]
        if len(rows) > reach:
            pairs.append(np.column_stack([np.repeat(rows, reach), rows[near].ravel()]))
    rows = np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0)
    return replace(lineage, contacts=Contacts(rows, np.ones(len(rows))))
