from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage, sparse

from embryodb.core.errors import EmbryoDBError
from embryodb.core.ilp import choose
from embryodb.segmentation.candidates import candidates
from embryodb.segmentation.detectors import Learned, from_three_axes, linked
from embryodb.segmentation.embeddings import HALF, Embedding
from embryodb.segmentation.losses import targets
from embryodb.segmentation.metrics import accuracy, overlaps
from embryodb.segmentation.model import Design
from embryodb.segmentation.parameters import FARTHEST
from embryodb.segmentation.segmenter import resized, resized_labels
from embryodb.segmentation.watershed import multicut, split_at_necks
from tests.segmentation.scenes import balls, ideal, rods


def read(outputs, design, seeds=None, **options):
    return Learned(SimpleNamespace(design=design), **options).read(outputs, seeds).labels


def test_accuracy_by_hand():
    truth = np.array([1, 1, 1, 1, 0, 2, 2, 0, 9, 9])
    found = np.array([5, 5, 5, 0, 0, 0, 0, 7, 3, 3])
    assert accuracy(truth, found).tolist() == pytest.approx([0.5, 0.5, 0.5, 0.2, 0.2])
    assert (
        accuracy(np.array([1, 1]), np.array([1, 2]))[0] == 0.5
    )  # both halves have IoU 0.5, but one is matched
    assert accuracy(0 * truth, 0 * found)[0] == 1


@pytest.mark.parametrize("seed", range(3))
def test_local_clustering_is_the_global_one(seed):
    labels = balls((20, 30, 30), 5, seed, 1.8)
    outputs = ideal(labels, 10, 1.2, seed)
    outputs[..., 5:] = np.random.default_rng(seed).normal(0, 0.2, (*labels.shape, 3))
    pixels = Embedding.of(outputs, np.flatnonzero(labels), 10)
    votes, vote = pixels.votes()
    places = np.floor(pixels.embedding.T + 0.5).clip(0, np.array(labels.shape) - 1)
    assert len(np.unique(places, axis=0)) == len(np.unique(np.c_[places, vote], axis=0)) == len(votes.index)
    assert np.array_equal(votes.weight, np.bincount(vote)) and (np.diff(votes.seediness) <= 0).all()
    assert np.array_equal(votes.seediness, ndimage.maximum(pixels.seediness, vote, range(len(votes.index))))
    embedding, weight = votes.embedding.T, votes.weight
    claims, seen = np.zeros(len(weight), int), np.zeros(len(weight), bool)
    for row, width in enumerate(votes.bandwidth.T):
        if not seen[row]:
            near = np.linalg.norm((embedding - embedding[row]) / width, axis=1) < HALF
            free, seen = near & (claims == 0), seen | near
            if weight @ free >= 20 and weight @ free > weight @ near / 2:
                claims[free] = claims.max() + 1
    centres, widths = votes.centres(20)
    expected = [np.average(embedding, 0, weight * (claims == at)) for at in range(1, claims.max() + 1)]
    assert np.allclose(centres.T, expected, atol=1e-3)
    far = np.linalg.norm((embedding[:, None] - centres.T) / widths.T, axis=2)
    assert np.array_equal(votes.nearest(centres, widths), (far.argmin(1) + 1) * (far.min(1) < FARTHEST))


@pytest.mark.parametrize("clustering", ["greedy", "multicut", "proposals"])
@pytest.mark.parametrize("shape", [(70, 90), (20, 30, 30)])
def test_each_clustering_parts_objects_that_touch(clustering, shape):
    design = Design(len(shape))
    labels = balls(shape, design.diameter / 2, spacing=1.7)
    found = read(ideal(labels, design.diameter, 0.3), design, clustering=clustering)
    assert accuracy(labels, found.reshape(shape))[3] == 1
    assert not read(ideal(0 * labels, 10), design, clustering=clustering).any()


def test_seeds_choose_and_split_objects():
    labels = balls((30, 90), 10)
    y, x = np.rint(ndimage.center_of_mass(labels == 1)).astype(int)
    third = np.flatnonzero(labels == 3)[100]
    found = read(ideal(labels, 20, 0.3), Design(2), np.array([90 * y + x - 4, 90 * y + x + 4, third]))[0]
    assert np.array_equal(found == 3, labels == 3) and not found[labels == 2].any()
    assert (found[:, :x][labels[:, :x] == 1] == 1).all() and (
        found[:, x + 1 :][labels[:, x + 1 :] == 1] == 2
    ).all()


@pytest.mark.parametrize("head", ["classes", "three-class", "discriminative", "cosine"])
def test_each_head_parts_rods(head):
    labels, design = rods()[None], Design(2, head)
    if "class" in head:
        outputs = 8 * np.eye(design.outputs)[targets(labels[None], head == "classes")[0][0]]
    else:
        colours = 3 * np.eye(8)[labels % 8] + np.random.default_rng(0).normal(0, 0.1, (*labels.shape, 8))
        outputs = np.concatenate([np.where(labels, 5, -5)[..., None], colours], axis=-1)
    assert accuracy(labels, read(outputs.astype(np.float32), design))[1] == 1


