"""The panels on Qt's offscreen platform, with a viewer that has no canvas and so needs no OpenGL."""

import os
from importlib.resources import files

import numpy as np
import pytest

import embryodb
from embryodb.simulate import make_individual, make_species
from embryodb.simulate.images import render
from tests.toys import add, rows

os.environ["QT_QPA_PLATFORM"] = "offscreen"
pytest.importorskip("napari")
widgets = pytest.importorskip("qtpy.QtWidgets")


@pytest.fixture(scope="module")
def plugins():
    from npe2 import PluginManager

    application = widgets.QApplication.instance() or widgets.QApplication([])
    manager = PluginManager.instance()
    if "embryodb" not in manager:  # as in a source tree that was not installed
        manager.register(str(files("embryodb.napari") / "napari.yaml"))
    yield manager
    application.processEvents()


@pytest.fixture
def viewer(plugins, tmp_path, monkeypatch):
    from napari.components import ViewerModel

    monkeypatch.setenv("NAPARI_CONFIG", str(tmp_path / "settings.yaml"))
    return ViewerModel()


def press(panel, button):
    """Click, wait for the job, and give what it reported."""
    from qtpy.QtCore import QThreadPool

    panel.report.clear()
    button.click()
    while panel.busy:
        QThreadPool.globalInstance().waitForDone(50)
        widgets.QApplication.processEvents()
    return panel.report.toPlainText()


def test_an_opened_atlas_lines_up_and_fills_the_panel(plugins, viewer, movie):
    from qtpy.QtGui import QTextDocument

    viewer.open(movie, plugin="embryodb")
    masks, tracks = viewer.layers["movie: masks of nuclei"], viewer.layers["movie: tracks"]
    for point, label in zip(tracks.data[:, 1:], (1, 1, 2, 3), strict=True):
        index = np.rint(masks.world_to_data(tracks.data_to_world(point))).astype(int)
        assert masks.data[0][tuple(index)] == label
    assert viewer.dims.range[0] == (300, 308, 4)
    viewer.dims.set_point(0, 304)
    assert tracks.current_time == 1
    (shown := QTextDocument()).setHtml(viewer.layers[1].name)
    assert shown.toPlainText() == "movie: \u2039b>pax6"

    panel = plugins.commands.get("embryodb.atlas")(viewer)
    assert (panel.atlas.value, panel.specimen.currentText()) == (movie, "movie")
    tracks.name = "mine"
    assert "nuclei that were imported" in press(panel, panel.segment_button)
    press(panel, panel.show_button)
    assert len(viewer.layers) == 6 and "mine" in viewer.layers and viewer.dims.point[0] == 304


def test_painted_masks_are_saved_and_tracks_are_not_lost_unasked(plugins, viewer, movie):
    viewer.open(movie, plugin="embryodb")
    panel = plugins.commands.get("embryodb.atlas")(viewer)
    assert "no edits" in press(panel, panel.save_button)
    press(panel, panel.edit_button)
    edits, stored = viewer.layers["movie: edited masks"], viewer.layers["movie: masks of nuclei"]
    assert edits.editable and np.array_equal(edits.data, stored.data[0])
    assert np.array_equal([edits.scale, edits.translate], [stored.scale, stored.translate])
    edits.data[1, 0:2, 0:4, 0:8] = 70_000
    assert "start afresh" in press(panel, panel.edit_button)
    assert "has tracks" in press(panel, panel.save_button)
    panel.replace.setChecked(True)
    assert "5 nuclei, with pax6" in press(panel, panel.save_button)
    assert rows(movie, "SELECT frame, volume FROM nuclei WHERE label = 70000") == [(1, 16)]
    assert edits in viewer.layers and not panel.replace.isChecked()


def test_segment_then_register(plugins, viewer, tmp_path):
    atlas, name = tmp_path / "study.atlas", "<i>stain"
    live = make_individual(make_species(1, cells=60, founders=12), 0, frame_minutes=20).lineage
    add(atlas, "live", live)
    embryodb.import_(
        atlas, render(live, voxel_size=(4, 2.5, 2.5)).save(tmp_path / "s")[0], name=name, fixed=True
    )
    panel = plugins.commands.get("embryodb.atlas")(viewer)
    assert press(panel, panel.show_button) == "Choose an atlas's folder."
    panel.atlas.value = atlas
    panel.method.setCurrentText("classical")
    assert f"{name}: " in press(panel, panel.segment_button)
    [(count,)] = rows(atlas, "SELECT count(*) FROM nuclei WHERE specimen = ?", name)
    assert count == pytest.approx(len(live.rows_at(live.frames[-1])), rel=0.15)
    panel.target.setCurrentText("live")
    assert "Registered onto live" in press(panel, panel.register_button)
    assert [type(layer).__name__ for layer in viewer.layers] == ["Image", "Labels", "Points", "Points"]
    nuclei, rings = (layer.data for layer in viewer.layers[2:])
    assert np.median(np.linalg.norm(nuclei[:, None] - rings, axis=2).min(axis=1)) < 2


@pytest.fixture
def trainer(plugins, viewer, tmp_path):
    """The panel, with two flat frames of discs from 10 min on, at the second."""
    pytest.importorskip("torch")
    y, x = np.mgrid[:80, :80] % 20 - 10
    pixels = np.random.default_rng(0).poisson(20 + 200 * (np.hypot(y, x) < 6), (2, 1, 80, 80))
    pixels[0] = 20
    viewer.add_image(pixels, scale=(5, 1, 0.5, 0.5), translate=(10, 0, 3, 3), units=("min", "um", "um", "um"))
    viewer.dims.set_point(0, 15)
    panel = plugins.commands.get("embryodb.train")(viewer)
    panel.out.value = tmp_path / "discs.safetensors"
    return panel


def test_draft_fine_tune_and_use_the_model(trainer, viewer, tmp_path):
    assert "no layer of labels" in press(trainer, trainer.train_button)
    assert "Found 16" in press(trainer, trainer.draft_button)
    assert viewer.layers["Draft"].editable and viewer.layers["Draft"].translate.tolist() == [15, 0, 3, 3]
    trainer.steps.setValue(2)
    assert "Wrote" in press(trainer, trainer.train_button)
    assert trainer.progress.value() == 2 and not trainer.preview.pixmap().isNull()
    assert trainer.model.value == tmp_path / "discs.safetensors"
    assert "Found 16" in press(trainer, trainer.draft_button)
    trainer.out.value = trainer.model.value
    assert "will not be replaced" in press(trainer, trainer.train_button)


def test_stopping_keeps_the_model_and_bad_labels_are_refused(trainer, viewer, tmp_path):
    image = viewer.layers[0]
    masks = viewer.add_labels(np.zeros(image.data.shape, int), units=image.units)
    assert "does not lie on the pixels" in press(trainer, trainer.train_button)
    masks.scale, masks.translate = image.scale, image.translate
    assert "is empty" in press(trainer, trainer.train_button)
    masks.data = (image.data > 100) * (1 + np.arange(80) // 20 + 4 * (np.arange(80) // 20)[:, None])
    trainer.scratch.setChecked(True)
    trainer.previewed.connect(trainer.stop_button.click)
    assert "Wrote" in press(trainer, trainer.train_button)
    assert trainer.progress.value() < trainer.steps.value()
    assert embryodb.segment_image(image.data[1, 0], model=tmp_path / "discs.safetensors").shape == (80, 80)
