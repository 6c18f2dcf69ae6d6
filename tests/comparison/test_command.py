import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import embryodb
from embryodb.atlas import transaction
from embryodb.cli import main
from embryodb.core.indexing import build_lineage
from tests.comparison.embryos import movie, store
from tests.toys import assert_valid, rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def study(compared, tmp_path):
    return shutil.copytree(compared, tmp_path / "study.atlas")


def row(atlas, level, name, measure):
    query = "FROM differences WHERE (level, name, measure) = (?, ?, ?)"
    (found,) = embryodb.open(atlas).sql(query, [level, name, measure]).itertuples()
    return found


def test_rows_hold_the_phenotype_and_its_values(compared):
    quick = row(compared, "cell", "Laa", "cycle_length")
    assert (quick.comparison, quick.condition, quick.n, quick.n_control) == ("strain", "mut", 2, 4)
    assert quick.ci_low < np.log2(0.6) < quick.ci_high and quick.p <= quick.q < 0.05
    assert (
        row(compared, "clade", "Na", "expression").mean
        / row(compared, "clade", "Na", "expression").mean_control
        < 0.35
    )
    values = """SELECT is_control, count(*), avg(value) FROM embryo_values
        WHERE (level, name, measure) = ('cell', 'Laa', 'cycle_length')"""
    assert rows(compared, f"{values} GROUP BY 1 ORDER BY 1") == [
        (False, 2, pytest.approx(quick.mean)),
        (True, 4, pytest.approx(quick.mean_control)),
    ]
    assert_valid(compared)


def test_the_report_confounding_and_retirement(study, capsys):
    assert (
        main(["compare", str(study), "--by", "STRAIN", "--control", "WT", "--batch", "day", "--name", "n"])
        == 0
    )
    out = capsys.readouterr().out
    assert "mut (2 embryos) against wt (4)" in out and "confounded with day" in out
    assert rows(study, "SELECT comparison, confounded FROM comparisons ORDER BY 1") == [
        ("n", True),
        ("strain", False),
    ]
    commits = embryodb.open(study).snapshot.manifest["commit"]
    assert len(embryodb.compare(study, by="strain", control="wt").table) > 500
    assert embryodb.open(study).snapshot.manifest["commit"] == commits
    embryodb.annotate(study, "wt0", set="strain=other")
    assert rows(study, "SELECT count(*) FROM differences") == [(0,)]


def test_a_batch_column_takes_out_what_batches_share(tmp_path):
    """Most mutants are from the day on which the clone L is slow."""
    days = {("mut", 1): 3, ("mut", 0): 1, ("wt", 1): 1, ("wt", 0): 4}
    groups = [key for key, count in days.items() for _ in range(count)]
    store(
        atlas := tmp_path / "a.atlas",
        {
            f"e{seed}": (
                (movie(seed, until=100, cycles={"L": 1 + 0.3 * day})[0], None),
                {"strain": strain, "batch": day},
            )
            for seed, (strain, day) in enumerate(groups)
        },
    )
    embryodb.compare(atlas, by="strain", control="wt")
    clade = row(atlas, "clade", "L", "cycle_length")
    assert abs(clade.effect) < 0.06 and clade.q > 0.05 and clade.mean > 1.1 * clade.mean_control


def test_lineages_without_positions_and_one_control(tmp_path):
    lineages = [movie(seed, until=100, cycles={"L": factor})[0] for seed, factor in enumerate((1, 0.5))]
    bare = [replace(one, position=one.position * np.nan) for one in lineages]
    store(
        atlas := tmp_path / "a.atlas",
        {f"e{dose}": ((one, None), {"dose": dose * 0.5}) for dose, one in enumerate(bare)},
    )
    assert "no p-values" in str(embryodb.compare(atlas, by="dose", control="0.0"))
    assert rows(atlas, "SELECT list(DISTINCT measure ORDER BY measure), count(p) FROM differences") == [
        (["cycle_length", "pace", "presence"], 0)
    ]
    assert row(atlas, "cell", "La", "cycle_length").effect == pytest.approx(-1, abs=0.25)


