"""`segment`: from a specimen's image to its masks, nuclei and gene values."""

import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embryodb import __version__
from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.values import store_values
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import delete
from embryodb.core.image import Box, Image
from embryodb.core.lineage import Lineage
from embryodb.core.options import several
from embryodb.core.parallel import BLOCK_THREADS, on_cluster, stream
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.core.text import counted
from embryodb.measure.channels import find_channel
from embryodb.measure.nuclei import measure_movie
from embryodb.measure.regions import Regions, Sums, block_sums, to_regions
from embryodb.segmentation.detectors import Clustering, LabelFunction, Slices
from embryodb.segmentation.segmenter import Method, Segmenter, choose_detector
from embryodb.segmentation.tiles import Job, Stitched, save_arrays
from embryodb.store.images import attributes_of, image_key, put_masks, staging, stored_image, stored_levels
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, write_lineage
from embryodb.store.transaction import Transaction
from embryodb.store.zarr_writer import Pyramid


@dataclass(frozen=True)
class Outcome:
    nuclei: int
    frames: int
    detector: str
    notes: list[str]

    @classmethod
    def of(cls, lineage: Lineage, detector: str) -> "Outcome":
        notes = [f"{count:,} {note}" for note, count in lineage.notes.items() if count > 0]
        return cls(len(lineage), len(lineage.frames), detector, notes)


@dataclass(frozen=True)
class Segmented(Report):
    outcomes: dict[str, Outcome]

    def records(self) -> list[Record]:
        return [{"specimen": name, **vars(outcome)} for name, outcome in self.outcomes.items()]

    def __str__(self) -> str:
        lines = []
        for name, one in self.outcomes.items():
            frames = f" in {one.frames:,} frames" * (one.frames > 1)
            lines.append(f"{name}: {counted(one.nuclei, 'nucleus', 'nuclei')}{frames}, by {one.detector}")
            lines += [f"  {note}" for note in one.notes]
        return "\n".join(lines)


def segment(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    model: Path | LabelFunction | None = None,
    method: Method = "auto",
    diameter: float | None = None,
    channel: str | Sequence[str] = (),
    augment: bool = False,
    clustering: Clustering = "greedy",
    seeds: Path | None = None,
    slices: Slices | None = None,
    oversegment: bool = False,
    tile: int | None = None,
    replace: bool = False,
    scheduler: str | None = None,
) -> Segmented:
    """Find the nuclei in specimens' images, and measure their genes.

    If it is interrupted, the same command carries on from the finished frames.

    Args:
        specimens: By default all that have an image and no nuclei.
        model: A file from `train segment`. By default a bundled model of nuclei. From Python, also any function
            from pixels to labels.
        method: `auto` is the network. The classical detector needs no model, and is less accurate.
        diameter: Of a typical object, in micrometres, or in pixels if the image is not calibrated. By default
            it is measured in each frame, or is that of the model's training images.
        channel: What to segment, by name or index from 0. By default the nuclei's channel.
        augment: Average the network over flips and turns, which takes 8 times as long, or 16 in 3D.
        clustering: How pixels are grouped.
        seeds: A table of x, y, z and frame, with one point in each object to be found.
        slices: Segment a volume with a 2D model: along three axes, or in planes that an ILP joins.
        oversegment: Cut wherever there is doubt, and leave `track` to join the pieces.
        tile: The longest side of a tile, in voxels. Smaller ones take less memory.
        replace: Replace nuclei that were imported, and so retire what rests on them. Curation follows its nuclei.
        scheduler: The address of a Dask cluster whose workers can reach the atlas.
    """
    asked, channel = several(specimens), several(channel)
    options: dict[str, Any] = {"model": model, "method": method, "clustering": clustering, "slices": slices}
    options |= {"augment": augment, "oversegment": oversegment}
    parameters = {"specimens": asked, "tile": tile, "diameter": diameter, "channel": channel, "seeds": seeds}
    if tile is not None and tile < 1:
        raise EmbryoDBError(f"--tile {tile} is no length. Give one such as 128.")
    with transaction(atlas, "segment", parameters | options) as run:
        snapshot, jobs = run.snapshot, {}
        names = list(dict.fromkeys(asked)) or _waiting(snapshot)
        if seeds and len(names) > 1:
            raise EmbryoDBError(f"{seeds} holds the seeds of one specimen. Name that one.")
        levels = {name: stored_levels(snapshot, name) or [stored_image(snapshot, name)] for name in names}
        for name in names:
            image = levels[name][0]
            voxels = image.shape[0] * math.prod(image.shape[2:])
            imported = _has_nuclei(snapshot, name) and "oversegmented" not in attributes_of(snapshot, name)
            if imported and not replace:
                raise EmbryoDBError(
                    f"{name} has nuclei that were imported. Give --replace to segment it all the same."
                )
            detector = choose_detector(image.flat, bool(seeds), len(channel) or 1, voxels, **options)
            size = tuple(image.spacing.tolist()) if image.calibrated else None
            channels = _channels(snapshot, name, image, channel, detector.design.channels)
            places = read_seeds(Path(seeds), image) if seeds else None
            segmenter = Segmenter(detector, size, diameter, oversegment)
            jobs[name] = Job(segmenter, image, levels[name][-1], channels, places, tile)
        with on_cluster(scheduler), ExitStack() as folders:  # all are kept until all are done
            done = {name: _segmented(run, folders, name, job) for name, job in jobs.items()}
            found = {
                name: _stored(run, name, jobs[name], one) if one else read_lineage(snapshot, name)
                for name, one in done.items()
            }
    by = "the classical detector" if method == "classical" else "the bundled model"
    by = "your function" if callable(model) else str(model or by)
    return Segmented({name: Outcome.of(lineage, by) for name, lineage in found.items()})


