"""Open masks as labels on their image's grid."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Box, Image
from embryodb.core.lineage import Lineage
from embryodb.formats import ReadOptions, read_lineage
from embryodb.formats.files import reading
from embryodb.formats.images import Hints, open_image
from embryodb.formats.registry import ctc_table
from embryodb.measure.regions import whole_labels

LARGEST_LABEL = 2**32 - 1
WHITES = (1, 255, 65535)  # the foreground of a binary mask


def open_masks(path: Path, image: Image, until_frame: int | None = None) -> Image:
    """Masks for all of `image` up to a frame, with its calibration. A frame that has no file is empty."""
    if table := ctc_table(path):  # ground truth keeps its masks in TRA
        path = table.parent
    masks = open_image(path, Hints(movie=image.flat, like=(image.shape[0], *image.shape[2:])))
    wanted = image.until(until_frame)
    source = _frames(masks, image, wanted.shape[0])
    if masks.shape[1:] != (1, *image.shape[2:]) or source is None:
        raise EmbryoDBError(
            f"{path} has {masks}, but the image has {image}. "
            "Masks need one channel, and the image's frames and size."
        )
    narrow = masks.dtype.kind in "iu" and masks.dtype.itemsize <= 4
    dtype = masks.dtype if narrow else np.dtype(np.uint32)

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        if frame not in source:
            return np.zeros([along.stop - along.start for along in box], dtype)
        labels = masks.read(source[frame], 0, box)
        with reading(path, "masks"):
            if labels.dtype.kind != "u" and (not narrow or labels.min() < 0):
                labels = whole_labels(labels)
            if not narrow and labels.max() > LARGEST_LABEL:
                raise EmbryoDBError(
                    f"the label {labels.max()} is above {LARGEST_LABEL:,}. Renumber the labels."
                )
        return labels.astype(dtype, copy=False)

    lacking = wanted.shape[0] - len(source.keys() & range(wanted.shape[0]))
    fitted = replace(
        wanted,
        shape=(wanted.shape[0], 1, *image.shape[2:]),
        dtype=dtype,
        read=read,
        channels=("labels",),
        files=masks.files,
        notes=Counter({"frames have no file of masks": lacking}),
    )
    return _components(fitted) if _is_binary(fitted) else fitted


def tracks_beside(path: Path | None, image: Image) -> Lineage | None:
    """The lineage, if the masks are a Cell Tracking Challenge folder with its table."""
    if path is None or ctc_table(Path(path)) is None:
        return None
    last = image.numbers[-1] if image.numbers else image.shape[0] - 1
    return read_lineage(path, ReadOptions(until_frame=last))


def _frames(masks: Image, image: Image, wanted: int) -> dict[int, int] | None:
    """The masks' frame for each of the image's: by the numbers in file names if they agree, else by order."""
    numbers = {number: frame for frame, number in enumerate(image.numbers or range(image.shape[0]))}
    if masks.numbers and numbers.keys() >= set(masks.numbers) and (image.numbers or masks.shape[0] != wanted):
        return {numbers[number]: frame for frame, number in enumerate(masks.numbers)}
    return {frame: frame for frame in range(wanted)} if masks.shape[0] in (wanted, image.shape[0]) else None


def _is_binary(masks: Image) -> bool:
    """Whether all objects have one value. Labels nearly always show a second in the first block read."""
    seen: set[int] = set()
    for frame in reversed(range(masks.shape[0])):
        for box in masks.boxes():
            labels = masks.read(frame, 0, box)
            if top := int(labels.max()):
                seen.add(top)
                alone = len(seen) == 1 and np.count_nonzero(labels) == np.count_nonzero(labels == top)
                if not alone or top not in WHITES:
                    return False
    return bool(seen)


def _components(masks: Image) -> Image:
    from scipy import ndimage

    @lru_cache(maxsize=2)
    def numbered(frame: int) -> np.ndarray:
        return ndimage.label(masks.volume(frame), np.ones((3, 3, 3)), output=np.uint32)[0]

    note = Counter({"frames of binary masks were cut into connected parts": masks.shape[0]})
    return replace(
        masks,
        dtype=np.dtype(np.uint32),
        read=lambda frame, _, box: numbered(frame)[box],
        notes=masks.notes + note,
    )
