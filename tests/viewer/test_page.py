"""The page in Chromium, used as a person would."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import embryodb
from embryodb.core.indexing import build_lineage
from embryodb.viewer import palettes
from testbed.browsing import CHROMIUM, chromium, serving, settle
from tests.toys import add, files_of, rows, toy

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

# Where a cell's nucleus, and the middle of its line in the tree, are on their canvases.
ON_STAGE = """(cell) => {
    const { position, frame } = page.moment.main, { canvas, panes } = page.stage;
    const { x, y } = new THREE.Vector3().fromArray(position, 3 * frame.cell.indexOf(cell)).project(panes[0].camera);
    return { x: (1 + x) * canvas.clientWidth / 2, y: (1 - y) * canvas.clientHeight / 2 };
}"""
ON_TREE = """(cell) => {
    let found;
    page.tree.eachLine((one, left, right, y) => { if (one === cell) found = { x: (left + right) / 2, y }; });
    return found;
}"""
DRAGGED = """(bytes) => {
    const carried = new DataTransfer();
    carried.items.add(new File([new Uint8Array(bytes)], "six.png"));
    return carried;
}"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 920, "height": 560})


@pytest.fixture
def visit(tab):
    """Opens an address. No script may fail, and nothing may be asked of another site."""
    errors, asked, homes = [], [], ["about:", "blob:", "data:"]
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda one: asked.append(one.url),
    }
    for listener in listeners.items():
        tab.on(*listener)

    def open_(url):
        homes.append(url.partition("#")[0].rpartition("/")[0])
        tab.goto("about:blank")
        tab.goto(url, timeout=120_000)
        assert not settle(tab).inner_text("#message")
        return tab

    yield open_
    for listener in listeners.items():
        tab.remove_listener(*listener)
    assert not errors and all(url.startswith(tuple(homes)) for url in asked)


def picture(page):
    """The 3D picture's pixels."""
    script = "() => { page.stage.draw(); return page.stage.canvas.toDataURL().split(',')[1]; }"
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(page.evaluate(script)))).convert("RGB"), int)


def test_picking_scrubbing_and_a_shared_link(visit, server, study):
    page, lineage = visit(server.url), embryodb.open(study).lineage("canonical")
    cells, last = lineage.cells, len(lineage.frames) - 1
    page.fill("#frame", "1")
    assert f"{len(lineage.rows_at(lineage.frames[1]))} nuclei" in settle(page).inner_text("#captions")
    page.fill("#frame", str(last))
    shown_rows = lineage.rows_at(lineage.frames[last])
    eye = settle(page).evaluate("page.stage.panes[0].camera.position.toArray()")
    front = int(lineage.cell[shown_rows[np.linalg.norm(lineage.position[shown_rows] - eye, axis=1).argmin()]])
    page.click("#embryo", position=page.evaluate(ON_STAGE, front))
    assert settle(page).inner_text("#details h2") == cells.name[front]
    mother = int(cells.parent[front])
    assert cells.name[mother] in page.locator("#details button").all_inner_texts()

    page.click("#tree", position=page.evaluate(ON_TREE, mother))
    assert settle(page).inner_text("#details h2") == cells.name[mother]
    assert f"{cells.subtree_end[mother] - mother} cells, 1 now" in page.inner_text("#details")
    page.fill("#search", cells.name[front].lower())
    page.press("#search", "Enter")
    assert settle(page).inner_text("#details h2") == cells.name[front]

    page.check("#genes input[value=gene1]")
    settle(page).check("#genes input[value=gene2]")
    page.select_option("#shape", "ellipsoids")
    unturned = picture(settle(page))
    page.drag_and_drop(
        "#embryo", "#embryo", source_position={"x": 99, "y": 99}, target_position={"x": 160, "y": 130}
    )
    page.wait_for_url("**camera=**")
    shown = picture(page), page.inner_text("main")
    assert "gene1 + gene2" in shown[1] and (shown[0] != unturned).any()
    shared = visit(page.url)
    assert (picture(shared) == shown[0]).all() and shared.inner_text("main") == shown[1]
    with page.expect_download() as download:
        page.click("#save")
    saved = np.asarray(Image.open(download.value.path()).convert("RGB"))
    assert (
        saved.shape[0] == 3 * len(shown[0])
        and (saved == list(bytes.fromhex(palettes.GENES[3][1:]))).all(axis=2).any()
    )


def test_cells_are_drawn_in_the_colour_of_their_state(visit, server, study):
    page = visit(server.url + "#colour=state&gene=GENE1")
    [(on,)] = rows(
        study,
        f"SELECT list(cell ORDER BY cell) FROM expressing('canonical', 'gene1', {page.inner_text('#time').split()[0]})",
    )
    assert (
        page.evaluate(
            "() => [...page.moment.main.frame.cell].filter((_, at) => page.moment.main.tints[at][3] === 1)"
        )
        == on
    )
    spot = page.evaluate(ON_STAGE, on[0])
    red, _, blue = picture(page)[int(spot["y"]), int(spot["x"])]
    assert red > blue + 80
    pictures = set()
    for option in page.locator("#colour option").all_inner_texts():
        page.select_option("#colour", label=option)
        pictures.add(picture(settle(page)).tobytes())
        assert not page.inner_text("#message") and int(page.get_attribute("#embryo", "data-draw-calls")) <= 2
    assert len(pictures) >= 6 and page.locator("#charts svg").count() == 2


