"""Tiny files in each format, written without embryodb, and ways to look at what was read."""

import struct
import zipfile

import h5py
import numpy as np
import tifffile
import zarr

from embryodb.formats.tracks import outgoing


def graph(lineage):
    """Every link, merges included, as a pair of source ids."""
    ids = lineage.source_ids.to_pylist()
    return {(ids[a], ids[b]) for a, b in outgoing.all_links(lineage)[0].tolist()}


def by_id(lineage, values):
    values = values.to_pylist() if hasattr(values, "to_pylist") else np.asarray(values).tolist()
    return dict(zip(lineage.source_ids.to_pylist(), values, strict=True))


def names(lineage):
    return by_id(lineage, lineage.cells.given_name[lineage.cell])


def note(lineage, words):
    return sum(count for text, count in lineage.notes.items() if words in text)


def spot(id, frame, name=None, visible=1):
    return (
        f'<Spot ID="{id}" name="{name or f"ID{id}"}" FRAME="{frame}" POSITION_T="{30 * frame}" RADIUS="500" '
        f'POSITION_X="{1000 * id}" POSITION_Y="2000" POSITION_Z="3000" VISIBILITY="{visible}" COUNT="{id}" />'
    )


def edge(source, target):
    return f'<Edge SPOT_SOURCE_ID="{source}" SPOT_TARGET_ID="{target}" LINK_COST="{source}.5" SPEED="1" />'


# 1 divides into 2 and 3, with the second link written backwards. 4 is hidden, and 5 to 6 a rejected track.
TRACKMATE = f"""<?xml version="1.0" encoding="UTF-8"?>
<TrackMate version="7.14.0"><Log>a "quoted" &amp; logged line</Log>
<Model spatialunits="nm" timeunits="sec">
<FeatureDeclarations><SpotFeatures><Feature feature="COUNT" isint="true" /></SpotFeatures></FeatureDeclarations>
<AllSpots nspots="7">
<SpotsInFrame frame="0">
{spot(1, 0, "AB.é")}
{spot(4, 0, visible=0)}
{spot(5, 0)}
</SpotsInFrame><SpotsInFrame frame="1" /><SpotsInFrame frame="2">
{spot(2, 2)}
{spot(3, 2, "AB.p")}
{spot(6, 2)}
{spot(7, 2)}
</SpotsInFrame></AllSpots>
<AllTracks>
<Track name="AB" TRACK_ID="0">{edge(1, 2)}{edge(3, 1)}</Track>
<Track name="Track_9" TRACK_ID="9">{edge(5, 6)}</Track>
</AllTracks>
<FilteredTracks><TrackID TRACK_ID="0" /></FilteredTracks>
</Model></TrackMate>
"""


def trackmate(folder, text=TRACKMATE):
    (folder / "tracks.xml").write_text(text, encoding="utf-8")
    return folder / "tracks.xml"


def mastodon_members(last=2, link=1):
    """Spot 0 divides into 1 and 2, and 3 stands alone. Blocks of 50 bytes cut through the records.

    The last spot and the second link have these tags: 1 is A and 2 is D.
    """

    def stream(data):
        return b"\xac\xed\x00\x05" + b"".join(
            (b"\x77" + bytes([len(part)]) if at % 100 else b"\x7a" + struct.pack(">i", len(part))) + part
            for at in range(0, len(data), 50)
            for part in [data[at : at + 50]]
        )

    def ints(*values):
        return struct.pack(f">{len(values)}i", *values)

    def text(value):
        return struct.pack(">H", len(value.encode())) + value.encode()

    def array(kind, count, body):
        return b"\x75\x72" + text(kind) + bytes(8) + b"\x02\0\0\x78\x70" + ints(count) + body

    frames = (4, 5, 6, 4)
    spots = b"".join(struct.pack("<3di7d", n, 2, 3, t, 1, 0, 0, 4, 0, 16, 16) for n, t in enumerate(frames))
    labels = text("2") + text("a7.0003*")
    tags = ints(1, 0) + text("Founders") + ints(2, 5) + text("A") + ints(0, 6) + text("D") + ints(0)
    in_use = ints(3, 0, 1, 5, 1, 6)
    return {
        "project.xml": b"<MamutProject><SpaceUnits>mm</SpaceUnits></MamutProject>",
        "model.raw": stream(ints(4) + spots + ints(2, 0, 1, 0, 0, 0, 2, 1, 0))
        + array("[Ljava.lang.String;", 1, b"\x74" + text("label"))
        + array("[I", 2, ints(2, 1))
        + array("[B", len(labels), labels),
        "tags.raw": stream(tags + in_use + ints(4, 0, 1, 1, 1, 2, 1, 3, last) + in_use + ints(1, 1, link)),
        "features/Spot quick mean.raw": stream(ints(1, 1, 2) + struct.pack(">d", 7.5)),
    }


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # undated, so always the same bytes
    return path


