"""Tracking: accuracy on held-out movies beside laptrack, btrack and motile, calibration, names and speed."""

import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

import embryodb
from benchmarks import tracking_cases as cases
from benchmarks import tracking_masks
from benchmarks.harness import data, main, measure
from benchmarks.tracking_cases import Case
from benchmarks.tracking_scores import PEERS, figures, for_peers, in_peers, peer_parents, tally
from embryodb.formats import read_lineage
from embryodb.tracking.joint import TURNS
from embryodb.tracking.model import shipped_model
from embryodb.tracking.movie import make_movie
from embryodb.tracking.tracker import Tracks, find_tracks

SMALL = 3000  # the most nuclei that btrack and motile are run on
SCORES = ("Errors", "% of links", "Division F1", "Whole cells right")


def tracks(case: Case) -> Tracks:
    return find_tracks(make_movie(case.frame, case.position, case.volume))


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
            yield ("", "**embryodb**, with masks", *total(movies, [_from_masks(movies[0])]))
        for tool in PEERS if len(movies[0].frame) <= SMALL else PEERS[:1]:
            settings = zip(*(peer_parents(tool, case) for case in movies), strict=True)
            yield (
                "",
                tool,
                *min((total(movies, list(parents)) for parents in settings), key=lambda row: row[0]),
            )


def _from_masks(case: Case) -> np.ndarray:
    """Through the commands, with each mask labelled by its place in the shuffled case, over a blank image."""
    folder = data("images", "mouse_epidermis", "01_GT", "TRA")
    label, files = read_lineage(folder).label[case.row], sorted(folder.glob("*.tif"))
    masks = []
    for frame in np.unique(case.frame):
        rows, new = np.flatnonzero(case.frame == frame), np.zeros(2**16, np.uint16)
        new[label[rows]] = rows + 1
        masks.append(new[tifffile.imread(files[frame])])
    with tempfile.TemporaryDirectory() as work:
        atlas, image, labels = (Path(work, name) for name in ("a.atlas", "image.tif", "masks.tif"))
        for path, pixels in ((image, np.zeros_like(masks)), (labels, np.array(masks))):
            tifffile.imwrite(path, pixels, photometric="minisblack", metadata={"axes": "TYX"})
        embryodb.import_(atlas, image, labels=labels)
        embryodb.track(atlas)
        links = embryodb.open(atlas).sql(
            "SELECT a.label AS source, b.label AS target FROM links l "
            "JOIN nuclei a ON a.nucleus = l.source JOIN nuclei b ON b.nucleus = l.target"
        )
    parent = np.full(len(case.frame), -1)
    parent[links["target"] - 1] = links["source"] - 1
    return parent


def traccuracy():
    yield ("Data", "Wrong edges", "Missing edges", "Edge F1", "Division F1")
    for name, case in (
        ("Du and Bao 1, every 3rd frame", cases.worms(1)[0].every(3)),
        ("mouse_epidermis", cases.held_out("epidermis")),
    ):
        scores = in_peers(
            "traccuracy", for_peers(case) | {"truth": case.parent, "found": tracks(case).parent}
        ).result
        yield (
            name,
            *(
                scores[key]
                for key in ("False Positive Edges", "False Negative Edges", "Edge F1", "Division F1")
            ),
        )


def calibration():
    yield ("Probability", "Links", "Mean probability", "Share right")
    movies = [case.every(3).spoilt(0.02, 0.01) for case in cases.worms(5)]
    movies += [cases.held_out("epidermis"), cases.held_out("cancer").every(5)]
    found = list(map(tracks, movies))
    right = np.concatenate(
        [(one.parent == case.parent)[one.parent >= 0] for one, case in zip(found, movies, strict=True)]
    )
    probability = np.concatenate([one.probability[one.parent >= 0] for one in found])
    for low, high in ((0, 0.6), (0.6, 0.9), (0.9, 0.99), (0.99, 0.999), (0.999, 1)):
        some = (probability > low) & (probability <= high)
        yield (
            f"{low} to {high}",
            int(some.sum()),
            f"{probability[some].mean():.4f}",
            f"{right[some].mean():.4f}",
        )


def joint():
    yield ("Movies", "Objects", "Method", "Wrong or missing objects", "Wrong or missing links")
    for name, make in (("Rods", tracking_masks.rods), ("Embryos", tracking_masks.embryo)):
        movies = [make(seed) for seed in range(2)]
        for method, turns in (("segment, then track", 1), ("joint", len(TURNS))):
            counts = sum(
                (tracking_masks.errors(one, shipped_model().joint, turns) for one in movies), Counter()
            )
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
                in_peers(tool, for_peers(case), out := Path(work, "out.npz"), 1)
                yield ("", tool, float(np.load(out)["seconds"][0]))


def speed_command():
    """The large movie is a field of held-out embryos, with 2% of nuclei missing and 1% spurious."""
    yield ("Nuclei", "Seconds", "Peak MB", "SQL for doubtful links, seconds", "% of links wrong")
    one = cases.worms(1)[0].spoilt(0.02, 0.01)
    for copies in (1, 57):
        size, place = len(one.frame), np.repeat(np.arange(copies), len(one.frame))
        parent = np.tile(one.parent, copies)
        shift = 1.2 * np.ptp(one.position) * np.column_stack([place % 8, place // 8, 0 * place])
        case = Case(
            np.tile(one.frame, copies),
            np.tile(one.position, (copies, 1)) + shift,
            np.where(parent < 0, -1, parent + size * place),
        )
        with tempfile.TemporaryDirectory() as work:
            embryodb.import_(atlas := Path(work, "a.atlas"), table(case, Path(work, "e.parquet")))
            tracked = measure(sys.executable, "-m", "embryodb", "track", atlas)
            asked = measure(sys.executable, "-m", "embryodb", "sql", atlas, "FROM doubtful_links LIMIT 100")
            links = embryodb.open(atlas).sql("SELECT source, target FROM links")
        found = np.full(len(parent), -1)
        found[links["target"]] = links["source"]
        yield (len(parent), tracked.seconds, tracked.megabytes, asked.seconds, total([case], [found])[1])


if __name__ == "__main__":
    main("tracking", worms, peers, traccuracy, calibration, joint, names, speed, speed_command)
