"""What a run changes, what that retires, and its commit, which another process may make."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from embryodb import __version__
from embryodb.core.errors import ConflictError, EmbryoDBError, listing
from embryodb.core.names import gene_to_write
from embryodb.spec import FORMAT_VERSION, TABLES, Key, Manifest, Part
from embryodb.spec.manifest import key_of, version_of
from embryodb.store import history
from embryodb.store.history import read_manifest
from embryodb.store.locks import commit_lock
from embryodb.store.parquet import Drafts
from embryodb.store.snapshot import Parts, Snapshot, parts_of, with_parts

PIPELINE = ("import", "segment", "track", "pool", "register", "express", "map-scrna", "compare")


@dataclass
class Changes:
    parts: dict[Key, Part | None] = field(default_factory=dict)  # None drops a part
    inputs: dict[Key, list[Key]] = field(default_factory=dict)  # of each part with new content
    guarded: set[Key] = field(default_factory=set)
    cleared: set[str] = field(default_factory=set)  # specimens
    genes: list[str] = field(default_factory=list)  # those that are new to the atlas
    seen: dict[Key, object] = field(default_factory=dict)  # what `conflicts` compares with

    def apply(self, before: Parts) -> tuple[Parts, Parts]:
        """The parts after the changes, and the derived ones that the changes retire."""
        parts = {key: part for key, part in {**before, **self.parts}.items() if part}
        gone = {key: parts.pop(key) for key in before if self._clears(key)}
        for key, inputs in self.inputs.items():
            if ids := [parts[source]["id"] for source in inputs if source in parts]:
                parts[key] = {**parts[key], "inputs": ids}
            if absent := [list(source) for source in inputs if source not in parts]:
                parts[key] = {**parts[key], "absent": absent}
        return parts, {key: part for key, part in gone.items() if part.get("inputs")} | _retire(parts)

    def keep_unchanged(self, before: Parts, stage: str, same: Callable[[Part, Part], bool]) -> None:
        """Take back the writing of parts whose rows and inputs are as before, so that they retire nothing.

        Parts are kept or replaced in groups, because a result often lists one part of a group for all of it.
        """
        groups = defaultdict(list)
        for key in self.parts:
            groups[key if is_given(key) else key[1:4]].append(key)
        unchanged = {
            group: keys
            for group, keys in groups.items()
            if all(self._has_same_inputs(before, key) for key in keys)
            and all((new := self.parts[key]) and same(before[key], new) for key in keys)
        }
        while True:
            kept = {key for keys in unchanged.values() for key in keys}
            renewed = {
                key for key in self.parts.keys() - kept if _id(self.parts[key]) != _id(before.get(key))
            }
            stale = {group for group in unchanged for key in groups[group] if renewed & {*self.inputs[key]}}
            if not stale:
                break
            unchanged = {group: keys for group, keys in unchanged.items() if group not in stale}

        # What this stage derived from them last time, and has not written now, goes as if they were new.
        ids = {before[key]["id"] for key in kept}
        intact = {key.specimen for key in kept if key.table == "specimens"}
        for key, part in before.items():
            outdated = part["stage"] == stage and not ids.isdisjoint(part.get("inputs", ()))
            if outdated or (key.specimen in intact and self._clears(key) and not part.get("inputs")):
                self.parts.setdefault(key, None)
        self.cleared -= intact
        for key in kept:
            old, new = before[key], self.parts.pop(key)
            assert new
            del self.inputs[key]
            noted: Part = {**old}
            if steps := old.get("steps", {}) | new.get("steps", {}):
                noted["steps"] = steps
            if "digest" in new:
                noted["digest"] = new["digest"]
            if noted != old:
                self.parts[key] = noted
        self.guarded |= kept

    def note(self, base: Parts) -> None:
        """Remember how the keys that were read or written stood at the start."""
        self.seen = {key: self._identity(base, key) for key in self.guarded | self.parts.keys()}

    def conflicts(self, head: Snapshot) -> list[str]:
        """What another commit has changed since, or has first spelt in another way."""
        return [str(key) for key, was in self.seen.items() if self._identity(head.by_key, key) != was] + [
            f"the spelling of {gene}" for gene in self.genes if gene_to_write(gene, head.genes) != gene
        ]

    def _has_same_inputs(self, before: Parts, key: Key) -> bool:
        if key not in before or key not in self.inputs:
            return False
        old, present = before[key], {before[source]["id"] for source in self.inputs[key] if source in before}
        absent = {*self.inputs[key]} - before.keys()
        return present == {*old.get("inputs", ())} and absent == {*map(Key._make, old.get("absent", ()))}

    def _identity(self, parts: Parts, key: Key) -> object:
        # A correction may keep a part's id, but to write over it unseen would lose it.
        part = parts.get(key)
        return part and (part["id"], key in self.parts and part["run"])

    def _clears(self, key: Key) -> bool:
        return key.specimen in self.cleared and key not in self.parts and not is_given(key)


def is_given(key: Key) -> bool:
    """Whether a part holds what people said of a specimen, which outlives the specimen's data."""
    return key.table in TABLES and TABLES[key.table].role in ("curation", "choice")


def _id(part: Part | None) -> str | None:
    return part["id"] if part else None


