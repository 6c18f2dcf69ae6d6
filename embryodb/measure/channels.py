"""Which channel shows the nuclei, and which shows each gene."""

import re
from collections.abc import Sequence

from embryodb.core.errors import EmbryoDBError

ENRICHMENT = "enrichment_"  # with a gene, the feature that holds its mean in each nucleus over that around it

NUCLEAR_STAINS = re.compile(
    r"dapi|hoechst|h2[ab]|histone|\bhis\b|nuclei|nucleus|nuclear|dna|draq|sytox|to-?pro", re.I
)


def find_channel(names: Sequence[str], wanted: str, option: str) -> int:
    """The channel with this index, counted from 0, or else with this name."""
    wanted = wanted.strip()
    if wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted)
    found = [index for index, name in enumerate(names) if name.strip().lower() == wanted.lower()]
    if len(found) != 1:
        choices = ", ".join(str(at) + f" ({name})" * (name != str(at)) for at, name in enumerate(names))
        fault = "several channels are" if found else "no channel is"
        raise EmbryoDBError(
            f"{option}: {fault} called '{wanted}'. Give a name, or an index from 0: {choices}."
        )
    return found[0]


def assign_channels(
    names: Sequence[str], nuclei: str | None, genes: Sequence[str]
) -> tuple[int, dict[str, int]]:
    """The nuclei's channel and each gene's, from `G` or `G=CHANNEL`.

    Unless they are told, nuclei are in a channel that is named after a nuclear stain, or else in the first
    that shows no gene. A gene is in the channel of its name, or else in the only one that is left.
    """
    stains = [index for index, name in enumerate(names) if NUCLEAR_STAINS.search(name)]
    known = stains[:1] if nuclei is None else [find_channel(names, str(nuclei), "--nuclei-channel")]
    chosen: dict[str, int] = {}
    for text in genes:
        gene, _, channel = (part.strip() for part in text.partition("="))
        if not gene or gene.lower() in map(str.lower, chosen):
            raise EmbryoDBError(f"--gene {text}: name each gene once, as in --gene pax6=1.")
        left = [index for index in range(len(names)) if index not in known] or [0]
        if not channel and len(genes) == len(left) == 1 and gene.lower() not in map(str.lower, names):
            chosen[gene] = left[0]
        else:
            chosen[gene] = find_channel(names, channel or gene, f"--gene {gene}=CHANNEL")
    others = [index for index in range(len(names)) if index not in chosen.values()]
    unused = [index for index in stains if index in others] if nuclei is None else known
    return (*unused, *others, 0)[0], chosen
