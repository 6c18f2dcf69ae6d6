"""What people corrected while proofreading, beside names, links and states."""

from embryodb.spec.model import FRAME, NOT_NEGATIVE, SPECIMEN, TARGET, Column, Table

_SOURCE_ID = Column("source_id", "VARCHAR", "A nucleus of the specimen.")

CURATED_NUCLEI = Table(
    "curated_nuclei",
    "Nuclei that were added or deleted, in that order. Reference nuclei show where those places are in a new import "
    "or segmentation, and that it is of the same embryo.",
    "curation",
    (
        SPECIMEN,
        Column("set", "INTEGER", "Numbers the lineages that were edited. Each has its own references."),
        Column("number", "INTEGER", "Orders the rows."),
        Column("kind", "VARCHAR", "What the row is.", values=("added", "deleted", "reference")),
        Column("id", "VARCHAR", "The nucleus's source id in that lineage."),
        FRAME,
        *(Column(axis, "FLOAT", "Position.", "µm") for axis in "xyz"),
        Column(
            "reach",
            "FLOAT",
            "Half the distance to the nearest other nucleus.",
            "µm",
            nullable=True,
            bounds=NOT_NEGATIVE,
        ),
    ),
    key=("specimen", "number"),
)

CURATED_MATCHES = Table(
    "curated_matches",
    "Matches that override those of `pool` and `register`.",
    "curation",
    (
        SPECIMEN,
        TARGET,
        _SOURCE_ID,
        Column(
            "partner",
            "VARCHAR",
            "The stored name of a canonical cell, or the source id of a nucleus in another target. Null: no match.",
            nullable=True,
        ),
    ),
    key=("specimen", "target", "source_id"),
    split=("specimen", "target"),
)

REVIEWS = Table(
    "reviews",
    "Places that were looked at and found right, which the proofreading list leaves out.",
    "curation",
    (SPECIMEN, _SOURCE_ID, Column("kind", "VARCHAR", "What was in doubt, such as `link` or `name`.")),
    key=("specimen", "source_id", "kind"),
)

TABLES = (CURATED_NUCLEI, CURATED_MATCHES, REVIEWS)
