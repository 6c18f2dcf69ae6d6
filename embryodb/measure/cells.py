"""What lies around nuclei: the volumes, signal and contacts of whole cells, or else the nearby cytoplasm."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.image import Box, Image
from embryodb.core.lineage import Contacts, Floats, Ints
from embryodb.measure import contacts as neighbours
from embryodb.measure.regions import Regions, by_frame, measure_frames, typical_radius, widened

PACKED = 0.3  # masks that share more of their surface than this outline cells, not nuclei


@dataclass(frozen=True)
class Enclosing:
    """The cell of each nucleus. Where there is none, the label is 0 and the rest is NaN."""

    label: Ints
    volume: Floats
    mean: Floats  # (n, channels)
    contacts: Contacts
    notes: Counter[str]


def are_packed(masks: Image, found: list[Regions]) -> bool:
    """Judged around the most central object of the fullest frame, out to three times its size."""
    frame = int(np.argmax([len(one) for one in found]))
    if not len(one := found[frame]):
        return False
    central = np.linalg.norm(one.position - one.position.mean(axis=0), axis=1).argmin()
    centre = np.rint((one.position[central, ::-1] - masks.offset) / masks.spacing).astype(int)
    margin = np.minimum(6 * typical_radius(masks, [one]) / masks.spacing, 512 if masks.flat else 96) + 1
    around, _ = widened(tuple(slice(at, at + 1) for at in centre.tolist()), masks, margin, margin)
    return neighbours.shared_surface(masks.read(frame, 0, around)) > PACKED


def measure_cells(image: Image, nuclei: Image, cells: Image, found: list[Regions]) -> Enclosing:
    """The cells around the nuclei that were `found` in each frame. The two masks may be the same."""
    frames = range(image.shape[0])

    def faces(frame: int, box: Box) -> neighbours.Tally:
        wide, inner = widened(box, image, np.zeros(3, int), np.full(3, neighbours.GAP + 1))
        return neighbours.count_faces(cells.read(frame, 0, wide), [along.stop for along in inner])

    def overlaps(frame: int, box: Box) -> neighbours.Tally:
        return neighbours.count_overlaps(nuclei.read(frame, 0, box), cells.read(frame, 0, box))

    wholes, labels = found, [own.label for own in found]
    if cells is not nuclei:
        wholes = measure_frames(image, cells, frames, range(image.shape[1]))
        labels = list(map(neighbours.enclosing_cells, by_frame(image, frames, overlaps), labels))
    tables, pairs, areas, first, occupied = [], [], [], 0, 0
    for own, whole, label, blocks in zip(found, wholes, labels, by_frame(image, frames, faces), strict=True):
        index = np.where(label > 0, np.searchsorted(whole.label, label), -1)
        outside = np.full(1 + image.shape[1], np.nan)
        tables.append(np.vstack([np.column_stack([whole.volume, whole.mean]), outside])[index])
        row, by_size = np.full(len(whole) + 1, -1), np.argsort(own.voxels, kind="stable")
        row[index[by_size]] = first + by_size  # of a cell's nuclei, the largest is written last
        touching, area = neighbours.contact_areas(blocks, image.spacing)
        rows = row[np.searchsorted(whole.label, touching)]
        pairs.append(rows[kept := (rows >= 0).all(axis=1)])
        areas.append(area[kept])
        first, occupied = first + len(own), occupied + int((row[:-1] >= 0).sum())
    label, table = np.concatenate(labels), np.concatenate(tables)
    housed = int(np.count_nonzero(label))
    notes = {
        "nuclei lie in no cell": len(label) - housed,
        "nuclei share a cell with a larger one, which takes its contacts": housed - occupied,
        "cells hold no nucleus, and were left out with their contacts": sum(map(len, wholes)) - occupied,
    }
    contacts = Contacts(np.concatenate(pairs), np.concatenate(areas))
    return Enclosing(label, table[:, 0], table[:, 1:], contacts, Counter(notes))


STEPS_IN_REACH = 3  # growth is worked out on a grid about this fine
FRAMES_TO_CHOOSE = 3  # how many frames show where a gene's signal lies


def grown_means(
    image: Image, masks: Image, found: list[Regions], channels: list[int], *, choose: bool
) -> tuple[Floats, np.ndarray]:
    """Means over nuclei that are grown by a typical radius, and for each channel whether to use them.

    If none is to be used, they are NaN in all but a few frames.
    """
    reach = typical_radius(image, found)
    steps = _steps(image.spacing, reach)
    margin = np.ceil(reach / image.spacing).astype(int) + steps

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        before = margin + ([along.start for along in box] - margin) % steps
        wide, inner = widened(box, image, before, margin)
        return grow(masks.read(frame, 0, wide), image.spacing, reach)[inner]

    def means(frames: list[int]) -> dict[int, Floats]:
        measured = measure_frames(image, replace(masks, read=read), frames, channels)
        return {frame: one.mean for frame, one in zip(frames, measured, strict=True)}

    filled = [frame for frame, one in enumerate(found) if len(one)]
    sample = filled[:: -len(filled) // FRAMES_TO_CHOOSE]
    grown = means(sample)
    spread = sum(
        np.nanvar(grown[frame], axis=0) - np.nanvar(found[frame].mean[:, channels], axis=0)
        for frame in sample
    )
    wider = np.greater(spread, 0) | (not choose)
    if wider.any():
        grown |= means([frame for frame in filled if frame not in grown])
    unknown = (np.full((len(one), len(channels)), np.nan) for one in found)
    return np.concatenate([grown.get(frame, blank) for frame, blank in enumerate(unknown)]), wider


def grow(labels: np.ndarray, spacing: Floats, reach: float) -> np.ndarray:
    """Give the background within `reach` of a label to the nearest one."""
    from scipy import ndimage

    steps = _steps(spacing, reach)
    coarse = labels
    for axis, (size, step) in enumerate(zip(labels.shape, steps, strict=True)):
        coarse = coarse.take(np.arange(0, size, step) + step // 2, axis, mode="clip")
    if not coarse.any():
        return labels
    sampling = spacing * steps
    nearest = ndimage.distance_transform_edt(
        coarse == 0, sampling, return_distances=False, return_indices=True
    )
    owner = np.empty_like(coarse)
    rows, columns = np.indices(coarse.shape[1:])
    for plane, (z, y, x) in enumerate(nearest.swapaxes(0, 1)):  # scipy's own distances take much memory
        away = zip((z - plane, y - rows, x - columns), sampling, strict=True)
        squared = sum((voxels * size) ** 2 for voxels, size in away)
        owner[plane] = np.where(squared <= reach**2, coarse[z, y, x], 0)
    for axis in (2, 1, 0):
        owner = owner.repeat(steps[axis], axis)
    return np.where(labels != 0, labels, owner[tuple(map(slice, labels.shape))])


def _steps(spacing: Floats, reach: float) -> Ints:
    """The grid on which `grow` works, in voxels. A block should start on it."""
    return np.rint(reach / STEPS_IN_REACH / spacing).clip(1).astype(int)
