"""How likely each event is, given that its rivals want the same slots: loopy belief propagation."""

from collections.abc import Callable
from typing import Any

import numpy as np

SWEEPS = 14  # the networks are trained through exactly this many, which is what calibrates the result
DAMPING = 0.25


def believe(
    score: Any, event: Any, slot: Any, slots: int, total: Callable[..., Any] = np.bincount, xp: Any = np
) -> Any:
    """Each event's log odds in an exact cover that weighs the exponential of its events' scores.

    Args:
        score: Of each event, in double precision.
        event: With `slot`, the pairs of an event and a slot that it fills.
        total: Sums by index, as `np.bincount` does. Training passes torch's, and torch as `xp`.
    """
    odds, message = score, xp.zeros_like(score[event])
    for sweep in range(SWEEPS):
        claim = xp.exp((odds[event] - message).clip(-60, 60))
        rivals = total(slot, claim, slots)[slot] * (1 + 1e-13) - claim
        kept = DAMPING if sweep else 0
        message = kept * message - (1 - kept) * xp.log(rivals)
        odds = score + total(event, message, len(score))
    return odds
