"""The steps of a study, stage by stage. Each stage is planned from the atlas that the one before has left."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from embryodb.commands.import_.sample import Sample
from embryodb.commands.run.description import Study
from embryodb.commands.run.steps import LABELS, Checksums, Forecast, Step, entry_of
from embryodb.core.errors import EmbryoDBError
from embryodb.core.names import gene_to_write, other_spellings
from embryodb.formats import reference
from embryodb.formats.images import address_of, is_image
from embryodb.spec import IMAGES, Key
from embryodb.store.choices import all_choices, roles
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_specimen

_COMPARED = ("specimens", "matches", "expression_values")


@dataclass
class Planner:
    study: Study
    snapshot: Snapshot
    checksums: Checksums
    failed: set[str] = field(default_factory=set)  # specimens that later stages pass over
    forecast: Forecast = field(default_factory=Forecast)  # empty, but in a dry run
    imports: dict[str, str] = field(default_factory=dict)  # the digest of each entry's import
    _placed: dict[str, bool] = field(
        default_factory=dict
    )  # whether a part of `nuclei` has positions, by its id

    def stages(self) -> list[Callable[[], Iterator[Step]]]:
        on = self.study.once
        return [
            self._import,
            self._annotate,
            self._withdraw,
            self._forget,
            *[self._segment] * ("segment" in on),
            lambda: self._curate("links"),
            *[self._track] * ("track" in on),
            lambda: self._curate("names"),
            *[self._pool] * ("pool" in on),
            lambda: self._curate("names", canonical=True),
            lambda: self._curate("axes", canonical=True),
            lambda: self._curate("axes"),  # which is refused, with the reason
            lambda: self._curate("annotations"),
            lambda: self._curate("annotations", canonical=True),
            *[self._register] * ("register" in on),
            lambda: self._curate("states"),
            lambda: self._curate("states", canonical=True),
            *[self._express] * ("express" in on),
            self._map_scrna,
            self._compare,
        ]

    def digest(self, step: Step) -> str:
        digest = self.checksums.digest(step.arguments, step.options, step.basis)
        if step.stage == "import":
            self.imports[step.subject] = digest
        return digest

    def is_due(self, step: Step, digest: str) -> bool:
        if step.stage in ("annotate", "withdraw", "forget"):
            return True
        reads = {step.output.specimen, step.output.target}
        if step.stage == "pool":
            reads |= {*step.arguments, *step.options.get("compare", ())}
        elif step.stage == "express":
            reads |= {*self._sources(step), *map(str, step.basis)}
        elif step.stage == "compare":
            reads |= self.forecast.changes_for(step.stage)
        if reads & self.forecast.changes_for(step.stage):
            return True
        return all(part.get("steps", {}).get(step.stage) != digest for part in step.outputs(self.snapshot))

    def note_failure(self, step: Step) -> None:
        """Later stages pass over a specimen that has no nuclei or links, not even from an earlier run."""
        earlier = any(step.stage in part.get("steps", {}) for part in step.outputs(self.snapshot))
        if step.stage in ("segment", "track") and not earlier:
            self.failed.add(step.subject)

    @property
    def unlisted(self) -> list[str]:
        """The atlas's specimens that the study does not have."""
        listed = {
            self.canonical,
            self._target("register", "to"),
            *(sample.specimen for sample in self._listed()),
        }
        return sorted(set(self.snapshot.specimens) - listed)

    @property
    def lacks_target(self) -> bool:
        stains = [sample for sample in self._samples() if not self._is_live(sample)]
        return bool(stains) and not self._target("register", "to")

    def was_imported(self, specimen: str) -> bool:
        """By a study."""
        return any("import" in part.get("steps", {}) for part in self.snapshot.parts("specimens", specimen))

    @property
    def canonical(self) -> str:
        return str(self.study.once.get("pool", {}).get("name", "canonical"))

    def _has(self, specimen: str) -> bool:
        return specimen not in self.failed and (
            specimen in self.forecast.rebuilt or bool(self.snapshot.parts("specimens", specimen))
        )

    def _listed(self) -> list[Sample]:
        """A sample for each specimen that the study's files gave when they were last imported."""
        parts = defaultdict(list)
        for part in self.snapshot.parts("specimens"):
            parts[entry_of(part)].append(part)
        listed = []
        for sample in self.study.samples:
            every, digest = parts[sample.specimen], self.imports.get(sample.specimen)
            latest = [part for part in every if part.get("steps", {}).get("import") == digest] or every
            listed += [replace(sample, name=part["specimen"]) for part in latest] or [sample]
        return listed

    def _samples(self) -> list[Sample]:
        return [sample for sample in self._listed() if self._has(sample.specimen)]

    def _is_live(self, sample: Sample) -> bool:
        name = sample.specimen
        return not sample.fixed and (
            name in self.forecast.rebuilt or self.snapshot.row_count("frames", name) > 1
        )

    def _has_positions(self, specimen: str) -> bool:
        if specimen in self.forecast.rebuilt or not (parts := self.snapshot.parts("nuclei", specimen)):
            return True
        if parts[0]["id"] not in self._placed:
            self._placed[parts[0]["id"]] = not self.snapshot.read("nuclei", specimen, columns=["x"])[
                "x"
            ].null_count
        return self._placed[parts[0]["id"]]

    def _compared(self) -> tuple[str, ...]:
        """Those that `pool` matches and does not average: by default, also each comparison's other conditions."""
        options = self.study.once.get("pool", {})
        found = list(options.get("compare", ()))
        for entry in () if "specimens" in options else self.study.repeated["compare"]:
            for name in (sample.specimen for sample in self._samples() if self._is_live(sample)):
                if name in self.snapshot.specimens and self._has_positions(name):
                    about = read_specimen(self.snapshot, name)
                    row = {column.lower(): value for column, value in {**vars(about), **about.own}.items()}
                    value = row.get(entry["by"].lower())
                    words = {str(value).lower(), str(value).removesuffix(".0")}
                    found += [name] * (value is not None and entry["control"].lower() not in words)
        return tuple(dict.fromkeys(found))

    def _members(self) -> list[str]:
        """All live specimens that have positions and no other role, unless the study names the members."""
        options = self.study.once.get("pool")
        if options is None:
            return []
        live = [sample.specimen for sample in self._samples() if self._is_live(sample)]
        withdrawn = {key.specimen for key in self._withdrawn_choices() if key.name == "role"}
        others = {
            name for name, role in roles(self.snapshot, self.canonical).items() if role != "member"
        } - withdrawn
        others |= {*self._compared(), *self.study.once.get("express", {}).get("control", ())}
        named = options.get(
            "specimens", [name for name in live if name not in others and self._has_positions(name)]
        )
        return sorted(name for name in named if name not in self.failed)

    def _target(self, stage: str, option: str) -> str | None:
        """Where a stage's results go: the named specimen, else the canonical one, if there is one."""
        target = self.study.once.get(stage, {}).get(option)
        if (file := self._reference()) and stage == "register":
            return reference.name_of(file)
        return str(target) if target else self.canonical if self._has(self.canonical) else None

    def _reference(self) -> Path | None:
        """The file or address of the reference to register to, unless the target is another specimen."""
        if not (to := self.study.once.get("register", {}).get("to")):
            return None
        given = to in (self.canonical, *(sample.specimen for sample in self.study.samples))
        if given or (to in self.snapshot.specimens and not self.was_imported(to)):
            return None
        path = reference.locate(to)
        return path if path.is_file() or address_of(path) else None

    def _earlier_labels(self, specimen: str) -> list[str]:
        part = self.snapshot.by_key.get(Key("specimens", specimen))
        return json.loads(part.get("steps", {}).get("labels", "[]")) if part else []

    def _import(self) -> Iterator[Step]:
        for sample in self.study.samples:
            name = sample.specimen
            marks = _marks([*_labels(sample), *self._earlier_labels(name)]) | {
                "entry": name
            }  # an import keeps labels
            yield Step("import", name, Key("specimens", name), (sample,), marks=marks)
        if file := self._reference():
            if (name := reference.name_of(file)) in (
                self.canonical,
                *(one.specimen for one in self.study.samples),
            ):
                raise EmbryoDBError(f"The reference {file} has the name of the study's {name!r}. Rename one.")
            yield Step("import", name, Key("specimens", name), (Sample(file),), marks={"entry": name})

    def _annotate(self) -> Iterator[Step]:
        for sample in self._samples():
            if (name := sample.specimen) in self.forecast.rebuilt or not self.was_imported(name):
                continue
            key, old = Key("specimens", name), read_specimen(self.snapshot, name)
            stored = vars(old) | {"temperature": old.temperature_c}
            stored |= {f"{column.removesuffix('_2')}=": value for column, value in old.own.items()}
            stored |= {f"{column}=": value for column, value in old.own.items()}
            changed = {
                label: new
                for label, new in (dict.fromkeys(self._earlier_labels(name), "") | _labels(sample)).items()
                if str(new) != ("" if stored.get(label) is None else str(stored[label]))
            }
            if changed:
                options = {label: new for label, new in changed.items() if label in LABELS}
                options["set"] = [f"{label}{new}" for label, new in changed.items() if label not in LABELS]
                yield Step("annotate", name, key, (name,), options, marks=_marks(_labels(sample)))

    def _withdraw(self) -> Iterator[Step]:
        for name in filter(self.was_imported, self.unlisted):
            if any(
                "register" in part.get("steps", {}) for part in self.snapshot.parts("registrations", name)
            ):
                yield Step("withdraw", name, Key("registrations", name))

    def _withdrawn_choices(self) -> list[Key]:
        """Those that a stage remembered for the study, which no longer makes them. Those made by hand stay."""
        found = []
        having = {
            "compared": self._compared(),
            "control": self.study.once.get("express", {}).get("control", ()),
        }
        for key, value in all_choices(self.snapshot).items():
            steps = self.snapshot.by_key[key].get("steps", {}) if key in self.snapshot.by_key else {}
            for options in (self.study.once[stage] for stage in steps.keys() & self.study.once.keys()):
                if key.name != "role":
                    stands = key.name in options
                else:
                    stands = value == "member" or key.specimen in having[value]
                found += [key] * (not stands)
        return found

    def _forget(self) -> Iterator[Step]:
        for key in self._withdrawn_choices():
            yield Step("forget", f"{key.name} of {key.specimen}", key)

    def _segment(self) -> Iterator[Step]:
        for sample in self._samples():
            name = sample.specimen
            if name in self.forecast.rebuilt:
                bare = is_image(sample.file) and not (
                    sample.labels or sample.cell_labels or sample.masks_only
                )
            else:
                image = self.snapshot.parts(IMAGES, name, name="image")
                bare = bool(image) and not self.snapshot.row_count("nuclei", name)
            if bare or any(part["stage"] == "segment" for part in self.snapshot.parts(IMAGES, name)):
                key = Key(IMAGES, name, name="nuclei")
                yield Step("segment", name, key, (name,), self.study.once["segment"])

    def _track(self) -> Iterator[Step]:
        """Those that came without links; all, if given links are to be mended or replaced."""
        options = self.study.once["track"]
        for sample in filter(self._is_live, self._samples()):
            name = sample.specimen
            cells = self.snapshot.parts("cells", name)
            tracked = any(part["stage"] == "track" or "track" in part.get("steps", {}) for part in cells)
            unlinked = 0 < self.snapshot.row_count("nuclei", name) == self.snapshot.row_count("cells", name)
            if self.snapshot.parts("uncurated_links", name):
                unlinked = not len(
                    self.snapshot.read("uncurated_links", name, columns=["parent"]).drop_null()
                )
            filmed = name in self.forecast.rebuilt and is_image(sample.file)
            if tracked or unlinked or filmed or options.keys() & {"mend", "replace"}:
                entries = (entry for entry in self.study.repeated["curate"] if entry["specimen"] == name)
                links = tuple(entry["links"] for entry in entries if "links" in entry)
                yield Step("track", name, Key("cells", name), (name,), options, links)

    def _curate(self, kind: str, canonical: bool = False) -> Iterator[Step]:
        for entry in self.study.repeated["curate"]:
            name = str(entry["specimen"])
            if kind in entry and (name == self.canonical) == canonical and name not in self.failed:
                step = Step(
                    "curate", f"{name} --{kind}", Key(f"curated_{kind}", name), (name,), {kind: entry[kind]}
                )
                # While all earlier rows came from the study, a row that has left its file is to go.
                steps = [part.get("steps", {}) for part in step.outputs(self.snapshot)]
                alone = entry.get("replace") or all("curate" in one and one.get("alone") for one in steps)
                marks = {"alone": "yes" if alone else ""}
                yield replace(step, basis=(entry.get("replace"),), marks=marks, replace=bool(alone))

    def _pool(self) -> Iterator[Step]:
        if members := self._members():
            options = {name: value for name, value in self.study.once["pool"].items() if name != "specimens"}
            if compared := self._compared():
                options["compare"] = compared
            yield Step("pool", self.canonical, Key("cells", self.canonical), tuple(members), options)

    def _register(self) -> Iterator[Step]:
        if target := self._target("register", "to"):
            movies = self._reference() or self.snapshot.parts("reference_cards", target)
            others = {target, *(() if movies else self._members())}
            for sample in self._samples():
                name = sample.specimen
                if name not in others and (
                    not self._is_live(sample) or (movies and self._has_positions(name))
                ):
                    options = {**self.study.once["register"], "to": target}
                    yield Step("register", name, Key("registrations", name, target=target), (name,), options)

    def _sources(self, step: Step) -> list[str]:
        return [sample.specimen for sample in self._samples() if other_spellings(step.subject, sample.genes)]

    def _express(self) -> Iterator[Step]:
        options = self.study.once["express"]
        target = options.get("on") or self._target("register", "to")
        named = options.get("gene") or [gene for sample in self._samples() for gene in sample.genes]
        genes: list[str] = []
        for gene in named:
            genes.append(gene_to_write(gene, [*self.snapshot.genes, *genes]))
        for gene in sorted(set(genes)) if target else ():
            measured = {part["specimen"] for part in self.snapshot.parts("expression_values", gene=gene)}
            matched = sorted(name for name in measured if self.snapshot.parts("matches", name, target=target))
            if matched or target in measured or self.forecast.rebuilt or options.get("gene"):
                key = Key("expression_spans", target, gene)
                yield Step(
                    "express", gene, key, (), {**options, "on": target, "gene": [gene]}, tuple(matched)
                )

    def _map_scrna(self) -> Iterator[Step]:
        for entry in self.study.repeated["map_scrna"]:
            target = entry.get("on") or self._target("express", "on") or self.canonical
            genes = sorted(part["gene"].lower() for part in self.snapshot.parts("expression_spans", target))
            key = Key("scrna_mappings", target)
            where = "".join(
                f" --{name} {entry[name]}".removesuffix(".0") for name in ("on", "time") if name in entry
            )
            yield Step(
                "map-scrna", entry["counts"].name + where, key, (), {**entry, "on": target}, tuple(genes)
            )

    def _compare(self) -> Iterator[Step]:
        # It reads every specimen, and a new one retires nothing.
        basis = tuple(sorted(str(key) for key in self.snapshot.by_key if key.table in _COMPARED))
        for entry in self.study.repeated["compare"]:
            name = str(entry.get("name", entry["by"]))
            yield Step("compare", name, Key("comparisons", name=name), (), entry, basis)


def _labels(sample: Sample) -> dict[str, object]:
    """What the study says of a specimen that needs no new import. A column of the user's own ends in `=`."""
    labels = {name: getattr(sample, name) for name in LABELS}
    labels |= {f"{name}=": value for name, value in sample.own.items()}
    return {name: value for name, value in labels.items() if value is not None}


def _marks(labels: Iterable[str]) -> dict[str, str]:
    """Which labels are the study's, so that it can clear them later and leave those that were given by hand."""
    return {"labels": json.dumps(sorted(set(labels)))}
