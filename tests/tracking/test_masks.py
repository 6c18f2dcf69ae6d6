import shutil

import numpy as np
import pytest
import tifffile

import embryodb
from embryodb.commands.track.lineages import read_input
from embryodb.commands.track.masks import read_shapes
from embryodb.core import image as zarr_image
from embryodb.core.errors import EmbryoDBError
from embryodb.measure.cells import contact_areas, count_faces
from embryodb.measure.regions import measure_labels
from embryodb.simulate import make_individual, make_species
from embryodb.store.images import open_labels
from embryodb.tracking.model import built_in_model, read_model
from testbed.outlines import film_nuclei
from testbed.rods import make_colony
from testbed.shards import shatter
from testbed.sheets import make_sheet
from tests.toys import assert_valid, rows

LINKS = """SELECT b.label, a.label FROM links l JOIN nuclei a ON (a.specimen, a.nucleus) = (l.specimen, l.source)
    JOIN nuclei b ON (b.specimen, b.nucleus) = (l.specimen, l.target) WHERE l.specimen = 'whole'"""


@pytest.fixture(scope="module")
def colony():
    return make_colony(1, cells=20, cycle=8)


@pytest.fixture(scope="module")
def masks(colony):
    pieces, whole = zip(*(shatter(frame, at) for at, frame in enumerate(colony.masks(6))), strict=True)
    return {"pieces": np.array(pieces, np.uint16), "whole": np.array(whole, np.uint16)}


@pytest.fixture(scope="module")
def imported(tmp_path_factory, colony, masks):
    folder, rng = tmp_path_factory.mktemp("colony"), np.random.default_rng(0)
    shade = np.append(0, rng.uniform(50, 200, len(colony.lineage.cells))[colony.lineage.cell])[masks["whole"]]
    for name, pixels in (masks | {"image": rng.poisson(shade + 5).astype(np.uint16)}).items():
        tifffile.imwrite(folder / f"{name}.tif", pixels, photometric="minisblack", metadata={"axes": "TYX"})
    for name in masks:
        labels = folder / f"{name}.tif"
        embryodb.import_(folder / "a.atlas", folder / "image.tif", name=name, labels=labels, gene=["g=0"])
    return folder / "a.atlas"


@pytest.fixture
def atlas(imported, tmp_path):
    return shutil.copytree(imported, tmp_path / "a.atlas")


def true_links(colony):
    return {row + 1: int(parent) + 1 for row, parent in enumerate(colony.lineage.predecessor) if parent >= 0}


@pytest.mark.parametrize("seed", range(4))
def test_rods_are_drawn_where_they_are_and_barely_overlap(seed):
    colony = make_colony(seed, cells=20, cycle=8)
    lineage, found = colony.lineage, measure_labels(colony.masks(10)[-1], voxel_size=(1, 0.1, 0.1))
    last = lineage.rows_at(lineage.frames[-1])
    assert (found.label == last + 1).all()
    assert found.volume == pytest.approx(lineage.volume[last], rel=0.1)
    assert np.ptp(found.position - lineage.position[last], axis=0).max() < 0.3


def test_masks_are_tracked_and_left_as_they_are(atlas, colony, masks):
    assert not any(one.joined for one in embryodb.track(atlas).outcomes.values())
    assert len(dict(rows(atlas, LINKS)).items() ^ true_links(colony).items()) <= 2
    assert (embryodb.open_image(atlas, "pieces", "nuclei").to_numpy().squeeze() == masks["pieces"]).all()


def test_mending_joins_fragments_into_labels(atlas, masks, tmp_path):
    query = "SELECT source_id, nucleus FROM nuclei WHERE specimen = 'pieces'"
    before, whole, pieces = dict(rows(atlas, query)), masks["whole"], masks["pieces"]
    last = len(whole) - 1
    cut = next(
        one
        for label in np.unique(whole[last])[1:]
        if len(one := np.unique(pieces[last][whole[last] == label])) > 1
    )
    (names := tmp_path / "names.csv").write_text(f"source_id,name\n{last}:{cut[1]},mine")
    embryodb.curate(atlas, "pieces", names=names)
    extra = len(before) - int(whole.max())
    outcome = embryodb.track(atlas, "pieces", mend=True).outcomes["pieces"]
    assert abs(outcome.joined - extra) < 0.15 * extra
    after = dict(rows(atlas, query))
    assert after.items() <= before.items() and f"{last}:{cut[1]}" in after
    joined = embryodb.open_image(atlas, "pieces", "nuclei").to_numpy().squeeze()
    assert ((joined > 0) == (pieces > 0)).all()
    stored = rows(
        atlas, "SELECT label, volume FROM nuclei WHERE specimen = 'pieces' AND frame = ? ORDER BY 1", last
    )
    assert stored == list(zip(*np.unique(joined[last][joined[last] > 0], return_counts=True), strict=True))
    assert rows(atlas, "SELECT count(*) FROM expression_scores WHERE specimen = 'pieces'") == [(len(after),)]
    assert embryodb.track(atlas, "pieces", mend=True).outcomes["pieces"].up_to_date
    assert_valid(atlas)


