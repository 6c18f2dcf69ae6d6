"""How specimens map onto their target: the quality of their matches, an overlay, and time warps."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from embryodb.atlas import AtlasLike, open
from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.text import counted
from embryodb.plotting.style import (
    BLUE,
    GREY,
    INK,
    PAGE,
    PALE,
    Canvas,
    Size,
    drawing,
    literal,
    points_of,
)
from embryodb.plotting.subjects import axis_names, length_unit, target_of, the_only, time_label
from embryodb.registration.transforms import Transform
from embryodb.store.matches import best_matches, read_warp
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.viewer.palettes import CATEGORIES

GRADES = {
    "Sure (≥ 0.9)": BLUE,
    "Likely (≥ 0.5)": "#9ecae8",
    "Doubtful": "#E69F00",
    "Unmatched": PALE,
}
FAILED = "#7a1f00"
MOST_NAMED = 60
CURE = "Run `embryodb register` or `embryodb pool`."


def plot_registration(
    atlas: AtlasLike, target: str | None = None, *, size: Size | None = None, into: Canvas | None = None
) -> Canvas:
    """A row for each specimen, the worst first: the confidence of its matches, its residual and its stage.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    snapshot = open(atlas).snapshot
    target = target_of(snapshot, "registrations", target, CURE)
    about, rows = read_specimen(snapshot, target), snapshot.read("registrations", target=target).to_pylist()
    for row in rows:
        grade = _grade_of(best_matches(snapshot, row["specimen"], target)["probability"])
        row["shares"] = np.bincount(grade, minlength=len(GRADES)) / len(grade)
    rows.sort(key=lambda row: (row["status"] == "ok", row["shares"][0], row["specimen"]))
    place, failed = np.arange(len(rows)), sum(row["status"] != "ok" for row in rows)
    dots = {"residual": f"Residual ({length_unit(about)})"}
    if about.kind != "fixed" and any(row["target_time"] is not None for row in rows):
        dots["target_time"] = time_label(about).replace("Time", "Stage")
    with drawing(into, size, (PAGE, 32 + 3.2 * len(rows) if len(rows) <= MOST_NAMED else 80)) as canvas:
        bars, *others = canvas.subplots(1, 1 + len(dots), sharey=True, width_ratios=[2] + [1] * len(dots))
        pitch = (points_of(canvas)[1] - 60) / len(rows)
        _draw_shares(bars, np.array([row["shares"] for row in rows]), failed, gap=0.25 * (pitch > 3))
        bars.set_title(
            f"{counted(len(rows), 'specimen')} on {literal(target, 24)}" + f", {failed} failed" * bool(failed)
        )
        bars.set(ylim=(len(rows) - 0.4, -0.6), yticks=[])
        if pitch >= 6:
            names = [literal(row["specimen"]) + " (mirrored)" * row["mirrored"] for row in rows]
            bars.set_yticks(place, names, fontsize=min(7, pitch - 1))
        else:
            bars.set_ylabel("Specimens, the least sure first")
        for axes, (column, label) in zip(others, dots.items(), strict=True):
            values = np.array([row[column] for row in rows], float)
            axes.plot(values, place, "o", color=INK, ms=np.clip(pitch / 2, 1.5, 3.5), mew=0, clip_on=False)
            axes.update_datalim([(0, 0)])
            axes.set(xlabel=label, xlim=(0, None))
            axes.grid(axis="y", color="#eeeeee", linewidth=0.6)
        for axes in (bars, *others):
            axes.tick_params(axis="y", length=0)
        _draw_key(canvas, GRADES | ({"Failed": FAILED} if failed else {}))
    return canvas


def _grade_of(probability: Floats) -> np.ndarray:
    """Indices into GRADES."""
    return np.select([probability >= 0.9, probability >= 0.5, probability > 0], [0, 1, 2], 3)


