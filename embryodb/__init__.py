"""Lineages, positions and gene expression of many embryos in one atlas, queried in SQL."""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
