"""Two-group tests of many features at once: a robust moderated t-test, Welch's test, and false discovery rates.

Values are (embryos, features, dimensions), with NaN where an embryo says nothing. Each batch has its own baseline.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from embryodb.comparison import parameters as tuned
from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.geometry import squares

TINY = 1e-9


@dataclass(frozen=True)
class Design:
    """Which embryos have the condition, and the batch of each, numbered from 0."""

    treated: Flags
    batch: Ints

    @cached_property
    def strata(self) -> Floats:
        """(control or treated, batches, embryos): 1 where an embryo belongs."""
        batches = self.batch == np.arange(self.batch.max() + 1)[:, None]
        return np.stack([batches & ~self.treated, batches & self.treated]).astype(float)

    def is_confounded(self, measured: Flags) -> bool:
        """Whether no batch has both a treated embryo and a control among those measured."""
        return not (self.strata @ measured).all(axis=0).any()

    def counts(self, known: Flags) -> tuple[Ints, Ints]:
        """How many treated embryos, and how many controls, show each feature."""
        return known[self.treated].sum(axis=0), known[~self.treated].sum(axis=0)

    def in_both(self, known: Flags) -> Flags:
        """The features that both groups show."""
        return np.logical_and(*self.counts(known))


@dataclass(frozen=True)
class Estimate:
    """Treated minus control for each feature. Its length over `error` follows sqrt(rank F(rank, df))."""

    effect: Floats  # (features, dimensions)
    error: Floats  # NaN where there is no test
    df: Floats
    rank: int = 1

    @property
    def p(self) -> Floats:
        return np.asarray(
            special.fdtrc(self.rank, self.df, squares(self.effect) / self.error.clip(TINY) ** 2 / self.rank)
        )

    def widened(self, factor: Floats, added: float) -> "Estimate":
        return replace(self, error=np.hypot(self.error * factor, added))

    @property
    def margin(self) -> Floats:
        """Half the width of the confidence interval, or the radius of the region."""
        return self.error * np.sqrt(self.rank * special.fdtri(self.rank, self.df, tuned.CONFIDENCE))


class _Fit:
    """Weighted least squares of `value = its batch's baseline + effect, if treated`.

    Values are finite, with a weight of 0 where unknown. Under the `null`, the effect is held at 0.
    """

    def __init__(self, values: Floats, weight: Floats, design: Design, *, null: bool = False) -> None:
        mass = design.strata @ weight
        totals = np.tensordot(design.strata, weight[..., None] * values, 1)
        self._weight, self._design, self._mass = weight, design, mass.sum(axis=0)
        self._share = _ratio(mass[1], self._mass)
        self.information = (mass[0] * self._share).sum(axis=0)  # the effect's precision, in unit weights
        contrast = (totals[1] - self._share[..., None] * totals.sum(axis=0)).sum(axis=0)
        self.effect = _ratio(contrast, self.information[:, None]) * (not null)
        baseline = _ratio(totals.sum(axis=0), self._mass[..., None]) - self._share[..., None] * self.effect
        fitted = np.stack([baseline, baseline + self.effect])[design.treated.astype(int), design.batch]
        self.residual = values - fitted
        self.square = squares(self.residual)

    @cached_property
    def influence(self) -> Floats:
        """What each value adds to the effect's variance, for a unit variance of its own."""
        centred = self._design.treated[:, None] - self._share[self._design.batch]
        return _ratio(self._weight * centred, self.information) ** 2

    @cached_property
    def free(self) -> Floats:
        """Each value's share of the residual degrees of freedom: one less its leverage, with unit weights."""
        free = self._weight * (1 - _ratio(self._weight, self._mass[self._design.batch]))
        free -= self.influence * self.information
        return np.where(free > TINY, free, 0)

    def estimate(self, error: Floats, df: Floats, rank: int = 1, effect: Floats | None = None) -> Estimate:
        """NaN for the features that no batch has in both groups."""
        lacking = np.where(self.information > TINY, 0, np.nan)
        return Estimate(
            (self.effect if effect is None else effect) + lacking[:, None], error + lacking, df, rank
        )


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return top / np.where(bottom > 0, bottom, np.inf)


def welch_test(values: Floats, design: Design) -> Estimate:
    """Of (embryos, features) values that have nothing in common: Welch's test, or Student's where that is less sure.

    A few embryos can agree by chance, and one has no variance at all.
    """
    known = np.isfinite(values)
    fit = _Fit(np.nan_to_num(values)[..., None], known * 1.0, design)
    groups = design.strata.sum(axis=1)
    df, total = groups @ fit.free, (groups @ (fit.square * (fit.free > 0))).clip(TINY**2)
    parts = _ratio(total, df) * (groups @ fit.influence)
    satterthwaite = _ratio(parts.sum(axis=0) ** 2, _ratio(parts**2, df).sum(axis=0))
    welch = np.sqrt(parts.sum(axis=0)), np.where((df > 1 - TINY).all(axis=0), satterthwaite, np.nan)
    pooled_df = np.where(df.any(axis=0), df.sum(axis=0), np.nan)
    student = np.sqrt(_ratio(total.sum(axis=0) / pooled_df, fit.information)), pooled_df
    error, df = np.where(fit.estimate(*welch).p > fit.estimate(*student).p, welch, student)
    return fit.estimate(error, np.minimum(df, _tail_df(design, known, tuned.TAIL_DF[1], 1)))


