"""Overlapping windows of time, which bound the memory of a round and give each thread its share of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.core.parallel import stream
from embryodb.core.progress import progress
from embryodb.tracking import parameters as p
from embryodb.tracking.appearance import Appearance, AppearanceTerm
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.graph import Detections, LinkEstimate, Value, cached_property


def release_memory() -> None:
    """Give back what threads have freed, which the C library would keep for them alone."""
    pa.system_memory_pool().release_unused()


@dataclass(frozen=True)
class Windows:
    """Their cores divide the frames between them, in a way that does not depend on the number of threads."""

    nuclei: Detections
    constraints: Constraints
    appearance: Appearance
    gap: int

    @cached_property
    def all(self) -> list["Window"]:
        nuclei, reach = self.nuclei, self.gap + 1 + p.HALO
        cores = np.cumsum(np.minimum(nuclei.counts / p.CORE_NUCLEI, 1 / p.CORE_FRAMES))
        cuts = np.searchsorted(cores, np.linspace(0, cores[-1], max(round(cores[-1]), 1), endpoint=False))
        pinned = np.flatnonzero(self.constraints.parent >= 0)
        pins = nuclei.frame[np.stack([self.constraints.parent[pinned], pinned])]
        pins, found = pins[:, pins[1] - pins[0] > 1], []
        for begin, end in pairwise([*cuts.tolist(), nuclei.frames]):
            seen = pins[:, ((pins >= begin - reach) & (pins < end + reach)).any(axis=0)]  # with both ends
            first, stop = seen.min(initial=begin - reach), seen.max(initial=end + reach - 1) + 1
            frames = max(first, 0), begin, end, min(stop, nuclei.frames)
            found.append(Window(nuclei, self.constraints, self.appearance, self.gap, *frames))
        return found

    def map(self, work: Callable[["Window"], Value]) -> list[Value]:
        """Windows keep their neighbour lists from one call to the next, unless the movie is too large for that."""
        sizes = [window.rows.stop - window.rows.start for window in self.all]
        if sum(sizes) <= p.KEPT_NUCLEI:
            return list(stream(work, self.all))
        threads = max(p.BUSY_NUCLEI // max(sizes), 1)
        results = stream(lambda window: work(replace(window)), self.all, threads)
        found = list(progress(results, "Linking windows", len(sizes)))
        release_memory()
        return found


@dataclass(frozen=True)
class Window:
    """It decides the ways into the frames of its core. Those around that give the competitors and the context."""

    movie: Detections
    movie_constraints: Constraints
    appearance: Appearance
    gap: int
    first: int
    core_first: int
    core_stop: int
    stop: int

    @cached_property
    def rows(self) -> slice:
        """Its nuclei among the movie's."""
        return slice(*self.movie.starts[[self.first, self.stop]].tolist())

    @cached_property
    def core(self) -> slice:
        """The core's nuclei among its own."""
        return slice(*(self.movie.starts[[self.core_first, self.core_stop]] - self.rows.start).tolist())

    @cached_property
    def nuclei(self) -> Detections:
        return self.movie.during(self.first, self.stop)

    @cached_property
    def scored(self) -> Flags:
        """Whether a nucleus is so near the core that its links are judged."""
        frame = self.movie.frame[self.rows]
        return (frame >= self.core_first - self.gap - 1) & (frame < self.core_stop + max(self.gap, 1))

    @cached_property
    def constraints(self) -> Constraints:
        return self.movie_constraints.within(self.rows)

    @cached_property
    def relatives(self) -> Ints:
        links = self.constraints.relatives(self.nuclei)
        return links[:, np.diff(self.nuclei.frame[links], axis=0)[0] <= self.gap + 1]

    @cached_property
    def appearance_term(self) -> AppearanceTerm | None:
        return AppearanceTerm(self.appearance[self.rows], self.nuclei.frame) if self.appearance else None

    def links(self, whole: LinkEstimate) -> LinkEstimate:
        parent = np.maximum(whole.parent[self.rows] - self.rows.start, -1, dtype=np.intp)
        return LinkEstimate(parent, whole.probability[self.rows] * (parent >= 0))

    def decided(self, links: LinkEstimate) -> tuple[Ints, Floats]:
        """The parents in the movie, and the probabilities, of the core."""
        parent = links.parent[self.core].astype(np.int32)
        return parent + (parent >= 0) * np.int32(self.rows.start), links.probability[self.core].copy()
