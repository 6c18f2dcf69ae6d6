"""What does lit-1 RNAi change in C. elegans? One treated embryo against four wild types.

    python examples/lit1_mutant.py MURRAY_FOLDER lit1.atlas

The folder holds the AceTree tables of the Murray lab's LIVE_tools: `CD*.csv`, and the wild types in `wild_type/`.
The figure is written beside the atlas.
"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

import embryodb

folder, path = Path(sys.argv[1]), Path(sys.argv[2])
voxel_size = (0.5, 0.087, 0.087)
embryodb.import_(path, sorted(folder.glob("wild_type/CD*")), voxel_size=voxel_size, set="strain=wild type")
embryodb.import_(
    path, sorted(folder.glob("CD*")), voxel_size=voxel_size, frame_minutes=1.5, set="strain=lit-1"
)
print(embryodb.compare(path, by="strain", control="wild type"))

atlas = embryodb.open(path)
for title, query in {
    "The founders' clades: cycles in minutes, at the wild type's pace": """
        SELECT name, round(mean_control, 1) AS wild_type, round(mean, 1) AS lit_1, round(effect, 2) AS log2_ratio, q
        FROM differences WHERE level = 'clade' AND measure = 'cycle_length' AND name IN ('AB', 'MS', 'E', 'C', 'D')
        ORDER BY effect""",
    "Cells that only the treated embryo has": """
        SELECT left(name, 2) AS clone, count(*) AS cells, min(q) AS q FROM differences
        WHERE level = 'cell' AND measure = 'presence' AND effect = 1 GROUP BY 1 ORDER BY 2 DESC""",
    "Changes of fate": "SELECT * EXCLUDE (comparison, condition) FROM fate_changes WHERE probability > 0.5",
}.items():
    print(f"\n{title}\n{atlas.sql(query).to_string(index=False)}")

matplotlib.rcParams["font.sans-serif"] = ["Arial", "Liberation Sans", "DejaVu Sans"]
page = Figure((7.1, 8.6), layout="constrained")
top, middle, bottom = page.subfigures(3)
left, right = bottom.subfigures(1, 2)
embryodb.plot_effects(atlas, into=top)
embryodb.plot_trees(atlas, clone="EMS", into=middle)
embryodb.plot_volcano(atlas, into=left)
embryodb.plot_cell(atlas, cell=["Ea", "Ep", "MSa", "MSp"], into=right)
page.savefig(path.with_suffix(".png"), dpi=170)
