import hashlib
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter

import embryodb
from embryodb import EmbryoDBError
from embryodb.cli import main
from embryodb.commands import run as running
from embryodb.commands.run import steps as checksums
from embryodb.formats.tables.nuclei import write_csv
from embryodb.simulate import fix, make_genes, make_individual, make_species
from tests.toys import assert_valid, files_of, rows

STUDY = """
[import]
temperature = 18

[[specimen]]
file = "live/*.csv"
Start-Time = "5h"

[[specimen]]
file = "stain1.csv"
fixed = true
gene = "gene1"
own = {slide = 7}

[[specimen]]
file = "stain2.csv"
fixed = true
genes = ["gene2"]
"""
IMPORTS = [f"import {name}" for name in ("e0", "e1", "e2", "stain1", "stain2")]
LATER = ["pool canonical", "register stain1", "register stain2", "express gene1", "express gene2"]
STATES = "SELECT gene, nucleus, state, round(probability, 4) FROM expression_states ORDER BY ALL"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, species = tmp_path_factory.mktemp("study"), make_species(1, cells=60, founders=12)
    genes = make_genes(species, 2, origins=3)
    (folder / "live").mkdir()
    for number in range(3):
        write_csv(
            make_individual(species, number, frame_minutes=10).lineage, folder / "live" / f"e{number}.csv"
        )
    for number in (1, 2):
        stain = fix(make_individual(species, 9, genes=genes), 0.9 * species.duration, number)
        write_csv(stain.lineage, folder / f"stain{number}.csv")
    (folder / "study.toml").write_text(STUDY)
    assert sorted(embryodb.run(folder / "study.toml", dry_run=True).done) == sorted(IMPORTS + LATER)
    assert not (folder / "study.atlas").exists()
    report = embryodb.run(folder / "study.toml")
    assert sorted(report.done) == sorted(IMPORTS + LATER) and not report.failed
    return folder


@pytest.fixture
def study(finished, tmp_path):
    """A finished study that has been moved, and whose files have new dates."""
    return shutil.copytree(finished, tmp_path / "moved [1]", copy_function=shutil.copy) / "study.toml"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def drop_last_row(path):
    path.write_text("\n".join(path.read_text().splitlines()[:-1]))


def test_a_finished_study_is_left_alone(study):
    before = files_of(study.parent)
    report = embryodb.run(study)
    assert (report.done, len(report.current)) == ({}, 10)
    assert files_of(study.parent) == before
    assert rows(
        study.with_suffix(".atlas"), "SELECT slide, temperature_c FROM specimens WHERE slide > 0"
    ) == [(7, 18)]


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        (
            lambda s: drop_last_row(s.parent / "stain1.csv"),
            ["import stain1", "register stain1", "express gene1"],
        ),
        (lambda s: edit(s, "slide = 7", "slide = 8"), ["annotate stain1"]),
        (lambda s: edit(s, "[import]", '[express]\nparameters = "fixed"\n[import]'), LATER[3:]),
        (lambda s: shutil.move(s.parent / "live" / "e2.csv", s.parent), LATER),
        (lambda s: edit(s, "[import]", '[pool]\nname = "canonical"\n[import]'), []),
        (lambda s: edit(s, '"live/*.csv"', '["live/e0.csv", "./**/e[12].csv"]'), []),
        (lambda s: edit(s, "own = {slide = 7}", ""), ["annotate stain1"]),
        (
            lambda s: edit(s, 'gene = "gene1"', 'gene = "gene1"\nname = "better"'),
            ["import better", "withdraw stain1", "register better", "express gene1"],
        ),
        (lambda s: edit(s, '"5h"', '"6h"'), [f"annotate e{number}" for number in range(3)] + LATER),
        (lambda s: embryodb.undo(s.with_suffix(".atlas")), LATER[4:]),
    ],
)
def test_only_what_a_change_affects_is_redone(study, change, redone):
    change(study)
    assert sorted(embryodb.run(study, dry_run=True).done) == sorted(redone)
    assert sorted(embryodb.run(study).done) == sorted(redone)
    assert embryodb.run(study).done == {}


def test_a_changed_control_redoes_its_gene(study):
    blank = shutil.copy(study.parent / "stain1.csv", study.parent / "blank.csv")
    entry = '[[specimen]]\nfile = "blank.csv"\nfixed = true\ngene = "gene1"\n[express]\ncontrol = "blank"'
    study.write_text(f"{STUDY}\n{entry}")
    assert not embryodb.run(study).failed
    assert rows(study.with_suffix(".atlas"), "FROM expression_sources WHERE source = 'blank'") == []
    drop_last_row(blank)
    assert sorted(embryodb.run(study).done) == ["express gene1", "import blank", "register blank"]


