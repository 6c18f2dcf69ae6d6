"""Read back how the members of a canonical specimen map onto it."""

import numpy as np

from embryodb.lineage.model import Floats
from embryodb.pooling.arrays import nearest
from embryodb.pooling.canonical import Mapped, Matches
from embryodb.pooling.motion import moved
from embryodb.pooling.timing import Warp
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage


def read_members(snapshot: Snapshot, canonical: str) -> dict[str, Mapped]:
    """The specimens that were averaged into a canonical one, each with its map onto it."""
    found = {}
    for row in snapshot.read("members", target=canonical).to_pylist():
        if row["averaged"]:
            transforms, matches, knots = (
                snapshot.read(table, row["specimen"], target=canonical)
                for table in ("transforms", "matches", "time_warps")
            )
            found[row["specimen"]] = Mapped(
                transforms["matrix"].combine_chunks().flatten().to_numpy().reshape(-1, 4, 4),
                Matches(*(matches[column].to_numpy() for column in ("cell", "target_cell", "probability"))),
                Warp(knots["time"].to_numpy(), knots["target_time"].to_numpy()) if len(knots) else None,
            )
    return found


def aligned_positions(snapshot: Snapshot, canonical: str, frame: int) -> dict[str, Floats]:
    """For each member, where it has each cell of a canonical frame, in canonical space; NaN if it does not.

    A cell that the member has a little earlier or later is read at the nearest moment of its life.
    """
    target = read_lineage(snapshot, canonical)
    rows = target.rows_at(frame)
    found = {}
    for name, mapped in read_members(snapshot, canonical).items():
        lineage, matches = read_lineage(snapshot, name), mapped.matches
        place = found[name] = np.full((len(rows), 3), np.nan)
        time = mapped.warp.inverse(target.time[rows[:1]]) if mapped.warp else lineage.times
        slack = np.diff(lineage.times).max(initial=0)
        if not len(time) or not lineage.times[0] - slack <= time[0] <= lineage.times[-1] + slack:
            continue
        cell_of = np.full(len(lineage.cells), -1)
        cell_of[matches.cell[::-1]] = matches.target[::-1]
        own = np.flatnonzero(np.isin(cell_of[lineage.cell], target.cell[rows]))
        own = own[np.argsort(-np.abs(lineage.time[own] - time[0]), kind="stable")]  # the nearest is set last
        position = moved(mapped.matrices[nearest(lineage.times, lineage.time[own])], lineage.position[own])
        place[np.searchsorted(target.cell[rows], cell_of[lineage.cell[own]])] = position
    return found
