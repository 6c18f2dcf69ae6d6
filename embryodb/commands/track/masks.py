"""What a specimen's masks add to tracking: shapes, overlaps, clouds of pixels, and pieces to be mended."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from embryodb.commands.track.curation import Given
from embryodb.commands.track.reading import Subject
from embryodb.commands.values import store_values
from embryodb.core.image import Image
from embryodb.core.lineage import Ints, Lineage
from embryodb.core.options import require_torch
from embryodb.measure.blockwise import measure_frames, typical_radius
from embryodb.measure.channels import find_channel
from embryodb.measure.nuclei import Measured, measure_movie
from embryodb.store.curation import rows_of_source_ids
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
from embryodb.tracking.events import keys
from embryodb.tracking.mending import Pieces, mend_masks
from embryodb.tracking.model import Round
from embryodb.tracking.movie import Movie
from embryodb.tracking.overlaps import overlaps
from embryodb.tracking.shapes import Shapes

if TYPE_CHECKING:
    from embryodb.tracking.appearance import Clouds

PACKED = 0.45  # the radius of masks, over the distance between neighbours, from which they fill the space
SAMPLES = 6  # voxels along a mask's radius that are enough to tell its overlaps


def by_frame(subject: Subject) -> Iterator[tuple[int, Ints]]:
    """Each frame that has nuclei, with its rows in the order of their labels."""
    lineage = subject.lineage
    rows = np.lexsort((np.asarray(lineage.label), lineage.frame))
    for some in np.split(rows, np.flatnonzero(np.diff(lineage.frame[rows])) + 1):
        yield int(lineage.frame[some[0]]), some


def in_order(subject: Subject) -> Ints:
    """Takes what is sorted by frame and label to the tracker's order."""
    return np.lexsort((np.asarray(subject.lineage.label), subject.lineage.frame)).argsort()[subject.order]


def read_shapes(subject: Subject, masks: Image) -> tuple[Movie, Shapes]:
    """The movie has the overlaps of packed masks. Those of separate ones say no more than positions and sizes."""
    found = measure_frames(masks, masks, range(masks.shape[0]), [])
    volume, position, covariance = (
        np.concatenate([getattr(one, name) for one in found]) for name in ("volume", "position", "covariance")
    )
    shapes = Shapes.of_voxels(volume, position, covariance, masks.spacing[::-1], masks.flat)[
        in_order(subject)
    ]
    movie, radius = subject.movie(), typical_radius(masks, found)
    if radius < PACKED * movie.unit * np.median(movie.spacing):
        return movie, shapes
    frames, label = list(by_frame(subject)), np.asarray(subject.lineage.label)
    stride = np.maximum(radius / masks.spacing // SAMPLES, 1).astype(int)

    def thinned(step: int) -> np.ndarray:
        frame, rows = frames[step]
        labels = np.zeros(-(-np.array(masks.shape[2:]) // stride), np.int32)
        for box in masks.boxes():
            first, skipped = np.divmod([-along.start for along in box], stride)
            block = masks.read(frame, 0, box)[tuple(map(slice, skipped, [None] * 3, stride))]
            labels[tuple(map(slice, -first, block.shape - first))] = np.append(0, subject.index[rows] + 1)[
                np.searchsorted(label[rows], block, "right")
            ]
        return labels

    extent = np.ptp(position, axis=0) / (masks.spacing * stride)[::-1]
    return replace(movie, overlap=overlaps(movie, thinned, extent)), shapes


def read_clouds(snapshot: Snapshot, subject: Subject, masks: Image, movie: Movie) -> "Clouds":
    require_torch("A model of appearance")
    from embryodb.tracking.appearance import make_clouds, sample_points

    image = stored_image(snapshot, subject.specimen)
    channel = find_channel(
        image.channels, str(attributes_of(snapshot, subject.specimen)["nuclei_channel"]), "track"
    )
    points = sample_points(image, channel, masks, [frame for frame, _ in by_frame(subject)])
    return make_clouds(points[in_order(subject)], movie)


def mend(
    run: Transaction, subject: Subject, masks: Image, networks: Round, seconds: float
) -> tuple[Subject, Image, float]:
    """Join and cut masks, and stage the new ones. A label that lives on keeps its nucleus.

    Returns the specimen and its masks as they then are, and the optimality gap.
    """
    old, snapshot, specimen = subject.lineage, run.snapshot, subject.specimen
    whole = _names(old)[:, _spoken_of(snapshot, subject)]
    masks, gap = mend_masks(Pieces.of(masks, np.unique(old.frame)), networks, whole, seconds)
    measured = _store(run, specimen, masks)
    new = measured.lineage
    _, kept, row = np.intersect1d(keys(_names(old)), keys(_names(new)), return_indices=True)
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
    given = Given(becomes[np.append(subject.given.parent, -1)[was]], subject.given.names.take(source))
    return Subject(specimen, lineage, given), masks, gap


def _names(lineage: Lineage) -> Ints:
    return np.stack([lineage.frame, np.asarray(lineage.label)])


def _spoken_of(snapshot: Snapshot, subject: Subject) -> np.ndarray:
    """Whether people have named, linked or curated each row."""
    given = subject.given
    found = np.append((given.parent >= 0) | given.names.is_valid().to_numpy(zero_copy_only=False), False)
    found[given.parent] = True
    for table, column in (
        ("names", "source_id"),
        ("states", "source_id"),
        ("links", "source"),
        ("links", "target"),
    ):
        found[
            rows_of_source_ids(subject.lineage, snapshot.read(f"curated_{table}", subject.specimen)[column])
        ] = True
    return found[:-1]


def _store(run: Transaction, specimen: str, masks: Image) -> Measured:
    """Stage masks in place of those that the nuclei came from, and measure them."""
    snapshot, said = run.snapshot, attributes_of(run.snapshot, specimen)
    groups = {
        name: level for name in ("nuclei", "cells") for level in stored_levels(snapshot, specimen, name)[:1]
    }
    name = next(iter(groups))
    groups[name] = masks
    image = open_pixels(snapshot, specimen)
    measured = measure_movie(
        image, groups.get("nuclei"), groups.get("cells"), said["genes"], said["gene_region"]
    )
    attributes = {key: said[key] for key in ("genes", "gene_region")} | {
        key: False for key in said if key == "oversegmented"
    }
    with staging(run, specimen, masks, purpose=run.run) as folder:
        put_masks(run, folder, specimen, {name: masks}, attributes)
    run.guard([image_key(specimen)])
    return measured
