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


def choose(gains: Mapping[Any, np.ndarray], present: Any, neutral: Sequence[Any] = ()) -> Any:
    """The one-standard-error rule, on each value's gain over `present` in each case.

    A neutral value, which switches the term off, wins unless it is more than a standard error behind the best.
    Otherwise `present` stays, unless it is.
    """
    gains = {present: np.zeros_like(next(iter(gains.values()))), **gains}
    best = max(gains, key=lambda value: gains[value].mean())

    def close(value: Any) -> bool:
        behind = gains[best] - gains[value]
        return bool(behind.mean() <= behind.std(ddof=1) / np.sqrt(len(behind)))

    return next(filter(close, [*neutral, present, best]))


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
    gains: dict[str, dict[Any, np.ndarray]] = {}
    for name in {**candidates, **neutral}:
        values = [*candidates.get(name, ()), *([neutral[name]] if name in neutral else [])]
        gains[name] = {value: scores({name: value}, everything) - present for value in dict.fromkeys(values)}
        each = (
            f"{value}: {gain.mean():+.4f} ± {gain.std(ddof=1) / np.sqrt(len(gain)):.4f}"
            for value, gain in gains[name].items()
        )
        print(f"{name} = {getattr(parameters, name)}; " + ", ".join(each), flush=True)

    def chosen(rows: np.ndarray) -> dict[str, Any]:
        values = {
            name: choose(
                {value: gain[rows] for value, gain in own.items()},
                getattr(parameters, name),
                [neutral[name]] if name in neutral else [],
            )
            for name, own in gains.items()
        }
        return {name: value for name, value in values.items() if value != getattr(parameters, name)}

    held_out = present.copy()
    for number in np.unique(fold):
        if changes := chosen(fold != number):
            held_out[fold == number] = scores(changes, np.flatnonzero(fold == number))
    changes = chosen(everything)
    print(f"Present: {present.mean():.4f}. Cross-validated: {held_out.mean():.4f}. To change: {changes}")
    return changes