def test_classes_of_a_rod():
    (classes,), (weights,) = targets(rods(2, 1)[None, None], True)
    assert "".join(map(str, classes[0, 9])) == "0" * 6 + "3" * 5 + "1" * 20 + "3" * 5 + "0" * 6
    assert "".join(map(str, classes[0, :, 20])) == "0" * 6 + "22111122" * 2 + "0" * 6
    assert weights[0, 13, 20] > weights[0, 6, 20] + 4  # between two rods, and at a free edge
    assert weights[0, 5, 20] == pytest.approx(weights[0, 6, 20], abs=0.05)  # either side of that edge
    assert targets(balls((30, 30), 9)[None, None].astype(np.int32), True)[0].max() == 2  # a disc has no tips


def test_a_rod_is_not_taught_to_part_where_it_only_narrows():
    labels = np.zeros((1, 20, 60), np.int32)
    labels[0, 6:14, 5:55] = 1
    labels[0, [6, 7, 12, 13], 28:32] = 0
    outputs = 8 * np.eye(4, dtype=np.float32)[targets(labels[None], True)[0][0]]
    assert np.array_equal(read(outputs, Design(2, "classes")), labels)


def test_multicut_weighs_all_edges_between_groups():
    pairs = np.array([[0, 1], [1, 2], [0, 2], [2, 3]])
    a, b, c, d = multicut(4, pairs, np.array([5.0, 2, -4, 1]))
    assert a == b != c == d


def test_three_axes_give_the_offsets_of_a_volume():
    labels = balls((24, 24, 50), 10, spacing=2.2)

    def predict(planes):
        return np.concatenate([ideal(np.unique(p, return_inverse=True)[1], 20) for p in planes[0]])

    merged = from_three_axes(predict, labels[None], True)
    assert np.abs(merged - ideal(labels, 20))[labels > 0, 2:].max() < 0.1


def test_planes_are_linked_across_a_missed_one():
    labels = balls((28, 28, 28), 5)
    planes = np.where(labels, labels + 100 * np.arange(28)[:, None, None], 0)
    planes[6] = 0
    assert np.count_nonzero(overlaps(labels, linked(planes))[2] > 0.9) == labels.max()


@pytest.mark.parametrize("seed", range(3))
def test_an_ilp_finds_the_best_of_all_choices(seed):
    rng = np.random.default_rng(seed)
    costs, matrix = rng.normal(size=7), rng.integers(0, 2, (3, 7))
    lower, upper = np.array([-np.inf, 1, 1]), np.array([1, 1, 3])
    allowed = [x for x in product([0, 1], repeat=7) if ((matrix @ x >= lower) & (matrix @ x <= upper)).all()]
    assert costs @ choose(costs, sparse.csr_array(matrix), lower, upper) == pytest.approx(
        min(allowed @ costs)
    )
    with pytest.raises(EmbryoDBError, match="No choice"):
        choose(costs, sparse.csr_array(matrix), 8, 9)


def test_candidates_are_the_connected_unions():
    labels = 1000 * balls((20, 30), 5, spacing=1.8).astype(np.uint32)
    cross = np.maximum.outer(*[np.arange(5) == 2] * 2)  # fragments touch across one pixel
    found = candidates(labels, most=3, largest=225)
    grown = {label: ndimage.binary_dilation(labels == label, cross) for label in np.unique(labels)[1:]}
    expected = {
        members
        for count in (1, 2, 3)
        for members in combinations(grown, count)
        if sum((grown[a] & (labels == b)).any() for a, b in combinations(members, 2)) >= count - 1
        and np.isin(labels, members).sum() <= 225
    }
    assert set(found.members) == expected and max(map(len, expected)) == 3
    union = np.isin(labels, found.members[-1])
    assert np.allclose(found.covariance[-1, :2, :2], np.cov(np.nonzero(union)[::-1], bias=True))
    assert np.array_equal(found.paint(labels, [len(found) - 1]), union * found.members[-1][0])
    assert [len(found) - 1 in rows for rows in found.conflicts()] == [
        one in found.members[-1] for one in grown
    ]
    assert len(candidates(0 * labels)) == 0


def test_necks_are_cut_and_candidates_mend_them():
    truth = balls((22, 42), 10, spacing=1.75)
    pieces = split_at_necks((truth > 0).astype(np.int32)[None], 20)
    assert accuracy(truth, pieces[0])[3] == 1 and len(candidates(pieces)) == 3


def test_resizing_keeps_places_and_outlines():
    ramp = np.broadcast_to(np.arange(40, dtype=np.float32), (1, 6, 40))
    for width in (10, 64):
        expected = (np.arange(width) + 0.5) * 40 / width - 0.5
        assert np.allclose(resized(ramp, (1, 9, width))[0, 4, 2:-2], expected[2:-2], atol=1e-4)
    small, large = (
        radius - np.hypot(*np.indices((4 * radius,) * 2) - 2 * radius + 0.5)[None] for radius in (4, 16)
    )
    assert (
        resized_labels(7 * (small > 0).astype(np.int32), small, large.shape) != 7 * (large > 0)
    ).sum() <= 20
