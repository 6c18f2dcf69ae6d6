"""A gene's states for each nucleus, to and from the run-length coded table `expression_spans`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.spec.tables.expression import EVIDENCE

DOUBT = 0.001  # only a curated state is surer than this


@dataclass(frozen=True)
class States:
    """Arrays with an entry for each row of a lineage."""

    probability: Floats
    state: Ints | None  # None: on where the probability is above a half
    evidence: Ints  # indices into EVIDENCE
    viterbi: Ints
    decay: Floats  # the sum, from the root, of -log(P(on | predecessor on) - P(on | predecessor off))


def encode(lineage: Lineage, states: States) -> dict[str, np.ndarray | pa.Array]:
    """Round probabilities to hundredths, and join a cell's successive nuclei that then agree."""
    percent = (states.probability * 100 + 0.5).astype(np.int8)
    state = percent > 50 if states.state is None else states.state
    begins = np.zeros(len(lineage), bool)
    begins[lineage.cells.first_row] = True
    for column in (percent, states.evidence, states.viterbi):
        begins[1:] |= column[1:] != column[:-1]
    first = np.flatnonzero(begins)
    last = np.append(first[1:], len(lineage)) - 1
    evidence, probability = states.evidence[first], (percent[first] / 100).clip(DOUBT, 1 - DOUBT)
    return {
        "cell": lineage.cell[first],
        "first_frame": lineage.frame[first],
        "last_frame": lineage.frame[last],
        "state": state[first].astype(np.int8),
        "probability": np.where(evidence == EVIDENCE.index("curated"), state[first], probability),
        "evidence": pa.DictionaryArray.from_arrays(evidence, list(EVIDENCE)),
        "viterbi": states.viterbi[first],
        "first_decay": np.round(states.decay[first] * 64) / 64,  # few bits compress well
        "last_decay": np.round(states.decay[last] * 64) / 64,
    }
