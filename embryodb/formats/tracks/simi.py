"""Simi BioCell projects: the cells and their points in an `.sbd` file, and the settings in an `.sbc` file."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Floats, frame_ids
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.formats.files import Damaged, decode, read_bytes
from embryodb.formats.registry import ReadOptions, simi_file
from embryodb.formats.tracks.incoming import chain, whole

VERSION = "400"
TENTHS = 600  # of a second in a minute: the unit of SCANTIME

Record = list[tuple[int, str]]  # the numbered lines between two rules


@dataclass(frozen=True)
class Cell:
    name: str
    daughters: int
    birth: float  # the frame
    points: Floats  # frame, x, y and level


def read(path: Path, options: ReadOptions) -> Lineage:
    if not (data := simi_file(path, ".sbd") if ".sbc" in path.name.lower() else path):
        raise EmbryoDBError(
            "these are the settings of a Simi BioCell project. Put its .sbd file beside them."
        )
    header, free, _, *records = _records(data)
    if (version := header[-1][1]) != VERSION:
        raise EmbryoDBError(f"it is of version {version[:20]}. Save it with Simi BioCell 4.")
    cells = list(map(_cell, records))
    mother = _mothers(cells)
    points = np.concatenate([np.empty((0, 4)), *(cell.points for cell in cells)])
    owner = np.repeat(np.arange(len(cells)), [len(cell.points) for cell in cells])
    frame = whole(points[:, 0], "the frame of point")
    division = np.full(len(cells) + 1, np.inf)
    np.minimum.at(division, mother[owner], frame)
    single = np.unique(np.column_stack([owner, frame]), axis=0, return_index=True)[1]
    kept = single[frame[single] < division[owner[single]]]
    if not len(kept):
        raise EmbryoDBError("none of its cells has a point. Mark some in Simi BioCell, and save it again.")
    notes = {
        "points were left out: their cell has another in that frame, or has divided": len(frame) - len(kept),
        "free points, which belong to no cell, were left out": len(free) - 1,
    }
    frame, owner = frame[kept], owner[kept]
    ids, interval = frame_ids(frame, owner), _interval(path)
    return build_lineage(
        frame=frame,
        position=points[kept, 1:],
        parent=chain(owner, frame, np.arange(len(cells)), mother),
        ids=ids,
        names=pa.array([cell.name for cell in cells]).take(owner),
        new_cell=np.diff(owner, prepend=-1) > 0,
        frame_times={number: number * interval for number in frame.tolist()} if interval else None,
        space="unknown",
        features={"birth_frame": np.array([cell.birth for cell in cells])[owner]},
        notes=notes,
        place=lambda row: f"cell {cells[owner[row]].name}, frame {frame[row]}",
    )


def _records(path: Path) -> list[Record]:
    records: list[Record] = [[]]
    for number, line in enumerate(map(str.strip, decode(read_bytes(path)).splitlines()), 1):
        if line == "---":
            records.append([])
        elif line:
            records[-1].append((number, line))
    if records.pop() or len(records) < 3 or not all(records):
        raise Damaged("it is cut short")
    return records


def _cell(record: Record) -> Cell:
    """Four lines describe a cell: its daughters, its entry in the template, its birth, and its count of points."""
    lines = [text for _, text in record]
    try:
        left, right, _, _, *planned = lines[0].split(maxsplit=4)
        birth, _, _, _, _, _, *given = lines[2].split(maxsplit=6)
        count = int(lines[3].split()[0])
        points = np.array([line.split()[:4] for line in lines[4:]], float).reshape(count, 4)
        return Cell((given or planned or [""])[0], (int(left) > 0) + (int(right) > 0), float(birth), points)
    except (ValueError, IndexError):
        raise Damaged(f"the cell at line {record[0][0]} is incomplete") from None


def _mothers(cells: list[Cell]) -> np.ndarray:
    """The file lists the tree in pre-order."""
    mother, waiting = np.full(len(cells), -1), list[int]()
    for index, cell in enumerate(cells):
        mother[index] = waiting.pop() if waiting else -1
        waiting += [index] * cell.daughters
    if waiting:
        raise Damaged(f"it ends before the daughters of {cells[waiting[-1]].name}")
    return mother


def _interval(path: Path) -> float:
    """The minutes between frames, or 0."""
    settings = simi_file(path, ".sbc")
    found = settings and re.search(r"^SCANTIME=(\d{1,9})\s*$", decode(read_bytes(settings)), re.M)
    return int(found[1]) / TENTHS if found else 0
