"""Frames and tiles as Dask tasks. Each only writes a file, and is skipped if its file is there."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from embryodb.core.files import sync
from embryodb.core.image import Box, Image
from embryodb.core.progress import progress
from embryodb.segmentation.segmenter import Scale, Segmenter
from embryodb.segmentation.survey import survey
from embryodb.segmentation.tiles import Stitched, Tile, Tiling

MOST_THREADS = 3  # each holds a tile


@dataclass(frozen=True)
class Job:
    """The segmentation of one movie."""

    segmenter: Segmenter
    image: Image
    overview: Image  # the same at a coarse level
    channels: tuple[int, ...]
    folder: Path  # which every worker can reach
    seeds: np.ndarray | None = None  # as frame, Z, Y, X
    side: int | None = None  # of a tile
    local: bool = False  # stay on this machine's threads, whatever scheduler is set

    def run(self) -> list[Stitched]:
        """Do what is left to do, on the active `distributed` client if there is one."""
        frames = range(self.image.shape[0])
        self._compute(Job.begin, [(at,) for at in frames if not self._scale_file(at).exists()], "frames")
        plans = [self._plan(frame) for frame in frames]
        tiles = [
            (at, tile) for at in frames for tile in plans[at][1].tiles if not plans[at][1].file(tile).exists()
        ]
        self._compute(Job.label, tiles, "tiles")
        if self.seeds is not None:
            return [tiling.stitch() for _, tiling in plans]
        smallest, standing = self.segmenter.smallest, self.segmenter.standing
        return [tiling.stitch(smallest / np.prod(scale.zoom), standing) for scale, tiling in plans]

    def begin(self, frame: int) -> None:
        """Find a frame's scale, and segment the frame if it is one tile."""
        overview = partial(self.overview.volume, frame, self.channels[0])
        scale, found = survey(self.segmenter, partial(self._read, frame), self.image.shape[2:], overview)
        self.keep_scale(frame, scale)
        tiling = self._plan(frame)[1]
        if len(tiling.tiles) == 1 and found and self.seeds is None:
            tiling.save(tiling.tiles[0], found)
        elif len(tiling.tiles) == 1:
            self.label(frame, tiling.tiles[0])

    def keep_scale(self, frame: int, scale: Scale) -> None:
        draft = self._scale_file(frame).with_suffix(".partial")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(scale))
        sync(draft)
        draft.replace(self._scale_file(frame))

    def label(self, frame: int, tile: Tile) -> None:
        scale, tiling = self._plan(frame)
        box, seeds = tiling.box(tile, 1), self.seeds
        pixels = self._read(frame, box)
        if seeds is not None:
            seeds = seeds[seeds[:, 0] == frame, 1:] - [along.start for along in box]
            seeds = seeds[((seeds >= 0) & (seeds < pixels.shape[1:])).all(axis=1)]
        tiling.save(tile, self.segmenter.label(pixels, scale, seeds))

    def _read(self, frame: int, box: Box) -> np.ndarray:
        return np.stack([self.image.read(frame, channel, box) for channel in self.channels])

    def _scale_file(self, frame: int) -> Path:
        return self.folder / str(frame) / "scale.json"

    def _plan(self, frame: int) -> tuple[Scale, Tiling]:
        file = self._scale_file(frame)
        scale, diameter = Scale(*json.loads(file.read_text())), self.segmenter.detector.design.diameter
        return scale, Tiling.plan(file.parent, self.image.shape[2:], scale.zoom, diameter, self.side)

    def _compute(self, work: Callable[..., None], tasks: Sequence[tuple[object, ...]], what: str) -> None:
        if not tasks:
            return
        import dask.threaded
        from dask.callbacks import Callback

        ticks = progress(tasks, f"Segmenting {what}")
        next(ticks)
        job = dask.delayed(self, traverse=False)
        graph = [dask.delayed(work)(job, *task) for task in tasks]
        threads = dask.config.get("num_workers", min(os.cpu_count() or 1, MOST_THREADS))
        with (
            Callback(posttask=lambda *_: next(ticks, None)),
            ThreadPoolExecutor(threads) as pool,
        ):  # so no task outlives an error
            elsewhere = not self.local and dask.base.get_scheduler()
            dask.compute(*graph, scheduler=elsewhere or partial(dask.threaded.get, pool=pool))
