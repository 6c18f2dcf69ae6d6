"""The `register` command, which first gives the target and the specimens what they lack: an import, nuclei or links."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from threadpoolctl import threadpool_limits

import embryodb
from embryodb.atlas import AtlasLike, folder_of, open, transaction
from embryodb.commands.references import store_reference, stored_references
from embryodb.commands.register.landmarks import Landmarks, labels_of, read_landmarks
from embryodb.commands.register.stored import (
    Outcome,
    read_outcome,
    read_target,
    register_movie,
    write_registration,
)
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice, several
from embryodb.core.point_cloud import PointCloud, check_cloud
from embryodb.core.progress import progress
from embryodb.core.report import Record, Report
from embryodb.core.text import aligned
from embryodb.formats import reference
from embryodb.formats.images import address_of
from embryodb.registration.identification import (
    Failure,
    Kind,
    Mirror,
    Models,
    Registration,
    identify,
    identify_by_published_method,
)
from embryodb.spec import IMAGES, Key
from embryodb.store.annotations import has_annotations
from embryodb.store.choices import remember, settle
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import lineage_keys, read_lineage, read_specimen
from embryodb.store.transaction import DEFERRED, Transaction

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
    prepared: tuple[str, ...] = ()  # what was done first
    annotated: bool = False  # whether the target lends annotations

    def records(self) -> list[Record]:
        return [{"specimen": name, **asdict(outcome)} for name, outcome in self.outcomes.items()]

    def __str__(self) -> str:
        staged = self.movie and any(outcome.target_time is not None for outcome in self.outcomes.values())
        shown = ["specimen", "status", "mirrored", *["target_time"] * staged, "matched_share", "residual"]
        rows = [[record[key] for key in shown] for record in self.records()]
        rows = [[round(value, 2) if isinstance(value, float) else value for value in row] for row in rows]
        lines = [
            *self.prepared,
            f"Registered onto {self.target}:",
            aligned([*shown[:-1], f"residual ({self.unit})"], rows),
        ]
        lines += [f"{name}: {outcome.note}" for name, outcome in self.outcomes.items() if outcome.note]
        if self.unchanged:
            lines.append(f"Nothing had changed for {listing(self.unchanged, 10)}.")
        if self.annotated and any(outcome.status == "ok" for outcome in self.outcomes.values()):
            lines.append(
                "`cells` now has their names, and `cell_annotations` what is known of each, such as its tissue."
            )
        return "\n".join(lines)


def register(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    to: str | Path | None = None,
    method: Method | None = None,
    landmarks: str | Path | None = None,
    mirror: Mirror | None = None,
    transform: Kind | None = None,
    model: str | Path | None = None,
    seed: int | None = None,
) -> Registered:
    """Name the cells of specimens, by matching them to a reference or another target.

    A fixed specimen gets its stage, a transform and each nucleus's cell. A movie is matched through its tree.
    An image without nuclei is first segmented, and a movie without links tracked, with the default options.

    A specimen that does not fit is recorded as failed, and gets no matches. Options are remembered for each
    specimen and target, and a specimen for which nothing has changed is left as it is.

    Args:
        specimens: By default all fixed ones, except the target and its members; and the movies too, if the target
            is a reference or there is no fixed one.
        to: The target: a specimen; a built-in reference, such as celegans or phallusia; or the path or URL of a
            reference, which is then imported. By default the only canonical specimen. A movie needs a canonical one.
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
    to, names, prepared = prepare(atlas, several(specimens), to)
    files = {"landmarks": landmarks and str(landmarks), "model": model and str(model)}
    parameters = {"specimens": several(specimens), "to": to, **given, **files}
    given |= {"seed": seed, "model": str(Path(model).expanduser().absolute()) if model else None}
    # More threads only slow these small matrices down, and would make the last digits depend on the machine.
    with transaction(atlas, "register", parameters, seed=seed or 0) as run, threadpool_limits(1):
        snapshot = run.snapshot
        lineages = _read_specimens(snapshot, names, to)
        models = cache(lambda: Models(read_target(snapshot, to)))
        fixed = {name: lineage for name, lineage in lineages.items() if not _is_movie(lineage)}
        if not fixed and (landmarks or model or transform or method not in (None, "joint")):
            raise EmbryoDBError(
                "A movie is matched through its tree. Leave out all options but --to and --mirror."
            )
        marks = read_landmarks(Path(landmarks), fixed, models().target.lineage) if landmarks else {}
        outcomes, unchanged = {}, []
        for name, lineage in progress(lineages.items(), "Registering"):
            own = {"landmarks": None if landmarks is None else marks.get(name, [])}
            chosen = _settled(
                run,
                name,
                to,
                given | own if name in fixed else dict.fromkeys(given | own) | {"mirror": mirror},
            )
            inputs = lineage_keys(name, to) + [
                Key("curated_names", one) for one in (name, to) if name not in fixed
            ]
            options = asdict(chosen) | {"model": chosen.model and Path(chosen.model)}
            if run.is_current(Key("registrations", name, target=to), inputs, options):
                outcomes[name] = read_outcome(snapshot, name, to)
                unchanged.append(name)
            elif name not in fixed:
                outcomes[name] = register_movie(run, name, to, models().target, chosen.mirror, inputs)
            else:
                found = _identified(snapshot, name, lineage, to, models(), chosen)
                outcomes[name] = write_registration(
                    run, name, lineage, to, models().target, found, chosen.method
                )
    unit = "µm" if read_specimen(snapshot, to).space_calibrated else "voxels"
    annotated = has_annotations(snapshot, to)
    return Registered(
        to, outcomes, unit, len(snapshot.read("frames", to)) > 1, tuple(unchanged), prepared, annotated
    )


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


