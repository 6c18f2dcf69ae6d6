"""From a stored lineage to the tracker's input, and from its links back to a lineage.

A tracked lineage no longer shows which nuclei were named or linked beforehand, so two features remember it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.forest import child_counts
from embryodb.core.indexing import Links, relink
from embryodb.core.lineage import Cells, Lineage
from embryodb.store.curation import curated_links
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_specimen, read_uncurated
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.graph import Detections
from embryodb.tracking.motion import estimate_anisotropy

NAME, PARENT = "name_before_tracking", "parent_before_tracking"
FAMILY = "TrackID"  # the feature in which Imaris gives each nucleus's tree, but not its branches
MEASURED = ("intensity_", "confidence")  # how the features begin that are evidence without being asked for
MAKERS = ("import", "add-labels", "segment", "track")  # the stages that make cells


@dataclass(frozen=True)
class Curation:
    """What was imported with each row of a lineage, which every run of tracking keeps."""

    parent: Ints  # or -1
    names: pa.Array
    family: Ints | None = None  # see `Constraints`
    stored: Flags | bool = False  # whether the link is the lineage's own, and so keeps its probability
    new_cell: Flags | bool = False  # see `Links`
    dies: Flags | bool = False


@dataclass(frozen=True)
class TrackingInput:
    """A lineage, and its rows in the tracker's order. Its cells are not read, so a long movie's can be dropped."""

    specimen: str
    lineage: Lineage
    curation: Curation

    @cached_property
    def order(self) -> Ints:
        """By frame and id, which unlike the order of rows is the same before and after tracking."""
        return np.lexsort((self.lineage.nucleus, self.lineage.frame)).astype(np.int32)

    @cached_property
    def index(self) -> Ints:
        """Each row's place in `order`, and -1 for -1."""
        index = np.full(len(self.order) + 1, -1, np.int32)
        index[self.order] = np.arange(len(self.order), dtype=np.int32)
        return index

    @property
    def times(self) -> Floats:
        """Of the frames that have nuclei."""
        return self.lineage.times[np.isin(self.lineage.frames, self.lineage.frame)]

    def without_cells(self) -> "TrackingInput":
        return replace(self, lineage=replace(self.lineage, cells=cast(Cells, None)))

    def detections(self) -> Detections:
        return Detections.of(*self.measurements())

    def measurements(self) -> tuple[Floats, Floats, Floats | None]:
        """Times, positions and volumes."""
        lineage, order = self.lineage, self.order
        time = lineage.times[np.searchsorted(lineage.frames, lineage.frame[order])]
        position = lineage.position.take(order, axis=0)
        if lineage.space == "unknown" and (factor := estimate_anisotropy(time, position)) != 1:
            logging.getLogger("embryodb").info(
                "%s is not calibrated, so planes are taken to lie %.1f pixels apart. See `annotate --voxel-size`.",
                self.specimen,
                factor,
            )
            position[:, 2] *= factor
        return time, position, None if lineage.volume is None else lineage.volume[order]

    def constraints(self, snapshot: Snapshot) -> Constraints:
        """Imported links, families and deaths, and the curated links, which override them."""
        lineage, order, parent = self.lineage, self.order, self.curation.parent.copy()
        (source, target), forbidden = curated_links(snapshot, self.specimen, lineage)
        parent[forbidden[1, parent[forbidden[1]] == forbidden[0]]] = -1
        parent[target] = source
        for row in target[parent[target] != source][:1]:
            self._refuse(row, "several parents", source[target == row])
        for row in source[child_counts(parent)[source] > 2][:1]:
            self._refuse(row, "more than two daughters", np.flatnonzero(parent == row))
        dies, family = np.broadcast_to(self.curation.dies, len(order)), self.curation.family
        return Constraints(
            self.index[parent[order]],
            self.index[forbidden],
            dies[order],
            None if family is None else family[order],
        )

    def _refuse(self, row: int, fault: str, others: Ints) -> None:
        ids = self.lineage.source_ids
        raise EmbryoDBError(
            f"{self.specimen}: nucleus {ids[row]} is pinned to {fault} ({listing(ids.take(others))}). "
            "Forbid the wrong link with `curate --links`."
        )

    def values(self, asked: Sequence[str]) -> list[Floats]:
        """The features that are asked for, and those that were measured in the image."""
        names = [*(name for name in self._numeric if name.startswith(MEASURED)), *asked]
        return [self._columns(name, whole=True)[:, 0] for name in dict.fromkeys(map(str.lower, names))]

    def embeddings(self, prefixes: Sequence[str]) -> list[Floats]:
        return [self._columns(prefix.lower(), whole=False) for prefix in prefixes]

    @cached_property
    def _numeric(self) -> list[str]:
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
        return [name for name, one in self.lineage.features.items() if any(kind(one.type) for kind in kinds)]

    def _columns(self, start: str, whole: bool) -> Floats:
        if not (
            names := [one for one in self._numeric if (one if whole else one[: len(start)]).lower() == start]
        ):
            raise EmbryoDBError(
                f"{self.specimen} has no numeric feature {'called' if whole else 'that begins with'} {start!r}. "
                f"It has: {listing(self._numeric, 20) or 'none'}."
            )
        columns = (self.lineage.features[name].cast(pa.float64(), safe=False) for name in names)
        return np.column_stack([one.to_numpy(zero_copy_only=False) for one in columns])[self.order]

    def relinked(self, parent: Ints, probability: Floats) -> Lineage:
        """The lineage with the tracker's links. An imported link keeps the probability that it came with."""
        lineage, curation, none = self.lineage, self.curation, np.broadcast_to(np.array(None), len(parent))
        parent = np.append(self.order, np.int32(-1))[parent[self.index[:-1]]]
        imported = (parent == curation.parent) & curation.stored
        stated = np.nan if lineage.link_probability is None else lineage.link_probability
        probability = np.where(parent < 0, np.nan, np.where(imported, stated, probability[self.index[:-1]]))
        features = {name: values for name, values in lineage.features.items() if name not in (NAME, PARENT)}
        if named := curation.names.null_count < len(lineage):
            features[NAME] = curation.names
        if (curation.parent >= 0).any():
            features[PARENT] = pa.array(lineage.nucleus[curation.parent], mask=curation.parent < 0)
        fate = np.where(curation.dies, "death", none) if np.any(curation.dies) else none
        names = curation.names.to_numpy(zero_copy_only=False) if named else none
        links = Links(parent, probability, imported & curation.new_cell, names, fate)
        return relink(replace(lineage, features=features), links)


