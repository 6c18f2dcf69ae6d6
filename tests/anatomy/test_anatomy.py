"""Annotations, axes, neighbours, divisions and migration, on embryos whose answers are known."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

import embryodb
from embryodb import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts
from embryodb.core.names import mother_name, name_key, standard_name
from embryodb.pooling.axes import anatomical_axes
from embryodb.simulate import fix, make_individual, make_species
from embryodb.store.annotations import shares
from tests.toys import add, assert_valid, random_links, rows


def table(path, *lines):
    path.write_text("\n".join(lines))
    return path


def annotated(atlas, specimen, key):
    query = f"SELECT name, value, round(share::DOUBLE, 3) FROM cell_annotations WHERE specimen = '{specimen}'"
    return set(rows(atlas, f"{query} AND key = '{key}'"))


def gut():
    """EMS divides into MS and E, and E into Ea and Ep."""
    names = ["EMS", "MS", "E", "MS", "Ep", "Ea"]
    position = [(0, 0, 0), (-1, 0, 0), (1, 0, 0), (-1, 0, 0), (1, 3, 4), (1, 0, 0)]
    return build_lineage(
        frame=[0, 1, 1, 2, 2, 2],
        parent=[-1, 0, 0, 1, 2, 2],
        position=position,
        names=names,
        volume=[8, 5, 3, 5, 1, 2.0],
    )


def test_systematic_names():
    assert [standard_name(name) for name in ("abALP", "AB pla", "a7.0004_", "B7.0009*", "F1.2", "a7.0")] == [
        *("ABalp", "ABpla", "A7.4", "b7.9*", None, None)
    ]
    assert [mother_name(name) for name in ("Ea", "E", "P0", "a7.0004*", "a4.2", "A3.1")] == [
        *("E", "EMS", None, "A6.2*", "A3.1", None)
    ]
    assert name_key("A7.4") == name_key("a7.0004_") != name_key("a7.0004*") and name_key("ea") == "ea"


def test_conklins_names_link_cells_and_find_them_in_any_spelling(tmp_path):
    cells = [
        "b6.0003_,0,0,0,0",
        "b6.0003*,0,0,9,0",
        "b7.0005_,1,0,0,0",
        "b7.0006_,1,1,0,0",
        "b6.0003*,1,0,9,0",
    ]
    embryodb.import_(atlas := tmp_path / "a", table(tmp_path / "e.csv", "cell,frame,x,y,z", *cells))
    for spelling in ("B6.3", "b6.0003_"):
        assert len(rows(atlas, f"FROM descendants('e', '{spelling}')")) == 2
    assert rows(atlas, "FROM descendants('e', 'B6.3*')") == []


@pytest.mark.parametrize("seed", range(4))
def test_shares_are_those_of_a_plain_walk(seed):
    cells, rng = build_lineage(**random_links(seed)).cells, np.random.default_rng(seed)
    given = {int(cell): "xyz"[cell % 3] for cell in rng.choice(len(cells), 15)}

    def value(cell):
        return given.get(cell) or (None if cells.parent[cell] < 0 else value(cells.parent[cell]))

    slow = dict.fromkeys(given.items(), 1.0)
    for cell in set(range(len(cells))) - given.keys():
        leaves = [value(one) for one in range(cell, cells.subtree_end[cell]) if not cells.children(one)]
        slow |= {(cell, said): leaves.count(said) / len(leaves) for said in leaves if said}
    cell, said, share = shares(cells.parent, given)
    assert dict(zip(zip(cell.tolist(), said.to_pylist(), strict=True), share, strict=True)) == pytest.approx(
        slow
    )


def test_annotations_reach_a_movie_from_before_and_after_it(tmp_path):
    add(atlas := tmp_path / "a", "e", gut())
    lines = ["Eal;gut;", "ear;gut;", "E pl;gut;", "MSaa;pharynx;yes", "P1;;no", "Cpa;muscle;"]
    report = embryodb.curate(atlas, "e", annotations=table(tmp_path / "f.csv", "Cell;tissue;dies", *lines))
    assert report.recorded == {"annotation": 7}
    assert annotated(atlas, "e", "tissue") == {
        *[("Ea", "gut", 1), ("Ep", "gut", 0.5), ("E", "gut", 0.75), ("MS", "pharynx", 0.333)],
        *[("EMS", "gut", 0.429), ("EMS", "pharynx", 0.143)],
    }
    assert {("E", "no", 1), ("MS", "yes", 0.333)} < annotated(atlas, "e", "dies")
    assert embryodb.curate(atlas, "e", annotations=tmp_path / "f.csv").recorded == {}
    add(atlas, "e", gut())
    assert ("E", "gut", 0.75) in annotated(atlas, "e", "tissue")
    table(tmp_path / "f.csv", "cell,key,value", "Eaz,tissue,gut", "MS,tissue,muscle")
    assert embryodb.curate(atlas, "e", annotations=tmp_path / "f.csv").unrelated == ["Eaz", "Cpa"]
    assert ("MS", "muscle", 1) in annotated(atlas, "e", "tissue")
    assert_valid(atlas)


def test_divisions_and_migration_by_hand(tmp_path):
    add(atlas := tmp_path / "a", "e", gut())
    found = rows(atlas, "SELECT name, time, dx, dy, dz, volume_ratio FROM divisions ORDER BY time")
    assert found == [("EMS", 0.5, -1, 0, 0, pytest.approx(0.6)), ("E", 1.5, 0, 0.6, 0.8, 2)]
    found = rows(atlas, "SELECT name, ancestor_name, dy, distance FROM migration('e', 1, 2) ORDER BY 1")
    assert found == [("Ea", "E", 0, 0), ("Ep", "E", 3, 5), ("MS", "MS", 0, 0)]
    assert rows(atlas, "SELECT name, source FROM neighbours('e', 'MS', 1)") == [("E", "estimated")]
    for query, words in (
        ("migration('e', 2, 1)", "earlier time first"),
        ("neighbours('e', 'E', 2)", "no nucleus"),
    ):
        with pytest.raises(EmbryoDBError, match=words):
            embryodb.open(atlas).sql(f"FROM {query}")


def test_neighbours_and_depth_in_a_lattice(tmp_path):
    points = 4.0 * np.indices((5, 5, 5)).reshape(3, -1).T
    later = points.copy()
    later[[12, 62]] = later[[62, 12]]  # the middle of a face, and of the cube
    lattice = build_lineage(
        frame=np.repeat([0, 1], 125), parent=np.r_[[-1] * 125, :125], position=np.r_[points, later]
    )
    add(atlas := tmp_path / "a", "e", lattice)
    found = rows(atlas, "SELECT cell, area FROM neighbours('e', 62, 0) WHERE probability > 0.9")
    assert dict(found) == pytest.approx(dict.fromkeys([37, 57, 61, 63, 67, 87], 16), rel=0.15)
    found = dict(rows(atlas, "SELECT cell, depth_change FROM migration('e', 0, 1) WHERE distance > 0"))
    assert found == pytest.approx({12: 8, 62: -8}, abs=0.5)
    add(atlas, "masks", replace(lattice, contacts=Contacts(np.array([[0, 124]]), np.array([7.0]))))
    assert rows(atlas, "SELECT cell, area, probability, source FROM neighbours('masks', 62, 0)") == [
        (0, 7, 1, "measured")
    ]


@pytest.fixture(scope="module")
def species():
    return make_species(1, cells=80, founders=12)


@pytest.mark.parametrize("mirrored", [False, True])
def test_axes_follow_an_embryo_that_rolls(species, mirrored):
    still = make_individual(species, 0).lineage
    roll = Rotation.from_rotvec(np.outer(still.frame / still.frames[-1], [1.0, 0.2, 0]))
    rolling = replace(still, position=roll.apply(still.position * [1, 1, -1 if mirrored else 1]) + 50)
    first = still.rows_at(0)
    cells = still.cell[first][
        np.r_[still.position[first].argmax(axis=0), still.position[first].argmin(axis=0)]
    ]
    sides = np.r_[np.eye(3), -np.eye(3)]
    placed = []
    for lineage in (still, rolling):
        matrices = anatomical_axes(lineage, cells, sides)[lineage.frame_index]
        placed.append(np.einsum("nij,nj->ni", matrices[:, :3, :3], lineage.position) + matrices[:, :3, 3])
    assert np.allclose(*placed, atol=0.05)
    assert (np.diag(np.corrcoef(placed[0].T, still.position.T)[:3, 3:]) > 0.85).all()


def test_a_pool_keeps_its_axes_and_shares_annotations(tmp_path, species):
    atlas = tmp_path / "a"
    for seed in range(3):
        individual = make_individual(species, seed)
        lineage = individual.lineage
        clone = lineage.cells.name[lineage.cells.root[lineage.cell]] == species.name[0]
        add(atlas, f"e{seed}", replace(lineage, features={"fate": pa.array(np.where(clone, "gut", "skin"))}))
    add(atlas, "stain", fix(individual, lineage.times[-3]).lineage, kind="fixed")
    embryodb.pool(atlas, "e0", "e1")
    embryodb.register(atlas, "stain")
    assert (species.name[0], "gut", 1) in annotated(atlas, "canonical", "fate")
    assert {value for _, value, _ in annotated(atlas, "stain", "fate")} == {"gut", "skin"}

    def distances():
        """Between the stain's nuclei, once registered, and those of the canonical frame that it matches."""
        ((time,),) = rows(atlas, "SELECT target_time FROM registrations WHERE specimen = 'stain'")
        stain, canonical = map(embryodb.open(atlas).lineage, ("stain", "canonical"))
        moved = embryodb.transform_points(atlas, "stain", stain.position, to="canonical")
        return pdist(np.r_[moved, canonical.position[canonical.rows_near(time)]])

    def sides():
        query = """SELECT specimen, name, avg(x), avg(z)
            FROM anatomical_nuclei JOIN cells USING (specimen, cell) GROUP BY ALL"""
        return {(specimen, name): place for specimen, name, *place in rows(atlas, query)}

    first = lineage.rows_at(0)
    ends = [
        lineage.cells.name[lineage.cell[first[np.argsort(lineage.position[first, axis])[[0, -1]]]]]
        for axis in (1, 0)
    ]
    lines = [f"{ends[0][0]},Anterior", f"{ends[0][1]},p", f"{ends[1][0]},ventral", f"{ends[1][1]},dorsal"]
    before = distances()
    with pytest.raises(EmbryoDBError, match="only one axis"):
        embryodb.curate(atlas, "canonical", axes=table(tmp_path / "s.csv", "cell,side", *lines[:2]))
    embryodb.curate(atlas, "canonical", axes=table(tmp_path / "s.csv", "cell,side", *lines))
    assert distances() == pytest.approx(before, abs=0.2)
    assert_valid(atlas)
    for members in (["e0", "e1"], ["e0", "e1", "e2"]):
        embryodb.pool(atlas, members)
        found = sides()
        for specimen in ("canonical", *members):
            assert found[specimen, ends[0][0]][0] < -10 < 10 < found[specimen, ends[0][1]][0]
            assert found[specimen, ends[1][0]][1] < -10 < 10 < found[specimen, ends[1][1]][1]
    shown = rows(
        atlas, f"SELECT probability, n_embryos FROM neighbours('canonical', '{species.name[0]}', 10)"
    )
    assert shown[0] == (1, 3) and {round(3 * share, 6) for share, count in shown if count == 3} <= {1, 2, 3}


def test_conflicts_are_accepted(tmp_path, species):
    atlas, lineages = tmp_path / "a", [make_individual(species, seed).lineage for seed in range(4)]
    right = lineages[0].cells.name.copy()
    wrong, (one, other) = right.copy(), np.flatnonzero(lineages[0].cells.parent < 0)[:2] + 1
    wrong[[one, other]] = wrong[[other, one]]
    lineages[0] = replace(lineages[0], cells=replace(lineages[0].cells, name=wrong, given_name=wrong))
    for number, lineage in enumerate(lineages):
        add(atlas, f"e{number}", lineage)
    embryodb.pool(atlas)
    assert embryodb.curate(atlas, "e0", accept_conflicts=True).recorded == {"name": 2}
    assert embryodb.open(atlas).lineage("e0").cells.given_name.tolist() == right.tolist()
