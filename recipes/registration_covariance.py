"""Refit `registration.parameters.COVARIANCE`: python -m recipes.registration_covariance

The weights maximise the likelihood of tuning specimens under their true names, against targets that leave them
out. No specimen is registered. The recipe prints the table, and cross-validates it and each term over folds of
embryos.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import nnls

from embryodb.registration import parameters as tuned
from embryodb.registration.belief_propagation import Predictive
from embryodb.registration.covariance import JITTER, affine_modes, independent_covariance, joint_covariance
from embryodb.registration.summary import summarise
from embryodb.registration.template import Target
from embryodb.registration.transforms import fit_affine
from testbed import registration_trials as trials

PATCH = 110  # neighbouring cells of a specimen that make a case
FREEDOM = 10  # of the Student's t that gives each case its own scale, as a fit does
MISNAMED = 40  # the squared Mahalanobis distance from which a cell is left out of the fit
AFFINE_SD = 0.3
SCALES = (1, 0.85, 0.7, 0.6, 0.5, 1.2)  # of the predictive covariance; a fit estimates this too
ROUNDS, STEP, FOLDS = 5, 0.7, 3
COUNTS = (50, 100, 140, 180, 260, 330)


class Case(NamedTuple):
    kind: str
    embryo: int
    offset: np.ndarray  # (3 m,): from the template's mean
    base: np.ndarray  # the part of the covariance that has no weight
    terms: np.ndarray  # (terms, 3 m, 3 m)
    reliability: float

    def covariance(self, weights):
        mixed = (weights @ [1 - self.reliability, self.reliability]).astype(np.float32)
        return self.base + np.tensordot(mixed, self.terms, 1)


def case_of(kind, target, lineage, count, rng):
    """A patch of a specimen against the frame and component that suit it best; None if it is too young."""
    if (specimen := trials.still(lineage, count, 0)) is None:
        return None
    number = {name: cell for cell, name in enumerate(target.lineage.cells.name) if name}
    cell = np.array([number.get(name, -1) for name in specimen.true_name])
    shared = np.bincount(target.lineage.frame_index, np.isin(target.lineage.cell, cell), len(target.counts))
    best = np.flatnonzero((overlap := 2 * shared - target.counts) > overlap.max() - 0.5)
    index, fits = int(best[len(best) // 2]), []
    for component in target.components(index):
        template = target.template(index, component)
        place, rows = np.unique(template.place_of(cell), return_index=True)
        place, points = place[place >= 0], specimen.lineage.position[rows[place >= 0]]
        mean = template.mean[place]
        fits.append((fit_affine(points, mean).apply(points) - mean, template, mean))
    offset, template, mean = min(fits, key=lambda fit: np.abs(fit[0]).sum())
    patch = np.sort(np.argsort(np.linalg.norm(mean - rng.choice(mean), axis=1))[:PATCH])
    cells, each, terms = place[patch], np.arange(len(patch)), []
    for term in tuned.COVARIANCE:
        terms.append(joint_covariance(template, {term: 1}, cells, cells))
        if term[1] == "self":
            own = independent_covariance(template, {term: 1})[cells]
            terms[-1][each, :, each] += own - tuned.LEAST_VARIANCE * np.eye(3)
    free = AFFINE_SD * affine_modes(mean[patch]).reshape(3 * len(cells), -1)
    base = free @ free.T + (tuned.LEAST_VARIANCE + JITTER) * np.eye(len(free))
    return Case(
        kind,
        id(lineage),
        offset[patch].ravel(),
        base,
        np.reshape(terms, (-1, *base.shape)),
        template.reliability,
    )


def left_out(case, weights):
    """Each cell's squared Mahalanobis distance, and the mean log density, when it is predicted from the others."""
    precision, each = np.linalg.inv(case.covariance(weights)), np.arange(len(case.offset) // 3)
    pull = precision @ case.offset
    scale = (FREEDOM + pull @ case.offset) / (FREEDOM + len(pull))
    own = np.linalg.inv(precision.reshape(len(each), 3, -1, 3)[each, :, each])
    error = (own @ pull.reshape(-1, 3, 1))[..., 0]
    fits = [
        Predictive(scale * share * own).density(error, each[:, None], 0 * error, np.ones(len(each)))
        for share in SCALES
    ]
    return fits[0][1][:, 0], max(np.log(density).mean() for density, _ in fits)


def fitted(cases, weights):
    """By average-information REML, among weights that are not negative. Also gives the information matrix."""
    free = is_free(weights)
    kept = [np.repeat(left_out(case, weights)[0] < MISNAMED, 3) for case in cases]
    for _ in range(ROUNDS):
        gradient, information = np.zeros(weights.size), np.eye(weights.size)
        for case, rows in zip(cases, kept, strict=True):
            precision, block = np.zeros(case.base.shape, np.float32), np.ix_(rows, rows)
            precision[block] = cho_solve(cho_factor(case.covariance(weights)[block]), np.eye(rows.sum()))
            pull = precision @ case.offset.astype(np.float32)
            pull *= np.sqrt((FREEDOM + rows.sum()) / (FREEDOM + pull @ case.offset))
            pushed, shares = case.terms @ pull, np.array([1 - case.reliability, case.reliability])
            traces = case.terms.reshape(len(pushed), -1) @ precision.ravel()
            gradient += np.kron(pushed @ pull - traces, shares) / 2
            information += np.kron(pushed @ precision @ pushed.T, np.outer(shares, shares)) / 2
        weights = weights + STEP * (optimum(weights, gradient, information, free) - weights)
    return weights, information


def optimum(weights, gradient, information, free):
    """The maximum of a quadratic log likelihood over the free weights, none of them negative."""
    root, flat = np.linalg.cholesky(information[np.ix_(free, free)]).T, weights.ravel().copy()
    flat[free] = nnls(root, root @ flat[free] + solve_triangular(root, gradient[free], trans="T"))[0]
    return flat.reshape(weights.shape)


def without(term, weights, information):
    """The weights with one term at 0, and the others making up for it."""
    rest = weights * (np.arange(len(weights)) != term)[:, None]
    return optimum(rest, information @ (weights - rest).ravel(), information, is_free(rest))


def is_free(weights):
    return (weights.ravel() > 0) & np.repeat([kernel != "large" for _, kernel in tuned.COVARIANCE], 2)


def tuning_cases(pools):
    """`pools` has (canonical, members, presence) for each set of `trials.tuning_sets`."""
    rng, sets = np.random.default_rng(0), trials.tuning_sets()

    def target(name, chosen):
        canonical, members, presence = pools[name]
        return Target(canonical, summarise(canonical, [members[number] for number in chosen]), presence)

    for pooled, others in (("worms", "other worms"), ("other worms", "worms")):
        whole = target(pooled, range(20))
        for number, lineage in enumerate(sets[others]):
            yield case_of("20 worms", whole, lineage, COUNTS[number % len(COUNTS)], rng)
            yield case_of(
                "one worm", Target(sets[pooled][number]), lineage, COUNTS[-number % len(COUNTS)], rng
            )
    for number in range(4):
        mixed = target("two labs", [other for other in range(24) if other != 20 + number])
        few = target("worms", range(4 * number, 4 * number + 4))
        for count in COUNTS[1::2]:
            yield case_of("two labs", mixed, sets["two labs"][20 + number], count, rng)
            yield case_of("4 worms", few, sets["other worms"][number + count % 7], count, rng)
    for number, lineage in enumerate(sets["ascidians"]):
        rest = target("ascidians", [other for other in range(5) if other != number])
        yield from (case_of("ascidians", rest, lineage, count, rng) for count in (110, 200))
    larvae = target("larvae", range(100))
    for number, lineage in enumerate(trials.larvae("test1")[:20]):
        yield case_of("100 larvae", larvae, lineage, len(lineage), rng)
        if number < 5:
            yield case_of("one larva", Target(sets["larvae"][number]), lineage, len(lineage), rng)


def report(cases):
    present = np.array(list(tuned.COVARIANCE.values()), float)
    number = {embryo: at for at, embryo in enumerate(dict.fromkeys(case.embryo for case in cases))}
    fold = np.array([number[case.embryo] % FOLDS for case in cases])
    fits = [fitted([cases[at] for at in np.flatnonzero(fold != held)], present) for held in range(FOLDS)]

    def scores(by_fold):
        """For each case, the mean log density of a cell that is predicted from the others."""
        return np.array([left_out(case, by_fold[held])[1] for case, held in zip(cases, fold, strict=True)])

    own, held_out = scores([present] * FOLDS), scores([weights for weights, _ in fits])
    for kind in [*dict.fromkeys(case.kind for case in cases), "all"]:
        rows = [kind in (case.kind, "all") for case in cases]
        print(
            f"{kind} ({sum(rows)}): present {own[rows].mean():.4f}, cross-validated {held_out[rows].mean():.4f}"
        )
    weights = fitted(cases, np.mean([weights for weights, _ in fits], axis=0))[0]
    for at, (term, pair) in enumerate(zip(tuned.COVARIANCE, weights, strict=True)):
        worth = held_out - scores([without(at, *fit) for fit in fits])
        error = worth.std(ddof=1) / np.sqrt(len(worth))
        print(
            f"    {term}: ({round(pair[0], 4):.2g}, {round(pair[1], 4):.2g}),  # {worth.mean():.4f} ± {error:.4f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pools = {name: trials.pooled(Path(folder, name), each) for name, each in trials.tuning_sets().items()}
    report([case for case in tuning_cases(pools) if case])
