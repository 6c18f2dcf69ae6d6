"""The default method: from a cloud of nuclei to its stage, its transform and each nucleus's cell."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.special import expit

from embryodb.lineage import Cells
from embryodb.lineage.model import Floats, Ints
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.search import Explanations, Models, Search
from embryodb.registration.shaking import shaken
from embryodb.registration.target import Target
from embryodb.registration.transforms import Transform, fit_affine, fit_bspline, fit_similarity

Mirror = Literal["auto", "no", "yes"]
Kind = Literal["bspline", "affine", "similarity"]

HANDS = {"auto": (1, -1), "no": (1,), "yes": (-1,)}
LEAST = 0.02  # the probability of the least candidate that is kept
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
        return Failure(_outside(count, target, None) or _UNLIKE)
    rng = np.random.default_rng(seed)
    found = Search(nuclei, models, stage, rng).explain(HANDS[mirror])
    best, real = found.fits[0], _realness(found)
    if reason := _outside(count, target, best.template.index if real >= 0.5 else None):
        return Failure(reason)
    if real < 0.5:
        return Failure(_UNLIKE + (" Or try --mirror auto." if mirror != "auto" else ""))

    shape = count, len(target.lineage.cells)
    each = []
    for fit in found.fits:
        own = shaken(fit, rng)
        each.append(sparse.csr_array((own.data, fit.template.cell[own.indices], own.indptr), shape))
    chances = sum(real * weight * own for weight, own in zip(found.weights, each, strict=True))
    # The likeliest pose names all the nuclei: a patchwork of rival poses would be no embryo.
    result = Registration(
        best.template.index, Transform(), each[0], consistent(each[0], target.lineage.cells)
    )
    matched = result.cell >= 0
    pairs = (
        nuclei.position[matched],
        target.places(result.cell[matched], result.index),
        result.probability[matched],
    )
    if transform == "similarity":
        fitted = fit_similarity(*pairs, mirror=best.mirrored)
    else:
        fitted = fit_bspline(*pairs) if transform == "bspline" else fit_affine(*pairs)
    return replace(result, transform=fitted, chances=chances, notes=_notes(found, target, stage, mirror))


_UNLIKE = (
    "It fits no better than an unrelated cloud would. Is it another species or stage, or badly segmented?"
)


def _realness(found: Explanations) -> float:
    """The probability that the specimen and the target are alike at all.

    An unrelated cloud can have some gain, above all if it is small or has the same outline, but then it fits
    about as well in several poses. So does a symmetric embryo, but far better in those than in the rest.
    """
    best = found.fits[0]
    root = np.sqrt(len(best.points))
    alone = found.lead / root - 2.2 + 2 * min(best.gain, 0.3)
    stands_out = max(alone, (found.contrast - 0.8) * root)
    return float(expit(3 * min(stands_out, (best.gain + 0.22) * root)))


def _outside(count: int, target: Target, index: int | None) -> str | None:
    """Why a specimen lies outside the target's movie, if it does. `index` is the frame that fits, if any."""
    counts = target.counts[target.usable]
    if len(counts) < 2:
        return None
    most, first = counts.max(), counts[0]
    if count > 1.1 * most + 2 and (index is None or target.counts[index] > 0.9 * most):
        side, limit = "older than the target's movie, which never has more than", most
    elif count < 0.72 * first and (index is None or target.counts[index] < 1.1 * first):
        side, limit = "younger than the target's movie, which starts with", first
    else:
        return None
    return f"With {count:,} nuclei it seems {side} {limit:,.0f}. Use a target that covers its stage."


def consistent(chances: sparse.csr_array, cells: Cells) -> Ints:
    """Take matches from the likeliest down, where neither the nucleus nor any of the cell's line is taken."""
    pairs = chances.tocoo()
    order = np.argsort(-pairs.data, kind="stable")[: np.count_nonzero(pairs.data >= LEAST)]
    chosen, taken = np.full(chances.shape[0], -1), np.zeros(len(cells), bool)
    for nucleus, cell in zip(pairs.row[order].tolist(), pairs.col[order].tolist(), strict=True):
        if chosen[nucleus] < 0 and not taken[clone := slice(cell, cells.subtree_end[cell])].any():
            chosen[nucleus], taken[clone] = cell, True
    return chosen


def _notes(found: Explanations, target: Target, stage: float | None, mirror: Mirror) -> tuple[str, ...]:
    best, times, notes = found.fits[0], target.lineage.times, []
    rivals = [fit for fit, weight in zip(found.fits[1:], found.weights[1:], strict=True) if weight > 0.05]
    if best.mirrored:
        notes.append(
            "Its mirror image fits better, and was used." if mirror == "auto" else "It was mirrored."
        )
    if other := [fit for fit in rivals if fit.mirrored != best.mirrored]:
        how = (
            "a little better" if not best.mirrored and other[0].evidence > best.evidence else "about as well"
        )
        notes.append(
            f"The {'unmirrored' if best.mirrored else 'mirror'} image fits {how}, which lowers the "
            "probabilities. If you know the handedness, give --mirror no or yes."
        )
    if len(rivals) > len(other):
        notes.append("Another pose fits about as well, which lowers the probabilities. Give --landmarks.")
    if len(times) > 1 and best.template.index == target.usable[-1]:
        notes.append("It fits the target's last frame best, and may be older than the movie.")
    if stage is not None and abs(times[best.template.index] - stage) > target.cycle(best.template.index) / 2:
        notes.append(f"Its nuclei disagree with the declared stage of {stage:g} min.")
    return tuple(notes)
