"""Every stored table, by name: those of each topic, and the history."""

from functools import cache
from typing import TYPE_CHECKING

from embryodb.spec.model import ARROW_TYPES, NOT_NEGATIVE, Column, Table
from embryodb.spec.tables import comparison, curation, expression, lineage, pooling, registration, scrna

if TYPE_CHECKING:
    import pyarrow as pa

RUNS = Table(
    "runs",
    "One row for each commit. Rows stay when their results are retired or undone.",
    "history",
    (
        Column("run", "VARCHAR", "The run's id."),
        Column("commit", "BIGINT", "The commit that it made."),
        Column("stage", "VARCHAR", "The command's name."),
        Column("parameters", "VARCHAR", "Its options, as a JSON object."),
        Column("seed", "BIGINT", "Of its random numbers.", nullable=True),
        Column("version", "VARCHAR", "Of embryodb."),
        Column("inputs", "VARCHAR[]", "The ids of the parts that it read."),
        Column("started", "TIMESTAMP", "In UTC."),
        Column("seconds", "DOUBLE", "How long it took.", "s", bounds=NOT_NEGATIVE),
        Column("specimens", "VARCHAR[]", "The specimens whose rows it wrote or dropped."),
    ),
    key=("run",),
    split=(),
)

_TOPICS = (lineage, curation, registration, pooling, expression, scrna, comparison)
TABLES: dict[str, Table] = {table.name: table for topic in _TOPICS for table in topic.TABLES} | {"runs": RUNS}


@cache
def arrow_schema(table: str) -> "pa.Schema":
    import pyarrow as pa

    def arrow_type(name: str) -> pa.DataType:
        return (
            pa.list_(arrow_type(name[:-2])) if name.endswith("[]") else pa.type_for_alias(ARROW_TYPES[name])
        )

    return pa.schema([(column.name, arrow_type(column.type)) for column in TABLES[table].columns])
