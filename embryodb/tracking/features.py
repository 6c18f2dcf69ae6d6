"""Describe each event that might happen to nuclei: a move, a division, or the start or end of a track."""

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.context import Context, stacked
from embryodb.tracking.guess import at
from embryodb.tracking.movie import Movie, dot, length

STRAINED = 5  # the neighbours whose distances a move should keep


def of_nuclei(context: Context, nucleus: Ints) -> Floats:
    return np.hstack([one.take(nucleus, axis=0) for one in (context.setting, context.past, context.future)])


def rivalry(context: Context, links: Ints) -> Floats:
    """For each link, as rows: how far it strays, and by how much more than the best and all others at each end."""
    movie, (source, target) = context.movie, links
    span = movie.step[target] - movie.step[source]
    moved = movie.position.take(target, axis=1) - movie.position.take(source, axis=1)
    stray = length(context.motion.whitening @ (moved - context.motion.carried(source, span)))
    far = np.log(stray / movie.spacing[source] + 0.05) + (span > 1)
    found = [
        far,
        np.log(stray / context.motion.noise[source] + 0.3),
        np.log(length(moved) / movie.spacing[source] + 0.05),
    ]
    appeal = np.exp(-3 * far.astype(np.float64))
    for end in links:
        best = np.full(len(movie), np.inf, far.dtype)
        np.minimum.at(best, end, far)
        found += [far - best[end], far + np.log(np.bincount(end, appeal)[end] - appeal + 0.02) / 3]
    return np.array(found, np.float32)


def of_links(context: Context, source: Ints, target: Ints, *rivalry: Floats) -> Floats:
    """The few numbers that a quick look at every link needs."""
    movie, guess = context.movie, context.guess
    sized, grew = context.extra_growth(source, target, 1)
    span = movie.step[target] - movie.step[source]
    own = stacked(
        len(source),
        *rivalry,
        span > 1,
        span > 2,
        guess.parent[target] == source,
        guess.sister[target] >= 0,
        (guess.parent[target] >= 0) & (guess.parent[target] == movie.neighbours[0, source]),
        np.log(1.001 - guess.confidence[target].clip(max=1)),
        np.log(1.001 - guess.onward_confidence[source].clip(max=1)),
        context.steady[target],
        context.leads[source],
        guess.successors[source].clip(max=2),
        guess.parent[source] < 0,
        guess.successors[target] == 0,
        context.from_birth[source],
        np.log(context.age[source]).clip(max=4),
        np.nan_to_num(np.log(context.age[source]) - context.cycle[source]).clip(-2, 1),
        movie.room[0, target],
        grew.clip(-1.5, 1.5),
        context.size_surprise(grew, source) * sized,
    )
    return np.hstack([own, context.setting.take(source, axis=0)])


def of_moves(context: Context, source: Ints, target: Ints) -> Floats:
    movie = context.movie
    span, whole_life = movie.step[target] - movie.step[source], context.age[source] + context.left[target]
    _, grew = context.extra_growth(source, target, span)
    course = _course(
        context, source, movie.position.take(target, axis=1), span, context.goes.take(target, axis=1)
    )
    stray, noise = course[0], context.motion.noise[source]
    later = (stray + context.goes.take(target, axis=1) + context.goes_later.take(target, axis=1)) / noise
    own = stacked(
        len(source),
        *course[1],
        np.log(length(later) + 0.3),
        np.log(movie.spacing[target] / movie.spacing[source]),
        np.nan_to_num(np.log(whole_life) - context.cycle[source]).clip(-2, 1),
        grew.clip(-1.5, 1.5),
        *_size_change(context, grew, source, context.grows[target]),
        *_handed_on(movie, source, target),
    )
    blocks = (context.setting, source), (context.past, source), (context.future, target)
    return np.hstack([own, *(block.take(index, axis=0) for block, index in blocks)])


