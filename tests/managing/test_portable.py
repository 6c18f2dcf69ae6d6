"""What differs on Windows. `.ci/wine` runs these there."""

import os
import subprocess
import sys

import pytest

import embryodb
from embryodb.core.files import new_output
from tests.toys import add, rows, toy_csv

NAMES = ["CON", "a:b", "Wild", "wild", "胚 \u03b1", "x\\y."]


def test_any_name_will_do_and_a_pipe_gets_it_in_utf8(tmp_path):
    for name in NAMES:
        add(atlas := tmp_path / "胚 [1].atlas", name)
    query = (
        "SELECT s.specimen FROM specimens s, descendants(s.specimen, 'Aa') d WHERE d.name = 'Aa1' ORDER BY 1"
    )
    piped = subprocess.check_output(
        [sys.executable, "-m", "embryodb", "sql", atlas, query, "--format", "csv"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert piped.decode() == "\n".join(["specimen", *sorted(NAMES), ""])
    assert "\r" not in str(embryodb.sql(atlas, query))


def test_wildcards_are_expanded_where_the_shell_does_not(tmp_path, monkeypatch):
    from embryodb.cli import _typed

    (folder := tmp_path / "[x]").mkdir()
    files = [str(toy_csv(folder / name)) for name in ("a.csv", "b.csv")]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "argv", ["embryodb", "SELECT * FROM cells", str(folder / "*.csv")])
        words = _typed()
    assert words == ["SELECT * FROM cells", *files]


def test_an_output_takes_the_place_of_an_empty_folder(tmp_path):
    (out := tmp_path / "out").mkdir()
    with new_output(out, None, folder=True) as staged:
        staged.mkdir()
        toy_csv(staged / "a.csv")
    assert [path.name for path in out.iterdir()] == ["a.csv"]


def test_an_older_atlas_is_imported_though_its_copy_must_then_be_deleted(v1, tmp_path):
    embryodb.import_(tmp_path / "new", v1)
    assert rows(tmp_path / "new", "SELECT count(*) FROM nuclei") == rows(v1, "SELECT count(*) FROM nuclei")


@pytest.mark.parametrize("path", [r"C:\Users\a.csv", r"D:\data\a.csv"])
def test_a_study_file_with_bare_backslashes_gets_its_cure(tmp_path, path):
    (study := tmp_path / "study.toml").write_text(f'[[specimen]]\nfile = "{path}"')
    with pytest.raises(embryodb.EmbryoDBError, match="single quotes"):
        embryodb.run(study)
