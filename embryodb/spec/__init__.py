"""The one definition of the atlas format: tables, manifest and validity rules.

Importing it loads the standard library only.
"""

from embryodb.spec.manifest import FORMAT_VERSION, IMAGES, Key, Manifest, Part
from embryodb.spec.model import Column, Rule, Table
from embryodb.spec.tables import TABLES, arrow_schema

__all__ = [
    "FORMAT_VERSION",
    "IMAGES",
    "TABLES",
    "Column",
    "Key",
    "Manifest",
    "Part",
    "Rule",
    "Table",
    "arrow_schema",
]
