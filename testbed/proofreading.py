"""Real worms that are corrupted until the tracker gets 1% of their links wrong."""

from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.neighbours import spacing
from embryodb.tracking.graph import Detections
from embryodb.tracking.inference import find_tracks
from testbed.tracking_cases import Case

ERROR_RATE, TOLERANCE, MOST_TRIES = 0.01, 1.15, 5
# The stride, and at a severity of 1 the shares of missing and spurious nuclei and the SD of position in spacings.
CORRUPTIONS = {
    "Missing and spurious": (1, 0.14, 0.07, 0),
    "The same, every 3rd frame": (3, 0.05, 0.025, 0),
    "Noisy positions, every 2nd frame": (2, 0, 0, 0.12),
    "All three, every 2nd frame": (2, 0.035, 0.018, 0.09),
}


@dataclass(frozen=True)
class Tracked:
    case: Case
    parent: np.ndarray
    probability: np.ndarray

    @property
    def links(self) -> int:
        return int((self.case.parent >= 0).sum())

    @property
    def wrong(self) -> np.ndarray:
        """A nucleus with the wrong parent, or wrongly with or without one, is one error."""
        return self.parent != self.case.parent


def detections(case: Case) -> Detections:
    return Detections.of(case.frame.astype(float), case.position, case.volume)


def tracked(case: Case) -> Tracked:
    found = find_tracks(detections(case))
    return Tracked(case, found.parent, found.probability)


def corrupted(case: Case, corruption: str, severity: float, seed: int) -> Case:
    stride, missing, spurious, noise = CORRUPTIONS[corruption]
    case = case.every(stride)
    sd = severity * noise * spacing(case.position[case.frame == case.frame.max()])
    case = replace(
        case, position=case.position + np.random.default_rng(seed).normal(0, sd, case.position.shape)
    )
    return case.corrupted(severity * missing, severity * spurious, seed)


def with_errors(worm: Case, corruption: str, seed: int) -> Tracked:
    """The try that comes nearest to the error rate."""
    severity, tries = 1.0, []
    for _ in range(MOST_TRIES):
        movie = tracked(corrupted(worm, corruption, severity, seed))
        excess = np.log(max(movie.wrong.sum(), 1) / movie.links / ERROR_RATE)
        tries.append((excess, severity, movie))
        if abs(excess) < np.log(TOLERANCE):
            break
        excesses, severities = zip(*sorted(one[:2] for one in tries), strict=True)
        if excesses[0] < 0 < excesses[-1]:
            severity = float(np.interp(0, excesses, severities))
        else:  # errors rise steeply with noise
            severity *= np.clip(np.exp(-excess / (8 if CORRUPTIONS[corruption][3] else 1.5)), 1 / 2, 2)
    return min(tries, key=lambda one: abs(one[0]))[2]


def shown(tracked: Tracked, rows: np.ndarray, alternative: np.ndarray) -> np.ndarray:
    """Whether these rows show each nucleus's link, or the true one in its place.

    A row shows the links into and out of its nucleus, and those out of its parent, or of the likeliest if it has none.
    """
    parent = tracked.parent[rows]
    sources = np.setdiff1d(np.append(rows, np.where(parent < 0, alternative[rows], parent)), [-1])
    own = np.isin(np.arange(len(tracked.parent)), rows)
    return own | np.isin(tracked.parent, sources) | np.isin(tracked.case.parent, sources)
