"""Every stored table, by name."""

from embryodb.spec.model import Table
from embryodb.spec.tables import (
    anatomy,
    comparison,
    curation,
    expression,
    history,
    lineage,
    meshes,
    pooling,
    proofreading,
    references,
    registration,
    scrna,
)

TABLES: dict[str, Table] = {
    table.name: table
    for topic in (
        lineage,
        curation,
        anatomy,
        registration,
        pooling,
        references,
        proofreading,
        expression,
        scrna,
        comparison,
        meshes,
        history,
    )
    for table in topic.TABLES
}
