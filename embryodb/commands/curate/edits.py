"""The single corrections of proofreading. Each takes rows of the stored lineage, and says what it did."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from embryodb.commands.curate.curator import Curator, Row
from embryodb.commands.track.proofreading import has_tracks, solved_again
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import FARTHEST
from embryodb.core.lineage import Lineage
from embryodb.core.text import counted
from embryodb.spec import Key
from embryodb.spec.manifest import key_of
from embryodb.store.anchors import anchored_keys, id_columns, without_repeats
from embryodb.store.annotations import resolve_annotations
from embryodb.store.curated_nuclei import Place, record, with_nuclei
from embryodb.store.curation import with_curated_links
from embryodb.store.genes import VALUES
from embryodb.store.matches import apply_curated_matches
from embryodb.store.specimens import LONGEST_NAME, read_lineage, read_uncurated, write_lineage


class Edits(Curator):
    added: int | None = None  # the id of a new nucleus

    def link(self, one: int, other: int) -> str:
        """The later nucleus is the only successor of the earlier."""
        source, target = sorted((one, other), key=lambda row: self.stored.frame[row])
        return "Linked them." + self._set_children(source, [target])

    def divide(self, mother: int, one: int, other: int) -> str:
        if one == other:
            raise EmbryoDBError("A division has two daughters. Choose another nucleus for the second.")
        return "Marked the division." + self._set_children(mother, [one, other])

    def cut(self, row: int) -> str:
        """The nucleus does not come from its present parent."""
        if (parent := int(self.stored.predecessor[row])) < 0:
            raise EmbryoDBError("No link leads to that nucleus.")
        self._record_links([(parent, row, False)])
        return "Cut the link." + self._write(self._uncurated(), self.stored.nucleus[[parent, row]])

    def accept(self, row: int, kind: str) -> str:
        """It is right as it is. Of links, that pins those into and out of the nucleus, and that to its sister."""
        rows = [row]
        if kind == "link" and not self.canonical:
            parent = self.stored.predecessor
            rows += [*self._children(row), *(self._children(parent[row]) if parent[row] >= 0 else ())]
            self._record_links([(int(parent[one]), one, True) for one in rows if parent[one] >= 0])
        self.merge("reviews", [{"source_id": self._id(one), "kind": kind} for one in rows])
        return "Accepted."

    def add(self, frame: int, position: Sequence[float]) -> str:
        lineage, place = self._uncurated(), Place(frame, np.array(position, np.float32).astype(float))
        if (
            frame not in lineage.frames
            or place.position.shape != (3,)
            or not all(abs(place.position) < FARTHEST)
        ):
            raise EmbryoDBError("A new nucleus needs one of the specimen's frames, and x, y and z.")
        if not len(lineage):
            raise EmbryoDBError(f"{self.specimen} has no nuclei yet. Run `segment` first.")
        if (lineage.position[lineage.rows_at(frame)] == place.position).all(axis=1).any():
            raise EmbryoDBError("There is a nucleus there already. Click where the new one is.")
        lineage = with_nuclei(lineage, [], [place])
        record(self.run, self.specimen, lineage, row := int(lineage.nucleus.argmax()), "added")
        self.added = int(lineage.nucleus[row])
        target = _gap_through(self.stored, place)
        if target is not None:  # the solver may not change an imported link
            new, source = lineage.source_ids[row].as_py(), self.stored.predecessor[target]
            self._record_ids([(self._id(source), new, True), (new, self._id(target), True)])
        return "Added a nucleus." + self._write(lineage, [self.added])

    def delete(self, row: int) -> str:
        lineage, stored, nucleus = self._uncurated(), self.stored, self.stored.nucleus[row]
        if len(lineage) == 1:
            raise EmbryoDBError("That is the only nucleus. `embryodb remove` takes a specimen away.")
        record(self.run, self.specimen, stored, row, "deleted")
        self._release(row)
        for part in self.run.snapshot.parts(VALUES, self.specimen):
            values = self.run.read(key := key_of(VALUES, part)).filter(pc.field("nucleus") != nucleus)
            self.run.put(VALUES, values, specimen=key.specimen, gene=key.gene)
        near = np.setdiff1d(stored.rows_at(stored.frame[row]), [row])
        near = near[np.argsort(np.linalg.norm(stored.position[near] - stored.position[row], axis=1))[:1]]
        seeds = np.setdiff1d([stored.predecessor[row], *self._children(row), *near], [-1]).astype(int)
        lineage = with_nuclei(lineage, lineage.rows_of([nucleus]).tolist(), [])
        self._keep_links(with_nuclei(stored, [row], []), lineage)
        return "Deleted the nucleus." + self._write(lineage, stored.nucleus[seeds])

    def name(self, row: int, name: str) -> str:
        if not (name := name.strip()) or len(name) > LONGEST_NAME or not name.isprintable():
            raise EmbryoDBError(f"A name has 1 to {LONGEST_NAME} printable characters.")
        cell = self.stored.cell[row]
        self.record_names([{**self.key(self.middle[cell], None), "name": name}])
        lineage = read_lineage(self.run.snapshot, self.specimen, features=True, renamed=False)
        resolve_annotations(self.run, self.specimen, lineage)
        return f"Named the cell {name}."

    def state(self, row: int, gene: str, on: bool) -> str:
        """For the whole life of the nucleus's cell."""
        if (gene := self.run.snapshot.gene(gene)) not in self.run.snapshot.genes:
            raise EmbryoDBError(f"The atlas has no gene {gene}.")
        cell = int(self.stored.cell[row])
        key = self.key(self.middle[cell], self.shown.cells.name[cell] or str(cell))
        own = set(self.stored.source_ids[slice(*self.stored.cells.start[cell : cell + 2])].to_pylist())
        self.merge(
            "curated_states",
            [{**key, "time": None, "phase": None, "state": int(on)}],
            gene,
            overridden=lambda old: (
                old["source_id"] in own or (self.canonical and old["cell_name"] == key["cell_name"])
            ),
        )
        return f"Set {gene} {'on' if on else 'off'} in the cell."

    def match(self, row: int, target: str, partner: str | None) -> str:
        """`partner` is from `partner_of`, and None says that the cell has no match."""
        if not self.run.snapshot.parts("matches", self.specimen, target=target):
            raise EmbryoDBError(f"{self.specimen} has no matches in {target} now. Rerun what is stale first.")
        # Two nuclei of a stain are never one cell.
        fixed = len(self.stored.frames) == 1 and partner is not None
        self.merge(
            "curated_matches",
            [{"source_id": self._id(self.middle[self.stored.cell[row]]), "partner": partner}],
            target=target,
            overridden=lambda old: fixed and old["partner"] == partner,
        )
        apply_curated_matches(self.run, self.specimen, target)
        return "Set the match." if partner else "The cell now has no match."

    def _id(self, row: int) -> str:
        return self.stored.source_ids[row].as_py()

    def _children(self, row: int) -> list[int]:
        return np.flatnonzero(self.stored.predecessor == row).tolist()

    def _uncurated(self) -> Lineage:
        if self.canonical:
            raise EmbryoDBError(
                f"{self.specimen} takes its nuclei and links from its members. Edit one of those."
            )
        self.stored.require_positions(self.specimen, "editing")
        return read_uncurated(self.run.snapshot, self.specimen)

    def _set_children(self, source: int, targets: list[int]) -> str:
        lineage, stored = self._uncurated(), self.stored
        if (stored.frame[targets] <= stored.frame[source]).any():
            raise EmbryoDBError(
                "A link goes to a later frame. Choose nuclei of different frames, the mother first."
            )
        former = [row for row in self._children(source) if row not in targets]
        self._record_links([(source, row, row in targets) for row in (*former, *targets)])
        while True:  # until the solver gives the source no further child
            solved, changed = self._solved(lineage, stored.nucleus[[source, *targets, *former]])
            children = solved.nucleus[solved.predecessor == solved.rows_of([stored.nucleus[source]])]
            if not (further := set(stored.rows_of(children).tolist()) - {*targets, *former}):
                return self._store(solved, changed)
            self._record_links([(source, row, False) for row in further])
            former += further

    def _record_links(self, links: list[tuple[int, int, bool]]) -> None:
        self._record_ids([(self._id(source), self._id(target), linked) for source, target, linked in links])

    def _record_ids(self, links: list[tuple[str, str, bool]]) -> None:
        rows: list[Row] = [dict(zip(("source", "target", "linked"), link, strict=True)) for link in links]
        pinned = {row["target"] for row in rows if row["linked"]}
        self.merge("curated_links", rows, overridden=lambda old: old["linked"] and old["target"] in pinned)

    def _keep_links(self, wanted: Lineage, uncurated: Lineage) -> None:
        """Curate the links that close a track over a deleted nucleus, where that nucleus's own were curated."""
        curated = with_curated_links(uncurated, self.run.read(Key("curated_links", self.specimen)))
        goal, now = (
            np.append(self.stored.rows_of(one.nucleus), -1)[one.predecessor[one.rows_of(wanted.nucleus)]]
            for one in (wanted, curated)
        )
        rows = self.stored.rows_of(wanted.nucleus)
        if links := [
            (int(goal[at] if goal[at] >= 0 else now[at]), int(rows[at]), bool(goal[at] >= 0))
            for at in np.flatnonzero(goal != now)
        ]:
            self._record_links(links)

    def _release(self, row: int) -> None:
        """Move what was said of a nucleus's cell to another of its nuclei, and drop what was said of it alone."""
        gone, (first, stop) = self._id(row), self.stored.cells.start[self.stored.cell[row] :][:2]
        heir = self._id(row - 1 if row > first else row + 1) if stop - first > 1 else None
        for key in anchored_keys(self.run.snapshot, self.specimen):
            before, columns = self.run.read(key), id_columns(key.table)
            rows = before.to_pylist()
            if heir and key.table not in ("curated_links", "reviews", "meshes"):
                rows = [one | {"source_id": heir} if one["source_id"] == gone else one for one in rows]
            rows = [one for one in rows if all(one[column] != gone for column in columns)]
            if not (after := before.from_pylist(rows, before.schema)).equals(before):
                self.run.amend(key, without_repeats(key.table, after))

    def _write(self, lineage: Lineage, seeds: Sequence[int] | np.ndarray) -> str:
        """Store an uncurated lineage, after solving it again around the nuclei with these ids."""
        return self._store(*self._solved(lineage, seeds))

    def _solved(self, lineage: Lineage, seeds: Sequence[int] | np.ndarray) -> tuple[Lineage, int]:
        if not (has_tracks(lineage) and len(seeds)):
            return lineage, 0
        return solved_again(self.run.staged, self.specimen, lineage, lineage.rows_of(seeds))

    def _store(self, lineage: Lineage, changed: int) -> str:
        self.run.guard([Key("curated_links", self.specimen)])
        write_lineage(self.run, self.specimen, lineage, same_nuclei=True)
        return f" Solving its neighbourhood again changed {counted(changed, 'link')}." * bool(changed)


def _gap_through(lineage: Lineage, place: Place) -> int | None:
    """The later row of a link that skips a place's frame, and passes it within half the way to any nucleus."""
    source = lineage.predecessor
    over = np.flatnonzero(
        (source >= 0) & (lineage.frame[source] < place.frame) & (lineage.frame > place.frame)
    )
    if not len(over):
        return None
    before, after = lineage.position[source[over]], lineage.position[over]
    share = (place.frame - lineage.frame[source[over]]) / (lineage.frame[over] - lineage.frame[source[over]])
    missed = np.linalg.norm(before + share[:, None] * (after - before) - place.position, axis=1)
    others = np.linalg.norm(lineage.position[lineage.rows_at(place.frame)] - place.position, axis=1)
    return int(over[missed.argmin()]) if missed.min() < others.min(initial=np.inf) / 2 else None
