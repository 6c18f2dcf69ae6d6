"""The `express` stage: evidence in, states out."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.express.reading import Reader, default_target
from embryodb.commands.express.spans import encode
from embryodb.core.errors import listing
from embryodb.core.options import require_choice, several
from embryodb.core.text import aligned
from embryodb.expression.doubt import Readings, weigh
from embryodb.expression.replicates import Verdict
from embryodb.expression.states import averaged, fit_gene, fixed_states, learned_states
from embryodb.spec import Key
from embryodb.store.transaction import Transaction

Parameters = Literal["learned", "fixed"]


@dataclass(frozen=True)
class ExpressedGene:
    gene: str
    cells_on: int  # at some time of their lives
    verdicts: list[Verdict]
    doubtful: dict[str, float]  # stains that may be read in two ways, and the chance that they show the gene
    unmatched: list[str]  # specimens that have the gene, but no matches to the target
    unresolved: list[str]  # curated states that mean no nucleus

    def notes(self) -> list[str]:
        def having(status: str) -> list[str]:
            return sorted({verdict.source for verdict in self.verdicts if verdict.status == status})

        kinds = {
            "could be background or signal, so no confident states from": [
                f"{name} (signal with a chance of {chance:.2f})" for name, chance in self.doubtful.items()
            ],
            "outlier, left out": having("outlier"),
            "no consensus, so no confident states from": having("no consensus"),
            "unconfirmed by a replicate": having("unconfirmed"),
            "not matched to the target, so not used": self.unmatched,
            "curated states that no longer resolve, and are kept": self.unresolved,
        }
        notes = [f"{kind}: {listing(names)}" for kind, names in kinds.items() if names]
        notes += ["no stain or reporter has this name, so only curated states count"] * (not self.verdicts)
        return [f"{self.gene}: {note}" for note in notes]


@dataclass(frozen=True)
class Expressed:
    target: str
    genes: list[ExpressedGene]

    def __str__(self) -> str:
        rows = []
        for found in self.genes:
            used = [verdict for verdict in found.verdicts if verdict.used]
            stages: dict[float | None, list[float]] = {}
            for verdict in used:
                stages.setdefault(verdict.stage, []).append(verdict.last_time)
            reporters = len(stages.pop(None, []))
            times = ", ".join(f"{time:.4g}" for time in sorted(map(np.median, stages.values())))
            rows.append((found.gene, len(used) - reporters, reporters, found.cells_on, times))
        table = aligned(
            ("gene", "stains", "reporters", f"cells on in {self.target}", "stained at, min"), rows
        )
        notes = [note for found in self.genes for note in found.notes()]
        if any(found.doubtful for found in self.genes):
            notes.append(
                "To settle background or signal, import a blank stain that was imaged with the same settings and "
                "name it with --control; or import the images, values less their background, or values of 0 and 1."
            )
        return "\n".join([table, *notes])


def express(
    atlas: AtlasLike,
    *,
    on: str | None = None,
    gene: Sequence[str] = (),
    control: Sequence[str] = (),
    parameters: Parameters = "learned",
) -> Expressed:
    """Infer where and when genes are on, from stains, live reporters and curated states.

    Args:
        on: The specimen whose tree gets the states. Its own values count, and those of all that are matched to it.
            By default the canonical specimen, or else the only live one.
        gene: A gene to infer. By default, all that have evidence.
        control: A blank stain, imaged with the same settings and imported with the same gene. It settles stains
            that could be background or signal. May be repeated.
        parameters: `learned` fits switching rates to the evidence. `fixed` gives Viterbi states with the
            per-frame parameters of Lalit's dissertation.
    """
    require_choice("--parameters", parameters, Parameters)
    asked, controls = several(gene), several(control)
    options = {"on": on, "gene": asked, "control": controls, "parameters": parameters}
    with transaction(atlas, "express", options) as run:
        reader = Reader(run.snapshot, on or default_target(run.snapshot), controls)
        run.parameters["on"] = reader.name
        genes, found = reader.genes(asked), []
        for number, name in enumerate(genes, 1):
            logging.getLogger("embryodb").info("Inferring %s (%d of %d)", name, number, len(genes))
            found.append(_express_gene(run, reader, name, parameters == "learned"))
    return Expressed(reader.name, found)


def _express_gene(run: Transaction, reader: Reader, gene: str, learned: bool) -> ExpressedGene:
    target, tree, found = reader.name, reader.tree, reader.read(gene)
    if learned:
        readings = weigh(reader.lineage, tree.cycle, found.measured, found.control)
    else:
        readings = Readings([one.source() for one in found.measured], [], {})
    fit = fit_gene(reader.lineage, tree, readings.likeliest, found.curated)
    if learned:
        others = [
            (
                chance,
                learned_states(tree, fit_gene(reader.lineage, tree, sources, found.curated), found.curated),
            )
            for chance, sources in readings.others
        ]
        states = averaged(learned_states(tree, fit, found.curated), others)
    else:
        states = fixed_states(tree, readings.likeliest, fit, found.curated)
    spans = encode(reader.lineage, states)
    run.put("expression_spans", spans, specimen=target, gene=gene, inputs=found.inputs)

    inputs, model = [Key("expression_spans", target, gene)], fit.model
    verdicts = [asdict(verdict) for verdict in fit.verdicts]
    sources = {column.name: [row[column.name] for row in verdicts] for column in fields(Verdict)}
    run.put("expression_sources", sources, specimen=target, gene=gene, inputs=inputs)
    rates = {
        "first_time": model.edges[:-1],
        "last_time": model.edges[1:],
        "on_rate": model.rates[:, 0],
        "off_rate": model.rates[:, 1],
        "trust": np.full(len(model.rates), model.trust),
    }
    if learned:
        run.put("expression_rates", rates, specimen=target, gene=gene, inputs=inputs)
    else:
        run.drop("expression_rates", target, gene=gene)
    cells_on = len(np.unique(spans["cell"][spans["state"] == 1]))
    return ExpressedGene(gene, cells_on, fit.verdicts, readings.open, found.unmatched, found.unresolved)
