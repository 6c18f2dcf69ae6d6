"""Read back how the members of a canonical specimen map onto it."""

from embryodb.mapped import Mapped, Matches, Warp
from embryodb.store.snapshot import Snapshot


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
