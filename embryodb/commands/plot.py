"""The `plot` command."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from embryodb.atlas import AtlasLike, open
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import new_output
from embryodb.core.options import require_choice
from embryodb.core.report import Report
from embryodb.plotting.comparison import (
    plot_cell,
    plot_displacement,
    plot_effects,
    plot_trees,
    plot_volcano,
)
from embryodb.plotting.matching import plot_overlay, plot_registration, plot_warps
from embryodb.plotting.results import Compared, Level
from embryodb.plotting.subjects import Measure
from embryodb.plotting.tree import plot_tree
from embryodb.plotting.variance import plot_variance

Kind = Literal[
    "tree",
    "variance",
    "warps",
    "registration",
    "overlay",
    "effects",
    "trees",
    "volcano",
    "cell",
    "displacement",
]
FIGURES: dict[Kind, Callable[..., Any]] = {
    "tree": plot_tree,
    "variance": plot_variance,
    "warps": plot_warps,
    "registration": plot_registration,
    "overlay": plot_overlay,
    "effects": plot_effects,
    "trees": plot_trees,
    "volcano": plot_volcano,
    "cell": plot_cell,
    "displacement": plot_displacement,
}
# Without a date, the same atlas always gives the same file.
METADATA = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}, ".png": {}}
MOST_PIXELS = 200_000_000


@dataclass(frozen=True)
class Plotted(Report):
    out: Path

    def __str__(self) -> str:
        return f"Wrote {self.out}"


def plot(
    atlas: AtlasLike,
    figure: Kind,
    specimen: str | None = None,
    *,
    out: Path,
    gene: str | Sequence[str] = (),
    measure: Literal[Measure, Compared] | None = None,
    query: str | Sequence[str] = (),
    clone: str | Sequence[str] = (),
    founder: str | Sequence[str] = (),
    to: str | None = None,
    comparison: str | None = None,
    level: Level | None = None,
    cell: str | Sequence[str] = (),
    time: float | None = None,
    size: tuple[float, float] | None = None,
    dpi: int = 300,
) -> Plotted:
    """Draw a figure for a paper.

    Args:
        figure: `tree`: the lineage, coloured by genes, founders or a query. `variance`: within and between
            lineages, over time. `warps`: the clocks of pooled embryos. `registration`: how well each specimen
            matched. `overlay`: one fixed specimen on its target. After `compare`, `effects`: the tree coloured by
            effect. `trees`: both groups' trees. `volcano`: effects against p. `cell`: values in every embryo.
            `displacement`: arrows in 3D.
        specimen: What to draw, the target of `warps` and `registration`, or the condition of a comparison. By
            default the canonical specimen, or the only one that suits.
        out: A new .svg, .pdf or .png file.
        gene: Each gives a panel of `tree` or `variance`. A comparison's figures take one.
        measure: Of a gene: by default the probability that it is on, or its score before `express` has run. Of a
            comparison: by default the cycle length, or the expression of the gene that is given.
        query: SQL that gives a column nucleus, cell or name, and last a number or text by which to colour `tree`.
        clone: A cell's name or number. Only the clones of those given are shown.
        founder: A cell whose clone counts as a lineage. By default those of the first generation that has four.
        to: The target of `overlay`, if there are several.
        comparison: Its name, if there are several.
        level: Whose tests a comparison's figure shows. By default the cells'.
        cell: A cell, clade or cell type for the figure `cell`. By default the four of least p.
        time: Of `displacement`, on the axis of `trees`. By default when there are most cells.
        size: Width,height in millimetres. By default up to 180 wide.
        dpi: Dots per inch of a PNG.
    """
    out = Path(out).expanduser()
    require_choice("The figure", figure, Kind)
    if (suffix := out.suffix.lower()) not in METADATA:
        raise EmbryoDBError(f"{out} does not say its format. End it with .svg, .pdf or .png.")
    options: dict[str, object] = {
        "gene": gene,
        "measure": measure,
        "query": query,
        "clone": clone,
        "founder": founder,
        "to": to,
    }
    options |= {"comparison": comparison, "level": level, "cell": cell, "time": time, "size": size}
    given = {name: value for name, value in options.items() if value not in (None, (), [])}
    if unused := given.keys() - inspect.signature(FIGURES[figure]).parameters:
        raise EmbryoDBError(f"The figure {figure} does not take --{min(unused)}. Leave it out.")
    opened = open(atlas)
    with new_output(out, opened.snapshot.root) as path:
        drawn = FIGURES[figure](opened, specimen, **given)
        finest = int((MOST_PIXELS / drawn.get_size_inches().prod()) ** 0.5)
        if not 50 <= dpi <= finest:
            raise EmbryoDBError(f"--dpi {dpi} does not suit this size. Give 50 to {finest}.")
        drawn.savefig(path, dpi=dpi, metadata=METADATA[suffix])
    return Plotted(out)
