"""Find the evidence that an atlas holds on one target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow.compute as pc

from embryodb.commands.values import read_control, read_scores
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name
from embryodb.expression.background import Control, Scores
from embryodb.expression.evidence import Curated, Measurement, Placement, place_movie, place_stain
from embryodb.expression.hmm import Tree
from embryodb.expression.parameters import MARGIN
from embryodb.spec import Key
from embryodb.store.choices import role_keys, roles
from embryodb.store.curation import curated_states, state_keys
from embryodb.store.genes import VALUES, read_values
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import lineage_keys, read_lineage, read_specimen


@dataclass(frozen=True)
class Evidence:
    """All that bears on one gene."""

    measured: list[Measurement]
    curated: Curated  # in the target
    controls: list[str]
    compared: list[str]  # specimens that have the gene, but are only compared with the target
    unmatched: list[str]  # and those that have no matches to it
    unresolved: list[str]  # curated states that mean no nucleus
    inputs: list[Key]


class Reader:
    """`controls` are blank specimens, besides those that have that role."""

    def __init__(self, snapshot: Snapshot, target: str, controls: Sequence[str] = ()) -> None:
        self.snapshot, self.name = snapshot, snapshot.require(target)
        controls = [snapshot.require(control) for control in controls]
        self.roles = roles(snapshot, self.name) | dict.fromkeys(controls, "control")
        self.roles.pop(self.name, None)
        self.usable = genes_on(snapshot, self.name, controls)
        for control in controls:
            if control == self.name:
                raise EmbryoDBError(
                    f"{control} is the target, so it cannot be a control. Name a blank stain."
                )
            if self.usable and not any(
                part["gene"] in self.usable for part in snapshot.parts(VALUES, control)
            ):
                raise EmbryoDBError(
                    f"The control {control} has no values for {listing(self.usable)}. "
                    "Import it with the --gene of the stains that it is a blank for."
                )
        self.lineage = read_lineage(snapshot, self.name)
        if not len(self.lineage):
            raise EmbryoDBError(f"{target} has no nuclei yet. Run `embryodb segment` on it first.")
        self.tree = Tree.of(self.lineage)
        self._placed = lru_cache(8)(self._place)  # a specimen with many genes is read once

    def genes(self, asked: list[str]) -> list[str]:
        """The atlas's spelling of the genes asked for, or else all that bear on the target."""
        found = [find_name(gene, self.snapshot.genes) or gene for gene in asked]
        if missing := [gene for gene in found if gene not in self.usable]:
            raise self._nothing_for(missing[0])
        if not self.usable:
            raise self._nothing_for(None)
        return list(dict.fromkeys(found)) or self.usable

    def read(self, gene: str, stored_scores: bool = False) -> Evidence:
        """With `stored_scores`, each specimen's scores are taken as they stand."""
        snapshot, target = self.snapshot, self.name
        rows, states, unresolved = curated_states(snapshot, target, self.lineage, gene)
        inputs = [*lineage_keys(target), *state_keys(target, gene)]
        inputs += [Key("cell_names", target)] if len(rows) or unresolved else []
        having = _having(snapshot, gene)
        controls, compared = (
            [one for one in having if self.roles.get(one) == role] for role in ("control", "compared")
        )
        control, measured, unmatched = read_control(snapshot, controls, gene), list[Measurement](), []
        for specimen in having:
            inputs += role_keys(specimen, target)
            inputs += [Key(VALUES, specimen, gene)] * (specimen in controls)
            if specimen in controls or specimen in compared:
                continue
            inputs += [Key(table, specimen, target=target) for table in ("matches", "time_warps")]
            found: list[Measurement] = []
            if _bears_on(snapshot, specimen, target):
                inputs += [
                    Key(VALUES, specimen, gene),
                    Key("specimens", specimen),
                    *state_keys(specimen, gene),
                ]
                found, lost = self._measurements(specimen, gene, control, stored_scores)
                unresolved += [f"{key} of {specimen}" for key in lost]
            measured += found
            unmatched += [specimen] * (not found and specimen != target)
        return Evidence(measured, Curated(rows, states), controls, compared, unmatched, unresolved, inputs)

    def _measurements(
        self, specimen: str, gene: str, control: Control | None, stored_scores: bool
    ) -> tuple[list[Measurement], list[str]]:
        """Those that observe the target, and the specimen's curated states that mean no nucleus."""
        lineage, placement = (self.lineage, None) if specimen == self.name else self._placed(specimen)
        scores = read_scores(self.snapshot, specimen, lineage, gene, control)
        if stored_scores and not control:
            above = read_values(self.snapshot, specimen, lineage, gene, "score")
            scores = Scores(scores.value, scores.value - scores.signal(), above, 0.0)
        whole, lost = Measurement(specimen, "reporter", scores, placement), list[str]()
        known = ~np.isnan(scores.above)
        if placement:  # the target's own curated states are certain, and are no measurement
            rows, states, lost = curated_states(self.snapshot, specimen, lineage, gene)
            whole, known[rows] = replace(whole, curated=Curated(rows, states)), True
        times, found = (
            lineage.times[np.unique(lineage.frame_index[known])] if not known.all() else lineage.times,
            [whole],
        )
        if len(lineage.frames) == 1:
            found = [replace(whole, kind="stain", stage=read_specimen(self.snapshot, specimen).stage)]
        elif 2 * len(times) <= len(lineage.times) and (np.diff(times) > MARGIN * self.tree.cycle).all():
            # A movie that was measured at a few times, as when it is stained at its end.
            found = [_stain_at(whole, lineage.time == time) for time in times]
        return [one for one in found if one.is_seen], lost

    def _place(self, specimen: str) -> tuple[Lineage, Placement]:
        lineage, target = read_lineage(self.snapshot, specimen), self.lineage
        matches = self.snapshot.read("matches", specimen, target=self.name)
        cell, target_cell, probability = (
            matches[name].to_numpy() for name in ("cell", "target_cell", "probability")
        )
        if len(lineage.frames) == 1:
            frame = pc.coalesce(matches["target_frame"], target.frame[target.cells.first_row[target_cell]])
            row = lineage.cells.first_row[cell]
            return lineage, place_stain(target, row, target_cell, frame.to_numpy(), probability)
        warp = self.snapshot.read("time_warps", specimen, target=self.name).sort_by("time")
        clock = np.interp(lineage.times, warp["time"], warp["target_time"]) if len(warp) else lineage.times
        return lineage, place_movie(target, lineage, clock, cell, target_cell, probability)

    def _nothing_for(self, gene: str | None) -> EmbryoDBError:
        having = list(dict.fromkeys(part["specimen"] for part in self.snapshot.parts(VALUES, gene=gene)))
        if voting := [one for one in having if self.roles.get(one) not in ("control", "compared")]:
            return EmbryoDBError(
                f"No specimen with values for {gene or 'any gene'} is matched to {self.name}. "
                f"Pool or register {listing(voting)} to it first."
            )
        if having:
            return EmbryoDBError(
                f"Only controls and compared specimens have values for {gene or 'any gene'}: {listing(having)}. "
                "Name one with --on, or change its role with `embryodb annotate --role`."
            )
        known = sorted({part["gene"] for part in self.snapshot.parts(VALUES)})
        cure = f"It has: {listing(known, 20)}." if known else "Import a specimen with --gene."
        return EmbryoDBError(
            f"{self.snapshot.root} has no values for {repr(gene) if gene else 'any gene'}. {cure}"
        )


