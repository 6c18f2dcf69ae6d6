"""How one specimen maps onto another. Both `pool` and `register` write these."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    NOT_NEGATIVE,
    OF_CELL,
    OF_FRAME,
    OF_SPECIMEN,
    OF_TARGET,
    SPECIMEN,
    TARGET,
    UNIT_INTERVAL,
    Column,
    Reference,
    Rule,
    Table,
)

REGISTRATIONS = Table(
    "registrations",
    "The outcome of matching a specimen to a target.",
    "derived",
    (
        SPECIMEN,
        TARGET,
        Column("status", "VARCHAR", "Only `ok` has matches.", values=("ok", "failed")),
        Column("mirrored", "BOOLEAN", "Whether the transform includes a reflection."),
        Column("target_time", "DOUBLE", "A fixed specimen's stage in the target.", "min", nullable=True),
        Column("matched_share", "DOUBLE", "Of its cells.", nullable=True, bounds=UNIT_INTERVAL),
        Column(
            "residual",
            "DOUBLE",
            "Typical distance of matched nuclei.",
            "µm",
            nullable=True,
            bounds=NOT_NEGATIVE,
        ),
        Column("method", "VARCHAR", "How it was matched.", nullable=True),
        Column("note", "VARCHAR", "Why it failed, or what a user should know.", nullable=True),
    ),
    key=("specimen", "target"),
    split=("specimen", "target"),
    references=(OF_SPECIMEN, OF_TARGET),
)

TRANSFORMS = Table(
    "transforms",
    "From a specimen's frame to the target's space: the affine map, then the spline's displacement there.",
    "derived",
    (
        SPECIMEN,
        TARGET,
        FRAME,
        Column("matrix", "DOUBLE[]", "4 by 4, by rows, acting on (x, y, z, 1)."),
        Column("spline_origin", "DOUBLE[]", "The first control point: x, y, z.", "µm", nullable=True),
        Column("spline_spacing", "DOUBLE[]", "Between control points: x, y, z.", "µm", nullable=True),
        Column("spline_shape", "INTEGER[]", "Control points along x, y, z.", nullable=True),
        Column(
            "spline",
            "DOUBLE[]",
            "Cubic B-spline coefficients, as an array of shape (*spline_shape, 3) in C order.",
            "µm",
            nullable=True,
        ),
    ),
    key=("specimen", "target", "frame"),
    split=("specimen", "target"),
    references=(OF_FRAME, OF_TARGET),
    rules=(
        Rule(
            "invertible",
            "The matrix is affine, and its determinant is not zero beside the size of its entries.",
            """SELECT specimen, target, frame, m AS matrix FROM (SELECT *, matrix AS m FROM transforms)
            WHERE len(m) <> 16 OR m[13:16] <> [0, 0, 0, 1] OR abs(
                m[1] * (m[6] * m[11] - m[7] * m[10]) - m[2] * (m[5] * m[11] - m[7] * m[9])
                + m[3] * (m[5] * m[10] - m[6] * m[9])
            ) <= 1e-9 * list_max([abs(entry) FOR entry IN m[1:3] || m[5:7] || m[9:11]]) ** 3""",
        ),
        Rule(
            "spline_grid",
            "A spline has an origin, a positive spacing and three coefficients for each control point.",
            """SELECT specimen, target, frame, spline_shape FROM transforms WHERE spline IS NOT NULL AND (
                len(spline_origin) = 3 AND len(spline_spacing) = 3 AND list_min(spline_spacing) > 0
                AND len(spline_shape) = 3 AND len(spline) = 3 * list_product(spline_shape)) IS NOT true""",
        ),
    ),
)

TIME_WARPS = Table(
    "time_warps",
    "Knots of the piecewise linear map from a live specimen's time to the target's.",
    "derived",
    (
        SPECIMEN,
        TARGET,
        Column("time", "DOUBLE", "In the specimen.", "min"),
        Column("target_time", "DOUBLE", "In the target.", "min"),
    ),
    key=("specimen", "target", "time"),
    split=("specimen", "target"),
    references=(OF_SPECIMEN, OF_TARGET),
    rules=(
        Rule(
            "time_runs_forward",
            "`target_time` does not fall as `time` rises.",
            """FROM time_warps
            QUALIFY target_time < lag(target_time) OVER (PARTITION BY specimen, target ORDER BY time)""",
        ),
    ),
)

MATCHES = Table(
    "matches",
    "The cells of the target that a cell may be. Pieces of a broken track may share a target.",
    "derived",
    (
        SPECIMEN,
        CELL,
        TARGET,
        Column("target_cell", "INTEGER", "The cell's number in the target."),
        Column("target_frame", "INTEGER", "The target's frame, for a fixed specimen.", nullable=True),
        Column("rank", "INTEGER", "1 for the best candidate.", bounds=(1, None)),
        Column("probability", "DOUBLE", "That this candidate is the right one.", bounds=UNIT_INTERVAL),
    ),
    key=("specimen", "target", "cell", "rank"),
    split=("specimen", "target"),
    references=(
        OF_CELL,
        Reference(("target", "target_cell"), "cells", ("specimen", "cell")),
        Reference(("target", "target_frame"), "frames", ("specimen", "frame")),
    ),
    rules=(
        Rule(
            "probabilities_sum",
            "A cell's probabilities in one target sum to at most 1. The rest is for being unmatched.",
            """SELECT specimen, target, cell, sum(probability) AS total FROM matches
            GROUP BY ALL HAVING total > 1 + 1e-6""",
        ),
    ),
)

TABLES = (REGISTRATIONS, TRANSFORMS, TIME_WARPS, MATCHES)
