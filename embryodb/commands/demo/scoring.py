"""How much of the simulation's truth each stage recovered."""

import numpy as np
from scipy.spatial import KDTree

from embryodb.atlas import Atlas
from embryodb.commands.demo.laboratory import STAINED, START, VOXEL, Laboratory, Truth, is_on
from embryodb.core.lineage import Ints, Lineage

REACH = 1.5 * max(VOXEL)  # how far from its true centre a nucleus still counts as found
_STATES = """SELECT cell, state FROM expression_states JOIN nuclei_at('canonical', $2) USING (specimen, nucleus, cell)
WHERE gene = $1"""


def accuracy(atlas: Atlas, lab: Laboratory) -> dict[str, tuple[str, float]]:
    """For each stage, what was measured and the result."""
    truths = lab.live | lab.fixed
    found = {name: atlas.lineage(name) for name in truths}
    rows = {name: _true_rows(found[name], truths[name]) for name in truths}
    hits = sum(len(set(own.tolist()) - {-1}) for own in rows.values())
    nuclei = sum(len(found[name]) + len(truths[name].lineage) for name in truths) - hits

    right = wrong = links = 0
    for name, truth in lab.live.items():
        later = np.flatnonzero(found[name].predecessor >= 0)
        ends = rows[name][found[name].predecessor[later]], rows[name][later]
        same = (np.minimum(*ends) >= 0) & (truth.lineage.predecessor[ends[1]] == ends[0])
        right, wrong = right + same.sum(), wrong + (~same).sum()
        links += (truth.lineage.predecessor >= 0).sum()

    # Each nucleus as a cell of the species, and of the canonical embryo; -1 if it is none.
    real = {name: np.append(truths[name].cell, -1)[rows[name]] for name in truths}
    matched = {name: _matches(atlas, name, found[name]) for name in truths}
    votes = np.zeros((len(atlas.lineage("canonical").cells) + 1, len(lab.species.parent) + 1))
    for name in lab.live:
        np.add.at(votes, (matched[name], real[name]), 1)
    identity = np.append(votes[:-1, :-1].argmax(axis=1), -2)

    def placed(names: dict[str, Truth]) -> float:
        return float(
            np.concatenate(
                [(identity[matched[name]] == real[name])[real[name] >= 0] for name in names]
            ).mean()
        )

    states, correlations, late = [], [], lab.stain_times[-1]
    for gene in lab.genes[:STAINED]:
        for time in lab.stain_times:
            table = atlas.sql(_STATES, [gene.name, time])
            states.append(table["state"] == is_on([gene], identity[table["cell"]], time - START)[:, 0])
    for gene in lab.genes[STAINED:]:
        table = atlas.sql("SELECT cell, value FROM imputed_expression WHERE gene = ?", [gene.name])
        on = is_on([gene], identity[table["cell"]], late - START)[:, 0]
        correlations.append(np.corrcoef(table["value"], on)[0, 1])
    return {
        "segment": ("nuclei found, of those true or found", hits / nuclei),
        "track": ("links right, of those true or made", float(right / (links + wrong))),
        "pool": ("live nuclei on the right canonical cell", placed(lab.live)),
        "register": ("stained nuclei on the right canonical cell", placed(lab.fixed)),
        "express": ("states right at the stained stages", float(np.concatenate(states).mean())),
        "map-scrna": (
            "median correlation with the truth, for unstained genes",
            float(np.median(correlations)),
        ),
    }


def _true_rows(found: Lineage, truth: Truth) -> Ints:
    """The true row that each found nucleus is, or -1."""

    def points(lineage: Lineage) -> np.ndarray:
        return np.column_stack([lineage.position, 10 * REACH * lineage.frame])

    distance, row = KDTree(points(truth.lineage)).query(points(found), distance_upper_bound=REACH)
    return np.where(np.isfinite(distance), row, -1)


def _matches(atlas: Atlas, specimen: str, lineage: Lineage) -> Ints:
    best = atlas.sql("SELECT cell, target_cell FROM matches WHERE specimen = ? AND rank = 1", [specimen])
    target = np.full(len(lineage.cells), -1)
    target[best["cell"]] = best["target_cell"]
    return target[lineage.cell]
