"""Nuclei that people added or deleted. They are known by their places, and so outlive a new import or segmentation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Flags, Floats
from embryodb.core.indexing import Links, links_of, relink
from embryodb.core.lineage import Lineage
from embryodb.spec import Key
from embryodb.store.anchors import LEAST_PAIRS, SAMPLE, follow, positions_of, rows_of_source_ids

if TYPE_CHECKING:
    from embryodb.store.transaction import Transaction


@dataclass(frozen=True)
class Place:
    frame: int
    position: Floats


def record(run: "Transaction", specimen: str, lineage: Lineage, row: int, kind: str) -> None:
    """Note that a row of this lineage was `added`, or is to be `deleted`."""
    stored = run.read(Key("curated_nuclei", specimen)).drop_columns("specimen")
    rows, number = stored.to_pylist(), pc.max(stored["set"]).as_py() or 0
    references = stored.filter((pc.field("set") == number) & (pc.field("kind") == "reference"))
    same = rows_of_source_ids(lineage, references["id"])
    moved = lineage.position[same[same >= 0]].astype(np.float32) != positions_of(references)[same >= 0]
    new = [(row, kind)]
    if 2 * (same >= 0).sum() <= len(references) or moved.any():
        sample = np.unique(np.linspace(0, len(lineage) - 1, SAMPLE).astype(int))
        number, new = number + 1, [*((one, "reference") for one in sample), *new]
    for one, what in new:
        others = lineage.position[np.setdiff1d(lineage.rows_at(lineage.frame[one]), [one])]
        distance = np.linalg.norm(others - lineage.position[one], axis=1)
        rows.append(
            {
                "set": number,
                "number": len(rows),
                "kind": what,
                "id": lineage.source_ids[one].as_py(),
                "frame": int(lineage.frame[one]),
                **dict(zip("xyz", lineage.position[one].tolist(), strict=True)),
                "reach": float(distance.min()) / 2 if len(distance) else None,
            }
        )
    run.put("curated_nuclei", pa.Table.from_pylist(rows, stored.schema), specimen=specimen)


def with_curated_nuclei(run: "Transaction", specimen: str, lineage: Lineage) -> Lineage:
    """New nuclei of a specimen, less those that were deleted and with those that were added and are still lacking."""
    removed, added = _differences(run.read(Key("curated_nuclei", specimen)), lineage)
    return with_nuclei(lineage, removed, added) if removed or added else lineage


def deleted(run: "Transaction", specimen: str, lineage: Lineage) -> Flags:
    """The rows of new nuclei that `with_curated_nuclei` takes out."""
    return np.isin(
        np.arange(len(lineage)), _differences(run.read(Key("curated_nuclei", specimen)), lineage)[0]
    )


def _differences(curated: pa.Table, lineage: Lineage) -> tuple[list[int], list[Place]]:
    """The rows to take out and the places to add, from replaying the edits in their order."""
    removed: list[int] = []
    added: list[Place] = []
    for kind, place, reach in _edits(curated, lineage):
        rows = np.setdiff1d(lineage.rows_at(place.frame), removed)
        ours = [at for at, one in enumerate(added) if one.frame == place.frame]
        points = np.vstack([lineage.position[rows], *(added[at].position for at in ours)])
        distance = np.linalg.norm(points - place.position, axis=1)
        if not (distance <= reach).any():
            added += [place] * (kind == "added" and place.frame in lineage.frames)
        elif kind == "deleted" and (nearest := int(distance.argmin())) < len(rows):
            removed.append(int(rows[nearest]))
        elif kind == "deleted":
            del added[ours[nearest - len(rows)]]
    return removed, added


def _edits(curated: pa.Table, lineage: Lineage) -> Iterator[tuple[str, Place, float]]:
    """Each edit's kind, with its place and reach in a lineage. Those of another embryo are left out."""
    for number in curated["set"].unique().to_pylist() if len(lineage) and lineage.has_positions else ():
        own = curated.filter(pc.field("set") == number)
        references, edits = (own.filter(test(own["kind"], "reference")) for test in (pc.equal, pc.not_equal))
        rows = follow(references, lineage)
        if not (found := rows >= 0).any():
            continue
        before, after = positions_of(references)[found], lineage.position[rows[found]]
        shift = int(np.median(lineage.frame[rows[found]] - references["frame"].to_numpy()[found]))
        position, scale = positions_of(edits), 1.0
        reach = references["reach"].fill_null(np.inf).to_numpy()[found]
        if len(before) >= LEAST_PAIRS and np.median(np.linalg.norm(after - before, axis=1) / reach) > 1 / 2:
            centre, goal = before.mean(axis=0), after.mean(axis=0)  # they were calibrated anew
            matrix = np.linalg.lstsq(before - centre, after - goal)[0]
            position = (position - centre) @ matrix + goal
            scale = np.linalg.svd(matrix, compute_uv=False)[1 if lineage.is_flat else 2]
        for edit, point in zip(edits.to_pylist(), position, strict=True):
            radius = np.inf if edit["reach"] is None else edit["reach"] * scale
            yield edit["kind"], Place(edit["frame"] + shift, point), radius


def with_nuclei(lineage: Lineage, removed: list[int], added: list[Place]) -> Lineage:
    """Without some rows, whose tracks close over the gap, and with unlinked nuclei that have the highest ids."""
    kept, ids, count = np.setdiff1d(np.arange(len(lineage)), removed), lineage.source_id, len(added)

    def extended(values: np.ndarray, filler: object) -> np.ndarray:
        return np.concatenate([values, np.full(count, filler, values.dtype)])

    longer = replace(
        lineage,
        nucleus=extended(lineage.nucleus, lineage.nucleus.max() + 1 + np.arange(count)),
        frame=extended(lineage.frame, [one.frame for one in added]),
        position=np.vstack([lineage.position, *(one.position for one in added)]),
        source_id=ids and pa.concat_arrays([ids, pa.array(_new_ids(ids, count), ids.type)]),
        volume=None if lineage.volume is None else extended(lineage.volume, np.nan),
        label=None if lineage.label is None else extended(lineage.label, 0),
        features={
            key: pa.concat_arrays([one, pa.nulls(count, one.type)]) for key, one in lineage.features.items()
        },
    )
    links = Links(*map(extended, vars(links_of(lineage, kept)).values(), (-1, np.nan, False, None, None)))
    links.probability[links.parent < 0] = np.nan
    return relink(longer, links, np.append(kept, len(lineage) + np.arange(count)))


def _new_ids(ids: pa.Array, count: int) -> list[str]:
    taken = set(ids.filter(pc.starts_with(ids, "added-")).to_pylist())
    return [one for at in range(len(taken) + count) if (one := f"added-{at + 1}") not in taken][:count]
