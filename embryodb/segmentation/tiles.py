"""Segment a movie or an array as a stream of overlapping tiles, on threads or a Dask cluster, and stitch them."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, product, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numcodecs import LZ4
from numpy.typing import ArrayLike

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import sync
from embryodb.core.graphs import components
from embryodb.core.image import Box, Image, common, within
from embryodb.core.parallel import active_client, results, stream
from embryodb.core.progress import progress
from embryodb.segmentation import parameters as p
from embryodb.segmentation.detectors import Clustering, LabelFunction, Slices
from embryodb.segmentation.metrics import overlaps
from embryodb.segmentation.model import Model
from embryodb.segmentation.object_size import Size, estimate_scale
from embryodb.segmentation.segmenter import Labelled, Method, Scale, Segmenter, choose_detector

Tile = tuple[int, ...]  # its place among the tiles, as Z, Y, X
Packed = dict[str, np.ndarray]  # a tile's labels, compressed, with its objects' sizes and confidences

WORKING_VOXELS = {2: 2**21, 3: 10 * 2**20}  # of a tile with its halo, on the working grid
IMAGE_VOXELS = 2**25  # and on the image's
HELD_VOXELS = 2**29  # the tiles of a larger frame go to files, from which it can be resumed
PLANES = 16  # of a tile that are compressed together
MOST_THREADS = 16  # each holds a tile
CLUSTER_AHEAD = 256  # tasks that a cluster is given at a time


@dataclass(frozen=True)
class Tiling:
    """The tiles' cores fill the frame. Each is segmented with a halo, whose inner half joins it to the next."""

    edges: tuple[list[int], ...]  # of the cores, along each axis
    halo: tuple[int, ...]

    @classmethod
    def plan(
        cls, shape: tuple[int, ...], zoom: tuple[float, ...], diameter: float, side: int | None
    ) -> "Tiling":
        """Equal tiles that fit in memory, or whose cores are at most `side` voxels long."""
        d, size, counts = 2 if shape[0] == 1 else 3, np.array(shape), np.ones(3, int)
        halo = np.ceil(p.HALO[d] * diameter / np.array(zoom)).astype(int).clip(2)  # so no seam is empty
        most = min(WORKING_VOXELS[d] / np.prod(zoom), IMAGE_VOXELS)
        while (
            side is None
            and (size / counts + halo * (counts - 1).clip(max=2)).prod() > most
            and (size / counts > halo).any()
        ):
            counts[(size / counts / halo).argmax()] += 1
        counts = counts if side is None else -(-size // np.maximum(side, halo))
        edges = (
            np.linspace(0, end, count + 1).astype(int).tolist()
            for end, count in zip(size, counts, strict=True)
        )
        return cls(tuple(edges), tuple(halo.tolist()))

    @cached_property
    def tiles(self) -> list[Tile]:
        return list(product(*(range(len(edges) - 1) for edges in self.edges)))

    def box(self, tile: Tile, share: float = 0) -> Box:
        """A tile's core with this share of its halo."""
        return tuple(
            slice(max(edges[at] - int(share * halo), 0), min(edges[at + 1] + int(share * halo), edges[-1]))
            for at, edges, halo in zip(tile, self.edges, self.halo, strict=True)
        )

    def pack(self, tile: Tile, found: Labelled) -> Packed:
        """What is needed of the labels of `box(tile, 1)`."""
        labels = found.labels.astype(np.min_scalar_type(len(found.confidence)))
        core = labels[within(self.box(tile), self.box(tile, 1))]
        parts = {f"core{z}": core[z : z + PLANES] for z in range(0, len(core), PLANES)}
        for other in self._neighbours(tile):
            parts[f"seam{other}"] = labels[within(self._seam(tile, other), self.box(tile, 1))]
        packed = {name: np.frombuffer(LZ4().encode(part.ravel()), np.uint8) for name, part in parts.items()}
        sizes = np.bincount(core[core > 0], minlength=len(found.confidence))
        return packed | {"confidence": found.confidence, "sizes": sizes}

    def stitch(
        self,
        tiles: Mapping[Tile, Packed | Path],
        smallest: float = 1,
        accepted: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> "Stitched":
        """Join objects whose IoU along a seam is above a half, and drop the slivers that this leaves."""
        sizes, confidences = (
            [_load(tiles[tile], name) for tile in self.tiles] for name in ("sizes", "confidence")
        )
        starts = np.cumsum([0, *map(len, sizes)])
        first, pairs = dict(zip(self.tiles, starts, strict=False)), []
        for tile in self.tiles:
            for other in (other for other in self._neighbours(tile) if other > tile):
                seam = self._seam(tile, other)
                a, b, iou = overlaps(
                    _labels(tiles[tile], f"seam{other}", seam), _labels(tiles[other], f"seam{tile}", seam)
                )
                pairs.append(np.array([first[tile] + a, first[other] + b])[:, iou > 0.5])
        size = np.concatenate(sizes)
        groups = components(len(size), *np.hstack(pairs)) if pairs else np.arange(len(size))
        total = np.bincount(groups, size)
        kept = total >= (max(smallest, 1) if len(self.tiles) > 1 else 1)
        confidence = np.bincount(groups, size * np.concatenate(confidences)) / total.clip(1)
        if accepted:
            kept[kept] = accepted(confidence[kept])
        numbers, confidence = (np.cumsum(kept) * kept)[groups].astype(np.uint32), confidence[kept]
        return Stitched(
            self, tiles, dict(zip(self.tiles, np.split(numbers, starts[1:-1]), strict=True)), confidence
        )

    def _neighbours(self, tile: Tile) -> list[Tile]:
        return [
            (*tile[:axis], at, *tile[axis + 1 :])
            for axis, edges in enumerate(self.edges)
            for at in (tile[axis] - 1, tile[axis] + 1)
            if 0 <= at < len(edges) - 1
        ]

    def _seam(self, tile: Tile, other: Tile) -> Box:
        return common(self.box(tile, 0.5), self.box(other, 0.5))


@dataclass(frozen=True)
class Stitched:
    """A frame's labels, from 1 without gaps, read on demand."""

    tiling: Tiling
    tiles: Mapping[Tile, Packed | Path]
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
            for z in range(planes.start, planes.stop, PLANES):
                slab = (slice(z, min(z + PLANES, planes.stop)), *plane)
                if (both := common(slab, box))[0].start < both[0].stop:
                    own = _labels(self.tiles[tile], f"core{z - planes.start}", slab)
                    labels[within(both, box)] = numbers.take(own[within(both, slab)])
        return labels


def save_arrays(file: Path, arrays: Mapping[str, np.ndarray]) -> Path:
    """The file appears whole or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savez(draft := file.with_suffix(".partial.npz"), allow_pickle=False, **arrays)
    sync(draft)
    return draft.replace(file)


def _load(tile: Packed | Path, name: str) -> np.ndarray:
    with np.load(tile) if isinstance(tile, Path) else nullcontext(tile) as arrays:
        return arrays[name]


def _labels(tile: Packed | Path, name: str, box: Box) -> np.ndarray:
    content, shape = LZ4().decode(_load(tile, name)), [along.stop - along.start for along in box]
    return np.frombuffer(content, f"u{len(content) // math.prod(shape)}").reshape(shape)


class Plan(NamedTuple):
    frame: int
    scale: Scale
    tiling: Tiling
    size: Size | None
    found: Packed | None  # if a trial of the size has segmented the whole frame


@dataclass(frozen=True)
class Job:
    """The segmentation of one movie."""

    segmenter: Segmenter
    image: Image
    overview: Image  # the same at a coarse level
    channels: tuple[int, ...]
    seeds: np.ndarray | None = None  # as frame, Z, Y, X
    side: int | None = None  # of a tile
    folder: Path | None = None  # which every worker can reach; without one, all stays in memory

    def run(self, frames: Sequence[int]) -> Generator[tuple[int, Stitched], None, None]:
        """Each frame as it is done, while the next are under way, on the active `distributed` client if there is one.

        The first of every few frames lends the others its size, whichever are asked for, so results do not depend
        on timing or on interruptions.
        """
        groups = [(first, list(own)) for first, own in groupby(frames, lambda at: at - at % p.NEARBY_FRAMES)]
        with ExitStack() as stages:  # so no task outlives an error

            def stage(work: Callable[..., Any], tasks: Iterable[tuple[object, ...]]) -> Iterator[Any]:
                return stages.enter_context(closing(self._map(work, tasks)))

            leads = stage(Job.plan, [(first, None) for first, _ in groups])
            plans = stage(
                Job.plan, ((at, lead) for (_, own), lead in zip(groups, leads, strict=True) for at in own)
            )
            plans, ahead = tee(plans)
            packed = stage(Job.label, ((plan, tile) for plan in ahead for tile in plan.tiling.tiles))
            for plan in plans:
                tiles = dict(zip(progress(plan.tiling.tiles, "Segmenting tiles"), packed, strict=False))
                smallest = self.segmenter.smallest / np.prod(plan.scale.zoom)
                limits = (smallest, self.segmenter.accepted) if self.seeds is None else ()
                yield plan.frame, plan.tiling.stitch(tiles, *limits)

    def plan(self, frame: int, lead: Plan | None) -> Plan:
        if lead and lead.frame == frame:
            return lead
        shape, overview = self.image.shape[2:], partial(self.overview.volume, frame, self.channels[0])
        scale, found, size = estimate_scale(
            self.segmenter, partial(self._read, frame), shape, overview, lead.size if lead else None
        )
        tiling = Tiling.plan(shape, scale.zoom, self.segmenter.detector.design.diameter, self.side)
        whole = len(tiling.tiles) == 1 and self.seeds is None
        return Plan(frame, scale, tiling, size, tiling.pack((0, 0, 0), found) if found and whole else None)

    def label(self, plan: Plan, tile: Tile) -> Packed | Path:
        box, seeds, file = plan.tiling.box(tile, 1), self.seeds, None
        if self.folder and math.prod(self.image.shape[2:]) > HELD_VOXELS:
            name = "-".join(f"{along.start}-{along.stop}" for along in (*plan.tiling.box(tile), *box))
            if (file := self.folder / str(plan.frame) / f"{name}.npz").exists():
                return file
        if plan.found:
            return plan.found
        pixels = self._read(plan.frame, box)
        if seeds is not None:
            seeds = seeds[seeds[:, 0] == plan.frame, 1:] - [along.start for along in box]
            seeds = seeds[((seeds >= 0) & (seeds < pixels.shape[1:])).all(axis=1)]
        packed = plan.tiling.pack(tile, self.segmenter.label(pixels, plan.scale, seeds))
        return save_arrays(file, packed) if file else packed

    def _read(self, frame: int, box: Box) -> np.ndarray:
        pixels = [self.image.read(frame, channel, box) for channel in self.channels]
        return np.stack(pixels) if len(pixels) > 1 else pixels[0][None]

    def _map(
        self, work: Callable[..., Any], tasks: Iterable[tuple[object, ...]]
    ) -> Generator[Any, None, None]:
        if self.folder and (client := active_client()):
            job = client.submit(partial(copy, self), pure=False)  # sent once, and again if its worker is lost
            return results((client.submit(work, job, *task, pure=False) for task in tasks), CLUSTER_AHEAD)
        return stream(lambda task: work(self, *task), tasks, MOST_THREADS)


def segment_image(
    pixels: ArrayLike,
    *,
    voxel_size: Sequence[float] | None = None,
    model: Path | Model | LabelFunction | None = None,
    method: Method = "auto",
    diameter: float | None = None,
    augment: bool = False,
    clustering: Clustering = "greedy",
    seeds: ArrayLike | None = None,
    slices: Slices | None = None,
    oversegment: bool = False,
    channel_axis: int | None = None,
    tile: int | None = None,
) -> np.ndarray:
    """Label the nuclei of one image or volume, from 1. The other options are those of `segment`.

    Args:
        pixels: As Y, X or Z, Y, X.
        voxel_size: A length for each axis.
        diameter: In the units of `voxel_size`, else in pixels.
        seeds: A row of indices for each object.
        channel_axis: Where the channels are, for a model that takes several.
    """
    volume = as_volume(pixels, channel_axis)
    shape = np.shape(pixels) if channel_axis is None else tuple(np.delete(np.shape(pixels), channel_axis))
    size = None if voxel_size is None else tuple(voxel_size)
    if size is not None and (len(size) not in (len(shape), 3) or not all(0 < one < np.inf for one in size)):
        raise EmbryoDBError(f"The voxel size {voxel_size} needs a positive length for each axis.")
    flat, seeded = volume.shape[1] == 1, seeds is not None
    detector = choose_detector(
        flat, seeded, len(volume), volume[0].size, model, method, clustering, slices, augment, oversegment
    )
    if len(volume) != detector.design.channels:
        raise EmbryoDBError(f"The model takes {detector.design.channels} channels, not {len(volume)}.")
    places = None if seeds is None else _seeds_within(seeds, shape)
    segmenter = Segmenter(detector, size and (1.0, *size)[-3:], diameter, oversegment)
    return label_array(segmenter, volume, places, tile).labels.reshape(shape)


def _seeds_within(seeds: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """As Z, Y, X."""
    places = np.rint(np.atleast_2d(seeds)) if np.size(seeds) else np.zeros((0, len(shape)))
    if places.shape[1:] != (len(shape),) or not ((places >= 0) & (places < shape)).all():
        raise EmbryoDBError(
            f"Some seeds lie outside the image. Give rows of indices into its shape, {shape}."
        )
    return np.pad(places.astype(int), [(0, 0), (3 - len(shape), 0)])


def as_volume(pixels: ArrayLike, channel_axis: int | None) -> np.ndarray:
    """An image or volume as C, Z, Y, X."""
    given = np.asarray(pixels)
    given = given[None] if channel_axis is None else np.moveaxis(given, channel_axis, 0)
    colours = given.ndim == 4 and given.shape[-1] <= 4
    if given.ndim not in (3, 4) or colours or not given.size or given.dtype.kind not in "biuf":
        raise EmbryoDBError(
            f"An array of {given.dtype} and shape {np.shape(pixels)} is no image. Give one channel as YX or ZYX."
        )
    return given.reshape(len(given), -1, *given.shape[-2:])


def label_array(
    segmenter: Segmenter, pixels: np.ndarray, seeds: np.ndarray | None = None, side: int | None = None
) -> Labelled:
    """Label C, Z, Y, X without gaps in the numbers, in tiles if need be."""
    image = Image((1, *pixels.shape), pixels.dtype, lambda _, at, box: pixels[at][box], (), (0.0,))
    seeds = None if seeds is None else np.pad(seeds, [(0, 0), (1, 0)])
    ((_, frame),) = Job(segmenter, image, image, tuple(range(len(pixels))), seeds, side).run([0])
    labels = frame.read(tuple(slice(0, size) for size in pixels.shape[1:]), np.dtype(np.int32))
    return Labelled(labels, np.append(0, frame.confidence))
