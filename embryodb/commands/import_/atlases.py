"""Import what is already in the atlas's own tables: a reference, or another atlas."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from embryodb.atlas import open, transaction
from embryodb.commands.import_.command import Imported
from embryodb.commands.import_.planning import Names, is_atlas
from embryodb.commands.import_.sample import Sample, with_columns
from embryodb.commands.references import store_reference, stored_references
from embryodb.commands.rename import with_names
from embryodb.core.errors import EmbryoDBError, requesting
from embryodb.core.progress import progress
from embryodb.formats import reference
from embryodb.formats.files import reading
from embryodb.formats.images import address_of
from embryodb.spec import FORMAT_VERSION, IMAGES, TABLES, Key, Part
from embryodb.store.commit import is_given
from embryodb.store.genes import measured_genes
from embryodb.store.parquet import read_part
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import check_name, read_specimen, write_specimen
from embryodb.store.transaction import Transaction
from embryodb.store.validation import image_fault, manifest_findings
from embryodb.store.zarr_writer import missing_shards

APPLICABLE = {"file", "name", "only", "replace", "species", "replicate", "own", "place"}


def import_whole(run: Transaction, sample: Sample, names: Names) -> list[Imported]:
    """Stage a reference, or the chosen specimens of an atlas."""
    plain, atlas = vars(Sample(sample.file)), is_atlas(sample.file)
    given = {option for option, value in vars(sample).items() if value != plain[option]}
    if unused := given - (APPLICABLE if atlas else APPLICABLE - {"only"}):
        raise EmbryoDBError(
            f"--{min(unused).replace('_', '-')} does not apply to {'an atlas' if atlas else 'a reference'}, "
            "which is imported as it is. Leave it out."
        )
    if atlas:
        opened = open(address_of(sample.file) or sample.file)
        with closing(opened.snapshot) as source, _migrated(source) as tables:
            new, notes = _copy(run, tables, source, sample, names)
    else:
        path = reference.locate(sample.file)
        name = names.claim(replace(sample, name=sample.name or reference.name_of(path)))
        store_reference(run, name, reference.read(path), reference.source_of(path))
        new, notes = [name], Counter()
    staged = run.staged
    for name in new if given & {"species", "replicate", "own"} else ():
        old = read_specimen(staged, name)
        said = {key: getattr(sample, key) or getattr(old, key) for key in ("species", "replicate")}
        inputs = staged.inputs_of(staged.by_key[Key("specimens", name)])
        write_specimen(run, replace(old, **said, own=with_columns(old.own, sample.own)), inputs=inputs)
    kind = "atlas" if atlas else "reference"
    return [_imported(staged, name, kind, {} if place else notes) for place, name in enumerate(new)]


@contextmanager
def _migrated(source: Snapshot) -> Iterator[Snapshot]:
    """An atlas's tables in the current format. Those of an older one are migrated in a copy."""
    if source.manifest["version"] >= FORMAT_VERSION:
        yield source
        return
    with TemporaryDirectory() as folder:
        files = {part["path"]: part for key, part in source.by_key.items() if key.table != IMAGES}
        for part in files.values():
            (copy := Path(folder, part["path"])).parent.mkdir(parents=True, exist_ok=True)
            with reading(source.locate(part), "a table"), source.open_file(part) as file:
                copy.write_bytes(file.read())
        for name in ("locks", "snapshots"):
            Path(folder, name).mkdir()
        Path(folder, "atlas.json").write_text(json.dumps(source.manifest), encoding="utf-8")
        with transaction(folder, "import", {}) as migrating:
            yield migrating.snapshot


def _copy(
    run: Transaction, source: Snapshot, images: Snapshot, sample: Sample, names: Names
) -> tuple[list[str], Counter[str]]:
    """Gives the new specimens' names, and what was left out."""
    if source.root == run.snapshot.root and sample.name is None:
        raise EmbryoDBError("this is the atlas itself. To copy specimens within it, give --name.")
    if faults := list(manifest_findings(source)):
        raise EmbryoDBError(
            f"its atlas.json breaks the rule {faults[0][0]!r}. `embryodb validate` lists all damage."
        )
    here = {sha256: name for name, sha256 in stored_references(run.staged).items()}
    shared = {name: here[sha256] for name, sha256 in stored_references(source).items() if sha256 in here}
    chosen = [name for name in _chosen(source, sample.only) if name not in shared]
    if not chosen:
        raise EmbryoDBError("it has no specimen that is not here already.")
    renamed = {
        old: names.claim(replace(sample, name=check_name(_new_name(old, sample.name, len(chosen)))))
        for old in chosen
    }
    if not sample.only:  # what was said of specimens that are gone
        gone, taken = _mentioned(source) - {*source.specimens}, _mentioned(run.staged) | {*renamed.values()}
        unused = {old: _new_name(old, sample.name, 2) for old in gone}
        renamed |= {old: new for old, new in unused.items() if new not in taken}
    known = renamed | shared

    def moved(key: Key) -> Key:
        return key._replace(specimen=known.get(key.specimen or ""), target=known.get(key.target or ""))

    def is_known(key: Key) -> bool:
        return {key.specimen, key.target} - {None} <= known.keys()

    before, kept, notes = run.staged.by_key, {}, Counter[str]()
    for key, part in source.by_key.items():
        if key.table == "runs" or not is_known(key):
            continue
        if key.table != IMAGES and key.table not in TABLES:
            notes["parts of tables that this version does not know were left out"] += 1
        elif key.specimen in renamed or moved(key) not in before:
            kept[key] = part
    # A reference that both atlases have stands for itself, in the parts that came from its file.
    standing = {
        key
        for key, part in source.by_key.items()
        if key.specimen in shared
        and moved(key) in before
        and part["stage"] == before[moved(key)]["stage"] == "import"
    }
    while lacking := [
        key
        for key, part in kept.items()
        if any(
            one not in kept and one not in standing
            if one in source.by_key
            else is_known(one) and one.specimen in shared and moved(one) in before
            for one in source.inputs_of(part)
        )
    ]:
        for key in lacking:
            del kept[key]
    for key, part in source.by_key.items():
        if key not in kept and key.specimen in chosen and key.table in TABLES and key.table != "cell_anchors":
            what = "curation and choices" if is_given(key) else f"results of {part['stage']}"
            notes[f"tables of {what} involve other specimens, and were left out"] += 1

    for new in renamed.values():
        run.clear(new)
    incoming = {moved(key): key for key in kept}
    for key in (key for key in before if is_given(key) and key.specimen in renamed.values()):
        if key.table == "choices":
            run.delete(key)
        elif key.table not in ("anchors", "cell_anchors") and not (
            key in incoming
            and run.read(key).drop_columns("specimen").equals(_curation(source, incoming[key]))
        ):
            raise EmbryoDBError(
                f"this atlas has {key.table} of its own for '{key.specimen}', which would be lost. "
                "Give another --name, or first run `embryodb remove` on it with --curation."
            )
    for key, part in progress(kept.items(), "Copying"):
        inputs = [moved(one) for one in source.inputs_of(part) if is_known(one)]
        if key.table == IMAGES:
            _copy_image(run, images, moved(key), part, inputs)
        else:
            _copy_table(run, source, moved(key), part, inputs, known)
        run.credit(moved(key), part["stage"])
    return [renamed[old] for old in chosen], notes


