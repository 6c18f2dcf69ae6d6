"""TrackMate's and Mastodon's CSV exports: a table of spots, with a table of links beside it."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.errors import EmbryoDBError
from embryodb.formats import table_columns as columns
from embryodb.formats.links import Links, resolve_links
from embryodb.formats.registry import ReadOptions, links_beside
from embryodb.formats.table import Table, read_table
from embryodb.formats.table_links import link_by_track, look_up
from embryodb.lineage import Lineage, build_lineage
from embryodb.lineage.model import Floats, Ints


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
    scale, space = columns.scale_of(axes, None, "unknown")
    frame, position = frames.integers(), columns.positions(axes, scale)
    times = columns.frame_times(time, frame, time.unit) if time else None
    features = table.rest(ids, frames, label, *axes, time if times else None)

    parent, extra = None, None
    if beside := options.links or links_beside(path):
        links, of_links = _links(_read(beside), stored, table, frame, position)
        parent, extra = links.parent, links.extra
        features |= of_links
        notes += links.notes
    else:
        notes["table of links was not found beside the spots, so no division is known; give --links"] += 1
        parent = link_by_track(tracks, None, frame, notes) if tracks else None
    return build_lineage(
        frame=frame,
        position=position,
        parent=parent,
        ids=ids.filled().ids(),
        names=label and columns.real_names(label.text(), r"(ID)?\d+(\.0)?|unknown", Counter()),
        frame_times=times,
        space=space,
        features=features,
        extra_links=extra,
        notes=notes,
        place=table.place,
    )


def _read(path: Path) -> Table:
    table = read_table(path, ["LABEL", "ID", "POSITION_X", "TRACK_ID", "SPOT_SOURCE_ID", "SPOT_TARGET_ID"])
    mastodon = any(re.match("(?i)spot position|link target ids", header) for header in table.headers)
    return columns.fold_headers(table, subheaders=mastodon)


def _links(
    table: Table, stored: Table, spots: Table, frame: Ints, position: Floats
) -> tuple[Links, dict[str, pa.Array]]:
    """The links between the spots that were kept, and the features of the link that leads to each spot."""
    ends = [table.need(f"SPOT_{end}_ID", f"Link target IDs {end} spot id") for end in ("SOURCE", "TARGET")]
    pairs = np.column_stack([look_up(end.ids(), spots.need("ID").ids()) for end in ends])
    kept = np.flatnonzero((pairs >= 0).all(axis=1))
    for end in ends if len(kept) < len(pairs) else ():
        if (absent := look_up(end.ids(), stored.need("ID").ids()) < 0).any():
            end.refuse(int(absent.argmax()), f"is no spot of {spots.path.name}", "Export both tables again.")
    links = resolve_links(frame, position, pairs[kept])
    links.notes["links of hidden spots were left out"] += len(pairs) - len(kept)
    rows = pc.take(kept, pa.array(links.link, mask=links.link < 0))
    rest = table.rest(*ends, table.find("LABEL"), table.find("ID"), table.find("TRACK_ID"))
    return links, {f"link: {name}": values.take(rows) for name, values in rest.items()}
