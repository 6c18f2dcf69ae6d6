"""GEFF, the graph exchange file format: read in zarr 2 or 3, and written in zarr 2, which all readers take."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr
from pydantic import BaseModel
from zarr.storage import LocalStore, StorePath

from embryodb.core.arrays import Floats, Ints, frame_ids, spans
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.graphs import components
from embryodb.core.lineage import Lineage
from embryodb.formats.files import BAD_DATA, Damaged, check_array, check_size, checked, read_bytes
from embryodb.formats.registry import Embryo, ReadOptions, geff_groups
from embryodb.formats.tracks import outgoing
from embryodb.formats.tracks.incoming import (
    OUTLINE,
    OUTLINE_Z,
    linked_lineage,
    outlines_of,
    rows_of,
    scaled_outlines,
    whole,
)
from embryodb.formats.units import micrometres, minutes

HINTS = {"x": "display_horizontal", "y": "display_vertical", "z": "display_depth", "t": "display_time"}
FRAMES = ("frame", "timepoint", "t", "time")  # names of a property that may number the frames
WIDEST = 16  # a property with more values than this for each node is left out

EXTRA, RELATED = "geff_extra", "geff_related_objects"  # columns of `specimens` that keep these, as JSON
OURS = "embryodb"  # the entry of `extra` that holds a specimen's other columns

Properties = dict[str, pa.Array]


class Axis(BaseModel):
    name: str
    type: str | None = None
    unit: str | None = None
    scaled_unit: str | None = None
    min: float | None = None
    max: float | None = None
    scale: float | None = None
    offset: float | None = None


class _Property(BaseModel):
    unit: str | None = None


class _Metadata(BaseModel):
    """What is read of the specification's metadata, in any of its versions."""

    axes: list[Axis] | None = None
    node_props_metadata: dict[str, _Property] | None = None
    display_hints: dict[str, str | None] | None = None
    sphere: str | None = None
    polygon: str | None = None
    ellipsoid: str | None = None
    related_objects: list[dict[str, str | None]] | None = None
    extra: dict[str, Any] | None = None
    position_prop: str | None = None  # this and the next three are from before version 0.4
    position_attr: str | None = None
    axis_names: list[str] | None = None
    axis_units: list[str | None] | None = None


def read(path: Path, options: ReadOptions) -> Embryo:
    groups = geff_groups(path)
    if len(groups) != 1:
        advice = (
            f"Give one of {listing(groups)}"
            if groups
            else "If its .zattrs or zarr.json is lost, copy it again"
        )
        raise EmbryoDBError(f"{path}: this holds {len(groups)} GEFF graphs. {advice}.")
    graph = Graph(groups[0])
    return Embryo(graph.lineage(), columns=graph.columns(), voxel_size=graph.scale)


def _find(properties: Properties, kind: str, *names: str | None) -> str | None:
    """The first of these properties, in any letter case, that is `string`, `floating` or `integer`."""
    keys = (key for name in names for key in properties if name and key.lower() == name.lower())
    return next((key for key in keys if getattr(pa.types, f"is_{kind}")(properties[key].type)), None)


