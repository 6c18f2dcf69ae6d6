"""Tell each sample's format and check the list, before any file is read in full."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from embryodb.errors import ConflictError, EmbryoDBError
from embryodb.formats.images import is_image
from embryodb.formats.registry import LINKS, TRACKS, Format, detect, links_beside
from embryodb.formats.units import micrometres
from embryodb.importing.sample import Sample

Job = tuple[Sample, Format | None]  # None for an image


def plan(samples: list[Sample], taken: set[str]) -> list[Job]:
    """A job for each specimen. `taken` are the names that the atlas has."""
    jobs = _without_companions([_job(sample) for sample in samples])
    _check_names([sample for sample, _ in jobs], taken)
    return jobs


def _job(sample: Sample) -> Job:
    with naming(sample):
        found = None if is_image(sample.file) else detect(sample.file)
        if found and (sample.labels or sample.cell_labels or sample.link):
            raise EmbryoDBError("this is no image, which --labels, --cell-labels and --link need.")
        if sample.links and not (found and found.module == "spot_tables"):
            raise EmbryoDBError("this is no TrackMate or Mastodon table of spots, which --links needs.")
        if sample.voxel_size and micrometres(sample.units) not in (None, 1):
            raise EmbryoDBError("--units is not for voxels. Give their size with its unit: 1000,90,90nm.")
        return sample, found


@contextmanager
def naming(sample: Sample) -> Iterator[None]:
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
        with naming(sample):
            if (other := seen.setdefault(name, sample)) is not sample:
                raise EmbryoDBError(
                    f"{other.place or other.file} and {sample.file} would both be the specimen '{name}'. "
                    "Give each its own name, in the column 'name' of a sheet."
                )
            if name in taken and not sample.replace:
                raise EmbryoDBError(
                    f"the atlas already has a specimen '{name}'. Give --replace, or another --name."
                )
