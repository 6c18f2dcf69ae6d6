"""Curation stays on the nucleus that was meant, or is reported."""

from dataclasses import replace

import numpy as np
import pytest

import embryodb
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.store.anchors import earlier_names
from embryodb.store.curation import curated_states
from embryodb.store.specimens import (
    Specimen,
    lineage_keys,
    write_lineage,
    write_specimen,
)
from tests.toys import add, assert_valid, random_links, rows, toy, toy_csv

NAMES = "SELECT list(given_name ORDER BY cell) FROM cells WHERE specimen = 'a'"


@pytest.fixture
def curate(tmp_path):
    def run(atlas, specimen, kind, text, **options):
        (tmp_path / "table.csv").write_text(text)
        return embryodb.curate(atlas, specimen, **{kind: tmp_path / "table.csv"}, **options)

    return run


def cloud(seed):
    """Evenly packed nuclei, among which another embryo always has one nearby."""
    grid = np.stack(np.meshgrid(*[np.arange(6)] * 3), axis=-1).reshape(-1, 3)
    return 10 * grid + np.random.default_rng(seed).uniform(-3, 3, grid.shape)


def stain(position, **options):
    return build_lineage(frame=np.zeros(len(position), int), position=position, **options)


def named(atlas):
    query = (
        "SELECT given_name, nucleus FROM cells JOIN nuclei USING (specimen, cell) WHERE given_name NOT NULL"
    )
    return dict(rows(atlas, query))


@pytest.fixture
def curated(tmp_path, curate):
    add(atlas := tmp_path / "x", "s", stain(cloud(0)), kind="fixed")
    curate(atlas, "s", "names", "id,name\n7,P\n100,Q")
    return atlas


def test_names_follow_nuclei_that_are_renumbered_and_measured_again(curated):
    rng = np.random.default_rng(1)
    order = rng.permutation(np.delete(np.arange(216), [100, 3, 50]))
    add(curated, "s", stain(cloud(0)[order] + rng.normal(0, 0.3, (213, 3))), kind="fixed")
    assert named(curated) == {"P": order.tolist().index(7)}
    for report in (embryodb.validate(curated), embryodb.info(curated)):
        assert "curated_names of s are kept, but these no longer resolve: 100." in str(report)
    add(curated, "s", stain(cloud(0)), kind="fixed")
    assert named(curated) == {"P": 7, "Q": 100}
    assert rows(curated, "FROM anchors") == []


def test_names_follow_ids_into_other_units_and_frame_numbers(curated):
    moved = build_lineage(frame=np.ones(216, int), position=cloud(0)[:, [1, 0, 2]] * (0.1, 0.1, 2) + 40)
    add(curated, "s", moved, kind="fixed")
    assert named(curated) == {"P": 7, "Q": 100}


def test_removing_a_curated_specimen_asks_for_no_new_import(curated, caplog):
    add(curated, "s", stain(cloud(0) + 0.01), kind="fixed")
    caplog.clear()
    embryodb.remove(curated, "s")
    assert "Run again" not in caplog.text


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_another_embryo_under_a_removed_name_gets_none(curated, curate, seed):
    embryodb.remove(curated, "s")
    assert "no such specimen" in str(embryodb.validate(curated))
    add(curated, "s", stain(cloud(seed)), kind="fixed")
    assert named(curated) == {}
    curate(curated, "s", "names", "id,name\n7,R")
    assert named(curated) == {"R": 7}
    add(curated, "s", stain(cloud(0)[::-1]), kind="fixed")
    assert named(curated) == {"P": 208, "Q": 115}
    assert_valid(curated)
    embryodb.remove(curated, "s", curation=True)
    assert set(embryodb.info(curated).tables) == {"runs"}


def test_every_kind_follows_new_ids(toy_atlas, curate, tmp_path):
    embryodb.import_(toy_atlas, toy_csv(tmp_path / "a.csv"), replace=True)
    curate(toy_atlas, "a", "names", "id,cell,name\n12,,X\n,B,Y")
    curate(toy_atlas, "a", "states", "id,gene,state\n14,g,on")
    curate(toy_atlas, "a", "links", "source,target,linked\n13,18,no")
    embryodb.import_(toy_atlas, toy_csv(tmp_path / "a.csv", shift=2), replace=True)
    assert rows(toy_atlas, NAMES) == [(["A", "X", "Aa1", "Aa2", "Aa3", "Ap", "Ap", "Y"],)]
    assert rows(toy_atlas, "SELECT source_id FROM curated_states") == [("16",)]
    assert rows(toy_atlas, "FROM links WHERE specimen = 'a' AND target = 20") == []
    assert not embryodb.validate(toy_atlas).notes


def test_a_lineage_without_positions_is_followed_by_its_names(tmp_path, curate):
    add(atlas := tmp_path / "x", "a", build_lineage(frame=[0, 0], position=None, names=["P", "Q"]))
    curate(atlas, "a", "names", "id,name\n1,X")
    add(atlas, "a", build_lineage(frame=[0, 0, 0], position=None, names=["Q", "R", "P"]))
    assert rows(atlas, NAMES) == [(["X", "R", "P"],)]
    assert rows(atlas, "SELECT count(x) FROM nuclei") == [(0,)]
    with pytest.raises(embryodb.EmbryoDBError, match="a is a lineage without positions"):
        embryodb.annotate(atlas, "a", voxel_size="1,1,1")


