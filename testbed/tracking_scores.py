"""Score links against the truth."""

from collections import Counter

import numpy as np

from embryodb.tracking.graph import LinkEstimate


def tally(truth: np.ndarray, found: np.ndarray) -> Counter:
    """Counts that add up over movies. A nucleus with the wrong parent, or wrongly with or without one, is one error."""
    true, ours = LinkEstimate.certain(truth), LinkEstimate.certain(found)
    wrong = truth != found
    same_future = (true.child_count == ours.child_count) & (
        np.bincount(truth[wrong] + 1, minlength=len(truth) + 1)[1:] == 0
    )
    whole = true.newborn & (true.child_count[true.last] > 1)
    broken = np.bincount(true.first, wrong | ~same_future, len(truth)) > 0
    return Counter(
        links=int((truth >= 0).sum()),
        errors=int(wrong.sum()),
        divisions_both=int((true.child_count > 1).sum() + (ours.child_count > 1).sum()),
        divisions_right=int(((true.child_count > 1) & same_future).sum()),
        cells=int(whole.sum()),
        cells_right=int((whole & ~broken & ours.newborn).sum()),
    )


def figures(counts: Counter) -> tuple:
    """Errors, their percentage of the links, division F1, and the share of cells right from birth to division."""
    return (
        counts["errors"],
        100 * counts["errors"] / counts["links"],
        2 * counts["divisions_right"] / max(counts["divisions_both"], 1),
        counts["cells_right"] / counts["cells"] if counts["cells"] >= 10 else "",
    )
