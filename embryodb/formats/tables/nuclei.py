"""Tables with a row for each nucleus, read and written: plain tracks and points, napari, ultrack and others."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import ArrayLike

from embryodb.core.arrays import Floats, Ints, frame_ids
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.core.text import inert
from embryodb.formats.registry import Embryo, ReadOptions
from embryodb.formats.tables import columns
from embryodb.formats.tables import timing as cell_tables
from embryodb.formats.tables.layout import key
from embryodb.formats.tables.table import Column, Table, read_table, without_missing
from embryodb.formats.tracks import outgoing
from embryodb.formats.tracks.incoming import frame_minutes, mostly_systematic, without_placeholders
from embryodb.formats.units import minutes, unit_word

# Spellings, the surest first. Letter case, spaces, punctuation and units do not count.
ID = ("id", "node_id", "spot_id", "nucleus_id", "nucleus", "object_id", "point_id", "label_id", "source_id")
PARENT = ("parent_id", "parent", "parent_node_id", "parent_spot_id", "mother_id", "mother", "predecessor")
TRACK = ("track_id", "track", "tracklet_id", "particle", "track n°")
CELL = ("cell_id", "cell")  # a track where parents are given; else it may as well restart in each frame
PARENT_TRACK = ("parent_track_id", "parent_track", "parent_tracklet_id", "parent_cell_id")
FRAME = ("frame", "frame_id", "frame_index", "frame_number", "timepoint", "time_index", "tp", "slice n°")
TIME = ("time", "t", "position_t")
CLOCK = r"^(?P<h>\d+):(?P<min>[0-5]\d):(?P<s>[0-5]\d(?:\.\d+)?)$"
NAME = ("name", "cell_name", "given_name")
AXIS = (
    "{}", "position_{}", "pos_{}", "{}_position", "{}_pos", "centroid_{}", "{}_centroid", "center_{}",
    "centre_{}", "{}_center", "{}_centre", "coord_{}", "{}_coord", "{}_coordinate", "anchor_{}",
    "location_center_{}", "areashape_center_{}", "{}m",
)  # fmt: skip
REPEATED_NAMES = 0.1  # the largest share of rows that may repeat a name within a frame
PLANE = ("slice", "plane")
ARRAY_AXIS = ("centroid-{}", "axis-{}")  # scikit-image and napari number them in array order
EXPECTED = [
    *ID, *PARENT, *TRACK, *FRAME, *TIME, *NAME, *CELL, *cell_tables.EXPECTED,
    *(spelling.format(axis) for spelling in AXIS for axis in "xyz"),
    *(spelling.format(0) for spelling in ARRAY_AXIS),
]  # fmt: skip


def read(path: Path, options: ReadOptions) -> Iterator[Embryo]:
    table = read_table(path, EXPECTED)
    placed = table.find(*(spelling.format("x") for spelling in AXIS), *(s.format(0) for s in ARRAY_AXIS))
    if not placed and not table.find(*FRAME) and cell_tables.name_column(table):
        return cell_tables.embryos_of(table, options)
    if any(table.headers):
        return embryos_of(table, options)
    if len(table.headers) != 4:
        raise EmbryoDBError(
            f"{path}: this table has no header, and not the four columns of a list of points (id, x, y, z). "
            "Add a header such as id,parent_id,frame,x,y,z."
        )
    label = table.columns[0].values().to_numpy(False)
    first, last, mother = numbers = np.array([column.numbers() for column in table.columns[1:]])
    if (numbers == np.rint(numbers)).all():
        if (first <= last).all() and np.isin(mother, [-1, 0, *label]).all():
            raise EmbryoDBError(
                "this is a Cell Tracking Challenge table of tracks, which holds no positions. Put it beside its "
                "masks (mask000.tif and so on)."
            )
        raise EmbryoDBError(
            "this table has no header, and its whole numbers need not be positions. Add one, such as id,x,y,z."
        )
    return embryos_of(replace(table, headers=["id", "x", "y", "z"]), replace(options, fixed=True), "unknown")


def embryos_of(table: Table, options: ReadOptions, unstated: columns.Space = "assumed") -> Iterator[Embryo]:
    """Each specimen in a table."""
    frames = table.find(*FRAME, *TIME)
    return columns.each_specimen(
        table, options, lambda rows: Embryo(lineage_of(rows, options, unstated)), frames
    )


def lineage_of(table: Table, options: ReadOptions, unstated: columns.Space = "assumed") -> Lineage:
    """The lineage in a table. `unstated` is what a plain table's positions are if it gives no unit."""
    notes: Counter[str] = Counter()
    measured = columns.measurements(table, options)
    whole, table = table, table.drop(*map(table.find, options.genes))  # a gene may be called T
    axes = [] if _has_only_links(table) else axes_of(table if table.headers else whole)
    columns.nuclei_rows(table)
    ids, parents, tracks = _identity(table, options.fixed)
    frame, times, timing = _timeline(table, options.fixed, notes)
    name = table.find(*NAME) or _textual(table.find("cell")) or _textual(table.find("label"))
    names = _names(name, frame, notes) if name else None

    source_id = ids.filled().ids() if ids else None
    position = np.column_stack([axis.numbers() for axis in axes]) if axes else np.empty((len(table), 0))
    parent, new_cell = _links(source_id, parents, tracks, frame, position, names, notes)
    if source_id is not None and not parents and np.ptp(frame) and not columns.is_unique(source_id):
        source_id = frame_ids(frame, source_id)

    if not axes:
        unstated = "stated"
        notes["nuclei have no position: the table has only links"] += len(table)
    elif tracks or table.find(*PARENT_TRACK) or key(axes[0].name)[-1].isdigit():
        unstated = "unknown"  # a program's export, not a plain table
    elif key(axes[-1].name) in PLANE or table.find("ObjectNumber"):
        unstated = "unknown"  # Fiji counts planes in z, and CellProfiler pixels
    if len(axes) == 2 and unstated == "assumed":
        notes["nuclei lie in one plane: the table has no column z"] += len(table)
    unit = table.find("unit", "units")
    scale, space = columns.scale_of(axes, _unit(unit), unstated)
    volume = table.find("volume", "nucleus_volume", "nuclear_volume")
    volumes = columns.volumes(volume, scale, space) if volume else None
    label, fate = _label(table, frame), table.find("dies", "death", "dead", "fate")
    starts, chance, merges = map(table.find, ("new_cell", "link_probability", "merged_parent_ids"))
    used = [ids, parents, name, unit, label, starts, chance, merges, None if volumes is None else volume]
    return build_lineage(
        frame=frame,
        position=position * scale if axes else None,
        parent=parent,
        ids=source_id,
        names=names,
        new_cell=_marked(starts) if starts else new_cell,
        dies=_marked(fate) if fate else None,
        frame_times=times,
        space=space,
        volume=volumes,
        label=label.ids().fill_null(0) if label else None,
        link_probability=chance.numbers(optional=True) if chance else None,
        features=table.rest(*used, *timing, *axes, table.find("dies")) | measured,
        extra_links=columns.further_links(merges, source_id, frame) if merges and ids else None,
        notes=notes,
        place=table.place,
    )


