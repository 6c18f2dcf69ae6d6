"""Correspondence through a phenotype, and what is then reported."""

from dataclasses import replace

import numpy as np
import pytest

import embryodb
from embryodb.pooling.live import match_to_canonical, pool_live
from embryodb.simulate import disguise
from testbed.pooling_phenotypes import clone_of, displaced, dividing_once_more, identification, retimed
from testbed.pooling_trials import between, part, real, store, true_names
from tests.toys import rows


def scores(wild, mutants):
    """For each mutant, without its names: (right, off by a generation, probability) of every cell."""
    hidden = {name: disguise(one, seed) for seed, (name, one) in enumerate(mutants.items())}
    lineages = {f"wild{index}": one for index, one in enumerate(wild)}
    pooled = pool_live(lineages | {name: one.lineage for name, one in hidden.items()}, compare=list(hidden))
    return {
        name: identification(true_names(one), pooled.compared[name].matches, pooled.lineage)
        for name, one in hidden.items()
    }


def test_a_clone_that_is_fast_slow_displaced_or_divides_again_keeps_its_identity(embryos):
    one, rng = embryos[4], np.random.default_rng(0)
    mutants = {
        "fast": retimed(one, "F01", 0.5),
        "slow": retimed(one, "F01", 2),
        "displaced founder": displaced(one, "F01", 1, rng),
        "displaced daughter": displaced(one, "F01a", 1, rng),
        "once more": dividing_once_more(one, "F01", rng),
    }
    for name, found in scores(embryos[:3], mutants).items():
        assert found[:, 0].mean() > 0.98, name
        assert not found[:, 1].any(), name


def test_a_movie_is_matched_to_a_stored_canonical_embryo(embryos):
    canonical = pool_live({"a": between(embryos[0], 16, 60), "b": between(embryos[1], 16, 60)}).lineage
    later = disguise(between(embryos[2], 30, 90))
    found = identification(true_names(later), match_to_canonical(later.lineage, canonical).matches, canonical)
    assert found[:, 0].mean() > 0.98


def test_extra_and_missing_divisions_are_findings(atlas, embryos):
    wild = {f"e{index}": between(one, 16, 45) for index, one in enumerate(embryos[:3])}
    extra, rng = between(embryos[3], 16, 45), np.random.default_rng(0)
    for founder in range(1, 13):
        extra = dividing_once_more(extra, f"F{founder:02}", rng)
    mutants = {"extra": disguise(extra), "arrested": disguise(retimed(wild["e0"], "F01", 20))}
    report = embryodb.pool(store(atlas, wild | mutants), compare=list(mutants))
    assert report.compared == ["arrested", "extra"]
    added = {cell for cell, name in enumerate(true_names(mutants["extra"])) if not name}
    listed = {cell for (cell,) in rows(atlas, "SELECT cell FROM deviations('extra') WHERE status = 'extra'")}
    assert len(listed) > 20
    assert len(listed - added) <= 2
    missing = rows(atlas, "SELECT name FROM deviations('arrested') WHERE status = 'missing'")
    assert {("F01a",), ("F01p",)} <= set(missing)
    assert all(name.startswith("F01") for (name,) in missing)


def test_a_compared_embryo_follows_its_names_and_the_disagreement_is_listed(atlas, embryos):
    def swap(name):
        return f"F02{'ap'[name[3] == 'a']}{name[4:]}" if name[:4] in ("F02a", "F02p") else name

    names = np.array([swap(name) for name in embryos[3].cells.given_name], object)
    mutant = replace(embryos[3], cells=replace(embryos[3].cells, given_name=names, name=names))
    embryodb.pool(store(atlas, {"a": embryos[0], "b": embryos[1], "mutant": mutant}), compare="mutant")
    query = """SELECT own.given_name, theirs.name FROM matches m JOIN cells own USING (specimen, cell)
        JOIN cells theirs ON (theirs.specimen, theirs.cell) = (target, target_cell)
        WHERE m.specimen = 'mutant' AND rank = 1"""
    matched = rows(atlas, query)
    assert ("F02a", "F02a") in matched
    assert all(given == found for given, found in matched)
    listed = rows(atlas, "SELECT given_name, canonical_name FROM name_conflicts")
    assert {("F02a", "F02p"), ("F02p", "F02a")} <= set(listed)
    assert all(swap(given) == seems for given, seems in listed)


def test_an_embryo_that_is_normal_only_at_first_is_compared_and_a_scrambled_one_is_not(embryos):
    one, rng = embryos[3], np.random.default_rng(0)
    stray = rng.normal(0, 0.5 * one.position.std(), (len(one.cells), 3))
    late = replace(one, position=one.position + (stray * (one.cells.generation > 1)[:, None])[one.cell])
    scrambled = replace(one, position=one.position + 2 * stray[one.cell])
    mutants = {"late": disguise(late).lineage, "scrambled": disguise(scrambled).lineage}
    pooled = pool_live({"a": embryos[0], "b": embryos[1]} | mutants, compare=list(mutants))
    assert (list(pooled.compared), list(pooled.refused)) == (["late"], ["scrambled"])


def test_real_worms_with_phenotypes(data):
    paths = sorted((data / "lineage" / "celegans_epic").glob("CD*pha*.csv.gz"))
    wild, one = [between(real(path), 4, 200) for path in paths[:3]], real(paths[5])
    end = between(one, 4, 190).frames[-1]
    mutants = {name: retimed(one, name, factor) for name, factor in (("E", 0.5), ("MS", 2))}
    mutants = {name: part(mutant, mutant.frame <= end) for name, mutant in mutants.items()}
    assert clone_of(mutants["E"], "E").sum() > 2 * clone_of(wild[0], "E").sum()
    lit1 = data / "lineage" / "celegans_murray" / "CD20140203_sys-1_lit-1i_L1.csv"
    mutants["lit-1"] = between(real(lit1, (0.087, 0.087, 0.5)), 4, 190)
    for name, found in scores(wild, mutants).items():
        assert found[:, 0].mean() > 0.95, name
        assert not found[:, 1].any(), name
        assert found[:, 2].mean() == pytest.approx(found[:, 0].mean(), abs=0.1), name
