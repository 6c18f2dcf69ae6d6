"""Train the model that ships with `track`, in about 6 CPU minutes: python -m recipes.tracking_model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.tracking_cases import LEARNT_FRAMES, Case, case_of, epic, flat_movie, phallusia
from benchmarks.tracking_masks import embryo, rods
from embryodb.simulate import make_individual, make_species
from embryodb.simulate.rods import make_colony
from embryodb.tracking.descent import Pace
from embryodb.tracking.joint_learning import learn_joint
from embryodb.tracking.learning import Lesson, learn
from embryodb.tracking.model import SHIPPED, Model, Round
from embryodb.tracking.movie import make_movie
from recipes.tracking_sheets import sheet


def varied(case: Case, rng: np.random.Generator, strides: tuple[int, ...], most: int = 12_000) -> Case:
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
        case = case.spoilt(*np.exp(rng.uniform(-5.3, -2.8, 2)) * (1, 0.6), rng.integers(2**31), rng.random())
    flat = np.ptp(case.position, axis=0) > 0
    turn = np.eye(3) if not flat.all() or rng.random() < 0.5 else Rotation.random(None, rng).as_matrix()
    position = case.position @ turn * np.exp(rng.normal(0, 0.12, 3))
    if rng.random() < 0.3:
        movie = make_movie(case.frame, position)
        jitter = rng.normal(size=position.shape) * flat * rng.uniform(0, 0.04, 3)
        position += jitter * np.median(movie.spacing) * movie.unit
    volume = None
    if case.volume is not None and rng.random() < 0.7:
        volume = case.volume * rng.lognormal(0, rng.choice([0, 0, 0.03, 0.1, 0.3]), len(case.frame))
    return replace(case, position=position, volume=volume)


def cases(rng: np.random.Generator) -> Iterator[Case]:
    worms, squirts = epic(held_out=False), phallusia(held_out=False)
    for at in range(104):
        yield varied(
            worms[at % len(worms)], rng, (1, 1, 2, 2, 3, 3, 3, 3, 4, 5), most=rng.choice([7_000, 12_000])
        )
    for at in range(9):
        yield varied(squirts[at % len(squirts)], rng, (1, 2, 3, 5, 7))
    for at in range(12):
        species = make_species(
            1000 + at, cells=int(rng.integers(100, 500)), founders=int(rng.integers(4, 40))
        )
        one = make_individual(
            species, at, frame_minutes=rng.uniform(2, 7), place_jitter=rng.uniform(0.1, 0.6)
        )
        yield varied(case_of(one.lineage, volume=True), rng, (1,))
    for _ in range(12):
        yield varied(flat_movie("cancer").during(0, LEARNT_FRAMES["cancer"]), rng, (1, 2, 3, 4, 5, 5, 7))
    for at in range(10):
        colony = make_colony(1000 + at, cells=150, cycle=rng.uniform(4, 14), longest=rng.uniform(4, 7))
        yield varied(case_of(colony.lineage, volume=True), rng, (1,))
    for _ in range(12):
        yield varied(sheet(rng), rng, (1,))
    for _ in range(6):
        yield varied(flat_movie("epidermis").during(0, LEARNT_FRAMES["epidermis"]), rng, (1,))


def pace(epochs: int, rate: float) -> Pace:
    return Pace(np.random.default_rng(0), epochs, rate)


def rounds() -> list[Round]:
    lessons = [
        Lesson.of(make_movie(case.frame, case.position, case.volume), case.parent)
        for case in cases(np.random.default_rng(0))
    ]
    return list(learn(lessons, (), pace(7, 3e-3)))


def joint() -> Round:
    rng = np.random.default_rng(0)
    movies = [
        *(
            rods(1000 + at, rng.uniform(0.05, 0.6), rng.uniform(0, 2.5), rng.uniform(6, 14))
            for at in range(14)
        ),
        *(
            embryo(1000 + at, rng.uniform(0.05, 0.6), rng.uniform(0, 1.3), rng.uniform(3, 6), 0.3 * at)
            for at in range(7)
        ),
    ]
    return learn_joint([(one.fragments, one.match, one.parent) for one in movies], {}, pace(6, 1e-2))


if __name__ == "__main__":
    SHIPPED.write_bytes(Model(rounds(), joint()).to_bytes())
