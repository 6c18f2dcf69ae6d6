"""One query of the page's SQL box, in a process of its own: `python -m embryodb.viewer.sandbox ATLAS COMMIT`.

It reads the query from standard input and writes JSON. DuckDB's own caps would not do: its memory limit leaves
out strings and lists, and an interrupt waits for the function that is running.
"""

import json
import sys
from contextlib import suppress
from typing import Any

import duckdb

from embryodb.core.errors import EmbryoDBError
from embryodb.query.catalog import Catalog
from embryodb.query.session import Session, user_errors
from embryodb.store.snapshot import Snapshot, literal_path, open_snapshot

MEMORY = 2 * 10**9  # bytes
MOST_ROWS = 2_000_000
SHOWN_ROWS, SHOWN_LETTERS = 50, 200
KEYS = ("specimen", "nucleus", "cell", "name", "frame")
NUMBERED = ("nucleus", "cell")  # the keys that mean another thing in each specimen
HARMLESS = {"range", "generate_series", "unnest"}  # other table functions may write, as `enable_logging` does
READING = {"SELECT_NODE", "SET_OPERATION_NODE", "CTE_NODE", "RECURSIVE_CTE_NODE"}
NUMBERS = ("int", "integer", "float", "double", "decimal")


def locked_session(snapshot: Snapshot) -> Session:
    """A session that can open the snapshot's tables and no other file."""
    session = Session(snapshot)
    paths = {part["path"] for parts in snapshot.manifest["tables"].values() for part in parts}
    roots = {snapshot.root, literal_path(snapshot.root)}
    for setting, value in {
        "threads": 2,
        "memory_limit": f"{MEMORY // 2}B",
        "temp_directory": "",
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "enable_progress_bar": False,
        "allowed_paths": [f"{root}/{path}" for root in roots for path in paths],
        "enable_external_access": False,
        "lock_configuration": True,
    }.items():
        session.connection.execute(f"SET {setting} = {duckdb.ConstantExpression(value)}")
    return session


def check(connection: duckdb.DuckDBPyConnection, query: str, macros: list[str]) -> dict[str, Any]:
    """Parse one SELECT that only reads, and refuse all else. A SELECT can hold an INSERT, so every node counts."""

    def check_node(node: dict[str, Any]) -> dict[str, Any]:
        kind = str(node.get("type"))
        if kind.endswith("_NODE") and kind not in READING:
            raise EmbryoDBError("The box only reads. Give exactly one SELECT.")
        if kind == "TABLE_FUNCTION" and (name := node["function"]["function_name"].lower()) not in allowed:
            raise EmbryoDBError(f"{name} is not one of the atlas's macros, and the box runs no others.")
        return node

    allowed = {*HARMLESS, *macros}
    [(text,)] = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    parsed = json.loads(text, object_hook=check_node)
    if parsed.get("error_type") == "parser":
        raise EmbryoDBError(parsed["error_message"])
    if len(parsed.get("statements", ())) != 1:
        raise EmbryoDBError("Give exactly one SELECT.")
    return parsed


def with_specimen(
    session: Session, query: str, parsed: dict[str, Any], specimens: list[str]
) -> duckdb.DuckDBPyRelation:
    """A query's result, with the `specimen` of its cell or nucleus numbers added if it lacks one and that is certain.

    It is if the atlas has one specimen, if the numbers' table has that column, or if they come straight from a
    macro of one specimen.
    """
    result, select = session.relation(query), parsed["statements"][0]["node"]
    columns = {name.lower() for name in result.columns}
    if "specimen" in columns or not (key := next((key for key in NUMBERED if key in columns), None)):
        return result
    plain = [
        one
        for one in select.get("select_list", ())
        if one["class"] == "STAR" or (one["class"] == "COLUMN_REF" and one["column_names"][-1].lower() == key)
    ]
    grouped = (
        select.get("aggregate_handling") == "FORCE_AGGREGATES"
    )  # GROUP BY ALL, which a column would change
    if plain and not grouped and (number := plain[0])["class"] == "COLUMN_REF":
        select["select_list"].append(
            number | {"alias": "", "column_names": [*number["column_names"][:-1], "specimen"]}
        )
        [(text,)] = session.connection.execute(
            "SELECT json_deserialize_sql(?::JSON)", [json.dumps(parsed)]
        ).fetchall()
        with suppress(EmbryoDBError):
            return session.relation(text)
    source = select.get("from_table", {})
    if plain and source.get("type") == "TABLE_FUNCTION" and (arguments := source["function"]["arguments"]):
        first = arguments[0]["expression"].get("literal", {}).get("text")
        specimens = [first] if first in specimens else specimens
    return _of(result, specimens[0]) if len(specimens) == 1 else result


def _of(result: duckdb.DuckDBPyRelation, specimen: str) -> duckdb.DuckDBPyRelation:
    return result.select(duckdb.StarExpression(), duckdb.ConstantExpression(specimen).alias("specimen"))


def run(snapshot: Snapshot, query: str) -> dict[str, Any]:
    """The first rows as text, and in full the columns that say which cells to colour, and by what."""
    session = locked_session(snapshot)
    with user_errors():
        parsed = check(session.connection, query, Catalog(snapshot.manifest).public)
        with_specimen(session, query, parsed, snapshot.specimens).limit(MOST_ROWS + 1).create("_answer")
        result = session.connection.table("_answer")
        [(count,)] = result.count("*").fetchall()
        if count > MOST_ROWS:
            raise EmbryoDBError(f"The result has over {MOST_ROWS:,} rows. Narrow it with WHERE.")
        places = {name.lower(): place for place, name in enumerate(result.columns, 1)}
        wanted = {key: f"#{places[key]}::VARCHAR" for key in KEYS if key in places}
        others = [place for name, place in places.items() if name not in KEYS]
        if value := places.get("value") or (len(others) == 1 and others[0]):
            numeric = result.types[value - 1].id.endswith(NUMBERS)
            wanted["value"] = f"try_cast(#{value} AS DOUBLE)" if numeric else f"#{value}::VARCHAR"
        return {
            "columns": result.columns,
            "rows": result.select(f"left(COLUMNS(*)::VARCHAR, {SHOWN_LETTERS})").limit(SHOWN_ROWS).fetchall(),
            "count": count,
            "title": result.columns[value - 1] if value else None,
            "keyed": {
                key: result.aggregate(f"list({sql} ORDER BY rowid)").fetchall()[0][0] or []
                for key, sql in wanted.items()
            },
        }


def main(root: str, commit: str) -> None:
    if sys.platform == "linux":  # macOS refuses this limit, and Windows has none
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try:
        result = run(open_snapshot(root, int(commit)), json.load(sys.stdin))
    except EmbryoDBError as error:
        result = {"error": str(error)[:2000]}
    sys.stdout.write(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
