"""Embryos of a made-up species with a fixed lineage, whose phenotypes are planted."""

import zlib
from types import MappingProxyType

import numpy as np

from embryodb.atlas import transaction
from embryodb.commands.values import store_values
from embryodb.comparison.cohort import measure_embryo
from embryodb.core.indexing import build_lineage
from embryodb.store.specimens import Specimen, write_lineage, write_specimen
from testbed.comparison_trials import contrast

FOUNDERS = {"K": (-12, 0, 0), "L": (0, 8, 2), "M": (0, -8, -2), "N": (12, 0, 3)}
SAME = MappingProxyType({})
SLOW = "Na"  # its clone has long cycles of a pattern of their own, and the gene


def _fixed(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def _within(name, changes, default):
    return next((value for top, value in changes.items() if name.startswith(top)), default)


def movie(
    seed,
    *,
    until=140,
    pace=1,
    late=1,
    cycles=SAME,
    shifts=SAME,
    levels=SAME,
    turned=(),
    stops=(),
    dies=(),
    fates=SAME,
):
    """A lineage in a pose of its own, and a gene's values. Dictionaries are keyed by the first cell of a clone."""
    rng, rows = np.random.default_rng(seed), []
    pose = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    pose *= np.linalg.det(pose)
    brightness = rng.lognormal(0, 0.1)
    waiting = [(name, 0.0, np.array(place, float), -1) for name, place in FOUNDERS.items()]
    for name, birth, place, before in waiting:
        like = next((model + name[len(top) :] for top, model in fates.items() if name.startswith(top)), name)
        cycle = (15 + 3 * len(name)) * _fixed(like).lognormal(0, 0.08)
        cycle *= (1.1 + 0.3 * len(name) % 0.7) if like.startswith(SLOW) and like != SLOW else 1
        cycle *= _within(name, cycles, 1) * rng.lognormal(0, 0.03) / pace
        cycle *= late ** max(len(name) - 3, 0)
        end = until + 1 if name in stops else birth + cycle * (0.4 if name in dies else 1)
        position = place + _within(name, shifts, 0) + rng.normal(0, 0.3, 3)
        level = brightness * _within(name, levels, 1) * 1000 * like.startswith(SLOW)
        for frame in range(int(np.ceil(birth)), int(np.ceil(min(end, until)))):
            value = level * (frame * pace / 100) + rng.normal(0, 20)
            rows.append((frame, pose @ (position + rng.normal(0, 0.05, 3)), before, name, value))
            before = len(rows) - 1
        if np.ceil(end) < until and name not in dies:
            axis = _fixed(name + "axis").normal(size=3)
            axis = np.cross(axis, (1, 0, 0)) if name in turned else axis
            axis *= 6 * 0.8 ** len(name) / np.linalg.norm(axis)
            waiting += [
                (name + side, end, place + sign * axis, before) for side, sign in (("a", -1), ("p", 1))
            ]
    frame, position, parent, names, values = zip(*rows, strict=True)
    times = {number: float(number) for number in range(until)}
    lineage = build_lineage(
        frame=frame, position=position, parent=parent, names=list(names), frame_times=times
    )
    return lineage, np.array(values)[lineage.nucleus]


def embryo(seed, **phenotype):
    lineage, values = movie(seed, **phenotype)
    return measure_embryo(lineage, lineage.cells.name, {"g": values}, {})


def results(treated, controls):
    """By (level, measure), each name's (effect, q)."""
    return {
        (tests.level, tests.measure): {
            name: (effect, q)
            for name, effect, q in zip(tests.names, tests.effect, tests.q, strict=True)
            if effect == effect
        }
        for tests in contrast(treated, controls).differences()
    }


def called(tests):
    return {name for name, (_, q) in tests.items() if q < 0.05}


def store(atlas, specimens, kind="live"):
    """Each name's lineage, gene values and own columns."""
    with transaction(atlas, "import", {}, create=True) as run:
        for name, ((lineage, values), own) in specimens.items():
            write_specimen(run, Specimen(name, kind, own=own))
            write_lineage(run, name, lineage)
            if values is not None:
                store_values(run, name, lineage, "g", values)
