"""What the panels share: a form, a report, and one job at a time away from the window's thread."""

import logging
from collections.abc import Callable
from typing import Any

from magicgui.widgets import FileEdit
from napari.qt.threading import create_worker
from napari.viewer import Viewer
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QComboBox, QFormLayout, QPlainTextEdit, QPushButton, QVBoxLayout, QWidget

from embryodb.core.errors import EmbryoDBError

MODELS = "*.safetensors"


class Panel(QWidget):
    logged = Signal(str)

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self.viewer = napari_viewer
        self.controls = QWidget()  # disabled while a job runs
        self.form = QFormLayout(self.controls)
        self.form.setContentsMargins(0, 0, 0, 0)
        self.report = QPlainTextEdit()  # which never takes a name for HTML
        self.report.setReadOnly(True)
        self.report.setStyleSheet("font-family: monospace; font-size: 8pt")
        self.column = QVBoxLayout(self)
        self.column.addWidget(self.controls)
        self.column.addWidget(self.report, 1)
        self.logged.connect(self.say)

    @property
    def busy(self) -> bool:
        return not self.controls.isEnabled()

    def say(self, message: object) -> None:
        self.report.appendPlainText(str(message))

    def add_button(self, text: str, pressed: Callable[[], object]) -> QPushButton:
        button = QPushButton(text)
        button.clicked.connect(lambda: self.attempt(pressed))
        self.form.addRow(button)
        return button

    def add_choice(self, label: str, *choices: str) -> QComboBox:
        box = QComboBox()
        box.addItems(choices)
        box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.form.addRow(label, box)
        return box

    def add_path(self, label: str, empty: str, **options: Any) -> Any:
        """A field whose `value` is a Path, or None while it is empty."""
        path = FileEdit(nullable=True, **options)
        path.line_edit.native.setPlaceholderText(empty)
        path.choose_btn.text = "…"
        self.form.addRow(label, path.native)
        return path

    def attempt(self, action: Callable[[], object]) -> None:
        """A user's mistake goes to the report."""
        try:
            action()
        except (EmbryoDBError, OSError) as error:
            self.say(error)

    def start(self, job: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Run a job in a thread, and hand its result to `then` in the window's."""
        worker = create_worker(self._logging, job, _ignore_errors=True)
        worker.returned.connect(lambda result: self._finish(lambda: then(result)))
        worker.errored.connect(lambda error: self._finish(lambda: _raise(error)))
        self.controls.setEnabled(False)
        worker.start()

    def _finish(self, action: Callable[[], object]) -> None:
        self.controls.setEnabled(True)
        self.attempt(action)

    def _logging(self, job: Callable[[], Any]) -> Any:
        logger, handler = logging.getLogger("embryodb"), _Relay(self.logged.emit)
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            return job()
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)


class _Relay(logging.Handler):
    def __init__(self, send: Callable[[str], object]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        self.send(record.getMessage())


def _raise(error: BaseException) -> None:
    raise error


def refill(box: QComboBox, choices: list[str], preferred: str | None = None) -> None:
    """New choices, keeping the present one if it is among them."""
    kept = box.currentText() if box.currentText() in choices else preferred
    box.clear()
    box.addItems(choices)
    box.setCurrentText(kept or "")
