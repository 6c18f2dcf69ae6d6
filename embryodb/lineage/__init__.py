"""The in-memory lineage that every format, algorithm and stage shares."""

from embryodb.lineage.build import build_lineage
from embryodb.lineage.model import Cells, Contacts, Lineage

__all__ = ["Cells", "Contacts", "Lineage", "build_lineage"]
