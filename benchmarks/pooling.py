"""Accuracy and speed of `pool`: python -m benchmarks.pooling"""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

import embryodb
from benchmarks.harness import fastest, main, measure
from embryodb.core.arrays import means
from embryodb.core.geometry import cosines
from embryodb.core.transforms import Matches
from embryodb.pooling.live import pool_live
from embryodb.pooling.names import numbered
from embryodb.pooling.pose_search import posed, refit, search
from embryodb.pooling.time import warp_by_count
from embryodb.pooling.tree import Pairs, tree_of
from embryodb.simulate import make_individual, make_species
from testbed import pooling_reference as reference
from testbed.data import data
from testbed.pooling_phenotypes import displaced, dividing_once_more, identification, retimed
from testbed.pooling_trials import (
    NOISY,
    between,
    disguised,
    landings,
    pair_score,
    part,
    real,
    store,
    true_names,
)

CLONES = "E", "MS", "C", "ABa", "ABpl", "ABar", "ABp"
SCRATCH = tempfile.TemporaryDirectory()


def new_atlas():
    return Path(tempfile.mkdtemp(dir=SCRATCH.name), "pool.atlas")


@cache
def whole_worms():
    """Three embryos from two other labs, and 17 from EPIC that the method was not tuned on."""
    folder = data("lineage")
    others = [real(path, (0.254, 0.254, 1)) for path in sorted((folder / "celegans_du_bao").iterdir())]
    others.append(real(folder / "celegans_wormguides" / "nuclei", 0.1625))
    return others + [real(path) for path in sorted((folder / "celegans_epic").glob("*.gz"))[1::4]]


def worms(count=20):
    return [between(lineage, 28, 350) for lineage in whole_worms()[:count]]


def ascidians():
    paths = sorted(data("lineage", "phallusia_astec").glob("*.mastodon"))
    return [between(real(path, 0.3), 64, 330) for path in paths]


def pooled(embryos):
    atlas = store(new_atlas(), embryos)
    return embryodb.pool(atlas), landings(atlas, embryos)


def greedy_score(embryos):
    """Each embryo is matched to the first, from the true pairs of all the roots of its first frame."""
    trees = {name: reference.tree(one.lineage, repaired=False) for name, one in embryos.items()}
    first = next(iter(embryos))
    targets = {name: cell for cell, name in reversed(list(enumerate(true_names(embryos[first]))))}
    landed = []
    for specimen, one in embryos.items():
        names, tree = true_names(one), trees[specimen]
        founders = np.flatnonzero(tree.birth == tree.birth.min())
        roots = [(cell, targets[names[cell]]) for cell in founders if names[cell] and names[cell] in targets]
        pairs = reference.greedy_match(tree, trees[first], roots)
        found = dict(zip(pairs.cell.tolist(), pairs.target.tolist(), strict=True))
        landed += [(specimen, name, found.get(cell), 1) for cell, name in enumerate(names) if name]
    return pair_score(landed)


def right_when_sure(landed):
    votes = defaultdict(Counter)
    for _, name, cell, _ in landed:
        votes[cell][name] += 1
    return np.mean(
        [votes[cell].most_common(1)[0][0] == name for _, name, cell, sure in landed if sure >= 0.9]
    )


def accuracy():
    yield "Embryos", "Goal", "embryodb", "Greedy, given the roots", "Right at probability 0.9 or more"
    for label, goal, embryos in (
        ("20 C. elegans from three labs", 0.99, disguised(worms())),
        ("10 of them, 0.3% of links cut", 0.98, disguised(worms(10), cut=0.003)),
        ("also 2% missing, 1% spurious, 0.2% of links swapped", 0.95, disguised(worms(10), **NOISY)),
        ("5 Phallusia", 0.96, disguised(ascidians())),
    ):
        landed = pooled(embryos)[1]
        yield label, goal, pair_score(landed), greedy_score(embryos), float(right_when_sure(landed))


def given_names():
    yield "Embryos", "Named divisions", "Against the others", "By more than 135°"
    for label, lineages in (("C. elegans", worms()), ("Phallusia", ascidians())):
        numbers = numbered([lineage.cells.given_name for lineage in lineages])[0]
        trees = [tree_of(one, own[one.cell]) for one, own in zip(lineages, numbers, strict=True)]
        axes = defaultdict(list)
        for tree in trees:
            pairs = Pairs.between(tree, trees[0], trees[0].called(tree.name))
            start = replace(posed(tree, warp_by_count(tree, trees[0]), np.eye(4)), pairs=pairs)
            division_axis = refit(refit(start, trees[0]), trees[0]).placed().division_axis
            for cell in np.flatnonzero(tree.child_count == 2):
                one, other = tree.name[tree.daughters[cell]]
                axis = division_axis[cell] / np.linalg.norm(division_axis[cell]) * np.sign(other - one)
                axes[min(one, other), max(one, other)].append(axis)
        groups = [np.array(group) for key, group in axes.items() if len(group) > 2 and key[0] >= 0]
        cosine = np.concatenate([cosines(group, group.sum(axis=0) - group) for group in groups])
        yield label, len(cosine), f"{np.mean(cosine < 0):.1%}", f"{np.mean(cosine < -0.707):.1%}"