def test_training_on_pinned_links_images_and_fragments(atlas, colony, tmp_path):
    pytest.importorskip("torch")
    embryodb.track(atlas, "whole")
    with pytest.raises(EmbryoDBError, match="these specimens have 0"):
        embryodb.train_track(atlas, "whole", out=tmp_path / "model")
    frame, truth = colony.lineage.frame, true_links(colony)
    pins = [f"{frame[a - 1]}:{a},{frame[b - 1]}:{b}" for b, a in truth.items() if b < 0.7 * len(frame)]
    (tmp_path / "links.csv").write_text("\n".join(["source,target", *pins]))
    embryodb.curate(atlas, "whole", links=tmp_path / "links.csv")
    report = embryodb.train_track(atlas, "whole", out=tmp_path / "model", fragments=["pieces"], epochs=1)
    assert report.links == len(pins) and report.parts == ["motion", "appearance", "fragments"]
    model = read_model(tmp_path / "model")
    assert model.appearance and (model.joint["moves1"][0] != built_in_model().joint["moves1"][0]).any()
    embryodb.track(atlas, "whole", model=tmp_path / "model")
    assert len(dict(rows(atlas, LINKS)).items() ^ truth.items()) <= 2


def masks_only(folder, masks, name="whole", **options):
    axes = "TZYX" if masks.ndim == 4 else "TYX"
    tifffile.imwrite(folder / f"{name}.tif", masks, photometric="minisblack", metadata={"axes": axes})
    embryodb.import_(folder / "m.atlas", folder / f"{name}.tif", masks_only=True, **options)
    return folder / "m.atlas"


def overlap_of(atlas):
    snapshot = embryodb.open(atlas).snapshot
    return read_shapes(read_input(snapshot, "whole"), open_labels(snapshot, "whole"))[0].overlap


def test_overlaps_follow_the_flow_and_ignore_blocks(tmp_path, monkeypatch):
    first = make_sheet(cells=60, frames=1).masks[0].repeat(5, axis=0).repeat(5, axis=1)
    atlas = masks_only(tmp_path, np.array([np.pad(first, ((at, 9 - at), (9 - at, at))) for at in (0, 9)]))
    overlap, cells = overlap_of(atlas).toarray(), first.max()
    assert overlap[:cells, cells:] == pytest.approx(np.eye(cells), abs=0.2) and not overlap[cells:].any()
    monkeypatch.setattr(zarr_image.Image, "block", (1, 32, 64))
    assert (overlap_of(atlas).toarray() == overlap).all()


def test_separate_nuclei_have_no_overlaps(tmp_path):
    masks = np.zeros((2, 40, 40), np.uint8)
    masks[:, 5::10, 5::10] = np.arange(1, 17).reshape(4, 4)
    assert overlap_of(masks_only(tmp_path, masks)) is None


def test_a_sheet_is_tracked_from_its_masks(tmp_path):
    sheet = make_sheet(3, cells=150, frames=6, jostle=0.04, flicker=0.08)
    embryodb.track(atlas := masks_only(tmp_path, sheet.masks))
    assert len(true_links(sheet).items() - dict(rows(atlas, LINKS)).items()) < 0.02 * len(sheet.lineage)


@pytest.mark.parametrize(("frames", "named"), [(1, False), (2, False), (1, True)])
def test_two_that_fuse_for_a_while_are_cut_unless_named(tmp_path, frames, named):
    lineage = make_individual(make_species(2, cells=24, founders=12), frame_minutes=2, start=0.7).lineage
    truth = film_nuclei(lineage, voxel=4, lumpiness=0.05)[:9]
    truth = np.where(truth, 255 - lineage.cell.max() + lineage.cell[truth.astype(int) - 1], 0).astype(
        np.uint8
    )
    pairs, areas = contact_areas([count_faces(truth[4], truth[4].shape)], np.ones(3))
    lasting = np.array([[label in frame for frame in truth] for label in range(256)]).all(axis=1)
    one, other = pairs[np.argmax(areas * lasting[pairs].all(axis=1))]
    masks = truth.copy()
    masks[4 : 4 + frames][masks[4 : 4 + frames] == other] = one
    atlas = masks_only(tmp_path, masks, voxel_size="4,4,4")
    if named:
        (names := tmp_path / "names.csv").write_text(f"source_id,name\n4:{one},mine")
        embryodb.curate(atlas, "whole", names=names)
    before = dict(rows(atlas, "SELECT source_id, nucleus FROM nuclei"))
    outcome = embryodb.track(atlas, mend=True).outcomes["whole"]
    after = dict(rows(atlas, "SELECT source_id, nucleus FROM nuclei"))
    assert (outcome.joined, outcome.cut) == (0, 0 if named else frames)
    assert before.items() <= after.items() and len(set(after.values())) == len(before) + outcome.cut
    mended = embryodb.open_image(atlas, "whole", "nuclei").to_numpy().squeeze()[4]
    parts = [np.bincount(mended[truth[4] == label]) for label in (one, other)]
    assert all(part.max() > 0.85 * part.sum() for part in parts)
    assert (parts[0].argmax() == parts[1].argmax()) == named
    assert_valid(atlas)
