import numpy as np
import pytest

from embryodb import EmbryoDBError
from embryodb.core.indexing import build_lineage
from tests.toys import random_links, toy


def test_the_toy_embryo():
    cells = toy().cells
    assert cells.name.tolist() == ["A", "Aa", "Aa1", "Aa2", "Aa3", "Ap", "B"]
    assert cells.parent.tolist() == [-1, 0, 1, 1, 1, 0, -1]
    assert cells.subtree_end.tolist() == [6, 5, 3, 4, 5, 6, 7]
    assert cells.fate.tolist() == ["division", "division", "end", "end", "end", "end", "loss"]
    assert cells.children(1) == [2, 3, 4]
    assert toy().rows_in([5, 5, 6], [4, 3, 9]).tolist() == [8, -1, -1]


@pytest.mark.parametrize("seed", range(20))
def test_cells_agree_with_a_plain_walk(seed):
    links = random_links(seed)
    children = {
        row: np.flatnonzero(links["parent"] == row).tolist() for row in range(-1, len(links["parent"]))
    }
    order, cells = [], []

    def walk(row, parent, generation):
        number = len(cells)
        cells.append([parent, generation, None])
        order.append((row, number))
        while len(children[row]) == 1:
            row = children[row][0]
            order.append((row, number))
        for child in children[row]:
            walk(child, number, generation + 1)
        cells[number][2] = len(cells)

    for root in children[-1]:
        walk(root, -1, 0)
    lineage = build_lineage(**links)
    assert list(zip(lineage.nucleus, lineage.cell, strict=True)) == order
    assert (
        np.column_stack([lineage.cells.parent, lineage.cells.generation, lineage.cells.subtree_end]).tolist()
        == cells
    )
    linked_from = np.where(lineage.predecessor < 0, -1, lineage.nucleus[lineage.predecessor])
    assert (linked_from == links["parent"][lineage.nucleus]).all()
    assert (lineage.position == links["position"][lineage.nucleus]).all()


def test_a_cell_with_several_names_keeps_them_all():
    lineage = build_lineage(
        frame=[0, 1, 2, 3], position=np.zeros((4, 2)), parent=[-1, 0, 1, 2], names=["x", "y", " y", ""]
    )
    assert lineage.cells.name.tolist() == ["y"]
    assert lineage.features["name"].to_pylist() == ["x", "y", " y", ""]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parent": [2, 0, 1]}, "row 1: the links form a cycle through row 1, row 3, row 2"),
        ({"parent": [-1, 2, 0]}, "row 2: this nucleus is in frame 1, but its parent .row 3. is in frame 2"),
        ({"ids": ["a", "b", "a"]}, "row 3: duplicate id a, which is also at row 1"),
        ({"position": [[0, 0], [np.nan, 0], [0, 0]]}, "row 2: .* is no position"),
        ({"frame_times": {0: 0, 1: 5, 2: 5}}, "Frame 2 is no later"),
    ],
)
def test_faults_name_their_row(change, message):
    with pytest.raises(EmbryoDBError, match=message):
        build_lineage(**{"frame": [0, 1, 2], "position": np.zeros((3, 3)), **change})
