"""A specimen's row, and its `Lineage` to and from the stored tables."""

import itertools
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Texts
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import Links, links_of, relink
from embryodb.core.lineage import Cells, Contacts, Lineage
from embryodb.spec import TABLES, Key
from embryodb.store.anchors import Members, anchor_cells, anchored_keys, carry
from embryodb.store.annotations import resolve_annotations
from embryodb.store.choices import choice, remember
from embryodb.store.curated_nuclei import with_curated_nuclei
from embryodb.store.curation import carry_canonical, resolve_names, retime_states, with_curated_links
from embryodb.store.snapshot import Snapshot
from embryodb.store.transaction import Transaction

LONGEST_NAME = 500


@dataclass(frozen=True)
class Specimen:
    """A row of `specimens`. Times are in minutes."""

    specimen: str
    kind: str  # live, fixed or canonical
    species: str | None = None
    temperature_c: float | None = None
    start_time: float | None = None
    stage: float | None = None
    replicate: str | None = None
    source: str | None = None
    space_calibrated: bool = True
    time_calibrated: bool = True
    voxel_size: list[float] | None = None
    own: Mapping[str, object] = field(default_factory=dict)  # users' own columns: text or numbers


def read_specimen(snapshot: Snapshot, specimen: str) -> Specimen:
    row = snapshot.read("specimens", snapshot.require(specimen)).to_pylist()[0]
    known = {name: row.pop(name) for name in TABLES["specimens"].names}
    return Specimen(**known, own=row)


def check_name(name: str) -> str:
    if not name.strip() or len(name) > LONGEST_NAME or not name.isprintable():
        raise EmbryoDBError(
            f"{name[:50]!r} cannot name a specimen. Use 1 to {LONGEST_NAME} printable characters."
        )
    return name


def annotations_of(specimen: Specimen, among: Container[str]) -> dict[str, object]:
    """The value of the choice `annotations`: fields that no stage but `compare` rests on."""
    return {name: getattr(specimen, name) for name in ("species", "replicate", "own") if name in among}


def write_specimen(
    transaction: Transaction, specimen: Specimen, *, inputs: Iterable[Key] = (), same_content: bool = False
) -> None:
    """Write a specimen's row. A canonical one gets back what `annotate` said of it, even after it was retired."""
    name = check_name(specimen.specimen)
    if transaction.stage != "annotate" and (said := choice(transaction.snapshot, name, "annotations")):
        if specimen.kind == "canonical":
            specimen = replace(specimen, **{**said, "own": {**specimen.own, **said["own"]}})
        else:
            remember(transaction, name, "annotations", annotations_of(specimen, said))
    known = {column: getattr(specimen, column) for column in TABLES["specimens"].names}
    own = {column: value for column, value in specimen.own.items() if value is not None}
    rows = {column: [value] for column, value in (known | _distinct(own, known)).items()}
    transaction.put("specimens", rows, specimen=name, inputs=inputs, same_content=same_content)


def lineage_keys(*specimens: str) -> list[Key]:
    """The inputs of whatever is derived from these specimens' lineages and metadata."""
    return [Key(table, name) for name in specimens for table in ("specimens", "frames", "cells", "nuclei")]


