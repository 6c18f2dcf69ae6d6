"""The `export` command: one specimen, in another program's format."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from embryodb.atlas import AtlasLike, open
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.files import new_output
from embryodb.core.lineage import Lineage
from embryodb.core.options import several
from embryodb.core.report import Report
from embryodb.store.genes import VALUES, is_expressed, measured_genes, read_states, read_values
from embryodb.store.images import open_labels, stored_levels
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen


@dataclass(frozen=True)
class Export:
    """A writer, as `module:function` within this package. It makes the file or folder `out`.

    It may return a list of what it had to leave out. What it `takes` is one of:
        snapshot: `(snapshot, specimen, out)`, and the options `time`, `genes` and `card` if it names them.
        features: `(lineage, out)`, where genes are among the features, and `about` if it names it.
        tree: `(lineage, out)`, and the specimen's `masks` if it names them.
    """

    function: str
    suffixes: tuple[str, ...] = ()  # that choose this format when none is given
    folder: bool = False
    takes: Literal["snapshot", "features", "tree"] = "snapshot"
    names: bool = True  # whether it holds the names of cells
    positions: bool = True  # whether it needs them

    def load(self) -> Callable[..., list[str] | None]:
        module, _, name = self.function.partition(":")
        return getattr(import_module(f"embryodb.{module}"), name)


DESCRIPTIVE = ("species", "temperature_c", "replicate")  # columns of `specimens` that go out with own ones
PIXELS = (".tif", ".tiff", ".zarr")
EXPORTS = {
    "geff": Export("formats.tracks.geff:write", (".geff",), folder=True, takes="features"),
    "trackmate": Export("formats.tracks.trackmate:write", (".xml",), takes="features"),
    "mamut": Export("formats.tracks.trackmate:write", takes="features"),
    "ctc": Export("formats.tracks.ctc:write", folder=True, takes="tree", names=False),
    "napari": Export("formats.tables.nuclei:write_napari", takes="tree", names=False),
    "csv": Export("formats.tables.nuclei:write_csv", (".csv",), takes="features", positions=False),
    "parquet": Export(
        "formats.tables.nuclei:write_parquet", (".parquet",), takes="features", positions=False
    ),
    "newick": Export(
        "formats.tracks.newick:write", (".nwk", ".newick", ".tre"), takes="tree", positions=False
    ),
    "reference": Export("commands.references:export_reference", (".reference",)),
    "labels": Export("commands.export.images:export_labels", PIXELS),
    "image": Export("commands.export.images:export_image", PIXELS),
    "gltf": Export("commands.import_meshes:export_meshes", (".glb", ".gltf")),
    "h5ad": Export("commands.export.expression:write_h5ad", (".h5ad",)),
    "imputed": Export("commands.export.expression:write_imputed"),
    "posterior": Export("commands.export.expression:write_posterior"),
    "novosparc": Export("commands.export.expression:write_novosparc", folder=True),
}


@dataclass(frozen=True)
class Exported(Report):
    specimen: str
    format: str
    path: Path
    left_out: list[str]  # what the format cannot hold

    def __str__(self) -> str:
        wrote = f"Wrote {self.specimen} to {self.path} as {self.format}."
        lost = f"\nLeft out, as this format cannot hold it: {listing(self.left_out)}."
        return wrote + lost * bool(self.left_out)


def export(
    atlas: AtlasLike,
    specimen: str,
    out: str | Path,
    *,
    format: str | None = None,
    time: str | float | None = None,
    gene: str | Sequence[str] = (),
    card: str | Path | None = None,
) -> Exported:
    """Write a live, fixed or canonical specimen in another program's format.

    Args:
        specimen: Its name.
        out: A new file or folder. Nothing that exists is replaced.
        format: geff, trackmate, mamut, ctc, napari, csv, parquet or newick for the lineage; labels or image
            for pixels, as TIFF or, if OUT ends in .zarr, OME-Zarr; gltf for meshes; h5ad, imputed, posterior or
            novosparc for expression; reference for a canonical specimen without its members, to give to others.
            By default, what the suffix of OUT says.
        time: For expression and meshes, the time to write, such as 16h.
        gene: A gene to write, in a format that holds genes. By default all. Meshes are coloured by it.
        card: For a reference, a TOML file with its `description`, `sources`, `terms` and `accuracy`.
    """
    snapshot, out = open(atlas).snapshot, Path(out).expanduser().absolute()
    snapshot.require(specimen)
    name = _choose(format, out, snapshot, specimen)
    chosen = EXPORTS[name]
    write = chosen.load()
    given = {"time": time, "genes": several(gene) or None, "card": card}
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    accepted = {*inspect.signature(write).parameters, *(["genes"] if chosen.takes == "features" else [])}
    if unused := sorted(options.keys() - accepted):
        raise EmbryoDBError(
            f"--{unused[0].removesuffix('s')} does not apply to the format {name}. Leave it out."
        )
    with new_output(out, snapshot.root, folder=chosen.folder) as staged:
        if chosen.takes == "snapshot":
            left_out = write(snapshot, specimen, staged, **options)
        else:
            lineage = _lineage(snapshot, specimen)
            if chosen.positions:
                lineage.require_positions(specimen, f"export as {name}")
            left_out = _unwritten(chosen, snapshot, specimen, lineage)
            if chosen.takes == "features":
                lineage = _with_genes(snapshot, specimen, lineage, **options)
            others: dict[str, Any] = {"masks": open_labels(snapshot, specimen)} if "masks" in accepted else {}
            if "about" in accepted:
                row = read_specimen(snapshot, specimen)
                others["about"] = {name: getattr(row, name) for name in DESCRIPTIVE} | dict(row.own)
            left_out += write(lineage, staged, **others) or []
    return Exported(specimen, name, out, left_out or [])


def _choose(format: str | None, out: Path, snapshot: Snapshot, specimen: str) -> str:
    fitting = [name for name, known in EXPORTS.items() if out.name.lower().endswith(known.suffixes)]
    if not format and fitting == ["labels", "image"]:
        there = {"labels": open_labels(snapshot, specimen), "image": stored_levels(snapshot, specimen)}
        fitting = [name for name in fitting if there[name]] or ["image"]
    if format and format.lower() in EXPORTS:
        return format.lower()
    if not format and len(fitting) == 1:
        return fitting[0]
    fault = f"There is no format {format!r}" if format else f"The name {out.name} does not tell the format"
    raise EmbryoDBError(
        f"{fault}. Give --format with one of: {', '.join((not format and fitting) or EXPORTS)}."
    )


def _unwritten(chosen: Export, snapshot: Snapshot, specimen: str, lineage: Lineage) -> list[str]:
    """What a specimen has that a format of lineages has no place for."""
    lost = {
        "names": not chosen.names and lineage.cells.name.any(),
        "features": chosen.takes == "tree" and lineage.features,
        "genes": chosen.takes == "tree" and measured_genes(snapshot, specimen),
        "contacts": snapshot.parts("contacts", specimen),
    }
    return [what for what, there in lost.items() if there]


def _lineage(snapshot: Snapshot, specimen: str) -> Lineage:
    lineage = read_lineage(snapshot, specimen, features=True)
    if not len(lineage):
        raise EmbryoDBError(f"{specimen} has no nuclei yet. Segment it, or give its masks to `add-labels`.")
    if read_specimen(snapshot, specimen).kind == "canonical":  # its names are its own, not guesses
        return replace(lineage, cells=replace(lineage.cells, given_name=lineage.cells.name))
    return lineage


def _with_genes(snapshot: Snapshot, specimen: str, lineage: Lineage, genes: Sequence[str] = ()) -> Lineage:
    """With the features `G`, for what was measured of each gene, and `G_on`, for the probability that it is on."""
    columns = {}
    for gene in measured_genes(snapshot, specimen, genes):
        if snapshot.parts(VALUES, specimen, gene=gene):
            values = read_values(snapshot, specimen, lineage, gene, "value")
            columns[gene] = pa.array(values.astype("float32"), from_pandas=True)
        if is_expressed(snapshot, specimen, gene):
            columns[f"{gene}_on"] = pa.array(read_states(snapshot, specimen, lineage, gene).probability)
    others = {f"source_{key}" if key in columns else key: values for key, values in lineage.features.items()}
    return replace(lineage, features=columns | others)
