import numpy as np
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.viewer import tree
from tests.toys import TOY, add, random_links, rows


def names(atlas, call):
    return [name for (name,) in rows(atlas, f"SELECT name FROM {call}")]


def test_the_toy_embryo(toy_atlas):
    assert names(toy_atlas, "descendants('a', 'A')") == ["Aa", "Aa1", "Aa2", "Aa3", "Ap"]
    assert names(toy_atlas, "descendants('a', 'B')") == []
    assert names(toy_atlas, "ancestors('a', 3)") == ["A", "Aa"]
    assert names(toy_atlas, "common_ancestor('a', 'Aa3', 'Ap')") == ["A"]
    assert names(toy_atlas, "common_ancestor('a', 'Aa3', 1)") == ["Aa"]
    assert names(toy_atlas, "common_ancestor('a', 'A', 'B')") == []
    assert rows(toy_atlas, "SELECT source_id FROM clone_nuclei('b', 'Ap') ORDER BY ALL") == [("13",), ("18",)]
    links = sorted((parent, nucleus, 1) for nucleus, parent, *_ in TOY if parent >= 0)
    assert rows(toy_atlas, "SELECT * EXCLUDE specimen FROM links WHERE specimen = 'a' ORDER BY ALL") == links
    assert rows(toy_atlas, "SELECT count(*) FROM lineage_edges") == [(10,)]
    # At 1 h the clone of A is at -1 and 1, and B is at 9.
    variance = (
        "SELECT frame, n_cells, n_lineages, within, \"between\", total FROM lineage_variance('a', '1h')"
    )
    assert rows(toy_atlas, variance) == [pytest.approx((2, 3, 2, 2 / 3, 18, 56 / 3))]


@pytest.mark.parametrize(
    ("time", "frame"),
    [("'1h'", 2), ("'1.5 hpf'", 3), ("'0h30m'", 1), ("'44'", 1), (46, 2), (-15, 0), ("'7200s'", 4)],
)
def test_a_time_means_the_nearest_frame(toy_atlas, time, frame):
    assert rows(toy_atlas, f"SELECT DISTINCT frame FROM nuclei_at('a', {time})") == [(frame,)]


@pytest.mark.parametrize("seed", range(3))
def test_against_a_plain_walk(tmp_path, seed):
    lineage = build_lineage(**random_links(seed, 60))
    add(tmp_path / "x", "e", lineage)
    atlas, cells = embryodb.open(tmp_path / "x"), range(len(lineage.cells))

    def above(cell):
        mother = int(lineage.cells.parent[cell])
        return [*above(mother), mother] if mother >= 0 else []

    def ask(column, call):
        query = f"SELECT one.cell, two.cell, found.{column} FROM cells one, cells two, {call} found"
        return sorted(rows(atlas, query if "two" in call else f"{query} WHERE one.cell = two.cell"))

    assert ask("cell", "ancestors('e', one.cell)") == [(a, a, b) for a in cells for b in above(a)]
    assert ask("cell", "descendants('e', one.cell)") == [
        (a, a, b) for a in cells for b in cells if a in above(b)
    ]
    clones = [(a, a, n) for n, b in zip(lineage.nucleus, lineage.cell, strict=True) for a in [*above(b), b]]
    assert ask("nucleus", "clone_nuclei('e', one.cell)") == sorted(clones)
    assert sorted((a, a, n) for a in cells for n in lineage.nucleus[lineage.clone(a)]) == sorted(clones)
    shared = {(a, b): {*above(a), a} & {*above(b), b} for a in cells for b in cells}
    assert ask("cell", "common_ancestor('e', one.cell, two.cell)") == [
        (*k, max(v)) for k, v in shared.items() if v
    ]
    linked = np.flatnonzero(lineage.predecessor >= 0)
    pairs = zip(lineage.nucleus[lineage.predecessor[linked]], lineage.nucleus[linked], strict=True)
    assert rows(atlas, "SELECT source, target FROM links ORDER BY ALL") == sorted(pairs)

    depth = tree.usual_depth(lineage.cells)
    usual = tree.founders(lineage.cells, depth) if depth else np.flatnonzero(lineage.cells.parent < 0)
    for founders in (None, list(cells[::2])):
        groups = {}
        for row in lineage.rows_at(lineage.frames[5]):
            line = [*above(lineage.cell[row]), lineage.cell[row]]
            if chosen := [cell for cell in line if cell in (founders or usual)]:
                groups.setdefault(chosen[-1], []).append(lineage.position[row])
        points = np.concatenate(list(groups.values()))
        within = sum(len(group) * np.var(group, axis=0).sum() for group in groups.values()) / len(points)
        call = f"lineage_variance('e', {lineage.times[5]}, founders := {founders or 'NULL'})"
        query = f"SELECT within, total, n_lineages FROM {call}"
        assert rows(atlas, query) == [
            pytest.approx((within, points.var(axis=0).sum(), len(groups)), rel=1e-5)
        ]


