"""Microscope images of one frame of any lineage, with their true masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints
from embryodb.core.lineage import Lineage

DARK = 100  # the camera's offset
CELL_REACH = 2.2  # a cell ends at its neighbours, or this many nuclear radii from its centre


@dataclass(frozen=True)
class Rendered:
    """Label `k` is the lineage's row `rows[k - 1]`. A point of the lineage lies at `point - origin`."""

    pixels: np.ndarray  # C, Z, Y, X: the nuclei and then each gene
    channels: tuple[str, ...]
    nuclei: np.ndarray  # Z, Y, X
    cells: np.ndarray
    rows: Ints
    voxel_size: tuple[float, float, float]
    origin: Floats  # x, y, z of the first voxel

    def save(self, stem: Path) -> tuple[Path, Path, Path]:
        """Write a calibrated OME-TIFF and the two label TIFFs, and give their paths."""
        image, nuclei, cells = (
            stem.with_name(stem.name + end) for end in (".ome.tif", "_nuclei.tif", "_cells.tif")
        )
        sizes = {f"PhysicalSize{axis}": size for axis, size in zip("ZYX", self.voxel_size, strict=True)}
        metadata = {"axes": "CZYX", "Channel": {"Name": list(self.channels)}, **sizes}
        tifffile.imwrite(image, self.pixels, photometric="minisblack", metadata=metadata)
        for path, labels in ((nuclei, self.nuclei), (cells, self.cells)):
            tifffile.imwrite(path, labels, photometric="minisblack", metadata={"axes": "ZYX"})
        return image, nuclei, cells


def render(
    lineage: Lineage,
    frame: int | None = None,
    seed: int = 0,
    *,
    genes: Mapping[str, np.ndarray] | None = None,
    cytoplasmic: bool = True,
    voxel_size: tuple[float, float, float] = (2.0, 1.0, 1.0),
    crowding: float = 0.35,
    photons: float = 200.0,
    fading: float = 0.3,
    whole_movie: bool = False,
) -> Rendered:
    """Draw textured ellipsoids, and then blur, dim with depth and add shot noise.

    Args:
        frame: By default the last.
        genes: Each gene's level by row of the lineage, from 0 for off to about 1 for on.
        cytoplasmic: Whether genes show around the nucleus, as in situ stains do, or within it.
        voxel_size: As Z, Y, X.
        crowding: A nucleus's radius, over the distance to its nearest neighbours. From 0.5 they touch.
        photons: The brightness of a typical nucleus.
        fading: The share of the light that the deepest plane loses.
        whole_movie: Give every frame of the lineage the same field of view.
    """
    rng = np.random.default_rng([seed, 11])
    rows = lineage.rows_at(int(lineage.frame.max()) if frame is None else frame)
    points, size = lineage.position[rows, ::-1], np.array(voxel_size)
    near = KDTree(points).query(points, range(2, 5))[0]
    radius = crowding * np.where(np.isfinite(near), near, np.minimum(near[:, :1], 20 * size[0])).mean(axis=1)
    radius = np.minimum(radius, 2 * np.median(radius))
    corner = (points - CELL_REACH * radius[:, None]).min(axis=0) - size
    far = (points + CELL_REACH * radius[:, None]).max(axis=0)
    if whole_movie:
        low, high = lineage.position.min(axis=0)[::-1], lineage.position.max(axis=0)[::-1]
        corner, far = low - 0.1 * (high - low).max(), high + 0.1 * (high - low).max()
    shape = np.ceil((far - corner) / size).astype(int) + 2
    nuclei, cells = _masks((points - corner) / size, radius, size, tuple(shape), rng)

    texture = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 0.25 * np.median(radius) / size)
    stain = np.append(0, rng.lognormal(0, 0.2, len(rows)))[nuclei] * np.exp(0.2 * texture / texture.std())
    where = np.where(nuclei == 0, cells, 0) if cytoplasmic else nuclei
    signals = [stain, *(np.append(0, np.maximum(level[rows], 0))[where] for level in (genes or {}).values())]
    light = photons * np.linspace(1, 1 - fading, shape[0])[:, None, None]
    pixels = [
        DARK + rng.poisson(light * ndimage.gaussian_filter(signal + 0.05 * (cells > 0), 0.6) + 2)
        for signal in signals
    ]
    return Rendered(
        np.array(pixels, np.uint16), ("DAPI", *(genes or {})), nuclei, cells, rows, voxel_size, corner[::-1]
    )


def _masks(
    centres: Floats, radii: Floats, size: Floats, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A voxel goes to the cell that is nearest, in units of each one's ellipsoid."""
    nearest = np.full(shape, CELL_REACH**2)
    cells = np.zeros(shape, np.uint16 if len(centres) < 2**16 else np.uint32)
    turns = Rotation.from_quat(rng.normal(size=(len(centres), 4))).as_matrix()
    stretches = turns / (radii[:, None, None] * rng.uniform(0.85, 1.15, (len(centres), 1, 3)))
    reach = 1.15 * CELL_REACH * radii[:, None] / size
    lows, highs = (
        np.maximum(centres - reach, 0).astype(int),
        np.minimum(centres + reach + 1, shape).astype(int),
    )
    forms = stretches @ stretches.mT * np.outer(size, size)  # of the squared distance, in voxels
    for label, (centre, low, high, q) in enumerate(zip(centres, lows, highs, forms, strict=True), 1):
        z, y, x = map(np.arange, low - centre, high - centre - 0.5)
        z, y, box = z[:, None, None], y[:, None], tuple(map(slice, low, high))
        squared = q[0, 0] * z * z + (2 * q[0, 1] * z + q[1, 1] * y) * y
        squared = squared + (2 * (q[0, 2] * z + q[1, 2] * y) + q[2, 2] * x) * x
        cells[box][squared < nearest[box]] = label
        np.minimum(nearest[box], squared, out=nearest[box])
    return np.where(nearest <= 1, cells, 0), cells
