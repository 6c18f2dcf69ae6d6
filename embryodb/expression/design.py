"""Which time to stain next: the expected drop in uncertainty, by simulating stains from the posterior."""

import numpy as np

from embryodb.core.arrays import Floats, Ints
from embryodb.expression import parameters as p
from embryodb.expression.evidence import Placement, observe
from embryodb.expression.hmm import Tree, ratio_of
from embryodb.expression.states import Fit, confidence, seen_between


def expected_drops(tree: Tree, fit: Fit, seed: int = 0) -> tuple[Ints, Floats]:
    """Frames, by index, spread evenly over the movie, and the share of uncertainty that a stain at each removes.

    Uncertainty is the entropy of each cell's state, summed over cells and time.
    """
    even = np.linspace(tree.times[0], tree.times[-1], p.CANDIDATE_TIMES)
    frames = np.unique(np.abs(tree.times - even[:, None]).argmin(1))
    frames = frames[np.bincount(tree.frame_index, minlength=len(tree.times))[frames] > 0]
    coarse, node = tree.coarsen(np.union1d(frames, fit.frames))
    weight = np.bincount(node, tree.frame_lengths[tree.frame_index])
    matrices, ratio = fit.model.matrices(coarse), ratio_of(np.bincount(node, fit.log_ratio))
    first, last = seen_between(tree, fit)

    def uncertainty(ratio: Floats, first: float, last: float) -> float:
        belief = confidence(coarse, first, last)[coarse.frame_index]
        on = fit.prior + (coarse.posterior(matrices, ratio).probability - fit.prior) * belief
        on = on.clip(1e-9, 1 - 1e-9)
        return float(-weight @ (on * np.log(on) + (1 - on) * np.log1p(-on)))

    random = np.random.default_rng(seed)
    draws = int(np.clip(p.NODES // len(coarse), 2, p.DRAWS))
    histories = [coarse.sample(matrices, ratio, random) for _ in range(draws)]
    after = np.zeros(len(frames))
    for index, frame in enumerate(frames):
        nodes, time = np.flatnonzero(coarse.frame_index == frame), tree.times[frame]
        placement = Placement(np.arange(len(nodes)), nodes, np.full(len(nodes), p.MATCHED))
        for history in histories:
            right = random.random(len(nodes)) < p.MATCHED * fit.model.trust
            shown = np.where(right, history[nodes], random.permutation(history[nodes]))
            stained = ratio.copy()
            stained[nodes] *= np.exp(observe("", "stain", shown * 1.0, placement).log_ratio(fit.model.trust))
            after[index] += uncertainty(stained, min(first, time), max(last, time)) / draws
    return frames, np.maximum(1 - after / uncertainty(ratio, first, last), 0)
