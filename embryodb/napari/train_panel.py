"""The panel that drafts labels to correct, and trains on them with a live preview."""

import time
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Image, Labels
from napari.viewer import Viewer
from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QImage, QPixmap
from qtpy.QtWidgets import QApplication, QCheckBox, QLabel, QProgressBar, QPushButton, QSpinBox
from skimage.segmentation import find_boundaries

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import new_output
from embryodb.core.options import require_torch
from embryodb.napari.layers import PALETTE
from embryodb.napari.panel import MODELS, Panel, refill
from embryodb.segmentation.examples import Annotated, one_layer
from embryodb.segmentation.model import STEPS
from embryodb.segmentation.tiles import as_volume

if TYPE_CHECKING:
    from embryodb.segmentation.training import Progress

PREVIEW_SHARE = 0.15  # of the training's time, at most
PREVIEW_SECONDS = 1  # between two, at least


class Stopped(Exception):
    """Ends a training from its callback, with the latest Progress."""


class TrainPanel(Panel):
    stepped = Signal(int, str)
    previewed = Signal(object)

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self.image = self.add_choice("Image")
        self.model = self.add_path("Model", "The bundled one", filter=MODELS)
        self.draft_button = self.add_button("Draft labels for this frame", self._draft)
        self.labels = self.add_choice("Labels")
        self.scratch = QCheckBox("Start from random weights")
        self.form.addRow(self.scratch)
        self.steps = QSpinBox()
        self.steps.setRange(1, 1_000_000)
        self.steps.setValue(STEPS)
        self.form.addRow("Steps", self.steps)
        self.out = self.add_path("Save as", "A new file", mode="w", filter=MODELS)
        self.train_button = self.add_button("Train", self._train)
        self.progress, self.status, self.preview = QProgressBar(), QLabel(), QLabel()
        self.preview.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.stop_button, self._stopping = QPushButton("Stop and save"), Event()
        for place, widget in enumerate((self.stop_button, self.progress, self.status, self.preview), 1):
            self.column.insertWidget(place, widget)
        self._next_preview = 0.0
        self.stop_button.clicked.connect(self._stopping.set)
        self.destroyed.connect(self._stopping.set)
        if application := QApplication.instance():
            application.aboutToQuit.connect(self._stopping.set)
        self.stepped.connect(self._show_step)
        self.previewed.connect(self._show_preview)
        events = self.viewer.layers.events
        for event in (events.inserted, events.removed, events.renamed):
            event.connect(self._list_layers)
        self._list_layers()

    def _list_layers(self) -> None:
        for box, kind in ((self.image, Image), (self.labels, Labels)):
            refill(box, [layer.name for layer in self.viewer.layers if isinstance(layer, kind)])

    def _layer(self, name: str, kind: str) -> Any:
        if not name:
            raise EmbryoDBError(f"There is no layer of {kind}. Add one.")
        return self.viewer.layers[name]

    def _draft(self) -> None:
        """An atlas's masks cannot be painted, so a draft is a layer of its own."""
        image, model = self._layer(self.image.currentText(), "images"), self.model.value
        frame = frame_of(image, self.viewer.dims.point)
        place = {name: getattr(image, name) for name in ("scale", "units", "axis_labels")}
        place["translate"] = image.data_to_world([frame] + [0] * (image.ndim - 1))

        def job() -> np.ndarray:
            return embryodb.segment_image(
                volume_of(image, frame), voxel_size=voxel_size_of(image), model=model
            )

        def then(labels: np.ndarray) -> None:
            draft = self.viewer.add_labels(labels[None] if image.ndim == 4 else labels, name="Draft", **place)
            self.labels.setCurrentText(draft.name)
            self.say(f"Found {labels.max():,}. Correct {draft.name}, and train on it.")

        self.start(job, then)

    def _train(self) -> None:
        image = self._layer(self.image.currentText(), "images")
        masks = self._layer(self.labels.currentText(), "labels")
        require_torch("Training")
        if (out := self.out.value) is None:
            raise EmbryoDBError("Choose a new file to save the model as.")
        scratch = self.scratch.isChecked()
        options = {
            "steps": self.steps.value(),
            "scratch": scratch,
            "start": None if scratch else self.model.value,
        }
        self._stopping.clear()
        self.progress.setRange(0, self.steps.value())
        self.start(lambda: self._learn(image, masks, out, options), self._adopt)

    def _learn(self, image: Image, masks: Labels, out: Path, options: dict[str, Any]) -> Path:
        from embryodb.segmentation.model import Model
        from embryodb.segmentation.training import train

        with new_output(out, None) as staged:
            try:
                trained = train(
                    labelled_frames(image, masks),
                    "spatial",
                    slices=False,
                    seed=0,
                    on_progress=self._watch,
                    **options,
                )
                model, accuracy = trained.model, trained.accuracy
            except Stopped as stop:
                model, accuracy = Model.of(stop.args[0].network), None
            staged.write_bytes(model.to_bytes())
        self.logged.emit(
            f"Wrote {out}." + (f" Held-out accuracy: {accuracy:.3f}." if accuracy is not None else "")
        )
        return out

    def _watch(self, progress: "Progress") -> None:
        """Called in the training's thread."""
        if self._stopping.is_set():
            raise Stopped(progress)
        judged = "" if progress.accuracy is None else f", accuracy {progress.accuracy:.2f}"
        self.stepped.emit(progress.step, f"Loss {progress.loss:.3f}{judged}")
        if (began := time.monotonic()) > self._next_preview or progress.step == progress.steps:
            self.previewed.emit(side_by_side(*progress.preview()))
            self._next_preview = began + max(PREVIEW_SECONDS, (time.monotonic() - began) / PREVIEW_SHARE)

    def _show_step(self, step: int, text: str) -> None:
        self.progress.setValue(step)
        self.status.setText(f"{text}\nLeft: your labels. Right: the model's.")

    def _show_preview(self, picture: np.ndarray) -> None:
        height, width, _ = picture.shape
        pixmap = QPixmap.fromImage(
            QImage(picture.data, width, height, 3 * width, QImage.Format.Format_RGB888)
        )
        self.preview.setPixmap(pixmap.scaled(self.controls.width(), 260, Qt.AspectRatioMode.KeepAspectRatio))

    def _adopt(self, out: Path) -> None:
        """The next draft and the next training start from the new model."""
        self.model.value, self.out.value = out, None
        self.scratch.setChecked(False)


