"""Sequenced cells and their coupling to a specimen. Each mapping is one part of each table, named by its frame."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    NOT_NEGATIVE,
    NUCLEUS,
    OF_CELL,
    OF_FRAME,
    OF_NUCLEUS,
    SPECIMEN,
    TIME,
    UNIT_INTERVAL,
    Column,
    Reference,
    Rule,
    Table,
)

TOP_LEVEL = 255

_OF_MAPPING = Reference(("specimen", "frame"), "scrna_mappings")
_GENE = Column(
    "gene", "VARCHAR", "The gene: as the atlas spells it if it is a marker, else as the source does."
)
_ACCURACY = "Pearson's r between a marker and its imputation from the other markers"

SCRNA_MAPPINGS = Table(
    "scrna_mappings",
    "Each frame that sequenced cells were mapped onto.",
    "derived",
    (
        SPECIMEN,
        FRAME,
        Column("source", "VARCHAR", "The name of the file of counts."),
        Column("method", "VARCHAR", "How it was coupled.", values=("field", "gromov")),
        Column("n_sequenced", "INTEGER", "The sequenced cells that were used.", bounds=NOT_NEGATIVE),
        Column("n_profiles", "INTEGER", "The profiles that they were grouped into.", bounds=NOT_NEGATIVE),
        Column(
            "unbalanced", "BOOLEAN", "Whether a population of sequenced cells was left without a partner."
        ),
        Column("lineage_weight", "FLOAT", "Of lineage distance, against space.", bounds=UNIT_INTERVAL),
        Column("accuracy", "FLOAT", f"The median of {_ACCURACY}.", nullable=True, bounds=(-1, 1)),
        Column(
            "confidence",
            "FLOAT",
            "The probability that the markers agree better than by chance. Null for a lone marker.",
            nullable=True,
            bounds=UNIT_INTERVAL,
            since=2,
        ),
    ),
    key=("specimen", "frame"),
    references=(OF_FRAME,),
)

SCRNA_MARKERS = Table(
    "scrna_markers",
    "The genes that a mapping rests on.",
    "derived",
    (
        SPECIMEN,
        FRAME,
        _GENE,
        Column("basis", "VARCHAR", "What was used of the specimen.", values=("states", "scores", "levels")),
        Column("accuracy", "FLOAT", f"{_ACCURACY}. Null for a lone marker.", nullable=True, bounds=(-1, 1)),
        Column("weight", "FLOAT", "Below 1 where the two sides disagree.", "", True, UNIT_INTERVAL, since=2),
    ),
    key=("specimen", "frame", "gene"),
    references=(_OF_MAPPING,),
)

SCRNA_CELLS = Table(
    "scrna_cells",
    "The profile that each sequenced cell went into. A profile is one cell, or the mean of a few similar ones.",
    "derived",
    (
        SPECIMEN,
        FRAME,
        Column("number", "INTEGER", "The sequenced cell's place among those used, from 0."),
        Column("barcode", "VARCHAR", "Its id in the source."),
        Column("profile", "INTEGER", "Its profile, from 1.", bounds=(1, None)),
    ),
    key=("specimen", "frame", "number"),
    references=(_OF_MAPPING,),
)

SCRNA_COUPLING = Table(
    "scrna_coupling",
    "The profiles that each cell of the specimen is a mixture of.",
    "derived",
    (
        SPECIMEN,
        FRAME,
        TIME,
        CELL,
        NUCLEUS,
        Column(
            "support",
            "FLOAT",
            "Near 0 if it is unlike any sequenced cell, or in doubt.",
            bounds=UNIT_INTERVAL,
        ),
        Column("profiles", "INTEGER[]", "Their numbers, from 1."),
        Column("weights", "FLOAT[]", "The share of each."),
        Column(
            "certainty",
            "FLOAT",
            "The factor of `support` that is low where rival arrangements differ.",
            nullable=True,
            bounds=UNIT_INTERVAL,
            since=2,
        ),
    ),
    key=("specimen", "frame", "cell"),
    references=(_OF_MAPPING, OF_CELL, OF_NUCLEUS),
    rules=(
        Rule(
            "coupling_is_a_mixture",
            "Each profile exists and has a weight; the weights are positive and sum to 1.",
            """SELECT c.specimen, c.frame, c.cell FROM scrna_coupling c JOIN scrna_mappings m USING (specimen, frame)
            WHERE (len(c.profiles) = len(c.weights) AND abs(list_sum(c.weights) - 1) < 1e-3
                AND list_min(c.weights) > 0 AND list_min(c.profiles) >= 1
                AND list_max(c.profiles) <= m.n_profiles) IS NOT true""",
        ),
    ),
)

SCRNA_POSTERIORS = Table(
    "scrna_posteriors",
    "Where in the lineage each profile's sequenced cells come from.",
    "derived",
    (
        SPECIMEN,
        FRAME,
        Column("profile", "INTEGER", "Its number, from 1.", bounds=(1, None)),
        Column("cells", "INTEGER[]", "Cells of the specimen, in any frame, the likeliest first."),
        Column("probabilities", "FLOAT[]", "That of each."),
    ),
    key=("specimen", "frame", "profile"),
    references=(_OF_MAPPING,),
    rules=(
        Rule(
            "posterior_sums_to_one",
            "Each cell has a probability; these are positive and sum to 1.",
            """SELECT specimen, frame, profile FROM scrna_posteriors
            WHERE (len(cells) = len(probabilities) AND abs(list_sum(probabilities) - 1) < 1e-3
                AND list_min(probabilities) > 0) IS NOT true""",
        ),
    ),
)

SCRNA_GENES = Table(
    "scrna_genes",
    f"Each gene's expression in every profile: `low + (high - low) * (level / {TOP_LEVEL})^2`.",
    "derived",
    (
        SPECIMEN,
        FRAME,
        _GENE,
        Column("low", "FLOAT", "Its least value, in the source's units."),
        Column("high", "FLOAT", "Its greatest value."),
        Column("levels", "SMALLINT[]", f"From 0 to {TOP_LEVEL}, for each profile in turn."),
    ),
    key=("specimen", "frame", "gene"),
    references=(_OF_MAPPING,),
    rules=(
        Rule(
            "one_level_for_each_profile",
            "A gene has as many levels as its mapping has profiles.",
            """SELECT g.specimen, g.frame, g.gene FROM scrna_genes g JOIN scrna_mappings m USING (specimen, frame)
            WHERE len(g.levels) <> m.n_profiles""",
        ),
    ),
)

IMPUTED_LABELS = Table(
    "imputed_labels",
    "Labels of the sequenced cells, such as cell type, carried onto the specimen. Unlikely ones are left out.",
    "derived",
    (
        SPECIMEN,
        FRAME,
        TIME,
        CELL,
        Column("annotation", "VARCHAR", "The column of the sequenced cells' metadata."),
        Column("label", "VARCHAR", "One of its values."),
        Column("rank", "INTEGER", "1 for the cell's likeliest label.", bounds=(1, None)),
        Column(
            "probability", "FLOAT", "Lower where the cell is unlike any sequenced one.", bounds=UNIT_INTERVAL
        ),
    ),
    key=("specimen", "frame", "cell", "annotation", "label"),
    references=(_OF_MAPPING, OF_CELL),
)

TABLES = (
    SCRNA_MAPPINGS,
    SCRNA_MARKERS,
    SCRNA_CELLS,
    SCRNA_COUPLING,
    SCRNA_POSTERIORS,
    SCRNA_GENES,
    IMPUTED_LABELS,
)
