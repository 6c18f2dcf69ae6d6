"""Accuracy and speed of `register`: python -m benchmarks.registration"""

import logging
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from subprocess import CalledProcessError

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import embryodb
from benchmarks.harness import ROOT, main, measure, peer_python
from embryodb.formats import ReadOptions, read_lineage
from embryodb.simulate import disguise, fix, make_individual, make_species
from testbed.data import data
from testbed.pooling_trials import between, real, store
from testbed.registration_trials import (
    ascidians,
    cloud,
    epic,
    larvae,
    murray,
    partial_stack,
    pooled_atlas,
    registered,
    still,
    sure,
    with_contacts,
)

SCRATCH = tempfile.TemporaryDirectory()
COMMAND = sys.executable, "-m", "embryodb", "register"
STAGES = (100, 180, 330)
CORRUPTED = {"missing": 0.1, "spurious": 0.05}
SURE = "Given 0.9 or more", "Of those, correct"
BY_STAGE = *(f"{count} cells" for count in STAGES), *SURE, "Failed or mirrored"
DAMAGE = ({}, CORRUPTED, {"squash": 0.2})
BY_DAMAGE = "Specimens", "Clean", "10% missing, 5% spurious", "20% squashed", *SURE, "Failed or mirrored"
LIBRARIES = (
    *("numpy==2.1.3", "scipy==1.14.1", "scikit-learn==1.5.2", "joblib==1.4.2", "threadpoolctl"),
    *("pandas==2.2.3", "python-dateutil", "pytz", "six"),
)
PEERS = {
    "pycpd": ("pycpd==2.0.0", "scipy"),
    "platymatch": ("--no-deps", "platymatch==0.0.3", *LIBRARIES),  # without napari and Qt
}


def new_atlas(lineages):
    return store(Path(tempfile.mkdtemp(dir=SCRATCH.name), "a.atlas"), lineages)


@cache
def worm_atlas():
    return pooled_atlas(Path(SCRATCH.name, "worms.atlas"), epic(0, 20))


def stills(embryos, count, **disguises):
    return [one for seed, lineage in enumerate(embryos) if (one := still(lineage, count, seed, **disguises))]


@cache
def onto_canonical(count, **disguises):
    return registered(worm_atlas(), stills(epic(40, 69), count, **disguises), "canonical")


def live_pairs(count):
    """Each held-out embryo, with the number of the pooled embryo that is its target."""
    return [(one, number % 20) for number, one in enumerate(stills(epic(40, 69), count))]


@cache
def onto_live(count):
    return [registered(worm_atlas(), [one], f"embryo {target:03}")[0] for one, target in live_pairs(count)]


def mean_share(scored):
    return float(np.mean([one.share for one in scored]))


def median_share(scored):
    return float(np.median([one.share for one in scored]))


def summary(stages):
    everything = [one for stage in stages for one in stage]
    wrong = sum(one.outcome.status != "ok" or one.outcome.mirrored for one in everything)
    return *map(mean_share, stages), *sure(everything), f"{wrong} of {len(everything)}"


def by_peer(peer, pairs):
    """Its mean share of right names, and its CPU time for a pair; or that it could not be run."""
    targets = [epic(0, 20)[target] for _, target in pairs]
    frames = [
        still(target, len(one.source), 0) or still(target, 300, 0)
        for (one, _), target in zip(pairs, targets, strict=True)
    ]
    path = Path(SCRATCH.name, "pairs.npz")
    np.savez(
        path,
        *(
            each.lineage.position
            for (one, _), frame in zip(pairs, frames, strict=True)
            for each in (one, frame)
        ),
    )
    try:
        script = ROOT / "benchmarks" / "registration_peers.py"
        found = measure(peer_python(*PEERS[peer]), script, peer, path).result
    except CalledProcessError:
        return "could not start", ""
    shares = [
        np.mean((frame.true_name[partner] == one.true_name) & (np.array(partner) >= 0))
        for (one, _), frame, partner in zip(pairs, frames, found["partners"], strict=True)
    ]
    return float(np.mean(shares)), found["cpu"]


def worms():
    yield "Onto", *BY_STAGE
    yield "A canonical embryo of 20", *summary([onto_canonical(count) for count in STAGES])
    yield (
        "The same, the median specimen",
        *(median_share(onto_canonical(count)) for count in STAGES),
        *[""] * 3,
    )


