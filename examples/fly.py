"""Map expression profiles onto the fly blastoderm (BDTNP) through eight marker genes, and check the other 76.

    python examples/fly.py FOLDER_WITH_DGE_AND_GEOMETRY fly.atlas

Half of the nuclei stand for an imaged embryo. The other half, without their positions, stand in for sequenced cells.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import embryodb

MARKERS = ["eve", "ftz", "gt", "hb", "kni", "Kr", "sna", "zen"]

folder, atlas = Path(sys.argv[1]), sys.argv[2]
genes = pd.read_csv(folder / "dge.txt.gz", sep="\t")
places = pd.read_csv(folder / "geometry.txt", sep=" ").set_axis(["x", "y", "z"], axis=1)
imaged = genes.sample(frac=0.5, random_state=0)

with tempfile.TemporaryDirectory() as scratch:
    imaged[MARKERS].join(places).to_csv(Path(scratch, "embryo.csv"), index_label="id")
    genes.drop(imaged.index).to_csv(Path(scratch, "sequenced.csv"), index=False)
    embryodb.import_(atlas, Path(scratch, "embryo.csv"), fixed=True, gene=MARKERS)
    print(embryodb.map_scrna(atlas, Path(scratch, "sequenced.csv"), on="embryo"))

imputed = embryodb.open(atlas).sql("""
    SELECT n.nucleus, e.gene, e.value FROM imputed_expression e JOIN nuclei n USING (specimen, cell)""")
table = imputed.pivot(index="nucleus", columns="gene", values="value").drop(columns=MARKERS)
print(
    f"\nMedian correlation of the other genes with their measured values: {table.corrwith(imaged).median():.2f}"
)
