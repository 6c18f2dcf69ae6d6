"""BigDataViewer: an XML description beside an HDF5 file that has one array for each frame and setup."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
from scipy import ndimage

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.images import bdv_xml
from embryodb.formats.images.stack import Hints, Take, as_image, length, with_gaps
from embryodb.formats.units import micrometres

ZYX = [2, 1, 0, 3]  # the rows or columns of an affine, which BigDataViewer has as X, Y, Z


def read(path: Path, hints: Hints) -> Image:
    root = ElementTree.parse(bdv_xml(path)).getroot()
    name = root.findtext(".//ImageLoader/hdf5") or root.findtext(".//ImageLoader/Url") or ""
    pixels = path.parent / root.findtext("BasePath", ".") / name
    if not h5py.is_hdf5(pixels):
        raise EmbryoDBError(
            f"its pixels should be in an HDF5 file, {pixels}. Put it there, or resave as HDF5."
        )
    setups = _view(root, hints)
    ids = [int(setup.findtext("id", "")) for setup in setups]
    with h5py.File(pixels) as file:
        views = [view.attrib for view in root.iter("MissingView")]
        missing = {int(view["timepoint"]) for view in views if int(view["setup"]) in ids}
        frames = sorted({int(key[1:]) for key in file if re.fullmatch(r"t\d+", key)} - missing)
        keys = [[f"t{frame:05}/s{setup:02}/0/cells" for setup in ids] for frame in frames]
        first = file[keys[0][0]]
        shape, dtype = first.shape, first.dtype
        if odd := [key for row in keys for key in row if key not in file or file[key].shape != shape]:
            raise ValueError(f"{odd[0]} in {pixels.name} is missing, or not of the shape {shape}")
        # Unsigned pixels are stored as signed ones, unless the setup names its type.
        if dtype.kind == "i" and "dataType" not in file[f"s{ids[0]:02}"].attrs:
            dtype = np.dtype(dtype.str.replace("i", "u"))

    def take(index: tuple[slice, ...]) -> np.ndarray:
        with h5py.File(pixels) as file:
            rows = (row[index[1]] for row in keys[index[0]])
            return np.array([[file[key][index[2:]].view(dtype) for key in row] for row in rows])

    unit = setups[0].findtext("voxelSize/unit")
    sizes = np.array(setups[0].findtext("voxelSize/size", "1 1 1").split(), float)
    stated = {
        (int(view.attrib["timepoint"]), int(view.attrib["setup"])): _affine(view)
        for view in root.iter("ViewRegistration")
    }
    affines = np.array([[stated.get((frame, setup), np.eye(4)) for setup in ids] for frame in frames])
    # Global coordinates may have any unit, so the finest side of a voxel says how long that is.
    sides = np.linalg.norm(affines[0, 0, :3, :3], axis=0)
    if np.allclose(sides, sides[0]):  # the registration leaves out the calibration
        affines, sides = affines * [*sizes, 1], sides * sizes
    affines[..., :3, :] *= sizes.min() / sides.min()
    affines = affines[..., ZYX, :][..., ZYX]
    grid, extent = _grid(affines, shape)
    steps = np.linalg.norm(grid[:3, :3], axis=0)
    turned = not np.allclose(grid[:3, :3], np.diag(steps))
    channels = {one.findtext("id"): one.findtext("name") for one in root.iterfind(".//Attributes/Channel")}
    names = [channels.get(setup.findtext("attributes/channel")) or "" for setup in setups]
    # A bare number would be mistaken for an index.
    names = [
        one.findtext("name", "") if name.isdigit() else name for one, name in zip(setups, names, strict=True)
    ]
    image = as_image(
        path,
        _resampled(take, shape, np.linalg.inv(affines) @ grid),
        (len(frames), len(ids), *extent),
        "TCZYX",
        dtype,
        hints,
        voxel_size=[length(step, unit) for step in steps],
        scale=steps.tolist(),
        origin=grid[:3, 3] * (0 if turned else micrometres(unit) or 0),
        channels=names,
        files=[path, pixels],
        notes={
            "images were mirrored, deskewed or shifted by their registrations": not np.allclose(
                affines, grid
            ),
            "images keep their own axes, without the rotation of their view": turned,
        },
    )
    return replace(with_gaps(image, frames), numbers=None)


def _grid(affines: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, list[int]]:
    """The affine and shape of a right-angled, right-handed grid along the first view's axes that holds all views."""
    # From X to Z, so that planes stay planes and a shear moves them against each other.
    axes, triangle = np.linalg.qr(affines[0, 0, :3, 2::-1])
    axes, steps = (axes * np.sign(np.diag(triangle)))[:, ::-1], abs(np.diag(triangle))[::-1]
    if np.linalg.det(axes) < 0:
        axes[:, np.diag(axes).argmin()] *= -1
    grid = affines[0, 0].copy()
    grid[:3, :3] = axes * steps
    corners = _corners(np.linalg.inv(grid) @ affines, [(0, size - 1) for size in shape])
    low, high = corners.min(axis=0), corners.max(axis=0)
    grid[:3, 3] += grid[:3, :3] @ low
    return grid, (high - low + 1).tolist()


def _corners(affines: np.ndarray, ends: list[tuple[int, int]]) -> np.ndarray:
    """The nearest voxels to the corners of a box under some affines."""
    corners = np.array(list(product(*ends, [1]))) @ affines.mT
    return np.rint(corners[..., :3]).astype(int).reshape(-1, 3)


def _resampled(take: Take, shape: tuple[int, ...], to_source: np.ndarray) -> Take:
    """Each frame and channel through its affine. The nearest voxel is taken, so that no value is made up."""
    if np.allclose(to_source, np.eye(4)):
        return take

    def take_resampled(index: tuple[slice, ...]) -> np.ndarray:
        frame, channel, *box = index
        affine = to_source[frame.start, channel.start]
        corners = _corners(affine, [(along.start, along.stop - 1) for along in box])
        low = (corners.min(axis=0) - 1).clip(0, np.subtract(shape, 1))
        high = (corners.max(axis=0) + 2).clip(low + 1, shape)
        source = take((frame, channel, *map(slice, low, high)))[0, 0]
        offset = affine[:3] @ [*(along.start for along in box), 1] - low
        size = [along.stop - along.start for along in box]
        moved = ndimage.affine_transform(source, affine[:3, :3], offset, size, order=0, mode="grid-constant")
        return moved[None, None]

    return take_resampled


def _view(root: ElementTree.Element, hints: Hints) -> list[ElementTree.Element]:
    """The setups that are the channels of one angle, tile and illumination."""
    views: dict[str, list[ElementTree.Element]] = {}
    for setup in root.iterfind(".//ViewSetups/ViewSetup"):
        others = [f"{one.tag} {one.text}" for one in setup.iterfind("attributes/*") if one.tag != "channel"]
        views.setdefault(", ".join(others), []).append(setup)
    return list(views.values())[hints.pick(list(views))]


def _affine(view: ElementTree.Element) -> np.ndarray:
    matrix = np.eye(4)
    for step in view.iterfind("ViewTransform/affine"):
        matrix = matrix @ np.array([*(step.text or "").split(), 0, 0, 0, 1], float).reshape(4, 4)
    return matrix
