"""The `import` command. Specimens are read and written in turn, so that memory does not grow with their number."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Protocol

import pyarrow as pa

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.import_.planning import Job, Names, is_whole, naming, plan
from embryodb.commands.import_.reading import Contents, calibrated, read_embryos
from embryodb.commands.import_.sample import (
    IN_MEMORY,
    Sample,
    Timing,
    column_entries,
    own_column,
    parse,
    read_sheet,
    with_columns,
)
from embryodb.commands.values import store_values
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.forest import child_counts
from embryodb.core.options import several
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.core.text import counted
from embryodb.formats.images import address_of, is_image
from embryodb.formats.registry import Embryo
from embryodb.spec import IMAGES, TABLES
from embryodb.store.choices import choice, remember
from embryodb.store.curation import unresolved_curation
from embryodb.store.specimens import Specimen, read_specimen, write_lineage, write_specimen
from embryodb.store.transaction import Transaction

VOXELS = "Not calibrated in space, so in voxels. Run `embryodb annotate` with --voxel-size Z,Y,X"
FRAMES = "Not calibrated in time, so in frames. Run `embryodb annotate` with --frame-minutes"
UNLINKED = "Some nuclei are unlinked, as the file does not say which follows which. Run `embryodb track`"
EMPTY = "No nuclei yet. Run `embryodb segment`; or, if the file holds masks, import it with --masks-only"


@dataclass(frozen=True)
class Imported:
    specimen: str
    kind: str
    frames: int
    nuclei: int
    links: int
    divisions: int
    genes: tuple[str, ...]
    space_calibrated: bool
    time_calibrated: bool
    source: str  # the format, or an image's shape
    notes: Mapping[str, int]  # what was left out or changed, and how often
    warnings: tuple[str, ...] = ()  # what may not be what the user meant
    own: tuple[str, ...] = ()  # the columns of a sheet that are no options
    stated: tuple[str, ...] = ()  # what the file says of the whole specimen


@dataclass(frozen=True)
class ImportReport(Report):
    specimens: list[Imported]
    unresolved: list[str]  # curation that no longer finds its cells

    def records(self) -> Iterator[Record]:
        for one in self.specimens:
            counts = {name: getattr(one, name) for name in ("specimen", "kind", "frames", "nuclei", "links")}
            yield counts | {"divisions": one.divisions, "genes": listing(one.genes), "read as": one.source}

    def __str__(self) -> str:
        lines = [f"Imported {counted(len(self.specimens), 'specimen')}.", super().__str__()]
        return "\n".join(lines + self._notes() + self._advice() + self.unresolved)

    def _notes(self) -> list[str]:
        notes: dict[str, dict[str, int]] = defaultdict(dict)
        for one in self.specimens:
            for note, count in one.notes.items():
                notes[note][one.specimen] = count
        rows = []
        for note, counts in notes.items():
            each = listing((f"{name}: {count}" for name, count in counts.items()), 3)
            rows.append((sum(counts.values()), f"{note} ({each})" if len(self.specimens) > 1 else note))
        lines = [f"{count:5}  {note}" for count, note in rows]
        return ["", "count  left out or changed", *lines] if lines else []

    def _advice(self) -> list[str]:
        """What to do next, with the specimens that it is for."""
        advice: dict[str, list[str]] = defaultdict(list)
        for one in self.specimens:
            wanting = {VOXELS: not one.space_calibrated, FRAMES: one.frames > 1 and not one.time_calibrated}
            wanting |= {EMPTY: not one.nuclei, UNLINKED: any("unlinked" in note for note in one.notes)}
            wanting |= dict.fromkeys(one.warnings, True)
            for text in filter(wanting.get, wanting):
                advice[text].append(one.specimen)
        lines = [f"{listing(names)}: {text}." for text, names in advice.items()]
        if own := dict.fromkeys(column for one in self.specimens for column in one.own):
            lines.append(f"These columns are no options, and were stored in `specimens`: {listing(own, 20)}.")
        if stated := dict.fromkeys(column for one in self.specimens for column in one.stated):
            lines.append(
                f"These describe whole specimens, and are columns of `specimens`: {listing(stated, 20)}."
            )
        return ["", *lines] * bool(lines)


AHEAD, SMALL = 2, 2**23  # so many files below so many bytes are read while another is written
SETTABLE = {
    key: key.removesuffix("_c") for key in ("species", "replicate", "stage", "start_time", "temperature_c")
}


class DataFrame(Protocol):
    """A pandas DataFrame."""

    def to_parquet(self, *args: Any, **kwargs: Any) -> Any: ...


def import_(
    atlas: AtlasLike,
    *files: str | Path | DataFrame | Sequence[str | Path],
    sheet: str | Path | None = None,
    name: str | None = None,
    fixed: bool = False,
    gene: str | Sequence[str] = (),
    voxel_size: str | float | tuple[float, ...] | None = None,
    units: str | None = None,
    rescale: bool = False,
    frame_minutes: str | float | None = None,
    start_time: str | float | None = None,
    stage: str | float | None = None,
    temperature: str | float | None = None,
    species: str | None = None,
    replicate: str | None = None,
    set: str | Sequence[str] | Mapping[str, object] = (),
    split_by: str | Sequence[str] = (),
    timing: Timing | None = None,
    until_frame: int | None = None,
    links: str | Path | None = None,
    founders: str | None = None,
    labels: str | Path | None = None,
    cell_labels: str | Path | None = None,
    nuclei_channel: str | int | None = None,
    gene_region: Literal["nucleus", "cell", "grown"] | None = None,
    axes: str | None = None,
    series: int | None = None,
    only: str | Sequence[str] = (),
    link: bool = False,
    masks_only: bool = False,
    replace: bool = False,
) -> ImportReport:
    """Add tracks, points, images, a reference or another atlas to an atlas, which is made if it is not there.

    Each file becomes a specimen, or several if it holds several. Its format is told from its content. All are
    imported, or none.

    Args:
        files: Files or folders, another atlas, or a reference by its name, path or URL. In Python, also
            a list of them, or a DataFrame with `name`.
        sheet: A CSV or xlsx with a row for each file, and these options as columns. Options given here fill
            its empty cells, and its other columns become the specimens' own.
        name: The specimen's name. By default the file's, less known suffixes. Where a file holds several,
            this goes before each one's name in the file.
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
        set: A column of `specimens` of your own, as COLUMN=VALUE. May be repeated.
        split_by: A column that tells a table's specimens apart, if it is no usual one such as embryo, sample
            or ImageNumber. May be repeated.
        timing: Whether a table of cells holds the times of divisions or the lengths of cycles, where its
            numbers do not show it.
        until_frame: Leave out the frames after this one.
        links: The table of links for a TrackMate or Mastodon table of spots. By default the one beside it.
        founders: A tag set or column of text whose values name the cells that first carry them.
        labels: An image's nucleus masks.
        cell_labels: An image's whole-cell masks, for cell volumes and contacts.
        nuclei_channel: The name or number of the channel that shows the nuclei.
        gene_region: Where genes are measured: in the nucleus, the cell, or the nucleus grown outwards.
        axes: An image's axes, such as TYX, where the file does not say.
        series: Import only this specimen of a file that holds several, counting from 0.
        only: Of another atlas, import only this specimen. A pool brings its members. May be repeated.
        link: Leave an OME-Zarr where it is, in a folder or at a URL, and link to it.
        masks_only: The files are masks of nuclei that have no image.
        replace: Replace a specimen of the same name. What was derived from it is retired; curation and
            annotations stay.
    """
    options, sources = dict(locals()), several(files)
    own: dict[str, object] = {}
    for entry in column_entries(set):
        column, _, value = entry.partition("=")
        if option := SETTABLE.get(column.strip().lower()):
            options[option] = value.strip() or None
        else:
            own.update([own_column(entry)])
    given = {
        option: parse(option, value, "--" + option.replace("_", "-"))
        for option, value in options.items()
        if option not in ("atlas", "files", "sheet", "set") and value is not None and value is not False
    } | {"own": own}
    if labels is not None and not sources and sheet is None:
        sources, given["masks_only"] = [given.pop("labels")], True
    with TemporaryDirectory() as folder:
        samples = [_sample(source, given, Path(folder, str(number))) for number, source in enumerate(sources)]
        named = [sample.place or sample.file for sample in samples]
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
        return commit_samples(atlas, samples, {"files": named, "sheet": sheet, **given})


def _sample(source: Any, given: dict[str, Any], scratch: Path) -> Sample:
    """A DataFrame goes through a Parquet file, so that it is read as any table is."""
    if isinstance(source, str | os.PathLike):
        return Sample(parse("file", source, "FILE"), **given)
    if not hasattr(source, "to_parquet"):
        raise EmbryoDBError(f"Give files or a pandas DataFrame to import, not {type(source).__name__}.")
    scratch.mkdir()
    table = source.reset_index(drop=not any(source.index.names) or source.index.name in source.columns)
    mixed = [column for column, kind in table.dtypes.items() if kind.name in ("object", "category")]
    try:
        table.astype(dict.fromkeys(mixed, "string")).rename(columns=str).to_parquet(scratch / "table")
    except (ValueError, pa.ArrowException) as error:
        raise EmbryoDBError(f"The DataFrame cannot be read as a table: {error}") from error
    return Sample(scratch / "table", **given, place=IN_MEMORY)


def commit_samples(atlas: AtlasLike, samples: list[Sample], parameters: dict[str, object]) -> ImportReport:
    with transaction(atlas, "import", parameters, create=True) as run:
        imported, names = list[Imported](), Names(run.snapshot)
        others = []
        for sample in samples:
            with naming(sample):
                if is_whole(sample.file):
                    from embryodb.commands.import_.atlases import import_whole

                    imported += import_whole(run, sample, names)
                elif sample.only:
                    raise EmbryoDBError(
                        "this is no atlas, which --only needs. For one of a file's specimens, give --series."
                    )
                else:
                    others.append(sample)
        for (sample, found), embryos in _read_ahead(plan(others, run.snapshot)):
            with naming(sample):
                if not found:
                    from embryodb.commands.import_.images import read_image

                    imported.append(_write(run, read_image(run, _settled(run, sample, names))))
                    continue
                for one, embryo in embryos:
                    imported.append(_write(run, calibrated(_settled(run, one, names, embryo), embryo, found)))
        replaced = any(one.specimen in run.snapshot.specimens for one in imported)
        return ImportReport(imported, unresolved_curation(run.staged) if replaced else [])


def _settled(run: Transaction, sample: Sample, names: Names, embryo: Embryo | None = None) -> Sample:
    """With its name as stored, and with the calibration that `annotate` gave the specimen that it replaces."""
    sample = replace(sample, name=names.claim(sample))
    kept: dict[str, Any] = {}
    for options in (("voxel_size", "rescale"), ("frame_minutes",), ("start_time",)):
        for option in options:
            if (value := choice(run.snapshot, sample.specimen, option)) is None:
                continue
            if getattr(sample, options[0]) is None:
                kept[option] = tuple(value) if option == "voxel_size" else value
            else:
                remember(run, sample.specimen, option, None)
    if embryo and embryo.lineage.space == "stated" and not (embryo.voxel_size or kept.get("rescale")):
        kept.pop("voxel_size", None)  # it was for voxels, and these are micrometres
    return replace(sample, **kept)


def _read_ahead(jobs: list[Job]) -> Iterator[tuple[Job, Iterator[tuple[Sample, Embryo]]]]:
    """Each job with its specimens. The first of a small file is read while earlier files are written."""
    streams = [read_embryos(sample, found) if found else iter(()) for sample, found in jobs]

    def stream(index: int) -> Iterator[tuple[Sample, Embryo]]:
        return chain(early.pop(index).result() if index in early else (), streams[index])

    with ThreadPoolExecutor(AHEAD) as pool:
        early: dict[int, Future[list[tuple[Sample, Embryo]]]] = {}
        for index, job in enumerate(progress(jobs, "Importing")):
            for later, (other, _) in enumerate(jobs[index + 1 : index + 1 + AHEAD], index + 1):
                if later not in early and other.file.is_file() and other.file.stat().st_size < SMALL:
                    early[later] = pool.submit(list, islice(streams[later], 1))
            yield job, chain.from_iterable(map(stream, [index]))  # lazily, so that errors name the job


def _write(transaction: Transaction, contents: Contents) -> Imported:
    sample, lineage, name = contents.sample, contents.lineage, contents.sample.specimen
    if sample.fixed and len(lineage.frames) > 1:
        raise EmbryoDBError(
            f"read as {contents.description}, it has {len(lineage.frames)} frames, but a fixed specimen has one. "
            f"Leave out --fixed, or give --until-frame {lineage.frames[0]}."
        )
    old, notes = Specimen(name, ""), Counter(lineage.notes)
    if name in transaction.snapshot.specimens:
        old = read_specimen(transaction.snapshot, name)
        transaction.clear(name)
        genes = {part["gene"] for part in transaction.snapshot.parts("expression_values", name)}
        genes -= set(map(transaction.gene, sample.genes))
        notes["genes of the replaced specimen were dropped"] += len(genes)
        images = transaction.snapshot.parts(IMAGES, name, name="image")
        has_pixels = is_image(sample.file) and not sample.masks_only
        notes["image of the replaced specimen was dropped"] += len(images) * (not has_pixels)
    old, said = _as_stated(old, contents.columns)
    specimen = Specimen(
        name,
        "fixed" if sample.fixed or (len(lineage.frames) == 1 and sample.until_frame is None) else "live",
        species=sample.species or old.species,
        temperature_c=old.temperature_c if sample.temperature is None else sample.temperature,
        start_time=sample.start_time,
        stage=old.stage if sample.stage is None else sample.stage,
        replicate=sample.replicate or old.replicate,
        source=IN_MEMORY if sample.place == IN_MEMORY else address_of(sample.file) or str(sample.file),
        space_calibrated=lineage.space != "unknown",
        time_calibrated=lineage.time_calibrated,
        voxel_size=contents.voxel_size,
        own=with_columns(with_columns(old.own, said), sample.own),
    )
    write_specimen(transaction, specimen)
    write_lineage(transaction, name, lineage)
    if contents.masks:
        from embryodb.commands.import_.images import import_masks

        import_masks(transaction, name, {"nuclei": contents.masks})
    for gene, values in contents.genes.items():
        store_values(transaction, name, lineage, gene, values)
    daughters = child_counts(lineage.cells.parent)
    return Imported(
        specimen=name,
        kind=specimen.kind,
        frames=len(lineage.frames),
        nuclei=len(lineage),
        links=len(lineage) - len(lineage.cells) + int(daughters.sum()),
        divisions=int((daughters > 1).sum()),
        genes=tuple(map(transaction.gene, contents.genes)),
        space_calibrated=specimen.space_calibrated or not lineage.has_positions,
        time_calibrated=specimen.time_calibrated,
        source=contents.description,
        notes={note: int(count) for note, count in (+notes).items()},
        warnings=_warnings(sample, specimen, lineage.space),
        own=tuple(sample.own) if sample.place else (),
        stated=tuple(said),
    )


def _as_stated(old: Specimen, columns: Mapping[str, object]) -> tuple[Specimen, dict[str, object]]:
    """A specimen with the species and temperature that its file states, and the file's other columns."""
    reserved, own = TABLES["specimens"].names, {}
    for name, value in columns.items():
        if name.lower() == "species" and value is not None:
            old = replace(old, species=old.species or str(value))
        elif name.lower() == "replicate" and value is not None:
            old = replace(old, replicate=old.replicate or str(value))
        elif name.lower() == "temperature_c" and isinstance(value, float | int):
            old = replace(old, temperature_c=value if old.temperature_c is None else old.temperature_c)
        elif name.lower() != "specimen":
            own[f"source_{name}" if name.lower() in reserved else name] = value
    return old, own


def _warnings(sample: Sample, specimen: Specimen, space: str) -> tuple[str, ...]:
    """What was done as told or by default, but is often not what was meant."""
    z, y, x = sample.voxel_size or (0, 0, 0)
    undated = sample.stage is not None and sample.start_time is None
    warnings = {
        "Positions without a unit were taken as micrometres. If they are voxels, run `embryodb annotate` "
        "with --voxel-size Z,Y,X --rescale": space == "assumed",
        "The voxel size is read as Z,Y,X, so x is the coarsest axis. If it was X,Y,Z, run "
        f"`embryodb annotate` with --voxel-size {x:g},{y:g},{z:g}": z == y < x,
        "--stage is the age of a fixed specimen, and does not date a movie. For that, run "
        "`embryodb annotate` with --start-time": undated and specimen.kind == "live",
    }
    return tuple(text for text, applies in warnings.items() if applies)
