"""AceTree and StarryNite: nuclei files, the tables `CD*.csv` and `CA*.csv`, and the files beside them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path, PureWindowsPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints, frame_ids, spans
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage, noted
from embryodb.core.lineage import Lineage
from embryodb.formats.files import ZIP, decode, open_members, read_bytes, reading
from embryodb.formats.registry import ACETREE_FILE, Embryo, ReadOptions, acetree_companions
from embryodb.formats.tables import columns
from embryodb.formats.tables.table import Table, read_table
from embryodb.formats.tracks.incoming import among, rows_of, scaled, whole, without_placeholders
from embryodb.formats.tracks.xml_columns import parse_tree

# The fields of a row, named as in AceTree's CSV. `global` to `cross` are stored as corrections of `none`.
LAYOUT = "index status parent - - x y z size name gweight - - - forced none global local blot cross"
OLD_LAYOUT = "index x y z name size gweight status - - - - parent"
OLD_WIDTHS = (6, 5, 5, 6, 14, 4, 8, 4, 5, 6, 5, 6, 5)  # of those fields, which have no commas between them
RESOLUTION = {"xyRes": "0.09", "zRes": "1"}  # µm; AceTree's defaults, which its configurations leave out
NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
FOLLOWED_SHARE = 0.1  # of rows whose name is in the next frame too. With fewer a table is CA, not CD
MOST_SUMMARY_NUCLEI = 5_000_000
ORIENTATION = ("axis", "ang", "zpixres")  # in AuxInfo: the axes' directions, the angle, z step / x step
STRIDE = 1 << 32  # a frame and an index make one key


class Rows:
    """The rows of all nuclei files."""

    def __init__(self, path: Path, until_frame: int | None) -> None:
        texts: list[str] = []
        places: list[tuple[int, int]] = []
        single = path.is_file() and read_bytes(path, 2) != ZIP[:2] and path.suffix.lower() != ".zip"
        alone = path.name.lower() if ACETREE_FILE.fullmatch(path.name.lower()) else "t001-nuclei"
        with nullcontext({alone: partial(read_bytes, path)}) if single else open_members(path) as members:
            files = [(int(found[1]), name) for name in members if (found := ACETREE_FILE.fullmatch(name))]
            self.files = {frame: path.name if single else name for frame, name in files}
            if len(self.files) < len(files):
                raise EmbryoDBError(
                    "it has two nuclei files for one frame. Keep one embryo in each zip or folder."
                )
            for frame, name in sorted(files):
                if until_frame is None or frame <= until_frame or not texts:
                    lines = decode(members[name]()).splitlines()
                    places += [(frame, number) for number, line in enumerate(lines, 1) if line.strip()]
                    texts += filter(str.strip, lines)
        if not texts:
            raise EmbryoDBError("its nuclei files are empty. Check the file.")
        self.frame, self.line = np.array(places).T
        if "," not in texts[0]:
            bounds = list(pairwise(accumulate(OLD_WIDTHS, initial=0)))
            texts = [",".join(text[start:stop] for start, stop in bounds) for text in texts]
        fields = pc.split_pattern(pa.array(texts), ",")
        self.fields = pc.list_slice(fields, 0, len(LAYOUT.split()), return_fixed_size_list=True)
        self.layout = OLD_LAYOUT.split()
        if pc.match_substring_regex(self.text("name"), r"^(-?\d+|nill)$").true_count > len(texts) / 2:
            self.layout = LAYOUT.split()

    def place(self, row: int) -> str:
        return f"{self.files[self.frame[row]]}, line {self.line[row]}"

    def text(self, field: str) -> pa.Array:
        if field not in self.layout:
            return pa.repeat("", len(self.frame))
        return pc.utf8_trim_whitespace(pc.list_element(self.fields, self.layout.index(field))).fill_null("")

    def numbers(self, field: str, optional: bool = False) -> Floats:
        text = pc.replace_substring(self.text(field), "nill", "-1")
        valid = pc.match_substring_regex(text, NUMBER)
        if valid.false_count and not optional:
            row = valid.index(False).as_py()
            raise EmbryoDBError(
                f"{self.place(row)}: the {field} is '{text[row]}', not a number. If the file is cut short, "
                "copy it again."
            )
        return pc.if_else(valid, text, "nan").cast(pa.float64()).to_numpy()


def read(path: Path, options: ReadOptions) -> Embryo:
    """A zip or a folder with one `tNNN-nuclei` for each frame, or the configuration that names such a zip."""
    configuration = _configuration(path)
    if path.name.lower().endswith(".xml"):
        named = PureWindowsPath(parse_tree(read_bytes(path)).findall("nuclei")[0].attrib["file"]).name
        path, configuration = path.parent / named, path
    if not path.exists():
        raise EmbryoDBError(f"the nuclei are in {path.name}, which is not beside it. Copy it there.")
    if not configuration:
        return _with_companions(_lineage(Rows(path, options.until_frame), options), path)
    with reading(configuration, "an AceTree configuration"):
        root = parse_tree(read_bytes(configuration))
        stated = next((one.attrib for one in root.iterfind("resolution")), {})
        z, y, x = (float((RESOLUTION | stated)[key]) for key in ("zRes", "xyRes", "xyRes"))
        end = next((int(one.attrib["index"]) for one in root.iterfind("end[@index]")), None)
        if not 0 < min(z, x) <= max(z, x) < np.inf:
            raise EmbryoDBError("xyRes and zRes must be positive. Correct them.")
    rows = Rows(path, min((last for last in (end, options.until_frame) if last is not None), default=None))
    lineage = scaled(_lineage(rows, options), (z, y, x))
    source = "the voxel size" if stated else "AceTree's default voxel size, 1,0.09,0.09, as there is none"
    late = [frame for frame in rows.files if end is not None and frame > end]
    notes = {
        f"nuclei were scaled by {source} in {configuration.name}": len(lineage),
        f"frames after the end that {configuration.name} gives were left out": len(late),
    }
    lineage = noted(replace(lineage, space="stated" if stated else "assumed"), notes)
    return replace(_with_companions(lineage, path), voxel_size=(z, y, x))


def _lineage(rows: Rows, options: ReadOptions) -> Lineage:
    forced = rows.text("forced")
    names = pc.if_else(pc.equal(forced, ""), rows.text("name"), forced)
    valid = rows.numbers("status") >= (rows.layout == LAYOUT.split())  # the old layout counts from 0
    kept = valid & ~pc.starts_with(names, "polar", ignore_case=True).to_numpy(False)
    index, before = (whole(rows.numbers(field), f"the {field} in row") for field in ("index", "parent"))
    parent = rows_of(rows.frame * STRIDE + index, (rows.frame - 1) * STRIDE + before)
    linked = kept & (before > 0) & (rows.frame > rows.frame[0])
    if len(lost := np.flatnonzero(linked & (parent < 0))):
        raise EmbryoDBError(
            f"{rows.place(lost[0])}: the frame before has no nucleus {before[lost[0]]}. "
            "Its file is missing or cut short; copy it again."
        )
    notes = Counter({"deleted nuclei were left out": (~valid).sum()})
    notes["nuclei of polar bodies were left out: they are no cells of the embryo"] = (valid & ~kept).sum()
    notes["links from nuclei that were left out were dropped"] = (linked & ~kept[parent]).sum()
    if not kept.any():
        raise EmbryoDBError("all of its nuclei are deleted. Check the file.")

    frame, at = rows.frame[kept], np.flatnonzero(kept)
    features = {key: values[kept] for key, values in _features(rows, options.genes).items()}
    return build_lineage(
        frame=frame,
        position=np.column_stack([rows.numbers(axis) for axis in "xyz"])[kept],
        parent=np.where(linked, among(kept, parent), -1)[kept],
        ids=frame_ids(frame, index[kept]),
        names=without_placeholders(names.filter(kept), notes),
        space="unknown",
        features={**features, "radius": features["size"] / 2},
        notes=notes,
        place=lambda row: rows.place(at[row]),
    )


def _features(rows: Rows, genes: tuple[str, ...]) -> dict[str, Floats]:
    features = {key: rows.numbers(key) for key in ("size", "gweight")}
    if np.nan_to_num(raw := rows.numbers("none", optional=True)).any():
        features["none"] = raw
        for key in ("global", "local", "blot", "cross"):
            features[key] = raw - rows.numbers(key, optional=True)
        features |= dict.fromkeys(
            _reported(gene for gene in genes if gene.lower() not in features), features["blot"]
        )
    return features


def _reported(genes: Iterable[str]) -> list[str]:
    """The gene, if there is one, that takes the reporter's values as it names no column."""
    if len(genes := list(genes)) > 1:
        raise EmbryoDBError("it has one reporter. Give one --gene, or --gene GENE=COLUMN.")
    return genes


