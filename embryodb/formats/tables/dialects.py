"""Tables of nuclei that need more than other headers: a table for each frame, and Vaa3D's points."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.formats.registry import FRAME_TABLE, ReadOptions
from embryodb.formats.tables.headers import key
from embryodb.formats.tables.nuclei import EXPECTED, FRAME, TIME, lineage_of
from embryodb.formats.tables.table import Table, read_table

LINES = 2**32  # more than a file has


@dataclass(frozen=True)
class _Stacked(Table):
    """The rows of several files. A row's line counts on from `LINES` times the number of its file."""

    files: list[Path]

    def place(self, row: int) -> str:
        file, line = divmod(self.lines[row], LINES)
        return f"{self.files[file]}, line {line}"


def read_frames(path: Path, options: ReadOptions) -> Lineage:
    """A folder with a table for each frame, whose number is the last one in the file's name."""
    if options.fixed or not path.is_dir():
        raise EmbryoDBError(f"{path}: a folder of tables is one movie. Unzip it, or give its files.")
    files = _files(path)
    tables = [read_table(file, EXPECTED) for file in files.values()]
    first = max(tables, key=len)
    for table in tables:
        if len(table) and list(map(key, table.headers)) != list(map(key, first.headers)):
            raise EmbryoDBError(
                f"{table.path}: its columns ({listing(table.headers, 20)}) are not those of "
                f"{first.path.name}. Keep only the frames of one movie in the folder."
            )
    filled = [table for table in tables if len(table)] or [first]
    headers = first.headers
    cells = [pa.concat_arrays([table.columns[at].text() for table in filled]) for at in range(len(headers))]
    stated = first.find(*FRAME, *TIME)
    if stated and len(stated.cells.unique()) > 1:
        raise EmbryoDBError(f"{first.path} holds several frames. Give the files, not their folder.")
    if not first.find(*FRAME):
        headers = [*headers, "frame"]
        cells.append(pa.array(np.repeat(list(files), [len(table) for table in tables])))
    lines = np.concatenate([table.lines + LINES * number for number, table in enumerate(tables)])
    stacked = _Stacked(path, headers, cells, lines, first.separator, list(files.values()))
    return lineage_of(stacked, options, "unknown")


def _files(folder: Path) -> dict[int, Path]:
    files: dict[int, Path] = {}
    for file in sorted(folder.iterdir()):
        if found := FRAME_TABLE.fullmatch(file.name):
            other = files.setdefault(int(found[1]), file)
            if other != file:
                raise EmbryoDBError(
                    f"{folder}: {other.name} and {file.name} would both be frame {int(found[1])}. "
                    "A folder is one movie; to import several specimens, give their files."
                )
    return dict(sorted(files.items()))


PLACED = ["id", "order", "name", "comment", "z", "x", "y"]
COLUMNS = [*PLACED, "max_intensity", "mean_intensity", "sdev_intensity", "volume", "mass"]


def read_vaa3d(path: Path, options: ReadOptions) -> Lineage:
    """Vaa3D's and VANO's annotated points (`.apo`, `.ano.txt`): a fixed specimen in voxels, as z, x, y."""
    table = read_table(path, ["orderinfo"], optional_header=True)
    if len(table.headers) < len(PLACED):
        raise EmbryoDBError(f"{path}: Vaa3D points need the columns {', '.join(PLACED)}. Save it again.")
    table = replace(table, headers=(COLUMNS + table.headers[len(COLUMNS) :])[: len(table.headers)])
    marks = [pc.match_substring(table.need(column).text(), "*NOUSE*") for column in ("name", "comment")]
    rejected = pc.or_kleene(*marks)
    lineage = lineage_of(table.without(rejected), replace(options, fixed=True), "unknown")
    notes = Counter({"segments marked *NOUSE* were left out": rejected.true_count})
    return replace(lineage, notes=lineage.notes + notes)