def _is_movie(lineage: Lineage) -> bool:
    return bool(lineage.frame.min() < lineage.frame.max())


def _read_specimens(snapshot: Snapshot, names: list[str], to: str) -> dict[str, Lineage]:
    found = {}
    for name in names:
        lineage = found[name] = read_lineage(snapshot, name, renamed=False)
        if not len(lineage):
            raise EmbryoDBError(
                f"{name} has no nuclei. Run `embryodb segment`, or give it masks with `add-labels`."
            )
        lineage.require_positions(name, "register")
        if not _is_movie(lineage):
            check_cloud(lineage.position, name, lineage.source_ids)
        elif read_specimen(snapshot, to).kind != "canonical" or len(snapshot.read("frames", to)) < 2:
            raise EmbryoDBError(
                f"{name} is a movie, which is registered to a reference or a pool of movies. {to} is neither. "
                "Use `embryodb pool` to match two movies."
            )
    return found


def prepare(
    atlas: AtlasLike, asked: list[str], to: str | Path | None
) -> tuple[str, list[str], tuple[str, ...]]:
    """The target, the specimens, and the reports of the commands that were run. Each makes its own commit."""
    with open(folder_of(atlas)) as latest:
        snapshot = latest.snapshot
        target, file = _target(snapshot, _only_canonical(snapshot) if to is None else to)
        loaded = file and reference.read(file)
        frames = len(loaded.tables["frames"]) if loaded else snapshot.row_count("frames", target)
        is_reference = bool(loaded) or target in stored_references(snapshot)
        names = _specimens(snapshot, asked, target, is_reference, frames > 1)
        images = [name for name in names if snapshot.parts(IMAGES, name, name="image")]
    done = []
    if file and loaded:
        with transaction(atlas, "import", {"files": [reference.source_of(file)]}) as run:
            store_reference(run, target, loaded, reference.source_of(file))
        done.append(f"Imported the reference {target}. The table reference_cards has its sources and terms.")
    if DEFERRED.get():  # a study has steps of its own for the rest
        return target, names, tuple(done)
    if bare := [name for name in images if not snapshot.row_count("nuclei", name)]:
        done.append(str(embryodb.segment(atlas, bare)))
    with open(folder_of(atlas)) as latest:
        unlinked = [name for name in names if _is_unlinked(latest.snapshot, name)]
    if unlinked:
        done.append(str(embryodb.track(atlas, unlinked)))
    return target, names, tuple(done)


def _is_unlinked(snapshot: Snapshot, name: str) -> bool:
    if snapshot.row_count("cells", name) != snapshot.row_count("nuclei", name):
        return False
    nuclei = snapshot.read("nuclei", name, columns=["frame", "x"])
    return len(nuclei["frame"].unique()) > 1 and not nuclei["x"].null_count


def _only_canonical(snapshot: Snapshot) -> str:
    names = [name for name in snapshot.specimens if read_specimen(snapshot, name).kind == "canonical"]
    if len(names) != 1:
        raise EmbryoDBError(
            f"Name the target with --to: one of {listing(names or snapshot.specimens, 10)}; "
            f"or a reference, such as {' or '.join(reference.built_in())}."
        )
    return names[0]


def _target(snapshot: Snapshot, to: str | Path) -> tuple[str, Path | None]:
    """Its name, and the reference that is still to be imported under it. A specimen comes before a file."""
    if (name := snapshot.specimen(str(to))) in snapshot.specimens:
        return name, None
    path = reference.locate(to)
    if not (path.is_file() or address_of(path)):
        try:
            return snapshot.require(name), None
        except EmbryoDBError as error:
            cure = f"Nor is it a file, a URL or a built-in reference ({listing(reference.built_in())})."
            if (path / "atlas.json").exists():
                cure = (
                    "To take a pool from that atlas, `import` it with --only, or `export` it as a reference."
                )
            raise EmbryoDBError(f"{error} {cure}") from None
    stored = {sha256: name for name, sha256 in stored_references(snapshot).items()}
    if stored and (same := stored.get(reference.digest(reference.fetch(path)))):
        return same, None
    if (name := snapshot.specimen(reference.name_of(path))) in snapshot.specimens:
        raise EmbryoDBError(
            f"The atlas has a specimen {name!r}, which is not the reference {to}. "
            "First `import` the reference, with another --name or with --replace."
        )
    return name, path


def _specimens(
    snapshot: Snapshot, asked: list[str], to: str, is_reference: bool, is_movie: bool
) -> list[str]:
    pooled = {
        part["specimen"] for part in snapshot.parts("members", target=to) if part["stage"] != "register"
    }
    for name in (names := list(dict.fromkeys(map(snapshot.require, asked)))):
        if name == to or name in pooled:
            fault = (
                "is the target itself" if name == to else f"was pooled into {to}, and has its matches already"
            )
            raise EmbryoDBError(f"{name} {fault}. Leave it out.")
    if names:
        return names
    kinds = {
        name: read_specimen(snapshot, name).kind for name in snapshot.specimens if name not in {to, *pooled}
    }
    wanted = {"fixed"}
    if is_reference or ("fixed" not in kinds.values() and read_specimen(snapshot, to).kind == "canonical"):
        wanted |= {"live"} if is_movie else set()
    names = [name for name, kind in kinds.items() if kind in wanted]
    if not (
        names := [name for name in names if not snapshot.read("nuclei", name, columns=["x"])["x"].null_count]
    ):
        raise EmbryoDBError(f"There is no fixed specimen or movie to register onto {to}. Import one.")
    return names
