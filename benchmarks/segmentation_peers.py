"""Time a peer: `python -m benchmarks.segmentation_peers PEER JSON_LIST_OF_NPZ [SITE]`.

Their weights cannot be had offline, so each network runs untrained, once over the whole image, and its
post-processing on the ideal outputs for the true masks. SITE holds the torch peers, without their dependencies.
"""

import json
import sys
import types

import numpy as np

from benchmarks.harness import fastest

TORCH_PEERS = (
    "--no-deps",
    *("cellpose==3.1.1.2", "instanseg-torch==0.1.2", "embedseg==0.2.5"),
    *("fastremap", "fill-voids", "opencv-python-headless", "roifile", "einops", "seaborn"),
)
STARDIST = ("stardist==0.9.2", "tensorflow-cpu")


def use(site):
    """Make the torch peers importable. EmbedSeg's wheel lacks its top folder."""
    sys.path.append(site)
    sys.modules["EmbedSeg"] = types.ModuleType("EmbedSeg")
    sys.modules["EmbedSeg"].__path__ = [site]


def _padded(pixels):
    return np.pad(pixels / pixels.max(), [(0, -size % 8) for size in pixels.shape]).astype(np.float32)


def _forward(network, *batches):
    import torch

    network.eval()
    with torch.inference_mode():
        return fastest(lambda: [network(torch.from_numpy(np.ascontiguousarray(one))) for one in batches], 2)


def embedseg(pixels, labels):
    import torch
    from EmbedSeg.models import BranchedERFNet, BranchedERFNet_3d
    from EmbedSeg.utils.utils import Cluster, Cluster_3d
    from scipy import ndimage

    d, step = labels.ndim, 1e-3
    network = _forward((BranchedERFNet, BranchedERFNet_3d)[d - 2]([2 * d, 1]), _padded(pixels)[None, None])
    centres = np.nan_to_num(ndimage.center_of_mass(labels + 1, labels, range(labels.max() + 1)))
    offsets = (np.moveaxis(centres[labels], -1, 0) - np.indices(labels.shape)) * step * (labels > 0)
    bandwidths = np.full(offsets.shape, np.log(0.5 / (2 * step) ** 2) / 10)
    ideal = torch.tensor(np.array([*np.arctanh(offsets[::-1]), *bandwidths, np.where(labels, 9, -9)])).float()
    cluster = (Cluster, Cluster_3d)[d - 2](
        *labels.shape, *(step * (size - 1) for size in labels.shape), "cpu"
    )
    return network, fastest(lambda: cluster.cluster(ideal, n_sigma=d), 1)


def cellpose(pixels, labels):
    from cellpose import dynamics, resnet_torch

    planes = np.repeat(_padded(pixels)[..., None], 2, -1)
    views = [planes[None]] if labels.ndim == 2 else [np.moveaxis(planes, axis, 0) for axis in range(3)]
    batches = [np.moveaxis(view[at : at + 8], -1, 1) for view in views for at in range(0, len(view), 8)]
    network = _forward(resnet_torch.CPnet([2, 32, 64, 128, 256], 3, 3), *batches)
    flows, inside = 5 * dynamics.masks_to_flows(labels).astype(np.float32), np.where(labels, 5.0, -5.0)
    return network, fastest(lambda: dynamics.compute_masks(flows, inside, do_3D=labels.ndim == 3), 2)


def instanseg(pixels, labels):
    """The network alone: its post-processing is itself learned."""
    from instanseg.utils.models.InstanSeg_UNet import InstanSeg_UNet

    return _forward(InstanSeg_UNet(1, [[2, 2, 1]]), _padded(pixels)[None, None]), 0.0


def stardist(pixels, labels):
    import stardist
    from stardist import models

    if labels.ndim == 2:
        model, rays = models.StarDist2D(models.Config2D(n_rays=32, grid=(2, 2)), basedir=None), 32
    else:
        rays = stardist.Rays_GoldenSpiral(96)
        model = models.StarDist3D(models.Config3D(rays=rays, grid=(1, 2, 2)), basedir=None)
    grid, batch = model.config.grid, _padded(pixels)
    batch = np.pad(batch, [(0, -size % 16) for size in batch.shape])[None, ..., None]
    network = fastest(lambda: model.keras_model.predict_on_batch(batch), 2)
    probability = stardist.edt_prob(labels)[tuple(slice(None, None, step) for step in grid)]
    distances = (stardist.star_dist if labels.ndim == 2 else stardist.star_dist3D)(labels, rays, grid=grid)
    return network, fastest(lambda: model._instances_from_prediction(labels.shape, probability, distances), 1)


if __name__ == "__main__":
    name, files = sys.argv[1], json.loads(sys.argv[2])
    if name != "stardist":
        use(sys.argv[3])
    cases = (np.load(file) for file in files)
    print("\n" + json.dumps([globals()[name](case["pixels"], case["labels"]) for case in cases]))
