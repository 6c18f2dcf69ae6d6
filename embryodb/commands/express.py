"""The `express` command: the evidence that an atlas holds on one target in, states and levels out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.values import read_control, read_scores
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name
from embryodb.core.options import require_choice, several
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.core.text import aligned
from embryodb.expression.background import Control, Scores
from embryodb.expression.evidence import Curated, Measurement, Placement, place_movie, place_stain
from embryodb.expression.hmm import Tree
from embryodb.expression.levels import infer_levels
from embryodb.expression.parameters import MARGIN
from embryodb.expression.replicates import Replicate, readings_of
from embryodb.expression.states import CURATED, States, averaged, fit_gene, fixed_states, learned_states
from embryodb.spec import Key
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.choices import remember, role_keys, roles
from embryodb.store.curation import curated_states, state_keys
from embryodb.store.genes import LEVELS, STATES, VALUES, read_values
from embryodb.store.matches import read_warp
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import lineage_keys, read_lineage, read_specimen
from embryodb.store.transaction import Transaction

Parameters = Literal["learned", "fixed"]

LEAST_PROBABILITY = 0.001  # only a curated state is surer than this
DECAY_STEP = 1 / 64  # few bits compress well


@dataclass(frozen=True)
class Evidence:
    """All that bears on one gene."""

    measured: list[Measurement]
    curated: Curated  # in the target
    unused: tuple[list[str], ...]  # the last fields of `ExpressedGene`
    inputs: list[Key]


class Reader:
    """`controls` are blank specimens, besides those that have that role."""

    def __init__(self, snapshot: Snapshot, target: str, controls: Sequence[str] = ()) -> None:
        self.snapshot, self.name = snapshot, snapshot.require(target)
        controls = [snapshot.require(control) for control in controls]
        self.roles = roles(snapshot, self.name) | dict.fromkeys(controls, "control")
        self.roles.pop(self.name, None)
        self.usable = genes_on(snapshot, self.name, controls)
        for control in controls:
            if control == self.name:
                raise EmbryoDBError(
                    f"{control} is the target, so it cannot be a control. Name a blank stain."
                )
            if self.usable and not any(
                part["gene"] in self.usable for part in snapshot.parts(VALUES, control)
            ):
                raise EmbryoDBError(
                    f"The control {control} has no values for {listing(self.usable)}. "
                    "Import it with the --gene of the stains that it is a blank for."
                )
        self.lineage = read_lineage(snapshot, self.name)
        if not len(self.lineage):
            raise EmbryoDBError(f"{target} has no nuclei yet. Run `embryodb segment` on it first.")
        self.tree = Tree.of(self.lineage)
        self._placed = lru_cache(8)(self._place)  # a specimen with many genes is read once

    def genes(self, asked: list[str]) -> list[str]:
        """The atlas's spelling of the genes asked for, or else all that bear on the target."""
        found = [find_name(gene, self.snapshot.genes) or gene for gene in asked]
        if missing := [gene for gene in found if gene not in self.usable]:
            raise self._nothing_for(missing[0])
        if not self.usable:
            raise self._nothing_for(None)
        return list(dict.fromkeys(found)) or self.usable

    def read(self, gene: str, stored_scores: bool = False) -> Evidence:
        """With `stored_scores`, each specimen's scores are taken as they stand."""
        snapshot, target = self.snapshot, self.name
        rows, states, unresolved = curated_states(snapshot, target, self.lineage, gene)
        inputs = [*lineage_keys(target), *state_keys(target, gene)]
        inputs += [Key("cell_names", target)] if len(rows) or unresolved else []
        having = _having(snapshot, gene)
        controls, compared = (
            [one for one in having if self.roles.get(one) == role] for role in ("control", "compared")
        )
        control, measured, unmatched = read_control(snapshot, controls, gene), list[Measurement](), []
        for specimen in having:
            inputs += role_keys(specimen, target)
            inputs += [Key(VALUES, specimen, gene)] * (specimen in controls)
            if specimen in controls or specimen in compared:
                continue
            inputs += [Key(table, specimen, target=target) for table in ("matches", "time_warps")]
            found: list[Measurement] = []
            if _bears_on(snapshot, specimen, target):
                inputs += [
                    Key(VALUES, specimen, gene),
                    Key("specimens", specimen),
                    *state_keys(specimen, gene),
                ]
                found, lost = self._measurements(specimen, gene, control, stored_scores)
                unresolved += [f"{key} of {specimen}" for key in lost]
            measured += found
            unmatched += [specimen] * (not found and specimen != target)
        return Evidence(measured, Curated(rows, states), (controls, compared, unmatched, unresolved), inputs)

    def _measurements(
        self, specimen: str, gene: str, control: Control | None, stored_scores: bool
    ) -> tuple[list[Measurement], list[str]]:
        """Those that observe the target, and the specimen's curated states that mean no nucleus."""
        lineage, placement = (self.lineage, None) if specimen == self.name else self._placed(specimen)
        scores = read_scores(self.snapshot, specimen, lineage, gene, control)
        if stored_scores and not control:
            above = read_values(self.snapshot, specimen, lineage, gene, "score")
            scores = Scores(scores.value, scores.value - scores.signal(), above, 0.0)
        whole, lost = Measurement(specimen, "reporter", scores, placement), list[str]()
        known = ~np.isnan(scores.above)
        if placement:  # the target's own curated states are certain, and are no measurement
            rows, states, lost = curated_states(self.snapshot, specimen, lineage, gene)
            whole, known[rows] = replace(whole, curated=Curated(rows, states)), True
        times = lineage.times[np.unique(lineage.frame_index[known])] if not known.all() else lineage.times
        found = [whole]
        if len(lineage.frames) == 1:
            found = [replace(whole, kind="stain", stage=read_specimen(self.snapshot, specimen).stage)]
        elif 2 * len(times) <= len(lineage.times) and (np.diff(times) > MARGIN * self.tree.cycle).all():
            # A movie that was measured at a few times, as when it is stained at its end.
            found = [_stain_at(whole, lineage.time == time) for time in times]
        return [one for one in found if one.is_seen], lost

    def _place(self, specimen: str) -> tuple[Lineage, Placement]:
        lineage, target = read_lineage(self.snapshot, specimen), self.lineage
        matches = self.snapshot.read("matches", specimen, target=self.name)
        cell, target_cell, probability = (
            matches[name].to_numpy() for name in ("cell", "target_cell", "probability")
        )
        if len(lineage.frames) == 1:
            frame = pc.coalesce(matches["target_frame"], target.frame[target.cells.first_row[target_cell]])
            row = lineage.cells.first_row[cell]
            return lineage, place_stain(target, row, target_cell, frame.to_numpy(), probability)
        clock = (
            warp(lineage.times) if (warp := read_warp(self.snapshot, specimen, self.name)) else lineage.times
        )
        return lineage, place_movie(target, lineage, clock, cell, target_cell, probability)

    def _nothing_for(self, gene: str | None) -> EmbryoDBError:
        having = list(dict.fromkeys(part["specimen"] for part in self.snapshot.parts(VALUES, gene=gene)))
        if voting := [one for one in having if self.roles.get(one) not in ("control", "compared")]:
            return EmbryoDBError(
                f"No specimen with values for {gene or 'any gene'} is matched to {self.name}. "
                f"Pool or register {listing(voting)} to it first."
            )
        if having:
            return EmbryoDBError(
                f"Only controls and compared specimens have values for {gene or 'any gene'}: {listing(having)}. "
                "Name one with --on, or change its role with `embryodb annotate --role`."
            )
        known = sorted({part["gene"] for part in self.snapshot.parts(VALUES)})
        cure = f"It has: {listing(known, 20)}." if known else "Import a specimen with --gene."
        return EmbryoDBError(
            f"{self.snapshot.root} has no values for {repr(gene) if gene else 'any gene'}. {cure}"
        )


