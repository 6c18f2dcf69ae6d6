"""Make the references in `embryodb/data/`, and measure the accuracy that their cards state.

python -m recipes.references FOLDER [celegans] [phallusia]

FOLDER keeps the pooled atlases. Steps that it already holds are not done again.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

import embryodb
from embryodb.core.names import mother_name
from embryodb.formats import reference
from embryodb.formats.reference import BUILT_IN, SUFFIX
from testbed.data import data
from testbed.reference_trials import (
    EPIC_VOXEL,
    ascidians_left_out,
    epic_files,
    sentences,
    trials,
    worms_left_out,
)

# No movie shows fertilisation, so each clock is set by convention at a moment that all its movies show.
ABA_DIVIDES = 75  # min, in each of the Murray lab's movies: the first cleavage is then at about 40 min
HUNDRED_CELLS = 260  # min: the 64-cell stage is then at about 4 h, as in Ciona at 18 °C

BLANK = "CD20071029_noRFP"  # has no reporter, and so shows every gene's background
# Reporters that are dark beside another of their gene, and a second construct of cnd-1.
UNUSED = ("CD20070915_die-1_3", "CD20071105_tbx-11_10", "CD20080117_pha-4_3e3_9", "CD20080509_cnd-1_3C3")

WORM_SIDES = {
    "anterior": "ABa ABala ABalaa ABalaaa ABalaaaa",
    "posterior": "P2 Cap Cpp Capp Cppp Cappp Cpppp",
    "left": "ABpl Caa Cap ABplaa Capa Capp Dap ABplaaap ABplappa Capaa Capap",
    "right": "ABpr Cpa Cpp ABpraa Cppa Cppp Dpp ABpraaap ABprappa Cppaa Cppap",
    "ventral": "EMS",
    "dorsal": "ABp",
}
# Handedness then makes the vegetal side dorsal, where the blastopore and the neural plate form.
ASCIDIAN_SIDES = {
    "anterior": "A7.4 A7.4* a7.10 a7.10*",
    "posterior": "B7.6 B7.6* B7.5 B7.5* b7.13 b7.13*",
    "left": "A7.8 B7.4 b7.9 A8.16 b8.18",
    "right": "A7.8* B7.4* b7.9* A8.16* b8.18*",
}
TISSUES = {
    "Bla": "blast",
    "Dea": "death",
    "Epi": "epithelium",
    "Ger": "germline",
    "Gla": "gland",
    "Int": "intestine",
    "Mus": "muscle",
    "Str": "glia",
} | dict.fromkeys(("ENeu", "INeu", "MNeu", "PNeu", "SNeu"), "neuron")
# By a word in ASTEC's fate. Trunk lateral cells make mesenchyme, and trunk ventral ones the heart.
LARVAL = {
    "Endoderm": "endoderm",
    "Notochord": "notochord",
    "Muscle": "muscle",
    "Neural": "neural plate",
    "Epidermis": "epidermis",
    "Germ": "germline",
    "Mesenchyme": "mesenchyme",
    "Trunk Lateral": "mesenchyme",
    "Trunk Ventral": "heart",
}
SISTER = dict(zip("aplrdv", "parlvd", strict=True))
FOUNDERS = {"P0": "AB P1", "P1": "EMS P2", "EMS": "MS E", "P2": "C P3", "P3": "D P4", "P4": "Z3 Z2"}

CARDS = {
    "celegans": {
        "description": "Compressed wild-type embryos of three labs. Times are minutes on the Murray lab's clock, "
        "set so that the first cleavage is about 40 min after fertilisation. Past about 400 cells it rests on one "
        "embryo. Genes are EPIC's reporters, most of them promoter fusions that outlast the gene's own product.",
        "sources": [
            "EPIC: Murray et al., Genome Research 22:1282 (2012), by the Waterston lab. No licence is stated.",
            "Murray lab, University of Pennsylvania: github.com/johnmurraylab/LIVE_tools. MIT.",
            "3DMMS: Cao, Wong, Zhao and Yan, BMC Bioinformatics (2019). MIT.",
            "Fates: Sulston et al. (1983), as tabulated in github.com/helloicyvodka/DELTA_code, with names "
            "from OpenWorm's cect. Both MIT.",
        ],
        "terms": "Summary figures computed by the embryodb project, under BSD-3-Clause. Cite the sources.",
    },
    "phallusia": {
        "description": "Centroids, volumes and fates of whole cells. Times are minutes, set so that the embryo has "
        f"100 cells {HUNDRED_CELLS} min after fertilisation. Voxels of 0.3 µm and frames of 2 min are assumed.",
        "sources": [
            "ASTEC: Guignard, Fiuza, Leggio et al., Science 369:eaar5663 (2020), as converted in "
            "github.com/mastodon-sc/mastodon-example-data. CC BY 4.0."
        ],
        "terms": "Summary figures computed by the embryodb project from those data, under CC BY 4.0.",
    },
}


def gene_of(file: Path) -> str:
    """The gene that an EPIC file's name tells, such as pha-4 in CD20070306_pha4_I2L_3. The controls have none."""
    name = file.name.replace("ceh-432x3", "ceh-43").partition("_")[2]
    if cosmid := re.match(r"([A-Z]\w{3,4})_(\d+)_", name):
        return f"{cosmid[1]}.{cosmid[2]}"
    gene = re.search(r"(?<![a-z])([a-z]{3})[-_]?(\d+)", name)
    return f"{gene[1]}-{gene[2]}" if gene else ""


