"""The `register` command."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

from embryodb.atlas import AtlasLike, open, transaction
from embryodb.commands.register.stored import Outcome, read_target, write_registration
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice
from embryodb.core.text import aligned
from embryodb.registration.identify import Failure, Kind, Mirror, identify
from embryodb.registration.nuclei import Nuclei, check_cloud
from embryodb.registration.search import Models
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen

Method = Literal["joint", "shape-context", "icp", "dgmc", "dgmc-ransac"]

log = logging.getLogger("embryodb")


@dataclass(frozen=True)
class Registered:
    target: str
    outcomes: dict[str, Outcome]
    unit: str  # of the residuals
    movie: bool  # whether the target has stages to choose from

    def __str__(self) -> str:
        shown = ["status", "mirrored", *["target_time"] * self.movie, "matched_share", "residual"]
        header = ["specimen", *shown[:-1], f"residual ({self.unit})"]
        rows = [[name, *(getattr(outcome, key) for key in shown)] for name, outcome in self.outcomes.items()]
        rows = [[round(value, 2) if isinstance(value, float) else value for value in row] for row in rows]
        notes = [f"{name}: {outcome.note}" for name, outcome in self.outcomes.items() if outcome.note]
        return "\n".join([f"Registered onto {self.target}:", aligned(header, rows), *notes])


def register(
    atlas: AtlasLike,
    *specimens: str,
    to: str | None = None,
    method: Method = "joint",
    landmarks: str | Path | None = None,
    mirror: Mirror = "auto",
    transform: Kind = "bspline",
    model: str | Path | None = None,
    seed: int = 0,
) -> Registered:
    """Find the stage, the transform and each nucleus's cell of fixed specimens in a target.

    A specimen that does not fit is recorded as failed, and gets no matches.

    Args:
        specimens: Fixed specimens. By default all, except the target and its members.
        to: The target: a canonical, live or fixed specimen. By default the only canonical one.
        method: The default, or one of the published methods.
        landmarks: A table of nuclei (`id`) whose cells in the target (`cell`) are known, with a `specimen`
            column if there are several.
        mirror: Whether the specimens are mirror images of the target. `auto` finds out, and says so.
        transform: The kind of transform to store.
        model: The weights for the dgmc methods, from `embryodb train match`.
        seed: For the random parts. One seed always gives the same result.
    """
    options = {"method": method, "mirror": mirror, "transform": transform}
    for (option, value), kind in zip(options.items(), (Method, Mirror, Kind), strict=True):
        require_choice(f"--{option}", value, kind)
    if bool(model) != method.startswith("dgmc"):
        raise EmbryoDBError(
            "The dgmc methods, and only they, take --model: a file from `embryodb train match`."
        )
    if seed < 0:
        raise EmbryoDBError(f"The seed must not be negative, as {seed} is.")
    files = {"landmarks": landmarks and str(landmarks), "model": model and str(model)}
    to = _only_canonical(open(atlas).snapshot) if to is None else to
    parameters = {"specimens": list(specimens), "to": to, **options, **files}
    # More threads only slow these small matrices down, and would make the last digits depend on the machine.
    with transaction(atlas, "register", parameters, seed=seed) as run, threadpool_limits(1):
        lineages = _read_specimens(run.snapshot, specimens, to)
        target = read_target(run.snapshot, to)
        models, clock, marks = Models(target), read_specimen(run.snapshot, to), {}
        if landmarks:
            from embryodb.commands.register.landmarks import read_landmarks

            marks = read_landmarks(Path(landmarks), lineages, target.lineage)
        outcomes = {}
        for name, lineage in lineages.items():
            log.info("Registering %s", name)
            nuclei = Nuclei.of(lineage, marks.get(name))
            declared = read_specimen(run.snapshot, name).stage if len(target.usable) > 1 else None
            stage = declared if clock.start_time is not None and clock.time_calibrated else None
            found = identify(nuclei, models, stage=stage, mirror=mirror, transform=transform, seed=seed)
            if method != "joint" and not isinstance(found, Failure):
                from embryodb.registration.alternatives import by_published_method

                found = by_published_method(
                    nuclei, target, found, method, transform, Path(model) if model else None, seed
                )
            if stage != declared and not isinstance(found, Failure):
                unused = (
                    "Its declared stage was not used: the target's start time or frame interval is not known."
                )
                found = replace(found, notes=(*found.notes, unused))
            outcomes[name] = write_registration(run, name, lineage, to, target, found, method)
    return Registered(
        to, outcomes, "µm" if clock.space_calibrated else "voxels", len(target.lineage.frames) > 1
    )


def _only_canonical(snapshot: Snapshot) -> str:
    names = [name for name in snapshot.specimens if read_specimen(snapshot, name).kind == "canonical"]
    if len(names) != 1:
        raise EmbryoDBError(f"Name the target with --to: one of {listing(names or snapshot.specimens, 10)}.")
    return names[0]


def _read_specimens(snapshot: Snapshot, names: tuple[str, ...], to: str) -> dict[str, Lineage]:
    pooled = {snapshot.require(to), *(part["specimen"] for part in snapshot.parts("members", target=to))}
    if not names:
        everything = (name for name in snapshot.specimens if name not in pooled)
        if not (names := tuple(name for name in everything if read_specimen(snapshot, name).kind == "fixed")):
            raise EmbryoDBError(f"There is no fixed specimen to register onto {to}. Import one with --fixed.")
    found = {}
    for name in names:
        lineage = found[name] = read_lineage(snapshot, name, renamed=False)
        if name in pooled:
            fault = (
                "is the target itself" if name == to else f"was pooled into {to}, and has its matches already"
            )
            raise EmbryoDBError(f"{name} {fault}. Leave it out.")
        if not len(lineage):
            raise EmbryoDBError(f"{name} has no nuclei yet. Give it masks with `embryodb add-labels`.")
        if np.ptp(lineage.frame):
            raise EmbryoDBError(
                f"{name} is a movie, and `register` takes fixed specimens. Use `embryodb pool`."
            )
        check_cloud(lineage.position, name, lineage.source_ids)
    return found
