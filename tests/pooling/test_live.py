"""`pool` of live embryos, through the atlas."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial import KDTree

import embryodb
from embryodb.cli import main
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts
from embryodb.pooling.live import pool_live
from embryodb.simulate import disguise, make_individual, make_species
from testbed.pooling_trials import (
    NOISY,
    between,
    disguised,
    landings,
    pair_score,
    part,
    pooled_score,
    real,
    store,
)
from tests.toys import assert_valid, rows, toy


def numbered(lineages):
    return {f"e{index}": lineage for index, lineage in enumerate(lineages)}


def canonical(atlas, column):
    return dict(rows(atlas, f"SELECT name, {column} FROM canonical_cells"))


def clone(lineage, name):
    """Which rows descend from a named cell."""
    cell = lineage.cells.given_name.tolist().index(name)
    return (lineage.cell >= cell) & (lineage.cell < lineage.cells.subtree_end[cell])


def renamed(lineage, rename):
    names = np.array([rename(name) for name in lineage.cells.given_name], object)
    return replace(lineage, cells=replace(lineage.cells, given_name=names, name=names))


def test_any_pose_speed_frame_rate_and_stage(atlas, species):
    movies = [(3, 1, 0, 0.55), (5, 1.3, 0.2, 0.8), (2, 0.8, 0.5, 1), (6, 1, 0, 1), (4, 1.1, 0.3, 1)]
    made = [
        make_individual(species, seed, frame_minutes=step, speed=speed, start=start, end=end)
        for seed, (step, speed, start, end) in enumerate(movies)
    ]
    embryos = disguised([one.lineage for one in made], turn=120, drift=2)
    assert pooled_score(atlas, embryos) > 0.99
    assert_valid(atlas)
    assert set(canonical(atlas, "presence").values()) == {1}  # a movie's end is no evidence of absence

    # Stored warps and transforms bring all embryos to one clock and place.
    target, stages = embryodb.open(atlas).lineage("canonical"), []
    for (name, embryo), one in zip(embryos.items(), made, strict=True):
        knots = np.array(rows(atlas, "SELECT time, target_time FROM time_warps WHERE specimen = ?", name))
        time = np.interp(embryo.lineage.time, *knots.T)
        stages.append(np.column_stack([time, one.stage[embryo.source]]))
        query = "SELECT matrix FROM transforms WHERE specimen = ? ORDER BY frame"
        matrices = np.array(rows(atlas, query, name)).reshape(-1, 4, 4)
        linear = matrices[:, :3, :3] / np.cbrt(np.linalg.det(matrices))[:, None, None]
        assert linear @ linear.mT == pytest.approx(np.broadcast_to(np.eye(3), linear.shape), abs=1e-6)
        assert (np.linalg.det(matrices) > 0).all()
        for frame in embryo.lineage.frames[[0, -1]]:
            own = embryo.lineage.rows_at(frame)
            placed = embryo.lineage.position[own] @ matrices[frame, :3, :3].T + matrices[frame, :3, 3]
            there = target.position[target.rows_at(np.abs(target.times - time[own[0]]).argmin())]
            assert np.median(KDTree(there).query(placed)[0]) < 0.15 * species.radius
    time, stage = np.concatenate(stages).T
    assert np.std(stage - np.polyval(np.polyfit(time, stage, 2), time)) < 3


def test_no_embryo_need_span_all_stages(species):
    spans = [(0, 0.55), (0.25, 0.8), (0.6, 1), (0.6, 1)]
    made = [
        make_individual(species, seed, start=start, end=end).lineage
        for seed, (start, end) in enumerate(spans)
    ]
    pooled = pool_live({name: one.lineage for name, one in disguised(made).items()})
    assert not pooled.refused
    assert np.count_nonzero(pooled.lineage.cells.parent < 0) == 16
    assert len(pooled.lineage.cells) == pytest.approx(len(species.name), abs=12)


def test_tracking_errors_are_repaired_and_make_no_cells(atlas, species):
    made = [make_individual(species, seed, frame_minutes=2).lineage for seed in range(6)]
    assert pooled_score(atlas, disguised(made, **NOISY)) > 0.97
    assert len(canonical(atlas, "presence")) == len(pool_live(numbered(made)).lineage.cells)


def test_one_embryo_is_its_own_canonical_one(atlas, embryos):
    embryodb.pool(store(atlas, {"a": embryos[0]}))
    query = "SELECT name, first_frame, last_frame, generation FROM cells WHERE specimen = ? ORDER BY name"
    assert rows(atlas, query, "canonical") == rows(atlas, query, "a")
    query = (
        "SELECT stddev(x) ** 2 + stddev(y) ** 2 + stddev(z) ** 2, max(time) FROM nuclei WHERE specimen = ?"
    )
    assert rows(atlas, query, "canonical")[0] == pytest.approx(rows(atlas, query, "a")[0], rel=3e-3)
    assert rows(atlas, "SELECT count(cov_xx), max(n_embryos) FROM canonical_positions") == [(0, 1)]


def test_tiny_flat_embryos_pool_by_name(atlas):
    report = embryodb.pool(store(atlas, {"a": toy(), "b": disguise(toy(), keep_names=True)}))
    assert canonical(atlas, "n_embryos") == dict.fromkeys(toy().cells.name, 2)
    assert (report.mirrored, report.name_conflicts) == ([], 0)
    assert_valid(atlas)


def test_mean_and_covariance_are_those_of_the_embryos(species):
    base, rng = make_individual(species, place_jitter=0).lineage, np.random.default_rng(0)
    made = [
        replace(base, position=base.position + rng.normal(0, 1.5, (len(base.cells), 3))[base.cell])
        for _ in range(12)
    ]
    pooled = pool_live({name: one.lineage for name, one in disguised(made).items()})
    size = np.mean(np.random.default_rng(0).uniform(0.8, 1.2, 12))
    assert np.mean(pooled.covariance, axis=0) == pytest.approx(np.eye(3) * (1.5 * size) ** 2, abs=0.25)
    spreads = [one.position[one.rows_at(one.frames[-1])].var(axis=0).sum() for one in (pooled.lineage, base)]
    assert spreads[0] == pytest.approx(spreads[1] * size**2, rel=0.02)


def test_order_and_names_of_specimens_do_not_matter(embryos):
    own = [one.lineage for one in disguised(embryos[:4], cut=0.003).values()]
    forward, backward = (pool_live(numbered(order)).lineage for order in (own, own[::-1]))
    assert forward.cells.name.tolist() == backward.cells.name.tolist()
    assert forward.position == pytest.approx(backward.position)


def test_adding_an_embryo_keeps_names_and_gives_what_a_fresh_pool_does(atlas, embryos):
    own = disguised(embryos[:4])
    last = dict([own.popitem()])
    embryodb.pool(store(atlas, own))
    query = "SELECT specimen, cell, name FROM cells WHERE specimen = 'e0' ORDER BY ALL"
    before = rows(atlas, query)
    embryodb.pool(store(atlas, last))
    assert {row for row in before if row[2]} <= set(rows(atlas, query))
    assert pair_score(landings(atlas, own | last)) == 1
    fresh = store(atlas.with_name("fresh"), last | own)
    embryodb.pool(fresh, "e3", "e1", "e2", "e0")
    for table in ("nuclei", "matches", "canonical_cells"):
        query = f"SELECT COLUMNS(lambda c: c NOT IN ('name', 'source_id')) FROM {table} ORDER BY ALL"
        assert rows(atlas, query) == rows(fresh, query)

    embryodb.pool(atlas, "e0", "e1")
    assert rows(atlas, "SELECT DISTINCT specimen FROM matches ORDER BY ALL") == [("e0",), ("e1",)]


@pytest.mark.parametrize("lacking", [2, 4])
@pytest.mark.parametrize("tops", [["F03"], ["F03a"], ["F03aa", "F03ap"]])
def test_a_cell_that_some_embryos_lack_has_its_true_presence(embryos, tops, lacking):
    cut = [part(one, ~np.any([clone(one, top) for top in tops], axis=0)) for one in embryos[:lacking]]
    own = [
        disguise(one, seed, keep_names=seed == 5).lineage for seed, one in enumerate(cut + embryos[lacking:])
    ]
    pooled = pool_live(numbered(own))
    have = sum(member.has * 1 for member in pooled.members.values())
    could = sum((member.has | member.could_show) * 1 for member in pooled.members.values())
    found = {name: (a, b) for name, a, b in zip(pooled.lineage.cells.name, have, could, strict=True)}
    assert all(found[top] == (6 - lacking, 6) for top in tops)
    assert all(a == b for name, (a, b) in found.items() if not name.startswith(tuple(tops)))


def test_a_division_that_some_embryos_skip_gives_both_daughters_less_presence(embryos):
    def undivided(one):
        a, p = clone(one, "F03a"), clone(one, "F03p")
        position = one.position.copy()
        for frame in np.unique(one.frame[a]):
            here = one.frame == frame
            position[here & a] = (
                one.position[here & a].mean(axis=0) + one.position[here & p].mean(axis=0)
            ) / 2
        names = one.cells.given_name[one.cell].astype(str)
        return part(
            replace(one, position=position), ~p & ~(a & (np.char.find(np.char.add(names, "."), "p") >= 0))
        )

    short = [between(one, 16, 34) for one in embryos]
    own = [disguise(undivided(one), seed).lineage for seed, one in enumerate(short[:2])]
    pooled = pool_live(numbered(own + short[2:]))
    have = dict(
        zip(pooled.lineage.cells.name, sum(one.has * 1 for one in pooled.members.values()), strict=True)
    )
    assert (have["F03"], have["F03a"], have["F03p"]) == (6, 4, 4)


def test_a_lasting_false_branch_of_one_embryo_is_no_cell(embryos):
    one = embryos[0]
    copied = np.flatnonzero(one.cells.given_name[one.cell] == "F05a")[3:]
    forked = build_lineage(
        frame=np.r_[one.frame, one.frame[copied]],
        position=np.vstack([one.position, one.position[copied] + 8]),
        parent=np.r_[one.predecessor, copied[0] - 1, len(one) + np.arange(len(copied) - 1)],
    )
    pooled = pool_live(numbered([forked, *embryos[1:4]]))
    assert len(pooled.lineage.cells) == len(pool_live(numbered(embryos[:4])).lineage.cells)


def test_a_false_daughter_in_the_last_frame_is_no_cell():
    one = make_individual(make_species(0, cells=60, founders=16), frame_minutes=2).lineage
    last = one.rows_at(one.frames[-1])[::9]
    forked = build_lineage(
        frame=np.r_[one.frame, one.frame[last]],
        position=np.vstack([one.position, one.position[last] + 8]),
        parent=np.r_[one.predecessor, one.predecessor[last]],
    )
    assert len(pool_live(numbered([forked, one, one])).lineage.cells) == len(one.cells)


def test_strangers_are_reported_and_change_nothing(atlas, embryos, capsys):
    one, rng = embryos[3], np.random.default_rng(0)
    shuffled = one.position[one.cells.first_row]
    strangers = {
        "other": make_individual(
            make_species(5, cells=130, founders=16)
        ).lineage,  # the largest, so tried first
        "scrambled": replace(one, position=one.position + (rng.permutation(shuffled) - shuffled)[one.cell]),
    }
    store(atlas, numbered(embryos[:3]) | strangers)
    assert main(["pool", str(atlas)]) == 0
    assert capsys.readouterr().out.count("was left out") == 2
    assert rows(atlas, "SELECT specimen FROM registrations WHERE status = 'failed' ORDER BY 1") == [
        ("other",),
        ("scrambled",),
    ]
    assert rows(atlas, "FROM matches WHERE specimen IN ('other', 'scrambled')") == []
    alone = pool_live(numbered(embryos[:3])).lineage
    assert embryodb.open(atlas).lineage("canonical").position == pytest.approx(alone.position, abs=0.5)
    with pytest.raises(embryodb.EmbryoDBError, match="No two of"):
        embryodb.pool(atlas, "e0", "other")


@pytest.mark.parametrize(("flipped", "keep_names"), [(0, False), (0, True), (1, False), (2, False)])
def test_a_mirror_image_is_used_and_recorded(atlas, embryos, flipped, keep_names):
    own = numbered(
        disguise(one, i, mirror=i == flipped, keep_names=keep_names) for i, one in enumerate(embryos[:3])
    )
    report = embryodb.pool(store(atlas, own))
    assert f"e{flipped} was mirrored" in str(report)
    assert rows(atlas, "SELECT specimen FROM registrations WHERE mirrored") == [(f"e{flipped}",)]
    matrix = rows(atlas, "SELECT matrix FROM transforms WHERE specimen = ?", f"e{flipped}")[0][0]
    assert np.linalg.det(np.reshape(matrix, (4, 4))) < 0
    assert pair_score(landings(atlas, own)) == 1
    if flipped == 0:
        assert list(embryodb.pool(atlas, mirror=False).refused) == ["e0"]


def test_one_named_embryo_names_all(atlas, embryos):
    own = numbered(disguise(one, seed, keep_names=seed == 2) for seed, one in enumerate(embryos[:3]))
    embryodb.pool(store(atlas, own))
    names = np.array(rows(atlas, "SELECT name, given_name FROM cells WHERE specimen = 'e0' ORDER BY cell"))
    true = own["e0"].true_name[own["e0"].lineage.cells.first_row]
    shared = np.isin(true, embryos[2].cells.name)
    assert (names[shared, 0] == true[shared]).all()
    assert set(names[:, 1]) == {None}


def test_a_curated_founder_names_its_clone_everywhere(atlas, embryos, tmp_path):
    own = disguised(embryos[:3])
    embryodb.pool(store(atlas, own))
    nucleus = own["e1"].lineage.nucleus[own["e1"].true_name == "F07"][0]
    (tmp_path / "names.csv").write_text(f"source_id,name\n{nucleus},4d\n")
    embryodb.curate(atlas, "e1", names=tmp_path / "names.csv")
    embryodb.pool(atlas)
    cells = rows(atlas, "SELECT cell, name FROM descendants('e2', '4d')")
    true = own["e2"].true_name[own["e2"].lineage.cells.first_row]
    assert len(cells) > 2
    assert all(
        true[cell].startswith("F07") and name.count(".") == len(true[cell]) - 3 for cell, name in cells
    )


@pytest.mark.parametrize("whole_clones", [False, True])
def test_swapped_sisters_are_listed_and_bend_nothing(atlas, embryos, whole_clones):
    def swap(name):
        hit = name[:4] in ("F02a", "F02p") and (whole_clones or len(name) == 4)
        return f"F02{'ap'[name[3] == 'a']}{name[4:]}" if hit else name

    straight = pool_live(numbered(embryos[:3])).lineage
    for wrong in range(3):
        own = numbered(renamed(one, swap) if index == wrong else one for index, one in enumerate(embryos[:3]))
        assert pool_live(own).lineage.position == pytest.approx(straight.position, abs=0.05)
    report = embryodb.pool(store(atlas, own))
    listed = rows(atlas, "SELECT specimen, given_name, canonical_name FROM name_conflicts")
    assert {("e2", "F02a", "F02p"), ("e2", "F02p", "F02a")} <= set(listed)
    assert all(specimen == "e2" and swap(given) == true for specimen, given, true in listed)
    assert report.name_conflicts == len(listed)


def test_volumes_and_contacts_pass_to_canonical_cells(atlas, embryos):
    one = embryos[0]
    apart = np.column_stack([one.position, 1e4 * one.frame])
    touching = np.unique(np.sort(KDTree(apart).query(apart, 2)[1], axis=1), axis=0)
    rich = replace(
        one,
        contacts=Contacts(touching, np.full(len(touching), 10.0)),
        features={"cell_volume": pa.array(10 * one.volume)},
    )
    twice = disguise(replace(one, volume=None), scale=2, keep_names=True)
    embryodb.pool(store(atlas, {"rich": rich, "twice": twice}))
    query = "SELECT avg(volume), avg(cell_volume) FROM canonical_positions"
    assert rows(atlas, query)[0] == pytest.approx(one.volume.mean() * 1.5**3 * np.array([1, 10]), rel=0.01)
    query = """SELECT frame, list_sort([a.name, b.name]), area FROM contacts k
        JOIN cells a ON (a.specimen, a.cell) = (k.specimen, cell_a)
        JOIN cells b ON (b.specimen, b.cell) = (k.specimen, cell_b) WHERE k.specimen = ? ORDER BY ALL"""
    passed, given = rows(atlas, query, "canonical"), rows(atlas, query, "rich")
    assert [row[:2] for row in passed] == [row[:2] for row in given]
    assert passed[0][2] == pytest.approx(10 * 1.5**2, rel=0.01)


def test_real_worms_whose_movies_barely_overlap(data):
    paths = sorted((data / "lineage" / "celegans_epic").glob("CD*ceh-36*.csv.gz"))
    made = [
        between(real(path), *counts)
        for path, counts in zip(paths, [(45, 110), (85, 200), (170, 350)], strict=True)
    ]
    embryos = disguised(made)
    pooled = pool_live({name: one.lineage for name, one in embryos.items()})
    for member, original in zip((pooled.members[name] for name in embryos), made, strict=True):
        assert np.ptp(member.warp.target) == pytest.approx(len(original.frames), rel=0.25)


def test_a_mother_at_the_start_of_a_later_movie_does_not_pass_for_her_daughter(data):
    paths = sorted((data / "lineage" / "celegans_epic").glob("*.gz"))
    embryos = disguised([between(real(paths[28]), 50, 200), between(real(paths[0]), 170, 350)])
    lineage = pool_live({name: one.lineage for name, one in embryos.items()}).lineage
    late_roots = (lineage.cells.parent < 0) & (lineage.frame[lineage.cells.first_row] > 3)
    assert late_roots.sum() <= 5


def test_real_worms_without_names(atlas, data):
    paths = sorted((data / "lineage" / "celegans_epic").glob("CD*pha*.csv.gz"))[::2]
    embryos = disguised([between(real(path), 28, 350) for path in paths], cut=0.003)
    assert pooled_score(atlas, embryos) > 0.98
