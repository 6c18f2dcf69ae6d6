"""What was run, and when."""

from embryodb.spec.model import NOT_NEGATIVE, Column, Table

RUNS = Table(
    "runs",
    "One row for each commit. Rows stay when their results are retired or undone.",
    "history",
    (
        Column("run", "VARCHAR", "The run's id."),
        Column("commit", "BIGINT", "The commit that it made."),
        Column("stage", "VARCHAR", "The command's name."),
        Column("parameters", "VARCHAR", "Its options, as a JSON object."),
        Column("seed", "BIGINT", "Of its random numbers.", nullable=True),
        Column("version", "VARCHAR", "Of embryodb."),
        Column("inputs", "VARCHAR[]", "The ids of the parts that it read."),
        Column("started", "TIMESTAMP", "In UTC."),
        Column("seconds", "DOUBLE", "How long it took.", "s", bounds=NOT_NEGATIVE),
        Column("specimens", "VARCHAR[]", "The specimens whose rows it wrote or dropped."),
    ),
    key=("run",),
    split=(),
)

TABLES = (RUNS,)
