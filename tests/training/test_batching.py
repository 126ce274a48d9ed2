"""Workers that go through the model together get what each would get from plain torch."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from toys import flat, fresh_model, mlp, star, toy_task

import netsim as ns
from netsim.algorithms import ddp, gossip, local_sgd
from netsim.training.learner import TorchLearner
from netsim.training.passes import Passes
from netsim.training.randomness import keyed_seed
from netsim.training.replica import Replica

CPU = torch.device("cpu")


class Between(nn.Module):
    """`rule` acts on [samples, 2, 3, 4] between two linear layers."""

    def __init__(self, rule):
        super().__init__()
        self.first, self.rule, self.last = nn.Linear(6, 24), rule, nn.Linear(24, 3)

    def forward(self, x):
        return self.last(self.rule(self.first(x).view(-1, 2, 3, 4)).flatten(1))


def attention(**options):
    return lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), **options)


def grouped(p):
    return lambda x: F.scaled_dot_product_attention(
        x, x[:, :1], x[:, 1:], dropout_p=p, enable_gqa=True, scale=0.3
    )


def masked(p):
    """Some rows are masked altogether."""
    return lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :1, :, :3] > 0, p)


class Padded(nn.Embedding):
    def forward(self, x):
        return x * super().forward(x.argmax(-1))


def encoder():
    return nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))


RULES = {
    "dropout": lambda: nn.Dropout(0.3),
    "dropout in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3, inplace=True)),
    "dropout, transposed": lambda: lambda x: F.dropout(x.permute(0, 3, 1, 2), 0.3),
    "dropout of a constant": lambda: lambda x: x * F.dropout(torch.ones(4), 0.3),
    "channel dropout": lambda: nn.Dropout2d(0.3),
    "stochastic depth": lambda: lambda x: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.6),
    "noise": lambda: lambda x: x + torch.randn_like(x) * torch.rand_like(x),
    "attention": lambda: attention(is_causal=True),
    "attention with a bias": lambda: attention(attn_mask=torch.eye(3)),
    "attention with dropout": lambda: attention(is_causal=True, dropout_p=0.3),
    "grouped queries": lambda: grouped(0.0),
    "grouped queries with dropout": lambda: grouped(0.3),
    "masked": lambda: masked(0.0),
    "masked with dropout": lambda: masked(0.3),
    "encoder": encoder,
    "padding": lambda: Padded.from_pretrained(torch.ones(4, 4), freeze=False, padding_idx=1),
    "layer norm": lambda: nn.Sequential(nn.LayerNorm(4, bias=False), nn.LayerNorm((3, 4))),
    "batch norm": lambda: nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)),
    "a constant that changes": lambda: lambda x: x * torch.tensor([1.0]).add_(1),
    "complex": lambda: lambda x: torch.view_as_complex(x.view(-1, 12, 2)).conj().sin().real.tile(2),
}


def replicas(task, ranks):
    return [Replica(rank, task.workload.layout) for rank in ranks]


@pytest.mark.parametrize("name", RULES)
def test_each_worker_gets_the_pass_of_plain_torch(name):
    task = toy_task(model=lambda: Between(RULES[name]()), static=True)
    learner, workers = TorchLearner(task, 3, 0, CPU), replicas(task, range(3))
    assert learner.chunk >= 3
    untaped, twins = TorchLearner(task.replace(static=False), 3, 0, CPU), replicas(task, range(3))
    models = [fresh_model(task) for _ in workers]
    for step in range(3):
        learner.gradients(workers)
        untaped.gradients(twins)
        for worker, twin, model in zip(workers, twins, models, strict=True):
            assert torch.equal(worker.grads, twin.grads)
            x, y = learner.shards(3).batch(worker.rank, step)
            torch.manual_seed(keyed_seed(0, "pass", worker.rank, step))
            loss = F.cross_entropy(model(x), y)
            grads = torch.autograd.grad(loss, list(model.parameters()))
            torch.testing.assert_close(worker.loss, loss)
            torch.testing.assert_close(worker.grads, nn.utils.parameters_to_vector(grads))
            torch.testing.assert_close(worker.buffers, dict(model.named_buffers()))
            with torch.no_grad():
                twin.params.copy_(worker.params.sub_(0.1 * worker.grads))
                nn.utils.vector_to_parameters(worker.params.clone(), model.parameters())


@pytest.mark.parametrize("name", ["encoder", "batch norm"])
def test_a_workers_bits_do_not_depend_on_who_else_is_in_the_batch(name):
    task = toy_task(model=lambda: Between(RULES[name]()), static=True)
    learner, everyone = TorchLearner(task, 11, 0, CPU), replicas(task, range(11))
    learner.gradients(everyone)
    for ranks in [4], [2, 9], range(3, 8):
        some = replicas(task, ranks)
        learner.gradients(some)
        assert all(torch.equal(each.grads, everyone[each.rank].grads) for each in some)


def test_the_network_does_not_change_a_model_with_dropout():
    task = toy_task(model=lambda: nn.Sequential(nn.Dropout(0.3), mlp()))
    clusters = star(4), star(4, step_time=["3 ms", "10 ms", "47 ms", "9 ms"])
    first, second = (ns.simulate(gossip(), task, each, steps=12).model for each in clusters)
    assert torch.equal(flat(first), flat(second))


def test_targets_that_are_ignored_do_not_count_in_the_mean():
    x, y = toy_task(8).train.tensors
    y = y.where(torch.arange(8) > 2, -100)  # two of the first worker's, and one of the second's
    task = toy_task(train=TensorDataset(x, y))
    workers = replicas(task, range(2))
    TorchLearner(task, 2, 0, CPU).gradients(workers)
    for rank, worker in enumerate(workers):
        expected = F.cross_entropy(fresh_model(task)(x[rank::2]), y[rank::2])
        torch.testing.assert_close(worker.loss, expected)


def test_an_id_beyond_its_table_does_not_read_the_next_workers():
    ids = torch.arange(200) % 3
    task = toy_task(model=lambda: nn.Embedding(3, 3), train=TensorDataset(ids, ids.clone()))
    learner = TorchLearner(task, 2, 0, CPU)
    ids[::2] = 3  # the first worker's
    with pytest.raises(RuntimeError, match="out of bounds"):
        learner.gradients(replicas(task, range(2)))


SETTINGS = {"scale": 1.0}


class Scaled(nn.Linear):
    """It reads a global through a method."""

    def forward(self, x):
        return self.scale() * super().forward(x)

    def scale(self):
        return SETTINGS["scale"]

    def describe(self):
        print("no pass calls this")


def scaled_by(scale):
    return toy_task(loss=lambda model, batch: scale() * F.cross_entropy(model(batch[0]), batch[1]))


def losses(task, between=lambda: None):
    """On the same weights and batch, relative to the first; and the passes that ran in Python."""
    learner, found = TorchLearner(task, 2, 0, CPU), []
    with mock.patch.object(Passes, "held_loss", autospec=True, side_effect=Passes.held_loss) as ran:
        for _ in range(3):
            workers = replicas(task, range(2))
            learner.gradients(workers)
            found.append(workers[0].loss.item())
            between()
    return [each / found[0] for each in found], ran.call_count


def test_a_users_model_is_recorded_once_and_again_when_a_global_changes(monkeypatch):
    task = toy_task(model=lambda: Scaled(6, 3), loss=lambda model, batch: model(batch[0]).sum())
    assert losses(task) == ([1, 1, 1], 1)
    assert losses(task.replace(static=False)) == ([1, 1, 1], 3)
    assert losses(task, lambda: monkeypatch.setitem(SETTINGS, "scale", 2.0)) == ([1, 2, 2], 2)


@pytest.mark.parametrize("way", ["list", "attribute", "tensor", "array", "environment"])
def test_a_change_from_outside_reaches_the_next_pass(way, monkeypatch):
    listed, options, tensor, array = [1], SimpleNamespace(scale=1), torch.ones(1), np.ones(1)
    scale, change = {
        "list": (lambda: listed[-1], lambda: listed.append(2)),
        "attribute": (lambda: options.scale, lambda: setattr(options, "scale", 2)),
        "tensor": (lambda: tensor.item(), lambda: tensor.fill_(2)),
        "array": (lambda: float(array[0]), lambda: array.fill(2)),
        "environment": (
            lambda: int(os.getenv("SCALE", 1)),
            lambda: monkeypatch.setenv("SCALE", "2"),
        ),
    }[way]
    assert losses(scaled_by(scale), change)[0] == [1, 2, 2]


@pytest.mark.parametrize("way", ["closure", "iterator", "hook"])
def test_a_pass_that_changes_something_runs_every_time(way):
    calls, powers = 0, (2**n for n in range(99))

    def doubling():
        nonlocal calls
        calls += 1
        return 2**calls

    def hooked():
        model = mlp()
        model.register_forward_hook(lambda module, inputs, output: doubling() * output)
        return model

    tasks = {
        "closure": scaled_by(doubling),
        "iterator": scaled_by(lambda: next(powers)),
        "hook": toy_task(model=hooked, loss=lambda model, batch: model(batch[0]).sum()),
    }
    assert losses(tasks[way]) == ([1, 2, 4], 3)


def test_static_must_be_a_truth_value():
    with pytest.raises(TypeError, match="static must be True, False or None"):
        toy_task(static="yes")


def large_task(**changes):
    """Its flat vector has 1.2 MB, so it is copied on write and taken in blocks."""
    layers = lambda: nn.Sequential(nn.Linear(6, 30_000), nn.Tanh(), nn.Linear(30_000, 3))  # noqa: E731
    return toy_task(8, model=layers, optimizer=lambda p: torch.optim.SGD(p, 1e-4), **changes)


@pytest.mark.parametrize("algorithm", [ddp(bucket="300 kB"), local_sgd(every=1)], ids=str)
def test_a_large_model_trains_as_in_plain_torch(algorithm, monkeypatch):
    monkeypatch.setattr("netsim.training.passes.Passes.capacity", lambda self: 1)
    task = large_task()
    run = ns.simulate(algorithm, task, star(2), steps=2, eval_every=2)
    model, (x, y) = fresh_model(task), task.train.tensors
    for _ in range(2):
        losses = [F.cross_entropy(model(x[rank::2]), y[rank::2]) for rank in range(2)]
        grads = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
        first, second = map(nn.utils.parameters_to_vector, grads)
        nn.utils.vector_to_parameters(flat(model) - 1e-4 * (first + second) / 2, model.parameters())
    torch.testing.assert_close(flat(run.model), flat(model), atol=1e-7, rtol=0)
    apart = 1e-4 * (first - second).norm().item() / 2 if "local" in str(algorithm) else 0
    assert run.drift["drift"].tolist() == pytest.approx([apart], rel=1e-3)


def test_large_tensors_that_an_algorithm_holds_never_change(monkeypatch):
    monkeypatch.setattr("netsim.training.passes.Passes.capacity", lambda self: 1)
    checked = []

    @ns.algorithm
    async def holding(worker):
        piece = (await worker.gradient())[:9]
        before = piece.clone()
        sent = torch.full_like(worker.params, worker.rank)
        total = worker.all_reduce(sent, op="sum")
        sent += 5
        total = (await total).add_(worker.rank)
        worker.params.mul_(0.5)
        await worker.gradient()
        checked.append(torch.equal(piece, before) and bool((total == 1 + worker.rank).all()))

    ns.simulate(holding(), large_task(), star(2), steps=2)
    assert checked == [True, True]
