"""What imaging, tracking and fixation make of an embryo: unnamed, moved, corrupted or stained."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints, Texts
from embryodb.core.geometry import smooth_field
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts, Lineage
from embryodb.simulate.individuals import Individual, signal


@dataclass(frozen=True)
class Disguised:
    """A disguised lineage and the truth about each of its rows. From ids, use `lineage.rows_of`."""

    lineage: Lineage
    source: Ints  # the row in the original; -1 for a spurious nucleus
    true_name: Texts  # the original's given name, or None
    matrix: Floats  # 4x4, from the original's space, without warp, drift and turn


def disguise(
    lineage: Lineage,
    seed: int = 0,
    *,
    frame: int | None = None,
    keep_names: bool = False,
    rotate: bool = True,
    scale: float = 1.0,
    shift: float = 1.0,
    mirror: bool = False,
    squash: float = 0.0,
    warp: float = 0.0,
    drift: float = 0.0,
    turn: float = 0.0,
    missing: float = 0.0,
    deep: bool = False,
    spurious: float = 0.0,
    cut: float = 0.0,
    swap: float = 0.0,
) -> Disguised:
    """Strip names, move, shuffle and renumber. Lengths are in units of the embryo's RMS radius.

    Args:
        lineage: The original. Its times, volumes, features and contacts carry over.
        seed: Which disguise.
        frame: Keep only this frame, as frame 0 of a fixed specimen.
        keep_names: Leave the given names on.
        rotate: Turn by a uniformly random rotation.
        scale: Enlarge by this factor.
        shift: Move this far, in a random direction.
        mirror: Reverse z.
        squash: Shorten a random axis by this share.
        warp: Typical length of a smooth deformation.
        drift: Distance moved, steadily, over the movie.
        turn: Degrees turned, steadily, about a random axis over the movie.
        missing: Share of nuclei dropped. Their tracks break.
        deep: Drop mostly those near the centre.
        spurious: False, unlinked nuclei to add among the others, as a share.
        cut: Share of links removed.
        swap: Share of links exchanged with the nearest nucleus's.
    """
    rng = np.random.default_rng([seed, 4])
    rows = np.arange(len(lineage)) if frame is None else lineage.rows_at(frame)
    centre = lineage.position[rows].mean(axis=0)
    distance = np.linalg.norm(lineage.position[rows] - centre, axis=1)
    radius = float(np.sqrt(np.mean(distance**2)))

    axis, heading, course, pivot = Rotation.random(4, rng).apply([1, 0, 0])
    pose = Rotation.random(None, rng).as_matrix()
    linear = scale * (pose if rotate else np.eye(3)) @ (np.eye(3) - squash * np.outer(axis, axis))
    linear[2] *= -1 if mirror else 1
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([linear, centre + shift * radius * heading - linear @ centre])

    safety = rng.gumbel(size=len(rows)) + (6 * distance / radius if deep else 0)
    kept = rows[np.argsort(safety)[round(missing * len(rows)) :]]
    like = np.concatenate([kept, rng.choice(rows, round(spurious * len(rows)))])
    order = rng.permutation(len(like))
    like, real = like[order], order < len(kept)
    new_row = np.full(len(lineage) + 1, -1)  # the last entry answers for -1
    new_row[like[real]] = np.flatnonzero(real)

    frames = lineage.frame[like]
    position = lineage.position[like] - centre
    spacing = 2 * radius / np.cbrt(np.unique(frames, return_counts=True)[1].mean())
    position[~real] = 0.9 * position[~real] + 0.4 * spacing * rng.normal(size=((~real).sum(), 3))
    if warp:
        position += warp * radius * smooth_field(position, radius, rng)
    elapsed = ((lineage.time[like] - lineage.times[0]) / (np.ptp(lineage.times) or 1))[:, None]
    if turn:
        position = Rotation.from_rotvec(elapsed * turn * pivot, degrees=True).apply(position)
    position += centre + elapsed * drift * radius * course

    parent = np.where(real, new_row[lineage.predecessor[like]], -1)
    parent[rng.random(len(like)) < cut] = -1
    if swap:
        _swap_links(parent, frames, position, swap, rng)
    names = np.where(real, lineage.cells.given_name[lineage.cell[like]], np.array(None))
    times = dict(zip(lineage.frames.tolist(), lineage.times.tolist(), strict=True))
    contacts = lineage.contacts
    if contacts:
        whole = (new_row[contacts.rows] >= 0).all(axis=1)
        contacts = Contacts(new_row[contacts.rows[whole]], contacts.area[whole] * scale**2)
    result = build_lineage(
        frame=frames - (frame or 0),
        position=position @ linear.T + matrix[:3, 3],
        parent=parent,
        names=names if keep_names else None,
        frame_times=times if lineage.time_calibrated and frame is None else None,
        space=lineage.space,
        volume=None if lineage.volume is None else lineage.volume[like] * abs(np.linalg.det(linear)),
        features={key: values.take(like) for key, values in lineage.features.items() if key != "name"},
        contacts=contacts,
    )
    return Disguised(result, np.where(real, like, -1)[result.nucleus], names[result.nucleus], matrix)


def _swap_links(parent: Ints, frame: Ints, position: Floats, share: float, rng: np.random.Generator) -> None:
    linked = np.flatnonzero(parent >= 0)
    apart = np.column_stack([position, frame * 10 * np.ptp(position)])[linked]
    chosen = np.flatnonzero(rng.random(len(linked)) < share / 2)
    nearest = KDTree(apart).query(apart[chosen], 2)[1][:, 1]
    for one, other in zip(linked[chosen], linked[nearest % len(linked)], strict=True):
        if frame[one] == frame[other]:
            parent[[one, other]] = parent[[other, one]]


FIXATION: dict[str, Any] = {
    "scale": 0.8,
    "squash": 0.08,
    "warp": 0.04,
    "missing": 0.05,
    "deep": True,
    "spurious": 0.02,
}


@dataclass(frozen=True)
class Fixed(Disguised):
    """One unnamed frame, with a stain for each gene as a feature. `source` is a row of the individual."""

    frame: int  # of the individual
    stage: float  # the species's time
    states: dict[str, NDArray[np.bool_]]  # whether each gene is truly on, by row


def fix(
    individual: Individual,
    time: float,
    seed: int = 0,
    *,
    brightness: float = 1.0,
    noise: float = 0.2,
    **damage: Any,
) -> Fixed:
    """Fix an individual at the frame nearest to `time`, in its own minutes, and stain its genes.

    It shrinks unevenly, loses deep nuclei and gains false ones, as `FIXATION` says. Any option of
    `disguise` overrides that.
    """
    live = individual.lineage
    frame = int(live.frames[np.abs(live.times - time).argmin()])
    cut = disguise(live, seed, frame=frame, **FIXATION | damage)
    rng = np.random.default_rng([seed, 5])
    states = {gene: on[cut.source] & (cut.source >= 0) for gene, on in individual.states.items()}
    stains = {gene: pa.array(signal(on * 1.0, brightness, noise, rng)) for gene, on in states.items()}
    stage = float(individual.stage[cut.source.max()])
    lineage = replace(cut.lineage, features=stains)
    return Fixed(lineage, cut.source, cut.true_name, cut.matrix, frame, stage, states)