def test_unnamed_movies_and_stains_are_compared_through_their_matches(tmp_path):
    atlas, (target, _) = tmp_path / "a.atlas", movie(99, until=100)
    store(atlas, {"target": ((target, None), {})})
    number, matches = {name: cell for cell, name in enumerate(target.cells.name)}, {}
    for seed in range(12):
        stain, mutant = seed >= 6, seed % 3 == 0
        lineage, values = movie(
            seed, until=100, **({"cycles": {"L": 0.7}, "levels": {"Na": 0.2}} if mutant else {})
        )
        names = lineage.cells.name
        if stain:
            last = lineage.rows_at(85)
            names, values = names[lineage.cell[last]], values[last]
            lineage = build_lineage(frame=0 * last, position=lineage.position[last])
        nameless = np.full(len(names), None)
        lineage = replace(lineage, cells=replace(lineage.cells, name=nameless, given_name=nameless))
        own = {"stained" if stain else "filmed": "mut" if mutant else "wt"}
        store(atlas, {f"e{seed}": ((lineage, values), own)}, "fixed" if stain else "live")
        matches[f"e{seed}"] = np.array(
            [(cell, number[name]) for cell, name in enumerate(names) if name in number]
        )
    assert "share no named cell" in str(embryodb.compare(atlas, by="filmed", control="wt"))
    with pytest.raises(embryodb.EmbryoDBError, match="has matches in target"):
        embryodb.compare(atlas, by="filmed", control="wt", on="target")
    with transaction(atlas, "register", {}) as run:
        for name, (cell, partner) in ((name, pairs.T) for name, pairs in matches.items()):
            columns = {
                "cell": cell,
                "target_cell": partner,
                "rank": 0 * cell + 1,
                "probability": 0 * cell + 0.9,
            }
            frame = target.frame[target.cells.last_row[partner]]
            run.put("matches", columns | {"target_frame": frame}, specimen=name, target="target")
            run.put(
                "transforms", {"frame": [0], "matrix": [np.eye(4).ravel()]}, specimen=name, target="target"
            )
    for column in ("filmed", "stained"):
        embryodb.compare(atlas, by=column, control="wt", on="target")
    found = "SELECT comparison, measure FROM differences WHERE level = 'clade' AND name IN ('L', 'Na') AND q < 0.05"
    assert sorted(rows(atlas, found)) == [
        ("filmed", "cycle_length"),
        ("filmed", "expression"),
        ("stained", "expression"),
    ]
    assert embryodb.plot_effects(atlas, comparison="stained", gene="g").axes[0].get_ylabel() == "Time (min)"


@pytest.mark.parametrize("as_names", [False, True])
def test_embryos_without_identity_are_compared_by_counts_shares_and_levels(tmp_path, as_names):
    rng, specimens = np.random.default_rng(0), {}
    for seed in range(12):
        inner, count = (30 if seed < 5 else 10) + seed % 3, 100 + seed % 4
        kinds = pa.array(["inner"] * inner + ["outer"] * (count - inner))
        labels = {"names": kinds} if as_names else {"features": {"fate": kinds}}
        lineage = build_lineage(frame=[0] * count, position=rng.random((count, 3)), **labels)
        values = rng.normal(0, 1, count) + (np.arange(count) < inner) * (200 if seed < 5 else 100)
        specimens[f"e{seed}"] = (lineage, values), {"drug": "yes" if seed < 5 else "no"}
    store(atlas := tmp_path / "a.atlas", specimens, "fixed")
    embryodb.compare(atlas, by="drug", control="no")
    assert rows(atlas, "SELECT DISTINCT level FROM differences") == [("embryo",)]
    assert row(atlas, "embryo", "inner", "presence").effect == pytest.approx(20, abs=0.5)
    assert row(atlas, "embryo", "share of inner", "presence").effect == pytest.approx(0.2, abs=0.01)
    assert row(atlas, "embryo", "inner", "expression").effect == pytest.approx(1, abs=0.03)
    assert row(atlas, "embryo", "embryo", "presence").q > 0.05
    assert len(embryodb.plot_cell(atlas, cell="inner").axes[0].lines[1].get_ydata()) == 5