def live():
    yield "Onto", *BY_STAGE
    yield "One live embryo", *summary([onto_live(count) for count in STAGES])
    yield "The same, the median specimen", *(median_share(onto_live(count)) for count in STAGES), *[""] * 3
    yield "The first 10 pairs", *summary([onto_live(count)[:10] for count in STAGES])
    yield (
        "The same 10, by pycpd",
        *(by_peer("pycpd", live_pairs(count)[:10])[0] for count in STAGES),
        *[""] * 3,
    )


def damaged():
    yield "Onto the canonical embryo", *BY_STAGE
    for label, disguises in zip(BY_DAMAGE[2:], DAMAGE[1:], strict=False):
        yield label, *summary([onto_canonical(count, **disguises) for count in STAGES])


def labs():
    yield "Specimens", "Pool", *BY_STAGE
    folder = data("lineage")
    others = {
        "Du and Bao": [
            real(path, (0.254, 0.254, 1)) for path in sorted((folder / "celegans_du_bao").iterdir())
        ],
        "WormGUIDES, uncompressed": [real(folder / "celegans_wormguides" / "nuclei", 0.1625)],
        "Murray": murray(),
    }
    for lab, embryos in others.items():
        stages = [registered(worm_atlas(), stills(embryos, count), "canonical") for count in STAGES]
        yield lab, "20 EPIC", *summary(stages)
    each = []
    for number, embryo in enumerate(murray()):
        members = epic(0, 20) + [other for other in murray() if other is not embryo]
        atlas = pooled_atlas(Path(SCRATCH.name, f"two labs {number}.atlas"), members)
        each.append(registered(atlas, [still(embryo, count, number) for count in STAGES], "canonical"))
    yield "Murray", "20 EPIC and the other 3", *summary(list(zip(*each, strict=True)))


def partial_stacks():
    yield "Of 190 nuclei, missing", "Accuracy", "The median specimen", *SURE, "Failed or mirrored"
    rng = np.random.default_rng(0)
    whole = [(one, embryo) for seed, embryo in enumerate(epic(40, 69)) if (one := still(embryo, 190, seed))]
    for label, share, direction in (
        ("The deepest 20%", 0.2, lambda: [0, 0, 1]),
        ("The deepest 40%", 0.4, lambda: [0, 0, 1]),
        ("40% in a random direction", 0.4, lambda: rng.normal(size=3)),
    ):
        scored = registered(
            worm_atlas(), [partial_stack(*pair, share, direction()) for pair in whole], "canonical"
        )
        accuracy, *rest = summary([scored])
        yield label, accuracy, median_share(scored), *rest


def peers():
    yield "100 cells onto one live embryo, the first 3 pairs", "Accuracy", "CPU seconds for a pair"
    pairs, atlas = live_pairs(100)[:3], worm_atlas()
    registered(atlas, [pairs[0][0]], "embryo 000")  # compiles, if need be
    began = time.process_time()
    scored = [registered(atlas, [one], f"embryo {target:03}")[0] for one, target in pairs]
    yield (
        "embryodb, with importing, storing and scoring",
        mean_share(scored),
        (time.process_time() - began) / len(pairs),
    )
    yield "pycpd 2.0.0", *by_peer("pycpd", pairs)
    yield "PlatyMatch 0.0.3", *by_peer("platymatch", pairs)


def calibration():
    edges = (0.02, 0.5, 0.7, 0.9, 0.99, 1)
    yield "Probability given", *(f"{low} to {high}" for low, high in pairwise(edges))
    for label, onto in (
        ("Correct, onto canonical", onto_canonical),
        ("Correct, onto one live embryo", onto_live),
    ):
        scored = [one for count in STAGES for one in onto(count)]
        right, given = (
            np.concatenate([getattr(one, key) for one in scored]) for key in ("right", "probability")
        )
        yield label, *(float(right[(given > low) & (given <= high)].mean()) for low, high in pairwise(edges))


def l1_larvae():
    yield BY_DAMAGE
    atlas = pooled_atlas(Path(SCRATCH.name, "larvae.atlas"), larvae("train100"))
    held_out = [stills(larvae("test1")[20 : 35 if kind else 70], 558, **kind) for kind in DAMAGE]
    yield (
        "L1 larvae onto 100 pooled",
        *summary([registered(atlas, hidden, "canonical") for hidden in held_out]),
    )


