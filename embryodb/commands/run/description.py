"""Read and check a study's TOML file."""

import datetime
import difflib
import glob
import inspect
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

import embryodb
from embryodb.commands.import_.sample import Sample, parse, read_sheet
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.options import several
from embryodb.core.text import bytes_text
from embryodb.formats.images import address_of

Options = dict[str, Any]

LARGEST = 10_000_000  # bytes of a study file
ONCE = ("segment", "track", "pool", "register", "express")
REPEATED = ("curate", "map_scrna", "compare")
_NEEDS = {"curate": ("specimen",), "map_scrna": ("counts",), "compare": ("by", "control")}
_IMPORT = [field.name for field in fields(Sample) if field.name not in ("place", "replace")]


@dataclass(frozen=True)
class Study:
    atlas: Path
    samples: list[Sample]
    once: dict[str, Options]  # by stage; without those that are switched off
    repeated: dict[str, list[Options]]


def read_study(path: Path) -> Study:
    try:
        if path.stat().st_size > LARGEST:
            raise ValueError(f"it is larger than {bytes_text(LARGEST)}. List the specimens in a `sheet`")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError as error:
        raise EmbryoDBError(f"{path} cannot be read as TOML: it is nested too deeply.") from error
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        escapes = isinstance(error, tomllib.TOMLDecodeError) and re.search("Unescaped|hex value", str(error))
        cure = " Put a path with backslashes in single quotes." if escapes else ""
        raise EmbryoDBError(f"{path} cannot be read as TOML: {cause}.{cure}") from error
    folder = path.resolve().parent
    top = _known(content, ("atlas", "sheet", "import", "specimen", *ONCE, *REPEATED), str(path))
    shared = _sample_options(top.get("import", {}), folder, f"{path}, [import]")
    own = shared.pop("own", {})
    sheets = [folder / _path(sheet, f"{path}, sheet") for sheet in several(top.get("sheet", []))]
    samples = [sample for sheet in sheets for sample in read_sheet(sheet, shared)]
    for number, entry in enumerate(_entries(top, "specimen"), 1):
        samples += _samples(entry, shared, folder, f"{path}, specimen {number}")
    samples = [replace(sample, own=own | dict(sample.own)) for sample in samples]
    if not samples:
        raise EmbryoDBError(f"{path} lists no specimen. Add a [[specimen]] with a `file`, or a `sheet`.")
    if repeats := [
        name for name, count in Counter(sample.specimen for sample in samples).items() if count > 1
    ]:
        raise EmbryoDBError(
            f"{path}: several files would be the specimen {listing(repeats)}. Give each a `name`."
        )

    def options(stage: str, given: object) -> Options:
        return _stage_options(stage, given, folder, f"{path}, [{stage.replace('_', '-')}]")

    repeated = {stage: [options(stage, entry) for entry in _entries(top, stage)] for stage in REPEATED}
    names = [entry.get("name", entry["by"]) for entry in repeated["compare"]]
    if len(set(names)) < len(names):
        raise EmbryoDBError(f"{path}, [compare]: two comparisons would have one name. Give each a `name`.")
    _check_curation(repeated["curate"], f"{path}, [curate]")
    return Study(
        folder / _path(top.get("atlas", path.stem + ".atlas"), f"{path}, atlas"),
        samples,
        {stage: options(stage, top.get(stage, True)) for stage in ONCE if top.get(stage) is not False},
        repeated,
    )


def _entries(top: Options, name: str) -> list[Any]:
    """Those of a `[[name]]`, or the one of a `[name]`."""
    entries = top.get(name) or []
    return entries if isinstance(entries, list) else [entries]


def _path(value: object, where: str) -> Path:
    if not isinstance(value, str) or not value.strip() or "://" in value:
        raise EmbryoDBError(f"{where}: {value!r} is no local path. Give one in quotes.")
    return Path(value).expanduser()


def _check_curation(entries: list[Options], where: str) -> None:
    kinds = ("names", "links", "states", "annotations", "axes")
    if not all(entry.keys() & kinds for entry in entries):
        raise EmbryoDBError(
            f"{where}: it has no `names`, `links`, `states`, `annotations` or `axes`. Add one."
        )
    given = Counter((kind, entry["specimen"]) for entry in entries for kind in kinds if kind in entry)
    for (kind, specimen), count in given.items():
        if count > 1:
            raise EmbryoDBError(f"{where}: {specimen} has {count} files of {kind}. Merge them into one.")


