"""The demo, and the docs that build on it."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import embryodb
from docs import generate
from embryodb import EmbryoDBError
from tests.toys import assert_valid, rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)
    assert found
    return found


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    return folder, embryodb.demo(folder / "demo.atlas", files=folder / "demo")


@pytest.fixture
def demo(built, monkeypatch):
    monkeypatch.chdir(built[0])
    return built[1]


def test_the_demo_recovers_the_truth_and_answers_its_questions(demo):
    scores = {stage: score for stage, (_, score) in demo.accuracy.items()}
    assert len(scores) == 6 and scores.pop("map-scrna") > 0.8 and min(scores.values()) > 0.9
    assert all(len(answer.splitlines()) > 2 for *_, answer in demo.answers) and len(demo.answers) == 3
    assert "inherited" in str(demo) and "embryodb view" in str(demo)
    assert_valid("demo.atlas")
    assert embryodb.run("demo/study.toml").done == {}
    with pytest.raises(EmbryoDBError, match="needs a new folder"):
        embryodb.demo("demo.atlas")


def test_the_cookbook(demo):
    for query in blocks("how-to/query.md", "sql"):
        assert rows("demo.atlas", query), query


def test_the_python_page(demo):
    names = {}
    exec(blocks("how-to/python.md", "python")[0], names)
    assert len(names["cells"]) > 20 and len(names["graph"]) == len(names["nuclei"]) > 1000


def test_the_worked_example(demo, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "demo.atlas"])
    runpy.run_path(str(ROOT / "examples" / "inherited_or_new.py"))
    assert capsys.readouterr().out.count("inherited") >= 4


def test_the_tutorial(demo):
    text = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    assert generate.run_tutorial(text).count("```text") == text.count("```text") == text.count("```sh")
    query = "SELECT name FROM expressing('canonical', 'gene1', 476)"
    assert len(rows("my.atlas", query)) == pytest.approx(len(rows("demo.atlas", query)), rel=0.1)
    assert Path("site/index.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_and_tables_are_filled(page):
    text = page.read_text(encoding="utf-8")
    assert [
        link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()
    ] == []
    assert not re.search(r"<!-- [\w ]+ -->\s*<!-- end -->", text)


def test_the_reference_follows_from_the_source():
    for path, text in generate.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m docs.generate"
