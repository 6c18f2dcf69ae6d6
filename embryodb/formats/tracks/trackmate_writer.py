"""Write a lineage as the XML that TrackMate and MaMuT open."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.graphs import components
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.formats.tracks import outgoing
from embryodb.formats.tracks.links import OUTLINE, outlines_of
from embryodb.formats.tracks.xml_cutting import CONTENT, Columns

BATCH = 1 << 16  # elements made at once
DIMENSIONS = {f"POSITION_{axis}": "POSITION" for axis in "XYZ"} | {"POSITION_T": "TIME", "RADIUS": "LENGTH"}
NOT_XML = re.compile("[\x00-\x1f\ufffe\uffff]")


def write(lineage: Lineage, out: Path) -> list[str]:
    """Gives the features that were left out, since TrackMate's are numbers."""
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
        file.write(f'  <Model spatialunits="{space}" timeunits="{time}">\n')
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
    return [f"the text feature {key}" for key in left_out]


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
    """An empty image around the spots, which both programs show when the file names none."""
    extent: Floats = lineage.position.max(axis=0).clip(0)
    step = max(1.0, float(np.ceil(extent.max() / 2048)))
    width, height, depth = (extent / step).astype(int) + 1
    steps = np.diff(lineage.times) / np.diff(lineage.frames)
    interval = np.median(steps) if len(steps) else 1
    return f"""  <Settings>
    <ImageData filename="" folder="" width="{width}" height="{height}" nslices="{depth}" nframes="{last + 1}"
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
