"""A run's changes to an atlas, which land all together or not at all."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from embryodb import __version__
from embryodb.errors import ConflictError, EmbryoDBError, listing
from embryodb.spec import IMAGES, Key, Manifest, Part
from embryodb.spec.manifest import key_of
from embryodb.store import publishing
from embryodb.store.changes import Changes, stages_to_rerun, steps_after
from embryodb.store.checking import broken_rules
from embryodb.store.drafts import Drafts
from embryodb.store.locks import commit_lock, hold, run_lock
from embryodb.store.parquet import Rows
from embryodb.store.snapshot import Parts, Snapshot, open_snapshot, parts_of, read_manifest, with_parts

# The digest of the study's step that is being run, which its parts record.
STEP: ContextVar[str | None] = ContextVar("step", default=None)


@dataclass(frozen=True)
class Commit:
    number: int
    run: str
    rerun: list[str]  # the stages whose results it retired


class Transaction:
    """Use it in a `with` block, which commits on leaving without an error. `Atlas.transaction` makes one.

    Stages read `snapshot`, and `put` parts with the keys that they were derived from.
    """

    def __init__(
        self,
        root: Path,
        stage: str,
        parameters: Mapping[str, object],
        *,
        script: publishing.Script,
        seed: int | None = None,
        create: bool = False,
    ) -> None:
        self.root, self.stage, self.parameters, self.seed = root, stage, dict(parameters), seed
        self.run = secrets.token_hex(6)
        self.commit: Commit | None = None  # set on leaving the block, unless nothing changed
        self._script, self._create = script, create
        self._started, self._clock = datetime.now(UTC).replace(tzinfo=None), time.perf_counter()
        self._drafts = Drafts(root, self.run, stage)
        self._changes = Changes()
        self._restored: Manifest | None = None
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._had_folder = self.root.exists()
        self._created = self._create and publishing.create(self.root, self._script)
        read_manifest(self.root)  # refuse what is no atlas before writing a lock into it
        with commit_lock(self.root):
            self._claim(self.run)
            self.snapshot = open_snapshot(self.root)
        self._held.callback(self.snapshot.close)
        self._genes = {
            part["gene"].lower(): part["gene"] for part in self.snapshot.by_key.values() if "gene" in part
        }
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            with self._held:
                try:
                    if kind is None and (self._changes.parts or self._changes.cleared or self._restored):
                        self._commit()
                finally:
                    self._delete_unpublished()
        finally:
            resumable = not isinstance(error, EmbryoDBError) and any(self.root.glob("staging/*"))
            if self._created and not self.commit and not resumable:
                publishing.discard_if_empty(self.root, keep_folder=self._had_folder)

    def gene(self, name: str) -> str:
        """The atlas's spelling of a gene."""
        return self._genes.setdefault(name.lower(), name)

    def put(
        self,
        table: str,
        rows: Rows,
        *,
        specimen: str,
        gene: str | None = None,
        target: str | None = None,
        name: str | None = None,
        inputs: Iterable[Key] = (),
        same_content: bool = False,
    ) -> None:
        """Write the part with this key, replacing any earlier one.

        Args:
            rows: Columns by name. Those of the key are filled in, and optional ones may be left out.
            inputs: The keys that it is derived from, as they will stand after this commit. It is retired
                when one of them is replaced, dropped or, if absent now, added.
            same_content: The change matters to no stage, so what was derived from the old part stays.
        """
        key = Key(table, specimen, gene and self.gene(gene), target, name)
        part = self._drafts.table(key, rows)
        if same_content and (old := self.snapshot.by_key.get(key.folded())):
            part = {**old, **part, "id": old["id"], "stage": old["stage"]}
            part.pop("first_row", None)
        self._stage(key.folded(), part, inputs)

    def workspace(self, purpose: str) -> Path:
        """A folder for long work. If the run is cut short, the next one with this purpose finds it as it was."""
        name = hashlib.sha256(purpose.encode()).hexdigest()[:16]
        with commit_lock(self.root):
            self._claim(name)
        folder = self.root / "staging" / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def put_image(
        self,
        group: Path | str,
        *,
        specimen: str,
        name: str,
        target: str | None = None,
        attributes: Mapping[str, object] | None = None,
        inputs: Iterable[Key] = (),
    ) -> Part:
        """Move a finished group (a `Path`, in a workspace) into the atlas, or link to one elsewhere (a `str`)."""
        key = Key(IMAGES, specimen, None, target, name)
        part = self._drafts.image(key, group)
        if attributes:
            part["attributes"] = dict(attributes)
        self._stage(key, part, inputs)
        return part

    def drop(self, table: str, specimen: str | None = None, **key: str | None) -> None:
        """Drop the parts that `snapshot.parts` gives for these arguments, unless this run wrote them anew."""
        for part in self.snapshot.parts(table, specimen, **key):
            self._changes.parts.setdefault(key_of(table, part), None)

    def clear(self, specimen: str) -> None:
        """Drop all of a specimen but its curation and what this run writes."""
        self._changes.cleared.add(specimen)
        self._changes.guarded.add(Key("specimens", specimen))

    def guard(self, keys: Iterable[Key]) -> None:
        """Commit only if these parts, or their absence, are still as `snapshot` has them."""
        self._changes.guarded.update(key.folded() for key in keys)

    def pack(self, table: str, parts: list[Part]) -> None:
        """Move parts of one schema into one file."""
        for part in self._drafts.pack(self.snapshot, table, parts):
            self._changes.parts[key_of(table, part)] = part

    def restore(self, manifest: Manifest) -> None:
        """Return to an earlier snapshot, keeping the history."""
        self._restored = manifest

    @property
    def staged(self) -> Snapshot:
        """The atlas as it would be if this run committed now."""
        return Snapshot(str(self.root), with_parts(self.snapshot.manifest, self._apply(self.snapshot)[0]))

    def _claim(self, name: str) -> None:
        path = run_lock(self.root, name)
        if (handle := hold(path, wait=False)) is None:
            raise ConflictError(f"Another run is doing the same work in {self.root}. Wait for it to end.")
        self._held.enter_context(handle)
        self._held.callback(path.unlink, missing_ok=True)

    def _stage(self, key: Key, part: Part, inputs: Iterable[Key]) -> None:
        if steps := steps_after(self.snapshot.by_key.get(key), self.stage, STEP.get()):
            part["steps"] = steps
        self._changes.parts[key] = part
        self._changes.inputs[key] = list(dict.fromkeys(source.folded() for source in inputs))
        self.guard([*self._changes.inputs[key], Key("specimens", key.specimen), Key("nuclei", key.specimen)])

    def _apply(self, before: Snapshot) -> tuple[Parts, Parts]:
        """The parts after this run's changes, and those that the changes retire."""
        if self._restored:
            restored = {key: part for key, part in parts_of(self._restored).items() if key.table != "runs"}
            return restored | {key: part for key, part in before.by_key.items() if key.table == "runs"}, {}
        parts, retired = self._changes.apply(before.by_key)
        return self._drafts.repack(before, parts), retired

    def _commit(self) -> None:
        self._check_rules()
        with commit_lock(self.root):
            head = Snapshot(str(self.root), read_manifest(self.root))
            self._check_conflicts(head)
            parts, retired = self._apply(head)
            number = head.manifest["commit"] + 1
            history = self._drafts.table(Key("runs"), self._record(number))
            parts[key_of("runs", history)] = history
            self._drafts.sync_folders()
            manifest = with_parts(head.manifest, parts)
            manifest["commit"] = number
            manifest["previous"] = self._restored["previous"] if self._restored else number - 1
            publishing.publish(self.root, manifest, self._script)
        # A stage's own earlier rows for what it has just rewritten are no loss.
        rewritten = {key.specimen for key in self._changes.inputs if key.table == "specimens"}
        lost = {
            key: part
            for key, part in retired.items()
            if part["stage"] != self.stage or not rewritten & {key.specimen, key.target}
        }
        self.commit = Commit(number, self.run, stages_to_rerun(lost))
        if self.commit.rerun:
            logging.getLogger("embryodb.retired").warning(
                "Results that rested on the old data were retired. Run again: %s.",
                ", ".join(self.commit.rerun),
            )

    def _check_rules(self) -> None:
        if self._restored:
            return
        staged, before = self.staged, self.snapshot.by_key
        changed = {key for key in before if key not in staged.by_key} | self._changes.inputs.keys()
        if broken := broken_rules(staged, changed):
            lines = "\n".join(map(str, broken))
            raise EmbryoDBError(
                f"Nothing was written: the result of {self.stage} breaks the atlas's rules.\n{lines}"
            )

    def _check_conflicts(self, head: Snapshot) -> None:
        stale: list[object] = [*self._changes.conflicts(self.snapshot.by_key, head.by_key)]
        if self._restored and head.manifest["commit"] != self.snapshot.manifest["commit"]:
            stale.append("the atlas")
        if stale:
            raise ConflictError(
                f"While {self.stage} ran, another writer changed {listing(sorted(map(str, stale)), 3)}. "
                f"Nothing was written: run {self.stage} again."
            )

    def _record(self, number: int) -> dict[str, list[Any]]:
        before = self.snapshot.by_key
        sources = set().union(*self._changes.inputs.values()) - self._changes.parts.keys()
        row = {
            "run": self.run,
            "commit": number,
            "stage": self.stage,
            "parameters": json.dumps(self.parameters, default=str, ensure_ascii=False),
            "seed": self.seed,
            "version": __version__,
            "inputs": sorted(before[key]["id"] for key in sources if key in before),
            "started": self._started,
            "seconds": time.perf_counter() - self._clock,
            "specimens": sorted(
                {key.specimen for key in self._changes.parts if key.specimen} | self._changes.cleared
            ),
        }
        return {column: [value] for column, value in row.items()}

    def _delete_unpublished(self) -> None:
        """Go by the manifest on the disk: an error may have come after the swap."""
        if self.commit or not self._drafts:
            return
        with commit_lock(self.root):
            if any(part["run"] == self.run for part in read_manifest(self.root)["tables"].get("runs", [])):
                return
        self._drafts.discard()
