"""The `info` command."""

from dataclasses import replace

from embryodb.atlas import AtlasLike, open
from embryodb.query.overview import Info
from embryodb.spec import TABLES


def info(atlas: AtlasLike) -> Info:
    """Summarise the specimens, their units, genes and matches, and the tables."""
    opened = open(atlas)
    summary = opened.overview()
    if not any(TABLES[table].role == "curation" for table in summary.tables if table in TABLES):
        return summary
    from embryodb.store.curation import unresolved_curation

    return replace(summary, notes=unresolved_curation(opened.snapshot))
