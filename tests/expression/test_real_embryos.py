"""The main job and the worked example, on the EPIC movies."""

import re
import runpy
import sys
from pathlib import Path

import embryodb
from embryodb.cli import main

PHARYNX = ("ABalpa", "ABara", "MSaa", "MSpa")


def test_pha4_comes_on_in_pharynx_precursors_and_not_in_c(data, tmp_path):
    path, files = (
        str(tmp_path / "worm.atlas"),
        sorted((data / "lineage/celegans_epic").glob("CD*pha*.csv.gz")),
    )
    main(
        [
            "import",
            path,
            *map(str, files),
            "--voxel-size",
            "1,0.09,0.09",
            "--frame-minutes",
            "1",
            "--gene",
            "pha-4",
        ]
    )
    main(["pool", path])
    main(["express", path, "--on", "canonical"])
    atlas = embryodb.open(path)
    onsets = atlas.sql("FROM onsets('canonical', 'pha-4')").name
    assert all(onsets.str.startswith(lineage).any() for lineage in PHARYNX)
    assert onsets[:10].str.startswith(PHARYNX).all()
    assert not onsets.str.startswith(("C", "D", "P")).any()
    in_c = """SELECT max(probability) AS p FROM expression_states
        JOIN descendants('canonical', 'C') USING (specimen, cell)"""
    assert atlas.sql(in_c).p[0] < 0.5
    assert atlas.sql("FROM replicate_agreement WHERE NOT used").specimen.tolist() == [
        "CD20080117_pha-4_3e3_9"
    ]


def test_the_example_finds_pha4_and_cnd1_in_different_cells(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["example", str(data / "lineage/celegans_epic"), str(tmp_path / "a.atlas")]
    )
    runpy.run_path(str(Path(__file__).parents[2] / "examples/pha4_and_cnd1.py"))
    overlap = capsys.readouterr().out.partition("Overlap")[2]
    cells = {genes: int(count) for genes, count in re.findall(r"(\S.*\S) +(\d+)$", overlap, re.M)}
    assert cells["pha-4"] > 50
    assert cells["cnd-1"] > 20
    assert cells.get("cnd-1 and pha-4", 0) < 10
