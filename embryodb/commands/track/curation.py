"""What people gave a specimen, which every run of tracking must keep: names, imported links and curated ones.

A tracked lineage no longer shows which nuclei were named or linked beforehand, so two features remember it.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.store.curation import rows_of_source_ids
from embryodb.tracking.events import keys

NAME, PARENT = "name_before_tracking", "parent_before_tracking"


@dataclass(frozen=True)
class Given:
    """By row of a lineage."""

    parent: Ints  # imported, or -1
    names: pa.Array


def read_given(lineage: Lineage, tracked: bool) -> Given:
    """`tracked`: whether tracking made the lineage, so that only the features say what was given."""
    if not tracked:
        names = pa.array(lineage.cells.given_name, pa.string()).take(lineage.cell)
        return Given(lineage.predecessor, names)
    guessed = lineage.link_probability is not None and np.isfinite(lineage.link_probability)
    parent = np.where(guessed, -1, lineage.predecessor)
    if PARENT in lineage.features:
        linked = lineage.features[PARENT].is_valid().to_numpy(zero_copy_only=False)
        parent[linked] = lineage.rows_of(lineage.features[PARENT].drop_null().to_numpy())
    return Given(parent, lineage.features.get(NAME, pa.nulls(len(lineage), pa.string())))


def apply_curation(specimen: str, lineage: Lineage, parent: Ints, curated: pa.Table) -> tuple[Ints, Ints]:
    """The pinned parent of each row, where curation overrides imported links, and the forbidden links."""
    links = np.stack([rows_of_source_ids(lineage, curated[end]) for end in ("source", "target")])
    sound = (links >= 0).all(axis=0) & (lineage.frame[links[0]] < lineage.frame[links[1]])
    if not sound.all():
        lost = (f"{row['source']} to {row['target']}" for row in curated.filter(~sound).to_pylist())
        logging.getLogger("embryodb").warning(
            "Curated links of %s no longer resolve, and are kept: %s.", specimen, listing(lost)
        )
    linked = curated["linked"].to_numpy()
    (source, target), forbidden = links[:, sound & linked], links[:, sound & ~linked]
    parent = np.where(np.isin(keys(np.stack([parent, np.arange(len(parent))])), keys(forbidden)), -1, parent)
    parent[target] = source

    def refuse(row: int, fault: str, others: Ints) -> None:
        ids = lineage.source_ids
        raise EmbryoDBError(
            f"{specimen}: nucleus {ids[row]} is pinned to {fault} ({listing(ids.take(others))}). "
            "Forbid the wrong link with `curate --links`."
        )

    for row in target[parent[target] != source][:1]:
        refuse(row, "several parents", source[target == row])
    for row in source[np.bincount(parent + 1)[source + 1] > 2][:1]:
        refuse(row, "more than two daughters", np.flatnonzero(parent == row))
    return parent, forbidden


def dying(lineage: Lineage) -> np.ndarray:
    """Whether each row is the last of a cell that the source says dies."""
    return (lineage.cells.fate == "death")[lineage.cell] & (np.diff(lineage.cell, append=-1) != 0)


def relinked(lineage: Lineage, given: Given, parent: Ints, probability: Floats) -> Lineage:
    """The same nuclei with these links. An imported link keeps the probability that it came with."""
    imported = (parent == given.parent) & (parent == lineage.predecessor)
    earlier = np.nan if lineage.link_probability is None else lineage.link_probability
    only_daughter = imported & (np.diff(lineage.cell, prepend=-1) != 0)
    only_daughter &= np.bincount(lineage.predecessor + 1)[parent.clip(max=lineage.predecessor.max()) + 1] == 1
    features = {name: values for name, values in lineage.features.items() if name not in (NAME, PARENT)}
    if given.names.null_count < len(lineage):
        features[NAME] = given.names
    if (given.parent >= 0).any():
        features[PARENT] = pa.array(lineage.nucleus[given.parent], mask=given.parent < 0)
    built = build_lineage(
        frame=lineage.frame,
        position=lineage.position,
        parent=parent,
        names=given.names,
        new_cell=only_daughter,
        dies=dying(lineage),
        volume=lineage.volume,
        label=lineage.label,
        link_probability=np.where(parent < 0, np.nan, np.where(imported, earlier, probability)),
        extra_links=lineage.extra_links,
        contacts=lineage.contacts,
    )
    row = built.nucleus
    return replace(
        built,
        nucleus=lineage.nucleus[row],
        source_id=None if lineage.source_id is None else lineage.source_id.take(row),
        features={name: values.take(row) for name, values in features.items()},
        frames=lineage.frames,
        times=lineage.times,
        space=lineage.space,
        time_calibrated=lineage.time_calibrated,
    )
