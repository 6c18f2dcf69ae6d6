"""The networks' inputs for each candidate event: a move, a division, or the start or end of a track."""

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking import parameters as p
from embryodb.tracking.context import Context, stacked
from embryodb.tracking.graph import Detections, asinh, at, dot, length, nearest


def of_nuclei(context: Context, nucleus: Ints) -> Floats:
    return stacked(len(nucleus), *context.general(nucleus), *context.past(nucleus), *context.future(nucleus))


def competition(context: Context, links: Ints) -> Floats:
    """For each link, as rows: its residual, and how that compares with the least and all others at each end."""
    nuclei, motion, (source, target) = context.nuclei, context.motion, links
    span, spacing = nuclei.frame[target] - nuclei.frame[source], nuclei.spacing[source]
    moved = nuclei.position.take(target, axis=1) - nuclei.position.take(source, axis=1)
    residual = length(motion.whitening @ (moved - motion.displacement(source, span)))
    cost = np.log(residual / spacing + p.DISTANCE_FLOOR) + (span > 1)
    found = [
        cost,
        np.log(residual / motion.noise[source] + p.RESIDUAL_FLOOR),
        np.log(length(moved) / spacing + p.DISTANCE_FLOOR),
    ]
    weight = np.exp(-p.SOFTMIN_SHARPNESS * cost.astype(np.float64))
    for end in links:
        least = np.full(len(nuclei), np.inf, cost.dtype)
        np.minimum.at(least, end, cost)
        others = np.bincount(end, weight)[end] - weight + p.COMPETITION_FLOOR
        found += [cost - least[end], cost + np.log(others) / p.SOFTMIN_SHARPNESS]
    return np.array(found, np.float32)


def of_links(context: Context, source: Ints, target: Ints, *competition: Floats) -> Floats:
    """The few features by which candidate links are pruned."""
    nuclei, links = context.nuclei, context.links
    sized, growth = context.excess_growth(source, target, 1)
    span, parent = nuclei.frame[target] - nuclei.frame[source], links.parent[target]
    return stacked(
        len(source),
        *competition,
        span > 1,
        span > 2,
        parent == source,
        links.sister[target] >= 0,
        (parent >= 0) & (parent == nuclei.neighbours[0][source]),
        np.log(1 + p.ERROR_FLOOR - links.probability[target].clip(max=1)),
        np.log(1 + p.ERROR_FLOOR - links.onward_probability[source].clip(max=1)),
        context.settled_in[target],
        context.settled_out[source],
        links.child_count[source].clip(max=2),
        links.parent[source] < 0,
        links.child_count[target] == 0,
        context.from_birth[source],
        np.log(context.age[source]).clip(max=p.LOG_AGE_LIMIT),
        context.phase(context.age[source], source),
        nuclei.neighbour_distance[0][target],
        growth.clip(*p.LOG_RATIO_RANGE),
        context.size_surprise(growth, source) * sized,
        *context.general(source),
    )


def of_moves(context: Context, source: Ints, target: Ints) -> Floats:
    nuclei, outgoing = context.nuclei, context.outgoing.take(target, axis=1)
    span = nuclei.frame[target] - nuclei.frame[source]
    growth = context.excess_growth(source, target, span.astype("f4"))[1]
    residual, motion = _motion_fit(context, source, nuclei.position.take(target, axis=1), span, outgoing)
    later = residual + outgoing + at(context.outgoing, context.links.next[target])
    return stacked(
        len(source),
        *motion,
        np.log(length(later) / context.motion.noise[source] + p.RESIDUAL_FLOOR),
        np.log(nuclei.spacing[target] / nuclei.spacing[source]),
        context.phase(context.age[source] + context.remaining[target], source),
        growth.clip(*p.LOG_RATIO_RANGE),
        *_size_change(context, growth, source, context.growth_out[target]),
        *_overlap(nuclei, source, target),
        *context.general(source),
        *context.past(source),
        *context.future(target),
    )


