"""Find the evidence that an atlas holds on one target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Floats, Lineage
from embryodb.expression.evidence import Measurement, Placement, nearest_rows, place_movie, place_stain
from embryodb.expression.replicates import MARGIN
from embryodb.expression.states import Curated
from embryodb.expression.tree import Tree
from embryodb.spec import Key
from embryodb.store.curation import curated_cells, keys_of, rows_of_source_ids
from embryodb.store.genes import read_values
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import lineage_keys, read_lineage, read_specimen


@dataclass(frozen=True)
class Found:
    """All that bears on one gene."""

    measured: list[Measurement]
    control: Floats  # the values of its blank stains
    curated: Curated
    unresolved: list[str]  # curated states that mean no nucleus
    unmatched: list[str]  # specimens that have the gene, but no matches to the target
    inputs: list[Key]


class Reader:
    def __init__(self, snapshot: Snapshot, target: str, controls: Sequence[str] = ()) -> None:
        self.snapshot, self.name = snapshot, snapshot.require(target)
        self.controls = [snapshot.require(control) for control in controls]
        for control in self.controls:
            if control == self.name:
                raise EmbryoDBError(
                    f"{control} is the target, so it cannot be a control. Name a blank stain."
                )
            having = {part["gene"].lower() for part in snapshot.parts("expression_values", control)}
            if not having & (usable := genes_on(snapshot, self.name)).keys() and usable:
                raise EmbryoDBError(
                    f"The control {control} has no values for {listing(usable.values())}. "
                    "Import it with the --gene of the stains that it is a blank for."
                )
        self.lineage = read_lineage(snapshot, target)
        if not len(self.lineage):
            raise EmbryoDBError(f"{target} has no nuclei yet. Run `embryodb segment` on it first.")
        self.tree = Tree.of(self.lineage)
        self._placed = lru_cache(8)(self._place)  # a specimen with many genes is read once

    def genes(self, asked: list[str]) -> list[str]:
        """The atlas's spelling of the genes asked for, or else all that bear on the target."""
        usable = genes_on(self.snapshot, self.name)
        for gene in asked:
            if gene.lower() not in usable:
                raise self._nothing_for(gene)
        if not usable:
            raise self._nothing_for(None)
        return [usable[gene] for gene in dict.fromkeys(map(str.lower, asked)) or sorted(usable)]

    def read(self, gene: str) -> Found:
        measured, control, unmatched = [], [np.empty(0)], []
        inputs = [*lineage_keys(self.name), Key("curated_states", self.name, gene)]
        for part in self.snapshot.parts("expression_values", gene=gene):
            specimen = part["specimen"]
            if specimen in self.controls:
                inputs.append(Key("expression_values", specimen, gene))
                control.append(
                    self.snapshot.read("expression_values", specimen, gene=gene)["value"].to_numpy()
                )
                continue
            inputs += [Key(table, specimen, target=self.name) for table in ("matches", "time_warps")]
            if _bears_on(self.snapshot, specimen, self.name):
                inputs += [Key("expression_values", specimen, gene), Key("specimens", specimen)]
                if seen := [one for one in self._measurements(specimen, gene) if one.is_seen]:
                    measured += seen
                    continue
            unmatched.append(specimen)
        curated, unresolved = self._curated(gene)
        inputs += [Key("cell_names", self.name)] if len(curated.rows) or unresolved else []
        return Found(measured, np.concatenate(control), curated, unresolved, unmatched, inputs)

    def _measurements(self, specimen: str, gene: str) -> list[Measurement]:
        lineage, placement = (self.lineage, None) if specimen == self.name else self._placed(specimen)
        value, score = (
            read_values(self.snapshot, specimen, lineage, gene, one) for one in ("value", "score")
        )
        stain = Measurement(specimen, "stain", value, score, placement)
        if len(lineage.frames) == 1:
            return [replace(stain, stage=read_specimen(self.snapshot, specimen).stage)]
        if np.isnan(score).any():
            times = np.unique(lineage.time[~np.isnan(score)])
            if 2 * len(times) <= len(lineage.times) and (np.diff(times) > MARGIN * self.tree.cycle).all():
                # A movie that was measured at a few moments, as when it is stained at its end.
                return [replace(stain, score=np.where(lineage.time == time, score, np.nan)) for time in times]
        return [replace(stain, kind="reporter")]

    def _place(self, specimen: str) -> tuple[Lineage, Placement]:
        lineage, target = read_lineage(self.snapshot, specimen, renamed=False), self.lineage
        matches = self.snapshot.read("matches", specimen, target=self.name)
        cell, target_cell, chance = (
            matches[name].to_numpy() for name in ("cell", "target_cell", "probability")
        )
        if len(lineage.frames) == 1:
            frame = pc.coalesce(matches["target_frame"], target.frame[target.cells.first_row[target_cell]])
            row = lineage.cells.first_row[cell]
            return lineage, place_stain(target, row, target_cell, frame.to_numpy(), chance)
        warp = self.snapshot.read("time_warps", specimen, target=self.name).sort_by("time")
        clock = np.interp(lineage.time, warp["time"], warp["target_time"]) if len(warp) else lineage.time
        return lineage, place_movie(target, lineage, clock, cell, target_cell, chance)

    def _curated(self, gene: str) -> tuple[Curated, list[str]]:
        table, lineage = self.snapshot.read("curated_states", self.name, gene=gene), self.lineage
        if not len(table):
            return Curated(), []
        cell, row = curated_cells(lineage, table), rows_of_source_ids(lineage, table["source_id"])
        time, state = table["time"].to_numpy(), table["state"].to_numpy()
        timed = (cell >= 0) & (row < 0) & ~np.isnan(time)
        row = row.copy()
        row[timed] = nearest_rows(lineage, lineage.time, cell[timed], time[timed])
        slack = max(MARGIN * self.tree.cycle, self.tree.frame_lengths.max() / 2)
        found = (cell >= 0) & ~(timed & (np.abs(lineage.time[row] - time) > slack))
        by_cell = np.full(len(lineage.cells), -1, np.int8)
        by_cell[cell[found & (row < 0)]] = state[found & (row < 0)]
        by_row = by_cell[lineage.cell]  # a state for one moment overrides one for the whole life
        by_row[row[found & (row >= 0)]] = state[found & (row >= 0)]
        rows = np.flatnonzero(by_row >= 0)
        lost = [key for key, resolved in zip(keys_of(table), found, strict=True) if not resolved]
        return Curated(rows, by_row[rows]), lost

    def _nothing_for(self, gene: str | None) -> EmbryoDBError:
        if having := dict.fromkeys(
            part["specimen"] for part in self.snapshot.parts("expression_values", gene=gene)
        ):
            return EmbryoDBError(
                f"No specimen with values for {gene or 'any gene'} is matched to {self.name}. "
                f"Pool or register {listing(having)} to it first."
            )
        known = sorted({part["gene"] for part in self.snapshot.parts("expression_values")})
        cure = f"It has: {listing(known, 20)}." if known else "Import a specimen with --gene."
        return EmbryoDBError(
            f"{self.snapshot.root} has no values for {repr(gene) if gene else 'any gene'}. {cure}"
        )


def default_target(snapshot: Snapshot) -> str:
    """The only canonical specimen, else the only live one."""
    rows = snapshot.read("specimens", columns=["specimen", "kind"]).to_pylist()
    canonical, live = (
        [row["specimen"] for row in rows if row["kind"] == kind] for kind in ("canonical", "live")
    )
    if len(choices := canonical or live) != 1:
        raise EmbryoDBError(
            f"Name the target with --on: one of {listing(choices or list(snapshot.specimens))}."
        )
    return choices[0]


def genes_on(snapshot: Snapshot, target: str) -> dict[str, str]:
    """The genes with evidence on a target, by their lower-case names."""
    measured = [
        part for part in snapshot.parts("expression_values") if _bears_on(snapshot, part["specimen"], target)
    ]
    return {
        part["gene"].lower(): part["gene"] for part in (*measured, *snapshot.parts("curated_states", target))
    }


def _bears_on(snapshot: Snapshot, specimen: str, target: str) -> bool:
    return specimen == target or any(
        part["rows"] for part in snapshot.parts("matches", specimen, target=target)
    )
