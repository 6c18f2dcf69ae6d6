"""One call of one stage, and whether an atlas already has its result."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import embryodb
from embryodb.errors import EmbryoDBError
from embryodb.formats.registry import links_beside
from embryodb.importing.command import commit_samples
from embryodb.importing.sample import Sample
from embryodb.spec import Key
from embryodb.store.snapshot import Snapshot
from embryodb.store.transaction import STEP

HASHED_BYTES = 2**28  # a larger file or folder is known by its sizes and dates, not its content
LABELS = ("species", "replicate", "temperature", "stage", "own")  # `annotate` sets these without a new import


@dataclass(frozen=True)
class Step:
    stage: str  # the command
    subject: str
    output: Key  # a part that it writes; fields that are None match any
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    basis: object = None  # what else its result depends on, and the store would not retire it for

    def __str__(self) -> str:
        return f"{self.stage} {self.subject}"

    @cached_property
    def digest(self) -> str:
        text = json.dumps([self.arguments, self.options, self.basis], sort_keys=True, default=_contents)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def is_done(self, snapshot: Snapshot) -> bool:
        table, specimen, gene, target, name = self.output
        parts = snapshot.parts(table, specimen, gene=gene, target=target, name=name)
        return any(part.get("steps", {}).get(self.stage) == self.digest for part in parts)


def perform(atlas: Path, step: Step, digest: str) -> tuple[bool, str]:
    """Whether it worked, and its report or error. This is what runs on a cluster's workers."""
    token = STEP.set(digest)
    try:
        if step.stage != "import":
            return True, str(
                getattr(embryodb, step.stage.replace("-", "_"))(atlas, *step.arguments, **step.options)
            )
        sample = dataclasses.replace(step.arguments[0], replace=True)
        return True, str(commit_samples(atlas, [sample], {"files": [sample.file], **_given(sample)}))
    except EmbryoDBError as error:
        return False, str(error)
    except Exception as error:  # whatever one specimen does, the others go on
        return False, f"{type(error).__name__}: {error}"
    finally:
        STEP.reset(token)


def _given(sample: Sample) -> dict[str, object]:
    """Only what differs from the default, so that a new option of `import` changes no digest."""
    plain = vars(Sample(sample.file))
    return {name: value for name, value in vars(sample).items() if value != plain[name] and name != "place"}


def _contents(value: object) -> object:
    """Files count by what they hold, so a study can be moved or copied."""
    if isinstance(value, Sample):
        file = value.file
        beside = (
            [links_beside(file), file.with_suffix(".h5") if file.suffix == ".xml" else None]
            if file.is_file()
            else []
        )
        options = {name: given for name, given in _given(value).items() if name not in (*LABELS, "replace")}
        return [file, [other for other in beside if other and other.exists()], options]
    if not isinstance(value, Path):
        return str(value)
    files = [path for path in sorted([value, *value.rglob("*")]) if path.is_file()]
    files = [path for path in files if path.name not in (".DS_Store", "Thumbs.db")]
    stats = [path.stat() for path in files]
    small = sum(stat.st_size for stat in stats) <= HASHED_BYTES
    return [
        (
            str(path.relative_to(value)),
            hashlib.sha256(path.read_bytes()).hexdigest() if small else (stat.st_size, int(stat.st_mtime)),
        )
        for path, stat in zip(files, stats, strict=True)
    ]
