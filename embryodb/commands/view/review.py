"""What most needs a look in a specimen, worst first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from embryodb.atlas import Atlas
from embryodb.commands.track.proofreading import Judgement, has_tracks
from embryodb.commands.view.stale import before_edits
from embryodb.core.arrays import Ints
from embryodb.core.lineage import Lineage
from embryodb.store.anchors import middle_rows, rows_of_source_ids
from embryodb.store.curation import curated_links
from embryodb.store.matches import best_matches
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage
from embryodb.tracking.parameters import LEAST_ERROR
from embryodb.tracking.proofreading import worst_first

LISTED = 300  # rows; more follow as those are settled
WEAK = 0.9  # the probability below which a match is listed
UNCERTAIN = (
    0.5  # stands for the probability of an error where there is none: no match, or a departure from the tree
)


@dataclass(frozen=True)
class Concern:
    kind: str  # link, match, name or departure
    row: int
    error: float  # how many errors are expected there
    text: str
    target: str | None = None


class Review:
    """It remembers its slow parts, so that the list is quick to make again after an edit."""

    def __init__(self) -> None:
        self._judged: dict[str, Judgement] = {}
        self._matched: dict[tuple[str, ...], tuple[pa.Array, list[Concern]]] = {}

    def concerns(self, snapshot: Snapshot, specimen: str, lineage: Lineage) -> list[Concern]:
        reviews, settled = snapshot.read("reviews", specimen), set()
        for kind, row in zip(
            reviews["kind"].to_pylist(), rows_of_source_ids(lineage, reviews["source_id"]), strict=True
        ):
            settled.add((kind, row))
        for kind, table in (("name", "curated_names"), ("match", "curated_matches")):
            rows = rows_of_source_ids(lineage, snapshot.read(table, specimen)["source_id"])
            settled |= {
                (kind, row) for row in np.flatnonzero(np.isin(lineage.cell, lineage.cell[rows[rows >= 0]]))
            }
        found = [
            *self._of_links(
                snapshot, specimen, lineage, [row for kind, row in settled if kind == "link" and row >= 0]
            ),
            *(
                one
                for one in self._of_matches(snapshot, specimen, lineage)
                if (one.kind, one.row) not in settled
            ),
        ]
        return sorted(found, key=lambda one: -one.error)[:LISTED]

    def _of_links(
        self, snapshot: Snapshot, specimen: str, lineage: Lineage, accepted: list[int]
    ) -> Iterator[Concern]:
        if not has_tracks(lineage) or snapshot.parts("canonical_cells", specimen):
            return
        if not (link_errors := specimen in self._judged and self._judged[specimen].carried_to(lineage)):
            self._judged = {specimen: Judgement.of(snapshot, specimen, lineage)}
            link_errors = self._judged[specimen].link_errors
        error, parent, index = link_errors.error.copy(), lineage.predecessor, lineage.frame_index
        # A missed or spurious nucleus breaks a track even where no link is wrong, so every break is listed.
        broken = index - np.where(parent < 0, -1, index[parent]) > 1
        error[broken] = error[broken].clip(LEAST_ERROR)
        error[accepted] = error[curated_links(snapshot, specimen, lineage)[0][1]] = 0
        rows, expected = worst_first(parent, replace(link_errors, error=error), LISTED)
        for row, errors in zip(rows.tolist(), expected.tolist(), strict=True):
            if parent[row] < 0:
                text = "Track starts"
            elif lineage.cell[parent[row]] != lineage.cell[row]:
                text = "Division"
            else:
                text = "Link" if index[row] - index[parent[row]] == 1 else "Link over a gap"
            yield Concern("link", row, errors, text)

    def _of_matches(self, head: Snapshot, specimen: str, lineage: Lineage) -> Iterator[Concern]:
        """An edit retires the matches, so until they are made again the last ones stand in."""
        snapshot = next(
            (one for one in chain([head], before_edits(head)) if one.parts("matches", specimen)), None
        )
        if snapshot is None:
            return
        parts = tuple(part["id"] for part in snapshot.parts("matches", specimen))
        if parts not in self._matched:
            then = read_lineage(snapshot, specimen)
            found = list(_matching_concerns(snapshot, specimen, then))
            self._matched = {parts: (then.source_ids.take(np.array([one.row for one in found], int)), found)}
        ids, found = self._matched[parts]
        for one, row in zip(found, rows_of_source_ids(lineage, ids).tolist(), strict=True):
            if row >= 0:
                yield replace(one, row=row, text=one.text + " (stale)" * (snapshot is not head))


def _matching_concerns(snapshot: Snapshot, specimen: str, lineage: Lineage) -> Iterator[Concern]:
    middle: Ints = middle_rows(lineage)
    for target in (part["target"] for part in snapshot.parts("matches", specimen)):
        best = best_matches(snapshot, specimen, target)
        matched = best["target_cell"] >= 0
        for cell in np.flatnonzero((best["probability"] < WEAK) & (matched | (len(lineage.frames) == 1))):
            error, text = (
                (1 - best["probability"][cell], "Weak match") if matched[cell] else (UNCERTAIN, "No match")
            )
            yield Concern("match", int(middle[cell]), float(error), text, target)
    for row in snapshot.read("name_conflicts", specimen).to_pylist():
        text = f"Seems to be {row['canonical_name']}"
        yield Concern("name", int(middle[row["cell"]]), row["probability"], text, row["target"])
    if len(lineage.frames) > 1 and snapshot.parts("members", specimen):
        with Atlas(snapshot.root, commit=snapshot.manifest["commit"]) as atlas:
            query = "SELECT cell, frame, problem, target FROM likely_errors WHERE specimen = ?"
            for cell, frame, problem, target in atlas.sql(query, [specimen], output="relation").fetchall():
                yield Concern(
                    "departure", int(lineage.rows_in(cell, frame)), UNCERTAIN, problem.capitalize(), target
                )
