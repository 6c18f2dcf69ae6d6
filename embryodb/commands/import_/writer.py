"""Read samples and write them in turn, so that memory does not grow with their number."""

import logging
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

from embryodb.commands.import_.planning import naming, plan
from embryodb.commands.import_.reading import Contents, read_image, read_tracks
from embryodb.commands.import_.report import Imported
from embryodb.commands.import_.sample import Sample
from embryodb.commands.values import store_values
from embryodb.core.errors import EmbryoDBError
from embryodb.core.forest import child_counts
from embryodb.formats.images import address_of, is_image
from embryodb.spec import IMAGES
from embryodb.store.specimens import Specimen, read_specimen, write_lineage, write_specimen
from embryodb.store.transaction import Transaction

AHEAD, SMALL = 2, 2**23  # so many files below so many bytes are read while another is written


def import_samples(transaction: Transaction, samples: list[Sample]) -> list[Imported]:
    jobs, imported = plan(samples, set(transaction.snapshot.specimens)), []
    with ThreadPoolExecutor(AHEAD) as pool:
        early: dict[int, Future[Contents]] = {}
        for index, (sample, found) in enumerate(jobs):
            for later, (other, kind) in enumerate(jobs[index + 1 : index + 1 + AHEAD], index + 1):
                if kind and later not in early and other.file.is_file() and other.file.stat().st_size < SMALL:
                    early[later] = pool.submit(read_tracks, other, kind)
            logging.getLogger("embryodb").info("Importing %s (%d of %d)", sample.file, index + 1, len(jobs))
            with naming(sample):
                if index in early:
                    contents = early.pop(index).result()
                else:
                    contents = read_tracks(sample, found) if found else read_image(sample, transaction)
                imported.append(_write(transaction, sample, contents))
                del contents  # before the next is read
    return imported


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
        genes -= set(map(transaction.gene, sample.genes))
        notes["genes of the replaced specimen were dropped"] += len(genes)
        images = transaction.snapshot.parts(IMAGES, name, name="image")
        has_pixels = is_image(sample.file) and not sample.masks_only
        notes["image of the replaced specimen was dropped"] += len(images) * (not has_pixels)
    specimen = Specimen(
        name,
        "fixed" if sample.fixed or (len(lineage.frames) == 1 and sample.until_frame is None) else "live",
        species=sample.species or old.species,
        temperature_c=old.temperature_c if sample.temperature is None else sample.temperature,
        start_time=sample.start_time,
        stage=old.stage if sample.stage is None else sample.stage,
        replicate=sample.replicate or old.replicate,
        source=address_of(sample.file) or str(sample.file),
        space_calibrated=lineage.space != "unknown",
        time_calibrated=lineage.time_calibrated,
        voxel_size=contents.voxel_size,
        own={**old.own, **sample.own},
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
        space_calibrated=specimen.space_calibrated,
        time_calibrated=specimen.time_calibrated,
        source=contents.description,
        notes={note: int(count) for note, count in (+notes).items()},
        doubts=_doubts(sample, specimen, lineage.space),
        own=tuple(sample.own),
    )


def _doubts(sample: Sample, specimen: Specimen, space: str) -> tuple[str, ...]:
    """What was done as told or by default, but is often not what was meant."""
    z, y, x = sample.voxel_size or (0, 0, 0)
    undated = sample.stage is not None and sample.start_time is None
    doubts = {
        "Positions without a unit were taken as micrometres. If they are voxels, run `embryodb annotate` "
        "with --voxel-size Z,Y,X": space == "assumed",
        "The voxel size is read as Z,Y,X, so x is the coarsest axis. If it was X,Y,Z, run "
        f"`embryodb annotate` with --voxel-size {x:g},{y:g},{z:g}": z == y < x,
        "--stage is the age of a fixed specimen, and does not date a movie. For that, run "
        "`embryodb annotate` with --start-time": undated and specimen.kind == "live",
    }
    return tuple(doubt for doubt, applies in doubts.items() if applies)