def _tail_df(design: Design, known: Flags, df: float, rank: int) -> Floats:
    """Of an effect. Only errors in all of the smaller group's n embryos can fake one, so tails thin n times as fast."""
    return np.minimum(*design.counts(known)).clip(1) * (df + rank) - rank


def moderated_test(
    values: Floats, design: Design, covariate: Floats, *, rank: int = 1, resolution: Floats | float = TINY
) -> Estimate:
    """A likelihood ratio test with Student's t errors, whose scale and tails are shared between features.

    Args:
        covariate: What a feature's variance may depend on.
        rank: The number of dimensions in which values vary.
        resolution: The least standard deviation of each feature.
    """
    known = np.isfinite(values[..., 0])
    values, weight = np.where(known[..., None], values, 0), known * 1.0
    fit = _Fit(values, weight, design)
    if not fit.free.any():
        nothing = np.full(len(covariate), np.nan)
        return fit.estimate(nothing, nothing, rank)
    variance, variance_df, scale, tail_df = _error_model(fit, covariate, rank, resolution)
    spread = tail_df * scale * variance

    def robust(null: bool) -> tuple[Floats, Floats]:
        """The effect and the deviance, by iteratively reweighted least squares."""
        current = _Fit(values, weight, design, null=True) if null else fit
        for _ in range(tuned.IRLS_STEPS):
            current = _Fit(values, weight / (spread + current.square), design, null=null)
        deviance = (weight * np.log1p(current.square / spread)).sum(axis=0)
        return current.effect, (tail_df + rank) * deviance

    (effect, deviance), (_, null_deviance) = robust(False), robust(True)
    effect_df = _tail_df(design, known, tail_df, rank)
    statistic = effect_df * np.expm1((null_deviance - deviance).clip(TINY) / (effect_df + rank))
    # The error is the one that gives this statistic, so that the interval and p agree. It is never less than a plain
    # mean's, along the effect's own direction. For one embryo the fitted tails already hold all such allowances.
    size, averaged = np.sqrt(squares(effect)), 1 - 1 / np.minimum(*design.counts(known)).clip(1)
    along = (weight * np.einsum("efd,fd->ef", fit.residual, effect) ** 2).sum(axis=0)
    anisotropy = rank * _ratio(along, size**2 * (weight * fit.square).sum(axis=0))
    allowance = np.maximum(anisotropy.clip(1) / scale, 1) ** averaged
    least = np.sqrt(_ratio(scale * variance * allowance, fit.information))
    error = np.clip(size / np.sqrt(statistic), least, least + size)
    df = 1 / (1 / effect_df + averaged / variance_df)
    return fit.estimate(error, np.minimum(df, variance_df), rank, effect)


def _error_model(
    fit: _Fit, covariate: Floats, rank: int, resolution: Floats | float
) -> tuple[Floats, Floats, float, float]:
    """Each feature's moderated variance and its degrees of freedom, and the errors' scale and tails."""
    usable = fit.free > 0
    df, total = rank * fit.free.sum(axis=0).round(), (fit.square * usable).sum(axis=0)
    variance = _ratio(total, df)
    least = np.maximum(np.square(resolution), tuned.LEAST_VARIANCE * np.median(variance[df > 0]))
    prior, prior_df = variance_prior(np.maximum(variance, least), df, covariate)
    total, df = total + prior_df * prior, df + prior_df
    own = _ratio(fit.square, fit.free)
    studentised = (own / rank * (df - rank) / (total - own))[usable]  # each by a variance that leaves it out
    scale, tail_df = fit_tails(studentised, rank, int(usable.any(axis=1).sum()))
    return np.maximum(total / df, least), df, max(scale, tuned.LEAST_VARIANCE), tail_df


