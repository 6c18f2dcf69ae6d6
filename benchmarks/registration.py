"""Accuracy and speed of `register`: python -m benchmarks.registration"""

import logging
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import embryodb
from benchmarks.harness import ROOT, fastest, main, measure, peer_python
from embryodb.formats import ReadOptions, read_lineage
from embryodb.simulate import disguise, fix, make_individual, make_species
from testbed.data import data
from testbed.pooling_trials import between, real, store
from testbed.registration_trials import cloud, registered, still, sure, with_contacts

SCRATCH = tempfile.TemporaryDirectory()
STAGES = (100, 180, 330)
SPOILT = {"missing": 0.1, "spurious": 0.05}
SURE = "Given 0.9 or more", "Of those, right"
DAMAGE = ({}, SPOILT, {"squash": 0.2})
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
def epic(first, last):
    """In a fixed random order: 20 to pool, 20 that the method was tuned on, and 29 held out."""
    paths = sorted(data("lineage", "celegans_epic").glob("*.gz"))
    return [real(paths[number]) for number in np.random.default_rng(0).permutation(len(paths))[first:last]]


@cache
def worm_atlas():
    atlas = new_atlas({f"worm {number}": lineage for number, lineage in enumerate(epic(0, 20))})
    embryodb.pool(atlas)
    return atlas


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
    return [registered(worm_atlas(), [one], f"worm {target}")[0] for one, target in live_pairs(count)]


def mean_share(scored):
    return float(np.mean([one.share for one in scored]))


def median_share(scored):
    return float(np.median([one.share for one in scored]))


def summary(stages):
    everything = [one for stage in stages for one in stage]
    wrong = sum(one.outcome.status != "ok" or one.outcome.mirrored for one in everything)
    return *map(mean_share, stages), *sure(everything), f"{wrong} of {len(everything)}"


def by_peer(peer, pairs):
    """Its mean share of right names, and its CPU time for a pair."""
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
    found = measure(
        peer_python(*PEERS[peer]), ROOT / "benchmarks" / "registration_peers.py", peer, path
    ).result
    shares = [
        np.mean((frame.true_name[partner] == one.true_name) & (np.array(partner) >= 0))
        for (one, _), frame, partner in zip(pairs, frames, found["partners"], strict=True)
    ]
    return float(np.mean(shares)), found["cpu"]


def worms():
    yield "Onto", *(f"{count} cells" for count in STAGES), *SURE, "Failed or mirrored"
    yield "A canonical embryo of 20", *summary([onto_canonical(count) for count in STAGES])
    yield (
        "The same, the median specimen",
        *(median_share(onto_canonical(count)) for count in STAGES),
        *[""] * 3,
    )
    for label, disguises in (("10% missing, 5% spurious", SPOILT), ("20% squashed", {"squash": 0.2})):
        yield f"The same, {label}", *summary([onto_canonical(count, **disguises) for count in STAGES])
    folder = data("lineage")
    labs = {
        "Du and Bao": [
            real(path, (0.254, 0.254, 1)) for path in sorted((folder / "celegans_du_bao").iterdir())
        ],
        "WormGUIDES, uncompressed": [real(folder / "celegans_wormguides" / "nuclei", 0.1625)],
    }
    for lab, embryos in labs.items():
        stages = [registered(worm_atlas(), stills(embryos, count), "canonical") for count in STAGES]
        yield f"The same, from {lab}", *summary(stages)
    yield "One live embryo", *summary([onto_live(count) for count in STAGES])
    yield "The same, the median specimen", *(median_share(onto_live(count)) for count in STAGES), *[""] * 3
    yield (
        "One live embryo, by pycpd (the first 10)",
        *(by_peer("pycpd", live_pairs(count)[:10])[0] for count in STAGES),
        "",
        "",
        "",
    )


def peers():
    yield "100 cells onto one live embryo, the first 3 pairs", "Right", "CPU seconds for a pair"
    pairs, atlas = live_pairs(100)[:3], worm_atlas()
    registered(atlas, [pairs[0][0]], "worm 0")  # compiles, if need be
    began = time.process_time()
    scored = [registered(atlas, [one], f"worm {target}")[0] for one, target in pairs]
    yield "embryodb, with storing and scoring", mean_share(scored), (time.process_time() - began) / len(pairs)
    yield "pycpd 2.0.0", *by_peer("pycpd", pairs)
    yield "PlatyMatch 0.0.3", *by_peer("platymatch", pairs)


def calibration():
    edges = (0.02, 0.5, 0.7, 0.9, 0.99, 1)
    yield "Probability given", *(f"{low} to {high}" for low, high in pairwise(edges))
    for label, onto in (
        ("Right, onto canonical", onto_canonical),
        ("Right, onto one live embryo", onto_live),
    ):
        scored = [one for count in STAGES for one in onto(count)]
        right, given = (
            np.concatenate([getattr(one, key) for one in scored]) for key in ("right", "probability")
        )
        yield label, *(float(right[(given > low) & (given <= high)].mean()) for low, high in pairwise(edges))


