"""The default method: from a cloud of nuclei to its stage, its transform and each nucleus's cell.

Many starting poses get a cheap fit. The best are improved by local search, and only those get a full one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax

from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import affine, squares
from embryodb.core.parallel import stream
from embryodb.core.point_cloud import PointCloud
from embryodb.registration import parameters as tuned
from embryodb.registration.belief_propagation import MANY_CELLS, consistent
from embryodb.registration.covariance import AFFINE, Model
from embryodb.registration.diagnostics import UNLIKE, notes_on, outside_movie, relatedness
from embryodb.registration.expectation_propagation import Fit
from embryodb.registration.mcmc import sampled
from embryodb.registration.pose_search import Shape, landmark_pose, starting_poses
from embryodb.registration.published import match_clouds, stage_by_count
from embryodb.registration.template import Target, Template
from embryodb.registration.transforms import Transform, fit_affine, fit_bspline, fit_similarity

Mirror = Literal["auto", "no", "yes"]
Kind = Literal["bspline", "affine", "similarity"]

CHIRALITIES = {"auto": (False, True), "no": (False,), "yes": (True,)}  # whether the cloud is mirrored


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class Registration:
    index: int  # of the target's frame
    transform: Transform
    probabilities: sparse.csr_array  # (nuclei, the target's cells): of each match
    cell: Ints  # each nucleus's best cell, or -1; never a cell twice, nor a cell and its descendant
    notes: tuple[str, ...] = ()

    @property
    def probability(self) -> Floats:
        """Of each nucleus's best cell."""
        return self.probabilities[np.arange(len(self.cell)), self.cell] * (self.cell >= 0)


class Models:
    """A target's models by frame and component, built when first needed and shared between specimens."""

    def __init__(self, target: Target):
        self.target = target
        self.rough, self.full, self.shape = cache(self._rough), lru_cache(2)(self._full), cache(Shape)

    def _rough(self, index: int, component: int | None) -> Model:
        return Model(self.target.template(index, component), tuned.ROUGH_ANCHORS, tuned.ROUGH_RANK)

    def _full(self, template: Template) -> Model:
        cells, (fewest, most) = len(template.cell), tuned.ANCHOR_RANGE
        fewest = min(max(template.weight.sum(), tuned.FEWEST_ANCHORS), fewest)
        useful = np.clip(tuned.ANCHORS_PER_MEMBER * template.members, fewest, most)
        affordable = max(tuned.MOST_ANCHOR_PAIRS / cells, tuned.FEWEST_ANCHORS)
        return Model(template, int(min(useful, affordable)))


def identify(
    cloud: PointCloud,
    models: Models,
    *,
    stage: float | None = None,
    mirror: Mirror = "auto",
    transform: Kind = "bspline",
    seed: int = 0,
) -> Registration | Failure:
    """Register nuclei onto a target. Their labels are landmarks, and `stage` is a prior on the target's clock."""
    target, count = models.target, len(cloud)
    counts = target.counts[target.usable]
    if not counts.min() / tuned.UNEQUAL <= count <= counts.max() * tuned.UNEQUAL:
        return Failure(outside_movie(target, count, None, stage) or UNLIKE)
    found = Search(cloud, models, stage, np.random.default_rng(seed)).posterior(CHIRALITIES[mirror])
    if reason := outside_movie(target, count, found.fits[0] if found else None, stage):
        return Failure(reason)
    if not found:
        return Failure(UNLIKE + (" Or try --mirror auto." if mirror != "auto" else ""))

    best, shape = found.fits[0], (count, len(target.lineage.cells))
    each = [
        sparse.csr_array((own.data, fit.template.cell[own.indices], own.indptr), shape)
        for fit, own in zip(found.fits, found.probabilities, strict=True)
    ]
    mixed = sum(found.related * weight * own for weight, own in zip(found.weights, each, strict=True))
    # The likeliest pose names all the nuclei: a patchwork of rival poses would be no embryo.
    cell, index = consistent(each[0], target.lineage.cells.subtree_end), best.template.index
    rows = np.flatnonzero(cell >= 0)
    pairs = cloud.position[rows], target.places(cell[rows], index), each[0][rows, cell[rows]]
    if transform == "similarity":
        fitted = fit_similarity(*pairs, mirror=best.mirrored)
    else:
        fitted = fit_bspline(*pairs) if transform == "bspline" else fit_affine(*pairs)
    notes = notes_on(found.fits, found.weights, target, stage, mirror == "auto")
    return Registration(index, fitted, mixed, cell, notes)


