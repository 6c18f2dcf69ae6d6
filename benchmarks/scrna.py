"""Accuracy and cost of `map-scrna`, beside novoSpaRc and moscot."""

import sys
import time

import numpy as np

import embryodb
from benchmarks.harness import ROOT, fastest, main, measure, peer_python
from testbed import scrna_cases as cases

MARKERS = (2, 4, 8, 16)
DRAWS = range(100, 105)  # the method was developed on draws below 100
PEERS = {"novosparc": ("novosparc==0.4.4", "novosparc"), "moscot": ("moscot==0.5.2", "h5ad")}


def peer(name, case):
    """A peer's score on the exported specimen, and its measured process."""
    requirement, export = PEERS[name]
    with case.imported() as folder:
        embryodb.export(folder / "study.atlas", "embryo", folder / "exported", format=export)
        files = (folder / file for file in ("exported", "counts.h5ad", "out.npy"))
        run = measure(peer_python(requirement), ROOT / "benchmarks" / "scrna_peers.py", name, *files)
        return case.score(np.load(folder / "out.npy")), run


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
    yield "embryodb, 10 further draws", *means(lambda *draw: cases.fly(*draw).mapped()[0], range(105, 115))
    yield "oracle that knows the positions", *means(lambda *draw: oracle(cases.fly(*draw)))


def harder():
    makers = {
        "fly, noisy": lambda draw, count: cases.noisy(cases.fly(draw, count), draw),
        "fly, no head": lambda draw, count: cases.headless(cases.fly(draw, count)),
        "worm": cases.worm,
        "worm, noisy": lambda draw, count: cases.noisy(cases.worm(draw, count), draw, copies=3),
    }
    options = {"fly, no head": {"unbalanced": False}, "worm": {"lineage_weight": 0}}
    markers = MARKERS[1:]
    yield "Data", "Method", *(f"{count} markers" for count in markers)
    for name, make in makers.items():
        scorers = {"30 nearest cells": baseline, "embryodb": lambda case: case.mapped()[0]}
        for option, value in options.get(name, {}).items():
            scorers[f"embryodb, `{option}={value}`"] = lambda case, o={option: value}: case.mapped(**o)[0]
        for method, score in scorers.items():
            yield name, method, *means(lambda *draw, s=score, m=make: s(m(*draw)), DRAWS[:3], markers)


def methods():
    case = cases.fly(DRAWS[0], 8)
    yield "Method", "Score"
    yield "embryodb", case.mapped()[0]
    yield "embryodb `--method gromov`", case.mapped(method="gromov")[0]
    yield "novoSpaRc 0.4.4 on `export --format novosparc`", peer("novosparc", case)[0]
    yield "moscot 0.5.2 on `export --format h5ad`", peer("moscot", case)[0]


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
    for count in (2, 16):
        case = cases.fly(DRAWS[0], count)
        with case.imported() as folder:
            run = min((command(folder) for _ in range(2)), key=lambda run: run.cpu_seconds)
            for _ in range(2):  # the first call imports
                began = time.process_time()
                embryodb.map_scrna(folder / "study.atlas", folder / "counts.h5ad", on="embryo")
            seconds = time.process_time() - began
            yield count, "embryodb", case.score(case.imputed(folder)), seconds, run.cpu_seconds, run.megabytes
        score, run = peer("novosparc", case)
        yield count, "novoSpaRc", score, run.result, run.cpu_seconds, run.megabytes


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
    main("scrna", fly, harder, methods, speed, speed_large)
