"""From a sample to a calibrated lineage with its genes, whether the file holds tracks, points or an image."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace

import numpy as np
import pyarrow as pa

from embryodb.commands.import_.calibration import in_micrometres, in_minutes, scaling, until
from embryodb.commands.import_.sample import Sample
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.image import Image
from embryodb.core.lineage import Floats, Lineage
from embryodb.formats.registry import Embryo, Format, ReadOptions
from embryodb.formats.tables.layout import key, split_unit
from embryodb.formats.tables.timing import has_event_frames
from embryodb.formats.tracks.incoming import name_founders
from embryodb.store.transaction import Transaction


@dataclass(frozen=True)
class Contents:
    sample: Sample  # with the specimen's name
    lineage: Lineage
    genes: dict[str, Floats]  # by row of the lineage
    description: str  # the format, or an image's shape
    voxel_size: list[float] | None
    columns: Mapping[str, object] = field(default_factory=dict)  # what the file says of the specimen
    masks: Image | None = None  # that came with tracks, and are yet to be stored


def read_embryos(sample: Sample, found: Format) -> Iterator[tuple[Sample, Embryo]]:
    """Each specimen in a file, or the one that `series` picks, with a sample that bears its name."""
    options = ReadOptions(
        fixed=sample.fixed,
        genes=tuple(gene for gene, column in sample.genes.items() if not column),
        columns=tuple(filter(None, sample.genes.values())),
        links=sample.links,
        until_frame=sample.until_frame,
        split_by=sample.split_by,
        timing=sample.timing,
        frame_minutes=sample.frame_minutes,
    )
    for number, embryo in enumerate(found.read(sample.file, options)):
        if sample.series in (None, number):
            yield replace(sample, name=_name(sample, embryo), series=None if embryo.alone else number), embryo
        if sample.series == number:
            return
    if sample.series is not None:
        raise EmbryoDBError(f"--series counts its specimens from 0 to {number}, not {sample.series}.")


def _name(sample: Sample, embryo: Embryo) -> str:
    """What the file calls a specimen: after `--name`, or after the file's name if that is a bare number."""
    if embryo.name is None or (sample.name is not None and (embryo.alone or sample.series is not None)):
        return sample.specimen
    prefixed = sample.name is not None or embryo.name.replace("_", "").isdigit()
    return f"{sample.specimen}_{embryo.name}" if prefixed else embryo.name


def calibrated(sample: Sample, embryo: Embryo, found: Format) -> Contents:
    """Apply a sample's options to what was read."""
    lineage, size = embryo.lineage, sample.voxel_size
    if not len(lineage):
        raise EmbryoDBError("it holds no nuclei. Check that it was saved whole.")
    if sample.founders:
        lineage = name_founders(lineage, sample.founders)
    lengths = sample
    if size and embryo.voxel_size and (lineage.space != "stated" or sample.rescale):  # in place of the file's
        lengths = replace(sample, voxel_size=tuple(np.divide(size, embryo.voxel_size)))
    elif embryo.voxel_size:
        sample = replace(sample, voxel_size=embryo.voxel_size)
        lineage = (
            replace(lineage, space="stated") if lineage.space == "assumed" and not sample.units else lineage
        )
    lineage = in_micrometres(until(lineage, sample.until_frame), lengths)
    lineage = in_minutes(
        lineage, replace(sample, frame_minutes=None) if has_event_frames(lineage) else sample
    )

    columns = {gene: _feature(lineage, gene, column) for gene, column in sample.genes.items()}
    if len({(gene.lower(), column) for gene, column in columns.items()}) < len(columns):
        raise EmbryoDBError(f"a gene is repeated in {listing(columns, 20)}. Give each once.")
    genes = {
        gene: lineage.features[name].cast(pa.float64(), safe=False).to_numpy(False)
        for gene, name in columns.items()
    }
    moved = {columns[gene] for gene, column in sample.genes.items() if not column}
    features = {name: values for name, values in lineage.features.items() if name not in moved}
    unmeasured = Counter({f"nuclei have no value of {gene}": np.isnan(v).sum() for gene, v in genes.items()})
    lineage = replace(lineage, features=features, notes=lineage.notes + unmeasured)
    if not embryo.alone:  # a stain may be of some embryos only
        genes = {gene: values for gene, values in genes.items() if not np.isnan(values).all()}
    applied = _three_sizes(sample) if lineage.has_positions else None
    contents = Contents(sample, lineage, genes, embryo.description or found.name, applied, embryo.columns)
    return _with_masks(contents, sample) if found.reader == "tracks.ctc" else contents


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

    shared = {one.name: getattr(sample, one.name) for one in fields(ImageOptions) if one.name != "genes"}
    options = replace(ImageOptions(**shared), genes=sample.gene, voxel_size=_three_sizes(sample))
    image = import_image(transaction, sample.specimen, sample.file, options)
    lineage = in_minutes(image.lineage, replace(sample, frame_minutes=None))
    return Contents(sample, lineage, image.genes, image.summary, image.voxel_size)
