"""What a specimen's masks add to tracking: shapes, overlaps, samples of voxels, and mending."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from embryodb.commands.track.lineages import Curation, TrackingInput
from embryodb.commands.values import store_values
from embryodb.core.arrays import Ints
from embryodb.core.graphs import edge_keys
from embryodb.core.image import Image
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_torch
from embryodb.measure.channels import find_channel
from embryodb.measure.nuclei import Measured, measure_movie
from embryodb.measure.regions import Regions, measure_frames, typical_radius
from embryodb.store.curation import curated_rows
from embryodb.store.images import (
    attributes_of,
    image_key,
    open_pixels,
    put_masks,
    staging,
    stored_image,
    stored_levels,
)
from embryodb.store.snapshot import Snapshot
from embryodb.store.transaction import Transaction
from embryodb.tracking.appearance import Ellipsoids
from embryodb.tracking.graph import Detections
from embryodb.tracking.joint import Oversegmentation, mend_masks
from embryodb.tracking.model import Networks
from embryodb.tracking.motion import mask_overlaps
from embryodb.tracking.parameters import OVERLAP_SAMPLES, PACKED

if TYPE_CHECKING:
    from embryodb.tracking.embedding import VoxelSamples


def by_frame(subject: TrackingInput) -> Iterator[tuple[int, Ints]]:
    """Each frame that has nuclei, with its rows in the order of their labels."""
    lineage = subject.lineage
    rows = np.lexsort((np.asarray(lineage.label), lineage.frame))
    for some in np.split(rows, np.flatnonzero(np.diff(lineage.frame[rows])) + 1):
        yield int(lineage.frame[some[0]]), some


def in_order(subject: TrackingInput, found: Sequence[Regions]) -> Ints:
    """Takes what is sorted by frame and label to the tracker's order, from the regions of every frame.

    A nucleus that a proofreader added has no mask, so it borrows the next one.
    """
    frame = np.repeat(np.arange(len(found)), list(map(len, found)))
    keys = edge_keys(np.stack([frame, np.concatenate([one.label for one in found]).astype(np.int64)]))
    return np.searchsorted(keys, edge_keys(_ids(subject.lineage))).clip(max=len(keys) - 1)[subject.order]


def read_regions(masks: Image) -> list[Regions]:
    return measure_frames(masks, masks, range(masks.shape[0]), [])


def read_shapes(subject: TrackingInput, masks: Image) -> tuple[Detections, Ellipsoids]:
    """The detections have the overlaps of packed masks. Those of separate ones say no more than positions and sizes."""
    found = read_regions(masks)
    volume, position, covariance = (
        np.concatenate([getattr(one, name) for one in found]) for name in ("volume", "position", "covariance")
    )
    shapes = Ellipsoids.of_voxels(volume, position, covariance, masks.spacing[::-1], masks.flat)[
        in_order(subject, found)
    ]
    nuclei, radius = subject.detections(), typical_radius(masks, found)
    if radius < PACKED * nuclei.unit * np.median(nuclei.spacing):
        return nuclei, shapes
    frames, label = list(by_frame(subject)), np.asarray(subject.lineage.label)
    stride = np.maximum(radius / masks.spacing // OVERLAP_SAMPLES, 1).astype(int)

    def thinned(index: int) -> np.ndarray:
        frame, rows = frames[index]
        labels = np.zeros(-(-np.array(masks.shape[2:]) // stride), np.int32)
        for box in masks.boxes():
            first, skipped = np.divmod([-along.start for along in box], stride)
            block = masks.read(frame, 0, box)[tuple(map(slice, skipped, [None] * 3, stride))]
            at = np.searchsorted(label[rows], block).clip(max=len(rows) - 1)
            known = (label[rows][at] == block) & (block > 0)  # a deleted nucleus leaves its mask behind
            labels[tuple(map(slice, -first, block.shape - first))] = (subject.index[rows] + 1)[at] * known
        return labels

    extent = np.ptp(position, axis=0) / (masks.spacing * stride)[::-1]
    return replace(nuclei, overlap=mask_overlaps(nuclei, thinned, extent)), shapes


def read_voxel_samples(
    snapshot: Snapshot, subject: TrackingInput, masks: Image, nuclei: Detections
) -> "VoxelSamples":
    require_torch("A model of appearance")
    from embryodb.segmentation.model import Model
    from embryodb.tracking.embedding import VoxelSamples, sample_voxels

    image = stored_image(snapshot, subject.specimen)
    channel = find_channel(
        image.channels, str(attributes_of(snapshot, subject.specimen)["nuclei_channel"]), "track"
    )
    found, backbone = read_regions(masks), Model.bundled(2 if image.flat else 3).predict
    frames = [frame for frame, regions in enumerate(found) if len(regions)]
    points = sample_voxels(image, channel, masks, frames, backbone)
    return VoxelSamples.of(points[in_order(subject, found)], nuclei)


def mend(
    run: Transaction, subject: TrackingInput, masks: Image, networks: Networks, seconds: float
) -> tuple[TrackingInput, Image, float]:
    """Join and cut masks, and stage the new ones. A label that lives on keeps its nucleus.

    Returns the specimen and its masks as they then are, and the optimality gap.
    """
    old, snapshot, specimen = subject.lineage, run.snapshot, subject.specimen
    locked = _ids(old)[:, _curated(snapshot, subject)]
    masks, gap = mend_masks(Oversegmentation.of(masks, np.unique(old.frame)), networks, locked, seconds)
    measured = _store(run, specimen, masks)
    new = measured.lineage
    _, kept, row = np.intersect1d(edge_keys(_ids(old)), edge_keys(_ids(new)), return_indices=True)
    was, becomes = np.full(len(new), -1), np.full(len(old) + 1, -1)
    was[row], becomes[kept] = kept, row
    source = pa.array(was, mask=was < 0)
    lineage = replace(
        new,
        nucleus=np.where(was < 0, old.nucleus.max() + np.cumsum(was < 0), old.nucleus[was]),
        features={name: values.take(source) for name, values in old.features.items()} | new.features,
        frames=old.frames,
        times=old.times,
    )
    run.drop("expression_values", specimen)
    for gene, values in measured.genes.items():
        store_values(run, specimen, lineage, gene, values)
    curation = Curation(
        becomes[np.append(subject.curation.parent, -1)[was]], subject.curation.names.take(source)
    )
    return TrackingInput(specimen, lineage, curation), masks, gap


def _ids(lineage: Lineage) -> Ints:
    return np.stack([lineage.frame, np.asarray(lineage.label)])


def _curated(snapshot: Snapshot, subject: TrackingInput) -> np.ndarray:
    """Whether people have named, linked or curated each row."""
    curation = subject.curation
    found = np.append(
        (curation.parent >= 0) | curation.names.is_valid().to_numpy(zero_copy_only=False), False
    )
    found[curation.parent] = True
    found[curated_rows(snapshot, subject.specimen, subject.lineage)] = True
    return found[:-1]


def _store(run: Transaction, specimen: str, masks: Image) -> Measured:
    """Stage masks in place of those that the nuclei came from, and measure them."""
    snapshot, stored = run.snapshot, attributes_of(run.snapshot, specimen)
    groups = {
        name: level for name in ("nuclei", "cells") for level in stored_levels(snapshot, specimen, name)[:1]
    }
    name = next(iter(groups))
    groups[name] = masks
    image = open_pixels(snapshot, specimen)
    measured = measure_movie(
        image, groups.get("nuclei"), groups.get("cells"), stored["genes"], stored["gene_region"]
    )
    attributes = {key: stored[key] for key in ("genes", "gene_region")} | {
        key: False for key in stored if key == "oversegmented"
    }
    with staging(run, specimen, masks, purpose=run.run) as folder:
        put_masks(run, folder, specimen, {name: masks}, attributes)
    run.guard([image_key(specimen)])
    return measured
