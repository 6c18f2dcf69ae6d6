"""The result of pooling, live or fixed: a canonical embryo, and how each specimen maps onto it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import means, sums
from embryodb.core.correspondence import Correspondence, Matches
from embryodb.core.geometry import squares
from embryodb.core.lineage import Contacts, Floats, Ints, Lineage

CELL_VOLUME = "cell_volume"  # the feature that holds whole cells' volumes, where `volume` is the nuclei's


@dataclass(frozen=True)
class Sighting:
    """What one specimen shows of the canonical nuclei, in canonical space."""

    rows: Ints  # of the canonical lineage, each once
    position: Floats
    volumes: Floats | None  # (rows, 2): of the nucleus and of the cell; NaN where unknown
    contacts: Contacts | None  # by canonical row


@dataclass(frozen=True)
class Member(Correspondence):
    """A specimen that fits, and what it says of each canonical cell. Times are canonical."""

    sighting: Sighting
    has: np.ndarray
    could_show: np.ndarray  # whether to lack the cell is evidence
    birth: Floats  # NaN where the division is not seen
    division: Floats
    lifetime: Floats  # (2, cells): from its birth or first sight to its division or last
    whole: tuple[float, float]  # the times for which it shows the whole embryo


@dataclass(frozen=True)
class Pooled:
    lineage: Lineage
    covariance: Floats  # (nuclei, 3, 3); NaN with fewer than two embryos
    n_embryos: Ints  # of each nucleus
    members: dict[str, Member]  # those averaged
    compared: dict[str, Member]  # those only matched
    refused: dict[str, str]  # with the reason
    temperature_c: float | None = None
    start_time: float | None = None


def sighting_of(
    lineage: Lineage,
    source: Ints,
    rows: Ints,
    position: Floats,
    scale: float,
    contacts: Contacts | None = None,
) -> Sighting:
    """The canonical `rows`, as a specimen's rows `source` show them. `contacts` are still to be scaled."""
    whole = lineage.features.get(CELL_VOLUME)
    sizes = [
        lineage.volume,
        None if whole is None else whole.cast(pa.float64()).to_numpy(zero_copy_only=False),
    ]
    volumes = None
    if any(size is not None for size in sizes):
        columns = [np.full(len(rows), np.nan) if size is None else size[source] for size in sizes]
        volumes = (np.column_stack(columns) * scale**3).astype(np.float32)
    scaled = contacts and Contacts(contacts.rows, contacts.area * scale**2)
    return Sighting(rows.astype(np.int32), position.astype(np.float32), volumes, scaled)


def averaged(skeleton: Lineage, sightings: Sequence[Sighting]) -> tuple[Lineage, Floats, Ints]:
    """A lineage with its embryos' mean positions, volumes and contacts; the covariance; the embryos counted."""
    count = len(skeleton)
    seen, first, second = np.zeros(count, int), np.zeros((count, 3)), np.zeros((count, 3, 3))
    sizes, sized = np.zeros((2, count, 2))
    for one in sightings:
        offset = one.position - skeleton.position[one.rows]
        seen[one.rows] += 1
        first[one.rows] += offset
        second[one.rows] += offset[:, :, None] * offset[:, None]
        if one.volumes is not None:
            sizes[one.rows] += np.nan_to_num(one.volumes)
            sized[one.rows] += np.isfinite(one.volumes)
    offset = first / np.maximum(seen, 1)[:, None]
    freedom = np.where(seen > 1, seen - 1, np.nan)[:, None, None]
    covariance = (second - first[:, :, None] * offset[:, None]) / freedom
    covariance[:, range(3), range(3)] = covariance[:, range(3), range(3)].clip(0)
    nuclear, whole = (sizes / np.where(sized > 0, sized, np.nan)).T
    lineage = replace(
        skeleton,
        position=skeleton.position + offset,
        volume=nuclear if sized[:, 0].any() else None,
        features={CELL_VOLUME: pa.array(whole, from_pandas=True)} if sized[:, 1].any() else {},
        contacts=_usual_contacts(count, [one.contacts for one in sightings if one.contacts]),
    )
    return lineage, covariance, seen


def _usual_contacts(count: int, each: Sequence[Contacts]) -> Contacts | None:
    """The contacts of at least half of the embryos that show both cells touching something."""
    if not each:
        return None
    keys, areas = [], []
    for one in each:  # after a missed division two of an embryo's contacts may be one here
        key, first = np.unique(np.sort(one.rows, axis=1) @ [count, 1], return_index=True)
        keys.append(key)
        areas.append(one.area[first])
    pairs, pair, votes = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    rows = np.column_stack(np.divmod(pairs, count))
    voters = sum((np.bincount(one.rows.ravel(), minlength=count) > 0)[rows].all(axis=1) * 1 for one in each)
    usual = (2 * votes >= voters) & (rows[:, 0] != rows[:, 1])
    return Contacts(rows[usual], means(pair, np.concatenate(areas), len(pairs))[usual])


def displacement(pooled: Pooled, member: Member) -> Floats:
    """For each canonical cell, the mean squared distance of a specimen's cell from it; NaN if not seen."""
    seen, lineage = member.sighting, pooled.lineage
    return means(
        lineage.cell[seen.rows], squares(seen.position - lineage.position[seen.rows]), len(lineage.cells)
    )


def tally(lineage: Lineage, rows: Ints, targets: Ints, probability: Floats) -> Matches:
    """Matches of cells from those of nuclei: a cell's probability is the mean over its nuclei."""
    width = targets.max(initial=0) + 1
    known = targets >= 0
    keys, key = np.unique(lineage.cell[rows[known]] * width + targets[known], return_inverse=True)
    cell, target = np.divmod(keys, width)
    mean = sums(key, probability[known], len(keys)) / np.diff(lineage.cells.start)[cell]
    order = np.lexsort((-mean, cell))
    order = order[(mean[order] >= 0.01) | (np.diff(cell[order], prepend=-1) != 0)]
    return Matches(cell[order], target[order], np.minimum(mean[order], 1))
