"""The sequenced side: cells reduced to a bounded number of profiles, and their place in expression space."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh

from embryodb.core.lineage import Floats, Ints
from embryodb.scrna.arrays import (
    averaging,
    blocks,
    correlation,
    group_means,
    k_means,
    neighbours,
    squared_distances,
)

VARIABLE_GENES = 2000
SAMPLE = 10_000  # cells from which genes and components are chosen
COMPONENTS = 30
DIFFUSION_COMPONENTS = 12
NEIGHBOURS = 12
FEWEST_GENES = 30  # whose total tells the depth of sequencing


@dataclass(frozen=True)
class Profiles:
    """A profile is one sequenced cell or, where there are many, the mean of a few similar ones."""

    group: Ints  # the profile of each sequenced cell
    means: sparse.csr_array  # profiles by cells; `means @ counts` is expression at an even depth
    components: Floats  # principal components, scaled by how far each stands above the noise
    diffusion: Floats  # coordinates along the graph of similar profiles
    graph: sparse.csr_array  # takes the mean of each profile's neighbours
    reliability: float  # the share of a typical gene's variance that neighbours explain

    @property
    def mass(self) -> Floats:
        return (np.bincount(self.group) / len(self.group)).astype(np.float32)


def make_profiles(counts: sparse.csr_array, most: int, random: np.random.Generator) -> Profiles:
    """Summarise a matrix of cells by genes as at most `most` profiles."""
    depth = _depth(counts)
    sample = np.sort(random.permutation(counts.shape[0])[:SAMPLE])
    sampled = _stabilised(counts[sample], depth[sample])
    genes = _variable_genes(sampled)
    dense = sampled[:, genes].toarray()
    loadings = _loadings(dense)
    scores = np.concatenate(
        [
            _stabilised(counts[rows], depth[rows])[:, genes] @ loadings
            for rows in blocks(counts.shape[0], counts.nnz // counts.shape[0])
        ]
    )
    scores -= scores.mean(axis=0)

    group = k_means(scores, most, random)
    means = group_means(group)
    components = means @ scores
    near, _ = neighbours(squared_distances(components, components), min(NEIGHBOURS, len(components) // 8 + 1))
    graph = averaging(near, np.ones(near.shape), len(near))

    # Depth that neighbours share is taken to be biology, and the rest to be technique.
    usual = (graph @ (means @ depth))[group]
    even = sparse.csr_array(means * (usual / depth).astype(np.float32))
    probe = (even @ counts[:, genes[:: len(genes) // 100 + 1]]).toarray()
    reliability = float(np.mean(correlation(graph @ probe, probe).clip(0) ** 2))
    return Profiles(group, even, components, _diffusion(graph), graph, reliability)


def _depth(counts: sparse.csr_array) -> Floats:
    """Each cell's total, relative to the median, if these are raw counts; else ones."""
    some = counts.data[:: len(counts.data) // 100_000 + 1]
    raw = some.min() >= 0 and some.max() > 1 and (some == np.rint(some)).all()
    if not raw or counts.shape[1] < FEWEST_GENES:
        return np.ones(counts.shape[0], np.float32)
    totals = np.maximum(counts @ np.ones(counts.shape[1], np.float32), 1)
    return totals / np.median(totals)


def _stabilised(counts: sparse.csr_array, depth: Floats) -> sparse.csr_array:
    """Square roots at an even depth, which level the noise of counts whatever their unit."""
    values = counts.data / np.repeat(depth, np.diff(counts.indptr))
    roots = np.copysign(np.sqrt(np.abs(values)), values)
    return sparse.csr_array((roots, counts.indices, counts.indptr), shape=counts.shape)


def _variable_genes(values: sparse.csr_array) -> Ints:
    """The genes that vary most beyond others of their abundance."""
    cells, genes = values.shape
    mean = np.bincount(values.indices, values.data, genes) / cells
    variance = np.bincount(values.indices, values.data**2, genes) / cells - mean**2
    varying = np.flatnonzero(variance > 1e-6 * mean**2)
    if len(varying) <= VARIABLE_GENES:
        return varying if len(varying) else np.arange(1)
    ranked = varying[np.argsort(mean[varying])]
    excess = [variance[peers] / np.median(variance[peers]) for peers in np.array_split(ranked, 20)]
    return np.sort(ranked[np.argsort(-np.concatenate(excess))[:VARIABLE_GENES]])


def _loadings(values: Floats) -> Floats:
    """Genes by components. The first component has unit variance, and those near the noise next to none."""
    spread = values.std(axis=0)
    spread = np.maximum(spread, np.median(spread) / 2 + 1e-12)  # a gene seen in a few cells is no signal
    scaled = (values - values.mean(axis=0)) / spread
    genes = scaled.shape[1]
    wanted = (max(0, genes - COMPONENTS - 1), genes - 1)
    variance, axes = eigh(scaled.T @ scaled / len(scaled), subset_by_index=wanted)
    variance = np.maximum(variance[::-1], 1e-9)
    noise = variance[-1] if genes > COMPONENTS else 0
    gain = variance**-0.25 * (1 - noise / variance) ** 2
    gain /= gain[0] * np.sqrt(variance[0]) + 1e-12
    return (axes[:, ::-1] * gain / spread[:, None])[:, :COMPONENTS].astype(np.float32)


def _diffusion(graph: sparse.csr_array) -> Floats:
    """The slowest modes of a random walk on the graph, scaled as in a commute-time embedding."""
    links = (graph + graph.T).astype(float)
    size = links.shape[0]
    scale = links.sum(axis=1) ** -0.5
    walk = sparse.csr_array(links * scale[:, None] * scale)
    if size < 100:
        rate, modes = eigh(walk.toarray())
    else:
        rate, modes = eigsh(walk, DIFFUSION_COMPONENTS + 1, which="LA", tol=1e-3, v0=np.cos(np.arange(size)))
    rate, modes = rate[::-1][: DIFFUSION_COMPONENTS + 1], modes[:, ::-1][:, : DIFFUSION_COMPONENTS + 1]
    # The constant mode says nothing. In a graph of several pieces it is mixed into the others.
    steady = 1 / scale / np.linalg.norm(1 / scale)
    modes = (modes - np.outer(steady, steady @ modes)) * scale[:, None] / np.sqrt(1.001 - rate)
    left, strength, _ = np.linalg.svd(modes - modes.mean(axis=0), full_matrices=False)
    return (left * strength / strength[0] * np.sqrt(size))[:, :DIFFUSION_COMPONENTS].astype(np.float32)
