"""Converting images, measuring masks, scoring genes and refining transforms."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from scipy import stats
from skimage.measure import regionprops_table

import embryodb
from benchmarks.harness import fastest, main, measure, peer_python
from embryodb.formats.images import Hints
from embryodb.formats.images.stack import as_image
from embryodb.measure.nuclei import measure_movie
from embryodb.measure.regions import measure_labels
from embryodb.registration.transforms import fit_affine
from embryodb.registration.warping import View, refine
from embryodb.simulate import disguise, make_individual, make_species
from embryodb.simulate.images import render
from testbed.data import data

COMMAND = (sys.executable, "-m", "embryodb")
BASIC = ["label", "centroid", "area", "intensity_mean"]
SHAPE = [*BASIC, "axis_major_length", "axis_minor_length"]
SIZE = (3.0, 2.0, 2.0)
SEEDS = range(100, 105)  # none was used while the methods were written

SCRIPT = f"""
import sys, pandas, tifffile
from skimage.measure import regionprops_table
pixels, labels = map(tifffile.imread, sys.argv[1:3])
pandas.DataFrame(regionprops_table(labels, pixels, {SHAPE})).to_parquet(sys.argv[3])
"""


def pairs(name):
    """The images and masks of a data set."""
    folder = data("images", name)
    names = sorted(path.name for path in (folder / "images").iterdir())
    return [
        tuple(tifffile.imread(folder / kind / name) for kind in ("images", "masks")) for name in names[:100]
    ]


def mosaic(grid):
    """Real mouse embryos of 16 nuclei or more, side by side in one volume, with their masks."""
    late = [[one[:, :120, :120] for one in pair] for pair in pairs("bbbc050") if len(np.unique(pair[1])) > 16]
    pixels, labels = np.zeros((2, *np.multiply(grid, late[0][0].shape)), np.uint16)
    for number, place in enumerate(np.ndindex(grid)):
        image, masks = late[number % len(late)]
        box = tuple(slice(at * size, (at + 1) * size) for at, size in zip(place, image.shape, strict=True))
        pixels[box], labels[box] = image, np.where(masks > 0, masks + np.uint16(64 * number), 0)
    return pixels, labels


def save(path, pixels, **options):
    tifffile.imwrite(path, pixels, metadata={"axes": "ZYX"}, **options)
    return path


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def speed_measure():
    yield (
        "Masks",
        "Objects",
        "embryodb (ms)",
        "regionprops_table (ms)",
        "Faster",
        "Without shape (ms)",
        "Faster",
    )
    hela = [(tifffile.imread(path),) * 2 for path in sorted(data("formats", "ctc").glob("*/mask*.tif"))[::6]]
    for name, images in {
        "dsb2018, 100 images": pairs("dsb2018"),
        "HeLa, 16 frames": hela,
        "bbbc050, 44 volumes": pairs("bbbc050"),
        "mosaic, 102 x 720 x 720": [mosaic((2, 6, 6))],
    }.items():

        def ours(images=images):
            return [measure_labels(labels, [pixels]).axes(labels.ndim) for pixels, labels in images]

        def peer(names, images=images):
            return fastest(lambda: [regionprops_table(labels, pixels, names) for pixels, labels in images], 2)

        own, full, basic = fastest(ours), peer(SHAPE), peer(BASIC)
        yield name, sum(map(len, ours())), own * 1e3, full * 1e3, full / own, basic * 1e3, basic / own


def speed_convert():
    yield "TIFF", "Converter", "Seconds", "CPU seconds", "Memory (MB)", "Written (MB)"
    ngff = Path(peer_python("ngff-zarr[cli]==0.50.0")).with_name("ngff-zarr")
    quickest = ("--method", "itkwasm_bin_shrink", "--no-omero", "--codec", "blosc:lz4", "--chunks", 128)
    with tempfile.TemporaryDirectory() as scratch:
        out, large = Path(scratch, "out.ome.zarr"), mosaic((2, 6, 6))[0]
        for name, path in {
            "1.6 MB": save(Path(scratch, "small.tif"), pairs("bbbc050")[3][0]),
            "106 MB": save(Path(scratch, "large.tif"), large),
            "106 MB, deflated": save(Path(scratch, "packed.tif"), large, compression="zlib"),
        }.items():
            for converter, command in {
                "embryodb import": (*COMMAND, "import", out, path),
                "ngff-zarr": (ngff, "-q", "-i", path, "-o", out),
                "ngff-zarr, for speed": (ngff, "-q", "-i", path, "-o", out, *quickest),
            }.items():
                run = measure(*command)
                yield name, converter, run.seconds, run.cpu_seconds, run.megabytes, megabytes(out)
                shutil.rmtree(out)


def speed_import():
    yield "Mosaic", "Task", "Seconds", "Memory (MB)"
    for grid in ((1, 4, 8), (5, 8, 8)):
        with tempfile.TemporaryDirectory() as scratch:
            pixels, labels = mosaic(grid)
            files = save(Path(scratch, "a.tif"), pixels), save(Path(scratch, "masks.tif"), labels)
            atlas, name = Path(scratch, "a.atlas"), " x ".join(map(str, pixels.shape))
            importing = (*COMMAND, "import", atlas, files[0], "--replace", "--voxel-size", "1.75,0.8,0.8")
            for task, command in {
                "import": importing,
                "import --labels": (*importing, "--labels", files[1]),
                "import --labels --gene, grown": (
                    *importing,
                    "--labels",
                    files[1],
                    "--gene",
                    "g=0",
                    "--gene-region",
                    "grown",
                ),
                "sql: mean volume": (*COMMAND, "sql", atlas, "SELECT avg(volume) FROM nuclei"),
                "tifffile and regionprops_table": (
                    sys.executable,
                    "-c",
                    SCRIPT,
                    *files,
                    Path(scratch, "out"),
                ),
            }.items():
                run = measure(*command)
                yield name, task, run.seconds, run.megabytes
            seconds = fastest(lambda atlas=atlas: embryodb.open_image(atlas, "a")[0, 0, 20].values)
            yield name, "Python: open and read one plane", seconds, ""


def embryo(seed):
    return make_individual(make_species(seed, cells=150, founders=16), seed).lineage


def in_memory(pixels, drawn):
    axes, stated = "CZYX"[-pixels.ndim :], {"voxel_size": SIZE, "origin": drawn.origin[::-1]}
    return as_image("memory", pixels.__getitem__, pixels.shape, axes, pixels.dtype, Hints(), **stated)


def gene_regions():
    yield "Signal", "Default", "nucleus", "grown", "cell"
    for name, cytoplasmic in (("in the nucleus", False), ("in the cytoplasm", True)):
        areas = []
        for seed in SEEDS:
            lineage = embryo(seed)
            on = np.random.default_rng(seed).random(len(lineage)) < 0.3
            drawn = render(
                lineage, seed=seed, genes={"g": on * 0.01}, cytoplasmic=cytoplasmic, voxel_size=SIZE
            )
            image, nuclei, cells = (
                in_memory(one, drawn) for one in (drawn.pixels, drawn.nuclei, drawn.cells)
            )
            for region in (None, "nucleus", "grown", "cell"):
                found = measure_movie(image, nuclei, cells if region == "cell" else None, {"g": 1}, region)
                values, truth = found.genes["g"], on[drawn.rows[found.lineage.label - 1]]
                areas.append(
                    stats.mannwhitneyu(values[truth], values[~truth]).statistic / truth.sum() / (~truth).sum()
                )
        yield name, *np.reshape(areas, (-1, 4)).mean(axis=0).tolist()


def refining():
    yield "Warp", "Error, affine (µm)", "Error, refined (µm)", "Correlation, affine", "Correlation, refined"
    for warp in (0.04, 0.08, 0.16):
        figures = []
        for seed in SEEDS:
            live = embryo(seed)
            bent = disguise(live, seed, frame=live.frame.max(), warp=warp)
            points, truth = bent.lineage.position, live.position[bent.source]
            drawn = [
                render(one, seed=seed + at, voxel_size=SIZE) for at, one in enumerate((bent.lineage, live))
            ]
            affine = fit_affine(points, truth)
            found = refine(*(View([in_memory(one.pixels, one)], 0, 0) for one in drawn), affine)
            errors = [
                np.linalg.norm(one.apply(points) - truth, axis=1).mean() for one in (affine, found.transform)
            ]
            figures.append((*errors, found.before, found.after))
        yield warp, *np.mean(figures, axis=0).tolist()


if __name__ == "__main__":
    main("images", speed_measure, speed_convert, speed_import, gene_regions, refining)
