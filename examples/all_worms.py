"""Pool the EPIC embryos (Murray et al. 2012) into one canonical worm, with all their reporter genes.

python examples/all_worms.py FOLDER_OF_CD_FILES worms.atlas
"""

import csv
import re
import sys
import tempfile
from pathlib import Path

import embryodb

folder, atlas = Path(sys.argv[1]).resolve(), sys.argv[2]


def gene_of(file: Path) -> str:
    """The gene that a file's name tells, such as pha-4 in CD20070306_pha4_I2L_3. The controls have none."""
    name = file.name.replace("ceh-432x3", "ceh-43").partition("_")[2]
    if cosmid := re.match(r"([A-Z]\w{3,4})_(\d+)_", name):
        return f"{cosmid[1]}.{cosmid[2]}"
    gene = re.search(r"(?<![a-z])([a-z]{3})[-_]?(\d+)", name)
    return f"{gene[1]}-{gene[2]}" if gene else ""


with tempfile.TemporaryDirectory() as scratch:
    with (sheet := Path(scratch, "samples.csv")).open("w", newline="") as out:
        csv.writer(out).writerows(
            [("file", "gene"), *((file, gene_of(file)) for file in sorted(folder.glob("CD*")))]
        )
    # The recordings have 1 to 1.5 minutes a frame. `pool` matches their clocks by the divisions.
    embryodb.import_(atlas, sheet=sheet, voxel_size="1,0.09,0.09", frame_minutes=1)

print(embryodb.pool(atlas))
embryodb.express(atlas, on="canonical")

print("\nWhere each gene comes on first:")
query = """
    SELECT gene, round(min(o.time)) AS minutes, arg_min(o.name, o.time, 4) AS cells
    FROM (SELECT DISTINCT gene FROM gene_coverage WHERE status <> 'no consensus') genes,
        (SELECT name, time FROM onsets('canonical', genes.gene)) o
    GROUP BY gene ORDER BY minutes"""
print(embryodb.sql(atlas, query))
