"""A run's changes to an atlas, which land all together or not at all."""

import hashlib
import json
import logging
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self, cast

from embryodb import __version__
from embryodb.core.errors import ConflictError, EmbryoDBError, listing
from embryodb.core.names import gene_to_write, other_spellings
from embryodb.spec import FORMAT_VERSION, IMAGES, Key, Manifest, Part
from embryodb.spec.manifest import key_of
from embryodb.store import history
from embryodb.store.commit import Changes, Commit, Pending, is_given, steps_kept, warn_of_retired
from embryodb.store.history import read_manifest
from embryodb.store.locks import commit_lock, hold, release, run_lock
from embryodb.store.parquet import Drafts, Rows, is_same, read_parts
from embryodb.store.snapshot import Snapshot, open_snapshot, readable_path, with_parts
from embryodb.store.validation import broken_rules

if TYPE_CHECKING:
    import pyarrow as pa

# What these commands rewrite is still the work of the stage that made it.
CORRECTIONS = ("annotate", "curate")


@dataclass
class DeferredCommit:
    """A step of a study. Its transaction writes and checks files, and leaves the commit to the study."""

    digest: str  # which its parts record
    keeper: str  # the study's run, whose lock keeps the files from `gc` until then
    output: Key  # the parts by which the study knows that it is done; fields that are None match any
    marks: Mapping[str, str]  # what else the parts of that table record
    pending: Pending | None = None


