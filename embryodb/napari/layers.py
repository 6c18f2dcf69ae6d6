"""A specimen as napari's layers, all in the coordinates of its tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from embryodb.atlas import Atlas, AtlasLike, open
from embryodb.commands.open_image import open_image
from embryodb.commands.transform_points import transform_points
from embryodb.core.arrays import Floats
from embryodb.core.lineage import Lineage
from embryodb.plotting.subjects import founders_of, gene_levels
from embryodb.store.genes import measured_genes
from embryodb.store.images import attributes_of, open_labels, stored_levels
from embryodb.store.specimens import Specimen, read_lineage, read_specimen
from embryodb.viewer.meshes import drawn_radii
from embryodb.viewer.palettes import CATEGORIES, NEUTRAL

Layer = tuple[Any, dict[str, Any], str]  # napari's LayerData

STAINS = ("magenta", "green", "cyan", "yellow", "red", "blue")
PALETTE = np.array([list(bytes.fromhex(colour[1:])) for colour in (*CATEGORIES, NEUTRAL)]) / 255


def plain(text: str) -> str:
    """napari puts names in labels that render HTML. So `<` gives way to an angle quote, which opens no tag."""
    return text.replace("<", "\u2039")


@dataclass(frozen=True)
class Axes:
    """Z, Y and X, after time if there are several frames. Unevenly spaced frames are counted, not timed."""

    about: Specimen
    lineage: Lineage

    @property
    def skipped(self) -> int:
        """1 where there is no axis of time."""
        return int(len(self.lineage.frames) < 2)

    def place(self, name: str, scale: Floats | None = None, offset: Floats | None = None) -> dict[str, Any]:
        """The options that put a layer in the world, and tell the panels whose it is."""
        frames, times = self.lineage.frames, self.lineage.times
        step = np.ptp(times) / (np.ptp(frames) or 1)
        timed = self.about.time_calibrated and np.allclose(
            times, times[0] + step * (frames - frames[0]), 0, step / 100
        )
        length = "micrometer" if self.about.space_calibrated else "pixel"
        options = {
            "scale": (step if timed else 1, *(np.ones(3) if scale is None else scale)),
            "translate": (times[0] if timed else frames[0], *(np.zeros(3) if offset is None else offset)),
            "units": ("minute" if timed else "pixel", length, length, length),
            "axis_labels": ("time" if timed else "frame", "z", "y", "x"),
        }
        return {
            "name": plain(f"{self.about.specimen}: {name}"),
            **{option: values[self.skipped :] for option, values in options.items()},
        }

    def points(self) -> Floats:
        lineage = self.lineage
        points = np.column_stack([lineage.frame - lineage.frames[0], lineage.position[:, ::-1]])
        return points[:, self.skipped :]


def specimen_layers(atlas: AtlasLike, specimen: str) -> list[Layer]:
    """Its channels, masks, nuclei and tracks, and the cells of each target that a fixed one is registered to."""
    opened = open(atlas)
    snapshot = opened.snapshot
    lineage = read_lineage(snapshot, specimen)
    axes = Axes(read_specimen(snapshot, specimen), lineage)
    layers = _channels(opened, axes)
    if len(lineage):
        features = _features(opened, specimen, lineage)
        layers += _masks(opened, axes, features) + _nuclei(opened, axes, features)
        layers += _tracks(axes, features) + _targets(opened, axes)
    for _, options, _ in layers:
        options["metadata"] = {"atlas": snapshot.root, "specimen": specimen, "name": options["name"]}
    return layers


def _pyramid(atlas: Atlas, axes: Axes, name: Any) -> tuple[list[Any], Any]:
    """A group's lazy levels with the channel first, and its finest Image."""
    levels = stored_levels(atlas.snapshot, axes.about.specimen, name)
    arrays = (open_image(atlas, axes.about.specimen, name, level=level).data for level in range(len(levels)))
    return [array[0] if axes.skipped else array.swapaxes(0, 1) for array in arrays], next(iter(levels), None)


def _of_channel(pyramid: list[Any], channel: int) -> Any:
    return [level[channel] for level in pyramid] if len(pyramid) > 1 else pyramid[0][channel]


