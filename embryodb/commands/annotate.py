"""The `annotate` and `remove` commands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.import_.calibration import in_micrometres, in_minutes
from embryodb.commands.import_.sample import Sample, parse
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.options import several
from embryodb.spec import TABLES
from embryodb.store.specimens import Specimen, read_lineage, read_specimen, write_lineage, write_specimen
from embryodb.store.transaction import Transaction

_CALIBRATION = {"voxel_size", "frame_minutes", "start_time"}


def annotate(
    atlas: AtlasLike,
    *specimens: str,
    species: str | None = None,
    replicate: str | None = None,
    temperature: str | float | None = None,
    stage: str | float | None = None,
    start_time: str | float | None = None,
    frame_minutes: str | float | None = None,
    voxel_size: str | float | tuple[float, ...] | None = None,
    rescale: bool = False,
    set: Sequence[str] = (),
) -> str:
    """Correct specimens' metadata. A new temperature, stage or calibration retires what was derived from them.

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
        set: A column of your own, as NAME=VALUE; NAME= clears it. May be repeated.
    """
    options = {"species": species, "replicate": replicate, "temperature": temperature, "stage": stage}
    options |= {"start_time": start_time, "frame_minutes": frame_minutes}
    given = {
        option: None if value == "" else parse(option, value, "--" + option.replace("_", "-"))
        for option, value in {**options, "voxel_size": voxel_size}.items()
        if value is not None
    }
    own = dict(map(_own_column, several(set)))
    if not specimens or not (given or own):
        raise EmbryoDBError(
            "Name the specimens and what to change, as in: annotate ATLAS embryo1 --temperature 20"
        )
    with transaction(atlas, "annotate", {"specimens": specimens, **given, "set": own}) as run:
        for name in dict.fromkeys(specimens):
            _annotate(run, read_specimen(run.snapshot, name), given, own, rescale)
    return f"Annotated {listing(specimens)}." if run.changed else "That is what the atlas already says."


def _own_column(entry: str) -> tuple[str, object]:
    name, equals, text = (piece.strip() for piece in entry.partition("="))
    if not name or not equals:
        raise EmbryoDBError(f"--set {entry}: write it as NAME=VALUE.")
    if name.lower() in (column.name for column in TABLES["specimens"].columns):
        raise EmbryoDBError(
            f"--set {entry}: '{name}' is one of the atlas's columns. See `embryodb annotate --help`."
        )
    for number in (int, float):
        try:
            if str(number(text)) == text and abs(number(text)) < 2**53:  # so 007 and nan stay text
                return name, number(text)
        except ValueError:
            pass
    return name, text or None


def _annotate(
    run: Transaction, old: Specimen, given: dict[str, Any], own: dict[str, object], rescale: bool
) -> None:
    spelled = {name.lower(): name for name in old.own}
    columns = {**old.own, **{spelled.get(name.lower(), name): value for name, value in own.items()}}
    fields = {
        "temperature_c" if name == "temperature" else name: given[name]
        for name in given.keys() - _CALIBRATION
    }
    new = replace(old, **fields, own={name: value for name, value in columns.items() if value is not None})
    if given.keys() & _CALIBRATION:
        new = _recalibrate(run, new, given, rescale)
    material = replace(new, species=old.species, replicate=old.replicate, own=old.own) != old
    if old.kind == "canonical" and (material or given.keys() & _CALIBRATION):
        raise EmbryoDBError(
            f"{old.specimen} takes its units and times from its members. Annotate them, and pool again."
        )
    if new != old:
        write_specimen(run, new, same_content=not material)


def _recalibrate(run: Transaction, about: Specimen, given: dict[str, Any], rescale: bool) -> Specimen:
    """Scale the stored lineage by how far the new calibration is from the old."""
    stored = lineage = read_lineage(run.snapshot, about.specimen, features=True, renamed=False)
    size, old_size = given.get("voxel_size"), about.voxel_size
    start_time = given.get("start_time", about.start_time)
    if size and math.isnan(size[0]) and not lineage.position[:, 2].any():  # flat data need no Z
        size = (old_size[0] if old_size else 1.0, *size[1:])
    sample = Sample(
        Path(),
        rescale=rescale or bool(old_size),
        frame_minutes=given.get("frame_minutes"),
        start_time=start_time,
    )
    try:
        if size and list(size) != old_size:
            z, y, x = (new / old for new, old in zip(size, old_size or (1, 1, 1), strict=True))
            lineage = in_micrometres(lineage, replace(sample, voxel_size=(z, y, x)))
            _scale_meshes(run, about.specimen, (x, y, z))
        timed = in_minutes(lineage, sample)
    except EmbryoDBError as error:
        raise EmbryoDBError(f"{about.specimen}: {error}") from error
    if lineage is not stored or timed.times.tolist() != stored.times.tolist():
        write_lineage(run, about.specimen, timed)
    return replace(
        about,
        start_time=start_time,
        voxel_size=list(size) if size else old_size,
        space_calibrated=timed.space != "unknown",
        time_calibrated=timed.time_calibrated,
    )


def _scale_meshes(run: Transaction, specimen: str, factors: tuple[float, float, float]) -> None:
    for part in run.snapshot.parts("meshes", specimen):
        meshes = run.snapshot.read("meshes", specimen, name=part["name"])
        vertices = [(flat.reshape(-1, 3) * factors).ravel() for flat in meshes["vertices"].to_numpy()]
        columns = {name: meshes[name] for name in meshes.column_names} | {"vertices": vertices}
        run.put("meshes", columns, specimen=specimen, name=part["name"])


def remove(atlas: AtlasLike, *specimens: str, curation: bool = False) -> str:
    """Remove specimens, and retire what was derived from them. `undo` brings them back.

    Args:
        specimens: Those to remove.
        curation: Remove their curated names, links and states too. Otherwise these wait for a specimen of
            the same name.
    """
    if not specimens:
        raise EmbryoDBError("Name the specimens to remove. `embryodb info` lists them.")
    curated = [table.name for table in TABLES.values() if table.role == "curation" and curation]
    with transaction(atlas, "remove", {"specimens": specimens, "curation": curation}) as run:
        for name in specimens:
            if not any(run.snapshot.parts(table, name) for table in curated):
                run.snapshot.require(name)
            run.clear(name)
            for table in curated:
                run.drop(table, name)
    return f"Removed {listing(specimens)}."
