"""The `plot` command."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from embryodb.atlas import AtlasLike, open
from embryodb.core.errors import EmbryoDBError
from embryodb.core.options import require_choice
from embryodb.plotting.measures import Measure
from embryodb.plotting.overlay import plot_overlay
from embryodb.plotting.quality import plot_registration
from embryodb.plotting.tree import plot_tree
from embryodb.plotting.variance import plot_variance
from embryodb.plotting.warps import plot_warps
from embryodb.store.outputs import new_output

Kind = Literal["tree", "variance", "warps", "registration", "overlay"]
FIGURES: dict[Kind, Callable[..., Any]] = {
    "tree": plot_tree,
    "variance": plot_variance,
    "warps": plot_warps,
    "registration": plot_registration,
    "overlay": plot_overlay,
}
# Without a date, the same atlas always gives the same file.
METADATA = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}, ".png": {}}
MOST_PIXELS = 200_000_000


@dataclass(frozen=True)
class Plotted:
    out: Path

    def __str__(self) -> str:
        return f"Wrote {self.out}"


def plot(
    atlas: AtlasLike,
    figure: Kind,
    specimen: str | None = None,
    *,
    out: Path,
    gene: Sequence[str] = (),
    measure: Measure | None = None,
    clone: Sequence[str] = (),
    founder: Sequence[str] = (),
    to: str | None = None,
    size: tuple[float, float] | None = None,
    dpi: int = 300,
) -> Plotted:
    """Draw a figure for a paper.

    Args:
        figure: `tree`: the lineage, coloured by genes or founders. `variance`: within and between lineages, over
            time. `warps`: the clocks of pooled embryos. `registration`: how well each specimen matched.
            `overlay`: one fixed specimen on its target.
        specimen: What to draw, or the target of `warps` and `registration`. By default the canonical specimen,
            or the only one that suits.
        out: A new .svg, .pdf or .png file.
        gene: Each gives a panel of `tree` or `variance`.
        measure: Of a gene. By default the probability that it is on, or its score before `express` has run.
        clone: A cell's name or number. `tree` then shows only the clones of those given.
        founder: A cell whose clone counts as a lineage. By default every root.
        to: The target of `overlay`, if there are several.
        size: Width,height in millimetres. By default up to 180 wide.
        dpi: Dots per inch of a PNG.
    """
    out = Path(out).expanduser()
    require_choice("The figure", figure, Kind)
    if (suffix := out.suffix.lower()) not in METADATA:
        raise EmbryoDBError(f"{out} does not say its format. End it with .svg, .pdf or .png.")
    options = {"gene": gene, "measure": measure, "clone": clone, "founder": founder, "to": to, "size": size}
    given = {name: value for name, value in options.items() if value not in (None, (), [])}
    if unused := given.keys() - inspect.signature(FIGURES[figure]).parameters:
        raise EmbryoDBError(f"The figure {figure} does not take --{min(unused)}. Leave it out.")
    opened = open(atlas)
    with new_output(out, opened.snapshot) as path:
        drawn = FIGURES[figure](opened, specimen, **given)
        finest = int((MOST_PIXELS / drawn.get_size_inches().prod()) ** 0.5)
        if not 50 <= dpi <= finest:
            raise EmbryoDBError(f"--dpi {dpi} does not suit this size. Give 50 to {finest}.")
        drawn.savefig(path, dpi=dpi, metadata=METADATA[suffix])
    return Plotted(out)
