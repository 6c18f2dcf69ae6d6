"""`express` and `suggest` on an atlas, and the SQL over their results."""

import itertools
import re
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import embryodb
from embryodb.cli import main
from embryodb.core.indexing import build_lineage
from embryodb.store.genes import read_states
from testbed import expression_cases as cases

PLAIN = cases.binary_tree(20, 4, 5, minutes=60)
FOUNDER = PLAIN.cells.root[PLAIN.cell] // 15
# Five founders are on from the start. Four more switch on after the first stain, at 6 h.
ON = (FOUNDER < 5) | (FOUNDER < 9) & (PLAIN.frame >= 9)
NAMES = np.array([f"c{cell}" for cell in range(len(PLAIN.cells))], object)
MOVIE = replace(
    PLAIN,
    cells=replace(PLAIN.cells, given_name=NAMES, name=NAMES),
    volume=100.0 + 50 * ON,
    features={"sphericity": pa.array(0.9 - 0.2 * ON), "tag": pa.array(["text"] * len(ON))},
)
STAINS = {
    "Pax6": [(ON, 6), (ON, 6), (ON, 17), (ON, 17), (FOUNDER > 12, 17)],
    "late": [(FOUNDER % 3 == 0, 17)],
    "torn": [(FOUNDER < 8, 17), (FOUNDER > 12, 17)],
    "half torn": [(ON, 6), (ON, 6), (ON, 17), (FOUNDER > 12, 17)],
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("expression") / "a.atlas", np.random.default_rng(0)
    cases.write_movie(folder, MOVIE, [("own", ON * 1.0)])
    stains = {
        f"{gene} {number}": (
            gene.upper() if number else gene,
            *cases.stain(MOVIE, on, frame, random, wrong=0.05),
        )
        for gene, listed in STAINS.items()
        for number, (on, frame) in enumerate(listed)
    }
    cases.write_stains(folder, MOVIE, stains)
    return folder, embryodb.express(folder, on="movie")


@pytest.fixture(scope="module")
def atlas(built):
    return embryodb.open(built[0])


@pytest.fixture
def copy(built, tmp_path):
    return embryodb.open(shutil.copytree(built[0], tmp_path / "a.atlas"))


def states(atlas, gene):
    return atlas.sql(
        "FROM expression_states WHERE specimen = 'movie' AND gene = ? ORDER BY cell, frame", [gene]
    )


def test_every_nucleus_has_one_state(atlas):
    found = states(atlas, "Pax6")
    assert found.nucleus.tolist() == MOVIE.nucleus.tolist()
    stained = np.isin(MOVIE.frame, [6, 17])
    assert (found.evidence == "observed").tolist() == stained.tolist()
    assert np.mean((found.state == ON)[stained]) > 0.98
    assert np.mean(found.viterbi == ON) > 0.95
    assert (found.state == (found.probability > 0.5)).all()
    assert (
        read_states(atlas.snapshot, "movie", MOVIE, "PAX6").probability.tolist() == found.probability.tolist()
    )
    assert embryodb.validate(atlas).exit_status == 0


def test_a_specimens_own_values_count(atlas):
    assert atlas.sql("SELECT score FROM expression_scores WHERE gene = 'own'").score.tolist() == ON.tolist()
    assert states(atlas, "own").state.tolist() == ON.tolist()


def test_a_movie_measured_at_two_moments_has_two_stains(tmp_path):
    cases.write_movie(tmp_path, MOVIE, [("g", np.where(np.isin(MOVIE.frame, [6, 17]), ON, np.nan))])
    embryodb.express(tmp_path, on="movie")
    atlas = embryodb.open(tmp_path)
    assert atlas.sql("SELECT stage, n_stains FROM gene_coverage").values.tolist() == [[360, 1], [1020, 1]]
    ask = "FROM expression_origin('movie', 'g', ?, '17h')"
    assert atlas.sql(ask, ["6h"]).origin.tolist() == ["inherited"] * 40 + ["new"] * 32
    assert set(atlas.sql(ask, ["11h"]).origin) == {"undetermined"}


def test_a_fixed_specimen_can_be_the_target(copy):
    embryodb.express(copy, on="late 0")
    assert len(copy.sql("FROM expressing('late 0', 'late', 0)")) == 7 * 8
    assert len(copy.sql("FROM onsets('late 0', 'late')")) == 7 * 8


def test_replicates_are_judged_and_reported(built, atlas):
    found = atlas.sql("FROM replicate_agreement").set_index("specimen")
    assert found.status[[f"Pax6 {number}" for number in range(5)]].tolist() == ["confirmed"] * 4 + ["outlier"]
    assert found.agreement["Pax6 0"] > 0.7 > 0 > found.agreement["Pax6 4"]
    coverage = atlas.sql("SELECT gene, stage, n_stains, n_used, status FROM gene_coverage WHERE n_stains > 0")
    assert coverage.values.tolist() == [
        ["Pax6", 360, 2, 2, "confirmed"],
        ["Pax6", 1020, 3, 2, "confirmed"],
        ["half torn", 360, 2, 2, "confirmed"],
        ["half torn", 1020, 2, 0, "no consensus"],
        ["late", 1020, 1, 1, "unconfirmed"],
        ["torn", 1020, 2, 0, "no consensus"],
    ]
    assert "Pax6: outlier, left out: Pax6 4" in str(built[1])


def test_no_consensus_gives_no_confident_states(atlas):
    assert set(states(atlas, "torn").probability) == {0.5}
    assert states(atlas, "torn").state.isna().all()
    assert not read_states(atlas.snapshot, "movie", MOVIE, "torn").known.any()
    assert atlas.sql("FROM expression_levels WHERE gene = 'torn'").empty
    half = states(atlas, "half torn")
    assert half.probability[half.frame == 17].between(0.25, 0.75).all()
    assert half.probability[half.frame == 6].max() > 0.95


def test_origins(atlas):
    found = atlas.sql("FROM expression_origin('movie', 'pax6', '6h', '17h')")
    found = found[found.cell < 9 * 15]
    assert found.origin.tolist() == ["inherited"] * 40 + ["new"] * 32
    assert found.probability.mean() > 0.95
    assert found.ancestor_name[0] == "c1"
    for question in ("'late', '6h', '17h'", "'pax6', '11h', '17h'", "'pax6', '6h', '11h'"):
        unsure = atlas.sql(f"FROM expression_origin('movie', {question})")
        assert set(unsure.origin) == {"undetermined"}
        assert unsure.probability.isna().all()


def test_origins_come_from_the_joint_posterior(tmp_path):
    """With the fixed parameters and weak scores, the two marginals would give another answer."""
    score = np.array([0.4, 0.55, 0.6, 0.8])
    chain = build_lineage(frame=range(4), parent=range(-1, 3), position=np.zeros((4, 3)))
    cases.write_movie(tmp_path, chain)
    with embryodb.atlas.transaction(tmp_path, "import", {}) as run:
        run.put(
            "expression_values",
            {"nucleus": range(4), "value": score, "score": score},
            specimen="movie",
            gene="g",
        )
    embryodb.express(tmp_path, on="movie", parameters="fixed")
    paths = np.array(list(itertools.product([0, 1], repeat=4)))
    weight = np.where(paths, score, 1 - score).prod(1) * np.where(np.diff(paths), 0.2, 0.8).prod(1)
    joint = weight @ (paths[:, 1] * paths[:, 2]) / (weight @ paths[:, 2])
    found = embryodb.open(tmp_path).sql("FROM expression_origin('movie', 'g', 1, 2)")
    assert found.probability_inherited[0] == pytest.approx(joint, abs=0.015)
    assert joint > weight @ paths[:, 1] / weight.sum() + 0.1


@pytest.mark.parametrize("gene", ["Pax6", "own", "late"])
def test_onsets_equal_a_walk_over_the_states(atlas, gene):
    on = states(atlas, gene).state.to_numpy() == 1
    rows = np.flatnonzero(on & ~((MOVIE.predecessor >= 0) & on[MOVIE.predecessor]))
    found = atlas.sql("FROM onsets('movie', ?) ORDER BY cell, frame", [gene])
    assert found[["name", "time"]].values.tolist() == [
        [NAMES[MOVIE.cell[row]], MOVIE.time[row]] for row in rows
    ]


def test_an_onset_is_bracketed_by_evidence(atlas):
    found = atlas.sql("FROM onsets('movie', 'pax6') WHERE cell >= 75 AND cell < 135")
    assert (set(found.earliest), set(found.latest)) == ({360}, {1020})
    assert atlas.sql("FROM onsets('movie', 'late')").earliest.isna().all()


def test_expressing_and_coexpression(atlas):
    rows = MOVIE.rows_at(17)
    assert (
        atlas.sql("FROM expressing('movie', 'OWN', '17h')").cell.tolist()
        == MOVIE.cell[rows[ON[rows]]].tolist()
    )
    own, late = (states(atlas, gene).iloc[rows] for gene in ("own", "late"))
    either = (own.state | late.state) == 1
    found = atlas.sql("FROM coexpression('movie', ['own', 'LATE'], '17h')")
    assert found.all_on.tolist() == ((own.state & late.state) == 1)[either].tolist()
    assert found.probability.tolist() == pytest.approx((own.probability * late.probability)[either].tolist())


@pytest.mark.parametrize("founders", [None, ["c1", "c8", "c150"]])
def test_variance_within_and_between_lineages(atlas, founders):
    now = states(atlas, "Pax6").query("frame == 12")
    tops = np.flatnonzero(MOVIE.cells.parent < 0) if founders is None else [1, 8, 150]
    clones = [now.probability[now.cell.between(top, MOVIE.cells.subtree_end[top] - 1)] for top in tops]
    found = atlas.sql("FROM expression_variance('movie', 'pax6', '12h', founders := ?)", [founders]).iloc[0]
    assert found.total == pytest.approx(np.concatenate(clones).var())
    assert found.within == pytest.approx(np.average([*map(np.var, clones)], weights=[*map(len, clones)]))


def test_variance_of_scores_needs_no_states(tmp_path):
    cases.write_movie(tmp_path, MOVIE, [("own", ON * 5.0)])
    atlas = embryodb.open(tmp_path)
    for measure, scale in ((None, 1), ("value", 25)):
        found = atlas.sql("FROM expression_variance('movie', 'own', '6h', measure := ?)", [measure]).iloc[0]
        assert (found.within, found["between"]) == pytest.approx((0, scale * 0.25 * 0.75))


def test_a_gene_against_size_and_shape(atlas):
    found = atlas.sql(
        "SELECT feature, mean_on, mean_off, correlation FROM expression_morphology('movie', 'own', '17h')"
    )
    assert found.feature.tolist() == ["sphericity", "volume"]
    assert found.values[:, 1:].astype(float) == pytest.approx(
        np.array([[0.7, 0.9, -1], [150, 100, 1]]), abs=0.01
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        *(
            (f"{macro}('movie', 'x', 360)", "no states for gene 'x'")
            for macro in ("expressing", "expression_variance", "expression_morphology")
        ),
        ("onsets('movie', 'x')", "no states for gene 'x'"),
        *(
            (query, "replicates have no consensus")
            for query in (
                "expressing('movie', 'half torn', '17h')",
                "onsets('movie', 'torn')",
                "coexpression('movie', ['own', 'torn'], '17h')",
                "expression_variance('movie', 'torn', '17h')",
                "expression_origin('movie', 'half torn', '6h', '17h')",
            )
        ),
        ("expression_variance('movie', 'torn', 360, measure := 'level')", "no levels|no consensus"),
        ("onsets('film', 'own')", "no specimen 'film'"),
        ("coexpression('movie', ['own', 'x'], 360)", "no states for gene 'x'"),
        ("coexpression('movie', ['own'], '99h')", "outside the movie"),
        ("coexpression('movie', [], 360)", "a list of genes"),
        ("coexpression('movie', 'own', 360)", "a list of genes"),
        ("expressing('movie', 'own', '99h')", "outside the movie"),
        ("expression_origin('movie', 'x', 360, 1020)", "no states for gene 'x'"),
        ("expression_origin('movie', 'own', -999, 1020)", "outside the movie"),
        ("expression_origin('movie', 'own', 360, '99h')", "outside the movie"),
        ("expression_origin('movie', 'own', 1020, 360)", "before the later"),
        ("expression_variance('movie', 'late', 360, measure := 'value')", "no values of its own"),
        ("expression_variance('movie', 'late', 360, measure := 'x')", "The measure is"),
    ],
)
@pytest.mark.parametrize("select", ["*", "count(*)"])
def test_a_bad_question_is_an_error(atlas, select, query, message):
    with pytest.raises(embryodb.EmbryoDBError, match=message):
        atlas.sql(f"SELECT {select} FROM {query}")


