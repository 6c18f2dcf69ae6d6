"""The sequenced side: an embedding of the cells, metacells ("profiles") and denoised markers."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import eigh, solve
from scipy.sparse.linalg import eigsh

from embryodb.core.arrays import Floats, Ints
from embryodb.scrna import parameters as p
from embryodb.scrna.matrices import (
    TINY,
    averaging,
    blocks,
    correlation,
    group_means,
    k_means,
    neighbours,
    squared_distances,
    unit_rows,
)


@dataclass(frozen=True)
class Profiles:
    """A profile is one sequenced cell or, where there are many, the mean of a few similar ones."""

    group: Ints  # the profile of each sequenced cell
    means: sparse.csr_array  # profiles by cells; `means @ counts` is expression at an even depth
    embedding: Floats  # directions from the mean cell, of length 1
    diffusion: Floats  # coordinates along the graph of similar profiles
    markers: Floats  # denoised, with their variance stabilised
    marker_reliability: Floats  # each marker's correlation with its mean in neighbours
    log_depth: Floats  # relative to the mean
    reliability: float  # the share of a typical gene's or marker's variance that neighbours explain

    @property
    def mass(self) -> Floats:
        return (np.bincount(self.group) / len(self.group)).astype(np.float32)


def make_profiles(
    counts: sparse.csr_array,
    markers: Ints,
    most: int,
    random: np.random.Generator,
    embedding: Floats | None = None,
    batch: Ints | None = None,
    age: Floats | None = None,
) -> Profiles:
    """Summarise a matrix of cells by genes as at most `most` profiles.

    Args:
        markers: The columns to denoise.
        embedding: Of the cells, in place of principal components.
        batch: Of each cell, numbered from 0.
        age: Of each cell, in units of its error. Cells of different ages are kept in different profiles.
    """
    counts = _unlogged(counts)
    depth = _depth(counts)
    sample = np.sort(random.permutation(counts.shape[0])[: p.SAMPLE])
    sampled = _compressed(counts[sample], depth[sample])
    genes = np.union1d(_variable_genes(sampled), markers)
    loadings, regression = _fit(sampled[:, genes], np.searchsorted(genes, markers))
    pieces = blocks(counts.shape[0], counts.nnz // counts.shape[0])
    levels = sparse.vstack([_compressed(counts[rows][:, genes], depth[rows]) for rows in pieces], "csr")
    scores, predicted = (_centred(_unit_length(levels) @ matrix) for matrix in (loadings, regression))
    if embedding is not None:
        scores = _centred(embedding.astype(np.float32))
    measured = uncorrected = levels[:, np.searchsorted(genes, markers)].toarray()
    predicted += measured.mean(axis=0)
    if batch is not None:
        scores, measured, predicted = _without_batches([scores, measured, predicted], batch, random)

    directions = unit_rows(scores)
    group = k_means(directions if age is None else np.column_stack([directions, age]), most, random)
    means = group_means(group)
    centres = unit_rows(means @ scores)
    near, _ = neighbours(squared_distances(centres, centres), min(p.NEIGHBOURS, len(centres) // 8 + 1))
    graph = averaging(near, np.ones(near.shape), len(near))

    # Imputed values are means of uncorrected counts, so a batch effect is noise that they must average out.
    probes = ((means @ levels[:, :: len(genes) // p.PROBE_GENES + 1]).toarray(), means @ uncorrected)
    of_genes, of_markers = (correlation(graph @ probe, probe).clip(p.LEAST_WEIGHT) for probe in probes)
    # Among thousands of genes the typical one is mostly noise, however well the markers are measured.
    explained = max(np.mean(of_genes**2), np.quantile(of_markers**2, 1 / 4))
    reliability = float(np.clip(explained, p.LEAST_RELIABILITY, p.MOST_RELIABILITY))
    denoised = _denoised(means @ measured, means @ predicted, graph, reliability)
    # Depth that neighbours share is taken to be biology, and the rest to be technique.
    even = sparse.csr_array(means * ((graph @ (means @ depth))[group] / depth).astype(np.float32))
    log_depth = np.log(depth * _former_depth(counts))
    log_depth = means @ _centred(log_depth.clip(*np.quantile(log_depth, [0.01, 0.99])))
    return Profiles(
        group,
        even,
        centres,
        _diffusion(graph),
        denoised,
        of_markers.astype(np.float32),
        log_depth,
        reliability,
    )


def _centred(values: Floats) -> Floats:
    return values - values.mean(axis=0)


def _denoised(measured: Floats, predicted: Floats, graph: sparse.csr_array, reliability: float) -> Floats:
    """Markers that borrow from other genes and similar cells, the more the noisier the counts.

    In sparse counts a trace of a gene says almost as much as plenty, so they end up nearly logarithmic. In clean
    values it is background, and they stay nearer linear.
    """
    borrowed = p.REGRESSION_SHARE * predicted + (1 - p.REGRESSION_SHARE) * (graph @ (graph @ measured))
    least = measured.min(axis=0)
    level = reliability * (measured - least) + (1 - reliability) * (borrowed - least).clip(0)
    typical = np.square(measured - least).sum(axis=0) / ((measured - least).sum(axis=0) + TINY)
    relative = level / (typical + TINY) + p.MARKER_FLOOR
    return (relative ** (p.MARKER_POWER * reliability**2)).astype(np.float32)


def _depth(counts: sparse.csr_array) -> Floats:
    """Each cell's total, relative to the median, if these are raw counts; else ones."""
    some = counts.data[:: len(counts.data) // 100_000 + 1]
    raw = some.min() >= 0 and some.max() > 1 and (some == np.rint(some)).all()
    if not raw or counts.shape[1] < p.FEWEST_GENES:
        return np.ones(counts.shape[0], np.float32)
    totals = np.maximum(counts @ np.ones(counts.shape[1], np.float32), 1)
    return totals / np.median(totals)


def _former_depth(counts: sparse.csr_array) -> Floats:
    """The size factors that sparse counts were divided by, if each cell's values are multiples of its least."""
    if _rounding(counts[: p.PROBE_CELLS]) < p.ROUNDING and _all_positive(counts):
        return 1 / np.minimum.reduceat(counts.data, counts.indptr[:-1])
    return np.ones(counts.shape[0], np.float32)


def _unlogged(counts: sparse.csr_array) -> sparse.csr_array:
    """The values before log(1 + x), as scanpy and Seurat leave them, if those are more like multiples of a molecule."""
    some = counts[: p.PROBE_CELLS]
    if counts.data.max() > p.MOST_LOG or _rounding(some.expm1()) >= min(_rounding(some), p.ROUNDING):
        return counts
    return sparse.csr_array((np.expm1(counts.data), counts.indices, counts.indptr), shape=counts.shape)


def _rounding(values: sparse.csr_array) -> float:
    """The mean distance of values from whole multiples of their cell's least. Infinite if that cannot tell."""
    if values.shape[1] < p.FEWEST_GENES or not _all_positive(values):
        return np.inf
    data = values.data.astype(float)  # in single precision, any large ratio is whole
    molecules = data / np.repeat(np.minimum.reduceat(data, values.indptr[:-1]), np.diff(values.indptr))
    return float(np.abs(molecules - np.rint(molecules)).mean())


def _all_positive(values: sparse.csr_array) -> bool:
    """Whether each cell has entries, and all are above 0."""
    return bool(np.diff(values.indptr).all() and values.data.min() > 0)


def _compressed(counts: sparse.csr_array, depth: Floats) -> sparse.csr_array:
    """A root of the values at an even depth, whatever their unit. Detection then counts for more than level."""
    values = counts.data / np.repeat(depth, np.diff(counts.indptr))
    roots = np.copysign(np.abs(values) ** np.float32(p.POWER), values)
    return sparse.csr_array((roots, counts.indices, counts.indptr), shape=counts.shape)


def _unit_length(values: sparse.csr_array) -> sparse.csr_array:
    """Cells at one depth of detection, if there are genes enough to tell it."""
    if values.shape[1] < p.FEWEST_GENES:
        return values
    return sparse.diags_array((values.power(2).sum(axis=1) + TINY) ** -0.5, format="csr") @ values


def _variable_genes(values: sparse.csr_array) -> Ints:
    """The genes that vary most beyond others of their abundance."""
    cells, genes = values.shape
    mean = np.bincount(values.indices, values.data, genes) / cells
    variance = np.bincount(values.indices, values.data**2, genes) / cells - mean**2
    varying = np.flatnonzero(variance > np.finfo(np.float32).resolution * mean**2)
    if len(varying) <= p.VARIABLE_GENES:
        return varying if len(varying) else np.arange(1)
    ranked = varying[np.argsort(mean[varying])]
    excess = [
        variance[peers] / np.median(variance[peers]) for peers in np.array_split(ranked, p.ABUNDANCE_BINS)
    ]
    return np.sort(ranked[np.argsort(-np.concatenate(excess))[: p.VARIABLE_GENES]])


def _fit(levels: sparse.csr_array, markers: Ints) -> tuple[Floats, Floats]:
    """Genes by principal components, and genes by markers: the ridge regression of each on all other genes.

    Both apply to cells of unit length. Components near the noise are shrunk to next to nothing.
    """
    values = _centred(_unit_length(levels).toarray())
    spread = values.std(axis=0)
    scale = ((spread + p.SCALE_FLOOR * spread.mean() + TINY) ** -p.GENE_SCALING)[:, None]
    values *= scale.T
    covariance, genes = values.T @ values, len(scale)
    covariance /= covariance.diagonal().mean() + TINY

    variance, axes = eigh(covariance, subset_by_index=(max(0, genes - p.COMPONENTS - 1), genes - 1))
    variance = np.maximum(variance, TINY)
    noise = variance[0] if genes > p.COMPONENTS else 0
    loadings = axes * variance**-p.WHITENING * (1 - noise / variance)

    identity = np.eye(genes, dtype=np.float32)
    precision = solve(covariance + p.RIDGE * identity, identity[:, markers], assume_a="pos")
    regression = identity[:, markers] - precision / precision[markers].diagonal()
    regression *= levels[:, markers].toarray().std(axis=0) / (values[:, markers].std(axis=0) + TINY)
    return (loadings[:, ::-1] * scale).astype(np.float32), (regression * scale).astype(np.float32)


def _without_batches(tables: list[Floats], batch: Ints, random: np.random.Generator) -> list[Floats]:
    """Tables of cells, less each batch's offset: first in all cells, then within clusters of the first table."""
    values, widths = np.hstack(tables), np.cumsum([table.shape[1] for table in tables])
    cluster: Ints = np.zeros(len(batch), int)
    for _ in range(p.BATCH_ROUNDS + 1):
        pair = np.unique(cluster * (batch.max() + 1) + batch, return_inverse=True)[1]
        size = np.bincount(pair)[pair, None].astype(np.float32)
        offset = (group_means(pair) @ values)[pair] - (group_means(cluster) @ values)[cluster]
        values -= offset * size / (size + p.BATCH_SHRINKAGE)
        cluster = k_means(unit_rows(values[:, : widths[0]]), p.BATCH_CLUSTERS, random)
    return np.hsplit(values, widths[:-1])


def _diffusion(graph: sparse.csr_array) -> Floats:
    """The slowest modes of a random walk on the graph, scaled as in a commute-time embedding."""
    links = (graph + graph.T).astype(float)
    size = links.shape[0]
    scale = links.sum(axis=1) ** -0.5
    walk = sparse.csr_array(links * scale[:, None] * scale)
    if size < 100:
        rate, modes = eigh(walk.toarray())
    else:
        rate, modes = eigsh(
            walk, p.DIFFUSION_COMPONENTS + 1, which="LA", tol=p.DIFFUSION_DAMPING, v0=np.cos(np.arange(size))
        )
    rate, modes = rate[::-1][: p.DIFFUSION_COMPONENTS + 1], modes[:, ::-1][:, : p.DIFFUSION_COMPONENTS + 1]
    # The constant mode says nothing. In a graph of several pieces it is mixed into the others.
    steady = 1 / scale / np.linalg.norm(1 / scale)
    modes = (
        (modes - np.outer(steady, steady @ modes)) * scale[:, None] / np.sqrt(1 + p.DIFFUSION_DAMPING - rate)
    )
    left, strength, _ = np.linalg.svd(modes - modes.mean(axis=0), full_matrices=False)
    return (left * strength / strength[0] * np.sqrt(size))[:, : p.DIFFUSION_COMPONENTS].astype(np.float32)
