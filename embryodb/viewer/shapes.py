"""The meshes of one frame of a stored specimen: those that were imported, and else those of its masks."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from embryodb.core.image import Image
from embryodb.core.lineage import Lineage
from embryodb.formats.meshes.gltf import Mesh
from embryodb.store.curation import rows_of_source_ids
from embryodb.store.images import stored_levels
from embryodb.store.snapshot import Snapshot
from embryodb.viewer.meshing import label_meshes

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
