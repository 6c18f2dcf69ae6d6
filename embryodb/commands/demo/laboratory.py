"""Write the files that a lab would have: movies, stained stacks, sequenced cells and a study file."""

import json
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import tifffile

from embryodb.core.lineage import Floats, Ints, Lineage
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
    frames = [
        render(posed.lineage, frame, 1000 * seed + frame, voxel_size=VOXEL, whole_movie=True)
        for frame in posed.lineage.frames.tolist()
    ]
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
