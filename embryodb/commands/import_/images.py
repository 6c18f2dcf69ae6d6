"""Bring an image and its masks into an atlas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.core.lineage import Floats, Lineage
from embryodb.formats.files import reading
from embryodb.formats.images import Hints, address_of, image_format, open_image
from embryodb.formats.images.masks import open_masks, tracks_beside
from embryodb.measure.channels import assign_channels
from embryodb.measure.nuclei import Region, measure_movie
from embryodb.store.images import put_masks, sized, staging, without_channels, write_with_masks
from embryodb.store.transaction import Transaction


@dataclass(frozen=True)
class ImageOptions:
    """The options of `import` that bear on an image."""

    voxel_size: Sequence[float] | None = None
    frame_minutes: float | None = None
    until_frame: int | None = None
    fixed: bool = False
    labels: Path | None = None
    cell_labels: Path | None = None
    nuclei_channel: str | None = None
    genes: Sequence[str] = ()
    gene_region: Region | None = None
    axes: str | None = None
    series: int | None = None
    link: bool = False
    masks_only: bool = False


@dataclass(frozen=True)
class ImportedImage:
    lineage: Lineage  # calibrated, and without nuclei unless there were masks
    genes: dict[str, Floats]  # by row
    voxel_size: list[float] | None  # for the specimen's row
    summary: str


def import_image(transaction: Transaction, specimen: str, path: Path, options: ImageOptions) -> ImportedImage:
    """Attach an image and its masks to a specimen, and measure them. The caller writes the tables."""
    whole = _open(path, options)
    image = whole.until(options.until_frame)
    if options.fixed and image.shape[0] > 1:
        raise EmbryoDBError(
            f"{path} has {image.shape[0]} frames, but a fixed specimen has one. "
            "Leave out --fixed, or give --axes."
        )
    with reading(path, "an image"):
        nuclei_channel, genes = assign_channels(image.channels, options.nuclei_channel, options.genes)
    given = {"nuclei": path if options.masks_only else options.labels, "cells": options.cell_labels}
    masks = {name: open_masks(Path(file), whole, options.until_frame) for name, file in given.items() if file}
    tracks = tracks_beside(given["nuclei"] or given["cells"], image)
    measured = measure_movie(
        without_channels(image) if options.masks_only else image,
        masks.get("nuclei"),
        masks.get("cells"),
        genes,
        options.gene_region,
        tracks,
    )
    said = {"nuclei_channel": nuclei_channel, "genes": genes, "gene_region": options.gene_region}
    purpose = repr((path, given, options.axes, options.series))
    if options.link or options.masks_only:
        import_masks(transaction, specimen, masks, purpose)
    if options.link:
        said |= {"axes": options.axes, "series": options.series, "shape": list(image.shape)}
        link = address_of(path) or str(path.resolve())
        transaction.put_image(link, specimen=specimen, name="image", attributes=said)
    elif not options.masks_only:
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
    return ImportedImage(
        lineage=replace(measured.lineage, notes=notes),
        genes=measured.genes,
        voxel_size=image.spacing.tolist() if image.calibrated else None,
        summary=f"{'masks: ' * options.masks_only}{image}{', linked' * options.link}",
    )


def import_masks(
    transaction: Transaction, specimen: str, masks: Mapping[str, Image], purpose: str = ""
) -> None:
    """Attach masks whose image is not copied: it is linked, or there is none."""
    with staging(transaction, specimen, *masks.values(), purpose=purpose) as folder:
        put_masks(transaction, folder, specimen, masks, {})


def _open(path: Path, options: ImageOptions) -> Image:
    if options.link and image_format(path) != "ome_zarr":
        raise EmbryoDBError(
            f"{path} is not OME-Zarr, so it cannot be linked. Leave out --link to convert it."
        )
    if options.until_frame is not None and options.until_frame < 0:
        raise EmbryoDBError(
            f"{path}: frames count from 0, so --until-frame {options.until_frame} leaves none."
        )
    several = options.nuclei_channel not in (None, "0") or any(
        not gene.endswith("=0") for gene in options.genes
    )
    movie = options.frame_minutes is not None and not options.fixed
    hints = Hints(options.axes, options.series, fixed=options.fixed, movie=movie, channels=several)
    return sized(open_image(path, hints), options.voxel_size).calibrate(None, options.frame_minutes)
