"""A step of a study: one call of one stage, known by the content of its files, whose commit is deferred."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import embryodb
from embryodb.atlas import transaction
from embryodb.commands.import_.command import commit_samples
from embryodb.commands.import_.sample import Sample
from embryodb.core.errors import EmbryoDBError
from embryodb.formats.images import address_of
from embryodb.formats.registry import companions
from embryodb.spec import Key, Part
from embryodb.store.commit import Pending
from embryodb.store.snapshot import Snapshot
from embryodb.store.transaction import DEFERRED, DeferredCommit


@dataclass(frozen=True)
class Step:
    stage: str  # the command, or `withdraw` or `forget`
    subject: str
    output: Key  # a part that it writes; fields that are None match any
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    basis: tuple[object, ...] = ()  # what else its result depends on, and the store would not retire it for
    marks: Mapping[str, str] = field(default_factory=dict)  # for its output's `steps`, beside its digest
    replace: bool = False  # an option that says nothing about the result

    def __str__(self) -> str:
        return f"{self.stage} {self.subject}"

    def outputs(self, snapshot: Snapshot) -> list[Part]:
        table, specimen, gene, target, name = self.output
        if self.stage == "import":  # a file may hold many specimens
            return [part for part in snapshot.parts(table) if entry_of(part) == specimen]
        if table == "curated_annotations":  # or those by systematic name
            return snapshot.parts(table, specimen) + snapshot.parts("named_annotations", specimen)
        return snapshot.parts(table, specimen, gene=gene, target=target, name=name)


def entry_of(part: Part) -> str:
    """The name of the study's entry that a specimen came from."""
    return part.get("steps", {}).get("entry", part["specimen"])


@dataclass(frozen=True)
class Outcome:
    text: str  # its report, or its error
    worked: bool = False
    pending: Pending | None = None


def perform(atlas: Path, step: Step, digest: str, keeper: str) -> Outcome:
    """This is what runs on a cluster's workers."""
    token = DEFERRED.set(deferred := DeferredCommit(digest, keeper, step.output, step.marks))
    try:
        return Outcome(str(_call(atlas, step)), True, deferred.pending)
    except Exception as error:  # whatever one specimen does, the others go on
        return failure(error)
    finally:
        DEFERRED.reset(token)


def failure(error: BaseException) -> Outcome:
    return Outcome(str(error) if isinstance(error, EmbryoDBError) else f"{type(error).__name__}: {error}")


def _call(atlas: Path, step: Step) -> object:
    if step.stage == "withdraw":
        return _withdraw(atlas, step.subject)
    if step.stage == "forget":
        with transaction(atlas, "run", {"forget": step.subject}) as run:
            run.delete(step.output)
        return "The study no longer says so."
    if step.stage == "import":
        sample = dataclasses.replace(step.arguments[0], replace=True)
        return commit_samples(atlas, [sample], {"files": [sample.file], **given_options(sample)})
    options = {**step.options, "replace": True} if step.replace else step.options
    return getattr(embryodb, step.stage.replace("-", "_"))(atlas, *step.arguments, **options)


def _withdraw(atlas: Path, specimen: str) -> str:
    """Drop what a study registered of a specimen, so that its genes no longer count."""
    with transaction(atlas, "run", {"withdraw": specimen}) as run:
        for key, part in run.snapshot.by_key.items():
            if key.specimen == specimen and "register" in part.get("steps", {}):
                run.drop(key.table, specimen, target=key.target)
    return "It is no longer in the study, so its matches were dropped. Its own data stay."


@dataclass
class Forecast:
    rebuilt: set[str] = field(default_factory=set)  # specimens
    relabelled: set[str] = field(default_factory=set)  # those whose age or temperature alone would be new
    restated: set[str] = field(default_factory=set)  # or whose states alone

    def add(self, step: Step) -> None:
        specimen = step.output.specimen or ""
        if step.stage == "annotate":
            if step.options.keys() & {"temperature", "stage", "start_time"}:
                self.relabelled.add(specimen)
        elif step.stage == "express" or "states" in step.options:
            self.restated.add(specimen)
        elif step.stage not in ("forget", "map-scrna", "compare") and "annotations" not in step.options:
            self.rebuilt.add(specimen)

    def changes_for(self, stage: str) -> set[str]:
        """The specimens in which something that this stage reads would be new."""
        if stage == "curate":
            return set()
        if stage in ("segment", "track"):
            return self.rebuilt
        return (
            self.rebuilt
            | self.relabelled
            | (self.restated if stage in ("express", "map-scrna", "compare") else set())
        )


LARGE = 2**22  # a file or folder above this is read again only when its sizes or dates change
LABELS = ("species", "replicate", "temperature", "stage", "start_time")  # these need no new import


def given_options(sample: Sample) -> dict[str, object]:
    """Only what differs from the default, so that a new option of `import` changes no digest."""
    plain = vars(Sample(sample.file))
    return {name: value for name, value in vars(sample).items() if value != plain[name] and name != "place"}


class Checksums:
    def __init__(self, atlas: Path) -> None:
        self._file = atlas / "staging" / "checksums.json"
        self._known: dict[str, str] = {}
        with suppress(OSError, ValueError, RecursionError):
            self._known = json.loads(self._file.read_bytes())
        self._saved = len(self._known)

    def digest(self, *values: object) -> str:
        """Of options, in which paths and samples stand for what they hold."""
        text = json.dumps(values, sort_keys=True, default=self._contents)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def save(self) -> None:
        """Keep those of large files for the next run, if there is an atlas to keep them in."""
        if len(self._known) > self._saved and (self._file.parents[1] / "atlas.json").exists():
            self._file.parent.mkdir(exist_ok=True)
            self._file.write_text(json.dumps(self._known))
            self._saved = len(self._known)

    def _contents(self, value: object) -> object:
        if isinstance(value, Path):
            return self._of_path(value)
        if not isinstance(value, Sample):
            return str(value)
        file = value.file
        options = {
            name: given
            for name, given in given_options(value).items()
            if name not in (*LABELS, "own", "replace", "name")
        }
        if value.link or address_of(file):  # the atlas holds its path, and it may be too large to read
            return [address_of(file) or str(file.resolve()), _stamps(file), options]
        return [file, companions(file), options]

    def _of_path(self, path: Path) -> str:
        stamps = _stamps(path)
        key = self.digest(str(path), stamps)
        if key in self._known:
            return self._known[key]
        sums = {}
        for name in stamps:
            with (path / name).open("rb") as file:
                sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
        if sum(size for size, _ in stamps.values()) > LARGE:
            self._known[key] = self.digest(sums)
        return self.digest(sums)


def _stamps(path: Path) -> dict[str, tuple[int, int]]:
    """The size and date of a file, or of each file in a folder."""
    files = (file for file in (path, *path.rglob("*")) if file.name not in (".DS_Store", "Thumbs.db"))
    return {
        str(file.relative_to(path)): ((stat := file.stat()).st_size, stat.st_mtime_ns)
        for file in files
        if file.is_file()
    }
