"""What the user's options do to a lineage: its end, its micrometres and its minutes."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embryodb.commands.import_.sample import Sample
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts, Lineage
from embryodb.formats.tables.timing import has_event_frames
from embryodb.formats.tracks.incoming import scaled
from embryodb.formats.units import micrometres


def until(lineage: Lineage, last: int | None) -> Lineage:
    """The lineage without the frames after `last`."""
    if last is None or lineage.frames[-1] <= last:
        return lineage
    kept = np.flatnonzero(lineage.frame <= last)
    if not len(kept):
        raise EmbryoDBError(
            f"--until-frame {last} leaves no nucleus: the frames start at {lineage.frames[0]}."
        )
    index = np.full(len(lineage) + 1, -1)  # the last entry answers for -1
    index[kept] = np.arange(len(kept))

    def rows(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[kept]

    cells, extra, contacts = lineage.cells, lineage.extra_links, lineage.contacts
    if contacts:
        early = lineage.frame[contacts.rows[:, 0]] <= last
        contacts = Contacts(index[contacts.rows[early]], contacts.area[early])
    cut = build_lineage(
        frame=lineage.frame[kept],
        position=lineage.position[kept] if lineage.has_positions else None,
        parent=index[lineage.predecessor[kept]],
        ids=lineage.nucleus[kept],
        names=pa.array(cells.given_name, pa.string()).take(lineage.cell[kept]),
        new_cell=np.isin(kept, cells.first_row),
        dies=np.isin(kept, cells.last_row[cells.fate == "death"]),
        space=lineage.space,
        volume=rows(lineage.volume),
        label=rows(lineage.label),
        link_probability=rows(lineage.link_probability),
        features={name: values.take(kept) for name, values in lineage.features.items()},
        extra_links=None if extra is None else index[extra[lineage.frame[extra[:, 1]] <= last]],
        contacts=contacts,
        notes=lineage.notes + Counter({f"nuclei after frame {last} were left out": len(lineage) - len(kept)}),
    )
    shown, ids = lineage.frames <= last, lineage.source_id
    return replace(
        cut,
        frames=lineage.frames[shown],
        times=lineage.times[shown],
        time_calibrated=lineage.time_calibrated,
        source_id=None if ids is None else ids.take(lineage.rows_of(cut.nucleus)),
    )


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
            return replace(
                lineage, notes=lineage.notes + Counter({ignored: len(lineage) * bool(sample.units)})
            )
        return replace(lineage, space="unknown") if sample.units else lineage

    if math.isnan(size[0]) and not lineage.is_flat:
        raise EmbryoDBError("its positions have depth, so --voxel-size needs three sizes: Z,Y,X.")
    return scaled(lineage, size)


def in_minutes(lineage: Lineage, sample: Sample) -> Lineage:
    """Apply the time between frames, and count from fertilisation if the start is known, else from 0."""
    times, calibrated, notes = lineage.times - lineage.times[0], lineage.time_calibrated, lineage.notes.copy()
    if sample.frame_minutes:
        if has_event_frames(lineage):
            raise EmbryoDBError(
                "it has times of divisions, and no frames. Import it again with --frame-minutes."
            )
        stated, times = times, (lineage.frames - lineage.frames[0]) * sample.frame_minutes
        if calibrated:
            notes["frames take their time from --frame-minutes, not the file"] += (
                ~np.isclose(times, stated)
            ).sum()
    elif calibrated and lineage.times[0] and sample.start_time is None:
        first = f"{lineage.times[0]:g} min"
        notes[f"frames count time from the first, which the file puts at {first}; see --start-time"] += len(
            times
        )
    calibrated = calibrated or bool(sample.frame_minutes)
    if sample.start_time is not None and not calibrated and len(times) > 1:
        raise EmbryoDBError("its time counts frames, so --start-time needs --frame-minutes too.")
    dated = len(times) == 1 and (sample.start_time is not None or sample.stage is not None)
    return replace(
        lineage, times=times + (sample.start_time or 0.0), time_calibrated=calibrated or dated, notes=+notes
    )
