"""Lineages, positions and gene expression of many embryos in one atlas, queried in SQL."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each public name and its module, which is imported on first use.
PUBLIC = {
    "Atlas": "atlas",
    "ConflictError": "core.errors",
    "EmbryoDBError": "core.errors",
    "import_": "commands.import_.command",
    "export": "commands.export.command",
    "view": "commands.view",
    "import_meshes": "commands.import_meshes",
    "add_labels": "commands.add_labels",
    "segment": "commands.segment",
    "segment_image": "segmentation.arrays",
    "train_segment": "commands.train_segment",
    "learn_segmentation": "segmentation.learning.training",
    "open_image": "commands.open_image",
    "resample": "commands.resample",
    "express": "commands.express.command",
    "suggest": "commands.suggest",
    "map_scrna": "commands.map_scrna.command",
    "track": "commands.track.command",
    "train_track": "commands.train_track",
    "pool": "commands.pool.command",
    "plot": "commands.plot",
    "plot_overlay": "plotting.overlay",
    "plot_registration": "plotting.quality",
    "plot_tree": "plotting.tree",
    "plot_variance": "plotting.variance",
    "plot_warps": "plotting.warps",
    "open": "atlas",
    "run": "commands.run",
    "demo": "commands.demo.command",
    "sql": "commands.sql",
    "annotate": "commands.annotate",
    "compact": "commands.compact",
    "curate": "commands.curate",
    "gc": "commands.compact",
    "info": "commands.info",
    "log": "commands.log",
    "remove": "commands.annotate",
    "undo": "commands.log",
    "validate": "commands.validate",
    "train_match": "commands.train_match",
    "register": "commands.register.command",
    "transform_points": "commands.transform_points",
}


def __getattr__(name: str) -> Any:
    if name not in PUBLIC:
        raise AttributeError(f"module 'embryodb' has no attribute {name!r}")
    return getattr(import_module(f"embryodb.{PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return [*PUBLIC, "__version__"]
