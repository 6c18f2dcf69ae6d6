import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.cli import main
from embryodb.formats.table_writers import write_csv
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
        (lambda s: embryodb.undo(s.with_suffix(".atlas")), LATER[4:]),
    ],
)
def test_only_what_a_change_affects_is_redone(study, change, redone):
    change(study)
    assert sorted(embryodb.run(study, dry_run=True).done) == sorted(redone)
    assert sorted(embryodb.run(study).done) == sorted(redone)
    assert embryodb.run(study).done == {}


def test_curation_is_applied_before_the_stage_that_uses_it(study):
    (study.parent / "states.csv").write_text("cell,gene,state\nF01,gene1,on")
    edit(study, "[import]", '[[curate]]\nspecimen = "canonical"\nstates = "states.csv"\n[import]')
    assert list(embryodb.run(study).done) == ["curate canonical --states", "express gene1"]
    assert rows(study.with_suffix(".atlas"), "FROM expression_states WHERE evidence = 'curated'")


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


def test_a_cluster_that_loses_a_worker_gives_the_same_result(finished, study):
    from distributed import Client, LocalCluster

    shutil.rmtree(atlas := study.with_suffix(".atlas"))
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        command = [sys.executable, "-m", "embryodb", "run", study, "--scheduler", cluster.scheduler_address]
        with (
            Client(cluster) as client,
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        ):
            workers = client.run(os.getpid)
            wait_for_commit(atlas, 1)
            busy = next((address for address, tasks in client.processing().items() if tasks), min(workers))
            os.kill(workers[busy], signal.SIGKILL)
            assert "10 steps run, 0 up to date, 0 failed" in process.communicate()[0]
    assert rows(atlas, STATES) == rows(finished / "study.atlas", STATES)
    assert_valid(atlas)
