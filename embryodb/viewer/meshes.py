"""The shapes that are drawn for nuclei: meshes of their masks, or spheres."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc
from scipy import ndimage
from scipy.spatial import ConvexHull
from skimage.measure import marching_cubes

from embryodb.core import neighbours
from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import even_directions, radius_of
from embryodb.core.image import Image
from embryodb.core.lineage import Lineage
from embryodb.formats.gltf import Mesh
from embryodb.store.curation import rows_of_source_ids
from embryodb.store.images import stored_levels
from embryodb.store.snapshot import Snapshot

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
    """A unit sphere's vertices and outward triangles."""
    vertices = even_directions(count)
    faces = ConvexHull(vertices).simplices
    return vertices, np.where(np.linalg.det(vertices[faces])[:, None] > 0, faces, faces[:, ::-1])


MASK_VOXELS = 2**26  # the most of a frame that is meshed; a larger one is read from a coarser level


def level_within(levels: Sequence[Image], voxels: int) -> Image:
    """The finest level with at most so many voxels in a frame, or else the coarsest."""
    return next((level for level in levels if np.prod(level.shape[2:]) <= voxels), levels[-1])


def frame_meshes(
    snapshot: Snapshot,
    specimen: str,
    lineage: Lineage,
    frame: int,
    vertices: int,
    of: str = "nuclei",
) -> tuple[dict[int, Mesh], list[Mesh]]:
    """Meshes by the row of their nucleus, which not every row has, and imported ones that belong to no nucleus.

    Args:
        vertices: About how many the meshes of masks may have in all.
        of: `nuclei`, or whole `cells`.
    """
    meshes, scenery = _of_masks(snapshot, specimen, lineage, frame, vertices, of), []
    if snapshot.parts("meshes", specimen, name=str(frame)):
        table = snapshot.read("meshes", specimen, name=str(frame))
        rows = rows_of_source_ids(lineage, table["source_id"])
        for row, entry in zip(rows, table.to_pylist(), strict=True):
            points, faces = (np.reshape(entry[column], (-1, 3)) for column in ("vertices", "faces"))
            mesh = Mesh(entry["name"], points, faces, entry["colour"])
            if row < 0 or lineage.frame[row] != frame:
                scenery.append(mesh)
            elif of == "nuclei":
                meshes[int(row)] = mesh
    return meshes, scenery


def _of_masks(
    snapshot: Snapshot, specimen: str, lineage: Lineage, frame: int, vertices: int, of: str
) -> dict[int, Mesh]:
    nuclei, cells = (stored_levels(snapshot, specimen, name) for name in ("nuclei", "cells"))
    levels, rows = cells if of == "cells" else nuclei or cells, lineage.rows_at(frame)
    if not levels or lineage.label is None or not len(rows):
        return {}
    labels = lineage.label[rows]
    if levels is cells and nuclei:
        features = snapshot.read("features", specimen)
        at = pc.index_in(lineage.nucleus[rows], features["nucleus"].combine_chunks())
        labels = features["cell_label"].take(at).fill_null(0).to_numpy()
    masks, row_of = level_within(levels, MASK_VOXELS), dict(zip(labels.tolist(), rows.tolist(), strict=True))
    steps = float(np.clip(np.sqrt(vertices / len(rows) / 4), 5, 24))
    return {
        row_of[label]: Mesh("", points + masks.offset[::-1], faces)
        for label, points, faces in label_meshes(masks.volume(frame), masks.spacing, steps)
        if label in row_of
    }


CROWDING = 0.39  # a radius over the spacing


def drawn_radii(lineage: Lineage, rows: Ints) -> Floats:
    """For the rows of one frame: the radius of each volume, or else the median of those.

    Where none has a volume, it is one at which neighbours nearly touch.
    """
    if lineage.volume is not None and (known := lineage.volume[rows] > 0).any():
        radius = radius_of(lineage.volume[rows], lineage.is_flat)
        return np.where(known, radius, np.median(radius[known]))
    points = np.unique(lineage.position[rows], axis=0)
    if len(points) > 1:
        gap = neighbours.spacing(points)
    else:
        gap = np.ptp(lineage.position[:: len(lineage) // 1000 + 1], axis=0).max() / 4 if len(rows) else 0
    return np.full(len(rows), CROWDING * gap or 1.0)
