"""Place sequenced *C. elegans* cells (Packer et al. 2019) on a tracked embryo, through 16 transcription factors.

    python examples/sequenced_worm.py DATA_FOLDER worm.atlas

The embryo is WormGUIDES' (Santella et al. 2015), and the factors' patterns are Ma et al.'s (2021). The cells' published
clades take no part in the mapping, and serve as a check.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import embryodb

MARKERS = ["ceh-16", "ceh-27", "ceh-32", "ceh-36", "elt-1", "ham-2", "irx-1", "lin-39"]
MARKERS += ["nhr-25", "nhr-67", "pal-1", "pha-4", "tbx-2", "unc-62", "unc-120", "vab-3"]
FRAMES = range(9, 190, 5)  # a minute each; the last has 346 cells

folder, atlas = Path(sys.argv[1]), sys.argv[2]


def nuclei(frame: int) -> pd.DataFrame:
    file = folder / f"lineage/celegans_wormguides/nuclei/t{frame:03}-nuclei.gz"
    table = pd.read_csv(file, header=None, skipinitialspace=True)
    table = table[(table[1] > 0) & table[9].str.match("AB|EMS|MS|E|C|D|P|Z", na=False)].drop_duplicates(9)
    places = (table[[5, 6, 7]] * 0.1625).set_axis(["x", "y", "z"], axis=1)
    return places.assign(name=table[9], frame=FRAMES.index(frame))


# A cell of the last frame has a factor as far as its descendants in the atlas do.
calls = pd.read_csv(folder / "lineage/celegans_tf_atlas/UMAP_matrix.txt", sep="\t", index_col=0)
calls = calls.rename(columns=lambda column: column.rpartition("_")[0].lower())[MARKERS]
*earlier, last = map(nuclei, FRAMES)
last[MARKERS] = [calls[calls.index.str.startswith(name)].mean() for name in last["name"]]

with tempfile.TemporaryDirectory() as scratch:
    pd.concat([*earlier, last]).to_csv(table := Path(scratch, "worm.csv"), index=False)
    embryodb.import_(atlas, table, gene=MARKERS, frame_minutes=FRAMES.step)
print(embryodb.map_scrna(atlas, folder / "scrna/packer/clades_expression.csv.gz", on="worm", label="group"))

print("\nWhere the muscle gene hlh-1, which was no marker, is imputed:")
query = "SELECT name, n_cells, mean FROM imputed_clones('worm', 'hlh-1') WHERE n_cells >= 5 ORDER BY mean DESC LIMIT 6"
print(embryodb.sql(atlas, query))

print("\nThe clade in which the cells of each published group are most often placed:")
query = """
    SELECT split_part(barcode, ':', 1) AS published, count(*) AS cells, mode(name) AS placed_in
    FROM scrna_clades('worm', at_least := 0.35) GROUP BY ALL HAVING cells >= 40 ORDER BY ALL"""
print(embryodb.sql(atlas, query))