def default_target(snapshot: Snapshot, controls: Sequence[str] = ()) -> str:
    """The only canonical specimen, else the only live one. Controls do not count."""
    blank = {*controls, *(name for name, role in roles(snapshot).items() if role == "control")}
    rows = snapshot.read("specimens", columns=["specimen", "kind"]).to_pylist()
    canonical, live = (
        [row["specimen"] for row in rows if row["kind"] == kind and row["specimen"] not in blank]
        for kind in ("canonical", "live")
    )
    if len(choices := canonical or live) != 1:
        raise EmbryoDBError(
            f"Name the target with --on: one of {listing(choices or list(snapshot.specimens))}."
        )
    return choices[0]


def genes_on(snapshot: Snapshot, target: str, controls: Sequence[str] = ()) -> list[str]:
    """The genes with evidence on a target."""
    silent = {*controls, *(name for name, role in roles(snapshot, target).items() if role != "member")} - {
        target
    }
    parts = [*snapshot.parts(VALUES), *snapshot.parts("curated_states")]
    return sorted(
        {
            part["gene"]
            for part in parts
            if part["specimen"] not in silent and _bears_on(snapshot, part["specimen"], target)
        },
        key=lambda gene: (gene.casefold(), gene),
    )


def _having(snapshot: Snapshot, gene: str) -> list[str]:
    """The specimens with values or curated states of a gene, in an order that no rerun changes."""
    parts = [*snapshot.parts(VALUES, gene=gene), *snapshot.parts("curated_states", gene=gene)]
    return sorted({part["specimen"] for part in parts})


