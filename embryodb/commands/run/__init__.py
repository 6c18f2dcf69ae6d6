"""The `run` command."""

import glob
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from embryodb.atlas import transaction
from embryodb.commands.run.description import read_study
from embryodb.commands.run.planning import Planner
from embryodb.commands.run.steps import Checksums, Outcome, Step, failure, perform
from embryodb.core.errors import ConflictError, EmbryoDBError, listing
from embryodb.core.parallel import on_cluster
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.core.text import counted
from embryodb.formats.images import address_of
from embryodb.query.catalog import script
from embryodb.spec.manifest import empty_manifest
from embryodb.store.commit import PIPELINE, warn_of_retired
from embryodb.store.snapshot import Snapshot, open_snapshot

if TYPE_CHECKING:
    from distributed import Client

# These run on a cluster's workers, a specimen or gene each. `segment` sends its own frames and tiles there.
SPREAD = ("import", "track", "register", "express")


@dataclass
class StudyReport(Report):
    atlas: Path
    dry_run: bool
    done: dict[str, str] = field(default_factory=dict)  # each step that ran, or would run, and its report
    current: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 1 if self.failed else 0

    def records(self) -> list[Record]:
        steps = {
            "to run" if self.dry_run else "run": self.done,
            "up to date": self.current,
            "failed": self.failed,
        }
        return [{"step": step, "status": status} for status, names in steps.items() for step in names]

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

    planner = Planner(described, latest(), Checksums(atlas))
    _refuse_lost_pattern(planner)
    retired: set[str] = set()
    with on_cluster(None if dry_run else scheduler) as client:
        for stage in planner.stages():
            due = _due(planner, stage(), report)
            if dry_run:
                report.done |= {str(step): "" for step, _ in due}
                for step, _ in due:
                    planner.forecast.add(step)
            elif due:
                for step, outcome in _perform_all(atlas, due, client, retired):
                    (report.done if outcome.worked else report.failed)[str(step)] = outcome.text
                    retired -= {step.stage}
                    if not outcome.worked:
                        planner.note_failure(step)
                planner.snapshot = latest()
            if not dry_run:
                planner.checksums.save()
    warn_of_retired([stage for stage in PIPELINE if stage in retired])
    if planner.unlisted:
        names = listing(planner.unlisted)
        report.notes.append(f"In the atlas but not in the study: {names}. `embryodb remove` takes them out.")
    if "register" in described.once and planner.lacks_target:
        report.notes.append(
            "Nothing was registered, as there is no canonical specimen. Add movies, or a `to` under [register]."
        )
    return report


def _refuse_lost_pattern(planner: Planner) -> None:
    """A mistyped pattern, or a drive that is not mounted, must not pass for the removal of its specimens."""
    lost = list(filter(planner.was_imported, planner.unlisted))
    for sample in planner.study.samples if lost else ():
        if glob.has_magic(sample.specimen) and not sample.file.exists():
            raise EmbryoDBError(
                f"{sample.place}: no file matches {sample.file}, and the study would go on without "
                f"{listing(lost)}. Correct the pattern, or take the entry out."
            )


def _due(planner: Planner, steps: Iterable[Step], report: StudyReport) -> list[tuple[Step, str]]:
    """The steps to run, with their digests. The others go in the report."""
    due = []
    for step in steps:
        try:
            if step.stage == "import":
                _check_import(planner, step)
            for file in step.options.values():
                if isinstance(file, Path) and not file.exists():
                    raise EmbryoDBError(f"there is no {file}.")
            if planner.is_due(step, digest := planner.digest(step)):
                due.append((step, digest))
            else:
                report.current.append(str(step))
        except (EmbryoDBError, OSError) as error:
            report.failed[str(step)] = str(error)
            planner.note_failure(step)
    return due


def _refuse_others_specimens(snapshot: Snapshot, step: Step, replaced: Iterable[str]) -> None:
    """A study never replaces a specimen that came by another way, unless it says to."""
    for name in replaced if step.stage == "import" and not step.arguments[0].replace else ():
        if any("import" not in part.get("steps", {}) for part in snapshot.parts("specimens", name)):
            raise EmbryoDBError(
                f"the atlas has a specimen {name} that no study imported. Remove it, or give another `name`."
            )


def _check_import(planner: Planner, step: Step) -> None:
    sample = step.arguments[0]
    _refuse_others_specimens(planner.snapshot, step, [sample.specimen])
    if not sample.file.exists() and not address_of(sample.file):
        raise EmbryoDBError(f"there is no {sample.file}.")


def _perform_all(
    atlas: Path, due: list[tuple[Step, str]], client: "Client | None", retired: set[str]
) -> Iterator[tuple[Step, Outcome]]:
    """Commit the steps in their order, wherever they run, and add to the stages whose results were retired."""
    # This transaction makes the atlas, spares the steps' files from `gc`, and takes an unused atlas away again.
    with transaction(atlas, "run", {}, create=True) as keeper:
        for last in (False, True):
            if not due:
                break
            jobs, due = due, []
            for job, outcome in zip(jobs, _outcomes(atlas, jobs, keeper.run, client), strict=True):
                try:
                    if outcome.pending:
                        _refuse_others_specimens(keeper.snapshot, job[0], outcome.pending.changes.cleared)
                        retired.update(outcome.pending.commit(script).rerun)
                except (EmbryoDBError, OSError) as error:
                    assert outcome.pending
                    outcome.pending.discard()
                    if isinstance(error, ConflictError) and not last:  # as when two spell a new gene two ways
                        due.append(job)
                        continue
                    outcome = failure(error)
                yield job[0], outcome


def _outcomes(
    atlas: Path, jobs: list[tuple[Step, str]], keeper: str, client: "Client | None"
) -> Iterator[Outcome]:
    futures = [
        client.submit(perform, atlas, step, digest, keeper, pure=False, priority=-index)
        if client and step.stage in SPREAD
        else None
        for index, (step, digest) in enumerate(jobs)
    ]
    for (step, digest), future in progress(
        list(zip(jobs, futures, strict=True)), f"Running {jobs[0][0].stage}"
    ):
        if future is None:
            yield perform(atlas, step, digest, keeper)
        else:
            yield Outcome(f"its workers died: {error}") if (error := future.exception()) else future.result()
