"""Programs' tables that need more than other headers: a table for each frame, Vaa3D, BioEmergences, MINS."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.formats.registry import FRAME_TABLE, Embryo, ReadOptions
from embryodb.formats.tables.columns import look_up
from embryodb.formats.tables.headers import key
from embryodb.formats.tables.nuclei import EXPECTED, FRAME, TIME, embryos_of, lineage_of
from embryodb.formats.tables.table import Table, read_table

BIOEMERGENCES = {"id_center": "id", "id_mother": "parent_id", "timestep": "frame"}
LINES = 2**32  # more than a file has


@dataclass(frozen=True)
class _Stacked(Table):
    """The rows of several files. A row's line counts on from `LINES` times the number of its file."""

    files: list[Path]

    def place(self, row: int) -> str:
        file, line = divmod(self.lines[row], LINES)
        return f"{self.files[file]}, line {line}"


def read_frames(path: Path, options: ReadOptions) -> Iterator[Embryo]:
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
    return embryos_of(stacked, options, "unknown")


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


def read_bioemergences(path: Path, options: ReadOptions) -> Lineage:
    """Nuclei in voxels, each with its mother. An export of some cells names mothers that it does not hold."""
    table = read_table(path, BIOEMERGENCES)
    ids, mothers = table.need("id_center").ids(), table.need("id_mother")
    outside = look_up(mothers.ids(), ids) < 0
    cells = [pc.if_else(outside, None, one.cells) if one is mothers else one.cells for one in table.columns]
    plain = {table.find(header): name for header, name in BIOEMERGENCES.items()}
    table = replace(table, headers=[plain.get(one, one.header) for one in table.columns], cells=cells)
    lineage = lineage_of(table, options, "unknown")
    named = outside & (np.nan_to_num(mothers.numbers(optional=True)) > 0)
    notes = Counter({"nuclei start a track, as their mother is not in the file": int(named.sum())})
    return replace(lineage, notes=lineage.notes + notes)


def read_mins(path: Path, options: ReadOptions) -> Iterator[Embryo]:
    """Nuclei in voxels. Those that MINS has put in none of an image's embryos have the embryo 0."""
    table = read_table(path, ["Embryo Id", "Cell ID", "X", "Y", "Z"])
    outside = table.need("Embryo Id").numbers(optional=True) == 0
    outside &= not outside.all()
    notes = Counter({"nuclei with the Embryo Id 0 are in no embryo, and were left out": int(outside.sum())})
    for embryo in embryos_of(table.take(~outside), replace(options, fixed=True), "unknown"):
        yield replace(embryo, lineage=replace(embryo.lineage, notes=embryo.lineage.notes + notes))
        notes = Counter()
