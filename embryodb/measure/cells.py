"""What lies around nuclei: whole cells with their volumes, signal and contacts, or else the nearby cytoplasm."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Floats, Ints, sums_by_key
from embryodb.core.geometry import even_directions
from embryodb.core.image import Box, Image
from embryodb.core.lineage import Contacts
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
    return shared_surface(masks.read(frame, 0, around)) > PACKED


def measure_cells(image: Image, nuclei: Image, cells: Image, found: list[Regions]) -> Enclosing:
    """The cells around the nuclei that were `found` in each frame. The two masks may be the same."""
    frames = range(image.shape[0])

    def faces(frame: int, box: Box) -> Tally:
        wide, inner = widened(box, image, np.zeros(3, int), np.full(3, GAP + 1))
        return count_faces(cells.read(frame, 0, wide), [along.stop for along in inner])

    def overlaps(frame: int, box: Box) -> Tally:
        return count_overlaps(nuclei.read(frame, 0, box), cells.read(frame, 0, box))

    wholes, labels = found, [own.label for own in found]
    if cells is not nuclei:
        wholes = measure_frames(image, cells, frames, range(image.shape[1]))
        labels = list(map(enclosing_cells, by_frame(image, frames, overlaps), labels))
    tables, pairs, areas, first, occupied = [], [], [], 0, 0
    for own, whole, label, blocks in zip(found, wholes, labels, by_frame(image, frames, faces), strict=True):
        index = np.where(label > 0, np.searchsorted(whole.label, label), -1)
        outside = np.full(1 + image.shape[1], np.nan)
        tables.append(np.vstack([np.column_stack([whole.volume, whole.mean]), outside])[index])
        row, by_size = np.full(len(whole) + 1, -1), np.argsort(own.voxels, kind="stable")
        row[index[by_size]] = first + by_size  # of a cell's nuclei, the largest is written last
        touching, area = contact_areas(blocks, image.spacing)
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


# Pairs of labels, packed into one number each, and a row of counts for each.
Tally = tuple[np.ndarray, Floats]

GAP = 1  # cells touch across this many voxels of background, the line that a watershed leaves

# The estimate of `query/sql/_voronoi_faces.sql`. A test holds the two together.
RAYS, HULL_PLANES, CANDIDATES = 512, 64, 24
MARGIN = 0.35  # spacings from the hull of the nuclei to the embryo's surface
COEFFICIENTS = (1.61, 2.49, -3.27, 1.98)  # of 1, a face's width, the log of the distance, and sisterhood
BLOCK = 128  # nuclei at a time


def count_faces(cells: np.ndarray, inner: Sequence[int]) -> Tally:
    """The faces along Z, Y and X between each two labels.

    Only faces that start in the first `inner` voxels count, so blocks that overlap by `GAP + 1` add up.
    """
    tallies: list[Tally] = []
    for axis, own in enumerate(inner):
        along = np.moveaxis(
            cells[tuple(slice(None if at == axis else size) for at, size in enumerate(inner))], axis, 0
        )
        for step in (1, 1 + GAP):
            first, second = along[:-step][:own], along[step:][:own]
            meet = (first != second) & (first != 0) & (second != 0)
            if step > 1:
                meet &= along[1:-1][:own] == 0
            a, b = first[meet], second[meet]
            pairs, counts = np.unique(_packed(np.minimum(a, b), np.maximum(a, b)), return_counts=True)
            tallies.append((pairs, counts[:, None] * np.eye(3)[axis]))
    return _added(tallies)


def contact_areas(blocks: Iterable[Tally], spacing: Floats) -> tuple[Ints, Floats]:
    """The pairs of labels that touch, and their areas.

    The faces along an axis are the contact's shadow along it, and a plane's area is the length of the
    vector of its three shadows. Adding the faces up would make an oblique contact up to 73% too large.
    """
    pairs, faces = _added(blocks)
    return _unpacked(pairs), np.linalg.norm(faces * spacing.prod() / spacing, axis=1)


def count_overlaps(nuclei: np.ndarray, cells: np.ndarray) -> Tally:
    """The voxels that each nucleus has in each cell."""
    inside = (nuclei != 0) & (cells != 0)
    pairs, counts = np.unique(_packed(nuclei[inside], cells[inside]), return_counts=True)
    return pairs, counts[:, None].astype(float)


def enclosing_cells(blocks: Iterable[Tally], nuclei: Ints) -> Ints:
    """For each of these ascending labels, the cell that holds most of it, or 0."""
    pairs, counts = _added(blocks)
    nucleus, cell = _unpacked(pairs[np.argsort(-counts[:, 0], kind="stable")]).T
    found, first = np.unique(nucleus, return_index=True)
    cells = np.zeros(len(nuclei), np.int64)
    cells[np.searchsorted(nuclei, found)] = cell[first]
    return cells


def shared_surface(labels: np.ndarray) -> float:
    """The share of the labels' surfaces that lies against other labels."""
    shared = 2 * count_faces(labels, labels.shape)[1].sum()
    inside = labels != 0
    bare = sum(np.count_nonzero(np.diff(inside, axis=axis)) for axis in range(3))
    return float(shared / max(shared + bare, 1))


def _packed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first.astype(np.uint64) << np.uint64(32) | second.astype(np.uint64)


def _unpacked(pairs: np.ndarray) -> Ints:
    return np.column_stack(np.divmod(pairs, np.uint64(2**32))).astype(np.int64)


def _added(tallies: Iterable[Tally]) -> Tally:
    return sums_by_key(*map(np.concatenate, zip(*tallies, strict=True)))


def estimate_contacts(position: Floats, mother: Ints) -> Contacts:
    """The ordered pairs of one frame's nuclei whose cells probably touch, from the faces of their Voronoi cells."""
    apart, other = scipy.spatial.KDTree(position).query(
        position, range(2, min(CANDIDATES + 1, len(position)) + 1)
    )
    apart, count = np.where(apart > 0, apart, np.inf), other.shape[1]
    spacing = np.ma.masked_invalid(np.sort(apart)[:, :3]).mean(axis=1, keepdims=True).filled(1)
    rays, normals = even_directions(RAYS).astype(np.float32), even_directions(HULL_PLANES)
    height = position @ normals.T
    # A ray u meets the plane w at the length 1 / (u . w). Bisectors and the hull compete to be the nearest.
    planes = np.concatenate(
        [
            (position[other] - position[:, None]) * (2 / apart**2)[..., None],
            normals / (height.max(axis=0) - height + MARGIN * spacing)[..., None],
        ],
        axis=1,
    ).astype(np.float32)
    cubes = np.zeros(planes.shape[:2])
    for start in range(0, len(position), BLOCK):
        nearness = rays @ planes[start : start + BLOCK].mT
        hit = nearness.argmax(axis=2)
        length = 1 / np.take_along_axis(nearness, hit[..., None], 2)[..., 0]
        np.add.at(cubes, (np.arange(start, start + len(hit))[:, None], hit), length.astype(float) ** 3)
    area = cubes[:, :count] * 2 / apart * 4 * np.pi / RAYS
    sisters = (mother[other] == mother[:, None]) & (mother[other] >= 0)
    terms = (1, np.sqrt(area) / spacing, np.log(apart / spacing), sisters)
    touch = (area > 0) & (sum(weight * term for weight, term in zip(COEFFICIENTS, terms, strict=True)) > 0)
    return Contacts(np.column_stack([np.nonzero(touch)[0], other[touch]]), area[touch])