def mastodon(folder):
    return zipped(folder / "project.mastodon", mastodon_members())


ACETREE = {
    "nuclei/t001-nuclei": "1, 1, -1, 2, 3, 10, 20, 3.0, 8, P1, 50, 0, 0, 0, , 900, 100, 200, 300, 400, \n"
    "2, 0, -1, -1, -1, 11, 21, 3.0, 8, , 50, 0, 0, 0, , 0, 0, 0, 0, 0, \n"
    "3, 1, nill, nill, -1, 90, 90, 9.0, 2, polar1, 50, 0, 0, 0, , 0, 0, 0, 0, 0, \n",
    "nuclei/t002-nuclei": "1, 1, 2, -1, -1, 50, 50, 5.0, 8, Nuc002_5_50_50, 50, \n"
    "2, 1, 1, -1, -1, 8, 20, 3.5, 6, P2, 50, 0, 0, 0, EMS, 0, 0, 0, 0, 0, \n\n"
    "3, 1, 1, -1, -1, 12, 20, 2.5, 6, P2, 50, 0, 0, 0, , 0, 0, 0, 0, 0, \n",
    "nuclei/t003-nuclei": "",
}


def acetree(folder, members=ACETREE):
    return zipped(folder / "worm-edit.zip", members)


def astec(folder, base=10_000):
    def cells(values):
        return "".join(f'<cell cell-id="{t * base + n}">{value}</cell>\n' for (t, n), value in values.items())

    centres = {(1, 1): "[0, 0, 0]", (1, 2): "[1.0, 2.0, 3.0]", (2, 3): "[4, 5, 6]"}
    centres[2, 2] = "[np.float64(7.5), np.float64(8e0), np.float64(9)]"
    touching = {(2, 2): cells({(2, 1): 70, (2, 3): 10}), (2, 3): cells({(2, 2): 12})}
    (folder / "properties.xml").write_text(f"""<data>
<lin_tree>{cells({(1, 2): [2 * base + 2, 2 * base + 3], (2, 2): [3 * base + 2], (2, 3): []})}</lin_tree>
<Barycenters>{cells(centres)}</Barycenters>
<cell_volume>{cells({(1, 2): 100, (2, 2): 60})}</cell_volume>
<cell_name>{cells({(1, 2): "'a7.0005*'", (2, 2): "'a8.0009*'"})}</cell_name>
<cell_fate>{cells({(1, 2): ["Endoderm", "1st Lineage, Notochord"]})}</cell_fate>
<cell_compactness>{cells({(2, 3): 0.25})}</cell_compactness>
<cell_principal_values>{cells({(2, 3): [1, 2, 3]})}</cell_principal_values>
<cell_contact_surface>{cells(touching)}</cell_contact_surface>
<all_cells>[{base + 2}]</all_cells>
</data>""")
    return folder / "properties.xml"