def test_overlay_and_side_by_side_share_the_targets_time(visit, server, study):
    page = visit(server.url + "#specimen=stain&other=canonical&colour=confidence")
    [(sure,)] = rows(
        study, "SELECT count(*) FROM matches WHERE specimen = 'stain' AND rank = 1 AND probability >= 0.5"
    )
    assert sure * 0.8 < page.evaluate("page.moment.matchCount") <= sure
    page = visit(server.url + "#specimen=live0&other=live1&frame=5")
    assert page.input_value("#compare") == "side"
    times = page.evaluate("page.moment.sides.map((side) => side.clock[side.index])")
    lineage = embryodb.open(study).lineage("live0")
    warp = rows(study, "SELECT time, target_time FROM time_warps WHERE specimen = 'live0' ORDER BY time")
    assert (
        times[0]
        == pytest.approx(np.interp(lineage.times[5], *np.transpose(warp)))
        == pytest.approx(times[1], abs=8)
    )
    moved = embryodb.transform_points(
        study, "live0", lineage.position[lineage.rows_at(5)], to="canonical", frame=5
    )
    np.testing.assert_allclose(page.evaluate("[...page.moment.main.position]"), moved.ravel(), atol=0.05)


def test_a_static_site_shows_meshes_on_their_slices_from_a_disk(visit, study, tmp_path):
    site = embryodb.view(study, out=tmp_path / "my site #1", specimen="stack")
    page = visit(site.page.as_uri() + "#camera=1,0,0,0,1,0,0&frame=x&cell=nobody&depth=99")
    assert (
        page.input_value("#shape") == "nuclei"
        and not page.is_visible("#sql")
        and not page.is_visible("#drop")
    )
    spots = [page.evaluate(ON_STAGE, cell) for cell in (0, 1)]
    page.click("#embryo", position=spots[1])
    assert settle(page).inner_text("#details h2") == "#1"
    page.keyboard.press("Escape")
    settle(page).fill("#z", "1")
    page.select_option("#surface", "glass")
    dim, bright = (picture(settle(page))[int(spot["y"]), int(spot["x"])].mean() for spot in spots)
    assert 80 < dim < 160 < bright  # the two labels' pixels are 105 and 205


def test_names_stay_text_and_sql_colours_cells(visit, tmp_path):
    evil, lineage = "<script>window.ran=1</script><img src=x onerror='window.ran=1'>&#", toy()
    names = np.array([f"{evil}{name}" for name in lineage.cells.name], object)
    add(tmp_path / "<i>.atlas", evil, replace(lineage, cells=replace(lineage.cells, given_name=names)))
    with serving(tmp_path / "<i>.atlas") as server:
        page = visit(server.url)
        page.fill("#search", evil + "Ap")
        page.press("#search", "Enter")
        settle(page).click("#sql summary")
        page.fill("#query", "SELECT cell, name AS value FROM cells")
        page.click("#run")
        page = visit(settle(page).url)
        assert all(
            evil in page.inner_text(part) for part in ("#details h2", "#captions", "#legend", "#answer")
        )
        assert page.evaluate("window.ran") is None and not page.locator("img").count()
        page.fill("#query", "DROP TABLE cells")
        page.click("#run")
        assert "exactly one SELECT" in settle(page).inner_text("#answer")


def test_a_dropped_image_is_segmented_and_the_atlas_left_alone(visit, toy_atlas):
    y, x = np.indices((96, 128))
    spots = sum(np.hypot(y - row, x - column) < 10 for row in (26, 68) for column in (24, 64, 104))
    noisy = 30 + 150 * spots + np.random.default_rng(0).normal(0, 4, spots.shape)
    Image.fromarray(noisy.astype(np.uint8)).save(content := io.BytesIO(), "PNG")
    before = files_of(toy_atlas)
    with serving(toy_atlas) as server:
        page = visit(server.url)
        page.dispatch_event(
            "#stage", "drop", {"dataTransfer": page.evaluate_handle(DRAGGED, list(content.getvalue()))}
        )
        page.wait_for_url("**dropped**", timeout=120_000)
        assert "6 nuclei" in settle(page).inner_text("#captions") and page.is_checked("#show-z")
    assert files_of(toy_atlas) == before


def test_a_very_full_frame_is_sampled_until_all_is_asked_for(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("embryodb.viewer.content.SAMPLE", 40)
    position = np.random.default_rng(0).normal([-5000, 0, 900], 30, (200, 3))
    add(tmp_path / "a.atlas", "larva", build_lineage(frame=np.zeros(200), position=position))
    with serving(tmp_path / "a.atlas") as server:
        page = visit(server.url)
        shown = page.evaluate("page.moment.main.count")
        assert 25 < shown < 55 and f"{shown} of 200 nuclei" in page.inner_text("#captions")
        page.check("#all")
        page = visit(settle(page).url)
        assert " of " not in page.inner_text("#captions")
        np.testing.assert_allclose(
            page.evaluate("[...page.moment.main.position]"), position.ravel(), atol=0.02
        )