@pytest.mark.parametrize("around", ["FROM {}", "SELECT count(*) FROM {}", "FROM {} WHERE specimen = 'a'"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("descendants('a', 'Q')", "Specimen 'a' has no cell 'Q'"),
        ("descendants('a', 'aa')", "has no cell 'aa'"),
        ("descendants(NULL, 'A')", "no specimen"),
        ("ancestors('a', 7)", "has no cell '7'"),
        ("clone_nuclei('c', 'A')", "The atlas has no specimen 'c'"),
        ("common_ancestor('a', 'A', 'Q')", "has no cell 'Q'"),
        ("lineage_variance('a', '3h')", "outside the movie of 'a', which runs from 0.0 to 120.0"),
        ("lineage_variance('a', 'noon')", "'noon' is not a time"),
        ("lineage_variance('a', 0, founders := ['A', 'Q'])", "has no cell 'Q'"),
        ("nucleus_features('c')", "no specimen 'c'"),
    ],
)
def test_what_does_not_exist_is_an_error(shared_toy, around, call, message):
    with pytest.raises(EmbryoDBError, match=message):
        shared_toy.sql(around.format(call))


@pytest.fixture(scope="module")
def shared_toy(tmp_path_factory):
    path = tmp_path_factory.mktemp("toy") / "x"
    add(path, "a")
    return embryodb.open(path)


def test_an_empty_atlas_has_every_table_and_no_specimen(toy_atlas):
    embryodb.undo(toy_atlas, to=0)
    atlas = embryodb.open(toy_atlas)
    tables = set(atlas.sql("SHOW TABLES")["name"]) - {"runs"}
    assert {"nuclei", "links", "matches", "expression_states"} <= tables
    assert all(atlas.sql(f"FROM {table}").empty for table in tables)
    with pytest.raises(EmbryoDBError, match="no specimen 'a'"):
        atlas.sql("FROM descendants('a', 'A')")


def test_a_repeated_name_means_the_top_of_its_clone_or_is_refused(tmp_path):
    links = {"frame": [0, 1, 1, 0, 0], "parent": [-1, 0, 0, -1, -1], "position": np.zeros((5, 3))}
    add(
        tmp_path / "x",
        "e",
        lineage := build_lineage(**links, names=["E", "E", "E", "twin", "twin"]),
        time_calibrated=False,
    )
    assert len(rows(tmp_path / "x", "FROM descendants('e', 'E')")) == 2
    with pytest.raises(EmbryoDBError, match="2 cells of 'e' are named 'twin'"):
        embryodb.open(tmp_path / "x").sql("FROM descendants('e', 'twin')")
    assert lineage.clone("E") == slice(0, 3)
    for cell, fault in (("twin", "unrelated cells 3, 4"), ("e", "no cell"), (5, "no cell"), (-1, "no cell")):
        with pytest.raises(EmbryoDBError, match=fault):
            lineage.clone(cell)
    with pytest.raises(EmbryoDBError, match="count frames"):
        embryodb.open(tmp_path / "x").sql("FROM nuclei_at('e', '1 min')")
