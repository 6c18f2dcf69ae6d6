"""Segment an image that was dropped on the page. It goes into a scratch atlas, never into the one on show."""

import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image as Picture

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.formats.damage import reading
from embryodb.formats.images import open_image
from embryodb.measure.channels import assign_channels
from embryodb.viewer.site import Site

MOST_VOXELS = 2**26
PICTURES = (".png", ".jpg", ".jpeg")


def add_dropped(site: Site, scratch: Path, filename: str, content: bytes) -> str:
    """Add the first frame of an image to a site, with its nuclei, and give the new specimen's name."""
    suffix, shown = Path(filename).suffix.lower(), "".join(filter(str.isprintable, filename))[:100]
    if suffix not in (".tif", ".tiff", *PICTURES):
        raise EmbryoDBError(f"{shown} is no TIFF, PNG or JPEG. For other formats use `embryodb import`.")
    taken = {name for _, name in site.specimens}
    name = next(name for number in count(1) if (name := f"{shown} (dropped {number})") not in taken)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path, masks = Path(folder, "image.tif"), Path(folder, "masks.tif")
        path.write_bytes(content)
        try:
            if suffix in PICTURES:
                tifffile.imwrite(path, _grey(path))
            _segment(path, masks)
            embryodb.import_(scratch / "dropped.atlas", path, name=name, labels=masks, until_frame=0)
        except EmbryoDBError as error:
            raise EmbryoDBError(str(error).replace(str(path), shown)) from error
    site.specimens.append((embryodb.open(scratch / "dropped.atlas").snapshot, name))
    return name


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    if np.prod(shape) > MOST_VOXELS:
        raise EmbryoDBError(f"{path} has over {MOST_VOXELS:,} voxels. Use `embryodb import` and `segment`.")


def _grey(path: Path) -> np.ndarray:
    with reading(path, "a picture"):
        try:
            picture = Picture.open(path, formats=["PNG", "JPEG"])
        except Picture.DecompressionBombError as error:
            raise ValueError(error) from error
        _check_size(path, picture.size)
        return np.asarray(picture.convert("F"))


def _segment(path: Path, masks: Path) -> None:
    image = open_image(path)
    _check_size(path, image.shape[2:])
    with reading(path, "an image"):
        pixels = image.volume(0, assign_channels(image.channels, None, ())[0])
    labels = embryodb.segment_image(pixels, voxel_size=image.spacing.tolist() if image.calibrated else None)
    tifffile.imwrite(masks, labels, photometric="minisblack", metadata={"axes": "ZYX"})
