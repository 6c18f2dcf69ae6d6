from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import embryodb
from embryodb.cli import main
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.simulate import disguise, make_individual, make_species
from tests.toys import add, assert_valid, files_of, rows

LINKS = """SELECT b.source_id, a.source_id FROM links l
    JOIN nuclei a ON (a.specimen, a.nucleus) = (l.specimen, l.source)
    JOIN nuclei b ON (b.specimen, b.nucleus) = (l.specimen, l.target)"""


@pytest.fixture
def table(embryo):
    return pd.DataFrame(
        {
            "id": [f"n{row}" for row in range(len(embryo))],
            "parent_id": [f"n{row}" if row >= 0 else None for row in embryo.predecessor],
            "frame": embryo.frame,
            **dict(zip("xyz", embryo.position.T, strict=True)),
            "label": np.arange(len(embryo)) + 1,
            "glow": embryo.cell + 0.5,
            "pax": np.arange(len(embryo)) % 7,
        }
    ).sample(frac=1, random_state=0)


@pytest.fixture
def imported(tmp_path):
    def load(table, **options):
        table.to_csv(tmp_path / "e.csv", index=False)
        embryodb.import_(tmp_path / "a.atlas", tmp_path / "e.csv", **options)
        return tmp_path / "a.atlas"

    return load


def links_of(table):
    return dict(table.dropna(subset="parent_id")[["id", "parent_id"]].to_numpy())


def curate(atlas, **files):
    for kind, text in files.items():
        (path := atlas.with_name(f"{kind}.csv")).write_text(text)
        embryodb.curate(atlas, "e", **{kind: path})


@pytest.mark.parametrize("blank", [True, False])
def test_points_are_linked_and_all_else_survives(table, imported, blank, capsys):
    atlas = imported(table.assign(parent_id=None) if blank else table.drop(columns="parent_id"), gene=["pax"])
    query = """SELECT nucleus, source_id, label, frame, x, glow, value, score FROM nuclei
        JOIN features USING (specimen, nucleus) JOIN expression_scores USING (specimen, nucleus) ORDER BY 1"""
    before = rows(atlas, query)
    assert not main(["track", str(atlas), "e"])
    assert f"{len(links_of(table)):,} links" in capsys.readouterr().out
    assert dict(rows(atlas, LINKS)) == links_of(table)
    assert rows(atlas, query) == before and len(before) == len(table)
    assert_valid(atlas)


def test_names_and_curated_links_hold_through_reruns(table, imported):
    truth = links_of(table)
    atlas = imported(table.assign(parent_id=None, name=table["id"].map({"n1": "first", "n2": "second"})))
    curate(atlas, names="source_id,name\nn0,curated")
    embryodb.track(atlas)
    embryodb.annotate(atlas, "e", frame_minutes=3)
    curate(atlas, links="source,target,linked\nn0,n1,no\nn1,n2,no\nn0,n2,no")
    far = table[table["frame"] == table["frame"].max()]["id"].iloc[0]
    curate(atlas, links=f"source,target\nn1,{far}")
    for _ in range(2):
        embryodb.track(atlas)
        found = dict(rows(atlas, LINKS))
        assert found[far] == "n1" and found.get("n1") != "n0" and found.get("n2") != "n1"
        assert len(found.items() - truth.items()) < 10
        named = "SELECT source_id, given_name FROM nuclei JOIN cells USING (specimen, cell)"
        assert dict(rows(atlas, named)).items() >= {"n0": "curated", "n1": "first", "n2": "second"}.items()
    assert_valid(atlas)


def test_imported_links_are_kept_and_completed_unless_replaced(table, imported):
    truth = links_of(table)
    one, other = table[table["frame"] == 5].index[:2]
    table.loc[[one, other], "parent_id"] = table.loc[[other, one], "parent_id"].to_numpy()
    table.loc[table["frame"] > 20, "parent_id"] = None
    atlas = imported(table)
    with pytest.raises(EmbryoDBError, match="name a specimen"):
        embryodb.track(atlas)
    for _ in range(2):
        assert embryodb.track(atlas, "e").outcomes["e"].kept == len(links_of(table))
        assert dict(rows(atlas, LINKS)) == truth | links_of(table)
    embryodb.track(atlas, replace=True)
    assert dict(rows(atlas, LINKS)) == truth


def test_three_imported_daughters_and_gaps_stay(toy_atlas):
    query = "FROM cells WHERE specimen = 'a'"
    before = rows(toy_atlas, query)
    embryodb.track(toy_atlas, "a", max_gap=0)
    assert rows(toy_atlas, query) == before


@pytest.mark.parametrize(
    ("links", "options", "message"),
    [
        ("n0,n1\nn0,n2\nn0,n3", {}, "more than two daughters"),
        ("", {"feature": ["nothing"]}, "It has: glow, pax"),
        ("", {"mend": True}, "no masks"),
        ("", {"max_gap": -1}, "--max-gap"),
        ("", {"shortest_cycle": "soon"}, "not a time"),
        ("", {"model": __file__}, "no tracking model"),
        ("", {"model": "absent.safetensors"}, "cannot be read"),
    ],
)
def test_mistakes_change_nothing(table, imported, links, options, message):
    atlas = imported(table[table["frame"] < 9].assign(parent_id=None))
    if links:
        curate(atlas, links=f"source,target\n{links}")
    before = files_of(atlas)
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.track(atlas, "e", **options)
    assert files_of(atlas) == before


