"""Measured contacts of one worm (Cao et al. 2019), beside those that are estimated from its nuclei."""

import numpy as np
import pandas as pd

import embryodb
from testbed.data import data

FRAMES = np.arange(1, 96)
FITTED = FRAMES[FRAMES // 10 % 2 == 0]  # blocks of ten, since successive frames are nearly alike
HELD_OUT = FRAMES[FRAMES // 10 % 2 == 1]

PAIRS = """
WITH cloud AS (
    SELECT frame AS embryo, cell AS id, parent, [x, y, z]::DOUBLE[3] AS p, true AS asked
    FROM nuclei JOIN cells USING (specimen, cell) WHERE list_contains(?, frame)
)
SELECT v.*, v.embryo AS time, a.name AS a, b.name AS b
FROM _voronoi_faces('cloud') v JOIN cells a ON a.cell = v.id JOIN cells b ON b.cell = v.other"""


def pairs(folder, frames):
    """The ordered pairs of cells with a mask and a nucleus that `touch`, or share a Voronoi face."""
    source = data("lineage", "celegans_3dmms")
    embryodb.import_(
        folder / "a.atlas", source / "nuclei.csv.gz", voxel_size=(0.43, 0.09, 0.09), until_frame=95
    )
    near = embryodb.open(folder / "a.atlas").sql(PAIRS, [frames.tolist()])
    touching = pd.read_csv(source / "contacts.csv.gz").query("time in @frames").assign(touch=True)
    touching = pd.concat([touching, touching.rename(columns={"a": "b", "b": "a"})])
    found = near.merge(touching, "outer", ["time", "a", "b"]).assign(touch=lambda rows: rows.touch.notna())
    masks = pd.read_csv(source / "volumes.csv.gz")[["time", "cell"]]
    masks = masks.merge(pd.read_csv(source / "nuclei.csv.gz")[["time", "cell"]]).drop_duplicates()
    for end in "ab":
        found = found.merge(masks.rename(columns={"cell": end}))
    return found


def f1(truth, found):
    return float(2 * (truth & found).sum() / (truth.sum() + found.sum()))