class Graph:
    """A GEFF group. Its steps take the properties that they use out of `nodes`; the rest are features."""

    def __init__(self, path: Path) -> None:
        self.path, self.notes = path, Counter[str]()
        attributes: dict[str, Any] = dict(zarr.open_group(path, mode="r", use_consolidated=False).attrs)
        self.meta = checked(_Metadata, attributes.get("geff", attributes), "geff")
        self.scale: tuple[float, float, float] | None = None  # Z, Y, X, if applied without a unit
        self.stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        self.unpacked = 0
        self.incomplete: set[str] = set()  # properties of which some chunks are not stored

    def lineage(self) -> Lineage:
        ids, ends = self._array(self.path / "nodes/ids"), self._array(self.path / "edges/ids").reshape(-1, 2)
        if not len(ids):
            raise EmbryoDBError("the graph has no nodes. Check the file.")
        if (loops := ends[:, 0] == ends[:, 1]).any():
            raise ValueError(
                f"node {ends[loops][0, 0]} is linked to itself, as when a chunk of edges/ids is lost"
            )
        pairs = rows_of(
            ids, ends.astype(ids.dtype), lambda at: f"an edge leads to node {ends.flat[at]}, which is absent."
        )
        nodes = self._properties("nodes", len(ids))
        axes = self._axes(nodes)
        position, space_unit = self._position([axes.get(axis) for axis in "xyz"], nodes, len(ids))
        frame, time = self._timeline(axes.get("t"), nodes, len(ids))
        scales = [(axis in axes and axes[axis].scale) or 1.0 for axis in "xyz"]
        if not space_unit and set(scales) != {1}:
            self.scale = (scales[2], scales[1], scales[0])
        sizes = (self.meta.sphere, "radius")
        if sphere := _find(nodes, "floating", *sizes) or _find(nodes, "integer", *sizes):
            nodes["radius"] = pc.multiply(nodes.pop(sphere).cast(pa.float64()), scales[0])
        nodes |= (outlines := self._outlines(axes, len(ids))) | scaled_outlines(outlines, *scales)
        self.notes["ellipsoids are kept only as features"] = len(ids) * bool(self.meta.ellipsoid)
        # With scaled axes, a volume may be of voxels or not, and stays a feature.
        volume = _find(nodes, "floating", "volume") if set(scales) == {1} else None
        name = _find(nodes, "string", "name", "cell_name", "label")
        given = nodes.pop(_find(nodes, "string", "source_id") or "", None)
        if not given or len(given.drop_null().unique()) < len(ids):
            given = pa.array(ids if ids.dtype.kind in "iu" and int(ids.max()) < 2**63 else ids.astype(str))
        return linked_lineage(
            frame,
            position,
            pairs,
            space_unit=space_unit,
            time=time,
            time_unit="min",
            names=nodes.pop(name) if name else None,
            volume=np.asarray(nodes.pop(volume), float) if volume else None,
            label=self._labels(nodes, frame),
            features=nodes,
            link_features=self._properties("edges", len(pairs)),
            notes=self.notes,
            ids=given,
            place=lambda row: f"node {ids[row]}",
        )

    def columns(self) -> dict[str, object]:
        """What the metadata say of the specimen. The paths of related objects no longer depend on the graph's."""
        extra = dict(self.meta.extra or {})
        ours = extra.pop(OURS) if isinstance(extra.get(OURS), dict) else {}
        related = [
            one | {"path": path if "://" in path else os.path.normpath(self.path.absolute() / path)}
            for one in self.meta.related_objects or ()
            if (path := one.get("path"))
        ]
        kept = {name: json.dumps(value) for name, value in ((EXTRA, extra), (RELATED, related)) if value}
        return {name: value for name, value in (ours | kept).items() if isinstance(value, str | int | float)}

    @property
    def _polygon(self) -> Path | None:
        """The property of outlines. The converter from TrackMate does not declare its own."""
        names = (self.meta.polygon, "ROI_coords")
        return next((one for one in self.path.glob("nodes/props/*/") if one.name in names), None)

    def _outlines(self, axes: dict[str, Axis], count: int) -> Properties:
        """Polygons, whose points are counted from the node and are in the order of the axes."""
        if not (folder := self._polygon):
            return {}
        values = self._array(folder / "values")
        if (folder / "data").exists():
            data, (start, points, width) = self._array(folder / "data"), values.astype(np.int64).T
        else:
            _, each, size = values.shape
            data, start = values.ravel(), np.arange(count) * each * size
            points, width = np.full(count, each), np.full(count, size)
        if (folder / "missing").exists():
            points = np.where(self._array(folder / "missing"), 0, points)
        used = points > 0
        outside = (start < 0) | (points > len(data)) | (start + points * width > len(data))
        if len(points) != count or (points < 0).any() or outside[used].any():
            raise Damaged(f"{folder.name} leads outside its data")
        order = [axis.name for axis in self.meta.axes or ()]
        parts = sorted(
            axes.keys() - {"t"}, key=lambda part: order.index(axes[part].name) if order else -ord(part)
        )
        if not used.any() or len(widths := np.unique(width[used])) > 1 or not 2 <= widths[0] <= len(parts):
            note = f"values of {folder.name}, which are no polygons in these axes, were left out"
            self.notes[note] = int(used.sum())
            return {}
        parts = [part for part in parts if part != "z" or widths[0] == 3]
        node, point = spans(np.zeros(count, np.int64), points)
        first = start[node] + point * widths[0]
        along = {part: data[first + index].astype(np.float32) for index, part in enumerate(parts)}
        offsets, mask = np.append(0, np.cumsum(points)).astype(np.int32), pa.array(~used)
        flat = np.column_stack([along["x"], along["y"]]).ravel()
        found = {OUTLINE: pa.ListArray.from_arrays(2 * offsets, flat, mask=mask)}
        if along.get("z", np.zeros(1)).any():
            found[OUTLINE_Z] = pa.ListArray.from_arrays(offsets, along["z"], mask=mask)
        return found

    def _labels(self, nodes: Properties, frame: Ints) -> Ints | None:
        """The values of the nodes in a label image, if each has its own within its frame."""
        related = self.meta.related_objects or []
        stated = [item.get("node_prop") or item.get("label_prop") for item in related]
        if name := _find(nodes, "integer", *stated, "seg_id"):
            label = nodes[name].fill_null(0).to_numpy().astype(np.int64)
            pairs = frame_ids(frame, label).filter(label > 0)
            if label.min() >= 0 and len(pairs.unique()) == len(pairs):
                del nodes[name]
                return label
        return None

    def _array(self, path: Path) -> np.ndarray:
        name = path.relative_to(self.path).as_posix()
        if not path.is_dir():
            raise KeyError(name)
        described = json.loads(read_bytes(path / ".zarray")) if (path / ".zarray").is_file() else None
        if isinstance(described, dict) and described.get("fill_value") == "":  # as Java's writer has it
            store = StorePath(LocalStore(path, read_only=True))
            array = zarr.Array.from_dict(store, described | {"fill_value": None})
        else:
            array = zarr.open_array(path, mode="r")
        check_array(array, name)
        values = max(math.prod(array.shape), math.prod(array.chunks))
        self.unpacked += values * array.dtype.itemsize + 1000 * array.nchunks
        check_size(self.unpacked, self.stored)
        if array.nchunks_initialized < array.nchunks:
            self.incomplete.add(path.parent.name)
        try:
            return np.asarray(array[...])
        except BAD_DATA as error:
            raise Damaged(f"a chunk of {name} is broken ({error})") from error

    def _properties(self, owner: str, count: int) -> Properties:
        """A column for each property, or several for one that is a short vector."""
        found = {}
        for folder in sorted([*self.path.glob(f"{owner}/props/*/"), *self.path.glob(f"{owner}/attrs/*/")]):
            if folder == self._polygon:
                continue
            values = self._array(folder / "values")
            if len(values) != count:
                raise ValueError(f"{folder.name} has {len(values)} values for {count} {owner}")
            width = math.prod(values.shape[1:])
            if (folder / "data").exists() or width > WIDEST or values.dtype.kind not in "biufUTSO":
                self.notes[f"values of {folder.name}, which are arrays, were left out"] = count
                continue
            mask = self._array(folder / "missing").astype(bool) if (folder / "missing").exists() else None
            for number, column in enumerate(values.reshape(count, width).T):
                name = folder.name if values.ndim == 1 else f"{folder.name}_{number}"
                if column.dtype.kind in "biuf":
                    kind = column.dtype.newbyteorder("=") if column.dtype != np.float16 else np.float32
                    found[name] = pa.array(column.astype(kind), mask=mask)
                else:
                    found[name] = pa.array(column.astype(object), pa.string(), mask=mask)
        return found

    def _axes(self, nodes: Properties) -> dict[str, Axis]:
        """The axes that are x, y, z and t: by the display hints, by name, or else in array order."""
        listed: list[Axis] = self.meta.axes or []
        if vector := self.meta.position_prop or self.meta.position_attr:
            names = self.meta.axis_names or ()
            for number, (name, unit) in enumerate(zip_longest(names, self.meta.axis_units or ())):
                nodes[name] = nodes.pop(f"{vector}_{number}")
                listed.append(Axis(name=name, unit=unit))
        listed = listed or [Axis(name=name) for name in nodes if name.lower() in ("x", "y", "z", *FRAMES)]
        for axis in listed:
            axis.unit = axis.unit or self._unit(axis.name)
        by_name = {axis.name: axis for axis in listed if axis.type != "channel"}
        hints = self.meta.display_hints or {}
        axes = {
            part: by_name.pop(name)
            for part, hint in HINTS.items()
            if (name := hints.get(hint) or "") in by_name
        }
        for name, axis in list(by_name.items()):
            timed = axis.type == "time" or (not axis.type and name.lower() in FRAMES)
            letter = re.search(r"(?:^|[\W_])([xyz])(?:$|[\W_])", name.lower())
            if part := "t" if timed else letter and letter[1]:
                axes.setdefault(part, by_name.pop(name))
        unnamed = [axis for axis in reversed(by_name.values()) if axis.type == "space"]
        axes |= zip([part for part in "xyz" if part not in axes], unnamed, strict=False)
        if "x" not in axes or "y" not in axes:
            raise EmbryoDBError(f"no axes say which of {listing(nodes, 12)} are positions. Add `axes` to it.")
        return axes

    def _unit(self, name: str) -> str | None:
        return (self.meta.node_props_metadata or {}).get(name, _Property()).unit

    def _values(self, axis: Axis, nodes: Properties) -> tuple[Floats, Floats, str | None]:
        """An axis as stored, then after its scale and offset, and the unit of that."""
        stored = np.asarray(nodes.pop(axis.name), float)
        low, high = np.array([axis.min, axis.max], float)
        if axis.name in self.incomplete and ((stored < low) | (stored > high)).any():
            raise Damaged(f"a chunk of {axis.name} is missing")
        if axis.scale is None:
            return stored, stored + (axis.offset or 0), axis.unit
        return stored, stored * axis.scale + (axis.offset or 0), axis.scaled_unit or axis.unit

    def _position(self, axes: list[Axis | None], nodes: Properties, count: int) -> tuple[Floats, str | None]:
        """In the unit of x if each axis along which nodes spread has a unit of length. Scales apply anyway."""
        flat = np.zeros(count)
        found = [self._values(axis, nodes) if axis else (flat, flat, None) for axis in axes]
        _, scaled, units = zip(*found, strict=True)
        sizes = [micrometres(unit) or (0 if np.ptp(v) else 1) for v, unit in zip(scaled, units, strict=True)]
        if not micrometres(units[0]) or not all(sizes):
            return np.column_stack(scaled), None
        return np.column_stack(scaled) * sizes / sizes[0], units[0]

    def _timeline(self, axis: Axis | None, nodes: Properties, count: int) -> tuple[Ints, Floats | None]:
        """Frames, and minutes if they are known. One may be the time axis, and the other a property."""
        if axis is None:
            return np.zeros(count, np.int64), None
        stored, scaled, unit = self._values(axis, nodes)
        if not np.isfinite(stored).all():
            raise EmbryoDBError(f"node number {np.argmin(np.isfinite(stored)) + 1} has no time. Correct it.")
        others = [name for name in nodes if name.lower() in FRAMES and not nodes[name].null_count]
        time = scaled * factor if (factor := minutes(unit)) else None
        for name in others:
            if factor := minutes(self._unit(name)):
                time = np.asarray(nodes.pop(name), float) * factor
        if not minutes(axis.unit) and (stored == np.rint(stored)).all():
            return whole(stored, "the frame of node"), time
        instants, rank = np.unique(stored, return_inverse=True)
        for name in others:
            if name in nodes and pa.types.is_integer(nodes[name].type):
                frames, same = np.unique(np.asarray(nodes[name]), return_inverse=True)
                if np.array_equal(same, rank):
                    del nodes[name]
                    return frames[rank], time
        steps = (instants - instants[0]) / np.diff(instants).min(initial=np.inf)
        even = np.abs(steps - np.rint(steps)).max() < 0.01 and steps[-1] < 10 * len(steps)
        return (np.rint(steps).astype(np.int64)[rank] if even else rank), time


