"""The `log` and `undo` commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embryodb.atlas import AtlasLike, open, transaction
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.text import aligned
from embryodb.store.history import kept_commits
from embryodb.store.snapshot import open_snapshot


@dataclass(frozen=True)
class Log:
    runs: list[dict[str, Any]]  # rows of `runs`, latest first
    kept: set[int]  # the commits that `undo` can return to

    def __str__(self) -> str:
        return aligned(
            ("commit", "started (UTC)", "command", "seconds", "kept", "specimens"),
            (
                (
                    run["commit"],
                    f"{run['started']:%Y-%m-%d %H:%M:%S}",
                    run["stage"],
                    round(run["seconds"], 1),
                    "yes" if run["commit"] in self.kept else "no",
                    listing(run["specimens"], 3),
                )
                for run in self.runs
            ),
        )


def log(atlas: AtlasLike) -> Log:
    """List the commits, latest first. The table `runs` has their options too."""
    opened = open(atlas)
    runs = opened.sql("FROM runs ORDER BY commit DESC", output="arrow").to_pylist()
    return Log(runs, set(kept_commits(Path(opened.snapshot.root))))


def undo(atlas: AtlasLike, *, to: int | None = None) -> str:
    """Take back the latest change, in a new commit. Run it again to go further back.

    Args:
        to: Return to the atlas as it was after this commit, which may be one that was undone.
    """
    with transaction(atlas, "undo", {"to": to}) as run:
        to = run.snapshot.manifest["previous"] if to is None else to
        if to is None or to > run.snapshot.manifest["commit"]:
            raise EmbryoDBError(
                f"{run.root} has no such commit to return to. `embryodb log` lists the commits."
            )
        earlier = open_snapshot(run.root, to)  # held, so that `gc` spares its files until the commit
        run.restore(earlier.manifest)
        head = run.snapshot.manifest["commit"]
        following = open(run.root).sql(f"FROM runs WHERE commit = {to + 1:d}", output="arrow").to_pylist()
    earlier.close()
    before = "".join(f", before {row['stage']} {listing(row['specimens'], 3)}".rstrip() for row in following)
    return f"The atlas is as it was after commit {to}{before}. To take that back: undo --to {head}"
