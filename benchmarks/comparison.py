"""`compare` on sham groups, planted phenotypes and real mutants, beside the tests that labs use."""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import embryodb
from benchmarks.harness import main, measure
from embryodb.core.names import mother_name
from embryodb.store.specimens import read_lineage
from testbed.comparison_trials import (
    EPIC,
    FATES,
    PLANTINGS,
    contrast,
    draws,
    epic,
    planted_cycles,
    planted_fate,
    retimed,
    scores,
    wild_types,
)
from testbed.data import data

SCRATCH = tempfile.TemporaryDirectory()
DRAWS, PLANTED = 100, 60
MURRAY = (0.5, 0.087, 0.087)
LAB = "5 min and 3 SD"


SETS = {"22 wild types": wild_types, "34 EPIC movies, held out": epic}


@cache
def least_scores(name, n):
    """Each method's strongest call in each sham draw."""
    embryos, found = SETS[name](), defaultdict(list)
    for group in draws(embryos, n, len(embryos) if n == 1 else DRAWS, n):
        for method, q in scores(contrast(*group)).items():
            found[method].append(np.fmin.reduce(q, initial=1))
    return {method: np.array(least) for method, least in found.items()}


def shams():
    yield "Embryos", "Group", "Draws", "embryodb", "Moderated t", "Welch", LAB
    for name in SETS:
        for n in (1, 4, 8):
            least = least_scores(name, n)
            rates = [
                "" if (method, n) == ("Welch", 1) else f"{np.mean(q < 0.05):.0%}"
                for method, q in least.items()
            ]
            yield name, n, len(least[LAB]), *rates


