"""What proofreading asks of the tracker about a stored specimen."""

from dataclasses import dataclass, replace

import numpy as np

from embryodb.commands.track.lineages import TrackingInput, input_of
from embryodb.core.arrays import Floats, Ints
from embryodb.core.indexing import links_of, relink
from embryodb.core.lineage import Lineage
from embryodb.store.curation import curated_links
from embryodb.store.snapshot import Snapshot
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.graph import LinkEstimate
from embryodb.tracking.proofreading import Alternative, LinkErrors, Movie, Neighbourhood, error_probabilities

UNKNOWN = 0.5  # the probability of an error where a track starts, until the movie is judged again
MOST_CHANGED = 200  # links, after which it is


def has_tracks(lineage: Lineage) -> bool:
    return lineage.has_positions and bool((lineage.predecessor >= 0).any())


@dataclass(frozen=True)
class Judgement:
    """The error probabilities of every link of a lineage. They also serve after a few edits."""

    lineage: Lineage
    link_errors: LinkErrors  # by row

    @classmethod
    def of(cls, snapshot: Snapshot, specimen: str, lineage: Lineage) -> "Judgement":
        subject, links = input_of(snapshot, specimen, lineage, links=False), links_of(lineage)
        probability = np.where(links.parent < 0, 0, np.nan_to_num(links.probability, nan=1))
        estimate = LinkEstimate(
            subject.index[links.parent[subject.order]], probability[subject.order].astype("f4")
        )
        found, index = error_probabilities(subject.detections(), estimate), subject.index[:-1]
        return cls(
            lineage, LinkErrors(found.error[index], np.append(subject.order, -1)[found.alternative[index]])
        )

    def carried_to(self, lineage: Lineage) -> LinkErrors | None:
        """None if that is too unlike the one that was judged."""
        old, links = self.lineage, links_of(lineage)
        was, now = np.full(len(lineage) + 1, -1), np.full(len(old) + 1, -1)
        _, ours, theirs = np.intersect1d(lineage.nucleus, old.nucleus, return_indices=True)
        unmoved = (lineage.position[ours] == old.position[theirs]).all(axis=1)
        was[ours[unmoved]], now[theirs[unmoved]] = theirs[unmoved], ours[unmoved]
        was = was[:-1]
        same = (was >= 0) & (now[old.predecessor[was]] == links.parent)
        if (~same).sum() > MOST_CHANGED:
            return None
        changed: Floats = np.where(links.parent < 0, UNKNOWN, 1 - np.nan_to_num(links.probability, nan=1))
        alternative = np.where(same, now[self.link_errors.alternative[was]], -1)
        return LinkErrors(
            np.where(same, self.link_errors.error[was], changed * (lineage.frame > lineage.frame.min())),
            alternative,
        )


def alternatives(snapshot: Snapshot, specimen: str, lineage: Lineage, row: int) -> list[Alternative]:
    """Where a nucleus may come from, with rows of `lineage`. Only curation elsewhere is taken as certain."""
    subject = input_of(snapshot, specimen, lineage, links=False)
    pinned, forbidden = (subject.index[links] for links in curated_links(snapshot, specimen, lineage))
    free, own = Constraints.none(len(lineage)), subject.index[row]
    free.parent[pinned[1]], free.parent[own] = pinned[0], -1
    constraints = replace(free, forbidden=forbidden[:, forbidden[1] != own])
    found = Neighbourhood(_movie(subject), constraints, np.array([own])).alternatives(own)
    return [replace(one, nuclei=tuple(subject.order[list(one.nuclei)].tolist())) for one in found]


def solved_again(snapshot: Snapshot, specimen: str, lineage: Lineage, seeds: Ints) -> tuple[Lineage, int]:
    """An uncurated lineage with the links around some of its rows found anew, and how many of them changed.

    Imported links and the snapshot's curated ones hold, as they do in `track`.
    """
    subject, links = input_of(snapshot, specimen, lineage), links_of(lineage)
    around = Neighbourhood(_movie(subject), subject.constraints(snapshot), subject.index[seeds])
    free, found, chance = around.links()
    rows, parent, probability = subject.order[free], links.parent.copy(), links.probability.copy()
    parent[rows], probability[rows] = np.append(subject.order, -1)[found], chance
    changed = parent != links.parent
    links = replace(links, parent=parent, probability=probability, new_cell=links.new_cell & ~changed)
    return relink(lineage, links), int(changed.sum())


def _movie(subject: TrackingInput) -> Movie:
    return Movie(*subject.measurements(), subject.index[subject.lineage.predecessor[subject.order]])
