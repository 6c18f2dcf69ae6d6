"""The `log` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embryodb.atlas import AtlasLike, open
from embryodb.core.errors import listing
from embryodb.core.report import Record, Report
from embryodb.store.history import kept_commits
from embryodb.store.parquet import readable_runs


@dataclass(frozen=True)
class Log(Report):
    runs: list[dict[str, Any]]  # rows of `runs`, latest first
    kept: set[int]  # the commits that `undo` can return to

    def records(self) -> list[Record]:
        return [
            {
                "commit": run["commit"],
                "started (UTC)": run["started"].replace(microsecond=0),
                "command": run["stage"],
                "seconds": round(run["seconds"], 1),
                "kept": "yes" if run["commit"] in self.kept else "no",
                "specimens": listing(run["specimens"], 3),
            }
            for run in self.runs
        ]


def log(atlas: AtlasLike) -> Log:
    """List the commits, latest first. The table `runs` has their options too."""
    snapshot = open(atlas).snapshot
    return Log(readable_runs(snapshot)[::-1], set(kept_commits(Path(snapshot.root))))
