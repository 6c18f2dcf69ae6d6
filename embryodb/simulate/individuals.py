"""Live embryos of a species, each with its own timing, shape and movie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import radius_of, smooth_field
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.simulate.species import Gene, Species

NUCLEAR_SHARE = 0.1  # of a cell's volume
RISE_MINUTES = 5.0  # of a reporter, after its gene comes on


@dataclass(frozen=True)
class Individual:
    """A tracked, named embryo, and the truth about each of its rows."""

    lineage: Lineage  # each gene's reporter is a feature
    cell: Ints  # in the species
    stage: Floats  # the species's time
    states: dict[str, NDArray[np.bool_]]  # whether each gene is on


def make_individual(
    species: Species,
    seed: int = 0,
    *,
    frame_minutes: float = 5.0,
    speed: float = 1.0,
    start: float = 0.0,
    end: float = 1.0,
    time_jitter: float = 0.03,
    place_jitter: float = 0.3,
    genes: Sequence[Gene] = (),
    noise: float = 0.2,
) -> Individual:
    """Film one embryo, in the species's own pose. Its time counts from its first frame, which is 0.

    Args:
        species: The body plan.
        seed: Which individual.
        frame_minutes: Time between frames. A cell that lives for less is still seen once.
        speed: Minutes of the species's time in one of its own.
        start: Where the movie starts, as a share of the species's duration.
        end: Where it ends.
        time_jitter: Relative SD of each cell cycle; delays add up along a lineage.
        place_jitter: Typical displacement in cell radii: by region, by clone and a little by frame.
        genes: Those to report.
        noise: Of the reporters, relative to their full level.
    """
    rng = np.random.default_rng([seed, 3])
    step = frame_minutes * speed
    stages = np.arange(start * species.duration, end * species.duration + 1e-9, step)
    lived = species.cycle + np.minimum(species.birth, 0)  # founders are in step at time 0
    lived = np.maximum(lived * rng.lognormal(0, time_jitter, len(lived)), step * (1 + 1e-6))
    division = species.inherit(lived)
    birth = np.where(species.parent < 0, 0, division[species.parent])
    division[np.setdiff1d(np.arange(len(lived)), species.parent)] = np.inf

    first, stop = np.searchsorted(stages, birth), np.searchsorted(stages, division)
    ends = np.cumsum(stop - first)
    cell = np.repeat(np.arange(len(lived)), stop - first)
    row = np.arange(len(cell))
    frame = (stop[cell] - (ends[cell] - row)).astype(int)
    parent = np.where(frame > first[cell], row - 1, ends[species.parent[cell]] - 1)
    stage = stages[frame]

    position = species.position(cell, stage)
    radius = np.bincount(frame, radius_of(species.volume)[cell]) / np.bincount(frame)
    slowly = 0.5 * species.radius * stage / species.duration
    region = smooth_field(np.column_stack([position, slowly]), species.radius / 2, rng)
    clone = species.inherit(rng.normal(size=(len(lived), 3)))[cell]
    wobble = rng.normal(size=position.shape)
    position += place_jitter * radius[frame, None] * (0.8 * region + 0.2 * clone + 0.1 * wobble)

    lineage = build_lineage(
        frame=frame,
        position=position,
        parent=np.where(frame == 0, -1, parent),
        names=species.name[cell],
        frame_times={number: number * frame_minutes for number in range(len(stages))},
        volume=NUCLEAR_SHARE * species.volume[cell] * rng.lognormal(0, 0.05, len(cell)),
    )
    cell, stage = cell[lineage.nucleus], stage[lineage.nucleus]
    # A gene keeps time with its cell's own cycle, so it comes on in the same cell in every individual.
    planned = np.maximum(species.birth, 0)[cell]
    progress = np.minimum((stage - birth[cell]) / lived[cell], 1 - 1e-9)
    age = planned + progress * ((species.birth + species.cycle)[cell] - planned)
    states, features = {}, {}
    for gene in genes:
        since = age - gene.onset[cell]
        states[gene.name] = since >= 0
        level = states[gene.name] * (1 - 0.5 * np.exp(-np.abs(since) / RISE_MINUTES))
        features[gene.name] = pa.array(signal(level, 1000 * rng.lognormal(0, 0.3), noise, rng))
    return Individual(replace(lineage, features=features), cell, stage, states)


def signal(level: Floats, brightness: float, noise: float, rng: np.random.Generator) -> Floats:
    """What a microscope measures of levels from 0 to 1: a background, uneven gain and additive noise."""
    gain = rng.lognormal(0, noise, len(level))
    return brightness * (0.2 + level * gain + 0.5 * noise * rng.normal(size=len(level)))
