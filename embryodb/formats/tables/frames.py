"""A folder with a table of nuclei for each frame, whose number is the last one in the file's name."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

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


def read(path: Path, options: ReadOptions) -> Lineage:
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
