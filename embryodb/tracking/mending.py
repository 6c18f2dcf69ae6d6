"""Mend a movie's masks: join fragments, cut what holds two objects, and choose again among the pieces."""

from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.image import Box, Image, in_threads
from embryodb.core.lineage import Ints
from embryodb.measure.regions import measure_labels
from embryodb.segmentation.candidates import Candidates, candidates
from embryodb.tracking.events import keys
from embryodb.tracking.fragments import Fragments, gather
from embryodb.tracking.fusions import Fusions, find_fusions
from embryodb.tracking.joint import TURNS, choose_candidates, judge
from embryodb.tracking.model import Round

LARGEST = 2.5  # a union, in units of nearly the largest fragment of its frame


@dataclass(frozen=True)
class Pieces:
    """Masks as they stand, and their candidates."""

    masks: Image
    frames: Ints  # those that have masks
    candidates: list[Candidates]
    fragments: Fragments

    @classmethod
    def of(cls, masks: Image, frames: Ints) -> "Pieces":
        def unions(frame: int) -> Candidates:
            labels = masks.volume(frame)
            return candidates(labels, largest=LARGEST * np.quantile(measure_labels(labels).voxels, 0.98))

        found = in_threads(unions, frames.tolist(), "Proposing candidates")
        return cls(
            masks, frames, found, gather(found, np.take(masks.times, frames), masks.spacing[::-1], masks.flat)
        )

    @property
    def names(self) -> Ints:
        """Each candidate's frame and lowest label, as two rows."""
        lowest = [members[0] for frame in self.candidates for members in frame.members]
        return np.stack([self.frames[self.fragments.step], lowest])


def mend_masks(
    pieces: Pieces, networks: Round, whole: Ints, seconds: float, turns: int = len(TURNS)
) -> tuple[Image, float]:
    """The new masks and the optimality gap. A union has its lowest label, and a part that was cut off a new one.

    Args:
        whole: The frames and labels, as two rows, of the masks that must stay as they are.
        turns: How many of the classifiers are asked.
    """
    highest, gap = int(pieces.names[1].max()), 0.0
    for may_cut in (True, False):
        fixed = np.isin(keys(pieces.names), keys(whole))
        verdicts = judge(pieces.fragments, networks, turns)
        chosen, shortfall = choose_candidates(verdicts, fixed, seconds)
        masks, gap = joined(pieces, chosen), max(gap, shortfall)
        if not may_cut or not len((fusions := find_fusions(verdicts.around, chosen, fixed)).candidate):
            break
        pieces = Pieces.of(_cut(masks, fusions, pieces.names[:, fusions.candidate], highest), pieces.frames)
    return masks, gap


def joined(pieces: Pieces, chosen: Ints) -> Image:
    """The masks in which each chosen candidate has the lowest label of its fragments."""
    step, starts = pieces.fragments.step[chosen], np.cumsum([0, *map(len, pieces.candidates)])

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        labels, at = pieces.masks.read(frame, channel, box), np.searchsorted(pieces.frames, frame)
        return (
            pieces.candidates[at].paint(labels, chosen[step == at] - starts[at]) if labels.any() else labels
        )

    return replace(pieces.masks, read=read, files=())


def _cut(masks: Image, fusions: Fusions, names: Ints, highest: int) -> Image:
    """The second parts of a frame's fusions get the labels after `highest`."""
    dtype = np.promote_types(masks.dtype, np.min_scalar_type(highest + np.bincount(names[0]).max()))
    dimensions = fusions.parts[0].position.shape[1]

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        labels = masks.read(frame, channel, box).astype(dtype)
        some = np.flatnonzero(names[0] == frame)
        voxels = np.argwhere(np.isin(labels, names[1, some]))
        owner = labels[tuple(voxels.T)]
        for label, which in enumerate(some.tolist(), highest + 1):
            own = voxels[owner == names[1, which]]
            points = ((own + [along.start for along in box]) * masks.spacing)[:, ::-1]
            labels[tuple(own[fusions.is_second(which, points[:, :dimensions])].T)] = label
        return labels

    return replace(masks, read=read, dtype=dtype)
