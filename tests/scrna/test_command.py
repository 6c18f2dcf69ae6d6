import runpy
import shutil
from pathlib import Path
from unittest.mock import patch

import anndata
import numpy as np
import pandas as pd
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.atlas import transaction
from embryodb.commands.map_scrna.markers import read_markers
from embryodb.commands.values import store_values
from embryodb.formats.counts.files import read_counts
from embryodb.scrna import parameters
from embryodb.simulate import make_genes, make_individual, make_species
from testbed import scrna_cases, scrna_worm
from tests.scrna.sheets import GENES, MARKERS, add_sheet, imputed, mapped, run, tissue
from tests.toys import add, assert_valid


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with a mapped atlas and its counts, and the truth."""
    folder = tmp_path_factory.mktemp("sheet")
    truth = add_sheet(folder / "a.atlas", stage="16h")
    position, counts = tissue(200, 2)
    counts["side"] = np.where(position[:, 0] < 50, "=left", "right")
    counts.rename(columns={"g0": "G0"}).to_csv(folder / "counts.csv")
    assert (
        run("map-scrna", folder / "a.atlas", folder / "counts.csv", "--on", "sheet", "--label", "side") == 0
    )
    return folder, truth


@pytest.fixture
def atlas(study, tmp_path):
    return shutil.copytree(study[0], tmp_path / "copy") / "a.atlas"


def sql(atlas, query):
    return embryodb.open(atlas).sql(query)


def test_sql_gives_the_imputation_in_the_units_of_the_counts(study):
    folder, truth = study
    found = imputed(folder / "a.atlas")[GENES]
    assert found.corrwith(truth).median() > 0.9
    lineage = embryodb.open(folder / "a.atlas").lineage("sheet")
    counts = read_counts(folder / "counts.csv").matrix.toarray()
    np.testing.assert_allclose(found, mapped(lineage.position, truth[MARKERS] > 0.4, counts)[1], atol=0.005)
    assert set(sql(folder / "a.atlas", "FROM expression_scores")["gene"]) == set(MARKERS)
    assert_valid(folder / "a.atlas")


def test_labels_land_on_their_side(study):
    best = sql(study[0] / "a.atlas", "FROM imputed_labels JOIN nuclei USING (specimen, cell) WHERE rank = 1")
    assert len(best) == 150
    assert ((best["label"] == "=left") == (best["x"] < 50)).mean() > 0.9
    assert best.query("abs(x - 50) < 3")["probability"].mean() < best.query("x < 30")["probability"].mean()


def test_mapping_again_replaces_the_stage_and_reports_its_accuracy(atlas, capsys):
    options = ["--time", "16h", "--marker", "G1", "--marker", "g2", "--average", "--select", "side=right"]
    assert run("map-scrna", atlas, atlas.with_name("counts.csv"), "--on", "sheet", *options) == 0
    (stored,) = sql(atlas, "FROM scrna_mappings").itertuples()
    assert (
        f"Leave-one-marker-out accuracy (Pearson's r): median {stored.accuracy:.2f}"
        in capsys.readouterr().out
    )
    assert list(sql(atlas, "FROM scrna_markers")["gene"]) == ["g1", "g2"]
    assert stored.n_sequenced == len(sql(atlas, "FROM scrna_cells")) < 120
    assert sql(atlas, "FROM imputed_labels").empty


def test_new_markers_retire_the_mapping(atlas):
    add_sheet(atlas, replace=True)
    assert sql(atlas, "FROM imputed_expression").empty
    assert_valid(atlas)


def test_useless_markers_are_named_and_genes_that_differ_in_case_stay_apart(atlas):
    counts = tissue(60, 2)[1].drop(columns=["g3", "g4"]).assign(g2=1.0, g1=0.0, G0=7.0)
    counts.to_csv(path := atlas.with_name("c.csv"))
    report = embryodb.map_scrna(atlas, path, on="sheet")
    assert report.accuracy == {"g0": None}
    assert "not in c.csv: g3, g4" in str(report) and "same in all sequenced cells: g1, g2" in str(report)
    assert (imputed(atlas)["G0"] == 7).all()
    assert sql(atlas, "FROM imputed_clones('sheet', 'g0')")["mean"].max() < 2


@pytest.mark.parametrize(
    "change, options, message",
    [
        (lambda c: c.add_prefix("t"), {}, "share no gene. The counts have tg0, tg1.*sheet has g0, g1"),
        (lambda c: c * 0 + 1, {}, "No marker is left"),
        (lambda c: c[:3], {}, "Each side needs 4"),
        (lambda c: c * 0, {}, "gives 0 with counts"),
        (lambda c: c, {"time": "20h"}, "outside"),
        (lambda c: c, {"marker": "eve"}, "sheet has no gene eve"),
        (lambda c: c, {"label": "type"}, "no column 'type'"),
        (lambda c: c, {"lineage_weight": 0.5}, "No two cells of sheet are related"),
        (lambda c: c, {"lineage_weight": 2}, "from 0 to 1"),
        (lambda c: c, {"span": "-3"}, "a duration of 0 or more"),
        (lambda c: c, {"span": "long"}, "long is not a time"),
        (lambda c: c.assign(age=960), {"age": "age"}, "has one frame"),
        (lambda c: c, {"embedding": "pca"}, "has no embedding 'pca'"),
        (lambda c: c, {"layer": "raw"}, "has no layers"),
        (lambda c: c, {"gene_names": "symbol"}, "neither a file nor a column"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(study, tmp_path, change, options, message):
    atlas = study[0] / "a.atlas"
    before = (atlas / "atlas.json").read_bytes()
    change(tissue(20, 2)[1].iloc[:, :6]).to_csv(tmp_path / "c.csv")
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.map_scrna(atlas, tmp_path / "c.csv", on="sheet", **options)
    assert (atlas / "atlas.json").read_bytes() == before


def test_exports_of_a_fixed_specimen(study, tmp_path):
    folder, truth = study
    for kind in ("h5ad", "imputed", "novosparc"):
        assert run("export", folder / "a.atlas", "sheet", tmp_path / kind, "--format", kind) == 0
    cells, genes = anndata.read_h5ad(tmp_path / "h5ad"), anndata.read_h5ad(tmp_path / "imputed")
    places, markers = (pd.read_csv(tmp_path / f"novosparc/{n}.txt", sep="\t") for n in ("geometry", "atlas"))
    for found in (cells.to_df(), markers):
        np.testing.assert_array_equal(found[MARKERS], truth[MARKERS] > 0.4)
    for found in (cells.obsm["spatial"], places):
        np.testing.assert_allclose(found, tissue(150, 1)[0], atol=1e-4)
    np.testing.assert_allclose(genes.to_df(), imputed(folder / "a.atlas"), atol=1e-5)
    assert set(genes.obs["imputed_side"]) == {"=left", "right"}


def test_a_specimen_without_genes_exports_but_does_not_map(tmp_path, study):
    add(atlas := tmp_path / "a.atlas", "toy")
    embryodb.export(atlas, "toy", tmp_path / "toy.h5ad")
    cells = anndata.read_h5ad(tmp_path / "toy.h5ad")
    assert cells.shape == (12, 0)
    links = {
        (cells.obs_names[a], cells.obs_names[b]) for a, b in zip(*cells.obsp["links"].nonzero(), strict=True)
    }
    assert len(links) == 10 and ("13", "18") in links
    assert cells.uns["lineage"]["name"].iloc[cells.obs.loc["15", "parent"]] == "Aa"
    with pytest.raises(EmbryoDBError, match="no genes to map through"):
        embryodb.map_scrna(atlas, study[0] / "counts.csv", on="toy")
    with pytest.raises(EmbryoDBError, match="Run map-scrna"):
        embryodb.export(atlas, "toy", tmp_path / "b.h5ad", format="imputed")


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    """A canonical specimen with states of three genes, and counts of its last stage."""
    atlas = tmp_path_factory.mktemp("pooled") / "a.atlas"
    species = make_species(0, cells=60, founders=6)
    genes = make_genes(species, 3, 0)
    for seed in range(2):
        one = make_individual(species, seed, frame_minutes=15, genes=genes)
        add(atlas, f"e{seed}", one.lineage)
        with transaction(atlas, "import", {}) as adding:
            for gene in genes:
                store_values(adding, f"e{seed}", one.lineage, gene.name, one.lineage.features[gene.name])
    embryodb.pool(atlas)
    embryodb.express(atlas, on="canonical")
    counts = pd.DataFrame(one.states)[one.lineage.frame == one.lineage.frame.max()] * 5.0
    counts.assign(twin=counts["gene1"] * 2, actin=1).to_csv(atlas.with_name("c.csv"), index=False)
    return atlas


def test_each_stage_is_kept_and_can_be_followed_along_the_lineage(pooled):
    with pytest.raises(EmbryoDBError, match="Give --time"):
        embryodb.map_scrna(pooled, pooled.with_name("c.csv"), on="canonical")
    times = list(sql(pooled, "FROM frames WHERE specimen = 'canonical'")["time"][-3:-1])
    for time in times:
        embryodb.map_scrna(pooled, pooled.with_name("c.csv"), on="canonical", time=time)
    assert set(sql(pooled, "FROM scrna_markers")["basis"]) <= {"states", "levels"}
    both = sql(
        pooled,
        """FROM imputed_expression i JOIN expression_states s USING (specimen, cell, frame)
        WHERE i.gene = 'twin' AND s.gene = 'gene1'""",
    )
    assert sorted(set(both["time"])) == times
    assert both["value"].corr(both["state"]) > 0.9
    clone = sql(pooled, f"FROM imputed_clones('canonical', 'TWIN') WHERE cell = 0 AND time = {times[1]}")
    end = sql(pooled, "FROM cells WHERE specimen = 'canonical' AND cell = 0")["subtree_end"].item()
    assert clone["mean"].item() == pytest.approx(
        both.query(f"cell < {end} and time == {times[1]}")["value"].mean()
    )
    with pytest.raises(EmbryoDBError, match="No gene 'eve' is imputed"):
        sql(pooled, "FROM imputed_clones('canonical', 'eve')")
    assert_valid(pooled)


@pytest.mark.parametrize("stable", [True, False])
def test_a_stable_reporter_counts_only_where_it_is_still_made(tmp_path, stable):
    """Of 60 cells, 15 make the reporter throughout and 15 stop early. An unstable one is steady in all 30."""
    frame, cell = np.divmod(np.arange(40 * 60), 60)
    made = np.select([cell < 15, cell < 30], [frame + 10, np.minimum(frame, 8) * 2 + 14])
    level = made if stable else np.where(cell < 30, 30, 0)
    table = pd.DataFrame(tissue(60, 0)[0][cell], columns=list("xyz")).assign(frame=frame, name=cell)
    table["gene"] = 20 * level + np.random.default_rng(0).normal(100, 5, len(table))
    table["parent_id"] = np.where(frame > 0, np.arange(len(table)) - 60, -1)
    table.to_csv(tmp_path / "m.csv", index_label="id")
    embryodb.import_(atlas := tmp_path / "a.atlas", tmp_path / "m.csv", gene="gene", frame_minutes=1)
    embryodb.express(atlas, on="m")
    opened = embryodb.open(atlas)
    lineage = opened.lineage("m")
    rows = lineage.rows_at(30)
    with patch.object(parameters, "REPORTER_WINDOW", 0.25):  # of the movie, as no cell divides
        marker = read_markers(opened.snapshot, "m", lineage, rows, ["gene"])[0][:, 0]
    kind = np.minimum(lineage.cells.name[lineage.cell[rows]].astype(int) // 15, 2)
    making, holding, dark = (marker[kind == one].mean() for one in range(3))
    assert making > 0.9 and dark < 0.05 and (holding < 0.65 if stable else holding > 0.9)


def test_states_that_rest_on_the_prior_are_no_markers(pooled, tmp_path):
    atlas = shutil.copytree(pooled, tmp_path / "a.atlas")
    with transaction(atlas, "express", {}) as editing:
        spans = editing.snapshot.read("expression_spans", "canonical", gene="gene2").to_pydict()
        spans["evidence"] = ["prior"] * len(spans["cell"])
        editing.put("expression_spans", spans, specimen="canonical", gene="gene2")
    embryodb.export(atlas, "canonical", tmp_path / "all.h5ad")
    unknown = anndata.read_h5ad(tmp_path / "all.h5ad")[:, "gene2"]
    assert (unknown.X == 0.5).all() and np.isnan(unknown.layers["state"]).all()
    assert not unknown.layers["known"].any()
    time = sql(atlas, "FROM frames WHERE specimen = 'canonical'")["time"].iloc[-2]
    report = embryodb.map_scrna(atlas, pooled.with_name("c.csv"), on="canonical", time=time)
    assert "gene2" not in report.accuracy and "near that time: gene2" in str(report)


def test_h5ad_of_a_canonical_specimen_agrees_with_sql(pooled, tmp_path):
    embryodb.export(pooled, "canonical", tmp_path / "all.h5ad")
    cells = anndata.read_h5ad(tmp_path / "all.h5ad")
    states = sql(pooled, "FROM expression_states WHERE specimen = 'canonical'")
    known = cells.layers["known"]
    for column, layer in {"state": None, "probability": "probability"}.items():
        wanted = states.pivot(index="nucleus", columns="gene", values=column).loc[cells.obs["nucleus"]]
        np.testing.assert_allclose(
            cells.to_df(layer).to_numpy()[known], wanted.to_numpy(float)[known], atol=1e-6
        )
    spread = cells.obs[["cell", "frame"]].merge(sql(pooled, "FROM canonical_positions"))
    np.testing.assert_allclose(cells.obsm["covariance"][:, [0, 3, 8]], spread[["cov_xx", "cov_xy", "cov_zz"]])
    embryodb.export(pooled, "canonical", tmp_path / "one.h5ad", time=100, gene=["GENE2"])
    one = anndata.read_h5ad(tmp_path / "one.h5ad")
    assert one.obs["frame"].nunique() == 1
    assert list(one.obs_names) == list(one.obs["name"])
    np.testing.assert_array_equal(one.X, cells[one.obs["nucleus"].astype(str).to_numpy(), "gene2"].X)


@pytest.mark.parametrize("markers, least", [(2, 0.7), (4, 0.78), (8, 0.85), (16, 0.91)])
def test_the_fly(data, markers, least):
    case = scrna_cases.fly(0, markers)
    with case.imported() as folder:
        embryodb.map_scrna(folder / "study.atlas", folder / "counts.h5ad", on="embryo")
        assert case.score(case.imputed(folder)) > least
        assert not sql(folder / "study.atlas", "FROM scrna_mappings")["unbalanced"].item()


def test_the_fly_without_its_head(data):
    assert scrna_cases.headless(scrna_cases.fly(2, 8)).mapped()[0] > 0.78


def test_real_sequenced_cells_beat_the_baseline(data):
    with scrna_worm.tracked(0, 16, "tuning") as case:
        labels, genes = np.subtract(case.mapped(), case.score_plan(scrna_worm.smoothed_transport(case)))
    assert labels > 0.05 and genes > 0.03


def test_an_unchanged_rerun_does_nothing_and_changed_counts_do(atlas):
    counts, head = atlas.with_name("counts.csv"), atlas / "atlas.json"
    before = head.read_bytes()
    report = embryodb.map_scrna(atlas, counts, on="sheet", label="side")
    assert head.read_bytes() == before and list(report.table["marker"]) == MARKERS
    counts.write_text(counts.read_text().replace("right", "far"))
    assert embryodb.map_scrna(atlas, counts, on="sheet", label="side") == report
    assert "far" in set(sql(atlas, "FROM imputed_labels")["label"])


def test_a_label_does_not_influence_the_mapping(atlas):
    before = imputed(atlas)
    embryodb.map_scrna(atlas, atlas.with_name("counts.csv"), on="sheet")
    pd.testing.assert_frame_equal(imputed(atlas), before)


def test_the_posterior_is_near_where_each_cell_was_and_is_exported(study, tmp_path):
    atlas = study[0] / "a.atlas"
    found = sql(atlas, "FROM scrna_positions JOIN nuclei USING (specimen, cell)")
    np.testing.assert_allclose(found.groupby("barcode")["probability"].sum(), np.ones(200), atol=1e-4)
    best = found.query("rank == 1").set_index("barcode").loc[[str(cell) for cell in range(200)]]
    assert np.median(np.linalg.norm(best[["x", "y"]] - tissue(200, 2)[0][:, :2], axis=1)) < 7
    embryodb.export(atlas, "sheet", tmp_path / "p.h5ad", format="posterior")
    file = anndata.read_h5ad(tmp_path / "p.h5ad")
    wanted = found.pivot(index="barcode", columns="cell", values="probability").fillna(0)
    np.testing.assert_allclose(file.X.toarray(), wanted.loc[file.obs_names, file.var["cell"]])
    np.testing.assert_allclose(file.obs["probability"], best["probability"])


def test_few_markers_that_contradict_each_other_are_reported_first(tmp_path):
    """The two genes are on together in the specimen, and exclude each other in the sequenced cells."""
    position, random = tissue(60, 1)[0], np.random.default_rng(0)
    on = (position[:, 0] < 50) * 1.0
    pd.DataFrame(position, columns=list("xyz")).assign(a=on, b=on).to_csv(tmp_path / "s.csv", index=False)
    embryodb.import_(atlas := tmp_path / "a.atlas", tmp_path / "s.csv", fixed=True, gene=["a", "b"])
    counts = np.eye(2)[np.arange(60) % 2] + 0.1 * random.random((60, 2))
    pd.DataFrame(counts, columns=["a", "b"]).to_csv(tmp_path / "c.csv")
    first = str(embryodb.map_scrna(atlas, tmp_path / "c.csv", on="s")).splitlines()[0]
    assert "no better than chance" in first and "stain more" in first
    embryodb.map_scrna(atlas, tmp_path / "c.csv", on="s", marker="a")
    assert sql(atlas, "FROM imputed_expression")["support"].max() <= 0.5


def test_a_mapping_no_better_than_chance_says_so_first(tmp_path):
    add_sheet(atlas := tmp_path / "a.atlas", markers=GENES[:12])
    tissue(200, 2)[1].set_axis(GENES[20:] + GENES[:20], axis=1).to_csv(tmp_path / "c.csv")
    assert str(embryodb.map_scrna(atlas, tmp_path / "c.csv", on="sheet")).startswith(
        "This mapping is no better"
    )
    assert sql(atlas, "FROM imputed_expression")["support"].max() < 0.3


def test_genes_that_differ_in_case_are_two_markers_and_unknown_values_are_no_nan(tmp_path):
    position, truth = tissue(60, 1)
    names = {"g0": "Dl", "g1": "dl"}
    table = pd.DataFrame(position, columns=list("xyz")).join((truth[["g0", "g1"]] > 0.4) * 1.0)
    table.loc[:9, "g1"] = np.nan
    table.rename(columns=names).to_csv(tmp_path / "s.csv", index=False)
    embryodb.import_(atlas := tmp_path / "a.atlas", tmp_path / "s.csv", fixed=True, gene=["Dl", "dl"])
    assert "10 unknown values (X has 0.5" in str(embryodb.export(atlas, "s", tmp_path / "s.h5ad"))
    cells = anndata.read_h5ad(tmp_path / "s.h5ad")[:, ["Dl", "dl"]]
    assert "0.5" in cells.uns["unknown"] and np.isnan(cells.layers["score"][~cells.layers["known"]]).all()
    np.testing.assert_array_equal(cells.layers["value"], table[["g0", "g1"]])
    assert np.isfinite(cells.X).all() and list(cells.var["n_known"]) == [60, 50]
    for dropped, markers in (([], ["Dl", "dl"]), (["g1"], ["Dl"])):
        tissue(80, 2)[1].drop(columns=dropped).rename(columns=names).to_csv(tmp_path / "c.csv")
        assert sorted(embryodb.map_scrna(atlas, tmp_path / "c.csv", on="s").accuracy) == markers
    embryodb.export(atlas, "s", tmp_path / "i.h5ad", format="imputed", gene="DL")
    assert list(anndata.read_h5ad(tmp_path / "i.h5ad").var_names) == ["Dl"]


def test_ages_place_cells_in_their_generation(tmp_path):
    """Eight founders divide twice. Genes tell the founder, and nothing tells the generation but the age."""
    random, rows = np.random.default_rng(0), []
    code = (random.permutation(np.arange(1, 63))[:8, None] >> np.arange(6)) & 1
    for frame in range(9):
        for number in range(8 << frame // 3):
            founder, mother = number >> frame // 3, number >> (frame % 3 == 0)
            parent = 100 * (frame - 1) + mother if frame else -1
            rows.append((100 * frame + number, parent, frame, *random.random(3) * 50, *code[founder]))
    pd.DataFrame(rows, columns=["id", "parent_id", "frame", *"xyz", *GENES[:6]]).to_csv(
        tmp_path / "m.csv", index=False
    )
    embryodb.import_(atlas := tmp_path / "a.atlas", tmp_path / "m.csv", gene=GENES[:6], frame_minutes=20)
    founder, generation = np.arange(120) % 8, np.arange(120) % 3
    counts = random.poisson(np.hstack([code, np.eye(8)])[founder] * 8) + 0.0
    ages = pd.DataFrame({"age": np.array(["20", "80 min", "2h20m"])[generation]}, np.arange(120).astype(str))
    file = anndata.AnnData(counts, ages, pd.DataFrame(index=GENES[:14]), obsm={"X_own": np.eye(8)[founder]})
    file.write_h5ad(tmp_path / "c.h5ad")
    assert embryodb.map_scrna(atlas, tmp_path / "c.h5ad", on="m", age="age", embedding="own").time == 80
    found = sql(atlas, "FROM scrna_positions JOIN cells USING (specimen, cell)")
    right = found["generation"] == generation[found["barcode"].astype(int)]
    assert (found["probability"] * right).groupby(found["barcode"]).sum().mean() > 0.7
    clades = sql(atlas, "FROM scrna_clades('m', at_least := 0.55) ORDER BY barcode::INT")
    roots = sql(atlas, "FROM cells c JOIN nuclei n ON n.cell = c.root AND n.frame = 0 ORDER BY c.cell")
    assert (roots["nucleus"].to_numpy()[clades["cell"]] == founder).mean() > 0.9
    assert len(sql(atlas, "FROM imputed_expression")) == 16 * 14
    file.obs["age"] = "3 days"
    file.write_h5ad(tmp_path / "c.h5ad")
    with pytest.raises(EmbryoDBError, match="no cell's age is near that"):
        embryodb.map_scrna(atlas, tmp_path / "c.h5ad", on="m", age="age")


@pytest.mark.parametrize("key", ["tissue", "homologue"])
def test_annotations_stand_in_for_markers_that_were_not_measured(tmp_path, key):
    """Scattered cells of four types. Every second cell is unstained, and is the homologue of the one before."""
    kind, names = np.arange(80) // 2 % 4, [f"c{number}" for number in range(80)]
    code = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]], float)
    table = pd.DataFrame(np.hstack([tissue(80, 0)[0], code[kind]]), columns=[*"xyz", *GENES[:3]])
    table.loc[41::2, GENES[:3]] = np.nan
    table.assign(name=names).to_csv(tmp_path / "s.csv", index_label="id")
    embryodb.import_(atlas := tmp_path / "a.atlas", tmp_path / "s.csv", fixed=True, gene=GENES[:3])
    values = kind if key == "tissue" else [names[number ^ 1] for number in range(80)]
    pd.DataFrame({"name": names, key: values}).to_csv(tmp_path / "n.csv", index=False)
    counts = np.hstack([code, np.eye(4)])[kind] + 0.1 * np.random.default_rng(0).random((80, 7))
    pd.DataFrame(counts, columns=GENES[:7]).to_csv(tmp_path / "c.csv")

    def right():
        embryodb.map_scrna(atlas, tmp_path / "c.csv", on="s")
        return (imputed(atlas)[GENES[3:7]].to_numpy().argmax(axis=1) == kind)[41::2].mean()

    assert right() < 0.6
    embryodb.curate(atlas, "s", annotations=tmp_path / "n.csv")
    assert sql(atlas, "FROM imputed_expression").empty and right() > 0.85


def test_the_worked_example(data, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(data), str(tmp_path / "a.atlas")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sequenced_worm.py"))
    query = "FROM imputed_clones('worm', 'hlh-1') WHERE n_cells >= 5 ORDER BY mean DESC LIMIT 4"
    assert set(sql(tmp_path / "a.atlas", query)["name"]) == {"D", "P3", "Cap", "Cpp"}  # P3 is D's mother
    assert not sql(tmp_path / "a.atlas", "FROM scrna_mappings")["unbalanced"].item()
