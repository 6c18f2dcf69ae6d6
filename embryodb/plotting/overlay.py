"""One fixed specimen on its target."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from embryodb.atlas import Atlas, AtlasLike, open
from embryodb.commands.transform_points import transform_points
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Floats, Ints
from embryodb.plotting.paper import GREY, PAGE, Canvas, Size, drawing, literal, points_of
from embryodb.plotting.quality import CURE, GRADES, draw_key, grade_of
from embryodb.plotting.subjects import length_unit, target_of, the_only
from embryodb.store.members import best_matches
from embryodb.store.specimens import read_lineage, read_specimen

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
    opened = open(atlas)
    snapshot = opened.snapshot
    to = target_of(snapshot, "registrations", to, CURE, specimen)
    rows = snapshot.read("registrations", specimen, target=to).to_pylist()
    stages = {row["specimen"]: row["target_time"] for row in rows if row["target_time"] is not None}
    specimen = specimen or the_only(list(stages), "registered fixed specimen", snapshot)
    if specimen not in stages:
        raise EmbryoDBError(
            f"{specimen} is no fixed specimen that has matches in {to}. See the table registrations."
        )
    about, overlay = read_specimen(snapshot, to), _read(opened, specimen, to, stages[specimen])
    unit, title = length_unit(about), f"{literal(specimen)} on {literal(to, 24)}"
    if len(snapshot.read("frames", to)) > 1:
        title += f" at {stages[specimen]:.4g} {'min' if about.time_calibrated else 'frames'}"
    low, high = np.percentile(np.vstack([overlay.target, overlay.moved]), [0, 100], axis=0)
    reach = 0.54 * np.array([high[0] - low[0], *[(high - low)[1:].max()] * 2])  # one scale for both views
    limits, views = (low + high)[:, None] / 2 + np.outer(reach, [-1, 1]), 2 if high[2] > low[2] else 1
    with drawing(into, size, (PAGE, np.clip(24 + 55 * reach[1] / reach[0], 50, 110))) as canvas:
        *sides, spread = canvas.subplots(1, views + 1, width_ratios=[2] * views + [1])
        for up, axes in enumerate(sides, 1):
            _draw_view(
                axes, overlay, [0, up], np.clip(6 * points_of(canvas)[0] / len(overlay.moved), 0.3, 14)
            )
            axes.set(xlabel=f"x ({unit})", ylabel=f"{'xyz'[up]} ({unit})", xlim=limits[0], ylim=limits[up])
        sides[0].set_title(title)
        distance = np.linalg.norm(overlay.ties[:, 0] - overlay.ties[:, 1], axis=1)
        grade = overlay.grade[overlay.grade < 3]
        spread.hist([distance[grade == one] for one in range(3)], 20, stacked=True, color=COLOURS[:3])
        spread.set(xlabel=f"Distance to match ({unit})", ylabel="Nuclei", xlim=(0, None))
        draw_key(
            canvas, GRADES, Line2D([], [], ls="", marker="o", mfc="none", mec=GREY, ms=4, label="Target")
        )
    return canvas


def _read(atlas: Atlas, specimen: str, to: str, stage: float) -> Overlay:
    snapshot = atlas.snapshot
    moved = transform_points(atlas, specimen, read_lineage(snapshot, specimen).position, to=to)
    target, best = read_lineage(snapshot, to), best_matches(snapshot, specimen, to)
    matched = best["probability"] > 0
    partners = target.rows_in(best["target_cell"][matched], best["target_frame"][matched])
    ties = np.stack([moved[matched], target.position[partners]], axis=1)
    shown = np.union1d(target.rows_near(stage), partners)
    return Overlay(moved, grade_of(best["probability"]), ties, target.position[shown])


def _draw_view(axes: Axes, overlay: Overlay, view: list[int], dot: float) -> None:
    order, line = np.argsort(overlay.grade), dot**0.5 / 8  # sure ones first, so that they hide no doubt
    target, moved = overlay.target[:, view], overlay.moved[order][:, view]
    axes.scatter(target[:, 0], target[:, 1], s=dot, c="none", edgecolors=GREY, linewidths=line)
    axes.add_collection(LineCollection(list(overlay.ties[:, :, view]), colors=GREY, linewidths=line))
    axes.scatter(moved[:, 0], moved[:, 1], s=dot, c=COLOURS[overlay.grade[order]], linewidths=0, zorder=3)
    axes.set(aspect="equal", anchor="N")
    for layer in axes.collections:
        layer.set_rasterized(len(order) > MOST_VECTORS)
