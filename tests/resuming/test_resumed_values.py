"""A resumed run has the bits, the clock and the tables of an unbroken one, or says why not."""

import os
import random
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from breaks import assert_same_run, ctrl_c_works, interrupt, kill, resume
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from toys import mlp, points, toy_task

import netsim as ns
from netsim import algorithms as a
from netsim.compression import PowerSGD, TopK

TESTS = Path(__file__).resolve().parents[1]


def noisy():
    layers = nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Dropout(0.3), nn.Linear(10, 3)
    return nn.Sequential(*layers)


def adam(params):
    return torch.optim.AdamW(params, lr=0.02)


def jittery(workers=4):
    link = ns.Link("1 Mbit/s", latency="2 ms")
    devices = [ns.Device(step_time=f"{8 + 3 * rank} ms", jitter=0.2) for rank in range(workers)]
    return ns.Cluster([ns.Node(device, link) for device in devices])


def call(algorithm, task=None, **changes):
    task = task or toy_task(model=noisy, optimizer=adam, schedule=lambda share: 1 - share, clip=1)
    return partial(
        ns.simulate, algorithm, task, jittery(), **{"steps": 16, "eval_every": 4} | changes
    )


def assert_resumes(simulate, folder, step=10):
    kill(simulate, folder, step)
    assert_same_run(resume(simulate, folder), simulate())


CRASH = [ns.Crash(node=1, at="50 ms", back="160 ms", timeout="20 ms")]


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        (a.ddp(compress=PowerSGD(1), checkpoint_every=2), {"faults": CRASH}),
        (a.diloco(every=2, compress=TopK(0.2), eager=True), {"faults": CRASH}),
        (a.diloco(every=2, outer_optimizer=adam), {"faults": [ns.faults.Cheat(2, "noise")]}),
        (a.large_batch(batches=8), {"faults": CRASH}),
        (a.gossip(), {"steps": None, "seconds": 0.3}),
        (a.local_sgd(every=2), {"accumulate": [1, 2, 1, 3]}),
        (a.nest(a.diloco(every=2), a.pipeline(microbatches=2), per=2), {}),
        (a.fsdp(), {}),
    ],
    ids=repr,
)
def test_dropout_batch_norm_adam_and_jitter_carry_on(algorithm, changes, tmp_path):
    assert_resumes(call(algorithm, **changes), tmp_path)


def test_it_can_be_broken_again_and_again(tmp_path):
    simulate = call(a.sparse_loco(every=2, fraction=0.2))
    kill(simulate, tmp_path, 4)
    interrupt(simulate, tmp_path, 8)
    assert_resumes(simulate, tmp_path, 12)


