"""Cell Tracking Challenge folders: a table of tracks, and a label image for each frame."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Box, Image, in_threads
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Ints, Lineage
from embryodb.formats.damage import reading
from embryodb.formats.images import Hints
from embryodb.formats.images.tiff import open_tiff
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tables.files import decode, read_bytes
from embryodb.formats.tracks.links import chain, frame_ids, rows_of
from embryodb.formats.tracks.signatures import ctc_table
from embryodb.measure.regions import Regions, measure_labels

MASK = re.compile(r"(?:mask|man_track)(\d+)\.tiff?", re.IGNORECASE)
CALIBRATION = "calibration.json"  # which exports add, since the format has no units


def read(path: Path, options: ReadOptions) -> Lineage:
    table = ctc_table(path)
    if table is None:
        raise EmbryoDBError(f"{path}: there is no res_track.txt or man_track.txt. Copy it beside the masks.")
    with reading(table, "a table of tracks"):
        label, first, last, mother = _tracks(table).T
    with reading(table.parent, "a Cell Tracking Challenge folder"):
        end = int(last.max()) if options.until_frame is None else options.until_frame
        masks = _masks(table.parent, int(first.min()), min(end, int(last.max())), options.until_frame)
        stated = _stated(table)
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
            frame=frame + stated.get("first_frame", 0),
            position=np.concatenate([regions.position for regions in found]),
            parent=chain(track, frame, label, mother),
            ids=ids,
            frame_times={int(number): time for number, time in stated.get("minutes", [])} or None,
            space="stated" if stated.get("unit") == "micrometer" else "unknown",
            volume=None if stated.get("drawn") else volume,
            label=track,
            notes=Counter(
                {"nuclei that the table lists are in no mask, and were left out": listed - len(track)}
            ),
            place=lambda row: f"frame and label {ids[row]}",
        )


def open_masks(path: Path, lineage: Lineage, until_frame: int | None) -> Image | None:
    """The masks that `read` measured, each at the index of its frame. None for the balls that an export drew."""
    table = ctc_table(path)
    if table is None or (stated := _stated(table)).get("drawn") or stated.get("first_frame", 0) < 0:
        return None
    files, zero = _masks(table.parent, 0, -1, until_frame), stated.get("first_frame", 0)
    first = open_tiff(files[min(files)], Hints(fixed=True))
    dtype = np.min_scalar_type(max(np.max(np.asarray(lineage.label)), 2**16 - 1))

    def read_box(frame: int, channel: int, box: Box) -> np.ndarray:
        if (file := files.get(frame - zero)) is None:
            return np.zeros([along.stop - along.start for along in box], dtype)
        if (masks := open_tiff(file, Hints(fixed=True))).shape != first.shape:
            raise EmbryoDBError(f"{file} has {masks}, but the first mask has {first}. Make them alike.")
        return masks.read(0, 0, box).astype(dtype, copy=False)

    calibrated = stated.get("unit") == "micrometer"
    return replace(
        first,
        shape=(zero + max(files) + 1, 1, *first.shape[2:]),
        dtype=dtype,
        read=read_box,
        channels=("labels",),
        voxel_size=tuple(stated.get("voxel_size", (1, 1, 1))) if calibrated else (None, None, None),
        origin=tuple(stated.get("origin", (0, 0, 0))),
        files=tuple(files.values()),
    )


def _stated(table: Path) -> dict[str, Any]:
    sidecar = table.with_name(CALIBRATION)
    return json.loads(read_bytes(sidecar)) if sidecar.is_file() else {}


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
    rows_of(
        label, mother, lambda at: f"the parent {mother[at]} is not listed. Add it, or set the parent to 0."
    )
    return tracks


def _masks(folder: Path, first: int, last: int, until: int | None) -> dict[int, Path]:
    files = sorted((int(found[1]), file) for file in folder.iterdir() if (found := MASK.fullmatch(file.name)))
    masks = dict(files)
    if len(masks) < len(files):
        raise EmbryoDBError("it has two masks for one frame. Keep one set in each folder.")
    if (absent := next((frame for frame in range(first, last + 1) if frame not in masks), None)) is not None:
        raise EmbryoDBError(
            f"the mask of frame {absent} is missing. Positions come from masks, so copy them all."
        )
    return {frame: file for frame, file in masks.items() if until is None or frame <= max(until, files[0][0])}


def _measure(file: Path, stated: dict[str, list[float]]) -> Regions:
    with reading(file, "a label image"):
        labels = open_tiff(file, Hints(fixed=True)).volume()
        return measure_labels(
            labels, (), stated.get("voxel_size", (1, 1, 1)), stated.get("origin", (0, 0, 0))
        )