def phallusia():
    yield BY_DAMAGE
    named = {f"ascidian {number}": lineage for number, lineage in enumerate(ascidians())}
    atlas = new_atlas(named)
    for name in named:
        embryodb.pool(atlas, *(other for other in named if other != name), name=f"without {name}")
    for count in (110, 200, 320):
        scored = [
            [
                one
                for name, lineage in named.items()
                if (hidden := stills([lineage], count, **kind))
                for one in registered(atlas, hidden, f"without {name}")
            ]
            for kind in DAMAGE
        ]
        yield f"*Phallusia*, {count} cells, onto the other 4", *summary(scored)


def spiralians():
    yield "Simulated spiralians", "Accuracy", *SURE, "Reported as mirrored", "Warned of a rival pose"
    for label, mirror in (("As they are", False), ("Mirror images", True)):
        scored = []
        for seed in range(6):
            species = make_species(seed, spiralian=True)
            atlas = new_atlas({"live": make_individual(species, 0).lineage})
            hidden = [
                fix(make_individual(species, time), time, time, mirror=mirror) for time in (70, 120, 180)
            ]
            scored += registered(atlas, hidden, "live")
        counts = (
            sum(one.outcome.mirrored for one in scored),
            sum("lowers" in (one.outcome.note or "") for one in scored),
        )
        yield label, mean_share(scored), *sure(scored), *(f"{count} of {len(scored)}" for count in counts)


def refusals():
    yield "Specimens", "Onto", "Failed", "Matches given 0.9 or more"
    rng = np.random.default_rng(5)
    others = [make_individual(make_species(seed, cells=400), seed).lineage for seed in range(20, 23)]
    noise = [cloud(rng.uniform(size=(count, 3)) * [5, 3, 2]) for count in STAGES * 2]
    kinds = {
        "*Phallusia*": [one for count in STAGES for one in stills(ascidians()[:3], count)],
        "Simulated species": [one for count in STAGES for one in stills(others, count)],
        "Random points": [disguise(each) for each in noise],
    }
    trials = [(label, hidden, worm_atlas(), "canonical") for label, hidden in kinds.items()]
    trials.append(("*Phallusia*", kinds["*Phallusia*"], worm_atlas(), "embryo 000"))
    alike = new_atlas({"another of the same shape": make_individual(make_species(30, cells=400), 0).lineage})
    trials.append(("Simulated species", kinds["Simulated species"], alike, "another of the same shape"))
    for label, hidden, atlas, to in trials:
        scored = registered(atlas, hidden, to)
        failed = sum(one.outcome.status == "failed" for one in scored)
        yield (
            label,
            to,
            f"{failed} of {len(scored)}",
            sum(int((one.probability >= 0.9).sum()) for one in scored),
        )


def jittered(hidden, share, seed):
    position = hidden.lineage.position
    noise = np.random.default_rng(seed).normal(0, share * position.std(axis=0).mean(), position.shape)
    return replace(hidden, lineage=replace(hidden.lineage, position=position + noise))


def contacts():
    yield "180 cells onto one live embryo", "Jitter", "Accuracy", *SURE
    shares, scored = (0.05, 0.12), []
    for seed, (target, embryo) in enumerate(zip(epic(0, 10), epic(40, 50), strict=True)):
        atlas = new_atlas({"live": with_contacts(between(target, 50, 400))})
        bare = still(embryo, 180, seed)
        both = bare, replace(bare, lineage=with_contacts(bare.lineage))
        scored.append(
            registered(atlas, [jittered(one, share, seed) for share in shares for one in both], "live")
        )
    trials = product(shares, ("Positions alone", "With contacts"))
    for (share, label), own in zip(trials, zip(*scored, strict=True), strict=True):
        yield label, share, mean_share(own), *sure(own)


def pooled_unnamed(hidden):
    """The share of nuclei that land on the canonical cell of their name, with names paired to cells at best."""
    atlas = new_atlas({str(number): one.lineage for number, one in enumerate(hidden)})
    embryodb.pool(atlas, *map(str, range(len(hidden))))
    best = embryodb.open(atlas).sql("FROM matches WHERE rank = 1")
    names = [
        hidden[int(specimen)].true_name[cell] for specimen, cell in zip(best.specimen, best.cell, strict=True)
    ]
    table = pd.crosstab(best.target_cell.to_numpy(), np.array(names)).to_numpy()
    return float(table[linear_sum_assignment(-table)].sum() / sum(len(one.source) for one in hidden))


