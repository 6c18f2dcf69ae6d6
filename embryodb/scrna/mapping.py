"""From counts and sites to a sparse coupling and a posterior, with their accuracy on markers left out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.scrna import parameters as p
from embryodb.scrna.matrices import (
    TINY,
    averaging,
    blocks,
    correlation,
    group_means,
    logistic,
    smallest,
    squared_distances,
    unit_rows,
)
from embryodb.scrna.profiles import Profiles, make_profiles
from embryodb.scrna.sites import Geometry, Sites, fit_geometry, reach
from embryodb.scrna.transport import FieldSolver, GromovSolver, Problem

Method = Literal["field", "gromov"]


@dataclass(frozen=True)
class Mapping:
    """Rows of its matrices sum to 1. "Cells" are the sites that are present at the stage."""

    profiles: Profiles
    coupling: sparse.csr_array  # cells by profiles: what each cell's expression is the mean of
    votes: Floats  # sites by profiles, with every sequenced cell counted once however well it fits
    lend: sparse.csr_array  # cells by those sites
    posterior: sparse.csr_array  # profiles by sites
    lineage_weight: float
    unbalanced: bool  # whether some population of sequenced cells was left without a partner
    resemblance: Floats  # per cell, 0 to 1: near 0 where no sequenced cells have its markers
    certainty: Floats  # per cell, 0 to 1: near 0 where rival arrangements give it other values
    accuracy: Floats  # per marker: Pearson's r between it and its imputation without it; NaN if it is alone
    confidence: float
    weights: Floats  # per marker

    @property
    def support(self) -> Floats:
        return self.resemblance * self.certainty * self.confidence

    def label_shares(self, label: Ints, known: Flags) -> sparse.csr_array:
        """Cells by labels, from each sequenced cell's label number. Labels that are not `known` carry nothing.

        The noisier the counts, the more diffuse a mixture is, and the more it mirrors how often each type was
        captured. So the shares are sharpened, and scaled towards totals that follow those frequencies only in part.
        """
        noise = 1 - self.profiles.reliability
        has = sparse.csr_array((known[label].astype(float), (np.arange(len(label)), label)))
        shares = self.lend @ sparse.csr_array(self.votes @ (group_means(self.profiles.group) @ has))
        total = shares.sum(axis=0) + TINY
        wanted, shares = total ** (1 - p.LABEL_EVENNESS * noise), shares.power(1 + p.LABEL_SHARPNESS * noise)
        scale = np.ones_like(total)
        for _ in range(p.LABEL_SWEEPS):
            scale = wanted / (1 / (shares @ scale + TINY**8) @ shares + TINY**8)
            scale /= scale.max()
        return sparse.csr_array(shares * scale / ((shares @ scale)[:, None] + TINY**16))


def confidence(accuracy: Floats, reliability: float) -> float:
    """The probability, from even odds, that markers with these cross-validated r are no accident.

    With few markers, those that are left predict little even of a good mapping, so less is expected and concluded.
    Noise in the counts attenuates r, and so lowers what is expected too.
    """
    count = int(np.isfinite(accuracy).sum())
    if not count:
        return p.EVEN_ODDS
    useful = p.USEFUL_R * reliability**0.5 * (count - 1) / (count - 1 + p.FEW_MARKERS)
    return float(logistic((np.nanmean(accuracy) - useful / 2) * useful * count / p.CHANCE_SD**2))


def map_cells(
    sites: Sites,
    counts: sparse.csr_array,
    marker_columns: Ints,
    *,
    age: Floats | None = None,
    batch: Ints | None = None,
    embedding: Floats | None = None,
    method: Method = "field",
    unbalanced: bool | None = None,
    lineage_weight: float | None = None,
    most_profiles: int = p.MOST_PROFILES,
    seed: int = 0,
) -> Mapping:
    """Couple sequenced cells to sites.

    Args:
        counts: Sequenced cells by genes, as float32.
        marker_columns: Where each of the sites' markers is in `counts`.
        age: Of each sequenced cell, in cell cycles after the stage; NaN where unknown.
        batch: Of each sequenced cell, numbered from 0.
        embedding: Of the sequenced cells, in place of principal components.
    """
    random = np.random.default_rng(seed)
    if age is not None:  # a cell that is older than every site still descends from one
        age = age.clip(sites.life.min() - 2 * p.AGE_ERROR, sites.life.max() + 2 * p.AGE_ERROR)
    stated = None if age is None else np.nan_to_num(age).astype(np.float32) / p.AGE_ERROR
    profiles = make_profiles(counts, marker_columns, most_profiles, random, embedding, batch, stated)
    parts = np.split(np.arange(len(sites.position)), [sites.present])
    chosen = np.sort(np.concatenate([random.permutation(part) for part in parts])[: p.MOST_SITES])
    some = sites.take(chosen)
    geometry = fit_geometry(some, lineage_weight)
    problem = _problem(some, geometry, profiles, age, unbalanced is False)

    with threadpool_limits(1):  # these products are small, and threads would mostly wait
        solver = (FieldSolver if method == "field" else GromovSolver)(problem, random)
        levels = (profiles.means @ counts[:, marker_columns]).toarray()
        kept, accuracy = _selected(solver, some, geometry, levels, counts.shape[0], unbalanced)
        solver = solver if kept is None else solver.keeping(kept)
        weights = _marker_weights(solver, some.markers)
        plan, certainty = _averaged(solver.solve(weights), profiles.embedding)

    problem = solver.full
    imaged, sequenced = problem.marker_factors(weights)
    fit = (unit_rows(imaged) * (plan @ sequenced)).sum(axis=1)
    resemblance = np.exp(-((np.minimum(fit - np.median(fit), 0) / p.MISFIT) ** 4))
    plan = geometry.blurred(plan, profiles.reliability, imaged)
    votes = geometry.blurred(_balanced(plan, problem), profiles.reliability, imaged)
    trust = confidence(accuracy, profiles.reliability)
    posterior = _posterior(votes, problem, trust)
    entries = (posterior.data, chosen[posterior.indices], posterior.indptr)
    lend = _nearest_sites(sites, some, geometry.lineage_weight)
    return Mapping(
        profiles,
        _strongest(lend, plan),
        votes,
        lend,
        sparse.csr_array(entries, shape=(posterior.shape[0], len(sites.position))),
        geometry.lineage_weight,
        kept is not None,
        (lend @ resemblance).clip(0, 1),
        (lend @ certainty).clip(0, 1),
        accuracy,
        trust,
        weights,
    )


def _problem(
    sites: Sites, geometry: Geometry, profiles: Profiles, age: Floats | None, balanced: bool
) -> Problem:
    age = np.full(len(profiles.group), np.nan) if age is None else age
    means, known = group_means(profiles.group), ~np.isnan(age)
    # -(time - age)^2 / 2, in units of the error, as a sum of three products. An unknown age adds nothing.
    time, stated = sites.life.mean(axis=1) / p.AGE_ERROR, np.nan_to_num(age) / p.AGE_ERROR
    prior = means @ np.column_stack([stated, known, -(stated**2) / 2])
    prior[:, -1] += p.DEPTH_POWER * profiles.log_depth
    return Problem(
        geometry.distance,
        geometry.near,
        sites.mass(means @ np.nan_to_num(age), profiles.mass),
        geometry.marker_features(sites.markers),
        np.column_stack([time, -(time**2) / 2, np.ones_like(time)]).astype(np.float32),
        profiles.mass,
        profiles.markers,
        profiles.marker_reliability,
        prior.astype(np.float32),
        profiles.embedding,
        profiles.diffusion,
        profiles.reliability,
        geometry.smoothness,
        balanced,
    )


def _selected(
    solver: FieldSolver,
    sites: Sites,
    geometry: Geometry,
    levels: Floats,
    sequenced: int,
    unbalanced: bool | None,
) -> tuple[Floats | None, Floats]:
    """The share of each profile that is kept, or None if nothing is shed; and the markers' accuracy then."""
    count = sites.markers.shape[1]
    accuracy = _cross_validated(solver, geometry, levels, sites.markers, bool(unbalanced))
    if unbalanced is False:
        return None, accuracy
    kept, gain = solver.selection(sites.markers, np.ones(count), forced=bool(unbalanced))
    if unbalanced:
        return kept, accuracy
    # Relatives share their markers' errors, so they are fewer observations than cells.
    independent = sites.present * (1 - p.INHERITANCE * geometry.lineage_weight)
    if gain <= p.SELECTION_EVIDENCE * count * (1 / independent + 1 / sequenced):
        return None, accuracy
    # The selection model also gains where it merely fits badly. The markers that are left out then fare worse.
    after = _cross_validated(solver, geometry, levels, sites.markers, True)
    return (None, accuracy) if after.mean() < accuracy.mean() else (kept, after)


