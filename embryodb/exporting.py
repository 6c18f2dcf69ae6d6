"""The `export` command: one specimen, in another program's format."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from embryodb.atlas import AtlasLike, open
from embryodb.errors import EmbryoDBError, listing
from embryodb.store.outputs import new_output
from embryodb.store.snapshot import Snapshot


@dataclass(frozen=True)
class Export:
    """A writer, as `module:function` within this package.

    One in `formats` takes `(lineage, out)`, and any other `(snapshot, specimen, out)`. It makes the file or
    folder `out`, may take the options `time` and `genes`, and may return a list of what it had to leave out.
    """

    function: str
    suffixes: tuple[str, ...] = ()  # that choose this format when none is given
    folder: bool = False

    def load(self) -> Callable[..., list[str] | None]:
        module, _, name = self.function.partition(":")
        return getattr(import_module(f"embryodb.{module}"), name)


EXPORTS = {
    "geff": Export("formats.geff_writer:write", (".geff",), folder=True),
    "trackmate": Export("formats.trackmate_writer:write", (".xml",)),
    "mamut": Export("formats.trackmate_writer:write"),
    "ctc": Export("formats.ctc_writer:write", folder=True),
    "napari": Export("formats.table_writers:write_napari"),
    "csv": Export("formats.table_writers:write_csv", (".csv",)),
    "parquet": Export("formats.table_writers:write_parquet", (".parquet",)),
    "newick": Export("formats.newick:write", (".nwk", ".newick", ".tre")),
    "labels": Export("imaging.export:export_labels"),
    "image": Export("imaging.export:export_image"),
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
            for pixels; h5ad, imputed or novosparc for expression. By default, what the suffix of OUT says.
        time: For expression, the moment to write, such as 16h.
        gene: For expression, a gene to write. By default all.
    """
    snapshot, out = open(atlas).snapshot, Path(out).expanduser().absolute()
    snapshot.require(specimen)
    name = _choose(format, out)
    chosen = EXPORTS[name]
    options: dict[str, Any] = {"time": time} if time is not None else {}
    options |= {"genes": [gene] if isinstance(gene, str) else list(gene)} if gene else {}
    for key in options.keys() - inspect.signature(chosen.load()).parameters.keys():
        raise EmbryoDBError(f"--{key.removesuffix('s')} does not apply to the format {name}. Leave it out.")
    with new_output(out, snapshot, folder=chosen.folder) as staged:
        if chosen.function.startswith("formats."):
            left_out = _write_lineage(chosen.load(), snapshot, specimen, staged)
        else:
            left_out = chosen.load()(snapshot, specimen, staged, **options)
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


def _write_lineage(
    write: Callable[..., list[str] | None], snapshot: Snapshot, specimen: str, out: Path
) -> list[str] | None:
    from embryodb.store.specimens import read_lineage, read_specimen

    lineage = read_lineage(snapshot, specimen, features=True)
    if not len(lineage):
        raise EmbryoDBError(f"{specimen} has no nuclei yet. Segment it, or give its masks to `add-labels`.")
    if read_specimen(snapshot, specimen).kind == "canonical":  # its names are its own, not guesses
        lineage = replace(lineage, cells=replace(lineage.cells, given_name=lineage.cells.name))
    if lineage.label is not None and "masks" in inspect.signature(write).parameters:
        from embryodb.imaging.stored import open_labels

        return write(lineage, out, masks=open_labels(snapshot, specimen))
    return write(lineage, out)
