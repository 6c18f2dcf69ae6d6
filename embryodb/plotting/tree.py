"""The lineage tree, coloured by genes or by founder."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from embryodb.atlas import AtlasLike, open
from embryodb.core.lineage import Ints, Lineage
from embryodb.core.options import several
from embryodb.plotting.branches import Tree, draw_branches, draw_names
from embryodb.plotting.measures import Levels, Measure, founders_of, gene_levels
from embryodb.plotting.paper import GREY, PAGE, Canvas, Size, drawing, literal, points_of
from embryodb.plotting.subjects import cell_name, read_movie, time_label
from embryodb.query.resolving import find_cell
from embryodb.viewer.palettes import CATEGORIES

SHADES = 32
RAMP = ("#BFC3C9", "#E8A13C", "#D1410C", "#7A0A2A")  # grey for off, and steadily darker
UNMEASURED = "#CFE6F5"
LEGENDS = {"probability": "Probability of being on", "score": "Score", "value": "Measured value"}


def plot_tree(
    atlas: AtlasLike,
    specimen: str | None = None,
    *,
    gene: str | Sequence[str] = (),
    measure: Measure | None = None,
    clone: str | int | Sequence[str | int] = (),
    founder: str | int | Sequence[str | int] = (),
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """The lineage tree with time running down: one for each gene, or else one that is coloured by founder.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    snapshot = open(atlas).snapshot
    about, lineage = read_movie(snapshot, specimen)
    name = about.specimen
    genes = [gene_levels(snapshot, name, lineage, one, measure) for one in several(gene)]
    founders = founders_of(snapshot, name, lineage, several(founder) or several(clone))
    shown = _shown(lineage, [find_cell(snapshot, name, lineage, cell) for cell in several(clone)])
    panels = max(1, len(genes))
    with drawing(into, size, (PAGE, 30 + 50 * panels)) as canvas:
        width, height = points_of(canvas)
        tree = Tree.of(lineage, shown, (width - 40 - 45 * bool(genes), 0.9 * height / panels - 20))
        for index, axes in enumerate(canvas.subplots(panels, squeeze=False)[:, 0]):
            if genes:
                _by_gene(axes, tree, genes[index])
                axes.set_title(f"{literal(genes[index].gene)} in {literal(name)}")
            else:
                _by_founder(axes, tree, founders)
                axes.set_title(literal(name))
            draw_names(axes, tree, leaves=index == panels - 1)
            axes.set_ylabel(time_label(about))
    return canvas


def _shown(lineage: Lineage, tops: Sequence[int]) -> NDArray[np.bool_]:
    """The clones of these cells, or else all but the nuclei that are linked to none."""
    cells = lineage.cells
    if not tops:
        return (np.diff(cells.start) > 1) | (cells.parent >= 0) | (cells.fate == "division")
    shown = np.zeros(len(cells), bool)
    for top in tops:
        shown[top : cells.subtree_end[top]] = True
    return shown


def _by_gene(axes: Axes, tree: Tree, levels: Levels) -> None:
    raw = levels.measure == "value"
    low, high = np.nanpercentile(levels.values, [1, 99]) if raw else (0, 1)
    high = high if high > low else low + 1
    scale, ramp = Normalize(low, high), LinearSegmentedColormap.from_list("", RAMP)
    shade = np.rint((levels.values - low) / (high - low) * (SHADES - 1)).clip(0, SHADES - 1) + 1
    shade = np.nan_to_num(shade).astype(int)
    draw_branches(axes, tree, shade, [UNMEASURED, *ramp(np.linspace(0, 1, SHADES))])
    place = axes.inset_axes((1.015, 0.1, 0.012, 0.6))
    bar = axes.figure.colorbar(
        ScalarMappable(scale, ramp), place, label=LEGENDS[levels.measure], extend="both" if raw else "neither"
    )
    bar.outline.set_visible(False)
    if not shade[~np.isnan(tree.x[tree.lineage.cell])].all():
        _key(axes, ["Not measured"], [UNMEASURED])


def _by_founder(axes: Axes, tree: Tree, founder: Ints) -> None:
    """Colours repeat after the palette's last, so neighbours always differ."""
    tops = np.setdiff1d(founder[tree.shown], [-1])
    shade = np.where(founder < 0, 0, 1 + np.searchsorted(tops, founder) % len(CATEGORIES))
    draw_branches(axes, tree, shade[tree.lineage.cell], [GREY, *CATEGORIES])
    if 0 < len(tops) <= len(CATEGORIES):
        _key(axes, [cell_name(tree.lineage, top) for top in tops], CATEGORIES)


def _key(axes: Axes, names: list[str], colours: Sequence[str]) -> None:
    lines = [Line2D([], [], color=colour, linewidth=2) for colour in colours[: len(names)]]
    labels = [literal(name, 16) for name in names]
    axes.legend(lines, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=len(lines), borderaxespad=0)
