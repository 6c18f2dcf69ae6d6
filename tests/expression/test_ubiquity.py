"""Stains that could be background or signal, and what settles them."""

import numpy as np
import pytest
import tifffile

import embryodb
from embryodb.cli import main
from embryodb.simulate.images import render
from testbed import expression_cases as cases

MOVIE = cases.binary_tree(20, 4, 5, minutes=60)
SOME = MOVIE.cells.root[MOVIE.cell] // 15 < 6
NONE, ALL = np.zeros(len(MOVIE), bool), np.ones(len(MOVIE), bool)


def atlas_of(folder, stains, background=100):
    """`stains` maps names to states and a frame. All are of gene g, with the same brightness."""
    random, made = np.random.default_rng(0), {}
    for name, (on, frame) in stains.items():
        rows = MOVIE.rows_at(frame)
        values = random.normal(background + 900 * on[rows] * random.lognormal(0, 0.15, len(rows)), 10)
        made[name] = "g", rows, values, rows
    cases.write_movie(folder, MOVIE)
    cases.write_stains(folder, MOVIE, made)
    return embryodb.open(folder)


def at_frame(atlas, frame):
    return atlas.sql("FROM expression_states WHERE frame = ? ORDER BY cell", [frame])


@pytest.mark.parametrize("on", [NONE, ALL])
@pytest.mark.parametrize("replicates", [1, 3])
def test_even_stains_stay_ambiguous_however_many(tmp_path, on, replicates):
    atlas = atlas_of(tmp_path, {f"s{number}": (on, 17) for number in range(replicates)})
    report = str(embryodb.express(atlas))
    assert "s0 (signal with a chance of 0.35)" in report
    assert "--control" in report
    found = at_frame(atlas, 17)
    assert found.probability.between(0.3, 0.4).all()
    assert not found.state.any()


@pytest.mark.parametrize("on", [NONE, ALL])
def test_a_control_settles_it(tmp_path, capsys, on):
    atlas_of(tmp_path, {"stain": (on, 17), "blank": (NONE, 17)})
    main(["express", str(tmp_path), "--control", "blank"])
    assert "could be" not in capsys.readouterr().out
    atlas = embryodb.open(tmp_path)
    assert at_frame(atlas, 17).probability.tolist() == pytest.approx(on[MOVIE.frame == 17] * 1.0, abs=0.03)
    assert atlas.sql("FROM replicate_agreement").specimen.tolist() == ["stain"]
    assert embryodb.express(atlas).genes[0].controls == ["blank"]
    assert atlas.sql("FROM replicate_agreement").specimen.tolist() == ["stain"]
    embryodb.remove(atlas, "blank")
    assert at_frame(atlas, 17).empty


@pytest.mark.parametrize("background", [0, 100])
@pytest.mark.parametrize(("on", "origin"), [(NONE, "new"), (ALL, "inherited")])
def test_the_genes_other_stains_settle_it(tmp_path, on, origin, background):
    stains = {"early": (on, 6)} | {f"late{number}": (SOME, 17) for number in range(3)}
    atlas = atlas_of(tmp_path, stains, background)
    embryodb.express(atlas)
    found = atlas.sql("FROM expression_origin('movie', 'g', '6h', '17h')")
    assert found.origin.tolist() == [origin] * 48
    assert found.probability.min() > 0.8


def test_a_replicate_with_a_few_dark_nuclei_settles_it(tmp_path):
    atlas = atlas_of(tmp_path, {"even": (ALL, 17), "nearly": (MOVIE.cell % 25 > 0, 17)})
    embryodb.express(atlas)
    assert set(atlas.sql("FROM replicate_agreement").status) == {"confirmed"}
    assert at_frame(atlas, 17).probability.median() > 0.9


def test_a_control_must_fit(tmp_path):
    atlas = atlas_of(tmp_path, {"stain": (SOME, 17)})
    cases.write_movie(tmp_path, MOVIE, name="bare")
    for options, message in (
        ({"on": "movie", "control": "bare"}, "bare has no values for g"),
        ({"on": "movie", "control": "movie"}, "is the target"),
        ({"on": "movie", "control": "blanc"}, "no specimen 'blanc'"),
        ({}, "--on: .* movie, bare"),
    ):
        with pytest.raises(embryodb.EmbryoDBError, match=message):
            embryodb.express(atlas, **options)


@pytest.mark.parametrize("cytoplasmic", [False, True])
def test_the_level_between_nuclei_settles_it(tmp_path, cytoplasmic):
    stack = render(MOVIE, frame=6, genes={"all": ALL * 1.5, "none": NONE * 1.0}, cytoplasmic=cytoplasmic)
    metadata = {"axes": "CZYX", "Channel": {"Name": list(stack.channels)}}
    tifffile.imwrite(tmp_path / "s.ome.tif", stack.pixels, photometric="minisblack", metadata=metadata)
    tifffile.imwrite(tmp_path / "masks.tif", stack.nuclei, photometric="minisblack")
    options = {"gene": ["all", "none"], "labels": tmp_path / "masks.tif", "voxel_size": stack.voxel_size}
    embryodb.import_(tmp_path / "a", tmp_path / "s.ome.tif", fixed=True, **options)
    found = embryodb.open(tmp_path / "a").sql("FROM expression_scores").groupby("gene").score
    assert found.min()["all"] > 0.5
    assert found.max()["none"] < 0.15
