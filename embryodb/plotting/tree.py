"""The lineage tree, coloured by genes, by founder or by a query."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D

from embryodb.atlas import AtlasLike, open
from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.core.options import several
from embryodb.plotting.branches import LETTER, Tree, draw_branches, draw_names
from embryodb.plotting.style import GREY, PAGE, Canvas, Size, drawing, literal, points_of
from embryodb.plotting.subjects import (
    Measure,
    cell_name,
    founders_of,
    gene_levels,
    query_values,
    read_movie,
    time_label,
)
from embryodb.query.session import find_cell
from embryodb.store.genes import read_states
from embryodb.viewer.palettes import CATEGORIES

SHADES = 33  # odd, so that a diverging scale has one for zero
KEY_SHARE = 0.7  # of the figure's width
KEY_ENTRY = 32  # points, for a line and its gaps
RAMP = ("#BFC3C9", "#E8A13C", "#D1410C", "#7A0A2A")  # grey for off, and steadily darker
DIVERGING = ("#0B3D78", "#2F8FD0", "#BFC3C9", "#E0662B", "#7A0A2A")
UNMEASURED, UNTESTED = (
    "#CFE6F5",
    "#E6DCC0",
)  # pale, and unlike any shade of the ramp and of the diverging scale
LEGENDS = {
    "probability": "Probability of being on",
    "level": "Level above background",
    "score": "Score",
    "value": "Measured value",
}
MARGIN, COLOUR_BAR = 40, 45  # points beside the axes


def plot_tree(
    atlas: AtlasLike,
    specimen: str | None = None,
    *,
    gene: str | Sequence[str] = (),
    measure: Measure | None = None,
    query: str | Sequence[str] = (),
    clone: str | int | Sequence[str | int] = (),
    founder: str | int | Sequence[str | int] = (),
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """The lineage tree with time running down: one for each gene and query, or else one coloured by founder.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    opened = open(atlas)
    snapshot = opened.snapshot
    about, lineage = read_movie(snapshot, specimen)
    name = about.specimen
    genes = [gene_levels(snapshot, name, lineage, one, measure) for one in several(gene)]
    answers = [query_values(opened, name, lineage, one) for one in several(query)]
    founders = founders_of(snapshot, name, lineage, several(founder) or several(clone))
    shown = shown_cells(lineage, [find_cell(snapshot, name, lineage, cell) for cell in several(clone)])
    count = max(1, len(genes) + len(answers))
    with drawing(into, size, (PAGE, 30 + 50 * count)) as canvas:
        width, height = points_of(canvas)
        width -= MARGIN + COLOUR_BAR * bool(genes or answers)
        tree = Tree.of(lineage, shown, (width, 0.9 * height / count - 20))
        panels = list(canvas.subplots(count, squeeze=False)[:, 0])
        for axes, one in zip(panels, genes, strict=False):
            values, limits = (
                one.values,
                limits_of(one.values) if one.measure in ("level", "value") else (0, 1),
            )
            if one.measure == "probability":
                values = np.where(read_states(snapshot, name, lineage, one.gene).known, values, np.nan)
            colour_by_number(axes, tree, values, LEGENDS[one.measure], limits)
            axes.set_title(f"{literal(one.gene)} in {literal(name)}")
        for axes, (heading, answer) in zip(panels[len(genes) :], answers, strict=False):
            _colour_by_answer(axes, tree, literal(heading), answer)
            axes.set_title(f"{literal(heading)} in {literal(name)}")
        if not genes and not answers:
            tops = np.setdiff1d(founders[tree.shown], [-1])
            category = np.where(founders < 0, -1, np.searchsorted(tops, founders))
            colour_by_category(
                panels[0], tree, category[lineage.cell], [cell_name(lineage, top) for top in tops]
            )
            panels[0].set_title(literal(name))
        for axes in panels:
            draw_names(axes, tree, np.unique(founders), leaves=axes is panels[-1])
            axes.set_ylabel(time_label(about))
    return canvas


