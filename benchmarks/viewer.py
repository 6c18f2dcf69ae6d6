"""What the viewer's page loads and draws, and how long it takes: python -m benchmarks.viewer [SECTION...]"""

import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

import embryodb
from benchmarks.harness import fastest, main, measure
from benchmarks.store import COMMAND, store
from embryodb.atlas import transaction
from embryodb.commands.values import store_values
from embryodb.core.indexing import build_lineage
from embryodb.viewer.answers import answer
from testbed.browsing import chromium, serving, settle
from testbed.random_walks import forest

FOLDER = tempfile.TemporaryDirectory()
CASES = {"Small": (2, 250), "Large": (200, 400)}  # founders and frames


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
                first, shown = settle(page).evaluate(weigh), page.evaluate("page.moment.main.count")
                calls = page.get_attribute("#embryo", "data-draw-calls")
                if len(lineage.frames) > 1:
                    page.keyboard.press("ArrowLeft")
                step = settle(page).evaluate(weigh) - first
            counts = (f"{count:,}" for count in (len(lineage), len(lineage.cells), shown))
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
                yield case, first, fastest(lambda: page.evaluate("goTo(page.moment.main.index - 1)"))


def speed_commands():
    yield "Movie", "`view --out` (s)", "Peak (MB)", "Site (MB)", "`export` to glTF (s)", "SQL box (s)"
    for case in CASES:
        atlas, site = atlas_of(case), Path(FOLDER.name, f"{case}-site")
        written = measure(COMMAND, "view", atlas, "--out", site)
        exported = measure(COMMAND, "export", atlas, "embryo", site.with_suffix(".glb"))
        opened = embryodb.open(atlas)
        asked = (opened.snapshot, "embryo", opened.lineage("embryo"), "SELECT nucleus, x FROM nuclei")
        size = sum(file.stat().st_size for file in site.rglob("*.*"))
        answered = fastest(lambda asked=asked: answer(*asked), 1)
        yield case, written.seconds, written.megabytes, size / 1e6, exported.seconds, answered


if __name__ == "__main__":
    main("viewer", first_picture, speed_page, speed_commands)
