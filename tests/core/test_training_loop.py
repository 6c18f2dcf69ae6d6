from itertools import islice

import pytest

from embryodb.core import training
from embryodb.core.training import AdamW, Checkpoint, Schedule, train, training_steps

torch = pytest.importorskip("torch")


def test_the_rate_warms_up_stays_and_decays():
    rates = map(Schedule(200, 2.0, decay=0.5).rate_at, (15, 30, 101, 151, 200))
    assert list(rates) == pytest.approx([1, 2, 2, 1, 0.02])


def test_adam_finds_a_minimum():
    x = torch.zeros(2, requires_grad=True)
    losses = train(lambda _: (x - torch.tensor([1, -2])).square().sum(), AdamW([x], 1), Schedule(200, 0.1))
    assert len(losses) == 200 and x.tolist() == pytest.approx([1, -2], abs=0.01)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 4)

    def run(name, most=None):
        x = torch.zeros(1, requires_grad=True)

        class Plain:
            def step(self, rate, number):
                x.data -= rate * x.grad
                x.grad = None

        saved = Checkpoint(tmp_path / name, {"x": x.detach()})
        steps = training_steps(lambda at: (x - at).square().sum(), Plain(), Schedule(10, 1), checkpoint=saved)
        return [step for step, _ in islice(steps, most)], x.item()

    run("broken", 6)
    assert run("broken") == ([5, 6, 7, 8, 9, 10], run("whole")[1])
