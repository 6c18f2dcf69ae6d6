import re
from dataclasses import replace

import numpy as np
import pytest

from embryodb.comparison.cohort import measure_embryo
from testbed.comparison_trials import contrast, cut_at
from tests.comparison.embryos import called, embryo, movie, results

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def findings(found):
    return {key for key, tests in found.items() if called(tests)}


def test_a_slow_embryo_differs_in_pace_alone(controls):
    found = results([embryo(seed, pace=0.7, until=190) for seed in (20, 21)], controls)
    assert findings(found) == {("embryo", "pace")}
    assert found["embryo", "pace"]["embryo"][0] == pytest.approx(np.log2(0.7 / 1.02), abs=0.03)


def test_an_embryo_that_slows_late_has_no_short_early_cycles():
    controls = [embryo(seed, until=190) for seed in range(5)]
    cells = results([embryo(seed, late=1.1, until=215) for seed in range(20, 24)], controls)[
        "cell", "cycle_length"
    ]
    late = {name for name in cells if len(name) == 5}
    early = {name for name in cells if len(name) <= 3}
    assert late <= called(cells) and len(early & called(cells)) <= 0.05 * len(called(cells))
    for names, expected in ((early, 0), (late, 2 * np.log2(1.1))):
        assert np.mean([cells[name][0] for name in names]) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("pace", [1, 0.8])
def test_the_pace_of_unnamed_movies_does_not_depend_on_their_length(pace):
    def unnamed(seed, **phenotype):
        lineage, _ = movie(seed, **phenotype)
        return measure_embryo(lineage, np.full(len(lineage.cells), None), {}, {})

    short = [unnamed(seed, until=int(80 / pace), pace=pace) for seed in range(20, 23)]
    effect, _ = results(short, [unnamed(seed) for seed in range(3)])["embryo", "pace"]["embryo"]
    assert effect == pytest.approx(np.log2(pace), abs=0.07)


@pytest.mark.parametrize("factor", [0.5, 0.8, 1.5])
def test_one_embryo_shows_a_clone_of_another_speed(controls, factor):
    found = results([embryo(20, cycles={"L": factor})], controls)
    cells = found["cell", "cycle_length"]
    inside = {name for name in cells if name.startswith("L")}
    assert len(inside & called(cells)) >= 0.9 * len(inside) and len(called(cells) - inside) <= 2
    assert found["clade", "cycle_length"]["L"][0] == pytest.approx(np.log2(factor), abs=0.05)
    assert all(effect >= 0 for effect, q in found["cell", "presence"].values() if q < 0.05)
    assert not called(found["embryo", "pace"])


@pytest.mark.parametrize("until", [68, 97, 125])
def test_short_movies_are_no_phenotype(controls, until):
    """They end amid a round of divisions, and while the reporter still rises."""
    assert findings(results([embryo(seed, until=until) for seed in range(20, 28)], controls)) <= {
        ("embryo", "pace")
    }


def test_cut_off_cycles_leave_no_bias(controls):
    whole, errors = [embryo(seed) for seed in range(20, 30)], []
    truth = contrast(whole, controls).timing
    for end in range(70, 125, 5):
        cut = contrast([cut_at(one, end) for one in whole], controls).timing
        true, seen, filled = (
            log[:10] - timing.log_pace[:10, None]
            for log, timing in (
                (np.log2(truth.cycles), truth),
                (np.log2(cut.cycles), cut),
                (cut.log_cycles(), cut),
            )
        )
        true = true[:, np.isin(truth.cohort.names, cut.cohort.names)]
        partly = np.isfinite(seen).any(axis=0) & np.isnan(seen).any(axis=0)
        errors.append(
            [np.nanmean(one[:, partly], 0) - true[:, partly].mean(axis=0) for one in (seen, filled)]
        )
    dropped, imputed = np.hstack(errors).mean(axis=1)
    assert dropped < -0.01 and abs(imputed) < -dropped / 2


def test_missing_dead_and_extra_cells(controls):
    odd = [embryo(seed, stops=["Kaa"], dies=["Mpa"]) for seed in (20, 21)]
    lost = results(odd, controls)
    cells = lost["cell", "presence"]
    assert {"Kaaa", "Kaap", "Kaaaa", "Mpa", "Mpaa", "Mpap"} <= called(cells)
    assert all(name.startswith(("Kaa", "Mpa")) and cells[name][0] == -1 for name in called(cells))
    assert "Kaa" not in called(cells) and "Ka" in called(lost["clade", "presence"])
    gained = results(controls[:2], [embryo(seed, stops=["Kaa"]) for seed in range(20, 26)])[
        "cell", "presence"
    ]
    assert gained["Kaaa"][0] == 1 and "Kaaa" in called(gained)


def test_daughters_named_by_another_axis_are_not_missing(controls):
    def renamed(names):
        return np.array(
            [name and re.sub("^Kaa", "Kal", re.sub("^Kap", "Kar", name)) for name in names], object
        )

    others = [replace(one, names=renamed(one.names), mothers=renamed(one.mothers)) for one in controls[:3]]
    cells = results(others, controls[3:])["cell", "presence"]
    assert not called(cells) and "Ka" in cells and not {"Kaa", "Kal"} & set(cells)


def test_a_displaced_clone_and_a_turned_division_in_any_pose(controls):
    found = results([embryo(seed, shifts={"Kpa": (0, 3, 4)}, turned=["Lapp"]) for seed in (20, 21)], controls)
    cells = found["cell", "position"]
    inside = {name for name in cells if name.startswith("Kpa")}
    assert (
        inside <= called(cells) and len({name for name in called(cells) - inside if "Lapp" not in name}) <= 2
    )
    assert found["clade", "position"]["Kpa"][0] == pytest.approx(5, abs=0.5)
    assert found["cell", "division_axis"]["Lapp"][0] == pytest.approx(90, abs=20)
    assert "Lapp" in called(found["cell", "division_axis"])


def test_a_gene_falls_to_a_third(controls):
    found = results([embryo(seed, levels={"Na": 1 / 3}) for seed in (20, 21, 22)], controls)
    assert found["clade", "expression"]["Na"][0] == pytest.approx(np.log2(1 / 3), abs=0.2)
    assert "Na" in called(found["clade", "expression"]) and "L" not in called(found["clade", "expression"])


@pytest.mark.parametrize(("clone", "model"), [("Np", "Na"), ("Na", "Np"), ("La", "Na")])
def test_a_clone_with_anothers_fate_is_named(controls, clone, model):
    changes = contrast([embryo(20, fates={clone: model})], controls).fate_changes()
    likely = [(one.name, one.resembles) for one in changes if one.probability > 0.5]
    assert likely[0] == (clone, model) and all(name.startswith(clone) for name, _ in likely)


@pytest.mark.parametrize("phenotype", [{}, {"cycles": {"L": 1.4}}, {"levels": {"Na": 0}}])
def test_a_slower_clone_or_a_lost_gene_is_no_change_of_fate(controls, phenotype):
    assert all(one.probability < 0.5 for one in contrast([embryo(20, **phenotype)], controls).fate_changes())
