import csv
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import embryodb
from embryodb.cli import COMMANDS, main
from tests.toys import files_of

QUERY = "SELECT name, parent, 0.5::DOUBLE AS half FROM ancestors('a', 'Aa1')"


@pytest.fixture
def run(capsys):
    def call(*words):
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return call


def test_formats(run, toy_atlas):
    table = "name  parent  half\n----  ------  ----\nA              0.5\nAa         0   0.5\n"
    assert run("sql", toy_atlas, QUERY) == (0, table, "")
    assert run("sql", toy_atlas, QUERY, "--format", "csv")[1] == "name,parent,half\nA,,0.5\nAa,0,0.5\n"
    assert json.loads(run("sql", "--format", "json", toy_atlas, QUERY)[1])[0] == {
        "name": "A",
        "parent": None,
        "half": 0.5,
    }
    assert json.loads(run("sql", toy_atlas, "FROM matches", "--format", "json")[1]) == []


def test_files_are_replaced_only_by_a_whole_result(run, toy_atlas, tmp_path):
    out = tmp_path / "it's.parquet"
    assert run("sql", toy_atlas, QUERY, "--out", out)[:2] == (0, "")
    assert "Give --replace" in run("sql", toy_atlas, "FROM cells", "--out", out)[2]
    assert run("sql", toy_atlas, "FROM ancestors('a', 'Q')", "--out", out, "--replace")[0] == 1
    assert pq.read_table(out)["name"].to_pylist() == ["A", "Aa"]


def test_a_spreadsheet_runs_none_of_our_csv(run, toy_atlas):
    query = "SELECT unnest(['=1+1', '@x', '-a', '+1+1', '-1.5', 'a=b']) AS text, -2 AS number"
    found = list(csv.reader(run("sql", toy_atlas, query, "--format", "csv")[1].splitlines()))[1:]
    assert found == [[text, "-2"] for text in ("'=1+1", "'@x", "'-a", "'+1+1", "-1.5", "a=b")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sql", "{atlas}", "FROM nuclie"], "Did you mean nuclei?"),
        (["sql", "{atlas}", "SELEC 1"], "syntax error"),
        (["sql", "{atlas}", "FROM descendants('a', 'Q')", "--format", "csv"], "has no cell 'Q'"),
        (["sql", "{atlas}", "FROM cells", "--out", "{atlas}/atlas.json"], "inside the atlas"),
        (["sql", "{atlas}"], "required: QUERY"),
        (["info", "{atlas}/nothing"], "is not an atlas"),
        (["remove", "{atlas}/tables", "a"], "is not an atlas"),
        (["remove", "{atlas}", "a", "c"], "no specimen 'c'"),
        (["gc", "{atlas}", "--keep", "some"], "invalid int value"),
        (["improt"], "Did you mean import"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(run, toy_atlas, words, message):
    before = files_of(toy_atlas)
    status, out, error = run(*(word.replace("{atlas}", str(toy_atlas)) for word in words))
    assert (status, out) == (1, "") and message in error
    assert files_of(toy_atlas) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_a_public_function_with_help(run, command, capsys):
    assert COMMANDS[command][0].strip("_") == command.replace("-", "_").replace(" ", "_")
    assert command in run()[1]
    with pytest.raises(SystemExit, match="0"):
        run(*command.split(), "--help")
    assert getattr(embryodb, COMMANDS[command][0]).__doc__.splitlines()[0] in capsys.readouterr().out


def test_sql_loads_nothing_heavy(toy_atlas):
    code = "import sys; from embryodb.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "sql", toy_atlas, QUERY], capture_output=True, text=True, check=True
    )
    assert not {"numpy", "pandas", "pyarrow", "pydantic", "torch", "numba", "xarray", "dask"} & set(
        done.stdout.split()
    )
