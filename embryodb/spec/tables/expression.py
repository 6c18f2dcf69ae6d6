"""Gene expression, as measured and as inferred."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    GENE,
    NOT_NEGATIVE,
    NUCLEUS,
    OF_CELL,
    OF_NUCLEUS,
    OF_SPECIMEN,
    SPECIMEN,
    UNIT_INTERVAL,
    Column,
    Rule,
    Table,
)

EVIDENCE = ("prior", "inferred", "observed", "curated")

EXPRESSION_VALUES = Table(
    "expression_values",
    "What was measured of a gene in each nucleus. A nucleus with no value has no row.",
    "input",
    (
        SPECIMEN,
        GENE,
        NUCLEUS,
        Column("value", "FLOAT", "In the source's units."),
        Column("score", "DOUBLE", "The probability that it is on, from even odds.", bounds=UNIT_INTERVAL),
        Column("background", "FLOAT", "The specimen's lowest population, here.", nullable=True, since=2),
        Column(
            "ubiquity",
            "DOUBLE",
            "The probability that that population is signal too. The same in all of a part's rows.",
            nullable=True,
            bounds=UNIT_INTERVAL,
            since=2,
        ),
    ),
    key=("specimen", "gene", "nucleus"),
    split=("specimen", "gene"),
    references=(OF_NUCLEUS,),
)

EXPRESSION_SPANS = Table(
    "expression_spans",
    "Stretches of a cell's life over which what is known of a gene stays the same.",
    "derived",
    (
        SPECIMEN,
        GENE,
        CELL,
        Column("first_frame", "INTEGER", "Of the stretch."),
        Column("last_frame", "INTEGER", "Of the stretch, inclusive."),
        Column("state", "TINYINT", "1 on, 0 off.", bounds=UNIT_INTERVAL),
        Column("probability", "DOUBLE", "That the gene is on.", bounds=UNIT_INTERVAL),
        Column("evidence", "VARCHAR", "What the probability rests on.", values=EVIDENCE),
        Column("viterbi", "TINYINT", "The state in the likeliest joint history.", bounds=UNIT_INTERVAL),
        Column(
            "first_decay",
            "FLOAT",
            "At the first frame. For a nucleus d below a nucleus a, P(d on | a on) - P(d on | a off) is "
            "exp(decay of a - decay of d).",
            bounds=NOT_NEGATIVE,
        ),
        Column("last_decay", "FLOAT", "At the last frame. Interpolate between the two.", bounds=NOT_NEGATIVE),
    ),
    key=("specimen", "gene", "cell", "first_frame"),
    split=("specimen", "gene"),
    references=(OF_CELL,),
    rules=(
        Rule(
            "runs_forward",
            "Neither the frame nor the decay falls within a stretch.",
            "FROM expression_spans WHERE last_frame < first_frame OR last_decay < first_decay",
        ),
    ),
)

EXPRESSION_KNOTS = Table(
    "expression_knots",
    "A gene's level in each cell's first and last frames and some between. It is linear in the frame elsewhere.",
    "derived",
    (
        SPECIMEN,
        GENE,
        CELL,
        FRAME,
        Column("level", "FLOAT", "The mean over embryos, less the background.", bounds=NOT_NEGATIVE),
        Column("se", "FLOAT", "The standard error of that mean.", bounds=NOT_NEGATIVE),
        Column("spread", "FLOAT", "The SD of single embryos around it.", bounds=NOT_NEGATIVE),
        Column("n_embryos", "INTEGER", "That measured it, up to the next knot.", bounds=NOT_NEGATIVE),
    ),
    key=("specimen", "gene", "cell", "frame"),
    split=("specimen", "gene"),
    references=(OF_CELL,),
)

EXPRESSION_SOURCES = Table(
    "expression_sources",
    "The stains and live reporters that bear on a specimen's states, compared with their replicates.",
    "derived",
    (
        SPECIMEN,
        GENE,
        Column("source", "VARCHAR", "The specimen that was measured."),
        Column("kind", "VARCHAR", "How it was measured.", values=("stain", "reporter")),
        Column(
            "stage",
            "DOUBLE",
            "Shared by replicate stains: their declared stage, else their mean time. Null for a reporter.",
            "min",
            nullable=True,
        ),
        Column("first_time", "DOUBLE", "The first time in the specimen that it measures.", "min"),
        Column("last_time", "DOUBLE", "The last.", "min"),
        Column("margin", "DOUBLE", "How far from those it still counts as evidence.", "min"),
        Column("n_cells", "INTEGER", "The specimen's cells that it measures.", bounds=NOT_NEGATIVE),
        Column("share_on", "DOUBLE", "Of those cells.", bounds=UNIT_INTERVAL),
        Column(
            "agreement",
            "DOUBLE",
            "Median with its replicates: 1 is perfect and 0 is chance.",
            nullable=True,
            bounds=(-1, 1),
        ),
        Column(
            "status",
            "VARCHAR",
            "Only `confirmed` and `unconfirmed` sources are used.",
            values=("confirmed", "unconfirmed", "outlier", "no consensus"),
        ),
    ),
    key=("specimen", "gene", "source", "first_time"),
    split=("specimen", "gene"),
    references=(OF_SPECIMEN,),
)

EXPRESSION_RATES = Table(
    "expression_rates",
    "The parameters that were learned for a gene, for each period between stains.",
    "derived",
    (
        SPECIMEN,
        GENE,
        Column("first_time", "DOUBLE", "Of the period.", "min"),
        Column("last_time", "DOUBLE", "Of the period.", "min"),
        Column("on_rate", "DOUBLE", "At which a cell that is off switches on.", "1/min", bounds=NOT_NEGATIVE),
        Column(
            "off_rate", "DOUBLE", "At which a cell that is on switches off.", "1/min", bounds=NOT_NEGATIVE
        ),
        Column("trust", "DOUBLE", "The share of stain matches that seem right.", bounds=UNIT_INTERVAL),
    ),
    key=("specimen", "gene", "last_time"),
    split=("specimen", "gene"),
    references=(OF_SPECIMEN,),
)

TABLES = (EXPRESSION_VALUES, EXPRESSION_SPANS, EXPRESSION_KNOTS, EXPRESSION_SOURCES, EXPRESSION_RATES)
