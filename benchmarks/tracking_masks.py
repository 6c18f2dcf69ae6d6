"""Simulated movies of over-segmented masks, with the truth."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from embryodb.formats.measure import measure_labels
from embryodb.segmentation.candidates import candidates
from embryodb.simulate import make_individual, make_species
from embryodb.simulate.images import render
from embryodb.simulate.rods import make_colony
from embryodb.simulate.shards import shatter
from embryodb.tracking.evidence import Traits
from embryodb.tracking.fragments import Fragments, gather, match_truth
from embryodb.tracking.joint import choose_unions, judge
from embryodb.tracking.model import Round
from embryodb.tracking.movie import make_movie
from embryodb.tracking.tracker import find_tracks


@dataclass(frozen=True)
class Shattered:
    fragments: Fragments
    match: np.ndarray  # the true row that each candidate is, or -1
    parent: np.ndarray  # of each true row


def shattered(frames: list[np.ndarray], parent: np.ndarray, seed: int, **spoiling: float) -> Shattered:
    """From true masks whose labels are rows plus one."""
    found, match = [], []
    for at, labels in enumerate(frames):
        pieces, truth = shatter(labels, 1000 * seed + at, **spoiling)
        found.append(candidates(pieces, largest=2.5 * np.quantile(measure_labels(pieces).voxels, 0.98)))
        match.append(match_truth(found[-1], pieces, truth) - 1)
    fragments = gather(found, np.arange(len(frames)), np.ones(3), flat=frames[0].ndim == 2)
    return Shattered(fragments, np.concatenate(match), parent)


def rods(seed: int, cut: float = 0.3, swell: float = 2, cycle: float = 10) -> Shattered:
    colony = make_colony(seed, cells=60, cycle=cycle)
    return shattered(list(colony.masks(6)), colony.lineage.predecessor, seed, cut=cut, swell=swell)


def embryo(
    seed: int, cut: float = 0.3, swell: float = 1, minutes: float = 3, rough: float = 1.2
) -> Shattered:
    species = make_species(seed, cells=80, founders=12)
    lineage = make_individual(species, seed, frame_minutes=minutes, start=0.3).lineage
    drawn = (
        render(lineage, int(at), int(at), voxel_size=(3.5, 3.5, 3.5), crowding=0.36, whole_movie=True)
        for at in lineage.frames
    )
    return shattered(
        [np.append(0, one.rows + 1)[one.nuclei] for one in drawn],
        lineage.predecessor,
        seed,
        cut=cut,
        swell=swell,
        rough=rough,
    )


def errors(movie: Shattered, networks: Round, turns: int) -> Counter:
    """Choose candidates after so many classifiers, track them, and count what is wrong with the result."""
    fragments = movie.fragments
    verdicts = judge(fragments, networks, turns)
    unions = choose_unions(verdicts, np.zeros(fragments.holds.shape[1], bool), 60)[0]
    free = fragments.holds @ (fragments.holds[unions].sum(axis=0) > 0) == 0
    chosen = np.union1d(unions, np.flatnonzero((fragments.members == 1) & free))
    shapes, match = fragments.shapes[chosen], movie.match[chosen]
    parent = find_tracks(
        make_movie(fragments.time[chosen], fragments.position.T[chosen], shapes.volume), Traits(shapes=shapes)
    ).parent
    real = match >= 0
    right = (parent >= 0) & real & (match[parent] >= 0) & (movie.parent[match] == match[parent])
    return Counter(
        objects=len(movie.parent),
        wrong_objects=int(len(movie.parent) - real.sum() + (~real).sum()),
        wrong_links=int((movie.parent >= 0).sum() + (parent >= 0).sum() - 2 * right.sum()),
    )
