"""The `suggest` command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embryodb.atlas import AtlasLike, open
from embryodb.commands.express import Reader, default_target, genes_on
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.names import find_name
from embryodb.core.options import several
from embryodb.core.report import Record, Report
from embryodb.expression.design import expected_drops
from embryodb.expression.replicates import readings_of
from embryodb.expression.states import fit_gene
from embryodb.store.genes import is_expressed
from embryodb.store.snapshot import Snapshot


class Suggestion(NamedTuple):
    time: float
    frame: int
    cells: int
    expected_drop: float  # as a share of today's uncertainty


@dataclass(frozen=True)
class Suggestions(Report):
    target: str
    gene: str
    ranked: list[Suggestion]  # the best first

    def records(self) -> Iterator[Record]:
        return ({"rank": rank, **row._asdict()} for rank, row in enumerate(self.ranked, 1))


def suggest(
    atlas: AtlasLike,
    *,
    gene: str | Sequence[str],
    on: str | None = None,
    control: str | Sequence[str] = (),
    top: int = 10,
    seed: int = 0,
) -> Suggestions:
    """Rank the times at which to stain a gene next, by the expected drop in uncertainty.

    Args:
        gene: The gene, which has at least one stain, reporter or curated state.
        on: The specimen whose times are ranked. By default, the one that the gene was inferred on or is matched to.
        control: A blank specimen, besides those that `express` remembers. May be repeated.
        top: How many times to list.
        seed: For the simulated stains.
    """
    if top < 1 or seed < 0:
        raise EmbryoDBError("Give a --top of 1 or more, and a --seed of 0 or more.")
    if len(genes := several(gene)) != 1:
        raise EmbryoDBError("Times are ranked for one gene. Give --gene once.")
    snapshot = open(atlas).snapshot
    target = on or _target(snapshot, find_name(genes[0], snapshot.genes) or genes[0])
    reader = Reader(snapshot, target, several(control))
    [name], lineage, tree = reader.genes(genes), reader.lineage, reader.tree
    found = reader.read(name)
    sources = readings_of(lineage, tree.cycle, found.measured).likeliest
    frames, drops = expected_drops(tree, fit_gene(lineage, tree, sources, found.curated), seed)
    cells = np.bincount(tree.frame_index)
    ranked = [
        Suggestion(float(tree.times[at]), int(lineage.frames[at]), int(cells[at]), round(float(drop), 3))
        for drop, at in sorted(zip(drops, frames, strict=True), reverse=True)
    ]
    return Suggestions(reader.name, name, ranked[:top])


def _target(snapshot: Snapshot, gene: str) -> str:
    """The one movie that the gene was inferred on; else that it is matched to; else that has evidence of its own."""
    movies = [
        name
        for name in snapshot.specimens
        if any(part["rows"] > 1 for part in snapshot.parts("frames", name))
    ]
    usable = [name for name in movies if gene in genes_on(snapshot, name)]
    targets = {part["target"] for part in snapshot.parts("matches")}
    inferred = [name for name in usable if is_expressed(snapshot, name, gene)]
    choices = inferred or [name for name in usable if name in targets] or usable
    if len(choices) > 1:
        raise EmbryoDBError(
            f"Times to stain {gene} are ranked in one movie. Choose among {listing(choices)} with --on."
        )
    return choices[0] if choices else default_target(snapshot)
