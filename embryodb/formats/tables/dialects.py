"""Programs' tables that need more than other headers to be read as a plain table of nuclei."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.indexing import noted
from embryodb.core.lineage import Lineage
from embryodb.formats.files import ZIP, numbered_files, read_bytes
from embryodb.formats.registry import (
    FRAME_TABLE,
    IMARIS_POSITIONS,
    Embryo,
    ReadOptions,
    imaris_positions,
    imaris_statistics,
    links_beside,
)
from embryodb.formats.tables import columns
from embryodb.formats.tables.columns import link_by_track, look_up
from embryodb.formats.tables.layout import NUMBER, key
from embryodb.formats.tables.nuclei import EXPECTED, FRAME, TIME, embryos_of, lineage_of
from embryodb.formats.tables.table import Table, read_sheets, read_table
from embryodb.formats.tracks.incoming import linked_lineage
from embryodb.formats.units import is_unit, minutes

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
    for frame, file in numbered_files(folder, FRAME_TABLE):
        if (other := files.setdefault(frame, file)) != file:
            raise EmbryoDBError(
                f"{folder}: {other.name} and {file.name} would both be frame {frame}. "
                "A folder is one movie; to import several specimens, give their files."
            )
    return files


PLACED = ["id", "order", "name", "comment", "z", "x", "y"]
VAA3D = [*PLACED, "max_intensity", "mean_intensity", "sdev_intensity", "volume", "mass"]


def read_vaa3d(path: Path, options: ReadOptions) -> Lineage:
    """Vaa3D's and VANO's annotated points (`.apo`, `.ano.txt`): a fixed specimen in voxels, as z, x, y."""
    table = read_table(path, ["orderinfo"], optional_header=True)
    if len(table.headers) < len(PLACED):
        raise EmbryoDBError(f"{path}: Vaa3D points need the columns {', '.join(PLACED)}. Save it again.")
    table = replace(table, headers=(VAA3D + table.headers[len(VAA3D) :])[: len(table.headers)])
    marks = [pc.match_substring(table.need(column).text(), "*NOUSE*") for column in ("name", "comment")]
    rejected = pc.or_kleene(*marks)
    lineage = lineage_of(table.without(rejected), replace(options, fixed=True), "unknown")
    return noted(lineage, {"segments marked *NOUSE* were left out": rejected.true_count})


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
    return noted(lineage, {"nuclei start a track, as their mother is not in the file": named.sum()})


def read_mins(path: Path, options: ReadOptions) -> Iterator[Embryo]:
    """Nuclei in voxels. Those that MINS has put in none of an image's embryos have the embryo 0."""
    table = read_table(path, ["Embryo Id", "Cell ID", "X", "Y", "Z"])
    outside = table.need("Embryo Id").numbers(optional=True) == 0
    outside &= not outside.all()
    notes = {"nuclei with the Embryo Id 0 are in no embryo, and were left out": outside.sum()}
    return _noting(embryos_of(table.take(~outside), replace(options, fixed=True), "unknown"), notes)


def _noting(embryos: Iterator[Embryo], notes: Mapping[str, int]) -> Iterator[Embryo]:
    """What is true of the whole file is counted once, with its first specimen."""
    for number, embryo in enumerate(embryos):
        yield embryo if number else replace(embryo, lineage=noted(embryo.lineage, notes))


IMARIS = ("Unit", "Category", "Collection", "Time", "TrackID", "ID")
POSITION = re.compile(r"(?:nucleus|cell)?position([xyz])(?:referenceframe)?")


def read_imaris(path: Path, options: ReadOptions) -> Iterator[Embryo]:
    """A table of positions, with the other statistics of its folder or workbook joined by ID."""
    positions, others = _imaris_tables(path)
    table, notes = _imaris_plain(positions), Counter[str]()
    wanted = {key(name) for name in (*options.genes, *options.columns)}
    added: dict[str, pa.Array] = {}
    for title, other in others.items():
        joined = _imaris_statistics(title, other, table, wanted)
        notes["tables of statistics are not of single objects, and were left out"] += not joined
        added |= joined
    # A statistic must not stand in for a column of the positions, as "Time Index" would.
    taken = {key(word) for word in (*EXPECTED, *(one.name for one in table.columns))}
    added = {name: values for name, values in added.items() if key(name) not in taken}
    if table.find("time"):
        added = {name: values for name, values in added.items() if not name.startswith("Time (")}
    table = replace(table, headers=[*table.headers, *added], cells=[*table.cells, *added.values()])
    return _noting(embryos_of(table, options), notes)


def _imaris_tables(path: Path) -> tuple[Table, dict[str, Table]]:
    """The table of positions, and the others by their titles."""
    if path.is_dir():
        if len(found := imaris_positions(path)) > 1:
            raise EmbryoDBError(
                f"it holds {listing(file.name for file in found)}. Give these files, or folder/*."
            )
        path = found[0]
    if read_bytes(path, 4) != ZIP:
        others = {title: read_table(file, IMARIS) for title, file in imaris_statistics(path).items()}
        return read_table(path, IMARIS), others
    sheets = read_sheets(path, IMARIS)
    placed = [
        title for title in sheets if any(POSITION.fullmatch(key(c.name)) for c in sheets[title].columns)
    ]
    main = min(placed or sheets, key=lambda title: key(title) not in IMARIS_POSITIONS[:1])
    return sheets.pop(main), sheets