def test_a_real_kill_loses_only_the_round_that_it_struck(tmp_path):
    script = f"""
import os, signal, sys
sys.path[:0] = {[str(TESTS / "resuming"), str(TESTS), str(TESTS.parent)]}
from test_resumed_values import a, call
die = lambda point: point["step"] == 12 and os.kill(os.getpid(), signal.SIGKILL)
call(a.diloco(every=2, compress="top-k"))(folder=sys.argv[1], save_every="0 s", callback=die)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    simulate, passes = call(a.diloco(every=2, compress="top-k")), []

    def count(module, inputs):
        passes.append(isinstance(module, nn.Dropout) and module.training)

    with nn.modules.module.register_module_forward_pre_hook(count):
        unbroken = simulate()
        whole = sum(passes)
        assert_same_run(resume(simulate, tmp_path), unbroken)
    # The workers skip ten steps, each of one batched pass. The checks take two passes.
    assert sum(passes) - whole <= whole - 10 + 2


def test_ctrl_c_saves_in_the_middle_of_a_round(tmp_path, monkeypatch):
    def schedule(share):
        if share == 0.25 and os.environ.pop("PRESS", None):
            signal.raise_signal(signal.SIGINT)
        return 1.0

    simulate = call(a.merge_once(), toy_task(optimizer=adam, schedule=schedule))
    monkeypatch.setenv("PRESS", "yes")
    with ctrl_c_works(), pytest.warns(RuntimeWarning, match="Ctrl-C at step 5"):
        simulate(folder=tmp_path)
    assert_same_run(resume(simulate, tmp_path), simulate())


def test_ctrl_c_during_the_replay_gives_no_run_of_blanks(tmp_path, monkeypatch):
    def schedule(share):
        if share == 0.25 and os.environ.pop("PRESS", None):
            signal.raise_signal(signal.SIGINT)
        return 1.0

    simulate, reports = call(a.ddp(), toy_task(schedule=schedule)), []
    kill(simulate, tmp_path, 12)
    monkeypatch.setenv("PRESS", "yes")
    with ctrl_c_works(), pytest.raises(KeyboardInterrupt):
        simulate(folder=tmp_path, callback=reports.append)
    assert not reports
    assert_same_run(resume(simulate, tmp_path), simulate())


def test_a_goal_and_a_borrowed_clock_carry_on(tmp_path):
    assert_resumes(call(a.ddp(), toy_task(), steps=99, stop_at_loss=0.5), tmp_path / "goal", 8)
    big = ns.tasks.llama("1B", batch_size=1)
    timed = call(a.diloco(every=2), timed_as=big, check_memory=False)
    assert_resumes(timed, tmp_path / "timed")


class Branches(nn.Module):
    """One branch is never taken, and one seldom."""

    def __init__(self):
        super().__init__()
        self.usual, self.seldom, self.never = (nn.Linear(6, 3) for _ in range(3))

    def forward(self, x):
        return self.seldom(x) if x[0, 0] > 1.7 else self.usual(x)


class Following(nn.Linear):
    """A frozen copy follows the weights, and all the workers share it."""

    def __init__(self):
        super().__init__(6, 3)
        self.copy = nn.Parameter(self.weight.detach().clone(), requires_grad=False)

    def forward(self, x):
        self.copy.data.lerp_(self.weight.detach(), 0.1)
        return super().forward(x) + x @ self.copy.T


class Adapting(torch.optim.SGD):
    """Its rate is a plain number that follows the gradients, as Prodigy's is."""

    def step(self):
        (group,) = self.param_groups
        group["lr"] *= 1 + 0.1 * float(group["params"][0].grad.abs().mean())
        super().step()


@pytest.mark.parametrize(
    "task",
    [
        toy_task(model=Branches, optimizer=adam),
        toy_task(optimizer=lambda params: Adapting(params, lr=0.1)),
        toy_task(model=Following),
        toy_task(precision="bf16", accumulate=2),
        toy_task(loss=lambda model, batch: F.cross_entropy(model(batch[0]).double(), batch[1])),
    ],
    ids=["unused parameters", "adaptive rate", "frozen copy", "bf16", "64-bit loss"],
)
def test_odd_tasks_carry_on(task, tmp_path):
    assert_resumes(call(a.local_sgd(every=2), task), tmp_path)


class Endless(IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __iter__(self):
        while True:
            x = torch.randn(6, generator=self.generator) + 0.1 * torch.randn(6)
            yield x, x[:3].argmax()


def loader(rank, world_size):
    """An epoch has two batches of four samples, and one of two."""
    data = points(10 * world_size)
    return DataLoader(data, 4, sampler=DistributedSampler(data, world_size, rank))


def two_optimizers(named):
    matrices = [param for name, param in named if name.endswith("weight")]
    biases = [param for name, param in named if name.endswith("bias")]
    return [torch.optim.SGD(matrices, lr=0.1, momentum=0.9), adam(biases)]


def one_cycle(optimizer, steps):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, steps)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        (a.pipeline(stages=2, microbatches=2), {"train": Endless()}),
        (a.diloco(every=2), {"train": loader, "test": DataLoader(points(16), 8)}),
        (a.diloco(every=2), {"optimizer": two_optimizers, "scheduler": one_cycle}),
    ],
    ids=["stream", "loader", "scheduler"],
)
def test_streams_loaders_several_optimizers_and_schedulers_carry_on(algorithm, changes, tmp_path):
    assert_resumes(call(algorithm, toy_task(**changes)), tmp_path)


