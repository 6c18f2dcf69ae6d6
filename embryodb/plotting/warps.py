"""How the clocks of pooled embryos map onto the canonical one."""

from dataclasses import dataclass

import numpy as np
from matplotlib.lines import Line2D

from embryodb.atlas import AtlasLike, open
from embryodb.core.lineage import Floats
from embryodb.core.text import counted
from embryodb.plotting.paper import GREY, PAGE, PALE, Canvas, Size, drawing, literal
from embryodb.plotting.subjects import target_of, time_label
from embryodb.store.members import read_warp
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_specimen
from embryodb.viewer.palettes import CATEGORIES


@dataclass(frozen=True)
class Clock:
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
        _read_clock(snapshot, part["specimen"], target)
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


def _read_clock(snapshot: Snapshot, specimen: str, target: str) -> Clock:
    warp = read_warp(snapshot, specimen, target)
    assert warp
    own, canonical = warp.time, warp.target
    pace, start = np.polyfit(own, canonical, 1)
    return Clock(specimen, own, canonical, pace, canonical - pace * own - start)