def _links(
    ids: pa.Array | None,
    parents: Column | None,
    tracks: Column | None,
    frame: Ints,
    position: Floats,
    names: pa.Array | None,
    notes: Counter[str],
) -> tuple[Ints | None, ArrayLike | None]:
    """Each row's predecessor, and where a cell starts whose sister was not tracked."""
    if tracks:
        parent = columns.link_by_track(tracks, parents, frame, notes)
    elif parents:
        parent = columns.link_by_id(parents, ids)
    elif not np.ptp(frame):
        return None, None
    elif names is not None and _are_systematic(names, frame):
        return columns.link_by_name(columns.standard_names(names), frame, position, notes)
    else:
        notes["nuclei are unlinked: the table has no column parent_id or track_id"] += len(frame)
        return None, None
    if names is None:
        return parent, None
    return parent, pc.equal(columns.mother_names(names), names.take(parent.clip(0))).fill_null(False)


def _has_only_links(table: Table) -> bool:
    """Whether this is a lineage without positions: x is empty, or no column could be x under another name."""
    if not (table.find(*PARENT, *PARENT_TRACK) and table.find(*FRAME, *TIME) and len(table)):
        return False
    if x := table.find("x"):
        return x.cells.null_count == len(table)
    known = map(table.find, (*ID, *PARENT, *TRACK, *CELL, *PARENT_TRACK, *FRAME, *TIME))
    return all(values.type == pa.string() for values in table.rest(*known).values())


