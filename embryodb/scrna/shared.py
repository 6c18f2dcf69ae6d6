"""The genes that a specimen and the counts share, and which of them can serve as markers."""

import numpy as np

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Floats
from embryodb.formats.counts.matrix import Counts


def usable_markers(
    specimen: str, genes: list[str], stained: Floats, data: Counts
) -> tuple[dict[str, int], list[str]]:
    """The column in the counts of each gene that tells cells apart on both sides, and why others do not."""
    shared = _shared_genes(specimen, genes, data)
    levels = data.matrix[:, list(shared.values())]
    varies = dict(zip(shared, levels.max(axis=0).toarray() > levels.min(axis=0).toarray(), strict=True))
    faults: dict[str, list[str]] = {}
    for gene, chance in zip(genes, stained.T, strict=True):
        if gene not in shared:
            fault = f"not in {data.path.name}"
        elif np.isnan(chance).all():
            fault = f"not measured in {specimen} near that time"
        elif np.nanmin(chance) > 0.5 or np.nanmax(chance) < 0.5 or np.nanstd(chance) < 1e-6:
            fault = f"on in all of {specimen}'s cells or in none"
        elif not varies[gene]:
            fault = "the same in all sequenced cells"
        else:
            continue
        faults.setdefault(fault, []).append(gene)
        shared.pop(gene, None)
    notes = [f"Not used as markers, being {fault}: {listing(names)}." for fault, names in faults.items()]
    if not shared:
        raise EmbryoDBError(" ".join(["No marker is left: choose another time or other cells.", *notes]))
    return shared, notes


def _shared_genes(specimen: str, genes: list[str], data: Counts) -> dict[str, int]:
    """Names match whatever their letter case, unless the counts tell two genes apart by it, as in flies."""
    spellings: dict[str, dict[str, int]] = {}
    for column, name in enumerate(data.genes):
        spellings.setdefault(name.lower(), {})[name] = column
    shared = {}
    for gene in genes:
        found = spellings.get(gene.lower(), {})
        if len(found) > 1 and gene not in found:
            raise EmbryoDBError(
                f"{data.path}: {listing(found)} could each be the marker {gene}. Rename one with --gene-names."
            )
        if found:
            shared[gene] = found.get(gene, min(found.values()))
    if not shared:
        wanted = {gene.lower() for gene in genes}
        better = (name for name, read in data.about_genes.items() if wanted & set(map(str.lower, read())))
        raise EmbryoDBError(
            f"{data.path} and {specimen} share no gene. The counts have {listing(data.genes)}; {specimen} has "
            f"{listing(genes)}. Give --gene-names {next(better, 'with a table of ids and names')}."
        )
    return shared
