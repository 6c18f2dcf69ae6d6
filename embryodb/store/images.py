"""A specimen's image groups in the store.

A specimen has at most one group of each name: `image`, the masks `nuclei` and `cells`, and `resampled` for
each target. Masks that come with their image are in its `labels/`. Later ones are groups of their own, so
that pixels are never written twice, and are preferred. So are masks that have no image.
"""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.images import Hints, address_of
from embryodb.spec import IMAGES, Key
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_specimen
from embryodb.store.transaction import Transaction

OWN = ("image", "nuclei", "cells")  # the groups that have no target
CURES = {
    "image": "Import it from an image file.",
    "nuclei": "Give masks with `embryodb add-labels`.",
    "cells": "Give masks with `embryodb add-labels --cell-labels`.",
    "resampled": "Run `embryodb resample`.",
}


def image_key(specimen: str, name: str = "image", target: str | None = None) -> Key:
    return Key(IMAGES, specimen, None, target, name)


def attributes_of(snapshot: Snapshot, specimen: str) -> dict[str, Any]:
    """What was said of an image: its `nuclei_channel`, its `genes`' channels, and the `gene_region`."""
    parts = [part for name in OWN for part in snapshot.parts(IMAGES, specimen, name=name)]
    said = {name: value for part in parts for name, value in part.get("attributes", {}).items()}
    return {"genes": {}, "gene_region": None} | said


def stored_levels(
    snapshot: Snapshot, specimen: str, name: str = "image", target: str | None = None
) -> list[Image]:
    """A group's levels from the finest, in the units of the tables; none if there is no such group."""
    from zarr.storage import FsspecStore, LocalStore

    from embryodb.formats.images.ome_zarr import Served, open_levels
    from embryodb.store.zarr_writer import Complete

    about, said = read_specimen(snapshot, specimen), attributes_of(snapshot, specimen)
    specimen, target = about.specimen, target and snapshot.specimen(target)
    part, inside = snapshot.by_key.get(image_key(specimen, name, target)), ""
    if part is None and name in said.get("masks", ()):
        part, inside = snapshot.by_key[image_key(specimen)], f"/labels/{name}"
    if part is None:
        return []
    url = snapshot.locate(part) + inside
    if "link" in part:
        if not (address_of(Path(url)) or Path(url).is_dir()):
            raise EmbryoDBError(
                f"{specimen}'s image is linked to {url}, which is gone. Put it back, or import again."
            )
        levels = open_levels(address_of(Path(url)) or Path(url), Hints(said.get("axes"), said.get("series")))
        levels = [level.until(said["shape"][0] - 1) for level in levels]
        if list(levels[0].shape) != said["shape"]:
            raise EmbryoDBError(
                f"{url} has changed its shape since it was linked. Import it again with --replace."
            )
    elif snapshot.filesystem:
        remote = FsspecStore.from_mapper(snapshot.filesystem.get_mapper(url), read_only=True)
        levels = open_levels(url, store=Complete(Served(remote)), version=3)
    else:
        levels = open_levels(Path(url), store=Complete(LocalStore(url, read_only=True)), version=3)
    frames = snapshot.read("frames", specimen)
    times = frame_times(frames["frame"].to_numpy(), frames["time"].to_numpy(), levels[0].shape[0])
    size = None if target else about.voxel_size
    return [replace(sized(level, size), times=times, timed=about.time_calibrated) for level in levels]


def frame_times(frames: Ints, times: Floats, count: int) -> tuple[float, ...]:
    """The time of each of an image's frames, from those of some. Masks can have frames without nuclei."""
    if len(frames) == count:
        return tuple(times.tolist())
    step, every = np.ptp(times) / np.ptp(frames) if len(frames) > 1 else 1.0, np.arange(count)
    return tuple((np.interp(every, frames, times - step * frames) + step * every).tolist())