def _retire(parts: Parts) -> Parts:
    """Take out, transitively, the parts whose inputs have gone or whose absent inputs have come."""
    present = {part["id"] for part in parts.values()}
    users = defaultdict(list)
    stale = []
    for key, part in parts.items():
        inputs = part.get("inputs", ())
        for source in inputs:
            users[source].append(key)
        if not present.issuperset(inputs) or any(Key._make(name) in parts for name in part.get("absent", ())):
            stale.append(key)
    retired = {}
    while stale:
        if (key := stale.pop()) in parts:
            retired[key] = parts.pop(key)
            stale += users[retired[key]["id"]]
    return retired


def warn_of_retired(stages: list[str]) -> None:
    if stages:
        logging.getLogger("embryodb.retired").warning(
            "Results that rested on the old data were retired. Run again: %s.", ", ".join(stages)
        )


def steps_kept(old: Part | None, stage: str) -> dict[str, str]:
    """The `steps` that a part passes on to its successor. A stage redoes itself and voids the stages after it."""
    redone = PIPELINE[PIPELINE.index(stage) :] if stage in PIPELINE else (stage,)
    steps = old.get("steps", {}) if old else {}
    return {name: value for name, value in steps.items() if name not in redone}


@dataclass(frozen=True)
class Commit:
    number: int
    run: str
    rerun: list[str]  # the stages whose results it retired


@dataclass
class Pending:
    """A run whose files are written and checked."""

    root: Path
    run: str
    stage: str
    drafts: Drafts
    changes: Changes = field(default_factory=Changes)
    record: dict[str, object] = field(default_factory=dict)  # its row of `runs`
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    base: int = 0  # the commit that it started from
    rests_on_all: bool = False  # any other commit since then conflicts with it
    migrated: Manifest | None = None  # that commit in the current format, if it was in an older one
    restored: Manifest | None = None  # in place of changes: a snapshot to return to

    def __bool__(self) -> bool:
        return bool(self.changes.parts or self.changes.cleared or self.restored)

    def describe(self, before: Parts, parameters: Mapping[str, object], seed: int | None = None) -> None:
        """Fill in `record`, once the work is done."""
        changes, text = self.changes, json.dumps(parameters, default=str, ensure_ascii=False)
        sources = set().union(*changes.inputs.values()) - changes.parts.keys()
        self.record = {
            "run": self.run,
            "stage": self.stage,
            "parameters": text.encode(errors="replace").decode(),
            "seed": seed,
            "version": __version__,
            "inputs": sorted(before[key]["id"] for key in sources if key in before),
            "started": self.started.replace(tzinfo=None),
            "seconds": max((datetime.now(UTC) - self.started).total_seconds(), 0),  # a clock may be set back
            "specimens": sorted({key.specimen for key in changes.parts if key.specimen} | changes.cleared),
        }

    def apply(self, before: Snapshot) -> tuple[Parts, Parts]:
        """The parts after the run, and those that it retires."""
        if self.restored:
            restored = {key: part for key, part in parts_of(self.restored).items() if key.table != "runs"}
            return restored | {key: part for key, part in before.by_key.items() if key.table == "runs"}, {}
        parts, retired = self.changes.apply(before.by_key)
        return self.drafts.repack(before, parts), retired

    def commit(self, script: history.Script) -> Commit:
        """Publish it, unless another writer has changed what it saw."""
        with commit_lock(self.root):
            stored = history.read_head(self.root)
            head = Snapshot(str(self.root), self.migrated or stored)
            self._check_conflicts(head, stored)
            commit = self.publish(head, script)
            with suppress(OSError, *history.DAMAGE):  # the commit stands, whatever is wrong with the history
                history.abridge_before(self.root, stored)
        return commit

    def publish(self, head: Snapshot, script: history.Script) -> Commit:
        """Make it the commit after `head`. Needs the commit lock."""
        parts, retired = self.apply(head)
        number = head.manifest["commit"] + 1
        row = {**self.record, "commit": number}
        logged = self.drafts.table(Key("runs"), {column: [value] for column, value in row.items()})
        parts[key_of("runs", logged)] = logged
        self.drafts.sync()
        manifest = with_parts(head.manifest, parts)
        manifest["commit"] = number
        manifest["previous"] = self.restored["previous"] if self.restored else number - 1
        manifest["version"] = self.restored["version"] if self.restored else version_of(manifest)
        history.publish(self.root, manifest, script)
        # A stage's own earlier rows for what it has just rewritten are no loss.
        rewritten = {key.specimen for key in self.changes.inputs if key.table == "specimens"}
        lost = {
            part["stage"]
            for key, part in retired.items()
            if part["stage"] != self.stage or not rewritten & {key.specimen, key.target}
            if key.table != "cell_names"  # any stage may resolve curated names, and so will the next
        }
        return Commit(number, self.run, [stage for stage in PIPELINE if stage in lost])

    def discard(self) -> None:
        """Delete its files, unless the manifest on the disk lists it: an error may have come after the swap."""
        if not self.drafts:
            return
        with commit_lock(self.root), suppress(EmbryoDBError):  # a damaged manifest lists nothing
            if any(part["run"] == self.run for part in read_manifest(self.root)["tables"].get("runs", [])):
                return
        self.drafts.discard()

    def _check_conflicts(self, head: Snapshot, stored: Manifest) -> None:
        stale = self.changes.conflicts(head)
        if (self.rests_on_all or stored["version"] < FORMAT_VERSION) and stored["commit"] != self.base:
            stale.append("the atlas")
        if stale:
            raise ConflictError(
                f"While {self.stage} ran, another writer changed {listing(sorted(stale), 3)}. "
                f"Nothing was written: run {self.stage} again."
            )
