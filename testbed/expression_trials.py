"""States on real embryos, scored against the range of blank embryos, with what a user would write instead."""

from functools import cache

import numpy as np
import pandas as pd

from embryodb.commands.import_.reading import until
from embryodb.expression.background import score_values
from embryodb.expression.evidence import Curated, Measurement, Placement
from embryodb.expression.hmm import Tree
from embryodb.expression.replicates import readings_of
from embryodb.expression.states import averaged, fit_gene, learned_states
from embryodb.formats import ReadOptions, read_lineage
from testbed.data import data

STAGES = (100, 190, 340)  # cells
CUT, BEFORE_CUT = 190, 10  # cells, and frames
# The three blank movies have 99% of their values below about 1,500, and none above 3,800.
OFF, ON = 1500, 4000
VOXEL = np.array([0.09, 0.09, 1])


def epic(tuning):
    """The EPIC movies on which the constants were chosen, or the others."""
    files = sorted(data("lineage", "celegans_epic").glob("CD*.csv.gz"))
    return [file for at, file in enumerate(files) if (at % 2 == 0 or "his72" in file.name) == tuning]


def is_blank(file):
    return "norfp" in file.name.lower()


@cache
def read(file, last=None):
    movie = until(read_lineage(file, ReadOptions(genes=("g",))), last)
    return movie, movie.features["g"].to_numpy().astype(float)


def first_frame_with(movie, cells):
    """None if it never has so many."""
    enough = np.bincount(movie.frame_index) >= cells
    return int(movie.frames[enough.argmax()]) if enough.any() else None


def probabilities(target, measured):
    """What `express` gives, without an atlas."""
    tree, curated = Tree.of(target), Curated()
    readings = readings_of(target, tree.cycle, measured)

    def states(sources):
        return learned_states(tree, fit_gene(target, tree, sources, curated), curated)

    others = [(chance, states(sources)) for chance, sources in readings.others]
    return averaged(states(readings.likeliest), others).probability


def as_reporter(movie, values):
    scores = score_values(values, movie.position * VOXEL, movie.frame)
    return probabilities(movie, [Measurement("movie", "reporter", scores, None)])


def as_stains(movie, values, stains):
    """Each of `stains`, the rows of one frame, is scored alone and matched to its own cells."""
    measured = []
    for rows in stains:
        scores = score_values(values[rows], movie.position[rows] * VOXEL, movie.frame[rows])
        placement = Placement(np.arange(len(rows)), rows, np.ones(len(rows)))
        measured.append(Measurement("stain", "stain", scores, placement))
    return probabilities(movie, measured)[np.concatenate(stains)]


def baseline_reporter(movie, values):
    """Four robust SDs above the median of the first 300 nuclei."""
    early = values[np.argsort(movie.frame, kind="stable")[:300]]
    return values > np.median(early) + 4 * 1.4826 * np.median(np.abs(early - np.median(early)))


def baseline_stains(movie, values, stains):
    """Otsu's threshold in each."""
    from skimage.filters import threshold_otsu

    return np.concatenate([values[rows] > threshold_otsu(values[rows]) for rows in stains])


def trial(file, reporter=as_reporter, stained=as_stains):
    """Counts of nuclei for one movie: live, as stains, and cut short."""
    movie, values = read(file)
    stains = [movie.rows_at(frame) for cells in STAGES if (frame := first_frame_with(movie, cells))]
    live = reporter(movie, values) > 0.5
    found = {"blank": is_blank(file)}
    for kind, on, measured in (
        ("live", live, values),
        ("stains", stained(movie, values, stains) > 0.5, values[np.concatenate(stains)]),
    ):
        found |= {f"{kind} bright": (measured > ON).sum(), f"{kind} found": on[measured > ON].sum()}
        found |= {f"{kind} dark": (measured < OFF).sum(), f"{kind} false": on[measured < OFF].sum()}
        found[f"{kind} share"] = on.mean()
    if cut := first_frame_with(movie, CUT):
        short, its_values = read(file, cut)
        whole = pd.Series(live, movie.source_ids.to_pylist())
        early = short.frame <= cut - BEFORE_CUT
        first, second = (
            (reporter(short, its_values) > 0.5)[early],
            whole[short.source_ids.to_pylist()].values[early],
        )
        found |= {"both": (first & second).sum(), "either": (first | second).sum()}
    return found


def balanced_accuracy(trials, kind):
    """Over all the nuclei of a table of trials."""
    sums = trials.sum()
    return (
        sums[f"{kind} found"] / sums[f"{kind} bright"] + 1 - sums[f"{kind} false"] / sums[f"{kind} dark"]
    ) / 2
