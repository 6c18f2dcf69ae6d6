"""Proofreading's edits, as the page posts them."""

import numpy as np
import pandas as pd
import pytest
import tifffile

import embryodb
from embryodb import EmbryoDBError
from embryodb.commands.view.editor import Editor
from embryodb.viewer.content import SpecimenContent
from embryodb.viewer.meshes import drawn_radii
from tests.toys import rows

FRAMES, SIDE = 9, 5


def nucleus(frame, track):
    return 100 * frame + track


def grid():
    """Tracks that drift on a grid, with a reporter."""
    rng, tracks = np.random.default_rng(0), np.arange(SIDE**2)
    start = np.column_stack([tracks % SIDE, tracks // SIDE, tracks % 2]) * 10.0 + rng.normal(
        0, 1, (SIDE**2, 3)
    )
    frame, track = np.repeat(np.arange(FRAMES), SIDE**2), np.tile(tracks, FRAMES)
    table = pd.DataFrame(
        start[track] + 0.5 * frame[:, None] + rng.normal(0, 0.2, (len(frame), 3)), columns=[*"xyz"]
    )
    parent = pd.Series(nucleus(frame - 1, track), dtype="Int64").where(frame > 0)
    return table.assign(
        id=nucleus(frame, track), parent_id=parent, frame=frame, gfp=track % 2 * 9 + rng.random(len(frame))
    )


def swapped():
    """Tracks 6 and 7 change places at frame 4."""
    table = grid()
    table.loc[table.id.isin([406, 407]), "parent_id"] = [307, 306]
    return table


class Tab:
    """It keeps to the commit that it saw last."""

    def __init__(self, atlas, specimen="e"):
        self.atlas, self.specimen, self.editor = atlas, specimen, Editor(atlas)
        self.look()

    def look(self):
        self.seen = SpecimenContent(embryodb.open(self.atlas).snapshot, self.specimen, {})
        return self

    def post(self, action, *nuclei, **request):
        chosen = self.seen.lineage.rows_of(np.array(nuclei, int)).tolist()
        reply = self.editor.actions.get(action, self.editor.edit)(
            self.seen, {"action": action, "rows": chosen, **request}
        )
        self.look()
        return reply


def parents(atlas):
    lineage = embryodb.open(atlas).lineage("e")
    return dict(
        zip(
            lineage.nucleus.tolist(),
            np.append(lineage.nucleus, -1)[lineage.predecessor].tolist(),
            strict=True,
        )
    )


TRUTH = dict(zip(grid().id, grid().parent_id.fillna(-1), strict=True))


@pytest.fixture
def atlas(tmp_path):
    embryodb.import_(tmp_path / "a.atlas", swapped(), name="e", gene="gfp")
    return tmp_path / "a.atlas"


def test_a_swap_is_listed_first_mended_by_one_link_and_undone(atlas):
    tab, wrong = Tab(atlas), parents(atlas)
    first = tab.post("review")["rows"][0]
    assert first["nucleus"] in ("406", "407") and first["error"] > 0.5
    best = tab.post("candidates", 406)["candidates"][0]
    assert (best["kind"], best["nuclei"][0]["nucleus"], best["current"]) == ("move", "306", False)
    reply = tab.post("link", 406, 306)
    assert parents(atlas) == TRUTH and "changed 1 link" in reply["message"]
    assert all(row["error"] < 0.5 for row in tab.post("review")["rows"])
    tab.post("undo", commit=reply["commit"])
    assert parents(atlas) == wrong
    tab.post("link", 406, 306)
    embryodb.import_(atlas, swapped(), name="e", replace=True)
    embryodb.track(atlas, "e")
    assert parents(atlas) == TRUTH


def test_a_missed_and_a_spurious_nucleus_are_listed_though_no_link_is_wrong(tmp_path):
    table = grid().query("id != 412").assign(volume=50.0)
    table.loc[table.id == 512, "parent_id"] = 312
    speck = table.query("id == 200").assign(id=299, parent_id=pd.NA, x=-40.0, volume=2.0)
    embryodb.import_(atlas := tmp_path / "a.atlas", pd.concat([table, speck.astype(table.dtypes)]), name="e")
    tab = Tab(atlas)

    def listed():
        return {(row["nucleus"], row["text"]) for row in tab.post("review")["rows"]}

    breaks = {("512", "Link over a gap"), ("299", "Track starts")}
    assert breaks <= listed()
    tab.post("accept", 299, kind="link")
    tab.post("add", frame=4, position=grid().set_index("id").loc[412, [*"xyz"]].tolist())
    assert not breaks & listed()
    np.testing.assert_allclose(drawn_radii(tab.seen.lineage, tab.seen.rows[4]), 2.2854, rtol=1e-4)


def test_divisions_cuts_and_accepted_links_hold_in_a_new_run(atlas):
    embryodb.track(atlas, "e", replace=True)
    tab = Tab(atlas)
    tab.post("divide", 200, 300, 301)
    tab.post("cut", 512)
    before = rows(atlas, "SELECT count(*) FROM doubtful_links WHERE target = '720'")
    tab.post("accept", 720, kind="link")
    assert rows(atlas, "SELECT target FROM curated_links WHERE target LIKE '%20' ORDER BY 1") == [
        ("720",),
        ("820",),
    ]
    assert rows(atlas, "SELECT count(*) FROM doubtful_links WHERE target = '720'") == [(0,)] <= before
    embryodb.track(atlas, "e")
    found = parents(atlas)
    assert found[300] == found[301] == 200 and found[512] != 412
    assert not {"720", "820", "300", "301"} & {row["nucleus"] for row in tab.look().post("review")["rows"]}


def test_added_and_deleted_nuclei_outlive_new_ids_and_a_new_calibration(tmp_path):
    atlas, table = tmp_path / "a.atlas", grid().drop(columns="parent_id")
    missed = table[table.id == 412][[*"xyz"]].to_numpy()[0]
    table.loc[table.id == 412, [*"xyz"]] = [5, 35, 25]  # a speck is found, and the nucleus is not
    embryodb.import_(atlas, table, name="e", gene="gfp")
    embryodb.track(atlas)
    tab = Tab(atlas)
    tab.post("name", 413, name="Kept")
    tab.post("delete", 412)
    tab.post("delete", 413)
    added = tab.post("add", frame=4, position=missed.tolist())["added"]
    tab.post("delete", tab.post("add", frame=2, position=[50, 50, 50])["added"])
    found = parents(atlas)
    assert (found[added], found[512], found[513]) == (312, added, 313) and len(found) == len(table) - 1

    again = table.assign(id=table.id[::-1].to_numpy(), **{axis: table[axis] + 0.1 for axis in "xyz"})
    for scale, new in ((1, again), (2, table.assign(**{axis: 2 * table[axis] for axis in "xyz"}))):
        embryodb.import_(atlas, new, name="e", gene="gfp", replace=True)
        lineage = embryodb.open(atlas).lineage("e")
        places = lineage.position[lineage.rows_at(4)] / scale
        assert len(lineage) == len(table) - 1 and places[:, 2].max() < 20
        assert np.linalg.norm(places - missed, axis=1).min() < 0.01
        if scale == 1:
            assert "Kept" in lineage.cells.name
    other = table.assign(
        **{axis: np.random.default_rng(1).permutation(table[axis].to_numpy()) * 7 for axis in "xyz"}
    )
    embryodb.import_(atlas, other, name="e", replace=True)
    assert len(embryodb.open(atlas).lineage("e")) == len(table)
    embryodb.validate(atlas)


def test_two_tabs_and_a_command_lose_nothing(atlas):
    one, other = Tab(atlas), Tab(atlas)
    linked = one.post("link", 406, 306)
    embryodb.annotate(atlas, "e", species="worm")
    other.post("name", 407, name="Seven")  # by rows and cells that the link has since renumbered
    lineage = embryodb.open(atlas).lineage("e")
    assert parents(atlas) == TRUTH and lineage.cells.name[lineage.cell[lineage.rows_of([7])]] == ["Seven"]
    with pytest.raises(EmbryoDBError, match="would lose the later work"):
        one.post("undo", commit=linked["commit"])
    other.post("delete", 810)
    with pytest.raises(EmbryoDBError, match="Another tab or command has changed"):
        one.post("cut", 810)


def test_a_chosen_match_and_state_retire_what_rests_on_them_and_outlive_the_rerun(v1):
    tab = Tab(v1, "stain")
    query = "SELECT cell, target_cell FROM matches WHERE specimen = 'stain' AND rank = 1 ORDER BY cell"
    (cell, _), (loser, partner) = rows(v1, query)[:2]
    own = tab.seen.lineage.nucleus[cell]
    genes = rows(v1, inferred := "SELECT count(DISTINCT gene) FROM expression_spans")
    tab.post("match", own, target="canonical", cell=partner)
    tab.post("state", own, gene="GENE1", on=True)
    assert (cell, partner) in rows(v1, query) and (loser, partner) not in rows(v1, query)
    assert tab.post("review")["stale"] == ["express"] and rows(v1, inferred) < genes
    assert "express" in tab.post("rerun")["message"].splitlines()[0]
    assert not tab.post("review")["stale"] and rows(v1, inferred) == genes
    embryodb.register(v1, "stain", seed=1)
    names = rows(
        v1, f"SELECT name FROM cells WHERE (specimen, cell) IN (('stain', {cell}), ('canonical', {partner}))"
    )
    assert (cell, partner) in rows(v1, query) and names[0] == names[1]


def test_a_members_list_outlives_its_pool_and_its_chosen_match_the_new_one(v1):
    embryodb.pool(v1, "live0", "live1", "live2")  # which anchors the canonical names, as version 1 did not
    tab = Tab(v1, "live0")
    lineage = tab.seen.lineage
    own, cut = lineage.nucleus[[0, -1]]
    [(partner, name)] = rows(
        v1, "SELECT cell, name FROM cells WHERE specimen = 'canonical' ORDER BY cell DESC LIMIT 1"
    )
    tab.post("match", own, target="canonical", cell=partner)
    assert any(row["kind"] == "departure" for row in tab.post("review")["rows"])
    tab.post("cut", cut)
    assert tab.post("review")["stale"] == ["pool"]
    assert tab.post("rerun")["message"] == "Ran pool again."
    assert rows(
        v1,
        f"""SELECT c.name, m.probability FROM matches m JOIN nuclei n USING (specimen, cell)
        JOIN cells c ON c.specimen = m.target AND c.cell = m.target_cell
        WHERE m.specimen = 'live0' AND nucleus = {own}""",
    ) == [(name, 1)]
    tab.post("cut", lineage.nucleus[-3])
    assert any(row["text"].endswith("(stale)") for row in tab.post("review")["rows"])


def test_masks_are_tracked_after_an_edit_and_tiles_are_the_images_planes(tmp_path):
    z, y, x = np.indices((6, 40, 300))
    centres = [(3, 20, 20 + 26 * at) for at in range(10)]
    masks = np.array(
        [
            sum(
                (at + 1) * ((z - a) ** 2 + (y - b) ** 2 + (x - c - frame) ** 2 < 9)
                for at, (a, b, c) in enumerate(centres)
            )
            for frame in range(4)
        ],
        np.uint16,
    )
    pixels = masks * 100 + (x + y + z).astype(np.uint16)
    for name, values in (("image", pixels), ("masks", masks)):
        tifffile.imwrite(tmp_path / f"{name}.tif", values, imagej=True, metadata={"axes": "TZYX"})
    embryodb.import_(
        atlas := tmp_path / "a.atlas", tmp_path / "image.tif", name="e", labels=tmp_path / "masks.tif"
    )
    embryodb.track(atlas)
    tab = Tab(atlas)
    [(gone,)] = rows(atlas, "SELECT nucleus FROM nuclei WHERE frame = 1 AND label = 3")
    tab.post("delete", gone)
    tab.post("add", frame=2, position=[150, 5, 3])
    embryodb.track(atlas)
    assert rows(atlas, "SELECT count(*), count(DISTINCT cell) FROM nuclei WHERE label > 0") == [(39, 10)]
    seen = tab.look().seen
    labels = np.append(0, seen.lineage.label[seen.rows[1]])
    for name, box in {
        "2-3-1-0": np.s_[3, :, 256:],
        "1-20-0-0": np.s_[:, 20, :256],
        "0-21-0-0": np.s_[:, :, 21],
    }.items():
        tile = seen.tile(f"tile-1-0-{name}")
        np.testing.assert_array_equal(tile["pixels"], pixels[1][box])
        np.testing.assert_array_equal(
            labels[tile["owner"]], np.where(masks[1] == 3, 0, masks[1])[box].ravel()
        )
    assert not any(
        seen.tile(f"tile-{name}") for name in ("9-0-2-0-0-0", "0-1-2-0-0-0", "0-0-3-0-0-0", "0-0-2-6-0-0")
    )