def test_morphology_needs_a_size_or_shape(tmp_path):
    cases.write_movie(tmp_path, PLAIN, [("g", ON * 1.0)])
    embryodb.express(tmp_path)
    with pytest.raises(embryodb.EmbryoDBError, match="no volumes or numeric features"):
        embryodb.open(tmp_path).sql("FROM expression_morphology('movie', 'g', 360)")


def test_a_gene_without_clones_is_not_explained_away_as_wrong_matches(tmp_path):
    random = np.random.default_rng(0)
    on = (random.random(len(MOVIE)) < 0.6) & (MOVIE.frame == 12)
    cases.write_movie(tmp_path, MOVIE)
    stains = {f"s{frame}": ("g", *cases.stain(MOVIE, on, frame, random, wrong=0)) for frame in (12, 17)}
    cases.write_stains(tmp_path, MOVIE, stains, probability=0.98)
    assert "720, 1020" in str(embryodb.express(tmp_path))
    assert np.mean((states(embryodb.open(tmp_path), "g").state == on)[MOVIE.frame == 12]) > 0.9


def test_macros_take_a_callers_columns(atlas):
    for call in (
        "expressing(specimen, gene, 1020)",
        "onsets(specimen, gene)",
        "expression_origin(specimen, gene, 360, 1020)",
    ):
        joined = atlas.sql(f"SELECT count(*) AS n FROM (VALUES ('movie', 'own')) v(specimen, gene), {call}")
        assert joined.n[0] == len(atlas.sql("FROM " + call.replace("specimen, gene", "'movie', 'own'"))) > 0