CHUNK = 1 << 18  # rows


def write(lineage: Lineage, out: Path, about: Mapping[str, Any] | None = None) -> list[str]:
    """Gives the features that were left out: lists other than outlines. `about` are the specimen's columns."""
    links, probability = outgoing.all_links(lineage)
    ids = outgoing.node_ids(lineage, 2**63).astype(np.uint64)
    space = "yx" if lineage.is_flat else "zyx"
    length = "micrometer" if lineage.space == "stated" else "pixel"
    units = {"t": "frame", "time": "minute", **dict.fromkeys(space, length)}
    core = {
        "t": lineage.frame.astype(np.int64),
        **{axis: lineage.position[:, "xyz".index(axis)] for axis in space},
        "time": lineage.time if lineage.time_calibrated else None,
        **{key: names for key, names in outgoing.names(lineage).items() if names.null_count < len(names)},
        "source_id": lineage.source_id if np.array_equal(ids, lineage.nucleus) else lineage.source_ids,
        "tracklet_id": outgoing.tracklets(len(lineage), links) + 1,
        "lineage_id": components(len(lineage), *links.T) + 1,
        "seg_id": lineage.label,
    }
    own = {key: pa.array(values) for key, values in core.items() if values is not None}
    nodes = outgoing.plain_keys(outgoing.with_features(own, lineage, (*core, "z", "name")))
    lists = [key for key, values in nodes.items() if pa.types.is_nested(values.type)]
    outlines = outlines_of(lineage.features)
    nodes = {key: values for key, values in nodes.items() if key not in lists}
    edges = {} if probability is None else {"probability": pa.array(probability, from_pandas=True)}

    axes: list[dict[str, Any]] = [
        {"name": name, "type": "time" if name == "t" else "space", "unit": units[name]}
        | {"min": float(np.min(nodes[name].to_numpy())), "max": float(np.max(nodes[name].to_numpy()))}
        for name in ("t", *space)
    ]
    axes[0] |= _even_clock(lineage)
    root = zarr.create_group(out, zarr_format=2)
    described = _group(root.create_group("nodes"), ids, nodes, units)
    if outlines:
        described[OUTLINE] = _put_polygons(root, outlines, outlines_of(lineage.features, OUTLINE_Z), space)
    root.attrs["geff"] = {
        **_kept_metadata(about or {}, "seg_id" in nodes),
        "polygon": OUTLINE if outlines else None,
        "geff_version": "1.3",
        "directed": True,
        "axes": axes,
        "node_props_metadata": described,
        "edge_props_metadata": _group(root.create_group("edges"), ids[links], edges, units),
        "sphere": next(
            (key for key in nodes if key.lower() == "radius" and outgoing.is_number(nodes[key])), None
        ),
        "track_node_props": {"lineage": "lineage_id", "tracklet": "tracklet_id"},
        "display_hints": {"display_horizontal": "x", "display_vertical": "y", "display_time": "t"}
        | ({"display_depth": "z"} if "z" in space else {}),
    }
    return [f"the feature {key}" for key in lists if not (outlines and key in (OUTLINE, OUTLINE_Z))]


