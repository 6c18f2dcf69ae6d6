"""Importing tables: python -m benchmarks.importing [SECTION...] [--publish]"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import embryodb
from benchmarks.harness import main, measure
from embryodb.formats import read_embryos
from testbed.data import data

COMMAND = sys.executable, "-m", "embryodb", "import"
PYTHON = """
import sys, time, embryodb
run = embryodb.import_
began = time.perf_counter()
run(*sys.argv[1:])
print(time.perf_counter() - began)
"""
# The usual route from a table to a lineage on disk. It checks no link.
PEER = """
import sys, geff, networkx, pandas
table = pandas.read_csv(sys.argv[2])
graph = networkx.DiGraph()
graph.add_nodes_from(zip(table.id, table[["frame", "x", "y", "z"]].to_dict("records")))
graph.add_edges_from(table[table.parent_id >= 0][["parent_id", "id"]].itertuples(index=False, name=None))
geff.write(graph, sys.argv[1], axis_names=["frame", "z", "y", "x"])
"""


def stored_rows(path, header):
    """The rows of a file or a folder of files, counted by pandas."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return sum(len(pd.read_csv(file, sep="\t", header=None, quoting=3)) - header for file in files)


def real_files():
    yield "Data", "Specimens", "Rows in the files", "Nuclei", "Left out", "Links", "Divisions"
    sets = {  # the pattern, and the lines above the first row
        "EPIC, AceTree CSV": ("lineage/celegans_epic/*", 1),
        "Du and Bao, a table for each frame": ("lineage/celegans_du_bao/*", 1),
        "L1 larvae, `.apo`": ("lineage/celegans_l1/train100/*", 1),
        "L1 larvae, `.ano.txt`": ("lineage/celegans_l1/test1/*", 0),
        "PlatyBrowser": ("lineage/platynereis_platybrowser/*", 1),
        "PlatyMatch": ("lineage/platynereis_platymatch/*", 0),
        "TrackMate CSV": ("formats/trackmate_csv/*spots.csv", 4),
        "Mastodon CSV": ("formats/mastodon_csv/*Spot.csv", 3),
        "Imaris CSV": ("formats/imaris_csv/*", 3),
        "napari CSV": ("formats/napari_csv/*", 1),
        "Murray lab, AceTree CSV with repeated names": ("lineage/celegans_murray/CD*", 1),
        "Zebrafish fin, BioEmergences": ("lineage/other_animals/zebrafish*", 1),
        "Mouse blastocysts, in one table": ("lineage/other_animals/mouse*", 1),
    }
    for name, (pattern, header) in sets.items():
        files = sorted(data().glob(pattern))
        with tempfile.TemporaryDirectory() as folder:
            found = embryodb.import_(
                Path(folder, "a.atlas"), *files, fixed="platy" in pattern or "mouse" in pattern
            ).specimens
        notes = sum((Counter(one.notes) for one in found), Counter())
        counts = [
            sum(stored_rows(file, header) for file in files),
            sum(one.nuclei for one in found),
            sum(count for note, count in notes.items() if "left out" in note),
            sum(one.links for one in found),
            sum(one.divisions for one in found),
        ]
        yield name, len(found), *(f"{count:,}" for count in counts)


def timing_tables():
    """Each embryo's column alone, whole and cut short, with nothing but its numbers to tell what they are."""
    yield "Table", "Cells that divide before", "Columns", "Correct", "Refused", "Wrong"
    folders = [data("lineage", "celegans_timing", group) for group in ("wt", "die-1")]
    times, cycles = (
        pd.concat([pd.read_csv(one / f"{name}.tsv.gz", sep="\t", index_col=0) for one in folders], axis=1)
        for name in ("DivTime", "CCLength")
    )
    with tempfile.TemporaryDirectory() as folder:
        for kind, table in (("division times", times), ("cycle lengths", cycles)):
            for end in (60, 80, 120, np.inf):
                told = Counter()
                for name in table.loc[:, ~table.columns.duplicated()]:
                    column, when = (one[[name]].iloc[:, 0] for one in (table, times))
                    column[when.reindex(column.index) < end].to_csv(path := Path(folder, "a.csv"))
                    try:
                        told[next(read_embryos(path)).description == kind] += 1
                    except embryodb.EmbryoDBError:
                        told[None] += 1
                yield (
                    kind,
                    f"{end} min" if end < np.inf else "the end",
                    told.total(),
                    told[True],
                    told[None],
                    told[False],
                )


def tracks(nuclei):
    """A table of 40 founders whose cells divide at random."""
    random, alive = np.random.default_rng(0), np.arange(40)
    parents, count = [np.full(40, -1)], 40
    while count < nuclei:
        parents.append(np.repeat(alive, 1 + (random.random(len(alive)) < 0.012)))
        alive = count + np.arange(len(parents[-1]))
        count += len(alive)
    frame = np.repeat(np.arange(len(parents)), [len(part) for part in parents])
    columns = {"id": np.arange(count), "parent_id": np.concatenate(parents), "frame": frame}
    return pd.DataFrame(columns | {axis: random.uniform(0, 200, count).round(3) for axis in "xyz"})[:nuclei]


def speed_tables():
    yield "Nuclei", "Route", "Seconds", "CPU seconds", "Peak MB"
    for nuclei in (10_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            folder, table = Path(name), tracks(nuclei)
            table.to_csv(folder / "a.csv", index=False)
            (folder / "b.csv").write_text((folder / "a.csv").read_text().translate(str.maketrans(",.", ";,")))
            table.to_parquet(folder / "c.parquet")
            routes = {
                "`embryodb import`, CSV": (COMMAND, "a.csv"),
                "`embryodb import`, decimal commas": (COMMAND, "b.csv"),
                "`embryodb import`, Parquet": (COMMAND, "c.parquet"),
                "`embryodb.import_`, CSV, the call alone": ((sys.executable, "-c", PYTHON), "a.csv"),
                "pandas, networkx and geff, CSV": ((sys.executable, "-c", PEER), "a.csv"),
            }
            for number, (route, (command, file)) in enumerate(routes.items()):
                run = measure(*command, folder / f"out{number}.zarr", folder / file)
                times = (run.result, "") if PYTHON in command else (run.seconds, run.cpu_seconds)
                yield f"{nuclei:,}", route, *times, round(run.megabytes)


def speed_studies():
    yield "Study", "Files", "Seconds", "CPU seconds", "Peak MB"
    worm = "--voxel-size", "1,0.09,0.09", "--frame-minutes", "1", "--gene", "reporter"
    for study, pattern, options in [
        ("EPIC, pha-4", "celegans_epic/CD*pha*", worm),
        ("EPIC, all", "celegans_epic/CD*", worm),
        ("L1 larvae", "celegans_l1/*/*", ("--fixed", "--voxel-size", "0.122,0.116,0.116")),
    ]:
        files = sorted(data("lineage").glob(pattern))
        with tempfile.TemporaryDirectory() as folder:
            run = measure(*COMMAND, Path(folder, "a.atlas"), *files, *options)
        yield study, len(files), run.seconds, run.cpu_seconds, round(run.megabytes)


if __name__ == "__main__":
    main("importing", real_files, timing_tables, speed_tables, speed_studies)
