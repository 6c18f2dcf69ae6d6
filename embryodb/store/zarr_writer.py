"""Write an `Image` as sharded, multiscale OME-Zarr 0.5, in one pass that can be resumed.

A block of the image is one shard on every level. So each voxel is read once, blocks need nothing of each
other, and a block is finished exactly when its full-size shard, which is written last, exists.
"""

from collections.abc import Mapping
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
from embryodb.core.image import Box, Image
from embryodb.core.parallel import in_threads

COARSEST = 256  # levels are added until a plane is no wider than this
MOST_LEVELS = 6  # a block's 32 planes can be halved five times
COLOURS = ("FFFFFF", "FF00FF", "00FF00", "00FFFF", "FFFF00", "FF8000")
COMPRESSORS = (BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), Crc32cCodec())
ABSENT = 2**64 - 1  # in the index of a shard, a chunk that was not written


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
        full, *_ = (_create_array(folder / str(at), image, level) for at, level in enumerate(self.levels))
        self.image = replace(image, read=lambda frame, channel, box: np.asarray(full[frame, channel, *box]))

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
            stored = pixels.astype(self.image.dtype, copy=False)
            _write_shard(self._shard(number, frame, channel, box), stored, self.levels[number])

    def _shard(self, level: int, frame: int, channel: int, box: Box) -> Path:
        index = [along.start // step for along, step in zip(box, self.block, strict=True)]
        return self.folder.joinpath(*map(str, (level, "c", frame, channel, *index)))


def _write_shard(file: Path, pixels: np.ndarray, level: Level) -> None:
    """Whole or not at all, as Zarr's sharding codec has it: chunks, and an index of their starts and lengths.

    With numcodecs before 0.16, which geff requires on Python 3.11, zarr's own writer fails to shuffle the bytes.
    It then takes three times as long, and its files are a third larger.
    """
    chunks, index = [], np.full((*level.shard // level.chunk, 2), ABSENT, "<u8")
    for place in np.ndindex(*-(-np.array(pixels.shape) // level.chunk)):
        chunk = pixels[*map(slice, corner := place * level.chunk, corner + level.chunk)]
        if (short := level.chunk - chunk.shape).any():
            chunk = np.pad(chunk, [(0, extra) for extra in short])
        chunks.append(_checked(blosc.compress(np.ascontiguousarray(chunk), b"zstd", 1, blosc.SHUFFLE)))
        index[place] = sum(map(len, chunks[:-1])), len(chunks[-1])
    file.parent.mkdir(parents=True, exist_ok=True)
    write_synced(draft := file.with_suffix(".partial"), b"".join([*chunks, _checked(index.tobytes())]))
    draft.replace(file)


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


def _create_array(folder: Path, image: Image, level: Level) -> Any:
    """A level, with any shards that the folder holds. Empty shards are written too, so a lost one shows."""
    (folder / "zarr.json").unlink(missing_ok=True)
    return zarr.create_array(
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
            raise EmbryoDBError(
                f"the shard {key} is missing. Put it back from a copy, or import the image again."
            )
        return found


def missing_shards(folder: Path) -> list[str]:
    """The files that a stored image group lacks, its masks' too, as paths within it."""
    if not (folder / "zarr.json").exists():
        return ["zarr.json"]
    ome: Any = zarr.open_group(folder, mode="r").attrs["ome"]
    missing = []
    for level in (one["path"] for scales in ome.get("multiscales", ()) for one in scales["datasets"]):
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


def write_with_masks(folder: Path, image: Image, masks: Mapping[str, Image]) -> None:
    """Write an image with masks in its `labels/`."""
    for name, labels in masks.items():
        write_ome_zarr(folder / "labels" / name, labels, labels=True)
    if masks:
        zarr.open_group(folder / "labels", mode="a").attrs["ome"] = {"version": "0.5", "labels": list(masks)}
    write_ome_zarr(folder, image)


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
