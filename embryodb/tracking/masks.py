"""What a specimen's masks add to tracking: shapes, clouds of pixels, and fragments to be joined."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from embryodb.expression.values import store_values
from embryodb.imaging.blockwise import measure_frames
from embryodb.imaging.channels import find_channel
from embryodb.imaging.nuclei import measure_movie
from embryodb.imaging.stored import attributes_of, image_key, put_masks, staging, stored_image, stored_levels
from embryodb.lineage import Lineage
from embryodb.lineage.model import Ints
from embryodb.segmentation.candidates import Candidates, candidates
from embryodb.store.curation import rows_of_source_ids
from embryodb.store.snapshot import Snapshot
from embryodb.store.transaction import Transaction
from embryodb.store.zarr_image import Box, Image, in_threads
from embryodb.tracking.fragments import Fragments, gather
from embryodb.tracking.given import Given
from embryodb.tracking.joint import choose_unions, judge
from embryodb.tracking.model import Round, require_torch
from embryodb.tracking.movie import Movie
from embryodb.tracking.reading import Subject
from embryodb.tracking.shapes import Shapes

if TYPE_CHECKING:
    from embryodb.tracking.appearance import Clouds

LARGEST = 2.5  # a union, in units of nearly the largest fragment of its frame


def by_frame(subject: Subject) -> Iterator[tuple[int, Ints]]:
    """Each frame that has nuclei, with its rows in the order of their labels."""
    lineage = subject.lineage
    rows = np.lexsort((np.asarray(lineage.label), lineage.frame))
    for some in np.split(rows, np.flatnonzero(np.diff(lineage.frame[rows])) + 1):
        yield int(lineage.frame[some[0]]), some


def in_order(subject: Subject) -> Ints:
    """Takes what is sorted by frame and label to the tracker's order."""
    return np.lexsort((np.asarray(subject.lineage.label), subject.lineage.frame)).argsort()[subject.order]


def read_shapes(subject: Subject, masks: Image) -> Shapes:
    found = measure_frames(masks, masks, [frame for frame, _ in by_frame(subject)], [])
    volume, position, covariance = (
        np.concatenate([getattr(one, name) for one in found]) for name in ("volume", "position", "covariance")
    )
    return Shapes.of_voxels(volume, position, covariance, masks.spacing[::-1], masks.flat)[in_order(subject)]


def read_clouds(snapshot: Snapshot, subject: Subject, masks: Image, movie: Movie) -> "Clouds":
    require_torch("A model of appearance")
    from embryodb.tracking.appearance import make_clouds, sample_points

    image = stored_image(snapshot, subject.specimen)
    channel = find_channel(
        image.channels, str(attributes_of(snapshot, subject.specimen)["nuclei_channel"]), "track"
    )
    points = sample_points(image, channel, masks, [frame for frame, _ in by_frame(subject)])
    return make_clouds(points[in_order(subject)], movie)


def read_fragments(subject: Subject, masks: Image) -> tuple[Fragments, list[Candidates]]:
    def unions(work: tuple[int, Ints]) -> Candidates:
        voxels = np.asarray(subject.lineage.volume)[work[1]] / masks.spacing.prod()
        return candidates(masks.volume(work[0]), largest=LARGEST * np.quantile(voxels, 0.98))

    frames = in_threads(unions, by_frame(subject), "Proposing candidates")
    return gather(frames, np.unique(subject.lineage.time), masks.spacing[::-1], masks.flat), frames


def mend(
    run: Transaction, subject: Subject, masks: Image, networks: Round, seconds: float
) -> tuple[Subject, Image, float]:
    """Join the fragments that are one object, and stage the new masks. A union lives on as its lowest label.

    Returns the specimen and its masks as they then are, and the optimality gap.
    """
    lineage, rows = subject.lineage, np.concatenate([some for _, some in by_frame(subject)])
    fragments, _ = read_fragments(subject, masks)
    unions, gap = choose_unions(judge(fragments, networks), _spoken_of(run.snapshot, subject)[rows], seconds)
    held, lead = fragments.holds[unions], np.arange(len(rows))
    held.sort_indices()
    lead[held.indices] = np.repeat(held.indices[held.indptr[:-1]], np.diff(held.indptr))
    frame, label = lineage.frame[rows], np.asarray(lineage.label)[rows]

    def read(at: int, channel: int, box: Box) -> np.ndarray:
        some = slice(*np.searchsorted(frame, [at, at + 1]))
        old, new = (np.append(0, one[some]).astype(masks.dtype) for one in (label, label[lead]))
        return new[np.searchsorted(old, masks.read(at, channel, box))]

    joined, kept = replace(masks, read=read, files=()), rows[lead == np.arange(len(rows))]
    new = _store(run, subject.specimen, joined, lineage.nucleus[kept])
    features = {name: values.take(kept) for name, values in lineage.features.items()} | new.features
    row = np.full(len(rows) + 1, -1)
    row[kept] = np.arange(len(kept))
    given = Given(row[subject.given.parent[kept]], subject.given.names.take(kept))
    return (
        Subject(
            subject.specimen,
            replace(new, features=features, frames=lineage.frames, times=lineage.times),
            given,
        ),
        joined,
        gap,
    )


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


def _store(run: Transaction, specimen: str, masks: Image, ids: Ints) -> Lineage:
    """Stage masks and their genes' values, and give their nuclei, which take these ids."""
    snapshot, said = run.snapshot, attributes_of(run.snapshot, specimen)
    groups = {
        name: level for name in ("nuclei", "cells") for level in stored_levels(snapshot, specimen, name)[:1]
    }
    name = next(iter(groups))
    groups[name] = masks
    image = stored_image(snapshot, specimen)
    measured = measure_movie(
        image, groups.get("nuclei"), groups.get("cells"), said["genes"], said["gene_region"]
    )
    attributes = {key: said[key] for key in ("genes", "gene_region")} | {
        key: False for key in said if key == "oversegmented"
    }
    with staging(run, specimen, masks, purpose=run.run) as folder:
        put_masks(run, folder, specimen, {name: masks}, attributes)
    run.guard([image_key(specimen)])
    run.drop("expression_values", specimen)
    lineage = replace(measured.lineage, nucleus=ids)
    for gene, values in measured.genes.items():
        store_values(run, specimen, lineage, gene, values)
    return lineage
