import re
import shutil

import cloudpickle
import fsspec
import numpy as np
import pytest
import tifffile
from scipy import ndimage
from yaozarrs import validate_zarr_store

import embryodb
from embryodb import EmbryoDBError
from embryodb.cli import main
from embryodb.formats.images import open_image
from embryodb.store import zarr_writer
from embryodb.store.zarr_writer import write_ome_zarr


@pytest.fixture
def labels():
    """Two frames, with the same labels in different places."""
    labels = np.zeros((2, 9, 20, 40), np.uint32)
    labels[0, 1:4, 2:6, 3:8], labels[0, 5:9, 10:20, 30:36] = 3, 70_000
    labels[1, 2:4, 12:15, 3:5] = 3
    return labels


@pytest.fixture
def pixels(labels):
    return np.stack([(labels > 0) * 500, (labels == 3) * 90], axis=1).astype(np.uint16) + 10


@pytest.fixture
def here(tmp_path, monkeypatch, pixels, labels):
    monkeypatch.chdir(tmp_path)
    stated = {"axes": "TCZYX", "Channel": {"Name": ["H2B", "GFP"]}, "TimeIncrement": 90}
    stated |= {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    tifffile.imwrite("movie.ome.tif", pixels, metadata=stated)
    tifffile.imwrite("masks.tif", labels)
    return tmp_path


def run(words):
    assert main(words.split()) == 0


def rows(query):
    with embryodb.open("a") as atlas:
        return atlas.sql(query, output="relation").fetchall()


NUCLEI = "SELECT source_id, time, x, y, z, volume, label FROM nuclei ORDER BY frame, label"
EXPECTED = [
    ("0:3", 0, 1.25, 1.75, 4, 15, 3),
    ("0:70000", 0, 8.125, 7.25, 13, 60, 70000),
    ("1:3", 1.5, 0.875, 6.5, 5, 3, 3),
]
VALUES = "SELECT value FROM expression_scores WHERE gene = 'pha-4' ORDER BY nucleus"


def test_import_measures_stores_and_exports(here, pixels, labels):
    run("import a movie.ome.tif --labels masks.tif --gene pha-4=gfp")
    assert rows(NUCLEI) == EXPECTED
    assert rows(VALUES) == [(100,), (10,), (100,)]
    (group,) = here.glob("a/images/*")
    validate_zarr_store(group)
    assert (group / "labels/nuclei/zarr.json").exists() and not any(here.glob("a/staging/*"))

    image = embryodb.open_image("a", "movie")
    assert image.chunks and image.x.units == "micrometer" and image.time.values.tolist() == [0, 1.5]
    assert np.array_equal(image, pixels)
    assert np.array_equal(image[1, :, ::-2, 3, 1:9:3], pixels[1, :, ::-2, 3, 1:9:3])
    assert np.array_equal(
        cloudpickle.loads(cloudpickle.dumps(image.data)).compute(), pixels
    )  # as a cluster would
    masks = embryodb.open_image("a", "movie", "nuclei")
    for _, time, x, y, z, _, label in EXPECTED:
        assert masks.sel(time=time, x=x, y=y, z=z, method="nearest").values.item() == label

    run("export a movie out.tif --format labels")
    run("export a movie out.ome.tif --format image")
    assert np.array_equal(tifffile.imread("out.tif"), labels)
    run("import a out.ome.tif --labels out.tif --name movie --replace")
    assert rows(NUCLEI) == EXPECTED


def test_masks_come_later_and_are_undone(here, labels):
    run("import a movie.ome.tif --gene pha-4")
    assert rows(NUCLEI) == []
    with pytest.raises(EmbryoDBError, match="add-labels"):
        embryodb.export("a", "movie", "out.tif", format="labels")
    run("add-labels a movie masks.tif")
    assert rows(NUCLEI) == EXPECTED and rows(VALUES) == [(100,), (10,), (100,)]
    tifffile.imwrite("cells.tif", np.indices(labels.shape, np.uint8)[3] // 20 + 1)
    with pytest.raises(EmbryoDBError, match="--replace"):
        embryodb.add_labels("a", "movie", cell_labels="cells.tif")
    run("add-labels a movie --cell-labels cells.tif --replace")
    assert rows(NUCLEI) == EXPECTED
    assert rows("SELECT frame, area FROM contacts") == [(0, 9 * 2 * 20 * 0.5)]
    assert rows(VALUES)[0] == pytest.approx((10 + 90 * 60 / 3600,))
    for group in here.glob("a/images/*"):
        validate_zarr_store(group)
    run("undo a")
    assert rows("FROM contacts") == []
    with pytest.raises(EmbryoDBError, match="no masks of cells"):
        embryodb.open_image("a", "movie", "cells")


def test_a_link_copies_no_pixels(here, pixels):
    write_ome_zarr(here / "big.ome.zarr", open_image("movie.ome.tif"))
    run("import a big.ome.zarr --link --labels masks.tif --until-frame 0 --voxel-size 1,1,1")
    assert rows("SELECT x, y, z FROM nuclei ORDER BY label") == [(5, 3.5, 2), (32.5, 14.5, 6.5)]
    assert len(list(here.glob("a/images/*"))) == 1  # the masks
    image = embryodb.open_image("a", "big")
    assert np.array_equal(image, pixels[:1]) and image.x[1] == 1
    shutil.move("big.ome.zarr", "elsewhere")
    with pytest.raises(EmbryoDBError, match="which is gone"):
        embryodb.open_image("a", "big")


def test_annotating_moves_image_and_nuclei_alike(here, pixels, monkeypatch):
    monkeypatch.setattr(zarr_writer, "COARSEST", 20)
    tifffile.imwrite("plain.tif", pixels)
    run("import a plain.tif --labels masks.tif")
    assert embryodb.open_image("a", "plain", level=1).x.values[:2].tolist() == [0.5, 2.5]
    run("annotate a plain --voxel-size 2,0.5,0.25 --frame-minutes 1.5")
    assert rows(NUCLEI) == EXPECTED
    image = embryodb.open_image("a", "plain", level=1)
    assert image.x.values[:2].tolist() == [0.125, 0.625] and image.time[1] == 1.5


def test_images_open_through_fsspec(here, labels):
    run("import a movie.ome.tif --labels masks.tif")
    memory = fsspec.filesystem("memory")
    memory.put("a", "/images-test", recursive=True)
    try:
        assert np.array_equal(embryodb.open_image("memory://images-test", "movie", "nuclei")[:, 0], labels)
    finally:
        memory.rm("/images-test", recursive=True)


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_import_resumes_unless_the_file_changed(
    here, pixels, small_blocks, monkeypatch, changed
):
    written = []

    def interrupted(shard, content, write=zarr_writer.write_synced):
        write(shard, content)
        written.append(shard)
        if len(written) == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(zarr_writer, "write_synced", interrupted)
    tifffile.imwrite("plain.tif", pixels)
    assert main(["import", "a", "plain.tif"]) == 130
    assert embryodb.open("a").specimens == []
    first = len(written)
    if changed:
        tifffile.imwrite("plain.tif", pixels := pixels + 1)
    run("import a plain.tif")
    assert len(written) == (first + 32 if changed else 32 + 1)
    assert np.array_equal(embryodb.open_image("a", "plain"), pixels)
    assert not list(here.glob("a/images/**/*.partial"))


@pytest.mark.parametrize("saved", ["float", "folder", "binary", "imagej"])
def test_masks_as_people_save_them(here, labels, saved):
    if saved == "folder":
        (here / "other").mkdir()
        for frame, volume in enumerate(labels):
            tifffile.imwrite(f"other/mask_{frame + 1}.tif", volume)
    elif saved == "imagej":
        tifffile.imwrite("other", labels.astype("f4"), imagej=True)  # which calls these axes Z and C
    else:
        tifffile.imwrite(
            "other", labels.astype("f4") if saved == "float" else (labels > 0).astype("u1") * 255
        )
    run("import a movie.ome.tif --labels other")
    assert [row[1:-1] for row in rows(NUCLEI)] == [row[1:-1] for row in EXPECTED]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--labels small.tif", r"small\.tif has 2 frames, 1 channel, 9 x 20 x 39"),
        ("--labels soft.tif", r"soft\.tif: .*1\.5"),
        ("--labels none.tif", "no such file"),
        ("--gene g=RFP", r"0 \(H2B\), 1 \(GFP\)"),
        ("--fixed", "2 frames"),
        ("--link", "not OME-Zarr"),
        ("--labels masks.tif --gene g --gene-region cell", "--cell-labels"),
    ],
)
def test_bad_input_leaves_the_atlas_as_it_was(here, labels, capsys, options, message):
    tifffile.imwrite("small.tif", labels[..., 1:])
    tifffile.imwrite("soft.tif", labels / 2)
    run("import a masks.tif --axes TZYX")
    before = {path for path in here.rglob("a/**/*") if path.is_file()}
    assert main(f"import a movie.ome.tif {options}".split()) == 1
    assert re.search(message, capsys.readouterr().err)
    assert {path for path in here.rglob("a/**/*") if path.is_file()} == before


