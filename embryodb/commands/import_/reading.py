"""From a sample to a calibrated lineage with its genes, whether the file holds tracks, points or an image."""

from collections import Counter
from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from embryodb.commands.import_.calibration import in_micrometres, in_minutes, scaling, until
from embryodb.commands.import_.sample import Sample
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.image import Image
from embryodb.core.lineage import Floats, Lineage
from embryodb.formats.registry import Format, ReadOptions
from embryodb.formats.tables.headers import key, split_unit
from embryodb.formats.tracks.names import name_founders
from embryodb.store.transaction import Transaction


@dataclass(frozen=True)
class Contents:
    lineage: Lineage
    genes: dict[str, Floats]  # by row of the lineage
    description: str  # the format, or an image's shape
    voxel_size: list[float] | None
    masks: Image | None = None  # that came with tracks, and are yet to be stored


def read_tracks(sample: Sample, found: Format) -> Contents:
    options = ReadOptions(
        fixed=sample.fixed,
        genes=tuple(gene for gene, column in sample.genes.items() if not column),
        columns=tuple(filter(None, sample.genes.values())),
        links=sample.links,
        until_frame=sample.until_frame,
    )
    lineage = found.read(sample.file, options)
    if not len(lineage):
        raise EmbryoDBError("it holds no nuclei. Check that it was saved whole.")
    if sample.founders:
        lineage = name_founders(lineage, sample.founders)
    lineage = in_minutes(in_micrometres(until(lineage, sample.until_frame), sample), sample)

    columns = {gene: _feature(lineage, gene, column) for gene, column in sample.genes.items()}
    genes = {
        gene: lineage.features[name].cast(pa.float64(), safe=False).to_numpy(False)
        for gene, name in columns.items()
    }
    moved = {columns[gene] for gene in options.genes}
    features = {name: values for name, values in lineage.features.items() if name not in moved}
    unmeasured = Counter({f"nuclei have no value of {gene}": np.isnan(v).sum() for gene, v in genes.items()})
    lineage = replace(lineage, features=features, notes=lineage.notes + unmeasured)
    contents = Contents(lineage, genes, found.name, _three_sizes(sample))
    return _with_masks(contents, sample) if found.module == "tracks.ctc" else contents


def _with_masks(contents: Contents, sample: Sample) -> Contents:
    """Add the masks of a Cell Tracking Challenge folder, calibrated as its nuclei were."""
    from embryodb.formats.tracks.ctc import open_masks
    from embryodb.store.images import frame_times, sized

    lineage = contents.lineage
    if not (masks := open_masks(sample.file, lineage, sample.until_frame)):
        return contents
    if factor := scaling(masks.calibrated, sample):
        masks = sized(masks, (masks.spacing * np.nan_to_num(factor, nan=factor[-1])).tolist())
    times = frame_times(lineage.frames, lineage.times, masks.shape[0])
    masks = replace(masks, times=tuple(time - times[0] for time in times), timed=lineage.time_calibrated)
    return replace(contents, masks=masks, voxel_size=masks.spacing.tolist() if masks.calibrated else None)


def _three_sizes(sample: Sample) -> list[float] | None:
    """The voxel size, where flat data without a depth has that of x."""
    size = sample.voxel_size
    return size and np.nan_to_num(size, nan=size[-1]).tolist()


def _feature(lineage: Lineage, gene: str, column: str | None) -> str:
    """The name of the feature that holds a gene's values."""
    wanted = column or gene
    numeric = [
        name
        for name, values in lineage.features.items()
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or values.type == pa.bool_()
    ]
    close = [name for name in numeric if key(wanted) in (key(name), key(split_unit(name)[0]))]
    if wanted in numeric or len(close) == 1:
        return wanted if wanted in numeric else close[0]
    raise EmbryoDBError(
        f"there is no column of numbers '{wanted}' for the gene {gene}. Give --gene {gene}=COLUMN with one "
        f"of these: {listing(close or numeric, 20) or 'it has none'}."
    )


def read_image(sample: Sample, transaction: Transaction) -> Contents:
    """Stage an image and its masks in the transaction."""
    from embryodb.commands.import_.images import ImageOptions, import_image

    shared = {
        field.name: getattr(sample, field.name) for field in fields(ImageOptions) if field.name != "genes"
    }
    options = replace(ImageOptions(**shared), genes=sample.gene, voxel_size=_three_sizes(sample))
    image = import_image(transaction, sample.specimen, sample.file, options)
    lineage = in_minutes(image.lineage, replace(sample, frame_minutes=None))
    return Contents(lineage, image.genes, image.summary, image.voxel_size)
