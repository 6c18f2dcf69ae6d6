"""Which time to stain next: the expected drop in uncertainty, by simulating stains from the posterior."""

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.expression.evidence import Placement, observe
from embryodb.expression.states import Fit, confidence, seen_between
from embryodb.expression.tree import Tree, ratio_of

CANDIDATES = 25
MATCHED = 0.9  # the match probability that a new stain is expected to have
DRAWS, NODES = 12, 400_000  # histories to draw, and the most nodes in all of them: large trees need fewer


def expected_drops(tree: Tree, fit: Fit, seed: int = 0) -> tuple[Ints, Floats]:
    """Frames, by index, spread evenly over the movie, and the share of uncertainty that a stain at each removes.

    Uncertainty is the entropy of each cell's state, summed over cells and time.
    """
    even = np.linspace(tree.times[0], tree.times[-1], CANDIDATES)
    moments = np.unique(np.abs(tree.times - even[:, None]).argmin(1))
    moments = moments[np.bincount(tree.moment, minlength=len(tree.times))[moments] > 0]
    coarse, node = tree.coarsen(np.union1d(moments, fit.moments))
    weight = np.bincount(node, tree.frame_lengths[tree.moment])
    matrices, ratio = fit.model.matrices(coarse), ratio_of(np.bincount(node, fit.log_ratio))
    first, last = seen_between(tree, fit)

    def uncertainty(ratio: Floats, first: float, last: float) -> float:
        belief = confidence(coarse, first, last)[coarse.moment]
        on = fit.prior + (coarse.posterior(matrices, ratio).probability - fit.prior) * belief
        on = on.clip(1e-9, 1 - 1e-9)
        return float(-weight @ (on * np.log(on) + (1 - on) * np.log1p(-on)))

    random = np.random.default_rng(seed)
    draws = int(np.clip(NODES // len(coarse), 2, DRAWS))
    histories = [coarse.sample(matrices, ratio, random) for _ in range(draws)]
    after = np.zeros(len(moments))
    for index, moment in enumerate(moments):
        nodes, time = np.flatnonzero(coarse.moment == moment), tree.times[moment]
        placement = Placement(np.arange(len(nodes)), nodes, np.full(len(nodes), MATCHED))
        for history in histories:
            right = random.random(len(nodes)) < MATCHED * fit.model.trust
            shown = np.where(right, history[nodes], random.permutation(history[nodes]))
            stained = ratio.copy()
            stained[nodes] *= np.exp(observe("", "stain", shown * 1.0, placement).log_ratio(fit.model.trust))
            after[index] += uncertainty(stained, min(first, time), max(last, time)) / draws
    return moments, np.maximum(1 - after / uncertainty(ratio, first, last), 0)
