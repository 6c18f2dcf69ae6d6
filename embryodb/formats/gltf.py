"""Named, coloured triangle meshes as a glTF 2.0 scene, in `.glb` or `.gltf`.

trimesh would not do: it rounds linear colours to 8 bits, which changes dark ones, and writes three times as slowly.
"""

import base64
import json
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.formats.files import reading

# From our x, y, z to glTF's, whose second axis points up. Blender turns them back, so it shows our numbers.
Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
COMPONENTS = {5121: "<u1", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
TRIANGLES = 4
MOST_ELEMENTS = 50_000_000  # vertices and corners of triangles, counting each copy of an object


@dataclass(frozen=True)
class Mesh:
    name: str
    vertices: Floats  # (n, 3) as x, y, z
    faces: Ints  # (m, 3), anticlockwise from outside
    colour: str | None = None  # sRGB, as #rrggbb
    properties: dict[str, Any] = field(default_factory=dict)  # Blender's custom properties
    group: str = ""  # the name of the topmost object above it


def linear_colour(colour: str) -> list[float]:
    """glTF's red, green, blue and alpha."""
    values = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8) / 255
    return [*np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92).tolist(), 1.0]


def _hex_colour(linear: list[float]) -> str:
    values = np.clip(linear[:3], 0, 1)
    values = np.where(values > 0.0031308, 1.055 * values ** (1 / 2.4) - 0.055, values * 12.92)
    return "#" + np.round(values * 255).astype(np.uint8).tobytes().hex().upper()


def read(path: Path) -> list[Mesh]:
    """Each object that has triangles, where the scene places it."""
    if not path.is_file():
        raise EmbryoDBError(f"{path}: there is no such file. Check the path.")
    with reading(path, "glTF"):
        meshes = list(_Scene(path).meshes())
        if not meshes:
            raise EmbryoDBError("it holds no triangles. Export the meshes, not only cameras or curves.")
    return meshes


class _Scene:
    def __init__(self, path: Path) -> None:
        self.path, self.binary, self.elements = path, b"", 0
        text = content = path.read_bytes()
        if content.startswith(b"glTF"):
            end = 20 + struct.unpack("<I", content[12:16].ljust(4))[0]
            text, self.binary = content[20:end], content[end + 8 :]
        self.document = json.loads(text)
        needed = self.document.get("extensionsRequired", ())
        if unknown := [name for name in needed if not re.search("light|material|texture", name)]:
            raise EmbryoDBError(f"it needs {listing(unknown)}. Export it without compression.")
        self.buffer = cache(self._buffer)

    def meshes(self) -> Iterator[Mesh]:
        nodes, seen = self.document.get("nodes", []), set()
        tops = self.document["scenes"][self.document.get("scene", 0)].get("nodes", [])
        ours = np.eye(4)
        ours[:3, :3] = Y_UP.T
        pending = [(index, ours, str(nodes[index].get("name", ""))) for index in reversed(tops)]
        while pending:
            index, above, group = pending.pop()
            if index in seen:
                raise ValueError(f"node {index} has two parents")
            seen.add(index)
            matrix = above @ _matrix(node := nodes[index])
            pending += [(child, matrix, group) for child in reversed(node.get("children", []))]
            if "mesh" in node and (mesh := self._mesh(node, matrix, group)):
                yield mesh

    def _mesh(self, node: dict[str, Any], matrix: Floats, group: str) -> Mesh | None:
        """An object of several materials is several primitives. It takes the colour of the first."""
        name, points, triangles, count = str(node.get("name", "mesh")), [], [], 0
        primitives = self.document["meshes"][node["mesh"]]["primitives"]
        if not (primitives := [one for one in primitives if one.get("mode", TRIANGLES) == TRIANGLES]):
            return None
        for one in primitives:
            points.append(own := self._accessor(one["attributes"]["POSITION"], 3))
            corners = self._accessor(one["indices"], 1) if "indices" in one else np.arange(len(own))
            if corners.max() >= len(own) or corners.dtype.kind == "f":
                raise ValueError(f"a vertex of {name} is missing")
            triangles.append(corners.astype(np.int64).reshape(-1, 3) + count)
            count += len(own)
        faces = np.vstack(triangles)[:, :: -1 if np.linalg.det(matrix) < 0 else 1]
        number = primitives[0].get("material")
        material = {} if number is None else self.document["materials"][number]
        colour = material.get("pbrMetallicRoughness", {}).get("baseColorFactor")
        extras = node["extras"] if isinstance(node.get("extras"), dict) else {}
        vertices = np.vstack(points) @ matrix[:3, :3].T + matrix[:3, 3]
        if not (np.abs(vertices) < np.finfo(np.float32).max).all():
            raise ValueError(f"a vertex of {name} is not finite")
        return Mesh(name, vertices, faces, colour and _hex_colour(colour), extras, group)

    def _accessor(self, index: int, width: int) -> np.ndarray:
        accessor = self.document["accessors"][index]
        if "sparse" in accessor:
            raise EmbryoDBError("it has sparse arrays. Export it without them.")
        self.elements += accessor["count"]
        if self.elements > MOST_ELEMENTS:
            raise EmbryoDBError(f"it has over {MOST_ELEMENTS:,} vertices and corners. Decimate its meshes.")
        view = self.document["bufferViews"][accessor["bufferView"]]
        kind = np.dtype(COMPONENTS[accessor["componentType"]])
        return np.ndarray(
            (accessor["count"], width),
            kind,
            self.buffer(view["buffer"]),
            view.get("byteOffset", 0) + accessor.get("byteOffset", 0),
            (view.get("byteStride", width * kind.itemsize), kind.itemsize),
        )

    def _buffer(self, index: int) -> bytes:
        address = self.document["buffers"][index].get("uri")
        if address is None:
            return self.binary
        if address.startswith("data:"):
            return base64.b64decode(address.partition(",")[2])
        file = (self.path.parent / unquote(address)).resolve()
        if not (file.is_relative_to(self.path.parent.resolve()) and file.is_file()):
            raise EmbryoDBError(
                f"its data, {address}, are not in its folder. Put them there, or export a .glb."
            )
        return file.read_bytes()


def _matrix(node: dict[str, Any]) -> Floats:
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(node.get("rotation", [0, 0, 0, 1])).as_matrix() * node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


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
        encoded = base64.b64encode(binary).decode()
        document["buffers"][0]["uri"] = f"data:application/octet-stream;base64,{encoded}"
        out.write_text(json.dumps(document), encoding="utf-8")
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