def _mentioned(snapshot: Snapshot) -> set[str]:
    return {name for key in snapshot.by_key for name in (key.specimen, key.target) if name}


def _curation(source: Snapshot, key: Key) -> pa.Table:
    return read_part(source, source.by_key[key]).drop_columns("specimen")


def _chosen(source: Snapshot, only: tuple[str, ...]) -> list[str]:
    """A pool brings its members."""
    chosen = set(map(source.require, only or source.specimens))
    parts = [part for name in chosen for part in source.parts("cells", name)]
    chosen |= {str(key.specimen) for part in parts for key in source.inputs_of(part)}
    return [name for name in source.specimens if name in chosen]


def _new_name(old: str, name: str | None, count: int) -> str:
    return old if name is None else name if count == 1 else f"{name}_{old}"


def _copy_table(
    run: Transaction, source: Snapshot, key: Key, part: Part, inputs: list[Key], names: Mapping[str, str]
) -> None:
    table, specimen, gene, target, name = key
    with reading(source.locate(part), f"the table {table}"):
        try:
            rows = with_names(table, read_part(source, part), names)
            if order := TABLES[table].order:
                rows = rows.sort_by([(column, "ascending") for column in order])
            run.put(table, rows, specimen=specimen, gene=gene, target=target, name=name, inputs=inputs)
        except pa.ArrowException as error:
            raise ValueError(error) from error


def _copy_image(run: Transaction, source: Snapshot, key: Key, part: Part, inputs: list[Key]) -> None:
    """A linked image stays linked."""
    group: Path | str = source.locate(part)
    if "path" in part:
        if fault := image_fault(source, part):
            raise EmbryoDBError(f"the {key} is damaged: {fault}.")
        copy = run.workspace(f"import of {key} by {run.run}") / "image"
        if source.filesystem:
            with requesting(str(group)):
                _download(source, part, copy)
        elif any(map(_is_special, (Path(group).parent, Path(group), *Path(group).rglob("*")))):
            raise EmbryoDBError(f"the {key} holds links to other files, which are not followed.")
        else:
            shutil.copytree(group, copy, copy_function=shutil.copyfile)
        group = copy
    assert key.specimen and key.name
    attributes = part.get("attributes")
    run.put_image(
        group, specimen=key.specimen, name=key.name, target=key.target, attributes=attributes, inputs=inputs
    )
    if isinstance(group, Path):
        group.parent.rmdir()


def _is_special(path: Path) -> bool:
    return path.is_symlink() or not (path.is_file() or path.is_dir())


def _download(source: Snapshot, part: Part, copy: Path) -> None:
    """A server need not list its folders, so the metadata that has come says which files are next."""
    assert source.filesystem
    wanted = ["zarr.json", *["labels/zarr.json"] * bool(part.get("attributes", {}).get("masks"))]
    while wanted:
        for name in wanted:
            if not (path := (copy / name).resolve()).is_relative_to(copy.resolve()) or path.exists():
                raise ValueError(f"it names the file {name!r}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source.filesystem.cat_file(f"{source.locate(part)}/{name}"))
        wanted = missing_shards(copy)


def _imported(staged: Snapshot, name: str, kind: str, notes: Mapping[str, int]) -> Imported:
    about, parent = read_specimen(staged, name), staged.read("cells", name, columns=["parent"])["parent"]
    frames, nuclei = (staged.row_count(key, name) for key in ("frames", "nuclei"))
    return Imported(
        specimen=name,
        kind=about.kind,
        frames=frames,
        nuclei=nuclei,
        links=nuclei - parent.null_count,
        divisions=int((np.unique(parent.drop_null().to_numpy(), return_counts=True)[1] > 1).sum()),
        genes=tuple(measured_genes(staged, name)),
        space_calibrated=about.space_calibrated or about.kind == "canonical",
        time_calibrated=about.time_calibrated or about.kind == "canonical",
        source=kind,
        notes=notes,
    )
