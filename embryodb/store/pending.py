"""A run whose files are written and checked, and its commit, which another process may make."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from embryodb.core.errors import ConflictError, listing
from embryodb.spec import Key, Manifest
from embryodb.spec.manifest import key_of
from embryodb.store import publishing
from embryodb.store.changes import Changes, stages_to_rerun
from embryodb.store.drafts import Drafts
from embryodb.store.history import DAMAGE, abridge_before
from embryodb.store.locks import commit_lock
from embryodb.store.snapshot import Parts, Snapshot, parts_of, read_manifest, with_parts


@dataclass(frozen=True)
class Commit:
    number: int
    run: str
    rerun: list[str]  # the stages whose results it retired


@dataclass
class Pending:
    root: Path
    run: str
    stage: str
    drafts: Drafts
    changes: Changes = field(default_factory=Changes)
    record: dict[str, object] = field(default_factory=dict)  # its row of `runs`
    base: int = 0  # the commit that it started from
    restored: Manifest | None = None  # in place of changes: a snapshot to return to

    def __bool__(self) -> bool:
        return bool(self.changes.parts or self.changes.cleared or self.restored)

    def apply(self, before: Snapshot) -> tuple[Parts, Parts]:
        """The parts after the run, and those that it retires."""
        if self.restored:
            restored = {key: part for key, part in parts_of(self.restored).items() if key.table != "runs"}
            return restored | {key: part for key, part in before.by_key.items() if key.table == "runs"}, {}
        parts, retired = self.changes.apply(before.by_key)
        return self.drafts.repack(before, parts), retired

    def commit(self, script: publishing.Script) -> Commit:
        """Publish it, unless another writer has changed what it saw."""
        with commit_lock(self.root):
            head = Snapshot(str(self.root), read_manifest(self.root))
            self._check_conflicts(head)
            parts, retired = self.apply(head)
            number = head.manifest["commit"] + 1
            row = {**self.record, "commit": number}
            history = self.drafts.table(Key("runs"), {column: [value] for column, value in row.items()})
            parts[key_of("runs", history)] = history
            self.drafts.sync_folders()
            manifest = with_parts(head.manifest, parts)
            manifest["commit"] = number
            manifest["previous"] = self.restored["previous"] if self.restored else number - 1
            publishing.publish(self.root, manifest, script)
            with suppress(OSError, *DAMAGE):  # the commit stands, whatever is wrong with the history
                abridge_before(self.root, head.manifest)
        # A stage's own earlier rows for what it has just rewritten are no loss.
        rewritten = {key.specimen for key in self.changes.inputs if key.table == "specimens"}
        lost = {
            key: part
            for key, part in retired.items()
            if part["stage"] != self.stage or not rewritten & {key.specimen, key.target}
        }
        return Commit(number, self.run, stages_to_rerun(lost))

    def discard(self) -> None:
        """Delete its files, unless the manifest on the disk lists it: an error may have come after the swap."""
        if not self.drafts:
            return
        with commit_lock(self.root):
            if any(part["run"] == self.run for part in read_manifest(self.root)["tables"].get("runs", [])):
                return
        self.drafts.discard()

    def _check_conflicts(self, head: Snapshot) -> None:
        stale = self.changes.conflicts(head)
        if self.restored and head.manifest["commit"] != self.base:
            stale.append("the atlas")
        if stale:
            raise ConflictError(
                f"While {self.stage} ran, another writer changed {listing(sorted(stale), 3)}. "
                f"Nothing was written: run {self.stage} again."
            )
