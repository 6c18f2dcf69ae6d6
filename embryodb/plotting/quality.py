"""How well specimens matched their target."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from embryodb.atlas import AtlasLike, open
from embryodb.core.lineage import Floats
from embryodb.core.text import counted
from embryodb.plotting.paper import (
    BLUE,
    INK,
    PAGE,
    PALE,
    Canvas,
    Size,
    drawing,
    literal,
    points_of,
)
from embryodb.plotting.subjects import length_unit, target_of, time_label
from embryodb.store.members import best_matches
from embryodb.store.specimens import read_specimen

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
        grade = grade_of(best_matches(snapshot, row["specimen"], target)["probability"])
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
        draw_key(canvas, GRADES | ({"Failed": FAILED} if failed else {}))
    return canvas


def grade_of(probability: Floats) -> np.ndarray:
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


def draw_key(canvas: Canvas, colours: dict[str, str], *more: Line2D) -> None:
    handles = [*(Patch(color=colour, label=label) for label, colour in colours.items()), *more]
    canvas.legend(handles=handles, loc="outside lower center", ncols=len(handles))
