"""Registration through an atlas, scored against names that the atlas never sees."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

import embryodb
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts
from embryodb.simulate import disguise
from testbed.pooling_trials import store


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
