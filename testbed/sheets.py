"""A flat tissue of packed cells that grow and divide, or shrink and leave, with its true masks."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import smooth_field
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.measure.regions import measure_labels

PIXEL = 0.125  # of a mask; a cell's mean area is 1
SETTLING = 4  # frames before the movie begins


@dataclass(frozen=True)
class Sheet:
    lineage: Lineage  # in pixels
    masks: np.ndarray  # T, Y, X; a cell's label is its row plus one


def make_sheet(
    seed: int = 0,
    *,
    cells: int = 300,
    frames: int = 10,
    cycle: float = 6,
    waves: float = 0.4,
    jostle: float = 0.07,
    flicker: float = 0.15,
    warp: float = 0.15,
    clipped: bool = False,
) -> Sheet:
    """Film the middle of a tissue that keeps its area. The cells tile a power diagram.

    Args:
        cycle: The usual frames from a cell's birth until it divides or leaves.
        waves: How much the rates of dividing and of leaving vary by frame, as the SD of their logarithms.
        jostle: The SD of a cell's own step, in cell widths.
        flicker: The SD of the logarithm of a cell's area about its trend.
        warp: How far each frame is distorted, in cell widths.
        clipped: Whether cells at the border are cut off there, or left out.
    """
    rng, side = np.random.default_rng([seed, 14]), np.sqrt(cells)
    tissue = np.mgrid[0:side:0.19, 0:side:0.19].reshape(2, -1).T
    window = np.moveaxis(np.mgrid[0.8 : side - 0.8 : PIXEL, 0.8 : side - 0.8 : PIXEL][::-1], 0, -1)
    site = tissue[rng.choice(len(tissue), cells, replace=False)]
    power: Floats = np.zeros(cells)
    area, age = rng.lognormal(0, 0.15, cells), rng.uniform(0, 1, cells)
    growing, row = rng.random(cells) < 0.5, np.full(cells, -1)
    shrinking, punctual = rng.uniform(0, 0.5), rng.uniform(2, 5)
    masks, parents, count = [], [], 0
    for frame in range(-SETTLING, frames):
        age += 1 / cycle
        area *= np.exp(rng.normal(np.where(growing, 0.65, -shrinking) / cycle, 0.15 / np.sqrt(cycle)))
        crowding, wave = len(area) / cells, rng.lognormal(0, waves, 2)
        hazard = np.where(
            growing,
            wave[0] * age**punctual * area**3 / crowding,
            wave[1] * (0.3 + age**2) * 0.6 * crowding**2 / area**2,
        )
        ends = rng.random(len(area)) < -np.expm1(-2 * hazard / cycle)
        source = np.repeat(np.arange(len(area)), 1 + ends * np.where(growing, 1, -1))
        site, area, power = site[source], area[source], power[source]
        age, growing, row = age[source], growing[source], row[source]
        first = np.flatnonzero(source[1:] == source[:-1])
        axis = rng.normal(size=(len(first), 2))
        axis *= 0.4 * np.sqrt(area[first, None]) / np.linalg.norm(axis, axis=1, keepdims=True)
        share = rng.normal(0.5, 0.04, len(first))
        for daughter, own, sign in ((first, share, 1), (first + 1, 1 - share, -1)):
            site[daughter] += sign * axis
            area[daughter] *= 1.1 * own
            power[daughter] = age[daughter] = 0
            growing[daughter] = rng.random(len(first)) < 0.5 / crowding
        area *= (len(area) / area.sum()) ** 0.3
        site += jostle * (0.7 * rng.standard_t(3, site.shape) + smooth_field(site, 3, rng)[:, :2])
        wanted = area * rng.lognormal(0, flicker, len(area))
        site, power = _relaxed(site, power, wanted * cells / wanted.sum(), tissue, cells / len(tissue))
        if frame < 0:
            continue

        points = window.reshape(-1, 2)
        bent = warp * smooth_field(site, 6, rng)[:, :2]
        owner = _owners(site + bent + rng.normal(0, 0.2 * flicker, site.shape), power, points)
        owner = owner.reshape(window.shape[:2])
        shown = np.bincount(owner.ravel(), minlength=len(site)) > 6
        shown[np.append(owner[[0, -1]], owner[:, [0, -1]])] &= clipped
        parents.append(row[shown])
        row, count = np.where(shown, count + np.cumsum(shown) - 1, -1), count + shown.sum()
        masks.append(row[owner] + 1)

    regions = list(map(measure_labels, masks))
    lineage = build_lineage(
        frame=np.repeat(np.arange(frames), list(map(len, regions))),
        position=np.concatenate([one.position for one in regions]),
        parent=np.concatenate(parents),
        volume=np.concatenate([one.volume for one in regions]),
    )
    return Sheet(lineage, np.append(0, np.argsort(lineage.nucleus) + 1).astype(np.uint32)[np.array(masks)])


def _owners(site: Floats, power: Floats, points: Floats) -> Ints:
    lifted = np.column_stack([site, np.sqrt(power.max() - power)])
    return KDTree(lifted).query(np.pad(points, ((0, 0), (0, 1))))[1]


def _relaxed(
    site: Floats, power: Floats, wanted: Floats, points: Floats, each: float
) -> tuple[Floats, Floats]:
    """Move the cells towards these areas, and their sites towards their middles. `each` is a point's area."""
    for _ in range(4):
        owner = _owners(site, power, points)
        size = np.bincount(owner, minlength=len(site))
        middle = np.column_stack([np.bincount(owner, one, len(site)) for one in points.T])
        power = 0.9 * power + 0.35 * (wanted - size * each)
        site = np.where(size[:, None] > 0, 0.6 * site + 0.4 * middle / size.clip(1)[:, None], site)
    return site, power
