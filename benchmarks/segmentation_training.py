"""The sections that train: heads on touching rods, and backbones at equal cost."""

import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import tifffile
import torch

from benchmarks import segmentation_peers as peers
from benchmarks.harness import peer_python
from embryodb import learn_segmentation
from embryodb.segmentation.detectors import Learned
from embryodb.segmentation.metrics import accuracy, tally
from embryodb.segmentation.model import Design
from embryodb.segmentation.network import Network
from embryodb.segmentation.segmenter import Segmenter
from embryodb.segmentation.tiles import label_array
from embryodb.segmentation.training import Schedule, fit
from recipes.nuclei_models import DESIGNS, examples, real
from testbed.data import data

ROD_RUNS = [  # head, start and the number of seeds
    ("three-class", "random", 2),
    ("three-class", "bundled", 3),
    ("classes", "bundled", 3),
    ("spatial", "bundled", 1),
    ("discriminative", "bundled", 1),
    ("cosine", "bundled", 1),
]
BACKBONE_SECONDS = 20


def torch_peers():
    return str(next(Path(peer_python(*peers.TORCH_PEERS)).parents[1].glob("lib/*/site-packages")))


def rod_parts(name):
    """Training and test pairs: the left and right halves of stills, and the early and late frames of a movie."""
    folder = data("images", name)
    files = sorted(file.name for file in (folder / "images").iterdir())
    pairs = [[tifffile.imread(folder / part / file) for part in ("images", "masks")] for file in files]
    if name == "ecoli_colony":
        return pairs[:15], pairs[15:]
    cuts = [int(np.median(np.nonzero(labels)[1])) for _, labels in pairs]
    halves = [[np.hsplit(one, [cut]) for one in pair] for pair, cut in zip(pairs, cuts, strict=True)]
    return ([(pixels[side], labels[side]) for pixels, labels in halves] for side in (0, 1))


def rod_scores(training, test, **options):
    """Errors at IoU 0.5 and 0.7, and the accuracies."""
    segmenter = Segmenter(Learned(learn_segmentation(*zip(*training, strict=True), **options).model))
    found = [(truth, label_array(segmenter, pixels[None, None]).labels[0]) for pixels, truth in test]
    errors = sum(tally(*pair, (0.5, 0.7))[1] for pair in found)
    return errors, np.mean([accuracy(*pair, (0.5, 0.7)) for pair in found], axis=0)


def rods():
    yield "Data", "Cells", "Head", "Start", "Errors at IoU 0.5", "At 0.7", "Accuracy at 0.5", "At 0.7"
    for name in ("ecoli_dense", "ecoli_colony"):
        training, test = rod_parts(name)
        cells = sum(len(np.unique(labels)) - 1 for _, labels in test)
        for head, start, seeds in ROD_RUNS:
            runs = [
                rod_scores(training, test, head=head, scratch=start == "random", seed=seed)
                for seed in range(seeds)
            ]
            errors, scores = np.array(runs).transpose(1, 2, 0)
            counts = (", ".join(f"{one:.0f}" for one in row) for row in errors)
            yield f"`{name}`", cells, head, start, *counts, *scores.mean(axis=1)


class Branched(torch.nn.Module):
    """EmbedSeg's branched ERFNet, with our outputs."""

    def __init__(self, design):
        from EmbedSeg.models import BranchedERFNet

        super().__init__()
        self.design, self.network = design, BranchedERFNet([2, design.outputs - 2])
        self.network.encoder.output_conv = torch.nn.Identity()  # unused

    def forward(self, pixels):
        return self.network(torch.asinh(4 * pixels)).movedim(1, -1)


class Unsaved:
    """Any network in the place of a `Model`."""

    def __init__(self, network):
        self.network, self.design = network.eval(), replace(network.design, confidence=0.5)

    def predict(self, pixels, augment, device):
        height, width = pixels.shape[2:]
        with torch.inference_mode():
            padded = torch.nn.functional.pad(torch.from_numpy(pixels), (0, -width % 16, 0, -height % 16))
            return self.network(padded)[:, :height, :width].contiguous().numpy()


def backbones():
    yield "Backbone", "Weights", "Steps", "Accuracy at IoU 0.5", "Mean over 0.5 to 0.9", "Segmenting, CPU s"
    peers.use(torch_peers())
    given, held = examples(2), list(real("dsb2018", "validation"))
    makers = {
        "**U-Net from half resolution**": lambda: Network(DESIGNS[2]),
        "U-Net from full resolution": lambda: Network(
            Design(2, widths=(16, 32, 64, 96, 128), stride=1, smallest=10)
        ),
        "Branched ERFNet": lambda: Branched(DESIGNS[2]),
    }
    for name, make in makers.items():
        schedule = Schedule(100, (1, 96, 96), batch=6, stretch=0.27)
        clock = [time.process_time() for _ in islice(fit(make(), given, schedule), 10)]
        schedule = replace(schedule, steps=round(BACKBONE_SECONDS / np.median(np.diff(clock))))
        torch.manual_seed(0)
        list(fit(network := make(), given, schedule))
        began, segmenter = time.process_time(), Segmenter(Learned(Unsaved(network)))
        scores = np.mean([accuracy(t, label_array(segmenter, p[None]).labels) for p, t in held], axis=0)
        weights = sum(one.numel() for one in network.parameters())
        yield name, f"{weights:,}", schedule.steps, scores[0], scores.mean(), time.process_time() - began
