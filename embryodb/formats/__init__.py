"""Outside formats, to and from `Lineage`. One module for each; `registry` lists the readers."""

from embryodb.formats.registry import FORMATS, Embryo, ReadOptions, detect, read_embryos, read_lineage

__all__ = ["FORMATS", "Embryo", "ReadOptions", "detect", "read_embryos", "read_lineage"]