def test_a_choice_that_leaves_the_study_is_forgotten_and_one_made_by_hand_stays(study):
    def averaged():
        assert not embryodb.run(study).failed
        return [name for (name,) in rows(atlas, "SELECT specimen FROM members WHERE averaged ORDER BY 1")]

    atlas = study.with_suffix(".atlas")
    edit(study, "[import]", 'register = false\nexpress = false\n[pool]\ncompare = "e2"\n[import]')
    assert averaged() == ["e0", "e1"]
    edit(study, 'compare = "e2"', "")
    embryodb.annotate(atlas, "e0", role="compared")
    assert averaged() == ["e1", "e2"]


def test_a_file_of_many_specimens_is_one_step(tmp_path):
    def run(embryos):
        lines = [f"{name},{x},{x * x},0" for name in embryos for x in range(5)]
        (tmp_path / "many.csv").write_text("\n".join(["embryo,x,y,z", *lines]))
        return embryodb.run(tmp_path / "s.toml")

    (tmp_path / "s.toml").write_text(
        'register = false\n[[specimen]]\nfile = "many.csv"\nfixed = true\nsplit_by = "embryo"'
    )
    assert list(run("pqr").done) == ["import many"]
    assert (run("pqr").done, run("pqr").notes) == ({}, [])
    [note] = run("pq").notes
    assert f"not in the study: {embryodb.open(tmp_path / 's.atlas').specimens[2]}." in note


def test_curation_is_applied_before_the_stage_that_uses_it(study):
    (study.parent / "states.csv").write_text("cell,gene,state\nF01,gene1,on")
    edit(study, "[import]", '[[curate]]\nspecimen = "canonical"\nstates = "states.csv"\n[import]')
    assert list(embryodb.run(study).done) == ["curate canonical --states", "express gene1"]
    assert rows(study.with_suffix(".atlas"), "FROM expression_states WHERE evidence = 'curated'")


def test_annotations_axes_and_comparisons_are_steps(study):
    atlas = study.with_suffix(".atlas")
    (study.parent / "tissue.csv").write_text("cell,tissue\nF01,gut\nF02,skin")
    (study.parent / "axes.csv").write_text("cell,side\nF01,anterior\nF02,posterior\nF03,dorsal\nF04,ventral")
    sections = '[[curate]]\nspecimen = "canonical"\nannotations = "tissue.csv"\naxes = "axes.csv"\n'
    sections += '[[compare]]\nby = "strain"\ncontrol = "wt"\n'
    edit(study, "[import]", f"register = false\nexpress = false\n{sections}[import]")
    embryodb.annotate(atlas, "e0", "e1", set="strain=wt")
    embryodb.annotate(atlas, "e2", set="strain=mutant")
    report = embryodb.run(study)
    assert (len(report.done), report.failed) == (4, {}) and embryodb.run(study).done == {}
    assert rows(atlas, "SELECT specimen FROM members WHERE NOT averaged") == [("e2",)]
    drop_last_row(study.parent / "tissue.csv")
    embryodb.annotate(atlas, "e1", set="strain=mutant")
    assert list(embryodb.run(study).done) == [
        "pool canonical",
        "curate canonical --annotations",
        "compare strain",
    ]
    assert rows(atlas, "SELECT DISTINCT value FROM annotations") == [("gut",)]
    embryodb.rename(atlas, "e1", "z")
    assert rows(atlas, "SELECT list_sort(specimens), controls FROM comparisons") == [(["e2", "z"], ["e0"])]


def test_a_row_that_leaves_a_curated_file_goes_unless_others_were_given_by_hand(study):
    atlas, file = study.with_suffix(".atlas"), study.parent / "states.csv"
    edit(
        study,
        "[import]",
        'express = false\n[[curate]]\nspecimen = "canonical"\nstates = "states.csv"\n[import]',
    )

    def curated(*cells, by_hand=False):
        file.write_text("\n".join(["cell,gene,state", *(f"{cell},gene1,on" for cell in cells)]))
        embryodb.curate(atlas, "canonical", states=file) if by_hand else embryodb.run(study)
        return sorted(name for (name,) in rows(atlas, "SELECT cell_name FROM curated_states"))

    assert curated("F01", "F02") == ["F01", "F02"] and curated("F01") == ["F01"]
    curated("F03", by_hand=True)
    assert curated("F04") == ["F01", "F03", "F04"] and curated("F01") == ["F01", "F03", "F04"]


