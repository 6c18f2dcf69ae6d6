"""Honest probabilities. One fit is too sure of itself, above all of groups of cells that could shift together.

So the matching is redone many times against templates shaken by their own variation, and averaged
(perturb-and-MAP, after Papandreou and Yuille).
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from embryodb.registration.fitting import Fit
from embryodb.registration.variation import AFFINE

H = dict(many=32, steps=4, live=0.75, canon=0.6)


def shaken(fit: Fit, rng: np.random.Generator) -> sparse.csr_array:
    """The probability of each nucleus being each of the template's candidates."""
    template, modes, half = fit.template, fit.model.modes[:, :, AFFINE:], H["many"] // 2
    joint = modes.reshape(-1, modes.shape[2]) @ rng.standard_normal((modes.shape[2], half), np.float32)
    own = np.linalg.cholesky(fit.model.own * fit.quality.noise) @ rng.standard_normal((len(modes), 3, half))
    noise = joint.reshape(own.shape) * np.sqrt(fit.quality.bend) + own
    noise = np.concatenate([noise, -noise], axis=2) * (H["live"] + (H["canon"] - H["live"]) * template.trust)
    pull = fit.solved_pull - fit.deformation.site @ noise
    found = [fit.matching] * H["many"]
    for _ in range(H["steps"]):
        shift = fit.deformation.shift(pull)
        places = np.ascontiguousarray((template.mean[..., None] + noise + shift).transpose(2, 0, 1))
        matched = [fit.match(last.near, place, last) for last, place in zip(found, places, strict=True)]
        found = [matching for matching, _ in matched]
        pull = fit.pulled(pull, shift, np.stack([force for _, force in matched], axis=2))
    return replace(fit.matching, pair=np.mean([each.pair for each in found], axis=0)).matrix()
