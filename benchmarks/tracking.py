"""Tracking: accuracy on held-out movies beside laptrack, btrack and motile, calibration, names and speed."""

import hashlib
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import embryodb
from benchmarks.harness import ROOT, main, measure, peer_python
from benchmarks.tracking_images import cancer_images, cancer_models, from_masks
from embryodb.formats import read_lineage
from embryodb.tracking.graph import Detections
from embryodb.tracking.inference import Solution, find_tracks
from testbed import tracking_cases as cases
from testbed import tracking_masks
from testbed.tracking_cases import Case
from testbed.tracking_scores import figures, tally

PEERS = ("laptrack", "btrack", "motile")
FAILED = "did not run here"
SMALL = 3000  # the most nuclei that btrack and motile are timed on
SCORES = ("Errors", "% of links", "Division F1", "Whole cells right")


def in_peers(tool: str, arrays: dict, *arguments: object):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(source := Path(folder, "in.npz"), **arrays)
        return measure(
            peer_python(tool, "scipy"), "-m", "benchmarks.tracking_peers", tool, source, *arguments
        )


def for_peers(case: Case) -> dict:
    """In units of the median distance to the nearest neighbour."""
    lifted = np.column_stack([case.position, case.frame * 10 * np.ptp(case.position)])
    spacing = np.median(KDTree(lifted).query(lifted, [2])[0])
    return {"frame": case.frame - case.frame.min(), "position": case.position / spacing}


def peer_parents(tool: str, case: Case) -> np.ndarray:
    """A row for each of the tool's settings. They are slow, so are kept in .peers until deleted."""
    key = hashlib.sha256(case.position.tobytes()).hexdigest()[:16]
    if not (kept := ROOT / ".peers" / f"{tool}-{key}.npz").exists():
        in_peers(tool, for_peers(case), kept)
    return np.load(kept)["parents"]


def tracks(case: Case) -> Solution:
    return find_tracks(Detections.of(case.frame, case.position, case.volume))


def total(movies: list[Case], parents: list[np.ndarray] | None = None) -> tuple:
    parents = parents or [tracks(case).parent for case in movies]
    return figures(
        sum((tally(case.parent, found) for case, found in zip(movies, parents, strict=True)), Counter())
    )


def table(case: Case, path: Path) -> Path:
    columns = {
        "id": np.arange(len(case.frame)),
        "frame": case.frame,
        **dict(zip("xyz", case.position.T, strict=True)),
    }
    pd.DataFrame(columns).to_parquet(path)
    return path


def worms():
    yield ("Embryos", *SCORES)
    movies = cases.worms()
    for name, case in zip(cases.other_labs(), movies, strict=False):
        yield (name, *total([case]))
    yield (f"Waterston lab, {len(movies[3:])} held out", *total(movies[3:]))


def peers():
    yield ("Data", "Tool", *SCORES)
    for name, movies in cases.contests().items():
        yield (name, "**embryodb**, points", *total([replace(case, volume=None) for case in movies]))
        if movies[0].volume is not None:
            yield ("", "**embryodb**, with volumes", *total(movies))
        if name == "mouse_epidermis":
            masks = cases.flat_masks("epidermis")
            yield ("", "**embryodb**, with masks", *total(movies, [from_masks(movies[0], masks, 0 * masks)]))
        for tool in PEERS[:1] if name in cases.EXTRA else PEERS:
            try:
                settings = zip(*(peer_parents(tool, case) for case in movies), strict=True)
            except subprocess.CalledProcessError:
                yield ("", tool, FAILED, "", "", "")
            else:
                yield ("", tool, *min((total(movies, list(one)) for one in settings), key=lambda row: row[0]))


def appearance():
    yield ("Frames", "Model", *SCORES[:3])
    masks, pixels = cancer_images()
    with tempfile.TemporaryDirectory() as work:
        blind, whole = cancer_models(masks, pixels, Path(work))
        for stride in (5, 10):
            case = cases.held_out("cancer").every(stride, 5 % stride)
            for name, model in (
                ("built in", None),
                ("trained, less its embedding", blind),
                ("trained", whole),
            ):
                yield (
                    f"every {stride}th",
                    name,
                    *total([case], [from_masks(case, masks, pixels, model)])[:3],
                )


def traccuracy():
    yield ("Data", "Wrong edges", "Missing edges", "Edge F1", "Division F1")
    for name, case in (
        ("Du and Bao 1, every 3rd frame", cases.worms(1)[0].every(3)),
        ("mouse_epidermis", cases.held_out("epidermis")),
    ):
        links = {"truth": case.parent, "found": tracks(case).parent}
        try:
            scores = in_peers("traccuracy", for_peers(case) | links).result
        except subprocess.CalledProcessError:
            yield (name, FAILED, "", "", "")
        else:
            measures = "False Positive Edges", "False Negative Edges", "Edge F1", "Division F1"
            yield (name, *map(scores.get, measures))


