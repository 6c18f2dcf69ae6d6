"""Accuracy and cost of `map-scrna`, beside novoSpaRc, moscot and Tangram."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import embryodb
from benchmarks.harness import ROOT, fastest, main, measure, peer_python
from testbed import scrna_cases as cases
from testbed import scrna_worm as worms

MARKERS = (2, 4, 8, 16)
DRAWS = range(100, 105)  # the method was developed on draws below 100
PEERS = {  # requirements, the export that it reads, and the settings that are searched
    "novosparc": (
        ["novosparc==0.4.4"],
        "novosparc",
        [
            {"alpha": a, "epsilon": e}
            for a, e in ((0.5, 0.005), (0.8, 0.005), (0.8, 0.02), (1, 0.01), (1, 0.04))
        ],
    ),
    "moscot": (
        ["moscot==0.5.2"],
        "h5ad",
        [
            {"alpha": a, "epsilon": e, "tau": t}
            for a, e, t in ((0.5, 0.01, 1), (0.2, 0.03, 0.9), (0, 0.01, 1), (0, 0.04, 1), (0, 0.04, 0.9))
        ],
    ),
    "tangram": (
        ["tangram-sc==1.0.4", "torch==2.13.0"],
        "h5ad",
        [{"epochs": n, "density": d} for n, d in ((1000, 1), (200, 1), (60, 1), (200, 0.1), (30, 1))],
    ),
}


def plans(peer, jobs):
    """A peer's plan for each exported specimen, counts and settings; and its measured process."""
    with tempfile.TemporaryDirectory() as folder:
        outs = [f"{folder}/{number}.npy" for number in range(len(jobs))]
        listed = [
            (str(specimen), str(counts), out, how)
            for (specimen, counts, how), out in zip(jobs, outs, strict=True)
        ]
        Path(folder, "jobs.json").write_text(json.dumps(listed))
        script = ROOT / "benchmarks" / "scrna_peers.py"
        run = measure(peer_python(*PEERS[peer][0]), script, peer, f"{folder}/jobs.json")
        return [np.nan_to_num(np.load(out).astype(float)) + 1e-300 for out in outs], run


def searched(peer, tuning, tests):
    """The peer's scores on the test cases, and the settings that did best on the tuning case."""
    _, kind, grid = PEERS[peer]
    grid = [{**settings, "log": True} for settings in grid] + [{**grid[0], "log": False}]

    def scores(pairs):
        found, _ = plans(peer, [(case.exported(kind), case.counts, settings) for case, settings in pairs])
        return [case.score_plan(plan) for (case, _), plan in zip(pairs, found, strict=True)]

    best = grid[np.sum(scores([(tuning, settings) for settings in grid]), axis=1).argmax()]
    return scores([(case, best) for case in tests]), ", ".join(
        f"{name} {value}" for name, value in best.items()
    )


def _worm_cases(stack, draws, half="test", least=worms.COMMON):
    tracked = [
        stack.enter_context(worms.tracked(draw, count, half, least)) for count in (16, 45) for draw in draws
    ]
    return [worms.pooled(ROOT / ".peers" / "scrna", half, least=least), *tracked]


def _by_markers(scores):
    groups = (scores[:1], *np.split(np.array(scores[1:]), 2))
    return ["{:.2f}, {:.2f}".format(*np.mean(group, axis=0)) for group in groups]


def worm(half="test", least=worms.COMMON):
    yield "Method", "EPIC reporters", "16 factors", "45 factors"
    with ExitStack() as stack:
        tests = _worm_cases(stack, DRAWS, half, least)
        for name, plan in (
            ("Plain transport", worms.plain_transport),
            ("Smoothed transport", worms.smoothed_transport),
        ):
            yield name, *_by_markers([case.score_plan(plan(case)) for case in tests])
        yield "**embryodb**", *_by_markers([case.mapped() for case in tests])


def worm_whole():
    return worm("all", worms.ANY)


def peers():
    yield "Method", "EPIC reporters", "16 factors", "45 factors", "Settings"
    with ExitStack() as stack:
        tuning, tests = stack.enter_context(worms.tracked(0, 24, "tuning")), _worm_cases(stack, DRAWS[:3])
        yield "**embryodb**", *_by_markers([case.mapped() for case in tests]), "defaults"
        for peer, (requirements, *_) in PEERS.items():
            name = requirements[0].replace("==", " ")
            try:
                scores, settings = searched(peer, tuning, tests)
            except subprocess.CalledProcessError:
                yield name, "", "", "", "could not be run"
            else:
                yield name, *_by_markers(scores), settings


