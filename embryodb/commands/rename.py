"""The `rename` command."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from embryodb.atlas import AtlasLike, transaction
from embryodb.core.errors import EmbryoDBError
from embryodb.core.report import Message
from embryodb.spec import IMAGES, TABLES, Key
from embryodb.store.parquet import read_part
from embryodb.store.specimens import check_name

_NAMING = {"specimen", "target", "source", "matched_to", "specimens", "controls"}  # columns of results


def rename(atlas: AtlasLike, specimen: str, name: str) -> Message:
    """Give a specimen another name. Its results, curation and role go with it, and nothing is retired.

    Args:
        specimen: The specimen.
        name: Its new name.
    """
    with transaction(atlas, "rename", {"specimen": specimen, "name": name}) as run:
        snapshot = run.snapshot
        old, new = snapshot.require(specimen), check_name(snapshot.specimen(name))
        if new in snapshot.specimens:
            raise EmbryoDBError(f"The atlas has a specimen {new!r} already. Remove it, or give another name.")
        if any(new in (key.specimen, key.target) for key in snapshot.by_key if not _is_left_over(key, new)):
            raise EmbryoDBError(
                f"The atlas keeps curation or choices for an earlier {new!r}. Drop them with `embryodb remove` "
                "and --curation, or give another name."
            )
        # What is left of a removed specimen must not pass to this one.
        swapped: dict[str | None, str] = {old: new, new: old}

        def respelt(key: Key) -> Key:
            specimen, target = (swapped.get(name, name) for name in (key.specimen, key.target))
            return key._replace(specimen=specimen, target=target)

        moves = {}
        for key, part in snapshot.by_key.items():
            if key.table != IMAGES and (_naming_columns(key.table) or respelt(key) != key):
                rows = with_names(key.table, stored := read_part(snapshot, part), {old: new})
                if respelt(key) != key or not rows.equals(stored):
                    moves[key] = rows
        run.rekey(respelt, moves)
    return Message(f"Renamed {old} to {new}.")


def with_names(table: str, rows: pa.Table, names: Mapping[str, str]) -> pa.Table:
    """Rows of results, with other names for the specimens that they mention."""
    for column in _naming_columns(table):
        rows = rows.set_column(rows.column_names.index(column), column, _renamed(rows[column], names))
    return rows


def _renamed(values: pa.ChunkedArray, names: Mapping[str, str]) -> pa.Array:
    if pa.types.is_list(values.type):
        lists = values.combine_chunks()
        return pa.ListArray.from_arrays(lists.offsets, _renamed(lists.values, names), values.type)
    return pc.coalesce(pc.take(list(names.values()), pc.index_in(values, pa.array(list(names)))), values)


def _is_left_over(key: Key, name: str) -> bool:
    return key.specimen == name and key.table in ("anchors", "cell_anchors")


def _naming_columns(table: str) -> list[str]:
    """The columns of results that hold specimens' names, other than those of a part's key."""
    if table not in TABLES or TABLES[table].role != "derived":
        return []
    return [
        column.name
        for column in TABLES[table].columns
        if column.name in _NAMING - set(TABLES[table].split)
        and column.type.startswith("VARCHAR")
        and not column.values
    ]
