"""The one definition of the atlas format: tables, manifest and validity rules.

Importing it loads the standard library only.
"""

from embryodb.spec.manifest import FORMAT_VERSION, IMAGES, Key, Manifest, Part
from embryodb.spec.model import Column, Reference, Rule, Table
from embryodb.spec.tables import TABLES

__all__ = [
    "FORMAT_VERSION",
    "IMAGES",
    "TABLES",
    "Column",
    "Key",
    "Manifest",
    "Part",
    "Reference",
    "Rule",
    "Table",
]
