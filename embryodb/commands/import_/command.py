"""The options of `import`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.import_.report import ImportReport
from embryodb.commands.import_.sample import Sample, parse
from embryodb.commands.import_.sheet import read_sheet
from embryodb.commands.import_.writer import import_samples
from embryodb.core.errors import EmbryoDBError
from embryodb.store.unresolved import unresolved_curation


def import_(
    atlas: AtlasLike,
    *files: str | Path,
    sheet: str | Path | None = None,
    name: str | None = None,
    fixed: bool = False,
    gene: Sequence[str] = (),
    voxel_size: str | float | tuple[float, ...] | None = None,
    units: str | None = None,
    rescale: bool = False,
    frame_minutes: str | float | None = None,
    start_time: str | float | None = None,
    stage: str | float | None = None,
    temperature: str | float | None = None,
    species: str | None = None,
    replicate: str | None = None,
    until_frame: int | None = None,
    links: str | Path | None = None,
    founders: str | None = None,
    labels: str | Path | None = None,
    cell_labels: str | Path | None = None,
    nuclei_channel: str | int | None = None,
    gene_region: Literal["nucleus", "cell", "grown"] | None = None,
    axes: str | None = None,
    series: int | None = None,
    link: bool = False,
    masks_only: bool = False,
    replace: bool = False,
) -> ImportReport:
    """Add tracks, points or images to an atlas, which is made if it is not there.

    Each file becomes a specimen, and its format is told from its content. All are imported, or none.

    Args:
        files: Files or folders, one for each specimen.
        sheet: A CSV or xlsx with a row for each file, and these options as columns. Options given here fill
            its empty cells, and its other columns become the specimens' own.
        name: The specimen's name. By default the file's, less known suffixes.
        fixed: These are the points or the image of a fixed specimen.
        gene: A gene that was measured, as G or G=COLUMN_OR_CHANNEL. May be repeated.
        voxel_size: Z,Y,X in micrometres, for an image or for positions in voxels.
        units: The unit of positions whose file states none: um, nm, mm or pixels.
        rescale: Apply --voxel-size although the file says that its positions are calibrated.
        frame_minutes: The time between frames: minutes, or a time such as 90s.
        start_time: From fertilisation to the first frame: minutes, or a time such as 5h.
        stage: A fixed specimen's age: minutes, or a time such as 16h.
        temperature: At which it developed, in degrees Celsius.
        species: Free text.
        replicate: Free text.
        until_frame: Leave out the frames after this one.
        links: The table of links for a TrackMate or Mastodon table of spots. By default the one beside it.
        founders: A tag set or column of text whose values name the cells that first carry them.
        labels: An image's nucleus masks.
        cell_labels: An image's whole-cell masks, for cell volumes and contacts.
        nuclei_channel: The name or number of the channel that shows the nuclei.
        gene_region: Where genes are measured: in the nucleus, the cell, or the nucleus grown outwards.
        axes: An image's axes, such as TYX, where the file does not say.
        series: Which image of a file that holds several.
        link: Leave an OME-Zarr where it is, in a folder or at a URL, and link to it.
        masks_only: The files are masks of nuclei that have no image.
        replace: Replace a specimen of the same name. What was derived from it is retired; curation stays.
    """
    options = dict(locals())
    given = {
        option: parse(option, value, "--" + option.replace("_", "-"))
        for option, value in options.items()
        if option not in ("atlas", "files", "sheet") and value is not None and value is not False
    }
    if labels is not None and not files and sheet is None:
        files, given["masks_only"] = (given.pop("labels"),), True
    samples = [Sample(parse("file", file, "FILE"), **given) for file in files]
    if sheet is not None:
        samples += read_sheet(parse("file", sheet, "--sheet"), given)
    if not samples:
        raise EmbryoDBError(
            "There is nothing to import. Give the atlas and then files, as in: import my.atlas tracks.xml"
        )
    if len(samples) > 1 and (single := given.keys() & {"labels", "cell_labels", "links"}):
        raise EmbryoDBError(
            f"--{min(single).replace('_', '-')} belongs to one file. For several, use --sheet."
        )
    return commit_samples(atlas, samples, {"files": files, "sheet": sheet, **given})


def commit_samples(atlas: AtlasLike, samples: list[Sample], parameters: dict[str, object]) -> ImportReport:
    with transaction(atlas, "import", parameters, create=True) as begun:
        imported = import_samples(begun, samples)
        replaced = any(one.specimen in begun.snapshot.specimens for one in imported)
        return ImportReport(imported, unresolved_curation(begun.staged) if replaced else [])
