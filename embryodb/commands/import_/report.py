"""What an import brought in, and what it left out or changed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from embryodb.core.errors import listing
from embryodb.core.report import Record, Report
from embryodb.core.text import counted

VOXELS = "Not calibrated in space, so in voxels. Run `embryodb annotate` with --voxel-size Z,Y,X"
FRAMES = "Not calibrated in time, so in frames. Run `embryodb annotate` with --frame-minutes"
UNLINKED = "Some nuclei are unlinked, as the file does not say which follows which. Run `embryodb track`"
EMPTY = "No nuclei yet. Run `embryodb segment`; or, if the file holds masks, import it with --masks-only"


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
    warnings: tuple[str, ...] = ()  # what may not be what the user meant
    own: tuple[str, ...] = ()  # the columns of a sheet that are no options
    stated: tuple[str, ...] = ()  # what the file says of the whole specimen


@dataclass(frozen=True)
class ImportReport(Report):
    specimens: list[Imported]
    unresolved: list[str]  # curation that no longer finds its cells

    def records(self) -> Iterator[Record]:
        for one in self.specimens:
            counts = {name: getattr(one, name) for name in ("specimen", "kind", "frames", "nuclei", "links")}
            yield counts | {"divisions": one.divisions, "genes": listing(one.genes), "read as": one.source}

    def __str__(self) -> str:
        lines = [f"Imported {counted(len(self.specimens), 'specimen')}.", super().__str__()]
        return "\n".join(lines + self._notes() + self._advice() + self.unresolved)

    def _notes(self) -> list[str]:
        notes: dict[str, dict[str, int]] = defaultdict(dict)
        for one in self.specimens:
            for note, count in one.notes.items():
                notes[note][one.specimen] = count
        rows = []
        for note, counts in notes.items():
            each = listing((f"{name}: {count}" for name, count in counts.items()), 3)
            rows.append((sum(counts.values()), f"{note} ({each})" if len(self.specimens) > 1 else note))
        return ["", "count  left out or changed", *(f"{count:5}  {note}" for count, note in rows)] * bool(
            rows
        )

    def _advice(self) -> list[str]:
        """What to do next, with the specimens that it is for."""
        advice: dict[str, list[str]] = defaultdict(list)
        for one in self.specimens:
            wanting = {VOXELS: not one.space_calibrated, FRAMES: one.frames > 1 and not one.time_calibrated}
            wanting |= {EMPTY: not one.nuclei, UNLINKED: any("unlinked" in note for note in one.notes)}
            wanting |= dict.fromkeys(one.warnings, True)
            for text in filter(wanting.get, wanting):
                advice[text].append(one.specimen)
        lines = [f"{listing(names)}: {text}." for text, names in advice.items()]
        if own := dict.fromkeys(column for one in self.specimens for column in one.own):
            lines.append(f"These columns are no options, and were stored in `specimens`: {listing(own, 20)}.")
        if stated := dict.fromkeys(column for one in self.specimens for column in one.stated):
            lines.append(
                f"These describe whole specimens, and are columns of `specimens`: {listing(stated, 20)}."
            )
        return ["", *lines] * bool(lines)
