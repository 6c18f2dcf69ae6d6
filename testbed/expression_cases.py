"""Simulated stains with known truth and known wrong matches, for the expression benchmarks and tests."""

import numpy as np

from embryodb.atlas import transaction
from embryodb.commands.values import store_values
from embryodb.core.indexing import build_lineage
from embryodb.expression.background import score_values
from embryodb.expression.evidence import Measurement, Placement
from embryodb.simulate.individuals import signal
from embryodb.store.specimens import Specimen, lineage_keys, write_lineage, write_specimen


def binary_tree(founders, generations, frames_per_cell, minutes=1.0):
    """Founders that divide in step, at random places."""
    frame, parent, alive, count = [], [], np.full(founders, -1), 0
    for number in range(generations * frames_per_cell):
        if number and number % frames_per_cell == 0:
            alive = np.repeat(alive, 2)
        frame.append(np.full(len(alive), number))
        parent.append(alive)
        alive, count = count + np.arange(len(alive)), count + len(alive)
    return build_lineage(
        frame=np.concatenate(frame),
        parent=np.concatenate(parent),
        position=np.random.default_rng(0).uniform(0, 100, (count, 3)),
        frame_times={number: number * minutes for number in range(len(frame))},
    )


def switch_on(lineage, rows):
    """States by row of a gene that comes on at these rows and stays on. A clone's rows are consecutive."""
    marks = np.zeros(len(lineage) + 1, int)
    np.add.at(marks, rows, 1)
    np.add.at(marks, lineage.cells.start[lineage.cells.subtree_end[lineage.cell[rows]]], -1)
    return np.cumsum(marks[:-1]) > 0


def wave(lineage, first, last, share, random):
    """Rows at which a share of the cells switch on, at random frames from `first` to `last`."""
    rows = np.flatnonzero((lineage.frame >= first) & (lineage.frame <= last))
    return rows[random.random(len(rows)) < share / (last - first + 1)]


def stain(lineage, on, frame, random, wrong=0.1):
    """A frame's rows, their measured values, and their matches, of which a share are swapped at random."""
    rows = lineage.rows_at(frame)
    matched = rows.copy()
    swapped = random.choice(len(rows), round(wrong * len(rows)), replace=False)
    matched[swapped] = np.roll(rows[swapped], 1)
    return rows, signal(on[rows] * 1.0, 10 ** random.uniform(1, 3), 0.2, random), matched


def as_source(lineage, rows, values, matched, probability=0.9):
    scores = score_values(values, lineage.position[rows], lineage.frame[rows])
    placement = Placement(np.arange(len(rows)), matched, np.full(len(rows), probability))
    return Measurement("stain", "stain", scores, placement, lineage.time[rows[0]]).source()


def write_movie(atlas, lineage, genes=(), name="movie"):
    """Store a live specimen, with pairs of a gene and its own values."""
    with transaction(atlas, "import", {}, create=True) as run:
        write_specimen(run, Specimen(name, "live"))
        write_lineage(run, name, lineage)
        for gene, values in genes:
            store_values(run, name, lineage, gene, values)


def write_stains(atlas, lineage, stains, probability=0.9, target="movie"):
    """Store fixed specimens as matched to a movie. `stains` maps names to a gene and what `stain` gives."""
    with transaction(atlas, "register", {}) as run:
        for name, (gene, rows, values, matched) in stains.items():
            fixed = build_lineage(frame=np.zeros(len(rows)), position=lineage.position[rows])
            write_specimen(run, Specimen(name, "fixed"))
            write_lineage(run, name, fixed)
            store_values(run, name, fixed, gene, values)
            matches = {
                "cell": fixed.cell,
                "target_cell": lineage.cell[matched],
                "target_frame": lineage.frame[matched],
                "rank": np.ones(len(rows), int),
                "probability": np.full(len(rows), probability),
            }
            run.put("matches", matches, specimen=name, target=target, inputs=lineage_keys(name, target))