def unequal_sisters():
    """Matching does not use volumes, so they can judge between it and the names."""
    embryos = disguised(ascidians())
    names = {specimen: true_names(one) for specimen, one in embryos.items()}
    target = {(specimen, name): cell for specimen, name, cell, _ in pooled(embryos)[1]}
    divisions = defaultdict(list)  # by the sisters' names: the log ratio of their volumes, and their matches
    for specimen, one in embryos.items():
        cells = one.lineage.cells
        size = np.log(means(one.lineage.cell, one.lineage.volume, len(cells)))
        for sisters in map(cells.children, range(len(cells))):
            if len(sisters) == 2 and all(names[specimen][cell] for cell in sisters):
                (a, first), (b, second) = sorted((names[specimen][cell], cell) for cell in sisters)
                divisions[a, b].append(
                    (size[first] - size[second], (target[specimen, a], target[specimen, b]))
                )
    agree = {False: [], True: []}
    for seen in divisions.values():
        usual = Counter(cells for _, cells in seen).most_common(1)[0][0]
        for index, (ratio, cells) in enumerate(seen):
            others = [one for at, (one, theirs) in enumerate(seen) if theirs == usual and at != index]
            if set(cells) == set(usual) and len(others) > 1 and abs(np.mean(others)) > 0.1:
                agree[cells != usual].append(ratio * np.mean(others) > 0)
    yield "Unequal divisions of Phallusia", "Number", "The larger sister has the usual name"
    for swapped, label in ((False, "matched as they are named"), (True, "matched the other way round")):
        yield label, len(agree[swapped]), sum(agree[swapped])


def harder():
    yield "10 embryos", "Score", "Left out", "Mirrored"
    whole, rng = whole_worms()[:10], np.random.default_rng(0)
    flipped = [replace(one, position=one.position * [1, 1, -1]) for one in worms(3)]
    spiralian = make_species(1, spiralian=True)
    stages = [(4, 100), (24, 190), (50, 350), (90, 350), (180, 350)] * 2
    chain = [(4, 30), (15, 100), (50, 200), (170, 350)]
    for label, embryos in (
        ("whole movies, from 1 to 8 cells on", disguised(whole)),
        (
            "each from another stage to another",
            disguised([between(a, *b) for a, b in zip(whole, stages, strict=True)]),
        ),
        (
            "four of them, each sharing stages with the next alone",
            disguised([between(a, *b) for a, b in zip(whole[3:], chain, strict=False)]),
        ),
        (
            "every frame to every fifth",
            disguised([between(a, 28, 350, 1 + i % 5) for i, a in enumerate(whole)]),
        ),
        ("turning by 180° and drifting by 3 radii", disguised(worms(10), turn=180, drift=3)),
        ("squashed by 20% and warped", disguised(worms(10), squash=0.2, warp=0.1)),
        ("3 with a flipped z axis", disguised(flipped + worms(10)[3:])),
        (
            "5% missing, 5% spurious, 1% of links swapped",
            disguised(worms(10), missing=0.05, spurious=0.05, swap=0.01),
        ),
        (
            "simulated spiralians, nearly four-fold symmetric",
            disguised(
                [make_individual(spiralian, seed, speed=rng.uniform(0.7, 1.4)).lineage for seed in range(10)]
            ),
        ),
    ):
        report, landed = pooled(embryos)
        yield label, pair_score(landed), len(report.refused), len(report.mirrored)


