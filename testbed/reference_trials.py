"""Embryos that the built-in references leave out, and how well a reference names their cells."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.io import loadmat

import embryodb
from embryodb.core.names import standard_name
from embryodb.simulate import disguise
from testbed.data import data
from testbed.pooling_trials import real, store
from testbed.registration_trials import cloud, still

EPIC_VOXEL = (1, 0.09, 0.09)
# Registration was not tuned on these, and each leaves two replicates of its gene or more.
LEFT_OUT = (
    "CD20070731_elt-6_8 CD20070801_hnd-1_F396 CD20080428_cnd-1_3C3_6 CD20080905_B0310_2_13_L1 "
    "CD20090407_ceh-43_RW10345_L1 CD20090409_ceh-36_RW10598_L1 CD20090701_tbx-11_RW10249_L1"
)


def epic_files():
    """Those that the worm's reference pools, and those that it leaves out."""
    folder = data("lineage", "celegans_epic")
    left_out = [folder / f"{name}.csv.gz" for name in LEFT_OUT.split()]
    return sorted(set(folder.glob("*.gz")) - set(left_out)), left_out


class Case(NamedTuple):
    embryos: str  # which they are
    stage: str
    hidden: object  # a `Disguised`


def cases(embryos, lineages, counts, movies=True):
    """Each embryo's stills and its movie: unnamed, turned, scaled and shuffled."""
    found = []
    for seed, lineage in enumerate(lineages):
        stills = {f"{count} cells": still(lineage, count, 1000 * seed + count) for count in counts}
        found += [Case(embryos, stage, hidden) for stage, hidden in stills.items() if hidden]
        found += [Case(embryos, "movies", disguise(replace(lineage, volume=None), seed))] if movies else []
    return found


def electron_micrographs():
    """Two fixed embryos of about 570 nuclei, some of which have names. Their units are not known."""
    found = []
    for number in (1, 2):
        position, names = (
            loadmat(data("lineage", "celegans_em", f"e{number}{part}.mat"), squeeze_me=True)[
                f"EM{part.upper()}"
            ]
            for part in ("pos", "names")
        )
        found.append(cloud(position, names=[standard_name(name) if len(name) else None for name in names]))
    return found


def worms_left_out():
    du_bao = [real(path, (0.19, 0.19, 1)) for path in sorted(data("lineage", "celegans_du_bao").glob("DZ*"))]
    return [
        *cases("7 EPIC embryos that it leaves out", list(map(real, epic_files()[1])), (100, 180, 330)),
        *cases("2 embryos of another lab (Du and Bao)", du_bao, (28, 100, 180, 330, 400, 550)),
        *cases("2 fixed embryos in electron micrographs", electron_micrographs(), (560,), movies=False),
    ]


def ascidians_left_out():
    label = "Each embryo, on a reference of the other four"
    files = sorted(data("lineage", "phallusia_astec").glob("*.mastodon"))
    return {file.stem: cases(label, [real(file, 0.3)], (112, 180, 300)) for file in files}


def trials(to, cases, atlas=None):
    """Register cases to a reference, or to a specimen of an atlas. Nuclei are counted, and failures score nothing."""
    with tempfile.TemporaryDirectory() as folder:
        specimens = {f"case {number}": case.hidden for number, case in enumerate(cases)}
        atlas = store(atlas or Path(folder, "a.atlas"), specimens)
        report = embryodb.register(atlas, *specimens, to=to)
        with embryodb.open(atlas) as opened:
            best = opened.sql(
                """SELECT m.specimen, m.cell, c.name, m.probability FROM matches m
                JOIN cells c ON c.specimen = m.target AND c.cell = m.target_cell WHERE m.target = ? AND m.rank = 1""",
                [report.target],
            )
    rows = []
    for (name, hidden), case in zip(specimens.items(), cases, strict=True):
        own = best[best.specimen == name].set_index("cell").reindex(hidden.lineage.cell)
        named = np.array([bool(true and standard_name(true)) for true in hidden.true_name])
        right, sure = (
            own.name.fillna("").to_numpy(object) == hidden.true_name,
            own.probability.to_numpy() >= 0.9,
        )
        counts = {
            "named": named,
            "right": right & named,
            "sure": sure & named,
            "sure_right": sure & right & named,
        }
        row = {"embryos": case.embryos, "stage": case.stage, "failed": report.outcomes[name].status != "ok"}
        rows.append(row | {key: int(flags.sum()) for key, flags in counts.items()})
    return pd.DataFrame(rows)


def sentences(scores):
    """For a card."""
    lines = []
    for embryos, own in scores.groupby("embryos", sort=False):
        stages = own.groupby("stage", sort=False)[["right", "named", "failed"]].sum()
        total = own[own.stage != "movies"].sum(numeric_only=True)
        shares = [
            f"{row.right / row.named:.2f} {'in' if stage == 'movies' else 'at'} {stage}"
            + f" ({row.failed} refused)" * bool(row.failed)
            for stage, row in sorted(stages.iterrows(), key=lambda pair: pair[0] == "movies")
        ]
        sure = (
            f" Of single frames' names given 0.9 or more, {total.sure_right / total.sure:.3f}."
            if total.sure
            else ""
        )
        lines.append(f"{embryos}: the share of nuclei named right is {', '.join(shares)}.{sure}")
    return lines
