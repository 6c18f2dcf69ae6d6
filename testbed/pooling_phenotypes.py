"""Plant phenotypes in real embryos, and score how well their cells are identified."""

from dataclasses import replace

import numpy as np

from embryodb.core.arrays import means, spans
from embryodb.core.indexing import build_lineage
from embryodb.core.neighbours import spacing


def clone_of(lineage, name):
    """Which cells descend from a named one. If it divided before the movie, which are named after it."""
    cells, found = lineage.cells, np.zeros(len(lineage.cells), bool)
    for cell, own in enumerate(cells.given_name):
        if own and own.startswith(name) and (own == name or own[len(name)].islower()):
            found[cell : cells.subtree_end[cell]] = True
    return found


def retimed(lineage, name, factor, carried=False):
    """From its first frame on, a clone's cycles last `factor` times as long.

    Its cells go through their own paths at the new pace or, if `carried`, keep the clone's centre where the
    tissue has it. Those that outrun the movie stay where they were last seen.
    """
    cells, clone, index = lineage.cells, clone_of(lineage, name), lineage.frame_index
    first, stop, count = index[cells.first_row], index[cells.last_row] + 1, len(lineage.frames)
    origin, to_end = first[clone].min(), stop == count
    first, stop = (
        np.where(clone, origin + np.ceil((at - origin) * factor), at).astype(int) for at in (first, stop)
    )
    stop = np.where(to_end, count, np.minimum(np.maximum(stop, first + 1), count))
    cell, frame = spans(first, stop)
    source = np.where(clone[cell], origin + (frame - origin) / factor, frame)
    position = lineage.interpolate(lineage.position, cell, np.interp(source, np.arange(count), lineage.times))
    if carried:
        old, new = clone[lineage.cell], clone[cell]
        shift = means(index[old], lineage.position[old], count) - means(frame[new], position[new], count)
        position[new] += np.nan_to_num(shift)[frame[new]]
    last_row = np.full(len(cells) + 1, -1)
    last_row[cell] = np.arange(len(cell))
    parent = np.where(frame > first[cell], np.arange(len(cell)) - 1, last_row[cells.parent[cell]])
    parent[frame[parent] >= frame] = -1
    return _rebuilt(lineage, frame, position, parent, cells.given_name[cell])


def displaced(lineage, name, radii, rng, frames=1):
    """A clone moves by some RMS radii of the embryo, in a random direction, in its first few frames."""
    rows, direction = clone_of(lineage, name)[lineage.cell], rng.normal(size=3)
    radius = np.sqrt(lineage.position[lineage.rows_at(lineage.frames[-1])].var(axis=0).sum())
    share = rows * np.clip((lineage.frame_index - lineage.frame_index[rows].min() + 1) / frames, 0, 1)
    shift = radii * radius * direction / np.linalg.norm(direction)
    return replace(lineage, position=lineage.position + share[:, None] * shift)


def dividing_once_more(lineage, name, rng):
    """Each leaf of a clone that lasts six frames divides halfway, along a random axis, into unnamed cells."""
    cells, length = lineage.cells, np.diff(lineage.cells.start)
    leaves = np.flatnonzero(clone_of(lineage, name) & (cells.fate != "division") & (length >= 6))
    middle = cells.first_row[leaves] + length[leaves] // 2
    which, rows = spans(middle, cells.last_row[leaves] + 1)
    axis = rng.normal(size=(len(leaves), 3))
    axis *= (
        0.4
        * spacing(lineage.position[lineage.rows_at(lineage.frames[-1])])
        / np.linalg.norm(axis, axis=1)[:, None]
    )
    position = np.vstack([lineage.position, lineage.position[rows] - axis[which]])
    position[rows] += axis[which]
    names = np.append(cells.given_name[lineage.cell], np.full(len(rows), None))
    names[rows] = None
    parent = np.where(rows == middle[which], rows - 1, len(lineage) + np.arange(len(rows)) - 1)
    index = lineage.frame_index
    return _rebuilt(lineage, np.r_[index, index[rows]], position, np.r_[lineage.predecessor, parent], names)


def _rebuilt(lineage, index, position, parent, names):
    times = dict(zip(lineage.frames.tolist(), lineage.times.tolist(), strict=True))
    return build_lineage(
        frame=lineage.frames[index],
        position=position,
        parent=parent,
        names=names,
        frame_times=times if lineage.time_calibrated else None,
    )


def identification(names, matches, canonical):
    """For each cell whose true name is canonical: (right, off by a generation, probability).

    A cell is off by a generation if its best match is in another generation than its namesake.
    """
    number = {name: cell for cell, name in enumerate(canonical.cells.given_name) if name}
    true = np.array([number.get(name, -1) for name in names])
    found, probability = np.full(len(true), -1), np.zeros(len(true))
    if matches is not None:
        best = matches.rank == 1
        found[matches.cell[best]], probability[matches.cell[best]] = (
            matches.target[best],
            matches.probability[best],
        )
    generation = canonical.cells.generation
    off = (found >= 0) & (generation[found] != generation[true])
    return np.column_stack([found == true, off, probability])[true >= 0]