def write_lineage(
    transaction: Transaction,
    specimen: str,
    lineage: Lineage,
    *,
    inputs: Iterable[Key] = (),
    named: bool = False,
    members: Members | None = None,
    same_nuclei: bool = False,
) -> None:
    """Write a specimen's frames, cells, nuclei, features, merges and contacts, with its curation.

    Curation follows its nuclei into the new lineage. Curated links may renumber the cells that are stored.

    Args:
        inputs: What the lineage was derived from; none for an import.
        named: `cells.name` is the lineage's own, as in a canonical specimen, and is stored with it.
        members: Of a pool, in whose nuclei its names and curation are anchored.
        same_nuclei: Each source id means what it did, though positions, times or links have changed.
    """
    if members is not None:
        carry_canonical(transaction, specimen, lineage, members)
        anchor_cells(transaction, specimen, lineage.cells.name, members)
    elif not (named or same_nuclei):
        lineage = with_curated_nuclei(transaction, specimen, lineage)
        carry_curation(transaction, specimen, lineage)
    uncurated = lineage
    lineage = with_curated_links(lineage, transaction.read(Key("curated_links", specimen)))
    cells, nucleus, inputs = lineage.cells, lineage.nucleus, list(inputs)
    tables: dict[str, Mapping[str, object] | None] = dict.fromkeys(("features", "extra_links", "contacts"))
    tables["frames"] = {"frame": lineage.frames, "time": lineage.times}
    tables["nuclei"] = {
        "nucleus": nucleus,
        "cell": lineage.cell,
        "frame": lineage.frame,
        "time": lineage.times[np.searchsorted(lineage.frames, lineage.frame)],  # `time` would stay in memory
        **{axis: lineage.position[:, index].astype(np.float32) for index, axis in enumerate("xyz")},
        "volume": lineage.volume,
        "label": None if lineage.label is None else pa.array(lineage.label, mask=lineage.label == 0),
        "source_id": lineage.source_id,
        "link_probability": lineage.link_probability,
    }
    if lineage.features:
        tables["features"] = {"nucleus": nucleus, **_distinct(lineage.features, ("specimen", "nucleus"))}
    if lineage.extra_links is not None and len(lineage.extra_links):
        tables["extra_links"] = dict(zip(("source", "target"), nucleus[lineage.extra_links.T], strict=True))
    if lineage.contacts and len(rows := lineage.contacts.rows):
        cell_a, cell_b = np.sort(lineage.cell[rows], axis=1).T
        frame, area = lineage.frame[rows[:, 0]], lineage.contacts.area
        tables["contacts"] = {"frame": frame, "cell_a": cell_a, "cell_b": cell_b, "area": area}

    cell_rows = {
        "cell": np.arange(len(cells)),
        "parent": _or_null(cells.parent),
        "root": cells.root,
        "name": cells.name if named else None,
        "given_name": cells.given_name,
        "generation": cells.generation,
        "first_frame": lineage.frame[cells.first_row],
        "last_frame": lineage.frame[cells.last_row],
        "fate": cells.fate,
        "subtree_end": cells.subtree_end,
    }
    transaction.put("cells", cell_rows, specimen=specimen, inputs=inputs)
    on_cells = [Key("cells", specimen)]  # one part lists the inputs, which may be thousands
    for table, columns in tables.items():
        if columns is None:
            transaction.drop(table, specimen)
        else:
            transaction.put(table, columns, specimen=specimen, inputs=on_cells if inputs else [])
    if lineage is uncurated:
        transaction.drop("uncurated_links", specimen)
    else:
        links = links_of(uncurated)
        before = vars(links) | {"nucleus": uncurated.nucleus, "parent": _or_null(links.parent)}
        transaction.put("uncurated_links", before, specimen=specimen, inputs=on_cells)
    resolve_names(transaction, specimen, lineage)
    resolve_annotations(transaction, specimen, lineage)
    retime_states(transaction, specimen, lineage)


def _or_null(indices: np.ndarray) -> pa.Array:
    return pa.array(indices, mask=indices < 0)


def carry_curation(transaction: Transaction, specimen: str, lineage: Lineage | None) -> None:
    """Move a specimen's curation from its stored nuclei to new ones, or to none if it is being removed."""
    if anchored_keys(transaction.snapshot, specimen):
        old = None
        with suppress(EmbryoDBError):  # there is none, or it is damaged: then ids must be taken as they are
            if read_specimen(transaction.snapshot, specimen).kind != "canonical":
                old = read_lineage(transaction.snapshot, specimen, renamed=False)
        carry(transaction, specimen, old, lineage)


def read_uncurated(snapshot: Snapshot, specimen: str) -> Lineage:
    """A stored specimen with its features, as it was written: without curated links, or any later names."""
    lineage = read_lineage(snapshot, specimen, features=True, renamed=False)
    if not len(before := snapshot.read("uncurated_links", specimen)):
        return lineage
    columns = {one.name: before[one.name].to_numpy() for one in fields(Links)}
    columns["parent"] = before["parent"].fill_null(-1).to_numpy()
    return relink(lineage, Links(**columns), lineage.rows_of(before["nucleus"].to_numpy()))


