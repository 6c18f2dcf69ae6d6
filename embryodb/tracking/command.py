"""`track`: link the nuclei of specimens, and store their cells."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.errors import EmbryoDBError
from embryodb.formats.units import parse_minutes
from embryodb.lineage import Lineage
from embryodb.spec import Key
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen, write_lineage
from embryodb.store.transaction import Transaction
from embryodb.text import counted
from embryodb.tracking.given import apply_curation, dying, read_given, relinked
from embryodb.tracking.known import Known
from embryodb.tracking.model import Model, read_model
from embryodb.tracking.movie import make_movie
from embryodb.tracking.tracker import Settings, find_tracks

LONGEST_GAP = 10
DOUBTFUL = 0.9


@dataclass(frozen=True)
class Outcome:
    links: int
    divisions: int
    kept: int  # imported or pinned
    doubtful: int
    expected_errors: float
    gap: float  # the optimality gap, as a share; 0 unless the time limit was hit

    def __str__(self) -> str:
        kept = f", {self.kept:,} of them imported or pinned" * bool(self.kept)
        gap = f" The time limit left an optimality gap of {self.gap:.2%}." * bool(self.gap)
        return (
            f"{counted(self.links, 'link')}{kept}, with {counted(self.divisions, 'division')}. Expect "
            f"{self.expected_errors:,.0f} wrong; {self.doubtful:,} in doubtful_links.{gap}"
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
        max_gap: The most frames in a row that a nucleus may be missing from.
        shortest_cycle: From birth to division, in minutes or such as 2h; in frames if time is not calibrated.
            By default half of what the movie's quickest tenth of cells take.
        time_limit: Seconds for each integer program.
    """
    if not 0 <= max_gap <= LONGEST_GAP or not time_limit > 0:
        raise EmbryoDBError(f"--max-gap must be from 0 to {LONGEST_GAP}, and --time-limit above 0.")
    shortest = None if shortest_cycle is None else parse_minutes(shortest_cycle, "--shortest-cycle")
    settings, networks = Settings(max_gap, shortest, time_limit), read_model(model)
    parameters = {
        "specimens": specimens,
        "model": model,
        "replace": replace,
        "max_gap": max_gap,
        "shortest_cycle": shortest,
        "time_limit": time_limit,
    }
    with transaction(atlas, "track", parameters) as run:
        names = dict.fromkeys(specimens or _untracked(run.snapshot, replace))
        return Tracked({name: _track(run, name, networks, settings, replace) for name in names})


def _untracked(snapshot: Snapshot, anew: bool) -> list[str]:
    def wanted(name: str) -> bool:
        cells, nuclei = (
            sum(part["rows"] for part in snapshot.parts(table, name)) for table in ("cells", "nuclei")
        )
        return nuclei > 0 and (anew or cells == nuclei or was_tracked(snapshot, name))

    live = [name for name in snapshot.specimens if read_specimen(snapshot, name).kind == "live"]
    if not (names := list(filter(wanted, live))):
        raise EmbryoDBError(
            f"{snapshot.root} has no live specimen with nuclei and without imported links. Run `segment`, "
            "or name a specimen whose links are to be completed."
        )
    return names


def was_tracked(snapshot: Snapshot, specimen: str) -> bool:
    """Whether tracking, and not an import, made a specimen's cells."""
    return any(part["stage"] == "track" for part in snapshot.parts("cells", specimen))


def read_live(snapshot: Snapshot, specimen: str) -> Lineage:
    if (kind := read_specimen(snapshot, specimen).kind) != "live":
        raise EmbryoDBError(f"{specimen} is a {kind} specimen. Only a live one can be tracked.")
    lineage = read_lineage(snapshot, specimen, features=True, renamed=False)
    if not len(lineage) or not np.ptp(lineage.frame):
        raise EmbryoDBError(f"{specimen} has nuclei in fewer than two frames. Run `segment`, or import more.")
    return lineage


def _track(run: Transaction, specimen: str, model: Model, settings: Settings, anew: bool) -> Outcome:
    lineage = read_live(run.snapshot, specimen)
    logging.getLogger("embryodb").info(
        "Tracking %s: %s.", specimen, counted(len(lineage), "nucleus", "nuclei")
    )
    given = read_given(lineage, was_tracked(run.snapshot, specimen))
    if anew:
        given = replace(given, parent=np.full(len(lineage), -1))
    pinned, forbidden = apply_curation(
        specimen, lineage, given.parent, run.snapshot.read("curated_links", specimen)
    )

    # The order of ids, unlike that of rows, is the same before and after tracking.
    order = np.lexsort((lineage.nucleus, lineage.frame))
    index = np.append(np.argsort(order), -1)
    movie = make_movie(
        lineage.time[order],
        lineage.position[order],
        None if lineage.volume is None else lineage.volume[order],
    )
    if settings.shortest is not None:
        settings = replace(settings, shortest=settings.shortest / np.median(np.diff(np.unique(lineage.time))))
    found = find_tracks(
        movie, Known(index[pinned[order]], index[forbidden], dying(lineage)[order]), model, settings
    )
    parent, probability = np.append(order, -1)[found.parent[index[:-1]]], found.probability[index[:-1]]

    tracked = relinked(lineage, given, parent, probability)
    run.guard([Key("curated_links", specimen)])
    write_lineage(run, specimen, tracked)
    sure = probability[parent >= 0]
    divisions = int((tracked.cells.fate == "division").sum())
    return Outcome(
        len(sure),
        divisions,
        int((pinned >= 0).sum()),
        int((sure < DOUBTFUL).sum()),
        float((1 - sure).sum()),
        found.gap,
    )