def _configuration(path: Path) -> Path | None:
    file = acetree_companions(path).get("configuration")
    return file if file and b"<embryo" in read_bytes(file, 4096) else None


def _with_companions(lineage: Lineage, path: Path) -> Embryo:
    """With the times in `TIME<series>.csv`, and the orientation in `<series>AuxInfo.csv` as columns."""
    beside, notes = acetree_companions(path), lineage.notes.copy()
    if file := beside.get("times"):  # its rows are the series, a frame, and its seconds since the first
        row = r'[\t,;][ "]*(\d+)[ "]*(?:[\t;][ "]*(\d+(?:[.,]\d+)?)|,[ "]*(\d+\.?\d*)).*'
        found = re.findall(row, decode(read_bytes(file)))
        seconds = {int(frame): float(one.replace(",", ".") or other) for frame, one, other in found}
        times = np.array([seconds.get(frame, np.nan) for frame in lineage.frames.tolist()]) / 60
        if missing := int(np.isnan(times).sum() or (np.diff(times) <= 0).sum()):
            note = f"frames have no time in {file.name}, or none that increases, so time counts frames"
            notes[note] = missing
        else:
            notes["frames took their times from the TIME file"] = len(times)
            lineage = replace(lineage, times=times, time_calibrated=True)
    said: dict[str, object] = {}
    if (file := beside.get("orientation")) and len(table := read_table(file, ORIENTATION)):
        said = {name: column.values()[0].as_py() for name in ORIENTATION if (column := table.find(name))}
        if lineage.space == "unknown" and isinstance(aspect := said.get("zpixres"), float | int):
            notes[f"nuclei are from voxels whose z step is {aspect:g} times their x step"] = len(lineage)
    return Embryo(replace(lineage, notes=notes), columns=said)


