"""Write an `Image` as sharded, multiscale OME-Zarr 0.5, in one pass that can be resumed.

A block of the image is one shard on every level. So each voxel is read once, blocks need nothing of each
other, and a block is finished exactly when its full-size shard, which is written last, exists.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from numcodecs import blosc
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import WrapperStore

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import write_synced
from embryodb.core.image import Box, Image, common, within
from embryodb.core.parallel import in_threads
from embryodb.formats.files import reading

COARSEST = 256  # levels are added until a plane is no wider than this
MOST_LEVELS = 6  # a block's 32 planes can be halved five times
COLOURS = ("FFFFFF", "FF00FF", "00FF00", "00FFFF", "FFFF00", "FF8000")
COMPRESSORS = (BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), Crc32cCodec())
ABSENT = 2**64 - 1  # in the index of a shard, a chunk that was not written
LAYOUT = [
    "sharding_indexed",
    "bytes",
    "blosc",
    "crc32c",
    "bytes",
    "crc32c",
]  # the codecs of shards, chunks and index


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


class Pyramid:
    """The levels of an image in a folder, with any blocks that it holds. Threads may write different blocks."""

    def __init__(self, folder: Path, image: Image, *, labels: bool) -> None:
        self.folder, self.block, self.labels, self.levels = folder, image.block, labels, _plan_levels(image)
        for number, level in enumerate(self.levels):
            _create_array(folder / str(number), image, level)
        self.image = read_directly(folder / "0", image)

    def has(self, frame: int, channel: int, box: Box) -> bool:
        return self._shard(0, frame, channel, box).exists()

    def write(self, frame: int, channel: int, box: Box, pixels: np.ndarray) -> None:
        pyramid = [pixels]
        for finer, level in pairwise(self.levels):
            step, pixels = level.factor // finer.factor, pyramid[-1]
            pyramid.append(
                pixels[:: step[0], :: step[1], :: step[2]] if self.labels else _averaged(pixels, step)
            )
        for number, pixels in reversed(list(enumerate(pyramid))):
            _write_shard(
                self._shard(number, frame, channel, box),
                pixels.astype(self.image.dtype, copy=False),
                self.levels[number],
            )

    def _shard(self, level: int, frame: int, channel: int, box: Box) -> Path:
        index = [along.start // step for along, step in zip(box, self.block, strict=True)]
        return self.folder.joinpath(*map(str, (level, "c", frame, channel, *index)))


def _write_shard(file: Path, pixels: np.ndarray, level: Level) -> None:
    """Whole or not at all, as Zarr's sharding codec has it: chunks, and an index of their starts and lengths.

    zarr's own writer copies every chunk on one thread, which many cores would wait for.
    """
    grid, chunks = level.shard // level.chunk, []
    index = np.full((*grid, 2), ABSENT, "<u8")
    for place, part in _cells(tuple(slice(0, size) for size in pixels.shape), level.chunk.tolist()):
        chunk = pixels[part]
        if (short := level.chunk - chunk.shape).any():
            chunk = np.pad(chunk, [(0, extra) for extra in short])
        chunks.append(_checked(blosc.compress(np.ascontiguousarray(chunk), b"zstd", 1, blosc.SHUFFLE)))
        index[place] = sum(map(len, chunks[:-1])), len(chunks[-1])
    file.parent.mkdir(parents=True, exist_ok=True)
    write_synced(draft := file.with_suffix(".partial"), b"".join([*chunks, _checked(index.tobytes())]))
    draft.replace(file)


def read_directly(folder: Path, image: Image) -> Image:
    """The level in a folder, read on the caller's thread and not on zarr's, if it is laid out as we write it."""
    about = json.loads((folder / "zarr.json").read_text())
    sharding = about["codecs"][0].get("configuration", {})
    codecs = [
        one["name"]
        for one in (*about["codecs"], *sharding.get("codecs", ()), *sharding.get("index_codecs", ()))
    ]
    if codecs != LAYOUT or sharding.get("index_location") == "start" or about["shape"] != list(image.shape):
        return image
    chunk, shard = sharding["chunk_shape"][2:], about["chunk_grid"]["configuration"]["chunk_shape"][2:]
    grid, stored = np.floor_divide(shard, chunk).tolist(), image.dtype.newbyteorder("<")
    empty = np.broadcast_to(np.zeros(1, stored), math.prod(chunk))

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        pixels = np.empty([along.stop - along.start for along in box], image.dtype)
        for place, held in _cells(box, shard):
            key = "/".join(map(str, (folder.name, "c", frame, channel, *place)))
            with reading(folder.parent, "an image"):
                if not (folder.parent / key).exists():
                    raise _lost(key)
                with (folder.parent / key).open("rb") as file:
                    file.seek(-16 * math.prod(grid) - 4, os.SEEK_END)
                    index = np.frombuffer(_verified(file.read()), "<u8").reshape(*grid, 2)
                    for inner, part in _cells(common(held, box), chunk):
                        start, length = index[tuple(np.mod(inner, grid))].tolist()
                        both, decoded = common(part, box), empty
                        if start != ABSENT:
                            file.seek(start)
                            decoded = np.frombuffer(blosc.decompress(_verified(file.read(length))), stored)
                        pixels[within(both, box)] = decoded.reshape(chunk)[within(both, part)]
        return pixels

    return replace(image, read=read)


def _cells(box: Box, sides: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The index and the box of each cell of a grid that a box touches."""
    for place in product(
        *(range(one.start // side, -(-one.stop // side)) for one, side in zip(box, sides, strict=True))
    ):
        yield place, tuple(slice(at * side, (at + 1) * side) for at, side in zip(place, sides, strict=True))


def _verified(content: bytes) -> bytes:
    if _checked(content[:-4]) != content:
        raise ValueError("a chunk does not match its checksum")
    return content[:-4]


def _lost(key: str) -> EmbryoDBError:
    return EmbryoDBError(f"the shard {key} is missing. Put it back from a copy, or import the image again.")


def _checked(content: bytes) -> bytes:
    return content + google_crc32c.value(content).to_bytes(4, "little")


def write_ome_zarr(folder: Path, image: Image, *, labels: bool = False) -> None:
    """Write the blocks that `folder` lacks, and then the metadata.

    Args:
        folder: Empty, or holding part of this same image.
        image: What to write.
        labels: Whether values are labels, which coarser levels sample instead of averaging.
    """
    pyramid = Pyramid(folder, image, labels=labels)

    def write_block(block: tuple[int, int, Box]) -> None:
        if not pyramid.has(*block):
            pyramid.write(*block, image.read(*block))

    in_threads(write_block, product(range(image.shape[0]), range(image.shape[1]), image.boxes()), "Writing")
    _write_metadata(folder, image, [level.factor for level in pyramid.levels], labels=labels)
    for leftover in folder.rglob("*.partial"):  # of a run that was killed
        leftover.unlink()


def _create_array(folder: Path, image: Image, level: Level) -> None:
    """A level, with any shards that the folder holds. Empty shards are written too, so a lost one shows."""
    (folder / "zarr.json").unlink(missing_ok=True)
    zarr.create_array(
        folder,
        shape=(*image.shape[:2], *level.shape.tolist()),
        dtype=image.dtype,
        chunks=(1, 1, *level.chunk.tolist()),
        shards=(1, 1, *level.shard.tolist()),
        compressors=COMPRESSORS,
        dimension_names=tuple("tczyx"),
    )


class Complete(WrapperStore):
    """A store of a group that was written here. Zarr would read a shard that is lost as zeros."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None and "/c/" in key:
            raise _lost(key)
        return found


def missing_shards(folder: Path) -> list[str]:
    """The files that a stored image group lacks, its masks' too, as paths within it."""
    if not (folder / "zarr.json").exists():
        return ["zarr.json"]
    ome: Any = zarr.open_group(folder, mode="r").attrs["ome"]
    missing = []
    for level in (
        dataset["path"] for multiscale in ome.get("multiscales", ()) for dataset in multiscale["datasets"]
    ):
        keys = ["zarr.json"]
        if (folder / level / "zarr.json").exists():
            array = zarr.open_array(folder / level, mode="r")
            grid = np.ndindex(*-(-np.array(array.shape) // array.shards))
            keys = [array.metadata.encode_chunk_key(index) for index in grid]
        missing += [f"{level}/{key}" for key in keys if not (folder / level / key).exists()]
    for child in ome.get("labels", ["labels"] * (folder / "labels").is_dir()):
        missing += [f"{child}/{path}" for path in missing_shards(folder / child)]
    return missing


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


def _write_metadata(folder: Path, image: Image, factors: list[np.ndarray], *, labels: bool) -> None:
    units = ["minute" if image.timed else None, None, *(size and "micrometer" for size in image.voxel_size)]
    axes = [
        {"name": name, "type": kind} | ({"unit": unit} if unit else {})
        for name, kind, unit in zip("tczyx", ["time", "channel", *["space"] * 3], units, strict=True)
    ]
    size = np.array([size or 1.0 for size in image.voxel_size])
    interval = image.times[-1] / (len(image.times) - 1) if len(image.times) > 1 else 1.0
    datasets = []
    for number, factor in enumerate(factors):
        # An average lies at the centre of the voxels that it spans, a sample on the first of them.
        origin = np.array(image.origin) + (0 if labels else (factor - 1) / 2 * size)
        transforms = [
            {"type": "scale", "scale": [interval, 1.0, *(size * factor).tolist()]},
            {"type": "translation", "translation": [0.0, 0.0, *origin.tolist()]},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
    multiscale = {"name": "labels" if labels else "image", "type": "sample" if labels else "mean"}
    ome: dict[str, Any] = {
        "version": "0.5",
        "multiscales": [multiscale | {"axes": axes, "datasets": datasets}],
    }
    ome |= {"image-label": {}} if labels else {"omero": {"channels": _display(image)}}
    zarr.open_group(folder, mode="a").update_attributes({"ome": ome, "embryodb": {"times": image.times}})


def restate_calibration(folder: Path, image: Image) -> None:
    """Give a group and its masks the calibration of `image`. Files are replaced, so they may be hard links."""
    for group in (folder, *folder.glob("labels/*/")):
        ome: Any = zarr.open_group(group, mode="r").attrs["ome"]
        levels = ome["multiscales"][0]["datasets"]
        scales = np.array([level["coordinateTransformations"][0]["scale"][2:] for level in levels])
        _write_metadata(group, image, list(np.rint(scales / scales[0])), labels="image-label" in ome)


def list_labels(folder: Path, names: list[str]) -> None:
    """Announce the label images that were written to `labels/` in an image's folder."""
    zarr.open_group(folder / "labels", mode="a").update_attributes(
        {"ome": {"version": "0.5", "labels": names}}
    )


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
