"""Smooth triangle meshes of the objects in a label image, and of spheres."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull
from skimage.measure import marching_cubes

from embryodb.core.lineage import Floats, Ints

ROUND = 7  # steps across an object that make it look round; more are used only if its voxels have the detail
BLUR = 0.6  # in steps of the coarser of the image's grid and the mesh's


def label_meshes(labels: Ints, spacing: Floats, steps: float) -> Iterator[tuple[int, Floats, Ints]]:
    """Each label with its vertices, as x, y, z from the first voxel's centre, and its outward triangles.

    Args:
        labels: As Z, Y, X. An object of a flat image becomes a thin slab.
        spacing: As Z, Y, X.
        steps: Of the mesh across an object, at most. A mesh has about four times their square in vertices.
    """
    values = np.union1d(labels[labels > 0], np.zeros(1, labels.dtype))
    if values[-1] > labels.size:  # `find_objects` makes a list as long as the greatest label
        labels, numbers = np.searchsorted(values, labels), values
    else:
        numbers = np.arange(int(values[-1]) + 1)
    flat = len(labels) == 1
    for index, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            vertices, faces = _surface(labels[box] == index, spacing, steps, flat)
            corner = np.array([side.start for side in box]) * spacing
            yield int(numbers[index]), (vertices + corner)[:, ::-1], faces


def _surface(mask: np.ndarray, spacing: Floats, steps: float, flat: bool) -> tuple[Floats, Ints]:
    sides = (mask.shape * spacing)[int(flat) :]
    across = np.prod(sides) ** (1 / len(sides))
    step = max(across / steps, min(across / ROUND, spacing[int(flat) :].min()))
    spacing = np.array([step if flat else spacing[0], *spacing[1:]])
    stride = step / spacing
    blur = BLUR * np.maximum(stride, 1)
    margin = np.ceil(2 * blur).astype(int)
    field = ndimage.gaussian_filter(np.pad(mask, margin[:, None]).astype(np.float32), blur, mode="constant")
    shape = ((np.array(field.shape) - 1) / stride).astype(int) + 1
    field = np.pad(ndimage.affine_transform(field, stride, output_shape=tuple(shape), order=1), 1)
    # Blurring shrinks an object, so take the level that encloses its volume.
    inside = int(np.clip(mask.sum() / np.prod(stride), 1, np.count_nonzero(field)))
    level = 0.999 * np.partition(field, -inside, axis=None)[-inside]
    vertices, faces, _, _ = marching_cubes(field, level)
    return (vertices - 1) * step - margin * spacing, faces


def sphere(count: int = 200) -> tuple[Floats, Ints]:
    """A unit sphere with its vertices on a Fibonacci spiral."""
    height = 1 - (2 * np.arange(count) + 1) / count
    ring = np.sqrt(1 - height**2) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * np.arange(count))
    vertices = np.column_stack([ring.real, ring.imag, height])
    faces = ConvexHull(vertices).simplices
    return vertices, np.where(np.linalg.det(vertices[faces])[:, None] > 0, faces, faces[:, ::-1])