def _has_nuclei(snapshot: Snapshot, specimen: str) -> bool:
    return snapshot.row_count("nuclei", specimen) > 0


def _waiting(snapshot: Snapshot) -> list[str]:
    names = [name for name in snapshot.specimens if image_key(name) in snapshot.by_key]
    if not (names := [name for name in names if not _has_nuclei(snapshot, name)]):
        raise EmbryoDBError(f"{snapshot.root} has no image without nuclei. Import one, or name a specimen.")
    return names


def _channels(
    snapshot: Snapshot, specimen: str, image: Image, asked: Sequence[str], count: int
) -> tuple[int, ...]:
    usual = [attributes_of(snapshot, specimen)["nuclei_channel"]] if count == 1 else range(image.shape[1])
    chosen = tuple([find_channel(image.channels, str(one), "--channel") for one in asked] or usual)
    if len(chosen) != count:
        raise EmbryoDBError(
            f"{specimen}: the model takes {counted(count, 'channel')}, not {len(chosen)}. "
            "Name each with --channel, in the order of its training."
        )
    return chosen


def read_seeds(path: Path, image: Image) -> np.ndarray:
    """Points in the units of the specimen's tables, as frame, Z, Y, X of the image."""
    from embryodb.formats.tables.table import read_table

    table = read_table(path, expect=["x", "y"])
    names, places = ("frame", "z", "y", "x"), np.zeros((len(table.need("x").numbers()), 4), int)
    sizes, starts, steps = (image.shape[0], *image.shape[2:]), (0, *image.offset), (1, *image.spacing)
    for axis, (name, size, start, step) in enumerate(zip(names, sizes, starts, steps, strict=True)):
        if size > 1:
            column = table.need(name)
            index = np.rint((column.numbers() - start) / step)
            if len(outside := np.flatnonzero((index < 0) | (index >= size))):
                cure = f"Give a value from {start:g} to {start + (size - 1) * step:g}."
                column.refuse(int(outside[0]), "is outside the image", cure)
            places[:, axis] = index
    return places


