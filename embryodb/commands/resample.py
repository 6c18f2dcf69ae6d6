"""Resample a registered specimen's channels into its target's space."""

from dataclasses import dataclass

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import scale_of
from embryodb.core.image import Image
from embryodb.core.report import Report
from embryodb.registration import warping
from embryodb.registration.transforms import Transform
from embryodb.spec import Key
from embryodb.store.images import attributes_of, image_key, staging, stored_image, stored_levels
from embryodb.store.matches import read_warp
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.store.zarr_writer import write_ome_zarr

MARGIN = 0.15  # around the target's nuclei, as a share of their extent
MOST_VOXELS = 2**36  # in one frame


@dataclass(frozen=True)
class Resampled(Report):
    specimen: str
    target: str
    image: str
    correlation: tuple[float, float] | None  # with the target's image, before and after refining

    def __str__(self) -> str:
        refined = "\nRefining took the correlation of the nuclei channels from {:.3f} to {:.3f}."
        return f"{self.specimen} on {self.target}: {self.image}" + (
            refined.format(*self.correlation) if self.correlation else ""
        )


def resample(
    atlas: AtlasLike,
    specimen: str,
    *,
    to: str,
    voxel_size: tuple[float, float, float] | None = None,
    refine: bool = False,
    seed: int = 0,
) -> Resampled:
    """Resample a registered specimen's channels into its target's space, and store them.

    Args:
        specimen: One that has an image.
        to: The target that it was registered to or pooled into.
        voxel_size: Of the result, as Z,Y,X. By default that of the target's image, or else cubes as large as
            the specimen's voxels.
        refine: First refine the stored B-spline, so that the nuclei channels of both images correlate best.
            Matches stay as they are. Needs the `refine` extra.
        seed: For the voxels that refining samples.
    """
    parameters = {"specimen": specimen, "to": to, "voxel_size": voxel_size, "refine": refine}
    with transaction(atlas, "resample", parameters, seed=seed) as changes:
        snapshot = changes.snapshot
        image = stored_image(snapshot, specimen)
        rows = snapshot.read("transforms", specimen, target=snapshot.require(to)).to_pylist()
        if not rows:
            raise EmbryoDBError(f"{specimen} is not registered to {to}. Run `embryodb register` first.")
        transforms, correlation = {row["frame"]: Transform.from_row(row) for row in rows}, None
        grid = _grid(snapshot, to, image, scale_of(next(iter(transforms.values())).matrix), voxel_size)
        inputs = [image_key(specimen), Key("transforms", specimen, target=to)]
        options = {"voxel_size": voxel_size, "refine": refine, "seed": seed}
        if changes.is_current(image_key(specimen, "resampled", to), [*inputs, image_key(to)], options):
            return Resampled(specimen, to, str(stored_image(snapshot, specimen, "resampled", to)), None)
        if refine:
            refined = _refined(snapshot, specimen, to, transforms, seed)
            transforms = {frame: one.transform for frame, one in refined.items()}
            correlation = tuple(
                np.mean([(one.before, one.after) for one in refined.values()], axis=0).tolist()
            )
            rows = [{"frame": frame, **transform.to_row()} for frame, transform in transforms.items()]
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            changes.put("transforms", columns, specimen=specimen, target=to, same_content=True)
        warped = warping.warp(stored_levels(snapshot, specimen), transforms, grid)
        purpose = repr((snapshot.by_key[image_key(specimen)]["id"], grid.origin, rows))
        with staging(changes, specimen, warped, purpose=purpose) as folder:
            write_ome_zarr(folder / "resampled", warped)
            changes.put_image(
                folder / "resampled", specimen=specimen, name="resampled", target=to, inputs=inputs
            )
    return Resampled(specimen, to, str(warped), correlation)


def _grid(
    snapshot: Snapshot, target: str, image: Image, scale: float, voxel_size: tuple[float, ...] | None
) -> Image:
    """The grid of the target's image, or else one around all of its nuclei."""
    if voxel_size is not None and not (
        len(voxel_size) == 3 and all(0 < size < np.inf for size in voxel_size)
    ):
        raise EmbryoDBError("--voxel-size takes three positive numbers, as Z,Y,X.")
    if not read_specimen(snapshot, target).space_calibrated:
        raise EmbryoDBError(f"{target} has no voxel size. Give it with `embryodb annotate --voxel-size`.")
    if levels := stored_levels(snapshot, target):
        low, spacing = levels[0].offset, levels[0].spacing
        extent = (np.array(levels[0].shape[2:]) - 1) * spacing
    else:
        points = read_lineage(snapshot, target).position[:, ::-1]
        margin = MARGIN * np.ptp(points, axis=0).max() * (np.ptp(points, axis=0) > 0)
        low, extent = points.min(axis=0) - margin, np.ptp(points, axis=0) + 2 * margin
        spacing = np.full(3, scale * np.exp(np.log(image.spacing[image.flat :]).mean()))
    spacing = spacing if voxel_size is None else np.array(voxel_size)
    shape = np.rint(extent / spacing) + 1
    if shape.prod() > MOST_VOXELS:
        raise EmbryoDBError(f"A frame would have {shape.prod():,.0f} voxels. Give a larger --voxel-size.")
    return warping.on_grid(image, shape.tolist(), spacing, low)


def _refined(
    snapshot: Snapshot, specimen: str, target: str, transforms: dict[int, Transform], seed: int
) -> dict[int, warping.Refined]:
    """Each frame against the target's frame of the same stage."""
    moving, fixed = stored_levels(snapshot, specimen), stored_levels(snapshot, target)
    if not fixed:
        raise EmbryoDBError(f"--refine compares images, and {target} has none. Leave it out.")
    warp = read_warp(snapshot, specimen, target)
    stage = snapshot.read("registrations", specimen, target=target)["target_time"][0].as_py() or 0
    stages = warp(np.array(moving[0].times)) if warp else [stage]
    own, other = (attributes_of(snapshot, name)["nuclei_channel"] for name in (specimen, target))
    refined = {}
    for frame, transform in transforms.items():
        nearest = int(np.abs(np.subtract(fixed[0].times, stages[frame])).argmin())
        views = warping.View(moving, frame, own), warping.View(fixed, nearest, other)
        refined[frame] = warping.refine(*views, transform, seed)
    return refined
