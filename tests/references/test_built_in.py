"""The references that ship: textbook facts through SQL, the other commands on them, and real embryos."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embryodb
from embryodb.commands.register.landmarks import labels_of
from embryodb.core.indexing import build_lineage
from embryodb.core.names import find_cell_name
from embryodb.formats.reference import built_in
from embryodb.simulate import disguise
from testbed.pooling_trials import real
from testbed.reference_trials import cases, epic_files, trials
from tests.toys import assert_valid, rows

DOCS = Path(__file__).parents[2] / "docs" / "how-to"


def queries(page):
    return re.findall(r"```sql\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    embryodb.import_(atlas := tmp_path_factory.mktemp("built_in") / "my.atlas", "celegans", "phallusia")
    return embryodb.open(atlas)


def test_they_are_small_and_have_full_cards():
    assert all(path.stat().st_size <= 5e6 for path in built_in().values())
    worm, ascidian = embryodb.references().records()
    assert (
        worm["annotations"] == ["dies", "homologue", "terminal_name", "tissue"] and "pha-4" in worm["genes"]
    )
    assert all(card["sources"] and card["accuracy"] and card["minutes"] for card in (worm, ascidian))
    assert "CC BY" in ascidian["terms"] and "Guignard" in str(embryodb.references("phallusia"))


def test_the_textbook_questions(both):
    of_p2, of_ms, inwards, founders, myod, unequal = (rows(both, query) for query in queries("anatomy.md"))
    assert dict(of_p2)["ABp"] > 0.9 and "ABa" not in dict(of_p2)
    assert {name for name, share, _ in of_ms if share > 0.9} == {"ABalp", "ABara"}
    assert {name for name, _, area in of_ms if area > 30} == {"ABalp", "ABara"}
    ((usual,),) = rows(both, "SELECT median(depth_change) FROM migration('celegans', 100, 145)")
    assert len(inwards) == 4 and min(change for *_, change in inwards) > usual + 1.5
    assert [row for row in founders if row[0] == "E"] == [("E", "intestine", 1)]
    assert myod[0][0] == "muscle" and myod[0][1] > 2 * myod[1][1]
    assert {name for name, _ in unequal} == {"b6.0003_", "b6.0003*"} and unequal[1][1] > 3


def test_fates(both):
    def said(specimen, name, key):
        query = "SELECT value FROM cell_annotations WHERE specimen = ? AND name = ? AND key = ?"
        return {value for (value,) in rows(both, query, specimen, name, key)}

    query = """SELECT DISTINCT value, share FROM descendants('celegans', 'E') d
        LEFT JOIN cell_annotations a ON a.specimen = 'celegans' AND a.cell = d.cell AND a.key = 'tissue'"""
    assert rows(both, query) == [("intestine", 1)]
    assert said("celegans", "ABplpappap", "dies") == {"true"} and said("celegans", "D", "tissue") == {
        "muscle"
    }
    assert said("celegans", "ABplaaappp", "terminal_name") == {"H1L"}
    assert said("celegans", "ABplaaappp", "homologue") == {"ABarpapppp"}
    assert said("celegans", "ABplapa", "homologue") == {"ABprapa"}
    assert said("celegans", "ABara", "homologue") == {"ABalp"}
    assert not said("celegans", "ABplpappaap", "homologue")  # the excretory cell
    assert said("celegans", "ABplaapapap", "terminal_name") == {"ASGL"}
    assert said("phallusia", "a7.0003_", "tissue") == {"notochord"}


def test_axes(both):
    def place(specimen, name):
        query = """SELECT avg(x), avg(y), avg(z) FROM anatomical_nuclei JOIN cells USING (specimen, cell)
            WHERE specimen = ? AND name LIKE ?"""
        return np.array(rows(both, query, specimen, name)[0])

    # None of these cells is among the markers that gave the axes.
    assert (place("celegans", "MSp____") - place("celegans", "MSa____")).argmax() == 1
    assert (
        place("celegans", "Cpaa__")[2] > 3
        and place("celegans", "Z2")[0] > 3 > -3 > place("celegans", "ABalp___")[0]
    )
    assert place("phallusia", "b7.0001%")[2] > 5 > -10 > place("phallusia", "a7.0016%")[2]


def test_conklins_spelling_finds_astecs(both):
    ascidian = both.lineage("phallusia")
    nucleus = build_lineage(frame=np.zeros(1, int), position=np.zeros((1, 3)), names=np.array(["x"], object))
    (cell,) = labels_of([("x", "B7.6*")], "stain", nucleus, ascidian)
    assert ascidian.cells.name[cell] == find_cell_name("B7.6*", ascidian.cells.name) == "b7.0006*"
    assert find_cell_name("B7.99", ascidian.cells.name) is None


def test_the_other_commands_take_a_reference(both, tmp_path):
    atlas, worm = shutil.copytree(both.snapshot.root, tmp_path / "my.atlas"), both.lineage("celegans")
    stain = disguise(worm, frame=worm.frames[np.argmax(np.bincount(worm.frame_index) > 50)], missing=0.03)
    table = pd.DataFrame(stain.lineage.position, columns=list("xyz"))
    table["gut"] = [int(name.startswith("E")) for name in stain.true_name]
    embryodb.import_(atlas, table, name="stain", fixed=True, gene="gut")
    embryodb.register(atlas, to="celegans")
    (query,) = queries("references.md")
    named = embryodb.open(atlas).sql(query)
    assert (
        sorted(named.name) == sorted(stain.true_name)
        and (named.tissue == "intestine").sum() == table.gut.sum()
    )
    embryodb.express(atlas, on="celegans")
    ((time,),) = rows(atlas, "SELECT target_time FROM registrations")
    assert {
        name[0] for (name,) in rows(atlas, "SELECT name FROM expressing('celegans', 'gut', ?)", time)
    } == {"E"}
    embryodb.export(atlas, "celegans", tmp_path / "worm.h5ad", time=200, gene=["pha-4", "gut"])
    embryodb.import_(other := tmp_path / "other.atlas", "celegans")
    embryodb.import_(other, atlas, only="stain")  # the reference is in both, so its matches come along
    assert rows(other, "SELECT count(name) FROM cells WHERE specimen = 'stain'") == [(len(table),)]
    assert_valid(other)


def test_the_card_holds_on_the_real_embryos_that_the_worm_leaves_out(data):
    scores = trials("celegans", cases("EPIC", map(real, epic_files()[1]), (180,), movies=False))
    (card,) = embryodb.references("celegans").records()
    stated = float(re.search(r"([\d.]+) at 180 cells", card["accuracy"][0])[1])
    assert len(scores) == 7 and scores.right.sum() / scores.named.sum() > stated - 0.015
