"""Train the model that ships with `track`: python -m recipes.tracking_model [--continue]

With --continue, the built-in networks of the links learn on, from movies that are augmented anew. The built-in model
is one run without it and one with it, of about 12 and 7 CPU minutes. Every fifth worm is left out for validation,
though the built-in model's first run saw those too.
"""

import logging
import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from embryodb.simulate import make_individual, make_species
from embryodb.tracking.graph import Detections
from embryodb.tracking.joint import train_cascade
from embryodb.tracking.model import BUILT_IN, Model, Networks, built_in_model
from embryodb.tracking.motion import mask_overlaps
from embryodb.tracking.training import OptimiserSettings, TrainingExample, train_rounds
from testbed.outlines import film_nuclei
from testbed.rods import make_colony
from testbed.sheets import make_sheet
from testbed.tracking_cases import (
    TRAINING_FRAMES,
    Case,
    case_of,
    epic,
    flat_masks,
    flat_movie,
    phallusia,
    up_to_350,
)
from testbed.tracking_masks import embryo, rods


def augmented(
    case: Case, rng: np.random.Generator, strides: tuple[int, ...] = (1,), most: int = 12_000
) -> TrainingExample:
    """Another frame rate, stretch of time, aspect ratio and quality of detection."""
    stride = rng.choice(strides)
    case = case.every(stride, rng.integers(stride))
    if len(case.frame) > most:
        last = case.frame[
            rng.integers(most, len(case.frame) * 1.2) % len(case.frame) if rng.random() < 0.3 else -1
        ]
        ending = np.searchsorted(case.frame, last, side="right")
        case = case.during(case.frame[max(ending - most, 0)], last + 1)
    if rng.random() < 0.5:
        case = case.corrupted(
            *np.exp(rng.uniform(-5.3, -2.8, 2)) * (1, 0.6), rng.integers(2**31), rng.random()
        )
    if rng.random() < 0.6:
        case = case.occluded(rng.integers(1, 16), rng.integers(2**31))
    flat = np.ptp(case.position, axis=0) > 0
    turn = np.eye(3) if not flat.all() or rng.random() < 0.5 else Rotation.random(None, rng).as_matrix()
    position = case.position @ turn * np.exp(rng.normal(0, 0.12, 3))
    if rng.random() < 0.3:
        movie = Detections.of(case.frame, position)
        jitter = rng.normal(size=position.shape) * flat * rng.uniform(0, 0.04, 3)
        position += jitter * np.median(movie.spacing) * movie.unit
    volume = None
    if case.volume is not None and rng.random() < 0.7:
        volume = case.volume * rng.lognormal(0, rng.choice([0, 0, 0.03, 0.1, 0.3]), len(case.frame))
        volume *= np.exp(-rng.uniform(0, rng.choice([0, 6]), len(volume)) * (case.row < 0))  # specks
    return TrainingExample.of(Detections.of(case.frame, position, volume), case.parent)


def packed(case: Case, masks: np.ndarray, rng: np.random.Generator, voxel: float = 1) -> TrainingExample:
    """With the overlaps of its masks, whose labels are source rows plus one. Some frames or masks may be lost."""
    kept = rng.random(case.frame.max() + 1) > rng.choice([0, 0.15, 0.35])
    kept[[0, -1]] = True
    frames = np.flatnonzero(kept)
    case = case.keep(np.flatnonzero(kept[case.frame]))
    if rng.random() < 0.3:
        return augmented(replace(case, frame=np.searchsorted(frames, case.frame)), rng)
    if rng.random() < 0.25:
        case = case.corrupted(rng.uniform(0, 0.03), 0, rng.integers(2**31))
    label = np.zeros(max(masks.max(), case.row.max() + 1) + 1, int)
    label[case.row + 1] = np.arange(len(case.row)) + 1
    masks = masks.reshape(len(masks), -1, *masks.shape[-2:])
    movie = Detections.of(np.searchsorted(frames, case.frame), case.position, case.volume)
    overlap = mask_overlaps(
        movie, lambda frame: label[masks[frames[frame]]], np.ptp(case.position, axis=0) / voxel
    )
    return TrainingExample.of(replace(movie, overlap=overlap), case.parent)


