"""Simulated movies of under- and over-segmented masks, with the truth."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from embryodb.core.image import Image
from embryodb.core.lineage import Lineage
from embryodb.segmentation.candidates import candidates
from embryodb.simulate import make_individual, make_species
from embryodb.tracking.appearance import Appearance
from embryodb.tracking.inference import find_tracks
from embryodb.tracking.joint import (
    Hypotheses,
    Oversegmentation,
    choose_candidates,
    classify,
    match_truth,
    mend_masks,
)
from embryodb.tracking.model import built_in_model
from testbed.outlines import film_nuclei
from testbed.rods import make_colony
from testbed.shards import shatter

WELL_CUT = 0.75  # the intersection over union that counts where no union of fragments reaches it


@dataclass(frozen=True)
class Shattered:
    labels: np.ndarray  # T, Z, Y, X
    truth: np.ndarray  # whose labels are rows plus one
    parent: np.ndarray  # of each true row

    def pieces(self) -> Oversegmentation:
        frames, shape = np.arange(len(self.labels)), self.labels[:, None].shape
        masks = Image(shape, self.labels.dtype, lambda at, _, box: self.labels[at][box], ("",), tuple(frames))
        return Oversegmentation.of(masks, frames)

    def matched(self, pieces: Oversegmentation) -> tuple[np.ndarray, np.ndarray]:
        """The true row that each candidate is, or -1, and how well it fits."""
        found = map(match_truth, pieces.candidates, self.labels, self.truth)
        label, fit = map(np.concatenate, zip(*found, strict=True))
        return label - 1, fit


def shattered(frames: np.ndarray, lineage: Lineage, seed: int, **corruption: float) -> Shattered:
    """From true masks whose labels are rows plus one."""
    both = [shatter(labels, 1000 * seed + at, **corruption) for at, labels in enumerate(frames)]
    shape = len(frames), -1, *frames.shape[-2:]
    return Shattered(*(np.reshape(one, shape) for one in zip(*both, strict=True)), lineage.predecessor)


def rods(seed: int, cut: float = 0.3, fuse: float = 0.05, swell: float = 2, cycle: float = 10) -> Shattered:
    colony = make_colony(seed, cells=60, cycle=cycle)
    return shattered(colony.masks(6), colony.lineage, seed, cut=cut, fuse=fuse, swell=swell)


def embryo(seed: int, cut: float = 0.3, fuse: float = 0.05, minutes: float = 3, **looks: float) -> Shattered:
    species = make_species(seed, cells=80, founders=12)
    lineage = make_individual(species, seed, frame_minutes=minutes, start=0.3).lineage
    return shattered(
        film_nuclei(lineage, seed, voxel=3.5, **looks), lineage, seed, cut=cut, fuse=fuse, swell=0
    )


def errors(movie: Shattered) -> dict[str, Counter]:
    """What each method leaves wrong."""
    pieces, networks, none = movie.pieces(), built_in_model().joint, np.zeros((2, 0), int)
    alone = classify(pieces.hypotheses, networks, stages=1)
    mended = {
        "segment, then track": pieces.joined(
            choose_candidates(alone, np.zeros(len(pieces.hypotheses), bool), 60)[0]
        ),
        "the same, offered the joint method's cuts": mend_masks(pieces, networks, none, 60, stages=1)[0],
        "**joint**": mend_masks(pieces, networks, none, 60)[0],
    }
    needed = np.full(len(movie.parent) + 1, WELL_CUT)
    np.maximum.at(needed, *movie.matched(pieces))
    return {method: _tracked(movie, masks, needed) for method, masks in mended.items()}


def _tracked(movie: Shattered, masks: Image, needed: np.ndarray) -> Counter:
    """`needed`: the intersection over union from which each true object counts as found."""
    frames = np.arange(len(movie.truth))
    labels = [masks.volume(frame) for frame in frames]
    objects = [candidates(one, most=1) for one in labels]
    found = Hypotheses.of(objects, frames, np.ones(3), masks.flat)
    parent = find_tracks(found.detections(), Appearance(shapes=found.shapes)).parent

    label, fit = map(np.concatenate, zip(*map(match_truth, objects, labels, movie.truth), strict=True))
    match = np.where(fit >= needed[label - 1] - 1e-9, label - 1, -1)
    real = match >= 0
    right = (parent >= 0) & real & (match[parent] >= 0) & (movie.parent[match] == match[parent])
    return Counter(
        objects=len(movie.parent),
        wrong_objects=int(len(movie.parent) - real.sum() + (~real).sum()),
        wrong_links=int((movie.parent >= 0).sum() + (parent >= 0).sum() - 2 * right.sum()),
    )