def means(score, draws=DRAWS, markers=MARKERS):
    """The mean over draws, for each number of markers."""
    return np.array([np.mean([score(draw, count) for draw in draws], axis=0) for count in markers]).T.tolist()


def baseline(case):
    return case.score(case.nearest())


def oracle(case):
    """The mean of the 3 sequenced cells that truly were nearest."""
    distance = ((case.nuclei[list("xyz")].to_numpy()[:, None] - case.origin) ** 2).sum(axis=2)
    return case.score(case.sequenced.to_numpy()[np.argsort(distance, axis=1)[:, :3]].mean(axis=1))


def fly():
    yield "Markers", *MARKERS
    yield "30 nearest cells by markers", *means(lambda *draw: baseline(cases.fly(*draw)))
    scores, reported = means(lambda *draw: cases.fly(*draw).mapped())
    yield "**embryodb**", *scores
    yield "its reported leave-one-marker-out r", *reported
    yield "oracle that knows the positions", *means(lambda *draw: oracle(cases.fly(*draw)))


def harder():
    makers = {
        "noisy": lambda draw, count: cases.noisy(cases.fly(draw, count), draw),
        "no head": lambda draw, count: cases.headless(cases.fly(draw, count)),
    }
    yield "Data", "Method", *(f"{count} markers" for count in MARKERS[1:])
    for name, make in makers.items():
        for method, score in {
            "30 nearest cells": baseline,
            "embryodb": lambda case: case.mapped()[0],
        }.items():
            yield name, method, *means(lambda *draw, s=score, m=make: s(m(*draw)), DRAWS[:3], MARKERS[1:])


def command(folder):
    return measure(
        sys.executable,
        "-m",
        "embryodb",
        "map-scrna",
        folder / "study.atlas",
        folder / "counts.h5ad",
        "--on",
        "embryo",
    )


def speed():
    yield "Markers", "Tool", "Score", "CPU s in Python", "CPU s, whole process", "MB"
    case = cases.fly(DRAWS[0], count := 16)
    with case.imported() as folder:
        atlas, counts = folder / "study.atlas", folder / "counts.h5ad"
        run = command(folder)
        for seed in (1, 2):  # the first call imports
            began = time.process_time()
            embryodb.map_scrna(atlas, counts, on="embryo", seed=seed)
        seconds = time.process_time() - began
        yield count, "embryodb", case.score(case.imputed(folder)), seconds, run.cpu_seconds, run.megabytes
        embryodb.export(atlas, "embryo", folder / "exported", format="novosparc")
        settings = {"alpha": 0.5, "epsilon": 0.005, "log": False}
        try:
            (plan,), run = plans("novosparc", [(folder / "exported", counts, settings)])
        except subprocess.CalledProcessError:
            yield count, "novoSpaRc could not be run", "", "", "", ""
        else:
            score = case.score(plan @ case.sequenced.to_numpy())
            yield count, "novoSpaRc", score, run.result[0], run.cpu_seconds, run.megabytes


def speed_large():
    case = cases.fly(DRAWS[0], 8, imaged=3000)
    queries = ("WHERE gene = 'eve'", "WHERE cell = 7")
    yield (
        "Sequenced cells",
        "Seconds",
        "MB of memory",
        "MB in the atlas",
        "Score",
        "One gene, s",
        "One cell, s",
    )
    for cells in (10_000, 100_000):
        with case.imported() as folder:
            cases.write_large(folder / "counts.h5ad", cells)
            run = command(folder)
            stored = sum(file.stat().st_size for file in folder.glob("study.atlas/tables/scrna_*/*")) / 2**20
            atlas = embryodb.open(folder / "study.atlas")
            seconds = [
                fastest(lambda a=atlas, q=q: a.sql(f"FROM imputed_expression {q}"), 2) for q in queries
            ]
            yield f"{cells:,}", run.seconds, run.megabytes, stored, case.score(case.imputed(folder)), *seconds


if __name__ == "__main__":
    main("scrna", worm, worm_whole, peers, fly, harder, speed, speed_large)
