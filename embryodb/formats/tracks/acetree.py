"""AceTree's and StarryNite's nuclei files: a zip or a folder with one `tNNN-nuclei` for each frame."""

import re
from collections import Counter
from pathlib import Path, PureWindowsPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Floats, Lineage
from embryodb.formats.damage import open_members, reading
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tables.files import decode, read_bytes
from embryodb.formats.tracks.links import frame_ids, rows_of, whole
from embryodb.formats.tracks.names import without_placeholders
from embryodb.formats.tracks.signatures import ACETREE_FILE, acetree_series
from embryodb.formats.tracks.xml_columns import parse_tree

# The fields of a row, named as in AceTree's CSV. `global` to `cross` are stored as corrections of `none`.
LAYOUT = "index status parent - - x y z size name gweight - - - forced none global local blot cross"
OLD_LAYOUT = "index x y z name size gweight status - - - - parent"
NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
STRIDE = 1 << 32  # a frame and an index make one key


class Rows:
    """The rows of all nuclei files."""

    def __init__(self, path: Path, until_frame: int | None) -> None:
        texts: list[str] = []
        places: list[tuple[int, int]] = []
        with open_members(path) as members:
            files = [(int(found[1]), name) for name in members if (found := ACETREE_FILE.fullmatch(name))]
            self.files = dict(files)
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


def read(path: Path, options: ReadOptions) -> Lineage:
    with reading(path, "AceTree nuclei files"):
        if path.name.lower().endswith(".xml"):
            named = PureWindowsPath(parse_tree(read_bytes(path)).findall("nuclei")[0].attrib["file"]).name
            return _lineage(path.with_name(named), path, options)
        return _lineage(path, _configuration(path), options)


def _lineage(path: Path, configuration: Path | None, options: ReadOptions) -> Lineage:
    if not path.exists():
        raise EmbryoDBError(f"the nuclei are in {path.name}, which is not beside it. Copy it there.")
    rows = Rows(path, options.until_frame)
    forced = rows.text("forced")
    names = pc.if_else(pc.equal(forced, ""), rows.text("name"), forced)
    valid = rows.numbers("status") > 0
    kept = valid & ~pc.starts_with(names, "polar", ignore_case=True).to_numpy(False)
    index, before = (whole(rows.numbers(field), f"the {field} in row") for field in ("index", "parent"))
    parent = rows_of(rows.frame * STRIDE + index, (rows.frame - 1) * STRIDE + before)
    linked = kept & (before > 0) & (rows.frame > rows.frame[0])
    if len(lost := np.flatnonzero(linked & (parent < 0))):
        raise EmbryoDBError(
            f"{rows.place(lost[0])}: the frame before has no nucleus {before[lost[0]]}. "
            "Its file is missing or cut short; copy it again."
        )
    notes = Counter(
        {
            "deleted nuclei were left out": int((~valid).sum()),
            "nuclei of polar bodies were left out: they are no cells of the embryo": int(
                (valid & ~kept).sum()
            ),
            "links from nuclei that were left out were dropped": int((linked & ~kept[parent]).sum()),
        }
    )
    if not kept.any():
        raise EmbryoDBError("all of its nuclei are deleted. Check the file.")

    frame, at = rows.frame[kept], np.flatnonzero(kept)
    step = _voxel_size(configuration, notes, len(at)) if configuration else None
    scale = np.ones(3) if step is None else step
    features = {key: values[kept] for key, values in _features(rows, options.genes).items()}
    return build_lineage(
        frame=frame,
        position=np.column_stack([rows.numbers(axis) for axis in "xyz"])[kept] * scale,
        parent=np.where(linked & kept[parent], (np.cumsum(kept) - 1)[parent], -1)[kept],
        ids=frame_ids(frame, index[kept]),
        names=without_placeholders(names.filter(kept), notes),
        frame_times=_frame_times(path, set(frame.tolist()), notes),
        space="unknown" if step is None else "stated",
        features={**features, "radius": features["size"] / 2 * scale[0]},
        notes=notes,
        place=lambda row: rows.place(at[row]),
    )


def _features(rows: Rows, genes: tuple[str, ...]) -> dict[str, Floats]:
    features = {key: rows.numbers(key) for key in ("size", "gweight")}
    if np.nan_to_num(raw := rows.numbers("none", optional=True)).any():
        features["none"] = raw
        features |= {
            key: raw - rows.numbers(key, optional=True) for key in ("global", "local", "blot", "cross")
        }
        reported = [gene for gene in genes if gene.lower() not in features]
        if len(reported) > 1:
            raise EmbryoDBError("it has one reporter. Give one --gene, or --gene GENE=COLUMN.")
        features |= dict.fromkeys(reported, features["blot"])
    return features


def _configuration(path: Path) -> Path | None:
    files = (path.parent / f"{series}.xml" for series in acetree_series(path))
    return next((file for file in files if file.is_file() and b"<embryo" in read_bytes(file, 4096)), None)


def _voxel_size(configuration: Path, notes: Counter[str], count: int) -> Floats | None:
    with reading(configuration, "an AceTree configuration"):
        stated = parse_tree(read_bytes(configuration)).find("resolution")
        if stated is None:
            return None
        size = np.array([float(stated.attrib[key]) for key in ("xyRes", "xyRes", "zRes")])
        if not (size > 0).all():
            raise EmbryoDBError("xyRes and zRes must be positive. Correct them.")
    notes[f"nuclei were scaled by the voxel size in {configuration.name}"] = count
    return size


def _frame_times(path: Path, frames: set[int], notes: Counter[str]) -> dict[int, float] | None:
    """From `TIME<series>.csv`, whose rows are the series, a frame, and its seconds since the first."""
    for file in filter(Path.is_file, (path.parent / f"TIME{series}.csv" for series in acetree_series(path))):
        found = re.findall(r'[\t,;][ "]*(\d+)[ "]*[\t,;][ "]*(\d+\.?\d*).*', decode(read_bytes(file)))
        times = {int(frame): float(seconds) / 60 for frame, seconds in found if int(frame) in frames}
        if frames <= times.keys():
            notes[f"frames took their times from {file.name}"] = len(frames)
            return times
        notes[f"frames are not in {file.name}, so time counts frames"] = len(frames - times.keys())
    return None
