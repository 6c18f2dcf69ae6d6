"""Lineages, positions and gene expression of many embryos in one atlas, queried in SQL."""

__version__ = "0.1.0"
