"""Accuracy and speed of `express` and `suggest`."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import embryodb
from benchmarks import expression_levels as murray
from benchmarks.harness import fastest, main, measure
from embryodb.core.indexing import build_lineage
from embryodb.expression.background import Control, score_values
from embryodb.expression.design import expected_drops
from embryodb.expression.evidence import Curated, Measurement
from embryodb.expression.hmm import Tree
from embryodb.expression.parameters import SETTLED
from embryodb.expression.states import fit_gene, fixed_matrices, learned_states
from embryodb.simulate import make_individual, make_species
from testbed import expression_cases as cases
from testbed import expression_stains as hard
from testbed import expression_trials as trials

SEED = 11
HELD_OUT = range(3000, 3040)  # seeds of simulated stains that the model was not developed on


def real_states():
    yield (
        "method",
        "as",
        "clear nuclei",
        "balanced accuracy",
        "bright nuclei found",
        "blank, % on",
        "on in both the cut and the whole movie",
        "movies where that is under 0.9",
    )
    methods = {"express": (), "baseline": (trials.baseline_reporter, trials.baseline_stains)}
    for method, ways in methods.items():
        found = pd.DataFrame([trials.trial(file, *ways) for file in trials.epic(tuning=False)]).astype(float)
        sums, cut = found.sum(), found[found.either > 0]
        agreement = sums.both / sums.either, f"{(cut.both < 0.9 * cut.either).sum()} of {len(cut)}"
        for kind in ("live", "stains"):
            yield (
                method,
                kind,
                int(sums[f"{kind} bright"] + sums[f"{kind} dark"]),
                trials.balanced_accuracy(found, kind),
                sums[f"{kind} found"] / sums[f"{kind} bright"],
                100 * found[found.blank > 0][f"{kind} share"].max(),
                *(agreement if kind == "live" else ("", "")),
            )


def levels():
    yield (
        "levels from",
        "cells",
        "correlation",
        "lowest",
        "highest",
        "within the 90% interval",
        "lowest",
        "highest",
    )
    found = {}
    for stained, *pooled, predicted in murray.rotations():
        with tempfile.TemporaryDirectory() as folder:
            atlas = murray.build(Path(folder), stained, *pooled)
            embryodb.express(atlas)
            ways = {
                "three unnamed stains": murray.expressed(atlas, "stained"),
                "three unnamed stains, baseline": murray.baseline(atlas),
                "two live reporters": murray.expressed(atlas, "live"),
                "two live reporters, mean under their true names": murray.named_mean(pooled),
            }
            single = {
                f"{way}, one nucleus less its background": murray.expressed(atlas, gene, mid_life=True)
                for way, gene in (("stains", "stained"), ("reporters", "live"))
            }
        for levels, truth in ((ways, murray.by_cell(predicted)), (single, murray.at_mid_life(predicted))):
            for way, level in levels.items():
                found.setdefault(way, []).append(murray.against(level, truth))
    for way, rows in found.items():
        cells, *scores = np.transpose(rows)
        summaries = [summary(score) for score in scores for summary in (np.mean, np.min, np.max)]
        yield way, int(cells.mean()), *("" if np.isnan(one) else one for one in summaries)


def kinds_of_value():
    from skimage.filters import threshold_otsu

    yield (
        "values",
        "wrong, %",
        "baseline wrong, %",
        "blanks on, %",
        "calibration error",
        "the same, with a control",
    )
    for kind in hard.VALUES:
        columns = []
        for seed in HELD_OUT:
            one = hard.of_kind(kind, seed)
            stain = build_lineage(frame=one.frame, position=one.position)
            control = Control.of(hard.of_kind(kind, seed, blank=True).values, one.position)
            stated = [
                trials.probabilities(
                    stain,
                    [
                        Measurement(
                            "s",
                            "stain",
                            score_values(one.values, one.position, one.frame, control=given),
                            None,
                        )
                    ],
                )
                for given in (None, control)
            ]
            measured = (one.values != 0) | ("masked" not in kind)
            otsu, is_blank = one.values > threshold_otsu(one.values), np.full(len(stain), not one.level.any())
            columns.append(np.array([one.level, otsu, is_blank, *stated])[:, measured])
        on, otsu, is_blank, *stated = np.hstack(columns)
        called = stated[0] > 0.5
        shares = np.mean(called != on), np.mean(otsu != on), called[is_blank > 0].mean()
        yield kind, *(100 * share for share in shares), *(calibration_error(one, on) for one in stated)


def calibration_error(stated, right):
    """The mean gap between stated probability and frequency, over ten bins."""
    return np.abs(np.bincount(np.minimum(stated * 10, 9).astype(int), stated - right)).sum() / len(stated)


def hard_stains():
    yield "stain", "nuclei wrong, %", "confidently wrong, %", "stains with over 5% wrong", "ambiguous stains"
    for kind in hard.KINDS:
        made = [hard.make(kind, seed) for seed in HELD_OUT]
        scores = [score_values(one.values, one.position, one.frame) for one in made]
        errors = np.array([one.errors(found.score()) for one, found in zip(made, scores, strict=True)])
        unsure = sum(SETTLED < found.ubiquity < 1 - SETTLED for found in scores)
        yield kind, *(100 * errors.mean(0)).round(2), int((errors[:, 0] > 0.05).sum()), unsure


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
            error = calibration_error(said, right)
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
            candidates, drops = expected_drops(tree, fit())
            frames.append(candidates[drops.argmax()])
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
        real_states,
        levels,
        kinds_of_value,
        hard_stains,
        origins,
        suggestions,
        speed_pass,
        speed_express,
    )
