"""The `curate` command: names, links and states that a biologist is sure of."""

import difflib
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embryodb.atlas import AtlasLike, transaction
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Ints, Lineage
from embryodb.core.text import counted
from embryodb.formats.tables.numbers import without_missing
from embryodb.formats.tables.table import Column, Table, read_table
from embryodb.formats.units import minutes, parse_minutes
from embryodb.spec import TABLES
from embryodb.store.curation import cells_named, resolve_names, rows_of_source_ids
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.store.transaction import Transaction

Row = dict[str, Any]

_ID = ("source_id", "id", "spot_id", "nucleus_id")
_CELL = ("cell_name", "cell", "old_name", "current_name")
_NEW_NAME = ("new_name", "name", "given_name")
_SOURCE = ("source", "source_id", "parent_id", "parent", "from")
_TARGET = ("target", "target_id", "id", "child", "to")
_LINKED = ("linked", "link", "action", "state", "status", "keep")
_YES = {"1", "1.0", "true", "yes", "y", "on", "+", "pin", "pinned", "keep", "wahr", "vrai"}
_NO = {"0", "0.0", "false", "no", "n", "off", "-", "forbid", "forbidden", "cut", "falsch", "faux"}


def curate(
    atlas: AtlasLike,
    specimen: str,
    *,
    names: str | Path | None = None,
    links: str | Path | None = None,
    states: str | Path | None = None,
    replace: bool = False,
) -> str:
    """Record names, links or expression states. They are kept through reruns, and override what is inferred.

    A row picks a cell by `source_id` (the id of one of its nuclei) or by `cell` (its name or number).

    Args:
        specimen: The specimen that they are about.
        names: A table of `source_id` or `cell`, and `name`.
        links: A table of `source` and `target` ids, and `linked` (yes or no; by default yes).
        states: A table of `source_id` or `cell`, `gene`, `state` (on or off), and optionally `time`.
        replace: Forget the specimen's earlier rows of that kind. Otherwise the new rows are added to them.
    """
    if names is None and links is None and states is None:
        raise EmbryoDBError("Give a table with --names, --links or --states.")
    done = []
    options = {"specimen": specimen, "names": names, "links": links, "states": states, "replace": replace}
    with transaction(atlas, "curate", options) as run:
        curator = _Curator(run, specimen, replace)
        if names is not None:
            count = curator.names(read_table(names, (*_ID, *_CELL, *_NEW_NAME)))
            done.append(f"Recorded {counted(count, 'name')}. `pool` spreads them to the other embryos.")
        if links is not None:
            count = curator.links(read_table(links, (*_SOURCE, *_TARGET, *_LINKED)))
            done.append(f"Recorded {counted(count, 'link')}. `track` applies them.")
        if states is not None:
            count = curator.states(read_table(states, (*_ID, *_CELL, "gene", "state", "time")))
            done.append(f"Recorded {counted(count, 'state')}. `express` applies them.")
    return "\n".join(done)


