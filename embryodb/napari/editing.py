"""A copy of a specimen's masks that can be painted, and its way back into the atlas."""

import tempfile
from pathlib import Path

import numpy as np
import tifffile

import embryodb
from embryodb.atlas import Atlas
from embryodb.commands.open_image import open_image
from embryodb.core.errors import EmbryoDBError
from embryodb.napari.layers import Axes, Layer
from embryodb.store.images import stored_image, stored_levels
from embryodb.store.specimens import read_lineage, read_specimen

MOST_VOXELS = 2**28  # of all frames together, which are held in memory


def owner(atlas: Atlas, specimen: str) -> dict[str, object]:
    """The metadata by which the layer of a specimen's edits is known."""
    return {"edits": (atlas.snapshot.root, specimen)}


def editable_masks(atlas: Atlas, specimen: str) -> Layer:
    """The masks of the nuclei, or an empty layer if there are none yet."""
    snapshot = atlas.snapshot
    image = stored_image(snapshot, specimen)
    shape = (image.shape[0], *image.shape[2:])
    if np.prod(shape) > MOST_VOXELS:
        raise EmbryoDBError(
            f"{specimen} has over {MOST_VOXELS:,} voxels, too many to edit here. Use `export --format labels`, "
            "correct the file, and give it to `add-labels`."
        )
    labels = np.zeros(shape, np.uint32)
    if stored_levels(snapshot, specimen, "nuclei"):
        labels[:] = open_image(atlas, specimen, "nuclei").data[:, 0]
    axes = Axes(read_specimen(snapshot, specimen), read_lineage(snapshot, specimen))
    options = axes.place("edited masks", image.spacing, image.offset) | {"metadata": owner(atlas, specimen)}
    return labels[0] if axes.skipped else labels, options, "labels"


def save_masks(atlas: Atlas, specimen: str, labels: np.ndarray, replace: bool) -> object:
    """Make these the specimen's nuclei. Its links and given names are lost, and so need `replace`."""
    lineage = read_lineage(atlas.snapshot, specimen)
    if not replace and ((lineage.predecessor >= 0).any() or lineage.cells.given_name.any()):
        raise EmbryoDBError(
            f"{specimen} has tracks or names, which new masks discard unless they were curated. "
            'Tick "Replace" to go on, and track it again afterwards.'
        )
    with tempfile.TemporaryDirectory() as folder:
        path, axes = Path(folder, "napari.tif"), "TZYX"[-labels.ndim :]
        tifffile.imwrite(path, labels, photometric="minisblack", metadata={"axes": axes})
        return embryodb.add_labels(atlas, specimen, path, replace=True)
