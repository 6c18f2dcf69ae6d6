"""What a run wants to change, and what that makes of a snapshot's parts."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from embryodb.spec import TABLES, Key, Part
from embryodb.store.snapshot import Parts, Snapshot

PIPELINE = ("import", "segment", "track", "pool", "register", "express", "map-scrna")


@dataclass
class Changes:
    parts: dict[Key, Part | None] = field(default_factory=dict)  # None drops a part
    inputs: dict[Key, list[Key]] = field(default_factory=dict)  # of each part with new content
    guarded: set[Key] = field(default_factory=set)
    cleared: set[str] = field(default_factory=set)  # specimens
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

    def note(self, base: Parts) -> None:
        """Remember how the keys that were read or written stood at the start."""
        self.seen = {key: self._identity(base, key) for key in self.guarded | self.parts.keys()}

    def conflicts(self, head: Snapshot) -> list[str]:
        """What another commit has changed since, or has first spelt in another way."""
        genes = {part["gene"] for key in self.inputs if (part := self.parts[key]) and "gene" in part}
        return [str(key) for key, was in self.seen.items() if self._identity(head.by_key, key) != was] + [
            f"the spelling of {gene}" for gene in genes if head.genes.get(gene.lower(), gene) != gene
        ]

    def _identity(self, parts: Parts, key: Key) -> object:
        # A correction may keep a part's id, but to write over it unseen would lose it.
        part = parts.get(key)
        return part and (part["id"], key in self.parts and part["run"])

    def _clears(self, key: Key) -> bool:
        if key.specimen not in self.cleared or key in self.parts:
            return False
        return key.table not in TABLES or TABLES[key.table].role != "curation"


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


def stages_to_rerun(retired: Parts) -> list[str]:
    stages = {part["stage"] for part in retired.values()}
    return [stage for stage in PIPELINE if stage in stages]


def warn_of_retired(stages: list[str]) -> None:
    if stages:
        logging.getLogger("embryodb.retired").warning(
            "Results that rested on the old data were retired. Run again: %s.", ", ".join(stages)
        )


def steps_kept(old: Part | None, stage: str) -> dict[str, str]:
    """The `steps` that a part passes on to its successor. A stage redoes itself and voids the stages after it."""
    redone = PIPELINE[PIPELINE.index(stage) :] if stage in PIPELINE else (stage,)
    return {
        name: value for name, value in (old.get("steps", {}) if old else {}).items() if name not in redone
    }