def _draw_shares(axes: Axes, shares: Floats, failed: int, gap: float) -> None:
    """Stacked bars, as one outline for each grade. The first rows are of failed specimens."""
    edges = (np.arange(len(shares))[:, None] + np.array([-1, 1]) * (1 - gap) / 2).ravel()
    reach = np.insert(shares.cumsum(axis=1), np.arange(1, len(shares)), 0, axis=0)
    for values, colour in reversed(list(zip(reach.T, GRADES.values(), strict=True))):
        axes.stairs(values, edges, orientation="horizontal", fill=True, color=colour, linewidth=0)
    axes.barh(np.arange(failed), 1, 1 - gap, color=FAILED)
    axes.set(xlim=(0, 1), xlabel="Cells, by the probability of their match")
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_key(canvas: Canvas, colours: dict[str, str], *more: Line2D) -> None:
    handles = [*(Patch(color=colour, label=label) for label, colour in colours.items()), *more]
    canvas.legend(handles=handles, loc="outside lower center", ncols=len(handles))


COLOURS = np.array(list(GRADES.values()))
MOST_VECTORS = 3000  # nuclei, before they are embedded as a picture


@dataclass(frozen=True)
class Overlay:
    """Positions in the target's space."""

    moved: Floats  # the specimen's nuclei
    grade: Ints  # of each one's match
    ties: Floats  # (match, its two ends, 3)
    target: Floats  # the nuclei of the matched stage


def plot_overlay(
    atlas: AtlasLike,
    specimen: str | None = None,
    *,
    to: str | None = None,
    size: Size | None = None,
    into: Canvas | None = None,
) -> Canvas:
    """A fixed specimen on its target from two sides, each nucleus tied to its match, and their distances.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    snapshot = open(atlas).snapshot
    to = target_of(snapshot, "registrations", to, CURE, specimen)
    rows = snapshot.read("registrations", specimen, target=to).to_pylist()
    stages = {row["specimen"]: row["target_time"] for row in rows if row["target_time"] is not None}
    specimen = specimen or the_only(list(stages), "registered fixed specimen", snapshot)
    if specimen not in stages:
        raise EmbryoDBError(
            f"{specimen} is no fixed specimen that has matches in {to}. See the table registrations."
        )
    about, overlay = read_specimen(snapshot, to), _read_overlay(snapshot, specimen, to, stages[specimen])
    unit, title = length_unit(about), f"{literal(specimen)} on {literal(to, 24)}"
    if len(snapshot.read("frames", to)) > 1:
        title += f" at {stages[specimen]:.4g} {'min' if about.time_calibrated else 'frames'}"
    names = axis_names(snapshot, to)
    low, high = np.percentile(np.vstack([overlay.target, overlay.moved]), [0, 100], axis=0)
    reach = 0.54 * np.array([high[0] - low[0], *[(high - low)[1:].max()] * 2])  # one scale for both views
    limits, views = (low + high)[:, None] / 2 + np.outer(reach, [-1, 1]), 2 if high[2] > low[2] else 1
    with drawing(into, size, (PAGE, np.clip(24 + 55 * reach[1] / reach[0], 50, 110))) as canvas:
        *sides, spread = canvas.subplots(1, views + 1, width_ratios=[2] * views + [1])
        for up, axes in enumerate(sides, 1):
            _draw_view(
                axes, overlay, [0, up], np.clip(6 * points_of(canvas)[0] / len(overlay.moved), 0.3, 14)
            )
            axes.set(
                xlabel=f"{names[0]} ({unit})", ylabel=f"{names[up]} ({unit})", xlim=limits[0], ylim=limits[up]
            )
        sides[0].set_title(title)
        distance = np.linalg.norm(overlay.ties[:, 0] - overlay.ties[:, 1], axis=1)
        grade = overlay.grade[overlay.grade < 3]
        spread.hist([distance[grade == one] for one in range(3)], 20, stacked=True, color=COLOURS[:3])
        spread.set(xlabel=f"Distance to match ({unit})", ylabel="Nuclei", xlim=(0, None))
        _draw_key(
            canvas, GRADES, Line2D([], [], ls="", marker="o", mfc="none", mec=GREY, ms=4, label="Target")
        )
    return canvas


def _read_overlay(snapshot: Snapshot, specimen: str, to: str, stage: float) -> Overlay:
    transform = Transform.from_row(snapshot.read("transforms", specimen, target=to).to_pylist()[0])
    moved = transform.apply(read_lineage(snapshot, specimen).position)
    target, best = read_lineage(snapshot, to), best_matches(snapshot, specimen, to)
    matched = best["probability"] > 0
    partners = target.rows_in(best["target_cell"][matched], best["target_frame"][matched])
    ties = np.stack([moved[matched], target.position[partners]], axis=1)
    shown = np.union1d(target.rows_near(stage), partners)
    return Overlay(moved, _grade_of(best["probability"]), ties, target.position[shown])


def _draw_view(axes: Axes, overlay: Overlay, view: list[int], dot: float) -> None:
    order, line = (
        np.argsort(overlay.grade),
        dot**0.5 / 8,
    )  # sure ones first, so that they hide no doubtful one
    target, moved = overlay.target[:, view], overlay.moved[order][:, view]
    axes.scatter(target[:, 0], target[:, 1], s=dot, c="none", edgecolors=GREY, linewidths=line)
    axes.add_collection(LineCollection(list(overlay.ties[:, :, view]), colors=GREY, linewidths=line))
    axes.scatter(moved[:, 0], moved[:, 1], s=dot, c=COLOURS[overlay.grade[order]], linewidths=0, zorder=3)
    axes.set(aspect="equal", anchor="N")
    for layer in axes.collections:
        layer.set_rasterized(len(order) > MOST_VECTORS)


@dataclass(frozen=True)
class _Warp:
    """The knots of an embryo's warp, in its own time and in canonical time."""

    specimen: str
    own: Floats
    canonical: Floats
    pace: float  # canonical time for each unit of its own, by least squares
    lead: Floats  # how far it is ahead of that straight line


