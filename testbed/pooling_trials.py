"""Cut, disguise, store and score embryos, for the tests and the benchmark."""

from collections import Counter
from dataclasses import replace

import numpy as np

import embryodb
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.formats import ReadOptions, read_lineage
from embryodb.simulate import disguise
from embryodb.store.specimens import Specimen, write_lineage, write_specimen

NOISY = {"cut": 0.003, "missing": 0.02, "spurious": 0.01, "swap": 0.002}


def real(path, voxel=(0.09, 0.09, 1)):
    lineage = read_lineage(path, ReadOptions())
    return replace(lineage, position=lineage.position * voxel, features={}, space="stated")


def part(lineage, kept):
    """The rows that are kept, each linked from its nearest kept ancestor."""
    rows = np.flatnonzero(kept)
    index = np.full(len(lineage) + 1, -1)
    index[rows] = np.arange(len(rows))
    parent = lineage.predecessor[rows]
    while (skipped := (parent >= 0) & (index[parent] < 0)).any():
        parent[skipped] = lineage.predecessor[parent[skipped]]
    times = dict(zip(lineage.frame[rows].tolist(), lineage.time[rows].tolist(), strict=True))
    return build_lineage(
        frame=lineage.frame[rows],
        position=lineage.position[rows],
        parent=index[parent],
        names=lineage.cells.given_name[lineage.cell[rows]],
        frame_times=times if lineage.time_calibrated else None,
        volume=None if lineage.volume is None else lineage.volume[rows],
    )


def between(lineage, fewest, most, every=1):
    """The movie from when it has `fewest` cells until it has `most`, in every so-manyth frame."""
    frames, counts = np.unique(lineage.frame, return_counts=True)
    first, last = (np.argmax(counts >= min(count, counts.max())) for count in (fewest, most))
    return part(lineage, np.isin(lineage.frame, frames[first : last + 1 : every]))


def disguised(lineages, seed=0, **damage):
    """Each unnamed, turned, scaled by 0.8 to 1.2, shifted, shuffled and renumbered: {name: Disguised}."""
    scales = np.random.default_rng(seed).uniform(0.8, 1.2, len(lineages))
    return {
        f"e{index}": disguise(lineage, 1000 * seed + index, scale=scale, **damage)
        for index, (lineage, scale) in enumerate(zip(lineages, scales, strict=True))
    }


def store(atlas, lineages, **about):
    """Put {name: Lineage or Disguised} in an atlas. `about` has a {name: value} for columns of `specimens`."""
    with transaction(atlas, "import", {}, create=True) as run:
        for name, lineage in lineages.items():
            lineage = getattr(lineage, "lineage", lineage)
            specimen = Specimen(
                name,
                "live" if len(lineage.frames) > 1 else "fixed",
                space_calibrated=lineage.space == "stated",
                time_calibrated=lineage.time_calibrated,
                **{column: values.get(name) for column, values in about.items()},
            )
            write_specimen(run, specimen)
            write_lineage(run, name, lineage)
    return atlas


def true_names(one):
    """For each cell of a disguised lineage, the name that most of its nuclei had."""
    return [
        Counter(names).most_common(1)[0][0]
        for names in np.split(one.true_name, one.lineage.cells.start[1:-1])
    ]


def landings(atlas, embryos, target="canonical"):
    """(specimen, true name, canonical cell or None, probability) of every cell that had a name."""
    query = "SELECT specimen, cell, target_cell, probability FROM matches WHERE rank = 1 AND target = ?"
    rows = embryodb.open(atlas).sql(query, [target], output="relation").fetchall()
    found = {(specimen, cell): rest for specimen, cell, *rest in rows}
    return [
        (specimen, name, *found.get((specimen, cell), (None, 0)))
        for specimen, one in embryos.items()
        for cell, name in enumerate(true_names(one))
        if name
    ]


def pair_score(landed):
    """The lower of precision and recall, over pairs of same-named cells that land on one canonical cell."""

    def pairs(keys):
        return sum(count * (count - 1) // 2 for count in Counter(keys).values())

    matched = [(name, cell) for _, name, cell, _ in landed if cell is not None]
    return pairs(matched) / max(pairs(cell for _, cell in matched), pairs(name for _, name, _, _ in landed))


def pooled_score(atlas, embryos, **options):
    embryodb.pool(store(atlas, embryos), **options)
    return pair_score(landings(atlas, embryos))
