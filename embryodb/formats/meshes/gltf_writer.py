"""Write meshes as a glTF 2.0 scene of named, coloured objects."""

import base64
import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embryodb.core.lineage import Floats
from embryodb.formats.meshes.gltf import Y_UP, Mesh, linear_colour

FLOATS = {"componentType": 5126, "type": "VEC3"}
CORNERS = {"componentType": 5125, "type": "SCALAR"}
VERTEX_BUFFER, INDEX_BUFFER = 34962, 34963


def write(meshes: Sequence[Mesh], out: Path, group: str) -> None:
    """Each mesh is an object under `group`, with its origin at its centre. Only a `.gltf` is written as text."""
    colours = list(dict.fromkeys(mesh.colour or "#FFFFFF" for mesh in meshes))
    document: dict[str, Any] = {
        "asset": {"version": "2.0", "generator": "embryodb"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"name": group, "children": list(range(1, len(meshes) + 1))}],
        "materials": [_material(colour) for colour in colours],
        **{key: [] for key in ("meshes", "accessors", "bufferViews")},
    }
    binary = bytearray()

    def add(array: np.ndarray, target: int, **accessor: object) -> int:
        index = len(document["accessors"])
        view = {"buffer": 0, "byteOffset": len(binary), "byteLength": array.nbytes, "target": target}
        document["bufferViews"].append(view)
        document["accessors"].append({"bufferView": index, "count": len(array), **accessor})
        binary.extend(array.tobytes())
        return index

    for index, mesh in enumerate(meshes):
        centre = mesh.vertices.mean(axis=0) @ Y_UP.T
        points = (mesh.vertices @ Y_UP.T - centre).astype("<f4")
        bounds = {"min": points.min(axis=0).tolist(), "max": points.max(axis=0).tolist()}
        primitive = {
            "attributes": {
                "POSITION": add(points, VERTEX_BUFFER, **FLOATS, **bounds),
                "NORMAL": add((_normals(mesh) @ Y_UP.T).astype("<f4"), VERTEX_BUFFER, **FLOATS),
            },
            "indices": add(mesh.faces.ravel().astype("<u4"), INDEX_BUFFER, **CORNERS),
            "material": colours.index(mesh.colour or "#FFFFFF"),
        }
        document["meshes"].append({"name": mesh.name, "primitives": [primitive]})
        node = {"name": mesh.name, "mesh": index, "translation": centre.tolist(), "extras": mesh.properties}
        document["nodes"].append(node)
    document["buffers"] = [{"byteLength": len(binary)}]
    if out.suffix.lower() == ".gltf":
        document["buffers"][0]["uri"] = (
            "data:application/octet-stream;base64," + base64.b64encode(binary).decode()
        )
        out.write_text(json.dumps(document))
        return
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    head = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(binary), len(text), b"JSON")
    out.write_bytes(head + text + struct.pack("<I4s", len(binary), b"BIN") + binary)


def _material(colour: str) -> dict[str, Any]:
    surface = {"baseColorFactor": linear_colour(colour), "metallicFactor": 0, "roughnessFactor": 0.6}
    return {"name": colour, "pbrMetallicRoughness": surface}


def _normals(mesh: Mesh) -> Floats:
    first, second, third = mesh.vertices[mesh.faces.T]
    normals = np.full(mesh.vertices.shape, 1e-12)
    np.add.at(normals, mesh.faces, np.cross(second - first, third - first)[:, None])
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)
