"""What masks of whole cells add to nuclei: the cell around each, its volume, its signal and its contacts."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from embryodb.core.image import Box, Image
from embryodb.core.lineage import Contacts, Floats, Ints
from embryodb.measure import contacts as neighbours
from embryodb.measure.blockwise import by_frame, measure_frames, typical_radius, widened
from embryodb.measure.regions import Regions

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
