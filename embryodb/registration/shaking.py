"""Honest probabilities. One fit is too sure of itself, above all of groups of cells that could shift together.

So the matching is redone many times against templates shaken by their own variation, and averaged
(perturb-and-MAP, after Papandreou and Yuille).
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from embryodb.registration.fitting import Fit
from embryodb.registration.variation import AFFINE

PAIRS = 16  # of opposite shakes
STEPS = 4  # for each


def shaken(fit: Fit, rng: np.random.Generator) -> sparse.csr_array:
    """The probability of each nucleus being each of the template's candidates."""
    template, solved, (count, _, rank) = fit.template, fit.deformation, fit.model.modes.shape
    coefficients = rng.standard_normal((rank, PAIRS), np.float32)
    coefficients[:AFFINE] = 0
    joint = (fit.model.modes.reshape(-1, rank) @ coefficients).reshape(count, 3, PAIRS)
    own = np.linalg.cholesky(fit.model.own) @ rng.standard_normal(joint.shape)
    noise = joint * np.sqrt(fit.quality.bend) + own * np.sqrt(fit.quality.noise)
    noise = np.concatenate([noise, -noise], axis=2) * (0.75 - 0.15 * template.trust)
    pull, found = fit.pull - solved.site @ noise, [fit.matching] * 2 * PAIRS
    for _ in range(STEPS):
        shift = solved.shift(pull)
        places = np.ascontiguousarray((template.mean[..., None] + noise + shift).transpose(2, 0, 1))
        matched = [fit.match(last.near, place, last) for last, place in zip(found, places, strict=True)]
        found = [matching for matching, _ in matched]
        pull = solved.pulled(pull, shift, np.concatenate([force for _, force in matched], axis=2))
    return replace(fit.matching, pair=np.mean([each.pair for each in found], axis=0)).matrix()