def test_a_cell_type_is_counted_wherever_cells_were_sorted(tmp_path):
    """One drug leaves a single type, the other's embryos were not sorted, and two columns share their labels."""
    rng, specimens = np.random.default_rng(0), {}
    for seed, drug in enumerate(["none", "pure", "unsorted"] * 3):
        place, inner = np.arange(40 + seed), 10 * (drug == "none")
        columns = {"fate": np.where(place < inner, "inner", "outer")}
        columns |= {key: np.where(place < count, "on", "off") for key, count in (("a", 5), ("b", 20))}
        features = {key: pa.array(one) for key, one in columns.items() if drug != "unsorted"}
        lineage = build_lineage(frame=0 * place, position=rng.random((len(place), 3)), features=features)
        specimens[f"e{seed}"] = (lineage, None), {"drug": drug}
    store(atlas := tmp_path / "a.atlas", specimens, "fixed")
    embryodb.compare(atlas, by="drug", control="none")
    means = (
        "SELECT name, mean FROM differences WHERE condition = '{}' AND name NOT SIMILAR TO 'share.*|.*off'"
    )
    assert dict(rows(atlas, means.format("pure"))) == {
        "embryo": 44,
        "inner": 0,
        "outer": 44,
        "a on": 5,
        "b on": 20,
    }
    assert dict(rows(atlas, means.format("unsorted"))) == {"embryo": 45}


def test_embryos_that_inform_no_effect_are_named(study):
    embryodb.annotate(study, "wt0", set="day=7")
    note = str(embryodb.compare(study, by="strain", control="wt", batch="day"))
    assert "not in effects: wt1, wt2, wt3" in note and "confounded" not in note
    assert "confounded with strain" in str(embryodb.compare(study, by="strain", control="wt", batch="strain"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--by genotype --control wt", "own columns are day, strain"),
        ("--by strain --control N2", "Its values are mut, wt"),
        ("--by kind --control live", "nothing to compare it with"),
        ("--by strain --control wt --batch week", "No specimen has a value for 'week'"),
        ("--by strain --control wt --gene h", "The genes are: g"),
        ("--by strain --control wt --on nope", "has no specimen 'nope'"),
        ("--by strain --control wt --cell-type fate", "No fixed specimen has the feature fate"),
    ],
)
def test_mistakes_name_their_cure(compared, capsys, words, message):
    assert main(["compare", str(compared), *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_lit_1_makes_e_like_ms(data, tmp_path):
    folder, atlas, size = data / "lineage" / "celegans_murray", tmp_path / "a.atlas", (0.5, 0.087, 0.087)
    embryodb.import_(atlas, sorted(folder.glob("wild_type/CD*")), voxel_size=size, set="strain=wt")
    embryodb.import_(
        atlas, sorted(folder.glob("CD*")), voxel_size=size, frame_minutes=1.5, set="strain=lit-1"
    )
    assert "E resembles MS" in str(embryodb.compare(atlas, by="strain", control="wt"))
    quick = """SELECT name FROM differences
        WHERE (level, measure) = ('cell', 'cycle_length') AND q < 0.05 AND effect < -0.5"""
    assert {"Ea", "Ep", "Eal", "Ear", "Epl", "Epr"} <= {name for (name,) in rows(atlas, quick)}
    assert {"AB", "ABa", "EMS", "MS", "E", "C", "D", "P4"} <= {
        name
        for (name,) in rows(
            atlas, "SELECT name FROM differences WHERE (level, measure) = ('clade', 'cycle_length')"
        )
    }
    names = {
        text.get_text() for text in embryodb.plot_tree(atlas, embryodb.open(atlas).specimens[0]).axes[0].texts
    }
    assert {"ABa", "ABp", "EMS", "P2", "MS", "E", "C", "P3", "D", "P4"} <= names
