"""Bring an image and its masks into an atlas."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from embryodb.commands.import_.reading import Contents, in_minutes
from embryodb.commands.import_.sample import Sample
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.files import reading
from embryodb.formats.images import Hints, address_of, image_format, open_image
from embryodb.formats.images.masks import open_masks, tracks_beside
from embryodb.measure.channels import assign_channels
from embryodb.measure.nuclei import measure_movie
from embryodb.store.images import put_masks, sized, staging, without_channels
from embryodb.store.transaction import Transaction


def read_image(transaction: Transaction, sample: Sample) -> Contents:
    """Attach an image and its masks to a specimen, and measure them. The caller writes the tables."""
    specimen, path, whole = sample.specimen, sample.file, _open(sample)
    image = whole.until(sample.until_frame)
    if sample.fixed and image.shape[0] > 1:
        raise EmbryoDBError(
            f"{path} has {image.shape[0]} frames, but a fixed specimen has one. "
            "Leave out --fixed, or give --axes."
        )
    with reading(path, "an image"):
        nuclei_channel, genes = assign_channels(image.channels, sample.nuclei_channel, sample.gene)
    given = {"nuclei": path if sample.masks_only else sample.labels, "cells": sample.cell_labels}
    masks = {name: open_masks(Path(file), whole, sample.until_frame) for name, file in given.items() if file}
    tracks = tracks_beside(given["nuclei"] or given["cells"], image)
    pixels = without_channels(image) if sample.masks_only else image
    measured = measure_movie(
        pixels, masks.get("nuclei"), masks.get("cells"), genes, sample.gene_region, tracks
    )
    said = {"nuclei_channel": nuclei_channel, "genes": genes, "gene_region": sample.gene_region}
    purpose = repr((path, given, sample.axes, sample.series))
    if sample.link or sample.masks_only:
        import_masks(transaction, specimen, masks, purpose)
    if sample.link:
        said |= {"axes": sample.axes, "series": sample.series, "shape": list(image.shape)}
        link = address_of(path) or str(path.resolve())
        transaction.put_image(link, specimen=specimen, name="image", attributes=said)
    elif not sample.masks_only:
        from embryodb.store.zarr_writer import write_with_masks

        with staging(transaction, specimen, image, *masks.values(), purpose=purpose) as folder:
            write_with_masks(folder / "image", image, masks)
            said["masks"] = list(masks)
            transaction.put_image(folder / "image", specimen=specimen, name="image", attributes=said)

    notes = image.notes + measured.lineage.notes
    if not image.calibrated and any(image.voxel_size):
        sizes = (f"{size:g}" if size else "?" for size in image.voxel_size)
        notes[f"images state only part of their voxel size: {','.join(sizes)}"] = 1
    if genes and not masks:
        notes["genes will be measured once there are masks"] = len(genes)
    lineage = in_minutes(replace(measured.lineage, notes=notes), replace(sample, frame_minutes=None))
    summary = f"{'masks: ' * sample.masks_only}{image}{', linked' * sample.link}"
    return Contents(
        sample, lineage, measured.genes, summary, image.spacing.tolist() if image.calibrated else None
    )


def import_masks(
    transaction: Transaction, specimen: str, masks: Mapping[str, Image], purpose: str = ""
) -> None:
    """Attach masks whose image is not copied: it is linked, or there is none."""
    with staging(transaction, specimen, *masks.values(), purpose=purpose) as folder:
        put_masks(transaction, folder, specimen, masks, {})


def _open(sample: Sample) -> Image:
    path = sample.file
    if sample.link and image_format(path) != "ome_zarr":
        raise EmbryoDBError(
            f"{path} is not OME-Zarr, so it cannot be linked. Leave out --link to convert it."
        )
    if sample.until_frame is not None and sample.until_frame < 0:
        raise EmbryoDBError(
            f"{path}: frames count from 0, so --until-frame {sample.until_frame} leaves none."
        )
    several = sample.nuclei_channel not in (None, "0") or not all(one.endswith("=0") for one in sample.gene)
    movie = sample.frame_minutes is not None and not sample.fixed
    hints = Hints(sample.axes, sample.series, fixed=sample.fixed, movie=movie, channels=several)
    return sized(open_image(path, hints), sample.three_sizes).calibrate(None, sample.frame_minutes)