def test_a_stain_that_leaves_the_study_no_longer_counts_and_can_come_back(finished, study):
    atlas = study.with_suffix(".atlas")
    study.write_text(STUDY[: STUDY.rindex("[[specimen]]")])
    report = embryodb.run(study)
    assert list(report.done) == ["withdraw stain2"] and "not in the study: stain2" in str(report)
    assert rows(atlas, "SELECT DISTINCT gene FROM expression_states") == [("gene1",)]
    study.write_text(STUDY)
    assert list(embryodb.run(study).done) == ["register stain2", "express gene2"]
    assert rows(atlas, STATES) == rows(finished / "study.atlas", STATES)


def test_a_label_that_leaves_the_study_is_cleared_and_one_given_by_hand_stays(study):
    embryodb.annotate(atlas := study.with_suffix(".atlas"), "stain1", species="worm", set="by=hand")
    edit(study, "own = {slide = 7}", 'replicate = "r1"')
    edit(study, "[import]", "register = false\n[import]")
    drop_last_row(study.parent / "stain1.csv")
    embryodb.run(study)
    found = embryodb.open(atlas).sql("FROM specimens WHERE specimen = 'stain1'").iloc[0]
    assert (found["species"], found["by"], found["replicate"]) == (
        "worm",
        "hand",
        "r1",
    ) and "slide" not in found


def test_a_pattern_that_loses_all_its_files_stops_the_study(study):
    shutil.rmtree(study.parent / "live")
    with pytest.raises(EmbryoDBError, match=r"specimen 1: no file matches .* without e0, e1, e2"):
        embryodb.run(study)


def test_a_gene_that_nothing_measured_is_reported(study):
    edit(study, "[import]", '[express]\ngene = "gnee1"\n[import]')
    assert list(embryodb.run(study).failed) == ["express gnee1"]


def test_a_large_file_is_read_again_only_if_it_was_touched(study, monkeypatch):
    monkeypatch.setattr(checksums, "LARGE", 0)
    assert embryodb.run(study).done == {}
    read, digest = [], checksums.hashlib.file_digest
    spy = SimpleNamespace(sha256=hashlib.sha256, file_digest=lambda *given: read.append(1) or digest(*given))
    monkeypatch.setattr(checksums, "hashlib", spy)
    os.utime(study.parent / "stain1.csv", (0, 0))
    assert embryodb.run(study).done == {} and embryodb.run(study).done == {} and len(read) == 1


def test_a_bad_specimen_costs_only_itself(study, capsys):
    (study.parent / "live" / "broken.csv").write_text("id,parent_id,frame,x,y,z\n1,9,0,0,0,0")
    (study.parent / "stain2.csv").unlink()
    drop_last_row(study.parent / "stain1.csv")
    assert main(["run", str(study)]) == 1
    out = capsys.readouterr().out
    assert "FAILED import broken" in out and "line 2" in out and "FAILED import stain2: there is no" in out
    assert "3 steps run, 6 up to date, 2 failed" in out