def tgmm(folder):
    frames = {8: [(0, -1, "1 2 3"), (1, -1, "-1.#IND -1.#IND -1.#IND")]}
    frames[9] = [(2, 1, "9 9 9"), (1, 0, "4 5 6"), (0, 0, "7 8 9")]
    (folder / "tgmm").mkdir()
    for frame, rows in frames.items():
        body = "".join(
            f'<GaussianMixtureModel id="{id}" lineage="5" parent="{parent}" scale="1 1 5 "\nnu="2" m="{m} " '
            'W="0.125 0 0 0 0.5 0 0 0 2 ">\n</GaussianMixtureModel>\n'
            for id, parent, m in rows
        )
        (folder / "tgmm" / f"GMEMfinalResult_frame{frame:04}.xml").write_text(
            f"<document>\n{body}</document>"
        )
    return folder / "tgmm"


def btrack(folder):
    """Track 1 is object 0, a dummy and object 1. Its children are objects 2 and 3. Object 4 is in no track."""
    with h5py.File(folder / "tracks.h5", "w") as file:
        file["objects/obj_type_1/coords"] = [[t, n, 10, 0, 0] for n, t in enumerate((0.0, 2, 3, 3, 1))]
        file["objects/obj_type_1/properties/area"] = [5.0, 6, 7, 8, 9]
        tracks = file.create_group("tracks/obj_type_1")
        tracks["tracks"], tracks["map"], tracks["fates"] = (
            [0, -1, 1, 2, 3],
            [[0, 3], [3, 4], [4, 5]],
            [4, 5, 2],
        )
        tracks["dummies"] = [[1.0, 99, 99, 0, 1]]
        tracks["LBEPR"] = [[1, 0, 2, 1, 1, 0], [2, 3, 3, 1, 1, 1], [3, 3, 3, 1, 1, 1]]
    return folder / "tracks.h5"


def ctc(folder):
    """Ground truth in which track 1 goes on as 7 after a gap, which divides into three."""
    (tra := folder / "01_GT" / "TRA").mkdir(parents=True)
    (tra / "man_track.txt").write_text("1 0 0 0\n7 2 2 1\n2 3 3 7\n3 3 3 7\n4 3 3 7\n")
    for frame, labels in enumerate(([1], [], [7], [2, 3, 4])):
        mask = np.zeros((3, 8, 16), np.uint16)
        for label in labels:
            mask[1:3, 5, 2 * label : 2 * label + 2] = label
        tifffile.imwrite(tra / f"man_track{frame:03}.tif", mask, photometric="minisblack")
    return tra.parent