def identify_by_published_method(
    cloud: PointCloud,
    target: Target,
    judge: Registration,
    method: str,
    transform: Kind,
    model: Path | None,
    seed: int,
) -> Registration:
    """A published method's stage, transform and matches. `judge` gives the chirality and the probabilities."""
    lineage = target.lineage
    index = int(target.usable[stage_by_count(len(cloud), target.counts[target.usable])])
    rows = lineage.rows_at(lineage.frames[index])
    flip = np.array([1, 1, -1 if judge.transform.mirrored else 1, 1])
    points, marked = cloud.position * flip[:3], cloud.labelled
    volumes = None if cloud.volume is None or lineage.volume is None else (cloud.volume, lineage.volume[rows])
    contacts = None
    if cloud.contacts is not None and len(theirs := target.contact_rows(index)):
        contacts = cloud.contacts, np.searchsorted(rows, theirs)
    found = match_clouds(
        points,
        lineage.position[rows],
        method=method,
        transform=transform,
        landmarks=(points[marked], target.places(cloud.label[marked], index)),
        volumes=volumes,
        contacts=contacts,
        model=model,
        seed=seed,
    )
    matched = np.flatnonzero(found.target >= 0)
    cell = np.where(found.target >= 0, lineage.cell[rows[found.target]], -1)
    chosen = sparse.csr_array((np.ones(len(matched)), (matched, cell[matched])), judge.probabilities.shape)
    fitted = Transform(found.transform.matrix * flip, found.transform.spline)
    result = replace(
        judge, index=index, transform=fitted, probabilities=judge.probabilities * chosen, cell=cell
    )
    if result.probability.sum() < judge.probability.sum() * tuned.LEAST_AGREEMENT:
        return replace(
            result, notes=(*result.notes, "The default method disagrees with most of these matches.")
        )
    return result


class Posterior(NamedTuple):
    fits: list[Fit]  # distinct poses, the likeliest first
    probabilities: list[sparse.csr_array]  # for each, of each nucleus being each of its candidates
    weights: Floats  # the poses' probabilities, if the specimen is like the target at all
    related: float  # the probability that it is


class Shortlist(NamedTuple):
    """The best rough fits of distinct poses. See `relatedness` for the rest."""

    fits: list[Fit]
    contrast: float
    lead: float

    def related(self, log_ratio: float = np.inf) -> float:
        return relatedness(len(self.fits[0].points), log_ratio, self.contrast, self.lead)


