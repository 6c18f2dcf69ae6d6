"""The steps of a study, stage by stage. Each stage is planned from the atlas that the one before has left."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from embryodb.formats.images import is_image
from embryodb.importing.sample import Sample
from embryodb.spec import IMAGES, Key
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_specimen
from embryodb.study.description import Study
from embryodb.study.steps import Step


@dataclass
class Planner:
    study: Study
    snapshot: Snapshot
    failed: set[str] = field(default_factory=set)  # specimens that later stages pass over
    due: set[str] = field(default_factory=set)  # in a dry run: specimens that would have changed by now

    def stages(self) -> list[Callable[[], Iterator[Step]]]:
        on = self.study.once
        return [
            self._import,
            self._annotate,
            *[self._segment] * ("segment" in on),
            lambda: self._curate("links"),
            *[self._track] * ("track" in on),
            lambda: self._curate("names"),
            *[self._pool] * ("pool" in on),
            lambda: self._curate("names", canonical=True),
            *[self._register] * ("register" in on),
            lambda: self._curate("states"),
            lambda: self._curate("states", canonical=True),
            *[self._express] * ("express" in on),
            self._map_scrna,
        ]

    def is_due(self, step: Step) -> bool:
        if step.stage == "annotate":
            return True
        _, specimen, _, target, _ = step.output
        others = (
            step.arguments if step.stage == "pool" else self._sources(step) if step.stage == "express" else ()
        )
        changes = step.stage != "curate" and bool(self.due & {specimen, target, *others})
        return changes or not step.is_done(self.snapshot)

    @property
    def canonical(self) -> str:
        return str(self.study.once.get("pool", {}).get("name", "canonical"))

    def _has(self, specimen: str) -> bool:
        return specimen not in self.failed and (
            specimen in self.due or bool(self.snapshot.parts("specimens", specimen))
        )

    def _samples(self) -> list[Sample]:
        return [sample for sample in self.study.samples if self._has(sample.specimen)]

    def _rows(self, table: str, specimen: str) -> int:
        return sum(part["rows"] for part in self.snapshot.parts(table, specimen))

    def _is_live(self, sample: Sample) -> bool:
        return not sample.fixed and (sample.specimen in self.due or self._rows("frames", sample.specimen) > 1)

    def _members(self) -> list[str]:
        """All live specimens, unless the study names the members."""
        options = self.study.once.get("pool")
        if options is None:
            return []
        live = [sample.specimen for sample in self._samples() if self._is_live(sample)]
        named = options.get("specimens", [name for name in live if name not in options.get("compare", ())])
        return sorted(name for name in named if name not in self.failed)

    def _target(self, stage: str, option: str) -> str | None:
        """Where a stage's results go: the named specimen, else the canonical one, if there is one."""
        target = self.study.once.get(stage, {}).get(option)
        return str(target) if target else self.canonical if self._has(self.canonical) else None

    def _import(self) -> Iterator[Step]:
        for sample in self.study.samples:
            yield Step("import", sample.specimen, Key("specimens", sample.specimen), (sample,))

    def _annotate(self) -> Iterator[Step]:
        for sample in self._samples():
            if sample.specimen in self.due:
                continue
            old = read_specimen(self.snapshot, sample.specimen)
            pairs = {
                "species": (sample.species, old.species),
                "replicate": (sample.replicate, old.replicate),
                "temperature": (sample.temperature, old.temperature_c),
                "stage": (sample.stage, old.stage),
            }
            options = {name: new for name, (new, was) in pairs.items() if new is not None and new != was}
            own = [
                f"{name}={new}"
                for name, new in sample.own.items()
                if new is not None and str(new) != str(old.own.get(name, old.own.get(f"{name}_2")))
            ]
            if options or own:
                key = Key("specimens", sample.specimen)
                yield Step("annotate", sample.specimen, key, (sample.specimen,), {**options, "set": own})

    def _segment(self) -> Iterator[Step]:
        for sample in self._samples():
            name = sample.specimen
            image = (
                is_image(sample.file) if name in self.due else self.snapshot.parts(IMAGES, name, name="image")
            )
            if image and not sample.labels:
                yield Step(
                    "segment", name, Key(IMAGES, name, name="nuclei"), (name,), self.study.once["segment"]
                )

    def _track(self) -> Iterator[Step]:
        """Those that came without links."""
        for sample in filter(self._is_live, self._samples()):
            name = sample.specimen
            cells = self.snapshot.parts("cells", name)
            tracked = any(part["stage"] == "track" or "track" in part.get("steps", {}) for part in cells)
            unlinked = 0 < self._rows("nuclei", name) == self._rows("cells", name)
            if tracked or unlinked or (name in self.due and is_image(sample.file)):
                links = [
                    entry.get("links") for entry in self.study.repeated["curate"] if entry["specimen"] == name
                ]
                yield Step(
                    "track",
                    name,
                    Key("cells", name),
                    (name,),
                    self.study.once["track"],
                    list(filter(None, links)),
                )

    def _curate(self, kind: str, canonical: bool = False) -> Iterator[Step]:
        for entry in self.study.repeated["curate"]:
            name = str(entry["specimen"])
            if kind in entry and (name == self.canonical) == canonical and name not in self.failed:
                options = {kind: entry[kind], "replace": entry.get("replace", False)}
                yield Step("curate", f"{name} --{kind}", Key(f"curated_{kind}", name), (name,), options)

    def _pool(self) -> Iterator[Step]:
        if members := self._members():
            options = {name: value for name, value in self.study.once["pool"].items() if name != "specimens"}
            yield Step("pool", self.canonical, Key("cells", self.canonical), tuple(members), options)

    def _register(self) -> Iterator[Step]:
        if target := self._target("register", "to"):
            others = {target, *self._members()}
            for sample in self._samples():
                if not self._is_live(sample) and (name := sample.specimen) not in others:
                    options = {**self.study.once["register"], "to": target}
                    yield Step("register", name, Key("registrations", name, target=target), (name,), options)

    def _sources(self, step: Step) -> list[str]:
        gene = (step.output.gene or "").lower()
        return [sample.specimen for sample in self._samples() if gene in map(str.lower, sample.genes)]

    def _express(self) -> Iterator[Step]:
        options = self.study.once["express"]
        target = options.get("on") or self._target("register", "to")
        named = options.get("gene") or [gene for sample in self._samples() for gene in sample.genes]
        for gene in sorted({gene.lower(): gene for gene in reversed(named)}.values()) if target else ():
            measured = {part["specimen"] for part in self.snapshot.parts("expression_values", gene=gene)}
            matched = sorted(name for name in measured if self.snapshot.parts("matches", name, target=target))
            if matched or target in measured or self.due:
                key = Key("expression_spans", target, gene)
                yield Step("express", gene, key, (), {**options, "on": target, "gene": [gene]}, matched)

    def _map_scrna(self) -> Iterator[Step]:
        for entry in self.study.repeated["map_scrna"]:
            target = entry.get("on") or self._target("express", "on") or self.canonical
            genes = sorted(part["gene"].lower() for part in self.snapshot.parts("expression_spans", target))
            key = Key("scrna_mappings", target)
            yield Step("map-scrna", entry["counts"].name, key, (), {**entry, "on": target}, genes)