def axes_of(table: Table) -> list[Column]:
    """The columns of x, y and, unless the table is flat, z."""
    x, y, z = ([spelling.format(axis) for spelling in AXIS] for axis in "xyz")
    for spelling in () if table.find(*x) else ARRAY_AXIS:
        if numbered := [found for axis in range(4) if (found := table.find(spelling.format(axis)))]:
            if len(numbered) not in (2, 3):
                raise EmbryoDBError(f"{table.path}: name the numbered axes x, y, z and frame.")
            return numbered[::-1]
    if table.find("file") and not table.find(*x):
        raise EmbryoDBError(f"{table.path}: this lists files, not nuclei. Give it as --sheet.")
    if not table.find(*x, *y):
        raise EmbryoDBError(
            f"{table.path}: there is no column 'x', so it has no positions; its columns are "
            f"{listing(table.headers, 20)}. Add or rename one."
        )
    axes = [table.need(*x), table.need(*y)]
    depth = table.find(*z, *PLANE, "depth")
    return [*axes, depth] if depth and depth.cells.null_count < len(table) else axes


def _identity(table: Table, fixed: bool) -> tuple[Column | None, Column | None, Column | None]:
    """The columns of ids, parents and tracks. With tracks, a parent is a track; without, a nucleus."""
    ids, parents, tracks = table.find(*ID), table.find(*PARENT), None if fixed else table.find(*TRACK)
    layout = [key(header) for header in table.headers]
    napari = layout[:4] == ["id", "t", "y", "x"] or layout[:5] == ["id", "t", "z", "y", "x"]
    btrack = layout[:2] == ["id", "t"] and {"parent", "root"} <= set(layout)
    if not tracks and not fixed and ((napari and not parents) or btrack):
        return None, parents, ids
    if tracks and not (ids and parents):
        return ids, table.find(*PARENT_TRACK) or parents, tracks
    if parents and not ids:
        cells = table.find(*CELL, "label", *NAME) or table.need(*ID)
        return (cells, parents, None) if columns.is_unique(cells.cells) else (None, parents, cells)
    numbered = table.find("index", *CELL, "label")
    return ids or (None if _textual(numbered) else numbered), parents, None


def _timeline(
    table: Table, fixed: bool, notes: Counter[str]
) -> tuple[Ints, dict[int, float] | None, list[Column]]:
    """Each row's frame, the minutes of each frame if they are known, and the columns that gave them."""
    frames, time = table.find(*FRAME), table.find(*TIME)
    if fixed and not frames and (not time or len(time.cells.unique()) == 1):
        return np.zeros(len(table), np.int64), None, []
    if frames:
        frame, used = frames.integers(), [frames]
    elif time and minutes(time.unit):
        frame, used = np.unique(time.numbers(), return_inverse=True)[1], []
    elif time:
        return _frames_called_time(time), None, [time]
    else:
        raise EmbryoDBError(
            f"{table.path}: there is no column 'frame'. Add or rename one, or, if these are the points "
            "of one fixed specimen, give --fixed."
        )
    if not time or time.cells.null_count == len(table):
        return frame, None, used
    if time.values().type != pa.string():
        values, unit = time.numbers(), time.unit
    elif (clock := pc.extract_regex(time.text(), CLOCK)).null_count:
        return frame, None, used
    else:
        parts = np.column_stack([part.cast(pa.float64()) for part in clock.flatten()])
        values, unit = parts @ [3600, 60, 1], "s"
    if not unit and key(time.header) == "time":
        if not np.ptp(values - frame):  # the frame numbers again
            return frame, None, [*used, time]
        notes["column of times has no unit, and was taken as minutes"] += 1
        unit = "min"
    times = frame_minutes(frame, values, unit, notes)
    return frame, times, [*used, time] if times and len(pc.unique(values)) == len(times) else used


def _frames_called_time(time: Column) -> Ints:
    """Frame numbers from a column `t` or `time` without a unit. Steps other than 1 could as well be times."""
    values = time.numbers()
    distinct = np.unique(values)
    odd = values != np.rint(values)
    if odd.any() or (len(distinct) > 2 and np.diff(distinct).min() > 1):
        cure = f"Rename the column to 'frame', or give its unit, as in '{time.name} (min)'."
        row = (odd if odd.any() else values == distinct[1]).argmax()
        time.refuse(int(row), "could be a time or a frame", cure)
    return time.integers()


def _textual(column: Column | None) -> Column | None:
    return column if column and column.ids().type == pa.string() else None


def _names(column: Column, frame: Ints, notes: Counter[str]) -> pa.Array:
    """The names without placeholders. In a column of names, a number is one.

    So is NA, unless the table uses it for empty cells: in other columns, or here for several cells at once.
    """
    text, na = without_missing(column.text()), pc.equal(column.text(), "NA").fill_null(False)
    if na.true_count:
        others = (one.cells for one in column.table.columns if one is not column)
        elsewhere = any(cells.type == pa.string() and pc.equal(cells, "NA").true_count for cells in others)
        if column.cells.null_count or (not elsewhere and columns.is_unique(pa.array(frame).filter(na))):
            text = pc.if_else(na, "NA", text)
    number = pc.utf8_is_digit(text)
    return pc.if_else(number, text, without_placeholders(pc.if_else(number, None, text), notes))


