"""Microscopes' own formats: Leica's through liffile, and others through bioio and whichever readers it has."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.images.stack import Hints, as_image, duration, length

READERS = {".czi": "czi", ".nd2": "nd2", ".dv": "dv", ".r3d": "dv", ".png": "imageio"}
IMAGE_AXES = "TCZYXS"  # any other, such as a view, a tile or an illumination, counts images
WAVELENGTHS = "λΛ"  # liffile's axes of spectral scans


def read(path: Path, hints: Hints) -> Image:
    return _lif(path, hints) if path.suffix.lower() == ".lif" else _bioio(path, hints)


@contextmanager
def _needing(cure: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise EmbryoDBError(
            f"this format is read through {error.name}, which is not installed. {cure}"
        ) from None


def _others(sizes: Mapping[str, int], own_axes: str) -> dict[str, int]:
    return {axis: size for axis, size in sizes.items() if axis not in IMAGE_AXES + own_axes}


def _lif(path: Path, hints: Hints) -> Image:
    with _needing("Run: pip install 'embryodb[vendor]'"):
        from liffile import LifFile

    with LifFile(path) as file:
        number, chosen = hints.choose([(one.name, _others(one.sizes, WAVELENGTHS)) for one in file.images])
        series = file.images[number]
        sizes, dtype, coordinates = dict(series.sizes), series.dtype, series.coords
        stamps = series.timestamps
    steps = {axis: float(np.diff(along).mean()) for axis, along in coordinates.items() if len(along) > 1}
    kept = [axis for axis in sizes if axis not in chosen]
    times = coordinates.get("T", np.zeros(0)) / 60
    planes = {axis: size for axis, size in sizes.items() if axis not in "YXS"}  # each may have a time stamp
    if stamps is not None and "T" in planes and len(stamps) == np.prod(list(planes.values())):
        first = tuple(slice(None) if axis == "T" else chosen.get(axis, 0) for axis in planes)
        began = stamps.reshape(list(planes.values()))[first]
        times = (began - began[0]) / np.timedelta64(1, "m")

    def take(index: tuple[slice, ...]) -> np.ndarray:
        at = chosen | dict(zip(kept, index, strict=True))
        with LifFile(path) as file:
            return np.array(file.images[number].asarray(out="memmap")[tuple(at[axis] for axis in sizes)])

    spectral = "S" if "C" in sizes else "C"
    return as_image(
        path,
        take,
        [sizes[axis] for axis in kept],
        "".join(spectral if axis in WAVELENGTHS else axis for axis in kept),
        dtype,
        hints,
        # An xz scan has one row, which is taken to be as wide as a pixel.
        voxel_size=[length(abs(steps.get(axis, 0)), "m") for axis in ("ZYX" if "Y" in sizes else "ZXX")],
        times=times.tolist(),
        interval=duration(steps.get("T"), "s"),
        notes={"stacks were scanned downwards, and keep the order of their planes": steps.get("Z", 0) < 0},
    )


def _bioio(path: Path, hints: Hints) -> Image:
    cure = f"Run: pip install 'embryodb[vendor]' bioio-{READERS.get(path.suffix.lower(), 'bioformats')}"
    with _needing(cure):
        from bioio import BioImage
        from bioio_base.exceptions import UnsupportedFileFormatError
    try:
        reader = BioImage(path).reader  # a BioImage would show only the first of each other axis
    except UnsupportedFileFormatError:
        raise EmbryoDBError(f"none of bioio's installed readers can open it. {cure}") from None
    scenes = []
    for number, name in enumerate(reader.scenes):
        reader.set_scene(number)
        scenes.append((name, dict(reader.dims.items())))
    # The tiles of a mosaic, on the axis M, are stitched.
    number, chosen = hints.choose([(name, _others(sizes, "M")) for name, sizes in scenes])
    reader.set_scene(number)
    sizes = scenes[number][1]
    # bioio-czi's lazy arrays repeat the first colour, so colour images are read whole.
    source = "xarray_data" if sizes.get("S", 1) > 1 else "xarray_dask_data"
    pixels = getattr(reader, "mosaic_" * (sizes.get("M", 1) > 1) + source).isel(chosen)
    step = reader.time_interval
    return as_image(
        path,
        lambda index: pixels.variable[index].compute(scheduler="synchronous").values,
        pixels.shape,
        "".join(pixels.dims),
        pixels.dtype,
        hints,
        voxel_size=[length(size, "um") for size in reader.physical_pixel_sizes],
        interval=duration(step.total_seconds() if step else None, "s"),
        times=_nd2_times(path, number) if path.suffix.lower() == ".nd2" and sizes.get("T", 1) > 1 else (),
        channels=[str(name) for name in reader.channel_names or ()],
    )


def _nd2_times(path: Path, position: int) -> list[float]:
    """When each frame of one position began, in minutes, by the time stamps of its planes."""
    from nd2 import ND2File

    began: dict[int, float] = {}
    with ND2File(path) as file:
        events: Any = [] if file.is_legacy else file.events()
    for event in events:
        timed = event.get("T Index", -1) >= 0 and "Time [s]" in event
        if timed and event.get("P Index", position) == position:
            began.setdefault(event["T Index"], event["Time [s]"] / 60)
    return [began[frame] for frame in sorted(began)]
