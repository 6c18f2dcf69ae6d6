"""The published registration methods: the dissertation's simulated test, real embryos, landmarks and speed."""

import sys
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation

from benchmarks.harness import fastest, main, measure
from embryodb.atlas import transaction
from embryodb.commands.train_match import STEPS
from embryodb.formats import ReadOptions, read_lineage
from embryodb.registration.published import METHODS, match_clouds, stage_by_count
from embryodb.registration.published.dgmc import train_network
from embryodb.registration.published.icp import normalised, pair_up
from embryodb.registration.transforms import fit_affine
from embryodb.simulate import disguise, fix, make_individual, make_species
from embryodb.store.specimens import Specimen, write_lineage, write_specimen
from testbed.data import data

STAGES = (100, 180, 330)
WORK = tempfile.TemporaryDirectory()


def trained(name, clouds, steps=STEPS):
    path = Path(WORK.name, name)
    save_file(train_network([normalised(points) for points in clouds], steps, 0).state_dict(), path)
    return path


def clouds_of(lineage):
    clouds = (lineage.position[lineage.rows_at(frame)] for frame in lineage.frames)
    return [points for points in clouds if len(points) >= 30]


def simulated():
    """Each cloud against itself, in a unit ball, rotated, with noise of SD 0.04 clipped at 0.2."""
    movies = {
        "*Phallusia*, held-out frames": read_lineage(data("lineage/phallusia_astec/Pm02.mastodon")),
        "Simulated spiralian, held-out frames": make_individual(
            make_species(7, cells=400, spiralian=True), frame_minutes=2
        ).lineage,
    }
    tests, training = {}, []
    for name, lineage in movies.items():
        clouds = clouds_of(lineage)
        order = np.random.default_rng(0).permutation(len(clouds))
        tests[name] = [clouds[index] for index in order[:15]]
        training += [clouds[index] for index in order[15:]]
    seen, unseen = (
        read_lineage(path, ReadOptions(fixed=True)).position
        for path in sorted(data("lineage/platynereis_platymatch").glob("*.csv"))
    )
    tests["*Platynereis* 02, trained on"] = [seen] * 15
    tests["*Platynereis* 04, not trained on"] = [unseen] * 15
    model = trained("simulated", training + [seen] * 60)

    yield "Clouds", "Nuclei", "Given the true pose", *(f"`{method}`" for method in METHODS)
    for name, clouds in tests.items():
        rng, shares = np.random.default_rng(1), []
        for points in clouds:
            points = points - points.mean(axis=0)
            points /= np.linalg.norm(points, axis=1).max()
            truth = rng.permutation(len(points))
            noisy = points[truth] + rng.normal(0, 0.04, points.shape).clip(-0.2, 0.2)
            moving, fixed = Rotation.random(None, rng).apply(noisy), normalised(points)
            found = [match_clouds(moving, points, method=method, model=model).target for method in METHODS]
            shares.append(
                [np.mean(each == truth) for each in (pair_up(fixed.scaled(noisy), fixed)[0], *found)]
            )
        sizes = sorted({min(map(len, clouds)), max(map(len, clouds))})
        yield name, " to ".join(map(str, sizes)), *np.mean(shares, axis=0).tolist()


@cache
def epic(index):
    lineage = read_lineage(sorted(data("lineage/celegans_epic").iterdir())[index])
    return replace(lineage, position=lineage.position * [0.09, 0.09, 1])


def frame_with(lineage, count):
    frames, counts = np.unique(lineage.frame, return_counts=True)
    return frames[stage_by_count(count, counts)]


def identification_accuracy(hidden, target, rows, partner):
    names = target.cells.given_name[target.cell[rows]]
    return np.mean((names[partner] == hidden.true_name) & (partner >= 0))


def real_pairs():
    """Frames of 12 embryos, each disguised, with another embryo and its rows at the same cell count."""
    for seed, (target, embryo) in enumerate(pairwise(map(epic, range(3, 68, 5)))):
        for count in STAGES:
            hidden = disguise(embryo, seed, frame=frame_with(embryo, count), scale=1.3)
            yield hidden, target, target.rows_at(frame_with(target, len(hidden.source)))


def by_stage(shares):
    return np.reshape(shares, (-1, len(STAGES))).mean(axis=0).tolist()


