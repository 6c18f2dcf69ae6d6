"""Lineage formats: real files in, exports through other people's readers, and speed."""

import csv
import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import embryodb
from benchmarks.harness import ROOT, main, measure, peer_python
from embryodb.formats import read_lineage
from embryodb.formats.tracks import newick, outgoing
from testbed.data import data

SCRATCH = tempfile.TemporaryDirectory()
WORK = Path(SCRATCH.name)
COMMAND = (sys.executable, "-m", "embryodb")
READERS = {"geff": ("geff", "traccuracy"), "trackmate": ("pycellin", "lineagetree"), "ctc": ("traccuracy",)}
READERS |= {"csv": ("traccuracy",), "parquet": ("traccuracy",)}
FAILED = "did not run"
EXPORTED = (
    "trackmate_xml/Celegans-5pc-17timepoints.xml",
    "trackmate_xml/Ecoli_growth_on_agar_pad_with_fusions.xml",
    "mastodon/tgmm-mini.mastodon",
    "ctc/Fluo-N2DL-HeLa_01_RES",
)
# The attributes that TrackMate 7 writes for a spot of a 3D image with one channel, and for a link.
INTENSITIES = [f"{kind}_INTENSITY_CH1" for kind in ("MEAN", "MEDIAN", "MIN", "MAX", "TOTAL", "STD")]
SPOT_FEATURES = ["QUALITY", "RADIUS", "CONTRAST_CH1", "SNR_CH1", *INTENSITIES]
EDGE_FEATURES = ["LINK_COST", "DIRECTIONAL_CHANGE_RATE", "SPEED", "DISPLACEMENT", "EDGE_TIME"]
EDGE_FEATURES += [f"EDGE_{axis}_LOCATION" for axis in "XYZ"]


def peer(reader, path, *flags):
    """A peer's run, or None if it cannot be installed or fails."""
    trackers = "lineagetree", "pycellin", "geff", "traccuracy", "typer", "lxml"
    try:
        python = peer_python("biopython") if reader == "biopython" else peer_python(*trackers)
        return measure(python, "-W", "ignore", ROOT / "benchmarks" / "formats_peers.py", reader, path, *flags)
    except CalledProcessError:
        return None