def shown_cells(lineage: Lineage, tops: Sequence[int]) -> Flags:
    """The clones of these cells, or else all but the nuclei that are linked to none."""
    cells = lineage.cells
    if not tops:
        return (np.diff(cells.start) > 1) | (cells.parent >= 0) | (cells.fate == "division")
    return cells.founder_among(tops) >= 0


def limits_of(values: Floats, *, diverging: bool = False) -> tuple[float, float]:
    """A colour scale that a few extreme values do not use up."""
    known = values[np.isfinite(values)]
    low, high = np.percentile(known, [1, 99]) if len(known) else (0, 1)
    if high <= low and len(known):
        low, high = known.min(), known.max()
    if diverging:
        return -(reach := max(-low, high) or 1), reach
    return low, high if high > low else low + 1


def colour_by_number(
    axes: Axes, tree: Tree, values: Floats, label: str, limits: tuple[float, float], *, key: bool = True
) -> None:
    """With a value or NaN for each nucleus. A scale that is centred on zero diverges."""
    low, high = limits
    shades, missing = (DIVERGING, UNTESTED) if low == -high else (RAMP, UNMEASURED)
    ramp = LinearSegmentedColormap.from_list("", shades)
    shade = np.rint((values - low) / (high - low) * (SHADES - 1)).clip(0, SHADES - 1) + 1
    draw_branches(axes, tree, np.nan_to_num(shade).astype(int), [missing, *ramp(np.linspace(0, 1, SHADES))])
    if not key:
        return
    drawn = values[~np.isnan(tree.x[tree.lineage.cell])]
    ends: list[Literal["neither", "min", "max", "both"]] = ["neither", "min", "max", "both"]
    extend = ends[int((drawn < low).any()) + 2 * int((drawn > high).any())]
    place = axes.inset_axes((1.015, 0.1, 0.012, 0.6))
    bar = axes.figure.colorbar(ScalarMappable(Normalize(low, high), ramp), place, label=label, extend=extend)
    bar.outline.set_visible(False)
    if np.isnan(drawn).any():
        add_to_key(axes, [Line2D([], [], color=missing, linewidth=2, label="Not measured")])


def colour_by_category(
    axes: Axes, tree: Tree, category: Ints, names: Sequence[str], *, key: bool = True
) -> None:
    """With an index into `names` or -1 for each nucleus. Colours repeat after the palette's last."""
    draw_branches(axes, tree, np.where(category < 0, 0, 1 + category % len(CATEGORIES)), [GREY, *CATEGORIES])
    if key and 0 < len(names) <= len(CATEGORIES):
        pairs = zip(names, CATEGORIES, strict=False)
        add_to_key(
            axes, [Line2D([], [], color=hue, linewidth=2, label=literal(name, 16)) for name, hue in pairs]
        )


def add_to_key(axes: Axes, handles: Sequence[Line2D]) -> None:
    """The key stands above the tree, in as many rows as leave room for the title."""
    earlier = axes.get_legend()
    entries = [*filter(None, earlier.legend_handles if earlier else []), *handles]
    labels = [str(entry.get_label()) for entry in entries]
    across = int(
        KEY_SHARE
        * axes.figure.bbox.width
        / axes.figure.dpi
        * 72
        / (KEY_ENTRY + LETTER * max(map(len, labels)))
    )
    columns = min(max(across, 1), len(entries))
    axes.legend(entries, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, borderaxespad=0)


def _colour_by_answer(axes: Axes, tree: Tree, heading: str, answer: pa.Array) -> None:
    if any(test(answer.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
        values = answer.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        values = np.where(np.isfinite(values), values, np.nan)
        low, high = limits_of(values)
        colour_by_number(axes, tree, values, heading, limits_of(values, diverging=low < 0 < high))
        return
    text = answer.cast(pa.string()).to_numpy(zero_copy_only=False)
    names = sorted(set(text) - {None})
    if len(names) > len(CATEGORIES):
        raise EmbryoDBError(
            f"{heading} has {len(names)} different values, and there are {len(CATEGORIES)} colours."
        )
    colour_by_category(
        axes, tree, np.array([names.index(one) if one in names else -1 for one in text]), names
    )
