from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from lxml import etree, html
from matplotlib.image import imread

import embryodb
from embryodb.atlas import transaction
from embryodb.cli import main
from tests.plotting.test_tree import put_scores
from tests.toys import add, toy

ODD = ["<script>", r"_$x$ $\frac$", r"a\$b"]


@pytest.mark.parametrize("figure", ["tree", "variance", "warps", "registration", "overlay"])
def test_each_figure_needs_no_option(study, tmp_path, capsys, figure):
    before = dict(matplotlib.rcParams)
    assert main(["plot", str(study), figure, "--out", str(tmp_path / "f.svg")]) == 0
    assert "f.svg" in capsys.readouterr().out
    assert "canonical" in "".join(etree.parse(tmp_path / "f.svg").xpath("//*[local-name() = 'text']/text()"))
    assert dict(matplotlib.rcParams) == before


def test_formats_sizes_and_repeats(toy_atlas, tmp_path):
    def drawn(name):
        return embryodb.plot(toy_atlas, "tree", "a", out=tmp_path / name, size=(127, 50.8), dpi=100).out

    assert imread(drawn("a.PNG")).shape[:2] == (200, 500)
    pdf = drawn("a.pdf").read_bytes()
    assert b"/CIDFontType2" in pdf and b"/Type3" not in pdf
    assert drawn("b.pdf").read_bytes() == pdf and drawn("a.svg").read_bytes() == drawn("b.svg").read_bytes()
    assert embryodb.plot_tree(toy_atlas, "a")._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ODD)
def test_names_stay_text(tmp_path, name):
    atlas, lineage = tmp_path / f"{name}.atlas", toy()
    names = np.array([name, "bell\a", *lineage.cells.name[2:-1], name + "2"], object)
    add(atlas, name, replace(lineage, cells=replace(lineage.cells, name=names, given_name=names)))
    put_scores(atlas, name, lineage, np.ones(len(lineage)), gene=name)
    with transaction(atlas, "register", {}) as run:
        run.put("registrations", {"status": ["failed"], "mirrored": [False]}, specimen=name, target=name)
        run.put("time_warps", {"time": [0.0, 9], "target_time": [0.0, 9]}, specimen=name, target=name)
    for figure, gene, expected in (
        ("tree", [name], {f"{name} in {name}", name, name + "2", r"bell\x07"}),
        ("variance", [name], {name}),
        ("warps", [], {f"1.00  {name}"}),
        ("registration", [], {name}),
    ):
        svg = etree.parse(embryodb.plot(atlas, figure, gene=gene, out=tmp_path / f"{figure}.svg").out)
        assert expected <= set(svg.xpath("//*[local-name() = 'text']/text()"))
        assert not svg.xpath("//*[local-name() = 'script']")
    page = html.fromstring(embryodb.open(atlas)._repr_html_())
    cells = [cell.text_content() for cell in page.xpath("//td")]
    assert cells.count(name) == 2 and f"{name} (failed)" in cells and not page.xpath("//script")
    assert all(text.count("$") < 2 for text in page.itertext())


def test_letters_that_the_font_lacks_are_mentioned_once(tmp_path, capsys, recwarn):
    add(tmp_path / "a.atlas", "胚胎", toy())
    assert main(["plot", str(tmp_path / "a.atlas"), "tree", "--out", str(tmp_path / "a.png")]) == 0
    assert capsys.readouterr().err.count("lacks some letters") == 1 and not recwarn


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tree --out f.jpg", "End it with .svg"),
        ("tree --out taken.svg", "will not be replaced"),
        ("tree lvie0 --out f.svg", "Did you mean 'live0'"),
        ("tree --gene nope --out f.svg", "It has: gene1"),
        ("tree --clone nope --out f.svg", "has no cell 'nope'"),
        ("tree --founder 99999999999999999999999 --out f.svg", "has no cell"),
        ("tree --gene gene1 --measure score --out f.svg", "no values of its own"),
        ("variance live0 --gene gene1 --measure probability --out f.svg", "Run `embryodb express`"),
        ("warps --gene gene1 --out f.svg", "does not take --gene"),
        ("warps live0 --out f.svg", "Run `embryodb pool`"),
        ("overlay stranger --out f.svg", "no fixed specimen that has matches"),
        ("tree --size 7,3 --out f.svg", "30 to 2000 mm"),
        ("tree --dpi 100000 --out f.png", "Give 50 to"),
    ],
)
def test_mistakes_name_their_cure_and_write_nothing(study, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.svg").write_text("mine")
    assert main(["plot", str(study), *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_notebook_summary_leads_with_the_canonical_embryo_and_folds_the_rest(study, monkeypatch):
    monkeypatch.setattr("embryodb.query.overview.MOST_SHOWN", 4)
    page = html.fromstring(embryodb.open(study)._repr_html_())
    assert "1 canonical, 3 live, 2 fixed" in page.text_content()
    assert page.xpath("table//td[1]/text()") == ["canonical", "live0", "live1", "live2"]
    assert page.xpath("details[summary = '2 more specimens']//td[1]/text()") == ["stain", "stranger"]
    assert "canonical (failed)" in page.xpath("//td/text()") and "images" not in page.xpath("//th/text()")
    assert embryodb.info(study)._repr_html_() == embryodb.open(study)._repr_html_()


def test_notebook_summary_of_an_empty_atlas(toy_atlas):
    embryodb.remove(toy_atlas, "a", "b")
    assert "no specimens" in embryodb.open(toy_atlas)._repr_html_()
