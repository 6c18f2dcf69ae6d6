"""What a target embryo looks like in one frame: the cells that may be there, where, and how they vary.

A pool's members enter through a summary, of plain arrays that hold no member's tracks. Their trajectories are a
mixture of Gaussians, whose components are groups that differ from the rest alike, as those of one mounting or lab do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial import KDTree
from scipy.spatial.distance import squareform
from scipy.special import ndtr

from embryodb.core.arrays import Flags, Floats, Ints, spans
from embryodb.core.arrays import members as grouped
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.core.neighbours import SPACING_NEIGHBOURS, local_spacing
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


@dataclass(frozen=True, eq=False)
class Template:
    """The candidate cells of one frame, in pre-order. A mother and her daughters may both be candidates.

    Positions are measured from `centre`, in units of `spacing`. A stack of factors (k, m, 3) stands for the
    covariance that is the sum of their outer products.
    """

    index: int  # into the target's frames
    component: int | None  # of the summary's mixture; None for all members alike
    cell: Ints
    mother: Ints  # the mother's place among the candidates, or -1
    subtree_end: Ints  # the place after its last descendant
    born: Floats  # the probability of having been born
    ended: Floats  # and, if so, of having divided or gone
    presence: Floats  # the share of embryos that have the cell at all
    ancestors: Ints  # (generations, m), the mother first; a root stands for its own ancestors
    centre: Floats
    spacing: float
    mean: Floats  # (m, 3)
    local_spacing: Floats
    factors: dict[str, Floats]  # stacks, by the names that the covariance's terms use
    members: float  # how many were filmed at this stage, each by its weight
    contacts: sparse.csr_array | None  # (m, m): 1 for candidates that would touch

    @cached_property
    def weight(self) -> Floats:
        """The probability that each candidate is there."""
        return self.born * (1 - self.ended) * self.presence

    @property
    def reliability(self) -> float:
        """How far the members' covariance can be relied on, from 0 to 1."""
        return self.members / (self.members + tuned.HALF_RELIABLE)

    def place_of(self, cell: Ints) -> Ints:
        """Where the target's cells are among the candidates, or -1."""
        place = np.searchsorted(self.cell, cell).clip(max=len(self.cell) - 1)
        return np.where(self.cell[place] == cell, place, -1)