def _kept_metadata(about: Mapping[str, Any], labelled: bool) -> dict[str, Any]:
    """`extra` and `related_objects` as they were imported, with the specimen's other columns in `extra`."""
    ours = {key: value for key, value in about.items() if value is not None and key not in (EXTRA, RELATED)}
    try:
        extra, objects = (json.loads(about.get(column) or "null") for column in (EXTRA, RELATED))
        kept = checked(_Metadata, {"extra": extra, "related_objects": objects}, "geff")
    except (TypeError, ValueError):
        raise EmbryoDBError(
            f"The column {EXTRA} or {RELATED} is not the JSON that was imported. Clear it."
        ) from None
    related = [
        {"type": one.get("type"), "path": one.get("path")}
        | ({"node_prop": "seg_id"} if one.get("type") == "labels" and labelled else {})
        for one in kept.related_objects or ()
    ]
    extra = (kept.extra or {}) | ({OURS: ours} if ours else {})
    return {"extra": extra, "related_objects": related or None}


def _put_polygons(
    root: zarr.Group, outlines: pa.Array, depths: pa.Array | None, space: str
) -> dict[str, Any]:
    """Write outlines as a property of variable length, and give its metadata."""
    x, y = np.asarray(outlines.flatten(), np.float32).reshape(-1, 2).T
    along = {"x": x, "y": y, "z": np.asarray(depths.flatten(), np.float32) if depths else np.zeros_like(x)}
    points = np.asarray(pc.list_value_length(outlines).fill_null(0)) // 2
    layout = [(np.cumsum(points) - points) * len(space), points, np.full(len(points), len(space))]
    folder = root.create_group(f"nodes/props/{OUTLINE}")
    _put(folder, "values", np.column_stack(layout).astype(np.uint64))
    _put(folder, "data", np.column_stack([along[axis] for axis in space]).ravel())
    if outlines.null_count:
        _put(folder, "missing", np.asarray(outlines.is_null()))
    return {"identifier": OUTLINE, "dtype": "float32", "varlength": True}


