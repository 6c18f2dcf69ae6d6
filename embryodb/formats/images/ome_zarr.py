"""OME-Zarr 0.4 and 0.5, on disk or at any address that fsspec opens."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from embryodb.core.errors import EmbryoDBError, requesting
from embryodb.core.image import Image
from embryodb.formats.damage import reading
from embryodb.formats.images.hints import Hints
from embryodb.formats.images.stack import as_image, duration, length
from embryodb.formats.units import micrometres
from embryodb.formats.zarr_arrays import check_array


def read(path: Path, hints: Hints) -> Image:
    masks = [child for child in path.glob("labels/*") if child.is_dir()]
    notes = Counter(
        {f"masks in labels/{child.name} are read only if --labels names them": 1 for child in masks}
    )
    image = open_levels(path, hints)[0]
    return replace(image, notes=image.notes + notes)


def open_levels(url: str | Path, hints: Hints | None = None, store: Any = None) -> list[Image]:
    """Every level of an image, from the finest. `store` is a zarr store that leads to `url`."""
    hints = hints or Hints()
    access = nullcontext if isinstance(url, Path) else partial(requesting, url)

    def take(array: Any, index: tuple[slice, ...]) -> np.ndarray:
        with access():
            return array[index]

    with reading(url, "OME-Zarr"):
        with access():
            group: Any = zarr.open_group(url if store is None else store, mode="r", use_consolidated=False)
        if "plate" in _ome(group):
            raise EmbryoDBError("this is a plate. Give the folder of one field, such as A/1/0 inside it.")
        if "multiscales" not in _ome(group):  # bioformats2raw numbers its images
            names = sorted((name for name in group.group_keys() if name.isdigit()), key=int)
            group = group[names[hints.pick(names)]]
        ome = _ome(group)
        multiscale = ome["multiscales"][0]
        axes = [
            axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")
        ]
        letters = "".join(map(_letter, axes))
        units = dict(zip(letters, (axis.get("unit") for axis in axes), strict=True))
        placed = [_placement(multiscale, dataset, letters) for dataset in multiscale["datasets"]]
        scale, shift = placed[0]
        interval = duration(scale[0], units.get("T"))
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
                voxel_size=[
                    length(size, units.get(axis)) for size, axis in zip(scale[1:], "ZYX", strict=True)
                ],
                origin=[
                    at * (micrometres(units.get(axis)) or 0)
                    for at, axis in zip(shift[1:], "ZYX", strict=True)
                ],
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
    for step in (
        *dataset.get("coordinateTransformations", ()),
        *multiscale.get("coordinateTransformations", ()),
    ):
        factor = np.array(step.get("scale", 1.0))
        scale, shift = scale * factor, shift * factor + step.get("translation", 0.0)
    places = [letters.find(axis) for axis in "TZYX"]  # an absent axis finds what is appended
    return np.append(scale, 1)[places], np.append(shift, 0)[places]
