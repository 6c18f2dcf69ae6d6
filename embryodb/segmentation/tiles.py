"""Segment a movie in overlapping tiles, as Dask tasks that can be resumed, and stitch the tiles' labels."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from embryodb.core.files import sync
from embryodb.core.graphs import components
from embryodb.core.image import Box, Image
from embryodb.core.progress import progress
from embryodb.segmentation.metrics import overlaps
from embryodb.segmentation.object_size import estimate_scale, extent_within
from embryodb.segmentation.parameters import HALO
from embryodb.segmentation.segmenter import Labelled, Scale, Segmenter

Tile = tuple[int, ...]  # its place among the tiles, as Z, Y, X

WORKING_VOXELS = {2: 2**21, 3: 2**23}  # of a tile with its halo, on the working grid
IMAGE_VOXELS = 2**25  # and on the image's
PLANES = 16  # of a tile's file that are read together


@dataclass(frozen=True)
class Tiling:
    """The tiles' cores fill the frame. Each is segmented with a halo, whose inner half joins it to the next."""

    folder: Path
    edges: tuple[list[int], ...]  # of the cores, along each axis
    halo: tuple[int, ...]

    @classmethod
    def plan(
        cls, folder: Path, shape: tuple[int, ...], zoom: tuple[float, ...], diameter: float, side: int | None
    ) -> "Tiling":
        """Equal tiles that fit in memory, or whose cores are at most `side` voxels long."""
        d, size = 2 if shape[0] == 1 else 3, np.array(shape)
        halo = np.ceil(HALO[d] * diameter / np.array(zoom)).astype(int)
        extent = np.rint(
            extent_within(size * zoom, min(WORKING_VOXELS[d], IMAGE_VOXELS * np.prod(zoom))) / zoom
        )
        core = np.where(extent < size, extent - 2 * halo, size) if side is None else side
        counts = -(-size // np.maximum(core, halo)).astype(int)
        edges = (
            np.linspace(0, end, count + 1).astype(int).tolist()
            for end, count in zip(size, counts, strict=True)
        )
        return cls(folder, tuple(edges), tuple(halo.tolist()))

    @cached_property
    def tiles(self) -> list[Tile]:
        return list(product(*(range(len(edges) - 1) for edges in self.edges)))

    def box(self, tile: Tile, share: float = 0) -> Box:
        """A tile's core with this share of its halo."""
        return tuple(
            slice(max(edges[at] - int(share * halo), 0), min(edges[at + 1] + int(share * halo), edges[-1]))
            for at, edges, halo in zip(tile, self.edges, self.halo, strict=True)
        )

    def file(self, tile: Tile) -> Path:
        return self.folder / ("-".join(map(str, tile)) + ".npz")

    def save(self, tile: Tile, found: Labelled) -> None:
        """Keep the labels of `box(tile, 1)`. The file appears whole or not at all."""
        labels = found.labels.astype(np.min_scalar_type(len(found.confidence)))
        core = labels[_within(self.box(tile), self.box(tile, 1))]
        arrays = {
            "confidence": found.confidence,
            "sizes": np.bincount(core[core > 0], minlength=len(found.confidence)),
        }
        arrays |= {f"core{z}": core[z : z + PLANES] for z in range(0, len(core), PLANES)}
        for other in self._neighbours(tile):
            seam = _common(self.box(tile, 0.5), self.box(other, 0.5))
            arrays[f"seam{other}"] = labels[_within(seam, self.box(tile, 1))]
        partial = self.file(tile).with_suffix(".partial.npz")
        np.savez_compressed(partial, allow_pickle=False, **arrays)
        sync(partial)
        partial.replace(self.file(tile))

    def stitch(
        self, smallest: float = 1, accepted: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> "Stitched":
        """Join objects whose IoU along a seam is above a half, and drop the slivers that this leaves."""
        sizes, confidences = (
            [self._load(tile, name) for tile in self.tiles] for name in ("sizes", "confidence")
        )
        starts = np.cumsum([0, *map(len, sizes)])
        first, pairs = dict(zip(self.tiles, starts, strict=False)), [np.zeros((2, 0), int)]
        for tile in self.tiles:
            for other in (other for other in self._neighbours(tile) if other > tile):
                a, b, iou = overlaps(self._load(tile, f"seam{other}"), self._load(other, f"seam{tile}"))
                pairs.append(np.array([first[tile] + a, first[other] + b])[:, iou > 0.5])
        groups, size = components(starts[-1], *np.hstack(pairs)), np.concatenate(sizes)
        total = np.bincount(groups, size)
        kept = total >= (max(smallest, 1) if len(self.tiles) > 1 else 1)
        confidence = np.bincount(groups, size * np.concatenate(confidences)) / total.clip(1)
        if accepted:
            kept[kept] = accepted(confidence[kept])
        numbers, confidence = (np.cumsum(kept) * kept)[groups].astype(np.uint32), confidence[kept]
        return Stitched(self, dict(zip(self.tiles, np.split(numbers, starts[1:-1]), strict=True)), confidence)

    def _neighbours(self, tile: Tile) -> list[Tile]:
        return [
            (*tile[:axis], at, *tile[axis + 1 :])
            for axis, edges in enumerate(self.edges)
            for at in (tile[axis] - 1, tile[axis] + 1)
            if 0 <= at < len(edges) - 1
        ]

    def _load(self, tile: Tile, name: str) -> np.ndarray:
        with np.load(self.file(tile)) as file:
            return file[name]


@dataclass(frozen=True)
class Stitched:
    """A frame's labels, from 1 without gaps, read on demand."""

    tiling: Tiling
    numbers: dict[Tile, np.ndarray]  # for each label of each tile
    confidence: np.ndarray  # of label 1 and on

    def read(self, box: Box, dtype: np.dtype) -> np.ndarray:
        labels = np.empty([along.stop - along.start for along in box], dtype)
        places = (
            range(np.searchsorted(edges, along.start, "right") - 1, np.searchsorted(edges, along.stop))
            for edges, along in zip(self.tiling.edges, box, strict=True)
        )
        for tile in product(*places):
            (planes, *plane), numbers = self.tiling.box(tile), self.numbers[tile].astype(dtype)
            with np.load(self.tiling.file(tile)) as file:
                for z in range(planes.start, planes.stop, PLANES):
                    slab = (slice(z, min(z + PLANES, planes.stop)), *plane)
                    if (both := _common(slab, box))[0].start < both[0].stop:
                        labels[_within(both, box)] = numbers[
                            file[f"core{z - planes.start}"][_within(both, slab)]
                        ]
        return labels


def _common(first: Box, second: Box) -> Box:
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def _within(inner: Box, outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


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
        smallest, accepted = self.segmenter.smallest, self.segmenter.accepted
        return [tiling.stitch(smallest / np.prod(scale.zoom), accepted) for scale, tiling in plans]

    def begin(self, frame: int) -> None:
        """Find a frame's scale, and segment the frame if it is one tile."""
        overview = partial(self.overview.volume, frame, self.channels[0])
        scale, found = estimate_scale(
            self.segmenter, partial(self._read, frame), self.image.shape[2:], overview
        )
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