def _cross_validated(
    whole: FieldSolver, geometry: Geometry, levels: Floats, stained: Floats, shed: bool
) -> Floats:
    """Each marker's correlation with its imputation from the others, which alone choose what is `shed`."""
    count = stained.shape[1]
    accuracy = np.full(count, np.nan)
    for fold in range(min(count, p.MOST_FOLDS) if count > 1 else 0):
        out = np.arange(count) % p.MOST_FOLDS == fold
        others = (~out).astype(np.float32)
        solver = whole.keeping(whole.selection(stained, others, forced=True)[0]) if shed else whole
        predicted = solver.sketch(others) @ (solver.means @ levels[:, out])
        predicted = geometry.blurred(predicted, solver.full.reliability, solver.full.site_markers[:, ~out])
        accuracy[out] = correlation(predicted, stained[:, out])
    return accuracy


def _marker_weights(solver: FieldSolver, stained: Floats) -> Floats:
    """Less than 1 for markers that a first mapping through all of them reproduces worse than the median one."""
    mapped = solver.sketch(np.ones(stained.shape[1], np.float32)) @ solver.halfway.profile_markers
    agreement = correlation(mapped, stained).clip(p.LEAST_WEIGHT)
    return (np.minimum(agreement / np.median(agreement), 1) ** p.DISAGREEMENT).astype(np.float32)