class Masks:
    """A movie's masks, written and measured a frame at a time, in a folder that outlasts an interrupt.

    Labels take 16 bits, or 32 in a frame of more nuclei than those hold, and then at last in all.
    """

    def __init__(self, folder: Path, image: Image) -> None:
        self.folder, self.image = folder, image
        self.grid = replace(image, shape=(image.shape[0], 1, *image.shape[2:]), channels=("labels",))
        self._pyramids: dict[str, Pyramid] = {}
        self._opening = threading.Lock()

    def has(self, frame: int) -> bool:
        if not self._file(frame).exists():
            return False
        pyramid = self._pyramid(len(self.objects(frame)[1]))
        return all(pyramid.has(frame, 0, box) for box in self.image.boxes())

    def add(self, frame: int, labels: Stitched) -> None:
        image, pyramid = self.image, self._pyramid(len(labels.confidence))

        def block(box: Box) -> Sums:
            pyramid.write(frame, 0, box, own := labels.read(box, pyramid.image.dtype))
            pixels = [image.read(frame, channel, box) for channel in range(image.shape[1])]
            return block_sums(own, pixels, [along.start for along in box])

        regions = to_regions(stream(block, image.boxes(), BLOCK_THREADS), image.spacing, image.offset)
        save_arrays(self._file(frame), vars(regions) | {"confidence": labels.confidence})
        delete(self.folder / "tiles" / str(frame))

    def objects(self, frame: int) -> tuple[Regions, np.ndarray]:
        """With their confidences."""
        with np.load(self._file(frame)) as file:
            return Regions(*(file[field.name] for field in fields(Regions))), file["confidence"]

    def labels(self, counts: Sequence[int]) -> Image:
        """Of frames with these numbers of nuclei."""
        return replace(
            self.grid,
            dtype=self._pyramid(max(counts)).image.dtype,
            read=lambda frame, _, box: self._pyramid(counts[frame]).image.read(frame, 0, box),
        )

    def _file(self, frame: int) -> Path:
        return self.folder / "frames" / f"{frame}.npz"

    def _pyramid(self, count: int) -> Pyramid:
        with self._opening:
            if (kind := "uint16" if count < 2**16 else "uint32") not in self._pyramids:
                grid = replace(self.grid, dtype=np.dtype(kind))
                self._pyramids[kind] = Pyramid(self.folder / kind / "nuclei", grid, labels=True)
            return self._pyramids[kind]


def _segmented(run: Transaction, folders: ExitStack, specimen: str, job: Job) -> Masks | None:
    """Reading, the network, clustering, measuring and writing all overlap. None if there is nothing to do."""
    seeds = None if job.seeds is None else job.seeds.tolist()
    purpose = repr((__version__, job.segmenter, job.channels, seeds, job.side))
    inputs = [image_key(specimen), image_key(specimen, "cells")]
    if run.is_current(image_key(specimen, "nuclei"), inputs, {"job": purpose}):
        return None
    masks = Masks(folders.enter_context(staging(run, specimen, job.image, purpose=purpose)), job.image)
    left = [frame for frame in range(job.image.shape[0]) if not masks.has(frame)]
    with closing(replace(job, folder=masks.folder / "tiles").run(left)) as frames:
        written = stream(lambda one: masks.add(*one), frames, BLOCK_THREADS)
        list(progress(written, "Segmenting frames", len(left)))
    return masks


def _stored(run: Transaction, specimen: str, job: Job, written: Masks) -> Lineage:
    image, said = job.image, attributes_of(run.snapshot, specimen)
    regions, confidences = zip(*map(written.objects, range(image.shape[0])), strict=True)
    masks = written.labels(list(map(len, regions)))
    cells = next(iter(stored_levels(run.snapshot, specimen, "cells")), None)
    measured = measure_movie(image, masks, cells, said["genes"], said["gene_region"], found=list(regions))
    lineage, folder = measured.lineage, written.folder / masks.dtype.name
    rows = np.cumsum([0, *map(len, regions)])[lineage.frame] + np.asarray(lineage.label, int) - 1
    lineage.features["confidence"] = pa.array(
        np.concatenate(confidences, dtype=np.float32)[rows], from_pandas=True
    )
    if job.seeds is not None:
        lineage.notes["seeds lie in no object, and were left out"] = len(job.seeds) - len(lineage)
    attributes = {"genes": said["genes"], "gene_region": said["gene_region"]}
    put_masks(
        run, folder, specimen, {"nuclei": masks}, attributes | {"oversegmented": job.segmenter.oversegment}
    )
    run.guard([image_key(specimen)])
    run.drop("expression_values", specimen)
    write_lineage(run, specimen, lineage)
    for gene, values in measured.genes.items():
        store_values(run, specimen, lineage, gene, values)
    return lineage