def test_curated_states_are_kept_and_the_lost_ones_reported(copy, tmp_path):
    file = tmp_path / "states.csv"
    file.write_text("name,gene,state,time\nc299,pax6,1,\nc4,pax6,0,17h\nc11,pax6,0,\nc0,new,1,\n")
    embryodb.curate(copy, "movie", states=file)
    assert len(states(copy, "Pax6")) == 0
    names = np.where(NAMES == "c11", "other", NAMES)
    moved = MOVIE.position + 500 * (MOVIE.cell == 11)[:, None]
    cases.write_movie(
        copy, replace(MOVIE, position=moved, cells=replace(MOVIE.cells, given_name=names, name=names))
    )
    for _ in range(2):
        report = embryodb.express(copy, on="movie", gene=["pax6", "new"])
        found = states(copy, "Pax6").query("evidence == 'curated'")
        assert found[["cell", "frame", "probability"]].values.tolist() == [[4, 17, 0]] + [
            [299, f, 1] for f in range(15, 20)
        ]
    assert report.genes[0].unresolved == ["c11"]
    assert "no longer resolve" in str(report)
    assert states(copy, "new").state[:6].all()
    assert not states(copy, "new").query("evidence == 'prior'").state.any()
    assert "new: no stain or reporter has this name" in str(report)


