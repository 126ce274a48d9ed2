"""What it costs to simulate a split model, each beside its yardstick in the same process."""

import resource
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.data import Subset

import netsim as ns
from benchmarks.network_speed import Result
from netsim.algorithms import pipeline
from netsim.units import format_time

STEPS, MICROBATCHES, REPEATS = 40, 4, 3


def pipeline_against_plain_torch() -> Result:
    """A real GPT in four stages, against one model that takes the same micro-batches."""
    task = ns.tasks.char_gpt(layers=4, batch_size=16)
    task = task.replace(test=Subset(task.test, range(task.batch_size)))
    cluster = ns.Cluster(4 * [ns.Node("A100", "infiniband-hdr")])
    algorithm = pipeline(microbatches=MICROBATCHES)
    ours = partial(ns.simulate, algorithm, task, cluster, steps=STEPS, eval_every=STEPS)
    return compared(partial(ours, device="cpu"), partial(_plain_training, task))


def three_kinds_on_512_gpus() -> Result:
    """One step of Llama 70B in 8 stages of 8 slices: 8 replicas on 512 GPUs, against one on 64."""
    task = ns.tasks.llama("70B", batch_size=16)
    node = ns.Node("H100", "infiniband-ndr", gpus=8, nics=8, interconnect="nvlink-4")
    algorithm = pipeline(microbatches=16, schedule="1f1b", stages=8, tensor=8)
    large, small = (
        partial(ns.simulate, algorithm, task, ns.Cluster(nodes * [node]), steps=1)
        for nodes in (64, 8)
    )
    return compared(large, small)


def _plain_training(task: ns.Task) -> None:
    model = task.model()
    optimizer = task.optimizer(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        for indices in torch.randint(len(task.train), (task.batch_size,)).chunk(MICROBATCHES):
            (task.loss(model, task.train[indices]) / MICROBATCHES).backward()
        optimizer.step()


def compared(ours: Callable[[], object], yardstick: Callable[[], object]) -> Result:
    """The best of a few turns each."""
    turns = [(_seconds(ours), _seconds(yardstick)) for _ in range(REPEATS)]
    first, second = map(min, zip(*turns, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Result(first / second, peak, f"{format_time(first)} against {format_time(second)}")


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
