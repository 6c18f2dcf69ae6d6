"""Write a lineage as GEFF, in zarr 2, which every reader of GEFF takes."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from embryodb.core.graphs import components
from embryodb.core.lineage import Lineage
from embryodb.formats.tracks import outgoing

CHUNK = 1 << 18  # rows


def write(lineage: Lineage, out: Path) -> list[str]:
    """Gives the features that were left out: those that hold lists."""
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
    nodes = {key: values for key, values in nodes.items() if key not in lists}
    edges = {} if probability is None else {"probability": pa.array(probability, from_pandas=True)}

    axes: list[dict[str, Any]] = [
        {"name": name, "type": "time" if name == "t" else "space", "unit": units[name]}
        | {"min": float(np.min(nodes[name].to_numpy())), "max": float(np.max(nodes[name].to_numpy()))}
        for name in ("t", *space)
    ]
    axes[0] |= _even_clock(lineage)
    root = zarr.create_group(out, zarr_format=2)
    root.attrs["geff"] = {
        "geff_version": "1.1",
        "directed": True,
        "axes": axes,
        "node_props_metadata": _group(root.create_group("nodes"), ids, nodes, units),
        "edge_props_metadata": _group(root.create_group("edges"), ids[links], edges, units),
        "sphere": next(
            (key for key in nodes if key.lower() == "radius" and outgoing.is_number(nodes[key])), None
        ),
        "track_node_props": {"lineage": "lineage_id", "tracklet": "tracklet_id"},
        "display_hints": {"display_horizontal": "x", "display_vertical": "y", "display_time": "t"}
        | ({"display_depth": "z"} if "z" in space else {}),
    }
    return [f"the feature {key}" for key in lists]


def _even_clock(lineage: Lineage) -> dict[str, Any]:
    """The scale of the time axis, where frames are evenly spaced."""
    steps = np.diff(lineage.times) / np.diff(lineage.frames)
    if not lineage.time_calibrated or not len(steps) or not np.allclose(steps, steps[0]):
        return {}
    offset = lineage.times[0] - steps[0] * lineage.frames[0]
    return {"scale": float(steps[0]), "offset": float(offset), "scaled_unit": "minute"}


def _group(group: zarr.Group, ids: np.ndarray, columns: dict[str, pa.Array], units: dict[str, str]) -> Any:
    """Write ids and properties, and give the properties' metadata."""

    def put(parent: zarr.Group, name: str, values: np.ndarray) -> None:
        chunks = (max(min(len(values), CHUNK), 1), *values.shape[1:])
        parent.create_array(name, data=values, chunks=chunks, config={"write_empty_chunks": True})

    put(group, "ids", ids)
    properties, described = group.create_group("props"), {}
    for key, column in columns.items():
        if outgoing.is_number(column):
            values = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False)
        else:
            values = column.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False).astype(str)
        folder = properties.create_group(key)
        put(folder, "values", values)
        if column.null_count:
            put(folder, "missing", column.is_null().to_numpy(zero_copy_only=False))
        kind = "str" if values.dtype.kind == "U" else values.dtype.name
        described[key] = {"identifier": key, "dtype": kind, "varlength": False, "unit": units.get(key)}
    return described
