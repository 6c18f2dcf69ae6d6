"""The Arrow schema of each table."""

from functools import cache

import pyarrow as pa

from embryodb.spec.tables import TABLES

TYPES = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
    "TIMESTAMP": pa.timestamp("us"),
}


def arrow_type(name: str) -> pa.DataType:
    return pa.list_(arrow_type(name[:-2])) if name.endswith("[]") else TYPES[name]


@cache
def arrow_schema(table: str) -> pa.Schema:
    return pa.schema([(column.name, arrow_type(column.type)) for column in TABLES[table].columns])