def states(atlas, specimen):
    opened = embryodb.open(atlas)
    lineage = opened.lineage(specimen)
    found, on, lost = curated_states(opened.snapshot, specimen, lineage, "g")
    return dict(zip(lineage.nucleus[found].tolist(), on.tolist(), strict=True)), lost


def test_a_timed_state_follows_the_clock(toy_atlas, curate):
    curate(toy_atlas, "a", "states", "cell,gene,state,time\nB,g,off,\nB,g,on,60")
    embryodb.annotate(toy_atlas, "a", start_time=300, frame_minutes=10)
    assert states(toy_atlas, "a") == ({20: 0, 21: 0, 22: 1}, [])
    assert rows(toy_atlas, "SELECT max(time) FROM curated_states") == [(320,)]


@pytest.mark.parametrize("seed", range(3))
def test_links_take_effect_at_once_and_can_be_withdrawn(tmp_path, curate, seed):
    given, rng = random_links(seed), np.random.default_rng(seed)
    names, dies = rng.choice(["a", "b", ""], 120), rng.random(120) < 0.2
    add(
        atlas := tmp_path / "x",
        "a",
        build_lineage(**given, names=names, dies=dies, new_cell=rng.random(120) < 0.1),
    )
    before = rows(atlas, "FROM nuclei JOIN cells USING (specimen, cell) ORDER BY ALL")
    parent, frame, lines = given["parent"].copy(), given["frame"], ["source,target,linked"]
    for target in rng.choice(np.flatnonzero(parent >= 0), 12, replace=False):
        pin = rng.random() < 0.5
        source = rng.choice(np.flatnonzero(frame < frame[target])) if pin else parent[target]
        lines.append(f"{source},{target},{pin}")
        parent[target] = source if pin else -1
    curate(atlas, "a", "links", "\n".join(lines))
    expected = {(source, target) for target, source in enumerate(parent.tolist()) if source >= 0}
    assert set(rows(atlas, "SELECT source, target FROM links")) == expected
    assert "already" in str(curate(atlas, "a", "links", "\n".join(lines)))
    assert_valid(atlas)
    kept = np.flatnonzero(given["parent"] >= 0)[0]
    curate(atlas, "a", "links", f"source,target\n{given['parent'][kept]},{kept}", replace=True)
    assert rows(atlas, "FROM nuclei JOIN cells USING (specimen, cell) ORDER BY ALL") == before


def pool(atlas, names, members, minutes=1):
    """A pool of the toy, whose cells get these names."""
    lineage = toy()
    cells = replace(lineage.cells, name=np.array(list(names), object), given_name=np.full(7, None, object))
    lineage = replace(lineage, cells=cells, times=lineage.times * minutes)
    members = {name: np.array(targets) for name, targets in members.items()}
    with transaction(atlas, "pool", {}) as run:
        earlier = earlier_names(run.snapshot, "c", members)
        write_lineage(run, "c", lineage, inputs=lineage_keys(*members), named=True, members=members)
        write_specimen(run, Specimen("c", "canonical"), inputs=lineage_keys(*members))
        for name, targets in members.items():
            matches = {"cell": range(7), "target_cell": targets, "rank": [1] * 7, "probability": [0.75] * 7}
            run.put("matches", matches, specimen=name, target="c", inputs=lineage_keys("c"))
    return earlier


def test_canonical_curation_follows_the_members_nuclei(toy_atlas, curate):
    same, swapped = list(range(7)), [0, 1, 2, 3, 4, 6, 5]
    pool(toy_atlas, "pqrstuv", {"a": same, "b": same})
    curate(toy_atlas, "c", "names", "cell,name\nv,4d")
    curate(toy_atlas, "c", "states", "cell,gene,state,time\n4d,g,on,60")
    embryodb.annotate(toy_atlas, "c", replicate="all", set="paper=2")
    assert rows(toy_atlas, "SELECT name FROM cell_names WHERE specimen = 'a' AND cell >= 5") == [
        ("u",),
        ("4d",),
    ]

    embryodb.remove(toy_atlas, "b")
    add(toy_atlas, "a", replace(toy(), nucleus=toy().nucleus[::-1]))
    earlier = pool(toy_atlas, "pqrstwx", {"a": swapped}, minutes=2)
    assert earlier == dict(zip("pqrstuv", swapped, strict=True))
    assert rows(toy_atlas, "SELECT cell FROM cells WHERE name = '4d'") == [(5,)]
    assert states(toy_atlas, "c") == ({18: 1}, [])
    assert rows(toy_atlas, "SELECT cell_name, time FROM curated_states") == [("w", 240)]
    assert rows(toy_atlas, "SELECT replicate, paper FROM specimens WHERE specimen = 'c'") == [("all", 2)]

    embryodb.remove(toy_atlas, "a")
    assert "curated_names of c are kept, and wait for the next `pool`." in str(embryodb.validate(toy_atlas))
    add(toy_atlas, "d")
    assert pool(toy_atlas, "1234567", {"d": same}) == dict.fromkeys("pqrstuvwx", -1)
    assert "curated_names of c are kept, but these no longer resolve: w." in str(embryodb.validate(toy_atlas))
