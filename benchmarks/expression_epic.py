"""Frames of real embryos as stains, registered and expressed, against what their whole movies show."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

import embryodb
from embryodb.atlas import transaction
from testbed.data import data

STAGES = (100, 190, 340)  # cells
UNITS = {"voxel_size": (1, 0.09, 0.09), "frame_minutes": 1}
PARTIAL = ("dpy-7", "egl5", "mir_57")  # movies that stop early, or follow only some lineages


def movies():
    """The files of the bright reporters, of the controls, and of 20 others to pool."""
    files = sorted(data("lineage", "celegans_epic").glob("CD*.csv.gz"))
    bright = [file for file in files if top_of(file) > 20_000]
    controls = [file for file in files if "norfp" in file.name.lower()]
    rest = [f for f in files if f not in bright + controls and is_whole(f)]
    return bright, controls, rest[:20]


def unseen():
    """The dimmer reporters whose clear cells are still apart, and 20 bright ones to pool."""
    bright, _, _ = movies()
    files = [f for f in sorted(bright[0].parent.glob("CD*.csv.gz")) if f not in bright and is_whole(f)]
    return [file for file in files if top_of(file) > 8000], [f for f in bright if is_whole(f)][:20]


def is_whole(file):
    return not any(word in file.name for word in PARTIAL)


@cache
def top_of(file):
    return pd.read_csv(file, usecols=["blot"]).blot.quantile(0.99)


def build(folder: Path, tested, pooled):
    """Make an atlas with three registered stains of each tested movie, and give the truth about its cells."""
    atlas, random, truths, sheet = folder / "epic.atlas", np.random.default_rng(0), [], []
    embryodb.import_(atlas, *pooled, **UNITS)
    embryodb.pool(atlas)
    for file in tested:
        gene, movie = file.name.removesuffix(".csv.gz"), pd.read_csv(file)
        counts = movie.groupby("time").size()
        frames = [counts.index[counts >= cells][0] for cells in STAGES]
        for cells, frame in zip(STAGES, frames, strict=True):
            cut = movie[movie.time == frame].sample(frac=1, random_state=random)
            position = Rotation.random(rng=random).apply(cut[["x", "y", "z"]] * UNITS["voxel_size"][::-1])
            points = pd.DataFrame(position, columns=[*"xyz"]).assign(blot=cut.blot.to_numpy())
            points.to_csv(folder / f"{gene}-{cells}.csv", index_label="id")
            sheet.append({"file": f"{gene}-{cells}.csv", "fixed": "yes", "gene": f"{gene}=blot"})
        by_cell = movie.groupby("cell")
        first, last = by_cell.time.min(), by_cell.time.max()
        truth = {
            "gene": gene,
            "on": by_cell.blot.min() > movie.blot.quantile(0.99) / 4,
            "off": by_cell.blot.max() < 1500,
            "stained": sum((first <= frame) & (last >= frame) for frame in frames) > 0,
        }
        truths.append(pd.DataFrame(truth).rename_axis("name").reset_index())
    pd.DataFrame(sheet).to_csv(folder / "sheet.csv", index=False)
    embryodb.import_(atlas, sheet=folder / "sheet.csv")
    embryodb.register(atlas, *(row["file"].removesuffix(".csv") for row in sheet), to="canonical")
    return atlas, pd.concat(truths)


def calls(atlas, target="canonical", **options):
    """Express, and give each named cell's state over most of its life, and its mean probability."""
    embryodb.express(atlas, on=target, **options)
    return embryodb.open(atlas).sql(
        """SELECT gene, name, avg(state) > 0.5 AS called, avg(probability) AS probability
        FROM expression_states JOIN cells USING (specimen, cell) WHERE specimen = ? GROUP BY ALL""",
        [target],
    )


def rescore_by_range(atlas):
    """Replace each score by the value's place between the specimen's minimum and maximum."""
    with transaction(atlas, "import", {}) as run:
        for part in run.snapshot.parts("expression_values"):
            key = {"specimen": part["specimen"], "gene": part["gene"]}
            rows = run.snapshot.read("expression_values", **key, columns=["nucleus", "value"]).to_pandas()
            rows["score"] = (rows.value - rows.value.min()) / np.ptp(rows.value)
            run.put("expression_values", dict(rows.items()), **key)


def accuracy(found, truth):
    """Clear cells, errors, and balanced accuracy over all cells and as a mean and minimum over reporters."""
    clear = truth[truth.on != truth.off].merge(found, on=["gene", "name"])
    clear["right"] = clear.called == clear.on
    each = clear.groupby(["gene", "on"]).right.mean().groupby("gene").mean()
    return (
        len(clear),
        int((~clear.right).sum()),
        clear.groupby("on").right.mean().mean(),
        each.mean(),
        each.min(),
    )
