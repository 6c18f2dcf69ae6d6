"""The `validate` command."""

from dataclasses import dataclass
from pathlib import Path

from embryodb.atlas import AtlasLike, open
from embryodb.core.report import Record, Report
from embryodb.core.text import counted
from embryodb.spec import IMAGES
from embryodb.store.curation import unresolved_curation
from embryodb.store.validation import Violation, violations


@dataclass(frozen=True)
class Validation(Report):
    """True if the atlas is valid."""

    violations: list[Violation]
    notes: list[str]  # worth a look, but no fault of the atlas

    def __bool__(self) -> bool:
        return not self.violations

    @property
    def exit_status(self) -> int:
        return 0 if self else 1

    def records(self) -> list[Record]:
        return [{"rule": one.rule, "meaning": one.doc, "rows": one.count} for one in self.violations]

    def __str__(self) -> str:
        summary = (
            "The atlas is valid." if self else f"The atlas breaks {counted(len(self.violations), 'rule')}."
        )
        return "\n".join([*map(str, self.violations), *self.notes, summary])


def validate(atlas: AtlasLike) -> Validation:
    """Check the manifest, every file and every rule, and list each broken rule with its rows."""
    snapshot = open(atlas).snapshot
    if broken := violations(snapshot):
        return Validation(broken, [])
    notes = [
        f"The linked image of {part.get('specimen')} is not at {part['link']}."
        for part in snapshot.parts(IMAGES)
        if "link" in part and "://" not in part["link"] and not Path(part["link"]).exists()
    ]
    return Validation([], notes + unresolved_curation(snapshot))