def was_tracked(snapshot: Snapshot, specimen: str) -> bool:
    """Whether tracking, and not an import, made a specimen's cells."""
    stages = [part["stage"] for part in snapshot.parts("cells", specimen)]
    if stages == ["annotate"]:  # in format 1, it rescaled cells that another stage made
        runs = snapshot.read("runs").sort_by("commit").to_pylist()
        stages = [run["stage"] for run in runs if run["stage"] in MAKERS and specimen in run["specimens"]]
    return stages[-1:] == ["track"]


def read_input(snapshot: Snapshot, specimen: str, *, links: bool = True) -> TrackingInput:
    """Without `links`, imported links and families are forgotten."""
    if (kind := read_specimen(snapshot, specimen).kind) != "live":
        raise EmbryoDBError(f"{specimen} is a {kind} specimen. Only a live one can be tracked.")
    lineage = read_uncurated(snapshot, specimen)
    if not len(lineage) or not np.ptp(lineage.frame):
        raise EmbryoDBError(f"{specimen} has nuclei in fewer than two frames. Run `segment`, or import more.")
    lineage.require_positions(specimen, "tracking")
    return input_of(snapshot, specimen, lineage, links=links)


def input_of(snapshot: Snapshot, specimen: str, lineage: Lineage, *, links: bool = True) -> TrackingInput:
    """From the specimen's lineage without its curated links."""
    parent, features, cells = lineage.predecessor.astype(np.int32), lineage.features, lineage.cells
    if was_tracked(snapshot, specimen):
        found = lineage.link_probability is not None and np.isfinite(lineage.link_probability)
        parent, names = np.where(found, -1, parent), features.get(NAME, pa.nulls(len(lineage), pa.string()))
        if PARENT in features:
            imported = pc.index_in(features[PARENT], pa.array(lineage.nucleus)).fill_null(-1).to_numpy()
            parent = np.where(imported < 0, parent, imported)  # a proofreader may have deleted that nucleus
    elif cells.given_name.astype(bool).any():
        names = pa.array(cells.given_name, pa.string()).take(lineage.cell)
    else:
        names = pa.nulls(len(lineage), pa.string())
    dies, new_cell = np.zeros((2, len(lineage)), bool)
    dies[cells.start[1:][cells.fate == "death"] - 1] = True
    new_cell[cells.first_row[(cells.parent >= 0) & (child_counts(cells.parent) == 1)[cells.parent]]] = True
    family = _families(features.get(FAMILY), parent) if links else None
    parent = parent if links else np.full_like(parent, -1)
    curation = Curation(parent, names, family, parent == lineage.predecessor, new_cell, dies)
    return TrackingInput(specimen, lineage, curation)


def _families(ids: pa.Array | None, parent: Ints) -> Ints | None:
    """Ids that change along an imported link are those of cells, and not of families."""
    if ids is None:
        return None
    family = ids.dictionary_encode().indices.fill_null(-1).to_numpy()
    return family if (family == family[parent])[parent >= 0].all() else None


def has_open_families(snapshot: Snapshot, specimen: str) -> bool:
    """Whether the source puts nuclei in one tree without linking them."""
    if FAMILY not in snapshot.read("features", specimen).column_names:
        return False
    lineage = read_uncurated(snapshot, specimen)
    family = _families(lineage.features[FAMILY], lineage.predecessor)
    if family is None:
        return False
    return bool((np.bincount(family[(lineage.predecessor < 0) & (family >= 0)]) > 1).any())


def live_specimens(snapshot: Snapshot) -> list[str]:
    """Those that have nuclei with positions."""
    live = (name for name in snapshot.specimens if read_specimen(snapshot, name).kind == "live")
    return [name for name in live if len(snapshot.read("nuclei", name, columns=["x"])["x"].drop_null())]
