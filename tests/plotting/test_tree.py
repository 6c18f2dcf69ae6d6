from dataclasses import replace

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import embryodb
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.plotting.branches import Tree
from embryodb.plotting.tree import RAMP, UNMEASURED
from tests.toys import add, random_links, toy


def put_scores(atlas, specimen, lineage, scores, gene="g"):
    known = ~np.isnan(scores)
    rows = {"nucleus": lineage.nucleus[known], "value": scores[known], "score": scores[known]}
    with transaction(atlas, "import", {}) as run:
        run.put("expression_values", rows, specimen=specimen, gene=gene)


def strokes(figure):
    """(x of the mother, x, start, end) and the colour of each stroke."""
    (paths,) = figure.axes[0].collections
    return {
        (corner[0, 0], corner[1, 0], corner[1, 1], corner[2, 1]): tuple(colour[:3])
        for path, colour in zip(paths.get_paths(), paths.get_edgecolors(), strict=True)
        for corner in path.vertices.reshape(-1, 3, 2)
    }


def test_toy_tree_has_the_strokes_and_colours_worked_out_by_hand(toy_atlas):
    lineage = toy()
    scores = np.where(np.isin(lineage.nucleus, [14, 15, 18]), 1.0, np.where(lineage.nucleus >= 20, np.nan, 0))
    put_scores(toy_atlas, "a", lineage, scores)
    figure = embryodb.plot_tree(toy_atlas, "a", gene="G")
    off, on, unknown = map(to_rgb, (RAMP[0], RAMP[-1], UNMEASURED))
    expected = {
        (2, 2, 0, 30): off,  # A
        (2, 1, 30, 60): off,  # Aa
        (1, 1, 60, 90): on,
        (1, 0, 90, 120): on,  # its three daughters
        (1, 1, 90, 120): off,
        (1, 2, 90, 120): off,
        (2, 3, 30, 60): off,  # Ap
        (3, 3, 60, 120): on,
        (4, 4, 0, 60): unknown,  # B
    }
    assert strokes(figure) == {place: pytest.approx(colour) for place, colour in expected.items()}
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["Aa1", "Aa2", "Aa3", "Ap", "B"]
    assert [text.get_text() for text in axes.texts] == ["A", "Aa"]
    assert [text.get_text() for text in axes.get_legend().texts] == ["Not measured"]


@pytest.mark.parametrize("clone", ["Aa", 1, "1"])
def test_a_clone_stands_alone(toy_atlas, clone):
    found = strokes(embryodb.plot_tree(toy_atlas, "a", clone=clone))
    assert set(found) == {(1, 1, 30, 90), (1, 0, 90, 120), (1, 1, 90, 120), (1, 2, 90, 120)}


@pytest.mark.parametrize("seed", range(5))
def test_layout_of_some_clones_agrees_with_a_walk(seed):
    lineage = build_lineage(**random_links(seed))
    cells, places, leaves = lineage.cells, {}, []
    shown = np.zeros(len(cells), bool)

    def walk(cell):
        shown[cell] = True
        below = [walk(child) for child in cells.children(cell)]
        places[cell] = (below[0] + below[-1]) / 2 if below else len(leaves)
        leaves.extend([cell] * (not below))
        return places[cell]

    for top in np.flatnonzero(cells.generation == 1)[::2]:
        walk(top)
    tree = Tree.of(lineage, shown, (100, 100))
    assert {cell: tree.x[cell] for cell in tree.shown} == places


def test_ten_thousand_leaves_show_the_true_share_that_is_on_in_a_small_file(tmp_path):
    count, atlas = 10_000, tmp_path / "wide.atlas"
    lineage = build_lineage(
        frame=np.repeat([0, 1], count), position=np.zeros((2 * count, 3)), parent=np.r_[[-1] * count, :count]
    )
    add(atlas, "wide", lineage)
    put_scores(atlas, "wide", lineage, (np.random.default_rng(0).random(count) < 0.2)[lineage.cell] * 1.0)
    embryodb.plot(atlas, "tree", gene=["g"], out=tmp_path / "wide.png")
    picture = imread(tmp_path / "wide.png")
    mean = picture[500:600, 400:1600, :3].mean(axis=(0, 1))
    on, off, _ = np.linalg.solve(np.transpose([to_rgb(RAMP[-1]), to_rgb(RAMP[0]), (1, 1, 1)]), mean)
    assert on == pytest.approx(0.2, abs=0.04) and off > 0.5
    assert embryodb.plot(atlas, "tree", gene=["g"], out=tmp_path / "wide.svg").out.stat().st_size < 200_000


