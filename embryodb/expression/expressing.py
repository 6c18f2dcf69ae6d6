"""The `express` stage: evidence in, states out."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.errors import EmbryoDBError, listing
from embryodb.expression.reading import Reader
from embryodb.expression.replicates import Verdict
from embryodb.expression.spans import encode
from embryodb.expression.states import fit_gene, fixed_states, learned_states
from embryodb.spec import Key
from embryodb.store.transaction import Transaction
from embryodb.text import aligned


@dataclass(frozen=True)
class ExpressedGene:
    gene: str
    cells_on: int  # at some time of their lives
    verdicts: list[Verdict]
    unmatched: list[str]  # specimens that have the gene, but no matches to the target
    unresolved: list[str]  # curated states that mean no nucleus

    def notes(self) -> list[str]:
        def having(status: str) -> list[str]:
            return sorted({verdict.source for verdict in self.verdicts if verdict.status == status})

        kinds = {
            "outlier, left out": having("outlier"),
            "no consensus, so no confident states from": having("no consensus"),
            "unconfirmed by a replicate": having("unconfirmed"),
            "not matched to the target, so not used": self.unmatched,
            "curated states that no longer resolve, and are kept": self.unresolved,
        }
        return [f"{self.gene}: {kind}: {listing(names)}" for kind, names in kinds.items() if names]


@dataclass(frozen=True)
class Expressed:
    target: str
    genes: list[ExpressedGene]

    def __str__(self) -> str:
        rows = []
        for found in self.genes:
            used = [verdict.kind for verdict in found.verdicts if verdict.used]
            rows.append((found.gene, used.count("stain"), used.count("reporter"), found.cells_on))
        table = aligned(("gene", "stains", "reporters", f"cells on in {self.target}"), rows)
        return "\n".join([table, *(note for found in self.genes for note in found.notes())])


def express(
    atlas: AtlasLike,
    *,
    on: str,
    gene: Sequence[str] = (),
    parameters: Literal["learned", "fixed"] = "learned",
) -> Expressed:
    """Infer where and when genes are on, from stains, live reporters and curated states.

    Args:
        on: The specimen whose tree gets the states. Its own values count, and those of all that are matched to it.
        gene: A gene to infer. By default, all that have evidence.
        parameters: `learned` fits switching rates to the evidence. `fixed` gives Viterbi states with the
            per-frame parameters of Lalit's dissertation.
    """
    if parameters not in ("learned", "fixed"):
        raise EmbryoDBError(f"parameters must be 'learned' or 'fixed', not {parameters!r}.")
    asked = [gene] if isinstance(gene, str) else list(gene)
    with transaction(atlas, "express", {"on": on, "gene": asked, "parameters": parameters}) as run:
        reader = Reader(run.snapshot, on)
        genes, found = reader.genes(asked), []
        for number, name in enumerate(genes, 1):
            logging.getLogger("embryodb").info("Inferring %s (%d of %d)", name, number, len(genes))
            found.append(_express_gene(run, reader, name, parameters == "learned"))
    return Expressed(on, found)


def _express_gene(run: Transaction, reader: Reader, gene: str, learned: bool) -> ExpressedGene:
    target, tree, found = reader.name, reader.tree, reader.read(gene)
    fit = fit_gene(reader.lineage, tree, found.sources, found.curated)
    if learned:
        states = learned_states(tree, fit, found.curated)
    else:
        states = fixed_states(tree, found.sources, fit, found.curated)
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
    return ExpressedGene(gene, cells_on, fit.verdicts, found.unmatched, found.unresolved)
