"""Read back how specimens map onto a target, and how the members of a canonical one vary."""

import numpy as np
import pyarrow.compute as pc

from embryodb.core.lineage import Floats, Lineage
from embryodb.core.transforms import Correspondence, Matches, Warp
from embryodb.store.snapshot import Snapshot


def read_members(snapshot: Snapshot, canonical: str) -> dict[str, Correspondence]:
    """The specimens that were averaged into a canonical one, each with its map onto it."""
    found = {}
    for row in snapshot.read("members", target=canonical).to_pylist():
        if row["averaged"]:
            transforms, matches = (
                snapshot.read(table, row["specimen"], target=canonical) for table in ("transforms", "matches")
            )
            found[row["specimen"]] = Correspondence(
                transforms["matrix"].combine_chunks().flatten().to_numpy().reshape(-1, 4, 4),
                Matches(*(matches[column].to_numpy() for column in ("cell", "target_cell", "probability"))),
                read_warp(snapshot, row["specimen"], canonical),
            )
    return found


def read_warp(snapshot: Snapshot, specimen: str, target: str) -> Warp | None:
    """From a movie's time to its target's."""
    knots = snapshot.read("time_warps", specimen, target=target)
    return Warp(knots["time"].to_numpy(), knots["target_time"].to_numpy()) if len(knots) else None


def best_matches(snapshot: Snapshot, specimen: str, target: str) -> dict[str, np.ndarray]:
    """Columns of `matches` with an entry for each cell. Without a match, its probability is 0 and the rest -1."""
    matches = snapshot.read("matches", specimen, target=target).filter(pc.field("rank") == 1)
    count, best = sum(part["rows"] for part in snapshot.parts("cells", specimen)), {}
    for column, none in (("probability", 0.0), ("target_cell", -1), ("target_frame", -1)):
        best[column] = np.full(count, none)
        best[column][matches["cell"].to_numpy()] = matches[column].fill_null(none).to_numpy()
    return best


def read_variation(snapshot: Snapshot, canonical: str, lineage: Lineage) -> dict[str, Floats]:
    """For each row, `n_embryos`, `presence` and the 3 by 3 `covariance`, which is NaN with only one embryo."""
    table = snapshot.read("canonical_positions", canonical)
    table = table.take(np.argsort(lineage.rows_in(table["cell"], table["frame"])))
    entries = [table["cov_" + "".join(sorted(a + b))].to_numpy() for a in "xyz" for b in "xyz"]
    found = {name: table[name].to_numpy() for name in ("n_embryos", "presence")}
    return found | {"covariance": np.column_stack(entries).reshape(-1, 3, 3)}