PREVIEW_SIDE = 256
MOST_FRAMES = 16
MOST_VOXELS = 2**28  # of all frames together


def frame_of(layer: Any, point: Any) -> int:
    """The index along a movie's first axis at a point of the world."""
    return round(float(layer.world_to_data(point)[0])) if layer.ndim == 4 else 0


def volume_of(layer: Any, frame: int) -> np.ndarray:
    """One frame at full size. Three axes are Z, Y and X, and a fourth before them is time."""
    data = layer.data[0] if layer.multiscale else layer.data
    if layer.ndim > 4 or getattr(layer, "rgb", False):
        raise EmbryoDBError(f"{layer.name} has several channels. Split it, and choose one.")
    if layer.ndim == 4 and not 0 <= frame < len(data):
        raise EmbryoDBError(f"{layer.name} has no frame at this time. Move the slider of time.")
    if np.prod(data.shape[-3:]) > MOST_VOXELS:
        raise EmbryoDBError(f"A frame of {layer.name} has over {MOST_VOXELS:,} voxels. Crop it.")
    return np.asarray(data[frame] if layer.ndim == 4 else data)


def voxel_size_of(layer: Any) -> tuple[float, ...] | None:
    """As Z, Y, X in micrometres, if the layer has lengths for units."""
    steps = [float(abs(step)) * unit for step, unit in zip(layer.scale[-3:], layer.units[-3:], strict=True)]
    if not all(step.check("[length]") for step in steps):
        return None
    return (1.0, *(step.m_as("um") for step in steps))[-3:]


def labelled_frames(image: Any, masks: Any) -> list[Annotated]:
    """Frames that have labels, with the image's frames at the same times. Of many, a sample."""
    grids = [
        np.r_[layer.level_shapes[0][-3:], layer.scale[-3:], layer.translate[-3:]] for layer in (image, masks)
    ]
    if image.ndim != masks.ndim or not np.allclose(*grids):
        raise EmbryoDBError(
            f"{masks.name} does not lie on the pixels of {image.name}. Choose a pair that does."
        )
    examples, size = [], voxel_size_of(image)
    for frame in np.random.default_rng(0).permutation(masks.level_shapes[0][0] if masks.ndim == 4 else 1):
        if (found := volume_of(masks, frame)).any():
            point = masks.data_to_world([frame] + [0] * (masks.ndim - 1))
            pixels = as_volume(volume_of(image, frame_of(image, point)), None)
            examples.append(Annotated(pixels, one_layer(found.reshape(pixels.shape)), size))
            if len(examples) == min(MOST_FRAMES, MOST_VOXELS // found.size):
                break
    if not examples:
        raise EmbryoDBError(f"{masks.name} is empty. Paint some objects, or draft them.")
    return examples


def side_by_side(pixels: np.ndarray, truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Part of the plane of CZYX with most true labels, once with those and once with the found, as RGB bytes."""
    plane = int((truth > 0).sum(axis=(1, 2)).argmax())
    objects = np.argwhere(truth[plane] > 0)
    corner = (objects[len(objects) // 2] - PREVIEW_SIDE // 2).clip(0) if len(objects) else (0, 0)
    window: Any = (plane, *(slice(start, start + PREVIEW_SIDE) for start in corner))
    low, high = np.percentile(pixels[0][window], [1, 99.8])
    grey = ((pixels[0][window] - low) / ((high - low) or 1)).clip(0, 1)[..., None].repeat(3, axis=2)
    tiles = []
    for labels in (truth[window], found[window]):
        strength = (
            np.where(find_boundaries(labels, mode="inner"), 0.9, 0.3)[..., None] * (labels > 0)[..., None]
        )
        tiles.append(grey * (1 - strength) + PALETTE[labels % len(PALETTE)] * strength)
    picture = np.hstack([tiles[0], np.ones((len(grey), 1 + grey.shape[1] // 100, 3)), tiles[1]])
    return np.ascontiguousarray(picture * 255, np.uint8)
