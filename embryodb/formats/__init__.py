"""Outside formats, to and from `Lineage`. One module for each; `registry` lists the readers."""

from embryodb.formats.registry import FORMATS, ReadOptions, detect, read_lineage

__all__ = ["FORMATS", "ReadOptions", "detect", "read_lineage"]
