"""The `express` command: evidence in, states and levels out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np
import pyarrow as pa

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.express.reading import Reader, default_target
from embryodb.core.errors import listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice, several
from embryodb.core.report import Record, Report, progress
from embryodb.core.text import aligned
from embryodb.expression.levels import infer_levels
from embryodb.expression.replicates import Replicate
from embryodb.expression.states import CURATED, States, averaged, fit_gene, fixed_states, learned_states
from embryodb.expression.ubiquity import readings_of
from embryodb.spec import Key
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.choices import remember
from embryodb.store.genes import LEVELS, STATES
from embryodb.store.transaction import Transaction

Parameters = Literal["learned", "fixed"]

LEAST_PROBABILITY = 0.001  # only a curated state is surer than this
DECAY_STEP = 1 / 64  # few bits compress well


@dataclass(frozen=True)
class ExpressedGene:
    gene: str
    cells_on: int  # at some time of their lives
    replicates: list[Replicate]
    unsure: dict[
        str, float
    ]  # stains that may be read in two ways, and the probability that they show the gene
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
    unused = found.controls, found.compared, found.unmatched, found.unresolved
    return ExpressedGene(gene, cells_on, fit.replicates, readings.unsure, *unused)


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
    evidence, probability = (
        states.evidence[first],
        (percent[first] / 100).clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY),
    )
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