def sized(image: Image, voxel_size: Sequence[float] | None) -> Image:
    """With another voxel size. A flat image keeps a z step of 1, so that its volumes are areas."""
    return image.calibrate((1.0, *voxel_size[1:]) if voxel_size and image.flat else voxel_size, None)


def without_channels(masks: Image) -> Image:
    """What stands for the image of masks that have none: their grid and times."""
    return replace(masks, shape=(masks.shape[0], 0, *masks.shape[2:]), channels=())


def stored_image(
    snapshot: Snapshot, specimen: str, name: str = "image", target: str | None = None, level: int = 0
) -> Image:
    """One level of a group that must be there."""
    if name not in CURES:
        raise EmbryoDBError(f"There are no images called {name!r}. Ask for one of: {', '.join(CURES)}.")
    if not (levels := stored_levels(snapshot, specimen, name, target)):
        kinds = {"image": "image", "resampled": f"image resampled onto {target!r}"}
        what = kinds.get(name, f"masks of {name}")
        raise EmbryoDBError(f"The specimen {specimen!r} has no {what}. {CURES[name]}")
    if not -len(levels) <= level < len(levels):
        raise EmbryoDBError(f"{specimen}'s {name} has levels 0 to {len(levels) - 1}, not {level}.")
    return levels[level]


def open_labels(snapshot: Snapshot, specimen: str) -> Image | None:
    """The masks that `nuclei.label` refers to, if there are any."""
    levels = stored_levels(snapshot, specimen, "nuclei") or stored_levels(snapshot, specimen, "cells")
    return levels[0] if levels else None


def open_pixels(snapshot: Snapshot, specimen: str) -> Image:
    """What to measure masks on: the specimen's image, or one without channels if it has masks alone."""
    if not snapshot.parts(IMAGES, specimen, name="image") and (masks := open_labels(snapshot, specimen)):
        return without_channels(masks)
    return stored_image(snapshot, specimen)


@contextmanager
def staging(transaction: Transaction, specimen: str, *images: Image, purpose: str = "") -> Iterator[Path]:
    """A folder to write these in. It outlasts an interrupt, for a rerun on unchanged files."""
    files = [file for image in images for path in image.files for file in (path, *sorted(path.rglob("*")))]
    stamps = [(str(file.resolve()), (state := file.stat()).st_size, state.st_mtime_ns) for file in files]
    grids = [(image.shape, image.dtype, image.voxel_size) for image in images]
    folder = transaction.workspace(repr((specimen, purpose, grids, stamps)))
    if any(folder.iterdir()):
        logging.getLogger("embryodb").info("Resuming the images of %s", specimen)
    try:
        yield folder
    except EmbryoDBError:
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)


def put_masks(
    run: Transaction,
    folder: Path,
    specimen: str,
    masks: Mapping[str, Image],
    attributes: Mapping[str, object],
) -> None:
    """Write masks in a staging folder, and attach each as a group of its own."""
    from embryodb.store.zarr_writer import write_ome_zarr

    for name, labels in masks.items():
        write_ome_zarr(folder / name, labels, labels=True)
    for name in masks:
        run.put_image(folder / name, specimen=specimen, name=name, attributes=attributes)


def restate_calibrations(transaction: Transaction, specimen: str) -> None:
    """Give a specimen's stored groups the voxel size and times that it has now, for other programs to read.

    Earlier snapshots keep their groups, so each gets a twin whose files are hard links.
    """
    from embryodb.store.zarr_writer import restate_calibration

    snapshot = transaction.staged
    for name in OWN:
        if not (part := snapshot.by_key.get(image_key(specimen, name))) or "path" not in part:
            continue
        with staging(transaction, specimen, purpose=transaction.run) as folder:
            try:
                shutil.copytree(snapshot.locate(part), folder / name, copy_function=os.link)
            except OSError:  # the file system has no hard links
                shutil.copytree(snapshot.locate(part), folder / name, dirs_exist_ok=True)
            restate_calibration(folder / name, stored_image(snapshot, specimen, name))
            transaction.put_image(folder / name, specimen=specimen, name=name, same_content=True)
