"""The steps that find the correspondence, without an atlas."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embryodb.core import parallel
from embryodb.core.indexing import build_lineage
from embryodb.core.transforms import Warp
from embryodb.pooling import parameters, tree_matching
from embryodb.pooling.live import pool_live
from embryodb.pooling.pose_search import search
from embryodb.pooling.repair import repair
from embryodb.pooling.time import fit_warp
from embryodb.pooling.tree import Tree
from embryodb.pooling.tree_matching import match
from embryodb.simulate import disguise, make_individual, make_species
from testbed import pooling_reference as reference
from testbed.pooling_trials import disguised, part


def as_set(pairs):
    return set(zip(pairs.cell.tolist(), pairs.target.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_what_all_pairs_finds(embryos, seed):
    ours, theirs = (reference.tree(disguise(one, seed).lineage) for one in embryos[seed : seed + 2])
    alignment = search(ours, theirs)[0]
    aligned = alignment.placed(alignment.deformed)
    for fast, plain in (
        (alignment.pairs, reference.all_pairs_search(ours, theirs)),
        (match(aligned, theirs)[0], reference.all_pairs_match(aligned, theirs)[0]),
    ):
        # Only the fast one lets a cell go on against a daughter, or a daughter against the mother.
        assert as_set(plain) <= as_set(fast)
        assert len(fast) <= len(plain) + 2


def test_pairs_scored_grow_with_the_cells_even_if_all_are_near(monkeypatch):
    tree = reference.tree(make_individual(make_species(0, cells=600, founders=4), frame_minutes=10).lineage)
    heap, scored, expand = replace(tree, path=tree.path * 1e-3), [], tree_matching._expand
    monkeypatch.setattr(parameters, "BEAM_REACH", np.inf)
    monkeypatch.setattr(
        tree_matching, "_expand", lambda *args: scored.append(len(args[2].u)) or expand(*args)
    )
    roots = np.flatnonzero(tree.parent < 0)
    tree_matching.match_clones(heap, tree, roots, roots)
    assert len(tree) < sum(scored) < 100 * len(tree)


def links_in_original(one):
    """The repaired links of a disguised lineage, between rows of its original."""
    tracks = repair(one.lineage).lineage
    source = one.source[tracks.nucleus]
    return source, np.where(tracks.predecessor < 0, -1, source[tracks.predecessor])


@pytest.mark.parametrize("damage", [{}, {"cut": 0.02}, {"swap": 0.02}, {"missing": 0.02, "spurious": 0.02}])
def test_repair_restores_links(species, damage):
    lineage = make_individual(species, frame_minutes=2).lineage
    source, parent = links_in_original(disguise(lineage, turn=90, drift=2, **damage))
    kept = np.isin(np.arange(len(lineage)), source)
    true = lineage.predecessor[source]
    while (gone := (true >= 0) & ~kept[true]).any():
        true[gone] = lineage.predecessor[true[gone]]
    assert np.mean(parent != true) <= (0.003 if damage else 0)
    assert np.mean(source < 0) < 0.002


def test_an_orphan_beyond_repair_finds_its_place(embryos):
    whole = embryos[0]
    cell = int(np.argmax(np.diff(whole.cells.start) * (whole.cells.generation == 1)))
    first = whole.cells.start[cell]
    kept = np.ones(len(whole), bool)
    kept[first : first + 7] = False
    rest = part(whole, kept)
    parent = np.where(rest.frame - rest.frame[rest.predecessor] > 1, -1, rest.predecessor)
    names = rest.cells.given_name[rest.cell]
    broken = disguise(build_lineage(frame=rest.frame, position=rest.position, parent=parent, names=names))
    pooled = pool_live({"broken": broken.lineage, "a": embryos[1], "b": embryos[2]})
    matches = pooled.members["broken"].matches
    best = matches.rank == 1
    found = dict(zip(matches.cell[best], pooled.lineage.cells.name[matches.target[best]], strict=True))
    for name in whole.cells.name[cell : whole.cells.subtree_end[cell]]:
        assert found[broken.lineage.cell[broken.true_name == name][0]] == name


def test_a_root_that_is_older_than_the_template_is_no_founder():
    """The warp has put the zygote within the template's two-cell stage."""
    cells = reference.tree(make_individual(make_species(1, cells=40, founders=4)).lineage)
    roots, count = np.flatnonzero(cells.parent < 0), len(cells)

    def with_ancestors(parents, births, ends):
        parent, size = np.r_[cells.parent, parents], len(parents)
        parent[roots] = count + np.array([0, 0, 1, 1])
        places = np.r_[cells.path[roots].reshape(2, 2, -1, 3).mean(axis=1), [cells.path[roots].mean(axis=0)]]
        times = np.r_[cells.birth, births], np.r_[cells.end, ends]
        return Tree(parent, *times, np.r_[cells.path, places[:size]], parent * 0 - 1, parent < -1, 8.0)

    template = with_ancestors([-1, -1], [-60, -60], [0, 0])
    pairs = match(with_ancestors([count + 2, count + 2, -1], [-30, -30, -40], [0, 0, -30]), template)[0]
    assert as_set(pairs) == {(cell, cell) for cell in range(count + 2)}


