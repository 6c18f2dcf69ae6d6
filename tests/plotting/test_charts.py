import numpy as np
import pytest
from matplotlib.figure import Figure

import embryodb
from tests.toys import rows


@pytest.mark.parametrize("specimen", ["canonical", "live0"])
@pytest.mark.parametrize("cells", [[], [0, 1, 30]])
def test_variance_curves_are_those_of_sql(study, specimen, cells):
    figure = embryodb.plot_variance(study, specimen, gene="gene1", founder=cells)
    asked = f"founders := {cells or 'NULL'}"
    macros = f"lineage_variance(?, ?, {asked})", f"expression_variance(?, 'gene1', ?, {asked})"
    for axes, macro in zip(figure.axes, macros, strict=True):
        within, between = (line.get_xydata() for line in axes.lines)
        for frame in (3, -1):
            (expected,) = rows(study, f'SELECT within, "between" FROM {macro}', specimen, within[frame, 0])
            assert (within[frame, 1], between[frame, 1]) == pytest.approx(expected, rel=1e-4, abs=1e-9)


def test_warps_give_each_embryo_its_pace(study):
    (legend,) = embryodb.plot_warps(study).legends
    paces = {name: float(pace) for pace, name in (text.get_text().split() for text in legend.texts)}
    assert list(paces) == ["live2", "live0", "live1"]
    assert list(paces.values()) == pytest.approx([1.25, 1, 0.8], abs=0.06)


def test_registration_puts_the_failure_first_and_shows_the_table(study):
    bars, residual, stage = embryodb.plot_registration(study).axes
    names = [label.get_text() for label in bars.get_yticklabels()]
    assert names[0] == "stranger" and bars.get_title("left") == "5 specimens on canonical, 1 failed"
    table = {
        name: rest for name, *rest in rows(study, "SELECT specimen, residual, target_time FROM registrations")
    }
    drawn = np.transpose([residual.lines[0].get_xdata(), stage.lines[0].get_xdata()])
    np.testing.assert_allclose(drawn, np.array([table[name] for name in names], float))
    [(sure,)] = rows(study, "SELECT count(*) FROM matches WHERE specimen = 'stain' AND probability >= 0.9")
    share = bars.patches[3].get_data().values[2 * names.index("stain")]
    assert share == pytest.approx(sure / len(embryodb.open(study).lineage("stain")))


def test_overlay_ties_are_as_long_as_the_residual(study):
    above, aside, _ = embryodb.plot_overlay(study).axes
    xy, xz = (np.diff(axes.collections[1].get_segments(), axis=1)[:, 0] for axes in (above, aside))
    [(residual,)] = rows(study, "SELECT residual FROM registrations WHERE specimen = 'stain'")
    assert np.median(np.linalg.norm(np.c_[xy, xz[:, 1]], axis=1)) == pytest.approx(residual, rel=0.1)


def test_figures_compose_as_panels(study):
    page = Figure((7, 9), layout="constrained")
    plots = ("tree", "variance", "warps", "registration", "overlay")
    for name, panel in zip(plots, page.subfigures(5), strict=True):
        assert getattr(embryodb, f"plot_{name}")(study, into=panel) is panel and panel.axes
    page.draw_without_rendering()