def plot_warps(
    atlas: AtlasLike, target: str | None = None, *, size: Size | None = None, into: Canvas | None = None
) -> Canvas:
    """Each member's time against canonical time, and how it departs from a steady pace.

    The options are those of `plot`, and `into` is a figure or subfigure to draw on.
    """
    snapshot = open(atlas).snapshot
    target = target_of(snapshot, "time_warps", target, "Run `embryodb pool` on live specimens.")
    clocks = [
        _read_knots(snapshot, part["specimen"], target)
        for part in snapshot.parts("time_warps", target=target)
    ]
    odd = sorted(clocks, key=lambda clock: -abs(clock.pace - 1))
    named, others = sorted(odd[: len(CATEGORIES)], key=lambda clock: -clock.pace), odd[len(CATEGORIES) :]
    canonical = time_label(read_specimen(snapshot, target)).replace("Time", "Canonical time")
    timed = {read_specimen(snapshot, clock.specimen).time_calibrated for clock in clocks}
    unit = " or ".join(word for word, kind in (("min", True), ("frames", False)) if kind in timed)
    with drawing(into, size, (PAGE, 62)) as canvas:
        left, right = canvas.subplots(1, 2)
        right.axhline(0, color=GREY, linewidth=0.6)
        colours = [PALE] * len(others) + list(CATEGORIES)
        for clock, colour in zip(others + named, colours, strict=False):
            left.plot(clock.own, clock.canonical, color=colour, linewidth=0.9)
            right.plot(clock.canonical, clock.lead, color=colour, linewidth=0.9)
        left.set(title=f"Time warps onto {literal(target, 24)}", xlabel=f"The embryo's own time ({unit})")
        left.set_ylabel(canonical)
        right.set(title="Departure from a steady pace", xlabel=canonical)
        right.set_ylabel(f"Lead {canonical[canonical.index('(') :]}")
        labels = [f"{clock.pace:.2f}  {literal(clock.specimen, 30)}" for clock in named]
        labels += [counted(len(others), "other")] * bool(others)
        lines = [Line2D([], [], color=colour) for colour in [*CATEGORIES, PALE][: len(labels)]]
        canvas.legend(lines, labels, loc="outside right center", title="Pace", alignment="left")
    return canvas


def _read_knots(snapshot: Snapshot, specimen: str, target: str) -> _Warp:
    warp = read_warp(snapshot, specimen, target)
    assert warp
    own, canonical = warp.time, warp.target
    pace, start = np.polyfit(own, canonical, 1)
    return _Warp(specimen, own, canonical, pace, canonical - pace * own - start)
