"""What a picture of a lineage needs: the tree's layout, founders and their colours, and variance over time."""

import numpy as np

from embryodb.core.arrays import Floats, Ints, means
from embryodb.core.forest import end_children, levels_of
from embryodb.core.geometry import squares
from embryodb.core.lineage import Cells, Lineage
from embryodb.viewer.palettes import CATEGORIES

DEPTHS = range(4)  # the generations that can be taken as founders
FEWEST_FOUNDERS = 4


def tree_layout(cells: Cells) -> Floats:
    """Each cell's place across the tree: leaves at 0, 1, 2 and so on, and a mother midway over her daughters."""
    leaf = cells.subtree_end == np.arange(1, len(cells) + 1)
    place = np.cumsum(leaf) - 1.0
    daughters = end_children(cells.parent)
    for level in reversed(levels_of(cells.parent)):
        mothers = level[~leaf[level]]
        place[mothers] = place[daughters[mothers]].mean(axis=1)
    return place


def founder_of(cells: Cells, depth: int) -> Ints:
    """Each cell's ancestor in a generation. An earlier cell is its own founder."""
    return np.maximum.accumulate(np.where(cells.generation <= depth, np.arange(len(cells)), 0))


def founders(cells: Cells, depth: int) -> Ints:
    """The founders that get a colour: those of a generation, less stray tracks beside real clones."""
    found = np.flatnonzero(cells.generation == depth)
    divides = cells.subtree_end[found] > found + 1
    return found[divides] if divides.sum() > 1 else found


def usual_depth(cells: Cells) -> int:
    """The first generation with enough founders to tell the parts of an embryo apart."""
    return next((depth for depth in DEPTHS if len(founders(cells, depth)) >= FEWEST_FOUNDERS), 0)


def founder_colours(cells: Cells, depth: int) -> Ints:
    """Each cell's index in `CATEGORIES`, or -1. Colours repeat where there are more founders."""
    colour, chosen = np.full(len(cells), -1), founders(cells, depth)
    colour[chosen] = np.arange(len(chosen)) % len(CATEGORIES)
    return colour[founder_of(cells, depth)]


def variance_over_time(lineage: Lineage, values: Floats, founder: Ints) -> tuple[Floats, Floats]:
    """Population variance within and between lineages in each of `lineage.frames`, as in `lineage_variance`.

    Args:
        values: One value or vector for each row. Rows with NaN are left out, and a frame without any is NaN.
        founder: For each cell.
    """
    values = values[:, None] if values.ndim == 1 else values
    known = ~np.isnan(values).any(axis=1)
    values, frame = values[known], np.searchsorted(lineage.frames, lineage.frame[known])
    count = len(lineage.frames)
    _, group = np.unique(founder[lineage.cell[known]] * count + frame, return_inverse=True)

    def around_means_of(groups: Ints) -> Floats:
        centres = means(groups, values, groups.max(initial=0) + 1)
        return means(frame, squares(values - centres[groups]), count)

    within = around_means_of(group)
    return within, (around_means_of(frame) - within).clip(0)
