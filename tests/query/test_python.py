import json

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import embryodb
from embryodb import EmbryoDBError
from tests.toys import TOY, add, files_of, rows, toy_csv

ODD = ["x'); DROP TABLE cells; --", "../../etc/passwd", 'a"b,c=[d]{e}*', "µ Ü 胚"]


def test_outputs_and_parameters(toy_atlas):
    atlas, query = embryodb.open(toy_atlas), "SELECT name FROM descendants($embryo, $cell)"
    given = {"embryo": "a", "cell": "Aa"}
    assert atlas.sql(query, given)["name"].tolist() == ["Aa1", "Aa2", "Aa3"]
    assert atlas.sql(query, given, output="arrow") == pa.table({"name": ["Aa1", "Aa2", "Aa3"]})
    assert atlas.sql("FROM nuclei", output="relation").filter("x > 8").count("*").fetchall() == [(6,)]
    assert len(atlas.sql("FROM lineage_variance(?, ?, founders := ?)", ["a", "1h", ["Aa", "Ap"]])) == 1


def test_an_open_atlas_moves_only_when_asked_or_written_through(toy_atlas):
    atlas = embryodb.open(toy_atlas)
    add(toy_atlas, "c")
    assert len(atlas.sql("FROM specimens")) == 2
    earlier = atlas.sql("FROM specimens", output="relation")
    embryodb.remove(atlas, "a", "b")
    assert atlas.sql("FROM specimens")["specimen"].tolist() == ["c"]
    assert len(earlier.fetchall()) == 2


def test_names_stay_text(tmp_path):
    for name in ODD:
        add(tmp_path / "x", name)
    atlas = embryodb.open(tmp_path / "x")
    assert [len(atlas.sql("FROM descendants(?, 'A')", [name])) for name in ODD] == [5] * len(ODD)
    assert all(path.is_relative_to(tmp_path / "x") for path in files_of(tmp_path))
    assert not any(name in (tmp_path / "x" / "atlas.sql").read_text() for name in ODD)


def test_the_atlas_own_script_is_never_run(toy_atlas):
    (toy_atlas / "atlas.sql").write_text("SELECT error('ran')")
    assert len(embryodb.open(toy_atlas).sql("FROM cells")) == 14


def test_an_unknown_specimen_suggests_a_name(tmp_path):
    add(tmp_path / "x", "embryo1")
    with pytest.raises(EmbryoDBError, match="Did you mean 'embryo1'"):
        embryodb.open(tmp_path / "x").lineage("embrio1")


def test_networkx(toy_atlas):
    atlas = embryodb.open(toy_atlas)
    cells, nuclei = atlas.to_networkx("a"), atlas.to_networkx("a", nodes="nuclei")
    assert [cells.nodes[cell]["name"] for cell in cells.successors(0)] == ["Aa", "Ap"]
    assert set(nuclei.edges) == {(parent, nucleus) for nucleus, parent, *_ in TOY if parent >= 0}
    assert {key: nuclei.nodes[18][key] for key in ("x", "time", "name")} == {
        "x": 5,
        "time": 120,
        "name": "Ap",
    }


def test_xarray(tmp_path):
    embryodb.import_(tmp_path / "x", toy_csv(tmp_path / "e.csv"), gene=["Glow=y"], frame_minutes=2)
    dataset = embryodb.open(tmp_path / "x").to_xarray("e")
    nucleus = dataset.sel(nucleus=18)
    assert nucleus.position.values.tolist() == [5, 18, 1] and dataset.position.units == "micrometre"
    assert nucleus.name.sel(cell=nucleus.nucleus_cell).item() == "Ap"
    np.testing.assert_array_equal(dataset.value.sel(gene="Glow"), dataset.nucleus)
    assert dataset.time.values.tolist() == [0, 2, 4, 6, 8]


def test_no_join_is_made_on_the_specimen_alone(v1):
    query = """EXPLAIN (FORMAT json) FROM links l
        JOIN expression_states a ON a.specimen = l.specimen AND a.nucleus = l.source
        JOIN expression_states b ON b.specimen = l.specimen AND b.nucleus = l.target"""

    def joins(node):
        if "Conditions" in node["extra_info"]:
            yield node["extra_info"]["Conditions"]
        for child in node["children"]:
            yield from joins(child)

    found = list(joins(json.loads(rows(v1, query)[0][1])[0]))
    assert len(found) >= 4 and all(isinstance(keys, list) and len(keys) > 1 for keys in found)


