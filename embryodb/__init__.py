"""Lineages, positions and gene expression of many embryos in one atlas, queried in SQL."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each public name and its module, which is imported on first use.
PUBLIC = {
    "Atlas": "atlas",
    "ConflictError": "errors",
    "EmbryoDBError": "errors",
    "import_": "importing",
    "export": "exporting",
    "view": "viewer.command",
    "import_meshes": "viewer.blender",
    "add_labels": "imaging.labelling",
    "segment": "segmentation.command",
    "segment_image": "segmentation.arrays",
    "train_segment": "segmentation.learning.command",
    "learn_segmentation": "segmentation.learning.training",
    "open_image": "imaging.arrays",
    "resample": "imaging.resampling",
    "express": "expression.expressing",
    "suggest": "expression.suggesting",
    "map_scrna": "scrna.command",
    "track": "tracking.command",
    "train_track": "tracking.training",
    "pool": "pooling.stage",
    "plot": "plotting.command",
    "plot_overlay": "plotting.overlay",
    "plot_registration": "plotting.quality",
    "plot_tree": "plotting.tree",
    "plot_variance": "plotting.variance",
    "plot_warps": "plotting.warps",
    "open": "atlas",
    "run": "study.running",
    "demo": "demonstration.command",
    "sql": "asking",
    "annotate": "managing.editing",
    "compact": "managing.upkeep",
    "curate": "managing.curating",
    "gc": "managing.upkeep",
    "info": "managing.summary",
    "log": "managing.history",
    "remove": "managing.editing",
    "undo": "managing.history",
    "validate": "managing.validation",
    "train_match": "registration.published.training",
    "register": "registration.command",
    "transform_points": "registration.applying",
}


def __getattr__(name: str) -> Any:
    if name not in PUBLIC:
        raise AttributeError(f"module 'embryodb' has no attribute {name!r}")
    return getattr(import_module(f"embryodb.{PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return [*PUBLIC, "__version__"]