def test_states_are_retired_with_their_evidence_alone(copy):
    embryodb.remove(copy, "late 0")
    left = copy.sql("SELECT DISTINCT gene FROM expression_states UNION SELECT gene FROM gene_coverage")
    assert set(left.gene) == {"Pax6", "own", "torn", "half torn"}


def test_an_unchanged_rerun_commits_nothing(copy):
    before = copy.snapshot.manifest["commit"]
    embryodb.express(copy, on="movie")
    assert embryodb.open(copy.snapshot.root).snapshot.manifest["commit"] == before


def test_a_compared_specimen_does_not_vote(copy):
    embryodb.annotate(copy, "torn 1", role="compared")
    assert states(copy, "torn").empty
    assert "compared with the target, so not used: torn 1" in str(
        embryodb.express(copy, on="movie", gene="torn")
    )
    assert np.mean((states(copy, "torn").state == (FOUNDER < 8))[MOVIE.frame == 17]) > 0.95


def test_states_curated_on_a_stain_count(copy, tmp_path):
    (file := tmp_path / "states.csv").write_text(
        "source_id,gene,state\n" + "".join(f"{row},late,on\n{row},by hand,{row % 2}\n" for row in range(160))
    )
    embryodb.curate(copy, "late 0", states=file)
    embryodb.express(copy, on="movie", gene=["late", "by hand"])
    assert states(copy, "late").state[MOVIE.frame == 17].all()
    assert set(states(copy, "by hand").evidence[MOVIE.frame == 17]) == {"observed"}


