"""Choose segmentation's constants by cross-validation: python -m recipes.segmentation_parameters [PART...]

The cases are the validation images of the bundled models, some also at other sizes, and training embryos; no test image
is among them. The score is the accuracy at IoU 0.5 plus its mean over 0.5 to 0.9, halved. A trial takes 10 CPU seconds.

Two choices are not followed. A size tolerance of 2 gains under 0.001, and gives the network more voxels. Trials correct
no guess here, but they are for the images on which the variogram fails.
"""

import sys

import numpy as np
from scipy import ndimage

from embryodb import segment_image
from embryodb.segmentation import parameters
from embryodb.segmentation.metrics import accuracy
from recipes.crossvalidation import cross_validate
from recipes.nuclei_models import real, simulated

# By the part that they belong to: other values, and those that switch a term off.
CANDIDATES = {
    "object_size": (
        {"SIZE_TOLERANCE": (1.3, 2.0), "ZOOM_TOLERANCE": (1.1, 1.35), "ZOOM_CONVERGED": (1.2, 1.6)},
        {"ZOOM_TRIALS": 0},
    ),
    "embeddings": ({"FARTHEST": (2.0, 3.0)}, {}),
    "classical": (
        {"EDGE_LEVEL": (0.2, 0.3), "SEPARATION": (0.15, 0.3), "NOISE_MULTIPLE": (3.5, 6.0)},
        dict.fromkeys(("BLUR_CORRECTION", "BACKGROUND_SLOPE"), 0),
    ),
}


def cases():
    """Each with its fold. An embryo's volumes share one, and so do an image's sizes."""
    for at, (pixels, labels) in enumerate(real("dsb2018", "validation")):
        yield (pixels[0], labels[0]), at % 4
        if factor := {0: 0.6, 3: 2.5}.get(at % 7):
            yield (ndimage.zoom(pixels[0], factor, order=1), ndimage.zoom(labels[0], factor, order=0)), at % 4
    yield from ((pair, 0) for pair in real("bbbc050", "validation"))
    yield from ((pair, 1 + at % 3) for at, pair in enumerate(list(real("bbbc050", "train"))[2::4]))
    yield from ((pair, at) for at, pair in enumerate(simulated("validation")))


if __name__ == "__main__":
    pairs, folds = zip(*cases(), strict=True)
    for name in sys.argv[1:] or CANDIDATES:

        def score(pair, method="classical" if name == "classical" else "network"):
            scores = accuracy(pair[1], segment_image(pair[0], method=method))
            return np.mean([scores[0], scores.mean()])

        values, neutral = CANDIDATES[name]
        cross_validate(parameters, values, pairs, score, neutral=neutral, folds=folds)
