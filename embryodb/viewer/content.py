"""What the page can load of one specimen. A frame's files are numbered by its place in the movie."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow.compute as pc
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints, means
from embryodb.core.geometry import scale_of
from embryodb.core.lineage import Lineage
from embryodb.core.names import name_key
from embryodb.query.session import Session
from embryodb.registration.transforms import Transform
from embryodb.store.annotations import has_annotations
from embryodb.store.genes import STATES, VALUES, has_levels, read_levels, read_states, read_values
from embryodb.store.images import attributes_of, open_labels, stored_levels
from embryodb.store.matches import best_matches, read_variation, read_warp
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.viewer.meshes import drawn_radii, frame_meshes
from embryodb.viewer.packing import Lengths
from embryodb.viewer.slices import Tiles, greys, grid_of, sliced_level
from embryodb.viewer.tree import (
    DEPTHS,
    founder_colours,
    founder_of,
    tree_layout,
    usual_depth,
    variance_over_time,
)

SAMPLE = 100_000  # nuclei; of a fuller frame, the page at first loads and draws about this many
MESH_VERTICES = 80_000  # of one frame
OBLIQUE = Rotation.from_euler("YX", [25, -18], degrees=True).as_matrix()  # so that all three slices show
FROM_THE_LEFT = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])  # anterior to the left, and dorsal up
STRAY = 2  # times as far from the middle as nine tenths of the nuclei
POSE_FRAMES, POSE_NUCLEI = 40, 2000  # the frames whose nuclei must fit in the picture, and the most of each

Content = dict[str, Any]


class SpecimenContent:
    def __init__(self, snapshot: Snapshot, name: str, targets: Mapping[str, int]) -> None:
        """`targets` numbers the specimens of the site that this one is registered to."""
        self.snapshot, self.name, self.targets = snapshot, name, targets
        self.about, self.lineage = read_specimen(snapshot, name), read_lineage(snapshot, name)
        self.images = stored_levels(snapshot, name)
        self.genes = {
            kind: sorted((part["gene"] for part in snapshot.parts(table, name)), key=str.lower)
            for kind, table in (("inferred", STATES), ("measured", VALUES))
        }
        self.genes["levels"] = [gene for gene in self.genes["inferred"] if has_levels(snapshot, name, gene)]
        nuclei, cells = (bool(stored_levels(snapshot, name, masks)) for masks in ("nuclei", "cells"))
        shapes = {"nuclei": nuclei or cells or snapshot.parts("meshes", name), "cells": nuclei and cells}
        self.meshes = [shape for shape, there in shapes.items() if there]
        self.rows = self.lineage.rows_by_frame()

    @cached_property
    def files(self) -> dict[str, Callable[[], object]]:
        """Each file's name, and the way to make its content."""
        files: dict[str, Callable[[], object]] = {"specimen": self._specimen}
        subject = self.snapshot, self.name, self.lineage
        for kind in ("inferred", "measured"):
            for number, gene in enumerate(self.genes[kind]):
                files[f"{kind}-{number}"] = partial(gene_content, *subject, gene, kind == "inferred")
        for number, gene in enumerate(self.genes["levels"]):
            files[f"levels-{number}"] = partial(level_content, *subject, gene)
        for kind, contents in (("annotations", self._annotations), ("differences", self._differences)):
            files |= {f"{kind}-{number}": one.copy for number, one in enumerate(contents.values())}
        for target, number in self.targets.items():
            files[f"matches-{number}"] = partial(self._matches, target)
        files["variance"] = partial(variances, self.lineage, self.lineage.position)
        for index in range(len(self.lineage.frames)):
            files[f"frame-{index}"] = partial(self._frame, index)
            if self._is_sampled(index):
                files[f"sample-{index}"] = partial(self._frame, index, sample=True)
            for shape in self.meshes:
                files[f"{shape}-{index}"] = partial(self._meshes, index, shape)
            for channel in range(self.images[0].shape[1] if self.images else 0):
                files[f"image-{index}-{channel}"] = partial(self._pixels, index, channel)
        return files

    def tile(self, name: str) -> Content | None:
        """A piece of a plane at full resolution, which only a server has."""
        asked = re.fullmatch(r"tile" + r"-([0-9]{1,9})" * 6, name)
        if not (asked and self.images) or (index := int(asked[1])) >= len(self.rows):
            return None
        labels = None if self.lineage.label is None else self.lineage.label[self.rows[index]]
        return self._tiles.read(int(self.lineage.frames[index]), labels, *map(int, asked.groups()[1:]))

    def place(self, row: int) -> Content:
        """How the page finds a nucleus."""
        lineage = self.lineage
        return {
            "row": int(row),
            "nucleus": str(lineage.nucleus[row]),  # which may be too large for JavaScript's numbers
            "cell": int(lineage.cell[row]),
            "index": int(lineage.frame_index[row]),
            "position": np.nan_to_num(lineage.position[row]).tolist(),
        }

    @cached_property
    def _tiles(self) -> Tiles:
        return Tiles(self.images, open_labels(self.snapshot, self.name))

    @cached_property
    def _annotations(self) -> dict[str, Content]:
        return annotation_content(self.snapshot, self.name, self.lineage)

    @cached_property
    def _differences(self) -> dict[str, Content]:
        return difference_tests(self.snapshot, self.lineage)

    @cached_property
    def _is_anatomical(self) -> bool:
        return self.snapshot.row_count("curated_axes", self.name) > 0

    def _is_sampled(self, index: int) -> bool:
        return len(self.rows[index]) > 1.5 * SAMPLE

    def _specimen(self) -> Content:
        lineage, cells, canonical = self.lineage, self.lineage.cells, self.about.kind == "canonical"
        index, named = np.searchsorted(lineage.frames, lineage.frame), np.flatnonzero(cells.name.astype(bool))
        return {
            "kind": self.about.kind,
            "lengthUnit": "µm" if self.about.space_calibrated else "voxels",
            "timeUnit": "min" if self.about.time_calibrated else "frames",
            "frames": lineage.frames.tolist(),
            "times": lineage.times.tolist(),
            "counts": list(map(len, self.rows)),
            "sampled": list(map(self._is_sampled, range(len(self.rows)))),
            "pose": self._pose,
            "flat": self.images[0].flat if self.images else lineage.is_flat,
            "placed": lineage.has_positions,
            "anatomical": self._is_anatomical,
            "genes": self.genes,
            "annotations": list(self._annotations),
            "differences": list(self._differences),
            "meshes": self.meshes,
            "image": self._image() if self.images else None,
            "depth": usual_depth(cells),
            "founders": [founder_colours(cells, depth).astype(np.int8) for depth in DEPTHS],
            "cells": {
                "parent": cells.parent,
                "end": cells.subtree_end,
                "generation": cells.generation,
                "start": cells.start,
                "first": index[cells.first_row],
                "last": index[cells.last_row],
                "place": tree_layout(cells),
                "named": named,
                "names": cells.name[named].tolist(),
                "guessed": ((cells.name != cells.given_name) & (not canonical)).astype(np.uint8),
                **(stereotypy(self.snapshot, self.name, lineage, self._spread) if canonical else {}),
            },
        }

    @cached_property
    def _spread(self) -> Floats:
        return read_variation(self.snapshot, self.name, self.lineage)["covariance"]

    @cached_property
    def _pose(self) -> Content:
        """The box to show, and the turn of the camera: towards the image, or else with the long axis level."""
        axes = np.diag([1.0, -1, -1])
        radii: Floats = np.zeros(1)
        if self.images:
            image = self.images[0]
            corners = np.array(list(np.ndindex(2, 2, 2))) * image.shape[2:]
            points = (image.offset + corners * image.spacing)[:, ::-1]
            axes = axes if image.flat else axes @ OBLIQUE
        elif not self.lineage.has_positions:
            points, radii = np.zeros((1, 3)), np.ones(1)
        else:  # the first frames have the largest nuclei
            steps = np.unique(np.geomspace(1, len(self.rows), POSE_FRAMES).round().astype(int) - 1)
            frames = [rows for at in steps if len(rows := self.rows[at])] or [np.arange(len(self.lineage))]
            spheres = np.vstack(list(map(self._spheres, frames)))
            points, radii = spheres[:, :3], spheres[:, 3]
            if self._is_anatomical:
                axes = FROM_THE_LEFT
            elif len(points) > 3 and not self.lineage.is_flat:
                axes = np.linalg.eigh(np.cov(points.T))[1][:, ::-1]
                axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
        low, high = (points @ axes - radii[:, None]).min(axis=0), (points @ axes + radii[:, None]).max(axis=0)
        return {
            "centre": (axes @ (low + high) / 2).tolist(),
            "size": (high - low).tolist(),
            "turn": Rotation.from_matrix(axes).as_quat().tolist(),
        }

    def _spheres(self, rows: Ints) -> Floats:
        """x, y, z and the radius of some of a frame's nuclei, less the few that stray farthest from the rest."""
        spheres = np.column_stack([self.lineage.position[rows], drawn_radii(self.lineage, rows)])
        spheres = spheres[:: len(rows) // POSE_NUCLEI + 1]
        distance = np.linalg.norm(spheres[:, :3] - np.median(spheres[:, :3], axis=0), axis=1)
        return spheres[distance <= STRAY * np.quantile(distance, 0.9)]

    def _rounded(self, lengths: Floats, scale: float = 1) -> Lengths:
        return Lengths(lengths, max(self._pose["size"]) * scale)

    def _frame(self, index: int, sample: bool = False) -> Content:
        rows, frame = self.rows[index], int(self.lineage.frames[index])
        if not self.lineage.has_positions:
            rows = rows[:0]
        if sample:  # by cell, so that the same ones show in the next frame
            chance = np.random.default_rng(0).random(len(self.lineage.cells))
            rows = rows[chance[self.lineage.cell[rows]] < SAMPLE / len(rows)]
        position, radius = self.lineage.position[rows], drawn_radii(self.lineage, rows)
        content: Content = {
            "row": rows,
            "cell": self.lineage.cell[rows],
            "position": self._rounded(position),
            "radius": self._rounded(radius),
            "unmasked": np.flatnonzero(self.lineage.label[rows] == 0)
            if self.lineage.label is not None
            else [],
            "moved": {},
        }
        for target, number in self.targets.items():
            if transform := self._transforms[target].get(frame):
                scale = scale_of(transform.matrix)
                moved = transform.apply(position) if len(rows) else position
                content["moved"][number] = {"position": self._rounded(moved, scale), "scale": scale}
        if self.about.kind == "canonical":
            content["axes"] = self._rounded(ellipsoid_axes(self._spread[rows]))
        return content

    @cached_property
    def _transforms(self) -> dict[str, dict[int, Transform]]:
        tables = {
            target: self.snapshot.read("transforms", self.name, target=target) for target in self.targets
        }
        return {
            target: {row["frame"]: Transform.from_row(row) for row in table.to_pylist()}
            for target, table in tables.items()
        }

    def _matches(self, target: str) -> Content:
        """Each cell's best match with its probability, all candidates, and each frame's time in the target."""
        best = best_matches(self.snapshot, self.name, target)
        if warp := read_warp(self.snapshot, self.name, target):
            times = warp(self.lineage.times).tolist()
        else:
            outcome = self.snapshot.read("registrations", self.name, target=target)
            times = outcome["target_time"].fill_null(0).to_pylist()
        table = self.snapshot.read("matches", self.name, target=target)
        table = table.sort_by([("cell", "ascending"), ("rank", "ascending")])
        candidates = {name: table[name].to_numpy() for name in ("cell", "target_cell", "probability")}
        return {
            "cell": best["target_cell"],
            "probability": best["probability"],
            "times": times,
            "all": candidates,
        }

    def _meshes(self, index: int, of: str) -> Content:
        """One mesh for the frame. `owner` is a vertex's place in the frame, or -1, -2 and so on in scenery."""
        frame = int(self.lineage.frames[index])
        own, scenery = frame_meshes(self.snapshot, self.name, self.lineage, frame, MESH_VERTICES, of)
        meshes = [*own.values(), *scenery]
        sizes = np.array([len(mesh.vertices) for mesh in meshes], int)
        owners: Ints = np.append(np.searchsorted(self.rows[index], list(own)), ~np.arange(len(scenery)))
        faces = [mesh.faces + first for mesh, first in zip(meshes, np.cumsum(sizes) - sizes, strict=True)]
        return {
            "vertices": self._rounded(np.vstack([np.empty((0, 3)), *(mesh.vertices for mesh in meshes)])),
            "faces": np.vstack([np.empty((0, 3), int), *faces]),
            "owner": np.repeat(owners, sizes),
            "scenery": [mesh.colour for mesh in scenery],
        }

    def _image(self) -> Content:
        nuclei = attributes_of(self.snapshot, self.name).get("nuclei_channel", 0)
        return grid_of(sliced_level(self.images)) | {"nuclei": nuclei, "finest": grid_of(self.images[0])}

    def _pixels(self, index: int, channel: int) -> np.ndarray:
        return greys(sliced_level(self.images).volume(int(self.lineage.frames[index]), channel))


def ellipsoid_axes(covariance: Floats) -> Floats:
    """Three right-handed half axes, as rows, that reach one SD. None is thinner than a tenth of the longest."""
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance))
    lengths = np.sqrt(np.maximum(values, values[:, 2:].clip(0) / 100))
    return (vectors * np.linalg.det(vectors)[:, None, None] * lengths[:, None]).transpose(0, 2, 1)


