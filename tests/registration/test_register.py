"""The `register` command, on simulated embryos and on real ones."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import embryodb
from embryodb.cli import main
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.registration.labelling import common_labels
from embryodb.simulate import disguise, fix, make_individual, make_species
from testbed.pooling_trials import between, real, store
from testbed.registration_trials import cloud, partial_stack, registered, still, sure, with_contacts

SPECIES = make_species(2, cells=130)


def embryo(seed, **options):
    return make_individual(SPECIES, seed, **options)


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    lineages = {f"live {seed}": embryo(seed).lineage for seed in range(3)}
    atlas = store(
        tmp_path_factory.mktemp("register") / "a.atlas", lineages, start_time=dict.fromkeys(lineages, 0.0)
    )
    embryodb.pool(atlas)
    return atlas


@pytest.fixture
def atlas(pooled, tmp_path):
    return shutil.copytree(pooled, tmp_path / "a.atlas")


def rows(atlas, query):
    return embryodb.open(atlas).sql(query)


@pytest.mark.parametrize("to", ["canonical", "live 0"])
def test_finds_the_stage_and_the_cells(atlas, to):
    hidden = [fix(embryo(5), time, 1, missing=0.1, spurious=0.05, squash=0.2) for time in (45, 90)]
    scored = registered(atlas, hidden, to)
    for one, time in zip(scored, (45, 90), strict=True):
        assert one.share > 0.9 and not one.outcome.mirrored
        assert abs(one.outcome.target_time - time) <= 20
    given, right = sure(scored)
    assert given > 0.6 and right >= 0.97
    clashes = """WITH best AS (SELECT m.*, c.subtree_end FROM matches m JOIN cells c
        ON c.specimen = m.target AND c.cell = m.target_cell WHERE rank = 1 AND m.specimen LIKE 'still%')
        FROM best a JOIN best b ON a.specimen = b.specimen AND a.cell <> b.cell
        AND b.target_cell >= a.target_cell AND b.target_cell < a.subtree_end"""
    assert rows(atlas, clashes).empty
    names = rows(
        atlas,
        "SELECT count(name) AS guessed, count(given_name) AS given FROM cells WHERE specimen = 'still 1'",
    )
    assert names.guessed[0] > 0.8 * len(hidden[1].source) and names.given[0] == 0


def test_results_repeat_and_transforms_apply(atlas):
    hidden = fix(embryo(6), 70, 2)
    registered(atlas, [hidden], "live 0")
    query = """SELECT x, y, z, probability FROM matches m JOIN nuclei n ON n.specimen = m.target
        AND n.cell = m.target_cell AND n.frame = m.target_frame WHERE m.specimen = 'still 0' AND rank = 1"""
    first = rows(atlas, f"{query} ORDER BY m.cell")
    outcome = embryodb.register(atlas, to="live 0").outcomes["still 0"]
    assert first.equals(rows(atlas, f"{query} ORDER BY m.cell"))
    points = hidden.lineage.position
    moved = embryodb.transform_points(atlas, "still 0", points, to="live 0")
    apart = np.linalg.norm(moved[:, None] - first[["x", "y", "z"]].to_numpy(), axis=2).min(axis=0)
    assert np.median(apart) == pytest.approx(outcome.residual, rel=0.1)
    back = embryodb.transform_points(atlas, "still 0", moved, to="live 0", inverse=True)
    assert np.allclose(back, points, atol=1e-4)
    with pytest.raises(EmbryoDBError, match="not registered"):
        embryodb.transform_points(atlas, "still 0", points, to="canonical")
    with pytest.raises(EmbryoDBError, match="Give one of the frames"):
        embryodb.transform_points(atlas, "live 0", points, to="canonical")


def test_the_target_is_the_only_canonical_embryo_by_default(atlas, tmp_path):
    done = embryodb.register(store(atlas, {"still": fix(embryo(6), 45, 2)}))
    assert done.target == "canonical" and "target_time" in str(done) and "residual (µm)" in str(done)
    other = store(
        tmp_path / "b.atlas", {"one": cloud(POINTS), "two": replace(cloud(2 * POINTS), space="unknown")}
    )
    with pytest.raises(EmbryoDBError, match="--to: one of one"):
        embryodb.register(other, "one")
    report = str(embryodb.register(other, "one", to="two"))
    assert "target_time" not in report and "residual (voxels)" in report


def test_a_mirror_image_is_reported(atlas, capsys):
    (found,) = registered(atlas, [fix(embryo(7), 70, 3, mirror=True)], "live 0")
    assert found.outcome.mirrored and found.share > 0.9
    main(["register", str(atlas), "still 0", "--to", "live 0", "--transform", "similarity"])
    assert "mirror image fits better" in capsys.readouterr().out
    embryodb.register(atlas, "still 0", to="live 0", mirror="no")
    assert not rows(atlas, "FROM registrations WHERE specimen = 'still 0'").mirrored[0]


def test_what_does_not_fit_fails_and_leaves_nothing(atlas):
    noise = disguise(cloud(np.random.default_rng(0).uniform(size=(90, 3))))
    stranger = fix(make_individual(make_species(9, cells=130), 0), 90, 0)
    for one in registered(atlas, [noise, stranger], "canonical"):
        assert one.outcome.status == "failed" and "unrelated" in one.outcome.note
    for table in ("matches", "transforms", "cell_names"):
        assert rows(atlas, f"FROM {table} WHERE specimen LIKE 'still%'").empty


def test_a_dozen_random_points_fit_nothing(tmp_path):
    rng = np.random.default_rng(0)
    target, *others = (cloud(rng.uniform(size=(12, 3))) for _ in range(7))
    scored = registered(store(tmp_path / "a.atlas", {"few": target}), map(disguise, [target, *others]), "few")
    assert [one.outcome.status for one in scored] == ["ok"] + ["failed"] * 6


@pytest.mark.parametrize(
    ("movie", "time", "word"), [({"end": 0.5}, 105, "older"), ({"start": 0.8}, 15, "younger")]
)
def test_a_specimen_outside_the_movie_is_reported(tmp_path, movie, time, word):
    atlas = store(tmp_path / "a.atlas", {"short": embryo(0, **movie).lineage})
    (found,) = registered(atlas, [fix(embryo(5), time, 0)], "short")
    assert found.outcome.status == "failed" and word in found.outcome.note


def test_a_declared_stage_is_only_a_prior(atlas):
    (found,) = registered(atlas, [fix(embryo(5), 90, 0)], "live 0", stage=20.0)
    assert found.share > 0.9 and "declared stage" in found.outcome.note


def test_a_declared_stage_past_the_movie_is_reported(atlas):
    (found,) = registered(atlas, [fix(embryo(5), SPECIES.duration, 0)], "live 0", stage=400.0)
    assert found.outcome.status == "failed" and "older" in found.outcome.note


def test_a_declared_stage_decides_between_equal_frames(tmp_path):
    points = np.random.default_rng(0).normal(size=(40, 3))
    frames = {"frame": np.repeat(np.arange(30), 40), "frame_times": {n: 10.0 * n for n in range(30)}}
    parent = np.arange(-40, 29 * 40).clip(-1)
    resting = build_lineage(position=np.tile(points, (30, 1)), parent=parent, **frames)
    atlas = store(tmp_path / "a.atlas", {"resting": resting}, start_time={"resting": 0.0})
    assert registered(atlas, [disguise(cloud(points))], "resting", stage=210.0)[0].outcome.target_time == 210


def test_symmetry_lowers_probabilities_until_landmarks_break_it(tmp_path):
    rng = np.random.default_rng(0)
    half = rng.uniform(-1, 1, (30, 3)) * [3, 2, 1.5]
    points = np.r_[half, half * [-1, -1, 1]]
    names = [f"c{number}" for number in range(60)]
    atlas = store(tmp_path / "a.atlas", {"target": cloud(points, names=names)})
    hidden = disguise(cloud(points + rng.normal(0, 0.03, points.shape), names=names))
    (found,) = registered(atlas, [hidden], "target")
    assert found.probability.max() < 0.7 and "Another pose" in found.outcome.note
    file = tmp_path / "landmarks.csv"
    lines = (f"{hidden.lineage.nucleus[row]};{hidden.true_name[row].upper()}" for row in range(3))
    file.write_text("\n".join(["ID;Cell", *lines]))
    (found,) = registered(atlas, [hidden], "target", landmarks=file)
    assert found.share > 0.9 and np.median(found.probability) > 0.9
    file.unlink()
    (found,) = registered(atlas, [hidden], "target", seed=1)
    assert np.median(found.probability) > 0.9, "The landmarks are remembered."
    assert "Another pose" in embryodb.register(atlas, to="target", landmarks="").outcomes["still 0"].note
    file.write_text(f"id,cell\n{hidden.lineage.nucleus[0]},nobody\n")
    with pytest.raises(EmbryoDBError, match=r"landmarks.csv, line 2.*nobody"):
        embryodb.register(atlas, "still 0", to="target", landmarks=file)


def test_a_spiralian_is_never_surely_wrong(tmp_path):
    species = make_species(0, cells=130, spiralian=True)
    atlas = store(tmp_path / "a.atlas", {"live": make_individual(species, 0).lineage})
    scored = registered(atlas, [fix(make_individual(species, 4), 90, 4, missing=0.1)], "live")
    assert scored[0].share > 0.9 and sure(scored)[1] >= 0.97


def test_contacts_sharpen_a_noisy_match(tmp_path):
    rng = np.random.default_rng(0)
    target = with_contacts(cloud(rng.uniform(size=(120, 3)) * [6, 4, 3], names=list(map(str, range(120)))))
    atlas = store(tmp_path / "a.atlas", {"target": target})
    noisy = replace(target, position=target.position + rng.normal(0, 0.2, (120, 3)))
    alone, helped = registered(atlas, [disguise(replace(noisy, contacts=None)), disguise(noisy)], "target")
    assert helped.share > alone.share + 0.03


POINTS = np.random.default_rng(0).normal(size=(30, 3))


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (POINTS[:5], "too few nuclei: 5"),
        (np.r_[POINTS, POINTS[3:4]], "duplicate points: nuclei 3 and 30"),
        (np.c_[POINTS[:, :2], POINTS[:, :2].sum(axis=1)], "coplanar"),
    ],
)
def test_degenerate_clouds_are_refused(tmp_path, points, message):
    atlas = store(tmp_path / "a.atlas", {"bad": cloud(points), "good": cloud(POINTS)})
    for moving, to in (("bad", "good"), ("good", "bad")):
        with pytest.raises(EmbryoDBError, match=f"bad has {message}"):
            embryodb.register(atlas, moving, to=to)
    assert rows(atlas, "FROM registrations").empty


@pytest.mark.parametrize(
    ("specimens", "options", "message"),
    [
        (["live 1"], {"to": "live 0"}, "is a movie"),
        (["live 1"], {"to": "canonical"}, "was pooled into"),
        (["live 0"], {"to": "live 0"}, "target itself"),
        ([], {"to": "live 0"}, "no fixed specimen"),
        (["live 1"], {"to": "live 0", "method": "best"}, "--method cannot be 'best'"),
    ],
)
def test_mistakes_are_named(pooled, specimens, options, message):
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.register(pooled, *specimens, **options)


@pytest.mark.parametrize("options", [{"method": "dgmc"}, {"model": "weights"}])
def test_a_model_goes_with_the_learned_methods_alone(tmp_path, options):
    atlas = store(tmp_path / "a.atlas", {"one": cloud(POINTS), "two": cloud(2 * POINTS)})
    with pytest.raises(EmbryoDBError, match="only they, take --model"):
        embryodb.register(atlas, "one", to="two", **options)


def test_choices_are_remembered_and_nothing_is_done_twice(tmp_path):
    atlas = store(
        tmp_path / "a.atlas", {"one": cloud(-POINTS), "two": cloud(POINTS), "three": cloud(-2 * POINTS)}
    )
    first = embryodb.register(atlas, ["one"], to="two", mirror="yes", transform="affine")
    runs = len(rows(atlas, "FROM runs"))
    again = embryodb.register(atlas, "one", to="two")
    assert again.unchanged == ("one",) and again.outcomes == first.outcomes
    assert len(rows(atlas, "FROM runs")) == runs
    both = embryodb.register(atlas, to="two", seed=1)
    assert not both.unchanged and list(both.table.specimen) == ["one", "three"]
    assert both.outcomes["one"].note == "It was mirrored." and "fits better" in both.outcomes["three"].note
    assert rows(atlas, "SELECT specimen FROM transforms WHERE spline IS NULL").specimen.tolist() == ["one"]
    assert "fits better" in embryodb.register(atlas, "one", to="two", mirror="auto").outcomes["one"].note


@pytest.mark.parametrize(("share", "direction"), [(0.2, [0, 0, 1]), (0.4, [1, -1, 0.5])])
def test_a_stack_that_does_not_reach_through_the_embryo(atlas, share, direction):
    whole = embryo(5).lineage
    (found,) = registered(atlas, [partial_stack(still(whole, 120, 0), whole, share, direction)], "canonical")
    assert found.share > 0.9 and sure([found])[1] >= 0.97
    assert int(re.search(r"partial stack: about (\d+)%", found.outcome.note)[1]) == pytest.approx(
        100 * share, abs=8
    )


def test_a_long_noisy_animal_is_not_taken_for_a_part_of_itself(tmp_path):
    rng = np.random.default_rng(0)
    points, names = rng.uniform(size=(200, 3)) * [40, 2.5, 2], list(map(str, range(200)))
    atlas = store(tmp_path / "a.atlas", {"target": cloud(points, names=names)})
    (found,) = registered(
        atlas, [disguise(cloud(points + rng.normal(0, 0.2, (200, 3)), names=names))], "target"
    )
    assert found.share > 0.75 and "partial" not in (found.outcome.note or "")


def test_a_published_method_gets_probabilities_and_a_handedness(atlas):
    (found,) = registered(atlas, [fix(embryo(7), 90, 3, mirror=True)], "live 0", method="shape-context")
    assert found.outcome.mirrored and found.share > 0.6 and sure([found])[1] >= 0.97


def test_unnamed_clouds_get_common_labels():
    hidden = [fix(embryo(seed), 60, seed) for seed in range(4)]
    noise = np.random.default_rng(0).uniform(size=(len(hidden[0].source), 3))
    *found, stranger = common_labels([*(one.lineage.position for one in hidden), noise])
    assert (stranger.label == -1).all()
    first = dict(zip(hidden[0].true_name, found[0].label, strict=True))
    for one, labelled in zip(hidden[1:], found[1:], strict=True):
        pairs = zip(one.true_name, labelled.label, strict=True)
        assert np.mean([first[name] == label >= 0 for name, label in pairs if name and name in first]) > 0.9


def test_real_embryos_of_another_lab(data, tmp_path):
    paths = sorted((data / "lineage" / "celegans_epic").glob("*.gz"))[2:22:5]
    atlas = store(tmp_path / "a.atlas", {path.name: between(real(path), 50, 200) for path in paths})
    embryodb.pool(atlas)
    other = real(min((data / "lineage" / "celegans_du_bao").iterdir()), (0.254, 0.254, 1))
    scored = registered(atlas, [still(other, count, 0) for count in (100, 180)], "canonical")
    assert min(one.share for one in scored) > 0.85 and sure(scored)[1] >= 0.97
