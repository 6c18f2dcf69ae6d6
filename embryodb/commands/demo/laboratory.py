"""A simulated laboratory: the files that it would have, and how much of their truth each stage recovers."""

import json
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import tifffile
from scipy.spatial import KDTree

from embryodb.atlas import Atlas
from embryodb.core.arrays import Floats, Ints
from embryodb.core.lineage import Lineage
from embryodb.core.parallel import in_threads
from embryodb.simulate import Gene, Species, disguise, fix, make_genes, make_individual, make_species
from embryodb.simulate.images import Rendered, render

VOXEL = (4.0, 2.5, 2.5)
FRAME_MINUTES = 6.0
START = 300.0  # minutes from fertilisation to the 38-cell stage
SPEEDS = (0.95, 1.0, 1.05)  # of the live embryos
STAGES = (0.4, 0.9)  # of the stains, as shares of the movie
REPLICATES = 2
STAINED = 4  # genes; each pair of them also drives one that is only sequenced
SEQUENCED = 1500  # cells


@dataclass(frozen=True)
class Truth:
    """A specimen as it really was, in its image's coordinates."""

    lineage: Lineage
    cell: Ints  # of the species, by row; -1 for debris


@dataclass(frozen=True)
class Laboratory:
    study: Path
    species: Species
    genes: list[Gene]  # the stained ones first
    live: dict[str, Truth]
    fixed: dict[str, Truth]

    @property
    def stain_times(self) -> list[int]:
        return [round(START + stage * self.species.duration) for stage in STAGES]


def make_laboratory(folder: Path, atlas: Path, seed: int) -> Laboratory:
    species = make_species(seed)
    stained = make_genes(species, STAINED, seed, origins=10)
    genes = stained + [
        Gene(f"gene{number}", np.union1d(a.origins, b.origins), np.minimum(a.onset, b.onset))
        for number, (a, b) in enumerate(combinations(stained, 2), STAINED + 1)
    ]
    lab = Laboratory(folder / "study.toml", species, genes, {}, {})
    lines = [f"atlas = {json.dumps(str(atlas), ensure_ascii=False)}", "", "[import]", "temperature = 18"]
    lines += [
        "",
        "[[specimen]]",
        'file = "live*.ome.tif"',
        f"frame_minutes = {FRAME_MINUTES}",
        f"start_time = {START}",
    ]
    for number, speed in enumerate(SPEEDS, 1):
        lab.live[f"live{number}"] = _film(
            folder / f"live{number}.ome.tif", species, speed, 100 * seed + number
        )
    for time in lab.stain_times:
        lines += [
            "",
            "[[specimen]]",
            f'file = "stain_{time}min_*.ome.tif"',
            "fixed = true",
            f"stage = {time}",
        ]
        lines.append(f"gene = {json.dumps([gene.name for gene in stained])}")
        for number in range(1, REPLICATES + 1):
            name = f"stain_{time}min_{number}"
            lab.fixed[name] = stain(
                folder / f"{name}.ome.tif", species, stained, time - START, seed + time + number
            )
    sequence(folder / "counts.csv", species, genes, lab.stain_times[-1] - START, seed)
    lines += ["", "[[map-scrna]]", 'counts = "counts.csv"', f"time = {lab.stain_times[-1]}"]
    lab.study.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return lab


def _film(path: Path, species: Species, speed: float, seed: int) -> Truth:
    embryo = make_individual(species, seed, frame_minutes=FRAME_MINUTES, speed=speed)
    posed = disguise(embryo.lineage, seed)
    frames = in_threads(
        lambda frame: render(posed.lineage, frame, 1000 * seed + frame, voxel_size=VOXEL, whole_movie=True),
        posed.lineage.frames.tolist(),
        "Simulating frames",
    )
    return Truth(_save(path, frames, posed.lineage), embryo.cell[posed.source])


def stain(path: Path, species: Species, genes: list[Gene], age: float, seed: int) -> Truth:
    embryo = make_individual(species, seed, genes=genes)
    fixed = fix(embryo, age, seed)
    levels = {gene: on * 1.0 for gene, on in fixed.states.items()}
    stack = render(fixed.lineage, seed=seed, genes=levels, voxel_size=VOXEL)
    return Truth(
        _save(path, [stack], fixed.lineage), np.where(fixed.source < 0, -1, embryo.cell[fixed.source])
    )


def _save(path: Path, frames: list[Rendered], lineage: Lineage) -> Lineage:
    sizes = {f"PhysicalSize{axis}": size for axis, size in zip("ZYX", VOXEL, strict=True)}
    metadata = {"axes": "TCZYX", "Channel": {"Name": list(frames[0].channels)}, **sizes}
    tifffile.imwrite(
        path, np.array([frame.pixels for frame in frames]), photometric="minisblack", metadata=metadata
    )
    return replace(lineage, position=lineage.position - frames[0].origin)


