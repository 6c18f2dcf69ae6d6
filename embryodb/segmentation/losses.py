"""Each head's targets, from labels (batch, Z, Y, X), and its loss, from outputs (batch, *space, output)."""

from types import SimpleNamespace

import numba
import numpy as np
import torch
from scipy import ndimage
from skimage.morphology import skeletonize
from torch import Tensor
from torch.nn import functional

from embryodb.core.arrays import means
from embryodb.core.geometry import radius_of
from embryodb.segmentation import parameters as p
from embryodb.segmentation.model import BACKGROUND, INNER, OUTER, SHARED, TIP, Design

RIM = 2.0  # the width of the outer class, in pixels
DECISIVE = 5.0  # the added weight of a pixel right between two objects, or on an axis
SIGMA = 2.5  # of the separation weight of Ronneberger et al. (2015)
ELONGATED = 1.6  # the least length of an object with tips, in widths


def targets(crops: np.ndarray, full: bool) -> tuple[np.ndarray, np.ndarray]:
    """The class and the weight of each pixel of a batch (crop, Z, Y, X). The weights balance the classes.

    Args:
        full: Mark tips, and add weight to the pixels that decide how many objects there are: between
            neighbours, and along each object's axis, which is inner even where the object narrows.
    """
    edge, two = np.stack([_distances(crop, 4 if len(crop) == 1 else 2) for crop in crops], axis=1)
    rim = (edge <= RIM) | (crops == SHARED)
    classes = np.where(crops == 0, BACKGROUND, np.where(rim, OUTER, INNER))
    if not full:
        return classes, _balance(classes)[classes]
    axes = np.stack([_axes(one) for one in (crops > 0) & (edge > 1)])
    classes[axes] = INNER
    for labels, marked in zip(crops, classes, strict=True):
        if labels.max() > 0:
            marked[labels > 0] = np.where(_at_tip(labels), TIP, marked[labels > 0])
    # Both sides of an outline weigh the same, or objects would come out too wide.
    weights = _balance(classes)[np.where(rim & (crops == 0), OUTER, classes)]
    return classes, weights + DECISIVE * np.maximum(np.exp(-(two**2) / (2 * SIGMA**2)), axes)


def _balance(classes: np.ndarray) -> np.ndarray:
    return np.clip(np.bincount(classes.ravel(), minlength=TIP + 1) / classes.size, 0.01, 1) ** -0.5


def _axes(inside: np.ndarray) -> np.ndarray:
    """The skeleton, widened so that its pixels share faces."""
    skeleton = skeletonize(inside[0])[None] if len(inside) == 1 else skeletonize(inside)
    return ndimage.binary_dilation(skeleton) & inside


def _at_tip(labels: np.ndarray) -> np.ndarray:
    """For each labelled pixel, whether it is within half a width of an end that the crop did not cut."""
    points, own = np.argwhere(labels > 0), labels[labels > 0]
    ends, distances = [means(own, points, own.max() + 1)], []
    for _ in range(3):  # the farthest from the centre is one end, and the farthest from that the other
        distances.append(np.linalg.norm(points - ends[-1][own], axis=1))
        longest, end = np.zeros(len(ends[0])), np.zeros_like(ends[0])
        np.maximum.at(longest, own, distances[-1])
        farthest = distances[-1] == longest[own]
        end[own[farthest]] = points[farthest]
        ends.append(end)
    flat = len(labels) == 1
    width = (np.bincount(own) / (longest + 1)) ** (1 if flat else 0.5)
    tip = np.zeros(len(own), bool)
    for end, distance in zip(ends[1:3], distances[1:], strict=True):
        whole = ((end > 0) & (end < np.array(labels.shape) - 1))[:, flat:].all(axis=1)
        tip |= (whole & (longest > ELONGATED * width))[own] & (distance < 0.6 * width[own])
    return tip


