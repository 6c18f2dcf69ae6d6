"""What an import brought in, and what it left out or changed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from embryodb.errors import listing
from embryodb.text import aligned, counted


@dataclass(frozen=True)
class Imported:
    specimen: str
    kind: str
    frames: int
    nuclei: int
    links: int
    divisions: int
    genes: tuple[str, ...]
    space_calibrated: bool
    time_calibrated: bool
    source: str  # the format, or an image's shape
    notes: Mapping[str, int]  # what was left out or changed, and how often


@dataclass(frozen=True)
class ImportReport:
    specimens: list[Imported]
    unresolved: list[str]  # curation that no longer finds its cells

    def __str__(self) -> str:
        header = ("specimen", "kind", "frames", "nuclei", "links", "divisions", "genes", "read as")
        rows = [
            (s.specimen, s.kind, s.frames, s.nuclei, s.links, s.divisions, ", ".join(s.genes), s.source)
            for s in self.specimens
        ]
        lines = [f"Imported {counted(len(rows), 'specimen')}.", aligned(header, rows)]
        notes: dict[str, dict[str, int]] = defaultdict(dict)
        for one in self.specimens:
            for note, count in one.notes.items():
                notes[note][one.specimen] = count
        if notes:
            lines.append("Left out or changed:")
        for note, counts in notes.items():
            each = listing((f"{name}: {count}" for name, count in counts.items()), 3)
            lines.append(f"  {sum(counts.values())} {note}" + (f" ({each})" if len(rows) > 1 else ""))
        if names := [s.specimen for s in self.specimens if not s.space_calibrated]:
            lines.append(f"Not calibrated in space, so in voxels; give --voxel-size Z,Y,X: {listing(names)}")
        if names := [s.specimen for s in self.specimens if not s.time_calibrated and s.frames > 1]:
            lines.append(f"Not calibrated in time, so in frames; give --frame-minutes: {listing(names)}")
        return "\n".join(lines + self.unresolved)
