"""Draw the branches and names of one lineage tree, at a cost that grows with what can be told apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.path import Path
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from embryodb.core.arrays import Floats, Ints, members
from embryodb.core.lineage import Lineage
from embryodb.plotting.style import INK, Size, literal
from embryodb.viewer.tree import tree_layout

FONT = 6.0  # points, like all lengths on the page
LETTER = 0.6 * FONT
THICKEST, HAIR = 1.6, 0.35
GAP = 0.7  # around a name
MOST_NAMES, MOST_FOUNDERS, MOST_DEPTHS = 64, 16, 12


@dataclass(frozen=True)
class Tree:
    lineage: Lineage
    x: Floats  # of each cell, with the leaves at 0, 1, 2 and so on; NaN where it is not shown
    leaves: Ints  # in each cell's clone
    size: Size  # roughly that of the axes

    @classmethod
    def of(cls, lineage: Lineage, shown: NDArray[np.bool_], size: Size) -> Self:
        """Lay out some whole clones side by side."""
        cells = lineage.cells
        leaf = cells.fate != "division"
        x = np.where(shown, tree_layout(cells) - np.cumsum(leaf & ~shown), np.nan)
        before = np.append(0, np.cumsum(leaf))
        return cls(lineage, x, before[cells.subtree_end] - before[:-1], size)

    @cached_property
    def width(self) -> float:
        return float(np.nanmax(self.x)) + 1

    @cached_property
    def pitch(self) -> float:
        """From one leaf to the next."""
        return self.size[0] / self.width

    @cached_property
    def shown(self) -> Ints:
        return np.flatnonzero(~np.isnan(self.x))

    @cached_property
    def starts(self) -> Floats:
        """When the stroke of each nucleus begins: at the nucleus before it, so that daughters meet their mother."""
        before = self.lineage.predecessor
        return self.lineage.time[np.where(before < 0, np.arange(len(before)), before)]

    @cached_property
    def span(self) -> tuple[float, float]:
        """The first and the last time that is drawn."""
        cells = self.lineage.cells
        first, last = cells.first_row[self.shown], cells.last_row[self.shown]
        return self.starts[first].min(), self.lineage.time[last].max()


def draw_branches(axes: Axes, tree: Tree, shade: Ints, colours: Sequence[ColorType]) -> None:
    """Each nucleus has one of the colours. Strokes that look alike make one path, and none hides its neighbour."""
    lineage, x, cells = tree.lineage, tree.x, tree.lineage.cells
    begins = np.diff(shade, prepend=-1) != 0
    begins[cells.first_row] = True
    first = np.flatnonzero(begins)
    last = np.append(first[1:], len(lineage)) - 1
    visible = ~np.isnan(x[lineage.cell[first]])
    first, last = first[visible], last[visible]
    cell, top = lineage.cell[first], tree.starts[first]
    mother = np.where(first == cells.first_row[cell], cells.parent[cell], -1)
    side = np.where((mother >= 0) & ~np.isnan(x[mother]), x[mother], x[cell])
    strokes = np.column_stack([side, top, x[cell], top, x[cell], lineage.time[last]]).reshape(-1, 3, 2)
    weight = np.log2(tree.leaves[cell]).astype(int)
    looks, look = np.unique(shade[first] * 64 + weight, return_inverse=True)
    groups = [strokes[alike] for alike in members(look, len(looks))]
    corner = [Path.MOVETO, Path.LINETO, Path.LINETO]
    owned = tree.pitch * 2.0 ** (looks % 64)
    tapering = np.minimum(0.7 * tree.pitch * 1.45 ** (looks % 64), min(THICKEST, 0.7 + tree.pitch / 4))
    widths = np.maximum(tapering, np.minimum(owned, HAIR))
    paths = PathCollection(
        [Path(group.reshape(-1, 2), np.tile(corner, len(group))) for group in groups],
        facecolors="none",
        edgecolors=[colours[one] for one in looks // 64],
        linewidths=widths,
        antialiaseds=widths < 1,  # which would show seams between the strokes of a thick branch
        rasterized=tree.pitch < HAIR,  # programs thicken finer lines, and the last drawn would hide the rest
        capstyle="butt",
        joinstyle="miter",
        snap=False,
    )
    axes.add_collection(paths, autolim=False)
    start, end = tree.span
    axes.set(xlim=(-1, tree.width), xticks=[])
    axes.set_ylim(end + (end - start) / 100, start - (end - start) * 1.6 * FONT / tree.size[1])
    axes.spines["bottom"].set_visible(False)
    axes.spines["left"].set(bounds=(start, end), position=("outward", 4))
    dead = tree.shown[cells.fate[tree.shown] == "death"]
    if len(dead):
        size = min(3.0, 2 * tree.pitch)
        axes.plot(x[dead], lineage.time[cells.last_row[dead]], "x", color=INK, ms=size, mew=size / 6)


def draw_names(axes: Axes, tree: Tree, founders: Ints, *, leaves: bool = True) -> None:
    """Name every founder, the largest other clones where there is room, and the leaves if all of theirs fit.

    Args:
        founders: Cells that must be named. So is a dividing cell whose name does not continue her mother's.
    """
    cells = tree.lineage.cells
    named = tree.shown[cells.name[tree.shown].astype(bool)]
    if tree.pitch >= FONT - 1:
        tips, named = named[cells.fate[named] != "division"], named[cells.fate[named] == "division"]
        if leaves:
            labels = [literal(name, 16) for name in cells.name[tips]]
            axes.set_xticks(tree.x[tips], labels, rotation=90, fontsize=min(FONT, tree.pitch))
            axes.tick_params(axis="x", length=0, pad=1)
    mothers = np.array([*cells.name, None])[cells.parent]
    dividing = named[cells.fate[named] == "division"]
    new = [cell for cell in dividing if mothers[cell] and not cells.name[cell].startswith(mothers[cell])]
    wanted = [
        *(founders if len(founders) <= MOST_FOUNDERS else []),
        *(new if len(new) <= MOST_FOUNDERS else []),
    ]
    needed = np.isin(named, wanted)
    born = tree.starts[cells.first_row]
    per_time = tree.size[1] / abs(np.diff(axes.get_ylim())[0])
    x, top, bottom = tree.x * tree.pitch, born * per_time, tree.lineage.time[cells.last_row] * per_time
    above = np.append(x, np.nan)[cells.parent]
    above = np.where(np.isnan(above), x, above)
    # Boxes as left, right, top and bottom: of the branches down and across, of both margins, and of each name.
    down, across = [x, x, top, bottom], [np.minimum(x, above), np.maximum(x, above), top, top]
    taken = np.hstack([np.array(down)[:, tree.shown], np.array(across)[:, tree.shown]])
    branches, far = taken.shape[1], np.inf
    taken = np.column_stack([taken, (-far, -tree.pitch - 2, -far, far), (tree.size[0] + 4, far, -far, far)])
    for index in np.lexsort((-tree.leaves[named], ~needed))[:MOST_NAMES]:
        cell = named[index]
        text, outward = literal(cells.name[cell], 16), 1 if x[cell] >= above[cell] else -1
        half = len(text) * LETTER / 2
        offsets = _offsets(half, outward, bottom[cell] - top[cell])[: None if needed[index] else 2]
        boxes = (offsets + np.array([x[cell], top[cell]])).repeat(2, axis=1)
        boxes += [-half, half, -FONT / 2, FONT / 2]
        hits = (boxes[:, ::2, None] < taken[1::2] + GAP).all(axis=1) & (
            boxes[:, 1::2, None] > taken[::2] - GAP
        ).all(axis=1)
        cost = hits[:, :branches].sum(axis=1) + branches * hits[:, branches:].sum(axis=1)
        if cost[best := cost.argmin()] and not needed[index]:
            continue
        taken = np.column_stack([taken, boxes[best]])
        name = axes.annotate(
            text, (tree.x[cell], born[cell]), offsets[best] * [1, -1], textcoords="offset points"
        )
        name.set(fontsize=FONT, color=INK, ha="center", va="center_baseline", in_layout=False)
        if cost[best]:
            name.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.5})


def _offsets(half: float, outward: int, length: float) -> Floats:
    """Places for a name, right and down from its cell's corner, the best first: above it, then along its branch."""
    up, aside = -FONT / 2 - 2 * GAP, half + 2 * GAP
    depths = np.arange(-up, max(length, FONT), FONT / 2)[:MOST_DEPTHS]
    beside = [(side * aside, depth) for depth in depths for side in (outward, -outward)]
    return np.array(
        [(0, up), (outward * half / 2, up), (outward * aside, up), (-outward * half, up), *beside]
    )
