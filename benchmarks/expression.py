"""Accuracy and speed of `express` and `suggest`."""

import tempfile
from pathlib import Path

import numpy as np

import embryodb
from benchmarks import expression_cases as cases
from benchmarks.harness import main
from embryodb.expression.design import expected_drops
from embryodb.expression.states import Curated, fit_gene, learned_states
from embryodb.expression.tree import Tree
from embryodb.simulate import make_individual, make_species

SEED = 0


def simulated_movie():
    """38 founders that divide to 300 cells."""
    return make_individual(make_species(SEED), SEED).lineage


def origins():
    """Stains at two stages, with a tenth of their matches swapped at random."""
    yield (
        "onsets",
        "stains a stage",
        "stated match probability",
        "cells",
        "found",
        "origin right",
        "stated",
        "calibration error",
        "falsely on",
    )
    movie, random = simulated_movie(), np.random.default_rng(SEED)
    early, late = (int(share * movie.frames[-1]) for share in (0.45, 1))
    forebear = np.arange(len(movie))
    while (moving := movie.frame[forebear] > early).any():
        forebear[moving] = movie.predecessor[forebear[moving]]
    final = movie.rows_at(late)
    kinds = {"in clones": (early // 2, (2 * early + late) // 3), "at any time": (early, late)}
    for kind, (first_end, second_end) in kinds.items():
        for replicates, stated in ((1, 0.9), (1, 1.0), (3, 0.9)):
            truths, stains = {}, {}
            for gene in map(str, range(20)):
                waves = [(0, first_end), (early + 1, second_end)]
                on = cases.switch_on(
                    movie, np.concatenate([cases.wave(movie, *w, 0.2, random) for w in waves])
                )
                truths[gene] = on
                for frame in [early, late] * replicates:
                    stains[f"s{len(stains)}"] = gene, *cases.stain(movie, on, frame, random)
            with tempfile.TemporaryDirectory() as folder:
                cases.write_movie(folder, movie)
                cases.write_stains(folder, movie, stains, stated)
                embryodb.express(folder, on="movie")
                atlas, right, said, false = embryodb.open(folder), [], [], 0
                for gene, on in truths.items():
                    times = [float(movie.times[early]), float(movie.times[late])]
                    found = atlas.sql("FROM expression_origin('movie', ?, ?, ?)", [gene, *times])
                    rows = movie.rows_in(found.cell, late)
                    correct = found.origin == np.where(on[forebear[rows]], "inherited", "new")
                    right += [*correct[on[rows]]]
                    said += [*found.probability[on[rows]]]
                    false += (~on[rows]).sum()
            cells = sum(on[final].sum() for on in truths.values())
            error = calibration_error(np.array(said), np.array(right))
            yield (
                kind,
                replicates,
                stated,
                cells,
                len(right) / cells,
                np.mean(right),
                np.mean(said),
                error,
                false / (false + len(right)),
            )


def calibration_error(said, right):
    """The mean distance between stated and true shares, over ten bins."""
    bins = np.minimum(said * 10, 9).astype(int)
    return float(np.abs(np.bincount(bins, said - right)).sum() / len(said))


def suggestions():
    """Start from stains of the first and last frames, and add three more."""
    yield "onsets", "times chosen", "states wrong, %", "Brier score", "genes where suggest does better"
    movie = simulated_movie()
    tree, last = Tree.of(movie), len(movie.frames) - 1

    def errors(on, frames, suggested, random):
        def stained(frame):
            return cases.as_source(movie, *cases.stain(movie, on, frame, random))

        sources = [stained(frame) for frame in (0, last, *frames)]
        for _ in range(suggested):
            moments, drops = expected_drops(tree, fit_gene(movie, tree, sources, Curated()))
            sources.append(stained(moments[drops.argmax()]))
        chance = learned_states(tree, fit_gene(movie, tree, sources, Curated()), Curated()).probability
        return 100 * np.mean((chance > 0.5) != on), np.mean((chance - on) ** 2)

    for kind, width in (("in one wave", last // 8), ("at any time", last - 1)):
        found = {"suggest": [], "evenly": [], "at random": []}
        for gene in range(40):
            random = np.random.default_rng([SEED, gene])
            first = random.integers(1, last - width + 1)
            on = cases.switch_on(movie, cases.wave(movie, first, first + width, 0.5, random))
            found["suggest"].append(errors(on, [], 3, random))
            found["evenly"].append(errors(on, last * np.arange(1, 4) // 4, 0, random))
            found["at random"].append(errors(on, random.integers(0, last + 1, 3), 0, random))
        for way, scores in found.items():
            better = sum(ours[1] < theirs[1] for ours, theirs in zip(found["suggest"], scores, strict=True))
            yield kind, way, *np.mean(scores, axis=0), f"{better} of {len(scores)}" * (way != "suggest")


if __name__ == "__main__":
    main("expression", origins, suggestions)
