"""Why a registration failed, and what a user should know about one that holds."""

from embryodb.registration.search import Explanations
from embryodb.registration.target import Target

UNLIKE = (
    "It fits no better than an unrelated cloud would. Is it another species or stage, or badly segmented?"
)


def outside(target: Target, count: int, index: int | None, stage: float | None) -> str | None:
    """Why a specimen lies outside the target's movie, if it does. `index` is the frame that fits, if any."""
    counts = target.counts[target.usable]
    if len(counts) < 2:
        return None
    most, first, times = counts.max(), counts[0], target.lineage.times
    end, cycle = times[target.usable[-1]], target.cycle(target.usable[-1])
    if stage is not None and stage > end + cycle / 2 and (index is None or times[index] > end - cycle / 5):
        return (
            f"At its declared {stage:g} min it is older than the target's movie, which ends at {end:g} min. "
            "Use a target that covers its stage."
        )
    if count > 1.1 * most + 2 and (index is None or target.counts[index] > 0.9 * most):
        side, limit = "older than the target's movie, which never has more than", most
    elif count < 0.72 * first and (index is None or target.counts[index] < 1.1 * first):
        side, limit = "younger than the target's movie, which starts with", first
    else:
        return None
    return f"With {count:,} nuclei it seems {side} {limit:,.0f}. Use a target that covers its stage."


def notes_on(found: Explanations, target: Target, stage: float | None, free: bool) -> tuple[str, ...]:
    """Doubts about a fit. `free` says that the handedness was left to the search."""
    best, times, notes = found.fits[0], target.lineage.times, []
    rivals = [fit for fit, weight in zip(found.fits[1:], found.weights[1:], strict=True) if weight > 0.05]
    if best.mirrored:
        notes.append("Its mirror image fits better, and was used." if free else "It was mirrored.")
    if other := [fit for fit in rivals if fit.mirrored != best.mirrored]:
        how = (
            "somewhat better, but was not used"
            if not best.mirrored and other[0].evidence > best.evidence
            else "about as well"
        )
        notes.append(
            f"The {'unmirrored' if best.mirrored else 'mirror'} image fits {how}, which lowers the "
            "probabilities. If you know the handedness, give --mirror no or yes."
        )
    if len(rivals) > len(other):
        notes.append("Another pose fits about as well, which lowers the probabilities. Give --landmarks.")
    if len(times) > 1 and best.template.index == target.usable[-1]:
        notes.append("It fits the target's last frame best, and may be older than the movie.")
    if stage is not None and abs(times[best.template.index] - stage) > target.cycle(best.template.index) / 2:
        notes.append(f"Its nuclei disagree with the declared stage of {stage:g} min.")
    return tuple(notes)
