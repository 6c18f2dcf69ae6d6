"""The loss of each head, from outputs (batch, *space, output) and the targets of labels (batch, Z, Y, X)."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from embryodb.segmentation import parameters as p
from embryodb.segmentation.design import Design
from embryodb.segmentation.training.targets import SAMPLES, sample_objects, targets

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
    radius = (sizes / (np.pi if d == 2 else 4 / 3 * np.pi)) ** (1 / d)
    weight = np.minimum(sizes / (2 * design.smallest), 1) ** 2 / max(len(sizes), 1)
    real = {
        "toward": (medoids[:, None] - samples)[..., -d:],  # by object and sample, the way to the medoid
        "valid": valid,
        "radius": radius,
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
