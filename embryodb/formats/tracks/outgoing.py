"""What the lineage writers share: links with merges put back, ids, tracks, sizes and columns."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core import neighbours
from embryodb.core.arrays import Floats, Ints
from embryodb.core.forest import child_counts
from embryodb.core.geometry import radius_of
from embryodb.core.graphs import components
from embryodb.core.lineage import Lineage
from embryodb.core.text import counted


def all_links(lineage: Lineage) -> tuple[Ints, Floats | None]:
    """Every link as (earlier row, later row), those of merges last, and its probability if any is known."""
    later = np.flatnonzero(lineage.predecessor >= 0)
    extra = np.empty((0, 2), np.int64) if lineage.extra_links is None else lineage.extra_links
    links = np.concatenate([np.column_stack([lineage.predecessor[later], later]), extra])
    if lineage.link_probability is None:
        return links, None
    return links, np.append(lineage.link_probability[later], np.full(len(extra), np.nan))


def tracklets(count: int, links: Ints) -> Ints:
    """A number from 0 for each longest chain of rows without a division or a merge."""
    leaving, entering = (np.bincount(end, minlength=count)[end] for end in links.T)
    return components(count, *links[(leaving == 1) & (entering == 1)].T)


def node_ids(lineage: Lineage, limit: int) -> Ints:
    """The lasting ids of nuclei if they are from 0 to below a format's limit, and else their ranks."""
    ids = lineage.nucleus
    return ids if ids.min() >= 0 and ids.max() < limit else np.argsort(np.argsort(ids))


def coordinates(lineage: Lineage) -> dict[str, pa.Array]:
    """x, y and z. Those that were stored in single precision stay so, and print without false digits."""
    single = lineage.position.astype(np.float32)
    position = single if np.array_equal(single, lineage.position) else lineage.position
    return {axis: pa.array(values, from_pandas=True) for axis, values in zip("xyz", position.T, strict=True)}


def names(lineage: Lineage) -> dict[str, pa.Array]:
    """The columns `name` and, where names were guessed, `matched_name`, which no import takes as given."""
    cells = lineage.cells
    found = {"name": pa.array(cells.given_name, pa.string())}
    if (guessed := cells.name != cells.given_name).any():
        found["matched_name"] = pa.array(cells.name, pa.string(), mask=~guessed)
    return {key: values.take(lineage.cell) for key, values in found.items()}


def labels(lineage: Lineage) -> list[str | None]:
    """Each cell's name, for a format with one label: a guessed name says so, and is a placeholder on import."""
    cells = lineage.cells
    return [
        given or (name and f"{name} (matched)")
        for given, name in zip(cells.given_name, cells.name, strict=True)
    ]


def spacing(lineage: Lineage) -> float:
    """The usual distance between neighbours in the fullest frame, or 10 if no two nuclei differ."""
    frames, counts = np.unique(lineage.frame, return_counts=True)
    points = np.unique(lineage.position[lineage.rows_at(frames[counts.argmax()])], axis=0)
    return float(np.nan_to_num(neighbours.spacing(points), nan=10))


def radii(lineage: Lineage) -> Floats:
    """Each nucleus's own radius, else that of its volume, else a third of the usual spacing."""
    radius = np.full(len(lineage), np.nan)
    if lineage.volume is not None:
        radius = radius_of(lineage.volume.clip(0), lineage.is_flat)
    for key, values in lineage.features.items():
        if key.lower() == "radius" and is_number(values):
            radius = np.asarray(values, float)
    known = np.isfinite(radius) & (radius > 0)
    return radius if known.all() else np.where(known, radius, spacing(lineage) / 3)


def is_number(values: pa.Array) -> bool:
    return pa.types.is_floating(values.type) or pa.types.is_integer(values.type) or values.type == pa.bool_()


def as_text(values: pa.Array) -> pa.Array:
    """Any column as text, with spaces between the entries of a list."""
    if pa.types.is_list(values.type):
        return pc.binary_join(values.cast(pa.list_(pa.string())), " ")
    return values.cast(pa.string())


def with_features(
    core: dict[str, pa.Array], lineage: Lineage, taken: tuple[str, ...] = ()
) -> dict[str, pa.Array]:
    """A format's own columns, then volumes, what links alone do not say of cells, and the features.

    A feature whose name is in use, or is in `taken`, gets `source_` before it.
    """
    cells, columns = lineage.cells, dict(core)
    if lineage.volume is not None:
        columns["volume"] = pa.array(lineage.volume, from_pandas=True)
    marked = {
        "new_cell": cells.first_row[(cells.parent >= 0) & (child_counts(cells.parent)[cells.parent] == 1)],
        "dies": cells.last_row[cells.fate == "death"],
    }
    for key, rows in marked.items():
        if len(rows):
            columns[key] = pa.array(np.isin(np.arange(len(lineage)), rows))
    used = {key.lower() for key in (*columns, *marked, *taken)}
    for key, values in lineage.features.items():
        while key.lower() in used:
            key = f"source_{key}"
        used.add(key.lower())
        columns[key] = values
    return columns


def plain_keys(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """The columns under distinct keys that are safe as XML attributes and as names of folders."""
    renamed: dict[str, pa.Array] = {}
    for name, values in columns.items():
        key = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)
        key = re.sub(r"^(?![A-Za-z])|^(?=xml)", "f_", key[:200], flags=re.IGNORECASE)
        while key.lower() in map(str.lower, renamed):
            key += "_"
        renamed[key] = values
    return renamed


def lost_merges(lineage: Lineage) -> list[str]:
    count = 0 if lineage.extra_links is None else len(lineage.extra_links)
    return [f"{counted(count, 'link')} of merges"] if count else []
