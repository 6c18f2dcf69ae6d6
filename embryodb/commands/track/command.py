"""`track`: link the nuclei of specimens, and store their cells."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.track.curation import relinked
from embryodb.commands.track.reading import Subject, live_specimens, read_subject, row_count, was_tracked
from embryodb.core.errors import EmbryoDBError
from embryodb.core.text import counted
from embryodb.formats.units import parse_minutes
from embryodb.spec import IMAGES, Key
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import write_lineage
from embryodb.store.transaction import Transaction
from embryodb.tracking.evidence import Traits
from embryodb.tracking.model import Model, read_model
from embryodb.tracking.movie import Movie
from embryodb.tracking.tracker import Settings, find_tracks

LONGEST_GAP = 10
DOUBTFUL = 0.9  # as in the view


@dataclass(frozen=True)
class Outcome:
    links: int
    divisions: int
    kept: int  # imported or pinned
    doubtful: int
    expected_errors: float
    joined: int  # fragments that became part of another
    cut: int  # new nuclei that were part of another
    gap: float  # the optimality gap, as a share; 0 unless the time limit was hit

    def __str__(self) -> str:
        kept = f", {self.kept:,} of them imported or pinned" * bool(self.kept)
        more = f" The time limit left an optimality gap of {self.gap:.2%}." * bool(self.gap)
        more += f" Joined {counted(self.joined, 'fragment')} to others." * bool(self.joined)
        more += f" Cut {counted(self.cut, 'mask')} in two." * bool(self.cut)
        return (
            f"{counted(self.links, 'link')}{kept}, with {counted(self.divisions, 'division')}. Expect "
            f"{self.expected_errors:,.0f} wrong; {self.doubtful:,} in doubtful_links.{more}"
        )


@dataclass(frozen=True)
class Tracked:
    outcomes: dict[str, Outcome]

    def __str__(self) -> str:
        return "\n".join(f"{specimen}: {outcome}" for specimen, outcome in self.outcomes.items())


def track(
    atlas: AtlasLike,
    *specimens: str,
    model: Path | None = None,
    replace: bool = False,
    mend: bool = False,
    feature: Sequence[str] = (),
    embedding: Sequence[str] = (),
    max_gap: int = 2,
    shortest_cycle: str | float | None = None,
    time_limit: float = 30,
) -> Tracked:
    """Link nuclei into lineage trees, with a probability for each link.

    Imported links are kept and the rest are added. Links that `curate --links` pins or forbids always hold.

    Args:
        specimens: By default every live one that has nuclei and no imported links.
        model: A file from `train track`. Without one, the built-in model fits itself to each movie.
        replace: Discard imported links and find them anew.
        mend: Join touching masks that time shows to be one object, and cut those that it shows to be two.
            Always done after `segment --oversegment`.
        feature: A column of `features` to use as evidence, such as a reporter of division. The intensities
            of an image's channels are always used.
        embedding: How the names begin of columns that together are a vector, to be compared by their cosine.
        max_gap: The most frames in a row that a nucleus may be missing from.
        shortest_cycle: From birth to division, in minutes or such as 2h; in frames if time is not calibrated.
            By default half of what the movie's quickest tenth of cells take.
        time_limit: Seconds for each integer program.
    """
    if not 0 <= max_gap <= LONGEST_GAP or not time_limit > 0:
        raise EmbryoDBError(f"--max-gap must be from 0 to {LONGEST_GAP}, and --time-limit above 0.")
    shortest = None if shortest_cycle is None else parse_minutes(shortest_cycle, "--shortest-cycle")
    plan = _Plan(read_model(model), Settings(max_gap, shortest, time_limit), mend, feature, embedding)
    parameters = {
        "specimens": specimens,
        "model": model,
        "replace": replace,
        "mend": mend,
        "feature": feature,
        "embedding": embedding,
        "max_gap": max_gap,
        "shortest_cycle": shortest,
        "time_limit": time_limit,
    }
    with transaction(atlas, "track", parameters) as run:
        names = dict.fromkeys(specimens or _waiting(run.snapshot, replace))
        return Tracked(
            {name: _track(run, read_subject(run.snapshot, name, links=not replace), plan) for name in names}
        )


@dataclass(frozen=True)
class _Plan:
    model: Model
    settings: Settings
    mend: bool
    features: Sequence[str]
    embeddings: Sequence[str]


def _waiting(snapshot: Snapshot, anew: bool) -> list[str]:
    def unlinked(name: str) -> bool:
        return row_count(snapshot, "cells", name) == row_count(snapshot, "nuclei", name)

    if names := [
        name for name in live_specimens(snapshot) if anew or unlinked(name) or was_tracked(snapshot, name)
    ]:
        return names
    raise EmbryoDBError(
        f"{snapshot.root} has no live specimen with nuclei and without imported links. Run `segment`, "
        "or name a specimen whose links are to be completed."
    )


def _track(run: Transaction, subject: Subject, plan: _Plan) -> Outcome:
    specimen, before, settings = subject.specimen, subject.lineage.nucleus, plan.settings
    logging.getLogger("embryodb").info(
        "Tracking %s: %s.", specimen, counted(len(before), "nucleus", "nuclei")
    )
    subject, movie, traits, gap = _with_masks(run, subject, plan)
    values, embeddings = subject.values(plan.features), subject.embeddings(plan.embeddings)
    traits = Traits(values, [*embeddings, *traits.embeddings], traits.shapes)
    if settings.shortest is not None:
        interval = float(np.median(np.diff(np.unique(subject.lineage.time))))
        settings = replace(settings, shortest=settings.shortest / interval)
    known = subject.known(run.snapshot)
    found = find_tracks(movie, traits, known, plan.model, settings)

    index = subject.index[:-1]
    parent = np.append(subject.order, -1)[found.parent[index]]
    tracked = relinked(subject.lineage, subject.given, parent, found.probability[index])
    run.guard([Key("curated_links", specimen)])
    write_lineage(run, specimen, tracked)
    probability = found.probability[found.parent >= 0]
    cut = int((tracked.nucleus > before.max()).sum())
    return Outcome(
        links=len(probability),
        divisions=int((tracked.cells.fate == "division").sum()),
        kept=int((known.parent >= 0).sum()),
        doubtful=int((probability < DOUBTFUL).sum()),
        expected_errors=float((1 - probability).sum()),
        joined=len(before) + cut - len(tracked),
        cut=cut,
        gap=max(gap, found.gap),
    )


def _with_masks(run: Transaction, subject: Subject, plan: _Plan) -> tuple[Subject, Movie, Traits, float]:
    """The specimen with its masks mended, what its masks and image show, and the optimality gap."""
    snapshot, specimen, masks, gap = run.snapshot, subject.specimen, None, 0.0
    if snapshot.parts(IMAGES, specimen):  # points load none of the code for images
        from embryodb.commands.track.masks import mend, read_clouds, read_shapes
        from embryodb.store.images import attributes_of, open_labels, stored_levels

        masks = open_labels(snapshot, specimen)
    if masks is None:
        if plan.mend:
            raise EmbryoDBError(f"{specimen} has no masks to mend. Import it as an image with --labels.")
        return subject, subject.movie(), Traits(), gap
    if plan.mend or attributes_of(snapshot, specimen).get("oversegmented"):
        subject, masks, gap = mend(run, subject, masks, plan.model.joint, plan.settings.seconds)
    embeddings, (movie, shapes) = [], read_shapes(subject, masks)
    if plan.model.appearance and stored_levels(snapshot, specimen):
        embeddings.append(read_clouds(snapshot, subject, masks, movie).embed(plan.model.appearance))
    return subject, movie, Traits((), embeddings, shapes), gap
