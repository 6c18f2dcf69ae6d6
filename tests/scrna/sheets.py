"""A flat tissue whose genes are bumps at known places, imaged and sequenced."""

import numpy as np
import pandas as pd
from scipy import sparse

import embryodb
from embryodb.cli import main
from embryodb.scrna.mapping import map_cells
from embryodb.scrna.sites import Sites, sites_of

GENES = [f"g{number}" for number in range(40)]
MARKERS = GENES[:5]


def tissue(cells, seed):
    """Positions, and expression with a little noise."""
    random = np.random.default_rng(seed)
    position = random.random((cells, 3)) * [100, 50, 0]
    centres = np.random.default_rng(0).random((len(GENES), 3)) * [100, 50, 0]
    level = np.exp(-((position[:, None] - centres) ** 2).sum(axis=2) / 600)
    return position, pd.DataFrame(level + 0.05 * random.random(level.shape), columns=GENES)


def mapped(place, stained, counts, **options):
    """The mapping through the first genes onto positions or a lineage's last frame, and its imputation."""
    counts, stained = sparse.csr_array(np.asarray(counts, np.float32)), np.asarray(stained, np.float32)
    if isinstance(place, np.ndarray):
        sites = Sites(place, stained, len(place), np.zeros((len(place), 2)))
    else:
        rows, time = place.rows_at(place.frames[-1]), place.times[-1]
        sites = sites_of(place, rows, len(rows), stained, time, time)
    found = map_cells(sites, counts, np.arange(stained.shape[1]), **options)
    return found, found.coupling @ (found.profiles.means @ counts).toarray()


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