def read_csv(path: Path, options: ReadOptions) -> Iterator[Embryo]:
    """`CD*.csv`, with a row for each nucleus, or `CA*.csv`, with one for each cell. Names give the links."""
    table = read_table(path, ["cellTime", "cell", "time", "blot", "x", "y", "z"])
    return columns.each_specimen(table, options, lambda rows: _table(rows, options), table.find("time"))


def _table(table: Table, options: ReadOptions) -> Embryo:
    polar = pc.starts_with(table.need("cell").text(), "polar", ignore_case=True).fill_null(False)
    table = columns.nuclei_rows(table.without(polar))
    notes = Counter({"rows of polar bodies were left out: they are no cells of the embryo": polar.true_count})
    cell, time, axes = table.need("cell"), table.need("time"), [table.need(axis) for axis in "xyz"]
    features = table.rest(cell, time, *axes, table.find("cellTime")) | columns.measurements(table, options)
    for gene in _reported(gene for gene in options.genes if not table.find(gene)):
        features[gene] = pa.array(table.need("blot").numbers(optional=True))
    if size := table.find("size"):  # a diameter
        features["radius"] = pa.array(size.numbers(optional=True) / 2)

    frame, names = time.integers(), columns.standard_names(cell.filled().text())
    position = np.column_stack([axis.numbers() for axis in axes])
    rows: Ints = np.arange(len(table))
    summary = _is_summary(names, frame)
    if summary:
        notes["cells have one position and value each, which stand in every frame of their life"] = len(rows)
        rows, frame = _lives(names, frame)
        names, position = names.take(rows), position[rows]
        features = {name: values.take(rows) for name, values in features.items()}
    ids = frame_ids(names, frame)
    if not columns.is_unique(ids) and len(np.unique(np.column_stack([frame, position]), axis=0)) == len(rows):
        ids = columns.numbered_twins(ids)  # or else a row is there twice, which `build_lineage` refuses
    parent, new_cell = columns.link_by_name(names, frame, position, notes)
    lineage = build_lineage(
        frame=frame,
        position=position,
        parent=parent,
        ids=ids,
        names=without_placeholders(names, notes),
        new_cell=new_cell,
        space="unknown",
        features=features,
        notes=notes,
        place=lambda row: table.place(rows[row]),
    )
    return replace(_with_companions(lineage, table.path), description="AceTree summary" if summary else None)


def _is_summary(names: pa.Array, frame: Ints) -> bool:
    """Names may be repeated in either kind of table, but only a movie's go on from frame to frame."""
    frames, place = np.unique(frame, return_inverse=True)
    key = columns.look_up(names, names) * (len(frames) + 1) + place
    return len(frames) > 1 and bool(np.isin(key + 1, key).mean() < FOLLOWED_SHARE)


def _lives(names: pa.Array, birth: Ints) -> tuple[Ints, Ints]:
    """A cell and a frame for each frame from a cell's birth to its daughters'. A leaf is seen only at birth."""
    mother = columns.look_up(columns.mother_names(names), names)
    later = (mother >= 0) & (birth > birth[mother])
    stop = np.full(len(birth), never := np.iinfo(np.int64).max)
    np.minimum.at(stop, mother[later], birth[later])
    stop = stop[columns.look_up(names, names)]  # cells of one name end together
    stop = np.where((stop == never) | (stop <= birth), birth + 1, stop)
    if (stop - birth).sum() > MOST_SUMMARY_NUCLEI:
        raise EmbryoDBError("its column 'time' spans too many frames for a summary of cells. Correct it.")
    return spans(birth, stop)
