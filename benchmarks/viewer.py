"""What the viewer's page loads and draws, and how long it takes: python -m benchmarks.viewer [SECTION...]"""

import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import embryodb
from benchmarks.harness import fastest, main, measure
from benchmarks.store import COMMAND, store
from embryodb.atlas import transaction
from embryodb.commands.values import store_values
from embryodb.commands.view.editor import Editor
from embryodb.core.indexing import build_lineage
from embryodb.tracking.graph import LinkEstimate
from embryodb.tracking.proofreading import error_probabilities, worst_first
from embryodb.viewer.answers import answer
from embryodb.viewer.content import SpecimenContent
from testbed.browsing import chromium, serving, settle
from testbed.proofreading import CORRUPTIONS, detections, shown, with_errors
from testbed.random_walks import forest
from testbed.tracking_cases import worms

FOLDER = tempfile.TemporaryDirectory()
CASES = {"Small": (2, 250), "Large": (200, 400)}  # founders and frames
WORMS, EDITS = 12, 20


@cache
def atlas_of(case, tracked=True):
    """One movie with a reporter that is on in half of the embryo."""
    links = forest(*CASES[case])
    lineage = build_lineage(**links if tracked else links | {"parent": np.full(len(links["frame"]), -1)})
    atlas = store(Path(FOLDER.name, f"{case}-{tracked}.atlas"), {"embryo": lineage})
    with transaction(atlas, "import", {}) as run:
        signal = (lineage.position[:, 0] > 80) + np.random.default_rng(0).normal(1, 0.2, len(lineage))
        store_values(run, "embryo", lineage, "gene", signal)
    return atlas


def crowd():
    """One frame of a million nuclei."""
    position = np.random.default_rng(0).uniform(0, [1500, 600, 600], (1_000_000, 3))
    lineage = build_lineage(frame=np.zeros(len(position)), position=position)
    return store(Path(FOLDER.name, "crowd.atlas"), {"embryo": lineage})


def first_picture():
    yield "Movie", "Nuclei", "Cells", "Nuclei shown", "Loaded (MB)", "Next frame (kB)", "Draw calls"
    weigh = "performance.getEntries().reduce((sum, entry) => sum + (entry.transferSize ?? 0), 0)"
    atlases = {case: atlas_of(case) for case in CASES}
    atlases |= {"Large, not tracked": atlas_of("Large", False), "One frame": crowd()}
    with chromium() as browser:
        for name, atlas in atlases.items():
            lineage = embryodb.open(atlas).lineage("embryo")
            with serving(atlas) as server, browser.new_page() as page:
                page.goto(server.url, timeout=120_000)
                first, drawn = settle(page).evaluate(weigh), page.evaluate("page.display.main.count")
                calls = page.get_attribute("#embryo", "data-draw-calls")
                if len(lineage.frames) > 1:
                    page.keyboard.press("ArrowLeft")
                step = settle(page).evaluate(weigh) - first
            counts = (f"{count:,}" for count in (len(lineage), len(lineage.cells), drawn))
            yield name, *counts, first / 1e6, step / 1e3, calls


def speed_page():
    yield "Movie", "First picture (s)", "Next frame (s)"
    with chromium() as browser:
        for case in CASES:
            with serving(atlas_of(case)) as server, browser.new_page() as page:
                began = time.perf_counter()
                page.goto(server.url, timeout=120_000)
                settle(page).screenshot()
                first = time.perf_counter() - began
                yield case, first, fastest(lambda: page.evaluate("goTo(page.display.main.index - 1)"))


def speed_commands():
    yield "Movie", "`view --out` (s)", "Peak (MB)", "Site (MB)", "`export` to glTF (s)", "SQL box (s)"
    for case in CASES:
        atlas, site = atlas_of(case), Path(FOLDER.name, f"{case}-site")
        written = measure(COMMAND, "view", atlas, "--out", site)
        exported = measure(COMMAND, "export", atlas, "embryo", site.with_suffix(".glb"))
        opened = embryodb.open(atlas)
        asked = (opened.snapshot, {"embryo": opened.lineage("embryo")}, "SELECT nucleus, x FROM nuclei")
        size = sum(file.stat().st_size for file in site.rglob("*.*"))
        answered = fastest(lambda asked=asked: answer(*asked), 1)
        yield case, written.seconds, written.megabytes, size / 1e6, exported.seconds, answered


