"""The figures of a comparison: effects on the tree, two trees, a volcano, one cell, and displacements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from embryodb.atlas import AtlasLike
from embryodb.comparison.parameters import SIGNIFICANT
from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_cell_name
from embryodb.core.options import several
from embryodb.plotting.branches import FONT, LETTER, Tree, draw_names
from embryodb.plotting.results import Compared, Level, Result, Row, by_cell, typical_lineage
from embryodb.plotting.style import (
    BLUE,
    GREY,
    INK,
    PAGE,
    PALE,
    RED,
    Canvas,
    Size,
    drawing,
    literal,
    points_of,
)
from embryodb.plotting.tree import (
    COLOUR_BAR,
    LEGENDS,
    MARGIN,
    add_to_key,
    colour_by_category,
    colour_by_number,
    limits_of,
    shown_cells,
)
from embryodb.viewer.palettes import CATEGORIES
from embryodb.viewer.tree import founders, usual_depth

# The axis of a value, and that of an effect.
LABELS = {
    "pace": ("Pace, relative to the controls", "Pace, log2 ratio"),
    "cycle_length": ("Cycle length ({time})", "Cycle length, log2 ratio"),
    "position": ("Distance from controls ({length})", "Displacement ({length})"),
    "division_axis": ("Angle to the controls' axis (°)", "Turn of the division axis (°)"),
    "presence": ("Share or number present", "Presence, difference"),
    "expression": (LEGENDS["level"], "Level, log2 ratio"),
}
UNSIGNED = ("position", "division_axis")
MOST_ARROWS = 50
ARROWS: dict[int, Row] = {  # by the number of dimensions
    2: {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.0035, "headwidth": 5, "zorder": 3},
    3: {"linewidth": 0.7, "arrow_length_ratio": 0.2},
}
MOST_NAMED = 12  # points of a volcano
MOST_FOUNDERS = len(CATEGORIES)


def plot_effects(
    atlas: AtlasLike,
    condition: str | None = None,
    *,
    comparison: str | None = None,
    measure: Compared | None = None,
    gene: str | Sequence[str] = (),
    level: Level | None = None,
    clone: str | Sequence[str] = (),
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """The controls' tree, with the condition's extra cells, coloured by effect. A dot marks q < 0.05.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    result = Result.of(atlas, condition, comparison)
    control, treated = result.cells(is_control=True), result.cells(is_control=False)
    tests = {row["name"]: row for row in result.tests(level, measure, gene)}
    first = next(iter(tests.values()))
    dividing = {row["mother"] for row in control.values()}
    extra = {name: row for name, row in treated.items() if name not in control and name in tests}
    mothers = {row["mother"] for row in extra.values()} - dividing - {None}
    rows, kept = control | extra | {name: treated[name] for name in mothers}, {}
    for name in tests:  # the tested cells and their ancestors
        while name in rows and name not in kept:
            kept[name], name = rows[name], rows[name]["mother"]
    lineage = typical_lineage(kept or rows)
    effect, q = (by_cell(tests, lineage, key) for key in ("effect", "q"))
    with drawing(into, size, (PAGE, 85)) as canvas:
        axes, (width, height) = canvas.subplots(), points_of(canvas)
        tree = _tree(lineage, clone, (width - MARGIN - COLOUR_BAR, 0.9 * height - 20))
        marked = tree.shown[q[tree.shown] < SIGNIFICANT]
        # The scale suits the findings, which may be a few cells of many.
        signed = first["measure"] not in UNSIGNED
        reach = max(
            limits_of(effect[cells], diverging=True)[1] for cells in (tree.shown, marked) if len(cells)
        )
        label = result.label(LABELS[first["measure"]][1])
        colour_by_number(axes, tree, effect[lineage.cell], label, (-reach * signed, reach))
        middle = (tree.starts[lineage.cells.first_row] + lineage.time[lineage.cells.last_row]) / 2
        dot: Row = {"ls": "", "marker": "o", "color": INK, "mew": 0, "label": f"q < {SIGNIFICANT}"}
        axes.plot(tree.x[marked], middle[marked], ms=np.clip(1.6 * tree.pitch, 1.3, 3), **dot)
        add_to_key(axes, [Line2D([], [], ms=3, **dot)])
        draw_names(axes, tree, _founders(lineage))
        axes.set(title=result.heading(first), ylabel=result.label("Time ({time})"))
    return canvas


