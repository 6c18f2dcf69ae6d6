"""From sources to states, without an atlas."""

import numpy as np
import pytest

from embryodb.core.indexing import build_lineage
from embryodb.expression.design import expected_drops
from embryodb.expression.evidence import Curated, Placement, observe, place_movie
from embryodb.expression.hmm import Tree
from embryodb.expression.replicates import agreements, consensus
from embryodb.expression.states import fit_gene, fixed_states, learned_states
from embryodb.spec.tables.expression import EVIDENCE
from testbed import expression_cases as cases

MOVIE = cases.binary_tree(24, 5, 4)


def infer(lineage, sources, curated=None):
    tree, curated = Tree.of(lineage), curated or Curated()
    fit = fit_gene(lineage, tree, sources, curated)
    return fit, learned_states(tree, fit, curated)


def exact_stain(lineage, on, rows, probability=1.0):
    return observe(
        "s", "stain", on[rows] * 1.0, Placement(np.arange(len(rows)), rows, np.full(len(rows), probability))
    )


@pytest.mark.parametrize("live", [False, True])
def test_the_frame_rate_does_not_change_the_answer(live):
    found = []
    for pace in (1, 4):
        movie = cases.binary_tree(8, 4, 10 * pace, minutes=1 / pace)
        on = (movie.cell % 30 < 9) & (movie.time >= 17)
        stains = [exact_stain(movie, on, np.flatnonzero(movie.time == time)) for time in (12, 35)]
        sources = [observe("r", "reporter", 0.2 + 0.6 * on, None)] if live else stains
        found.append(infer(movie, sources)[1].probability[movie.time % 1 == 0])
    assert np.abs(found[0] - found[1]).mean() < 0.01
    assert np.mean((found[0] > 0.5) == (found[1] > 0.5)) > 0.99


def test_em_recovers_the_rate_and_the_share_of_wrong_matches():
    movie, random = cases.binary_tree(200, 4, 5), np.random.default_rng(0)
    on = cases.switch_on(movie, np.flatnonzero(random.random(len(movie)) < 0.02))
    stains = [cases.stain(movie, on, frame, random, wrong=0.2) for frame in (4, 9, 14, 19, 19)]
    model = infer(movie, [cases.as_source(movie, *stain, probability=1) for stain in stains])[0].model
    assert np.median(model.rates[:, 0]) == pytest.approx(0.02, rel=0.3)
    assert model.rates[:, 1].max() < 0.01
    assert model.trust == pytest.approx(0.8, abs=0.04)


def test_an_unmatched_cell_is_not_off_and_a_doubtful_match_counts_for_less():
    on = MOVIE.cells.root[MOVIE.cell] < len(MOVIE.cells) // 3
    rows = MOVIE.rows_at(19)
    lone, founder = rows[0], MOVIE.cells.root[MOVIE.cell] == MOVIE.cells.root[-1]
    states = infer(MOVIE, [exact_stain(MOVIE, on, rows[(rows != lone) & ~founder[rows]])])[1]
    assert states.probability[lone] > 0.9
    assert EVIDENCE[states.evidence[lone]] == "inferred"
    assert states.probability[founder] == pytest.approx(0.3, abs=0.06)
    assert {EVIDENCE[code] for code in states.evidence[founder]} == {"prior"}
    sure, doubtful = (exact_stain(MOVIE, on, rows, chance).log_ratio(0.95) for chance in (0.95, 0.3))
    assert (np.abs(doubtful) < np.abs(sure) / 2).all()


def test_far_from_evidence_the_probability_returns_to_the_prior():
    on = MOVIE.cells.root[MOVIE.cell] < len(MOVIE.cells) // 4
    states = infer(MOVIE, [exact_stain(MOVIE, on, MOVIE.rows_at(1))])[1]
    assert np.array_equal(states.probability[MOVIE.frame == 3] > 0.5, on[MOVIE.frame == 3])
    assert states.probability[MOVIE.frame == 19] == pytest.approx(0.25, abs=0.02)
    assert {EVIDENCE[code] for code in states.evidence[MOVIE.frame == 19]} == {"prior"}


def test_curated_states_hold_and_teach_the_model():
    random = np.random.default_rng(0)
    on = cases.switch_on(MOVIE, cases.wave(MOVIE, 0, 6, 0.4, random))
    source = cases.as_source(MOVIE, *cases.stain(MOVIE, on, 3, random, wrong=0.5), probability=1)
    rows = MOVIE.rows_at(3)
    fit, states = infer(MOVIE, [source], Curated(rows, on[rows] * 1))
    assert states.probability[rows] == pytest.approx(on[rows] * 1, abs=1e-9)
    assert fit.model.trust < infer(MOVIE, [source])[0].model.trust - 0.05


def test_fixed_parameters_are_the_published_ones():
    chain = build_lineage(frame=range(5), parent=range(-1, 4), position=np.zeros((5, 3)))
    tree = Tree.of(chain)
    for dip, expected in (
        (0.06, [1] * 5),
        (0.058, [1, 1, 0, 1, 1]),
    ):  # on wins if dip / (1 - dip) > (0.2 / 0.8) ** 2
        sources = [observe("r", "reporter", np.array([0.9, 0.9, dip, 0.9, 0.9]), None)]
        assert (
            fixed_states(tree, sources, fit_gene(chain, tree, sources, Curated()), Curated()).state.tolist()
            == expected
        )


def test_a_movie_covers_its_match_from_birth_to_division_but_not_past_its_own_end():
    def movie(cycle, frames):
        parent = [*range(-1, cycle - 1), cycle - 1, *range(cycle, frames - 1), cycle - 1]
        frame = [*range(frames), cycle]
        return build_lineage(frame=frame, parent=parent, position=np.zeros((len(frame), 3)))

    target, short = movie(5, 10), movie(3, 7)
    placed = place_movie(target, short, short.times, np.arange(2), np.arange(2), np.ones(2))
    assert target.frame[placed.target].tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert short.frame[placed.source].tolist() == [0, 1, 2, 2, 2, 5, 6]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("a", ["unconfirmed"]),
        ("aa", ["confirmed"] * 2),
        ("00", ["confirmed"] * 2),
        ("11", ["confirmed"] * 2),
        ("ab", ["no consensus"] * 2),
        ("01", ["no consensus"] * 2),
        ("aba", ["confirmed", "outlier", "confirmed"]),
        ("aa0", ["confirmed", "confirmed", "outlier"]),
        ("aabb", ["no consensus"] * 4),
        ("ab0", ["no consensus"] * 3),
        ("aa-", ["confirmed", "confirmed", "unconfirmed"]),
    ],
)
def test_consensus(patterns, expected):
    cell = np.arange(100)
    calls = {"a": cell < 30, "b": cell > 70, "0": cell < 0, "1": cell >= 0, "-": cell * np.nan}
    assert consensus(agreements(np.array([calls[pattern] for pattern in patterns], float))) == expected


def test_the_best_time_to_stain_is_where_the_gene_came_on():
    on = cases.switch_on(MOVIE, cases.wave(MOVIE, 7, 12, 0.7, np.random.default_rng(0)))
    sources = [exact_stain(MOVIE, on, MOVIE.rows_at(frame)) for frame in (0, 6, 13, 19)]
    frames, drops = expected_drops(Tree.of(MOVIE), infer(MOVIE, sources)[0])
    assert 7 <= frames[drops.argmax()] <= 12
    assert drops[0] < drops.max() / 5
