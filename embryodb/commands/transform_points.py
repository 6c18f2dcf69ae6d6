"""Apply a stored transform to points."""

import numpy as np
from numpy.typing import ArrayLike

from embryodb.atlas import AtlasLike, open
from embryodb.core.arrays import Floats
from embryodb.core.errors import EmbryoDBError
from embryodb.registration.transforms import Transform


def transform_points(
    atlas: AtlasLike,
    specimen: str,
    points: ArrayLike,
    *,
    to: str,
    frame: int | None = None,
    inverse: bool = False,
) -> Floats:
    """Carry points from a specimen's space into that of a target that it was registered to or pooled into.

    Args:
        specimen: The registered specimen.
        points: x, y and z along the last axis, in the units of the `nuclei` table.
        to: The target.
        frame: The specimen's frame; needed for a movie.
        inverse: Carry points from the target's space into the specimen's.
    """
    snapshot = open(atlas).snapshot
    rows = snapshot.read("transforms", snapshot.require(specimen), target=snapshot.require(to)).to_pylist()
    if not rows:
        raise EmbryoDBError(f"{specimen} is not registered to {to}, or that failed. Run `embryodb register`.")
    chosen = [row for row in rows if frame in (None, row["frame"])]
    if len(chosen) != 1:
        raise EmbryoDBError(
            f"Give one of the frames of {specimen}, from {rows[0]['frame']} to {rows[-1]['frame']}."
        )
    given = np.asarray(points, float)
    if given.shape[-1:] != (3,) or not np.isfinite(given).all():
        raise EmbryoDBError("Points must be finite, with x, y and z along the last axis.")
    transform = Transform.from_row(chosen[0])
    return (transform.apply_inverse if inverse else transform.apply)(given.reshape(-1, 3)).reshape(
        given.shape
    )
