"""BigDataViewer: an XML description beside an HDF5 file that has one array for each frame and setup."""

import re
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.images.hints import Hints
from embryodb.formats.images.registry import bdv_xml
from embryodb.formats.images.stack import as_image, length
from embryodb.formats.units import micrometres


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
        frames = sorted(int(key[1:]) for key in file if re.fullmatch(r"t\d+", key))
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
            return np.array(
                [[file[key][index[2:]].view(dtype) for key in row[index[1]]] for row in keys[index[0]]]
            )

    unit = setups[0].findtext("voxelSize/unit")
    sizes = np.array(setups[0].findtext("voxelSize/size", "1 1 1").split(), float)
    affines = np.array(
        [_affine(view) for view in root.iter("ViewRegistration") if int(view.attrib["setup"]) in ids]
    )
    plain = (
        len(affines) and np.allclose(affines, affines[0]) and np.allclose(affines[0, :3, :3], np.diag(sizes))
    )
    scaled = np.allclose(affines[:, :3], np.eye(3, 4) * affines[:1, :3]) if len(affines) else True
    channels = {one.findtext("id"): one.findtext("name") for one in root.iterfind(".//Attributes/Channel")}
    names = [channels.get(setup.findtext("attributes/channel")) or "" for setup in setups]
    return as_image(
        path,
        take,
        (len(frames), len(ids), *shape),
        "TCZYX",
        dtype,
        hints,
        voxel_size=[length(size, unit) for size in sizes[::-1]],
        origin=affines[0, 2::-1, 3] * (micrometres(unit) or 0) if plain else (0, 0, 0),
        # A bare number would be mistaken for an index.
        channels=[
            setup.findtext("name") if name.isdigit() else name
            for setup, name in zip(setups, names, strict=True)
        ],
        files=[path, pixels],
        notes={
            "images were scaled by their voxel size, without their views' registrations": not (
                plain or scaled
            )
        },
    )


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