def real_files():
    yield "File", "Nuclei stored", "read", "Links stored", "read", "Divisions stored", "read"
    with data("formats", "counts.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["nuclei"] and not row["file"].endswith(".csv"):
                lineage = read_lineage(data("formats", row["file"]))
                links = outgoing.all_links(lineage)[0]
                divisions = (np.bincount(links[:, 0]) > 1).sum()
                yield (
                    row["file"],
                    row["nuclei"],
                    len(lineage),
                    row["links"],
                    len(links),
                    row["divisions"],
                    divisions,
                )


def read_back():
    yield "Specimen", "Format", "Reader", "Nuclei", "found", "Links", "found", "False links", "Largest shift"
    atlas = WORK / "exports.atlas"
    specimens = [Path(file).stem for file in EXPORTED]
    for specimen, file in zip(specimens, EXPORTED, strict=True):
        embryodb.import_(atlas, data("formats", file), name=specimen)
    ascidians = [data("lineage", "phallusia_astec", f"Pm0{number}.mastodon") for number in (3, 7)]
    embryodb.import_(atlas, *ascidians, voxel_size=(0.3, 0.3, 0.3), frame_minutes=2)
    embryodb.pool(atlas, "Pm03", "Pm07")
    for specimen in (*specimens, "canonical"):
        lineage = embryodb.open(atlas).lineage(specimen)
        for format, readers in READERS.items():
            out = embryodb.export(atlas, specimen, WORK / f"{specimen}.{format}", format=format).path
            for reader in readers:
                if reader == "lineagetree" and lineage.extra_links is not None:
                    continue  # it refuses merges
                run = peer(reader, out, "--graph")
                yield (
                    specimen,
                    format,
                    reader,
                    *(_compared(lineage, out, run.result) if run else [FAILED] * 6),
                )


def read_back_newick():
    yield "Specimen", "Cells", "found", "Found with the right name and daughters"
    lineage = read_lineage(data("formats", "mastodon", "Pm07.mastodon"))
    newick.write(lineage, WORK / "Pm07.nwk")
    names = [name or f"cell{cell}" for cell, name in enumerate(lineage.cells.name)]
    true = [
        [name, [names[child] for child in lineage.cells.children(cell)]] for cell, name in enumerate(names)
    ]
    if run := peer("biopython", WORK / "Pm07.nwk"):
        yield "Pm07", len(true), len(run.result), sum(cell in true for cell in run.result)
    else:
        yield "Pm07", len(true), FAILED, FAILED


def _compared(lineage, out, found):
    """Match a peer's nodes one to one to the nuclei of their frames, and compare the links between them."""
    nodes = np.array(found["nodes"])
    if out.suffix == ".ctc":
        grid = json.loads((out / "calibration.json").read_text())
        nodes = nodes * [1, *grid["voxel_size"][::-1]] + [grid["first_frame"], *grid["origin"][::-1]]
    if out.suffix == ".trackmate":  # which holds no negative positions
        nodes = nodes + np.append(0, np.floor(lineage.position.min(axis=0).clip(max=0)))
    row = np.empty(len(nodes), int)
    for frame in np.unique(nodes[:, 0]):
        theirs, ours = np.flatnonzero(nodes[:, 0] == frame), lineage.rows_at(frame)
        row[theirs] = ours[linear_sum_assignment(cdist(nodes[theirs, 1:], lineage.position[ours]) ** 2)[1]]
    shift = np.linalg.norm(nodes[:, 1:] - lineage.position[row], axis=1)
    true = set(map(tuple, outgoing.all_links(lineage)[0].tolist()))
    read = set(map(tuple, row[np.array(found["links"])].tolist()))
    return len(lineage), len(set(row)), len(true), len(true & read), len(read - true), f"{shift.max():.2f}"


@cache
def trackmate_file(spots):
    """Founders that each divide every 50 of 200 frames, written as TrackMate 7 does, to the last digit."""
    random, founders = np.random.default_rng(0), -(-spots // 750)
    sizes = 2 ** (np.arange(200) // 50)
    frame = np.repeat(np.arange(200), sizes * founders)
    first = np.cumsum(sizes * founders) - sizes * founders
    index = np.arange(len(frame)) - first[frame]
    parent = first[frame - 1] + index * sizes[frame - 1] // sizes[frame]

    def elements(tag, columns, features):
        count = len(next(iter(columns.values())))
        columns |= {key: random.uniform(1, 500, count) for key in features}
        pairs = [
            part for key in columns for part in (f' {key}="', pa.array(columns[key]).cast(pa.string()), '"')
        ]
        return "".join(pc.binary_join_element_wise(f"        <{tag}", *pairs, " />\n", "").to_pylist())

    axes = [f"POSITION_{axis}" for axis in "XYZ"]
    whole = {
        "Spot": ["FRAME", "VISIBILITY"],
        "Edge": ["SPOT_SOURCE_ID", "SPOT_TARGET_ID"],
        "Track": ["TRACK_ID"],
    }
    real = {"Spot": [*axes, "POSITION_T", *SPOT_FEATURES], "Edge": EDGE_FEATURES, "Track": []}
    path = WORK / f"spots{spots}.xml"
    with path.open("w") as file:
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n<TrackMate version="7.14.0">\n')
        file.write('<Model spatialunits="micron" timeunits="min">\n<FeatureDeclarations>\n')
        for kind in whole:
            declared = (
                f'<Feature feature="{key}" name="{key}" shortname="{key}" dimension="NONE" '
                f'isint="{str(key in whole[kind]).lower()}" />\n'
                for key in whole[kind] + real[kind]
            )
            file.write(f"<{kind}Features>\n{''.join(declared)}</{kind}Features>\n")
        file.write(f'</FeatureDeclarations>\n<AllSpots nspots="{len(frame)}">\n')
        for number, ids in enumerate(np.split(np.arange(len(frame)), first[1:])):
            columns = {"ID": ids, "name": [f"ID{id}" for id in ids.tolist()], "FRAME": frame[ids]}
            columns |= {"POSITION_T": frame[ids] * 1.5, "VISIBILITY": np.ones_like(ids)}
            body = elements("Spot", columns, axes + SPOT_FEATURES)
            file.write(f'<SpotsInFrame frame="{number}">\n{body}</SpotsInFrame>\n')
        file.write("</AllSpots>\n<AllTracks>\n")
        order = np.argsort(index // sizes[frame], kind="stable").reshape(founders, -1)
        for track, ids in enumerate(order[:, 1:]):
            body = elements("Edge", {"SPOT_SOURCE_ID": parent[ids], "SPOT_TARGET_ID": ids}, EDGE_FEATURES)
            file.write(f'<Track name="Track_{track}" TRACK_ID="{track}">\n{body}</Track>\n')
        kept = "".join(f'<TrackID TRACK_ID="{track}" />\n' for track in range(founders))
        file.write(f"</AllTracks>\n<FilteredTracks>\n{kept}</FilteredTracks>\n</Model>\n")
        file.write(
            '<Settings><ImageData filename="" folder="" pixelwidth="1" pixelheight="1" voxeldepth="1" '
        )
        file.write('timeinterval="1.5" /></Settings>\n</TrackMate>\n')
    return path


def _race(spots, readers):
    path = trackmate_file(spots)
    atlas = Path(tempfile.mkdtemp(dir=WORK), "speed.atlas")
    ours = measure(*COMMAND, "import", atlas, path)
    for name, run in {
        "`embryodb import`": ours,
        **{reader: peer(reader, path) for reader in readers},
    }.items():
        if not run:
            yield f"{spots:,}", name, *[FAILED] * 5
            continue
        ratios = run.seconds / ours.seconds, run.megabytes / ours.megabytes
        yield f"{spots:,}", name, run.seconds, run.cpu_seconds, round(run.megabytes), *ratios


RACE = "Spots", "Program", "Seconds", "CPU seconds", "Peak MB", "Time against ours", "Memory against ours"


def speed_import():
    yield RACE
    for spots in (10_000, 1_000_000):
        yield from _race(spots, ["lineagetree"])


def speed_slow_peers():
    yield RACE
    yield from _race(100_000, ["lineagetree", "pycellin", "geff_converter"])


def speed_export():
    yield "Format", "Export seconds", "Peak MB", "Import seconds", "Peak MB"
    atlas = WORK / "export.atlas"
    embryodb.import_(atlas, trackmate_file(100_000), name="movie")
    for format in ("geff", "trackmate", "ctc", "csv", "parquet"):
        out = WORK / f"movie.{format}"
        runs = [
            measure(*COMMAND, "export", atlas, "movie", out, "--format", format),
            measure(*COMMAND, "import", WORK / f"{format}.atlas", out),
        ]
        yield format, *(figure for run in runs for figure in (run.seconds, round(run.megabytes)))


if __name__ == "__main__":
    main("formats", real_files, read_back, read_back_newick, speed_import, speed_slow_peers, speed_export)
