"""Variance within and between lineages over time."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from embryodb.atlas import AtlasLike, open
from embryodb.core.options import several
from embryodb.core.text import counted
from embryodb.plotting.style import BLUE, PAGE, RED, Canvas, Size, drawing, literal
from embryodb.plotting.subjects import (
    Measure,
    cell_name,
    founders_of,
    gene_levels,
    length_unit,
    read_movie,
    time_label,
)
from embryodb.viewer.tree import variance_over_time

COLUMNS = 3


def plot_variance(
    atlas: AtlasLike,
    specimen: str | None = None,
    *,
    gene: str | Sequence[str] = (),
    measure: Measure | None = None,
    founder: str | int | Sequence[str | int] = (),
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """What `lineage_variance` and `expression_variance` give in every frame: for position, and for each gene.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    snapshot = open(atlas).snapshot
    about, lineage = read_movie(snapshot, specimen)
    founders = founders_of(snapshot, about.specimen, lineage, several(founder), all_roots=True)
    founded = founders[lineage.cell] >= 0
    panels = [("Position", f"Variance ({length_unit(about)}²)", lineage.position)]
    if not lineage.has_positions and several(gene):
        panels = []
    else:
        lineage.require_positions(about.specimen, "plot variance")
    for one in several(gene):
        levels = gene_levels(snapshot, about.specimen, lineage, one, measure)
        panels.append((literal(levels.gene), f"Variance of {levels.measure}", levels.values))
    columns = 2 if len(panels) == 4 else min(len(panels), COLUMNS)
    rows = ceil(len(panels) / columns)
    with drawing(into, size, (min(PAGE, 85 * columns), 14 + 50 * rows)) as canvas:
        for index, (title, label, values) in enumerate(panels, 1):
            axes = canvas.add_subplot(rows, columns, index)
            within, between = variance_over_time(lineage, np.where(founded, values.T, np.nan).T, founders)
            lines = [
                *axes.plot(lineage.times, within, color=BLUE, clip_on=False),
                *axes.plot(lineage.times, between, color=RED, clip_on=False, dashes=(3, 1)),
            ]
            axes.set(title=title, xlabel=time_label(about), ylabel=label, xlim=lineage.times[[0, -1]])
            axes.set_ylim(bottom=0)
        tops = np.setdiff1d(founders, [-1])
        names = ", ".join(literal(cell_name(lineage, top), 12) for top in tops) if len(tops) <= 8 else ""
        title = f"{literal(about.specimen, 30)}, {counted(len(tops), 'lineage')}{names and ': '}{names}"
        labels = ["Within lineages", "Between lineages"]
        canvas.legend(lines, labels, loc="outside lower center", ncols=2, handlelength=2, title=title)
    return canvas
