"""The `export` command: one specimen, in another program's format."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from embryodb.atlas import AtlasLike, open
from embryodb.errors import EmbryoDBError, listing
from embryodb.expression.spans import read_probability
from embryodb.imaging.stored import open_labels
from embryodb.lineage import Lineage
from embryodb.scrna.stains import measured_genes
from embryodb.store.outputs import new_output
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen


@dataclass(frozen=True)
class Export:
    """A writer, as `module:function` within this package. It makes the file or folder `out`.

    It may return a list of what it had to leave out. What it `takes` is one of:
        snapshot: `(snapshot, specimen, out)`, and the options `time` and `genes` if it names them.
        features: `(lineage, out)`, where genes are among the features.
        tree: `(lineage, out)`, and the specimen's `masks` if it names them.
    """

    function: str
    suffixes: tuple[str, ...] = ()  # that choose this format when none is given
    folder: bool = False
    takes: Literal["snapshot", "features", "tree"] = "snapshot"

    def load(self) -> Callable[..., list[str] | None]:
        module, _, name = self.function.partition(":")
        return getattr(import_module(f"embryodb.{module}"), name)


EXPORTS = {
    "geff": Export("formats.geff_writer:write", (".geff",), folder=True, takes="features"),
    "trackmate": Export("formats.trackmate_writer:write", (".xml",), takes="features"),
    "mamut": Export("formats.trackmate_writer:write", takes="features"),
    "ctc": Export("formats.ctc_writer:write", folder=True, takes="tree"),
    "napari": Export("formats.table_writers:write_napari", takes="tree"),
    "csv": Export("formats.table_writers:write_csv", (".csv",), takes="features"),
    "parquet": Export("formats.table_writers:write_parquet", (".parquet",), takes="features"),
    "newick": Export("formats.newick:write", (".nwk", ".newick", ".tre"), takes="tree"),
    "labels": Export("imaging.export:export_labels"),
    "image": Export("imaging.export:export_image"),
    "gltf": Export("viewer.blender:export_meshes", (".glb", ".gltf")),
    "h5ad": Export("scrna.export:write_h5ad", (".h5ad",)),
    "imputed": Export("scrna.export:write_imputed"),
    "novosparc": Export("scrna.export:write_novosparc", folder=True),
}


@dataclass(frozen=True)
class Exported:
    specimen: str
    format: str
    path: Path
    left_out: list[str]  # what the format cannot hold

    def __str__(self) -> str:
        wrote = f"Wrote {self.specimen} to {self.path} as {self.format}."
        return (
            f"{wrote}\nLeft out, as this format cannot hold it: {listing(self.left_out)}."
            if self.left_out
            else wrote
        )


def export(
    atlas: AtlasLike,
    specimen: str,
    out: Path,
    *,
    format: str | None = None,
    time: str | float | None = None,
    gene: Sequence[str] = (),
) -> Exported:
    """Write a live, fixed or canonical specimen in another program's format.

    Args:
        specimen: Its name.
        out: A new file or folder. Nothing that exists is replaced.
        format: geff, trackmate, mamut, ctc, napari, csv, parquet or newick for the lineage; labels or image
            for pixels; gltf for meshes; h5ad, imputed or novosparc for expression. By default, what the suffix
            of OUT says.
        time: For expression and meshes, the moment to write, such as 16h.
        gene: A gene to write, in a format that holds genes. By default all. Meshes are coloured by it.
    """
    snapshot, out = open(atlas).snapshot, Path(out).expanduser().absolute()
    snapshot.require(specimen)
    name = _choose(format, out)
    chosen = EXPORTS[name]
    write = chosen.load()
    given = {"time": time, "genes": ([gene] if isinstance(gene, str) else list(gene)) or None}
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    accepted = {*inspect.signature(write).parameters, *(["genes"] if chosen.takes == "features" else [])}
    if unused := sorted(options.keys() - accepted):
        raise EmbryoDBError(
            f"--{unused[0].removesuffix('s')} does not apply to the format {name}. Leave it out."
        )
    with new_output(out, snapshot, folder=chosen.folder) as staged:
        if chosen.takes == "snapshot":
            left_out = write(snapshot, specimen, staged, **options)
        elif chosen.takes == "features":
            left_out = write(_with_genes(snapshot, specimen, _lineage(snapshot, specimen), **options), staged)
        else:
            masks = {"masks": open_labels(snapshot, specimen)} if "masks" in accepted else {}
            left_out = write(_lineage(snapshot, specimen), staged, **masks)
    return Exported(specimen, name, out, left_out or [])


def _choose(format: str | None, out: Path) -> str:
    fitting = (name for name, known in EXPORTS.items() if out.name.lower().endswith(known.suffixes))
    name = format.lower() if format else next(fitting, "")
    if name not in EXPORTS:
        fault = (
            f"There is no format {format!r}" if format else f"The name {out.name} does not tell the format"
        )
        raise EmbryoDBError(f"{fault}. Give --format with one of: {', '.join(EXPORTS)}.")
    return name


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
        if len(measured := snapshot.read("expression_values", specimen, gene=gene)):
            rows = pc.index_in(lineage.nucleus, measured["nucleus"].combine_chunks())
            columns[gene] = measured["value"].combine_chunks().take(rows)
        if snapshot.parts("expression_spans", specimen, gene=gene):
            columns[f"{gene}_on"] = pa.array(read_probability(snapshot, specimen, lineage, gene))
    others = {f"source_{key}" if key in columns else key: values for key, values in lineage.features.items()}
    return replace(lineage, features=columns | others)