def written(table: pd.DataFrame, path: Path) -> Path:
    table.to_csv(path, index=False)
    return path


def sides(markers: dict[str, str]) -> pd.DataFrame:
    rows = [(cell, side) for side, cells in markers.items() for cell in cells.split()]
    return pd.DataFrame(rows, columns=["cell", "side"])


def worm_fates(names: set[str]) -> pd.DataFrame:
    """The terminal cells. The source spells a lineage in 0 and 1; `names` tell which letters those stand for."""
    fates = pd.read_csv(data("lineage", "celegans_fates", "cel.alm.gz"), sep="\t", dtype=str)

    def sulston(bits: str) -> str:
        name = "P0"
        for bit in map(int, bits):
            letters = next((pair for pair in ("lr", "dv") if name + pair[0] in names), "ap")
            name = FOUNDERS[name].split()[bit] if name in FOUNDERS else name + letters[bit]
        return name

    cell, dies = fates.Lineage.map(sulston), fates.Class == "Dea"
    # Some of its names are misspelt, such as AGonL for ASGL and HOL for H0L.
    adult = pd.read_csv(
        data("lineage", "celegans_fates", "all_cell_info.csv.gz"), usecols=["Cell name", "Lineage"]
    )
    adult = adult.drop_duplicates("Lineage")
    spelt = cell.map(adult["Cell name"].set_axis(adult.Lineage.str.replace(" ", "")))
    misspelt = fates.Class.str.endswith("Neu") & spelt.notna() & ~fates.Name.isin(adult["Cell name"])
    terminal = fates.Name.mask(misspelt, spelt).str.replace("^HO(?=[LR]$)", "H0", regex=True).mask(dies)
    mirrored = terminal.str.replace(r"[LR]$", lambda side: "RL"[side[0] == "R"], regex=True)
    alone = terminal.notna() & ~terminal.duplicated(keep=False)
    return pd.DataFrame(
        {
            "cell": cell,
            "tissue": fates.Class.map(TISSUES),
            "terminal_name": terminal,
            "dies": dies.map({True: "true", False: "false"}),
            "homologue": mirrored.where(mirrored != terminal).map(cell.set_axis(terminal)[alone.to_numpy()]),
        }
    )


def homologues(terminal: dict[str, str]) -> dict[str, str]:
    """Each cell's counterpart on the other side, from those of the terminal cells.

    Two progenitors are homologues if most of the paired terminal cells of each have their partners as many divisions
    below the other. The remaining daughters of two homologues, which may die, are a pair if their sisters are.
    """

    def line(name: str | None) -> list[str]:
        return [name, *line(mother_name(name))] if name else []

    paired = Counter(name for cell in terminal for name in line(cell))
    votes = Counter(
        pair for one, other in terminal.items() for pair in zip(line(one), line(other), strict=False)
    )
    found = {a: b for (a, b), count in votes.items() if a != b and 2 * count > max(paired[a], paired[b])}
    sisters = {
        (a[:-1] + SISTER[a[-1]], b[:-1] + SISTER[b[-1]])
        for a, b in found.items()
        if {a[-1], b[-1]} <= SISTER.keys() and found.get(a[:-1]) == b[:-1]
    }
    return found | {a: b for a, b in sorted(sisters) if not (paired[a] or paired[b])}


def with_homologues(path: Path) -> None:
    """Give each cell of the worm its own homologue, in place of those of its terminal descendants.

    `curate` cannot: it would pass a progenitor's value down to the descendants that have none.
    """
    worm = reference.read(path)
    names = worm.tables["cells"].to_pandas().set_index("cell").name
    fates = worm_fates(set(names)).dropna(subset="homologue")
    partner = names.map(homologues(dict(zip(fates.cell, fates.homologue, strict=True)))).dropna()
    said = worm.tables["reference_annotations"].to_pandas().query("key != 'homologue'")
    own = pd.DataFrame({"cell": partner.index, "key": "homologue", "value": partner.array, "share": 1.0})
    rows = pa.Table.from_pandas(pd.concat([said, own]).sort_values(["cell", "key", "value"]))
    reference.write(replace(worm, tables=worm.tables | {"reference_annotations": rows}), path)


