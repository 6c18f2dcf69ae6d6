"""The default method: from a cloud of nuclei to its stage, its transform and each nucleus's cell."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Floats, Ints
from embryodb.registration.matching import consistent
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.search import Models, Search
from embryodb.registration.transforms import Transform, fit_affine, fit_bspline, fit_similarity
from embryodb.registration.verdict import UNLIKE, notes_on, outside

Mirror = Literal["auto", "no", "yes"]
Kind = Literal["bspline", "affine", "similarity"]

HANDS = {"auto": (1, -1), "no": (1,), "yes": (-1,)}
UNEQUAL = 3  # clouds whose sizes differ by more than this factor are not compared


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class Registration:
    index: int  # of the target's frame
    transform: Transform
    chances: sparse.csr_array  # (nuclei, the target's cells): the probability of each match
    cell: Ints  # each nucleus's best cell, or -1; never a cell twice, nor a cell and its descendant
    notes: tuple[str, ...] = ()

    @property
    def probability(self) -> Floats:
        """Of each nucleus's best cell."""
        return self.chances[np.arange(len(self.cell)), self.cell] * (self.cell >= 0)


def identify(
    nuclei: Nuclei,
    models: Models,
    *,
    stage: float | None = None,
    mirror: Mirror = "auto",
    transform: Kind = "bspline",
    seed: int = 0,
) -> Registration | Failure:
    """Register nuclei onto a target. `stage` is their declared time on the target's clock."""
    target, count = models.target, len(nuclei)
    counts = target.counts[target.usable]
    if not counts.min() / UNEQUAL <= count <= counts.max() * UNEQUAL:
        return Failure(outside(target, count, None, stage) or UNLIKE)
    found = Search(nuclei, models, stage, np.random.default_rng(seed)).explain(HANDS[mirror])
    if reason := outside(target, count, found.fits[0].template.index if found else None, stage):
        return Failure(reason)
    if not found:
        return Failure(UNLIKE + (" Or try --mirror auto." if mirror != "auto" else ""))

    best, shape = found.fits[0], (count, len(target.lineage.cells))
    each = [
        sparse.csr_array((own.data, fit.template.cell[own.indices], own.indptr), shape)
        for fit, own in zip(found.fits, found.chances, strict=True)
    ]
    chances = sum(found.real * weight * own for weight, own in zip(found.weights, each, strict=True))
    # The likeliest pose names all the nuclei: a patchwork of rival poses would be no embryo.
    cell, index = consistent(each[0], target.lineage.cells.subtree_end), best.template.index
    rows = np.flatnonzero(cell >= 0)
    pairs = nuclei.position[rows], target.places(cell[rows], index), each[0][rows, cell[rows]]
    if transform == "similarity":
        fitted = fit_similarity(*pairs, mirror=best.mirrored)
    else:
        fitted = fit_bspline(*pairs) if transform == "bspline" else fit_affine(*pairs)
    return Registration(index, fitted, chances, cell, notes_on(found, target, stage, mirror == "auto"))
