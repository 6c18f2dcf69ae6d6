"""Fixed and stained specimens, cut from a live individual."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embryodb.simulate.disguises import Disguised, disguise
from embryodb.simulate.genes import signal
from embryodb.simulate.individuals import Individual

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