def of_divisions(context: Context, mother: Ints, one: Ints, other: Ints) -> Floats:
    nuclei, motion, links, position = context.nuclei, context.motion, context.links, context.nuclei.position
    origin, spacing, noise = position.take(mother, axis=1), nuclei.spacing[mother], motion.noise[mother]

    def offset(daughter: Ints) -> Floats:
        span = nuclei.frame[daughter] - nuclei.frame[mother]
        return position.take(daughter, axis=1) - origin - motion.displacement(mother, span)

    swap = length(offset(one)) > length(offset(other))
    near, far = np.where(swap, other, one), np.where(swap, one, other)
    to_near, to_far = offset(near), offset(far)
    spans = nuclei.frame[near] - nuclei.frame[mother], nuclei.frame[far] - nuclei.frame[mother]
    span = np.minimum(*spans)
    apart = length(to_far - to_near) + p.SISTER_FLOOR * spacing
    axis = (to_far - to_near) / apart
    white_axis = motion.whitening @ axis
    middle = origin + motion.displacement(mother, span) + (to_near + to_far) / 2
    outgoing = context.outgoing.take(near, axis=1), context.outgoing.take(far, axis=1)
    residual, fit = _motion_fit(context, mother, middle, span, (outgoing[0] + outgoing[1]) / 2)

    def separation(frames: int) -> Floats:
        a, b = near, far
        for _ in range(frames):
            a, b = (np.where(links.next[end] < 0, end, links.next[end]) for end in (a, b))
        return np.log(length(position.take(a, 1) - position.take(b, 1)) / spacing + p.DISTANCE_FLOOR)

    others = nuclei.neighbours[:4].take(near, axis=1)
    between = length(position.take(others, 1) - middle[:, None])
    between = np.where((others < 0) | (others == far), np.inf, between).min(axis=0)
    last_axis = context.birth_axis(mother)
    sized = nuclei.sized[mother] & nuclei.sized[near] & nuclei.sized[far]
    gain = (np.logaddexp(nuclei.size[near], nuclei.size[far]) - nuclei.size[mother]) * sized
    share = np.exp(nuclei.size[far] - nuclei.size[mother] - gain) * sized + ~sized / 2
    gain -= context.growth[mother] * sized
    growth_out = (context.growth_out[near] + context.growth_out[far]) / 2
    return stacked(
        len(mother),
        *fit,
        *(one > 1 for one in spans),
        np.log(apart / spacing),
        np.log(apart / spacing) - context.history.usual_apart,
        *(np.log(length(one) / spacing + p.MOVE_FLOOR) for one in (to_near, to_far)),
        np.log(length(motion.whitening @ to_near) / noise + p.RESIDUAL_FLOOR),
        _cosine(to_near, to_far, spacing, length(to_near), length(to_far)),
        length(white_axis),
        *(
            asinh(dot(one, white_axis) / noise)
            for one in (residual, *outgoing, context.incoming.take(mother, 1))
        ),
        np.abs(dot(axis, nuclei.outward.take(mother, axis=1))),
        np.abs(dot(axis, last_axis / (length(last_axis) + p.TINY))),
        separation(1),
        separation(4),
        np.log((between / apart).clip(*p.DISTANCE_RANGE)),
        *(np.log(apart / (nuclei.neighbour_distance[0][one] * nuclei.spacing[one])) for one in (near, far)),
        asinh(10 * np.abs(np.log(context.remaining[near] / context.remaining[far]))),
        np.log(context.remaining[near] * context.remaining[far] / context.age[mother] ** 2).clip(-4, 4),
        gain.clip(*p.LOG_RATIO_RANGE),
        *_size_change(context, gain - context.history.usual_gain * sized, mother, growth_out),
        *_overlap(nuclei, mother, near),
        *_overlap(nuclei, mother, far),
        share,
        np.log(np.abs(share - 1 / 2) + p.ASYMMETRY_FLOOR) * sized,
        np.log(length(to_near + share * (to_far - to_near)) / noise + p.RESIDUAL_FLOOR),
        *context.general(mother),
        *context.past(mother),
        *context.future(near),
        *context.future(far),
    )