@dataclass(frozen=True)
class Search:
    """The search over poses, stages, components and cuts for one specimen."""

    cloud: PointCloud
    models: Models
    stage: float | None
    rng: np.random.Generator

    @property
    def root(self) -> float:
        """The noise in a log evidence grows with this."""
        return float(np.sqrt(len(self.cloud)))

    @property
    def blurs(self) -> Floats:
        """The annealing schedule of a rough fit."""
        return np.linspace(
            tuned.FIRST_BLUR, 0, int(np.clip(self.root / tuned.NUCLEI_PER_STEP, *tuned.STEP_RANGE))
        )

    def posterior(self, chiralities: Sequence[bool]) -> Posterior | None:
        """The poses and stages that fit, if any."""
        short = self._shortlist(chiralities, [0])
        for hidden in tuned.HIDDEN_SHARES:
            if short.contrast > tuned.SETTLED_CONTRAST or short.lead > tuned.SETTLED_LEAD * self.root:
                break
            partial = self._shortlist(chiralities, hidden)
            if partial.related() > 0.5 and self._score(partial.fits[0]) > self._score(short.fits[0]):
                short = partial
        if short.related() < 0.5:
            return None

        # Evidence is noisier than the model believes, and the more so the more of it there is.
        signal = len(self.cloud) * max(short.contrast, short.fits[0].log_ratio)
        temperature = max(self.root / 2, tuned.EVIDENCE_NOISE * signal)
        twins = [self.twin(short.fits[0])] if short.fits[0].mirrored and False in chiralities else []
        fits = self._likely(self._distinct([*short.fits, *twins]), temperature, tuned.LEAST_ROUGH)[0]
        fits = self._distinct(self._perturbed(self._climbed(fit), len(fits) > 1) for fit in fits)
        fits, weights = self._likely(fits, temperature, tuned.LEAST_REFINED)
        probabilities = dict(sampled(self._full(fit), self.rng) for fit in fits[: tuned.RIVALS])
        fits, shares = self._likely(self._distinct(probabilities), temperature, 0)
        shares *= 1 - weights[tuned.RIVALS :].sum()
        if (related := short.related(fits[0].log_ratio)) < 0.5:
            return None
        return Posterior(fits, [probabilities[fit] for fit in fits], shares, related)

    def twin(self, fit: Fit) -> Fit:
        """The best fit of the other chirality that is this one reflected in a principal plane of the template.

        A bilateral embryo fits both ways. If the search had missed one, the other would seem certain.
        """
        axes = np.linalg.eigh(np.cov(fit.template.mean.T, aweights=fit.template.weight))[1].T
        pose = fit.moved_to(fit.model).pose
        reflections = affine(np.eye(3) - 2 * axes[:, :, None] * axes[:, None], np.zeros(3))
        twins = (Fit(fit.model, self.cloud, each @ pose, fit.hyper.cut) for each in reflections)
        return self._run(twins, self.blurs[:2])[0].run(self.blurs[2:]).run([0, 0], settle=1)

    def _score(self, fit: Fit) -> float:
        """The log evidence, with the declared stage and the landmarks as priors."""
        target, index, late = self.models.target, fit.template.index, 0.0
        if self.stage is not None:
            late = (target.lineage.times[index] - self.stage) / (tuned.STAGE_SD * target.cycle[index])
        priors = tuned.LANDMARK_WORTH * fit.landmarks.met(fit.points) - np.log1p(late**2) / 2
        return float(fit.evidence + self.root * priors)

    def _distinct(self, fits: Iterable[Fit]) -> list[Fit]:
        """The best fit of each pose, best first."""
        fits = sorted(fits, key=self._score, reverse=True)
        mirrored, sample = np.array([fit.mirrored for fit in fits]), 1 + len(self.cloud) // tuned.POSE_SAMPLE
        places = np.array([fit.points[::sample] * fit.template.spacing for fit in fits])
        reach = np.clip(tuned.SAME_POSE * np.cbrt(len(self.cloud)), *tuned.SAME_POSE_RANGE)
        near = squares(places[:, None] - places) < (reach * fits[0].template.spacing) ** 2
        same = (near.mean(axis=2) > 0.5) & (mirrored[:, None] == mirrored)
        kept: list[int] = []
        for place in range(len(fits)):
            if not same[place, kept].any():
                kept.append(place)
        return [fits[place] for place in kept]

    def _likely(self, fits: list[Fit], temperature: float, least: float) -> tuple[list[Fit], Floats]:
        """The fits with more than some probability, likeliest first, and their probabilities."""
        odds = np.array([self._score(fit) / temperature for fit in fits])
        mirrored = np.array([fit.mirrored for fit in fits])
        good = ~mirrored & (np.array([fit.log_ratio for fit in fits]) > tuned.GOOD_UNMIRRORED)
        if good.any():
            odds[mirrored] -= np.clip(odds.max() - odds[good].max(), 0, tuned.MIRROR_HANDICAP)
        weights = softmax(odds + np.log(tuned.MIRROR_ODDS) * mirrored)
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights > least)]
        return [fits[place] for place in order], weights[order]

    def _rough_fits(self, chiralities: Sequence[bool], hidden: float) -> list[Fit]:
        """At the best starts, supposing that a share of the embryo lies beyond the stack."""
        models = [self.models.rough(index, None) for index in self._stages(len(self.cloud) / (1 - hidden))]
        return [fit for mirror in chiralities for fit in self._starts(models, mirror, hidden)]

    def _run(self, fits: Iterable[Fit], blurs: Iterable[float], settle: int = 0) -> list[Fit]:
        """`Fit.run` each once, and give them best first. Only a large cloud leaves threads anything to do."""
        each = stream if len(self.cloud) > MANY_CELLS else map
        return sorted(
            each(lambda fit: fit.run(blurs, settle), dict.fromkeys(fits)), key=self._score, reverse=True
        )

    def _starts(self, models: list[Model], mirror: bool, hidden: float) -> list[Fit]:
        cloud, count = self.cloud, tuned.STARTS
        found = [
            (start, model)
            for model in models
            for start in starting_poses(
                cloud.position, self.models.shape(model.template), mirror, count, hidden
            )
        ]
        found.sort(key=lambda each: -each[0].score)
        # The best are often one pose at several stages, so the rest are other poses at the best stage.
        chosen = found[:2] + [each for each in found[2:] if each[1] is found[0][1]][: count - 1]
        if self.stage is not None:
            declared = self.models.target.nearest(self.stage)
            chosen.append(next(each for each in found if each[1].template.index == declared))
        marked = [] if hidden else [(model, landmark_pose(cloud, model.template, mirror)) for model in models]
        fits = [Fit(model, cloud, start.pose, start.cut) for start, model in chosen]
        return fits + [Fit(model, cloud, pose) for model, pose in marked if pose is not None]

    def _stages(self, cells: float) -> list[int]:
        """A few frames, spread over those with about so many cells, and the declared one."""
        target, (low, high) = self.models.target, tuned.COUNT_RANGE
        ratio = np.log(target.counts[target.usable] / cells)
        off = np.maximum(ratio - high, low - ratio).clip(0)
        fitting = target.usable[np.isclose(off, off.min())]
        times, cycle = target.lineage.times[fitting], target.cycle[fitting[len(fitting) // 2]]
        many = np.clip(round(np.ptp(times) / tuned.STAGE_STEP / cycle), 1, tuned.MOST_STAGES)
        wanted = np.quantile(times, (np.arange(many) + 0.5) / many, method="nearest").tolist()
        return sorted({target.nearest(time) for time in (*wanted, self.stage) if time is not None})

    def _shortlist(self, chiralities: Sequence[bool], hidden: Sequence[float]) -> Shortlist:
        """Race the starts. The best few go on, with one from the middle as a control until the race is won."""
        count, blurs = len(self.cloud), self.blurs
        running = self._run(
            (fit for share in hidden for fit in self._rough_fits(chiralities, share)), blurs[:2]
        )
        fits = self._distinct(running)
        control = fits[max(len(fits) // 2, min(tuned.KEPT, len(fits) - 1))]
        early = max(tuned.EARLY_MARGIN[0] * self.root, tuned.EARLY_MARGIN[1] * count)

        def lead() -> float:
            return fits[0].evidence - fits[:3][-1].evidence - any(hidden) * tuned.CUT_LEAD * self.root

        won = lead() > max(early, tuned.SETTLED_LEAD * self.root)
        for rest, settle, margin, most in (
            (blurs[2:], 0, early, None),
            ([0, 0], 1, tuned.KEPT_MARGIN * self.root, tuned.KEPT),
        ):
            close = [fit for fit in running[:most] if self._score(fit) > self._score(fits[0]) - margin]
            running = self._distinct(self._run(close if won else [*close, *fits[:3], control], rest, settle))
            fits = self._distinct([*running, *fits[:3]])
        return Shortlist(running, fits[0].log_ratio - control.log_ratio, lead())

    def _climbed(self, fit: Fit) -> Fit:
        """Hill climbing: try the other components, with and without a cut, and frames in ever smaller steps."""
        target = self.models.target

        def best_of(fits: list[Fit]) -> Fit:
            # The fit in hand takes the same steps as its neighbours, or they would win by those alone.
            return self._run([fit.moved_to(fit.model), *fits], tuned.NEIGHBOUR_BLURS, settle=1)[0]

        tried = {fit.template.index}
        for step in (tuned.STAGE_STEP / 2, tuned.STAGE_STEP / 4):
            index, cut = fit.template.index, fit.fitted_cut() if fit.hyper.cut is None else None
            others = (other for other in target.components(index) if other != fit.template.component)
            rivals = [fit.moved_to(self.models.rough(index, other)) for other in others]
            if cut is not fit.hyper.cut:
                rivals.append(fit.moved_to(fit.model))
                rivals[-1].hyper = replace(fit.hyper, cut=cut)
            fit = best_of(rivals) if rivals else fit
            for _ in range(tuned.MOST_STAGES):
                if not (beside := sorted(target.beside(fit.template.index, step) - tried)):
                    break
                tried.update(beside)
                fit = best_of([fit.moved_to(self.models.rough(at, fit.template.component)) for at in beside])
        return fit

    def _perturbed(self, fit: Fit, rivalled: bool) -> Fit:
        """Iterated local search, since a sheet of cells can lock in one row out of place."""
        idle, patience = 0, tuned.PATIENCE[2 if rivalled else _is_unclear(fit)]
        for _ in range(3 * patience):
            perturbation = self.rng.normal(0, tuned.PERTURBATION, fit.model.modes.shape[2] - AFFINE)
            other = fit.moved_to(fit.model, perturbation).run(tuned.PERTURBED_BLURS, settle=1)
            idle = 0 if other.evidence > fit.evidence + tuned.LEAST_GAIN else idle + 1
            fit = max(fit, other, key=self._score)
            if idle == patience:
                break
        return fit

    def _full(self, fit: Fit) -> Fit:
        full = fit.moved_to(self.models.full(fit.template))
        return full.run(tuned.FULL_BLURS[_is_unclear(fit)], tuned.FULL_SETTLING)


def _is_unclear(fit: Fit) -> bool:
    return fit.log_ratio <= tuned.CLEAR