def intramodal():
    yield "Trial", "Result"
    hidden = stills(larvae("train100")[60:72], 558)
    yield "`pool` of 12 unnamed larvae: nuclei on their name's cell", pooled_unnamed(hidden)
    yield "`pool` of 12 unnamed embryos of 180 cells", pooled_unnamed(stills(epic(40, 52), 180))
    yield (
        "Larva onto one larva: accuracy",
        mean_share(registered(new_atlas({"one": larvae("train100")[99]}), hidden[:8], "one")),
    )
    paths = sorted(data("lineage", "platynereis_platymatch").glob("*.csv"))
    atlas = new_atlas({path.name[:2]: read_lineage(path, ReadOptions(fixed=True)) for path in paths})
    for moving, fixed in (("02", "04"), ("04", "02")):
        one = embryodb.register(atlas, moving, to=fixed).outcomes[moving]
        yield (
            f"*Platynereis* {moving} onto {fixed}",
            f"{one.status}, residual {one.residual:.1f} pixels, matched share {one.matched_share:.2f}",
        )
    agreement = embryodb.open(atlas).sql(
        """SELECT avg((b.target_cell IS NOT DISTINCT FROM a.cell)::INT) AS every,
            avg((b.target_cell IS NOT DISTINCT FROM a.cell)::INT) FILTER (a.probability >= 0.9) AS sure
        FROM matches a LEFT JOIN matches b ON b.specimen = a.target AND b.cell = a.target_cell AND b.rank = 1
        WHERE a.specimen = '02' AND a.rank = 1"""
    )
    yield "Matches on which the two directions agree", float(agreement.every[0])
    yield "The same, of those given 0.9 or more", float(agreement.sure[0])


def speed():
    yield "Job", "CPU seconds"
    atlas, seeds = worm_atlas(), iter(range(1, 100))
    for count in (100, 330):
        pairs = live_pairs(count)[:4]
        names = [f"still {number}" for number in range(len(pairs))]
        store(atlas, {name: one.lineage for name, (one, _) in zip(names, pairs, strict=True)})
        embryodb.register(atlas, names[0], to="embryo 000")  # compiles, if need be
        for label, calls in {
            "canonical, each of a batch of 4": [(names, "canonical")],
            "canonical, alone": [(name, "canonical") for name in names],
            "one live embryo": [
                (name, f"embryo {to:03}") for name, (_, to) in zip(names, pairs, strict=True)
            ],
        }.items():
            began, seed = time.process_time(), next(seeds)  # with the same seed, nothing would be done again
            for batch, to in calls:
                embryodb.register(atlas, batch, to=to, seed=seed)
            yield f"{count} cells onto {label}", (time.process_time() - began) / len(names)
        yield f"{count} cells by pycpd, onto one live embryo", by_peer("pycpd", pairs)[1]
    done = measure(*COMMAND, atlas, "still 0", "--to", "canonical", "--seed", 0)
    yield "The command, 330 cells onto canonical", done.cpu_seconds


def large():
    yield "Job", "Seconds", "CPU seconds", "Peak MB", "Accuracy"
    larva = read_lineage(
        data("lineage", "platynereis_platybrowser", "nuclei_default.tsv.gz"), ReadOptions(fixed=True)
    )
    copy = disguise(cloud(larva.position), 2, scale=1.2, squash=0.1, warp=0.05, **CORRUPTED)
    atlas = new_atlas({"larva": cloud(larva.position), "copy": copy.lineage})
    done = measure(*COMMAND, atlas, "copy", "--to", "larva")
    best = embryodb.open(atlas).sql("FROM matches WHERE rank = 1")
    right = float(np.sum(copy.source[best.cell] == best.target_cell) / np.sum(copy.source >= 0))
    yield (
        f"Command, {len(larva):,} nuclei from a warped copy",
        done.seconds,
        done.cpu_seconds,
        round(done.megabytes),
        right,
    )


if __name__ == "__main__":
    logging.disable()  # each trial replaces the last one's specimens, which the store reports
    main(
        "registration",
        worms,
        live,
        damaged,
        labs,
        partial_stacks,
        peers,
        calibration,
        l1_larvae,
        phallusia,
        spiralians,
        refusals,
        contacts,
        intramodal,
        speed,
        large,
    )
