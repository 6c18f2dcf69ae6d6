"""What templates need from the members of a pool, as plain arrays that hold no member's tracks.

The members' trajectories are a mixture of Gaussians. A component is a group of members that differ from the rest in
the same way, as those of one mounting or lab do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from embryodb.core.arrays import Flags, Floats, Ints, spans
from embryodb.core.arrays import members as grouped
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.registration import parameters as tuned

EPSILON = 1e-9


class Member(NamedTuple):
    """One of the embryos behind a canonical one, in the canonical space and on its clock."""

    lineage: Lineage
    cell: Ints  # its cell for each canonical cell, or -1


@dataclass(frozen=True)
class Summary:
    """Members are sampled at some stages. A canonical cell has a row for each stage in or next to its life.

    Lengths and times are in the canonical embryo's units.
    """

    times: Floats  # (stages,)
    sizes: Ints  # (stages, components): how many members of each component were filmed
    first_stage: Ints  # (cells,)
    start: Ints  # (cells + 1,): cell c owns the rows start[c]:start[c + 1], from its first stage on
    means: Floats  # (rows, components, 3): each component's mean, less the canonical position
    factors: Floats  # (rows, rank, 3), largest first: a component's covariance sums the squares of its own
    component: Ints  # (rank,): of each factor
    timing: Floats  # (cells,): the SD of the time at which a cell divides or dies

    def rows(self, cell: Ints, stage: Ints | int) -> Ints:
        """The rows of cells at a stage or, outside their lives, at the nearest one."""
        first = self.start[cell]
        return np.clip(first + stage - self.first_stage[cell], first, self.start[cell + 1] - 1)

    def truncated(self, rank: int) -> Self:
        """With only the leading factors."""
        return replace(self, factors=self.factors[:, :rank], component=self.component[:rank])

    def checked(self, cells: int) -> Self:
        """The summary with arrays of the usual types, if it is sound and is that of so many cells."""
        arrays = {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}
        stages, rows = (arrays[name].shape[:1] for name in ("times", "means"))
        components, rank = arrays["sizes"].shape[1:2], arrays["factors"].shape[1:2]
        layout = {
            "times": (float, (*stages,), 1),
            "sizes": (int, (*stages, *components), 2),
            "first_stage": (int, (cells,), 1),
            "start": (int, (cells + 1,), 1),
            "means": (float, (*rows, *components, 3), 3),
            "factors": (float, (*rows, *rank, 3), 3),
            "component": (int, (*rank,), 1),
            "timing": (float, (cells,), 1),
        }
        for name, (kind, shape, dimensions) in layout.items():
            array = arrays[name]
            typed = array.dtype.kind in ("iu" if kind is int else "iuf")
            if not (typed and array.size and (array.shape, array.ndim) == (shape, dimensions)):
                raise EmbryoDBError(
                    f"The summary's `{name}` does not fit its embryo. Make the summary again."
                )
            arrays[name] = array.astype(kind)
        sound = replace(self, **arrays)
        if not (
            all(np.isfinite(array).all() for array in arrays.values())
            and (sound.start[0], sound.start[-1]) == (0, *rows)
            and all((np.diff(rising) > 0).all() for rising in (sound.start, sound.times))
            and min(sound.sizes.min(), sound.first_stage.min(), sound.timing.min(), sound.component.min())
            >= 0
            and sound.component.max() < sound.sizes.shape[1]
        ):
            raise EmbryoDBError("The summary has impossible values. Make it again.")
        return sound


def summarise(canonical: Lineage, members: Sequence[Member]) -> Summary:
    """How the members of a pool lie about their canonical embryo, apart from an affine map at each stage."""
    times = _stage_times(canonical)
    birth, end = canonical.lifetimes
    first = (np.searchsorted(times, birth, "right") - 1).clip(0)
    stop = np.searchsorted(times, end).clip(max=len(times) - 1) + 1
    cell, stage = spans(first, stop)
    offsets, weights, filmed = _offsets(canonical, members, times, cell, stage)

    component = _components(offsets, weights)
    belongs = np.eye(component.max() + 1)[component]
    mass = weights.T @ belongs
    totals = np.einsum("nc,nra->rca", belongs, weights[..., None] * offsets, optimize=True)
    overall = totals.sum(axis=1) / mass.sum(axis=1).clip(EPSILON)[:, None]
    means = np.where(mass[..., None] > 0, totals / mass.clip(EPSILON)[..., None], overall[:, None])

    residuals = (offsets - means[:, component].swapaxes(0, 1)) * np.sqrt(weights)[..., None]
    stacks = [_principal_factors(residuals[own], weights[own] > 0) for own in belongs.T > 0]
    factors = np.concatenate(stacks)
    order = np.argsort(-(factors**2).sum(axis=(1, 2)), kind="stable")
    return Summary(
        times=times,
        sizes=(filmed.T @ belongs).astype(int),
        first_stage=first,
        start=np.r_[0, np.cumsum(stop - first)],
        means=means,
        factors=factors[order].swapaxes(0, 1),
        component=np.repeat(np.arange(len(stacks)), list(map(len, stacks)))[order],
        timing=_timing(canonical, members),
    )


def affinely_aligned(points: Floats, guide: Floats, weight: Floats) -> Floats:
    """Each of a stack of clouds (k, m, 3) after the affine map that brings it closest to a guide, which it is near."""
    centred = points - points.mean(axis=1, keepdims=True)
    radius = np.sqrt((centred**2).sum(axis=2).mean()) or 1
    design = np.concatenate([centred / radius, np.ones_like(points[..., :1])], axis=2)
    weighted, prior = (design * weight[..., None]).mT, np.diag([*[tuned.STRAIN_PRIOR] * 3, EPSILON])
    change = np.linalg.solve(weighted @ design + prior, weighted @ (guide - points))
    return points + design @ change


def _principal_factors(residuals: Floats, known: Flags) -> Floats:
    """Factors of the sample covariance of (n, rows, 3) residuals, along its principal axes."""
    flat = (residuals / np.sqrt((known.sum(axis=0) - 1).clip(1))[:, None]).reshape(len(residuals), -1)
    axes = np.linalg.eigh(flat @ flat.T)[1][:, -max(len(flat) - 1, 1) :]
    return (axes.T @ flat).reshape(-1, *residuals.shape[1:])


def _stage_times(canonical: Lineage) -> Floats:
    """Frames that are about `SUMMARY_STEP` cycles apart."""
    times = canonical.times
    age = np.r_[0, np.cumsum(np.diff(times) / canonical.cycle_length(times[1:]))]
    return times[np.union1d(np.unique(age // tuned.SUMMARY_STEP, return_index=True)[1], len(times) - 1)]


def _offsets(
    canonical: Lineage, members: Sequence[Member], times: Floats, cell: Ints, stage: Ints
) -> tuple[Floats, Floats, Flags]:
    """Each member's offsets (n, rows, 3), their robust weights (n, rows), and where it was filmed (n, stages)."""
    time, (birth, end) = times[stage], canonical.lifetimes
    guide = canonical.position[canonical.rows_at_time(cell, time)]
    alive, cycle = (birth[cell] <= time) & (time <= end[cell]), canonical.cycle_length(time)
    positions, known = np.empty((len(members), *guide.shape)), np.empty((len(members), len(cell)), bool)
    for number, (lineage, own) in enumerate(members):
        rows = lineage.rows_at_time(own[cell].clip(0), time)
        positions[number] = lineage.position[rows]
        outside = np.abs(time - np.clip(time, lineage.times[0], lineage.times[-1])) / cycle
        stale = np.abs(time - lineage.time[rows]) / cycle
        known[number] = (own[cell] >= 0) & (outside < tuned.SUMMARY_STEP / 2) & (stale < tuned.STALE)

    offsets, weights = np.zeros(positions.shape), np.zeros(known.shape)
    filmed = np.zeros((len(members), len(times)), bool)
    for index, rows in enumerate(grouped(stage, len(times))):
        has = known[:, rows] & alive[rows]
        here = np.flatnonzero(has.sum(axis=1) > alive[rows].sum() / 2)
        if len(here) < 2:
            continue
        block, has = np.ix_(here, rows), has[here]
        filmed[here, index] = True
        found = offsets[block] = affinely_aligned(positions[block], guide[rows], has * 1.0) - guide[rows]
        misfit = ((found**2).sum(axis=2) * has).sum(axis=1) / has.sum(axis=1) + EPSILON
        weights[block] = (
            known[block] * (tuned.OUTLYING_MEMBER * np.median(misfit) / misfit).clip(max=1)[:, None]
        )
    return offsets * (weights > 0)[..., None], weights, filmed


