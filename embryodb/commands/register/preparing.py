"""Choose the target and the specimens, and give them what they lack: an import, nuclei or links."""

from pathlib import Path

import embryodb
from embryodb.atlas import AtlasLike, folder_of, open, transaction
from embryodb.commands.references import store_reference, stored_references
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.formats import reference
from embryodb.formats.images import address_of
from embryodb.spec import IMAGES
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_specimen
from embryodb.store.transaction import DEFERRED


def prepare(
    atlas: AtlasLike, asked: list[str], to: str | Path | None
) -> tuple[str, list[str], tuple[str, ...]]:
    """The target, the specimens, and the reports of the commands that were run. Each makes its own commit."""
    with open(folder_of(atlas)) as latest:
        snapshot = latest.snapshot
        target, file = _target(snapshot, _only_canonical(snapshot) if to is None else to)
        loaded = file and reference.read(file)
        frames = len(loaded.tables["frames"]) if loaded else _rows(snapshot, "frames", target)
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
    if bare := [name for name in images if not _rows(snapshot, "nuclei", name)]:
        done.append(str(embryodb.segment(atlas, bare)))
    with open(folder_of(atlas)) as latest:
        unlinked = [name for name in names if _is_unlinked(latest.snapshot, name)]
    if unlinked:
        done.append(str(embryodb.track(atlas, unlinked)))
    return target, names, tuple(done)


def _rows(snapshot: Snapshot, table: str, specimen: str) -> int:
    return sum(part["rows"] for part in snapshot.parts(table, specimen))


def _is_unlinked(snapshot: Snapshot, name: str) -> bool:
    if _rows(snapshot, "cells", name) != _rows(snapshot, "nuclei", name):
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