UNKNOWN = 255  # in place of a percentage
EFFECTS = {"position": "distance", "division_axis": "degrees", "presence": "difference in share"}


def variances(lineage: Lineage, values: Floats) -> list[tuple[Floats, Floats]]:
    """Within and between lineages in each frame, for the founders of each depth."""
    return [variance_over_time(lineage, values, founder_of(lineage.cells, depth)) for depth in DEPTHS]


def gene_content(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str, inferred: bool) -> dict:
    """A gene's probability and states, or else its measured score. Levels are percentages by row."""
    if inferred:
        states = read_states(snapshot, specimen, lineage, gene)
        levels, more = states.probability, {"state": states.state, "evidence": states.evidence}
    else:
        levels, more = read_values(snapshot, specimen, lineage, gene, "score"), {}
    percent = np.nan_to_num(np.round(levels * 100), nan=UNKNOWN).astype(np.uint8)
    return {"percent": percent, "variance": variances(lineage, levels), **more}


def stereotypy(snapshot: Snapshot, specimen: str, lineage: Lineage, covariance: Floats) -> dict[str, Floats]:
    """For each canonical cell, the SD between embryos of its position and of its division, and its presence."""
    table = snapshot.read("canonical_cells", specimen).sort_by("cell")
    variance = means(lineage.cell, np.trace(covariance, axis1=1, axis2=2), len(lineage.cells))
    return {
        "spread": np.sqrt(variance),
        "timing": table["division_time_sd"].to_numpy(),
        "presence": table["presence"].to_numpy(),
    }


