"""The `run` command."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from embryodb.atlas import transaction
from embryodb.cluster import on_cluster
from embryodb.errors import listing
from embryodb.spec.manifest import empty_manifest
from embryodb.store.snapshot import Snapshot, open_snapshot
from embryodb.study.description import read_study
from embryodb.study.planning import Planner
from embryodb.study.steps import Step, perform
from embryodb.text import counted

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("embryodb")

# These run on a cluster's workers, a specimen or gene each. `segment` sends its own frames and tiles there.
SPREAD = ("import", "track", "register", "express")


@dataclass
class StudyReport:
    atlas: Path
    dry_run: bool
    done: dict[str, str] = field(default_factory=dict)  # each step that ran, or would run, and its report
    current: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 1 if self.failed else 0

    def __str__(self) -> str:
        if self.dry_run:
            lines = [f"Would {step}" for step in self.done]
        else:
            lines = [f"{step}:\n  " + text.replace("\n", "\n  ") for step, text in self.done.items()]
        lines += [*self.notes, *(f"FAILED {step}: {error}" for step, error in self.failed.items())]
        tally = f"{counted(len(self.done), 'step')} {'to run' if self.dry_run else 'run'}"
        lines.append(f"{self.atlas}: {tally}, {len(self.current):,} up to date, {len(self.failed):,} failed.")
        return "\n".join(lines)


def run(study: str | Path, *, dry_run: bool = False, scheduler: str | None = None) -> StudyReport:
    """Take a study from its files to its results, doing only what is not up to date.

    A step that fails is reported, and the others go on. After a kill, run it again to resume.

    Args:
        study: A TOML file of the specimens and the stages' options.
        dry_run: List the steps that would run, and change nothing.
        scheduler: The address of a Dask scheduler, whose workers see the same files.
    """
    described = read_study(Path(study).expanduser())
    atlas, report = described.atlas, StudyReport(described.atlas, dry_run)

    def latest() -> Snapshot:
        return (
            open_snapshot(atlas)
            if (atlas / "atlas.json").exists()
            else Snapshot(str(atlas), empty_manifest())
        )

    planner = Planner(described, latest())
    with on_cluster(None if dry_run else scheduler) as client:
        for stage in planner.stages():
            due = []
            for step in stage():
                if step.stage == "import" and (fault := _fault(step, planner.snapshot)):
                    report.failed[str(step)] = fault
                elif planner.is_due(step):
                    due.append(step)
                else:
                    report.current.append(str(step))
            if dry_run:
                report.done |= dict.fromkeys(map(str, due), "")
                planner.due |= {step.output.specimen or "" for step in due if _changes_its_specimen(step)}
            elif due:
                for step, (worked, text) in _perform_all(atlas, due, client):
                    (report.done if worked else report.failed)[str(step)] = text
                    if not worked and step.stage in ("segment", "track"):
                        planner.failed.add(step.subject)
                planner.snapshot = latest()
    if strays := set(planner.snapshot.specimens) - {
        planner.canonical,
        *(s.specimen for s in described.samples),
    }:
        names = listing(sorted(strays))
        report.notes.append(f"In the atlas but not in the study: {names}. `embryodb remove` takes them out.")
    return report


def _fault(step: Step, snapshot: Snapshot) -> str | None:
    """A study never replaces a specimen that came by another way, unless its sheet says to."""
    foreign = any("import" not in part.get("steps", {}) for part in snapshot.parts("specimens", step.subject))
    if foreign and not step.arguments[0].replace:
        return (
            "the atlas has a specimen of this name that no study imported. Remove it, or give another `name`."
        )
    return None if step.arguments[0].file.exists() else f"there is no {step.arguments[0].file}."


def _changes_its_specimen(step: Step) -> bool:
    if step.stage == "annotate":
        return bool(step.options.keys() & {"temperature", "stage"})
    return step.stage not in ("express", "map-scrna")


def _perform_all(
    atlas: Path, steps: list[Step], client: "Client | None"
) -> Iterator[tuple[Step, tuple[bool, str]]]:
    # The open transaction makes the atlas, and takes it away again if nothing could be imported.
    with transaction(atlas, "run", {}, create=True):
        if client is None or steps[0].stage not in SPREAD:
            for step in steps:
                log.info("Running %s", step)
                yield step, perform(atlas, step, step.digest)
            return
        futures = [client.submit(perform, atlas, step, step.digest, pure=False) for step in steps]
        for step, future in zip(steps, futures, strict=True):
            log.info("Waiting for %s", step)
            yield (
                step,
                (False, f"its workers died: {error}") if (error := future.exception()) else future.result(),
            )
