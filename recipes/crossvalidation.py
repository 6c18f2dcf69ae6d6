"""The choice of a stage's constants by cross-validation, which the recipes share.

Every case is scored once with each candidate value, one constant at a time. A fold is then scored with the values
that the other folds choose together. Code must read a constant from its module when it runs: a compiled kernel, or a
name that was imported, keeps the old value.
"""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np


def choose(gains: np.ndarray, neutral: bool) -> int:
    """The one-standard-error rule, on (values, cases) gains. The present value is first, and a neutral one last.

    A neutral value, which switches the term off, wins unless it is more than a standard error behind the best.
    Otherwise the present one stays, unless it is.
    """
    best = int(gains.mean(1).argmax())
    behind = gains[best] - gains
    close = behind.mean(1) <= _standard_error(behind)
    return len(gains) - 1 if neutral and close[-1] else 0 if close[0] else best


def _standard_error(gains: np.ndarray) -> np.ndarray:
    return gains.std(-1, ddof=1) / np.sqrt(gains.shape[-1])


def cross_validate(
    parameters: ModuleType,
    candidates: Mapping[str, Sequence[Any]],
    cases: Sequence[Any],
    score: Callable[[Any], float],
    *,
    neutral: Mapping[str, Any] = {},
    folds: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Prints what each candidate gains and the cross-validated score, and gives the constants that should change.

    A higher `score(case)` is better. `neutral` has the value that switches a constant's term off, if any does.
    `folds` numbers the cases, so that those of one embryo stay together; by default they are dealt into four.
    """
    fold = np.arange(len(cases)) % 4 if folds is None else np.asarray(folds)

    def scores(changes: Mapping[str, Any], rows: np.ndarray) -> np.ndarray:
        with patch.dict(vars(parameters), changes):
            return np.array([score(cases[row]) for row in rows], float)

    everything = np.arange(len(cases))
    present = scores({}, everything)
    values, gains = {}, {}
    for name in {**candidates, **neutral}:
        tried = [*candidates.get(name, ()), *([neutral[name]] if name in neutral else [])]
        values[name] = [getattr(parameters, name), *tried]
        gains[name] = np.array([present, *(scores({name: value}, everything) for value in tried)]) - present
        each = zip(tried, gains[name][1:], strict=True)
        shown = ", ".join(
            f"{value}: {gain.mean():+.4f} ± {_standard_error(gain):.4f}" for value, gain in each
        )
        print(f"{name} = {values[name][0]}; {shown}", flush=True)

    def chosen(rows: np.ndarray) -> dict[str, Any]:
        places = {name: choose(own[:, rows], name in neutral) for name, own in gains.items()}
        return {name: values[name][place] for name, place in places.items() if place}

    held_out = present.copy()
    for number in np.unique(fold):
        if changes := chosen(fold != number):
            held_out[fold == number] = scores(changes, np.flatnonzero(fold == number))
    changes = chosen(everything)
    print(f"Present: {present.mean():.4f}. Cross-validated: {held_out.mean():.4f}. To change: {changes}")
    return changes