def _components(offsets: Floats, weights: Floats) -> Ints:
    """Each member's component, the largest being 0.

    The clusters of a dendrogram are split off while that predicts the members better, each left out in turn.
    """
    count, seen = len(offsets), (weights > 0).astype(float)
    component = np.zeros(count, int)
    if count < 2 * tuned.FEWEST_IN_COMPONENT:
        return component
    mean = (weights[..., None] * offsets).sum(axis=0) / weights.sum(axis=0).clip(EPSILON)[:, None]
    flat = ((offsets - mean) * np.sqrt(weights)[..., None]).reshape(count, -1)
    gram = flat @ flat.T / (seen @ seen.T).clip(1) + EPSILON * np.eye(count)
    cosine = gram / np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
    tree = hierarchy.linkage(squareform((1 - cosine).clip(0), checks=False), "average")
    clusters = [np.isin(np.arange(count), node.pre_order()) for node in hierarchy.to_tree(tree, True)[1]]

    def cost(component: Ints) -> float:
        others = 1 - np.eye(count)
        fellows = (component[:, None] == component) * others
        shares = fellows + tuned.MEAN_PRIOR * others / (count - 1)
        contrast = np.eye(count) - shares / shares.sum(axis=1, keepdims=True)
        errors = np.vecdot(contrast @ gram, contrast).clip(EPSILON)
        return float(np.log(errors).sum() + tuned.COMPONENT_COST * component.max())

    for new in range(1, tuned.MOST_COMPONENTS):
        splits = (np.where(cluster, new, component) for cluster in clusters)
        large = (split for split in splits if np.bincount(split).min() >= tuned.FEWEST_IN_COMPONENT)
        component = min([component, *large], key=cost)
        if component.max() < new:
            break
    return np.argsort(np.argsort(-np.bincount(component), kind="stable"))[component]


def _timing(canonical: Lineage, members: Sequence[Member]) -> Floats:
    """Each cell's own SD over the members, drawn towards the usual one."""
    end, fate = canonical.lifetimes[1], canonical.cells.fate
    cycle, lead = canonical.cycle_length(end), np.full((len(members), len(end)), np.nan)
    for number, (lineage, own) in enumerate(members):
        both = (own >= 0) & (fate == "division") & (lineage.cells.fate[own] == "division")
        lead[number, both] = ((lineage.lifetimes[1][own] - end) / cycle)[both]
    known = np.isfinite(lead)
    count, prior = known.sum(axis=0), tuned.TIMING_PRIOR
    squares = np.minimum(np.nan_to_num(lead) ** 2, tuned.TIMING_OUTLIER**2)
    return cycle * np.sqrt((squares.sum(axis=0) + prior * tuned.TIMING**2) / ((count - 1).clip(0) + prior))