def calibration():
    yield ("Data", "Probability", "Links", "Mean probability", "Share right")
    for name, movies in (
        ("C. elegans", [case.every(3).corrupted(0.02, 0.01) for case in cases.worms(13)[5:]]),
        ("Flat movies", [cases.held_out("epidermis"), cases.held_out("cancer").every(5)]),
    ):
        found = list(map(tracks, movies))
        right = np.concatenate(
            [(one.parent == case.parent)[one.parent >= 0] for one, case in zip(found, movies, strict=True)]
        )
        probability = np.concatenate([one.probability[one.parent >= 0] for one in found])
        for low, high in pairwise((0, 0.6, 0.9, 0.99, 0.999, 1)):
            some = (probability > low) & (probability <= high)
            means = (f"{one[some].mean():.4f}" for one in (probability, right))
            yield (name * (not low), f"{low} to {high}", int(some.sum()), *means)


def joint():
    yield ("Movies", "Objects", "Method", "Wrong or missing objects", "Wrong or missing links")
    for name, make in (
        ("Rods", tracking_masks.rods),
        ("Embryos", tracking_masks.embryo),
        ("Embryos, outlines drawn anew", partial(tracking_masks.embryo, memory=0, flicker=0.25)),
    ):
        movies = [tracking_masks.errors(make(seed)) for seed in range(2)]
        for method in movies[0]:
            counts = sum((one[method] for one in movies), Counter())
            yield (name, counts["objects"], method, counts["wrong_objects"], counts["wrong_links"])


def names():
    """Points to `track` to `pool`. A canonical cell stands for the true name that most of its members' cells have."""
    yield ("Embryos", "Nuclei", "Nuclei that agree", "Cells that agree")
    with tempfile.TemporaryDirectory() as work:
        atlas, truths = Path(work, "a.atlas"), []
        for at, (case, file) in enumerate(
            zip(cases.worms(13)[3:], cases.epic_files(held_out=True), strict=False)
        ):
            embryodb.import_(atlas, table(case, Path(work, f"e{at}.parquet")))
            source = read_lineage(file)
            name = source.cells.given_name[source.cell[case.row]]
            truths.append(
                pd.DataFrame({"specimen": f"e{at}", "nucleus": np.arange(len(name)), "truth": name})
            )
        embryodb.track(atlas)
        embryodb.pool(atlas)
        found = embryodb.open(atlas).sql(
            "SELECT n.specimen, n.nucleus, m.target_cell FROM nuclei n "
            "LEFT JOIN (FROM matches WHERE rank = 1) m ON m.specimen = n.specimen AND m.cell = n.cell"
        )
    both = pd.concat(truths).merge(found)
    votes = both.value_counts(["target_cell", "truth"]).reset_index()
    meant = votes.drop_duplicates("target_cell").drop_duplicates("truth").set_index("target_cell")["truth"]
    both["agrees"] = both["target_cell"].map(meant) == both["truth"]
    by_cell = both.groupby(["specimen", "truth"])["agrees"].mean() > 0.5
    yield (len(truths), len(both), float(both["agrees"].mean()), float(by_cell.mean()))


def speed():
    yield ("Nuclei", "Tool", "CPU seconds")
    whole = cases.worms(1)[0]
    for case in (whole.during(0, whole.frame[3000]), whole):
        began = time.process_time()
        tracks(case)
        yield (len(case.frame), "**embryodb**", time.process_time() - began)
        for tool in PEERS if len(case.frame) <= SMALL else PEERS[:1]:
            with tempfile.TemporaryDirectory() as work:
                try:
                    in_peers(tool, for_peers(case), out := Path(work, "out.npz"), 1)
                except subprocess.CalledProcessError:
                    yield ("", tool, FAILED)
                    continue
                yield ("", tool, float(np.load(out)["seconds"][0]))


def field(one: Case, across: int, along: int = 1) -> Case:
    """So many copies of a movie side by side, and those so many times in a row."""
    size, copy = len(one.frame), np.repeat(np.arange(across * along), len(one.frame))
    turn, place = np.divmod(copy, across)
    frame, parent = (np.tile(values, across * along) for values in (one.frame, one.parent))
    shift = 1.2 * np.ptp(one.position) * np.column_stack([place % 8, place // 8, turn])
    position = np.tile(one.position, (across * along, 1)) + shift
    return Case(
        frame + turn * (one.frame.max() + 1), position, np.where(parent < 0, -1, parent + size * copy)
    )


def by_command(*sizes: tuple[int, int]):
    yield ("Nuclei", "Seconds", "Peak MB", "SQL for doubtful links, seconds", "% of links wrong")
    one = cases.worms(1)[0].corrupted(0.02, 0.01)
    for size in sizes:
        case = field(one, *size)
        with tempfile.TemporaryDirectory() as work:
            embryodb.import_(atlas := Path(work, "a.atlas"), table(case, Path(work, "e.parquet")))
            tracked = measure(sys.executable, "-m", "embryodb", "track", atlas)
            asked = measure(sys.executable, "-m", "embryodb", "sql", atlas, "FROM doubtful_links LIMIT 100")
            links = embryodb.open(atlas).sql("SELECT source, target FROM links")
        found = np.full(len(case.frame), -1)
        found[links["target"]] = links["source"]
        yield (len(found), tracked.seconds, tracked.megabytes, asked.seconds, total([case], [found])[1])


def speed_command():
    return by_command((1, 1), (57, 1))


def long_movie():
    """20 M nuclei."""
    return by_command((57, 20))


if __name__ == "__main__":
    accuracy = worms, peers, traccuracy, appearance, calibration, joint, names
    main("tracking", *accuracy, speed, speed_command, long_movie)
