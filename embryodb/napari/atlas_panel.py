"""The panel that shows, segments, corrects, tracks and registers an atlas's specimens."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import tifffile
from napari.viewer import Viewer
from qtpy.QtWidgets import QCheckBox, QDoubleSpinBox

import embryodb
from embryodb.atlas import Atlas, open
from embryodb.commands.open_image import open_image
from embryodb.core.errors import EmbryoDBError
from embryodb.napari.layers import Axes, Layer, specimen_layers
from embryodb.napari.panel import MODELS, Panel, refill
from embryodb.napari.reader import fullest
from embryodb.segmentation.segmenter import Method
from embryodb.store.images import stored_image, stored_levels
from embryodb.store.specimens import read_lineage, read_specimen


class AtlasPanel(Panel):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.atlas = self.add_path("Atlas", "A folder", mode="d")
        self.specimen = self.add_choice("Specimen")
        self.show_button = self.add_button("Show", self._run)
        self.method = self.add_choice("Method", *get_args(Method))
        self.model = self.add_path("Model", "The bundled one", filter=MODELS)
        self.diameter = QDoubleSpinBox()
        self.diameter.setRange(0, 10_000)
        self.diameter.setSpecialValueText("Measure it")
        self.diameter.setToolTip("Of a typical nucleus: in micrometres, or in pixels without a calibration.")
        self.form.addRow("Diameter", self.diameter)
        self.replace = QCheckBox("Replace imported or curated nuclei")
        self.form.addRow(self.replace)
        self.segment_button = self.add_button("Segment", self._segment)
        self.edit_button = self.add_button("Edit masks", self._edit)
        self.save_button = self.add_button("Save masks", self._save)
        self.track_button = self.add_button("Track", lambda: self._run(embryodb.track))
        self.target = self.add_choice("Target")
        self.mirror = self.add_choice("Mirrored", "auto", "no", "yes")
        self.register_button = self.add_button("Register", self._register)
        self.atlas.changed.connect(self._list_if_atlas)
        for layer in self.viewer.layers:
            if "atlas" in layer.metadata:
                self.atlas.value = layer.metadata["atlas"]
                self.specimen.setCurrentText(layer.metadata["specimen"])

    def _open(self) -> Atlas:
        """The latest commit, whose specimens the choices then list."""
        if self.atlas.value is None:
            raise EmbryoDBError("Choose an atlas's folder.")
        atlas = open(self.atlas.value)
        canonical = (part["specimen"] for part in atlas.snapshot.parts("canonical_cells"))
        refill(self.specimen, sorted(atlas.specimens), fullest(atlas.snapshot))
        refill(self.target, sorted(atlas.specimens), next(canonical, None))
        return atlas

    def _list_if_atlas(self) -> None:
        if self.atlas.value and (self.atlas.value / "atlas.json").is_file():
            self.attempt(self._open)

    def _consent(self) -> bool:
        """Whether nuclei may be replaced. It is given for one action."""
        given = self.replace.isChecked()
        self.replace.setChecked(False)
        return given

    def _segment(self) -> None:
        options = {
            "method": self.method.currentText(),
            "model": self.model.value,
            "diameter": self.diameter.value() or None,
            "replace": self._consent(),
        }
        self._run(lambda atlas, specimen: embryodb.segment(atlas, specimen, **options))

    def _edits(self, atlas: Atlas, specimen: str) -> Any:
        return next((layer for layer in self.viewer.layers if layer.metadata == owner(atlas, specimen)), None)

    def _edit(self) -> None:
        specimen, atlas = self.specimen.currentText(), self._open()
        if (edits := self._edits(atlas, specimen)) is not None:
            raise EmbryoDBError(f"Paint in {edits.name}, or remove that layer to start afresh.")
        self.start(lambda: editable_masks(atlas, specimen), self._add_layer)

    def _save(self) -> None:
        if (edits := self._edits(self._open(), self.specimen.currentText())) is None:
            raise EmbryoDBError('There are no edits of this specimen. Press "Edit masks" first.')
        self._run(partial(save_masks, labels=edits.data.copy(), replace=self._consent()))

    def _register(self) -> None:
        options: dict[str, Any] = {"to": self.target.currentText()}
        if (mirror := self.mirror.currentText()) != "auto":  # else what was said before holds
            options["mirror"] = mirror
        self._run(lambda atlas, specimen: embryodb.register(atlas, specimen, **options))

    def _run(self, stage: Callable[[Atlas, str], object] | None = None) -> None:
        """Run a stage on the chosen specimen, if one is given, and show the specimen."""
        specimen, atlas = self.specimen.currentText(), self._open()

        def job() -> list[Layer]:
            if stage:
                self.logged.emit(str(stage(atlas, specimen)))
            return specimen_layers(atlas, specimen)

        self.start(job, self._replace_layers)

    def _add_layer(self, layer: Layer) -> None:
        data, options, kind = layer
        getattr(self.viewer, f"add_{kind}")(data, **options)

    def _replace_layers(self, layers: list[Layer]) -> None:
        """Layers that came from an atlas give way, but not the user's own, copies or renamed ones."""
        viewer = self.viewer
        old = [
            layer
            for layer in viewer.layers
            if "atlas" in layer.metadata and layer.metadata.get("name") == layer.name
        ]
        same = any(layer.metadata == options["metadata"] for layer in old for _, options, _ in layers)
        point = viewer.dims.point
        camera = {name: getattr(viewer.scene.camera, name) for name in ("center", "zoom")}
        for layer in old:
            viewer.layers.remove(layer)
        for layer in layers:
            self._add_layer(layer)
        if same:
            viewer.dims.point = point
            viewer.scene.camera.update(camera)
        else:
            viewer.dims.ndisplay = 2 if any(kind == "image" for *_, kind in layers) else 3
            viewer.reset_view()


