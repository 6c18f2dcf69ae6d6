"""Seeded stains that are hard to score, each with its truth and with what its numbers allow one to say."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation


@dataclass(frozen=True)
class Stain:
    values: np.ndarray
    position: np.ndarray
    frame: np.ndarray
    level: np.ndarray  # the truth, from 0 to 1; nuclei between 0.15 and 0.8 are neither on nor off

    def errors(self, score):
        """The shares of its clear nuclei that are called wrongly, and wrongly with a score beyond 0.2 or 0.8."""
        clear = (self.level <= 0.15) | (self.level >= 0.8)
        miss = np.abs(score - (self.level > 0.5))[clear]
        return np.mean(miss > 0.5), np.mean(miss > 0.8)


def ball(random, count):
    points = random.normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True) * random.uniform(0.3, 1, (count, 1)) ** 0.33


def patches(random, position, factor):
    """A smooth random field whose 2nd and 98th percentiles differ by a factor."""
    field = np.cos(position @ random.normal(0, 2.5, (3, 8)) + random.uniform(0, 7, 8)).sum(1)
    return factor ** ((field - field.mean()) / np.ptp(np.quantile(field, [0.02, 0.98])))


# From a level of 0 to 1 and the light, to measured values.
MEASURES = {
    "on an offset": lambda r, level, light: light * (100 + 700 * level) * r.lognormal(0, 0.2, len(level)),
    "near zero": lambda r, level, light: light * r.normal(0.2 + level * r.lognormal(0, 0.2, len(level)), 0.1),
    "subtracted": lambda r, level, light: r.normal(light * level * r.lognormal(6.5, 0.3, len(level)), 20),
    "counts": lambda r, level, light: r.poisson(light * (2 + 40 * level)) * 1.0,
    "on a camera's offset": lambda r, level, light: r.normal(
        1000 + light * (50 + level * r.lognormal(6.2, 0.2, len(level))), 10
    ),
}
REGIONS = {
    "pole": lambda u: u > 0.6,
    "side": lambda u: u > 0,
    "band": lambda u: abs(u) < 0.3,
    "stripes": lambda u: np.sin(9 * u) > 0.3,
    "graded": lambda u: np.clip(2 * u, 0, 1),
    "bump": lambda u: np.exp(-((u / 0.35) ** 2)),
}
SKEWS = {
    "lognormal": lambda r, count: r.lognormal(4, r.uniform(0.5, 0.9), count),
    "gamma": lambda r, count: r.gamma(r.uniform(1, 4), 25, count),
    "folded": lambda r, count: np.abs(r.normal(0, 30, count)),
    "clipped": lambda r, count: np.maximum(r.normal(0, 30, count), 0),
}


def steep_fade(random, depth):
    """Light that falls 3 to 30-fold: to a floor, in a straight line, or ever faster."""
    least, rate = 1 / random.uniform(3, 30), random.uniform(3, 8)
    shapes = (np.exp(-rate * depth), 1 - depth, np.exp(-3 * depth**2), 1 - depth**2)
    return least + (1 - least) * shapes[random.integers(len(shapes))]


def make(kind, seed):
    """One stain of a kind that `KINDS` lists."""
    random = np.random.default_rng([seed, *kind.encode()])
    count = int(random.integers(15, 50) if "few" in kind else random.integers(100, 500))
    frames = 12 if "movie" in kind else 1
    position = ball(random, count)
    depth, lot = (position[:, 2] + 1) / 2, random.permutation(count) / count
    axis = Rotation.random(rng=random).apply(position)[:, 0] if random.random() < 0.5 else position[:, 2]
    level, light = np.zeros(count), random.uniform(1, 2) ** -depth
    measure = [*MEASURES.values()][seed % len(MEASURES)]

    def noisy(low, high):
        return lambda r, level, light: (
            light * (100 + 900 * level) * r.lognormal(0, r.uniform(low, high), count)
        )

    match kind:
        case "blank, steep fade, little noise":
            light, measure = steep_fade(random, depth), noisy(0.01, 0.06)
        case "blank, steep fade, noisy":
            light, measure = steep_fade(random, depth), noisy(0.15, 0.35)
        case "blank, skewed":
            measure = lambda r, level, light: [*SKEWS.values()][seed % len(SKEWS)](r, count)  # noqa: E731
        case "blank, in patches of 2 to 3-fold":
            light, measure = patches(random, position, random.uniform(2, 3)), noisy(0.05, 0.2)
        case "blank movie, few cells that differ":
            light, measure = random.lognormal(0, random.uniform(0.15, 0.35), count), noisy(0.02, 0.08)
        case "scattered":
            level = lot < random.choice([0.01, 0.05, 0.3, 0.6])
        case "scattered, steep fade":
            level, light, measure = (
                lot < random.uniform(0.05, 0.7),
                steep_fade(random, depth),
                noisy(0.1, 0.2),
            )
        case "scattered, over patches":
            level, measure = lot < random.uniform(0.05, 0.5), noisy(0.1, 0.2)
            light = patches(random, position, random.uniform(2, 3))
        case "scattered, few nuclei":
            level = lot < random.uniform(0.1, 0.6)
        case "clones that light their neighbours":
            level = patches(random, 3 * position, 2)
            level = level > np.quantile(level, random.uniform(0.6, 0.95))
            spill = 0.3 * level[KDTree(position).query(position, range(2, 10))[1]].mean(1)

            def measure(r, level, light):
                return r.normal(
                    110 + light * 150 * np.maximum(level * r.lognormal(0, 0.1, count), spill), 0.7
                )

        case "a region":
            level = [*REGIONS.values()][seed % len(REGIONS)](axis)
        case "nearly everywhere":
            level = lot < random.uniform(0.9, 0.98)
        case "nearly everywhere, few nuclei":
            level = lot < random.uniform(0.85, 0.93)
        case "everywhere" | "everywhere in a movie, after a dark start":
            level = np.ones(count)
        case "a ramp along z":
            level = depth
    frame, level = np.repeat(np.arange(frames), count), np.tile(level * 1.0, (frames, 1))
    if "dark start" in kind:
        level *= np.clip((np.arange(frames)[:, None] - 2) / 4, 0, 1)
    values = np.concatenate([measure(random, now, light) for now in level])
    if seed % len(MEASURES) != 3:  # counts keep their unit
        values = values * 10 ** random.uniform(-1, 1)
    return Stain(values, np.tile(position, (frames, 1)), frame, level.ravel())


BLANKS = (
    "blank",
    "blank, few nuclei",
    "blank, steep fade, little noise",
    "blank, steep fade, noisy",
    "blank, skewed",
    "blank, in patches of 2 to 3-fold",
    "blank movie, few cells that differ",
)
GENES = (
    "scattered",
    "scattered, steep fade",
    "scattered, over patches",
    "scattered, few nuclei",
    "clones that light their neighbours",
    "a region",
    "nearly everywhere",
    "everywhere in a movie, after a dark start",
)
# A blank could give the same numbers, the first with a few poor masks.
UNDECIDABLE = ("nearly everywhere, few nuclei", "everywhere", "a ramp along z")
KINDS = BLANKS + GENES + UNDECIDABLE


def _masked(r, on):
    values = r.normal(100 + r.uniform(150, 900) * on, 12 + 40 * on)
    return np.where(r.random(len(on)) < r.uniform(0.01, 0.06), 0, values)


# From states to values. Signal ranges from hardly above the background to far above it.
VALUES = {
    "intensities": lambda r, on: r.normal(100, 10, len(on)) + on * r.lognormal(r.uniform(4, 7), 0.3, len(on)),
    "subtracted": lambda r, on: r.normal(0, 10, len(on)) + on * r.lognormal(r.uniform(3.7, 7), 0.3, len(on)),
    "intensities with masked zeros": _masked,
    "counts": lambda r, on: r.poisson(r.uniform(0.3, 3) + on * r.uniform(8, 40)) * 1.0,
    "ordered scores": lambda r, on: on * r.choice([1, 2, 3], len(on), p=r.dirichlet([8, 6, 4])) * 1.0,
}


def of_kind(kind, seed, blank=False):
    """Scattered states and values of a kind in `VALUES`, of which one in five is a blank; or its `blank` control."""
    random = np.random.default_rng([seed, *kind.encode()])
    on = random.random(random.integers(80, 400)) < random.uniform(0.03, 0.7) * (seed % 5 > 0)
    position, frame = ball(random, len(on)), np.zeros(len(on), int)
    if blank:  # the same settings, which are drawn first, and other noise
        on = np.zeros(2 * len(on), bool)
    return Stain(VALUES[kind](random, on)[-len(frame) :], position, frame, on[-len(frame) :] * 1.0)