def of_divisions(context: Context, mother: Ints, one: Ints, other: Ints) -> Floats:
    movie, motion, guess = context.movie, context.motion, context.guess
    origin, spacing, noise = movie.position.take(mother, axis=1), movie.spacing[mother], motion.noise[mother]

    def reached(daughter: Ints) -> Floats:
        span = movie.step[daughter] - movie.step[mother]
        return movie.position.take(daughter, axis=1) - origin - motion.carried(mother, span)

    swap = length(reached(one)) > length(reached(other))
    near, far = np.where(swap, other, one), np.where(swap, one, other)
    to_near, to_far = reached(near), reached(far)
    spans = movie.step[near] - movie.step[mother], movie.step[far] - movie.step[mother]
    span = np.minimum(*spans)
    apart = length(to_far - to_near) + 0.02 * spacing
    axis = (to_far - to_near) / apart
    white_axis = motion.whitening @ axis
    middle = origin + motion.carried(mother, span) + (to_near + to_far) / 2
    goes = context.goes.take(near, axis=1), context.goes.take(far, axis=1)
    stray, course = _course(context, mother, middle, span, (goes[0] + goes[1]) / 2)

    def parting(steps: int) -> Floats:
        a, b = near, far
        for _ in range(steps):
            a, b = (np.where(guess.after[end] < 0, end, guess.after[end]) for end in (a, b))
        return np.log(length(movie.position[:, a] - movie.position[:, b]) / spacing + 0.05)

    others = movie.neighbours[:4].take(near, axis=1)
    between = length(movie.position[:, others] - middle[:, None])
    between = np.where((others < 0) | (others == far), np.inf, between).min(axis=0)
    sized = context.sized[mother] & context.sized[near] & context.sized[far]
    gain = (np.logaddexp(context.size[near], context.size[far]) - context.size[mother]) * sized
    share = np.exp(context.size[far] - context.size[mother] - gain) * sized + 0.5 * ~sized
    usual_apart, usual_gain = context.usual_division
    gain -= context.growth[mother] * sized
    own = stacked(
        len(mother),
        *course,
        *(one > 1 for one in spans),
        np.log(apart / spacing),
        np.log(apart / spacing) - usual_apart,
        *(np.log(length(one) / spacing + 0.03) for one in (to_near, to_far)),
        np.log(length(motion.whitening @ to_near) / noise + 0.3),
        dot(to_near, to_far) / (length(to_near) * length(to_far) + 1e-3 * spacing**2),
        length(white_axis),
        np.arcsinh(dot(stray, white_axis) / noise),
        *(np.arcsinh(dot(one, white_axis) / noise) for one in (*goes, context.came.take(mother, axis=1))),
        np.abs(dot(axis, movie.outward.take(mother, axis=1))),
        np.abs(dot(axis, _last_axis(context, mother))),
        parting(1),
        parting(4),
        np.log((between / apart).clip(0.05, 3)),
        *(np.log(apart / (movie.room[0, one] * movie.spacing[one])) for one in (near, far)),
        np.arcsinh(10 * np.abs(np.log(context.left[near] / context.left[far]))),
        np.log(context.left[near] * context.left[far] / context.age[mother] ** 2).clip(-4, 4),
        gain.clip(-1.5, 1.5),
        *_size_change(
            context, gain - usual_gain * sized, mother, (context.grows[near] + context.grows[far]) / 2
        ),
        *_handed_on(movie, mother, near),
        *_handed_on(movie, mother, far),
        share,
        np.log(np.abs(share - 0.5) + 0.02) * sized,
        np.log(length(to_near + share * (to_far - to_near)) / noise + 0.3),
    )
    blocks = (context.setting, mother), (context.past, mother), (context.future, near), (context.future, far)
    return np.hstack([own, *(block.take(index, axis=0) for block, index in blocks)])