def real():
    model = trained("real", clouds_of(epic(1)) + clouds_of(epic(61)))
    yield "Method", "Transform", *(f"{count} cells" for count in STAGES), "Pose lost"
    settings = [("shape-context", "similarity"), ("shape-context", "affine")]
    for method, transform in settings + [(method, "bspline") for method in METHODS]:
        shares = []
        for hidden, target, rows in real_pairs():
            clouds = hidden.lineage.position, target.position[rows]
            matched = match_clouds(*clouds, method=method, transform=transform, model=model)
            shares.append(identification_accuracy(hidden, target, rows, matched.target))
        yield (
            f"`{method}`",
            f"`{transform}`",
            *by_stage(shares),
            f"{sum(np.less(shares, 0.2))} of {len(shares)}",
        )


def real_bounds():
    """How hard the same pairs are: what knowing the names allows."""
    present, posed = [], []
    for hidden, target, rows in real_pairs():
        names, moving = target.cells.given_name[target.cell[rows]], hidden.lineage.position
        _, ours, theirs = np.intersect1d(hidden.true_name, names, return_indices=True)
        fixed = normalised(target.position[rows])
        moved = fit_affine(moving[ours], fixed.position[theirs]).apply(moving)
        present.append(len(ours) / len(moving))
        posed.append(identification_accuracy(hidden, target, rows, pair_up(moved, fixed)[0]))
    yield "Share of nuclei", *(f"{count} cells" for count in STAGES)
    yield "Whose cell is in the target's frame", *by_stage(present)
    yield "Identified, given the true affine map", *by_stage(posed)


def with_landmarks(species, seed):
    """For each kind of landmark, the accuracy of each pose that shape context reports."""
    target = make_individual(species).lineage
    rows = target.rows_at(frame := frame_with(target, 230))
    points, names = target.position[rows], target.cells.given_name[target.cell[rows]].tolist()
    fixed = fix(make_individual(species, 1), target.times[frame], seed)
    moving = fixed.lineage
    ours = [row for row in np.argsort(-moving.volume) if fixed.true_name[row] in names]
    theirs = [names.index(name) for name in fixed.true_name[ours]]
    priors = [{}, {"volumes": (moving.volume, target.volume[rows])}]
    priors += [{"landmarks": (moving.position[ours[:count]], points[theirs[:count]])} for count in (1, 3)]
    for prior in priors:
        matched = match_clouds(moving.position, points, **prior)
        yield [
            identification_accuracy(fixed, target, rows, pose.target) for pose in (matched, *matched.rivals)
        ]


def landmarks():
    """A fixed specimen of each of 12 spiralian species onto another individual."""
    yield "Quadrants", "Landmarks", "Accuracy", "Right pose first", "Right pose only a rival"
    for quadrants, founders in (("D differs", 38), ("All alike", 36)):
        trials = [
            with_landmarks(make_species(n, founders=founders, spiralian=True), n) for n in range(10, 22)
        ]
        for label, *found in zip(("None", "Found", "One given", "Three given"), *trials, strict=True):
            first, rival = sum(p[0] > 0.5 for p in found), sum(p[0] <= 0.5 < max(p) for p in found)
            yield quadrants, label, float(np.mean([p[0] for p in found])), f"{first} of 12", f"{rival} of 12"


def speed_matching():
    """A disguised, warped copy of one frame, in Python and through the command."""
    larva = read_lineage(
        data("lineage/platynereis_platybrowser/nuclei_default.tsv.gz"), ReadOptions(fixed=True)
    )
    clouds = clouds_of(epic(1))
    began = time.perf_counter()
    model = trained("speed", clouds, 300)
    yield "Task", "Nuclei", "Python, s", "Command, s", "Command, MB"
    yield "Training, 300 steps", f"up to {max(map(len, clouds))}", time.perf_counter() - began, "", ""
    for lineage, methods in ((epic(3), METHODS), (larva, ["shape-context"])):
        frame, atlas = frame_with(lineage, 330), Path(WORK.name, f"{len(lineage)}.atlas")
        pair = [disguise(lineage, seed, frame=frame, warp=0.03 * seed).lineage for seed in (1, 0)]
        with transaction(atlas, "import", {}, create=True) as run:
            for name, each in zip("ab", pair, strict=True):
                write_specimen(run, Specimen(name, "fixed"))
                write_lineage(run, name, each)
        for method in methods:
            call = partial(match_clouds, pair[0].position, pair[1].position, method=method, model=model)
            options = ("--method", method, *(("--model", model) if "dgmc" in method else ()))
            command = measure(sys.executable, "-m", "embryodb", "register", atlas, "a", "--to", "b", *options)
            yield f"`{method}`", len(pair[0]), fastest(call, 1), command.seconds, command.megabytes


if __name__ == "__main__":
    main("registration_methods", simulated, real, real_bounds, landmarks, speed_matching)
