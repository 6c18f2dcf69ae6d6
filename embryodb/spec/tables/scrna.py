"""Sequenced cells and their coupling to a specimen."""

from embryodb.spec.model import Table

TABLES: tuple[Table, ...] = ()
