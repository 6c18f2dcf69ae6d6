"""TrackMate's and MaMuT's XML, read and written, and the simpler XML of the action "export tracks"."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.graphs import components
from embryodb.core.lineage import Lineage
from embryodb.formats.registry import Embryo, ReadOptions
from embryodb.formats.tracks import outgoing
from embryodb.formats.tracks.incoming import (
    OUTLINE,
    linked_lineage,
    outlines_of,
    rows_of,
    whole,
    without_placeholders,
)
from embryodb.formats.tracks.mastodon import image_beside, in_image_units
from embryodb.formats.tracks.xml_columns import (
    CONTENT,
    Columns,
    Document,
    Mark,
    integers,
    numbers,
    optional_numbers,
)

# Features of a link that follow from the positions and times of its spots.
DERIVED = {"DIRECTIONAL_CHANGE_RATE", "DISPLACEMENT", "SPEED", "VELOCITY", "EDGE_TIME"}
DERIVED |= {f"EDGE_{axis}_LOCATION" for axis in "XYZ"}
TRACKS = ("Track", "FilteredTracks", "TrackID", "Tracks", "particle")
MARKED = ("Model", "Feature", "SpotsInFrame", "ImageData", *TRACKS)
ORIGIN = "origin"  # an attribute of our exports' model: the x, y and z that were taken from all positions
NO_IMAGE = "no_image.tif"  # MaMuT and Mastodon fail without a name, but not for a missing file


def read(path: Path, options: ReadOptions) -> Lineage | Embryo:
    document = Document(("Spot", "Edge", "detection"), MARKED, texts=("name",), ignored=DERIVED).read(path)
    if not document.rows["Spot"] + document.rows["detection"]:
        raise EmbryoDBError("it holds no spots. Detect some, and save it again.")
    if not document.rows["Spot"]:
        return _particles(document)
    units, image = ((document.marks[tag] or [Mark({}, {})])[0].attributes for tag in ("Model", "ImageData"))
    lineage = _model(document, units)
    return in_image_units(lineage, units.get("spatialunits"), image_beside(path, image.get("filename")))


def _model(document: Document, units: dict[str, str]) -> Lineage:
    spots, edges, marks = document.columns("Spot"), document.columns("Edge"), document.marks
    ids = integers(spots, "ID", "spot")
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
        unread = outlined.is_valid().true_count - (
            spots[OUTLINE].is_valid().true_count if OUTLINE in spots else 0
        )
        notes["outlines of spots could not be read, and were left out"] = unread

    origin = np.array(units.get(ORIGIN, "0 0 0").split(), float)
    return linked_lineage(
        integers(spots, "FRAME", "spot"),
        np.column_stack([numbers(spots, f"POSITION_{axis}", "spot") for axis in "XYZ"]) + origin,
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
    for said in (mark.attributes for mark in declarations):
        if said.get("isint") == "true" and (key := said.get("feature", "")) in columns:
            with suppress(pa.ArrowInvalid):
                columns[key] = columns[key].cast(pa.int64())
    return columns


def _particles(document: Document) -> Lineage:
    """A particle is a chain of detections. This format holds no divisions."""
    spots = document.columns("detection")
    frame = integers(spots, "t", "detection")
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


BATCH = 1 << 16  # elements made at once
DIMENSIONS = {f"POSITION_{axis}": "POSITION" for axis in "XYZ"} | {"POSITION_T": "TIME", "RADIUS": "LENGTH"}
NOT_XML = re.compile("[\x00-\x1f\ufffe\uffff]")


def write(lineage: Lineage, out: Path) -> list[str]:
    """Gives what was left out: features that are no numbers, and negative positions, which are in no image."""
    origin = np.floor(lineage.position.min(axis=0).clip(max=0))
    lineage = replace(lineage, position=lineage.position - origin)
    shifted = f' {ORIGIN}="{" ".join(f"{one + 0:.0f}" for one in origin)}"' if origin.any() else ""
    ids = outgoing.node_ids(lineage, 2**31)
    frame = lineage.frame - min(lineage.frame.min(), 0)  # TrackMate has no negative frames
    spots, left_out = _spots(lineage, ids, frame)
    links, probability = outgoing.all_links(lineage)
    edges = {"SPOT_SOURCE_ID": pa.array(ids[links[:, 0]]), "SPOT_TARGET_ID": pa.array(ids[links[:, 1]])}
    costs = spots.pop("LINK_COST", pa.nulls(len(ids), pa.float64())).take(links[:, 1])
    in_tree = lineage.predecessor[links[:, 1]] == links[:, 0]
    edges["LINK_COST"] = pc.if_else(in_tree, costs, None).fill_null(-1)
    if probability is not None:
        edges["PROBABILITY"] = pa.array(probability, from_pandas=True)
    track = np.unique(components(len(ids), *links.T)[links[:, 0]], return_inverse=True)[1]
    space = "micron" if lineage.space == "stated" else "pixel"
    time = "min" if lineage.time_calibrated else "frame"

    with out.open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n<TrackMate version="7.11.1">\n  <Log />\n')
        file.write(f'  <Model spatialunits="{space}" timeunits="{time}"{shifted}>\n')
        file.writelines(_declarations(spots, edges))
        file.write(f'    <AllSpots nspots="{len(ids)}">\n')
        file.writelines(_groups("SpotsInFrame", 'frame="{0}"', frame, "Spot", spots))
        file.write("    </AllSpots>\n    <AllTracks>\n")
        file.writelines(
            _groups("Track", 'name="Track_{0}" TRACK_ID="{0}" TRACK_INDEX="{0}"', track, "Edge", edges)
        )
        file.write("    </AllTracks>\n    <FilteredTracks>\n")
        file.writelines(
            f'      <TrackID TRACK_ID="{number}" />\n' for number in range(track.max(initial=-1) + 1)
        )
        file.write("    </FilteredTracks>\n  </Model>\n")
        file.write(_settings(lineage, int(frame.max())))
    shift = ", ".join(f"{abs(one):.0f}" for one in origin)
    lost = [f"the text feature {key}" for key in left_out]
    return [f"negative positions (all are shifted by {shift})", *lost] if shifted else lost


def _spots(lineage: Lineage, ids: Ints, frame: Ints) -> tuple[Columns, list[str]]:
    quoted = [name and escape(NOT_XML.sub(" ", name), {'"': "&quot;"}) for name in outgoing.labels(lineage)]
    placeholders = pc.binary_join_element_wise("ID", pa.array(ids).cast(pa.string()), "")
    core = {
        "ID": pa.array(ids),
        "name": pc.coalesce(pa.array(quoted, pa.string()).take(lineage.cell), placeholders),
        **{f"POSITION_{axis.upper()}": values for axis, values in outgoing.coordinates(lineage).items()},
        "POSITION_T": pa.array(lineage.time),
        "FRAME": pa.array(frame),
        "RADIUS": pa.array(outgoing.radii(lineage)),
        "VISIBILITY": pa.repeat(1, len(ids)),
    }
    features = {key: values for key, values in lineage.features.items() if key.lower() != "radius"}
    outlines = features.pop(OUTLINE) if outlines_of(features) else None
    texts = [key for key, values in features.items() if not outgoing.is_number(values)]
    numeric = replace(lineage, features={key: features[key] for key in features if key not in texts})
    spots = {}
    for key, values in outgoing.plain_keys(outgoing.with_features(core, numeric)).items():
        numbers = values.cast(pa.int8()) if values.type == pa.bool_() else values
        spots[key.upper() if key in ("volume", "quality") else key] = numbers
    spots["QUALITY"] = spots.get("QUALITY", pa.nulls(len(ids), pa.float64())).fill_null(-1)
    if outlines:
        spots |= {"ROI_N_POINTS": pc.divide(pc.list_value_length(outlines), 2), CONTENT: outlines}
    return spots, texts


def _declarations(spots: Columns, edges: Columns) -> Iterator[str]:
    tracks = dict.fromkeys(("TRACK_ID", "TRACK_INDEX"), pa.array([0]))
    yield "    <FeatureDeclarations>\n"
    for kind, columns in (("Spot", spots), ("Edge", edges), ("Track", tracks)):
        yield f"      <{kind}Features>\n"
        for key, values in columns.items():
            if key not in ("ID", "name", "ROI_N_POINTS", CONTENT):
                yield (
                    f'        <Feature feature="{key}" name="{key}" shortname="{key}" '
                    f'dimension="{DIMENSIONS.get(key, "NONE")}" '
                    f'isint="{str(pa.types.is_integer(values.type)).lower()}" />\n'
                )
        yield f"      </{kind}Features>\n"
    yield "    </FeatureDeclarations>\n"


def _groups(outer: str, attributes: str, group: Ints, tag: str, columns: Columns) -> Iterator[str]:
    """An element for each row, within an `outer` element for each group."""
    elements = _elements(tag, columns, np.argsort(group, kind="stable"))
    for number, count in zip(*np.unique(group, return_counts=True), strict=True):
        yield f"      <{outer} {attributes.format(number)}>\n"
        yield from islice(elements, count)
        yield f"      </{outer}>\n"


def _elements(tag: str, columns: Columns, order: Ints) -> Iterator[str]:
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        pairs = [
            pc.binary_join_element_wise(f' {key}="', _java(values.take(rows)), '"', "").fill_null("")
            for key, values in columns.items()
            if key != CONTENT
        ]
        content = outgoing.as_text(columns[CONTENT].take(rows)) if CONTENT in columns else None
        end = content and pc.binary_join_element_wise(">", content, f"</{tag}>\n", "").fill_null(" />\n")
        yield from pc.binary_join_element_wise(f"        <{tag}", *pairs, end or " />\n", "").to_pylist()


def _java(values: pa.Array) -> pa.Array:
    """Text that Java parses, with null in place of NaN."""
    text = values.cast(pa.string())
    if pa.types.is_floating(values.type) and pc.is_finite(values).false_count:
        return pc.if_else(pc.is_nan(values), None, pc.replace_substring(text, "inf", "Infinity"))
    return text


def _settings(lineage: Lineage, last: int) -> str:
    """An empty image around the spots, which both programs show for a file that is missing."""
    extent: Floats = lineage.position.max(axis=0).clip(0)
    step = max(1.0, float(np.ceil(extent.max() / 2048)))
    width, height, depth = np.ceil(extent / step).astype(int) + 1
    steps = np.diff(lineage.times) / np.diff(lineage.frames)
    interval = np.median(steps) if len(steps) else 1
    return f"""  <Settings>
    <ImageData filename="{NO_IMAGE}" folder="" width="{width}" height="{height}" nslices="{depth}" nframes="{last + 1}"
      pixelwidth="{step}" pixelheight="{step}" voxeldepth="{step}" timeinterval="{interval}" />
    <BasicSettings xstart="0" xend="{width - 1}" ystart="0" yend="{height - 1}" zstart="0" zend="{depth - 1}"
      tstart="0" tend="{last}" />
    <InitialSpotFilter feature="QUALITY" value="-Infinity" isabove="true" />
    <SpotFilterCollection />
    <TrackFilterCollection />
    <AnalyzerCollection><SpotAnalyzers /><EdgeAnalyzers /><TrackAnalyzers /></AnalyzerCollection>
  </Settings>
  <GUIState state="ConfigureViews" />
</TrackMate>
"""
