"""`stereotypy`, `deviations` and the command's refusals."""

from dataclasses import replace

import numpy as np
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.simulate import disguise
from testbed.pooling_trials import part, store
from tests.toys import files_of, rows


def in_clone(lineage, name):
    return np.char.startswith(lineage.cells.name[lineage.cell].astype(str), name)


@pytest.fixture(scope="module")
def study(tmp_path_factory, embryos):
    """Five embryos, of which two lack F03a, and a mutant in which F01a has moved and F09p is gone."""
    own = [part(one, ~in_clone(one, "F03a")) for one in embryos[:2]] + embryos[2:5]
    mutant = replace(embryos[5], position=embryos[5].position + 16 * in_clone(embryos[5], "F01a")[:, None])
    specimens = {f"e{index}": one for index, one in enumerate(own)} | {
        "mutant": disguise(part(mutant, ~in_clone(mutant, "F09p"))),
        "fixed": disguise(embryos[0], frame=3),
        "loose": build_lineage(frame=embryos[0].frame, position=embryos[0].position),
        "voxels": replace(embryos[0], position=embryos[0].position * [10, 10, 1], space="unknown"),
    }
    atlas = store(tmp_path_factory.mktemp("study") / "study.atlas", specimens)
    embryodb.pool(atlas, "e0", "e1", "e2", "e3", "e4", compare=["mutant"])
    return atlas


def test_stereotypy_of_cells_repeats_the_tables(study):
    query = """SELECT s.position_variance, p.variance, s.division_time_variance, c.variance
        FROM stereotypy('canonical') s
        JOIN (SELECT cell, avg(cov_xx + cov_yy + cov_zz) AS variance FROM canonical_positions GROUP BY 1) p USING (cell)
        JOIN (SELECT target_cell AS cell, var_samp(division_time) AS variance FROM member_cells
            WHERE specimen <> 'mutant' GROUP BY 1) c USING (cell)
        WHERE level = 'cell' AND c.variance IS NOT NULL"""
    found = np.array(rows(study, query))
    assert len(found) > 50
    assert found[:, [0, 2]] == pytest.approx(found[:, [1, 3]])


def test_stereotypy_of_lineages_counts_each_embryos_cells(study):
    atlas, founders = embryodb.open(study), ["F03", "F04a"]
    table = atlas.sql("FROM stereotypy('canonical', founders := ?) WHERE level = 'lineage'", [founders])
    assert set(table["name"]) == set(founders)
    row = table[table["name"] == "F03"].iloc[-8]
    counts = []
    for name in ("e0", "e1", "e2", "e3", "e4"):
        knots = np.array(rows(study, "SELECT target_time, time FROM time_warps WHERE specimen = ?", name))
        one = atlas.lineage(name)
        frame = np.abs(one.times - np.interp(row["time"], *knots.T)).argmin()
        counts.append(np.count_nonzero(in_clone(one, "F03") & (one.frame == frame)))
    assert len(set(counts)) > 1
    assert (row["n_embryos"], row["cell_count_mean"], row["cell_count_variance"]) == pytest.approx(
        (5, np.mean(counts), np.var(counts, ddof=1))
    )


def test_deviations_rank_what_a_mutant_changed(study, embryos):
    ranked = rows(study, "SELECT name, status, deviation FROM deviations('mutant')")
    odd = [(name, status) for name, status, deviation in ranked if deviation > 4.5]
    assert {("F01a", "present"), ("F09p", "missing")} <= set(odd)
    assert all(name.startswith(("F01a", "F09p")) for name, _ in odd)
    assert rows(study, "SELECT max(n_embryos) FROM canonical_cells") == [(5,)]
    assert rows(study, "SELECT median(deviation) BETWEEN 1 AND 2.5 FROM deviations('e3')") == [(True,)]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("FROM stereotypy('e0')", "no canonical specimen"),
        ("FROM stereotypy('canonical', founders := ['nope'])", "nope"),
        ("FROM deviations('fixed')", "not matched"),
        ("FROM deviations('e0', canonical := 'nope')", "no specimen 'nope'"),
    ],
)
def test_a_query_names_its_fault(study, query, message):
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.open(study).sql(query)


@pytest.mark.parametrize(
    ("specimens", "options", "message"),
    [
        (["e0", "e9"], {}, "no specimen 'e9'"),
        (["e0", "fixed"], {}, "`register` the fixed"),
        (["e0", "canonical"], {}, "a pool already"),
        (["e0", "loose"], {}, "loose has no tracks"),
        (["e0", "voxels"], {}, "--voxel-size"),
        (["e0"], {"name": "e1"}, "another --name"),
        (["e0"], {"compare": ["e0"]}, "no live specimen"),
        (["e0", "e1"], {"time": "temperature"}, "annotate --temperature"),
        (["e0", "e1"], {"temperature": 20}, "annotate --temperature"),
        (["e0", "e1"], {"q10": 0}, "--q10"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(study, specimens, options, message):
    before = files_of(study)
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.pool(study, *specimens, **options)
    assert files_of(study) == before
