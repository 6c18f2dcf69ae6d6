import numpy as np
import pytest
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

import embryodb
from embryodb.atlas import transaction
from embryodb.cli import main
from embryodb.core.errors import EmbryoDBError
from embryodb.registration.published import METHODS, match_clouds
from embryodb.registration.published.icp import normalised
from embryodb.simulate import disguise, make_individual, make_species
from embryodb.store.specimens import Specimen, write_lineage, write_specimen

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

from embryodb.registration.published.dgmc import (  # noqa: E402
    SplineConv,
    graph_of,
    load_network,
)

ONE = make_individual(make_species(cells=80)).lineage
ROWS = ONE.rows_at(ONE.frames[-1])
POINTS = ONE.position[ROWS]
COPY = disguise(ONE, frame=ONE.frames[-1], scale=3, warp=0.04)
TRUTH = np.searchsorted(ROWS, COPY.source)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    path = tmp_path_factory.mktemp("learning") / "study.atlas"
    tiny = make_individual(make_species(cells=6, founders=4)).lineage
    with transaction(path, "import", {}, create=True) as run:
        for name, lineage in (("one", ONE), ("tiny", tiny)):
            write_specimen(run, Specimen(name, "live"))
            write_lineage(run, name, lineage)
        write_specimen(run, Specimen("copy", "fixed"))
        write_lineage(run, "copy", COPY.lineage)
    return path


@pytest.fixture(scope="module")
def model(atlas):
    path = atlas.parent / "match.safetensors"
    assert main(["train", "match", str(atlas), "one", "tiny", "--out", str(path), "--steps", "200"]) == 0
    return path


def touching(points):
    corners = Delaunay(points).simplices
    return np.vstack([corners[:, [a, b]] for a in range(4) for b in range(a)])


@pytest.mark.parametrize(("method", "least"), [("dgmc", 0.9), ("dgmc-ransac", 1)])
@pytest.mark.parametrize("contacts", [False, True])
def test_a_trained_network_matches_a_warped_copy(model, method, least, contacts):
    moving = COPY.lineage.position
    graphs = (touching(moving), touching(POINTS)) if contacts else None
    matched = match_clouds(moving, POINTS, method=method, model=model, contacts=graphs)
    assert np.mean(matched.target == TRUTH) >= least
    assert np.abs(matched.transform.apply(moving) - POINTS[TRUTH]).mean() < 2


@pytest.mark.parametrize("method", METHODS)
def test_each_method_names_nuclei_through_the_command(atlas, model, method):
    weights = ["--model", str(model)] if "dgmc" in method else []
    assert main(["register", str(atlas), "copy", "--to", "one", "--method", method, *weights]) == 0
    assert np.mean(embryodb.open(atlas).lineage("copy").cells.name == COPY.true_name) > 0.9


def test_consensus_improves_on_the_embeddings_alone(model, monkeypatch):
    noisy = normalised(POINTS + np.random.default_rng(0).normal(0, 2.5, POINTS.shape))

    def belief():
        near, probability = load_network(model).candidates(noisy, normalised(POINTS), None, 0)
        return probability[near == np.arange(len(near))[:, None]].sum()

    after = belief()
    monkeypatch.setattr("embryodb.registration.published.dgmc.ROUNDS", 0)
    assert after > belief()


def test_a_graph_ignores_pose_and_scale_but_not_handedness():
    graph = graph_of(normalised(POINTS))
    turned = graph_of(normalised(5 * Rotation.random(None, 0).apply(POINTS) + 9))
    assert all(torch.allclose(a, b, atol=1e-3) for a, b in zip(graph, turned, strict=True))
    assert not torch.allclose(graph.basis, graph_of(normalised(-POINTS)).basis, atol=0.01)


def test_contacts_replace_nearest_neighbours():
    graph = graph_of(normalised(POINTS), np.array([[0, 50], [70, 0], [50, 0]]))
    linked = graph.basis.sum(dim=1) > 0
    assert sorted(graph.neighbours[0][linked[0]].tolist()) == [50, 70]
    assert linked.sum() == 4


def test_a_spline_convolution_equals_a_loop_over_edges():
    torch.manual_seed(0)
    graph, layer, values = graph_of(normalised(POINTS)), SplineConv(4), torch.randn(len(POINTS), 4)
    kernel = layer.kernel.weight.reshape(4, 27, 4)
    slow = layer.own(values[5])
    for edge, neighbour in enumerate(graph.neighbours[5]):
        for knot in range(27):
            slow = slow + graph.basis[5, knot, edge] * kernel[:, knot] @ values[neighbour]
    assert torch.allclose(layer(values, graph)[5], slow, atol=1e-5)
    assert torch.allclose(graph.basis.sum(dim=1), torch.tensor(1 / 8))


def test_training_repeats_exactly_for_a_seed(atlas, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        report = embryodb.train_match(atlas, "one", out=tmp_path / name, steps=3, seed=seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()
    assert f"trained on {len(ONE.frames)} frames" in str(report)


def test_training_refuses_bad_requests_and_replaces_nothing(atlas, model, tmp_path):
    for specimens, out, steps, message in [
        (["tiny"], tmp_path / "new", 1, "no frame"),
        (["won"], tmp_path / "new", 1, "no specimen 'won'"),
        ([], tmp_path / "new", 0, "--steps"),
        ([], model, 1, "exists"),
        ([], atlas / "new", 1, "inside the atlas"),
    ]:
        with pytest.raises(EmbryoDBError, match=message):
            embryodb.train_match(atlas, *specimens, out=out, steps=steps)
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_no_model_is_refused(model, tmp_path):
    (tmp_path / "text").write_text("id,x,y,z\n")
    (tmp_path / "cut").write_bytes(model.read_bytes()[:9000])
    (tmp_path / "folder").mkdir()
    save_file({"other": torch.zeros(3)}, tmp_path / "other")
    save_file({name: weights * np.nan for name, weights in load_file(model).items()}, tmp_path / "spoilt")
    for name in ("text", "cut", "folder", "other", "spoilt", "absent"):
        with pytest.raises(EmbryoDBError, match=f"{name} .*[Tt]rain"):
            match_clouds(POINTS, POINTS, method="dgmc", model=tmp_path / name)
