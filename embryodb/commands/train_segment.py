"""Train a segmentation model on the masks of an atlas, of a folder, or in arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tifffile
from numpy.typing import ArrayLike

from embryodb.atlas import AtlasLike, open
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.files import new_output
from embryodb.core.image import Image
from embryodb.core.options import require_torch, several
from embryodb.core.report import Report
from embryodb.core.text import counted
from embryodb.formats.files import reading
from embryodb.formats.images import Hints, is_image, open_image
from embryodb.formats.images.masks import open_masks
from embryodb.measure.channels import find_channel
from embryodb.segmentation.examples import Annotated, around_axes, one_layer
from embryodb.segmentation.model import STEPS, Head
from embryodb.segmentation.tiles import as_volume
from embryodb.store.images import attributes_of, image_key, open_labels, stored_image, stored_levels
from embryodb.store.snapshot import Snapshot

if TYPE_CHECKING:
    from embryodb.segmentation.training import Progress, Trained

MOST_VOXELS = 2**30  # of all images together, which are held in memory
MASK_ENDS = ("_masks", "_mask", "_labels", "_label")


@dataclass(frozen=True)
class TrainedSegmenter(Report):
    out: Path
    images: int
    accuracy: float | None

    def __str__(self) -> str:
        wrote = f"Wrote {self.out}, from {counted(self.images, 'image')}."
        if self.accuracy is None:
            return f"{wrote} There were too few objects to hold any out for validation."
        return f"{wrote} Accuracy at IoU 0.5 is {self.accuracy:.3f} on the part that was held out."


def train_segment(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    out: Path,
    head: Head | None = None,
    steps: int = STEPS,
    start: Path | None = None,
    scratch: bool = False,
    channel: str | Sequence[str] = (),
    cells: bool = False,
    axis_width: float | None = None,
    slices: bool = False,
    seed: int = 0,
) -> TrainedSegmenter:
    """Train a model for `segment --model` on your own masks.

    If it is interrupted, the same command carries on from a checkpoint beside the model.

    Args:
        atlas: An atlas, or a folder that holds images/ and masks/ with files of the same names.
        specimens: Whose masks to learn from. By default all that were imported.
        out: A new file for the model, in the safetensors format.
        head: What the network predicts: offsets to each object's centre, classes of pixels, or features.
            By default that of --start; else `three-class` for rods, and `spatial` for rounder objects.
        steps: How many batches of crops to learn from.
        start: A model to fine-tune. By default the bundled one.
        scratch: Start from random weights.
        channel: What the model sees, by name or index from 0. By default the nuclei's channel of a
            specimen, and all channels of a file.
        cells: Learn from the specimens' masks of cells.
        axis_width: The masks are medial axes, of objects this wide, in micrometres or else pixels.
        slices: Train a 2D model on the planes of volumes, along all three axes.
        seed: Of the held-out part, the first weights and the crops.
    """
    require_torch("Training")
    names, channel = several(specimens), several(channel)
    if axis_width is not None and not 0 < axis_width < np.inf:
        raise EmbryoDBError(f"--axis-width {axis_width} is no width. Give a positive one.")
    folder = Path(atlas).expanduser() if isinstance(atlas, str | Path) else None
    snapshot = None if folder and (folder / "masks").is_dir() else open(atlas).snapshot
    if snapshot is None and (names or cells):
        raise EmbryoDBError(
            f"{folder} is a folder of images, which has no specimens or --cells. Leave them out."
        )
    out, images, voxels = Path(out).expanduser().absolute(), [], 0
    with new_output(out, snapshot.root if snapshot else None) as staged:
        source = (
            _of_atlas(snapshot, names, channel, cells) if snapshot else _of_folder(Path(str(folder)), channel)
        )
        for one in source:
            if (voxels := voxels + one.pixels.size) > MOST_VOXELS:
                raise EmbryoDBError(
                    f"{atlas} has over {MOST_VOXELS:,} voxels to learn from. Give fewer images."
                )
            images.append(
                replace(one, labels=around_axes(one.labels, axis_width, one.voxel_size))
                if axis_width
                else one
            )
        if not images:
            raise EmbryoDBError(f"{atlas} has no masks to learn from. Give some with `embryodb add-labels`.")
        from embryodb.segmentation.training import train

        trained = train(images, head, steps, start, scratch, slices, seed, out)
        staged.write_bytes(trained.model.to_bytes())
    return TrainedSegmenter(out, len(images), trained.accuracy)


def learn_segmentation(
    images: Sequence[ArrayLike],
    labels: Sequence[ArrayLike],
    *,
    channel_axis: int | None = None,
    head: Head | None = None,
    steps: int = STEPS,
    start: Path | None = None,
    scratch: bool = False,
    slices: bool = False,
    seed: int = 0,
    on_progress: "Callable[[Progress], object] | None" = None,
) -> "Trained":
    """Train on arrays. The options are those of `train segment`; save `.model.to_bytes()` for `segment`.

    Args:
        images: Each as Y, X or Z, Y, X.
        labels: Of the same shapes, or with layers on a first axis where masks overlap.
        channel_axis: Where the images' channels are, if they have several.
        on_progress: Called after each step. An exception from it ends the training.
    """
    require_torch("Training")
    from embryodb.segmentation.training import train

    annotated = []
    for at, (image, masks) in enumerate(zip(images, map(np.asarray, labels), strict=True)):
        pixels = as_volume(image, channel_axis)
        shape = pixels.shape[1 + (pixels.shape[1] == 1) :]
        if masks.shape[-len(shape) :] != shape:
            raise EmbryoDBError(f"Image {at} has the shape {shape}, but its labels {masks.shape}.")
        annotated.append(Annotated(pixels, one_layer(masks.reshape(-1, *pixels.shape[1:]))))
    return train(annotated, head, steps, start, scratch, slices, seed, on_progress=on_progress)


def _of_atlas(
    snapshot: Snapshot, specimens: Sequence[str], channel: Sequence[str], cells: bool
) -> Iterator[Annotated]:
    """The frames that have masks."""
    for name in specimens or [name for name in snapshot.specimens if image_key(name) in snapshot.by_key]:
        image, said = stored_image(snapshot, name), attributes_of(snapshot, name)
        masks = (
            next(iter(stored_levels(snapshot, name, "cells")), None) if cells else open_labels(snapshot, name)
        )
        if specimens and masks is None:
            raise EmbryoDBError(f"{name} has no masks to learn from. Give some with `embryodb add-labels`.")
        if masks and (specimens or cells or "oversegmented" not in said):
            for frame in range(image.shape[0]):
                if (labels := masks.volume(frame)).any():
                    yield _annotated(image, frame, channel or [str(said["nuclei_channel"])], labels[None])


def _of_folder(folder: Path, channel: Sequence[str]) -> Iterator[Annotated]:
    images, masks = (
        {_stem(file): file for file in sorted((folder / part).glob("[!.]*")) if is_image(file)}
        for part in ("images", "masks")
    )
    if not images or images.keys() != masks.keys():
        odd = listing(sorted(images.keys() ^ masks.keys())) or "any image"
        raise EmbryoDBError(
            f"{folder}: images/ and masks/ need files of the same names, but not both have {odd}."
        )
    for stem, file in images.items():
        with reading(masks[stem], "masks"), tifffile.TiffFile(masks[stem]) as tiff:
            stated = [size for size in tiff.series[0].shape if size > 1]
        image = open_image(file, Hints(channels=bool(channel) or len(stated) == 2))
        shape = (image.shape[0], *image.shape[2:])
        frames: Iterable[np.ndarray]
        if stated[1:] == [size for size in shape if size > 1]:  # layers of masks that overlap
            with reading(masks[stem], "masks"):
                frames = tifffile.imread(masks[stem]).reshape(-1, *shape).swapaxes(0, 1)
        else:
            frames = (open_masks(masks[stem], image).volume(frame)[None] for frame in range(shape[0]))
        for frame, layers in enumerate(frames):
            with reading(masks[stem], "masks"):
                yield _annotated(image, frame, channel, layers)


def _stem(file: Path) -> str:
    stem = file.stem.lower().removesuffix(".ome")
    return next((stem.removesuffix(end) for end in MASK_ENDS if stem.endswith(end)), stem)


def _annotated(image: Image, frame: int, channel: Sequence[str], layers: np.ndarray) -> Annotated:
    channels = [find_channel(image.channels, str(one), "--channel") for one in channel] or range(
        image.shape[1]
    )
    size = tuple(image.spacing.tolist()) if image.calibrated else None
    return Annotated(np.stack([image.volume(frame, at) for at in channels]), one_layer(layers), size)