def _balanced(plan: Floats, problem: Problem) -> Floats:
    """The plan, scaled towards using each profile in proportion to its mass."""
    for _ in range(p.BALANCING_SWEEPS):
        plan = plan * (problem.profile_mass / (problem.site_mass @ plan))
        plan /= plan.sum(axis=1, keepdims=True)
    return plan


def _posterior(plan: Floats, problem: Problem, trust: float) -> sparse.csr_array:
    """Profiles by sites. Smoothing over mothers and daughters has blurred the ages, so they are applied again."""
    joint = problem.site_prior @ problem.profile_prior.T
    joint -= joint.max(axis=0)
    np.exp(joint, out=joint)
    joint *= problem.site_mass[:, None]
    joint *= plan * (trust / (problem.site_mass @ plan)) + (1 - trust)
    return _strongest(sparse.eye_array(joint.shape[1], dtype=np.float32, format="csr"), joint.T)


def _averaged(arrangements: Iterable[tuple[float, Floats]], embedding: Floats) -> tuple[Floats, Floats]:
    """The mean plan by the arrangements' odds, and for each site how far they agree on its expression.

    Agreement is judged by flatter odds, so that a rival lowers it before it changes the mean.
    """
    mean: Floats = np.zeros((1, 1), np.float32)
    odds, fields = [], []
    for chance, plan in arrangements:
        mean = mean + chance * plan
        odds.append(chance)
        fields.append(plan @ embedding)
    probabilities = np.power(odds, p.RIVALRY_POWER) / np.power(odds, p.RIVALRY_POWER).sum()
    between = probabilities @ np.square(fields - np.tensordot(probabilities, fields, 1)).sum(axis=2)
    across_sites = probabilities @ np.var(fields, axis=1).sum(axis=1)
    return mean, np.clip(1 - 2 * between / (across_sites + TINY), 0, 1)


def _strongest(left: sparse.csr_array, plan: Floats) -> sparse.csr_array:
    """The largest entries in each row of `left @ plan`, made to sum to 1."""
    count, pieces = max(p.FEWEST_PARTNERS, p.COUPLING_ENTRIES // left.shape[0]), []
    plan = np.ascontiguousarray(plan)
    for rows in blocks(left.shape[0], plan.shape[1]):
        columns, weights = smallest(-(left[rows] @ plan), count)
        weights = np.where(weights < p.LEAST_WEIGHT * weights[:, :1], weights, 0)
        pieces.append(averaging(columns, weights, plan.shape[1]))
        pieces[-1].eliminate_zeros()
    return sparse.vstack(pieces, "csr")


def _nearest_sites(sites: Sites, some: Sites, lineage_weight: float) -> sparse.csr_array:
    """Present cells by `some` sites: itself if it is one, else the few that are nearest in place and in markers."""
    if some.present == sites.present:
        return sparse.eye_array(sites.present, len(some.position), dtype=np.float32, format="csr")
    found = []
    for rows in blocks(sites.present, some.present):
        cells = sites.take(np.arange(rows.start, rows.stop))
        space = cells.in_space(some)
        distance = (1 - lineage_weight) / reach(space) * space
        if lineage_weight:
            tree = cells.in_lineage(some)
            distance += lineage_weight / reach(tree) * tree
        distance += squared_distances(np.nan_to_num(cells.markers), np.nan_to_num(some.markers))
        found.append(smallest(distance, p.LENDERS))
    columns, distance = (np.concatenate(part) for part in zip(*found, strict=True))
    return averaging(columns, 1 / (distance + p.LEAST_WEIGHT), some.present)