def test_names_of_cells_do_not_overlap(study):
    figure = embryodb.plot_tree(study, size=(90, 60))
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert len(boxes) >= 6
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_untracked_and_fixed_specimens_are_refused(toy_atlas):
    loose = build_lineage(frame=[0, 1], position=np.eye(3)[:2])
    add(toy_atlas, "loose", loose)
    add(toy_atlas, "still", build_lineage(frame=[0], position=[[0, 0, 0]]), kind="fixed")
    for specimen, cure in (
        ("loose", "embryodb track"),
        ("still", "Name a movie"),
        (None, "one of a, b, loose"),
    ):
        with pytest.raises(embryodb.EmbryoDBError, match=cure):
            embryodb.plot_tree(toy_atlas, specimen)


def test_uncalibrated_units_are_not_passed_off(toy_atlas):
    add(toy_atlas, "raw", replace(toy(), times=np.arange(5.0)), space_calibrated=False, time_calibrated=False)
    assert embryodb.plot_tree(toy_atlas, "raw").axes[0].get_ylabel() == "Time (frames)"
    assert embryodb.plot_variance(toy_atlas, "raw").axes[0].get_ylabel() == "Variance (voxels²)"


@pytest.mark.parametrize(
    "query",
    [
        "SELECT name, (name = 'Ap')::INTEGER AS value FROM cells WHERE specimen = 'a' AND name <> 'B'",
        "SELECT specimen, cell, (name = 'Ap') ::INTEGER * 2.5 FROM cells WHERE name <> 'B'",
        "SELECT specimen, nucleus, (name = 'Ap')::DOUBLE FROM nuclei NATURAL JOIN cells WHERE name <> 'B'",
    ],
)
def test_a_query_colours_the_tree_by_name_cell_or_nucleus(toy_atlas, query):
    found = strokes(embryodb.plot_tree(toy_atlas, "a", query=query))
    expected = {(2, 3, 30, 120): RAMP[-1], (4, 4, 0, 60): UNMEASURED, (2, 2, 0, 30): RAMP[0]}
    assert all(found[place] == pytest.approx(to_rgb(colour)) for place, colour in expected.items())


def test_a_query_of_text_gets_a_key_and_a_bad_one_its_cure(toy_atlas):
    axes = embryodb.plot_tree(toy_atlas, "a", query="SELECT specimen, cell, fate FROM cells").axes[0]
    assert {"division", "end"} <= {text.get_text() for text in axes.get_legend().texts}
    for query, cure in (
        ("SELECT fate FROM cells", "nucleus, cell or name"),
        ("SELECT cell, fate FROM cells", "several rows for one cell"),
        ("SELECT 'Q' AS name, 1", "for no name of a"),
    ):
        with pytest.raises(embryodb.EmbryoDBError, match=cure):
            embryodb.plot_tree(toy_atlas, "a", query=query)


def test_levels_colour_the_tree(toy_atlas):
    lineage = toy()
    knots = {
        "cell": lineage.cell,
        "frame": lineage.frame,
        "level": 50.0 * (lineage.cells.name[lineage.cell] == "Ap"),
    }
    put_scores(toy_atlas, "a", lineage, np.zeros(len(lineage)))
    with transaction(toy_atlas, "express", {}) as run:
        ones = dict.fromkeys(("se", "spread", "n_embryos"), np.ones(len(lineage), int))
        run.put("expression_knots", knots | ones, specimen="a", gene="g")
    found = strokes(embryodb.plot_tree(toy_atlas, "a", gene="g", measure="level"))
    assert found[2, 3, 30, 120] == pytest.approx(to_rgb(RAMP[-1]))


def test_a_founder_with_a_small_clone_is_named_beside_a_large_one(tmp_path):
    names, parent = ["P", "Q", "E"], [-1, 0, 0]
    for cell, name in enumerate(names):
        if name != "P" and len(name) < (8 if name[0] == "Q" else 2):
            names += [name + "a", name + "p"]
            parent += [cell, cell]
    frame = [len(name) - (name == "P") for name in names]
    add(tmp_path / "a.atlas", "a", build_lineage(frame=frame, position=None, parent=parent, names=names))
    figure = embryodb.plot_tree(tmp_path / "a.atlas", size=(90, 60))
    assert {"P", "Q", "E"} <= {text.get_text() for text in figure.axes[0].texts}
