"""Train a bundled nuclei model: `python -m recipes.nuclei_models 2|3 CHECKPOINT`.

`EMBRYODB_DATA` must hold `images/dsb2018` and `images/bbbc050`, each with `images/` and `masks/`.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
import torch
from scipy import ndimage

from embryodb.core.image import normalised
from embryodb.segmentation.examples import Annotated, Example
from embryodb.segmentation.model import BUNDLED, WIDTHS, Design, Model
from embryodb.segmentation.network import Network
from embryodb.segmentation.object_size import diameters
from embryodb.segmentation.training import Schedule, fit, tuned
from embryodb.simulate import make_individual, make_species
from embryodb.simulate.images import render

Pair = tuple[np.ndarray, np.ndarray]  # pixels and labels, as Z, Y, X

DESIGNS = {2: Design(2, smallest=10), 3: Design(3, widths=WIDTHS[3], smallest=20, relative=0.8)}
SCHEDULES = {
    2: Schedule(36000, (1, 96, 96), batch=12, stretch=0.27, wide=(1, 160, 160)),
    3: Schedule(16000, (32, 40, 40), batch=4, stretch=0.22, wide=(48, 64, 64)),
}
CROWDS = {2: 0.4, 3: 0.6}  # an image is drawn as often as this power of its number of nuclei
EMBRYOS = {"Emb04": "test", "Emb09": "test", "Emb06": "validation"}
SEEDS = {"train": range(100, 124), "validation": range(200, 204), "test": range(300, 308)}


def real(name: str, part: str) -> Iterator[Pair]:
    """The `train`, `validation` or `test` part of a data set. An embryo is in one part only."""
    folder = Path(os.environ["EMBRYODB_DATA"], "images", name)
    for at, file in enumerate(sorted((folder / "images").iterdir())):
        held = EMBRYOS.get(file.name[:5]) if name == "bbbc050" else {0: "test", 5: "validation"}.get(at % 10)
        if part == (held or "train"):
            pixels, labels = tifffile.imread(file), tifffile.imread(folder / "masks" / file.name)
            yield pixels.reshape(-1, *pixels.shape[-2:]), labels.reshape(-1, *labels.shape[-2:])


def simulated(part: str) -> Iterator[Pair]:
    """Embryos from sparse to packed, dim to bright, and finely to coarsely sectioned."""
    for seed in SEEDS[part]:
        rng = np.random.default_rng(seed)
        lineage = make_individual(make_species(seed, cells=int(rng.integers(80, 300))), seed).lineage
        across = rng.uniform(1.0, 1.9)
        image = render(
            lineage,
            seed=seed,
            voxel_size=(across * rng.uniform(1, 2.5), across, across),
            crowding=rng.uniform(0.28, 0.58),
            photons=np.exp(rng.uniform(np.log(15), np.log(500))),
            fading=rng.uniform(0, 0.7),
        )
        yield image.pixels[0], image.nuclei


def empty(shape: tuple[int, int, int]) -> Iterator[Pair]:
    """Noise, oversegment or coarse, under even or uneven light."""
    rng = np.random.default_rng(0)
    for _ in range(24):
        distance = sum((axis - rng.uniform(0, max(shape))) ** 2 for axis in np.indices(shape, sparse=True))
        light = 10 ** rng.uniform(-1, 3) * np.exp(-distance / max(shape) ** 2 * rng.choice([0, 0.3, 2]))
        pixels = ndimage.gaussian_filter(rng.poisson(light).astype(np.float32), rng.choice([0, 0, 0.6, 1]))
        yield pixels, np.zeros(shape, np.int32)


def without_specks(labels: np.ndarray) -> np.ndarray:
    """Some volumes of `bbbc050` have labels of a few dozen voxels where there is no nucleus."""
    return labels * (np.bincount(labels.ravel()) >= 100)[labels]


def coarse(volumes: list[Pair]) -> list[Pair]:
    """At twice and three times the z step."""
    return [
        (pixels[at::step], labels[at::step]) for pixels, labels in volumes for at, step in ((0, 2), (1, 3))
    ]


def examples(dimensions: int) -> list[Example]:
    mouse = list(real("bbbc050", "train"))
    if dimensions == 2:
        shares = [(0.9, real("dsb2018", "train")), (0.03, mouse), (0.05, simulated("train"))]
        shares.append((0.02, empty((1, 256, 256))))
    else:
        mouse = [(pixels, without_specks(labels)) for pixels, labels in mouse]
        shares = [
            (0.55, mouse),
            (0.2, coarse(mouse)),
            (0.22, simulated("train")),
            (0.03, empty((40, 80, 80))),
        ]
    made = []
    for share, source in shares:
        pairs = [(pixels, labels, diameters(labels)) for pixels, labels in source]
        weights = np.array([(1 + len(sizes)) ** CROWDS[dimensions] for _, _, sizes in pairs])
        for (pixels, labels, sizes), weight in zip(pairs, share * weights / weights.sum(), strict=True):
            zoom = (
                (DESIGNS[dimensions].diameter / np.median(sizes, axis=0)) ** 0.75
                if len(sizes)
                else np.ones(3)
            )
            made.append(Example(normalised(pixels[None]), labels.astype(np.int32), tuple(zoom), weight))
    return made


def main(dimensions: int, checkpoint: Path) -> None:
    """With a checkpoint of the last step, this only chooses the thresholds again."""
    torch.manual_seed(0)
    network, losses = Network(DESIGNS[dimensions]), []
    for step, loss in fit(network, examples(dimensions), SCHEDULES[dimensions], checkpoint):
        losses.append(loss)
        if step % 200 == 0:
            print(f"step {step}: loss {np.mean(losses[-200:]):.3f}", flush=True)
    held = list(real("dsb2018" if dimensions == 2 else "bbbc050", "validation"))
    if dimensions == 3:
        held += [*coarse(held), *simulated("validation")]
    model, accuracy = tuned(Model.of(network), [Annotated(pixels[None], labels) for pixels, labels in held])
    (BUNDLED / f"nuclei-{dimensions}d.safetensors").write_bytes(model.to_bytes())
    print(f"{model.design}: accuracy {accuracy:.3f} on the validation images")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
