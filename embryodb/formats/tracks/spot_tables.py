"""TrackMate's and Mastodon's CSV exports: a table of spots, with a table of links beside it."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Ints, Lineage
from embryodb.formats.registry import ReadOptions, links_beside
from embryodb.formats.tables import columns
from embryodb.formats.tables.columns import link_by_track, look_up
from embryodb.formats.tables.layout import NUMBER
from embryodb.formats.tables.table import Table, read_table
from embryodb.formats.tracks.links import linked_lineage
from embryodb.formats.units import is_unit, minutes


def read(path: Path, options: ReadOptions) -> Lineage:
    stored = _read(path)
    if not stored.find("POSITION_X", "Spot position X"):
        raise EmbryoDBError(f"{path}: this table has no spots. Import the table of spots that goes with it.")
    visibility = stored.find("VISIBILITY")
    hidden = pa.array(visibility.numbers(optional=True) == 0 if visibility else [], pa.bool_())
    table = columns.nuclei_rows(stored.without(hidden))
    notes = Counter({"spots were left out: a filter hides them": hidden.true_count})

    ids, frames = table.need("ID"), table.need("FRAME", "Spot frame")
    label, time, tracks = table.find("LABEL"), table.find("POSITION_T"), table.find("TRACK_ID")
    axes = [table.need(f"POSITION_{axis}", f"Spot position {axis}") for axis in "XYZ"]
    frame, radius = frames.integers(), table.find("RADIUS", "Spot radius")
    timed = time if time and minutes(time.unit) else None
    features = table.rest(ids, frames, label, radius, timed, *axes) | columns.measurements(table, options)
    if radius:
        features["radius"] = pa.array(radius.numbers(optional=True))

    if beside := options.links or links_beside(path):
        pairs, link_features = _links(_read(beside), stored, table, notes)
    else:
        notes["table of links was not found beside the spots, so no division is known; give --links"] += 1
        parent = link_by_track(tracks, None, frame, notes) if tracks else np.full(len(table), -1)
        pairs, link_features = np.column_stack([parent, np.arange(len(table))])[parent >= 0], {}
    return linked_lineage(
        frame,
        np.column_stack([axis.numbers() for axis in axes]),
        pairs,
        space_unit=axes[0].unit,
        time=timed.numbers() if timed else None,
        time_unit=timed.unit if timed else None,
        names=label and label.text(),
        features=features,
        link_features=link_features,
        notes=notes,
        ids=ids.filled().ids(),
        place=table.place,
    )


def _read(path: Path) -> Table:
    """Under the header are up to three more: Mastodon's name components, TrackMate's repeat it, and units."""
    table = read_table(path, ["LABEL", "ID", "POSITION_X", "TRACK_ID", "SPOT_SOURCE_ID", "SPOT_TARGET_ID"])
    mastodon = any(re.match("(?i)spot position|link target ids", header) for header in table.headers)
    for _ in range(min(3, len(table))):
        words = [str(cells[0]) if cells[0].is_valid else "" for cells in table.cells]
        if any(map(NUMBER.fullmatch, words)):
            break
        if any(map(is_unit, words[1:])) and not any(word in ("X", "Y") for word in words):
            table = table.under([word and f"({word.strip('()[]')})" for word in words])
        else:
            table = table.under([word * mastodon for word in words])
    return table


def _links(
    table: Table, stored: Table, spots: Table, notes: Counter[str]
) -> tuple[Ints, dict[str, pa.Array]]:
    """The links between the spots that were kept, as pairs of rows, and their features."""
    ends = [table.need(f"SPOT_{end}_ID", f"Link target IDs {end} spot id") for end in ("SOURCE", "TARGET")]
    pairs = np.column_stack([look_up(end.ids(), spots.need("ID").ids()) for end in ends])
    kept = np.flatnonzero((pairs >= 0).all(axis=1))
    for end in ends if len(kept) < len(pairs) else ():
        if (absent := look_up(end.ids(), stored.need("ID").ids()) < 0).any():
            end.refuse(int(absent.argmax()), f"is no spot of {spots.path.name}", "Export both tables again.")
    notes["links of hidden spots were left out"] += len(pairs) - len(kept)
    features = table.rest(*ends, table.find("LABEL"), table.find("ID"), table.find("TRACK_ID"))
    return pairs[kept], {name: values.take(kept) for name, values in features.items()}
