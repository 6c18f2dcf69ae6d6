"""Every stored table, by name."""

from embryodb.spec.model import Table
from embryodb.spec.tables import (
    anatomy,
    comparison,
    curation,
    expression,
    history,
    lineage,
    pooling,
    references,
    registration,
    scrna,
)

_TOPICS = (
    lineage,
    curation,
    anatomy,
    registration,
    pooling,
    references,
    expression,
    scrna,
    comparison,
    history,
)
TABLES: dict[str, Table] = {table.name: table for topic in _TOPICS for table in topic.TABLES}
