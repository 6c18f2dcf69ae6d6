"""From format version 1 to version 2. Reading needs none: the first command that writes stores it."""

import json
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError
from embryodb.spec import FORMAT_VERSION, TABLES, Key, Manifest
from embryodb.store.anchors import anchor_cells, anchored_keys, carry, middle_rows, without_repeats
from embryodb.store.choices import Choices, choice_key, remember
from embryodb.store.curation import curated_cells, phase_of, state_places
from embryodb.store.history import kept_commits, read_manifest
from embryodb.store.matches import best_matches
from embryodb.store.parquet import readable_runs
from embryodb.store.snapshot import Snapshot, with_parts
from embryodb.store.specimens import annotations_of, read_lineage, read_specimen
from embryodb.store.transaction import Transaction

_POOL_DEFAULTS = {"time": "divisions", "temperature": None, "q10": None, "mirror": True}


def migrate(run: Transaction) -> Manifest:
    """The run's snapshot in the current format. No result is retired, and damaged files are left as they are."""
    old = run.snapshot
    for key in old.by_key:
        if key.table in TABLES and any(column.since > 1 for column in TABLES[key.table].columns):
            with suppress(EmbryoDBError):
                run.amend(key, run.read(key))
    tables = ("curated_names", "curated_states", "curated_links")
    curated = [part["specimen"] for table in tables for part in old.parts(table)]
    for specimen in dict.fromkeys([*curated, *(part["target"] for part in old.parts("members"))]):
        with suppress(EmbryoDBError):
            _anchor(run, specimen)
    for key, value in choices_in_runs(old).items():
        remember(run, str(key.specimen), str(key.name), value, key.target)
    staged = run.staged
    genes = {gene.lower(): gene for gene in old.genes}  # version 1 has the genes of absent keys in lower case
    parts = dict(staged.by_key)
    for key, part in parts.items():
        if absent := [Key._make(name) for name in part.get("absent", ())]:
            respelt = [one._replace(gene=genes.get(one.gene or "", one.gene)) for one in absent]
            parts[key] = {**part, "absent": list(map(list, respelt))}
    return {**with_parts(staged.manifest, parts), "version": FORMAT_VERSION}


def _anchor(run: Transaction, specimen: str) -> None:
    """Tie a specimen's curation and names to nuclei, as it is now or was in the last kept snapshot that has it."""
    earlier = (Snapshot(str(run.root), read_manifest(run.root, one)) for one in kept_commits(run.root)[::-1])
    if not (then := next((one for one in chain([run.snapshot], earlier) if specimen in one.specimens), None)):
        return
    stored, shown = read_lineage(then, specimen, renamed=False), read_lineage(then, specimen)
    canonical = (about := read_specimen(then, specimen)).kind == "canonical"
    for key in anchored_keys(run.snapshot, specimen):
        if key.table not in ("curated_names", "curated_states"):
            continue
        table = run.read(key)
        if key.gene:
            cells, rows = state_places(shown, table)
        else:
            cells, rows = curated_cells(stored, table), np.full(len(table), -1)
        records = table.to_pylist()
        for record, cell, row in zip(records, cells, rows, strict=True):
            if cell >= 0 and canonical:
                record["cell_name"] = stored.cells.name[cell]
                record["phase"] = None if row < 0 else float(phase_of(stored, row))
            elif cell >= 0 and record["source_id"] is None:
                record["source_id"] = stored.source_ids[middle_rows(stored)[cell] if row < 0 else row].as_py()
        run.amend(key, without_repeats(key.table, pa.Table.from_pylist(records, table.schema)))
    if canonical:
        if about.own or about.replicate:
            remember(run, specimen, "annotations", annotations_of(about, ("replicate", "own")))
        members = {}
        averaged = then.read("members", target=specimen).filter(pc.field("averaged"))
        for member in averaged["specimen"].to_pylist():
            was, now = (
                one.read("nuclei", member, columns=["nucleus", "cell"]) for one in (then, run.snapshot)
            )
            if was.equals(now):
                members[member] = best_matches(then, member, specimen)["target_cell"]
        anchor_cells(run, specimen, stored.cells.name, members)
    elif then is not run.snapshot:
        carry(run, specimen, stored, None)


def choices_in_runs(snapshot: Snapshot) -> Choices:
    """The choices that the commands of a version 1 atlas would have stored."""
    after: dict[int, tuple[Choices, int | None]] = {}  # by commit, with the commit that `undo` returns to
    said: Choices = {}
    previous = None
    for run in readable_runs(snapshot):
        options = json.loads(run["parameters"])
        if run["stage"] == "undo":
            said, previous = after.get(previous if options.get("to") is None else options["to"], ({}, None))  # type: ignore[arg-type]
        else:
            said, previous = _after_run(said, run["stage"], options, run["specimens"]), run["commit"] - 1
        after[run["commit"]] = said, previous
    with suppress(EmbryoDBError):
        for row in snapshot.read("members").to_pylist():
            role = "member" if row["averaged"] else "compared"
            said = said | {choice_key(row["specimen"], "role", row["target"]): role}
    return {key: value for key, value in said.items() if value is not None}


def _after_run(said: Choices, stage: str, options: dict[str, Any], specimens: list[str]) -> Choices:
    said = dict(said)
    if stage == "pool" and (name := options.get("name")):
        said |= {choice_key(one, "role", name): "member" for one in options.get("specimens", ())}
        said |= {choice_key(one, "role", name): "compared" for one in options.get("compare", ())}
        for option, default in _POOL_DEFAULTS.items():
            said[choice_key(name, option)] = None if options.get(option) == default else options.get(option)
    elif stage == "register" and options.get("mirror") in ("yes", "no"):
        said |= {choice_key(one, "mirror", options["to"]): options["mirror"] for one in specimens}
    elif stage == "express":
        said |= {choice_key(one, "role"): "control" for one in options.get("control", ())}
    elif stage == "annotate":
        for option in options.keys() & {"voxel_size", "frame_minutes", "start_time"}:
            said |= {choice_key(one, option): options[option] for one in specimens}
    elif stage == "remove":
        said = {key: value for key, value in said.items() if key.specimen not in specimens}
    elif stage == "import":
        calibration = ("voxel_size", "frame_minutes", "start_time")
        said = {k: v for k, v in said.items() if k.specimen not in specimens or k.name not in calibration}
    return said