def perturbed():
    """(kind, lineage) for 17 EPIC embryos that nothing else here uses, each with another clone and stage in turn."""
    paths, rng = sorted(data("lineage", "celegans_epic").glob("*.gz"))[3::4], np.random.default_rng(0)
    kinds = {
        "none": lambda one, clone, turn: one,
        "twice as fast": lambda one, clone, turn: retimed(one, clone, 0.5, carried=turn % 2),
        "twice as slow": lambda one, clone, turn: retimed(one, clone, 2, carried=turn % 2),
        "displaced by 0.4 to 1 radius": lambda one, clone, turn: displaced(
            one, clone, rng.uniform(0.4, 1), rng, frames=(1, 15)[turn % 2]
        ),
    }
    for turn, path in enumerate(paths):
        clone, first, last = CLONES[turn % len(CLONES)], (1, 1, 28)[turn % 3], (190, 350)[turn // 2 % 2]
        whole = between(real(path), first, 999)
        movie = between(whole, first, last)
        for kind, change in kinds.items():
            changed = change(whole, clone, turn)
            yield kind, part(changed, changed.frame <= movie.frames[-1])
        yield "dividing once more", dividing_once_more(movie, clone, rng)


def greedy_identification(one, wild):
    """As `identification`, by the greedy baseline from the true roots, against one named embryo."""
    names, ours, theirs = (
        true_names(one),
        *(reference.tree(each, repaired=False) for each in (one.lineage, wild)),
    )
    targets = {name: cell for cell, name in enumerate(wild.cells.given_name)}
    shared = np.array([bool(name) and name in targets for name in names])
    tops = np.flatnonzero(shared & ((ours.parent < 0) | ~shared[ours.parent]))
    roots = [(cell, targets[names[cell]]) for cell in tops]
    pairs = reference.greedy_match(ours, theirs, roots)
    return identification(names, Matches(pairs.cell, pairs.target, pairs.probability), wild)


def phenotypes():
    yield (
        "Phenotype", "Embryos", "Identified", "In the worst embryo", "Off by a generation", "Mean probability",
        "Right at 0.9 or more", "Greedy, given the roots",
    )  # fmt: skip
    wild = {f"wild{index}": between(one, 1, 350) for index, one in enumerate(whole_worms()[3:13])}
    lit1 = real(data("lineage", "celegans_murray", "CD20140203_sys-1_lit-1i_L1.csv"), (0.087, 0.087, 0.5))
    cases = [*perturbed(), ("lit-1 RNAi, to 190 cells", between(lit1, 1, 190)), ("lit-1 RNAi, all", lit1)]
    hidden = disguised([lineage for _, lineage in cases])
    pooled = pool_live(wild | {name: one.lineage for name, one in hidden.items()}, compare=list(hidden))
    found, greedy = defaultdict(list), defaultdict(list)
    for (kind, _), (name, one) in zip(cases, hidden.items(), strict=True):
        member = pooled.compared.get(name)
        found[kind].append(identification(true_names(one), member and member.matches, pooled.lineage))
        greedy[kind].append(greedy_identification(one, wild["wild0"]))
    for kind, each in found.items():
        right, off, probability = np.vstack(each).T
        worst, sure = min(one[:, 0].mean() for one in each), right[probability >= 0.9].mean()
        baseline = np.vstack(greedy[kind])[:, 0].mean()
        yield (
            kind,
            len(each),
            right.mean(),
            worst,
            f"{off.sum():.0f} of {len(off)}",
            probability.mean(),
            sure,
            baseline,
        )


def speed_pool():
    yield "Embryos", "Nuclei", "Seconds", "Peak MB"
    large = make_species(0, cells=10_000)
    originals = worms()
    for label, embryos in (
        ("20 C. elegans", disguised(originals)),
        ("200 C. elegans: those 20, each in 10 poses", disguised(originals * 10, warp=0.03)),
        (
            "3 simulated, of 10,000 cells",
            disguised([make_individual(large, seed).lineage for seed in range(3)]),
        ),
    ):
        atlas = store(new_atlas(), embryos)
        run = measure(sys.executable, "-m", "embryodb", "pool", atlas)
        yield label, sum(len(one.lineage) for one in embryos.values()), run.seconds, round(run.megabytes)


def speed_use():
    yield "With 20 C. elegans", "Seconds"
    embryos = disguised(worms())
    last = dict([embryos.popitem()])
    atlas = store(new_atlas(), embryos)
    yield "`embryodb.pool` of 19", fastest(lambda: embryodb.pool(atlas), 1)
    store(atlas, last)
    yield "again, with one more", fastest(lambda: embryodb.pool(atlas), 1)
    yield "again, unchanged", fastest(lambda: embryodb.pool(atlas), 1)
    for query in ("FROM stereotypy('canonical')", "FROM deviations('e0')"):
        yield f"`{query}`", fastest(lambda query=query: embryodb.open(atlas).sql(query, output="arrow"))


def speed_search():
    yield "Search for one embryo's pose and cells", "CPU seconds a pair", "Cells with the right name"
    embryos = list(disguised(worms()[3:9]).values())
    trees = [reference.tree(one.lineage, repaired=False) for one in embryos]
    names = [np.array(true_names(one)) for one in embryos]
    for label, method in (
        ("embryodb", lambda ours, theirs: search(ours, theirs)[0].pairs),
        ("all pairs of cells, from 16 poses", reference.all_pairs_search),
    ):
        began = time.process_time()
        found = [method(tree, trees[0]) for tree in trees[1:]]
        seconds = (time.process_time() - began) / len(found)
        right = [
            np.mean(own[one.cell] == names[0][one.target]) for own, one in zip(names[1:], found, strict=True)
        ]
        yield label, seconds, float(np.mean(right))


if __name__ == "__main__":
    main(
        "pooling",
        accuracy,
        given_names,
        unequal_sisters,
        harder,
        phenotypes,
        speed_pool,
        speed_use,
        speed_search,
    )