def test_doubtful_links_are_those_of_the_links_view(table, imported):
    noisy = table[table["frame"] % 8 == 0].assign(parent_id=None).sample(frac=0.9, random_state=1)
    atlas = imported(noisy)
    outcome = embryodb.track(atlas, feature=["PAX"], embedding=["p"], shortest_cycle=8).outcomes["e"]
    doubted = rows(atlas, "SELECT source_nucleus, target_nucleus, probability FROM doubtful_links")
    assert doubted == rows(
        atlas, "SELECT source, target, probability FROM links WHERE probability < 0.9 ORDER BY 3, 2"
    )
    assert len(doubted) == outcome.doubtful > 0
    assert ("move",) in rows(atlas, "SELECT kind FROM doubtful_links")


def test_likely_errors_are_where_one_embryo_was_cut(tmp_path):
    atlas, species = tmp_path / "a.atlas", make_species(3, cells=40, founders=6)
    for seed in range(4):
        lineage = make_individual(species, seed).lineage
        add(atlas, f"e{seed}", disguise(lineage, seed, keep_names=True, cut=0.02 * (seed == 3)).lineage)
    embryodb.pool(atlas)
    found = rows(atlas, "SELECT specimen, cell, problem FROM likely_errors")
    orphans = rows(atlas, "SELECT specimen, cell FROM cells WHERE parent IS NULL AND first_frame > 0")
    assert orphans and set(orphans) <= {row[:2] for row in found}
    assert {row[0] for row in found} == {"e3"}
    assert {"lost", "starts without a mother"} <= {row[2] for row in found}


def test_an_unchanged_rerun_does_nothing_and_any_change_is_tracked(table, imported):
    atlas = imported(table[table["frame"] < 15].assign(parent_id=None))
    first, before = embryodb.track(atlas, ["e"], feature="glow"), files_of(atlas)
    again = embryodb.track(atlas, feature=["glow"])
    assert files_of(atlas) == before
    assert again.outcomes["e"] == replace(first.outcomes["e"], up_to_date=True)
    assert again.table["links"].tolist() == [len(rows(atlas, LINKS))]
    for change in (
        lambda: None,  # but for the feature
        lambda: curate(atlas, links="source,target,linked\nn0,n1,no"),
        lambda: embryodb.annotate(atlas, "e", voxel_size="1,1,2", rescale=True),
        lambda: imported(table[table["frame"] < 9].assign(parent_id=None), replace=True),
    ):
        change()
        assert [embryodb.track(atlas).outcomes["e"].up_to_date for _ in range(2)] == [False, True]


def test_a_link_that_is_pinned_before_tracking_is_no_imported_one(table, imported):
    atlas = imported(table[table["frame"] < 15].assign(parent_id=None))
    curate(atlas, links="source,target\nn0,n2")
    assert embryodb.track(atlas).outcomes["e"].kept == 1 and dict(rows(atlas, LINKS))["n2"] == "n0"
    curate(atlas, links="source,target,linked\nn0,n2,no")
    assert embryodb.track(atlas).outcomes["e"].kept == 0 and dict(rows(atlas, LINKS))["n2"] == "n1"


def test_no_link_joins_two_imaris_tracks(tmp_path):
    """Each mother's second daughter lands beside the other mother. A spot in no track lies between them."""
    spots = [(t, x + 0.1 * t, track) for t in (1, 2, 3) for x, track in ((0, 1000000007), (10, 1000000003))]
    places = (-3, 1000000007), (8, 1000000007), (2, 1000000003), (13, 1000000003), (5, "")
    spots += [(t, x + 0.1 * t, track) for t in (4, 5, 6) for x, track in places]
    header = (
        "\nPosition\n ====== \nPosition X,Position Y,Position Z,Unit,Category,Collection,Time,TrackID,ID,\n"
    )
    lines = (
        f"{x},{x * x / 50},3,um,Spot,Position,{t},{track},{at},\n" for at, (t, x, track) in enumerate(spots)
    )
    (tmp_path / "e_Position.csv").write_text(header + "".join(lines))
    embryodb.import_(atlas := tmp_path / "a.atlas", tmp_path / "e_Position.csv", name="e")
    outcome = embryodb.track(atlas).outcomes["e"]
    assert (outcome.links, outcome.divisions) == (len(spots) - 3, 2)
    assert all(spots[int(a)][2] == spots[int(b)][2] for a, b in rows(atlas, LINKS))
    embryodb.track(atlas, "e", replace=True)
    assert any(spots[int(a)][2] != spots[int(b)][2] for a, b in rows(atlas, LINKS))


def test_a_lineage_without_positions_is_refused_by_name_and_else_left_out(table, imported):
    atlas = imported(table[table["frame"] < 9].assign(parent_id=None))
    add(atlas, "times", build_lineage(frame=np.arange(3), position=None, parent=np.arange(-1, 2)))
    with pytest.raises(EmbryoDBError, match="times is a lineage without positions"):
        embryodb.track(atlas, "times")
    assert list(embryodb.track(atlas, replace=True).outcomes) == ["e"]
