"""Small cells run side by side, and each has the result that it has alone."""

import random
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from breaks import Killed, assert_same_run, ctrl_c_works
from torch import nn
from toys import mlp, points, star, toy_task

import netsim as ns
from netsim.algorithms import ddp, diloco
from netsim.training.batched import BatchedPasses


@pytest.fixture
def sizes(monkeypatch):
    """The workers in each batched pass."""
    seen, run = [], BatchedPasses._run

    def counted(self, request):
        seen.append(len(request.flats))
        return run(self, request)

    monkeypatch.setattr(BatchedPasses, "_run", counted)
    return seen


def sweep(algorithm, task, **axes):
    return ns.sweep(algorithm, task, star(2), steps=6, eval_every=3, progress=False, **axes)


def alone(algorithm, task, seed):
    return ns.simulate(algorithm, task, star(2), steps=6, eval_every=3, seed=seed)


def noisy(lr):
    layers = lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2), mlp())  # noqa: E731
    return toy_task(model=layers, optimizer=lambda params: torch.optim.Adam(params, lr))


@pytest.mark.parametrize("algorithm", [ddp(), diloco(every=2)], ids=str)
def test_cells_share_their_passes_and_keep_their_bits(algorithm, sizes):
    table = sweep(algorithm, noisy, lr=[0.01, 0.03], seed=range(2))
    assert sizes.count(4 * 2) >= 5  # all steps but the first
    for row in table.itertuples():
        assert_same_run(row.run, alone(algorithm, noisy(row.lr), row.seed))


@ns.algorithm
async def shaken(worker):
    while worker.training:
        await worker.train()
        worker.params.add_(0.01 * (torch.rand(()) + random.random() + np.random.randn()))


def frozen():
    """What does not train differs with the seed."""
    return nn.Sequential(nn.Linear(6, 6).requires_grad_(False), mlp())


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * min(self.calls, 9)


@pytest.mark.parametrize(
    ("algorithm", "model"), [(shaken(), mlp), (ddp(), frozen), (ddp(), lambda: Counting(6, 3))]
)
def test_cells_share_neither_random_generators_nor_what_is_their_models_own(algorithm, model):
    task, before = toy_task(model=model), torch.get_rng_state()
    with torch.no_grad():
        table = sweep(algorithm, task, seed=range(3))
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), before)
    for row in table.itertuples():
        assert_same_run(row.run, alone(algorithm, task, row.seed))


def test_a_cell_that_fails_or_diverges_leaves_the_others_alone():
    bad = points(280)
    bad.tensors[1][20:] = torch.where(torch.arange(260) % 14 == 0, 7, bad.tensors[1][20:])
    tasks = {"bad": toy_task(train=bad), "wild": toy_task().replace(lr=3e38), "good": toy_task()}
    with pytest.warns(UserWarning, match="1 of 3 cells failed"):
        table = sweep(ddp(), tasks)
    assert table["status"].tolist() == ["failed", "diverged", "finished"]
    assert "rank 0 raised IndexError" in table["error"][0]
    assert_same_run(table["run"][2], alone(ddp(), tasks["good"], 0))


@pytest.mark.parametrize("way", ["Ctrl-C", "kill"])
def test_cells_that_are_broken_off_together_carry_on(way, tmp_path, monkeypatch, sizes):
    task, run = toy_task(), BatchedPasses._run

    def breaking(self, request):
        if sizes.count(6) == 4:
            if way == "kill":
                raise Killed
            signal.raise_signal(signal.SIGINT)
        return run(self, request)

    broken = pytest.raises(Killed) if way == "kill" else pytest.warns(match="3 cells to go")
    with monkeypatch.context() as patch, ctrl_c_works(), broken:
        patch.setattr(BatchedPasses, "_run", breaking)
        sweep(ddp(), task, seed=range(3), folder=tmp_path, save_every=0)
    sizes.clear()
    table = sweep(ddp(), task, seed=range(3), folder=tmp_path, save_every=0)
    assert sizes.count(6) < 4  # it did not begin again
    for row in table.itertuples():
        assert_same_run(row.run, alone(ddp(), task, row.seed))


def test_the_first_trials_of_a_search_run_together(sizes):
    def task(lr):
        return toy_task(loss=lambda m, b: F.cross_entropy(m(b[0]), b[1])).replace(lr=lr)

    search = {"lr": (0.01, 30.0)}
    table = ns.tune(ddp(), task, star(2), steps=6, search=search, trials=3, progress=False)
    assert sizes.count(3 * 2) >= 5
    assert table["best"].tolist() == (table["final_loss"] == table["final_loss"].min()).tolist()


def penalized_by(state):
    def loss(model, batch):
        scores = model(batch[0])
        penalty = state["weight"] * scores.square().mean() if model.training else 0
        return F.cross_entropy(scores, batch[1]) + penalty

    return loss


def test_cells_whose_own_state_parts_later_keep_their_own_loss():
    def annealed(top):
        state = {"weight": 0.0}

        def schedule(share):
            state["weight"] = top * max(0.0, share - 0.4)
            return 1.0

        return toy_task(loss=penalized_by(state), schedule=schedule)

    for row in sweep(diloco(every=2), annealed, top=[0.0, 9.0]).itertuples():
        assert_same_run(row.run, alone(diloco(every=2), annealed(row.top), 0))


def test_cells_that_set_one_global_do_not_see_each_others():
    state = {"weight": 0.0}
    task = toy_task(loss=penalized_by(state))

    @ns.algorithm
    async def sets_it(worker, *, weight=0.0):
        state["weight"] = weight
        await worker.train(6)

    for row in sweep(sets_it(), task, weight=[0.0, 1.0, 2.0]).itertuples():
        assert_same_run(row.run, alone(sets_it(weight=row.weight), task, 0))
