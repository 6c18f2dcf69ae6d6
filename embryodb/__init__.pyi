"""The public API. Editors and type checkers read it here, and `__init__.py` loads each name on first use."""

from . import formats as formats
from . import simulate as simulate
from .atlas import Atlas as Atlas
from .atlas import open as open
from .commands.add_labels import add_labels as add_labels
from .commands.annotate import annotate as annotate
from .commands.annotate import remove as remove
from .commands.compact import compact as compact
from .commands.compact import gc as gc
from .commands.curate import curate as curate
from .commands.demo.command import demo as demo
from .commands.export.command import export as export
from .commands.express.command import express as express
from .commands.import_.command import import_ as import_
from .commands.import_meshes import import_meshes as import_meshes
from .commands.info import info as info
from .commands.log import log as log
from .commands.log import undo as undo
from .commands.map_scrna.command import map_scrna as map_scrna
from .commands.open_image import open_image as open_image
from .commands.plot import plot as plot
from .commands.pool.command import pool as pool
from .commands.register.command import register as register
from .commands.resample import resample as resample
from .commands.run import run as run
from .commands.segment import segment as segment
from .commands.sql import sql as sql
from .commands.suggest import suggest as suggest
from .commands.track.command import track as track
from .commands.train_match import train_match as train_match
from .commands.train_segment import learn_segmentation as learn_segmentation
from .commands.train_segment import train_segment as train_segment
from .commands.train_track import train_track as train_track
from .commands.transform_points import transform_points as transform_points
from .commands.validate import validate as validate
from .commands.view import view as view
from .core.errors import ConflictError as ConflictError
from .core.errors import EmbryoDBError as EmbryoDBError
from .plotting.overlay import plot_overlay as plot_overlay
from .plotting.quality import plot_registration as plot_registration
from .plotting.tree import plot_tree as plot_tree
from .plotting.variance import plot_variance as plot_variance
from .plotting.warps import plot_warps as plot_warps
from .segmentation.arrays import segment_image as segment_image

__version__: str
