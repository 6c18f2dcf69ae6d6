"""Microscopes' own formats, through bioio and whichever of its readers are installed."""

from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.images.hints import Hints
from embryodb.formats.images.stack import as_image, duration, length

READERS = {".czi": "czi", ".nd2": "nd2", ".lif": "lif", ".dv": "dv", ".r3d": "dv", ".png": "imageio"}


def read(path: Path, hints: Hints) -> Image:
    reader = READERS.get(path.suffix.lower(), "bioformats")
    cure = f"Run: pip install 'embryodb[vendor]' bioio-{reader}"
    try:
        from bioio import BioImage
        from bioio_base.exceptions import UnsupportedFileFormatError
    except ImportError:
        raise EmbryoDBError(f"this format is read through bioio, which is not installed. {cure}") from None
    try:
        file = BioImage(path)
    except UnsupportedFileFormatError:
        raise EmbryoDBError(f"it is damaged, or bioio has no reader for it. {cure}") from None
    file.set_scene(hints.pick(file.scenes))
    pixels, step = file.dask_data, file.time_interval
    return as_image(
        path,
        lambda index: pixels[index].compute(scheduler="synchronous"),
        pixels.shape,
        file.dims.order,
        pixels.dtype,
        hints,
        voxel_size=[length(size, "um") for size in file.physical_pixel_sizes],
        interval=duration(step and step.total_seconds(), "s"),
        channels=[str(name) for name in file.channel_names],
    )