DEFERRED: ContextVar[DeferredCommit | None] = ContextVar("deferred", default=None)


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
        script: history.Script,
        seed: int | None = None,
        create: bool = False,
    ) -> None:
        self.root, self.stage, self.seed = readable_path(root), stage, seed
        self.parameters = dict(parameters)
        self.run = secrets.token_hex(6)
        self.commit: Commit | None = None  # on leaving the block, unless nothing changed or it is deferred
        self._script, self._create = script, create
        self._deferred = DEFERRED.get()
        self._drafts = Drafts(root, self.run, stage, self._deferred.keeper if self._deferred else None)
        self._pending = Pending(root, self.run, stage, self._drafts)
        self._changes = self._pending.changes
        self._digests: dict[Key, str] = {}
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._had_folder = self.root.exists()
        self._created = self._create and history.create(self.root, self._script)
        if not (self.root / "locks" / "commit").exists():
            read_manifest(self.root)  # refuse what is no atlas before writing a lock into it
        with commit_lock(self.root):
            history.read_head(self.root)
            self.snapshot = self._held.enter_context(closing(open_snapshot(self.root)))
            self._claim(self.run)
        if self.snapshot.manifest["version"] < FORMAT_VERSION and self.stage != "undo":
            with ExitStack() as on_error:
                on_error.push(self)
                self._migrate()
                on_error.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            with self._held, ExitStack() as unless_finished:
                unless_finished.callback(self._pending.discard)
                if kind is None and self._keep_unchanged():
                    self._finish()
                    unless_finished.pop_all()
        finally:
            resumable = not isinstance(error, EmbryoDBError) and any(self.root.glob("staging/*"))
            if self._created and not self.commit and not resumable:
                history.discard_if_empty(self.root, keep_folder=self._had_folder)

    def gene(self, name: str) -> str:
        """The spelling under which a gene is written."""
        known = [*self.snapshot.genes, *self._changes.genes]
        if (gene := gene_to_write(name, known)) not in known:
            self._changes.genes.append(gene)
            if others := other_spellings(gene, known):
                logging.getLogger("embryodb").warning(
                    "%s and %s differ only in letter case, and are taken as two genes. If they are one, "
                    "`undo` and use one spelling.",
                    gene,
                    listing(others),
                )
        return gene

    def is_current(self, key: Key, inputs: Iterable[Key], options: Mapping[str, object]) -> bool:
        """Whether a part was made from these inputs and options, so that its stage can skip the work.

        If not, the stage goes on to `put` it, and it records their digest.

        Args:
            key: A part that the work writes.
            inputs: All that the result depends on.
            options: Values that JSON can hold. A `Path` stands for its content.
        """
        ids = sorted({part["id"] for source in inputs if (part := self._written(source))})
        text = json.dumps([__version__, ids, options], sort_keys=True, default=_content)
        key = self._spelt(key)
        digest = self._digests[key] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return key in self.snapshot.by_key and self.snapshot.by_key[key].get("digest") == digest

    def read(self, key: Key) -> "pa.Table":
        """The rows of exactly this key as the run has left them so far; none if there is no such part."""
        part = self._written(key)
        return read_parts(self.snapshot, key.table, [part] if part else [], None)

    def put(
        self,
        table: str,
        rows: Rows,
        *,
        specimen: str | None = None,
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
        key = self._spelt(Key(table, specimen, gene and self.gene(gene), target, name))
        if same_content and (old := self.snapshot.by_key.get(key)):
            self._stage(key, self._drafts.copy(key, rows, old), self.snapshot.inputs_of(old))
        else:
            self._stage(key, self._drafts.table(key, rows), inputs)

    def credit(self, key: Key, stage: str) -> None:
        """Note that a part which this run has copied is the work of another stage."""
        part = self._changes.parts[self._spelt(key)]
        assert part
        part["stage"] = stage

    def amend(self, key: Key, rows: Rows) -> None:
        """Give a part other rows of the same meaning. It keeps its inputs, and what was derived from it stays."""
        table, specimen, gene, target, name = key
        draft, old = self._changes.parts.get(key), self.snapshot.by_key.get(key)
        if draft and not (old and old["id"] == draft["id"]):  # this run's own
            self._drafts.forget([draft])
            self._stage(key, self._drafts.table(key, rows), self._changes.inputs[key])
        else:
            self.put(table, rows, specimen=specimen, gene=gene, target=target, name=name, same_content=True)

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
        same_content: bool = False,
    ) -> Part:
        """Move a finished group (a `Path`, in a workspace) into the atlas, or link to one elsewhere (a `str`)."""
        key = self._spelt(Key(IMAGES, specimen, None, target, name))
        part = self._drafts.image(key, group)
        if same_content:
            old = self.snapshot.by_key[key]
            part = {**old, **part, "id": old["id"], "stage": old["stage"]}
            inputs = self.snapshot.inputs_of(old)
        if attributes:
            part["attributes"] = dict(attributes)
        self._stage(key, part, inputs)
        return part

    def drop(self, table: str, specimen: str | None = None, **key: str | None) -> None:
        """Drop the parts that `snapshot.parts` gives for these arguments, unless this run wrote them anew."""
        gene = key.pop("gene", None)
        for part in self.snapshot.parts(table, specimen, **key):
            if gene is None or part.get("gene") == gene_to_write(gene, self.snapshot.genes):
                self._changes.parts.setdefault(key_of(table, part), None)

    def delete(self, key: Key) -> None:
        """Drop the part with exactly this key, even if this run wrote it."""
        self._changes.inputs.pop(key := self._spelt(key), None)
        self._changes.parts.pop(key, None)
        if key in self.snapshot.by_key:
            self._changes.parts[key] = None

    def clear(self, specimen: str) -> None:
        """Drop all of a specimen but its curation, its choices and what this run writes."""
        self._changes.cleared.add(specimen := self.snapshot.specimen(specimen))
        self._changes.guarded.add(Key("specimens", specimen))

    def guard(self, keys: Iterable[Key]) -> None:
        """Commit only if these parts, or their absence, are still as `snapshot` has them."""
        self._changes.guarded.update(map(self._spelt, keys))

    def pack(self, table: str, parts: list[Part]) -> None:
        """Move parts of one schema into one file."""
        for part in self._drafts.pack(self.snapshot, table, parts):
            self._changes.parts[key_of(table, part)] = part

    def rekey(self, respelt: Callable[[Key], Key], rows: Mapping[Key, Rows]) -> None:
        """Move every part to another key, some with other rows. Nothing is retired."""
        before, after = self.snapshot.by_key, {}
        for key, old in before.items():
            new = respelt(key)
            part = old.copy() if (own := rows.get(key)) is None else self._drafts.copy(new, own, old)
            names = {name: getattr(new, name) for name in ("specimen", "target") if name in old}
            part.update(cast(Part, names))
            if "absent" in old:
                part["absent"] = [list(respelt(Key._make(name))) for name in old["absent"]]
            after[new] = part
        self._changes.parts = {
            key: after.get(key) for key in before | after if after.get(key) != before.get(key)
        }
        self._pending.rests_on_all = True

    def restore(self, manifest: Manifest) -> None:
        """Return to an earlier snapshot, keeping the history."""
        self._pending.restored, self._pending.rests_on_all = manifest, True

    @property
    def changed(self) -> bool:
        return bool(self._pending)

    @property
    def staged(self) -> Snapshot:
        """The atlas as it would be if this run committed now."""
        parts, _ = self._pending.apply(self.snapshot)
        staged = Snapshot(str(self.root), with_parts(self.snapshot.manifest, parts))
        staged.verified, staged.by_key = self.snapshot.verified, parts
        return staged

    def _written(self, key: Key) -> Part | None:
        return self._changes.parts.get(key := self._spelt(key), self.snapshot.by_key.get(key))

    def _spelt(self, key: Key) -> Key:
        """With its names as the atlas spells them."""
        table, specimen, gene, target, name = key
        gene = gene and gene_to_write(gene, [*self.snapshot.genes, *self._changes.genes])
        spelling = self.snapshot.specimen
        return Key(table, specimen and spelling(specimen), gene, target and spelling(target), name)

    def _migrate(self) -> None:
        """Show the stage an atlas of the current format. It is stored with the stage's own changes, if any."""
        from embryodb.store.migration import migrate

        deferred, self._deferred = self._deferred, None
        migrated = migrate(self)
        self._deferred, self._pending.migrated, self._pending.rests_on_all = deferred, migrated, True
        self._pending.changes = self._changes = Changes()
        self.snapshot = Snapshot(str(self.root), migrated)

    def _claim(self, name: str) -> None:
        path = run_lock(self.root, name)
        if (handle := hold(path, wait=False)) is None:
            raise ConflictError(f"Another run is doing the same work in {self.root}. Wait for it to end.")
        self._held.callback(release, path, handle)

    def _stage(self, key: Key, part: Part, inputs: Iterable[Key]) -> None:
        old = self.snapshot.by_key.get(key)
        if steps := self._steps(key, part.get("steps") or steps_kept(old, self.stage)):
            part["steps"] = steps
        if key in self._digests:
            part["digest"] = self._digests[key]
        if old and self.stage in CORRECTIONS and not is_given(key):
            part["stage"] = old["stage"]
        self._changes.parts[key] = part
        self._changes.inputs[key] = list(dict.fromkeys(map(self._spelt, inputs)))
        self._changes.guarded.update(self._changes.inputs[key])
        self.guard([Key("specimens", key.specimen), Key("nuclei", key.specimen)])

    def _steps(self, key: Key, earlier: dict[str, str]) -> dict[str, str]:
        if not self._deferred:
            return earlier
        marked = key.table == self._deferred.output.table or self.stage == "curate"
        return earlier | {self.stage: self._deferred.digest, **(self._deferred.marks if marked else {})}

    def _keep_unchanged(self) -> bool:
        """Tells whether any change is left."""
        written = dict(self._changes.parts)
        self._changes.keep_unchanged(self.snapshot.by_key, self.stage, partial(is_same, self.snapshot))
        self._drafts.forget(part for key, part in written.items() if self._changes.parts.get(key) is not part)
        if self._deferred:  # a study must find its step done, though the stage had nothing to do
            table, specimen, gene, target, name = self._deferred.output
            for part in self.staged.parts(table, specimen, gene=gene, target=target, name=name):
                steps = self._steps(key := key_of(table, part), part.get("steps", {}))
                if key not in written and steps != part.get("steps"):
                    self._changes.parts[key] = {**part, "steps": steps}
        return self.changed

    def _finish(self) -> None:
        self._check_rules()
        self._changes.note(self.snapshot.by_key)
        self._pending.base = self.snapshot.manifest["commit"]
        self._pending.describe(self.snapshot.by_key, self.parameters, self.seed)
        if self._deferred:
            self._drafts.sync()
            self._deferred.pending = self._pending
        else:
            self.commit = self._pending.commit(self._script)
            warn_of_retired(self.commit.rerun)

    def _check_rules(self) -> None:
        if self._pending.restored:
            return
        staged, before = self.staged, self.snapshot.by_key
        changed = {key for key in before if key not in staged.by_key} | self._changes.inputs.keys()
        if broken := broken_rules(staged, changed):
            heading = f"Nothing was written: the result of {self.stage} breaks the atlas's rules."
            raise EmbryoDBError("\n".join([heading, *map(str, broken)]))


def _content(value: object) -> str:
    if isinstance(value, Path) and value.is_file():
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return str(value)
