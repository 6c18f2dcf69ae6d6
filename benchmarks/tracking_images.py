"""Real movies that go through the commands with their masks, and with their images where there are any."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile

import embryodb
from embryodb.tracking.model import read_model
from testbed.data import data
from testbed.tracking_cases import TRAINING_FRAMES, Case, flat_masks, flat_movie

LINKS = """SELECT a.label AS source, b.label AS target FROM links l
    JOIN nuclei a ON a.nucleus = l.source JOIN nuclei b ON b.nucleus = l.target"""


def imported(case: Case, masks: np.ndarray, pixels: np.ndarray, folder: Path) -> Path:
    """An atlas without links, in which each mask is labelled by its place in the shuffled case."""
    label = np.zeros(masks.max() + 1, np.uint16)
    label[case.row + 1] = np.arange(len(case.row)) + 1
    frames = np.flatnonzero(label[masks].any(axis=(1, 2)))
    for name, stack in (("movie.tif", pixels[frames]), ("masks.tif", label[masks[frames]])):
        tifffile.imwrite(folder / name, stack, photometric="minisblack", metadata={"axes": "TYX"})
    embryodb.import_(atlas := folder / "a.atlas", folder / "movie.tif", labels=folder / "masks.tif")
    return atlas


def from_masks(case: Case, masks: np.ndarray, pixels: np.ndarray, model: Path | None = None) -> np.ndarray:
    with tempfile.TemporaryDirectory() as work:
        embryodb.track(atlas := imported(case, masks, pixels, Path(work)), model=model)
        links = embryodb.open(atlas).sql(LINKS)
    parent = np.full(len(case.frame), -1)
    parent[links["target"] - 1] = links["source"] - 1
    return parent


def cancer_images() -> tuple[np.ndarray, np.ndarray]:
    """The masks and the pixels of every fifth frame, which are those that have an image."""
    files = sorted(data("images", "cancer_nuclei", "every_5th", "01").glob("*.tif"))
    return flat_masks("cancer")[::5], np.array(list(map(tifffile.imread, files)))


def cancer_models(masks: np.ndarray, pixels: np.ndarray, folder: Path) -> tuple[Path, Path]:
    """What `train track` learns from the earlier half, less its embedding and with it."""
    case = flat_movie("cancer").during(0, TRAINING_FRAMES["cancer"]).every(5)
    atlas, ids = (
        imported(case, masks, pixels, folder),
        [f"{at}:{row}" for row, at in enumerate(case.frame, 1)],
    )
    pins = [f"{ids[parent]},{ids[row]}" for row, parent in enumerate(case.parent) if parent >= 0]
    (folder / "links.csv").write_text("\n".join(["source,target", *pins]))
    embryodb.curate(atlas, "movie", links=folder / "links.csv")
    embryodb.train_track(atlas, out=(whole := folder / "whole.safetensors"))
    (blind := folder / "blind.safetensors").write_bytes(replace(read_model(whole), appearance={}).to_bytes())
    return blind, whole
