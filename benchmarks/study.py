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
JOBS = """
add-labels {atlas} stain1 {home}/labels.tif --replace
resample {atlas} stain1 --to canonical
suggest {atlas} --gene gene1
compare {atlas} --by strain --control wild --on canonical --name again
plot {atlas} tree --gene gene1 --out {out}.pdf
plot {atlas} variance --gene gene1 --out {out}.pdf
plot {atlas} warps --out {out}.pdf
plot {atlas} registration --out {out}.pdf
plot {atlas} overlay stain1 --out {out}.pdf
plot {atlas} effects --out {out}.pdf
plot {atlas} trees --out {out}.pdf
plot {atlas} volcano --out {out}.pdf
plot {atlas} displacement --out {out}.pdf
export {atlas} --format=h5ad canonical {out}.h5ad
export {atlas} --format=posterior canonical {out}.h5ad
export {atlas} --format=reference canonical {out}.zip
import {out} {atlas}
import-meshes {atlas} canonical {home}/meshes.glb
train segment {atlas} stain1 --steps 5 --out {out}
train track {atlas} live1 --epochs 1 --out {out}
annotate {atlas} live1 --species worm
curate {atlas} --states={home}/states.csv canonical
curate {atlas} --annotations={home}/fates.csv live1
curate {atlas} --axes={home}/other_sides.csv canonical
remove {atlas} live1
references
rename {atlas} live1 renamed
restore {atlas}
info {atlas}
validate {atlas}
log {atlas}
undo {atlas}
compact {atlas}
gc {atlas} --keep 1
""".strip().splitlines()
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


@cache
def furnished(size):
    """The study's atlas with anatomy and a comparison too, beside the files that the commands read."""
    home, late, _ = study(size)
    shutil.copytree(home / "study.atlas", atlas := home / "furnished.atlas")
    embryodb.export(atlas, "stain1", home / "labels.tif", format="labels")
    embryodb.export(atlas, "canonical", home / "meshes.glb")
    leaves = embryodb.open(atlas).sql("SELECT name FROM cells WHERE specimen = 'canonical' AND fate = 'end'")[
        "name"
    ]
    tables = {
        "states": ["cell,gene,state", "0,gene1,on"],
        "fates": ["cell,tissue", "0,gut", "1,skin"],
        "leaves": ["cell,tissue", *(f"{name},tissue{at // 50}" for at, name in enumerate(leaves))],
    }
    for name, cells in (
        ("sides", leaves[:: len(leaves) // 4]),
        ("other_sides", leaves[5 :: len(leaves) // 4]),
    ):
        tables[name] = [
            "cell,side",
            *map(",".join, zip(cells, ("anterior", "posterior", "left", "right"), strict=False)),
        ]
    for name, lines in tables.items():
        (home / f"{name}.csv").write_text("\n".join(lines))
    embryodb.curate(atlas, "canonical", annotations=home / "leaves.csv", axes=home / "sides.csv")
    embryodb.map_scrna(atlas, home / "counts.csv", on="canonical", time=late)
    embryodb.annotate(atlas, ["live1", "live2"], set="strain=wild")
    embryodb.annotate(atlas, "live3", set="strain=mutant")
    embryodb.compare(atlas, by="strain", control="wild", on="canonical")
    return atlas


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
    for job in JOBS:
        figures = []
        for atlas in map(furnished, SIZES):
            with tempfile.TemporaryDirectory() as folder:
                for copy in ("first", "second"):
                    shutil.copytree(atlas, Path(folder, copy), copy_function=os.link)
                places = {
                    "atlas": f"{folder}/{{copy}}",
                    "out": f"{folder}/{{copy}}-out",
                    "home": atlas.parent,
                }
                code = "import sys, benchmarks.study as b; b.twice(sys.argv[1:])"
                words = (word.format(**places) for word in job.split())
                figures += measure(sys.executable, "-c", code, *words).result
        yield f"`{name_of(job)}`", *figures


def name_of(job):
    """The command, with its figure, format or kind of file."""
    return re.match(r"(plot \S+|train \S+|\S+)( --format=\w+| --\w+(?==))?", job.replace(" {atlas}", ""))[0]


def least_cpu(call, atlas):
    """In milliseconds, of three calls."""
    marks = [time.process_time()]
    for _ in range(3):
        call(atlas)
        marks.append(time.process_time())
    return 1000 * float(np.diff(marks).min())


def queries(late, alive=1):
    """A query for each view and table macro that has a file of its own. The cell `alive` is there at `late`."""
    given = {"specimen": "'canonical'", "canonical": "'canonical'", "cell": "1", "a": "2", "b": "5"}
    given |= {
        "gene": "'gene1'",
        "genes": "['gene1', 'gene2']",
        "time": late,
        "later": late,
        "earlier": late // 2,
    }
    others = {"neighbours": {"cell": alive}}
    others |= {name: {"specimen": "'live1'"} for name in ("deviations", "nucleus_features")}
    for path in sorted(Path(embryodb.__file__).parent.glob("query/sql/[a-z]*.sql")):
        if macro := re.search(r"MACRO \w+\((.*)\) AS TABLE", text := path.read_text()):
            own = given | others.get(path.stem, {})
            arguments = (str(own[name]) for name in macro[1].split(", ") if ":=" not in name)
            yield path.stem, f"FROM {path.stem}({', '.join(arguments)})"
        elif " VIEW " in text:
            yield path.stem, f"FROM {path.stem}"


def speed_queries():
    yield "CPU milliseconds", *SIZES, "Rows, large"
    atlases = [embryodb.open(furnished(size)) for size in SIZES]
    asked = []
    for atlas, (_, late, _) in zip(atlases, map(study, SIZES), strict=True):
        alive = atlas.sql("SELECT min(cell) FROM nuclei_at('canonical', ?)", [late]).iloc[0, 0]
        asked.append(dict(queries(late, alive)))
    for name in asked[0]:
        calls = [lambda atlas, query=own[name]: atlas.sql(query, output="arrow") for own in asked]
        yield f"`{name}`", *map(least_cpu, calls, atlases), f"{len(calls[-1](atlases[-1])):,}"
    for name, call in CALLS.items():
        yield name, *(least_cpu(call, atlas) for atlas in atlases), ""


if __name__ == "__main__":
    main("study", speed_run, speed_commands, speed_queries)
