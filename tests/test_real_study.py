"""The worked examples on real data."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.toys import assert_valid, rows


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, folder):
        monkeypatch.setattr(sys, "argv", ["", str(folder), str(tmp_path / "x.atlas")])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))
        return tmp_path / "x.atlas"

    return run


def test_all_epic_embryos_make_one_canonical_embryo_with_their_genes(data, example):
    atlas = example("all_worms.py", data / "lineage" / "celegans_epic")
    assert rows(atlas, "SELECT count(*) FROM registrations WHERE status = 'ok'")[0][0] >= 68
    # Textbook patterns: gut, body muscle, and the ABa lineage.
    for gene, founders in {
        "end-1": ["E"],
        "elt-7": ["E"],
        "hlh-1": ["MS", "C", "D"],
        "tbx-37": ["ABa"],
    }.items():
        [(inside, cells)] = rows(
            atlas,
            """SELECT count(DISTINCT cell) FILTER (cell IN (
                SELECT n.cell FROM (SELECT unnest($2) AS top), clone_nuclei('canonical', top) n)), count(DISTINCT cell)
            FROM expression_states WHERE gene = $1 AND state = 1 AND evidence = 'observed'""",
            gene,
            founders,
        )
        assert inside >= 0.9 * cells and cells >= 15, gene


def test_ascidian_stereotypy(data, example):
    atlas = example("ascidians.py", data / "lineage" / "phallusia_astec")
    query = (
        "SELECT count(*), median(sqrt(position_variance)) FROM stereotypy('canonical') WHERE level = 'cell'"
    )
    [(cells, spread)] = rows(atlas, f"{query} AND n_embryos = 5")
    assert cells > 250 and 1 < spread < 15  # µm; a cell is about 20 across
    assert_valid(atlas)


def test_sequenced_cells_onto_the_fly(data, example, capsys):
    example("fly.py", data / "scrna" / "bdtnp")
    assert float(capsys.readouterr().out.split()[-1]) > 0.8
