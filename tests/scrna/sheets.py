"""A flat tissue whose genes are bumps at known places, imaged and sequenced."""

import numpy as np
import pandas as pd

import embryodb
from embryodb.cli import main

GENES = [f"g{number}" for number in range(40)]
MARKERS = GENES[:5]


def tissue(cells, seed):
    """Positions, and expression with a little noise."""
    random = np.random.default_rng(seed)
    position = random.random((cells, 3)) * [100, 50, 0]
    centres = np.random.default_rng(0).random((len(GENES), 3)) * [100, 50, 0]
    level = np.exp(-((position[:, None] - centres) ** 2).sum(axis=2) / 600)
    return position, pd.DataFrame(level + 0.05 * random.random(level.shape), columns=GENES)


def add_sheet(atlas, cells=150, markers=MARKERS, **options):
    """Import the specimen `sheet`, and give its true expression by id."""
    position, truth = tissue(cells, 1)
    table = pd.DataFrame(position, columns=list("xyz")).join((truth[markers] > 0.4).astype(int))
    table.to_csv(atlas.with_name("sheet.csv"), index_label="id")
    embryodb.import_(atlas, atlas.with_name("sheet.csv"), fixed=True, gene=markers, **options)
    return truth


def imputed(atlas):
    rows = embryodb.open(atlas).sql("SELECT nucleus, gene, value FROM imputed_expression")
    return rows.pivot(index="nucleus", columns="gene", values="value")


def run(*words):
    return main([str(word) for word in words])