def test_a_large_pool_loses_nothing_by_its_short_cuts_and_is_the_same_on_any_cores(species, monkeypatch):
    movies = [make_individual(species, seed, end=0.5 + seed / 12).lineage for seed in range(6)]
    lineages = {name: one.lineage for name, one in disguised(movies).items()}
    thorough = pool_live(lineages)
    monkeypatch.setattr(parameters, "MATURE", 3)
    monkeypatch.setattr(parameters, "NUCLEI_PER_PROCESS", 1)
    pools = []
    for count in (1, 2):
        monkeypatch.setattr(parallel, "cores", lambda count=count: count)
        pools.append(pool_live(lineages))
    assert np.array_equal(*(pool.lineage.position for pool in pools))
    for name, member in thorough.members.items():
        assert np.array_equal(*(pool.members[name].matches.probability for pool in pools))
        assert member.has.sum() == pools[0].members[name].has.sum()


def test_a_symmetric_embryo_gets_doubtful_matches():
    angle = np.arange(4).repeat(6) * np.pi / 2
    radius, frame = np.tile([10, 10, 8, 12, 8, 12], 4), np.tile([0, 1, 2, 2, 3, 3], 4)
    parent = np.tile([-1, 0, 1, 1, 2, 3], 4)
    lineage = build_lineage(
        frame=frame,
        position=np.column_stack([radius * np.cos(angle), radius * np.sin(angle), radius]),
        parent=np.where(parent < 0, -1, parent + np.arange(24) // 6 * 6),
    )
    assert reference.tree(lineage).whole == (0, 3)  # although all cells divide at once
    pooled = pool_live({"a": lineage, "b": disguise(lineage).lineage})
    assert min(member.matches.probability.max() for member in pooled.members.values()) < 0.5


@given(st.integers(0, 1000))
def test_a_warp_rises_whatever_the_data(seed):
    time, target = np.random.default_rng(seed).uniform(0, 100, (2, 20))
    span = np.array([0.0, 100])
    assert (np.diff(fit_warp(time, target, Warp(span, span)).target) > 0).all()


def test_a_warp_follows_a_curve_and_ignores_outliers():
    time, span = np.linspace(0, 100, 200), np.array([0.0, 100])
    target = time + time**2 / 200
    warp = Warp(span, span)
    for _ in range(3):
        warp = fit_warp(time, target + 40 * (np.arange(200) % 20 == 7), warp)
    assert warp(time) == pytest.approx(target, abs=1)
    assert warp.inverse(warp(time)) == pytest.approx(time)
