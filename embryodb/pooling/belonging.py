"""Whether an aligned embryo is of the template's kind at all."""

import numpy as np

from embryodb.pooling.align import Alignment
from embryodb.pooling.arrays import squares
from embryodb.pooling.tree import Tree

LEAST_AGREEMENT = 0.0


def agreement(alignment: Alignment, template: Tree) -> float:
    """The share of the embryo's divisions, at stages that the template has, that the template repeats.

    A division is repeated if it is matched, and both daughters leave it in about the same direction.
    """
    tree, pairs = alignment.placed(alignment.bent), alignment.pairs
    first, last = template.whole
    due = (tree.brood > 1) & (tree.end > first) & (tree.end < last)
    matched = pairs.take(pairs.ends)
    axes = [
        np.diff(side.path[side.daughters[cells], :2].mean(axis=2), axis=1)[:, 0]
        for side, cells in ((tree, matched.cell), (template, matched.target))
    ]
    cosine = np.einsum("ni,ni->n", *axes) / np.sqrt(squares(axes[0]) * squares(axes[1]) + 1e-30)
    return float(np.count_nonzero(due[matched.cell] & (np.abs(cosine) > 0.8)) / max(due.sum(), 1))