MOST_VOXELS = 2**28  # of all frames together, which are held in memory


def owner(atlas: Atlas, specimen: str) -> dict[str, object]:
    """The metadata by which the layer of a specimen's edits is known."""
    return {"edits": (atlas.snapshot.root, specimen)}


def editable_masks(atlas: Atlas, specimen: str) -> Layer:
    """The masks of the nuclei, or an empty layer if there are none yet."""
    snapshot = atlas.snapshot
    image = stored_image(snapshot, specimen)
    shape = (image.shape[0], *image.shape[2:])
    if np.prod(shape) > MOST_VOXELS:
        raise EmbryoDBError(
            f"{specimen} has over {MOST_VOXELS:,} voxels, too many to edit here. Use `export --format labels`, "
            "correct the file, and give it to `add-labels`."
        )
    labels = np.zeros(shape, np.uint32)
    if stored_levels(snapshot, specimen, "nuclei"):
        labels[:] = open_image(atlas, specimen, "nuclei").data[:, 0]
    axes = Axes(read_specimen(snapshot, specimen), read_lineage(snapshot, specimen))
    options = axes.place("edited masks", image.spacing, image.offset) | {"metadata": owner(atlas, specimen)}
    return labels[0] if axes.skipped else labels, options, "labels"


def save_masks(atlas: Atlas, specimen: str, labels: np.ndarray, replace: bool) -> object:
    """Make these the specimen's nuclei. Its links and given names are lost, and so need `replace`."""
    lineage = read_lineage(atlas.snapshot, specimen)
    if not replace and ((lineage.predecessor >= 0).any() or lineage.cells.given_name.any()):
        raise EmbryoDBError(
            f"{specimen} has tracks or names, which new masks discard unless they were curated. "
            'Tick "Replace" to go on, and track it again afterwards.'
        )
    with tempfile.TemporaryDirectory() as folder:
        path, axes = Path(folder, "napari.tif"), "TZYX"[-labels.ndim :]
        tifffile.imwrite(path, labels, photometric="minisblack", metadata={"axes": axes})
        return embryodb.add_labels(atlas, specimen, path, replace=True)
