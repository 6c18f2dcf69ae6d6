"""From the rows of a user's table to curation that is anchored in a specimen's cells."""

import difflib
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name, standard_name
from embryodb.formats.tables.table import Column, Table, without_missing
from embryodb.formats.units import minutes, parse_minutes
from embryodb.spec import TABLES, Key
from embryodb.spec.manifest import key_of
from embryodb.spec.tables.curation import SIDES
from embryodb.store.anchors import cells_named, middle_rows, rows_of_source_ids, without_repeats
from embryodb.store.curation import phase_of, resolve_names
from embryodb.store.matches import best_matches
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.store.transaction import Transaction

Row = dict[str, Any]

ID = ("source_id", "id", "spot_id", "nucleus_id")
CELL = ("cell_name", "cell", "old_name", "current_name")
LINEAGE = ("name", "lineage", "lineage_name")
SIDE = ("side", "direction", "pole", "position", "axis")
NEW_NAME = ("new_name", "name", "given_name")
SOURCE = ("source", "source_id", "parent_id", "parent", "from")
TARGET = ("target", "target_id", "id", "child", "to")
LINKED = ("linked", "link", "action", "state", "status", "keep")
_YES = {"1", "1.0", "true", "yes", "y", "on", "+", "pin", "pinned", "keep", "wahr", "vrai"}
_NO = {"0", "0.0", "false", "no", "n", "off", "-", "forbid", "forbidden", "cut", "falsch", "faux"}


