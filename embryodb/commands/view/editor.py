"""What a page may ask of `view --edit`.

A request names nuclei by their rows in the commit that the page shows. An edit finds them again in the latest
commit, and adds to that, so that other tabs and commands lose nothing.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embryodb.atlas import transaction
from embryodb.commands.curate.edits import Edits
from embryodb.commands.track.proofreading import alternatives, has_tracks
from embryodb.commands.view.review import LISTED, Review
from embryodb.commands.view.stale import run_again, stale_runs
from embryodb.core.errors import ConflictError, EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.store.anchors import rows_of_source_ids
from embryodb.store.matches import partner_of
from embryodb.store.snapshot import open_snapshot
from embryodb.store.specimens import read_lineage
from embryodb.viewer.content import SpecimenContent

TRIES = 3  # of an edit that another writer overtakes
# For each edit, the number of nuclei and the types of its other arguments.
EDITS: dict[str, tuple[int, dict[str, Any]]] = {
    "accept": (1, {"kind": str}),
    "link": (2, {}),
    "divide": (3, {}),
    "cut": (1, {}),
    "add": (0, {"frame": int, "position": list}),
    "delete": (1, {}),
    "name": (1, {"name": str}),
    "state": (1, {"gene": str, "on": bool}),
    "match": (1, {"target": str, "cell": int}),
}

Request = dict[str, Any]
Reply = dict[str, Any]


class Editor:
    def __init__(self, atlas: Path) -> None:
        self.atlas, self._review = atlas, Review()
        self.actions: dict[str, Callable[[SpecimenContent, Request], Reply]] = {
            action.__name__: action
            for action in (self.review, self.candidates, self.edit, self.undo, self.rerun)
        }

    def review(self, seen: SpecimenContent, _: Request) -> Reply:
        found = self._review.concerns(seen.snapshot, seen.name, seen.lineage)
        return {
            "rows": [asdict(one) | seen.place(one.row) for one in found],
            "more": len(found) == LISTED,
            "stale": list(dict.fromkeys(run["stage"] for run in stale_runs(seen.snapshot))),
        }

    def candidates(self, seen: SpecimenContent, request: Request) -> Reply:
        """Where a nucleus may come from."""
        [row], lineage = _rows(seen.lineage, request, 1), seen.lineage
        if not has_tracks(lineage) or seen.about.kind != "live" or lineage.frame[row] == lineage.frame.min():
            return {"candidates": []}
        parent = int(lineage.predecessor[row])
        now = (
            {parent, *np.flatnonzero(lineage.predecessor == parent).tolist()} - {row}
            if parent >= 0
            else set()
        )
        return {
            "candidates": [
                asdict(one)
                | {
                    "nuclei": list(map(seen.place, one.nuclei)),
                    "current": set(one.nuclei) == now and one.kind != "spurious",
                }
                for one in alternatives(seen.snapshot, seen.name, lineage, row)
            ]
        }

    def edit(self, seen: SpecimenContent, request: Request) -> Reply:
        if (action := str(request.get("action"))) not in EDITS:
            raise EmbryoDBError(f"An edit is one of: {', '.join(EDITS)}.")
        count, types = EDITS[action]
        rows, options = _rows(seen.lineage, request, count), {name: request.get(name) for name in types}
        if wrong := [name for name, kind in types.items() if type(options[name]) is not kind]:
            raise EmbryoDBError(f"To {action}, give {listing(wrong)}.")
        if action == "add" and not all(type(one) in (int, float) for one in request["position"]):
            raise EmbryoDBError("A position is three numbers.")
        if action == "match":
            options = {
                "target": request["target"],
                "partner": _partner(seen, request["target"], request["cell"]),
            }
        for _ in range(TRIES - 1):
            with suppress(ConflictError):
                return self._commit(seen, action, rows, options)
        return self._commit(seen, action, rows, options)

    def _commit(self, seen: SpecimenContent, action: str, rows: list[int], options: Request) -> Reply:
        ids = seen.lineage.source_ids.take(np.array(rows, int))
        parameters = {"specimen": seen.name, "edit": action, "nuclei": ids.to_pylist(), **options}
        with transaction(self.atlas, "curate", parameters) as run:
            edits = Edits(run, seen.name, replace=False)
            message = getattr(edits, action)(*_found_again(seen.lineage, rows, ids, edits.stored), **options)
        if not run.commit:
            return {"message": "That is what the atlas already says."}
        return {"message": message, "commit": run.commit.number, "added": edits.added}

    def undo(self, _: SpecimenContent, request: Request) -> Reply:
        """Take back one of the page's own commits, unless that would take back a later one too."""
        with transaction(self.atlas, "undo", {"to": None}) as run:
            if (before := run.snapshot.manifest["previous"]) is None or before + 1 != request.get("commit"):
                raise EmbryoDBError(
                    "The atlas has changed since that edit, and undoing it would lose the later work. "
                    "Correct it with another edit, or see `embryodb log` and `embryodb undo`."
                )
            earlier = open_snapshot(
                self.atlas, before
            )  # held, so that `gc` spares its files until the commit
            run.restore(earlier.manifest)
        earlier.close()
        return {"message": "Undid the edit."}

    def rerun(self, *_: object) -> Reply:
        done, failed = [], []
        for run in stale_runs(open_snapshot(self.atlas)):
            try:
                run_again(self.atlas, run)
                done.append(run["stage"])
            except EmbryoDBError as error:
                failed.append(f"{run['stage']} failed: {error}")
        ran = [f"Ran {', '.join(dict.fromkeys(done))} again."] if done else []
        return {"message": "\n".join(ran + failed) or "Nothing is stale."}


def _rows(lineage: Lineage, request: Request, count: int) -> list[int]:
    rows = request.get("rows", [])
    if not (
        type(rows) is list
        and len(rows) == count
        and all(type(row) is int and 0 <= row < len(lineage) for row in rows)
    ):
        raise EmbryoDBError(f"That needs {count} of the specimen's nuclei.")
    return rows


def _found_again(seen: Lineage, rows: list[int], ids: pa.Array, now: Lineage) -> list[int]:
    found = rows_of_source_ids(now, ids)
    if (found < 0).any() or not (
        np.array_equal(seen.frame[rows], now.frame[found])
        and np.array_equal(seen.position[rows], now.position[found], equal_nan=True)
    ):
        raise EmbryoDBError(
            "Another tab or command has changed that nucleus. Nothing was written: look again."
        )
    return found.tolist()


def _partner(seen: SpecimenContent, target: str, cell: int) -> str | None:
    """A negative cell is none."""
    if cell < 0:
        return None
    lineage = read_lineage(seen.snapshot, target)
    if cell >= len(lineage.cells) or not (partner := partner_of(seen.snapshot, target, lineage, cell)):
        raise EmbryoDBError(f"{target} has no cell {cell} with a name of its own.")
    return partner
