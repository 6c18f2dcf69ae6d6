"""Read and check a study's TOML file."""

import difflib
import glob
import inspect
import tomllib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import embryodb
from embryodb.errors import EmbryoDBError, listing
from embryodb.importing.sample import Sample, parse
from embryodb.importing.sheet import read_sheet

Options = dict[str, Any]

ONCE = ("segment", "track", "pool", "register", "express")
REPEATED = ("curate", "map_scrna")
_NEEDS = {"curate": ("specimen",), "map_scrna": ("counts",)}
_IMPORT = [field.name for field in fields(Sample) if field.name not in ("place", "replace")]


@dataclass(frozen=True)
class Study:
    atlas: Path
    samples: list[Sample]
    once: dict[str, Options]  # by stage; without those that are switched off
    repeated: dict[str, list[Options]]


def read_study(path: Path) -> Study:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise EmbryoDBError(f"{path} cannot be read as TOML: {cause}.") from error
    folder = path.resolve().parent
    top = _known(content, ("atlas", "sheet", "import", "specimen", *ONCE, *REPEATED), str(path))
    shared = _sample_options(top.get("import", {}), folder, f"{path}, [import]")
    samples = read_sheet(folder / str(top["sheet"]), shared) if "sheet" in top else []
    for number, entry in enumerate(_several(top.get("specimen", [])), 1):
        samples += _samples(entry, shared, folder, f"{path}, specimen {number}")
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

    return Study(
        folder / Path(str(top.get("atlas", path.stem + ".atlas"))).expanduser(),
        samples,
        {stage: options(stage, top.get(stage, True)) for stage in ONCE if top.get(stage) is not False},
        {stage: [options(stage, entry) for entry in _several(top.get(stage, []))] for stage in REPEATED},
    )


def _several(entries: object) -> list[Any]:
    return entries if isinstance(entries, list) else [entries]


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
    parsed = {name: parse(name, value, f"{where}, {name}") for name, value in options.items()}
    located = {name: folder / value if isinstance(value, Path) else value for name, value in parsed.items()}
    texts = {name: value if type(value) in (int, float) else str(value) for name, value in own.items()}
    return located | ({"own": texts} if own else {})


def _samples(entry: object, shared: Options, folder: Path, where: str) -> list[Sample]:
    """One for each file that a pattern matches. One that matches none fails later, and alone."""
    given = _sample_options(entry, folder, where)
    options = shared | given | {"own": shared.get("own", {}) | given.get("own", {})}
    if not (file := options.pop("file", None)):
        raise EmbryoDBError(f"{where}: it has no `file`. Add one.")
    pattern = str(file.relative_to(folder) if file.is_relative_to(folder) else file)
    matched = [] if file.exists() else sorted(glob.glob(pattern, root_dir=folder))
    return [Sample(folder / match, **options, place=where) for match in matched or [file]]


def _stage_options(stage: str, given: object, folder: Path, where: str) -> Options:
    if given is True or given == {}:
        given = {}
        if stage not in _NEEDS:
            return {}
    parameters = {
        name: parameter.annotation
        for name, parameter in inspect.signature(getattr(embryodb, stage)).parameters.items()
        if name not in ("atlas", "scheduler")
        and (parameter.kind != parameter.VAR_POSITIONAL or stage == "pool")
    }
    options = _known(given, parameters, where)
    if missing := [name for name in _NEEDS.get(stage, ()) if name not in options]:
        raise EmbryoDBError(f"{where}: it has no `{missing[0]}`. Add one.")
    for name, value in options.items():
        kind = str(parameters[name])
        if "Sequence" in kind or name == "specimens":
            options[name] = _several(value)
        elif "Path" in kind and (name != "gene_names" or (folder / str(value)).exists()):  # or else a column
            options[name] = folder / Path(str(value)).expanduser()
    return options
