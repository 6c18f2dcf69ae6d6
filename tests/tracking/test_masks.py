import numpy as np
import pytest
import tifffile

import embryodb
from embryodb.errors import EmbryoDBError
from embryodb.formats.measure import measure_labels
from embryodb.simulate.rods import make_colony
from embryodb.simulate.shards import shatter
from embryodb.tracking.model import read_model, shipped_model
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


@pytest.fixture
def atlas(tmp_path, colony, masks, rng):
    shade = np.append(0, rng.uniform(50, 200, len(colony.lineage.cells))[colony.lineage.cell])[masks["whole"]]
    for name, pixels in (masks | {"image": rng.poisson(shade + 5).astype(np.uint16)}).items():
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels, photometric="minisblack", metadata={"axes": "TYX"})
    for name in masks:
        embryodb.import_(
            tmp_path / "a.atlas",
            tmp_path / "image.tif",
            name=name,
            labels=tmp_path / f"{name}.tif",
            gene=["g=0"],
        )
    return tmp_path / "a.atlas"


def true_links(colony):
    return {row + 1: int(parent) + 1 for row, parent in enumerate(colony.lineage.predecessor) if parent >= 0}


def test_rods_are_drawn_where_they_are_and_barely_overlap(colony):
    lineage, found = colony.lineage, measure_labels(colony.masks(10)[-1], voxel_size=(1, 0.1, 0.1))
    last = lineage.rows_at(lineage.frames[-1])
    assert (found.label == last + 1).all()
    assert found.volume == pytest.approx(lineage.volume[last], rel=0.15)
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
    extra, outcome = len(before) - whole.max(), embryodb.track(atlas, "pieces", mend=True).outcomes["pieces"]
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
    assert model.appearance and (model.joint["moves1"][0] != shipped_model().joint["moves1"][0]).any()
    embryodb.track(atlas, "whole", model=tmp_path / "model")
    assert len(dict(rows(atlas, LINKS)).items() ^ truth.items()) <= 2