def level_content(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> dict[str, Floats]:
    levels = read_levels(snapshot, specimen, lineage, gene)
    return {"level": levels.level, "sd": levels.sd}


def annotation_content(snapshot: Snapshot, specimen: str, lineage: Lineage) -> dict[str, dict[str, Any]]:
    """For each key: its `values`, and for each cell the place among them of its commonest, with that one's share."""
    if not has_annotations(snapshot):
        return {}
    session = Session(Snapshot(snapshot.root, snapshot.manifest, filesystem=snapshot.filesystem))
    query = """SELECT DISTINCT ON (key, cell) key, cell, value, share FROM cell_annotations WHERE specimen = ?
        ORDER BY key, cell, share DESC, value"""
    table, content = session.relation(query, [specimen]).to_arrow_table(), {}
    for key in table["key"].unique().to_pylist():
        rows = table.filter(pc.field("key") == key)
        values, codes = np.unique(rows["value"].to_numpy(), return_inverse=True)
        value, share = np.full(len(lineage.cells), -1), np.zeros(len(lineage.cells))
        value[rows["cell"]], share[rows["cell"]] = codes, rows["share"]
        content[key] = {"values": values.tolist(), "value": value, "share": share}
    return content


def difference_tests(snapshot: Snapshot, lineage: Lineage) -> dict[str, dict[str, Any]]:
    """By the title of each test that is about some of these cells: their `effect` and `q`, and what the effect is.

    The test of a clade colours its cells, those of a smaller clade last.
    """
    cells, found = lineage.cells, defaultdict(list)
    if not len(table := snapshot.read("differences").filter(pc.field("level") != "embryo")):
        return {}
    named = {name_key(name): cell for cell, name in enumerate(cells.name) if name}
    several = len(table["comparison"].unique()) > 1
    for row in table.to_pylist():
        if (cell := named.get(name_key(row["name"]))) is not None:
            what = row["gene"] or row["measure"].replace("_", " ")
            title = f"{row['condition']}: {what} by {row['level']}" + f" ({row['comparison']})" * several
            found[title].append((cell, row))
    tests = {}
    for title, rows in found.items():
        effect, q = np.full((2, len(cells)), np.nan)
        for cell, row in sorted(rows, key=lambda pair: pair[0]):
            span = slice(cell, cells.subtree_end[cell] if row["level"] == "clade" else cell + 1)
            effect[span], q[span] = row["effect"], np.nan if row["q"] is None else row["q"]
        tests[title] = {"effect": effect, "q": q, "unit": EFFECTS.get(rows[0][1]["measure"], "log2 ratio")}
    return tests
