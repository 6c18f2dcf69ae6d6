"""What differs between conditions and their control. A comparison's rows are one part, with its name."""

from embryodb.spec.model import NOT_NEGATIVE, UNIT_INTERVAL, Column, Rule, Table

MEASURES = ("pace", "cycle_length", "position", "division_axis", "presence", "expression")

_COMPARISON = Column("comparison", "VARCHAR", "The comparison's name.")
_CONDITION = Column("condition", "VARCHAR", "The value of the column that groups the specimens.")
_TEST = (
    _COMPARISON,
    _CONDITION,
    Column("level", "VARCHAR", "What is compared.", values=("embryo", "clade", "cell")),
    Column(
        "name",
        "VARCHAR",
        "The cell, or the first cell of the clade. For embryos: `embryo`, a cell type, or `share of` one.",
    ),
    Column("measure", "VARCHAR", "What is measured of it.", values=MEASURES),
    Column("gene", "VARCHAR", "For `expression`.", nullable=True),
)
_TEST_KEY = tuple(column.name for column in _TEST)

COMPARISONS = Table(
    "comparisons",
    "The design of each comparison, with a row for each condition other than the control.",
    "derived",
    (
        _COMPARISON,
        _CONDITION,
        Column("control", "VARCHAR", "The value that marks the controls."),
        Column("grouped_by", "VARCHAR", "The column of `specimens` that holds these values."),
        Column("batch", "VARCHAR", "The column that holds batches.", nullable=True),
        Column("matched_to", "VARCHAR", "The specimen whose cells gave the identities.", nullable=True),
        Column("specimens", "VARCHAR[]", "The condition's embryos."),
        Column("controls", "VARCHAR[]", "The control's."),
        Column("confounded", "BOOLEAN", "Whether, for some measure, no batch has embryos of both."),
        Column("note", "VARCHAR", "What a reader should know.", nullable=True),
    ),
    key=("comparison", "condition"),
    split=(),
)

DIFFERENCES = Table(
    "differences",
    "Tests of each condition against the control, with the embryo as the unit of replication.",
    "derived",
    (
        *_TEST,
        Column("n", "INTEGER", "The condition's embryos that show it.", bounds=NOT_NEGATIVE),
        Column("n_control", "INTEGER", "The controls that do.", bounds=NOT_NEGATIVE),
        Column(
            "mean",
            "DOUBLE",
            "Over the condition's embryos: a pace relative to the controls', a cycle at their pace, a distance or "
            "angle from their mean, a share present or a count, or a level.",
        ),
        Column("mean_control", "DOUBLE", "Likewise, over the controls."),
        Column(
            "effect",
            "DOUBLE",
            "Positive where the condition has more: a log2 ratio for `pace`, `cycle_length` and `expression`, a "
            "difference for `presence`, and the distance (µm) or angle (degrees) between the two means.",
        ),
        Column("ci_low", "DOUBLE", "The 95% confidence interval's lower bound.", nullable=True),
        Column("ci_high", "DOUBLE", "Its upper bound.", nullable=True),
        Column("p", "DOUBLE", "Two-sided; null without replicates.", nullable=True, bounds=UNIT_INTERVAL),
        Column(
            "q",
            "DOUBLE",
            "The false discovery rate within the condition, level and measure.",
            nullable=True,
            bounds=UNIT_INTERVAL,
        ),
    ),
    key=_TEST_KEY,
    split=(),
    rules=(
        Rule(
            "interval",
            "The interval holds the effect.",
            "FROM differences WHERE effect NOT BETWEEN ci_low AND ci_high",
        ),
    ),
)

DIFFERENCE_VALUES = Table(
    "difference_values",
    "The values behind each row of `differences`. The view `embryo_values` has a row for each.",
    "derived",
    (
        *_TEST,
        Column("by_embryo", "DOUBLE[]", "In the order of `specimens` and then `controls`; null if not seen."),
    ),
    key=_TEST_KEY,
    split=(),
)

FATE_CHANGES = Table(
    "fate_changes",
    "Clones that have come to resemble another clone of the controls, down to a probability of 0.05.",
    "derived",
    (
        _COMPARISON,
        _CONDITION,
        Column("name", "VARCHAR", "The first cell of the clone that changed."),
        Column("resembles", "VARCHAR", "That of the clone whose fate it has."),
        Column("probability", "DOUBLE", "Of this transformation.", bounds=UNIT_INTERVAL),
        *(
            Column(
                f"{kind}_evidence",
                "DOUBLE",
                f"log10 of the Bayes factor from {what}, against the clone's own fate.",
                nullable=True,
            )
            for kind, what in (
                ("timing", "cycle lengths"),
                ("expression", "genes"),
                ("movement", "positions"),
            )
        ),
    ),
    key=("comparison", "condition", "name", "resembles"),
    split=(),
)

COMPARED_CELLS = Table(
    "compared_cells",
    "The typical tree of each condition, and of the controls beside it, in one space.",
    "derived",
    (
        _COMPARISON,
        _CONDITION,
        Column("is_control", "BOOLEAN", "Whether this is the controls' tree."),
        Column("name", "VARCHAR", "The cell."),
        Column("mother", "VARCHAR", "Null at a root.", nullable=True),
        Column("birth_time", "DOUBLE", "Median, or when it is first seen.", "min"),
        Column("end_time", "DOUBLE", "Median of its division, or when it is last seen.", "min"),
        Column("dies", "BOOLEAN", "Whether it dies in most embryos."),
        *(
            Column(
                axis,
                "DOUBLE",
                "Mean position, along the axes of `matched_to`, or else the controls' principal ones.",
                "µm",
                nullable=True,
            )
            for axis in "xyz"
        ),
    ),
    key=("comparison", "condition", "is_control", "name"),
    split=(),
)

TABLES = (COMPARISONS, DIFFERENCES, DIFFERENCE_VALUES, FATE_CHANGES, COMPARED_CELLS)
