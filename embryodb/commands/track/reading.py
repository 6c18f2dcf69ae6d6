"""Read a specimen as the tracker takes it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from embryodb.commands.track.curation import Given, apply_curation, dying, read_given
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.tracking.known import Known
from embryodb.tracking.movie import Movie, depth_factor, make_movie

MAKERS = ("import", "add-labels", "segment", "track")  # the stages that make cells
MEASURED = ("intensity_", "confidence")  # how the features begin that are evidence without being asked for


@dataclass(frozen=True)
class Subject:
    """A lineage, and its rows in the tracker's order."""

    specimen: str
    lineage: Lineage
    given: Given

    @cached_property
    def order(self) -> Ints:
        """By frame and id, which unlike the order of rows is the same before and after tracking."""
        return np.lexsort((self.lineage.nucleus, self.lineage.frame))

    @cached_property
    def index(self) -> Ints:
        """Each row's place in `order`, and -1 for -1."""
        return np.append(np.argsort(self.order), -1)

    def movie(self) -> Movie:
        lineage, order = self.lineage, self.order
        time, position = lineage.time[order], lineage.position[order]
        if lineage.space == "unknown" and (factor := depth_factor(time, position)) != 1:
            logging.getLogger("embryodb").info(
                "%s is not calibrated, so planes are taken to lie %.1f pixels apart. See `annotate --voxel-size`.",
                self.specimen,
                factor,
            )
            position = position * (1, 1, factor)
        return make_movie(time, position, None if lineage.volume is None else lineage.volume[order])

    def known(self, snapshot: Snapshot) -> Known:
        curated = snapshot.read("curated_links", self.specimen)
        pinned, forbidden = apply_curation(self.specimen, self.lineage, self.given.parent, curated)
        return Known(self.index[pinned[self.order]], self.index[forbidden], dying(self.lineage)[self.order])

    def values(self, asked: Sequence[str]) -> list[Floats]:
        """The features that are asked for, and those that were measured in the image."""
        names = [name.lower() for name in self._numeric if name.startswith(MEASURED)]
        return [
            self._columns(name, whole=True)[:, 0] for name in dict.fromkeys([*names, *map(str.lower, asked)])
        ]

    def embeddings(self, prefixes: Sequence[str]) -> list[Floats]:
        return [self._columns(prefix.lower(), whole=False) for prefix in prefixes]

    @cached_property
    def _numeric(self) -> dict[str, pa.Array]:
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
        return {
            name: one for name, one in self.lineage.features.items() if any(kind(one.type) for kind in kinds)
        }

    def _columns(self, start: str, whole: bool) -> Floats:
        found = [
            one
            for name, one in self._numeric.items()
            if (name if whole else name[: len(start)]).lower() == start
        ]
        if not found:
            raise EmbryoDBError(
                f"{self.specimen} has no numeric feature {'called' if whole else 'that begins with'} {start!r}. "
                f"It has: {listing(self._numeric, 20) or 'none'}."
            )
        columns = [one.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) for one in found]
        return np.column_stack(columns)[self.order]


def was_tracked(snapshot: Snapshot, specimen: str) -> bool:
    """Whether tracking, and not an import, made a specimen's cells."""
    stages = [part["stage"] for part in snapshot.parts("cells", specimen)]
    if stages == ["annotate"]:  # it rescales cells that another stage made
        runs = snapshot.read("runs").sort_by("commit").to_pylist()
        stages = [run["stage"] for run in runs if run["stage"] in MAKERS and specimen in run["specimens"]]
    return stages[-1:] == ["track"]


def read_subject(snapshot: Snapshot, specimen: str, *, links: bool = True) -> Subject:
    """Without `links`, imported ones are forgotten."""
    if (kind := read_specimen(snapshot, specimen).kind) != "live":
        raise EmbryoDBError(f"{specimen} is a {kind} specimen. Only a live one can be tracked.")
    lineage = read_lineage(snapshot, specimen, features=True, renamed=False)
    if not len(lineage) or not np.ptp(lineage.frame):
        raise EmbryoDBError(f"{specimen} has nuclei in fewer than two frames. Run `segment`, or import more.")
    given = read_given(lineage, was_tracked(snapshot, specimen))
    return Subject(specimen, lineage, given if links else Given(np.full(len(lineage), -1), given.names))


def live_specimens(snapshot: Snapshot) -> list[str]:
    """Those that have nuclei."""
    live = (name for name in snapshot.specimens if read_specimen(snapshot, name).kind == "live")
    return [name for name in live if row_count(snapshot, "nuclei", name)]


def row_count(snapshot: Snapshot, table: str, specimen: str) -> int:
    return sum(part["rows"] for part in snapshot.parts(table, specimen))
