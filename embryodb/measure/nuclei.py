"""Turn a movie's masks into nuclei, with their shapes, intensities, cells and genes, a block at a time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Floats, Ints, frame_ids
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts, Lineage
from embryodb.measure.cells import are_packed, grown_means, measure_cells
from embryodb.measure.channels import ENRICHMENT
from embryodb.measure.regions import Regions, measure_frames

Region = Literal["nucleus", "cell", "grown"]

OVER = {"nucleus": "each nucleus", "cell": "each cell", "grown": "each nucleus grown towards its neighbours"}


@dataclass(frozen=True)
class Measured:
    lineage: Lineage  # without tracks, in the order of frame and label
    genes: dict[str, Floats]  # mean intensities, by row


def measure_movie(
    image: Image,
    nuclei: Image | None,
    cells: Image | None = None,
    genes: Mapping[str, int] | None = None,
    region: Region | None = None,
    tracks: Lineage | None = None,
    found: list[Regions] | None = None,
) -> Measured:
    """Measure every labelled object.

    Args:
        image: The intensities and the calibration.
        nuclei: Labels on the image's grid. If they are packed like cells, they serve as cells too.
        cells: Labels of whole cells. Given alone, each stands for its nucleus.
        genes: The channel of each gene.
        region: What genes are averaged over. By default the cell if there are cells, and otherwise the
            nucleus or the grown nucleus, whichever tells nuclei further apart.
        tracks: The same objects with their links.
        found: Each frame's objects, if they have been measured.
    """
    masks = nuclei or cells
    if masks is None:
        return Measured(_lineage(image, [], {}), {})
    found = found or measure_frames(image, masks, range(image.shape[0]), range(image.shape[1]))
    notes = sum((one.notes for one in (nuclei, cells) if one), Counter[str]())
    notes["sets of masks are empty"] = int(not any(map(len, found)))
    if cells is None and are_packed(masks, found):
        cells = masks
        notes["masks touch on all sides, and were also taken as cells"] = sum(map(len, found))
    if cells is None and region == "cell":
        raise EmbryoDBError("--gene-region cell needs masks of cells. Give them with --cell-labels.")

    means = np.concatenate([one.mean for one in found])
    axes = np.concatenate([one.axes(3 - image.flat) for one in found]).T
    columns = dict(zip(("axis_major", *["axis_middle"] * (not image.flat), "axis_minor"), axes, strict=True))
    distinct = len({name.lower() for name in image.channels}) == len(image.channels)
    columns |= {
        f"intensity_{name if distinct else at}": means[:, at] for at, name in enumerate(image.channels)
    }
    channels = list((genes or {}).values())
    values, regions, contacts, around = means[:, channels], ["nucleus"] * len(channels), None, None
    if cells is not None:
        whole = measure_cells(image, masks, cells, found)
        notes += whole.notes
        columns |= {"cell_label": pa.array(whole.label, mask=whole.label == 0), "cell_volume": whole.volume}
        contacts, around = whole.contacts, None if cells is masks else whole.mean[:, channels]
        if region in (None, "cell"):
            values, regions = whole.mean[:, channels], ["cell"] * len(channels)
    if channels and len(means) and (region == "grown" or (region is None and cells is None)):
        around, wider = grown_means(image, masks, found, channels, choose=region is None)
        values, regions = np.where(wider, around, values), np.where(wider, "grown", "nucleus").tolist()
    if around is not None:
        ratios = means[:, channels] / np.where(around > 0, around, np.nan)
        columns |= {ENRICHMENT + gene: ratio for gene, ratio in zip(genes or {}, ratios.T, strict=True)}
    for gene, used in zip(genes or {}, regions, strict=True):
        notes[f"values of {gene} are means over {OVER[used]}"] = len(means)
    lineage = replace(_lineage(image, found, columns, contacts, tracks), notes=+notes)
    values = values[lineage.nucleus] if len(found) > 1 else values
    return Measured(lineage, dict(zip(genes or {}, values.T, strict=True)) if len(means) else {})


def _lineage(
    image: Image,
    found: list[Regions],
    columns: Mapping[str, Floats | pa.Array],
    contacts: Contacts | None = None,
    tracks: Lineage | None = None,
) -> Lineage:
    frame = np.repeat(np.arange(len(found)), [len(one) for one in found])
    label = np.concatenate([np.zeros(0, np.int64), *(one.label for one in found)])
    lineage = build_lineage(
        frame=frame,
        position=np.concatenate([np.zeros((0, 3)), *(one.position for one in found)]),
        parent=None if tracks is None else _parents(tracks, label),
        ids=frame_ids(frame, label) if len(found) > 1 else label,
        frame_times=dict(enumerate(image.times)),
        space="stated" if image.calibrated else "unknown",
        volume=np.concatenate([np.zeros(0), *(one.volume for one in found)]),
        label=label,
        features=columns,
        contacts=contacts,
    )
    return replace(lineage, time_calibrated=image.timed)


def _parents(tracks: Lineage, label: Ints) -> Ints:
    """Each object's predecessor, both in the order of frame and label."""
    order = np.lexsort((np.asarray(tracks.label), tracks.frame))
    if not np.array_equal(np.asarray(tracks.label)[order], label):
        raise EmbryoDBError(
            "The table of tracks does not fit the image's frames. Move it away from the masks."
        )
    return np.append(np.argsort(order), -1)[tracks.predecessor[order]]
