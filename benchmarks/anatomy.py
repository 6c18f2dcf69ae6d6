"""Contacts that are estimated from nuclei, against measured ones."""

import tempfile
from itertools import combinations
from pathlib import Path

import pandas as pd
from scipy.spatial import Delaunay

from benchmarks.harness import main
from testbed.contacts import HELD_OUT, pairs
from testbed.data import data

KEYS = ["time", "a", "b"]


def delaunay(frames):
    """What a user would write."""
    nuclei = pd.read_csv(data("lineage", "celegans_3dmms", "nuclei.csv.gz"))
    for time, frame in nuclei[nuclei.time.isin(frames)].groupby("time"):
        for simplex in Delaunay(frame[["x", "y", "z"]] * [0.09, 0.09, 0.43]).simplices:
            for a, b in combinations(frame.cell.iloc[simplex], 2):
                yield from ((time, a, b), (time, b, a))


def contacts():
    yield "Contacts from", "F1"
    with tempfile.TemporaryDirectory() as folder:
        found = pairs(Path(folder), HELD_OUT)
    touching = set(found[found.touch].set_index(KEYS).index)
    masked = {*zip(found.time, found.a, strict=True)}
    before = pd.read_csv(data("lineage", "celegans_3dmms", "contacts.csv.gz")).assign(
        time=lambda rows: rows.time + 1
    )
    volumes = pd.read_csv(data("lineage", "celegans_3dmms", "volumes.csv.gz"))
    persisting = masked & {*zip(volumes.time + 1, volumes.cell, strict=True)}
    earlier = {pair for time, a, b in before.set_index(KEYS).index for pair in ((time, a, b), (time, b, a))}
    for name, guesses, cells in (
        (
            "`neighbours`, from nuclei alone",
            set(found[found.probability > 0.5].set_index(KEYS).index),
            masked,
        ),
        ("A Delaunay graph of the nuclei", set(delaunay(HELD_OUT)), masked),
        ("The masks of the frame before, for cells that have one", earlier, persisting),
    ):
        truth, guesses = (
            {(t, a, b) for t, a, b in each if {(t, a), (t, b)} <= cells} for each in (touching, guesses)
        )
        yield name, 2 * len(truth & guesses) / (len(truth) + len(guesses))


if __name__ == "__main__":
    main("anatomy", contacts)