class _Curator:
    def __init__(self, run: Transaction, specimen: str, replace: bool) -> None:
        self.run, self.specimen, self.replace = run, specimen, replace
        # A canonical specimen's ids change with each `pool`, so its curation is kept by name.
        self.canonical = read_specimen(run.snapshot, specimen).kind == "canonical"
        self.stored = read_lineage(run.snapshot, specimen, renamed=False)
        self.shown = read_lineage(run.snapshot, specimen)

    def names(self, table: Table) -> int:
        new = table.find(*_NEW_NAME) or table.need("name")
        table = table.take(new.cells.is_valid().to_numpy(False))
        new = table.need(*_NEW_NAME)
        # The source's names come first, so that a table which swaps two names can be given twice.
        picked = self._pick(table, (*_CELL, "name"), [self.stored, self.shown], new)
        rows = []
        for (row, by_name), name in zip(picked, new.text().to_pylist(), strict=True):
            old = self.stored.cells.name[self.stored.cell[row]]
            lasting = self.canonical or (by_name is not None and by_name == old)
            rows.append({**self._key(row, old if lasting else None), "name": name})
        _no_contradiction(
            table, [int(self.stored.cell[row]) for row, _ in picked], [row["name"] for row in rows]
        )
        resolve_names(self.run, self.specimen, self.stored, self._merge("curated_names", rows))
        return len(rows)

    def links(self, table: Table) -> int:
        if self.canonical:
            raise EmbryoDBError(
                f"{self.specimen} takes its links from its members. Curate those of a live specimen."
            )
        ends = table.need(*_SOURCE), table.need(*_TARGET)
        source, target = (self._rows(column.filled()) for column in ends)
        if len(late := np.flatnonzero(self.stored.frame[source] >= self.stored.frame[target])):
            ends[0].refuse(
                int(late[0]), "is in no earlier frame than its target", "Put the earlier nucleus first."
            )
        column = table.find(*_LINKED)
        linked = _switches(column) if column else [True] * len(table)
        pairs = list(
            zip(*(self.stored.source_ids.take(rows).to_pylist() for rows in (source, target)), strict=True)
        )
        _no_contradiction(table, pairs, linked)
        rows = [{"source": a, "target": b, "linked": on} for (a, b), on in zip(pairs, linked, strict=True)]
        self._merge("curated_links", rows)
        return len(rows)

    def states(self, table: Table) -> int:
        genes = [self.run.gene(gene) for gene in table.need("gene").filled().text().to_pylist()]
        known = {gene.lower(): gene for gene in self.run.snapshot.genes}
        for gene in (gene for gene in dict.fromkeys(genes) if gene.lower() not in known):
            close = difflib.get_close_matches(gene.lower(), known, n=1)
            cure = f" If {known[close[0]]} was meant, `undo` and correct it." if close else ""
            logging.getLogger("embryodb").warning("%s is a new gene in this atlas.%s", gene, cure)
        states = _switches(table.need("state", "on", "expressed", "value"))
        picked = self._pick(table, (*_CELL, "name"), [self.shown])
        reach = np.diff(self.shown.times).max(initial=0) / 2 or np.inf  # a fixed specimen has no span
        rows = []
        for index, ((row, by_name), time) in enumerate(zip(picked, self._times(table), strict=True)):
            cell = self.shown.cell[row]
            life = slice(*self.shown.cells.start[cell : cell + 2])
            name = self.shown.cells.name[cell] if self.canonical or by_name is not None else None
            if time is not None:
                gaps = np.abs(self.shown.times - time)
                frame, filmed = self.shown.frames[gaps.argmin()], gaps.min() <= reach
                if not (filmed and self.shown.frame[life][0] <= frame <= self.shown.frame[life][-1]):
                    first, last = self.shown.time[life][[0, -1]]
                    table.need("time").refuse(
                        index, f"is outside that cell's life, from {first:g} to {last:g} min"
                    )
                row = life.start + int(np.abs(self.shown.time[life] - time).argmin())
            whole = time is None and by_name is not None
            for one in range(life.start, life.stop) if whole and name is None else [row]:
                when = None if whole or name is None else float(self.shown.time[one])
                rows.append((index, genes[index], {**self._key(one, name), "time": when}, int(states[index])))
        keys = [(gene, *key.values()) for _, gene, key, _ in rows]
        _no_contradiction(table.take([index for index, *_ in rows]), keys, [state for *_, state in rows])
        if self.replace:
            self.run.drop("curated_states", self.specimen)
        for gene in dict.fromkeys(genes):
            self._merge(
                "curated_states", [{**key, "state": on} for _, of, key, on in rows if of == gene], gene
            )
        return len(table)

    def _key(self, row: int, name: str | None) -> Row:
        return {
            "source_id": None if name is not None else self.stored.source_ids[row].as_py(),
            "cell_name": name,
        }

    def _rows(self, column: Column) -> Ints:
        """The rows that a column's ids mean, and -1 for its empty cells."""
        rows = rows_of_source_ids(self.stored, column.text())
        rows = np.where(rows < 0, rows_of_source_ids(self.stored, column.ids().cast(pa.string())), rows)
        if len(unknown := np.flatnonzero((rows < 0) & column.cells.is_valid().to_numpy(False))):
            column.refuse(
                int(unknown[0]), f"is no source_id of {self.specimen}", "The table nuclei lists them."
            )
        return rows

    def _pick(
        self, table: Table, headers: tuple[str, ...], namings: list[Lineage], used: Column | None = None
    ) -> list[tuple[int, str | None]]:
        """For each row, the nucleus that it means, and the word for its cell if it gave no id."""
        ids, cells = table.find(*_ID), table.drop(used).find(*headers)
        if not (ids or cells) or not len(table):
            raise EmbryoDBError(
                f"{table.path}: it needs rows, and a column 'source_id' or 'cell' to say which cell."
            )
        rows = self._rows(ids) if ids else np.full(len(table), -1)
        words = cells.ids().cast(pa.string()).to_pylist() if cells else [None] * len(table)
        named = [cells_named(lineage, words) for lineage in namings]
        picked: list[tuple[int, str | None]] = []
        for index, (row, word) in enumerate(zip(rows.tolist(), words, strict=True)):
            if row < 0:
                cell = next((int(found[index]) for found in named if found[index] >= 0), -1)
                if cell < 0 and word and word.isdecimal() and int(word) < len(self.stored.cells):
                    cell = int(word)
                if cell < 0:
                    column = cells or table.need(*_ID)
                    names = filter(None, self.shown.cells.name)
                    close = [name for name in names if word and name != word and name.lower() == word.lower()]
                    cure = f"Did you mean '{close[0]}'?" if close else "The table cells lists them."
                    column.refuse(index, f"means no one cell of {self.specimen}", cure)
                picked.append((int(self.stored.cells.start[cell]), word))
            else:
                picked.append((row, None))
        return picked

    @staticmethod
    def _times(table: Table) -> list[float | None]:
        if not (column := table.find("time")):
            return [None] * len(table)
        unit = column.unit if minutes(column.unit) else ""
        return [
            None
            if text is None
            else parse_minutes(f"{text}{unit if text[-1].isdigit() else ''}", table.place(row))
            for row, text in enumerate(without_missing(column.text()).to_pylist())
        ]

    def _merge(self, name: str, rows: list[Row], gene: str | None = None) -> pa.Table:
        """Store rows after the earlier ones, less those that they override."""
        spec = TABLES[name]
        columns = [column.name for column in spec.columns if column.name not in spec.split]
        earlier = self.run.snapshot.read(name, self.specimen, gene=gene, columns=columns)
        merged: dict[tuple[object, ...], Row] = {}
        for row in rows if self.replace else [*earlier.to_pylist(), *rows]:
            key = tuple(row[column] for column in spec.key if column in row)
            merged.pop(key, None)
            merged[key] = row
        table = pa.Table.from_pylist(list(merged.values()), earlier.schema)
        self.run.put(name, table, specimen=self.specimen, gene=gene)
        return table


def _switches(column: Column) -> list[bool]:
    words = [word.lower() for word in column.filled().text().to_pylist()]
    for row, word in enumerate(words):
        if word not in _YES | _NO:
            column.refuse(row, "is neither yes nor no", "Write 1 or 0.")
    return [word in _YES for word in words]


def _no_contradiction(table: Table, keys: list[Any], values: list[Any]) -> None:
    first: dict[object, int] = {}
    for row, key in enumerate(keys):
        if values[first.setdefault(key, row)] != values[row]:
            raise EmbryoDBError(
                f"{table.place(row)} contradicts {table.place(first[key])}. Keep one of them."
            )