def plot_trees(
    atlas: AtlasLike,
    condition: str | None = None,
    *,
    comparison: str | None = None,
    gene: str | Sequence[str] = (),
    clone: str | Sequence[str] = (),
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """The typical trees of the controls and of a condition on one time axis, by founder or by a gene's level.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    result = Result.of(atlas, condition, comparison)
    lineages = [typical_lineage(result.cells(is_control=flag)) for flag in (True, False)]
    tests = {row["name"]: row for row in result.tests("cell", "expression", gene)} if several(gene) else {}
    levels = [by_cell(tests, *pair) for pair in zip(lineages, ("mean_control", "mean"), strict=True)]
    tops = _clone_cells(lineages[0], clone)
    tops = lineages[0].cells.name[tops if len(tops) > 1 else _founders(lineages[0], *tops)].tolist()
    with drawing(into, size, (PAGE, 85)) as canvas:
        width, height = points_of(canvas)
        room = (width - MARGIN - COLOUR_BAR * bool(tests)) / 2 - 10, 0.9 * height - 30
        trees, panels = [_tree(lineage, clone, room) for lineage in lineages], canvas.subplots(1, 2)
        for axes, tree, values in zip(panels, trees, levels, strict=True):
            if tests:
                label = f"Level of {literal(next(iter(tests.values()))['gene'])}"
                limits = 0, max(limits_of(np.concatenate(levels))[1], 1e-9)
                colour_by_number(axes, tree, values[tree.lineage.cell], label, limits, key=axes is panels[1])
            else:
                category = _clone_index(tree.lineage, tops)[tree.lineage.cell]
                colour_by_category(axes, tree, category, tops, key=False)
        ends = np.array([axes.get_ylim() for axes in panels])
        for axes, tree in zip(panels, trees, strict=True):
            axes.set(ylim=(ends.max(), ends.min()), title=result.group(is_control=axes is panels[0]))
            draw_names(axes, tree, np.flatnonzero(np.isin(tree.lineage.cells.name, tops)))
        panels[0].set_ylabel(result.label("Time ({time})"))
        panels[0].spines["left"].set_bounds(
            min(tree.span[0] for tree in trees), max(tree.span[1] for tree in trees)
        )
        panels[1].spines["left"].set_visible(False)
        panels[1].set_yticks([])
    return canvas


def plot_volcano(
    atlas: AtlasLike,
    condition: str | None = None,
    *,
    comparison: str | None = None,
    measure: Compared | None = None,
    gene: str | Sequence[str] = (),
    level: Level | None = None,
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """Each test's effect against its p-value, with those of q < 0.05 in colour and the strongest named.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    result = Result.of(atlas, condition, comparison)
    if not (tests := [row for row in result.tests(level, measure, gene) if row["p"] is not None]):
        raise EmbryoDBError(f"{result.title} has no p-values, as neither group has two embryos.")
    effect, p, q = (np.array([row[key] for row in tests]) for key in ("effect", "p", "q"))
    height, marked = -np.log10(p.clip(1e-300)), q < SIGNIFICANT
    signed = tests[0]["measure"] not in UNSIGNED
    with drawing(into, size, (88, 75)) as canvas:
        axes = canvas.subplots()
        for chosen, colour, label in (
            (~marked, PALE, f"q ≥ {SIGNIFICANT}"),
            (marked & (effect < 0), BLUE, "Less"),
            (marked & (effect >= 0), RED, "More" if signed else f"q < {SIGNIFICANT}"),
        ):
            if chosen.any():
                label = f"{label} ({chosen.sum()})"
                axes.plot(
                    effect[chosen], height[chosen], "o", color=colour, ms=3, mew=0, label=label, clip_on=False
                )
        reach = 1.2 * abs(effect).max() or 1
        axes.set(
            xlim=(-reach * signed, reach), ylim=(0, 1.08 * max(height.max(), 2)), ylabel="$-\\log_{10}$ p"
        )
        axes.set(xlabel=result.label(LABELS[tests[0]["measure"]][1]))
        axes.set_title(f"{result.heading(tests[0])}, by {tests[0]['level']}")
        canvas.legend(loc="outside lower center", ncols=3, handletextpad=0)
        best = [index for index in np.argsort(p, kind="stable") if marked[index]]
        _name_points(
            axes, np.c_[effect, height], {index: tests[index]["name"] for index in best}, points_of(canvas)
        )
    return canvas


def _name_points(axes: Axes, points: Floats, names: dict[Any, str], canvas: Size) -> None:
    """Beside each point in turn, where that covers no other point or name."""
    limits = np.array([axes.get_xlim(), axes.get_ylim()])
    room = np.array(canvas) - (MARGIN, 60)
    places = (points - limits[:, 0]) / np.ptp(limits, axis=1) * room
    taken, named = np.c_[places, np.full(places.shape, 1.5)], 0  # centres, and half sizes
    for index, name in list(names.items())[: 4 * MOST_NAMED]:
        half = np.array([len(text := literal(name, 16)) * LETTER / 2, FONT / 2])
        for offset in np.array([(1, 0), (-1, 0), (0, 1), (1, 1), (-1, 1), (1, -1), (-1, -1)]) * (half + 2.5):
            centre = places[index] + offset
            clear = (abs(taken[:, :2] - centre) >= taken[:, 2:] + half).any(axis=1).all()
            if clear and half[0] < centre[0] < room[0] - half[0] and named < MOST_NAMED:
                label = axes.annotate(text, points[index], offset, textcoords="offset points", fontsize=FONT)
                label.set(ha="center", va="center_baseline", in_layout=False)
                taken, named = np.vstack([taken, [*centre, *half]]), named + 1
                break


def plot_cell(
    atlas: AtlasLike,
    condition: str | None = None,
    *,
    comparison: str | None = None,
    cell: str | Sequence[str] = (),
    measure: Compared | None = None,
    gene: str | Sequence[str] = (),
    level: Level | None = None,
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """The value of some cells, clades or cell types in every embryo, with each group's mean and the test's q.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    result = Result.of(atlas, condition, comparison)
    tests = {row["name"]: row for row in result.tests(level, measure, gene)}
    ranked = sorted(tests, key=lambda name: (tests[name]["p"] is None, tests[name]["p"] or 0))
    names = [find_cell_name(str(name), tests) or str(name) for name in several(cell)] or ranked[:4]
    first = tests[ranked[0]]
    if missing := [name for name in names if name not in tests]:
        raise EmbryoDBError(
            f"{result.title} has no {first['level']} test of {first['measure']} for {listing(missing)}. "
            f"It has: {listing(ranked)}."
        )
    stored = result.rows("difference_values", level=first["level"], measure=first["measure"])
    values = {
        row["name"]: np.array(row["by_embryo"], float) for row in stored if row["gene"] == first["gene"]
    }
    count = len(result.design["specimens"])
    with drawing(into, size, (np.clip(25 + 22 * len(names), 60, PAGE), 65)) as canvas:
        axes = canvas.subplots()
        for place, name in enumerate(names):
            for side, colour, group in ((-0.2, GREY, values[name][count:]), (0.2, RED, values[name][:count])):
                group = np.sort(group[np.isfinite(group)])
                spread = (np.arange(len(group)) * 0.618 + 0.5) % 1 - 0.5  # golden steps keep neighbours apart
                label = result.group(is_control=side < 0) if not place else None
                axes.plot(
                    place + side + 0.24 * spread,
                    group,
                    "o",
                    color=colour,
                    ms=3,
                    mew=0,
                    alpha=0.8,
                    label=label,
                )
                axes.hlines(group.mean(), place + side - 0.16, place + side + 0.16, color=INK, linewidth=0.9)
            if (q := tests[name]["q"]) is not None:
                axes.text(
                    place, 1, f"q = {q:.2g}", transform=axes.get_xaxis_transform(), ha="center", va="top"
                )
        axes.set_xticks(range(len(names)), [literal(name, 16) for name in names])
        axes.update_datalim([(0, 0)])
        axes.margins(y=0.15)
        axes.set(xlim=(-0.6, len(names) - 0.4), ylabel=result.label(LABELS[first["measure"]][0]))
        axes.set_ylim(bottom=0 if axes.dataLim.y0 >= 0 else None)
        axes.set_title(result.heading(first) + ", by clade" * (first["level"] == "clade"))
        canvas.legend(handles=axes.lines[:2], loc="outside lower center", ncols=2, handletextpad=0)
    return canvas


def plot_displacement(
    atlas: AtlasLike,
    condition: str | None = None,
    *,
    comparison: str | None = None,
    time: float | None = None,
    clone: str | Sequence[str] = (),
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """Arrows in 3D from the controls' mean positions to the condition's, for the cells of q < 0.05 at one time.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    result = Result.of(atlas, condition, comparison)
    control, treated = result.cells(is_control=True), result.cells(is_control=False)
    tests, lineage = (
        {row["name"]: row for row in result.tests("cell", "position", ())},
        typical_lineage(control),
    )
    start, end = (
        np.column_stack([by_cell(rows, lineage, axis) for axis in "xyz"]) for rows in (control, treated)
    )
    birth, death = (by_cell(control, lineage, key) for key in ("birth_time", "end_time"))
    placed = np.isfinite(start + end).all(axis=1)
    if time is None:  # when most cells are there
        births = np.sort(birth[placed])
        alive_then = np.searchsorted(births, births, "right") - np.searchsorted(
            np.sort(death[placed]), births
        )
        time = float(births[alive_then.argmax()])
    if not (alive := placed & (birth <= time) & (time <= death)).any():
        raise EmbryoDBError(
            f"No cell is there at {time:g}. Give {birth[placed].min():.0f} to {death[placed].max():.0f}."
        )
    tops = _clone_cells(lineage, clone)
    tops = lineage.cells.name[tops or _founders(lineage)].tolist()
    category, moved = _clone_index(lineage, tops), alive & (by_cell(tests, lineage, "q") < SIGNIFICANT)
    moved &= (category >= 0) | (not several(clone))
    arrows = moved & (
        np.argsort(np.argsort(np.where(moved, by_cell(tests, lineage, "p"), np.inf))) < MOST_ARROWS
    )
    points = np.vstack([start[alive], end[arrows]])
    with drawing(into, size, (PAGE, 80)) as canvas:
        grid = canvas.add_gridspec(1, 2, wspace=0.12)
        space: Any = canvas.add_subplot(grid[0], projection="3d", proj_type="ortho")
        above, step = canvas.add_subplot(grid[1]), end - start
        for axes, count in ((space, 3), (above, 2)):
            axes.plot(*start[alive & ~moved, :count].T, "o", color=PALE, ms=2.5, mew=0)
            for one in np.unique(category[moved]):
                cells, colour = (
                    moved & (category == one),
                    GREY if one < 0 else CATEGORIES[one % len(CATEGORIES)],
                )
                axes.plot(*start[cells, :count].T, "o", color=colour, ms=2.5, mew=0)
                if (cells := cells & arrows).any():
                    axes.quiver(
                        *start[cells, :count].T, *step[cells, :count].T, color=colour, **ARROWS[count]
                    )
        labels = [result.label(f"{name} ({{length}})") for name in result.axes]
        above.update_datalim(points[:, :2])
        above.set(aspect="equal", xlabel=labels[0], ylabel=labels[1])
        _style_3d(space, points, labels)
        summary = f"{moved.sum()} of {alive.sum()} cells displaced (q < {SIGNIFICANT})"
        when = result.label(f" at {time:.0f} {{time}}") if np.ptp(birth[placed]) else ""
        capped = f"; arrows for the {MOST_ARROWS} surest" * bool(moved.sum() > MOST_ARROWS)
        canvas.suptitle(f"{literal(result.title, 60)}: {summary}{when}{capped}", x=0.01, ha="left")
        if 0 < len(tops) <= MOST_FOUNDERS:
            lines = [Line2D([], [], color=colour) for colour in CATEGORIES[: len(tops)]]
            canvas.legend(
                lines, [literal(top, 16) for top in tops], loc="outside lower center", ncols=len(tops)
            )
    return canvas


def _style_3d(axes: Any, points: Floats, labels: Sequence[str]) -> None:
    """With one scale for all axes."""
    centre, reach = (points.min(axis=0) + points.max(axis=0)) / 2, np.ptp(points, axis=0)
    reach = reach.clip(reach.max() / 20)
    axes.set_box_aspect(tuple(reach))
    axes.view_init(22, -62)
    axes.grid(False)
    for name, middle, size, label in zip("xyz", centre, reach, labels, strict=True):
        axes.set(**{f"{name}lim": (middle - size / 2, middle + size / 2), f"{name}label": label})
        axis = getattr(axes, f"{name}axis")
        axis.set_pane_color((0, 0, 0, 0.025))
        axis.set_tick_params(pad=-2)
        axis.get_major_locator().set_params(nbins=4)
        axis.labelpad = -4


def _clone_cells(lineage: Lineage, clone: str | Sequence[str]) -> list[int]:
    names = lineage.cells.name.tolist()
    found = {asked: find_cell_name(str(asked), names) for asked in several(clone)}
    if missing := [asked for asked, name in found.items() if not name]:
        raise EmbryoDBError(f"The compared trees have no cell {listing(missing)}.")
    return sorted({names.index(name) for name in found.values()})


def _tree(lineage: Lineage, clone: str | Sequence[str], size: Size) -> Tree:
    return Tree.of(lineage, shown_cells(lineage, _clone_cells(lineage, clone)), size)


def _founders(lineage: Lineage, top: int | None = None) -> Ints:
    """The generation that first has enough dividing cells, wherever the movies began; or one cell's daughters."""
    cells = lineage.cells
    if top is not None:
        return np.array(cells.children(top) or [top])
    return founders(cells, usual_depth(cells))


def _clone_index(lineage: Lineage, tops: Sequence[str]) -> Ints:
    """For each cell, which of these names its clone has, or -1."""
    names = lineage.cells.name
    index = np.array([*(tops.index(name) if name in tops else -1 for name in names), -1])
    return index[lineage.cells.founder_among(np.flatnonzero(index >= 0))]