def is_on(genes: list[Gene], cell: Ints, age: float) -> Floats:
    """By cell and gene, 1 or 0."""
    return np.column_stack([gene.onset[cell] <= age for gene in genes]).astype(float)


def sequence(path: Path, species: Species, genes: list[Gene], age: float, seed: int) -> None:
    """Counts of the genes, and of some that every cell has."""
    rng = np.random.default_rng([seed, 13])
    cell = rng.choice(
        np.flatnonzero((species.birth <= age) & (age < species.birth + species.cycle)), SEQUENCED
    )
    rates = np.column_stack([0.2 + 6 * is_on(genes, cell, age), np.full((SEQUENCED, 5), 40.0)])
    header = ",".join([*(gene.name for gene in genes), *(f"housekeeping{number}" for number in range(1, 6))])
    counts = rng.poisson(rates * rng.lognormal(0, 0.2, (SEQUENCED, 1)))
    np.savetxt(path, counts, fmt="%d", delimiter=",", header=header, comments="")


REACH = 1.5 * max(VOXEL)  # how far from its true centre a nucleus still counts as found
_STATES = """SELECT cell, state FROM expression_states JOIN nuclei_at('canonical', $2) USING (specimen, nucleus, cell)
WHERE gene = $1"""


def accuracy(atlas: Atlas, lab: Laboratory) -> dict[str, tuple[str, float]]:
    """For each stage, what was measured and the result."""
    truths = lab.live | lab.fixed
    found = {name: atlas.lineage(name) for name in truths}
    rows = {name: _true_rows(found[name], truths[name]) for name in truths}
    hits = sum(len(set(own.tolist()) - {-1}) for own in rows.values())
    nuclei = sum(len(found[name]) + len(truths[name].lineage) for name in truths) - hits

    right = wrong = links = 0
    for name, truth in lab.live.items():
        later = np.flatnonzero(found[name].predecessor >= 0)
        ends = rows[name][found[name].predecessor[later]], rows[name][later]
        same = (np.minimum(*ends) >= 0) & (truth.lineage.predecessor[ends[1]] == ends[0])
        right, wrong = right + same.sum(), wrong + (~same).sum()
        links += (truth.lineage.predecessor >= 0).sum()

    # Each nucleus as a cell of the species, and of the canonical embryo; -1 if it is none.
    real = {name: np.append(truths[name].cell, -1)[rows[name]] for name in truths}
    matched = {name: _matches(atlas, name, found[name]) for name in truths}
    votes = np.zeros((len(atlas.lineage("canonical").cells) + 1, len(lab.species.parent) + 1))
    for name in lab.live:
        np.add.at(votes, (matched[name], real[name]), 1)
    identity = np.append(votes[:-1, :-1].argmax(axis=1), -2)

    def placed(names: dict[str, Truth]) -> float:
        return float(
            np.concatenate(
                [(identity[matched[name]] == real[name])[real[name] >= 0] for name in names]
            ).mean()
        )

    states, correlations, late = [], [], lab.stain_times[-1]
    for gene in lab.genes[:STAINED]:
        for time in lab.stain_times:
            table = atlas.sql(_STATES, [gene.name, time])
            states.append(table["state"] == is_on([gene], identity[table["cell"]], time - START)[:, 0])
    for gene in lab.genes[STAINED:]:
        table = atlas.sql("SELECT cell, value FROM imputed_expression WHERE gene = ?", [gene.name])
        on = is_on([gene], identity[table["cell"]], late - START)[:, 0]
        correlations.append(np.corrcoef(table["value"], on)[0, 1])
    return {
        "segment": ("nuclei found, of those true or found", hits / nuclei),
        "track": ("links right, of those true or made", float(right / (links + wrong))),
        "pool": ("live nuclei on the right canonical cell", placed(lab.live)),
        "register": ("stained nuclei on the right canonical cell", placed(lab.fixed)),
        "express": ("states right at the stained stages", float(np.concatenate(states).mean())),
        "map-scrna": (
            "median correlation with the truth, for unstained genes",
            float(np.median(correlations)),
        ),
    }


def _true_rows(found: Lineage, truth: Truth) -> Ints:
    """The true row that each found nucleus is, or -1."""

    def points(lineage: Lineage) -> np.ndarray:
        return np.column_stack([lineage.position, 10 * REACH * lineage.frame])

    distance, row = KDTree(points(truth.lineage)).query(points(found), distance_upper_bound=REACH)
    return np.where(np.isfinite(distance), row, -1)


def _matches(atlas: Atlas, specimen: str, lineage: Lineage) -> Ints:
    best = atlas.sql("SELECT cell, target_cell FROM matches WHERE specimen = ? AND rank = 1", [specimen])
    target = np.full(len(lineage.cells), -1)
    target[best["cell"]] = best["target_cell"]
    return target[lineage.cell]
