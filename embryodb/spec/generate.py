"""Write `schemas/` and the tables of the format page from the definitions: python -m embryodb.spec.generate"""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config

from embryodb.spec import FORMAT_VERSION, TABLES, Column, Manifest, Part, Table
from embryodb.spec.manifest import MANIFEST_RULES
from embryodb.spec.model import rules_of


def generated(repository: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    for model in (Part, Manifest):
        with_config(ConfigDict(use_attribute_docstrings=True))(model)
    schema: dict[str, Any] = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **TypeAdapter(Manifest).json_schema(),
    }
    fields = schema["$defs"]["Part"]["properties"]
    fields["attributes"] = {"additionalProperties": True} | fields["attributes"]  # as pydantic 2.11 says
    tables = {"version": FORMAT_VERSION, "tables": [_described(table) for table in TABLES.values()]}
    page = repository / "docs" / "reference" / "atlas-format.md"
    sections = {
        "manifest rules": "\n".join(f"- `manifest.{name}`: {doc}" for name, doc in MANIFEST_RULES.items()),
        "tables": "\n\n".join(map(_section, TABLES.values())),
    }
    return {
        repository / "schemas" / "manifest.schema.json": _json(schema),
        repository / "schemas" / "tables.json": _json(tables),
        page: re.sub(
            r"<!-- ([a-z ]+) -->.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n{sections[match[1]]}\n<!-- end -->",
            page.read_text(encoding="utf-8"),
            flags=re.S,
        ),
    }


def _json(content: object) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


def _described(table: Table) -> dict[str, object]:
    columns = [
        {field: value for field, value in asdict(column).items() if value and (field, value) != ("since", 1)}
        for column in table.columns
    ]
    rules = [
        {"name": rule.name, "doc": rule.doc, "sql": " ".join(rule.sql.split())} for rule in rules_of(table)
    ]
    return asdict(table) | {"columns": columns, "rules": rules}


def _section(table: Table) -> str:
    facts = [f"Role: {table.role}.", f"Key: {', '.join(table.key)}."]
    facts += [f"Split by: {', '.join(table.split)}."] * bool(table.split)
    facts += [f"Sorted by: {', '.join(table.order)}."] * bool(table.order)
    general = ("required", "finite", "range", "key")
    rules = [f"- `{rule.name}`: {rule.doc}" for rule in rules_of(table) if rule.name not in general]
    columns = ["| Column | Type | Unit | Meaning |", "|---|---|---|---|", *map(_row, table.columns)]
    return "\n\n".join(
        filter(None, [f"### {table.name}", table.doc, " ".join(facts), *map("\n".join, (columns, rules))])
    )


def _row(column: Column) -> str:
    meaning = column.doc
    if column.since > 1:
        meaning += f" Since version {column.since}."
    if column.values:
        meaning += f" One of {', '.join(f'`{value}`' for value in column.values)}."
    if column.bounds:
        low, high = column.bounds
        meaning += f" At least {low}." if high is None else f" From {low} to {high}."
    return f"| `{column.name}` | {column.type}{', optional' * column.nullable} | {column.unit} | {meaning} |"


if __name__ == "__main__":
    for path, text in generated(Path.cwd()).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")
