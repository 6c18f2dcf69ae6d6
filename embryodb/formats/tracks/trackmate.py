"""TrackMate's and MaMuT's XML, and the simpler XML of TrackMate's "export tracks" action."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Ints, Lineage
from embryodb.formats.damage import reading
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tracks.links import OUTLINE, linked_lineage, rows_of, whole
from embryodb.formats.tracks.names import without_placeholders
from embryodb.formats.tracks.xml_columns import Document, Mark, numbers, optional_numbers
from embryodb.formats.tracks.xml_cutting import CONTENT, Columns

# Features of a link that follow from the positions and times of its spots.
DERIVED = {"DIRECTIONAL_CHANGE_RATE", "DISPLACEMENT", "SPEED", "VELOCITY", "EDGE_TIME"}
DERIVED |= {f"EDGE_{axis}_LOCATION" for axis in "XYZ"}
MARKED = ("Model", "Feature", "SpotsInFrame", "Track", "FilteredTracks", "TrackID", "Tracks", "particle")


def read(path: Path, options: ReadOptions) -> Lineage:
    with reading(path, "TrackMate XML"):
        document = Document(
            tables=("Spot", "Edge", "detection"),
            marked=MARKED,
            texts=("name",),
            ignored=DERIVED,
        ).read(path)
        if not document.rows["Spot"] + document.rows["detection"]:
            raise EmbryoDBError("it holds no spots. Detect some, and save it again.")
        return _model(document) if document.rows["Spot"] else _particles(document)


def _model(document: Document) -> Lineage:
    spots, edges, marks = document.columns("Spot"), document.columns("Edge"), document.marks
    ids = whole(numbers(spots, "ID", "spot"), "the ID of spot")
    pairs: Ints = np.empty((0, 2), np.int64)
    if edges:
        ends = [numbers(edges, key, "edge") for key in ("SPOT_SOURCE_ID", "SPOT_TARGET_ID")]
        wanted = whole(np.column_stack(ends), "the end of an edge,")
        pairs = rows_of(ids, wanted, lambda at: f"an edge leads to spot {wanted.flat[at]}, which is absent.")
    track = _owners(marks["Track"], "Edge", len(pairs))
    notes: Counter[str] = Counter()
    kept = _accepted(document, spots, pairs, track, notes)
    _name_tracks(marks["Track"], spots, pairs, track)
    if "FRAME" not in spots:
        frames = np.array([int(mark.attributes["frame"]) for mark in marks["SpotsInFrame"]])
        spots["FRAME"] = pa.array(frames[_owners(marks["SpotsInFrame"], "Spot", len(ids))])
    if not kept.all():
        linked = kept[pairs].all(axis=1)
        ids, pairs = ids[kept], (np.cumsum(kept) - 1)[pairs[linked]]
        spots = {key: spots.pop(key).filter(kept) for key in list(spots)}
        edges = {key: edges.pop(key).filter(linked) for key in list(edges)}
    outlined = spots.pop("ROI_N_POINTS", None)
    if CONTENT in spots:
        spots[OUTLINE] = spots.pop(CONTENT)
    if outlined:
        read = spots[OUTLINE].is_valid().true_count if OUTLINE in spots else 0
        notes["outlines of spots could not be read, and were left out"] = (
            outlined.is_valid().true_count - read
        )

    units = marks["Model"][0].attributes if marks["Model"] else {}
    return linked_lineage(
        whole(numbers(spots, "FRAME", "spot"), "the FRAME of spot"),
        np.column_stack([numbers(spots, f"POSITION_{axis}", "spot") for axis in "XYZ"]),
        pairs,
        space_unit=units.get("spatialunits"),
        time=optional_numbers(spots, "POSITION_T", "spot"),
        time_unit=units.get("timeunits"),
        names=spots.pop("name", None),
        volume=optional_numbers(spots, "VOLUME", "spot"),
        features=_typed(spots, marks["Feature"]),
        link_features=_typed(edges, marks["Feature"]),
        notes=notes,
        ids=ids,
        place=lambda row: f"spot {ids[row]}",
    )


def _owners(marks: list[Mark], tag: str, count: int) -> Ints:
    """For each row of a table, the last of some marks before it."""
    owners = np.searchsorted([mark.rows[tag] for mark in marks], np.arange(count), side="right") - 1
    if (owners < 0).any():
        raise ValueError(f"its first {tag} is in no track or frame")
    return owners


def _accepted(
    document: Document, spots: Columns, pairs: Ints, track: Ints, notes: Counter[str]
) -> np.ndarray:
    """Which spots passed the filters on spots and on tracks."""
    visibility = optional_numbers(spots, "VISIBILITY", "spot")
    visible = np.ones(document.rows["Spot"], bool) if visibility is None else visibility != 0
    kept = visible.copy()
    if document.marks["FilteredTracks"]:
        passed = {mark.attributes["TRACK_ID"] for mark in document.marks["TrackID"]}
        rejected = [mark.attributes["TRACK_ID"] not in passed for mark in document.marks["Track"]]
        kept[pairs[np.array(rejected, bool)[track]]] = False
    notes["spots that the spot filters rejected were left out"] = int((~visible).sum())
    notes["spots in tracks that the track filters rejected were left out"] = int((visible & ~kept).sum())
    if not kept.any():
        raise EmbryoDBError("its filters reject every spot. Loosen them in TrackMate, and save it again.")
    return kept


def _name_tracks(tracks: list[Mark], spots: Columns, pairs: Ints, track: Ints) -> None:
    """Where people named tracks, give each spot the feature TRACK_NAME."""
    labels = pa.array([mark.attributes.get("name") for mark in tracks], pa.string())
    names = without_placeholders(labels, Counter())
    if names.null_count < len(names):
        owner = np.full(len(spots["POSITION_X"]), -1)
        owner[pairs] = track[:, None]
        spots["TRACK_NAME"] = names.take(pa.array(owner, mask=owner < 0))


def _typed(columns: Columns, declarations: list[Mark]) -> Columns:
    """The columns, with integers for those that are declared so and hold nothing else."""
    for key in {
        mark.attributes.get("feature") for mark in declarations if mark.attributes.get("isint") == "true"
    }:
        with suppress(pa.ArrowInvalid):
            if key in columns:
                columns[key] = columns[key].cast(pa.int64())
    return columns


def _particles(document: Document) -> Lineage:
    """A particle is a chain of detections. This format holds no divisions."""
    spots = document.columns("detection")
    frame = whole(numbers(spots, "t", "detection"), "the frame of detection")
    particle = _owners(document.marks["particle"], "detection", len(frame))
    order = np.lexsort((frame, particle))
    units = document.marks["Tracks"][0].attributes
    return linked_lineage(
        frame,
        np.column_stack([numbers(spots, axis, "detection") for axis in "xyz"]),
        np.column_stack([order[:-1], order[1:]])[np.diff(particle[order]) == 0],
        space_unit=units.get("spaceUnits"),
        time=frame * float(units.get("frameInterval", "nan")),
        time_unit=units.get("timeUnits"),
        place=lambda row: f"detection {row + 1}",
    )