def _bears_on(snapshot: Snapshot, specimen: str, target: str) -> bool:
    return specimen == target or snapshot.row_count("matches", specimen, target=target) > 0


def _stain_at(movie: Measurement, now: np.ndarray) -> Measurement:
    scores = replace(movie.scores, above=np.where(now, movie.scores.above, np.nan))
    rows, state = movie.curated.rows, movie.curated.state
    return replace(movie, kind="stain", scores=scores, curated=Curated(rows[now[rows]], state[now[rows]]))


@dataclass(frozen=True)
class ExpressedGene:
    gene: str
    cells_on: int  # at some time of their lives
    replicates: list[Replicate]
    unsure: dict[str, float]  # stains that may be read in two ways, and the chance that they show the gene
    controls: list[str]
    compared: list[str]  # specimens that have the gene, but are only compared with the target
    unmatched: list[str]  # and those that have no matches to it
    unresolved: list[str]  # curated states that mean no nucleus

    def notes(self) -> list[str]:
        def having(status: str) -> list[str]:
            return sorted({replicate.source for replicate in self.replicates if replicate.status == status})

        kinds = {
            "could be background or signal, so the dimmest nuclei are unsure in": [
                f"{name} (signal with a chance of {chance:.2f})" for name, chance in self.unsure.items()
            ],
            "scored against the controls": self.controls,
            "outlier, left out": having("outlier"),
            "no consensus, so no confident states from": having("no consensus"),
            "unconfirmed by a replicate": having("unconfirmed"),
            "compared with the target, so not used": self.compared,
            "not matched to the target, so not used": self.unmatched,
            "curated states that no longer resolve, and are kept": self.unresolved,
        }
        notes = [f"{kind}: {listing(names)}" for kind, names in kinds.items() if names]
        notes += ["no stain or reporter has this name, so only curated states count"] * (not self.replicates)
        return [f"{self.gene}: {note}" for note in notes]


@dataclass(frozen=True)
class Expressed(Report):
    target: str
    genes: list[ExpressedGene]

    def records(self) -> Iterator[Record]:
        for found in self.genes:
            used = [replicate for replicate in found.replicates if replicate.used]
            stages: dict[float | None, list[float]] = {}
            for replicate in used:
                stages.setdefault(replicate.stage, []).append(replicate.last_time)
            reporters = len(stages.pop(None, []))
            yield {
                "gene": found.gene,
                "stains": len(used) - reporters,
                "reporters": reporters,
                "cells_on": found.cells_on,
                "stained_at": sorted(float(np.median(times)) for times in stages.values()),
            }

    def __str__(self) -> str:
        header = "gene", "stains", "reporters", f"cells on in {self.target}", "stained at, min"
        rows = [[*row.values()] for row in self.records()]
        table = aligned(header, [[*row, ", ".join(f"{time:.4g}" for time in times)] for *row, times in rows])
        notes = [note for found in self.genes for note in found.notes()]
        if any(found.unsure for found in self.genes):
            notes.append(
                "To settle background or signal, import a blank stain that was imaged with the same settings and "
                "name it with --control; or import the images, values less their background, or values of 0 and 1."
            )
        return "\n".join([table, *notes])


