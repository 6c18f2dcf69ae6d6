"""Write an `Image` as sharded, multiscale OME-Zarr 0.5, in one pass that can be resumed.

A block of the image is one shard on every level. So each voxel is read once, blocks need nothing of each
other, and a block is finished exactly when its full-size shard, which is written last, exists.
"""

import json
import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import Blosc

from embryodb.core.image import Box, Image, in_threads

COARSEST = 256  # levels are added until a plane is no wider than this
MOST_LEVELS = 6  # a block's 32 planes can be halved five times
COLOURS = ("FFFFFF", "FF00FF", "00FF00", "00FFFF", "FFFF00", "FF8000")
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
COMPRESSOR = Blosc("zstd", 1, Blosc.SHUFFLE)


@dataclass(frozen=True)
class Level:
    """One level's geometry, as Z, Y, X."""

    factor: np.ndarray  # how many full-size voxels one voxel spans
    shape: np.ndarray
    chunk: np.ndarray
    shard: np.ndarray


def _plan_levels(image: Image) -> list[Level]:
    """Halve Y and X on each level, and Z as well once voxels are about as wide as they are deep."""
    size, factor = np.array(image.shape[2:]), np.ones(3, int)
    largest = np.array([32, 128, 128] if size[0] > 4 else [4, 512, 512])
    levels = []
    while True:
        shape = -(-size // factor)
        extent = np.minimum(-(-np.array(image.block) // factor), shape)
        chunks = -(-extent // largest)
        chunk = -(-extent // chunks)
        levels.append(Level(factor, shape, chunk, chunk * chunks))
        if shape[1:].max() <= COARSEST or len(levels) == MOST_LEVELS:
            return levels
        step = image.spacing * factor
        factor = factor * np.where((shape > 1) & [step[0] < 1.5 * step[1:].min(), True, True], 2, 1)


def write_ome_zarr(folder: Path, image: Image, *, labels: bool = False) -> None:
    """Write the blocks that `folder` lacks, and then the metadata.

    Args:
        folder: Empty, or holding part of this same image.
        image: What to write.
        labels: Whether values are labels, which coarser levels sample instead of averaging.
    """
    blocks = product(range(image.shape[0]), range(image.shape[1]), image.boxes())
    in_threads(lambda block: _write_block(folder, image, *block, labels=labels), blocks, "Writing")
    _write_metadata(folder, image, labels=labels)


def _write_block(folder: Path, image: Image, frame: int, channel: int, box: Box, *, labels: bool) -> None:
    """Write one of `image.boxes()` on every level, unless it is there."""
    index = [along.start // step for along, step in zip(box, image.block, strict=True)]
    key = Path("c", *map(str, (frame, channel, *index)))
    if (folder / "0" / key).exists():
        return
    levels = _plan_levels(image)
    pixels = full = image.read(frame, channel, box)
    for number, level in enumerate(levels[1:], 1):
        step = level.factor // levels[number - 1].factor
        pixels = pixels[:: step[0], :: step[1], :: step[2]] if labels else _averaged(pixels, step)
        _write_shard(folder / str(number) / key, pixels, level)
    _write_shard(folder / "0" / key, full, levels[0])


def _averaged(pixels: np.ndarray, step: np.ndarray) -> np.ndarray:
    if (odd := np.array(pixels.shape) % step).any():
        pixels = np.pad(pixels, [(0, extra) for extra in odd], "edge")
    whole = pixels.dtype.kind in "iu" and pixels.itemsize <= 2
    total = pixels
    for axis in np.flatnonzero(step == 2):
        first, second = (total[(*[slice(None)] * axis, slice(start, None, 2))] for start in (0, 1))
        total = np.add(first, second, dtype=np.int32 if whole else np.float64)
    count = int(step.prod())
    return ((total + count // 2) >> (count.bit_length() - 1) if whole else total / count).astype(pixels.dtype)


def _write_shard(path: Path, pixels: np.ndarray, level: Level) -> None:
    """Zarr's sharding codec: compressed chunks, and then each one's offset and length, with a checksum."""
    index = np.full((*(level.shard // level.chunk), 2), 2**64 - 1, "<u8")
    chunk = np.empty(level.chunk, pixels.dtype.newbyteorder("<"))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for place in np.ndindex(*-(-np.array(pixels.shape) // level.chunk)):
            part = pixels[
                tuple(slice(at * size, (at + 1) * size) for at, size in zip(place, chunk.shape, strict=True))
            ]
            if part.shape != chunk.shape:
                chunk.fill(0)
            chunk[tuple(map(slice, part.shape))] = part
            index[place] = file.tell(), file.write(COMPRESSOR.encode(chunk))
        file.write(index.tobytes() + google_crc32c.value(index.tobytes()).to_bytes(4, "little"))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _write_metadata(folder: Path, image: Image, *, labels: bool) -> None:
    """Describe the group and its levels."""
    levels = _plan_levels(image)
    for number, level in enumerate(levels):
        _write_node(folder / str(number), "array", **_array(image, level))
    units = ["minute" if image.timed else None, None, *(size and "micrometer" for size in image.voxel_size)]
    axes = [
        {"name": name, "type": kind} | ({"unit": unit} if unit else {})
        for name, kind, unit in zip("tczyx", ["time", "channel", *["space"] * 3], units, strict=True)
    ]
    size = np.array([size or 1.0 for size in image.voxel_size])
    interval = image.times[-1] / (len(image.times) - 1) if len(image.times) > 1 else 1.0
    datasets = []
    for number, level in enumerate(levels):
        # An average lies at the centre of the voxels that it spans, a sample on the first of them.
        origin = np.array(image.origin) + (0 if labels else (level.factor - 1) / 2 * size)
        transforms = [
            {"type": "scale", "scale": [interval, 1.0, *(size * level.factor).tolist()]},
            {"type": "translation", "translation": [0.0, 0.0, *origin.tolist()]},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
    multiscale = {"name": "labels" if labels else "image", "type": "sample" if labels else "mean"}
    ome: dict[str, Any] = {
        "version": "0.5",
        "multiscales": [multiscale | {"axes": axes, "datasets": datasets}],
    }
    ome |= {"image-label": {}} if labels else {"omero": {"channels": _display(image)}}
    _write_node(folder, "group", attributes={"ome": ome, "embryodb": {"times": image.times}})


def list_labels(folder: Path, names: list[str]) -> None:
    """Announce the label images that were written to `labels/` in an image's folder."""
    _write_node(folder / "labels", "group", attributes={"ome": {"version": "0.5", "labels": names}})


def _array(image: Image, level: Level) -> dict[str, Any]:
    blosc = {
        "cname": "zstd",
        "clevel": 1,
        "shuffle": "shuffle",
        "typesize": image.dtype.itemsize,
        "blocksize": 0,
    }
    sharding = {
        "chunk_shape": [1, 1, *level.chunk.tolist()],
        "codecs": [BYTES, {"name": "blosc", "configuration": blosc}],
        "index_codecs": [BYTES, {"name": "crc32c"}],
        "index_location": "end",
    }
    return {
        "shape": [*image.shape[:2], *level.shape.tolist()],
        "data_type": image.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, 1, *level.shard.tolist()]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": list("tczyx"),
    }


def _display(image: Image) -> list[dict[str, Any]]:
    """Names, colours, and a contrast from the middle of the middle frame, for viewers."""
    box = tuple(
        slice(max((size - span) // 2, 0), min((size + span) // 2, size))
        for size, span in zip(image.shape[2:], (3, 1024, 1024), strict=True)
    )
    channels = []
    for channel, name in enumerate(image.channels):
        sample = np.nan_to_num(image.read(image.shape[0] // 2, channel, box)[:, ::3, ::3], posinf=0, neginf=0)
        start, end = float(sample.min()), float(sample.max())
        limits = np.iinfo(image.dtype) if image.dtype.kind in "iu" else None
        window = {"min": limits.min if limits else start, "max": limits.max if limits else end}
        window |= {"start": start, "end": end if end > start else window["max"]}
        channels.append(
            {"label": name, "color": COLOURS[channel % len(COLOURS)], "active": True, "window": window}
        )
    return channels


def _write_node(folder: Path, kind: str, **fields: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": kind, **fields}, indent=1))
