"""From a file of tracks or points to a lineage with its genes, cut and calibrated as the user's options say."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from embryodb.commands.import_.sample import Sample
from embryodb.core.arrays import Floats
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.image import Image
from embryodb.core.indexing import links_of, noted, relink
from embryodb.core.lineage import Lineage
from embryodb.formats.registry import Embryo, Format, ReadOptions
from embryodb.formats.tables.layout import key, split_unit
from embryodb.formats.tables.timing import has_event_frames
from embryodb.formats.tracks.incoming import name_founders, scaled
from embryodb.formats.tracks.outgoing import is_number
from embryodb.formats.units import micrometres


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
        if lineage.space == "assumed" and not sample.units:
            lineage = replace(lineage, space="stated")
    lineage = in_micrometres(until(lineage, sample.until_frame), lengths)
    timing = replace(sample, frame_minutes=None) if has_event_frames(lineage) else sample
    lineage = in_minutes(lineage, timing)

    columns = {gene: _feature(lineage, gene, column) for gene, column in sample.genes.items()}
    if len({(gene.lower(), column) for gene, column in columns.items()}) < len(columns):
        raise EmbryoDBError(f"a gene is repeated in {listing(columns, 20)}. Give each once.")
    genes = {
        gene: np.asarray(lineage.features[name].cast(pa.float64(), False)) for gene, name in columns.items()
    }
    moved = {columns[gene] for gene, column in sample.genes.items() if not column}
    features = {name: values for name, values in lineage.features.items() if name not in moved}
    unmeasured = {f"nuclei have no value of {gene}": np.isnan(values).sum() for gene, values in genes.items()}
    lineage = noted(replace(lineage, features=features), unmeasured)
    if not embryo.alone:  # a stain may be of some embryos only
        genes = {gene: values for gene, values in genes.items() if not np.isnan(values).all()}
    applied = sample.three_sizes if lineage.has_positions else None
    contents = Contents(sample, lineage, genes, embryo.description or found.name, applied, embryo.columns)
    return _with_masks(contents) if found.reader == "tracks.ctc" else contents


def _with_masks(contents: Contents) -> Contents:
    """Add the masks of a Cell Tracking Challenge folder, calibrated as its nuclei were."""
    from embryodb.formats.tracks.ctc import open_masks
    from embryodb.store.images import frame_times, sized

    sample, lineage = contents.sample, contents.lineage
    if not (masks := open_masks(sample.file, lineage, sample.until_frame)):
        return contents
    if factor := scaling(masks.calibrated, sample):
        masks = sized(masks, (masks.spacing * np.nan_to_num(factor, nan=factor[-1])).tolist())
    times = frame_times(lineage.frames, lineage.times, masks.shape[0])
    masks = replace(masks, times=tuple(time - times[0] for time in times), timed=lineage.time_calibrated)
    return replace(contents, masks=masks, voxel_size=masks.spacing.tolist() if masks.calibrated else None)


def _feature(lineage: Lineage, gene: str, column: str | None) -> str:
    """The name of the feature that holds a gene's values."""
    wanted = column or gene
    numeric = [name for name, values in lineage.features.items() if is_number(values)]
    close = [name for name in numeric if key(wanted) in (key(name), key(split_unit(name)[0]))]
    if wanted in numeric or len(close) == 1:
        return wanted if wanted in numeric else close[0]
    raise EmbryoDBError(
        f"there is no column of numbers '{wanted}' for the gene {gene}. Give --gene {gene}=COLUMN with one "
        f"of these: {listing(close or numeric, 20) or 'it has none'}."
    )


def until(lineage: Lineage, last: int | None) -> Lineage:
    """The lineage without the frames after `last`."""
    if last is None or lineage.frames[-1] <= last:
        return lineage
    kept = np.flatnonzero(lineage.frame <= last)
    if not len(kept):
        raise EmbryoDBError(
            f"--until-frame {last} leaves no nucleus: the frames start at {lineage.frames[0]}."
        )
    links, shown = links_of(lineage, kept), lineage.frames <= last
    deaths = np.where(
        links.fate == "death", links.fate, np.array(None)
    )  # other fates depend on the last frame
    cut = relink(lineage, replace(links, new_cell=np.isin(kept, lineage.cells.first_row), fate=deaths), kept)
    cut = replace(cut, frames=lineage.frames[shown], times=lineage.times[shown])
    return noted(cut, {f"nuclei after frame {last} were left out": len(lineage) - len(kept)})


def scaling(stated: bool, sample: Sample) -> tuple[float, float, float] | None:
    """What lengths along Z, Y and X are multiplied by, given whether the file has `stated` a unit."""
    size, length = sample.voxel_size, micrometres(sample.units)
    if stated and not sample.rescale:
        if size and not all(math.isnan(side) or side == 1 for side in size):
            raise EmbryoDBError(
                "its positions are already in micrometres, and a voxel size would scale them twice. Leave "
                "out --voxel-size or, if the file is wrong and they are voxels, add --rescale."
            )
        return None
    return size or ((length, length, length) if length else None)


def in_micrometres(lineage: Lineage, sample: Sample) -> Lineage:
    """Apply a voxel size or a unit, unless the file has stated its own."""
    stated = lineage.space == "stated"
    if not lineage.has_positions:
        return lineage
    if not (size := scaling(stated, sample)):
        if stated and not sample.rescale:
            ignored = "nuclei keep the unit that the file states; --units applies only with --rescale"
            return noted(lineage, {ignored: len(lineage) * bool(sample.units)})
        return replace(lineage, space="unknown") if sample.units else lineage

    if math.isnan(size[0]) and not lineage.is_flat:
        raise EmbryoDBError("its positions have depth, so --voxel-size needs three sizes: Z,Y,X.")
    return scaled(lineage, size)


def in_minutes(lineage: Lineage, sample: Sample) -> Lineage:
    """Apply the time between frames, and count from fertilisation if the start is known, else from 0."""
    times, calibrated, notes = lineage.times - lineage.times[0], lineage.time_calibrated, dict[str, int]()
    if sample.frame_minutes:
        if has_event_frames(lineage):
            raise EmbryoDBError(
                "it has times of divisions, and no frames. Import it again with --frame-minutes."
            )
        stated, times = times, (lineage.frames - lineage.frames[0]) * sample.frame_minutes
        changed = ~np.isclose(times, stated) & calibrated
        notes["frames take their time from --frame-minutes, not the file"] = changed.sum()
    elif calibrated and (first := lineage.times[0]) and sample.start_time is None:
        note = f"frames count time from the first, which the file puts at {first:g} min; see --start-time"
        notes[note] = len(times)
    calibrated = calibrated or bool(sample.frame_minutes)
    if sample.start_time is not None and not calibrated and len(times) > 1:
        raise EmbryoDBError("its time counts frames, so --start-time needs --frame-minutes too.")
    dated = len(times) == 1 and (sample.start_time is not None or sample.stage is not None)
    times = times + (sample.start_time or 0.0)
    return noted(replace(lineage, times=times, time_calibrated=calibrated or dated), notes)
