"""Turn a canonical specimen onto its anatomical axes, with everything that is stored in its coordinates."""

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import nearest
from embryodb.core.geometry import moved
from embryodb.core.lineage import Floats
from embryodb.core.transforms import Warp
from embryodb.pooling.axes import anatomical_axes
from embryodb.registration.transforms import Transform, fit_bspline
from embryodb.spec import IMAGES, Key
from embryodb.spec.tables.anatomy import SIDES
from embryodb.store.curation import curated_cells
from embryodb.store.specimens import read_lineage
from embryodb.store.transaction import Transaction

SPLINE_SAMPLES = 2  # between two knots, to which a turned spline is fitted
SPLINE_STIFFNESS = 1e-4  # so that it follows them closely


def orient(run: Transaction, canonical: str) -> bool:
    """Whether its curated cells mark two axes or more, so that it was turned. No distance changes."""
    if not len(markers := run.read(Key("curated_axes", canonical))):
        return False
    staged = run.staged
    lineage = read_lineage(staged, canonical, renamed=False)
    cells = curated_cells(lineage, markers)
    sides = np.array([SIDES[side] for side in markers["side"].to_pylist()], float)[cells >= 0]
    if sides.any(axis=0).sum() < 2:
        return False
    matrices = anatomical_axes(lineage, cells[cells >= 0], sides)
    position = moved(matrices[lineage.frame_index], lineage.position).astype(np.float32)
    _amend(run, Key("nuclei", canonical), dict(zip("xyz", position.T, strict=True)))

    spread = run.read(key := Key("canonical_positions", canonical))
    rotation = matrices[np.searchsorted(lineage.frames, spread["frame"].to_numpy()), :3, :3]
    names = [["cov_" + "".join(sorted(row + column)) for column in "xyz"] for row in "xyz"]
    covariance = np.array([[spread[name].to_numpy() for name in row] for row in names]).transpose(2, 0, 1)
    turned = (rotation @ covariance @ rotation.mT).astype(np.float32)
    turned[:, range(3), range(3)] = abs(turned[:, range(3), range(3)])
    _amend(run, key, {names[i][j]: pa.array(turned[:, i, j], from_pandas=True) for i, j in np.ndindex(3, 3)})

    for specimen in (part["specimen"] for part in staged.parts("transforms", target=canonical)):
        stored = run.read(key := Key("transforms", specimen, target=canonical))
        frames = nearest(lineage.times, _target_times(run, specimen, canonical, stored["frame"].to_numpy()))
        rows = [
            _followed_by(Transform.from_row(row), matrix).to_row()
            for row, matrix in zip(stored.to_pylist(), matrices[frames], strict=True)
        ]
        _amend(run, key, {name: pa.array([row[name] for row in rows], stored[name].type) for name in rows[0]})
        run.delete(Key(IMAGES, specimen, None, canonical, "resampled"))
    return True


def _amend(run: Transaction, key: Key, columns: dict[str, object]) -> None:
    rows = run.read(key)
    run.amend(key, dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


def _target_times(run: Transaction, specimen: str, canonical: str, frame: np.ndarray) -> Floats:
    knots, stage = (
        run.read(Key(table, specimen, target=canonical)) for table in ("time_warps", "registrations")
    )
    if len(knots) < 2:
        return np.full(len(frame), stage["target_time"].fill_null(0)[0].as_py())
    frames = run.read(Key("frames", specimen))
    times = np.interp(frame, frames["frame"].to_numpy(), frames["time"].to_numpy())
    return Warp(knots["time"].to_numpy(), knots["target_time"].to_numpy())(times)


def _followed_by(transform: Transform, matrix: Floats) -> Transform:
    """A spline's knots lie along the axes, so it is fitted again."""
    linear = Transform(matrix @ transform.matrix)
    if not (spline := transform.spline):
        return linear
    knots = np.array(spline.coefficients.shape[:3])
    steps = np.indices((knots - 3) * SPLINE_SAMPLES + 1).reshape(3, -1).T / SPLINE_SAMPLES + 1
    points = moved(np.linalg.inv(transform.matrix), spline.origin + steps * spline.spacing)
    target = moved(matrix, transform.apply(points))
    return fit_bspline(
        points, target, affine=linear, spacing=spline.spacing.min(), stiffness=SPLINE_STIFFNESS
    )
