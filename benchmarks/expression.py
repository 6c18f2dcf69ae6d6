"""Accuracy and speed of `express` and `suggest`."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from embryodb.expression.doubt import question_of
from embryodb.expression.normalise import normalise
from embryodb.expression.tree import Tree

import embryodb
from benchmarks import expression_epic as epic
from benchmarks.harness import fastest, main, measure
from embryodb.expression.design import expected_drops
from embryodb.expression.states import Curated, fit_gene, fixed_matrices, learned_states
from embryodb.simulate import make_individual, make_species
from testbed import expression_cases as cases
from testbed import expression_stains as hard
from testbed.data import data

SEED = 11
HELD_OUT = range(3000, 3040)  # seeds of hard stains that the model was not developed on


def reporters():
    bright, _, pooled = epic.movies()
    yield from against_movies(bright, pooled)


def unseen_reporters():
    yield from against_movies(*epic.unseen())


def against_movies(tested, pooled):
    yield "cells", "method", "clear cells", "errors", "balanced accuracy", "mean over reporters", "worst"
    with tempfile.TemporaryDirectory() as folder:
        atlas, truth = epic.build(Path(folder), tested, pooled)
        found = {"express": epic.calls(atlas)}
        epic.rescore_by_range(atlas)
        found["fixed parameters, min-max scores"] = epic.calls(atlas, parameters="fixed")
    for cells, chosen in (("alive in a stained frame", truth[truth.stained]), ("whole movie", truth)):
        for method, calls in found.items():
            yield cells, method, *epic.accuracy(calls, chosen)


def controls():
    _, dark, pooled = epic.movies()
    yield "controls as", "cells", "cells ever on", "worst control, % on"
    ask = """SELECT count(DISTINCT cell), count(DISTINCT cell) FILTER (state = 1) FROM expression_states
        WHERE specimen = ? AND evidence <> 'prior' GROUP BY gene"""
    with tempfile.TemporaryDirectory() as folder:
        atlas, _ = epic.build(Path(folder), dark, pooled)
        for number, file in enumerate(dark):
            embryodb.import_(atlas, file, name=f"dark{number}", gene=[f"live{number}"], **epic.UNITS)
        embryodb.pool(atlas, "dark0", "dark1", "dark2", name="controls")
        for kind, target in (("stains", "canonical"), ("live reporters", "controls")):
            embryodb.express(atlas, on=target)
            cells, on = embryodb.open(atlas).sql(ask, [target]).to_numpy().T
            yield kind, cells.sum(), on.sum(), 100 * (on / cells).max()


def hard_stains():
    yield "stain", "nuclei wrong, %", "confidently wrong, %", "stains with over 5% wrong", "stains in doubt"
    for kind in hard.KINDS:
        made = [hard.make(kind, seed) for seed in HELD_OUT]
        scores = [normalise(one.values, one.position, one.frame).round(3) for one in made]
        errors = np.array([one.errors(score) for one, score in zip(made, scores, strict=True)])
        doubts = sum(question_of(score) is not None for score in scores)
        yield kind, *(100 * errors.mean(0)), int((errors[:, 0] > 0.05).sum()), doubts


def fly():
    from skimage.filters import threshold_otsu

    genes = pd.read_csv(data("scrna", "bdtnp", "dge.txt.gz"), sep="\t")
    position = np.loadtxt(data("scrna", "bdtnp", "geometry.txt"), skiprows=1, max_rows=len(genes))
    on = genes.apply(lambda values: normalise(values, position, np.zeros(len(genes))) > 0.5)
    by_otsu = genes > genes.apply(lambda values: threshold_otsu(values.to_numpy()))
    yield "genes", "nuclei on, %", "on by Otsu's threshold, %", "agreement, %", "worst gene's agreement, %"
    for name, chosen in (("all 84", genes.columns), *((gene, [gene]) for gene in ("prd", "eve", "sna"))):
        same = (on == by_otsu)[chosen].mean()
        yield (
            name,
            *(
                100
                * np.array([on[chosen].values.mean(), by_otsu[chosen].values.mean(), same.mean(), same.min()])
            ),
        )


def origins():
    yield (
        "onsets",
        "stains a stage",
        "stated match probability",
        "cells on",
        "listed",
        "origin right",
        "mean probability",
        "calibration error",
        "listed but off",
    )
    movie, random = make_individual(make_species(SEED), SEED).lineage, np.random.default_rng(SEED)
    early, late = int(0.45 * movie.frames[-1]), int(movie.frames[-1])
    forebear = np.arange(len(movie))
    while (moving := movie.frame[forebear] > early).any():
        forebear[moving] = movie.predecessor[forebear[moving]]
    kinds = {"in clones": (early // 2, (2 * early + late) // 3), "at any time": (early, late)}
    for kind, ends in kinds.items():
        for replicates, stated in ((1, 0.9), (1, 1.0), (3, 0.9)):
            truths, stains = {}, {}
            for gene in map(str, range(20)):
                waves = [
                    cases.wave(movie, *span, 0.2, random) for span in zip((0, early + 1), ends, strict=True)
                ]
                truths[gene] = cases.switch_on(movie, np.concatenate(waves))
                for frame in [early, late] * replicates:
                    stains[f"s{len(stains)}"] = gene, *cases.stain(movie, truths[gene], frame, random)
            answers = []
            with tempfile.TemporaryDirectory() as folder:
                cases.write_movie(folder, movie)
                cases.write_stains(folder, movie, stains, stated)
                embryodb.express(folder, on="movie")
                atlas, times = embryodb.open(folder), movie.times[[early, late]].tolist()
                for gene, on in truths.items():
                    found = atlas.sql("FROM expression_origin('movie', ?, ?, ?)", [gene, *times])
                    rows = movie.rows_in(found.cell, late)
                    right = found.origin == np.where(on[forebear[rows]], "inherited", "new")
                    answers.append([on[rows], right, found.probability.fillna(0)])
            truly_on, right, said = np.concatenate(answers, axis=1)
            right, said = right[truly_on == 1], said[truly_on == 1]
            cells = sum(on[movie.frame == late].sum() for on in truths.values())
            error = np.abs(np.bincount(np.minimum(said * 10, 9).astype(int), said - right)).sum() / len(said)
            yield (
                kind,
                replicates,
                stated,
                cells,
                len(right) / cells,
                right.mean(),
                said.mean(),
                error,
                1 - truly_on.mean(),
            )


def suggestions():
    yield "onsets", "times chosen", "states wrong, %", "Brier score", "genes where suggest does better"
    movie = make_individual(make_species(SEED), SEED).lineage
    tree, last = Tree.of(movie), len(movie.frames) - 1

    def errors(on, gene, frames, suggested=0):
        def fit():  # a frame's first stain is the same whoever chose it
            randoms = [np.random.default_rng([gene, f, frames[:i].count(f)]) for i, f in enumerate(frames)]
            stains = (cases.stain(movie, on, *pair) for pair in zip(frames, randoms, strict=True))
            return fit_gene(movie, tree, [cases.as_source(movie, *stain) for stain in stains], Curated())

        frames = [0, last, *frames]
        for _ in range(suggested):
            moments, drops = expected_drops(tree, fit())
            frames.append(moments[drops.argmax()])
        chance = learned_states(tree, fit(), Curated()).probability
        return 100 * np.mean((chance > 0.5) != on), np.mean((chance - on) ** 2)

    for kind, width in (("in one wave", last // 8), ("at any time", last - 1)):
        found = {"by suggest": [], "evenly": [], "at random": []}
        for gene in range(40):
            random = np.random.default_rng([SEED, gene])
            first = random.integers(1, last - width + 1)
            on = cases.switch_on(movie, cases.wave(movie, first, first + width, 0.5, random))
            found["by suggest"].append(errors(on, gene, [], suggested=3))
            found["evenly"].append(errors(on, gene, np.round(last * np.arange(1, 4) / 4).astype(int)))
            found["at random"].append(errors(on, gene, random.integers(0, last + 1, 3)))
        for way, scores in found.items():
            better = np.less(found["by suggest"], scores)[:, 1].sum()
            yield kind, way, *np.mean(scores, axis=0), f"{better} of {len(scores)}" * (way != "by suggest")


def plain_pass(parent, ratio, rise=0.2, stay=0.8):
    """Posterior probabilities by the same recursion, in plain Python."""
    ratio, on = list(ratio), [0.0] * len(parent)
    for node in reversed(range(len(parent))):
        if parent[node] >= 0:
            ratio[parent[node]] *= (1 - stay + stay * ratio[node]) / (1 - rise + rise * ratio[node])
    for node, above in enumerate(parent):
        own = ratio[node]
        if above < 0:
            on[node] = own / (1 + own)
        else:
            if_off, if_on = rise * own / (1 - rise + rise * own), stay * own / (1 - stay + stay * own)
            on[node] = if_off + on[above] * (if_on - if_off)
    return on


def speed_pass():
    yield "nuclei", "plain Python, ms", "embryodb, ms", "times faster"
    for founders in (4, 36):
        tree = Tree.of(cases.binary_tree(founders, 10, 27))
        ratio, matrices = np.exp(np.random.default_rng(0).normal(0, 2, len(tree))), fixed_matrices(tree)
        lists, began = (tree.parent.tolist(), ratio.tolist()), time.perf_counter()
        expected = plain_pass(*lists)
        plain = time.perf_counter() - began
        assert np.allclose(tree.posterior(matrices, ratio).probability, expected)
        ours = fastest(partial(tree.posterior, matrices, ratio), 10)
        yield len(tree), 1000 * plain, 1000 * ours, plain / ours


def speed_express():
    questions = {
        "expressing, ms": "expressing('movie', 'g1', 200)",
        "onsets, ms": "onsets('movie', 'g1')",
        "expression_origin, ms": "expression_origin('movie', 'g1', 130, 190)",
        "one gene's expression_states, ms": "expression_states WHERE gene = 'g1'",
    }
    yield "nuclei", "genes", "command, s", "peak MB", "one gene in Python, s", "bytes a state", *questions
    for founders, genes in ((4, 10), (36, 10), (36, 100)):
        movie, random = cases.binary_tree(founders, 10, 27), np.random.default_rng(0)
        stains = {}
        for gene in range(genes):
            on = cases.switch_on(movie, cases.wave(movie, 60, 200, 0.3, random))
            stains |= {
                f"s{gene}-{frame}": (f"g{gene}", *cases.stain(movie, on, frame, random))
                for frame in (130, 190, 250)
            }
        with tempfile.TemporaryDirectory() as folder:
            cases.write_movie(folder, movie)
            cases.write_stains(folder, movie, stains)
            one = fastest(lambda: embryodb.express(folder, on="movie", gene=["g0"]), 2)
            command = measure(Path(sys.executable).with_name("embryodb"), "express", folder, "--on", "movie")
            atlas = embryodb.open(folder)
            size = (
                sum(part["bytes"] for part in atlas.snapshot.parts("expression_spans")) / genes / len(movie)
            )
            asked = [
                fastest(partial(atlas.sql, f"FROM {query}", output="arrow")) for query in questions.values()
            ]
        yield len(movie), genes, command.seconds, command.megabytes, one, size, *(1000 * np.array(asked))


if __name__ == "__main__":
    main(
        "expression",
        reporters,
        unseen_reporters,
        controls,
        hard_stains,
        fly,
        origins,
        suggestions,
        speed_pass,
        speed_express,
    )
