"""Which specimen a figure is about, and the words for its units."""

from collections.abc import Sequence

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, read_lineage, read_specimen


def the_only(names: Sequence[str], what: str, snapshot: Snapshot) -> str:
    if len(names) != 1:
        raise EmbryoDBError(
            f"Name the {what}: one of {listing(names, 10)}." if names else f"{snapshot.root} has no {what}."
        )
    return names[0]


def read_movie(snapshot: Snapshot, specimen: str | None) -> tuple[Specimen, Lineage]:
    """A tracked specimen. By default it is the canonical one, or else the only live one."""
    if specimen is None:
        rows = snapshot.read("specimens", columns=["specimen", "kind"]).to_pylist()
        canonical, live = (
            [row["specimen"] for row in rows if row["kind"] == kind] for kind in ("canonical", "live")
        )
        specimen = the_only(canonical or live, "tracked specimen", snapshot)
    lineage = read_lineage(snapshot, specimen)
    if len(lineage.frames) < 2:
        raise EmbryoDBError(f"{specimen} has one frame, and so no lineage. Name a movie.")
    if not (lineage.predecessor >= 0).any():
        raise EmbryoDBError(f"{specimen} has no tracks yet. Run `embryodb track`.")
    return read_specimen(snapshot, specimen), lineage


def target_of(
    snapshot: Snapshot, table: str, target: str | None, cure: str, specimen: str | None = None
) -> str:
    """A target that has rows in a table. By default it is the only one."""
    parts = snapshot.parts(
        table, specimen and snapshot.require(specimen), target=target and snapshot.require(target)
    )
    if not parts:
        where = " on ".join(filter(None, (specimen, target))) or snapshot.root
        raise EmbryoDBError(f"{where} has no {table.replace('_', ' ')}. {cure}")
    return the_only(sorted({part["target"] for part in parts}), "target", snapshot)


def time_label(about: Specimen) -> str:
    if not about.time_calibrated:
        return "Time (frames)"
    return "Time (min)" if about.start_time is None else "Time after fertilisation (min)"


def length_unit(about: Specimen) -> str:
    return "µm" if about.space_calibrated else "voxels"


def cell_name(lineage: Lineage, cell: int) -> str:
    return lineage.cells.name[cell] or f"cell {cell}"