def read_lineage(
    snapshot: Snapshot, specimen: str, *, features: bool = False, renamed: bool = True
) -> Lineage:
    """A stored specimen.

    Args:
        features: Read its features too.
        renamed: Apply curated and matched names. To write a lineage back, use `read_uncurated`.
    """
    about, frames = read_specimen(snapshot, specimen), snapshot.read("frames", specimen)
    nuclei = _read_nuclei(snapshot, specimen)
    pa.default_memory_pool().release_unused()

    def of_cells(column: str) -> pa.Array:
        return snapshot.read("cells", specimen, columns=[column])[0].combine_chunks()

    given, name = _names(snapshot, specimen, renamed)
    fates = of_cells("fate").dictionary_encode()  # so that the cells share four strings
    tree = {
        key: of_cells(key).fill_null(-1).to_numpy().astype(int) for key in ("parent", "root", "subtree_end")
    }
    lineage = Lineage(
        **nuclei,
        cells=Cells(
            **tree,
            generation=of_cells("generation").to_numpy(),
            start=np.searchsorted(nuclei["cell"], np.arange(len(name) + 1, dtype=np.int32)),
            fate=fates.dictionary.to_numpy(zero_copy_only=False)[fates.indices.to_numpy()],
            given_name=given,
            name=name,
        ),
        frames=frames["frame"].to_numpy().astype(np.int64),
        times=frames["time"].to_numpy(),
        space="stated" if about.space_calibrated else "unknown",
        time_calibrated=about.time_calibrated,
    )
    pa.default_memory_pool().release_unused()
    return _with_side_tables(snapshot, specimen, lineage, features)


def _read_nuclei(snapshot: Snapshot, specimen: str) -> dict[str, Any]:
    """The fields of a `Lineage` that have an entry for each nucleus."""
    names = [name for name in TABLES["nuclei"].names if name not in ("specimen", "time")]
    stored = dict(zip(names, snapshot.read("nuclei", specimen, columns=names).columns, strict=True))
    found: dict[str, Any] = {name: stored.pop(name).to_numpy() for name in ("nucleus", "cell", "frame")}
    found["position"] = np.empty((len(found["cell"]), 3))
    for index, axis in enumerate("xyz"):
        found["position"][:, index] = stored.pop(axis).to_numpy()
    for name, values in stored.items():
        if values.null_count == len(values):
            continue
        if name == "source_id":
            found[name] = values.combine_chunks()
        elif name == "label":
            found[name] = values.fill_null(0).to_numpy().copy()
        else:
            found[name] = values.to_numpy().astype(np.float64)
    return found


def _names(snapshot: Snapshot, specimen: str, renamed: bool) -> tuple[Texts, Texts]:
    """The given and the best-known names, as the `cells` view has them."""
    cells = snapshot.read("cells", specimen, columns=["name", "given_name"])
    given = name = np.array(cells["given_name"])
    if cells["name"].null_count < len(cells):
        name = np.array(pc.coalesce(cells["name"], cells["given_name"]))
    if renamed and snapshot.parts("cell_names", specimen):
        name, later = name.copy(), snapshot.read("cell_names", specimen).to_pylist()
        for row in sorted(later, key=lambda row: (-row["probability"], row["name"])):
            if row["target"] is None:
                given[row["cell"]] = name[row["cell"]] = row["name"]
            elif name[row["cell"]] is None:
                name[row["cell"]] = row["name"]
    return given, name


def _with_side_tables(snapshot: Snapshot, specimen: str, lineage: Lineage, features: bool) -> Lineage:
    found: dict[str, Any] = {}
    if features and len(table := snapshot.read("features", specimen)):
        if not np.array_equal(table["nucleus"].to_numpy(), lineage.nucleus):
            table = table.take(pc.index_in(lineage.nucleus, table["nucleus"].combine_chunks()))
        found["features"] = {name: table[name].combine_chunks() for name in table.column_names[2:]}
    if len(table := snapshot.read("extra_links", specimen)):
        found["extra_links"] = np.column_stack([lineage.rows_of(table[end]) for end in ("source", "target")])
    if len(table := snapshot.read("contacts", specimen)):
        rows = [lineage.rows_in(table[end], table["frame"].to_numpy()) for end in ("cell_a", "cell_b")]
        found["contacts"] = Contacts(np.column_stack(rows), table["area"].to_numpy().astype(np.float64))
    return replace(lineage, **found)


def _distinct(columns: Mapping[str, Any], taken: Iterable[str]) -> dict[str, Any]:
    """SQL ignores letter case, so a column whose name is taken gets a number."""
    used, renamed = {name.lower() for name in taken}, {}
    for name, values in columns.items():
        choices = itertools.chain([name or "column"], (f"{name}_{number}" for number in itertools.count(2)))
        free = next(choice for choice in choices if choice.lower() not in used)
        used.add(free.lower())
        renamed[free] = values
    return renamed
