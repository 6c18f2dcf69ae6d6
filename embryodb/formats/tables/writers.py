"""Write a lineage as a table with a row for each nucleus: CSV, Parquet, or napari's tracks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from embryodb.core.lineage import Lineage
from embryodb.core.text import inert
from embryodb.formats.tracks import outgoing


def write_csv(lineage: Lineage, out: Path) -> None:
    table = _nuclei(lineage)
    columns = [one if outgoing.is_number(one) else inert(outgoing.as_text(one)) for one in table.columns]
    pyarrow.csv.write_csv(pa.table(columns, names=inert(pa.array(table.column_names)).to_pylist()), out)


def write_parquet(lineage: Lineage, out: Path) -> None:
    pyarrow.parquet.write_table(_nuclei(lineage), out, compression="zstd")


def write_napari(lineage: Lineage, out: Path) -> list[str]:
    """A track is a cell. `parent_track_id` is as ultrack writes it."""
    mother = lineage.cells.parent[lineage.cell]
    position = outgoing.coordinates(lineage)
    columns = {
        "track_id": lineage.cell + 1,
        "t": lineage.frame,
        **{axis: position[axis] for axis in "zyx"[lineage.is_flat :]},
        "parent_track_id": np.where(mother < 0, -1, mother + 1),
    }
    pyarrow.csv.write_csv(pa.table(columns), out, pyarrow.csv.WriteOptions(quoting_header="none"))
    return outgoing.lost_merges(lineage)


def _nuclei(lineage: Lineage) -> pa.Table:
    """The plain table of tracks that `import` reads, by frame so that parents come first."""
    ids = pa.array(lineage.nucleus) if lineage.source_id is None else lineage.source_id
    core = {
        "id": ids,
        "parent_id": ids.take(pa.array(lineage.predecessor, mask=lineage.predecessor < 0)),
        "frame": lineage.frame,
        **outgoing.coordinates(lineage),
        **outgoing.names(lineage),
        "unit": pa.repeat("um" if lineage.space == "stated" else "pixel", len(ids)),
        "time_min": lineage.time if lineage.time_calibrated else None,
        "cell": lineage.cell,
        "label": lineage.label,
        "link_probability": lineage.link_probability,
        "merged_parent_ids": _merged(lineage),
    }
    columns = {key: pa.array(values, from_pandas=True) for key, values in core.items() if values is not None}
    table = pa.table(outgoing.with_features(columns, lineage, tuple(core)))
    return table.take(np.argsort(lineage.frame, kind="stable"))


def _merged(lineage: Lineage) -> list[str | None] | None:
    """The ids of each row's further predecessors, between spaces."""
    if lineage.extra_links is None:
        return None
    others: list[str | None] = [None] * len(lineage)
    for earlier, later in lineage.extra_links.tolist():
        others[later] = f"{others[later] or ''} {lineage.source_ids[earlier]}".lstrip()
    return others
