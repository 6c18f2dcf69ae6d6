"""A run's changes to an atlas, which land all together or not at all."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType
from typing import Self

from embryodb import __version__
from embryodb.core.errors import ConflictError, EmbryoDBError
from embryodb.spec import IMAGES, Key, Manifest, Part
from embryodb.spec.manifest import key_of
from embryodb.store import publishing
from embryodb.store.changes import steps_kept, warn_of_retired
from embryodb.store.checking import broken_rules
from embryodb.store.drafts import Drafts
from embryodb.store.locks import commit_lock, hold, run_lock
from embryodb.store.parquet import Rows
from embryodb.store.pending import Commit, Pending
from embryodb.store.snapshot import Snapshot, open_snapshot, read_manifest, with_parts


@dataclass
class Errand:
    """A step of a study. Its transaction writes and checks files, and leaves the commit to the study."""

    digest: str  # which its parts record
    keeper: str  # the study's run, whose lock keeps the files from `gc` until then
    marks: Mapping[str, Mapping[str, str]]  # by table: what else they record
    pending: Pending | None = None


ERRAND: ContextVar[Errand | None] = ContextVar("errand", default=None)


class Transaction:
    """Use it in a `with` block, which commits on leaving without an error. `atlas.transaction` makes one.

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
        self.commit: Commit | None = (
            None  # set on leaving the block, unless nothing changed or it is an errand
        )
        self._script, self._create = script, create
        self._started, self._clock = datetime.now(UTC).replace(tzinfo=None), time.perf_counter()
        self._errand = ERRAND.get()
        self._drafts = Drafts(root, self.run, stage, self._errand.keeper if self._errand else None)
        self._pending = Pending(root, self.run, stage, self._drafts)
        self._changes = self._pending.changes
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._had_folder = self.root.exists()
        self._created = self._create and publishing.create(self.root, self._script)
        if not (self.root / "locks" / "commit").exists():
            read_manifest(self.root)  # refuse what is no atlas before writing a lock into it
        with commit_lock(self.root):
            self.snapshot = self._held.enter_context(closing(open_snapshot(self.root)))
            self._claim(self.run)
        self._genes = dict(self.snapshot.genes)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            with self._held, ExitStack() as unless_finished:
                unless_finished.callback(self._pending.discard)
                if kind is None and self.changed:
                    self._finish()
                    unless_finished.pop_all()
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
        self._pending.restored = manifest

    @property
    def changed(self) -> bool:
        return bool(self._pending)

    @property
    def staged(self) -> Snapshot:
        """The atlas as it would be if this run committed now."""
        parts, _ = self._pending.apply(self.snapshot)
        return Snapshot(str(self.root), with_parts(self.snapshot.manifest, parts))

    def _claim(self, name: str) -> None:
        path = run_lock(self.root, name)
        if (handle := hold(path, wait=False)) is None:
            raise ConflictError(f"Another run is doing the same work in {self.root}. Wait for it to end.")
        self._held.enter_context(handle)
        self._held.callback(path.unlink, missing_ok=True)

    def _stage(self, key: Key, part: Part, inputs: Iterable[Key]) -> None:
        steps = steps_kept(self.snapshot.by_key.get(key), self.stage)
        if self._errand:
            steps |= {self.stage: self._errand.digest, **self._errand.marks.get(key.table, {})}
        if steps:
            part["steps"] = steps
        self._changes.parts[key] = part
        self._changes.inputs[key] = list(dict.fromkeys(source.folded() for source in inputs))
        self.guard([*self._changes.inputs[key], Key("specimens", key.specimen), Key("nuclei", key.specimen)])

    def _finish(self) -> None:
        self._check_rules()
        self._changes.note(self.snapshot.by_key)
        self._pending.base, self._pending.record = self.snapshot.manifest["commit"], self._record()
        if self._errand:
            self._drafts.sync_folders()
            self._errand.pending = self._pending
        else:
            self.commit = self._pending.commit(self._script)
            warn_of_retired(self.commit.rerun)

    def _check_rules(self) -> None:
        if self._pending.restored:
            return
        staged, before = self.staged, self.snapshot.by_key
        changed = {key for key in before if key not in staged.by_key} | self._changes.inputs.keys()
        if broken := broken_rules(staged, changed):
            lines = "\n".join(map(str, broken))
            raise EmbryoDBError(
                f"Nothing was written: the result of {self.stage} breaks the atlas's rules.\n{lines}"
            )

    def _record(self) -> dict[str, object]:
        before = self.snapshot.by_key
        sources = set().union(*self._changes.inputs.values()) - self._changes.parts.keys()
        return {
            "run": self.run,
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
