"""How well specimens matched their target."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from embryodb.atlas import AtlasLike, open
from embryodb.errors import EmbryoDBError
from embryodb.lineage.model import Floats
from embryodb.plotting.paper import (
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
from embryodb.plotting.subjects import length_unit, target_of, the_only, time_label
from embryodb.registration.applying import transform_points
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.text import counted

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
        grade = _grade(_best_matches(snapshot, row["specimen"], target)["probability"])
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
        _key(canvas, GRADES | ({"Failed": FAILED} if failed else {}))
    return canvas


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
    snapshot = (opened := open(atlas)).snapshot
    to = target_of(snapshot, "registrations", to, CURE)
    rows = snapshot.read("registrations", target=to).to_pylist()
    stages = {row["specimen"]: row["target_time"] for row in rows if row["target_time"] is not None}
    specimen = specimen or the_only(list(stages), "registered fixed specimen", snapshot)
    if snapshot.require(specimen) not in stages:
        raise EmbryoDBError(
            f"{specimen} is no fixed specimen that has matches in {to}. See the table registrations."
        )
    about, target = read_specimen(snapshot, to), read_lineage(snapshot, to)
    moved = transform_points(opened, specimen, read_lineage(snapshot, specimen).position, to=to)
    best, frame = (
        _best_matches(snapshot, specimen, to),
        target.frames[abs(target.times - stages[specimen]).argmin()],
    )
    matched, grade = best["probability"] > 0, _grade(best["probability"])
    partners = target.rows_in(best["target_cell"][matched], best["target_frame"][matched])
    ties = np.stack([moved[matched], target.position[partners]], axis=1)
    behind = target.position[np.union1d(target.rows_at(frame), partners)]
    unit, colours = length_unit(about), np.array(list(GRADES.values()))
    views = [(0, 1), (0, 2)] if np.ptp(behind[:, 2]) else [(0, 1)]
    low, high = np.percentile(np.vstack([behind, moved]), [0, 100], axis=0)
    reach = 0.54 * np.array([high[0] - low[0], *[(high - low)[1:].max()] * 2])  # so that the views match
    limits = (low + high)[:, None] / 2 + np.outer(reach, [-1, 1])
    with drawing(into, size, (PAGE, np.clip(24 + 55 * reach[1] / reach[0], 50, 110))) as canvas:
        *sides, spread = canvas.subplots(1, len(views) + 1, width_ratios=[2] * len(views) + [1])
        dot = np.clip(6 * points_of(canvas)[0] / len(moved), 0.3, 14)
        for axes, view in zip(sides, views, strict=True):
            rings = axes.scatter(
                *behind[:, view].T, s=dot, c="none", edgecolors=GREY, linewidths=dot**0.5 / 8
            )
            axes.add_collection(LineCollection(list(ties[:, :, view]), colors=GREY, linewidths=dot**0.5 / 8))
            axes.scatter(*moved[:, view].T, s=dot, c=colours[grade], linewidths=0, zorder=3)
            axes.set(xlabel=f"x ({unit})", ylabel=f"{'xyz'[view[1]]} ({unit})")
            axes.set(aspect="equal", anchor="N", xlim=limits[0], ylim=limits[view[1]])
            for layer in axes.collections:
                layer.set_rasterized(len(moved) > 3000)
        stage = f" at {stages[specimen]:.4g} {'min' if about.time_calibrated else 'frames'}" * (
            len(target.frames) > 1
        )
        sides[0].set_title(f"{literal(specimen)} on {literal(to, 24)}{stage}")
        distance = np.linalg.norm(ties[:, 0] - ties[:, 1], axis=1)
        spread.hist(
            [distance[grade[matched] == one] for one in range(3)], 20, stacked=True, color=colours[:3]
        )
        spread.set(xlabel=f"Distance to match ({unit})", ylabel="Nuclei", xlim=(0, None))
        rings.set_label("Target")
        _key(canvas, GRADES, rings)
    return canvas


def _best_matches(snapshot: Snapshot, specimen: str, target: str) -> dict[str, np.ndarray]:
    """Columns of `matches` with an entry for each cell, which is 0 where it has no match."""
    matches = snapshot.read("matches", specimen, target=target).filter(pc.field("rank") == 1)
    count, best = sum(part["rows"] for part in snapshot.parts("cells", specimen)), {}
    for column, kind in (("probability", float), ("target_cell", int), ("target_frame", int)):
        best[column] = np.zeros(count, kind)
        best[column][matches["cell"].to_numpy()] = matches[column].fill_null(0).to_numpy()
    return best


def _grade(probability: Floats) -> np.ndarray:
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


def _key(canvas: Canvas, colours: dict[str, str], *more: Any) -> None:
    handles = [*(Patch(color=colour, label=label) for label, colour in colours.items()), *more]
    canvas.legend(handles=handles, loc="outside lower center", ncols=len(handles))
