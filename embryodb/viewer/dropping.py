"""Segment an image that was dropped on the page. It goes into a scratch atlas, never into the one on show."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image as Picture

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.files import reading
from embryodb.formats.images import open_image
from embryodb.measure.channels import NUCLEAR_STAINS, assign_channels, find_channel
from embryodb.viewer.site import Site

MOST_VOXELS = 2**26
PICTURES = (".png", ".jpg", ".jpeg")
BLANK = 0.25  # the share of the best channel's contrast below which one is taken to show nothing


def add_dropped(site: Site, scratch: Path, content: bytes, options: Mapping[str, str]) -> dict[str, Any]:
    """Add the first frame of an image to a site, with its nuclei.

    Gives the `channels`, the chosen `channel`, and the new `specimen`, which is None if the voxel size is needed.

    Args:
        options: The file's `name`, and perhaps the `channel` and the `voxel` size as Z,Y,X.
    """
    filename = options.get("name", "")
    suffix, shown = Path(filename).suffix.lower(), "".join(filter(str.isprintable, filename))[:100]
    if suffix not in (".tif", ".tiff", *PICTURES):
        raise EmbryoDBError(f"{shown} is no TIFF, PNG or JPEG. For other formats use `embryodb import`.")
    taken = {name for _, name in site.specimens}
    name = next(name for number in count(1) if (name := f"{shown} (dropped {number})") not in taken)
    size = _voxel_size(options["voxel"]) if "voxel" in options else None
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path, masks = Path(folder, "image.tif"), Path(folder, "masks.tif")
        path.write_bytes(content)
        try:
            if suffix in PICTURES:
                tifffile.imwrite(path, _pixels(path))
            image = open_image(path).calibrate(size, None)
            _check_size(path, image.shape[2:])
            with reading(path, "an image"):
                asked = options.get("channel")
                channel = (
                    find_channel(image.channels, asked, "The channel") if asked else nuclei_channel(image)
                )
                pixels = image.volume(0, channel)
            reply = {"channels": image.channels, "channel": channel, "flat": image.flat, "specimen": None}
            if not (image.flat or image.calibrated):
                return reply
            labels = embryodb.segment_image(
                pixels, voxel_size=image.spacing.tolist() if image.calibrated else None
            )
            tifffile.imwrite(masks, labels, photometric="minisblack", metadata={"axes": "ZYX"})
            settings: dict[str, Any] = {
                "labels": masks,
                "until_frame": 0,
                "voxel_size": size,
                "nuclei_channel": channel,
            }
            embryodb.import_(scratch / "dropped.atlas", path, name=name, rescale=bool(size), **settings)
        except EmbryoDBError as error:
            raise EmbryoDBError(str(error).replace(str(path), shown)) from error
    site.specimens.append((embryodb.open(scratch / "dropped.atlas").snapshot, name))
    return reply | {"specimen": name, "voxel": image.spacing.tolist() if image.calibrated else None}


def nuclei_channel(image: Image) -> int:
    """That which is named after a nuclear stain, else the blue of a colour image, else the first; but no blank one."""
    if any(map(NUCLEAR_STAINS.search, image.channels)) or len(image.channels) == 1:
        return assign_channels(image.channels, None, ())[0]
    contrast = [
        np.ptp(np.nanpercentile(image.volume(0, at), (50, 99.9))) for at in range(len(image.channels))
    ]
    order = (2, 0, 1) if len(contrast) in (3, 4) and image.dtype == np.uint8 else range(len(contrast))
    return next((at for at in order if contrast[at] >= BLANK * max(contrast)), 0)


def _voxel_size(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        if len(size := tuple(map(float, text.split(",")))) == 3 and all(0 < one < np.inf for one in size):
            return size
    raise EmbryoDBError("A voxel's size is three lengths above 0, in micrometres.")


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    if np.prod(shape) > MOST_VOXELS:
        raise EmbryoDBError(f"{path} has over {MOST_VOXELS:,} voxels. Use `embryodb import` and `segment`.")


def _pixels(path: Path) -> np.ndarray:
    """In colour only if the picture has any."""
    with reading(path, "a picture"):
        try:
            picture = Picture.open(path, formats=["PNG", "JPEG"])
        except Picture.DecompressionBombError as error:
            raise ValueError(error) from error
        _check_size(path, picture.size)
        colours = np.asarray(picture.convert("RGB"))
        return colours if np.ptp(colours, axis=2).any() else np.asarray(picture.convert("F"))
