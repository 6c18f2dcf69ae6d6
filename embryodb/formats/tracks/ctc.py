"""Cell Tracking Challenge folders, read and written: a table of tracks, and a label image for each frame."""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tifffile
from pydantic import BaseModel
from scipy.spatial import KDTree

from embryodb.core.arrays import Floats, Ints, frame_ids, members
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Box, Image
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.core.parallel import in_threads
from embryodb.formats.files import checked, decode, numbered_files, read_bytes, reading
from embryodb.formats.images import Hints
from embryodb.formats.images.tiff import open_tiff
from embryodb.formats.registry import CTC_MASK, ReadOptions, ctc_table
from embryodb.formats.tracks import outgoing
from embryodb.formats.tracks.incoming import chain, rows_of
from embryodb.measure.regions import Regions, measure_labels

CALIBRATION = "calibration.json"  # which exports add, since the format has no units


class Calibration(BaseModel):
    unit: str = "pixel"
    voxel_size: tuple[float, float, float] = (1, 1, 1)  # Z, Y, X
    origin: tuple[float, float, float] = (0, 0, 0)
    first_frame: int = 0
    drawn: bool = False  # the masks are balls that an export drew
    minutes: list[tuple[int, float]] = []  # of each frame

    def mask_of(self, frame: int | None) -> int | None:
        return None if frame is None else frame - self.first_frame


def read(path: Path, options: ReadOptions) -> Lineage:
    table = ctc_table(path)
    if table is None:
        raise EmbryoDBError(f"{path}: there is no res_track.txt or man_track.txt. Copy it beside the masks.")
    with reading(table, "a table of tracks"):
        label, first, last, mother = _tracks(table).T
    with reading(table.parent, "a Cell Tracking Challenge folder"):
        stated = _stated(table)
        end = int(last.max()) if (until := stated.mask_of(options.until_frame)) is None else until
        masks = _masks(table.parent, range(first.min(), min(end, last.max()) + 1), until)
        found = in_threads(lambda file: _measure(file, stated), masks.values(), "Measuring masks")
        frame = np.repeat(list(masks), [len(regions) for regions in found])
        track = np.concatenate([regions.label for regions in found])
        if not len(track):
            raise EmbryoDBError("its masks are empty. Check the folder.")
        row = rows_of(label, track)
        if len(stray := np.flatnonzero((row < 0) | (frame < first[row]) | (frame > last[row]))):
            raise EmbryoDBError(
                f"{masks[frame[stray[0]]].name} has label {track[stray[0]]}, which {table.name} does not "
                "list for that frame. If the table is cut short, copy it again."
            )
        listed = int((np.minimum(last, end) - first + 1).clip(0).sum())
        ids, volume = frame_ids(frame, track), np.concatenate([regions.volume for regions in found])
        return build_lineage(
            frame=frame + stated.first_frame,
            position=np.concatenate([regions.position for regions in found]),
            parent=chain(track, frame, label, mother),
            ids=ids,
            frame_times=dict(stated.minutes) or None,
            space="stated" if stated.unit == "micrometer" else "unknown",
            volume=None if stated.drawn else volume,
            label=track,
            notes={"nuclei that the table lists are in no mask, and were left out": listed - len(track)},
            place=lambda row: f"frame and label {ids[row]}",
        )


def open_masks(path: Path, lineage: Lineage, until_frame: int | None) -> Image | None:
    """The masks that `read` measured, each at the index of its frame. None for the balls that an export drew."""
    table = ctc_table(path)
    if table is None or (stated := _stated(table)).drawn or stated.first_frame < 0:
        return None
    files, zero = _masks(table.parent, range(0), stated.mask_of(until_frame)), stated.first_frame
    first = open_tiff(files[min(files)], Hints(fixed=True))
    dtype = np.min_scalar_type(max(np.max(np.asarray(lineage.label)), 2**16 - 1))

    def read_box(frame: int, channel: int, box: Box) -> np.ndarray:
        if (file := files.get(frame - zero)) is None:
            return np.zeros([along.stop - along.start for along in box], dtype)
        if (masks := open_tiff(file, Hints(fixed=True))).shape != first.shape:
            raise EmbryoDBError(f"{file} has {masks}, but the first mask has {first}. Make them alike.")
        return masks.read(0, 0, box).astype(dtype, copy=False)

    calibrated = stated.unit == "micrometer"
    return replace(
        first,
        shape=(zero + max(files) + 1, 1, *first.shape[2:]),
        dtype=dtype,
        read=read_box,
        channels=("labels",),
        voxel_size=stated.voxel_size if calibrated else (None, None, None),
        origin=stated.origin,
        files=tuple(files.values()),
    )


def _stated(table: Path) -> Calibration:
    sidecar = table.with_name(CALIBRATION)
    return checked(Calibration, json.loads(read_bytes(sidecar)) if sidecar.is_file() else {}, CALIBRATION)


def _tracks(table: Path) -> Ints:
    rows = []
    for number, line in enumerate(decode(read_bytes(table)).splitlines(), 1):
        if found := re.fullmatch(r"\s*(\d+)\s+(\d+)\s+(\d+)\s+(\d+|-1)\s*", line):
            rows.append([int(word) for word in found.groups()])
        elif line.strip():
            raise EmbryoDBError(
                f"line {number} is {line[:40]!r}, not a label, a first frame, a last frame and a parent. "
                "If the file is cut short, copy it again."
            )
    if not rows:
        raise EmbryoDBError("it lists no tracks. Copy it again.")
    tracks = np.array(rows, np.int64)
    label, mother = tracks[:, 0], tracks[tracks[:, 3] > 0, 3]
    if len(repeated := label[rows_of(label, label) != np.arange(len(label))]):
        raise EmbryoDBError(f"track {repeated[0]} is listed twice. Give each track its own label.")
    if len(absent := mother[~np.isin(mother, label)]):
        raise EmbryoDBError(f"the parent {absent[0]} is not listed. Add it, or set the parent to 0.")
    return tracks


def _masks(folder: Path, needed: range, until: int | None) -> dict[int, Path]:
    files = numbered_files(folder, CTC_MASK)
    masks = dict(files)
    if len(masks) < len(files):
        raise EmbryoDBError("it has two masks for one frame. Keep one set in each folder.")
    if (absent := next((frame for frame in needed if frame not in masks), None)) is not None:
        raise EmbryoDBError(
            f"the mask of frame {absent} is missing. Positions come from masks, so copy them all."
        )
    return {frame: file for frame, file in masks.items() if until is None or frame <= max(until, files[0][0])}


def _measure(file: Path, stated: Calibration) -> Regions:
    with reading(file, "a label image"):
        labels = open_tiff(file, Hints(fixed=True)).volume()
        return measure_labels(labels, (), stated.voxel_size, stated.origin)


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