def celegans(atlas: Path) -> None:
    if not atlas.exists():
        # EPIC's frame intervals and 3DMMS's are not stated, so the Murray lab's movies alone set the clock.
        pooled = epic_files()[0]
        genes = {file: "" if file.name.startswith(UNUSED) else gene_of(file) for file in pooled}
        blank = next(file for file in pooled if file.name.startswith(BLANK))
        shown = [f"{gene}=blot" for gene in sorted(set(genes.values()) - {""})]
        del genes[blank]
        sheet = pd.DataFrame({"file": genes.keys(), "gene": genes.values()})
        worm = {"species": "Caenorhabditis elegans"}
        embryodb.import_(
            atlas, sheet=written(sheet, atlas.with_suffix(".csv")), voxel_size=EPIC_VOXEL, **worm
        )
        embryodb.import_(atlas, blank, gene=shown, voxel_size=EPIC_VOXEL, **worm)
        embryodb.annotate(atlas, BLANK, role="control")
        movies = sorted(data("lineage", "celegans_murray", "wild_type").glob("CD*"))
        timed = embryodb.import_(atlas, movies, voxel_size=(0.5, 0.087, 0.087), **worm).table.specimen
        late = data("lineage", "celegans_3dmms", "nuclei.csv.gz")
        embryodb.import_(atlas, late, name="3dmms", voxel_size=(0.43, 0.09, 0.09), **worm)
        for name in timed:
            query = "SELECT time FROM divisions WHERE specimen = ? AND name = 'ABa'"
            divides = embryodb.open(atlas).sql(query, [name]).time[0]
            embryodb.annotate(atlas, name, start_time=ABA_DIVIDES - divides)
    print(embryodb.pool(atlas))
    fates = worm_fates(set(embryodb.open(atlas).lineage("canonical").cells.name))
    tables = {"annotations": fates, "axes": sides(WORM_SIDES)}
    files = {kind: written(table, atlas.with_name(f"{kind}.csv")) for kind, table in tables.items()}
    print(embryodb.curate(atlas, "canonical", **files, replace=True))
    if not embryodb.open(atlas).snapshot.parts("expression_spans"):
        print(embryodb.express(atlas, on="canonical"))


def phallusia(atlas: Path, without: str | None = None) -> None:
    if not atlas.exists():
        files = [
            file for file in sorted(data("lineage", "phallusia_astec").glob("Pm*")) if file.stem != without
        ]
        embryodb.import_(atlas, files, voxel_size=0.3, frame_minutes=2, species="Phallusia mammillata")
        query = """SELECT specimen, min(time) FROM (
            SELECT specimen, time FROM nuclei GROUP BY ALL HAVING count(*) >= 100) GROUP BY ALL ORDER BY ALL"""
        for name, time in embryodb.open(atlas).sql(query).to_numpy():
            embryodb.annotate(atlas, name, start_time=HUNDRED_CELLS - time)
    print(embryodb.pool(atlas))
    axes = written(sides(ASCIDIAN_SIDES), atlas.with_name("axes.csv"))
    query = """SELECT name AS cell, arg_max(value, (share, value)) AS tissue FROM cell_annotations a
        JOIN cells c USING (specimen, cell, name) WHERE specimen = 'canonical' AND key = 'fates1' AND fate <> 'division'
        GROUP BY ALL ORDER BY ALL"""
    leaves = embryodb.open(atlas).sql(query)
    leaves["tissue"] = [
        next(tissue for word, tissue in LARVAL.items() if word in fate) for fate in leaves.tissue
    ]
    tissues = written(leaves, atlas.with_name("annotations.csv"))
    print(embryodb.curate(atlas, "canonical", axes=axes, annotations=tissues, replace=True))


def export(atlas: Path, card: dict[str, object], out: Path) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        toml = Path(folder, "card.toml")
        toml.write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in card.items()))
        out.unlink(missing_ok=True)
        print(embryodb.export(atlas, "canonical", out, card=toml))
    return out


def scores(name: str, folder: Path) -> pd.DataFrame:
    if name == "celegans":
        file = export(folder / f"{name}.atlas", CARDS[name], folder / f"{name}{SUFFIX}")
        return trials(file, worms_left_out())
    each = []
    for one, cases in ascidians_left_out().items():
        phallusia(others := folder / f"without_{one}.atlas", without=one)
        each.append(trials(export(others, CARDS[name], others.with_suffix(SUFFIX)), cases))
    return pd.concat(each)


def make(name: str, folder: Path) -> None:
    {"celegans": celegans, "phallusia": phallusia}[name](atlas := folder / f"{name}.atlas")
    if not (scored := folder / f"{name}_scores.csv").exists():
        written(scores(name, folder), scored)
    card = CARDS[name] | {"accuracy": sentences(pd.read_csv(scored))}
    out = export(atlas, card, BUILT_IN / f"{name}{SUFFIX}")
    if name == "celegans":
        with_homologues(out)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for name in sys.argv[2:] or CARDS:
        make(name, folder)
    print(embryodb.references())
