import numpy as np
import pytest
from matplotlib.colors import to_rgb

import embryodb
from embryodb.cli import main
from embryodb.plotting.tree import DIVERGING
from tests.toys import rows

CYCLES = "FROM differences WHERE (level, measure) = ('cell', 'cycle_length')"


@pytest.mark.parametrize(
    "words",
    [
        "effects --measure presence --clone L",
        "trees --gene g",
        "volcano mut --level clade",
        "cell --gene G",
        "displacement",
    ],
)
def test_each_figure_is_written(compared, tmp_path, words):
    assert main(["plot", str(compared), *words.split(), "--out", str(tmp_path / "f.svg")]) == 0
    assert "mut" in (tmp_path / "f.svg").read_text(encoding="utf-8")


def test_the_tree_marks_the_significant_cells_and_colours_the_quick_ones_blue(compared):
    axes = embryodb.plot_effects(compared).axes[0]
    assert [(len(axes.lines[-1].get_xdata()),)] == rows(compared, f"SELECT count(*) {CYCLES} AND q < 0.05")
    colours = axes.collections[0].get_edgecolors()[:, :3]
    assert np.abs(colours - to_rgb(DIVERGING[0])).max(axis=1).min() < 0.01
    assert np.abs(colours - to_rgb(DIVERGING[-1])).max(axis=1).min() > 0.2


def test_the_two_trees_share_their_time_axis(compared):
    left, right = embryodb.plot_trees(compared, clone="La").axes
    assert left.get_ylim() == right.get_ylim() and left.get_xlim()[1] < right.get_xlim()[1]
    assert [axes.get_title("left") for axes in (left, right)] == ["wt (n = 4)", "mut (n = 2)"]


def test_the_volcano_and_the_cell_show_the_tables(compared):
    points = np.vstack([line.get_xydata() for line in embryodb.plot_volcano(compared).axes[0].lines])
    np.testing.assert_allclose(
        sorted(map(tuple, points)), sorted(rows(compared, f"SELECT effect, -log10(p) {CYCLES}"))
    )
    control, treated = embryodb.plot_cell(compared, cell="laa").axes[0].lines
    means = rows(compared, f"SELECT mean_control, mean {CYCLES} AND name = 'Laa'")
    assert [(control.get_ydata().mean(), treated.get_ydata().mean())] == [pytest.approx(means[0])]


def test_arrows_are_the_planted_displacement(compared):
    space, _ = embryodb.plot_displacement(compared, clone="Kp").axes
    assert np.ptp(space.get_xlim()) > 20
    (arrows,) = space.collections
    shafts = np.array(arrows._segments3d[: len(arrows._segments3d) // 3])
    assert np.linalg.norm(shafts[:, 0] - shafts[:, 1], axis=1) == pytest.approx(6, abs=1.5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("effects other", "There are: mut"),
        ("effects --measure level", "Choose from cycle_length"),
        ("effects --gene h", "It has: g"),
        ("volcano --measure pace --level cell", "It has: embryo"),
        ("cell --cell Q", "has no cell test of cycle_length for Q"),
        ("trees --clone Q", "have no cell Q"),
        ("displacement --time 999", "No cell is there"),
    ],
)
def test_mistakes_name_their_cure(compared, tmp_path, capsys, words, message):
    assert main(["plot", str(compared), *words.split(), "--out", str(tmp_path / "f.svg")]) == 1
    assert message in capsys.readouterr().err