def _channels(atlas: Atlas, axes: Axes) -> list[Layer]:
    pyramid, image = _pyramid(atlas, axes, "image")
    nuclei, layers = attributes_of(atlas.snapshot, axes.about.specimen).get("nuclei_channel", 0), []
    for index, channel in enumerate(image.channels if image else ()):
        coarse = pyramid[-1][index]
        sample = np.asarray(coarse if axes.skipped else coarse[len(coarse) // 2], float)
        low, high = np.percentile(np.nan_to_num(sample, posinf=0, neginf=0), [0.1, 99.95])
        options = {
            **axes.place(
                f"channel {channel}" if channel.isdecimal() else channel, image.spacing, image.offset
            ),
            "colormap": "gray" if index == nuclei else STAINS[(index - (index > nuclei)) % len(STAINS)],
            "contrast_limits": (low, high if high > low else low + 1),
            "blending": "additive",
            "multiscale": len(pyramid) > 1,
            "rgb": False,
        }
        layers.append((_of_channel(pyramid, index), options, "image"))
    return layers


def _masks(atlas: Atlas, axes: Axes, features: dict[str, np.ndarray]) -> list[Layer]:
    layers: list[Layer] = []
    for name in ("nuclei", "cells"):
        pyramid, masks = _pyramid(atlas, axes, name)
        if masks:
            options = axes.place(f"masks of {name}", masks.spacing, masks.offset)
            options |= {"multiscale": len(pyramid) > 1, "visible": not layers, "opacity": 0.5}
            if axes.skipped and not layers and axes.lineage.label is not None:  # a movie's labels repeat
                options["features"] = {"index": axes.lineage.label, **features}
            layers.append((_of_channel(pyramid, 0), options, "labels"))
    return layers


def _features(atlas: Atlas, specimen: str, lineage: Lineage) -> dict[str, np.ndarray]:
    genes = [
        gene_levels(atlas.snapshot, specimen, lineage, gene)
        for gene in measured_genes(atlas.snapshot, specimen)
    ]
    founder = founders_of(atlas.snapshot, specimen, lineage, ())
    return {
        "name": _names(lineage)[lineage.cell],
        "cell": lineage.cell,
        "generation": lineage.cells.generation[lineage.cell],
        "founder": founder[lineage.cell],
        **{plain(f"{levels.gene} {levels.measure}"): levels.values for levels in genes},
    }


def _names(lineage: Lineage) -> np.ndarray:
    return np.array([plain(name or "") for name in lineage.cells.name], object)


def _diameters(lineage: Lineage) -> Floats:
    sizes = np.empty(len(lineage))
    for rows in lineage.rows_by_frame():
        sizes[rows] = 2 * drawn_radii(lineage, rows)
    return sizes


def _nuclei(atlas: Atlas, axes: Axes, features: dict[str, np.ndarray]) -> list[Layer]:
    founder = features["founder"]
    shade = np.searchsorted(np.unique(founder[founder >= 0]), founder) % len(CATEGORIES)
    options = {
        **axes.place("nuclei"),
        "features": features,
        "size": _diameters(axes.lineage),
        "face_color": PALETTE[np.where((founder < 0) | axes.skipped, -1, shade)],
        "border_width": 0,
        "shading": "spherical",
        "visible": open_labels(atlas.snapshot, axes.about.specimen) is None,
    }
    return [(axes.points(), options, "points")]


def _tracks(axes: Axes, features: dict[str, np.ndarray]) -> list[Layer]:
    """A track is a cell, and has its number."""
    lineage = axes.lineage
    if not (lineage.predecessor >= 0).any():
        return []
    mothers = enumerate(lineage.cells.parent.tolist())
    options = {
        **axes.place("tracks"),
        "graph": {cell: [mother] for cell, mother in mothers if mother >= 0},
        "features": {name: np.nan_to_num(values) for name, values in features.items() if name != "name"},
        "color_by": "founder",
        "tail_length": 10,
    }
    return [(np.column_stack([lineage.cell, axes.points()]), options, "tracks")]


def _targets(atlas: Atlas, axes: Axes) -> list[Layer]:
    """Each target's nuclei at the matched stage, as rings in the specimen's own space."""
    snapshot, layers = atlas.snapshot, []
    for row in snapshot.read("registrations", axes.about.specimen).to_pylist():
        if row["target_time"] is not None:
            target = read_lineage(snapshot, row["target"])
            rows = target.rows_near(row["target_time"])
            places = transform_points(
                atlas, row["specimen"], target.position[rows], to=row["target"], inverse=True
            )
            options = {
                **axes.place(f"cells of {row['target']}"),
                "features": {"name": _names(target)[target.cell[rows]], "cell": target.cell[rows]},
                "text": {"string": "name", "size": 8, "color": "white", "visible": len(rows) <= 500},
                "size": float(np.median(_diameters(axes.lineage))),
                "face_color": "transparent",
                "border_color": "yellow",
            }
            layers.append((places[:, ::-1], options, "points"))
    return layers