def _course(
    context: Context, source: Ints, place: Floats, span: Ints, goes: Floats
) -> tuple[Floats, list[np.ndarray]]:
    """The whitened stray of a move to `place`, and how it fits the flow and the moves before and after."""
    movie, motion = context.movie, context.motion
    origin, spacing, noise = movie.position.take(source, axis=1), movie.spacing[source], motion.noise[source]
    plain = place - origin - motion.carried(source, span)
    stray = motion.whitening @ plain
    own, came, goes = stray / noise, context.came.take(source, axis=1) / noise, goes / noise
    earlier = context.came_earlier.take(source, axis=1) / noise

    neighbours = movie.neighbours[:STRAINED].take(source, axis=1)
    say = movie.closeness[:STRAINED].take(source, axis=1) * motion.weight[neighbours]
    was = movie.position.take(neighbours, axis=1) - origin[:, None]
    now = was + motion.velocity.take(neighbours, axis=1) * span.astype("f4") - (place - origin)[:, None]
    strain = (length(now) - length(was)) / noise
    mass = say.sum(axis=0) + 0.1
    turned = dot(was, now) / (length(was) * length(now) + 1e-3 * spacing**2)
    elapsed = movie.time[np.minimum(movie.step[source] + span, movie.steps - 1)] - context.now[source]
    skips, vacant = np.flatnonzero(span > 1), np.zeros(len(source))
    passed = origin[:, skips] + (place - origin)[:, skips] / span[skips]
    vacant[skips] = movie.finder.nearest(passed, movie.step[source[skips]] + 1, 1)[0][0] / spacing[skips]
    return stray, [
        vacant.clip(max=1.5),
        span > 1,
        span > 2,
        np.log(elapsed / span).clip(-1, 1),
        np.log(length(place - origin) / spacing + 0.03),
        np.log(length(plain) / spacing + 0.03),
        (length(plain) / spacing).clip(max=4),
        *(
            np.log(length(one) + 0.3)
            for one in (
                own,
                own - came,
                own - goes,
                own + came,
                own + goes,
                own + came + goes,
                own + came + earlier,
            )
        ),
        *(np.arcsinh(dot(a, b)) for a, b in ((own, came), (own, goes), (came, goes), (own, earlier))),
        np.arcsinh(dot(plain, movie.outward.take(source, axis=1)) / noise),
        np.log((say * np.abs(strain)).sum(axis=0) / mass + 0.2),
        np.arcsinh((say * strain).sum(axis=0) / mass),
        np.log((say * (1 - turned)).sum(axis=0) / mass + 0.01),
        mass,
    ]


def _size_change(context: Context, grew: Floats, source: Ints, grows: Floats) -> list[Floats]:
    """A change in volume, alone and with its neighbours in time: one bad outline comes back in the next."""
    changes = grew, grew + context.grew[source], grew + grows, grew - context.swelling[source]
    return [context.size_surprise(change, source) * context.sized[source] for change in changes]


def _handed_on(movie: Movie, source: Ints, target: Ints) -> list[Floats]:
    """The overlap of two masks, as shares of each and of all that each overlaps."""
    if movie.overlap is None or not len(source):
        return [np.zeros(len(source))] * 4
    given = movie.overlap[source, target]
    taken = (given * np.exp(movie.size[source] - movie.size[target])).clip(max=1.5)
    rest = movie.covered[1, source] - given, movie.covered[0, target] - taken
    odds = (
        np.log((own + 0.1) / (other.clip(0) + 0.1)) for own, other in zip((given, taken), rest, strict=True)
    )
    return [3 * given, 3 * taken, *odds]


def _last_axis(context: Context, nucleus: Ints) -> Floats:
    """The direction of the division that made each nucleus's cell, or zero."""
    first = context.guess.first[nucleus]
    sister = context.guess.sister[first]
    axis = at(context.movie.position, sister) - context.movie.position[:, first] * (sister >= 0)
    return axis / (length(axis) + 1e-9)
