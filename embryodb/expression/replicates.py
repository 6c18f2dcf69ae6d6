"""Compare the replicates of a gene, and decide which to use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embryodb.core.lineage import Floats, Lineage
from embryodb.expression import parameters as p
from embryodb.expression.evidence import Source


@dataclass(frozen=True)
class Replicate:
    """A row of `expression_sources`."""

    source: str
    kind: str
    stage: float | None
    first_time: float
    last_time: float
    margin: float
    n_cells: int
    share_on: float
    agreement: float | None
    status: str

    @property
    def used(self) -> bool:
        return self.status in ("confirmed", "unconfirmed")


def compare_replicates(target: Lineage, sources: Sequence[Source], cycle: float) -> list[Replicate]:
    """Compare stains of one stage with each other, and reporters with each other. Each has rows that it saw."""
    times = [target.time[source.seen] for source in sources]
    stages = _stages(sources, [float(np.median(time)) for time in times], p.SAME_STAGE * cycle)
    replicates = {}
    for stage in set(stages):
        members = [index for index, other in enumerate(stages) if other == stage]
        calls, levels = np.array([_by_cell(target, sources[index]) for index in members]).swapaxes(0, 1)
        agreement = np.fmax(agreements(calls), shared_variance(levels))
        for index, call, pairs, status in zip(members, calls, agreement, consensus(agreement), strict=True):
            source, time = sources[index], times[index]
            if source.own and status != "confirmed":
                status = "unconfirmed"  # no other embryo overrules what the target itself shows
            replicates[index] = Replicate(
                source=source.specimen,
                kind=source.kind,
                stage=stage,
                first_time=float(time.min() if source.kind == "reporter" else np.median(time)),
                last_time=float(time.max() if source.kind == "reporter" else np.median(time)),
                margin=p.MARGIN * cycle,
                n_cells=int(np.isfinite(call).sum()),
                share_on=float(np.nanmean(call)),
                agreement=None if np.isnan(pairs).all() else float(np.nanmedian(pairs)),
                status=status,
            )
    return [replicates[index] for index in range(len(sources))]


def agreements(calls: Floats) -> Floats:
    """Cohen's kappa of each two rows of 0, 1 and NaN, tempered so that two blank stains agree.

    It is NaN on the diagonal, and for rows that share too few cells.
    """
    seen, on = np.isfinite(calls) * 1.0, np.nan_to_num(calls)
    shared = seen @ seen.T
    shared[(shared < p.FEWEST_SHARED) | np.eye(len(calls), dtype=bool)] = np.nan
    share, both = on @ seen.T / shared, on @ on.T / shared
    differ, by_chance = share + share.T - 2 * both, share + share.T - 2 * share * share.T
    return 1 - differ / (by_chance + p.TOLERATED)


def shared_variance(levels: Floats) -> Floats:
    """The squared correlation of each two rows, less what luck could give, or NaN unless that is positive.

    Replicates of a graded gene may agree in it and not in their states, if one is the noisier.
    """
    seen, values = np.isfinite(levels) * 1.0, np.nan_to_num(levels)
    shared = seen @ seen.T
    shared[(shared < p.FEWEST_SHARED) | np.eye(len(levels), dtype=bool)] = np.nan
    mean = values @ seen.T / shared
    variance = values**2 @ seen.T / shared - mean**2
    variance[variance <= p.LEAST_NOISE * mean**2] = np.nan
    beyond = (values @ values.T / shared - mean * mean.T) / np.sqrt(variance * variance.T) - 2 / np.sqrt(
        shared
    )
    return np.where(beyond > 0, beyond**2, np.nan)


def consensus(agreement: Floats) -> list[str]:
    """Each replicate's status. A consensus is more than half of them, joined by chains of agreement."""
    compared, joined = np.isfinite(agreement), (agreement >= p.AGREE) | np.eye(len(agreement), dtype=bool)
    for _ in range(len(agreement).bit_length()):
        joined = joined @ joined
    confirmed = 2 * (joined & compared).sum(1) >= np.maximum(compared.sum(1), 1)
    outvoted = (compared & confirmed).any(1)
    cases = [~compared.any(1), confirmed, outvoted]
    return np.select(cases, ["unconfirmed", "confirmed", "outlier"], "no consensus").tolist()


def _stages(sources: Sequence[Source], times: list[float], margin: float) -> list[float | None]:
    """A stain's declared stage; else that of the stains near it in time, or their mean time."""
    groups: list[list[int]] = []
    stains = [index for index, source in enumerate(sources) if source.kind == "stain"]
    for index in sorted(stains, key=lambda index: (sources[index].stage is None, times[index])):
        if sources[index].stage is None:
            distances = [abs(np.mean([times[other] for other in group]) - times[index]) for group in groups]
        else:
            distances = [0 if sources[group[0]].stage == sources[index].stage else np.inf for group in groups]
        if min(distances, default=np.inf) <= margin:
            groups[int(np.argmin(distances))].append(index)
        else:
            groups.append([index])
    stages: dict[int, float] = {}
    for group in groups:
        declared = sources[group[0]].stage
        mean = float(np.mean([times[index] for index in group]))
        stages |= dict.fromkeys(group, mean if declared is None else declared)
    return [stages.get(index) for index in range(len(sources))]


def _by_cell(target: Lineage, source: Source) -> tuple[Floats, Floats]:
    """For each cell of the target: 1 if the source has it mostly on and 0 if off, and its mean signal; or NaN."""
    found, count, seen = source.candidates, len(target.cells), source.mass >= p.SEEN
    cell = target.cell[source.rows]
    mass, on = (np.bincount(cell, seen * values, count) for values in (source.mass, source.on))
    mass = np.where(mass > 0, mass, np.nan)
    signal = np.bincount(cell[found.slot], seen[found.slot] * found.probability * found.signal, count)
    return np.where(mass > 0, 2 * source.share * on > mass, np.nan), signal / mass