@numba.njit(cache=True, nogil=True)
def _distances(labels: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """To the nearest pixel of another label, and to the two nearest objects together, within a window."""
    edge, two = np.empty(labels.shape, np.float32), np.empty(labels.shape, np.float32)
    for z, y, x in np.ndindex(labels.shape):
        other = first = second = 10**4
        nearest = 0
        for i in range(max(z - reach, 0), min(z + reach + 1, labels.shape[0])):
            for j in range(max(y - reach, 0), min(y + reach + 1, labels.shape[1])):
                for k in range(max(x - reach, 0), min(x + reach + 1, labels.shape[2])):
                    label, squared = labels[i, j, k], (i - z) ** 2 + (j - y) ** 2 + (k - x) ** 2
                    if label != labels[z, y, x]:
                        other = min(other, squared)
                    if label == 0:
                        continue
                    if label == nearest:
                        first = min(first, squared)
                    elif squared < first:
                        nearest, first, second = label, squared, first
                    else:
                        second = min(second, squared)
        edge[z, y, x], two[z, y, x] = np.sqrt(other), np.sqrt(first) + np.sqrt(second)
    return edge, two


SAMPLES = 96  # inside each object, and as many outside
CANDIDATES = 64  # for the medoid of an object that does not hold its geometric median


@numba.njit(cache=True, nogil=True, fastmath=True)
def medoid(points: np.ndarray) -> np.ndarray:
    """The point with the least summed distance to the others, in linear time.

    That sum is convex, so the point is next to the geometric median if any is. Else it is the best of a few.
    """
    z, y, x = points[:, 0].mean(), points[:, 1].mean(), points[:, 2].mean()
    nearest, least = 0, np.inf
    for _ in range(4):  # Weiszfeld's iteration
        total = sum_z = sum_y = sum_x = 0.0
        nearest, least = 0, 1e30
        for at in range(len(points)):
            squared = (points[at, 0] - z) ** 2 + (points[at, 1] - y) ** 2 + (points[at, 2] - x) ** 2
            if squared < least:
                nearest, least = at, squared
            weight = 1 / np.sqrt(squared + 0.25)
            total += weight
            sum_z += weight * points[at, 0]
            sum_y += weight * points[at, 1]
            sum_x += weight * points[at, 2]
        z, y, x = sum_z / total, sum_y / total, sum_x / total
    if least > 1:
        least = 1e30
        for one in range(0, len(points), len(points) // CANDIDATES + 1):
            z, y, x = points[one]
            total = 0.0
            for at in range(len(points)):
                total += np.sqrt(
                    (points[at, 0] - z) ** 2 + (points[at, 1] - y) ** 2 + (points[at, 2] - x) ** 2
                )
            if total < least:
                nearest, least = one, total
    return points[nearest]


@numba.njit(forceinline=True)
def _assign(point: np.ndarray, z: int, y: int, x: int) -> None:
    """Assigning to a whole row takes numba seconds to compile."""
    point[0], point[1], point[2] = z, y, x


@numba.njit(cache=True, nogil=True)
def sample_objects(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each object of one crop: its samples as Z, Y, X, those inside first; its medoid; and its size.

    An outer sample for which no place is found is -1.
    """
    np.random.seed(seed)
    depth, height, width = labels.shape
    sizes = np.zeros(max(labels.max(), 0) + 1, np.int64)
    for value in labels.ravel():
        if value > 0:
            sizes[value] += 1
    ends = np.cumsum(sizes) - sizes
    points = np.empty((sizes.sum(), 3), np.int64)
    for z, y, x in np.ndindex(labels.shape):
        if labels[z, y, x] > 0:
            _assign(points[ends[labels[z, y, x]]], z, y, x)
            ends[labels[z, y, x]] += 1
    present = np.flatnonzero(sizes)
    samples, medoids = np.full((len(present), 2 * SAMPLES, 3), -1), np.empty((len(present), 3), np.int64)
    for row, label in enumerate(present):
        own = points[ends[label] - sizes[label] : ends[label]]
        z, y, x = medoid(own)
        _assign(medoids[row], z, y, x)
        radius = 1 + (np.sqrt(len(own) / np.pi) if depth == 1 else (len(own) / 4.19) ** (1 / 3))
        for at in range(SAMPLES):
            z, y, x = own[int((at + np.random.random()) * len(own) / SAMPLES)]
            _assign(samples[row, at], z, y, x)
            reach = radius * (3.0 if at % 4 == 0 else 1.0)
            for _ in range(20):
                start = own[np.random.randint(len(own))]
                i = start[0] + round(np.random.uniform(-reach, reach)) * (depth > 1)
                j = start[1] + round(np.random.uniform(-reach, reach))
                k = start[2] + round(np.random.uniform(-reach, reach))
                within = 0 <= i < depth and 0 <= j < height and 0 <= k < width
                if within and labels[i, j, k] != label and labels[i, j, k] != SHARED:
                    _assign(samples[row, SAMPLES + at], i, j, k)
                    break
    return samples, medoids, sizes[present]


Targets = dict[str, np.ndarray]
Objects = SimpleNamespace  # the targets as tensors, and the samples' `outputs` by object, sample and output


def targets_of(labels: np.ndarray, design: Design, rng: np.random.Generator) -> Targets:
    """All that a loss needs of the labels. It needs no device, so threads can work it out ahead."""
    if design.head in ("classes", "three-class"):
        classes, weights = map(np.ravel, targets(labels, design.head == "classes"))
        return {"classes": classes, "weights": (weights / weights.sum()).astype(np.float32)}
    found = [sample_objects(crop, int(rng.integers(2**31))) for crop in labels]
    samples, medoids, sizes = map(np.concatenate, zip(*found, strict=True))
    crop = np.repeat(np.arange(len(labels)), [len(one[2]) for one in found])[:, None]
    index = np.ravel_multi_index((crop, *np.moveaxis(samples, -1, 0)), labels.shape, mode="clip")
    valid, label = samples[..., 0] >= 0, labels.ravel()[index]
    keys = label + crop * (int(labels.max()) + 1)
    neighbour = np.where(valid & (label > 0), np.searchsorted(keys[:, 0], keys), -1)[:, SAMPLES:]
    d = design.dimensions
    weight = np.minimum(sizes / (2 * design.smallest), 1) ** 2 / max(len(sizes), 1)
    real = {
        "toward": (medoids[:, None] - samples)[..., -d:],  # by object and sample, the way to the medoid
        "valid": valid,
        "radius": radius_of(sizes, d == 2),
        "weight": weight,  # sums to 1 at most; slivers at a crop's edge count less
        "filled": labels.ravel() != 0,
    }
    # A neighbour is the row of the object that an outer sample lies in, or -1.
    return {"index": index, "neighbour": neighbour} | {
        name: one.astype(np.float32) for name, one in real.items()
    }


def lovasz(errors: Tensor, inside: Tensor) -> Tensor:
    """The Lovász extension of the Jaccard loss (Berman et al., 2018), for each row."""
    errors, order = errors.sort(descending=True)
    inside = inside[order]
    total = inside.sum(-1, keepdim=True)
    jaccard = 1 - (total - inside.cumsum(-1)) / (total + (1 - inside).cumsum(-1))
    return (errors * jaccard.diff(prepend=torch.zeros_like(total))).sum(-1)


def _spatial(objects: Objects, design: Design) -> Tensor:
    """The Lovász, variance and seed losses of EmbedSeg, for each object.

    A pixel belongs to an object as far as it is foreground and lands near the medoid, so the background's
    offsets are free. A direct loss on offsets, and a prior on bandwidths, speed up the first steps.
    """
    d, unit, radius = design.dimensions, design.diameter / 2, objects.radius.clamp(2)[:, None]
    foreground, seediness, offset, bandwidth = objects.outputs.split([1, 1, d, d], -1)
    miss = unit * offset - objects.toward
    mean = bandwidth[:, :SAMPLES].mean(1, keepdim=True)
    near = torch.exp(
        -0.5 * (miss / (p.BANDWIDTH * design.diameter * mean.clamp(-4, 4).exp())).square().sum(-1)
    )
    inside = (torch.arange(2 * SAMPLES, device=near.device) < SAMPLES).float()
    overlap = lovasz((inside - near * foreground[..., 0].sigmoid()).abs() * objects.valid, inside)
    variance = (bandwidth[:, :SAMPLES] - mean).square().mean((1, 2))
    seeds = (seediness[:, :SAMPLES, 0].sigmoid() - near[:, :SAMPLES].detach()).square().mean(1)
    direct = ((miss[:, :SAMPLES].square().sum(-1) + p.OFFSET_SOFTENING).sqrt() / radius).mean(1)
    prior = (mean[:, 0] - (radius / unit).log()).square().mean(1)
    return overlap + variance + seeds + direct + p.BANDWIDTH_PRIOR_WEIGHT * prior


def _discriminative(objects: Objects) -> Tensor:
    """De Brabandere et al. (2017): pull pixels to their mean, and push the means of neighbours apart."""
    features, others = objects.outputs[:, :SAMPLES, 1:], objects.neighbour >= 0
    mean = features.mean(1)
    pull = ((features - mean[:, None]).norm(dim=-1) - p.PULL_MARGIN).relu().square().mean(1)
    push = (p.PUSH_MARGIN - (mean[:, None] - mean[objects.neighbour]).norm(dim=-1)).relu().square()
    return pull + (push * others).sum(1) / others.sum(1).clamp(1) + p.NORM_WEIGHT * mean.norm(dim=-1)


def _cosine(objects: Objects) -> Tensor:
    """Payer et al. (2018): an object's pixels are parallel to their mean, and its neighbours' orthogonal."""
    features, others = objects.outputs[..., 1:], objects.neighbour >= 0
    alike = functional.cosine_similarity(features, features[:, :SAMPLES].mean(1, keepdim=True), dim=-1)
    push = (alike[:, SAMPLES:].square() * others).sum(1) / others.sum(1).clamp(1)
    return p.COSINE_WEIGHT * (1 - alike[:, :SAMPLES].mean(1) + push)


def loss(outputs: Tensor, wanted: Targets, design: Design) -> Tensor:
    objects = Objects(**{name: torch.as_tensor(one, device=outputs.device) for name, one in wanted.items()})
    outputs = outputs.flatten(0, -2)
    if "classes" in wanted:
        losses = functional.cross_entropy(outputs.float(), objects.classes, reduction="none")
        return p.PIXEL_WEIGHT * losses @ objects.weights
    objects.outputs = outputs.index_select(0, objects.index.ravel()).float().unflatten(0, objects.index.shape)
    dense, filled = outputs[:, :2].float(), objects.filled
    total = p.PIXEL_WEIGHT * functional.binary_cross_entropy_with_logits(dense[:, 0], filled)
    if design.head != "spatial":
        return total + (_cosine if design.head == "cosine" else _discriminative)(objects) @ objects.weight
    total = total + p.PIXEL_WEIGHT * (dense[:, 1].sigmoid().square() * (1 - filled)).mean()
    return total + _spatial(objects, design) @ objects.weight
