"""The voxel size, times and channel names that each flavour of TIFF states, as arguments of `as_image`."""

from typing import Any
from xml.etree import ElementTree

from embryodb.formats.images.stack import duration, length
from embryodb.formats.units import minutes

CENTIMETRE = 3  # TIFF's code for this unit of resolution
WIDEST_PIXEL = 100.0  # micrometres; past this a resolution is meant for printing, as 72 dots an inch is


def stated_by(file: Any, series: int) -> dict[str, Any]:
    """What an open `tifffile.TiffFile` says about one of its images."""
    if file.is_ome:
        return _ome_xml(file.ome_metadata, series)
    if file.is_lsm:
        lsm = file.lsm_metadata
        return {
            "voxel_size": [length(lsm[f"VoxelSize{axis}"], "m") for axis in "ZYX"],
            "interval": duration(lsm["TimeIntervall"], "s"),
            "channels": (lsm.get("ChannelColors") or {}).get("ColorNames", ()),
        }
    page, imagej = file.pages.first, file.imagej_metadata or {}
    unit = imagej.get("unit", "cm" if page.resolutionunit == CENTIMETRE else None)
    sizes = []
    for tag, own_unit in (("YResolution", "yunit"), ("XResolution", "unit")):
        pixels, units = page.tags.valueof(tag, (0, 0))
        size = length(pixels and units / pixels, imagej.get(own_unit, unit))
        sizes.append(size if size and size < WIDEST_PIXEL else None)
    labels = imagej.get("Labels", ())
    names = (
        [label.strip() for label in labels[: imagej.get("channels", 1)]] if isinstance(labels, list) else []
    )
    repeated = len(names) > 1 and labels == labels[: len(names)] * (len(labels) // len(names))
    return {
        "voxel_size": [length(imagej.get("spacing"), imagej.get("zunit", unit)), *sizes],
        "interval": duration(imagej.get("finterval"), imagej.get("tunit", "s")),
        "channels": names if repeated else (),  # otherwise they label planes, not channels
    }


def _ome_xml(text: str, series: int) -> dict[str, Any]:
    pixels = ElementTree.fromstring(text).findall("{*}Image/{*}Pixels")[series]
    began: dict[int, float] = {}
    for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
        time = float(plane.attrib["DeltaT"]) * (minutes(plane.get("DeltaTUnit", "s")) or 0)
        frame = int(plane.attrib["TheT"])
        began[frame] = min(time, began.get(frame, time))
    return {
        "voxel_size": [
            length(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "ZYX"
        ],
        "interval": duration(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")),
        "times": [began[frame] for frame in sorted(began)],
        "channels": [channel.get("Name") for channel in pixels.iterfind("{*}Channel")],
    }