def express(
    atlas: AtlasLike,
    *,
    on: str | None = None,
    gene: str | Sequence[str] = (),
    control: str | Sequence[str] = (),
    parameters: Parameters = "learned",
) -> Expressed:
    """Infer where, when and how strongly genes are on, from stains, live reporters and curated states.

    Args:
        on: The specimen whose tree gets the states and levels. Its own values count, and those of all that are
            matched to it, unless they are controls or compared. By default the canonical specimen, or else the
            only live one.
        gene: A gene to infer. By default, all that have evidence. May be repeated.
        control: A blank specimen, imaged with the same settings and imported with the same gene. It shows the
            background, autofluorescence included, and is remembered as a control. May be repeated.
        parameters: `learned` fits switching rates to the evidence. `fixed` gives Viterbi states with the
            per-frame parameters of Lalit's dissertation.
    """
    require_choice("--parameters", parameters, Parameters)
    asked, controls = several(gene), several(control)
    options = {"on": on, "gene": asked, "control": controls, "parameters": parameters}
    with transaction(atlas, "express", options) as run:
        reader = Reader(run.snapshot, on or default_target(run.snapshot, controls), controls)
        run.parameters["on"] = reader.name
        for name in controls:
            remember(run, name := run.snapshot.require(name), "role", "control")
            remember(run, name, "role", None, reader.name)
        genes = progress(reader.genes(asked), "Inferring genes")
        found = [_express_gene(run, reader, name, parameters == "learned") for name in genes]
    return Expressed(reader.name, found)


def _express_gene(run: Transaction, reader: Reader, gene: str, learned: bool) -> ExpressedGene:
    lineage, tree, found = reader.lineage, reader.tree, reader.read(gene, stored_scores=not learned)
    readings, curated = readings_of(lineage, tree.cycle, found.measured), found.curated
    fit = fit_gene(lineage, tree, readings.likeliest, curated)
    likeliest = (
        learned_states(tree, fit, curated)
        if learned
        else fixed_states(tree, readings.likeliest, fit, curated)
    )
    others = [
        (chance, learned_states(tree, fit_gene(lineage, tree, sources, curated), curated))
        for chance, sources in readings.others
    ]
    spans = _spans(lineage, averaged(likeliest, others))
    if run.snapshot.parts("reference_cards", reader.name) and any(
        part["stage"] == "import" for part in run.snapshot.parts(STATES, reader.name, gene=gene)
    ):
        logging.getLogger("embryodb").warning(
            "%s came with its own %s, which yours replaces. To have both, import it again with --name.",
            reader.name,
            gene,
        )
    run.put(STATES, spans, specimen=reader.name, gene=gene, inputs=found.inputs)

    def put(table: str, rows: dict | None) -> None:
        if rows is None:
            run.drop(table, reader.name, gene=gene)
        else:
            run.put(table, rows, specimen=reader.name, gene=gene, inputs=[Key(STATES, reader.name, gene)])

    model, levels = fit.model, infer_levels(lineage, tree, readings.likeliest, fit, likeliest.probability)
    rates = {
        "first_time": model.edges[:-1],
        "last_time": model.edges[1:],
        "on_rate": model.rates[:, 0],
        "off_rate": model.rates[:, 1],
        "trust": np.full(len(model.rates), model.trust),
    }
    put("expression_rates", rates if learned else None)
    put(
        "expression_sources",
        {one.name: [getattr(row, one.name) for row in fit.replicates] for one in fields(Replicate)},
    )
    knots = None
    if levels:
        knots = {name: getattr(levels, name) for name in ("level", "se", "spread", "n_embryos")}
        knots |= {"cell": lineage.cell[levels.rows], "frame": lineage.frame[levels.rows]}
    put(LEVELS, knots)
    cells_on = len(np.unique(spans["cell"][spans["state"] == 1]))
    return ExpressedGene(gene, cells_on, fit.replicates, readings.unsure, *found.unused)


def _spans(lineage: Lineage, states: States) -> dict[str, np.ndarray | pa.Array]:
    """Round probabilities to hundredths, and join a cell's successive nuclei that then agree."""
    percent = (states.probability * 100 + 1 / 2).astype(np.int8)
    state = percent > 50 if states.state is None else states.state
    begins = np.zeros(len(lineage), bool)
    begins[lineage.cells.first_row] = True
    for column in (percent, states.evidence, states.viterbi):
        begins[1:] |= column[1:] != column[:-1]
    first = np.flatnonzero(begins)
    last = np.append(first[1:], len(lineage)) - 1
    evidence = states.evidence[first]
    probability = (percent[first] / 100).clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    return {
        "cell": lineage.cell[first],
        "first_frame": lineage.frame[first],
        "last_frame": lineage.frame[last],
        "state": state[first].astype(np.int8),
        "probability": np.where(evidence == CURATED, state[first], probability),
        "evidence": pa.DictionaryArray.from_arrays(evidence, list(EVIDENCE)),
        "viterbi": states.viterbi[first],
        "first_decay": np.round(states.decay[first] / DECAY_STEP) * DECAY_STEP,
        "last_decay": np.round(states.decay[last] / DECAY_STEP) * DECAY_STEP,
    }