def planted():
    yield (
        "Embryos",
        "Group",
        "Planted in",
        "embryodb",
        "its false share",
        "Moderated t",
        "Welch",
        LAB,
        "Ratio",
    )
    for name, embryos in SETS.items():
        for n in (1, 4, 8):
            # Each baseline gets the laxest threshold at which 5% of the sham draws have a call.
            limits = {method: np.sort(q)[len(q) // 20] for method, q in least_scores(name, n).items()}
            limits["embryodb"] = 0.05
            for kind in PLANTINGS:
                rng, missed, false = np.random.default_rng(n), defaultdict(list), []
                for group, controls in draws(embryos(), n, PLANTED, 100 + n):
                    factors = planted_cycles(controls[0], kind, rng)
                    compared = contrast([retimed(one, factors) for one in group], controls)
                    changed = np.isin(compared.cohort.names, [*factors])
                    seen = compared.timing.complete[:n].any(axis=0) & compared.timing.complete[n:].any(axis=0)
                    found = scores(compared)
                    for method, q in found.items():
                        missed[method] += [np.mean(~(q[changed & seen] < limits[method]))] * bool(
                            (changed & seen).any()
                        )
                    calls = found["embryodb"] < 0.05
                    false.append((calls & ~changed).sum() / max(calls.sum(), 1))
                ours, moderated, welch, lab = (np.mean(one) for one in missed.values())
                shares = [f"{one:.0%}" for one in (ours, np.mean(false), moderated, welch, lab)]
                yield name, n, kind, *shares, f"{ours / min(welch, lab):.2f}"


def measures():
    yield "Group", "Draws", "Level", "Cycle length", "Presence", "Position", "Division axis"
    for n, count in ((1, 34), (4, 30)):
        calls = Counter()
        for group in draws(epic(), n, count, 200 + n, most=16):
            for tests in contrast(*group).differences():
                calls[tests.level, tests.measure] += bool((tests.q < 0.05).any())
        for level in ("embryo", "clade", "cell"):
            keys = ("pace" if level == "embryo" else "cycle_length", "presence", "position", "division_axis")
            yield n, count, level, *(calls[level, key] for key in keys)


def fates():
    yield "Planted in one embryo", "Trials", "Right at p > 0.5", "Any other clone at p > 0.5"
    embryos, rng = wild_types()[1::2], np.random.default_rng(0)
    for kind, changes in FATES.items():
        right = wrong = 0
        for trial, (top, model) in enumerate(changes):
            lent = isinstance(model, str)
            likely = [
                one
                for one in contrast(*planted_fate(embryos, trial, top, model, rng)).fate_changes()
                if one.probability > 0.5
            ]
            right += any((one.name, one.resembles) == (top, model) for one in likely)
            wrong += any(
                not (lent and one.name.startswith(top) and one.resembles.startswith(model)) for one in likely
            )
        yield kind, len(changes), right if lent else "", wrong


def _atlas(name):
    return Path(SCRATCH.name, f"{name}.atlas")


def lit_1():
    yield "Cell", "Wild type, min", "lit-1, min", "log2 ratio (95% interval)", "q", "pandas: min", "pandas: q"
    folder, atlas = data("lineage", "celegans_murray"), _atlas("lit-1")
    controls, (mutant,) = sorted(folder.glob("wild_type/CD*")), folder.glob("CD*")
    embryodb.import_(atlas, controls, voxel_size=MURRAY, set="strain=wt")
    embryodb.import_(atlas, mutant, voxel_size=MURRAY, frame_minutes=1.5, set="strain=lit-1")
    result = embryodb.compare(atlas, by="strain", control="wt")
    rows = result.table.query("level == 'cell' and measure == 'cycle_length'").set_index("name")
    plain = in_pandas(mutant, controls)
    for name in ("Ea", "Ep", "Eal", "Ear", "Epl", "Epr"):
        row, other = rows.loc[name], plain.loc[name]
        interval = f"{row.effect:.2f} ({row.ci_low:.2f} to {row.ci_high:.2f})"
        yield (
            name,
            row.mean_control,
            row["mean"],
            interval,
            f"{row.q:.1g}",
            f"{other.minutes:+.1f}",
            f"{other.q:.1g}",
        )
    for change in result.fate_changes.to_pylist():
        if change["probability"] > 0.5:
            yield (
                f"{change['name']} resembles {change['resembles']}",
                "",
                "",
                f"probability {change['probability']:.2f}",
                "",
                "",
                "",
            )


def in_pandas(mutant, controls):
    """What a user would write."""

    def cycles(file):
        frames = pd.read_csv(file).groupby("cell").time.agg(["min", "max"])
        mothers = frames.index.map(mother_name)
        whole = mothers.isin(frames.index) & frames.index.isin(mothers)
        return 1.5 * (frames["max"] - frames["min"] + 1)[whole]

    wild = pd.concat([cycles(file) for file in controls], axis=1)
    minutes, n = cycles(mutant) - wild.mean(axis=1), wild.count(axis=1)
    t = (minutes / wild.std(axis=1).clip(lower=0.5) / np.sqrt(1 + 1 / n)).dropna()
    q = stats.false_discovery_control(2 * stats.t.sf(t.abs(), n[t.index] - 1))
    return pd.DataFrame({"minutes": minutes[t.index], "q": q})


def rnai():
    yield (
        "RNAi",
        "Gene",
        "Embryos",
        "MS clade, control",
        "MS clade, RNAi",
        "q",
        "Cells of q < 0.05",
        "Fate changes",
    )
    embryodb.import_(
        atlas := _atlas("rnai"), sheet=data("lineage", "celegans_rnai_expression", "embryos.csv")
    )
    result = embryodb.compare(atlas, by="rnai", control="none")
    likely = result.fate_changes.to_pandas().query("probability > 0.5")
    for (condition, gene), rows in result.table.groupby(["condition", "gene"]):
        clade, cells = rows.query("level == 'clade' and name == 'MS'").iloc[0], rows.query("level == 'cell'")
        counts, levels = f"{clade.n} and {clade.n_control}", (round(clade.mean_control), round(clade["mean"]))
        changes = _fates(likely[likely.condition == condition])
        yield (
            condition,
            gene,
            counts,
            *levels,
            f"{clade.q:.1g}",
            f"{(cells.q < 0.05).sum()} of {len(cells)}",
            changes,
        )


def _fates(rows):
    return (
        ", ".join(f"{one.name} as {one.resembles} ({one.probability:.2f})" for one in rows.itertuples())
        or "none"
    )


def briggsae():
    yield "Embryo", "Measure", "Clades of q < 0.05", "Cells of q < 0.05", "Strongest (effect, q)"
    atlas, controls = _atlas("briggsae"), sorted(data("lineage", "celegans_epic").glob("CD2009*"))
    embryodb.import_(atlas, controls, voxel_size=EPIC, set="group=elegans")
    for name, pattern in (("pha-4", "*PHA-4*"), ("hlh-1", "*hlh1*")):
        embryodb.import_(
            atlas, [*data("lineage", "cbriggsae").glob(pattern)], voxel_size=EPIC, set=f"group={name}"
        )
    result = embryodb.compare(atlas, by="group", control="elegans")
    likely = result.fate_changes.to_pandas().query("probability > 0.5")
    for embryo, tests in result.table.groupby("condition"):
        for name, rows in tests.groupby("measure"):
            clades, cells = (rows[rows.level == level] for level in ("clade", "cell"))
            best = cells[cells.q < 0.05].nsmallest(3, "p") if len(cells) else rows
            shares = (f"{(one.q < 0.05).sum()} of {len(one)}" if len(one) else "" for one in (clades, cells))
            yield (
                embryo,
                name,
                *shares,
                ", ".join(f"{one.name} ({one.effect:+.2f}, {one.q:.1g})" for one in best.itertuples()),
            )
        yield embryo, "fate changes", "", "", _fates(likely[likely.condition == embryo])


def speed():
    yield "200 movies of 360 cells, with a gene", "Seconds"
    files, atlas = sorted(data("lineage", "celegans_epic").glob("CD*")), _atlas("speed")
    links = [Path(SCRATCH.name, f"CD{number}.csv.gz") for number in range(200)]
    for number, link in enumerate(links):
        link.symlink_to(files[number % len(files)])
    began = time.perf_counter()
    for group, chosen in (("a", links[:100]), ("b", links[100:])):
        embryodb.import_(atlas, chosen, voxel_size=EPIC, gene="g", set=f"strain={group}")
    yield "`import`", time.perf_counter() - began
    began = time.perf_counter()
    for link in links:
        pd.read_csv(link)
    yield "Reading their files with pandas", time.perf_counter() - began
    snapshot, began = embryodb.open(atlas).snapshot, time.perf_counter()
    for name in snapshot.specimens:
        read_lineage(snapshot, name)
        snapshot.read("expression_values", name)
    yield "Reading them from the atlas", time.perf_counter() - began
    done = measure(sys.executable, "-m", "embryodb", "compare", atlas, "--by", "strain", "--control", "a")
    yield f"`compare`, the whole command ({done.megabytes:.0f} MB)", done.seconds


if __name__ == "__main__":
    main("comparison", shams, planted, measures, fates, lit_1, rnai, briggsae, speed)
