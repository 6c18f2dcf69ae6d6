"""The groups of a comparison, and what is measured of each stored specimen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.commands.values import read_signal
from embryodb.comparison import parameters
from embryodb.comparison.cohort import WHOLE, CellType, Embryo, measure_embryo
from embryodb.core.arrays import Flags, Floats, Texts, means
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.geometry import moved
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name, mother_name, name_key, standard_name
from embryodb.spec import Key
from embryodb.store.choices import choice_key
from embryodb.store.genes import VALUES
from embryodb.store.matches import best_matches
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, lineage_keys, read_lineage

LEAST_MATCH = 0.5  # the probability at which a match gives a cell its identity


def column_of(specimens: Sequence[Specimen], asked: str) -> tuple[str, dict[str, str]] | None:
    """A column's spelling, and its value as text for each specimen that has one. None if none has."""
    rows = {one.specimen: vars(one) | dict(one.own) for one in specimens}
    values = {name: _text(row[key]) for name, row in rows.items() if (key := find_name(asked, list(row)))}
    values = {name: value for name, value in values.items() if value}
    return (find_name(asked, list(rows[next(iter(values))])) or asked, values) if values else None


def require_column(specimens: Sequence[Specimen], asked: str) -> tuple[str, dict[str, str]]:
    if found := column_of(specimens, asked):
        return found
    own = sorted({column for one in specimens for column in one.own})
    raise EmbryoDBError(
        f"No specimen has a value for {asked!r}. {f'Their own columns are {listing(own, 10)}. ' * bool(own)}"
        f"Give one with `embryodb import --set {asked}=VALUE` or `embryodb annotate`."
    )


def control_value(asked: object, column: str, values: Sequence[str]) -> str:
    """The value that marks the controls, as the column has it."""
    known = sorted(set(values))
    found = find_name(_text(asked), known) or next((one for one in known if _is_number(one, asked)), None)
    if not found:
        raise EmbryoDBError(f"No specimen has {column} = {asked!r}. Its values are {listing(known, 10)}.")
    if len(known) < 2:
        raise EmbryoDBError(
            f"Every specimen with a {column} has {found!r}, so there is nothing to compare it with."
        )
    return found


def _text(value: object) -> str:
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value).strip()


def _is_number(text: str, asked: object) -> bool:
    try:
        return float(text) == float(str(asked))
    except ValueError:
        return False


@dataclass
class Reader:
    """Reads embryos, with the identities of their own names or of their matches in the specimen `on`."""

    snapshot: Snapshot
    on: str | None
    genes: Sequence[str]  # none for all
    type_columns: Sequence[str]  # none for those that look like cell types
    lent_names: bool = False  # whether a fixed embryo had its names from a match
    _spellings: dict[str | None, str | None] = field(default_factory=dict)  # the first read, by name and key

    @cached_property
    def target(self) -> Lineage | None:
        return read_lineage(self.snapshot, self.on) if self.on else None

    @cached_property
    def target_names(self) -> Texts:
        """Distinct, and followed by None for the cell -1."""
        assert self.target
        names = self.target.cells.name
        count = Counter(names)
        return np.array(
            [
                *(name if count[name] == 1 and name else f"cell {cell}" for cell, name in enumerate(names)),
                None,
            ]
        )

    @cached_property
    def _mothers(self) -> dict[str, str | None]:
        if not self.target:
            return {}
        return dict(zip(self.target_names, self.target_names[self.target.cells.parent], strict=False))

    def mother_of(self, name: str) -> str | None:
        """By the target's tree, or above it by a naming scheme, so that founders before a movie have clades."""
        systematic = standard_name(name) == name_key(name)
        return self._mothers.get(name) or (self._spelled(mother_name(name)) if systematic else None)

    def _spelled(self, name: str | None) -> str | None:
        if name not in self._spellings:
            self._spellings[name] = self._spellings.setdefault(name_key(name), name)
        return self._spellings[name]

    @cached_property
    def _mid_life(self) -> Floats:
        assert self.target
        return means(self.target.cell, self.target.position, len(self.target.cells))

    @cached_property
    def space(self) -> dict[str, Floats] | None:
        """The mean position of each of the target's cells."""
        return dict(zip(self.target_names, self._mid_life, strict=False)) if self.target else None

    def inputs(self, specimen: str) -> list[Key]:
        parts = self.snapshot.parts("cell_names", specimen)
        keys = [
            Key("cell_names", specimen, target=to) for to in {None, *(part.get("target") for part in parts)}
        ]
        keys = [Key("matches", specimen, target=self.on)] if self.on else sorted(keys, key=str)
        keys.append(choice_key(specimen, "annotations"))
        return [
            *lineage_keys(specimen),
            *keys,
            *(Key(VALUES, specimen, gene) for gene in self._genes(specimen)),
        ]

    def read(self, about: Specimen) -> Embryo:
        name, fixed = about.specimen, about.kind == "fixed"
        lineage = read_lineage(self.snapshot, name, features=fixed or bool(self.type_columns))
        levels = {gene: read_signal(self.snapshot, name, lineage, gene) for gene in self._genes(name)}
        names, types = np.array([*map(self._spelled, lineage.cells.name)], object), self._types(lineage)
        if fixed and 2 * len(labels := set(names) - {None}) <= names.astype(bool).sum():  # names of kinds
            types |= {("name", label): (names == label)[lineage.cell] for label in labels}
            names = np.full(len(names), None)
        if self.on:
            lineage, names = self._matched(name, lineage, fixed)
        self.lent_names |= fixed and bool(self.on or (lineage.cells.name != lineage.cells.given_name).any())
        return measure_embryo(lineage, names, levels, types)

    def _genes(self, specimen: str) -> list[str]:
        own = [part["gene"] for part in self.snapshot.parts(VALUES, specimen)]
        return [gene for gene in own if gene in self.genes or not self.genes]

    def _matched(self, name: str, lineage: Lineage, fixed: bool) -> tuple[Lineage, Texts]:
        """A stain's nuclei are moved along their partners' paths to mid-life, so that its age is no difference."""
        target = self.target
        assert self.on and target
        best = best_matches(self.snapshot, name, self.on)
        partner = np.where(best["probability"] >= LEAST_MATCH, best["target_cell"], -1)
        if fixed and lineage.has_positions:
            matrix = self.snapshot.read("transforms", name, target=self.on)["matrix"][0].as_py()
            rows = target.rows_in(partner.clip(0), best["target_frame"])
            drift = self._mid_life[partner] - target.position[rows]
            position = moved(np.reshape(matrix, (4, 4)), lineage.position) + drift[lineage.cell]
            lineage = replace(lineage, position=position)
        return lineage, self.target_names[partner]

    def _types(self, lineage: Lineage) -> dict[CellType, Flags]:
        """The rows of each label that may be a cell type."""
        found: dict[CellType, Flags] = {}
        asked = [find_name(column, list(lineage.features)) for column in self.type_columns]
        for column, values in lineage.features.items():
            if column in asked or (not asked and _is_text(values.type)):
                text = values.cast(pa.string()).fill_null("")
                labels = [label for label in pc.unique(text).to_pylist() if label not in ("", WHOLE)]
                if asked or len(labels) <= min(parameters.MOST_CELL_TYPES, len(lineage) / 2):
                    found |= {(column, label): np.asarray(pc.equal(text, label)) for label in labels}
        return found


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_dictionary(kind))