class Memory:
    def __init__(self, like):
        self.parts = {"velocity": [torch.zeros_like(like)]}


@ns.algorithm
async def undeclared(worker):
    """State in an object, in a message on its way, and in two generators."""
    memory, late, own = Memory(worker.params), None, random.Random(worker.seed("steps"))
    while worker.training:
        await worker.train(own.choice([1, 2]))
        (velocity,) = memory.parts["velocity"]
        if late is not None:
            velocity.mul_(0.5).add_(await late - worker.params)
        late = worker.all_reduce(worker.params + 1e-3 * torch.randn_like(velocity))
        worker.params += 0.5 * velocity
        worker.record(norm=velocity.norm())


def test_an_algorithm_need_not_declare_its_state(tmp_path):
    assert_resumes(call(undeclared(), toy_task()), tmp_path)


@ns.algorithm
async def reading(worker, *, after=0):
    level = 1.0
    while worker.training:
        await worker.train(2)
        if worker.steps > after:
            level = 0.9 * level + 0.1 * worker.loss.item()
        worker.params[:] = await worker.all_reduce(worker.params) * (1 + level / 100)


class Remembering:
    def __init__(self):
        self.last = 0

    def encode(self, tensor):
        self.last = tensor.mean() + self.last / 2
        return tensor + self.last

    def decode(self, payload, shape, dtype):
        return payload


class OwnNoise(Dataset):
    def __init__(self):
        self.data, self.generator = points(64), random.Random(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + self.generator.random(), y


UNREPEATED = OwnNoise()


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + (self.calls > 1000))


def annealed():
    weight = [1.0]

    def loss(model, batch):
        weight[0] *= 0.99
        return weight[0] * F.cross_entropy(model(batch[0]), batch[1])

    return loss


@pytest.mark.parametrize(
    ("algorithm", "changes", "words"),
    [
        (reading(after=10), {}, "needs a tensor's values \\(for item\\)"),
        (a.ddp(compress=Remembering()), {}, "a compressor with state"),
        (a.ddp(), {"train": OwnNoise()}, "train data differ each time"),
        (a.ddp(), {"train": lambda: UNREPEATED}, "train data differ each time"),
        (a.pipeline(stages=2, microbatches=2), {"train": loader}, "batches differ in shape"),
        (a.ddp(), {"test": OwnNoise()}, "test data differ each time"),
        (a.ddp(), {"model": lambda: Counting(6, 3)}, "changes the model's calls"),
        (a.ddp(), {"loss": annealed()}, "another loss each time"),
    ],
)
@pytest.mark.filterwarnings("ignore:train or its collate_fn")
def test_state_that_no_replay_restores_is_refused_before_any_work(
    algorithm, changes, words, tmp_path
):
    reports = []
    with pytest.raises(ValueError, match=f"can't be resumed.*{words}"):
        call(algorithm, toy_task(**changes))(folder=tmp_path, callback=reports.append)
    assert not reports
    call(a.ddp(), toy_task(), steps=1)(folder=tmp_path)  # and the folder is nobody's yet


def test_a_value_read_after_the_rehearsal_makes_the_run_begin_again(tmp_path, monkeypatch):
    monkeypatch.setattr("netsim.resuming.refusals.REHEARSED_STEPS", 2)
    simulate = call(reading(after=4), toy_task())
    kill(simulate, tmp_path, 12)
    with pytest.warns(RuntimeWarning, match="can't carry on from step 10.*begins again"):
        assert_same_run(simulate(folder=tmp_path), simulate())


def test_a_task_that_counts_its_calls_is_the_same_task_with_a_warning(tmp_path):
    calls = []

    def loss(model, batch):
        calls.append(None)
        return F.cross_entropy(model(batch[0]), batch[1])

    simulate = call(a.ddp(), toy_task(model=mlp, loss=loss))
    interrupt(simulate, tmp_path, 8)
    with pytest.warns(RuntimeWarning, match="changed a global or a closure"):
        assert_same_run(simulate(folder=tmp_path), simulate())
