"""The `register` command."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from threadpoolctl import threadpool_limits

from embryodb.atlas import AtlasLike, open, transaction
from embryodb.commands.register.landmarks import Landmarks, labels_of, read_landmarks
from embryodb.commands.register.stored import Outcome, read_outcome, read_target, write_registration
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice, several
from embryodb.core.point_cloud import PointCloud, check_cloud
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.core.text import aligned
from embryodb.registration.identification import (
    Failure,
    Kind,
    Mirror,
    Models,
    Registration,
    identify,
    identify_by_published_method,
)
from embryodb.spec import Key
from embryodb.store.choices import remember, settle
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import lineage_keys, read_lineage, read_specimen
from embryodb.store.transaction import Transaction

Method = Literal["joint", "shape-context", "icp", "dgmc", "dgmc-ransac"]


@dataclass(frozen=True)
class Choices:
    """The options that are remembered for each specimen and target."""

    method: Method = "joint"
    mirror: Mirror = "auto"
    transform: Kind = "bspline"
    seed: int = 0
    model: str | None = None
    landmarks: Landmarks = ()


@dataclass(frozen=True)
class Registered(Report):
    target: str
    outcomes: dict[str, Outcome]
    unit: str  # of the residuals
    movie: bool  # whether the target has stages to choose from
    unchanged: tuple[str, ...] = ()  # the specimens whose stored results were current

    def records(self) -> list[Record]:
        return [{"specimen": name, **asdict(outcome)} for name, outcome in self.outcomes.items()]

    def __str__(self) -> str:
        shown = ["specimen", "status", "mirrored", *["target_time"] * self.movie, "matched_share", "residual"]
        rows = [[record[key] for key in shown] for record in self.records()]
        rows = [[round(value, 2) if isinstance(value, float) else value for value in row] for row in rows]
        lines = [f"Registered onto {self.target}:", aligned([*shown[:-1], f"residual ({self.unit})"], rows)]
        lines += [f"{name}: {outcome.note}" for name, outcome in self.outcomes.items() if outcome.note]
        if self.unchanged:
            lines.append(f"Nothing had changed for {listing(self.unchanged, 10)}.")
        return "\n".join(lines)


def register(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    to: str | None = None,
    method: Method | None = None,
    landmarks: str | Path | None = None,
    mirror: Mirror | None = None,
    transform: Kind | None = None,
    model: str | Path | None = None,
    seed: int | None = None,
) -> Registered:
    """Find the stage, the transform and each nucleus's cell of fixed specimens in a target.

    A specimen that does not fit is recorded as failed, and gets no matches. Options are remembered for each
    specimen and target, and a specimen for which nothing has changed is left as it is.

    Args:
        specimens: Fixed specimens. By default all, except the target and its members.
        to: The target: a canonical, live or fixed specimen. By default the only canonical one.
        method: `joint` (the default), or one of the published methods.
        landmarks: A table of nuclei (`id`) whose cells in the target (`cell`) are known, with a `specimen`
            column if there are several. "" forgets those given before.
        mirror: Whether the specimens are mirror images of the target. `auto` (the default) finds out.
        transform: The kind of transform to store. By default `bspline`.
        model: The weights for the dgmc methods, from `embryodb train match`.
        seed: For the random parts, by default 0. One seed always gives the same result.
    """
    given: dict[str, Any] = {"method": method, "mirror": mirror, "transform": transform}
    for (option, value), kind in zip(given.items(), (Method, Mirror, Kind), strict=True):
        if value is not None:
            require_choice(f"--{option}", value, kind)
    if seed is not None and seed < 0:
        raise EmbryoDBError(f"The seed must not be negative, as {seed} is.")
    to = _only_canonical(open(atlas).snapshot) if to is None else to
    files = {"landmarks": landmarks and str(landmarks), "model": model and str(model)}
    parameters = {"specimens": several(specimens), "to": to, **given, **files}
    given |= {"seed": seed, "model": str(Path(model).expanduser().absolute()) if model else None}
    # More threads only slow these small matrices down, and would make the last digits depend on the machine.
    with transaction(atlas, "register", parameters, seed=seed or 0) as run, threadpool_limits(1):
        snapshot = run.snapshot
        to = snapshot.require(to)
        lineages = _read_specimens(snapshot, several(specimens), to)
        models = cache(lambda: Models(read_target(snapshot, to)))
        marks = read_landmarks(Path(landmarks), lineages, models().target.lineage) if landmarks else {}
        outcomes, unchanged = {}, []
        for name, lineage in progress(lineages.items(), "Registering"):
            own = {"landmarks": None if landmarks is None else marks.get(name, [])}
            chosen = _settled(run, name, to, given | own)
            options = asdict(chosen) | {"model": chosen.model and Path(chosen.model)}
            if run.is_current(Key("registrations", name, target=to), lineage_keys(name, to), options):
                outcomes[name] = read_outcome(snapshot, name, to)
                unchanged.append(name)
            else:
                found = _identified(snapshot, name, lineage, to, models(), chosen)
                outcomes[name] = write_registration(
                    run, name, lineage, to, models().target, found, chosen.method
                )
    unit = "µm" if read_specimen(snapshot, to).space_calibrated else "voxels"
    return Registered(to, outcomes, unit, len(snapshot.read("frames", to)) > 1, tuple(unchanged))


def _settled(run: Transaction, name: str, to: str, given: dict[str, Any]) -> Choices:
    defaults = asdict(Choices()).items()
    chosen = Choices(
        **{option: settle(run, name, option, given[option], usual, to) for option, usual in defaults}
    )
    if not (learned := chosen.method.startswith("dgmc")) and not given["model"]:
        remember(run, name, "model", None, to)
        return replace(chosen, model=None)
    if not (learned and chosen.model):
        raise EmbryoDBError(
            "The dgmc methods, and only they, take --model: a file from `embryodb train match`."
        )
    if not Path(chosen.model).is_file():
        raise EmbryoDBError(
            f"{chosen.model} does not exist. Give --model a file from `embryodb train match`."
        )
    return chosen


def _identified(
    snapshot: Snapshot, name: str, lineage: Lineage, to: str, models: Models, chosen: Choices
) -> Registration | Failure:
    target, clock = models.target, read_specimen(snapshot, to)
    cloud = PointCloud.of(lineage, labels_of(chosen.landmarks, name, lineage, target.lineage))
    declared = read_specimen(snapshot, name).stage if len(target.usable) > 1 else None
    stage = declared if clock.start_time is not None and clock.time_calibrated else None
    found = identify(
        cloud, models, stage=stage, mirror=chosen.mirror, transform=chosen.transform, seed=chosen.seed
    )
    if isinstance(found, Failure):
        return found
    if chosen.method != "joint":
        model = Path(chosen.model) if chosen.model else None
        found = identify_by_published_method(
            cloud, target, found, chosen.method, chosen.transform, model, chosen.seed
        )
    if stage != declared:
        unused = "Its declared stage was not used: the target's start time or frame interval is not known."
        found = replace(found, notes=(*found.notes, unused))
    return found


def _only_canonical(snapshot: Snapshot) -> str:
    names = [name for name in snapshot.specimens if read_specimen(snapshot, name).kind == "canonical"]
    if len(names) != 1:
        raise EmbryoDBError(f"Name the target with --to: one of {listing(names or snapshot.specimens, 10)}.")
    return names[0]


def _read_specimens(snapshot: Snapshot, names: list[str], to: str) -> dict[str, Lineage]:
    pooled = {to, *(part["specimen"] for part in snapshot.parts("members", target=to))}
    if not names:
        everything = (name for name in snapshot.specimens if name not in pooled)
        if not (names := [name for name in everything if read_specimen(snapshot, name).kind == "fixed"]):
            raise EmbryoDBError(f"There is no fixed specimen to register onto {to}. Import one with --fixed.")
    found = {}
    for name in map(snapshot.require, names):
        lineage = found[name] = read_lineage(snapshot, name, renamed=False)
        if name in pooled:
            fault = (
                "is the target itself" if name == to else f"was pooled into {to}, and has its matches already"
            )
            raise EmbryoDBError(f"{name} {fault}. Leave it out.")
        if not len(lineage):
            raise EmbryoDBError(f"{name} has no nuclei yet. Give it masks with `embryodb add-labels`.")
        lineage.require_positions(name, "register")
        if lineage.frame.min() < lineage.frame.max():
            raise EmbryoDBError(
                f"{name} is a movie, and `register` takes fixed specimens. Use `embryodb pool`."
            )
        check_cloud(lineage.position, name, lineage.source_ids)
    return found
