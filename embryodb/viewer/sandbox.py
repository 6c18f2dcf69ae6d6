"""One query of the page's SQL box, in a process of its own: `python -m embryodb.viewer.sandbox ATLAS COMMIT`.

It reads the query from standard input and writes JSON. DuckDB's own caps would not do: its memory limit leaves
out strings and lists, and an interrupt waits for the function that is running.
"""

import json
import sys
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


def check(connection: duckdb.DuckDBPyConnection, query: str, macros: list[str]) -> None:
    """Refuse all but one SELECT that only reads. A SELECT can hold an INSERT, so every node counts."""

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


def run(snapshot: Snapshot, query: str) -> dict[str, Any]:
    """The first rows as text, and in full the columns that say which cells to colour, and by what."""
    session = locked_session(snapshot)
    with user_errors():
        check(session.connection, query, Catalog(snapshot.manifest).public)
        session.relation(query).limit(MOST_ROWS + 1).create("_answer")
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
