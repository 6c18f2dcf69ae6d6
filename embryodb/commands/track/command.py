"""`track`: link the nuclei of specimens, and store their cells."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.track.lineages import (
    TrackingInput,
    has_open_families,
    live_specimens,
    read_input,
    was_tracked,
)
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.core.options import several
from embryodb.core.report import Record, Report
from embryodb.core.text import counted
from embryodb.formats.units import parse_minutes
from embryodb.spec import IMAGES, Key
from embryodb.store.curation import curated_links
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_uncurated, write_lineage
from embryodb.store.transaction import Transaction
from embryodb.tracking.appearance import Appearance
from embryodb.tracking.graph import Detections
from embryodb.tracking.inference import Settings, find_tracks, release_memory
from embryodb.tracking.model import Model, read_model

LONGEST_GAP = 10
DOUBTFUL = 0.9  # as in the view `doubtful_links`


@dataclass(frozen=True)
class Outcome:
    links: int
    divisions: int
    kept: int  # imported or pinned
    doubtful: int
    expected_errors: float
    joined: int = 0  # fragments that became part of another
    cut: int = 0  # new nuclei that were part of another
    gap: float = 0  # the relative optimality gap; 0 unless the time limit was hit
    up_to_date: bool = False

    @classmethod
    def of(cls, lineage: Lineage, kept: int) -> "Outcome":
        cells = lineage.cells
        stored = lineage.link_probability  # NaN where a link was given, or there is none
        probability = np.zeros(0) if stored is None else stored.astype(np.float32)
        links, divisions = len(lineage) - int((cells.parent < 0).sum()), int((cells.fate == "division").sum())
        doubtful, errors = int((probability < DOUBTFUL).sum()), float(np.nansum(1 - probability))
        return cls(links, divisions, kept, doubtful, errors)

    def __str__(self) -> str:
        kept = f", {self.kept:,} of them imported or pinned" * bool(self.kept)
        more = f" The time limit left an optimality gap of {self.gap:.2%}." * bool(self.gap)
        more += f" Joined {counted(self.joined, 'fragment')} to others." * bool(self.joined)
        more += f" Cut {counted(self.cut, 'mask')} in two." * bool(self.cut)
        more += " It was up to date." * self.up_to_date
        return (
            f"{counted(self.links, 'link')}{kept}, with {counted(self.divisions, 'division')}. Expect "
            f"{self.expected_errors:,.0f} wrong; {self.doubtful:,} in doubtful_links.{more}"
        )


@dataclass(frozen=True)
class Tracked(Report):
    outcomes: dict[str, Outcome]

    def records(self) -> Iterable[Record]:
        return [{"specimen": specimen, **asdict(outcome)} for specimen, outcome in self.outcomes.items()]

    def __str__(self) -> str:
        return "\n".join(f"{specimen}: {outcome}" for specimen, outcome in self.outcomes.items())


def track(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    model: Path | None = None,
    replace: bool = False,
    mend: bool = False,
    feature: str | Sequence[str] = (),
    embedding: str | Sequence[str] = (),
    max_gap: int = 2,
    shortest_cycle: str | float | None = None,
    time_limit: float = 30,
) -> Tracked:
    """Link nuclei into lineage trees, with a probability for each link.

    Imported links are kept and the rest are added. Links that `curate --links` pins or forbids always hold,
    and no link joins two of Imaris's TrackIDs. A specimen whose input and options are unchanged is left as it is.

    Args:
        specimens: By default every live one that has no imported links, or whose TrackIDs lack their branches.
        model: A file from `train track`. Without one, the built-in model fits itself to each movie.
        replace: Discard imported links, ignore TrackIDs, and find the links anew.
        mend: Join touching masks that time shows to be one object, and cut those that it shows to be two.
            Always done after `segment --oversegment`.
        feature: A column of `features` to use as evidence, such as a reporter of division. The intensities
            of an image's channels are always used.
        embedding: How the names begin of columns that together are a vector, to be compared by their cosine.
        max_gap: The most frames in a row that a nucleus may be missing from.
        shortest_cycle: From birth to division, in minutes or such as 2h; in frames if time is not calibrated.
            By default there is no limit, and a cycle that is unusual for the movie is only unlikely.
        time_limit: Seconds for each integer program.
    """
    if not 0 <= max_gap <= LONGEST_GAP or not time_limit > 0:
        raise EmbryoDBError(f"--max-gap must be from 0 to {LONGEST_GAP}, and --time-limit above 0.")
    options = {
        "model": None if model is None else Path(model).expanduser(),
        "replace": replace,
        "mend": mend,
        "feature": several(feature),
        "embedding": several(embedding),
        "max_gap": max_gap,
        "shortest_cycle": None
        if shortest_cycle is None
        else parse_minutes(shortest_cycle, "--shortest-cycle"),
        "time_limit": float(time_limit),
    }
    networks, names = read_model(model), several(specimens)
    with transaction(atlas, "track", {"specimens": names, **options}) as run:
        names = list(dict.fromkeys(names or _untracked(run.snapshot, replace)))
        return Tracked({name: _track(run, name, networks, options) for name in names})


def _untracked(snapshot: Snapshot, anew: bool) -> list[str]:
    def unlinked(name: str) -> bool:
        if has_open_families(snapshot, name):
            return True
        if snapshot.row_count("uncurated_links", name):  # curated links are part of the stored cells
            return not (read_uncurated(snapshot, name).predecessor >= 0).any()
        return snapshot.row_count("cells", name) == snapshot.row_count("nuclei", name)

    if names := [
        name for name in live_specimens(snapshot) if anew or was_tracked(snapshot, name) or unlinked(name)
    ]:
        return names
    raise EmbryoDBError(
        f"{snapshot.root} has no live specimen with positions and without imported links. Run `segment`, "
        "or name a specimen whose links are to be completed."
    )


def _track(run: Transaction, specimen: str, model: Model, options: Mapping[str, Any]) -> Outcome:
    """A movie's lineage is as large as the tracker's own arrays, so it is let go meanwhile and read again."""

    def read() -> TrackingInput:
        return read_input(run.snapshot, specimen, links=not options["replace"])

    subject = read()
    count, newest = len(subject.lineage), subject.lineage.nucleus.max()
    # The nuclei are both input and output. Any other writer of them discards the digest that is kept with them.
    curated = curated_links(run.snapshot, specimen, subject.lineage)
    curated_ids = [sorted(subject.lineage.nucleus[one].T.tolist()) for one in curated]
    images = [Key(IMAGES, specimen, name=name) for name in ("image", "nuclei", "cells")]
    inputs = {**options, "space": subject.lineage.space, "curated": curated_ids}
    if run.is_current(Key("nuclei", specimen), images, inputs):
        kept = int((subject.constraints(run.snapshot).parent >= 0).sum())
        return replace(Outcome.of(subject.lineage, kept), up_to_date=True)

    logging.getLogger("embryodb").info("Tracking %s: %s.", specimen, counted(count, "nucleus", "nuclei"))
    subject = subject.without_cells()
    constraints = subject.constraints(run.snapshot)
    mended, nuclei, seen, gap = _with_masks(run, subject, model, options)
    if mended:
        subject, constraints = mended, mended.constraints(run.snapshot)
        run.is_current(Key("nuclei", specimen), images, inputs)  # the next run starts from the new masks
    embeddings = [*subject.embeddings(options["embedding"]), *seen.embeddings]
    appearance = Appearance(subject.values(options["feature"]), embeddings, seen.shapes)
    interval = np.median(np.diff(subject.times))
    shortest, kept = options["shortest_cycle"], int((constraints.parent >= 0).sum())
    settings = Settings(options["max_gap"], (shortest or 0) / float(interval), options["time_limit"])
    del subject
    found = find_tracks(nuclei, appearance, constraints, model, settings)
    parent, probability, gap = found.parent, found.probability, max(gap, found.optimality_gap)
    del nuclei, appearance, constraints, found
    release_memory()

    tracked = (mended or read().without_cells()).relinked(parent, probability)
    del parent, probability
    run.guard([Key("curated_links", specimen)])
    write_lineage(run, specimen, tracked, same_nuclei=not mended)
    cut = int((tracked.nucleus > newest).sum())
    return replace(Outcome.of(tracked, kept), joined=count + cut - len(tracked), cut=cut, gap=gap)


def _with_masks(
    run: Transaction, subject: TrackingInput, model: Model, options: Mapping[str, Any]
) -> tuple[TrackingInput | None, Detections, Appearance, float]:
    """The specimen if its masks are mended, what its masks and image show, and the optimality gap."""
    snapshot, specimen, masks, mended, gap = run.snapshot, subject.specimen, None, None, 0.0
    if snapshot.parts(IMAGES, specimen):  # points load none of the code for images
        from embryodb.commands.track.masks import mend, read_shapes, read_voxel_samples
        from embryodb.store.images import attributes_of, open_labels, stored_levels

        masks = open_labels(snapshot, specimen)
    if masks is None:
        if options["mend"]:
            raise EmbryoDBError(f"{specimen} has no masks to mend. Import it as an image with --labels.")
        return None, subject.detections(), Appearance(), gap
    if options["mend"] or attributes_of(snapshot, specimen).get("oversegmented"):
        subject, masks, gap = mend(run, subject, masks, model.joint, options["time_limit"])
        mended = subject
    embeddings, (nuclei, shapes) = [], read_shapes(subject, masks)
    if model.appearance and stored_levels(snapshot, specimen):
        embeddings.append(read_voxel_samples(snapshot, subject, masks, nuclei).embed(model.appearance))
    return mended, nuclei, Appearance((), embeddings, shapes), gap
