"""The results that curation retired, and running the commands that made them again."""

import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.store.parquet import readable_runs
from embryodb.store.snapshot import Snapshot, open_snapshot

STAGES = ("pool", "register", "resample", "express", "map-scrna", "compare")  # in the order to run them
EDITS = ("curate", "undo")
DELIBERATE = ("import", "remove", "rename")  # what went before one of these was perhaps meant to go
MOST_SESSIONS = 5  # runs of edits that are looked back over

Run = dict[str, Any]  # a row of `runs`


def before_edits(head: Snapshot) -> Iterator[Snapshot]:
    """The atlas before each of the last runs of edits, latest first."""
    stages = {run["commit"]: run["stage"] for run in readable_runs(head)}
    commits = []
    for commit in sorted(stages, reverse=True):
        if stages[commit] not in EDITS and stages.get(commit + 1) in EDITS:
            commits.append(commit)
        if stages[commit] in DELIBERATE:
            break
    for commit in commits[:MOST_SESSIONS]:
        with suppress(EmbryoDBError):  # `gc` has taken it
            yield open_snapshot(head.root, commit)


def stale_runs(head: Snapshot) -> list[Run]:
    """The runs whose results are gone since an edit."""
    gone: dict[object, str] = {}
    for earlier in before_edits(head):
        gone = {key: part["run"] for key, part in earlier.by_key.items() if key not in head.by_key} | gone
    ids = set(gone.values())
    runs = [run for run in readable_runs(head) if run["run"] in ids and run["stage"] in STAGES]
    return sorted(runs, key=lambda run: (STAGES.index(run["stage"]), run["commit"]))


def run_again(atlas: Path, run: Run) -> None:
    """With the options that it was given."""
    command = getattr(embryodb, run["stage"].replace("-", "_"))
    given, options = {"seed": run["seed"]} | json.loads(run["parameters"]), {}
    several: list[str] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            several = given.get(name) or []
        elif given.get(name) is not None:
            options[name] = given[name]
    command(atlas, *several, **options)
