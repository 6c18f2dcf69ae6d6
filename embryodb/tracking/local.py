"""Solve the links around a few nuclei again, in a window of the movie so small that it takes under a second."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.tracking import parameters as p
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.graph import Detections, LinkEstimate
from embryodb.tracking.inference import find_tracks


@dataclass(frozen=True)
class Movie:
    """Nuclei in order of time, with the links that they have now."""

    time: Floats
    position: Floats
    volume: Floats | None
    parent: Ints


@dataclass(frozen=True)
class Alternative:
    """One way in which a nucleus may have come about."""

    kind: Literal["move", "division", "start", "spurious"]
    nuclei: tuple[int, ...]  # its parent, and in a division its sister
    probability: float


class Neighbourhood:
    """The nuclei near some seeds are free. The rest of the window keeps its links, and gives the context."""

    def __init__(self, movie: Movie, constraints: Constraints, seeds: Ints) -> None:
        frame = np.unique(movie.time, return_inverse=True)[1]
        self.nuclei, free = _window(frame, movie.position, seeds)
        self.index = np.full(len(frame) + 1, -1)
        self.index[self.nuclei] = np.arange(len(self.nuclei))
        links, (source, target) = movie.parent.copy(), constraints.forbidden
        links[target[links[target] == source]] = -1
        links = np.where(constraints.parent >= 0, constraints.parent, links)
        pinned, parent = constraints.parent[self.nuclei], links[self.nuclei]
        self.free = free & (pinned < 0) & ((parent < 0) | (self.index[parent] >= 0))
        kept = np.where(self.free, -1, parent)
        forbidden = self.index[constraints.forbidden]
        # A link that leaves the window must not look like a track that could go on inside it.
        leaves = np.isin(self.nuclei, links[self.index[:-1] < 0])
        local = Constraints(
            self.index[kept],
            forbidden[:, (forbidden >= 0).all(axis=0)],
            constraints.dies[self.nuclei] | leaves,
            None if constraints.family is None else constraints.family[self.nuclei],
        )
        volume = None if movie.volume is None else movie.volume[self.nuclei]
        detections = Detections.of(movie.time[self.nuclei], movie.position[self.nuclei], volume)
        now = self.index[parent]
        start = LinkEstimate(now, np.where(self.free, p.FREED, 1).astype(np.float32) * (now >= 0))
        self.solution = find_tracks(detections, constraints=local, start=start)

    def links(self) -> tuple[Ints, Ints, Floats]:
        """The free nuclei, the parent of each or -1, and its probability."""
        parent = np.append(self.nuclei, -1)[self.solution.parent[self.free]]
        return (
            self.nuclei[self.free],
            parent,
            np.where(parent < 0, np.nan, self.solution.probability[self.free]),
        )

    def alternatives(self, nucleus: int) -> list[Alternative]:
        """Likeliest first."""
        events, own, names = self.solution.events, int(self.index[nucleus]), self.nuclei.tolist()
        event, slot = events.cover
        event = event[slot == own]
        probability = self.solution.marginals[event] ** (1 / p.TEMPERATURE)
        found = []
        for one, chance in zip(event.tolist(), (probability / probability.sum()).tolist(), strict=True):
            if one < events.bounds[1]:
                found.append(Alternative("move", (names[events.moves[0, one]],), chance))
            elif one < events.bounds[2]:
                mother, *daughters = events.divisions[:, one - events.bounds[1]]
                found.append(Alternative("division", (names[mother], names[sum(daughters) - own]), chance))
            else:
                found.append(Alternative("start" if one < events.bounds[3] else "spurious", (), chance))
        found = [one for one in found if one.probability >= p.LEAST_ALTERNATIVE]
        return sorted(found, key=lambda one: -one.probability)[: p.MOST_ALTERNATIVES]


def _window(frame: Ints, position: Floats, seeds: Ints) -> tuple[Ints, Flags]:
    """The nuclei of the frames around the seeds, or the nearest of them, and which of those are free."""
    bounds = np.searchsorted(frame, np.arange(frame[-1] + 2))
    first, last, reach = frame[seeds].min(), frame[seeds].max(), p.LOCAL_FRAMES

    def span(reach: int) -> range:
        return range(max(first - reach, 0), min(last + reach, frame[-1]) + 1)

    while (
        len(span(reach)) <= frame[-1]
        and np.ptp(bounds[[span(reach).start, span(reach).stop]]) < p.LOCAL_NUCLEI
    ):
        reach += 1
    crowded = reach == p.LOCAL_FRAMES
    most = max(p.LOCAL_NUCLEI // len(span(reach)), 4 * p.FREE_NEIGHBOURS * len(seeds)) if crowded else None
    kept, free = [], [seeds]
    for index in span(reach):
        own = np.arange(*bounds[index : index + 2])
        distance = np.linalg.norm(position[own, None] - position[seeds], axis=2)
        kept.append(own[np.argsort(distance.min(axis=1))[:most]])
        near = np.abs(frame[seeds] - index) <= p.FREE_FRAMES
        free.append(own[np.argsort(distance[:, near], axis=0)[: p.FREE_NEIGHBOURS]].ravel())
    nuclei = np.sort(np.concatenate(kept))
    return nuclei, np.isin(nuclei, np.concatenate(free))
