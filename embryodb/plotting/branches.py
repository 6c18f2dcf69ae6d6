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

from embryodb.core.arrays import members
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.plotting.paper import INK, Size, literal
from embryodb.viewer.tree import tree_layout

FONT = 6.0  # points, like all lengths on the page
LETTER = 0.6 * FONT
THICKEST, HAIR = 1.6, 0.35
MOST_NAMES = 64


@dataclass(frozen=True)
class Tree:
    lineage: Lineage
    x: Floats  # of each cell, with the leaves at 0, 1, 2 and so on; NaN where it is not shown
    leaves: Ints  # in each cell's clone
    room: Size  # roughly that of the axes

    @classmethod
    def of(cls, lineage: Lineage, shown: NDArray[np.bool_], room: Size) -> Self:
        """Lay out some whole clones side by side."""
        cells = lineage.cells
        leaf = cells.fate != "division"
        x = np.where(shown, tree_layout(cells) - np.cumsum(leaf & ~shown), np.nan)
        before = np.append(0, np.cumsum(leaf))
        return cls(lineage, x, before[cells.subtree_end] - before[:-1], room)

    @cached_property
    def width(self) -> float:
        return float(np.nanmax(self.x)) + 1

    @cached_property
    def pitch(self) -> float:
        """From one leaf to the next."""
        return self.room[0] / self.width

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
    axes.set_ylim(end + (end - start) / 100, start - (end - start) * 1.6 * FONT / tree.room[1])
    axes.spines["bottom"].set_visible(False)
    axes.spines["left"].set(bounds=(start, end), position=("outward", 4))
    dead = tree.shown[cells.fate[tree.shown] == "death"]
    if len(dead):
        size = min(3.0, 2 * tree.pitch)
        axes.plot(x[dead], lineage.time[cells.last_row[dead]], "x", color=INK, ms=size, mew=size / 6)


def draw_names(axes: Axes, tree: Tree, *, leaves: bool) -> None:
    """Name the cells of the largest clones where there is room, and the leaves if all of theirs fit."""
    cells, x = tree.lineage.cells, tree.x * tree.pitch
    named = tree.shown[cells.name[tree.shown].astype(bool)]
    if tree.pitch >= FONT - 1:
        tips, named = named[cells.fate[named] != "division"], named[cells.fate[named] == "division"]
        if leaves:
            labels = [literal(name, 16) for name in cells.name[tips]]
            axes.set_xticks(tree.x[tips], labels, rotation=90, fontsize=min(FONT, tree.pitch))
            axes.tick_params(axis="x", length=0, pad=1)
    born = tree.starts[cells.first_row]
    y = born * tree.room[1] / np.ptp(tree.span)
    taken: list[tuple[float, float, float]] = []
    for cell in named[np.argsort(-tree.leaves[named], kind="stable")][:MOST_NAMES]:
        text = literal(cells.name[cell], 16)
        half = len(text) * LETTER / 2 + 1
        if _crosses_mother(cells.parent, x, y, cell, half) or any(
            abs(x[cell] - across) < half + reach and abs(y[cell] - down) < FONT
            for across, down, reach in taken
        ):
            continue
        taken.append((x[cell], y[cell], half))
        place = (tree.x[cell], born[cell])
        name = axes.annotate(text, place, (0, 1), textcoords="offset points", ha="center", va="bottom")
        name.set(fontsize=FONT, color=INK, in_layout=False)


def _crosses_mother(parent: Ints, x: Floats, y: Floats, cell: int, half: float) -> bool:
    """Whether a name above a cell's corner would touch its mother's branch. One that is not shown is at NaN."""
    if (mother := parent[cell]) < 0:
        return False
    beneath = parent[mother] >= 0 and (x[cell] - x[mother]) * (x[parent[mother]] - x[mother]) > 0
    return abs(x[cell] - x[mother]) < half or (beneath and y[cell] - y[mother] < FONT + 2)