def _known(table: object, names: Collection[str], where: str) -> Options:
    """A table's entries under their Python names. Letter case does not matter, nor `-` for `_`."""
    if not isinstance(table, Mapping):
        raise EmbryoDBError(f"{where}: this must be a table of options, not {table!r}.")
    found = {}
    for word, value in table.items():
        name = word.lower().replace("-", "_")
        name = next((known for known in names if known in (name, name.removesuffix("s"))), name)
        if name not in names or name in found:
            close = difflib.get_close_matches(name, names, n=1)
            cure = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(names)}."
            if name in (*ONCE, "atlas", "sheet"):
                cure = "Move it to the top of the file, above every [section]."
            raise EmbryoDBError(
                f"{where}: {word!r} is " + ("given twice." if name in found else f"no option. {cure}")
            )
        found[name] = value
    return found


def _sample_options(table: object, folder: Path, where: str) -> Options:
    options = _known(table, _IMPORT, where)
    own = options.pop("own", {})
    if not isinstance(own, dict) or any(isinstance(value, list | dict) for value in own.values()):
        raise EmbryoDBError(f'{where}: `own` takes texts and numbers, as in own = {{strain = "N2"}}.')
    parsed = {}
    for name, value in options.items():
        listed = isinstance(value, list) and name in ("gene", "voxel_size", "split_by")
        if any(isinstance(one, list | dict) for one in (value if listed else [value])):
            raise EmbryoDBError(f"{where}, {name}: {value!r} is not one text or number. Correct it.")
        words = list(map(str, value)) if listed else str(value)
        parsed[name] = parse(name, words, f"{where}, {name}")
    local = {name for name, value in parsed.items() if isinstance(value, Path) and not address_of(value)}
    located = parsed | {name: folder / parsed[name] for name in local}
    texts = {name: value if type(value) in (int, float) else str(value) for name, value in own.items()}
    return located | ({"own": texts} if own else {})


def _samples(entry: object, shared: Options, folder: Path, where: str) -> list[Sample]:
    """One for each file that a pattern matches. One that matches none fails later, and alone."""
    for word, files in entry.items() if isinstance(entry, dict) else ():
        if word.lower() in ("file", "files") and isinstance(files, list):
            assert isinstance(entry, dict)
            return [
                sample for file in files for sample in _samples(entry | {word: file}, shared, folder, where)
            ]
    options = shared | _sample_options(entry, folder, where)
    if (file := options.pop("file", folder)) == folder:
        raise EmbryoDBError(f"{where}: it has no `file`. Add one.")
    pattern = str(file.relative_to(folder) if file.is_relative_to(folder) else file)
    matched = [] if file.exists() else sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    return [Sample(folder / match, **options, place=where) for match in matched or [file]]


def _stage_options(stage: str, given: object, folder: Path, where: str) -> Options:
    """In the types of the stage's function, and without those that only repeat its defaults."""
    if (given is True or given == {}) and stage not in _NEEDS:
        return {}  # without importing the stage
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(getattr(embryodb, stage), eval_str=True).parameters.items()
        if name not in ("atlas", "scheduler", "accept_conflicts")
        and (parameter.kind != parameter.VAR_POSITIONAL or stage == "pool")
    }
    options = _known(given, parameters, where)
    if missing := [name for name in _NEEDS.get(stage, ()) if name not in options]:
        raise EmbryoDBError(f"{where}: it has no `{missing[0]}`. Add one.")
    typed = {name: _typed(parameters[name], value, folder, where) for name, value in options.items()}
    return {name: value for name, value in typed.items() if value != parameters[name].default}


def _typed(parameter: inspect.Parameter, value: object, folder: Path, where: str) -> object:
    kind = Sequence[str] if parameter.kind == parameter.VAR_POSITIONAL else parameter.annotation
    if "Sequence" in str(kind):
        value = tuple(several(value))
    elif isinstance(value, datetime.time):
        value = str(value)
    elif isinstance(value, bool) and "'yes'" in str(kind):
        value = "yes" if value else "no"
    elif parameter.name == "to":  # a specimen, or a reference by its name, URL or path
        return folder / str(value) if (folder / str(value)).is_file() else str(value)
    elif "Path" in str(kind):
        path = folder / _path(value, f"{where}, {parameter.name}")
        return path if parameter.name != "gene_names" or path.exists() else value  # or else a column
    try:
        strict = isinstance(value, bool)  # or true would be the number 1
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(
            value, strict=strict
        )
    except ValidationError as error:
        cause = error.errors()[0 if strict else -1]["msg"].removeprefix("Input ")
        raise EmbryoDBError(f"{where}, {parameter.name}: {value!r} {cause}. Correct it.") from error
