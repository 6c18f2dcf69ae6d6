"""Accuracy, speed and memory of `segment`, on images that the bundled models have not seen."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile
from scipy import ndimage
from scipy.spatial import KDTree
from skimage import feature, filters, segmentation

import embryodb
from benchmarks import segmentation_peers as peers
from benchmarks.harness import fastest, main, measure, peer_python
from benchmarks.segmentation_training import backbones, rods, torch_peers
from embryodb.segmentation.detectors import Detection, Learned
from embryodb.segmentation.metrics import THRESHOLDS, accuracy
from recipes.nuclei_models import real, simulated
from testbed.data import data

MOUSE = (1.75, 0.8, 0.8)
HEADER = [f"IoU {threshold}" for threshold in THRESHOLDS]


def flat(part):
    return [(pixels[0], labels[0]) for pixels, labels in real("dsb2018", part)]


def scores(pairs, segment=embryodb.segment_image, **options):
    return [f"{one:.3f}" for one in np.mean([accuracy(t, segment(p, **options)) for p, t in pairs], axis=0)]


def otsu_and_watershed(pixels):
    smooth = ndimage.gaussian_filter(pixels.astype(np.float32), 1)
    inside = smooth > filters.threshold_otsu(smooth)
    distance, markers = (
        ndimage.gaussian_filter(ndimage.distance_transform_edt(inside), 1),
        np.zeros(inside.shape, int),
    )
    peaks = feature.peak_local_max(distance, min_distance=5, exclude_border=False)
    markers[tuple(peaks.T)] = 1 + np.arange(len(peaks))
    return segmentation.watershed(-distance, markers, mask=inside)


def cancer_nuclei():
    """The outlined frames but the first, which was looked at while choosing settings."""
    folder = data("images", "cancer_nuclei", "every_5th")
    frames, outlines = sorted((folder / "01").iterdir()), sorted((folder / "01_GT" / "SEG").iterdir())
    return [(tifffile.imread(frames[int(file.stem[-3:])]), tifffile.imread(file)) for file in outlines[1:]]


def bundled():
    yield "Data", "Images", "Detector", *HEADER
    mouse = list(real("bbbc050", "test"))
    cases = [
        ("`dsb2018`", flat("test"), None),
        ("`cancer_nuclei`", cancer_nuclei(), None),
        ("`bbbc050`", mouse, MOUSE),
    ]
    for step, words in ((2, "second"), (3, "third")):
        pairs = [(pixels[::step], labels[::step]) for pixels, labels in mouse]
        cases.append((f"`bbbc050`, every {words} plane", pairs, (step * MOUSE[0], *MOUSE[1:])))
    for name, pairs, size in [*cases, ("Simulated embryos", list(simulated("test")), None)]:
        yield name, len(pairs), "**Bundled**", *scores(pairs, voxel_size=size)
        yield "", "", "Classical", *scores(pairs, voxel_size=size, method="classical")
        if "plane" not in name:
            yield "", "", "Otsu and watershed", *scores(pairs, otsu_and_watershed)


def options():
    yield "Data", "Option", *HEADER
    images, mouse = flat("test"), list(real("bbbc050", "test"))
    yield "`dsb2018`", "`--augment`", *scores(images, augment=True)
    for clustering in ("multicut", "proposals"):
        yield "", f"`--clustering {clustering}`", *scores(images, clustering=clustering)
    yield "", "`--tile 100`", *scores(images, tile=100)
    seeded = [((pixels, deepest(labels)), labels) for pixels, labels in images]
    yield "", "`--seeds`", *scores(seeded, lambda given: embryodb.segment_image(given[0], seeds=given[1]))
    for factor in (0.6, 3):
        zoomed = [(ndimage.zoom(p, factor, order=1), ndimage.zoom(t, factor, order=0)) for p, t in images]
        yield "", f"None; images {factor} times the size", *scores(zoomed)
    yield "`bbbc050`", "`--augment`", *scores(mouse, voxel_size=MOUSE, augment=True)
    yield "", "`--tile 48`", *scores(mouse, voxel_size=MOUSE, tile=48)
    yield "", "None; no voxel size", *scores(mouse)
    for slices in ("axes", "ilp"):
        yield "", f"`--slices {slices}`", *scores(mouse, voxel_size=MOUSE, slices=slices)


def deepest(labels):
    inner = labels * ~segmentation.find_boundaries(labels)
    return ndimage.maximum_position(ndimage.distance_transform_edt(inner), labels, np.unique(labels)[1:])


def speed_cases():
    """The middling test image, the most crowded, and a mouse and a simulated embryo."""
    images = sorted(flat("test"), key=lambda pair: (pair[0].size, pair[1].max()))
    mouse = max(real("bbbc050", "test"), key=lambda pair: pair[1].max())
    return [
        images[len(images) // 3],
        max(images, key=lambda pair: pair[1].max()),
        cancer_nuclei()[0],
        mouse,
        next(simulated("test")),
    ]


def speed_peers():
    names = ("StarDist", "EmbedSeg", "InstanSeg", "Cellpose")
    yield "Image", "Nuclei", "embryodb, s", *(f"{name}, s" for name in names), "Times as fast as the fastest"
    cases, times = speed_cases(), {}
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{at}.npz")) for at in range(len(cases))]
        for file, (pixels, labels) in zip(files, cases, strict=True):
            np.savez(file, pixels=pixels, labels=segmentation.relabel_sequential(labels)[0].astype(np.int32))
        for name in names:
            python = peer_python(*peers.STARDIST) if name == "StarDist" else sys.executable
            able = [
                file
                for file, case in zip(files, cases, strict=True)
                if case[0].ndim == 2 or name != "InstanSeg"
            ]
            able = able[:-1] if name == "Cellpose" else able  # it is far the slowest in 3D
            run = measure(python, "-m", peers.__name__, name.lower(), json.dumps(able), torch_peers())
            times[name] = dict(enumerate(run.result))
    for at, (pixels, labels) in enumerate(cases):
        ours = fastest(lambda pixels=pixels: embryodb.segment_image(pixels))
        theirs = [times[name].get(at) for name in names]
        shown = [f"{one[0]:.3f} + {one[1]:.3f}" if one else "" for one in theirs]
        size, count = " x ".join(map(str, pixels.shape)), len(np.unique(labels)) - 1
        yield size, count, ours, *shown, min(sum(one) for one in theirs if one) / ours


def speed_command():
    yield "Specimen", "Detector", "Seconds", "Peak MB"
    mouse = max(real("bbbc050", "test"), key=lambda pair: pair[1].max())[0]
    movies = {
        "One image, 256 x 256": (speed_cases()[0][0], "YX"),
        "20 mouse volumes": (np.array([mouse] * 20), "TZYX"),
    }
    for name, (pixels, axes) in movies.items():
        with tempfile.TemporaryDirectory() as folder:
            tifffile.imwrite(file := Path(folder, "movie.ome.tif"), pixels, metadata={"axes": axes})
            embryodb.import_(atlas := Path(folder, "a.atlas"), file)
            for method in ("network", "classical"):
                run = measure(sys.executable, "-m", "embryodb", "segment", atlas, "movie", "--method", method)
                yield name, method, run.seconds, round(run.megabytes)


def lattice(folder, shape, frames=1, stretch=1):
    """An atlas of balls 12 voxels wide, or ellipsoids that much wider, jittered about a lattice that fits no tiles."""
    rng, shape, scale = np.random.default_rng(0), np.array(shape), np.array([1, stretch, stretch])
    step, reach = 19 * scale, 7 * scale
    centres = np.argwhere(np.ones(shape // step)) * step + step // 2
    centres += rng.integers(-2, 3, centres.shape)
    distance = np.linalg.norm((np.indices(2 * reach + 1).T - reach) / scale, axis=-1).T
    ball, file = 400 * np.clip(6.5 - distance, 0, 1), Path(folder, "large.tif")
    movie = tifffile.memmap(file, shape=(frames, *shape.tolist()), dtype=np.uint16, metadata={"axes": "TZYX"})
    noise = rng.poisson(100, (7, *shape[1:])).astype(np.uint16)
    for z, plane in enumerate(movie[0]):
        plane[:] = noise[z % 7]
    for centre in centres:
        movie[0][tuple(map(slice, centre - reach, centre + reach + 1))] += (
            ball * rng.uniform(0.6, 1.4)
        ).astype(np.uint16)
    movie[1:] = movie[0]
    movie.flush()
    embryodb.import_(atlas := Path(folder, "a.atlas"), file, voxel_size=(1, 1 / stretch, 1 / stretch))
    return atlas, centres / scale


def large_volume():
    yield "Volume", "True nuclei", "Found", "Within a voxel of a true one", "CPU seconds", "Peak MB"
    with tempfile.TemporaryDirectory() as folder:
        atlas, centres = lattice(folder, shape := (512, 1024, 1024))
        run = measure(sys.executable, "-m", "embryodb", "segment", atlas)
        found = embryodb.open(atlas).sql("SELECT z, y, x FROM nuclei").to_numpy()
    near = np.count_nonzero(KDTree(found).query(centres)[0] < 1)
    counts = (f"{count:,}" for count in (len(centres), len(found), near))
    yield " x ".join(map(str, shape)), *counts, round(run.cpu_seconds), round(run.megabytes)


def speed_movie():
    yield "Movie", "Seconds", "M voxels a second", "Peak MB"
    with tempfile.TemporaryDirectory() as folder:
        atlas, _ = lattice(folder, shape := (128, 512, 512), frames := 3)
        run = measure(sys.executable, "-m", "embryodb", "segment", atlas)
    size = f"{frames} frames of {' x '.join(map(str, shape))}"
    yield size, run.seconds, frames * np.prod(shape) / run.seconds / 1e6, round(run.megabytes)


def host_share():
    """`segment` with the device's part, the network and clustering, replayed from an earlier run."""
    yield (
        "Nuclei, voxels wide",
        "CPU ns a voxel",
        "Cores for 100 M voxels a second",
        "Cores busy",
        "M voxels a second",
    )
    detect, known, shape = Learned.__call__, {}, (8, 128, 512, 512)

    def replayed(self, pixels, seeds):
        if (key := (pixels.shape, pixels[..., 0, :].tobytes())) not in known:
            known[key] = detect(self, pixels, seeds)
        return Detection(*map(np.copy, known[key]))

    for stretch in (1, 2):
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(Learned, "__call__", replayed):
            atlas, _ = lattice(folder, shape[1:], shape[0], stretch)
            embryodb.segment(shutil.copytree(atlas, Path(folder, "first.atlas")))
            began = np.array([time.process_time(), time.perf_counter()])
            embryodb.segment(atlas)
            cpu, wall = ([time.process_time(), time.perf_counter()] - began) / np.prod(shape)
        yield f"12 x {12 * stretch} x {12 * stretch}", cpu * 1e9, cpu * 1e8, cpu / wall, 1e-6 / wall


if __name__ == "__main__":
    main(
        "segmentation",
        bundled,
        options,
        rods,
        backbones,
        large_volume,
        host_share,
        speed_peers,
        speed_command,
        speed_movie,
    )
