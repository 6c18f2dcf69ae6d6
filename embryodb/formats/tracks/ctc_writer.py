"""Write a lineage as a Cell Tracking Challenge result, with its own masks or with a ball for each nucleus."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from scipy.spatial import KDTree

from embryodb.core.arrays import members
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image, in_threads
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.formats.tracks import outgoing
from embryodb.formats.tracks.ctc import CALIBRATION
from embryodb.formats.tracks.links import rows_of

MOST_FRAMES = 100_000
MOST_VOXELS = 2**22  # of a drawn frame, unless its nuclei need more
LARGEST_BALL = 8  # radius in voxels


def write(lineage: Lineage, out: Path, masks: Image | None = None) -> list[str]:
    """This format's tracks have no gaps, so a cell with one becomes a track and its only child."""
    frame, before = lineage.frame.astype(np.int64), lineage.predecessor
    starts = (before < 0) | (frame[before] != frame - 1)
    starts[lineage.cells.first_row] = True
    track, first = np.cumsum(starts), np.flatnonzero(starts)
    track = track.astype(np.uint16 if track[-1] < 2**16 else np.uint32)
    zero = 0 if 0 <= frame.min() <= 1000 else int(frame.min())  # the frame of mask000
    count = int(frame.max()) - zero + 1
    if count > MOST_FRAMES:
        raise EmbryoDBError(f"This would take {count:,} masks, one for each frame. Choose another format.")
    out.mkdir()
    last, mother = np.append(first[1:], len(frame)) - 1, np.where(before[first] < 0, 0, track[before[first]])
    table = np.column_stack([track[first], frame[first] - zero, frame[last] - zero, mother])
    np.savetxt(out / "res_track.txt", table, fmt="%d")

    label = lineage.label
    if label is None or not label.all() or (masks and not 0 <= frame.min() <= frame.max() < masks.shape[0]):
        masks = None
    grid = Grid(masks.shape[2:], masks.spacing, masks.offset) if masks else Grid.around(lineage)
    radius = outgoing.radii(lineage)
    by_frame = members(frame - zero, count)

    def save(number: int) -> None:
        rows = by_frame[number]
        image = np.zeros(grid.shape, track.dtype)
        if len(rows) and masks and label is not None:
            own = masks.volume(number + zero)
            image[own != 0] = np.append(track[rows], 0)[rows_of(label[rows], own[own != 0])]
        elif len(rows):
            grid.draw(image, lineage.position[rows, ::-1], radius[rows], track[rows])
        name = f"mask{number:0{max(3, len(str(count - 1)))}}.tif"
        tifffile.imwrite(
            out / name,
            image[0] if len(image) == 1 else image,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            metadata={"axes": "ZYX"[len(image) == 1 :]},
        )

    in_threads(save, range(count), "Writing masks")
    times = zip(lineage.frames.tolist(), lineage.times.tolist(), strict=True)
    stated = {
        "unit": "micrometer" if lineage.space == "stated" else "pixel",
        "voxel_size": grid.step.tolist(),
        "origin": grid.origin.tolist(),
        "first_frame": zero,
        "drawn": masks is None,
        "minutes": list(times) if lineage.time_calibrated else [],
    }
    (out / CALIBRATION).write_text(json.dumps(stated) + "\n")
    return outgoing.lost_merges(lineage)


@dataclass(frozen=True)
class Grid:
    """Voxels as Z, Y, X."""

    shape: tuple[int, ...]
    step: Floats
    origin: Floats

    @classmethod
    def around(cls, lineage: Lineage) -> "Grid":
        """Voxels of size 1 from 0 where that suits the nuclei, so that positions read back as they are."""
        low, high = lineage.position.min(axis=0)[::-1], lineage.position.max(axis=0)[::-1]
        spread = np.array([not lineage.is_flat, True, True])
        most = max(MOST_VOXELS, 64 * int(np.unique(lineage.frame, return_counts=True)[1].max()))
        step = min(1.0, 2 ** np.floor(np.log2(max(outgoing.spacing(lineage), 1e-9) / 4)))
        while True:
            margin = spread * LARGEST_BALL
            near = (low >= 0) & (low <= high - low + 100 * step)
            origin = np.where(near, 0, np.floor(low / step) - margin) * step
            shape = np.ceil((high - origin) / step) + margin + 1
            if shape.prod() <= most:
                return cls(tuple(shape.astype(int).tolist()), np.where(spread, step, 1), origin)
            step *= 2

    def draw(self, image: np.ndarray, points: Floats, radius: Floats, labels: Ints) -> None:
        """Balls that touch neither each other nor the border, so that each has its centroid at its centre."""
        centres = _apart(np.rint((points - self.origin) / self.step).astype(np.int64), self.shape)
        spread = np.array(self.shape) > 1
        border = np.minimum(centres, np.array(self.shape) - 1 - centres)[:, spread].min(axis=1)
        nearest = KDTree(centres).query(centres, 2)[0][:, 1]
        size = np.minimum.reduce([radius / self.step[2], border, nearest / 2 - 0.01]).clip(0, LARGEST_BALL)
        size = np.floor(2 * size) / 2
        for reach in np.unique(size):
            ball = np.argwhere(np.ones(np.where(spread, 2 * int(reach) + 1, 1))) - spread * int(reach)
            ball = ball[(ball**2).sum(axis=1) <= reach**2] @ np.array(image.strides) // image.itemsize
            middles = np.ravel_multi_index(tuple(centres[size == reach].T), self.shape)
            image.reshape(-1)[middles[:, None] + ball] = labels[size == reach, None]


def _apart(centres: Ints, shape: tuple[int, ...]) -> Ints:
    """The centres, where each that shares a voxel has moved to the next free one of its row."""
    flat = np.ravel_multi_index(tuple(centres.T), shape)
    order, rank = np.argsort(flat, kind="stable"), np.arange(len(flat))
    flat[order] = np.minimum(np.maximum.accumulate(flat[order] - rank), math.prod(shape) - len(flat)) + rank
    return np.column_stack(np.unravel_index(flat, shape))
