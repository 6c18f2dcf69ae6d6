"""Where do the pharynx gene pha-4 and the neuronal gene cnd-1 come on in C. elegans, and do they overlap?

    python examples/pha4_and_cnd1.py EPIC_FOLDER worm.atlas

The folder holds the `CD*.csv.gz` tables of EPIC (Murray et al. 2012). Each embryo reports one gene, so the two
can only be compared in a pooled embryo.
"""

import sys
from pathlib import Path

import embryodb

folder, path = Path(sys.argv[1]), sys.argv[2]
for gene, pattern in (("pha-4", "CD*pha*.csv.gz"), ("cnd-1", "CD*cnd*.csv.gz")):
    files = sorted(folder.glob(pattern))
    embryodb.import_(path, *files, gene=[gene], voxel_size=(1, 0.09, 0.09), frame_minutes=1)
embryodb.pool(path)
print(embryodb.express(path, on="canonical"))

atlas = embryodb.open(path)


def show(title, query, *parameters):
    print(f"\n{title}\n{atlas.sql(query, list(parameters)).to_string(index=False)}")


show(
    "Do the embryos agree? They carry different constructs.",
    "SELECT gene, specimen, round(agreement, 2) AS agreement, status FROM replicate_agreement ORDER BY ALL",
)
for gene in ("pha-4", "cnd-1"):
    show(
        f"Onsets of {gene}, by founder",
        """SELECT regexp_extract(name, '^(AB.|[A-Z]+)') AS founder, count(*) AS onsets,
            arg_min(name, time) AS first, min(time) AS minutes
        FROM onsets('canonical', ?) GROUP BY founder ORDER BY minutes""",
        gene,
    )

early, late = (
    atlas.sql(
        "SELECT time FROM nuclei WHERE specimen = 'canonical' GROUP BY time HAVING count(*) >= ? ORDER BY time",
        [cells],
    ).time[0]
    for cells in (100, 340)
)
show(
    "pha-4 at 340 cells: was the ancestor on at 100 cells?",
    "SELECT origin, count(*) AS cells FROM expression_origin('canonical', 'pha-4', ?, ?) GROUP BY 1 ORDER BY 1",
    early,
    late,
)
show(
    "Overlap at 340 cells",
    """SELECT array_to_string(genes_on, ' and ') AS genes, count(*) AS cells
    FROM coexpression('canonical', ['pha-4', 'cnd-1'], ?) GROUP BY 1 ORDER BY 1""",
    late,
)
