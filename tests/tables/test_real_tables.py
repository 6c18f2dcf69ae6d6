"""Real files, against counts that were made by other routes."""

import csv
import gzip
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from embryodb.formats import ReadOptions, read_lineage
from tests.tables.samples import by_id, names, parents, positions

FIRST_CELLS = {
    "AB": "P0",
    "P1": "P0",
    "EMS": "P1",
    "P2": "P1",
    "MS": "EMS",
    "E": "EMS",
    "C": "P2",
    "P3": "P2",
}
FIRST_CELLS |= {"D": "P3", "P4": "P3", "Z2": "P4", "Z3": "P4"}


def rows_of(path, reader=csv.DictReader, **options):
    with gzip.open(path, "rt") as file:
        return list(reader(file, skipinitialspace=True, **options))


def links_by_name(nuclei):
    """For pairs of name and frame, the pair before each."""
    frames = {}
    for name, frame in sorted(nuclei):
        frames.setdefault(name, []).append(frame)
    links = {}
    for name, own in frames.items():
        links |= {(name, after): (name, before) for before, after in pairwise(own)}
        if (mother := FIRST_CELLS.get(name, name[:-1])) in frames:
            links[name, own[0]] = (mother, frames[mother][-1])
    return links


def named_links(lineage):
    nuclei = list(zip(lineage.cells.name[lineage.cell], lineage.frame.tolist(), strict=True))
    return {nuclei[row]: nuclei[before] for row, before in enumerate(lineage.predecessor) if before >= 0}


@pytest.mark.parametrize("folder", ["trackmate_csv", "mastodon_csv", "napari_csv", "imaris_csv"])
def test_counts(data, folder):
    with (data / "formats/counts.csv").open(encoding="utf-8") as file:
        (known,) = (row for row in csv.DictReader(file) if row["file"].startswith(folder))
    lineage = read_lineage(data / "formats" / known["file"])
    successors = Counter(parents(lineage).values())
    found = [
        len(lineage),
        successors.total(),
        sum(n > 1 for n in successors.values()),
        len(set(lineage.frame)),
    ]
    assert found == [int(known[count]) for count in ("nuclei", "links", "divisions", "frames")]
    assert (lineage.space == "stated") == bool(known["space_unit"])
    assert lineage.time_calibrated == (known["time_unit"] == "sec")


@pytest.mark.parametrize("name", ["CD20060516_mir_57", "CD20090609_pal-1_7A2_2_L2"])
def test_acetree(data, name):
    path = data / f"lineage/celegans_epic/{name}.csv.gz"
    rows, lineage = rows_of(path), read_lineage(path, ReadOptions(genes=("g",)))
    assert named_links(lineage) == links_by_name((row["cell"], int(row["time"])) for row in rows)
    assert positions(lineage) == {row["cellTime"]: [float(row[axis]) for axis in "xyz"] for row in rows}
    assert by_id(lineage, lineage.features["g"].to_pylist()) == {r["cellTime"]: int(r["blot"]) for r in rows}


def test_a_folder_of_frames(data):
    folder = min((data / "lineage/celegans_du_bao").iterdir())
    nuclei = [
        (row["name"].strip(), int(file.name[1:4])) for file in folder.iterdir() for row in rows_of(file)
    ]
    lineage = read_lineage(folder)
    assert (len(lineage), lineage.space) == (len(nuclei), "unknown")
    assert named_links(lineage) == links_by_name(nuclei)


@pytest.mark.parametrize("folder", ["train100", "test1"])
def test_larvae(data, folder):
    path = min((data / "lineage/celegans_l1" / folder).iterdir())
    rows = [row for row in rows_of(path, csv.reader) if row[0].isdigit() and "NOUSE" not in row[2] + row[3]]
    lineage = read_lineage(path)
    assert len(rows) >= 558
    assert names(lineage) == {row[0]: row[2] for row in rows}
    assert positions(lineage) == {row[0]: [float(row[at]) for at in (5, 6, 4)] for row in rows}


def test_platynereis(data):
    path = data / "lineage/platynereis_platybrowser/nuclei_default.tsv.gz"
    assert np.array_equal(
        read_lineage(path, ReadOptions(fixed=True)).position, np.loadtxt(path, skiprows=1)[:, 1:4]
    )
    path = data / "lineage/platynereis_platymatch/02-insitu.csv"
    assert positions(read_lineage(path)) == {f"{n:.0f}": point for n, *point in np.loadtxt(path).tolist()}