def _imaris_plain(table: Table) -> Table:
    """Positions with the headers of a plain table, from those of any version of Imaris."""
    headers = []
    for column in (table := table.drop(table.find("Death"))).columns:
        name, unit = key(column.name), f" ({column.unit})" if column.unit else ""
        if axis := POSITION.fullmatch(name):
            headers.append(axis[1] + unit)
        elif name in ("time", "birth") and (minutes(column.unit) or name == "birth"):
            headers.append("time" + unit if minutes(column.unit) else "frame")
        elif name == "time" and (column.numbers() % 1 == 0).all() and not table.find("Time Index"):
            headers.append("frame")
        else:
            headers.append("TrackID" if name in ("trackid", "parent") else column.header)
    if not any(header.split(" ")[0] == "x" for header in headers):
        raise EmbryoDBError(
            "this is one of Imaris's statistics. Give its folder, or the file of positions in it."
        )
    return replace(table, headers=headers)


def _imaris_statistics(title: str, table: Table, positions: Table, wanted: set[str]) -> dict[str, pa.Array]:
    """A table's values for each row of `positions`. They stand before its column Unit."""
    ids, unit, channel = map(table.find, ("ID", "Unit", "Channel"))
    own = positions.find("ID")
    if not (ids and own and unit and len(table)) or table.find("Variable"):
        return {}
    values = [one for one in table.columns[: table.columns.index(unit)] if one.values().type != pa.string()]
    channels = channel.text().fill_null("").to_numpy(False) if channel else np.full(len(table), "")
    found = {}
    for number in (distinct := np.unique(channels)):
        rows = np.flatnonzero(channels == number)
        row = look_up(own.ids(), ids.ids().take(rows))
        for column in values if (row >= 0).any() else ():
            name = title if len(values) == 1 else column.header
            name = (f"{name} Ch={number}" if len(distinct) > 1 else name).replace(" ", "_")
            if key(name) not in wanted:
                name = name.removesuffix("_Img=1")
            if key(name) in ("volume", "time") and unit.cells[0].is_valid:
                name = f"{name} ({unit.cells[0]})"
            found[name] = pa.array(column.numbers(optional=True)[rows[row]], mask=row < 0)
    return found


def read_spots(path: Path, options: ReadOptions) -> Lineage:
    """TrackMate's and Mastodon's CSV exports: a table of spots, with a table of links beside it."""
    stored = _with_subheaders(path)
    if not stored.find("POSITION_X", "Spot position X"):
        raise EmbryoDBError(f"{path}: this table has no spots. Import the table of spots that goes with it.")
    visibility = stored.find("VISIBILITY")
    hidden = pa.array(visibility.numbers(optional=True) == 0 if visibility else [], pa.bool_())
    table = columns.nuclei_rows(stored.without(hidden))
    notes = Counter({"spots were left out: a filter hides them": hidden.true_count})

    ids, frames = table.need("ID"), table.need("FRAME", "Spot frame")
    label, time, tracks = table.find("LABEL"), table.find("POSITION_T"), table.find("TRACK_ID")
    axes = [table.need(f"POSITION_{axis}", f"Spot position {axis}") for axis in "XYZ"]
    frame, radius = frames.integers(), table.find("RADIUS", "Spot radius")
    timed = time if time and minutes(time.unit) else None
    features = table.rest(ids, frames, label, radius, timed, *axes) | columns.measurements(table, options)
    if radius:
        features["radius"] = pa.array(radius.numbers(optional=True))

    if beside := options.links or links_beside(path):
        pairs, link_features = _spot_links(_with_subheaders(beside), stored, table, notes)
    else:
        notes["table of links was not found beside the spots, so no division is known; give --links"] += 1
        parent = link_by_track(tracks, None, frame, notes) if tracks else np.full(len(table), -1)
        pairs, link_features = np.column_stack([parent, np.arange(len(table))])[parent >= 0], {}
    return linked_lineage(
        frame,
        np.column_stack([axis.numbers() for axis in axes]),
        pairs,
        space_unit=axes[0].unit,
        time=timed.numbers() if timed else None,
        time_unit=timed.unit if timed else None,
        names=label and label.text(),
        features=features,
        link_features=link_features,
        notes=notes,
        ids=ids.filled().ids(),
        place=table.place,
    )


def _with_subheaders(path: Path) -> Table:
    """Under the header are up to three more: Mastodon's name components, TrackMate's repeat it, and units."""
    table = read_table(path, ["LABEL", "ID", "POSITION_X", "TRACK_ID", "SPOT_SOURCE_ID", "SPOT_TARGET_ID"])
    mastodon = any(re.match("(?i)spot position|link target ids", header) for header in table.headers)
    for _ in range(min(3, len(table))):
        words = [str(cells[0]) if cells[0].is_valid else "" for cells in table.cells]
        if any(map(NUMBER.fullmatch, words)):
            break
        if any(map(is_unit, words[1:])) and not any(word in ("X", "Y") for word in words):
            table = table.with_units(words)
        else:
            table = table.under([word * mastodon for word in words])
    return table


def _spot_links(
    table: Table, stored: Table, spots: Table, notes: Counter[str]
) -> tuple[Ints, dict[str, pa.Array]]:
    """The links between the spots that were kept, as pairs of rows, and their features."""
    ends = [table.need(f"SPOT_{end}_ID", f"Link target IDs {end} spot id") for end in ("SOURCE", "TARGET")]
    pairs = np.column_stack([look_up(end.ids(), spots.need("ID").ids()) for end in ends])
    kept = np.flatnonzero((pairs >= 0).all(axis=1))
    for end in ends if len(kept) < len(pairs) else ():
        if (absent := look_up(end.ids(), stored.need("ID").ids()) < 0).any():
            end.refuse(int(absent.argmax()), f"is no spot of {spots.path.name}", "Export both tables again.")
    notes["links of hidden spots were left out"] += len(pairs) - len(kept)
    features = table.rest(*ends, table.find("LABEL"), table.find("ID"), table.find("TRACK_ID"))
    return pairs[kept], {name: values.take(kept) for name, values in features.items()}
