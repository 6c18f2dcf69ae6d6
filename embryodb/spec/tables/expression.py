"""Gene expression, as measured and as inferred."""

from embryodb.spec.model import GENE, NUCLEUS, OF_NUCLEUS, SPECIMEN, Column, Table

EXPRESSION_VALUES = Table(
    "expression_values",
    "What was measured of a gene in each nucleus. A nucleus with no value has no row.",
    "input",
    (SPECIMEN, GENE, NUCLEUS, Column("value", "FLOAT", "In the source's units.")),
    key=("specimen", "gene", "nucleus"),
    split=("specimen", "gene"),
    references=(OF_NUCLEUS,),
)

TABLES = (EXPRESSION_VALUES,)
