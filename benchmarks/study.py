"""A whole study, every view and macro on it, and the commands and calls that no other page times."""

import json
import os
import re
import resource
import shutil
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

import embryodb
from benchmarks.harness import main, measure

SCRATCH = tempfile.TemporaryDirectory()
SIZES = {"small": (300, 6), "large": (3000, 2)}  # cells at the end, and minutes between frames
COMMAND = (sys.executable, "-m", "embryodb")
JOBS = {
    "add-labels": "stain1 {labels} --replace",
    "resample": "stain1 --to canonical",
    "suggest": "--gene gene1",
    "plot tree": "--gene gene1 --out {out}.pdf",
    "plot variance": "--gene gene1 --out {out}.pdf",
    "plot warps": "--out {out}.pdf",
    "plot registration": "--out {out}.pdf",
    "plot overlay": "stain1 --out {out}.pdf",
    "export": "canonical {out}.h5ad",
    "import-meshes": "canonical {meshes}",
    "train segment": "stain1 --steps 5 --out {out}",
    "train track": "live1 --epochs 1 --out {out}",
    "annotate": "live1 --species worm",
    "curate": "canonical --states {states}",
    "remove": "live1",
    "references": "",
    "rename": "live1 renamed",
    "restore": "",
    "log": "",
    "undo": "",
    "compact": "",
    "gc": "--keep 1",
}
CALLS = {
    "Atlas.lineage": lambda atlas: atlas.lineage("canonical"),
    "Atlas.to_xarray": lambda atlas: atlas.to_xarray("canonical"),
    "Atlas.to_networkx": lambda atlas: atlas.to_networkx("canonical"),
    "open_image, and all its pixels": lambda atlas: embryodb.open_image(atlas, "stain1").values,
    "transform_points, 10,000": lambda atlas: embryodb.transform_points(
        atlas, "stain1", np.zeros((10_000, 3)), to="canonical"
    ),
}


@cache
def study(size):
    """Three tracked embryos, two stained stacks and sequenced cells, and how long `run` took over them."""
    from embryodb.commands.demo.laboratory import sequence, stain
    from embryodb.formats.tables.nuclei import write_csv
    from embryodb.simulate import make_genes, make_individual, make_species

    (folder := Path(SCRATCH.name, size)).mkdir()
    species = make_species(11, cells=SIZES[size][0])
    genes, late = make_genes(species, 4, origins=10), round(0.9 * species.duration)
    for number in (1, 2, 3):
        embryo = make_individual(species, number, frame_minutes=SIZES[size][1])
        write_csv(embryo.lineage, folder / f"live{number}.csv")
    for number in (1, 2):
        stain(folder / f"stain{number}.ome.tif", species, genes[:3], late, number)
    sequence(folder / "counts.csv", species, genes, late, 0)
    (folder / "study.toml").write_text(
        f'[[specimen]]\nfile = "live*.csv"\n[[specimen]]\nfile = "stain*.tif"\nfixed = true\nstage = {late}\n'
        f'gene = ["gene1", "gene2", "gene3"]\n[segment]\nmethod = "classical"\n'
        f'[[map-scrna]]\ncounts = "counts.csv"\ntime = {late}\n'
    )
    return folder, late, measure(*COMMAND, "run", folder / "study.toml")


def speed_run():
    yield "", "Nuclei", "Seconds", "CPU seconds", "Peak MB"
    with tempfile.TemporaryDirectory() as folder:
        runs = [("`demo`", atlas := Path(folder, "demo"), measure(*COMMAND, "demo", atlas))]
        for size in SIZES:
            home, _, first = study(size)
            again = measure(*COMMAND, "run", home / "study.toml")
            runs += [
                (f"`run`, {size}", home / "study.atlas", first),
                ("again, with nothing to do", home / "study.atlas", again),
            ]
        for name, atlas, done in runs:
            count = embryodb.open(atlas).sql("SELECT count(*) FROM nuclei").iloc[0, 0]
            yield name, f"{count:,}", done.seconds, done.cpu_seconds, done.megabytes


def twice(words):
    """In a new process: the CPU seconds and memory of a command, and the seconds of its function, once loaded."""
    from embryodb.cli import main as command

    sys.argv[1:] = (word.replace("{copy}", "first") for word in words)
    assert command() == 0
    whole, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    assert command([word.replace("{copy}", "second") for word in words]) == 0
    print(json.dumps([whole, time.process_time() - whole, peak]))


def speed_commands():
    yield (
        "CPU seconds",
        *(f"{what}, {size}" for size in SIZES for what in ("Command", "In Python", "Peak MB")),
    )
    files = {}
    for size in SIZES:
        folder = study(size)[0]
        files[size] = own = {
            "labels": folder / "l.tif",
            "meshes": folder / "m.glb",
            "states": folder / "s.csv",
        }
        embryodb.export(folder / "study.atlas", "stain1", own["labels"], format="labels")
        embryodb.export(folder / "study.atlas", "canonical", own["meshes"])
        own["states"].write_text("cell,gene,state\n0,gene1,on")
    for name, options in JOBS.items():
        figures = []
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                for copy in ("first", "second"):
                    shutil.copytree(study(size)[0] / "study.atlas", Path(folder, copy), copy_function=os.link)
                words = [word.format(out=f"{folder}/{{copy}}-out", **files[size]) for word in options.split()]
                first, *rest = name.split()
                atlas = [] if first == "references" else [f"{folder}/{{copy}}"]
                words = [first, *(atlas + rest if first == "plot" else rest + atlas), *words]
                code = "import sys, benchmarks.study as b; b.twice(sys.argv[1:])"
                figures += measure(sys.executable, "-c", code, *words).result
        yield f"`{name}`", *figures


def least_cpu(call, atlas):
    """In milliseconds, of three calls."""
    marks = [time.process_time()]
    for _ in range(3):
        call(atlas)
        marks.append(time.process_time())
    return 1000 * float(np.diff(marks).min())


def queries(late):
    """A query for each view and table macro that has a file of its own."""
    given = {"specimen": "'canonical'", "canonical": "'canonical'", "cell": "2", "a": "2", "b": "5"}
    given |= {
        "gene": "'gene1'",
        "genes": "['gene1', 'gene2']",
        "time": late,
        "later": late,
        "earlier": late // 2,
    }
    for path in sorted(Path(embryodb.__file__).parent.glob("query/sql/[a-z]*.sql")):
        if macro := re.search(r"MACRO \w+\((.*)\) AS TABLE", text := path.read_text()):
            own = (
                given | {"specimen": "'live1'"} if path.stem in ("deviations", "nucleus_features") else given
            )
            arguments = (str(own[name]) for name in macro[1].split(", ") if ":=" not in name)
            yield path.stem, f"FROM {path.stem}({', '.join(arguments)})"
        elif " VIEW " in text:
            yield path.stem, f"FROM {path.stem}"


def speed_queries():
    yield "CPU milliseconds", *SIZES, "Rows, large"
    atlases = [embryodb.open(study(size)[0] / "study.atlas") for size in SIZES]
    asked = [dict(queries(study(size)[1])) for size in SIZES]
    for name in asked[0]:
        calls = [lambda atlas, query=own[name]: atlas.sql(query, output="arrow") for own in asked]
        yield f"`{name}`", *map(least_cpu, calls, atlases), f"{len(calls[-1](atlases[-1])):,}"
    for name, call in CALLS.items():
        yield name, *(least_cpu(call, atlas) for atlas in atlases), ""


if __name__ == "__main__":
    main("study", speed_run, speed_commands, speed_queries)