def geff(folder, zarr_format=3, properties=(), **meta):
    """Node 30 divides into 10 and 20, in a subgroup. Time is in seconds, and skips a frame."""
    group = zarr.create_group(folder / "movie.zarr" / "tracks", zarr_format=zarr_format)
    nodes = {"seconds": [0.0, 90, 270], "depth": [1, 2, 3], "row": [4.0, 5, 6], "col": [7.0, 8, 9]}
    arrays = {f"nodes/props/{name}/values": values for name, values in (nodes | dict(properties)).items()}
    arrays |= {"nodes/ids": [30, 10, 20], "edges/ids": [[30, 10], [20, 30]]}
    arrays |= {"nodes/props/gfp/values": [1, 99, 3], "nodes/props/gfp/missing": [False, True, False]}
    for name, values in (arrays | {"edges/props/probability/values": [0.5, 0.25]}).items():
        group.create_array(name, data=np.array(values))
    axes = [{"name": "seconds", "type": "time", "unit": "second"}]
    axes += [{"name": "depth", "type": "space", "scale": 2, "offset": 10, "scaled_unit": "micrometer"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in ("row", "col")]
    group.attrs["geff"] = {"geff_version": "1.1", "directed": False, "axes": axes} | meta
    return folder / "movie.zarr"


SIMI = "\r\n---\r\n".join(
    [
        "SIMI*BIOCELL\r\n400",
        "0",
        "1 1\r\n0",
        "1 1 0 0 X\n0 0 -1 -1\n-5 0 -1 -1 -1 -1 AB\n0",
        "1 1 0 0 X1\n0 0 -1 -1\n0 0 -1 -1 -1 -1 A\n3 a comment\n0 10 20 3 -1 -1\n4 11 21 3 -1 -1\n6 0 0 0 -1 -1",
        "0 0 -1 -1 1A\n0 0 -1 -1\n6 0 -1 -1 -1 -1\n1\n6 8 22 4 -1 -1 -1",
        "0 0 -1 -1 X12\n0 0 -1 -1\n6 0 -1 -1 -1 -1 1a left\n1\n7 14 22 2 -1 -1 -1",
        "0 0 -1 -1 B\n0 0 -1 -1\n0 0 -1 -1 -1 -1\n1\n0 50 20 3 -1 -1 -1",
        "",
    ]
)


def simi(folder):
    """AB has no points. Its daughter A divides, and has one point too late."""
    (folder / "simi").mkdir()
    (folder / "simi" / "e.sbc").write_bytes(b";***** SIMI\xb0BioCell *****\r\n[DISC]\r\nSCANTIME=300\r\n")
    (folder / "simi" / "e.sbd").write_bytes(SIMI.encode())
    return folder / "simi" / "e.sbd"


def bd5(folder):
    """A sphere divides into a sphere and an outline of two vertices."""
    kind = [("ID", "S8"), ("t", "f4"), ("entity", "S8"), *((axis, "f4") for axis in "xyz"), ("label", "S8")]
    scales = [
        *((f"{axis}Scale", "f8") for axis in "xyz"),
        ("sUnit", "S16"),
        ("tScale", "f8"),
        ("tUnit", "S8"),
    ]
    later = [
        ("b", 2, "sphere", 2, 4, 1, "AB"),
        ("c", 2, "line", 6, 4, 1, "P1"),
        ("c", 2, "line", 10, 8, 1, "P1"),
    ]
    with h5py.File(folder / "worm_bd5.h5", "w") as file:
        file["data/scaleUnit"] = np.array([(0.5, 0.5, 2, "micrometer", 30, "second")], scales)
        file["data/objectDef"] = np.array(
            [(0, "centrosome"), (1, "nucleus")], [("oID", "i4"), ("name", "S16")]
        )
        file["data/featureDef"] = np.array([(3, "GFP")], [("fID", "i4"), ("name", "S16")])
        file["data/0/object/0"] = np.array([("z", 1, "point", 0, 0, 0, "")], kind)
        file["data/0/object/1"] = np.array([("a", 1, "sphere", 4, 4, 1, "P0")], kind)
        file["data/1/object/1"] = np.array(later, kind)
        file["data/1/feature/1"] = np.array([("c", 3, 7)], [("ID", "S8"), ("fID", "i4"), ("value", "f4")])
        file["data/trackInfo"] = np.array([("a", "b"), ("a", "c")], [("from", "S8"), ("to", "S8")])
    return folder / "worm_bd5.h5"


def newick(folder):
    text = "[a note]((Ea:20,'E p''':22.5)E:15,\n (:1,:2)MS_1[&&NHX:a=b]:14)EMS:5;\n007:3;\n"
    (folder / "tree.nwk").write_text(text)
    return folder / "tree.nwk"


def imaris(folder):
    """Two spots in two frames, with an intensity that one lacks, and volumes in another order."""
    place = "Unit,Category,Time,TrackID,ID,"
    tables = {
        "Position": ["Position X,Position Y,Position Z," + place]
        + [f"{10 * n + 0.5},2,3,um,Spot,{1 + n // 2},100000000{n % 2},{n}," for n in range(4)],
        "Volume": ["Volume," + place]
        + [f"{n + 5}000000000,nm^3,Spot,1,1000000000,{n}," for n in (3, 2, 1, 0)],
        "Intensity Mean Ch=2 Img=1": ["Intensity Mean," + place]
        + [f"{n}.5,,Spot,1,1000000000,{n}," for n in range(3)],
        "Time Index": ["Time Index," + place] + [f"9,,Spot,1,1000000000,{n}," for n in range(4)],
        "Track Position": ["Track Position X,Unit,Category,ID,", "1,um,Track,1000000000,"],
    }
    (folder / "e_Statistics").mkdir()
    for title, lines in tables.items():
        file = folder / "e_Statistics" / f"e_{title.replace(' ', '_')}.csv"
        file.write_text("\n".join(["", title, " ==================== ", *lines, ""]))
    return folder / "e_Statistics"
