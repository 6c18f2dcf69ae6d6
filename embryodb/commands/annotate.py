"""The `annotate` command."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.import_.reading import in_micrometres, in_minutes
from embryodb.commands.import_.sample import Sample, column_entries, own_column, parse, with_columns
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.options import require_choice, several
from embryodb.core.report import Message
from embryodb.store.choices import Role, all_choices, choice, remember
from embryodb.store.images import restate_calibrations
from embryodb.store.specimens import (
    Specimen,
    annotations_of,
    read_specimen,
    read_uncurated,
    write_lineage,
    write_specimen,
)
from embryodb.store.transaction import Transaction

_CALIBRATION = {"voxel_size", "frame_minutes", "start_time"}


def annotate(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    species: str | None = None,
    replicate: str | None = None,
    temperature: str | float | None = None,
    stage: str | float | None = None,
    start_time: str | float | None = None,
    frame_minutes: str | float | None = None,
    voxel_size: str | float | tuple[float, ...] | None = None,
    rescale: bool = False,
    role: Role | Literal[""] | None = None,
    set: str | Sequence[str] | Mapping[str, object] = (),
) -> Message:
    """Correct specimens' metadata. A new temperature, stage or calibration retires what was derived from them.

    What is said here outlasts `import --replace`, and for a canonical specimen a new `pool`.

    Args:
        specimens: Those to change.
        species: Free text. An empty text clears it, as it does the next four.
        replicate: Free text.
        temperature: At which it developed, in degrees Celsius.
        stage: A fixed specimen's age: minutes, or a time such as 16h.
        start_time: From fertilisation to the first frame. Its times are shifted.
        frame_minutes: The time between frames. Its times are worked out anew.
        voxel_size: Z,Y,X in micrometres, in place of the one given at import. Its positions are scaled.
        rescale: Apply --voxel-size although its positions were imported as micrometres.
        role: For every pool: `member` to be averaged, `compared` to be matched only, or `control` for a blank
            stain. An empty text forgets the role.
        set: A column of your own, as NAME=VALUE; NAME= clears it. May be repeated.
    """
    options = {"species": species, "replicate": replicate, "temperature": temperature, "stage": stage}
    options |= {"start_time": start_time, "frame_minutes": frame_minutes}
    given = {
        option: None if value == "" else parse(option, value, "--" + option.replace("_", "-"))
        for option, value in {**options, "voxel_size": voxel_size}.items()
        if value is not None
    }
    own = dict(map(own_column, column_entries(set)))
    names = several(specimens)
    if role:
        require_choice("--role", role, Role)
    if not names or not (given or own or role is not None):
        raise EmbryoDBError(
            "Name the specimens and what to change, as in: annotate ATLAS embryo1 --temperature 20"
        )
    with transaction(atlas, "annotate", {"specimens": names, **given, "role": role, "set": own}) as run:
        for name in dict.fromkeys(map(run.snapshot.require, names)):
            about = read_specimen(run.snapshot, name)
            _annotate(run, about, given, own, rescale)
            if role is not None:
                _give_role(run, about, role)
    return Message(f"Annotated {listing(names)}." if run.changed else "That is what the atlas already says.")


def _annotate(
    run: Transaction, old: Specimen, given: dict[str, Any], own: dict[str, object], rescale: bool
) -> None:
    columns = with_columns(old.own, own)
    fields = {
        "temperature_c" if name == "temperature" else name: given[name]
        for name in given.keys() - _CALIBRATION
    }
    new = replace(old, **fields, own={name: value for name, value in columns.items() if value is not None})
    if old.kind == "canonical" and given.keys() - {"species", "replicate"}:
        raise EmbryoDBError(
            f"{old.specimen} takes its units and times from its members. Annotate them, and pool again."
        )
    rewritten = False
    if given.keys() & _CALIBRATION:
        new, rewritten = _recalibrate(run, new, given, rescale)
    material = replace(new, species=old.species, replicate=old.replicate, own=old.own) != old
    if new != old:
        write_specimen(run, new, same_content=not material)
        said = {*(choice(run.snapshot, old.specimen, "annotations") or ()), *given, "own"}
        remember(run, old.specimen, "annotations", annotations_of(new, said))
    if rewritten or new.voxel_size != old.voxel_size:
        restate_calibrations(run, old.specimen)
    for option in given.keys() & _CALIBRATION:
        remember(run, old.specimen, option, given[option] if option != "voxel_size" else new.voxel_size)
    if rescale and "voxel_size" in given:
        remember(run, old.specimen, "rescale", True)


def _give_role(run: Transaction, about: Specimen, role: str) -> None:
    name = about.specimen
    if about.kind == "canonical":
        raise EmbryoDBError(f"{name} is a canonical specimen. Only an imported one has a role.")
    earlier = all_choices(run.snapshot, name, "role")
    for key in (key for key in earlier if key.target and earlier[key] != role):
        remember(run, name, "role", None, key.target)
    remember(run, name, "role", role or None)


def _recalibrate(
    run: Transaction, about: Specimen, given: dict[str, Any], rescale: bool
) -> tuple[Specimen, bool]:
    """Scale the stored lineage by how far the new calibration is from the old, and tell whether it was."""
    stored = lineage = read_uncurated(run.snapshot, about.specimen)
    size, old_size = given.get("voxel_size"), about.voxel_size
    start_time = given.get("start_time", about.start_time)
    if size:
        lineage.require_positions(about.specimen, "--voxel-size")
    if size and math.isnan(size[0]) and lineage.is_flat:  # flat data need no Z
        size = (old_size[0] if old_size else 1.0, *size[1:])
    sample = Sample(Path(), frame_minutes=given.get("frame_minutes"), start_time=start_time)
    try:
        if size and list(size) != old_size:
            z, y, x = (new / old for new, old in zip(size, old_size or (1, 1, 1), strict=True))
            lineage = in_micrometres(
                lineage, Sample(Path(), voxel_size=(z, y, x), rescale=rescale or bool(old_size))
            )
            _scale_meshes(run, about.specimen, (x, y, z))
        timed = in_minutes(lineage, sample)
    except EmbryoDBError as error:
        raise EmbryoDBError(f"{about.specimen}: {error}") from error
    if rewritten := lineage is not stored or timed.times.tolist() != stored.times.tolist():
        write_lineage(run, about.specimen, timed, same_nuclei=True)
    return replace(
        about,
        start_time=start_time,
        voxel_size=list(size) if size else old_size,
        space_calibrated=timed.space != "unknown",
        time_calibrated=timed.time_calibrated,
    ), rewritten


def _scale_meshes(run: Transaction, specimen: str, factors: tuple[float, float, float]) -> None:
    for part in run.snapshot.parts("meshes", specimen):
        meshes = run.snapshot.read("meshes", specimen, name=part["name"])
        vertices = [(flat.reshape(-1, 3) * factors).ravel() for flat in meshes["vertices"].to_numpy()]
        columns = {name: meshes[name] for name in meshes.column_names} | {"vertices": vertices}
        run.put("meshes", columns, specimen=specimen, name=part["name"])
