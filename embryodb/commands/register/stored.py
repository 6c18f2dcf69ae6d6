"""Targets from an atlas, and registrations into it."""

from dataclasses import asdict, dataclass, fields, replace

import numpy as np

from embryodb.commands.pool.writing import mapping_tables, write_mapping
from embryodb.commands.references import read_arrays
from embryodb.core.arrays import Floats, Ints, places
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import moved
from embryodb.core.lineage import Lineage
from embryodb.core.point_cloud import check_cloud
from embryodb.core.transforms import Correspondence
from embryodb.registration.identification import Failure, Mirror, Registration
from embryodb.registration.parameters import LEAST_PROBABILITY
from embryodb.registration.summary import Member, Summary, summarise
from embryodb.registration.template import Target
from embryodb.spec import Key
from embryodb.store.matches import read_members
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import lineage_keys, read_lineage, read_specimen
from embryodb.store.transaction import Transaction

SURE = 0.5  # a nucleus counts as matched, and takes its cell's name, from this probability up


@dataclass(frozen=True)
class Outcome:
    """A row of `registrations`."""

    status: str
    mirrored: bool = False
    target_time: float | None = None
    matched_share: float | None = None
    residual: float | None = None
    note: str | None = None


def read_target(snapshot: Snapshot, name: str) -> Target:
    lineage = read_lineage(snapshot, name)
    if not len(lineage):
        raise EmbryoDBError(f"The target {name} has no nuclei yet. Give it masks with `embryodb add-labels`.")
    lineage.require_positions(name, "register")
    fullest = lineage.rows_at(lineage.frames[np.bincount(lineage.frame_index).argmax()])
    movie = np.ptp(lineage.frame) > 0  # trackers do put two nuclei of a frame in one place
    position = np.unique(lineage.position[fullest], axis=0) if movie else lineage.position
    check_cloud(position, f"The target {name}", lineage.source_ids)
    presence = snapshot.read("canonical_cells", name).sort_by("cell")["presence"].to_numpy()
    return Target(
        lineage, read_summary(snapshot, name, lineage), presence.astype(float) if len(presence) else None
    )


def read_summary(snapshot: Snapshot, name: str, canonical: Lineage) -> Summary | None:
    """The summary of a canonical specimen's members, as a reference stores it; None for any other specimen."""
    if arrays := read_arrays(snapshot, name):
        return Summary(**arrays).checked(len(canonical.cells))  # type: ignore[arg-type]
    members = pooled_members(snapshot, name, canonical)
    return summarise(canonical, members) if members else None


def pooled_members(snapshot: Snapshot, name: str, canonical: Lineage) -> list[Member]:
    return [
        _member(read_lineage(snapshot, member, renamed=False), correspondence, len(canonical.cells))
        for member, correspondence in read_members(snapshot, name).items()
    ]


def _member(lineage: Lineage, correspondence: Correspondence, cells: int) -> Member:
    """Of the pieces of a broken track, the longest stands for the cell."""
    matches, own = correspondence.matches, np.full(cells, -1)
    order = np.argsort(np.diff(lineage.cells.start)[matches.cell], kind="stable")
    order = order[matches.probability[order] > SURE]
    own[matches.target[order]] = matches.cell[order]
    position = moved(correspondence.matrices, lineage.position, lineage.frame_index)
    times = correspondence.warp(lineage.times) if correspondence.warp else lineage.times
    return Member(replace(lineage, position=position, times=times), own)


def read_outcome(snapshot: Snapshot, name: str, to: str) -> Outcome:
    (row,) = snapshot.read("registrations", name, target=to).to_pylist()
    return Outcome(**{field.name: row[field.name] for field in fields(Outcome)})


def register_movie(
    run: Transaction, name: str, to: str, target: Target, mirror: Mirror, inputs: list[Key]
) -> Outcome:
    """Match a movie's tree to a canonical one, as `pool` does for a compared specimen, and stage its rows."""
    from embryodb.commands.pool.command import read_member
    from embryodb.pooling.live import match_to_canonical

    lineage, canonical = read_member(run.snapshot, read_specimen(run.snapshot, name)), target.lineage
    flip = np.diag([1.0, 1, -1 if mirror == "yes" else 1, 1])
    flipped = replace(lineage, position=moved(flip, lineage.position))
    if not isinstance(member := match_to_canonical(flipped, canonical, mirror == "auto"), str):
        member = replace(member, matrices=member.matrices @ flip)
    tables = mapping_tables(canonical, member, lineage, canonical.cells.name)
    tables["registrations"]["method"] = ["tree"]
    if mirror == "yes" and not isinstance(member, str):  # so nothing was found out about its mirror image
        tables["registrations"]["note"] = [None]
    write_mapping(run, name, to, tables, inputs)
    return read_outcome(run.staged, name, to)


def write_registration(
    run: Transaction,
    name: str,
    lineage: Lineage,
    to: str,
    target: Target,
    found: Registration | Failure,
    method: str,
) -> Outcome:
    """Stage a specimen's rows, in place of any from an earlier registration onto the same target."""
    tables: dict[str, dict] = {}
    if isinstance(found, Failure):
        outcome = Outcome("failed", matched_share=0.0, note=found.reason)
    else:
        row, cell, rank, probability = _candidates(found)
        best = rank == 1
        moved_to = found.transform.apply(lineage.position[row[best]])
        outcome = Outcome(
            "ok",
            found.transform.mirrored,
            float(target.lineage.times[found.index]),
            float(np.bincount(row, probability).sum() / len(lineage)),
            float(np.median(np.linalg.norm(moved_to - target.places(cell[best], found.index), axis=1))),
            " ".join(found.notes) or None,
        )
        cells = target.lineage.cells  # a name that the target has only guessed is not passed on
        names = (cells.name if target.summary else cells.given_name)[cell]
        named = best & (probability >= SURE) & names.astype(bool)
        transform = {"frame": int(lineage.frame[0]), **found.transform.to_row()}
        tables["transforms"] = {column: [value] for column, value in transform.items()}
        tables["matches"] = {
            "cell": lineage.cell[row],
            "target_cell": cell,
            "target_frame": target.lineage.frame[target.rows(cell, found.index)],
            "rank": rank,
            "probability": probability,
        }
        tables["cell_names"] = {
            "cell": lineage.cell[row[named]],
            "name": names[named],
            "probability": probability[named],
        }
    tables["registrations"] = {
        column: [value] for column, value in (asdict(outcome) | {"method": method}).items()
    }
    write_mapping(run, name, to, tables, lineage_keys(name, to))
    return outcome


def _candidates(found: Registration) -> tuple[Ints, Ints, Ints, Floats]:
    """Rows, cells, ranks and probabilities. A likelier cell than the best went to another nucleus."""
    pairs, best, matched = found.probabilities.tocoo(), found.probability, np.flatnonzero(found.cell >= 0)
    other = (
        (pairs.data >= LEAST_PROBABILITY)
        & (pairs.data <= best[pairs.row])
        & (pairs.col != found.cell[pairs.row])
    )
    row, cell = np.r_[matched, pairs.row[other]], np.r_[found.cell[matched], pairs.col[other]]
    probability = np.r_[best[matched], pairs.data[other]].clip(0, 1)
    order = np.lexsort((-probability, row))
    row = row[order]
    return row, cell[order], places(row) + 1, probability[order]