def test_macros_take_constants_and_columns_in_any_order(toy_atlas):
    atlas = embryodb.open(toy_atlas)
    direct = atlas.sql("FROM descendants('a', 'Aa')", output="relation")
    with pytest.raises(EmbryoDBError, match="nothing"):
        atlas.sql("SELECT nothing FROM descendants('a', 'Aa')")
    each = "SELECT d.* FROM specimens s, descendants(s.specimen, 'Aa') d"
    assert len(atlas.sql(f"CREATE TABLE once (x INT); CREATE TABLE kept AS {each}; FROM kept")) == 6
    general = atlas.sql(each, output="relation")
    assert len(atlas.sql("PIVOT cells ON fate USING count(*) GROUP BY specimen")) == 2
    assert (len(direct.fetchall()), len(general.fetchall()), len(atlas.sql("-- none"))) == (3, 6, 1)


@pytest.mark.parametrize(
    ("query", "cure"),
    [
        ('FROM descendants("a", "Aa")', "single quotes: '"),
        ("FROM cells('a')", "cells is a table"),
        ("FROM descendants", "descendants is a macro"),
        ("FROM descendants('a', 'AA')", "Did you mean 'Aa'"),
    ],
)
def test_a_slip_in_a_name_gets_its_cure(toy_atlas, query, cure):
    with pytest.raises(EmbryoDBError, match=cure):
        embryodb.open(toy_atlas).sql(query)


def test_python_and_sql_agree_on_the_best_known_names(v1):
    atlas = embryodb.open(v1)
    assert {part.get("target") for part in atlas.snapshot.parts("cell_names")} > {None}
    for name in atlas.specimens:
        cells = atlas.lineage(name).cells
        in_sql = rows(v1, "SELECT name, given_name FROM cells WHERE specimen = ? ORDER BY cell", name)
        assert list(zip(cells.name, cells.given_name, strict=True)) == in_sql


def test_a_spreadsheet_runs_no_header(toy_atlas):
    assert str(embryodb.sql(toy_atlas, 'SELECT 1 AS "=own", 2 AS b', format="tsv")) == "'=own\tb\n1\t2"


def test_results_are_addressed_by_cell_name(toy_atlas):
    atlas = embryodb.open(toy_atlas)
    dataset, graph = atlas.to_xarray("a"), atlas.to_networkx("a", nodes="names")
    (cell,) = atlas.sql("SELECT cell FROM cells WHERE specimen = 'a' AND name = 'Ap'").cell
    assert dataset.sel(name="Ap").cell == graph.nodes["Ap"]["cell"] == cell
    assert 18 in dataset.sel(nucleus_name="Ap").nucleus
    assert set(dataset.sel(nucleus_name="Ap").nucleus_cell.values) == {cell}
    assert list(graph.successors("A")) == ["Aa", "Ap"] and len(graph) == dataset.sizes["cell"]


@pytest.mark.parametrize("nodes", ["cells", "names", "nuclei"])
def test_graphs_go_to_graphml(v1, tmp_path, nodes):
    atlas = embryodb.open(v1)
    graph = atlas.to_networkx("canonical", nodes=nodes)
    nx.write_graphml(graph, tmp_path / "lineage.graphml")
    assert set(nx.read_graphml(tmp_path / "lineage.graphml").edges) == {
        (str(a), str(b)) for a, b in graph.edges
    }
    assert atlas.to_networkx("canonical").nodes[0]["parent"] is None


def test_a_query_joins_a_dataframe(toy_atlas):
    atlas, mine = (
        embryodb.open(toy_atlas),
        pd.DataFrame({"name": ["Ap", "absent"], "tissue": ["gut", "skin"]}),
    )
    found = atlas.sql(
        "SELECT specimen, tissue FROM cells JOIN mine USING (name) ORDER BY 1", tables={"mine": mine}
    )
    assert found.values.tolist() == [["a", "gut"], ["b", "gut"]]
    with pytest.raises(embryodb.EmbryoDBError, match="uses the name Cells"):
        atlas.sql("FROM cells", tables={"Cells": mine})
