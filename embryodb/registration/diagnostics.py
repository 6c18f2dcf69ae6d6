"""How reliable a fit is, why a registration failed, and what a user should know about one that holds."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from embryodb.core.arrays import Floats
from embryodb.core.neighbours import nearest_neighbours
from embryodb.registration import parameters as tuned
from embryodb.registration.expectation_propagation import Fit
from embryodb.registration.template import Target

UNLIKE = (
    "It fits no better than an unrelated cloud would. Is it another species or stage, or badly segmented?"
)


def relatedness(count: int, log_ratio: float, contrast: float, lead: float) -> float:
    """The probability that a specimen and the target are alike at all.

    An unrelated cloud can beat scattered points, above all if it is small or has the same outline, but then it
    fits about as well in several poses. So does a symmetric embryo, but far better in those than in the rest.

    Args:
        log_ratio: Of the best fit.
        contrast: By how much that exceeds a wrong pose's.
        lead: And its log evidence that of the third best; the second may be its mirror twin.
    """
    root = np.sqrt(count)
    leads = lead / root - tuned.LEAD + tuned.LEAD_CREDIT * min(log_ratio, tuned.LEAD_CREDIT_LIMIT)
    stands_out = max(leads, (contrast - tuned.CONTRAST) * root)
    luck = max(tuned.LUCK - count / tuned.LUCK_NUCLEI, 0)
    beats_chance = ((log_ratio + np.interp(count, *tuned.LEEWAY)) * count - luck) / root
    return float(expit(tuned.DECISIVENESS * min(stands_out, beats_chance)))


def model_error(fit: Fit, pair: Floats) -> Floats:
    """The probability that a nucleus is not what sampling found, as the model or the search is wrong there.

    It grows with the ambiguity around the nucleus, and as the fit sinks to that of an unrelated cloud. Ambiguity
    in spite of small errors means a packing so regular that wrong matchings fit as tightly as the true one.
    """
    ambiguity = pair.sum(axis=1) - pair.max(axis=1)
    around = nearest_neighbours(fit.points, min(tuned.ERROR_NEIGHBOURS, len(pair) - 1))[1]
    slope, offset, most = tuned.REGULARITY
    local = tuned.ERROR_PER_AMBIGUITY * ambiguity[around].mean(axis=1)
    regular = np.clip(slope / fit.hyper.own_scale - offset, 0, most) * ambiguity.mean()
    abnormal = max(tuned.ABNORMAL - fit.log_ratio, 0) / 2
    error = np.minimum(tuned.MODEL_ERROR + local + regular + abnormal, tuned.MOST_MODEL_ERROR)
    return error * (fit.cloud.label < 0)


def outside_movie(target: Target, count: int, fit: Fit | None, stage: float | None) -> str | None:
    """Why a specimen lies outside the target's movie, if it does. `fit` is the best, if any holds."""
    counts, times, last = target.counts[target.usable], target.lineage.times, target.usable[-1]
    if len(counts) < 2:
        return None
    index, whole = (fit.template.index, count / (1 - fit.hidden)) if fit else (None, count)
    at_last = index is None or times[index] > times[last] - tuned.LAST_STAGE * target.cycle[last]
    if stage is not None and stage > times[last] + tuned.STAGE_CONFLICT * target.cycle[last] and at_last:
        return (
            f"At its declared {stage:g} min it is older than the target's movie, which ends at "
            f"{times[last]:g} min. Use a target that covers its stage."
        )
    if whole > tuned.OLDER * counts.max() + 2:
        side, limit = "older than the target's movie, which never has more than", counts.max()
    elif whole < tuned.YOUNGER * counts[0]:
        side, limit = "younger than the target's movie, which starts with", counts[0]
    else:
        return None
    if index is not None and abs(target.counts[index] / limit - 1) > tuned.AT_THE_END:
        return None
    return f"With {count:,} nuclei it seems {side} {limit:,.0f}. Use a target that covers its stage."


def notes_on(
    fits: Sequence[Fit], weights: Floats, target: Target, stage: float | None, free: bool
) -> tuple[str, ...]:
    """Remarks on the best of some poses. `free` says that the chirality was left to the search."""
    best, index, times, notes = fits[0], fits[0].template.index, target.lineage.times, []
    rivals = [fit for fit, weight in zip(fits[1:], weights[1:], strict=True) if weight > tuned.NOTABLE_RIVAL]
    if best.mirrored:
        notes.append("Its mirror image fits better, and was used." if free else "It was mirrored.")
    if other := [fit for fit in rivals if fit.mirrored != best.mirrored]:
        better = not best.mirrored and other[0].evidence > best.evidence
        notes.append(
            f"The {'unmirrored' if best.mirrored else 'mirror'} image fits "
            f"{'somewhat better, but was not used' if better else 'about as well'}, which lowers the "
            "probabilities. If you know the handedness, give --mirror no or yes."
        )
    if len(rivals) > len(other):
        notes.append("Another pose fits about as well, which lowers the probabilities. Give --landmarks.")
    if best.hyper.cut is not None:
        notes.append(f"It is a partial stack: about {best.hidden:.0%} of the embryo lies beyond one side.")
    if len(times) > 1 and index == target.usable[-1]:
        notes.append("It fits the target's last frame best, and may be older than the movie.")
    if stage is not None and abs(times[index] - stage) > tuned.STAGE_CONFLICT * target.cycle[index]:
        notes.append(f"Its nuclei disagree with the declared stage of {stage:g} min.")
    return tuple(notes)