def default_target(snapshot: Snapshot, controls: Sequence[str] = ()) -> str:
    """The only canonical specimen, else the only live one. Controls do not count."""
    blank = {*controls, *(name for name, role in roles(snapshot).items() if role == "control")}
    rows = snapshot.read("specimens", columns=["specimen", "kind"]).to_pylist()
    canonical, live = (
        [row["specimen"] for row in rows if row["kind"] == kind and row["specimen"] not in blank]
        for kind in ("canonical", "live")
    )
    if len(choices := canonical or live) != 1:
        raise EmbryoDBError(
            f"Name the target with --on: one of {listing(choices or list(snapshot.specimens))}."
        )
    return choices[0]


def genes_on(snapshot: Snapshot, target: str, controls: Sequence[str] = ()) -> list[str]:
    """The genes with evidence on a target."""
    silent = {*controls, *(name for name, role in roles(snapshot, target).items() if role != "member")} - {
        target
    }
    parts = [*snapshot.parts(VALUES), *snapshot.parts("curated_states")]
    return sorted(
        {
            part["gene"]
            for part in parts
            if part["specimen"] not in silent and _bears_on(snapshot, part["specimen"], target)
        },
        key=lambda gene: (gene.casefold(), gene),
    )


def _having(snapshot: Snapshot, gene: str) -> list[str]:
    """The specimens with values or curated states of a gene, in an order that no rerun changes."""
    parts = [*snapshot.parts(VALUES, gene=gene), *snapshot.parts("curated_states", gene=gene)]
    return sorted({part["specimen"] for part in parts})


def _bears_on(snapshot: Snapshot, specimen: str, target: str) -> bool:
    return specimen == target or any(
        part["rows"] for part in snapshot.parts("matches", specimen, target=target)
    )


def _stain_at(movie: Measurement, now: np.ndarray) -> Measurement:
    scores = replace(movie.scores, above=np.where(now, movie.scores.above, np.nan))
    rows, state = movie.curated.rows, movie.curated.state
    return replace(movie, kind="stain", scores=scores, curated=Curated(rows[now[rows]], state[now[rows]]))
