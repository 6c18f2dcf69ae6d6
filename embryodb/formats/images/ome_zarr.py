"""OME-Zarr 0.4 to 0.6, on disk or at any address that fsspec opens."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from embryodb.core.errors import EmbryoDBError, requesting
from embryodb.core.image import Image
from embryodb.formats.files import check_array, reading
from embryodb.formats.images.stack import Hints, as_image, duration, length
from embryodb.formats.units import micrometres


def read(path: Path, hints: Hints) -> Image:
    masks = [child for child in path.glob("labels/*") if child.is_dir()]
    notes = Counter(f"masks in labels/{child.name} are read only if --labels names them" for child in masks)
    image = open_levels(path, hints)[0]
    return replace(image, notes=image.notes + notes)


def open_levels(
    url: str | Path, hints: Hints | None = None, store: Any = None, version: Literal[3] | None = None
) -> list[Image]:
    """Every level of an image, from the finest. `store` leads to `url`, and `version` is its Zarr format."""
    hints = hints or Hints()
    access = nullcontext if isinstance(url, Path) else partial(requesting, url)

    def take(array: Any, index: tuple[slice, ...]) -> np.ndarray:
        with access():
            return array[index]

    with reading(url, "OME-Zarr"):
        with access():
            if store is None and isinstance(url, Path):
                store = LocalStore(url, read_only=True)
            elif store is None:
                store = Served(FsspecStore.from_url(str(url), read_only=True))
            group: Any = zarr.open_group(store, mode="r", use_consolidated=False, zarr_format=version)
        if "multiscales" not in _ome(group):
            names = _images_in(group)
            group = group[names[hints.pick(names)]]
        ome = _ome(group)
        multiscale = ome["multiscales"][0]
        described = next(iter(multiscale.get("coordinateSystems", ())), multiscale).get("axes", "tczyx")
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in described]
        letters = "".join(map(_letter, axes))
        units = dict(zip(letters, (axis.get("unit") for axis in axes), strict=True))
        placed = [_placement(multiscale, dataset, letters) for dataset in multiscale["datasets"]]
        scale, shift = placed[0]
        interval, lengths = duration(scale[0], units.get("T")), list(map(units.get, "ZYX"))
        levels: list[Image] = []
        for dataset, (own_scale, own_shift) in zip(multiscale["datasets"], placed, strict=True):
            array = group[dataset["path"]]
            check_array(array, f"level {dataset['path']}")
            image = as_image(
                url,
                partial(take, array),
                array.shape,
                letters,
                array.dtype,
                hints,
                voxel_size=list(map(length, scale[1:], lengths)),
                scale=scale[1:].tolist(),
                origin=shift[1:] * [micrometres(unit) or 0 for unit in lengths],
                interval=interval,
                times=group.attrs.get("embryodb", {}).get("times", ()) if interval else (),
                channels=[channel.get("label") for channel in ome.get("omero", {}).get("channels", ())],
            )
            if levels:
                factor, inset = (own_scale / scale)[1:], ((own_shift - shift) / scale)[1:]
                image = replace(
                    levels[0], shape=image.shape, read=image.read, factor=tuple(factor), inset=tuple(inset)
                )
            levels.append(image)
        return levels


class Served(WrapperStore):
    """A store on a server that may know no ranges, or answer 403 for what is absent, as S3 does unless it lists."""

    _readable = ""  # a key that was there

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            found = await super().get(key, prototype, byte_range)
        except Exception as error:  # each file system has its own
            if not isinstance(error, PermissionError) and getattr(error, "status", 0) != HTTPStatus.FORBIDDEN:
                raise
            if self._readable:  # unless all access has ended, which this would raise
                await super().get(self._readable, prototype)
            return None
        if found is None:
            return None
        if key.endswith(("zarr.json", ".zarray")):
            self._readable = key
        if isinstance(byte_range, SuffixByteRequest):
            return found[-byte_range.suffix :]
        if isinstance(byte_range, RangeByteRequest) and len(found) > byte_range.end - byte_range.start:
            return found[byte_range.start : byte_range.end]
        return found


def _images_in(group: Any) -> list[str]:
    """The fields of a plate or a well, or the images that bioformats2raw numbered."""
    ome = _ome(group)
    if "plate" in ome:
        wells = [well["path"] for well in ome["plate"]["wells"]]
        return [f"{well}/{field}" for well in wells for field in _images_in(group[well])]
    if "well" in ome:
        return [image["path"] for image in ome["well"]["images"]]
    if not (names := list(takewhile(group.__contains__, map(str, count())))):
        raise EmbryoDBError("it is Zarr, but holds no OME-Zarr image.")
    return names


def _steps(transforms: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for step in transforms:
        yield from _steps(step["transformations"]) if step.get("type") == "sequence" else [step]


def _ome(group: Any) -> dict[str, Any]:
    return dict(group.attrs.get("ome", group.attrs))


def _letter(axis: dict[str, Any]) -> str:
    name = axis["name"].upper()
    return {"time": "T", "channel": "C"}.get(axis.get("type", ""), name if name in set("TCZYX") else "?")


def _placement(
    multiscale: dict[str, Any], dataset: dict[str, Any], letters: str
) -> tuple[np.ndarray, np.ndarray]:
    """A level's scale and shift along T, Z, Y and X: its own transforms, and then those of all levels."""
    scale, shift = np.ones(len(letters)), np.zeros(len(letters))
    # From version 0.6, those of all levels lead to other coordinate systems than the image's own.
    owners = [dataset] if "coordinateSystems" in multiscale else [dataset, multiscale]
    for step in _steps(step for owner in owners for step in owner.get("coordinateTransformations", ())):
        factor = np.array(step.get("scale", 1.0))
        scale, shift = scale * factor, shift * factor + step.get("translation", 0.0)
    places = [letters.find(axis) for axis in "TZYX"]  # an absent axis finds what is appended
    return np.append(scale, 1)[places], np.append(shift, 0)[places]
