"""A pool means the same from run to run, and one bad member does not change it."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import embryodb
from embryodb.core.indexing import build_lineage
from embryodb.pooling.consensus import inliers, typical
from embryodb.pooling.live import pool_live
from embryodb.pooling.names import completed, numbered
from testbed.pooling_phenotypes import clone_of, retimed
from testbed.pooling_trials import between, disguised, part, store
from tests.toys import assert_valid, files_of, rows, toy


@pytest.fixture(scope="module")
def young(embryos):
    return [between(one, 16, 40) for one in embryos]


def test_roles_and_options_are_remembered_and_a_repeat_does_nothing(atlas):
    store(atlas, {name: toy() for name in ("a", "b", "mutant")})
    first = embryodb.pool(atlas, compare="mutant", mirror=False)
    before = files_of(atlas)
    assert embryodb.pool(atlas) == embryodb.pool(atlas, mirror="no") == first
    assert files_of(atlas) == before
    report = embryodb.pool(store(atlas, {"c": toy()}))
    assert report.table[["specimen", "role"]].values.tolist() == [
        *([name, "member"] for name in "abc"),
        ["mutant", "compared"],
    ]
    report = embryodb.pool(atlas, ["a", "b"])
    assert (report.members, report.compared) == (["a", "b"], ["mutant"])
    assert embryodb.pool(atlas, "a", "mutant").members == ["a", "mutant"]


def test_a_plain_pool_heeds_the_roles_in_other_pools(atlas):
    store(atlas, {name: toy() for name in ("a", "b", "mutant")})
    embryodb.pool(atlas, compare="mutant")
    embryodb.rename(atlas, "canonical", "wild")
    report = embryodb.pool(atlas)
    assert (report.members, report.compared) == (["a", "b"], ["mutant"])
    embryodb.pool(
        store(atlas, {name: toy() for name in ("c", "cold1", "cold2")}), "cold1", "cold2", name="cold"
    )
    for name in ("canonical", "wild"):
        report = embryodb.pool(atlas, name=name)
        assert (report.members, report.compared) == (["a", "b", "c"], ["mutant"])
    assert (
        embryodb.pool(atlas, name="cold").records()
        == embryodb.pool(atlas, "cold1", "cold2", name="cold").records()
    )


def test_auto_forgets_an_option(atlas):
    store(atlas, {"a": replace(toy(), time_calibrated=True)}, temperature_c={"a": 20})
    query = "SELECT temperature_c FROM specimens WHERE specimen = 'canonical'"
    for given, expected in ((25, 25), (None, 25), ("auto", 20), (None, 20)):
        embryodb.pool(atlas, temperature=given)
        assert rows(atlas, query) == [(expected,)]


def test_a_specimen_without_positions_is_skipped_or_refused(atlas):
    one = toy()
    store(atlas, {"a": one, "times": build_lineage(frame=one.frame, position=None, parent=one.predecessor)})
    assert "times was left out. It has no positions" in str(embryodb.pool(atlas))
    with pytest.raises(embryodb.EmbryoDBError, match="positions"):
        embryodb.pool(atlas, compare="times")


def test_names_and_annotations_stay_when_members_come_and_go(atlas, young, tmp_path):
    own = disguised(young[:4])
    last = dict([own.popitem()])
    embryodb.pool(store(atlas, own))
    (tmp_path / "names.csv").write_text("cell,name\nF2,4d\n")
    embryodb.curate(atlas, "canonical", names=tmp_path / "names.csv")
    embryodb.annotate(atlas, "canonical", species="snail")
    query = "SELECT cell, name FROM cells WHERE specimen = 'e1' AND generation < 2 AND name IS NOT NULL"
    before = dict(rows(atlas, query))
    embryodb.remove(atlas, "e0")
    embryodb.pool(store(atlas, last))
    assert "4d" in before.values()
    assert before.items() <= dict(rows(atlas, query)).items()
    assert rows(atlas, "SELECT species FROM specimens WHERE specimen = 'canonical'") == [("snail",)]
    assert_valid(atlas)


def test_a_name_that_has_gone_is_given_to_no_other_cell():
    parent, given = np.array([-1, 0, 0, -1]), np.full(4, None)
    earlier = {"F2": 0, "F2.2": 1, "F1": -1, "F2.1": -1, "AB": 3}
    assert completed(parent, given, reserved=["f3"], earlier=earlier).tolist() == ["F2", "F2.2", "F2.3", "F4"]


def test_spellings_of_a_name_are_one_name():
    (one, other), _ = numbered([np.array(["A7.4", "EMS"], object), np.array(["a7.0004_", "ems"], object)])
    assert one.tolist() == other.tolist() == [0, 1]


@pytest.mark.parametrize("count", [1, 3])
def test_a_member_in_other_units_is_reported_and_changes_no_mean(atlas, young, count):
    good = {f"e{index}": one for index, one in enumerate(young[:count])}
    odd = young[4]
    report = embryodb.pool(
        store(atlas, good | {"odd": replace(odd, position=odd.position * 1e3, times=odd.times * 60)})
    )
    assert list(report.outliers) == ["odd"]
    assert "Check its units" in str(report) and "Check its frame interval" in str(report)
    found, clean = embryodb.open(atlas).lineage("canonical"), pool_live(good).lineage
    assert found.position.var(axis=0).sum() == pytest.approx(clean.position.var(axis=0).sum(), rel=0.05)
    assert found.times[-1] == pytest.approx(clean.times[-1], rel=0.1)


def test_an_impossible_cycle_is_reported_and_not_averaged(atlas, embryos):
    own = {f"e{index}": one for index, one in enumerate(embryos[:3])}
    report = embryodb.pool(store(atlas, own | {"odd": retimed(embryos[3], "F01a", 0.1)}))
    assert list(report.outliers) == ["odd"]
    cycles = [np.diff(one.lifetimes, axis=0)[0][one.cells.name == "F01a"] for one in own.values()]
    found = rows(atlas, "SELECT cycle_length_mean FROM canonical_cells WHERE name = 'F01a'")
    assert found == [(pytest.approx(np.mean(cycles), rel=0.05),)]


def test_outliers_are_judged_by_the_others():
    assert inliers(np.array([40, 41, 39, 80.0]), 50).tolist() == [True, True, True, False]
    assert inliers(np.array([20, 40, 80.0]), 50).all()
    assert inliers(np.array([4e4, 40]), 50).tolist() == [False, True]
    cell, time = np.array([0, 1, 0, 0, 1]), np.array([10, 0, 99, 12, 99.0])
    assert typical(cell, time, np.full(5, 10)).tolist() == [True, True, False, True, True]


def test_the_canonical_embryo_ends_while_it_is_whole(embryos, young):
    whole, end = embryos[0], young[0].frames[-1]
    followed = np.any([clone_of(whole, name) for name in ("F01", "F02")], axis=0)[whole.cell]
    lineage = pool_live(
        {"a": part(whole, followed | (whole.frame <= end)), "b": young[1], "c": young[2]}
    ).lineage
    counts = np.bincount(lineage.frame)
    assert counts[-1] >= 0.95 * counts.max()
    assert set(lineage.cells.fate) == {"division", "end"}


def test_a_cell_that_every_embryo_loses_is_lost_or_dies(young):
    def without(one, dies):
        leaf = np.flatnonzero(one.cells.name == "F01a")[0]
        cut = part(one, ~clone_of(one, "F01a")[one.cell] | (np.arange(len(one)) < one.cells.start[leaf] + 4))
        fate = np.where((cut.cells.name == "F01a") & dies, "death", cut.cells.fate)
        return replace(cut, cells=replace(cut.cells, fate=fate))

    for dies, fate in ((False, "loss"), (True, "death")):
        cells = pool_live({"a": without(young[0], dies), "b": without(young[1], dies)}).lineage.cells
        assert cells.name[cells.fate == fate].tolist() == ["F01a"]


def test_nuclear_radii_are_pooled_as_volumes(atlas):
    one = replace(toy(), volume=None)
    radius = np.where(one.cell == 0, 3.0, 2)
    embryodb.pool(store(atlas, {"a": replace(one, features={"radius": pa.array(radius)})}))
    sizes = rows(atlas, "SELECT max(volume), min(volume) FROM canonical_positions")[0]
    assert sizes == pytest.approx((9 * np.pi, 4 * np.pi), rel=0.05)  # the toy is flat


def test_one_root_has_the_founders_of_the_figures(atlas):
    parent = np.arange(-1, 14) // 2
    position = np.random.default_rng(0).normal(size=(15, 3))
    store(atlas, {"a": build_lineage(frame=np.log2(np.arange(1, 16)), position=position, parent=parent)})
    pairs = position[7:].reshape(4, 2, 3)
    assert rows(atlas, "SELECT n_lineages, within FROM lineage_variance('a', 3)") == [
        (4, pytest.approx(pairs.var(axis=1).sum(axis=1).mean()))
    ]