class Curator:
    def __init__(self, run: Transaction, specimen: str, replace: bool) -> None:
        self.run, self.specimen, self.replace = run, run.snapshot.require(specimen), replace
        # A canonical specimen's ids change with each `pool`, so its rows hold the cells' stored names.
        self.canonical = read_specimen(run.snapshot, specimen).kind == "canonical"
        self.stored = read_lineage(run.snapshot, specimen, renamed=False)
        self.middle = middle_rows(self.stored)
        self.left_out: list[str] = []  # annotated names that mean no cell

    @cached_property
    def shown(self) -> Lineage:
        return read_lineage(self.run.snapshot, self.specimen)

    def names(self, table: Table) -> int:
        new = table.find(*NEW_NAME) or table.need("name")
        table = table.take(new.cells.is_valid().to_numpy(False))
        new = table.need(*NEW_NAME)
        names = new.text().to_pylist()
        # A row that was given before means the same cell again, though the name that picked it has since moved or gone.
        before = self.run.read(Key("curated_names", self.specimen))
        meant = dict(
            zip(
                zip(before["cell_name"].to_pylist(), before["name"].to_pylist(), strict=True),
                rows_of_source_ids(self.stored, before["source_id"]).tolist(),
                strict=True,
            )
        )
        picked = self._pick(
            table, [self.stored, self.shown], new, lambda index, word: meant.get((word, names[index]), -1)
        )
        _no_contradiction(table, [int(self.stored.cell[row]) for row, _ in picked], names)
        rows = [
            {**self.key(row, word), "name": name} for (row, word), name in zip(picked, names, strict=True)
        ]
        return self.record_names(rows)

    def accept_conflicts(self) -> int:
        """Give each cell the name of the canonical cell that the other embryos say it is."""
        conflicts = self.run.snapshot.read("name_conflicts", self.specimen).to_pylist()
        suggested = {row["cell"]: row["canonical_name"] for row in conflicts if row["probability"] > 0.5}
        return self.record_names(
            [{**self.key(self.middle[cell], None), "name": name} for cell, name in suggested.items()]
        )

    def record_names(self, rows: list[Row]) -> int:
        if not rows and not self.replace:
            return 0
        self.merge("curated_names", rows)
        resolve_names(self.run, self.specimen, self.stored)
        self._lend_names()
        return len(rows)

    def _lend_names(self) -> None:
        """Rename the cells of other specimens that have their names from a match to this one."""
        snapshot, names = self.run.snapshot, self.stored.cells.name.copy()
        curated = self.run.read(Key("cell_names", self.specimen))
        names[curated["cell"].to_numpy()] = curated["name"].to_numpy()
        for part in snapshot.parts("matches", target=self.specimen):
            best = best_matches(snapshot, part["specimen"], self.specimen)
            cells = np.flatnonzero((best["target_cell"] >= 0) & names[best["target_cell"]].astype(bool))
            lent = {
                "cell": cells,
                "name": names[best["target_cell"][cells]],
                "probability": best["probability"][cells],
            }
            key = Key("cell_names", part["specimen"], target=self.specimen)
            if key in snapshot.by_key:
                self.run.amend(key, lent)
            else:
                self.run.put(
                    key.table,
                    lent,
                    specimen=key.specimen,
                    target=key.target,
                    inputs=[key_of("matches", part)],
                )
        for part in snapshot.parts("name_conflicts", target=self.specimen):
            rows = self.run.read(key := key_of("name_conflicts", part))
            columns = dict(zip(rows.column_names, rows.columns, strict=True))
            self.run.amend(key, columns | {"canonical_name": names[rows["target_cell"].to_numpy()]})

    def links(self, table: Table) -> int:
        if self.canonical:
            raise EmbryoDBError(
                f"{self.specimen} takes its links from its members. Curate those of a live specimen."
            )
        ends = table.need(*SOURCE), table.need(*TARGET)
        source, target = (self._rows(column.filled()) for column in ends)
        if len(late := np.flatnonzero(self.stored.frame[source] >= self.stored.frame[target])):
            ends[0].refuse(
                int(late[0]), "is in no earlier frame than its target", "Put the earlier nucleus first."
            )
        column = table.find(*LINKED)
        linked = _switches(column) if column else [True] * len(table)
        pairs = list(
            zip(*(self.stored.source_ids.take(rows).to_pylist() for rows in (source, target)), strict=True)
        )
        _no_contradiction(table, pairs, linked)
        pins = np.flatnonzero(linked)
        _no_contradiction(
            table.take(pins), target[pins].tolist(), source[pins].tolist()
        )  # a nucleus has one parent
        rows = [{"source": a, "target": b, "linked": on} for (a, b), on in zip(pairs, linked, strict=True)]
        pinned = {row["target"] for row in rows if row["linked"]}
        self.merge("curated_links", rows, overridden=lambda row: row["linked"] and row["target"] in pinned)
        return len(rows)

    def states(self, table: Table) -> int:
        genes = self._genes(table.need("gene").filled().text().to_pylist())
        states = _switches(table.need("state", "on", "expressed", "value"))
        picked = self._pick(table, [self.shown, self.stored])
        reach = np.diff(self.shown.times).max(initial=0) / 2 or np.inf  # a fixed specimen has no span
        rows = []
        for index, ((row, word), time) in enumerate(zip(picked, self._times(table), strict=True)):
            cell = self.shown.cell[row]
            life = slice(*self.shown.cells.start[cell : cell + 2])
            if time is not None:
                gaps = np.abs(self.shown.times - time)
                frame, filmed = self.shown.frames[gaps.argmin()], gaps.min() <= reach
                if not (filmed and self.shown.frame[life][0] <= frame <= self.shown.frame[life][-1]):
                    first, last = self.shown.time[life][[0, -1]]
                    table.need("time").refuse(
                        index, f"is outside that cell's life, from {first:g} to {last:g} min"
                    )
                row = life.start + int(np.abs(self.shown.time[life] - time).argmin())
            key = self.key(row, word)
            timed = key["cell_name"] is not None and (time is not None or word is None)
            key["time"] = float(self.shown.time[row]) if timed else None
            key["phase"] = float(phase_of(self.shown, np.array(row))) if timed and self.canonical else None
            rows.append((index, genes[index], key, int(states[index])))
        keys = [(gene, *key.values()) for _, gene, key, _ in rows]
        _no_contradiction(table.take([index for index, *_ in rows]), keys, [state for *_, state in rows])
        if self.replace:
            self.run.drop("curated_states", self.specimen)
        for gene in dict.fromkeys(genes):
            self.merge(
                "curated_states", [{**key, "state": on} for _, of, key, on in rows if of == gene], gene
            )
        return len(table)

    def annotations(self, table: Table) -> int:
        """From rows of a key and a value, or from a column for each key."""
        candidates = list(filter(None, map(table.find, (*CELL, *LINEAGE))))
        column = max(candidates, key=lambda one: sum(map(bool, _systematic(one))), default=None)
        ids = table.find(*ID)
        others = [
            one for one in table.columns if one.header not in (column and column.header, ids and ids.header)
        ]
        if (key := table.find("key")) and (value := table.find("value")):
            said = [
                [pair] for pair in zip(key.filled().text().to_pylist(), value.text().to_pylist(), strict=True)
            ]
        else:
            values = zip(*(one.text().to_pylist() for one in others), strict=True)
            said = [list(zip((one.header for one in others), row, strict=True)) for row in values]
        if not (said and (ids or column)):
            raise EmbryoDBError(
                f"{table.path}: it needs rows, a column 'cell' or 'source_id', and one such as 'tissue'."
            )
        names = _systematic(column) if column and not ids else [None] * len(table)
        given = (ids or column).cells.is_valid().to_numpy(False)  # type: ignore[union-attr]
        by_cell = [index for index in np.flatnonzero(given).tolist() if not names[index]]
        if column and not ids:  # a table of a species' cells has some that this specimen lacks
            words = column.ids().cast(pa.string()).to_pylist()
            known = (
                np.maximum(*(cells_named(one.cells.name, words) for one in (self.shown, self.stored))) >= 0
            )
            self.left_out = [
                words[index] for index in by_cell if not (known[index] or words[index].isdecimal())
            ]
            by_cell = [index for index in by_cell if known[index] or words[index].isdecimal()]
        picked = self._pick(table.take(by_cell), [self.shown, self.stored], cells=column) if by_cell else []
        keys = {index: self.key(*pick) for index, pick in zip(by_cell, picked, strict=True)}
        keys |= {index: {"name": name} for index, name in enumerate(names) if name}
        rows = [
            {**keys[index], "key": key, "value": value}
            for index in sorted(keys)
            for key, value in said[index]
            if value
        ]
        self.merge("named_annotations", [row for row in rows if "name" in row])
        self.merge("curated_annotations", [row for row in rows if "name" not in row])
        return len(rows)

    def axes(self, table: Table) -> int:
        if not self.canonical or not self.run.snapshot.parts("members", target=self.specimen):
            raise EmbryoDBError(
                f"Axes are given to the result of `pool`, which {self.specimen} is not. Its members, and specimens "
                "that are registered to it, then have them too."
            )
        column = table.need(*SIDE).filled()
        sides = []
        for index, word in enumerate(column.text().to_pylist()):
            if not (meant := [side for side in SIDES if side.startswith(word.lower())]):
                column.refuse(index, "is no side", f"Write one of {', '.join(SIDES)}.")
            sides.append(meant[0])
        picked = self._pick(table, [self.shown, self.stored])
        self.merge(
            "curated_axes",
            [{**self.key(*pick), "side": side} for pick, side in zip(picked, sides, strict=True)],
        )
        return len(sides)

    def _genes(self, words: list[str]) -> list[str]:
        """In the atlas's spelling, with a warning of each that is new."""
        known = self.run.snapshot.genes
        spelt: dict[str, str] = {}
        for word in dict.fromkeys(words):
            spelt[word] = find_name(word, [*known, *spelt.values()]) or self.run.gene(word)
        for gene in dict.fromkeys(gene for gene in spelt.values() if gene not in known):
            close = difflib.get_close_matches(gene, known, n=1)
            cure = f" If {close[0]} was meant, `undo` and correct it." if close else ""
            logging.getLogger("embryodb").warning("%s is a new gene in this atlas.%s", gene, cure)
        return [spelt[word] for word in words]

    def key(self, row: int, word: str | None) -> Row:
        if not self.canonical:
            return {"source_id": self.stored.source_ids[row].as_py(), "cell_name": word}
        name = self.stored.cells.name[cell := self.stored.cell[row]]
        if name is None or (self.stored.cells.name == name).sum() > 1:
            raise EmbryoDBError(
                f"Cell {cell} of {self.specimen} has no name of its own. Curate it in a member."
            )
        return {"source_id": None, "cell_name": name}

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
        self,
        table: Table,
        namings: list[Lineage],
        used: Column | None = None,
        meant: Callable[[int, str | None], int] = lambda index, word: -1,
        cells: Column | None = None,
    ) -> list[tuple[int, str | None]]:
        """For each row, the nucleus that it means, and the word for its cell if it gave no id."""
        ids, cells = (
            table.find(*ID),
            table.need(cells.header) if cells else table.drop(used).find(*CELL, "name"),
        )
        if not (ids or cells) or not len(table):
            raise EmbryoDBError(
                f"{table.path}: it needs rows, and a column 'source_id' or 'cell' to say which cell."
            )
        rows = self._rows(ids) if ids else np.full(len(table), -1)
        words = cells.ids().cast(pa.string()).to_pylist() if cells else [None] * len(table)
        named = [cells_named(lineage.cells.name, words) for lineage in namings]
        picked: list[tuple[int, str | None]] = []
        for index, (row, word) in enumerate(zip(rows.tolist(), words, strict=True)):
            if row < 0 and word is not None and (again := meant(index, word)) >= 0:
                picked.append((again, word))
            elif row < 0:
                cell = next((int(found[index]) for found in named if found[index] >= 0), -1)
                if cell < 0 and word and word.isdecimal() and int(word) < len(self.stored.cells):
                    cell = int(word)
                if cell < 0:
                    column = cells or table.need(*ID)
                    names = filter(None, self.shown.cells.name)
                    close = [name for name in names if word and name != word and name.lower() == word.lower()]
                    cure = f"Did you mean '{close[0]}'?" if close else "The table cells lists them."
                    column.refuse(index, f"means no one cell of {self.specimen}", cure)
                picked.append((int(self.middle[cell]), word))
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

    def merge(
        self,
        table: str,
        rows: list[Row],
        gene: str | None = None,
        target: str | None = None,
        overridden: Callable[[Row], bool] = lambda row: False,
    ) -> None:
        """Store rows after the earlier ones, less those that they override."""
        earlier = self.run.read(Key(table, self.specimen, gene, target))
        earlier = earlier.drop_columns(list(TABLES[table].split))
        kept = [] if self.replace else [row for row in earlier.to_pylist() if not overridden(row)]
        merged = pa.Table.from_pylist([*kept, *rows], earlier.schema)
        if len(merged) or len(earlier):
            self.run.put(
                table, without_repeats(table, merged), specimen=self.specimen, gene=gene, target=target
            )


def _systematic(column: Column) -> list[str | None]:
    return [name and standard_name(name) for name in column.text().to_pylist()]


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