def _are_systematic(names: pa.Array, frame: Ints) -> bool:
    """Whether most names are systematic, and name cells: few of them are twice in a frame, as clones' are."""
    nuclei = frame_ids(frame, columns.standard_names(names)).drop_null()
    return mostly_systematic(names) and len(nuclei.unique()) > (1 - REPEATED_NAMES) * len(nuclei)


def _unit(column: Column | None) -> str | None:
    """The one unit in a column of units, however each row spells it."""
    first, *others = (column and column.text().drop_null().unique().to_pylist()) or [None]
    for other in others:
        if column and unit_word(other) != unit_word(first):
            row = pc.index(column.text(), other).as_py()
            column.refuse(row, f"is not '{first}', as above", "Use one unit.")
    return first


def _label(table: Table, frame: Ints) -> Column | None:
    """The column of values in a label image: whole, not negative, and once in a frame unless 0."""
    column = table.find("label", "label_id", "seg_id")
    if not column or (values := column.ids()).type != pa.int64():
        return None
    value = values.fill_null(0).to_numpy()
    pairs = (frame * (value.max() + 1) + value)[value > 0]
    return column if value.min() >= 0 and len(pairs) and columns.is_unique(pa.array(pairs)) else None


def _marked(column: Column) -> pa.Array:
    """Where a column says yes, or a fate is death."""
    words = ["death", "dead", "dies", "died", "apoptosis"]
    if key(column.header) != "fate":
        words += ["1", "1.0", "true", "yes"]
    return pc.is_in(pc.utf8_lower(column.text()), pa.array(words))


def write_csv(lineage: Lineage, out: Path) -> None:
    table = _nuclei(lineage)
    columns = [one if outgoing.is_number(one) else inert(outgoing.as_text(one)) for one in table.columns]
    pyarrow.csv.write_csv(pa.table(columns, names=inert(pa.array(table.column_names)).to_pylist()), out)


def write_parquet(lineage: Lineage, out: Path) -> None:
    pyarrow.parquet.write_table(_nuclei(lineage), out, compression="zstd")


def write_napari(lineage: Lineage, out: Path) -> list[str]:
    """A track is a cell. `parent_track_id` is as ultrack writes it."""
    mother = lineage.cells.parent[lineage.cell]
    position = outgoing.coordinates(lineage)
    columns = {
        "track_id": lineage.cell + 1,
        "t": lineage.frame,
        **{axis: position[axis] for axis in "zyx"[lineage.is_flat :]},
        "parent_track_id": np.where(mother < 0, -1, mother + 1),
    }
    pyarrow.csv.write_csv(pa.table(columns), out, pyarrow.csv.WriteOptions(quoting_header="none"))
    return outgoing.lost_merges(lineage)


def _nuclei(lineage: Lineage) -> pa.Table:
    """The plain table of tracks that `import` reads, by frame so that parents come first."""
    ids = pa.array(lineage.nucleus) if lineage.source_id is None else lineage.source_id
    core = {
        "id": ids,
        "parent_id": ids.take(pa.array(lineage.predecessor, mask=lineage.predecessor < 0)),
        "frame": lineage.frame,
        **outgoing.coordinates(lineage),
        **outgoing.names(lineage),
        "unit": pa.repeat("um" if lineage.space == "stated" else "pixel", len(ids)),
        "time_min": lineage.time if lineage.time_calibrated else None,
        "cell": lineage.cell,
        "label": lineage.label,
        "link_probability": lineage.link_probability,
        "merged_parent_ids": _merged(lineage),
    }
    columns = {key: pa.array(values, from_pandas=True) for key, values in core.items() if values is not None}
    table = pa.table(outgoing.with_features(columns, lineage, tuple(core)))
    return table.take(np.argsort(lineage.frame, kind="stable"))


def _merged(lineage: Lineage) -> list[str | None] | None:
    """The ids of each row's further predecessors, between spaces."""
    if lineage.extra_links is None:
        return None
    others: list[str | None] = [None] * len(lineage)
    for earlier, later in lineage.extra_links.tolist():
        others[later] = f"{others[later] or ''} {lineage.source_ids[earlier]}".lstrip()
    return others