@cache
def larvae(folder):
    """Positions and names of the 558 nuclei alone."""
    found = []
    for path in sorted(data("lineage", "celegans_l1", folder).iterdir()):
        larva = read_lineage(path)
        names = pd.Series(larva.cells.name[larva.cell]).str.upper()
        kept = ~names.str.fullmatch(r"F\d+", na=True).to_numpy(bool)
        found.append(cloud(larva.position[kept], names=names[kept]))
    return found


def l1_larvae():
    yield BY_DAMAGE
    atlas = new_atlas({f"larva {number}": larva for number, larva in enumerate(larvae("train100"))})
    embryodb.pool(atlas, *embryodb.open(atlas).specimens)
    held_out = [stills(larvae("test1")[20 : 35 if kind else 70], 558, **kind) for kind in DAMAGE]
    yield (
        "L1 larvae onto 100 pooled",
        *summary([registered(atlas, hidden, "canonical") for hidden in held_out]),
    )


def phallusia():
    yield BY_DAMAGE
    ascidians = {
        path.stem: real(path, 0.3) for path in sorted(data("lineage", "phallusia_astec").glob("*.mastodon"))
    }
    atlas = new_atlas(ascidians)
    for name in ascidians:
        embryodb.pool(atlas, *(other for other in ascidians if other != name), name=f"without {name}")
    for count in (110, 200, 320):
        scored = [
            [
                one
                for name, lineage in ascidians.items()
                if (hidden := stills([lineage], count, **kind))
                for one in registered(atlas, hidden, f"without {name}")
            ]
            for kind in DAMAGE
        ]
        yield f"*Phallusia*, {count} cells, onto the other 4", *summary(scored)


def spiralians():
    yield "Simulated spiralians", "Right", *SURE, "Reported as mirrored", "Warned of a rival pose"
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
    ascidians = [
        real(path, 0.3) for path in sorted(data("lineage", "phallusia_astec").glob("*.mastodon"))[:3]
    ]
    others = [make_individual(make_species(seed, cells=400), seed).lineage for seed in range(20, 23)]
    noise = [cloud(rng.uniform(size=(count, 3)) * [5, 3, 2]) for count in STAGES * 2]
    kinds = {
        "*Phallusia*": [one for count in STAGES for one in stills(ascidians, count)],
        "Simulated species": [one for count in STAGES for one in stills(others, count)],
        "Random points": [disguise(each) for each in noise],
    }
    trials = [
        (label, hidden, worm_atlas(), to) for label, hidden in kinds.items() for to in ("canonical", "worm 0")
    ]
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
    yield "180 cells onto one live embryo", "Jitter", "Right", *SURE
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
        "Larva onto one larva: right",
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
    yield "Job", "Seconds", "CPU seconds", "Peak MB", "Right"
    atlas, pairs = worm_atlas(), live_pairs(330)[:6]
    names = [f"still {number}" for number in range(len(pairs))]
    store(atlas, {name: one.lineage for name, (one, _) in zip(names, pairs, strict=True)})
    embryodb.register(atlas, names[0], to="worm 0")  # compiles, if need be

    def in_python(label, calls):
        wall, cpu = time.perf_counter(), time.process_time()
        for batch, to in calls:
            embryodb.register(atlas, *batch, to=to)
        return (
            label,
            (time.perf_counter() - wall) / len(names),
            (time.process_time() - cpu) / len(names),
            "",
            "",
        )

    yield in_python("Python, 330 cells onto canonical, each of a batch of 6", [(names, "canonical")])
    yield in_python("Python, 330 cells onto canonical, alone", [([name], "canonical") for name in names])
    live = [([name], f"worm {to}") for name, (_, to) in zip(names, pairs, strict=True)]
    yield in_python("Python, 330 cells onto one live embryo", live)
    yield "pycpd on the same pairs, handed the target frame", "", by_peer("pycpd", pairs)[1], "", ""
    command = sys.executable, "-m", "embryodb", "register"
    done = measure(*command, atlas, "still 0", "--to", "canonical")
    yield "Command, 330 cells onto canonical", done.seconds, done.cpu_seconds, round(done.megabytes), ""
    opened = embryodb.open(atlas)
    yield "SQL, all best matches", fastest(lambda: opened.sql("FROM matches WHERE rank = 1")), "", "", ""

    larva = read_lineage(
        data("lineage", "platynereis_platybrowser", "nuclei_default.tsv.gz"), ReadOptions(fixed=True)
    )
    copy = disguise(cloud(larva.position), 2, scale=1.2, squash=0.1, warp=0.05, **SPOILT)
    atlas = new_atlas({"larva": cloud(larva.position), "copy": copy.lineage})
    done = measure(*command, atlas, "copy", "--to", "larva")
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
        peers,
        calibration,
        l1_larvae,
        phallusia,
        spiralians,
        refusals,
        contacts,
        intramodal,
        speed,
    )
