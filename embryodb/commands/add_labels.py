"""Give masks to an image that is already in an atlas."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.values import store_values
from embryodb.core.errors import EmbryoDBError
from embryodb.core.options import several
from embryodb.core.report import Report
from embryodb.formats.images.masks import open_masks, tracks_beside
from embryodb.measure.channels import assign_channels
from embryodb.measure.nuclei import Region, measure_movie
from embryodb.store.images import attributes_of, image_key, put_masks, staging, stored_image, stored_levels
from embryodb.store.specimens import write_lineage


@dataclass(frozen=True)
class Labelled(Report):
    specimen: str
    nuclei: int
    genes: list[str]
    notes: list[str]

    def __str__(self) -> str:
        genes = f", with {', '.join(self.genes)}" * bool(self.genes)
        return "\n  ".join([f"{self.specimen}: {self.nuclei:,} nuclei{genes}", *self.notes])


def add_labels(
    atlas: AtlasLike,
    specimen: str,
    labels: Path | None = None,
    *,
    cell_labels: Path | None = None,
    gene: str | Sequence[str] = (),
    gene_region: Region | None = None,
    replace: bool = False,
) -> Labelled:
    """Give masks to an image that was imported earlier, and measure its nuclei and genes.

    Masks and genes that the specimen has are kept, unless new ones take their place.

    Args:
        specimen: One that has an image.
        labels: A label image of the nuclei, or a folder of them.
        cell_labels: A label image of whole cells, for their volumes and contacts.
        gene: A gene to measure, as G=CHANNEL.
        gene_region: What a gene's channel is averaged over; see `import`.
        replace: Replace the nuclei that the specimen has, and so retire what rests on them.
    """
    given, gene = {"nuclei": labels, "cells": cell_labels}, several(gene)
    if not any(given.values()):
        raise EmbryoDBError("Give a label image of nuclei, or one of cells with --cell-labels.")
    files = {"labels": labels, "cell_labels": cell_labels}
    parameters = {"specimen": specimen, **files, "gene": gene, "gene_region": gene_region}
    with transaction(atlas, "add-labels", parameters) as changes:
        snapshot = changes.snapshot
        image, said = stored_image(snapshot, specimen), attributes_of(snapshot, specimen)
        if not replace and snapshot.row_count("nuclei", specimen) > 0:
            raise EmbryoDBError(f"{specimen} has nuclei already. Give --replace to replace them.")
        _, asked = assign_channels(image.channels, str(said["nuclei_channel"]), gene)
        genes = {changes.gene(name): channel for name, channel in (*said["genes"].items(), *asked.items())}
        region = gene_region or said["gene_region"]
        new = {name: open_masks(Path(file), image) for name, file in given.items() if file}
        masks = {name: level for name in given for level in stored_levels(snapshot, specimen, name)[:1]} | new
        tracks = tracks_beside(labels if "nuclei" in masks else cell_labels, image)
        measured = measure_movie(image, masks.get("nuclei"), masks.get("cells"), genes, region, tracks)
        with staging(changes, specimen, *new.values(), purpose=repr(list(new))) as folder:
            put_masks(changes, folder, specimen, new, {"genes": genes, "gene_region": region})
        changes.guard([image_key(specimen)])
        changes.drop("expression_values", specimen)
        write_lineage(changes, specimen, measured.lineage)
        for name, values in measured.genes.items():
            store_values(changes, specimen, measured.lineage, name, values)
    notes = [f"{count:,} {note}" for note, count in measured.lineage.notes.items()]
    return Labelled(specimen, len(measured.lineage), list(measured.genes), notes)