@cache
def corrupted_worms():
    """Held out from the tracker's training and from the error model's: other labs' worms first."""
    kinds = list(CORRUPTIONS)
    return [
        (kinds[at % len(kinds)], with_errors(worm, kinds[at % len(kinds)], at))
        for at, worm in enumerate(worms(WORMS))
    ]


def proofreading_list():
    yield (
        "Corruption",
        "Links",
        "Errors",
        "Least likely links (%)",
        "Error model's top links (%)",
        "The list's rows (%)",
    )
    totals = defaultdict(lambda: np.zeros(5, int))
    for kind, movie in corrupted_worms():
        estimate, count = LinkEstimate(movie.parent, movie.probability.astype("f4")), movie.links // 50
        link_errors = error_probabilities(detections(movie.case), estimate)
        rows, _ = worst_first(movie.parent, link_errors, count)
        least_likely = np.argsort(np.where(movie.parent < 0, 1, movie.probability))[:count]
        found = (
            least_likely,
            np.argsort(-link_errors.error)[:count],
            shown(movie, rows, link_errors.alternative),
        )
        for name in (kind, "All"):
            totals[name] += [movie.links, movie.wrong.sum(), *(movie.wrong[one].sum() for one in found)]
    for name in (*CORRUPTIONS, "All"):
        links, errors, *found = totals[name]
        yield name, f"{links:,}", errors, *(100 * one / errors for one in found)


def proofreading_edits():
    """A proofreader who knows the truth goes down the list, with the page's own requests."""
    yield (
        "Nuclei",
        "First list (s)",
        "Candidates (s)",
        "Edit (s)",
        "Slowest edit (s)",
        "Edits",
        "Errors before",
        "After",
    )
    case = corrupted_worms()[0][1].case
    table = pd.DataFrame(case.position, columns=[*"xyz"]).assign(
        id=np.arange(len(case.frame)), frame=case.frame
    )
    embryodb.import_(atlas := Path(FOLDER.name, "worm.atlas"), table, name="worm")
    embryodb.track(atlas)
    editor, seconds = Editor(atlas), defaultdict(list)

    def post(action, seen, /, **request):
        began = time.process_time()
        reply = editor.actions[action](seen, request)
        seconds[action].append(time.process_time() - began)
        return reply

    def look():
        seen = SpecimenContent(embryodb.open(atlas).snapshot, "worm", {})
        parent = np.append(seen.lineage.nucleus, -1)[seen.lineage.predecessor]
        return seen, parent != case.parent[seen.lineage.nucleus]

    seen, wrong = look()
    before = wrong.sum()
    for _ in range(EDITS):
        row = next(one["row"] for one in post("review", seen)["rows"] if wrong[one["row"]])
        post("candidates", seen, rows=[row])
        nucleus = seen.lineage.nucleus[row]
        family = [parent := case.parent[nucleus], *np.flatnonzero(case.parent == parent)]
        if case.row[nucleus] < 0 or parent < 0:
            post("edit", seen, action="delete" if case.row[nucleus] < 0 else "cut", rows=[row])
        else:
            post(
                "edit",
                seen,
                action="link" if len(family) == 2 else "divide",
                rows=seen.lineage.rows_of(family).tolist(),
            )
        seen, wrong = look()
    times = (
        seconds["review"][0],
        np.median(seconds["candidates"]),
        np.median(seconds["edit"]),
        max(seconds["edit"]),
    )
    yield f"{len(table):,}", *times, EDITS, before, wrong.sum()


if __name__ == "__main__":
    main("viewer", first_picture, speed_page, speed_commands, proofreading_list, proofreading_edits)