def test_a_specimen_from_elsewhere_is_not_replaced(study):
    embryodb.import_(study.with_suffix(".atlas"), study.parent / "stain2.csv", name="stain1", replace=True)
    assert "no study imported" in embryodb.run(study, dry_run=True).failed["import stain1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[specimen]\n", "cannot be read as TOML: .*line 1"),
        ("", "lists no specimen"),
        (
            '[[specimen]]\nfile = "a.csv"\nvoxelsize = 1',
            "specimen 1: 'voxelsize' is no option. Did you mean voxel_size",
        ),
        ('[[specimen]]\nfile = "a.csv"\nstage = "soon"', "specimen 1, stage: 'soon' is not a time"),
        (
            '[[specimen]]\nfile = "a.csv"\n[[specimen]]\nfile = "b/a.csv"',
            "several files would be the specimen a",
        ),
        ('[[specimen]]\nfile = "a.csv"\n[pool]\nnme = "x"', r"\[pool\]: 'nme' is no option"),
        ('[[specimen]]\nfile = "a.csv"\n[[map-scrna]]\ntime = 1', "has no `counts`"),
        ('[[specimen]]\nfile = "a.csv"\n[pool]\ntime = "divisons"', "time: 'divisons' should be 'divisions'"),
        ('[[specimen]]\nfile = "a.csv"\n[pool]\nq10 = true', "q10: True should be a valid number"),
        ('[[specimen]]\nfile = "a.csv"\n[register]\nlandmarks = 3', "landmarks: 3 is no local path"),
        ('[[specimen]]\nfile = "a.csv"\nspecies = ["a"]', r"species: \['a'\] is not one text or number"),
        ('[[specimen]]\nfile = "a.csv"\n[[curate]]\nspecimen = "a"', "has no `names`, `links`"),
        (
            '[[specimen]]\nfile = "a.csv"\n' + '[[curate]]\nspecimen = "a"\nnames = "n"\n' * 2,
            "2 files of names",
        ),
        ('[[specimen]]\nfile = "a.csv"\ntrack = false', "Move it to the top of the file"),
        ('[[specimen]]\nfile = ""', "has no `file`"),
    ],
)
def test_mistakes_are_found_before_anything_runs(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.run(tmp_path / "s.toml")
    assert not (tmp_path / "s.atlas").exists()


def wait_for_commit(atlas, number):
    deadline = time.monotonic() + 120
    while not (atlas / "snapshots" / f"{number:08}.json.gz").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_run_resumes(finished, study):
    shutil.rmtree(atlas := study.with_suffix(".atlas"))
    with subprocess.Popen(
        [sys.executable, "-m", "embryodb", "run", study], stderr=subprocess.DEVNULL
    ) as process:
        wait_for_commit(atlas, 3)
        process.kill()
    report = embryodb.run(study)
    assert report.current[:2] == IMPORTS[:2] and "express gene1" in report.done
    assert rows(atlas, STATES) == rows(finished / "study.atlas", STATES)


# Each worker runs this as it starts. The first to get that far dies with its work half done.
SABOTAGE = """
import os, signal
from embryodb.segmentation.tiles import Tiling
from embryodb.store.parquet import Drafts
from embryodb.store.commit import Pending

def dying(call, mark):
    def wrapper(*arguments):
        result = call(*arguments)
        try:
            os.mkdir(mark)
        except FileExistsError:
            return result
        os.kill(os.getpid(), signal.SIGKILL)
    return wrapper

Drafts.table, Tiling.pack = dying(Drafts.table, {table!r}), dying(Tiling.pack, {tile!r})
Pending.commit = None
"""
MOVIE = """
pool = false
track = false
[[specimen]]
file = "movie.ome.tif"
[segment]
method = "classical"
diameter = 12
tile = 96
"""


def film(folder):
    """Three frames of 25 spots, in several tiles each."""
    folder.mkdir()
    spots = np.zeros((3, 200, 200))
    places = np.mgrid[20:200:38, 20:200:38].reshape(2, -1)
    for frame in range(3):
        spots[frame, places[0] + frame, places[1]] = 1e5
    pixels = np.random.default_rng(0).poisson(10 + gaussian_filter(spots, (0, 4, 4))).astype("u2")
    tifffile.imwrite(folder / "movie.ome.tif", pixels, photometric="minisblack", metadata={"axes": "TYX"})
    (folder / "s.toml").write_text(MOVIE)
    return folder / "s.toml"


def test_a_cluster_that_loses_workers_gives_the_same_result(finished, study, tmp_path):
    from distributed import LocalCluster

    shutil.rmtree(atlas := study.with_suffix(".atlas"))
    marks = {name: str(tmp_path / name) for name in ("table", "tile")}
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, preload=[SABOTAGE.format(**marks)], **options) as cluster:
        tables = embryodb.run(study, scheduler=cluster.scheduler_address)
        images = embryodb.run(film(tmp_path / "there"), scheduler=cluster.scheduler_address)
    assert (len(tables.done), len(images.done), tables.failed, images.failed) == (10, 2, {}, {})
    assert all(map(os.path.exists, marks.values()))
    for query in (STATES, "SELECT commit, stage, specimens FROM runs ORDER BY ALL"):
        assert rows(atlas, query) == rows(finished / "study.atlas", query)
    assert_valid(atlas)
    embryodb.run(film(tmp_path / "here"))
    here, there = (rows(tmp_path / side / "s.atlas", "FROM nuclei") for side in ("here", "there"))
    assert here == there and len(here) == 75


def test_a_step_outlasts_gc_and_is_redone_if_its_gene_is_spelt_otherwise_by_then(study, monkeypatch):
    edit(study, 'gene = "gene1"', 'gene = "New=gene1"')
    edit(study, '["gene2"]', '["NEW=gene2"]')
    edit(study, "[import]", "register = false\nexpress = false\n[import]")
    in_turn = running._outcomes

    def at_once(atlas, *arguments):
        outcomes = list(in_turn(atlas, *arguments))
        embryodb.gc(atlas, keep=0)
        return outcomes

    monkeypatch.setattr(running, "_outcomes", at_once)
    assert list(embryodb.run(study).done) == ["import stain1", "import stain2"]
    assert rows(study.with_suffix(".atlas"), "SELECT DISTINCT gene FROM expression_scores") == [("New",)]
    assert_valid(study.with_suffix(".atlas"))
