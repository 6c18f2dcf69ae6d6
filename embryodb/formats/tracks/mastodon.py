"""Mastodon projects: a zip, or a folder, of Java object streams. Only plain data are read, and no class."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints
from embryodb.core.indexing import noted
from embryodb.core.lineage import Lineage
from embryodb.formats.files import Damaged, Members, open_members, read_bytes
from embryodb.formats.registry import Embryo, ReadOptions, xml_root
from embryodb.formats.tracks.incoming import linked_lineage, scaled
from embryodb.formats.tracks.xml_columns import parse_tree
from embryodb.formats.units import micrometres

SPOT = np.dtype([("position", "<f8", 3), ("frame", "<i4"), ("covariance", "<f8", 6), ("radius2", "<f8")])
LINK = np.dtype([("spots", ">u4", 2), ("ranks", ">i4", 2)])
TAGGED = np.dtype([("index", ">u4"), ("tags", ">u4")])
VALUED = np.dtype([("spot", ">u4"), ("value", ">f8")])
# The values that each intensity feature stores for every channel, in order.
INTENSITIES = {
    "spot intensity": ("mean", "std", "min", "max", "median", "sum"),
    "spot center intensity": ("center",),
    "spot quick mean": ("quick_mean",),
}
SYMMETRIC = [0, 1, 2, 1, 3, 4, 2, 4, 5]

MAGIC = b"\xac\xed\x00\x05"
NULL, REFERENCE, CLASS, STRING, ARRAY, SHORT_BLOCK, LONG_BLOCK, ENUM = b"\x70\x71\x72\x74\x75\x77\x7a\x7e"
FIRST_HANDLE = 0x7E0000
ELEMENTS = {"[B": "u1", "[I": ">i4", "[J": ">i8", "[F": ">f4", "[D": ">f8"}


class Cursor:
    """Big-endian values from bytes, in order. Reading past the end is a `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = memoryview(data), 0

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.data) - self.at:
            raise Damaged("its data end too early")
        self.at += size
        return self.data[self.at - size : self.at]

    def integer(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size))

    def text(self) -> str:
        """Java's modified UTF-8, which holds a character past U+FFFF as two surrogates."""
        halves = str(self.take(self.integer(2)), "utf-8", "surrogatepass")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16")

    def array(self, kind: np.dtype | str) -> np.ndarray:
        """A count, and that many values."""
        return np.frombuffer(self.take(self.integer() * np.dtype(kind).itemsize), kind)


class JavaStream(Cursor):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.handles: list[object] = []
        if self.take(4) != MAGIC:
            raise ValueError("it is not a Java object stream")

    def blocks(self) -> Cursor:
        """The raw data up to the next object, without the block headers that cut through it."""
        pieces = []
        while self.at < len(self.data) and self.data[self.at] in (SHORT_BLOCK, LONG_BLOCK):
            pieces.append(self.take(self.integer(4 if self.integer(1) == LONG_BLOCK else 1)))
        return Cursor(b"".join(pieces))

    def value(self, depth: int = 0) -> object:
        """The next object: None, a string, an array, or the name of a class or of an enum's constant."""
        tag = self.integer(1)
        if tag == NULL:
            return None
        if tag == REFERENCE:
            return self.handles[self.integer() - FIRST_HANDLE]
        if tag not in (STRING, CLASS, ARRAY, ENUM) or depth > 8:
            raise ValueError(f"byte {self.at - 1} starts no string or array")
        name = self.value(depth + 1) if tag in (ARRAY, ENUM) else self.text()
        handle = len(self.handles)
        self.handles.append(name)
        if tag == CLASS:
            self.take(12)  # version, flags, no fields, end of annotations
            self.value(depth + 1)  # superclass
        elif tag == ENUM:
            self.handles[handle] = self.value(depth + 1)
        elif tag == ARRAY and str(name) in ELEMENTS:
            self.handles[handle] = self.array(ELEMENTS[str(name)])
        elif tag == ARRAY:
            self.handles[handle] = [self.value(depth + 1) for _ in range(self.integer())]
        return self.handles[handle]


def read(path: Path, options: ReadOptions) -> Embryo:
    with open_members(path) as members:
        model = JavaStream(members["model.raw"]())
        graph = model.blocks()
        spots, pairs = graph.array(SPOT), graph.array(LINK)["spots"].astype(np.int64)
        count, position = len(spots), spots["position"]
        if (pairs >= count).any():
            raise ValueError(f"a link leads to spot {pairs.max()}, but there are only {count}")
        with np.errstate(all="ignore"):
            axes = np.sqrt(np.linalg.det(spots["covariance"][:, SYMMETRIC].reshape(-1, 3, 3)))
        features: dict[str, Floats | pa.Array] = {"radius": np.cbrt(axes), **dict(_features(members, count))}
        tags = members.get("tags.raw")
        spot_tags, link_tags = _tags(JavaStream(tags()).blocks(), count, pairs) if tags else ({}, {})
        project, backup = parse_tree(members["project.xml"]()), members.get("dataset.xml.backup")
        image = parse_tree(backup()) if backup else image_beside(path, project.findtext("SpimDataFile"))
        lineage = linked_lineage(
            spots["frame"],
            position,
            pairs,
            space_unit=project.findtext("SpaceUnits"),
            names=pa.array(_labels(model, count), pa.string()),
            volume=4 / 3 * np.pi * axes if position[:, 2].any() else None,
            features=features | spot_tags,
            link_features=link_tags,
            place=lambda row: f"spot {row}",
        )
        return in_image_units(lineage, project.findtext("SpaceUnits"), image)


def image_beside(project: Path, named: str | None) -> Element | None:
    """The description of the BigDataViewer image that a project names, if it lies beside the project."""
    file = project.parent / PureWindowsPath(named or "").name
    if file.suffix.lower() == ".xml" and file.is_file() and xml_root(read_bytes(file, 4096)) == "SpimData":
        return parse_tree(read_bytes(file))
    return None


def in_image_units(lineage: Lineage, unit: str | None, image: Element | None) -> Embryo:
    """Calibrate positions that are in BigDataViewer's global coordinates, and were read as if in `unit`.

    Those are voxels after an affine, which may make a voxel's finest side 1, whatever unit the project names.
    """
    setup = None if image is None else image.find(".//ViewSetups/ViewSetup")
    if image is None or setup is None:
        return Embryo(lineage)
    views = [one for one in image.iter("ViewRegistration") if one.get("setup") == setup.findtext("id")]
    affine = np.eye(3)
    for step in views[0].iterfind("ViewTransform/affine") if views else ():
        affine = affine @ np.array((step.text or "").split(), float).reshape(3, 4)[:, :3]
    sides = np.linalg.norm(affine, axis=0)[::-1]  # of a voxel in global coordinates, as Z, Y, X
    size = np.array(setup.findtext("voxelSize/size", "1 1 1").split(), float).reshape(3)[::-1]
    if not (np.isfinite(size * sides) & (size * sides > 0)).all():
        raise ValueError("the voxel size or the affine of its image is not positive")
    if not (length := micrometres(setup.findtext("voxelSize/unit"))):
        stretched = lineage.space == "unknown" and not np.allclose(sides, 1)
        return Embryo(lineage, voxel_size=tuple(sides.tolist()) if stretched else None)
    # An affine with equal sides leaves out the calibration.
    factors = length * (
        size / sides if np.allclose(sides, sides[0]) else size.min() / sides.min() * np.ones(3)
    )
    z, y, x = factors / (micrometres(unit) or 1)
    if not np.allclose([z, y, x], 1):
        note = "spots were scaled from BigDataViewer's global coordinates to micrometres"
        lineage = scaled(noted(lineage, {note: len(lineage)}), (z, y, x))
    return Embryo(replace(lineage, space="stated"), voxel_size=tuple((sides * factors).tolist()))


def _labels(model: JavaStream, count: int) -> np.ndarray:
    labels = np.full(count, None, object)
    if model.value() == ["label"]:
        spots, texts = np.asarray(model.value()), Cursor(np.asarray(model.value()).tobytes())
        labels[spots] = [texts.text() for _ in spots]
    return labels


def _tags(data: Cursor, count: int, pairs: Ints) -> tuple[dict[str, pa.Array], dict[str, pa.Array]]:
    """Each tag set's tag on each spot, and on each link where some link has a tag that neither end has."""
    sets = {}
    for _ in range(data.integer()):
        data.integer()
        name, tags = data.text(), {}
        for _ in range(data.integer()):
            key = data.integer()
            tags[key] = data.text()
            data.integer()  # colour
        sets[name] = tags
    of_spots, of_links = (_tagged(data, sets, size) for size in (count, len(pairs)))
    telling = {}
    for name, on_link in of_links.items():
        source, target = (pc.equal(of_spots[name].take(end), on_link).fill_null(False) for end in pairs.T)
        if pc.or_(source, target).true_count < on_link.is_valid().true_count:
            telling[name] = on_link
    return of_spots, telling


def _tagged(data: Cursor, sets: dict[str, dict[int, str]], count: int) -> dict[str, pa.Array]:
    """Mastodon lists the combinations of tags that are in use, and then who has which."""
    combinations = [data.array(">u4").tolist() for _ in range(data.integer())]
    tagged = data.array(TAGGED)
    combination = np.full(count, len(combinations))
    combination[tagged["index"]] = tagged["tags"]
    found = {}
    for name, tags in sets.items():
        choices = [next((tags[key] or None for key in keys if key in tags), None) for keys in combinations]
        found[name] = pa.array([*choices, None], pa.string()).take(combination)
    return found


def _features(members: Members, count: int) -> Iterator[tuple[str, Floats]]:
    """What was measured in the images. Mastodon's other features follow from positions and links."""

    def column(data: Cursor) -> Floats:
        entries, values = data.array(VALUED), np.full(count, np.nan)
        values[entries["spot"]] = entries["value"]
        return values

    for feature, measures in INTENSITIES.items():
        if member := members.get(f"features/{feature}.raw"):
            data = JavaStream(member()).blocks()
            for channel in range(data.integer()):
                yield from ((f"{measure}_ch{channel + 1}", column(data)) for measure in measures)
    if member := members.get("features/detection quality.raw"):
        stream = JavaStream(member())
        stream.blocks()  # name and description
        stream.value()  # dimension
        data = stream.blocks()
        data.text()  # unit
        yield "quality", column(data)
