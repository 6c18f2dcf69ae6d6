"""Levels of pha-4 in the Murray lab's embryos, through import, pool, register and express, against another embryo."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

import embryodb
from embryodb.expression.background import score_values
from testbed.data import data
from testbed.expression_trials import STAGES

UNITS = {"voxel_size": (0.5, 0.087, 0.087), "frame_minutes": 1.5}
Z_90 = 1.645


def rotations():
    """For each embryo in turn: the one to stain, two to pool, and the one to predict."""
    files = sorted(data("lineage", "celegans_murray", "wild_type").glob("CD*.csv"))
    return [(files * 2)[first : first + len(files)] for first in range(len(files))]


def build(folder: Path, stained, *pooled):
    """An atlas with the gene `live` from the pooled embryos, and `stained` from three unnamed frames of another."""
    atlas, random, movie = folder / "a.atlas", np.random.default_rng(0), pd.read_csv(stained)
    embryodb.import_(atlas, *pooled, gene="live", **UNITS)
    embryodb.pool(atlas)
    counts = movie.groupby("time").size()
    for cells in STAGES:
        cut = movie[movie.time == counts.index[counts >= cells][0]].sample(frac=1, random_state=random)
        position = Rotation.random(rng=random).apply(cut[["x", "y", "z"]] * UNITS["voxel_size"][::-1])
        points = pd.DataFrame(position, columns=[*"xyz"]).assign(stained=cut.blot.to_numpy())
        points.to_csv(folder / f"at{cells}.csv", index_label="id")
        embryodb.import_(atlas, folder / f"at{cells}.csv", fixed=True, units="um", gene="stained")
    embryodb.register(atlas, *(f"at{cells}" for cells in STAGES), to="canonical")
    return atlas


def by_cell(file):
    return pd.read_csv(file).groupby("cell").blot.mean()


def at_mid_life(file):
    """Each cell's middle nucleus, less its background: what a level and its SD predict."""
    movie = pd.read_csv(file).sort_values("time", kind="stable")
    position = movie[["x", "y", "z"]].to_numpy() * UNITS["voxel_size"][::-1]
    movie["blot"] = score_values(movie.blot, position, movie.time).signal()
    return movie.groupby("cell").blot.agg(lambda values: values.iloc[len(values) // 2])


def named_mean(files):
    """What a user with every cell named would compute."""
    return pd.concat(map(by_cell, files), axis=1).dropna().mean(axis=1).to_frame("level")


def expressed(atlas, gene, mid_life=False):
    return (
        embryodb.open(atlas)
        .sql(
            """SELECT name, avg(level) AS level, avg(sd) AS sd FROM expression_levels JOIN cells USING (specimen, cell)
            WHERE specimen = 'canonical' AND gene = ? AND (NOT ? OR frame = (first_frame + last_frame + 1) // 2)
            GROUP BY name""",
            [gene, mid_life],
        )
        .set_index("name")
    )


def baseline(atlas):
    """Each cell takes its best match's value, else its nearest ancestor's, else 0."""
    opened = embryodb.open(atlas)
    matched = opened.sql(
        """SELECT m.target_cell, avg(e.value) AS value FROM matches m JOIN nuclei n USING (specimen, cell)
        JOIN expression_scores e USING (specimen, nucleus) WHERE m.rank = 1 AND e.gene = 'stained' GROUP BY 1"""
    )
    level = dict(zip(matched.target_cell, matched.value, strict=True))
    cells = opened.sql(
        "SELECT cell, coalesce(parent, -1) AS parent, name FROM cells WHERE specimen = 'canonical' ORDER BY 1"
    )
    for cell, parent in zip(cells.cell, cells.parent, strict=True):
        level.setdefault(cell, level.get(parent, 0))
    return cells.assign(level=cells.cell.map(level)).set_index("name")[["level"]]


def against(found, truth):
    """Cells, the correlation, and the share within the 90% interval once the embryo's brightness is matched."""
    both = found.join(truth, how="inner")
    blot = both.blot * both.level.clip(0).sum() / both.blot.clip(0).sum()
    covered = (abs(blot - both.level) <= Z_90 * both.sd).mean() if "sd" in both else np.nan
    return len(both), both.level.corr(both.blot), covered
