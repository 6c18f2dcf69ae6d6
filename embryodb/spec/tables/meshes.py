"""Meshes that people edited or made in another program."""

from embryodb.spec.model import FRAME, SPECIMEN, Column, Rule, Table

MESHES = Table(
    "meshes",
    "Imported meshes, which the viewer shows in place of its own. A part holds one frame, which is its `name`.",
    "curation",
    (
        SPECIMEN,
        FRAME,
        Column("name", "VARCHAR", "The object's name in its file."),
        Column("source_id", "VARCHAR", "The nucleus that it shows; null for scenery.", nullable=True),
        Column("colour", "VARCHAR", "In sRGB, as #rrggbb.", nullable=True),
        Column("vertices", "FLOAT[]", "x, y and z of each vertex in turn.", "µm"),
        Column("faces", "INTEGER[]", "The three vertices of each triangle in turn, from 0."),
    ),
    key=("specimen", "frame", "name"),
    rules=(
        Rule(
            "triangles",
            "Vertices and faces come in threes, and each face's vertices exist.",
            """SELECT specimen, frame, name FROM meshes WHERE len(vertices) % 3 + len(faces) % 3 > 0
            OR list_min(faces) < 0 OR list_max(faces) >= len(vertices) // 3""",
        ),
    ),
)

TABLES = (MESHES,)
