"""`pool` of fixed specimens."""

from dataclasses import replace

import numpy as np
import pytest

import embryodb
from embryodb.pooling.fixed import pool_fixed
from embryodb.simulate import disguise, make_individual
from testbed.pooling_trials import landings, pair_score, part, store
from tests.toys import assert_valid, rows


@pytest.fixture(scope="module")
def clouds(species):
    made = [make_individual(species, seed, time_jitter=0).lineage for seed in range(6)]
    return [part(one, one.frame == one.frames[-1]) for one in made]


def named(lineage, names):
    return replace(lineage, cells=replace(lineage.cells, given_name=names, name=names))


def test_named_specimens_make_one_frame(atlas, clouds):
    lacked = clouds[0].cells.name[0]
    own = [part(one, one.cells.name[one.cell] != lacked) for one in clouds[:2]] + clouds[2:]
    own[3] = named(own[3], np.array([name.upper() for name in own[3].cells.name], object))
    own = {
        f"s{i}": disguise(one, i, keep_names=True, mirror=i == 4, scale=0.9 + i / 25)
        for i, one in enumerate(own)
    }
    report = embryodb.pool(store(atlas, own, stage=dict.fromkeys(own, 960)), *own)
    assert (report.frames, report.cells, report.mirrored, report.name_conflicts) == (
        1,
        len(clouds[0]),
        ["s4"],
        0,
    )
    assert rows(atlas, "SELECT name, n_embryos FROM canonical_cells WHERE presence < 1") == [(lacked, 4)]
    assert rows(atlas, "SELECT kind, stage FROM specimens WHERE specimen = 'canonical'") == [
        ("canonical", 960)
    ]
    spread = rows(atlas, "SELECT var_pop(x) + var_pop(y) + var_pop(z) FROM canonical_positions")[0][0]
    assert spread == pytest.approx(np.mean([one.position.var(axis=0).sum() for one in clouds]), rel=0.03)
    assert rows(atlas, "SELECT count(*), count(position_variance) FROM stereotypy('canonical')") == [
        (2 * report.cells,) * 2
    ]
    assert rows(atlas, "SELECT name FROM deviations('s0') WHERE status <> 'present'") == [(lacked,)]
    assert_valid(atlas)


def test_swapped_names_are_listed_and_scrambled_ones_left_out(atlas, clouds):
    names, x = clouds[0].cells.name.copy(), clouds[0].position[:, 0]
    ends = [x.argmin(), x.argmax()]
    names[ends] = names[ends[::-1]]
    own = {f"s{index}": one for index, one in enumerate([named(clouds[0], names), *clouds[1:5]])}
    own["scrambled"] = named(clouds[5], np.random.default_rng(0).permutation(names))
    report = embryodb.pool(store(atlas, own), *own)
    assert list(report.refused) == ["scrambled"]
    listed = rows(atlas, "SELECT specimen, given_name, canonical_name FROM name_conflicts")
    assert sorted(listed) == sorted([("s0", *names[ends]), ("s0", *names[ends[::-1]])])
    straight = pool_fixed({f"s{index}": one for index, one in enumerate(clouds[:5])}).lineage
    assert embryodb.open(atlas).lineage("canonical").position == pytest.approx(straight.position, abs=0.2)


@pytest.mark.parametrize("with_names", [0, 1, 3])
def test_unnamed_specimens_pool_by_shape(atlas, clouds, with_names):
    own = {
        f"s{seed}": disguise(one, seed, keep_names=seed < with_names) for seed, one in enumerate(clouds[:4])
    }
    embryodb.pool(store(atlas, own), *own)
    assert pair_score(landings(atlas, own)) > 0.95
    spread = {name for (name,) in rows(atlas, "SELECT name FROM cells WHERE specimen = 's3'")}
    assert (len(spread & set(clouds[0].cells.name)) > 80) == bool(with_names)


def test_options_about_time_are_refused(atlas, clouds):
    with pytest.raises(embryodb.EmbryoDBError, match="have no clock"):
        embryodb.pool(store(atlas, {"a": clouds[0], "b": clouds[1]}), "a", "b", time="count")
