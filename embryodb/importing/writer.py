"""Check a list of samples, then read and write them in turn."""

import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from embryodb.errors import ConflictError, EmbryoDBError
from embryodb.expression.values import store_values
from embryodb.formats.images import is_image
from embryodb.formats.registry import LINKS, TRACKS, Format, detect, links_beside
from embryodb.formats.units import micrometres
from embryodb.importing.reading import Contents, read_image, read_tracks
from embryodb.importing.report import Imported
from embryodb.importing.sample import Sample
from embryodb.spec import IMAGES
from embryodb.store.specimens import Specimen, read_specimen, write_lineage, write_specimen
from embryodb.store.transaction import Transaction

log = logging.getLogger("embryodb")

AHEAD, SMALL = 2, 2**23  # so many files below so many bytes are read while another is written

Job = tuple[Sample, Format | None]  # None for an image


def import_samples(transaction: Transaction, samples: list[Sample]) -> list[Imported]:
    jobs: list[Job] = []
    for sample in samples:
        with _naming(sample):
            if sample.voxel_size and micrometres(sample.units) not in (None, 1):
                raise EmbryoDBError(
                    "--units is for positions that are not voxels. Give a voxel size as 1000,90,90nm."
                )
            jobs.append((sample, None if is_image(sample.file) else detect(sample.file)))
    jobs = _without_companions(jobs)
    _check_names([sample for sample, _ in jobs], set(transaction.snapshot.specimens))
    imported = []
    with ThreadPoolExecutor(AHEAD) as pool:
        early: dict[int, Future[Contents]] = {}
        for index, (sample, found) in enumerate(jobs):
            for later, (other, kind) in enumerate(jobs[index + 1 : index + 1 + AHEAD], index + 1):
                if kind and later not in early and other.file.is_file() and other.file.stat().st_size < SMALL:
                    early[later] = pool.submit(read_tracks, other, kind)
            log.info("Importing %s (%d of %d)", sample.file, index + 1, len(jobs))
            with _naming(sample):
                imported.append(
                    _write(transaction, sample, _read(transaction, sample, found, early.pop(index, None)))
                )
    return imported


def _read(
    transaction: Transaction, sample: Sample, found: Format | None, begun: Future[Contents] | None
) -> Contents:
    if begun:
        return begun.result()
    return read_tracks(sample, found) if found else read_image(sample, transaction)


@contextmanager
def _naming(sample: Sample) -> Iterator[None]:
    """Errors name the file, and its row in a sheet."""
    try:
        yield
    except ConflictError:
        raise
    except EmbryoDBError as error:
        file = None if str(sample.file) in str(error) else sample.file
        raise EmbryoDBError(": ".join(map(str, filter(None, (sample.place, file, error))))) from error


def _without_companions(jobs: list[Job]) -> list[Job]:
    """A tracker's tables of links and statistics belong to its table of spots, and are no specimens."""
    links = [sample.file for sample, found in jobs if found and found.name == LINKS]
    main = [(sample, found) for sample, found in jobs if not (found and found.name in (LINKS, TRACKS))]
    spots = [sample for sample, found in main if found and found.module == "spot_tables"]
    if not spots:
        return jobs
    if len(spots) == len(links) == 1:
        return [
            (replace(sample, links=links[0]) if sample is spots[0] else sample, found)
            for sample, found in main
        ]
    paired = {file.resolve() for sample in spots if (file := sample.links or links_beside(sample.file))}
    for file in links:
        if file.resolve() not in paired:
            raise EmbryoDBError(
                f"{file}: it is not clear whose links these are. Import its spots with --links."
            )
    return main


def _check_names(samples: list[Sample], taken: set[str]) -> None:
    seen: dict[str, Sample] = {}
    for sample in samples:
        name = sample.specimen
        with _naming(sample):
            if (other := seen.setdefault(name, sample)) is not sample:
                raise EmbryoDBError(
                    f"{other.place or other.file} and {sample.file} would both be the specimen '{name}'. "
                    "Give each its own name, in the column 'name' of a sheet."
                )
            if name in taken and not sample.replace:
                raise EmbryoDBError(
                    f"the atlas already has a specimen '{name}'. Give --replace, or another --name."
                )


def _write(transaction: Transaction, sample: Sample, contents: Contents) -> Imported:
    lineage, name = contents.lineage, sample.specimen
    if sample.fixed and len(lineage.frames) > 1:
        raise EmbryoDBError(
            f"it has {len(lineage.frames)} frames, but a fixed specimen has one. Leave out --fixed, "
            f"or give --until-frame {lineage.frames[0]}."
        )
    old, notes = Specimen(name, ""), Counter(lineage.notes)
    if name in transaction.snapshot.specimens:
        old = read_specimen(transaction.snapshot, name)
        transaction.clear(name)
        genes = {part["gene"] for part in transaction.snapshot.parts("expression_values", name)}
        notes["genes of the replaced specimen were dropped"] += len(
            genes - {*map(transaction.gene, sample.genes)}
        )
        images = transaction.snapshot.parts(IMAGES, name, name="image")
        notes["image of the replaced specimen was dropped"] += len(images) * (not is_image(sample.file))
    specimen = Specimen(
        name,
        "fixed" if sample.fixed or (len(lineage.frames) == 1 and sample.until_frame is None) else "live",
        species=sample.species or old.species,
        temperature_c=old.temperature_c if sample.temperature is None else sample.temperature,
        start_time=sample.start_time,
        stage=old.stage if sample.stage is None else sample.stage,
        replicate=sample.replicate or old.replicate,
        source=str(sample.file),
        space_calibrated=lineage.space != "unknown",
        time_calibrated=lineage.time_calibrated,
        voxel_size=contents.voxel_size,
        own={**old.own, **sample.own},
    )
    write_specimen(transaction, specimen)
    write_lineage(transaction, name, lineage)
    for gene, values in contents.genes.items():
        store_values(transaction, name, lineage, gene, values)
    daughters = np.bincount(lineage.cells.parent + 1)[1:]
    return Imported(
        specimen=name,
        kind=specimen.kind,
        frames=len(lineage.frames),
        nuclei=len(lineage),
        links=len(lineage) - len(lineage.cells) + int(daughters.sum()),
        divisions=int((daughters > 1).sum()),
        genes=tuple(map(transaction.gene, contents.genes)),
        space_calibrated=specimen.space_calibrated,
        time_calibrated=specimen.time_calibrated,
        source=contents.description,
        notes={note: int(count) for note, count in (+notes).items()},
    )