def _motion_fit(
    context: Context, source: Ints, place: Floats, span: Ints, outgoing: Floats
) -> tuple[Floats, list[np.ndarray]]:
    """The whitened residual of a move to `place`, and how it fits the flow and the moves before and after."""
    nuclei, motion = context.nuclei, context.motion
    origin, spacing, noise = nuclei.position.take(source, 1), nuclei.spacing[source], motion.noise[source]
    moved = place - origin
    raw = moved - motion.displacement(source, span)
    residual = motion.whitening @ raw
    own, after = residual / noise, outgoing / noise
    before, earlier = (at(context.incoming, one) / noise for one in (source, context.links.previous[source]))
    back = own + before
    paths = own, own - before, own - after, back, own + after, back + after, back + earlier

    neighbours = nuclei.neighbours[: p.STRAIN_NEIGHBOURS].take(source, axis=1)
    weight = nuclei.affinity[: p.STRAIN_NEIGHBOURS].take(source, axis=1) * motion.weight.take(neighbours)
    was = nuclei.position.take(neighbours, axis=1) - origin[:, None]
    now = was + motion.velocity.take(neighbours, axis=1) * span.astype("f4") - moved[:, None]
    lengths, mass = (length(was), length(now)), weight.sum(axis=0) + p.WEIGHT_FLOOR
    strain, turn = (lengths[1] - lengths[0]) / noise, 1 - _cosine(was, now, spacing, *lengths)
    elapsed = nuclei.times[np.minimum(nuclei.frame[source] + span, nuclei.frames - 1)] - context.time[source]
    gaps, vacancy = np.flatnonzero(span > 1), np.zeros_like(noise)
    passed = origin.take(gaps, 1) + moved.take(gaps, 1) / span[gaps]
    vacancy[gaps] = nearest(nuclei.tree, passed, nuclei.frame[source[gaps]] + 1, 1)[0][0] / spacing[gaps]
    return residual, [
        vacancy.clip(max=p.NEAR_LIMIT),
        span > 1,
        span > 2,
        np.log(elapsed / span.astype("f4")).clip(-1, 1),
        *(np.log(length(one) / spacing + p.MOVE_FLOOR) for one in (moved, raw)),
        (length(raw) / spacing).clip(max=4),
        *(np.log(length(one) + p.RESIDUAL_FLOOR) for one in paths),
        *(asinh(dot(a, b)) for a, b in ((own, before), (own, after), (before, after), (own, earlier))),
        asinh(dot(raw, nuclei.outward.take(source, axis=1)) / noise),
        np.log((weight * np.abs(strain)).sum(axis=0) / mass + p.STRAIN_FLOOR),
        asinh((weight * strain).sum(axis=0) / mass),
        np.log((weight * turn).sum(axis=0) / mass + p.TURN_FLOOR),
        mass,
    ]


def _cosine(a: Floats, b: Floats, spacing: Floats, length_a: Floats, length_b: Floats) -> Floats:
    return dot(a, b) / (length_a * length_b + p.AREA_FLOOR * spacing**2)


def _size_change(context: Context, growth: Floats, source: Ints, growth_out: Floats) -> list[Floats]:
    """A change in volume, alone and with those before and after it: one bad outline comes back in the next."""
    others = 0, context.growth_in[source], growth_out, -context.neighbour_growth[source]
    return [context.size_surprise(growth + other, source) * context.nuclei.sized[source] for other in others]


def _overlap(nuclei: Detections, source: Ints, target: Ints) -> list[Floats]:
    """The overlap of two masks, as shares of each and against all else that each overlaps."""
    if nuclei.overlap is None or not len(source):
        return [np.zeros(len(source), np.float32)] * 4
    of_source = nuclei.overlap[source, target]
    of_target = (of_source * np.exp(nuclei.size[source] - nuclei.size[target])).clip(max=p.OVERLAP_LIMIT)
    ends = (of_source, nuclei.coverage[1, source]), (of_target, nuclei.coverage[0, target])
    odds = (
        np.log((own + p.OVERLAP_FLOOR) / ((total - own).clip(0) + p.OVERLAP_FLOOR)) for own, total in ends
    )
    return [3 * of_source, 3 * of_target, *odds]
