"""The page in Chromium, and a static site in Firefox too, used as a person would."""

import base64
import io
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import tifffile
from PIL import Image

import embryodb
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.viewer import palettes
from testbed.browsing import CHROMIUM, FIREFOX, chromium, firefox, serving, settle
from tests.toys import add, files_of, rows, toy
from tests.viewer.test_editing import TRUTH, parents, swapped

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

# Where a cell's nucleus, and the middle of its line in the tree, are on their canvases.
ON_STAGE = """(cell) => {
    const { position, frame } = page.display.main, { canvas, panes } = page.stage;
    const { x, y } = new THREE.Vector3().fromArray(position, 3 * frame.cell.indexOf(cell)).project(panes[0].camera);
    return { x: (1 + x) * canvas.clientWidth / 2, y: (1 - y) * canvas.clientHeight / 2 };
}"""
ON_TREE = """(cell) => {
    let found;
    page.tree.eachLine((one, left, right, y) => { if (one === cell) found = { x: (left + right) / 2, y }; });
    return found;
}"""
ON_PLANE = """([panel, position]) => {
    const [x, y] = page.planes.panels[panel].project(position);
    return { x, y };
}"""
# A movie's length in seconds, and how many different pictures it has at ten a second.
PLAYED = """async (base64) => {
    const video = Object.assign(document.createElement("video"), { src: `data:video/webm;base64,${base64}` });
    await new Promise((resolve, reject) => Object.assign(video, { onloadeddata: resolve, onerror: reject }));
    const [canvas, pictures] = [document.createElement("canvas"), new Set()];
    for (let time = 0.05; time < video.duration; time += 0.1) {
        await new Promise((onseeked) => Object.assign(video, { onseeked, currentTime: time }));
        canvas.getContext("2d").drawImage(video, 0, 0);
        pictures.add(canvas.toDataURL());
    }
    return [video.duration, pictures.size];
}"""
DRAGGED = """(bytes) => {
    const carried = new DataTransfer();
    carried.items.add(new File([new Uint8Array(bytes)], "six.png"));
    return carried;
}"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 920, "height": 560}, has_touch=True)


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

    def open_(url, message=""):
        homes.append(url.partition("#")[0].rpartition("/")[0])
        tab.goto("about:blank")
        tab.goto(url, timeout=120_000)
        assert settle(tab).inner_text("#message") == message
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
    settle(page).select_option("#colour", "probability")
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
            "() => [...page.display.main.frame.cell].filter((_, at) => page.display.main.tints[at][3] === 1)"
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
    assert f"with {sure} matches" in page.inner_text("#captions")
    page.keyboard.press("ArrowRight")  # the target's frame, in which many of those cells have divided
    assert f"with {sure} matches" in settle(page).inner_text("#captions")
    lines = "page.stage.panes[0].scene.children.find((one) => one.isLineSegments).geometry.attributes.position.count"
    assert page.evaluate(lines) == 2 * sure
    [(cell, partner, chance)] = rows(
        study,
        "SELECT cell, target_cell, probability FROM matches WHERE specimen = 'stain' AND rank = 1 ORDER BY 3 LIMIT 1",
    )
    settle(page).evaluate(f"choose({cell})")
    assert f"{chance:.2f}" in settle(page).inner_text("#candidates li")
    time = page.inner_text("#time")
    page.select_option("#specimen", "canonical")
    assert (settle(page).input_value("#other"), page.inner_text("#time")) == ("stain", time)
    page.evaluate(f"choose({partner})")
    assert f"probability {chance:.2f}" in settle(page).inner_text("#details")
    page = visit(server.url + "#specimen=live0&other=live1&frame=5")
    assert page.input_value("#compare") == "side"
    times = page.evaluate("page.display.sides.map((side) => side.clock[side.index])")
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
    np.testing.assert_allclose(page.evaluate("[...page.display.main.position]"), moved.ravel(), atol=0.05)


def test_a_static_site_shows_meshes_on_their_slices_from_a_disk(visit, study, tmp_path):
    site = embryodb.view(study, out=tmp_path / "my site #1", specimen="stack")
    page = visit(
        site.page.as_uri() + "#camera=1,0,0,0,1,0,0&frame=x&cell=nobody&depth=99", "stack has no cell nobody."
    )
    assert (
        page.input_value("#shape") == "nuclei"
        and not page.is_visible("#sql")
        and not page.is_visible("#drop")
        and not page.is_visible("#keys")
    )
    spots = [page.evaluate(ON_STAGE, cell) for cell in (0, 1)]
    page.click("#embryo", position=spots[1])
    assert settle(page).inner_text("#details h2") == "#1"
    page.keyboard.press("Escape")
    settle(page).fill("#z", "1")
    page.select_option("#surface", "glass")
    dim, bright = (picture(settle(page))[int(spot["y"]), int(spot["x"])].mean() for spot in spots)
    assert 80 < dim < 160 < bright  # the two labels' pixels are 105 and 205


@pytest.mark.skipif(not FIREFOX, reason="Firefox or Xvfb is not installed")
def test_a_static_site_works_in_firefox(study, tmp_path):
    site = embryodb.view(study, out=tmp_path / "site", specimen="stack")
    script = """
        while (document.body.getAttribute("aria-busy") !== "false") await new Promise((go) => setTimeout(go, 50));
        const greys = (canvas) => new Set(canvas.getContext("2d").getImageData(0, 0, 999, 999).data).size;
        const text = (id) => document.getElementById(id).innerText;
        const plane = document.querySelectorAll("#planes canvas")[1];
        return [text("message"), text("captions"), document.getElementById("embryo").dataset.drawCalls, greys(plane)];
    """
    with firefox() as send:
        send("Navigate", url=site.page.as_uri() + "#planes=1&cell=%231")
        message, captions, calls, greys = send(
            "ExecuteScript", script=f"return (async () => {{{script}}})()"
        )["value"]
    assert not message and "#1: 1 cell" in captions and int(calls) > 0 and greys > 2


def test_a_figure_says_what_it_shows_and_back_returns(visit, server, study):
    lineage = embryodb.open(study).lineage("canonical")
    cells, last = lineage.cells, lineage.cell[lineage.rows_at(lineage.frames[-1])]
    one, other = np.flatnonzero((cells.generation == 1) & (cells.fate == "division"))[[0, -1]]
    page = visit(
        server.url + f"#frame={lineage.frames[-1]}&labels=1&trail=3&gene=nonesuch",
        "canonical has no gene nonesuch.",
    )
    visit(page.url.replace("&gene=", "&cell="), "canonical has no cell nonesuch.")
    page = visit(page.url.replace("&cell=nonesuch", ""))
    for top, keys in ((one, "Enter"), (other, "Shift+Enter")):
        page.fill("#search", cells.name[top])
        page.press("#search", keys)
        count = ((last >= top) & (last < cells.subtree_end[top])).sum()
        assert f"{cells.name[top]} clone: {count} cells" in settle(page).inner_text("#captions")
    assert page.locator("#legend span").all_inner_texts() == [cells.name[one], cells.name[other]]
    assert "Other cells are faded" in page.inner_text("#legend")
    page.go_back()
    page.wait_for_function("page.display.clones.length === 1")
    page.click("#details >> text=Clear")
    settle(page).press("#search", "Enter")
    assert settle(page).inner_text("#details h2") == cells.name[other]

    page.keyboard.press("Escape")
    inks = "Object.fromEntries(page.display.legend.entries.map(([colour, name]) => [name, String(colour)]))"
    for gene in ("gene1", "gene2"):
        settle(page).check(f"#genes input[value={gene}]")
    before, legend = settle(page).evaluate(inks), page.locator("#legend span").all_inner_texts()
    page.click("#embryo", position=page.evaluate(ON_STAGE, int(last[0])))
    assert "Other cells are faded" in settle(page).inner_text("#legend")
    assert page.locator("#legend span").all_inner_texts() == legend and len(legend) > 1
    page.uncheck("#genes input[value=gene1]")
    assert settle(page).evaluate(inks)["gene2"] == before["gene2"]
    page.check("#genes input[value=gene1]")
    assert settle(page).evaluate(inks) == before
    with page.expect_download() as download:
        page.click("#save-tree")
    assert Image.open(download.value.path()).width == 3 * page.evaluate("page.tree.canvas.clientWidth")


def test_a_query_goes_to_its_rows_and_a_stopped_server_is_named(visit, toy_atlas):
    with serving(toy_atlas) as server:
        page = visit(server.url + "#specimen=a")
        page.click("#sql summary")
        page.fill("#query", "SELECT cell, frame FROM nuclei WHERE specimen = 'b' AND source_id = '21'")
        page.click("#run")
        assert "The rows are about b" in settle(page).inner_text("#legend")
        page.click("#answer td")
        assert (settle(page).input_value("#specimen"), page.inner_text("#details h2")) == ("b", "B")
        assert page.inner_text("#time") == "30 min · frame 1" and "in the result" in page.inner_text(
            "#legend"
        )
        page.fill("#frame", "4")
        assert "they are at 30 min" in settle(page).inner_text("#legend")
        page.click("#run")
        assert settle(page).inner_text("#time") == "30 min · frame 1"
        with page.expect_download(timeout=120_000) as download:
            page.click("#movie")
        count, player = (
            page.evaluate("page.display.timed.specimen.frames.length"),
            page.context.browser.new_page(),
        )
        assert download.value.suggested_filename == "b.webm"
        movie = base64.b64encode(download.value.path().read_bytes()).decode()
        assert player.evaluate(PLAYED, movie) == [pytest.approx(count / 10), count]
        player.close()

        zoom, touches = settle(page).evaluate("page.stage.camera.zoom"), page.context.new_cdp_session(page)
        for kind, apart in (("touchStart", 30), ("touchMove", 60), ("touchEnd", 0)):
            points = [{"x": 420 + side * apart, "y": 130, "id": side + 1} for side in (-1, 1) if apart]
            touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        assert page.evaluate("page.stage.camera.zoom") == pytest.approx(2 * zoom, rel=0.01)
    page.select_option("#specimen", "a")
    settle(page).fill("#frame", "0")
    assert "does not answer" in settle(page).inner_text("#message")


def test_levels_annotations_axes_and_differences_are_shown(visit, v1, tmp_path):
    lineage = embryodb.open(v1).lineage("canonical")
    roots = lineage.cells.name[lineage.cells.parent < 0]
    sides = dict(zip(roots, ("anterior", "posterior", "dorsal", "ventral"), strict=False))
    (tmp_path / "axes.csv").write_text(
        "cell,side\n" + "".join(f"{name},{side}\n" for name, side in sides.items())
    )
    (tmp_path / "tissues.csv").write_text(f"cell,tissue\n{roots[0]},gut\n{roots[1]},skin\n")
    embryodb.curate(v1, "canonical", axes=tmp_path / "axes.csv", annotations=tmp_path / "tissues.csv")
    embryodb.express(v1, gene="gene1")
    test = {
        "comparison": "c",
        "condition": "mutant",
        "level": "clade",
        "name": roots[0],
        "measure": "cycle_length",
    }
    test |= {"n": 2, "n_control": 2, "mean": 1.0, "mean_control": 2.0, "effect": -1.0, "q": 0.01}
    with transaction(v1, "compare", {}) as run:
        run.put("differences", {column: [value] for column, value in test.items()}, name="c")
    with serving(v1) as server:
        page = visit(server.url + f"#colour=annotation&group=gut&frame={lineage.frames[-1]}")
        gut = (lineage.cells.root[lineage.cell[lineage.rows_at(lineage.frames[-1])]] == 0).sum()
        assert f"gut: {gut} cells" in page.inner_text("#captions")
        assert page.locator("#legend span").all_inner_texts() == ["gut", "skin", "not known"]
        on_screen = (
            "(axis) => new THREE.Vector3(...axis).applyQuaternion(page.stage.camera.turn.invert()).toArray()"
        )
        np.testing.assert_allclose(
            [page.evaluate(on_screen, axis)[:2] for axis in ([1, 0, 0], [0, 0, 1])], np.eye(2), atol=1e-3
        )
        page.evaluate("change({ colour: 'difference', cell: '#1', group: null })")
        assert "mutant: cycle length by clade (log2 ratio)" in settle(page).inner_text("#legend")
        assert "-1, q 0.01" in page.inner_text("#details")
        [(cell, frame, level)] = rows(
            v1,
            "SELECT cell, frame, level FROM expression_levels WHERE specimen = 'canonical' ORDER BY 3 DESC LIMIT 1",
        )
        page.evaluate(f"change({{ colour: 'level', cell: '#{cell}', frame: {frame} }})")
        shown = (
            settle(page)
            .inner_text("#details")
            .partition("on, probability")[2]
            .partition("level ")[2]
            .split()[0]
        )
        assert float(shown.replace(",", "")) == pytest.approx(
            level, rel=0.01
        ) and "gene1: level" in page.inner_text("#legend")


def test_proofreading_from_the_keyboard(visit, tmp_path):
    embryodb.import_(atlas := tmp_path / "a.atlas", swapped(), name="e")
    wrong, place = parents(atlas), swapped().set_index("id")[[*"xyz"]]

    def press(key):
        page.keyboard.press(key)
        return settle(page).inner_text("#message")

    def click(panel, position):
        page.locator("#planes canvas").nth(panel).click(
            position=page.evaluate(ON_PLANE, [panel, list(position)])
        )
        return settle(page)

    with serving(atlas, edit=True) as server:
        page = visit(server.url)
        assert not press("j") and page.inner_text("#time").endswith("frame 4")
        assert "Comes from" in page.inner_text("#candidates li") and "Linked" in press("1")
        assert parents(atlas) == TRUTH
        assert "Undid" in press("u") and parents(atlas) == wrong

        page.evaluate("(at) => change({ at: at.join(), field: 60 })", place.loc[406].tolist())
        chosen = click(1, place.loc[406]).evaluate("page.planes.point")
        np.testing.assert_allclose(chosen, place.loc[406], atol=0.02)
        assert "Click the nucleus" in press("l")
        click(0, place.loc[306])
        assert parents(atlas) == TRUTH
        page.once("dialog", lambda dialog: dialog.accept("<b>six"))
        assert "Named" in press("r") and page.inner_text("#details h2") == "<b>six"
        assert "Deleted" in press("x") and parents(atlas)[506] == 306
        assert "Added" in press("n") and "Life\n0 to 8" in page.inner_text(
            "#details"
        )  # where the planes still meet


def test_a_click_on_a_slice_picks_the_nucleus_that_it_cuts(visit, tmp_path):
    masks = np.zeros((12, 24, 24), np.uint8)
    masks[1:4, 8:16, 8:16], masks[7:11, 8:16, 8:16] = 1, 2
    for name in ("image", "masks"):
        tifffile.imwrite(tmp_path / f"{name}.tif", masks, photometric="minisblack", metadata={"axes": "ZYX"})
    embryodb.import_(tmp_path / "a.atlas", tmp_path / "image.tif", labels=tmp_path / "masks.tif", fixed=True)
    with serving(tmp_path / "a.atlas") as server:
        page = visit(server.url + "#camera=1,0,0,0,1,0,0&shape=none&z=9")
        page.click("#embryo", position=page.evaluate(ON_STAGE, 1))
        assert settle(page).inner_text("#details h2") == "#1"
        page.check("#show-planes")
        settle(page).fill("#plane", "2")
        assert "XY · plane 2" in settle(page).inner_text("#planes")
        page.locator("#planes canvas").nth(1).click()
        assert settle(page).inner_text("#details h2") == "#0"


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


@pytest.mark.parametrize("method", ["classical", "auto"])
def test_a_dropped_image_is_segmented_and_the_atlas_left_alone(visit, toy_atlas, monkeypatch, method):
    if method == "auto" and not find_spec("torch"):
        pytest.skip("The extra `learn` is not installed")
    monkeypatch.setattr(embryodb, "segment_image", partial(embryodb.segment_image, method=method))
    y, x = np.indices((96, 128))
    spots = sum(np.hypot(y - row, x - column) < 10 for row in (26, 68) for column in (24, 64, 104))
    noisy = 30 + 150 * spots + np.random.default_rng(0).normal(0, 4, spots.shape)
    blue = np.dstack([0 * noisy, 0 * noisy + 9, noisy])
    Image.fromarray(blue.astype(np.uint8)).save(content := io.BytesIO(), "PNG")
    before = files_of(toy_atlas)
    with serving(toy_atlas) as server:
        page = visit(server.url)
        page.dispatch_event(
            "#stage", "drop", {"dataTransfer": page.evaluate_handle(DRAGGED, list(content.getvalue()))}
        )
        page.wait_for_url("**dropped**", timeout=120_000)
        assert "6 nuclei" in settle(page).inner_text("#captions") and page.is_checked("#show-z")
        assert page.input_value("#drop-channel") == "2"
    assert files_of(toy_atlas) == before


def test_a_dropped_stack_without_a_voxel_size_asks_for_it(visit, server, tmp_path):
    z, y, x = np.indices((10, 40, 60))
    spots = sum(np.sqrt((2.5 * (z - 5)) ** 2 + (y - 20) ** 2 + (x - column) ** 2) < 7 for column in (15, 45))
    tifffile.imwrite(tmp_path / "stack.tif", (20 + 150 * spots).astype(np.uint8), photometric="minisblack")
    with serving(server.site.snapshot.root) as own:
        page = visit(own.url + "#specimen=stack")
        page.set_input_files("#file", tmp_path / "stack.tif")
        assert "does not state its voxel size" in settle(page).inner_text("#message")
        page.fill("#voxel-xy", "0.8")
        page.fill("#voxel-z", "2")
        page.click("#drop-options button")
        assert "2 nuclei" in settle(page).inner_text("#captions") and "µm" in page.inner_text("#scale")
        assert page.evaluate("page.display.main.specimen.image.spacing") == [0.8, 0.8, 2]


def test_a_very_full_frame_is_sampled_until_all_is_asked_for(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("embryodb.viewer.content.SAMPLE", 40)
    position = np.random.default_rng(0).normal([-5000, 0, 900], 30, (200, 3))
    add(tmp_path / "a.atlas", "larva", build_lineage(frame=np.zeros(200), position=position))
    with serving(tmp_path / "a.atlas") as server:
        page = visit(server.url)
        shown = page.evaluate("page.display.main.count")
        assert 25 < shown < 55 and f"{shown} of 200 nuclei" in page.inner_text("#captions")
        page.check("#all")
        page = visit(settle(page).url)
        assert " of " not in page.inner_text("#captions")
        np.testing.assert_allclose(
            page.evaluate("[...page.display.main.position]"), position.ravel(), atol=0.02
        )
