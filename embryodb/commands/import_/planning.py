"""Tell each sample's format and check the list, before any file is read in full."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from embryodb.commands.import_.sample import IN_MEMORY, Sample
from embryodb.core.errors import ConflictError, EmbryoDBError, listing
from embryodb.formats.images import address_of, is_image, list_series
from embryodb.formats.registry import (
    LINKS,
    PLAIN,
    SPOTS,
    TRACKS,
    Format,
    companions,
    detect,
    links_beside,
    recognise,
)
from embryodb.formats.tables.layout import NUMBER
from embryodb.formats.units import micrometres
from embryodb.store.snapshot import Snapshot

SIDE_FILES = (".companion.ome", "thumbs.db", "desktop.ini")  # which `folder/*` brings along
Job = tuple[Sample, Format | None]  # None for an image


def is_atlas(path: Path) -> bool:
    return path.suffix.lower() == ".atlas" if address_of(path) else (path / "atlas.json").is_file()


def is_whole(path: Path) -> bool:
    """Whether it is an atlas or a reference. Other files do not wait for the references' reader to load."""
    if is_atlas(path):
        return True
    plain = path.is_file() and path.suffix.lower() != ".reference" and not zipfile.is_zipfile(path)
    if plain or path.is_dir():
        return False
    from embryodb.formats.reference import is_reference, locate

    return is_reference(locate(path))


def plan(samples: list[Sample], snapshot: Snapshot) -> list[Job]:
    """A job for each file that is no companion of another."""
    samples = [one for one in samples if not one.file.name.lower().endswith(SIDE_FILES)] or samples
    jobs = [one for job in _without_companions(list(map(_job, samples))) for one in _each_series(*job)]
    names = Names(snapshot)
    for sample in (sample for sample, found in jobs if not found):  # before any pixels are copied
        with naming(sample):
            names.claim(sample)
    return jobs


def _each_series(sample: Sample, found: Format | None) -> list[Job]:
    """A job for each position, scene, view or well of an image, unless one is chosen."""
    if found or sample.series is not None or sample.labels or sample.cell_labels:
        return [(sample, found)]
    with naming(sample):
        labels = {index: re.sub(r"[^\w.-]+", "_", label) for index, label in list_series(sample.file).items()}
    if len(set(labels.values())) < len(labels):
        labels = {index: str(index) for index in labels}
    named = [replace(sample, series=at, name=f"{sample.specimen}_{label}") for at, label in labels.items()]
    return [(one, None) for one in named or [sample]]


def _job(sample: Sample) -> Job:
    with naming(sample):
        if sample.file.is_dir() and not (is_image(sample.file) or recognise(sample.file)):
            sample = replace(sample, name=sample.specimen, file=_only_specimen_in(sample.file))
        elif not (sample.place or sample.file.exists()) and NUMBER.fullmatch(str(sample.file)):
            raise EmbryoDBError(
                f"{sample.file} is no file. Join an option's values with commas, as in 1,0.3,0.3."
            )
        found = None if is_image(sample.file) else detect(sample.file)
        _check_options(sample, found)
        return sample, found


def _check_options(sample: Sample, found: Format | None) -> None:
    if found and (sample.labels or sample.cell_labels or sample.link):
        raise EmbryoDBError("this is no image, which --labels, --cell-labels and --link need.")
    if sample.masks_only and (sample.labels or sample.link or sample.gene):
        raise EmbryoDBError(
            "--masks-only says that there is no image, which --labels, --link and --gene need."
        )
    if sample.links and not (found and found.reader == SPOTS):
        raise EmbryoDBError("this is no TrackMate or Mastodon table of spots, which --links needs.")
    if micrometres(sample.units) not in (None, 1) and (sample.voxel_size or not found):
        raise EmbryoDBError("--units is not for voxels. Give --voxel-size with its unit: 1000,90,90nm.")


def _only_specimen_in(folder: Path) -> Path:
    """What to import of a folder that is in no format itself. Stray notes and tables are passed over."""
    inside = [
        (Sample(one), None if is_image(one) else recognise(one)) for one in sorted(folder.glob("[!.]*"))
    ]
    known = [(one, found) for one, found in inside if found or is_image(one.file)]
    special = [(one, found) for one, found in known if not (found and found.name == PLAIN)]
    files = [one.file for one, _ in _without_companions(special or known)]
    if len(files) > 1:
        raise EmbryoDBError(
            f"{folder} holds {listing(file.name for file in files)}. Give each specimen by its own path, as "
            f"{folder / '*'} does, and an image's masks as --labels."
        )
    if not files:
        raise EmbryoDBError(f"{folder} is empty, or holds nothing that can be imported. Check the path.")
    return files[0]


@contextmanager
def naming(sample: Sample) -> Iterator[None]:
    """Errors name the file, and its row in a sheet."""
    try:
        yield
    except ConflictError:
        raise
    except EmbryoDBError as error:
        file = address_of(sample.file) or str(sample.file)
        if sample.place == IN_MEMORY:
            raise EmbryoDBError(str(error).replace(file, IN_MEMORY)) from error
        parts = (sample.place, None if file in str(error) else file, str(error))
        raise EmbryoDBError(": ".join(filter(None, parts))) from error


def _without_companions(jobs: list[Job]) -> list[Job]:
    """Files that belong to another, as tables of links and statistics do to their spots, are no specimens."""
    owned = {other for sample, _ in jobs for other in companions(sample.file)}
    jobs = [job for job in jobs if job[0].file not in owned or (job[1] and job[1].name == LINKS)]
    links = [sample.file for sample, found in jobs if found and found.name == LINKS]
    main = [(sample, found) for sample, found in jobs if not (found and found.name in (LINKS, TRACKS))]
    spots = [sample for sample, found in main if found and found.reader == SPOTS]
    if not spots:
        return jobs
    if len(spots) == len(links) == 1:
        return [(replace(one, links=links[0]) if one is spots[0] else one, found) for one, found in main]
    paired = {file.resolve() for sample in spots if (file := sample.links or links_beside(sample.file))}
    for file in links:
        if file.resolve() not in paired:
            raise EmbryoDBError(
                f"{file}: it is not clear whose links these are. Import its spots with --links."
            )
    return main


class Names:
    """The names that an import's specimens have taken."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.taken: dict[str, Sample] = {}

    def claim(self, sample: Sample) -> str:
        name = self.snapshot.specimen(sample.specimen)
        if other := self.taken.get(name):
            raise EmbryoDBError(
                f"{other.place or other.file} and {sample.file} would both be the specimen '{name}'. "
                "Give each its own name, in the column 'name' of a sheet."
            )
        if name in self.snapshot.specimens and not sample.replace:
            raise EmbryoDBError(
                f"the atlas already has a specimen '{name}'. Give --replace or another --name, or remove that one."
            )
        self.taken[name] = sample
        return name
