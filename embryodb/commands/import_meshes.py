"""A frame's meshes out to Blender as glTF, and back.

Blender keeps an object's name but, by default, not its properties. So names alone say which nucleus an object
shows, and the name of the object above them all says which frame.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.report import Report
from embryodb.core.text import counted
from embryodb.formats import gltf
from embryodb.query.session import rows_at_time
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.genes import is_expressed, measured_genes, read_states, read_values
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage
from embryodb.viewer import palettes, tree
from embryodb.viewer.meshes import drawn_radii, frame_meshes, sphere

VERTICES = 2_000_000  # of the meshes of masks
LONGEST_NAME = 63  # bytes, in Blender
MOST_GENES = 3


def export_meshes(
    snapshot: Snapshot, specimen: str, out: Path, time: str | float | None = None, genes: Sequence[str] = ()
) -> None:
    """Write one frame, by default the last, coloured by founder or by which of the genes are on."""
    lineage = read_lineage(snapshot, specimen)
    rows = _rows(snapshot, specimen, lineage, time)
    frame = int(lineage.frame[rows[0]])
    shapes, scenery = frame_meshes(snapshot, specimen, lineage, frame, VERTICES)
    ball, faces = sphere()
    colours = _colours(snapshot, specimen, lineage, rows, genes)
    meshes = []
    for row, name, radius, colour in zip(
        rows, _names(lineage, rows), drawn_radii(lineage, rows), colours, strict=True
    ):
        shape = shapes.get(row) or gltf.Mesh("", lineage.position[row] + radius * ball, faces)
        properties = {
            "cell": int(lineage.cell[row]),
            "cell_name": lineage.cells.name[lineage.cell[row]] or "",
            "source_id": lineage.source_ids[row].as_py(),
        }
        meshes.append(replace(shape, name=name, colour=colour, properties=properties))
    gltf.write([*meshes, *scenery], out, f"frame {frame} of {specimen}")


def _rows(snapshot: Snapshot, specimen: str, lineage: Lineage, time: str | float | None) -> Ints:
    if not len(lineage):
        raise EmbryoDBError(f"{specimen} has no nuclei yet. Segment it first.")
    if time is None:
        return lineage.rows_at(lineage.frame.max())
    if not len(rows := rows_at_time(snapshot, specimen, lineage, time)):
        raise EmbryoDBError(f"{specimen} has no nuclei at time {time}. Give another --time.")
    return rows


def _names(lineage: Lineage, rows: Ints) -> list[str]:
    """A cell's name if Blender can keep it and no other has it, and else the nucleus's id."""
    names = lineage.cells.name[lineage.cell[rows]]
    uses = Counter(names)
    return [
        name if name and uses[name] == 1 and len(name.encode()) <= LONGEST_NAME else f"nucleus {nucleus}"
        for name, nucleus in zip(names, lineage.nucleus[rows], strict=True)
    ]


def _colours(
    snapshot: Snapshot, specimen: str, lineage: Lineage, rows: Ints, genes: Sequence[str]
) -> list[str]:
    if len(genes) > MOST_GENES:
        raise EmbryoDBError(f"Colours can show {MOST_GENES} genes at once. Give fewer.")
    if not genes:
        founder = tree.founder_colours(lineage.cells, tree.usual_depth(lineage.cells))[lineage.cell[rows]]
        return [(*palettes.CATEGORIES, palettes.NEUTRAL)[index] for index in founder]
    on = np.zeros(len(rows))
    for bit, gene in enumerate(measured_genes(snapshot, specimen, genes)):
        if is_expressed(snapshot, specimen, gene):
            known = read_states(snapshot, specimen, lineage, gene)
            state = np.where(known.evidence == EVIDENCE.index("prior"), np.nan, known.state)
        else:
            state = np.round(read_values(snapshot, specimen, lineage, gene, "score"))
        on += 2**bit * state[rows]
    return [palettes.MISSING if np.isnan(bits) else palettes.GENES[int(bits)] for bits in on]


@dataclass(frozen=True)
class ImportedMeshes(Report):
    specimen: str
    frame: int
    nuclei: int  # that got a mesh
    scenery: list[str]  # the names of the objects that show no nucleus

    def __str__(self) -> str:
        shown = f"Frame {self.frame} of {self.specimen} has new meshes for {counted(self.nuclei, 'nucleus', 'nuclei')}."
        return f"{shown}\nKept as scenery: {listing(self.scenery)}." if self.scenery else shown


def import_meshes(
    atlas: AtlasLike, specimen: str, file: Path, *, time: str | float | None = None
) -> ImportedMeshes:
    """Show meshes from Blender in the viewer, in place of those that were imported for the frame before.

    An object that is named as `export` names it stands for that nucleus, and any other is scenery. Positions
    and volumes in the tables stay as they are.

    Args:
        specimen: The specimen that they show.
        file: A .glb or .gltf file.
        time: The time that they show, such as 16h. By default, the frame that they were exported from.
    """
    meshes = gltf.read(file := Path(file).expanduser())
    with transaction(atlas, "import-meshes", {"specimen": specimen, "file": file.name, "time": time}) as run:
        lineage = read_lineage(run.snapshot, specimen)
        rows = _rows(run.snapshot, specimen, lineage, time)
        if time is None:
            rows = _exported_rows(file, meshes, specimen, lineage)
        frame = int(lineage.frame[rows[0]])
        names, sources = _distinct([mesh.name for mesh in meshes]), _sources(meshes, lineage, rows)
        columns = {
            "frame": [frame] * len(meshes),
            "name": names,
            "source_id": sources,
            "colour": [mesh.colour for mesh in meshes],
            "vertices": [mesh.vertices.ravel().astype(np.float32) for mesh in meshes],
            "faces": [mesh.faces.ravel().astype(np.int32) for mesh in meshes],
        }
        run.put("meshes", columns, specimen=specimen, name=str(frame))
    scenery = [name for name, source in zip(names, sources, strict=True) if source is None]
    return ImportedMeshes(specimen, frame, len(meshes) - len(scenery), scenery)


def _exported_rows(file: Path, meshes: list[gltf.Mesh], specimen: str, lineage: Lineage) -> Ints:
    """The rows of the frame that the file names, or of the only one."""
    groups = {mesh.group for mesh in meshes}
    named = [found for group in groups if (found := re.fullmatch(r"frame (-?\d{1,9}) of (.+?)", group))]
    if len(named) == 1:
        source = named[0][2]
        whole = len(named[0][0].encode()) < LONGEST_NAME - 3  # else Blender may have cut it
        if not (source == specimen if whole else specimen.startswith(source)):
            raise EmbryoDBError(f"{file} was exported from {source}. To use it for {specimen}, give --time.")
        if len(rows := lineage.rows_at(int(named[0][1]))):
            return rows
    if np.ptp(lineage.frame):
        raise EmbryoDBError(f"{file} does not say which frame of {specimen} it shows. Give --time.")
    return np.arange(len(lineage))


def _sources(meshes: list[gltf.Mesh], lineage: Lineage, rows: Ints) -> list[str | None]:
    """Each mesh's nucleus, once each. Blender numbers a name that is taken, so the plain one goes first."""
    row_of = {f"nucleus {lineage.nucleus[row]}": row for row in rows} | dict(
        zip(_names(lineage, rows), rows, strict=True)
    )
    chosen: dict[int, int] = {}
    for suffix in ("$", r"\.\d{3}$"):
        for index, mesh in enumerate(meshes):
            if (row := row_of.get(re.sub(suffix, "", mesh.name))) is not None:
                chosen.setdefault(row, index)
    sources = {index: lineage.source_ids[row].as_py() for row, index in reversed(chosen.items())}
    return [sources.get(index) for index in range(len(meshes))]


def _distinct(names: list[str]) -> list[str]:
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} #{index}" for index, name in enumerate(names, 1)]