def test_real_masks_of_some_frames(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    movie = data / "images/cancer_nuclei/every_5th"
    embryodb.import_("a", movie / "01", labels=movie / "01_GT/SEG", until_frame=4)
    counts = [len(np.unique(tifffile.imread(path))) - 1 for path in sorted(movie.glob("01_GT/SEG/*.tif"))]
    assert rows("SELECT frame, count(*) FROM nuclei GROUP BY ALL ORDER BY 1") == list(
        zip((0, 2, 4), counts, strict=False)
    )
    assert rows("FROM contacts") == []


def test_real_cells_have_about_six_neighbours(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    masks = min((data / "images/mouse_epidermis/01_GT/TRA").glob("*.tif"))
    embryodb.import_("a", masks, labels=masks)
    assert 5 < 2 * len(rows("FROM contacts")) / len(rows("FROM nuclei")) < 6


def test_real_masks_bring_their_tracks(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    movie = data / "images/cancer_nuclei/every_5th"
    embryodb.import_(
        "a", movie / "01", labels=movie / "01_GT/TRA", until_frame=3, gene=["g"], gene_region="nucleus"
    )
    embryodb.import_("a", movie / "01_GT/TRA", name="tracks", until_frame=3)
    links = """SELECT a.source_id, b.source_id FROM links l
        JOIN nuclei a ON (a.specimen, a.nucleus) = (l.specimen, l.source)
        JOIN nuclei b ON (b.specimen, b.nucleus) = (l.specimen, l.target) WHERE l.specimen = '{}' ORDER BY ALL"""
    assert rows(links.format("01")) == rows(links.format("tracks")) != []
    pixels, masks = (tifffile.imread(sorted(movie.glob(f"{name}/*.tif"))[2]) for name in ("01", "01_GT/TRA"))
    values = "SELECT label, value FROM expression_scores JOIN nuclei USING (specimen, nucleus) WHERE nuclei.frame = 2"
    labels, means = np.transpose(rows(values))
    assert np.allclose(means, ndimage.mean(pixels, masks, labels))


def test_an_image_is_found_however_the_accents_of_its_name_are_typed(here, pixels, labels):
    embryodb.import_("a", "movie.ome.tif", name="s\u00e9rie", gene="pha-4=GFP")
    assert embryodb.add_labels("a", decomposed := "se\u0301rie", "masks.tif").genes == ["pha-4"]
    assert np.array_equal(embryodb.open_image("a", decomposed), pixels)
    assert np.array_equal(embryodb.open_image("a", decomposed, "nuclei")[:, 0], labels)
