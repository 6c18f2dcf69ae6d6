"""The `info` command."""

from dataclasses import dataclass
from typing import Any

from embryodb.atlas import AtlasLike, open
from embryodb.spec import IMAGES, TABLES
from embryodb.text import aligned, counted

_SPECIMENS = """
SELECT s.specimen, s.kind, s.space_calibrated, s.time_calibrated, s.start_time, s.stage,
    count(f.frame) AS frames, min(f.time) AS first_time, max(f.time) AS last_time
FROM _stored_specimens() s LEFT JOIN frames f USING (specimen) GROUP BY ALL ORDER BY s.specimen
"""


@dataclass(frozen=True)
class Info:
    root: str
    version: int
    commit: int
    specimens: list[dict[str, Any]]
    tables: dict[str, tuple[int, int]]  # the rows and files of each stored table
    notes: list[str]

    def __str__(self) -> str:
        head = f"{self.root}: format version {self.version}, commit {self.commit}"
        blocks = [f"{head}, {counted(len(self.specimens), 'specimen')}"]
        if self.specimens:
            blocks.append(aligned(list(self.specimens[0]), [list(row.values()) for row in self.specimens]))
        if self.tables:
            blocks.append(
                aligned(("table", "rows", "files"), [(name, *size) for name, size in self.tables.items()])
            )
        return "\n\n".join(blocks + self.notes)


def info(atlas: AtlasLike) -> Info:
    """Summarise the specimens, their units and genes, and the tables."""
    opened = open(atlas)
    snapshot, manifest = opened.snapshot, opened.snapshot.manifest
    specimens = []
    for name, kind, space, time, start, stage, frames, first, last in opened.sql(
        _SPECIMENS, output="relation"
    ).fetchall():
        genes = {part["gene"] for table in TABLES for part in snapshot.parts(table, name) if "gene" in part}
        specimens.append(
            {
                "specimen": name,
                "kind": kind,
                "frames": frames,
                **{
                    table: sum(part["rows"] for part in snapshot.parts(table, name))
                    for table in ("cells", "nuclei")
                },
                "space": "µm" if space else "uncalibrated",
                "time": _span(first, last, time, start) if kind != "fixed" else _stage(stage),
                "genes": ", ".join(sorted(genes)) if len(genes) < 5 else f"{len(genes)} genes",
                "images": ", ".join(part.get("name", "") for part in snapshot.parts(IMAGES, name)),
            }
        )
    tables = {
        table: (sum(part.get("rows", 0) for part in parts), len({part["path"] for part in parts}))
        for table, parts in sorted(manifest["tables"].items())
    }
    notes = []
    if any(TABLES[table].role == "curation" for table in tables if table in TABLES):
        from embryodb.managing.unresolved import unresolved_curation

        notes = unresolved_curation(snapshot)
    return Info(snapshot.root, manifest["version"], manifest["commit"], specimens, tables, notes)


def _span(first: float | None, last: float | None, calibrated: bool, start: float | None) -> str:
    if first is None or not calibrated:
        return "uncalibrated"
    return f"{first:g} to {last:g} min from {'the first frame' if start is None else 'fertilisation'}"


def _stage(stage: float | None) -> str:
    return "no stage given" if stage is None else f"{stage:g} min"