def variance_prior(variance: Floats, df: Floats, covariate: Floats) -> tuple[Floats, float]:
    """The scale and degrees of freedom of an inverse chi-squared prior, from moments of the log (Smyth 2004)."""
    usable = np.flatnonzero(df > 0)
    usable = usable[np.argsort(covariate[usable], kind="stable")]
    half = df[usable] / 2
    log = np.log(variance[usable]) - special.digamma(half) + np.log(half)
    count = np.clip(len(usable) // tuned.FEATURES_PER_BIN, 1, tuned.MOST_BINS)
    knots, levels = ([part.mean() for part in np.array_split(one, count)] for one in (covariate[usable], log))
    trend = np.interp(covariate, knots, levels)
    spread = ((log - trend[usable]) ** 2).sum() / max(len(log) - count, 1)
    excess, choices = spread - special.polygamma(1, half).mean(), np.geomspace(*tuned.PRIOR_DF)
    prior_df = float(np.interp(-excess, -special.polygamma(1, choices / 2), choices))
    prior_df = min(prior_df, max(df.sum() - df.max(), TINY))  # no more than the other features have to lend
    return np.exp(trend + special.digamma(max(prior_df, 1) / 2) - np.log(max(prior_df, 1) / 2)), prior_df


def fit_tails(studentised: Floats, rank: int, embryos: int) -> tuple[float, float]:
    """The scale and denominator degrees of freedom of an F distribution, from two of their quantiles."""
    if len(studentised) * (1 - tuned.TAIL_QUANTILES[0]) < tuned.FEATURES_PER_BIN:
        return 1.0, tuned.TAIL_DF[1]
    low, high = np.quantile(studentised, tuned.TAIL_QUANTILES).clip(TINY)
    choices = np.geomspace(*tuned.TAIL_DF)
    inner, outer = (special.fdtri(rank, choices, share) for share in tuned.TAIL_QUANTILES)
    fitted = float(np.interp(-high / low, -outer / inner, choices))
    df = float(1 / np.average([1 / fitted, 1 / tuned.TAIL_DF[1]], weights=[embryos, tuned.TAIL_EMBRYOS]))
    return low / special.fdtri(rank, df, tuned.TAIL_QUANTILES[0]), df


def proportion_test(present: Floats, design: Design) -> tuple[Floats, Floats, Floats]:
    """The bounds of the difference of two shares (Agresti and Caffo 2000), and p, from 0s, 1s and NaNs.

    Fisher's test could never make one embryo significant. Here the controls, under a symmetric beta prior that is
    fitted to how often they disagree over all features, predict the treated embryos' count.
    """
    n, n0 = design.counts(np.isfinite(present))
    k, k0 = design.counts(present == 1)
    adjusted = (k + 1) / (n + 2), (k0 + 1) / (n0 + 2)
    error = np.sqrt(
        sum(share * (1 - share) / (size + 2) for share, size in zip(adjusted, (n, n0), strict=True))
    )
    centre, margin = adjusted[0] - adjusted[1], special.ndtri((1 + tuned.CONFIDENCE) / 2) * error
    low, high = (centre - margin).clip(-1), (centre + margin).clip(max=1)
    if not (pairs := (n0 * (n0 - 1)).sum()):
        return low, high, np.full(len(n), np.nan)
    # Two controls disagree with probability a / (2a + 1). One odd control is added, since none is no proof.
    disagreement = min(2 * ((k0 * (n0 - k0)).sum() + n0.max() - 1) / pairs, 1 / 3)
    prior = disagreement / (1 - 2 * disagreement)
    a, b, count = prior + k0, prior + n0 - k0, np.arange(n.max() + 1)[:, None]
    rest = (n - count).clip(0)
    log = special.betaln(a + count, b + rest) - special.betaln(a, b) - special.betaln(count + 1, rest + 1)
    chance = np.exp(log) / (n + 1) * (count <= n)
    observed = chance[k, np.arange(len(k))]
    as_rare = chance <= observed * (1 + TINY)
    return low, high, np.where(as_rare.all(axis=0), 1, (chance * as_rare).sum(axis=0))


def benjamini_hochberg(p: Floats, weight: Floats | None = None) -> Floats:
    """Adjusted p-values, optionally weighted (Genovese et al. 2006), and never below p. NaN stays NaN."""
    q, tested = np.full(len(p), np.nan), np.flatnonzero(np.isfinite(p))
    if len(tested):
        scaled = p[tested] if weight is None else p[tested] * weight[tested].mean() / weight[tested]
        order = np.argsort(-scaled, kind="stable")
        q[tested[order]] = np.minimum.accumulate(scaled[order] * len(order) / np.arange(len(order), 0, -1))
    return np.clip(q, p, 1)


def simes(p: Floats) -> float:
    """The p-value of the hypothesis that all of these hold."""
    return float(np.fmin.reduce(benjamini_hochberg(p), initial=np.nan))


def strongest_clade(parent: Ints, clade_p: Floats, size: Floats) -> Ints:
    """For each cell of a forest in pre-order, the clade around it with the least p for its size, or -1."""
    merit = np.append(np.nan_to_num(clade_p / size.clip(1), nan=np.inf), np.inf).tolist()
    best = [-1] * (len(parent) + 1)
    for cell, mother in enumerate(parent.tolist()):
        best[cell] = cell if merit[cell] < merit[best[mother]] else best[mother]
    return np.array(best[:-1], int)


def stagewise_q(p: Floats, weight: Floats, clade: Ints, clade_q: Floats) -> Floats:
    """Cells' adjusted p-values, where a part of the error rate goes to screening their clades first.

    A cell is a discovery among all cells, or else among those of a clade that is itself a discovery.
    """
    screened, share = np.full(len(p), np.nan), tuned.SCREENING_SHARE
    for top in np.flatnonzero(clade_q < share):
        inside = np.flatnonzero(clade == top)
        screened[inside] = np.maximum(
            benjamini_hochberg(p[inside], weight[inside]) / (1 - share), clade_q[top] / share
        )
    return np.fmin(benjamini_hochberg(p, weight) / (1 - share), screened).clip(max=1)
