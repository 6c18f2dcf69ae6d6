"""The `curate` command: what a biologist is sure of."""

from dataclasses import dataclass
from pathlib import Path

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.curate.curator import (
    CELL,
    ID,
    LINEAGE,
    LINKED,
    NEW_NAME,
    SIDE,
    SOURCE,
    TARGET,
    Curator,
)
from embryodb.commands.pool.writing import orient
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.report import Record, Report
from embryodb.core.text import counted
from embryodb.formats.tables.table import read_table
from embryodb.spec import Key
from embryodb.store.annotations import resolve_annotations
from embryodb.store.specimens import read_lineage, read_uncurated, write_lineage

NEXT = {
    "name": "`pool` spreads them to the other embryos.",
    "link": "`track` keeps them.",
    "state": "`express` applies them.",
    "annotation": "The table cell_annotations has them.",
    "side": "x now runs from anterior to posterior, y from left to right and z from ventral to dorsal.",
}


@dataclass(frozen=True)
class Curated(Report):
    recorded: dict[str, int]  # by kind; empty if nothing changed
    unrelated: list[str]  # annotated names that mean no cell, nor an ancestor or descendant of one

    def records(self) -> list[Record]:
        return [{"kind": kind, "rows": count} for kind, count in self.recorded.items()]

    def __str__(self) -> str:
        lines = [f"Recorded {counted(count, kind)}. {NEXT[kind]}" for kind, count in self.recorded.items()]
        lines = lines or ["That is what the atlas already says."]
        if self.unrelated:
            lines.append(f"These names mean no cell of it, nor a relative of one: {listing(self.unrelated)}.")
        return "\n".join(lines)


def curate(
    atlas: AtlasLike,
    specimen: str,
    *,
    names: str | Path | None = None,
    links: str | Path | None = None,
    states: str | Path | None = None,
    annotations: str | Path | None = None,
    axes: str | Path | None = None,
    accept_conflicts: bool = False,
    replace: bool = False,
) -> Curated:
    """Record names, links, states, annotations or axes. They override what is inferred, and stay on their cells.

    All but states take effect at once. A row picks a cell by `source_id` (the id of one of its nuclei) or
    by `cell` (its name or number).

    Args:
        specimen: The specimen that they are about.
        names: A table of `source_id` or `cell`, and `name`.
        links: A table of `source` and `target` ids, and `linked` (yes or no; by default yes).
        states: A table of `source_id` or `cell`, `gene`, `state` (on or off), and optionally `time`.
        annotations: A table of `source_id` or `cell`, with `key` and `value`, or with a column for each key, such as
            `tissue`. A Sulston or Conklin name may be of a cell before or after those that the specimen has.
        axes: For a canonical specimen, a table of `cell` and `side`: anterior, posterior, left, right, ventral or
            dorsal. Two axes are enough, unless the images are mirrored.
        accept_conflicts: Rename its cells as `name_conflicts` suggests, where that is more likely than not.
        replace: Forget the specimen's earlier rows of that kind. Otherwise the new rows are added to them.
    """
    files = {"names": names, "links": links, "states": states, "annotations": annotations, "axes": axes}
    if not (any(files.values()) or accept_conflicts):
        raise EmbryoDBError(f"Give a table with one of --{', --'.join(files)}; or --accept-conflicts.")
    options = {"specimen": specimen, **files, "accept_conflicts": accept_conflicts, "replace": replace}
    done, unrelated = {}, []
    with transaction(atlas, "curate", options) as run:
        curator = Curator(run, specimen, replace)
        specimen = curator.specimen
        if accept_conflicts:
            done["name"] = curator.accept_conflicts()
        if names is not None:
            done["name"] = curator.names(read_table(names, (*ID, *CELL, *NEW_NAME)))
        if links is not None:
            done["link"] = curator.links(read_table(links, (*SOURCE, *TARGET, *LINKED)))
        if states is not None:
            done["state"] = curator.states(read_table(states, (*ID, *CELL, "gene", "state", "time")))
        if annotations is not None:
            done["annotation"] = curator.annotations(
                read_table(annotations, (*ID, *CELL, *LINEAGE, "key", "value"))
            )
        if axes is not None:
            before = run.read(markers := Key("curated_axes", specimen))
            done["side"] = curator.axes(read_table(axes, (*ID, *CELL, "name", *SIDE)))
            if not run.read(markers).equals(before) and not orient(run, specimen):
                raise EmbryoDBError(f"{axes}: its cells mark only one axis. Add some for a second.")
        if done.keys() & {"name", "annotation"}:
            lineage = read_lineage(run.snapshot, specimen, features=True, renamed=False)
            unrelated = resolve_annotations(run, specimen, lineage)
            if annotations is not None and not len(run.read(Key("annotations", specimen))):
                raise EmbryoDBError(
                    f"{annotations}: no row is about a cell that {specimen} was given the name of. "
                    "Annotate the specimen that it is matched to, or name its cells first."
                )
        if links is not None:  # last, since it renumbers the cells that the other tables may name
            write_lineage(run, specimen, read_uncurated(run.snapshot, specimen), same_nuclei=True)
    return Curated(done if run.changed else {}, [*curator.left_out, *unrelated] if annotations else [])