def test_genes_that_differ_in_case_are_two(tmp_path):
    cases.write_movie(tmp_path, MOVIE, [("dl", ON * 1.0), ("Dl", ~ON * 1.0)])
    assert [found.gene for found in embryodb.express(tmp_path).genes] == ["Dl", "dl"]
    atlas = embryodb.open(tmp_path)
    assert (states(atlas, "dl").state + states(atlas, "Dl").state == 1).all()
    assert [found.gene for found in embryodb.express(tmp_path, gene="dl").genes] == ["dl"]
    with pytest.raises(embryodb.EmbryoDBError, match="exact spelling"):
        embryodb.express(tmp_path, gene="DL")


def test_suggest_prefers_times_without_stains(built, atlas, capsys):
    ranked = embryodb.suggest(atlas, gene=["pax6"]).ranked
    assert not {360, 1020} & {row.time for row in ranked[:5]}
    assert [row.expected_drop for row in ranked] == sorted(
        (row.expected_drop for row in ranked), reverse=True
    )
    main(["suggest", str(built[0]), "--gene", "torn", "--top", "2"])
    assert len(capsys.readouterr().out.splitlines()) == 4
    with pytest.raises(embryodb.EmbryoDBError, match="one gene"):
        embryodb.suggest(atlas, gene=["pax6", "torn"])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("express", {"on": "movie", "gene": ["pax7"]}, "no values for 'pax7'. It has: Pax6"),
        ("express", {"on": "late 0", "gene": ["torn"]}, "Pool or register torn 0, torn 1"),
        ("express", {"on": "film"}, "no specimen 'film'"),
        ("express", {"on": "movie", "parameters": "best"}, "Choose from learned, fixed"),
        ("suggest", {"gene": "pax7"}, "no values for 'pax7'"),
        ("suggest", {"gene": "pax6", "top": 0}, "--top"),
    ],
)
def test_mistakes_are_named(atlas, function, options, message):
    with pytest.raises(embryodb.EmbryoDBError, match=message):
        getattr(embryodb, function)(atlas, **options)


@pytest.mark.parametrize(
    ("value", "message"), [(np.inf, "nucleus 0: inf is no value"), (np.nan, "has no value")]
)
def test_unusable_values_are_refused(tmp_path, value, message):
    with pytest.raises(embryodb.EmbryoDBError, match=message):
        cases.write_movie(tmp_path, MOVIE, [("g", np.full(len(MOVIE), value))])


def test_the_example_answers_for_each_gene_with_two_stages(built, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(built[0])])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/inherited_or_new.py"))
    printed = capsys.readouterr().out
    assert printed.count(" in movie") == 1
    assert re.search(r"inherited +40 +10 .*\n +new +3\d", printed)


def test_values_of_version_1_are_scored_anew(v1):
    atlas = embryodb.open(v1)
    target, gene = atlas.sql("SELECT target, gene FROM gene_coverage").values[0]
    assert atlas.sql("FROM expression_levels").empty
    embryodb.express(v1, on=target, gene=gene)
    assert len(embryodb.open(v1).sql("FROM expression_levels")) == len(states_of(v1, target, gene)) > 0


def states_of(atlas, specimen, gene):
    return embryodb.open(atlas).sql(
        "FROM expression_states WHERE specimen = ? AND gene = ?", [specimen, gene]
    )


def test_a_specimen_without_positions_gets_states(tmp_path):
    bare = build_lineage(frame=MOVIE.frame, parent=MOVIE.predecessor, position=None)
    cases.write_movie(tmp_path, bare, [("g", np.random.default_rng(0).normal(100 + 500 * ON, 10))])
    embryodb.express(tmp_path)
    assert states(embryodb.open(tmp_path), "g").state.tolist() == ON.tolist()