def real(rng: np.random.Generator) -> Iterator[TrainingExample]:
    worms = [worm for at, worm in enumerate(epic(held_out=False)) if at % 5]
    squirts = phallusia(held_out=False)
    for worm in map(up_to_350, worms):
        yield TrainingExample.of(Detections.of(worm.frame, worm.position), worm.parent)
    for at in range(104):
        yield augmented(
            worms[at % len(worms)], rng, (1, 1, 2, 2, 3, 3, 3, 3, 4, 5), most=rng.choice([7_000, 12_000])
        )
    for at in range(9):
        yield augmented(squirts[at % len(squirts)], rng, (1, 2, 3, 5, 7))
    for _ in range(16):
        yield augmented(flat_movie("cancer").during(0, TRAINING_FRAMES["cancer"]), rng, (1, 2, 3, 4, 5, 5, 7))
    skin, masks = flat_movie("epidermis").during(0, TRAINING_FRAMES["epidermis"]), flat_masks("epidermis")
    for _ in range(10):
        yield packed(skin, masks, rng)


def simulated(rng: np.random.Generator) -> Iterator[TrainingExample]:
    seed = int(rng.integers(1000, 2**30))  # those below are the tests' and benchmarks'
    for at in range(15):
        cells = rng.integers(100, 500 if at < 12 else 150)
        species = make_species(seed + at, cells=int(cells), founders=int(rng.integers(4, 40)))
        lineage = make_individual(
            species, at, frame_minutes=rng.uniform(2, 7), place_jitter=rng.uniform(0.1, 0.6)
        ).lineage
        case = case_of(lineage, volume=True)
        if at < 12:
            yield augmented(case, rng)
            continue
        masks = film_nuclei(lineage, at, voxel=4, swell=2.8, lumpiness=0.08, flicker=0.02)
        yield packed(replace(case, volume=np.bincount(masks.ravel())[case.row + 1]), masks, rng, 4)
    for at in range(12):
        colony = make_colony(seed + at, cells=150, cycle=rng.uniform(4, 14), longest=rng.uniform(4, 7))
        case = case_of(colony.lineage, volume=True)
        yield packed(case, colony.masks(6), rng, 1 / 6) if at % 2 else augmented(case, rng)
    for at in range(90):
        sheet = make_sheet(
            seed + at,
            cells=int(rng.integers(200, 450)),
            frames=8,
            cycle=rng.uniform(4, 10),
            waves=rng.uniform(0, 0.9),
            jostle=rng.uniform(0.02, 0.1),
            flicker=rng.uniform(0.03, 0.22),
            warp=rng.uniform(0, 0.2),
            clipped=rng.random() < 0.3,
        )
        lined = sheet.masks * (
            sheet.masks == np.roll(sheet.masks, at % 2, axis=1)
        )  # as a watershed leaves them
        yield packed(case_of(sheet.lineage, volume=True), lined, rng)


def optimiser_settings(epochs: int, rate: float) -> OptimiserSettings:
    return OptimiserSettings(np.random.default_rng(0), epochs, rate)


def rounds(start: list[Networks]) -> list[Networks]:
    rng, settings = np.random.default_rng(len(start)), (5, 2e-3) if start else (8, 3e-3)
    return list(train_rounds([*real(rng), *simulated(rng)], start, optimiser_settings(*settings)))


def joint() -> Networks:
    draw, examples = np.random.default_rng(0).uniform, []
    for seed in range(1000, 1030):
        corruption = draw(0.02, 0.6), draw(0, 0.1)
        if seed < 1018:
            movie = rods(seed, *corruption, draw(0, 2.5), draw(6, 14))
        else:
            looks = {"swell": draw(1.4, 2), "lumpiness": draw(0.05, 0.25), "flicker": draw(0.02, 0.2)}
            movie = embryo(seed, *corruption, draw(3, 6), memory=1 - draw(0.1, 1) ** 2, **looks)
        pieces = movie.pieces()
        examples.append((pieces.hypotheses, movie.matched(pieces)[0], movie.parent))
    return train_cascade(examples, {}, optimiser_settings(8, 1e-2))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    start = built_in_model() if "--continue" in sys.argv else Model([], joint())
    BUILT_IN.write_bytes(replace(start, rounds=rounds(start.rounds)).to_bytes())