class Target:
    """A live, fixed or canonical embryo to register onto. Frames are given by their index in `lineage.frames`.

    Args:
        summary: Of its members, if it has any.
        presence: Each cell's share of embryos.
    """

    def __init__(self, lineage: Lineage, summary: Summary | None = None, presence: Floats | None = None):
        self.lineage, self.summary = lineage, summary
        self.presence = np.ones(len(lineage.cells)) if presence is None else presence.clip(tuned.RAREST, 1)
        self.counts = np.bincount(lineage.frame_index, self.presence[lineage.cell], len(lineage.times))
        self.cycle = lineage.cycle_length(lineage.times)
        # Where tracking fades out, frames would pass for those of a younger embryo.
        reached = np.maximum.accumulate(np.minimum(self.counts, np.r_[0, self.counts[:-1]]))
        least = np.maximum(tuned.FADED * reached, min(tuned.FEWEST_CELLS, self.counts.max()))
        self.usable = np.flatnonzero(self.counts >= least)

    def nearest(self, time: float) -> int:
        """The usable frame nearest to a time."""
        return int(self.usable[np.abs(self.lineage.times[self.usable] - time).argmin()])

    def beside(self, index: int, cycles: float) -> set[int]:
        """The usable frames about so many cell cycles before and after one, or else the next ones."""
        away = self.lineage.times[self.usable] - self.lineage.times[index]
        miss = np.abs(np.abs(away) - cycles * self.cycle[index])
        return {int(self.usable[side][miss[side].argmin()]) for side in (away < 0, away > 0) if side.any()}

    def components(self, index: int) -> list[int | None]:
        """None, for all members alike, and the mixture's components if several were filmed at a frame."""
        if self.summary is None:
            return [None]
        sizes = self.summary.sizes[np.abs(self.summary.times - self.lineage.times[index]).argmin()]
        return [None, *np.flatnonzero(sizes).tolist()] if np.count_nonzero(sizes) > 1 else [None]

    def rows(self, cell: Ints, index: int) -> Ints:
        """The nuclei of cells in a frame or, if they are not alive then, the nearest in time."""
        return self.lineage.rows_at_time(cell, self.lineage.times[index])

    def places(self, cell: Ints, index: int) -> Floats:
        return self.lineage.position[self.rows(cell, index)]

    def contact_rows(self, index: int) -> Ints:
        """The pairs of nuclei whose cells touch in a frame."""
        rows = self.lineage.contacts.rows if self.lineage.contacts else np.zeros((0, 2), int)
        return rows[self.lineage.frame_index[rows[:, 0]] == index]

    def template(self, index: int, component: int | None = None) -> Template:
        lineage, cells = self.lineage, self.lineage.cells
        now, cycle = lineage.times[index], self.cycle[index]
        born, ended = self._lives(index)
        cell = np.flatnonzero((born > tuned.RARE) & (ended < 1 - tuned.RARE))
        born, ended = born[cell], np.minimum(ended[cell] / born[cell], 1 - tuned.RARE)
        weight = born * (1 - ended)
        place = np.full(len(cells) + 1, -1)
        place[cell] = np.arange(len(cell))
        ancestors = [cell]
        for _ in range(tuned.KIN_GENERATIONS):
            above = cells.parent[ancestors[-1]]
            ancestors.append(np.where(above < 0, ancestors[-1], above))

        here = self.places(cell, index)
        offset, members, factors = self._from_members(cell, index, component)
        if len(self.usable) > 1:
            paths = self._followed(*np.meshgrid(cell, now + np.array(tuned.LAGS) * cycle))
            movement = affinely_aligned(paths, here, weight) - here
            smoothing = movement.mean(axis=0)
            offset = offset + tuned.SMOOTHING * smoothing / max(members, 1)
            later, earlier = (self._at(cell, now + side * tuned.VELOCITY_LAG * cycle) for side in (1, -1))
            factors |= {
                "velocity": (later - earlier)[None] / 2,
                "movement": (movement - smoothing) / np.sqrt(len(movement)),
            }

        mean = here + offset
        likely = mean[weight >= min(0.5, np.median(weight))]
        local = local_spacing(KDTree(likely).query(mean, range(2, SPACING_NEIGHBOURS + 2))[0])
        spacing, centre = float(np.nanmedian(local)), np.average(mean, axis=0, weights=weight)
        return Template(
            index=index,
            component=component,
            cell=cell,
            mother=place[cells.parent[cell]],
            subtree_end=np.searchsorted(cell, cells.subtree_end[cell]),
            born=born,
            ended=ended,
            presence=self.presence[cell],
            ancestors=np.array(ancestors[1:]),
            centre=centre,
            spacing=spacing,
            mean=(mean - centre) / spacing,
            local_spacing=np.clip(np.nan_to_num(local / spacing), *tuned.LOCAL_SPACING_RANGE),
            factors={name: stack / spacing for name, stack in factors.items()},
            members=members,
            contacts=self._contacts(index, cell),
        )

    @cached_property
    def _ends(self) -> tuple[Floats, Floats]:
        """When each cell is due to divide or to be gone, and the SD of that."""
        lineage, end = self.lineage, self.lineage.lifetimes[1]
        step = float(np.median(np.diff(lineage.times))) if len(lineage.times) > 1 else 1.0
        sd = self.summary.timing if self.summary else tuned.TIMING_ALONE * lineage.cycle_length(end)
        return end + step / 2 * (lineage.cells.fate == "death"), np.maximum(sd, step / 2)

    def _lives(self, index: int) -> tuple[Floats, Floats]:
        """For each cell, the probability that it has been born by a frame, and that it has ended."""
        lineage, cells, (birth, end) = self.lineage, self.lineage.cells, self.lineage.lifetimes
        now, (due, sd) = lineage.times[index], self._ends
        lead = (now - due) / sd
        share, wider = tuned.TIMING_TAIL
        passed = (1 - share) * ndtr(lead) + share * ndtr(lead / wider)
        # A track that starts or is lost is there or not: only divisions and deaths vary in time.
        ended = np.where(lineage.censored[1], end < now, passed)
        return np.where(cells.parent < 0, birth <= now, ended[cells.parent]), ended

    def _from_members(
        self, cell: Ints, index: int, component: int | None
    ) -> tuple[Floats, float, dict[str, Floats]]:
        """A component's offset from the canonical positions, the number of members, and their factors."""
        summary, now = self.summary, self.lineage.times[index]
        if summary is None:
            return np.zeros((len(cell), 3)), 0, {}
        stages = np.argsort(np.abs(summary.times - now), kind="stable")[: tuned.STAGES_BLENDED]
        if not (sizes := summary.sizes[stages[0]]).any():
            return np.zeros((len(cell), 3)), 0, {}
        below, part = divmod(np.interp(now, summary.times, np.arange(len(summary.times))), 1)
        before, after = (summary.means[summary.rows(cell, int(below) + step)] for step in (0, 1))
        means = ((1 - part) * before + part * after).swapaxes(0, 1)
        own = component is None or np.arange(len(sizes)) == component
        # The other components' members count too, but all together only like a few more of its own.
        for_mean, weight = (
            np.where(own, np.ones(len(sizes)), min(prior / sizes.sum(), 1))
            for prior in (tuned.MEAN_PRIOR, tuned.COVARIANCE_PRIOR)
        )
        offset = np.average(means, axis=0, weights=for_mean * sizes)
        stages = stages[summary.sizes[stages].any(axis=1)]
        share = (weight * (sizes - 1).clip(0))[summary.component] / len(stages)
        within = [summary.factors[summary.rows(cell, stage)] * np.sqrt(share)[:, None] for stage in stages]
        between = (means - offset) * np.sqrt(weight * sizes)[:, None, None]
        stack = np.concatenate([*(each.swapaxes(0, 1) for each in within), between])
        members = float(weight @ sizes)
        return offset, members, {"members": stack / np.sqrt(max(members - 1, 1))}

    def _at(self, cell: Ints, time: Floats | float) -> Floats:
        return self.lineage.position[self.lineage.rows_at_time(cell, time)]

    def _followed(self, cell: Ints, time: Floats) -> Floats:
        """Where cells are at times. An unborn one moves with its mother, a divided one with its daughters."""
        lineage, cells = self.lineage, self.lineage.cells
        found, mother = self._at(cell, time), cells.parent[cell]
        early = (lineage.time[cells.first_row[cell]] > time) & (mother >= 0)
        found[early] += self._at(mother[early], time[early]) - lineage.position[cells.last_row[mother[early]]]
        late = (lineage.time[cells.last_row[cell]] < time) & (cells.subtree_end[cell] > cell + 1)
        first = cell[late] + 1
        second = cells.subtree_end[first]
        second = np.where(second < cells.subtree_end[cell[late]], second, first)
        found[late] = (self._at(first, time[late]) + self._at(second, time[late])) / 2
        return found

    def _contacts(self, index: int, cell: Ints) -> sparse.csr_array | None:
        """The contacts of a frame, passed on to the mothers and daughters of the cells in it."""
        parent, ends = self.lineage.cells.parent, self.lineage.cell[self.contact_rows(index)].T
        if not ends.size:
            return None
        shape, child = (len(parent),) * 2, np.flatnonzero(parent >= 0)
        touching = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape)
        down = sparse.csr_array((np.ones(len(child)), (child, parent[child])), shape)
        kin = (sparse.eye_array(len(parent)) + down + down.T).tocsr()[cell]
        return (kin @ (touching + touching.T) @ kin.T + down[cell] @ down[cell].T).sign()