def _put(parent: zarr.Group, name: str, values: np.ndarray) -> None:
    chunks = (max(min(len(values), CHUNK), 1), *values.shape[1:])
    parent.create_array(name, data=values, chunks=chunks, config={"write_empty_chunks": True})


def _even_clock(lineage: Lineage) -> dict[str, Any]:
    """The scale of the time axis, where frames are evenly spaced."""
    steps = np.diff(lineage.times) / np.diff(lineage.frames)
    if not lineage.time_calibrated or not len(steps) or not np.allclose(steps, steps[0]):
        return {}
    offset = lineage.times[0] - steps[0] * lineage.frames[0]
    return {"scale": float(steps[0]), "offset": float(offset), "scaled_unit": "minute"}


def _group(group: zarr.Group, ids: np.ndarray, columns: dict[str, pa.Array], units: dict[str, str]) -> Any:
    """Write ids and properties, and give the properties' metadata."""
    _put(group, "ids", ids)
    properties, described = group.create_group("props"), {}
    for key, column in columns.items():
        if outgoing.is_number(column):
            values = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False)
        else:
            values = column.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False).astype(str)
        folder = properties.create_group(key)
        _put(folder, "values", values)
        if column.null_count:
            _put(folder, "missing", column.is_null().to_numpy(zero_copy_only=False))
        kind = "str" if values.dtype.kind == "U" else values.dtype.name
        described[key] = {"identifier": key, "dtype": kind, "varlength": False, "unit": units.get(key)}
    return described
