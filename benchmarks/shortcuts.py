"""Whole trainings and whole data centres on shapes, each against a small part of itself."""

import resource
import subprocess
import sys
import time
from functools import partial

import netsim as ns
from benchmarks.network_speed import Result
from benchmarks.split import compared
from netsim.algorithms import ddp, diloco, fsdp, nest, pipeline
from netsim.units import format_time

SERVER = ns.Node("H100", "infiniband-ndr", gpus=8, nics=8, interconnect="nvlink-4")


def long_ddp() -> Result:
    cluster = ns.Cluster(16 * [ns.Node("A100", "infiniband-hdr")])
    run = partial(ns.simulate, ddp(), ns.tasks.llama("1B"), cluster)
    return compared(partial(run, steps=300_000), partial(run, steps=200))


def data_centre() -> Result:
    return compared(partial(_llama_405b, 16_384, steps=1), partial(_llama_405b, 1024, steps=1))


def data_centre_against_torch() -> Result:
    """The first run of a process, with nothing remembered."""
    start = time.perf_counter()
    _llama_405b(16_384, steps=1)
    ours = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    theirs = time.perf_counter() - start
    return Result(ours / theirs, peak, f"{format_time(ours)} against {format_time(theirs)}")


def whole_405b() -> Result:
    run = partial(_llama_405b, 16_384)
    return compared(partial(run, tokens="15T"), partial(run, steps=1))


def fourteen_sites() -> Result:
    site = SERVER.replace(link=ns.Link("2 Gbit/s", latency="25 ms"), nics=1)
    scheme = nest(diloco(every=100, compress="int8"), fsdp())
    task = ns.tasks.llama("8B", batch_size=1, accumulate=4)
    run = partial(ns.simulate, scheme, task, ns.Cluster(14 * [site]))
    return compared(partial(run, tokens="1T"), partial(run, steps=100))


def _llama_405b(gpus: int, **budget: int | str) -> ns.Run:
    """In 16 stages of 8 slices, as Meta split it (arXiv 2407.21783)."""
    scheme = pipeline(microbatches=16, schedule="1f1b", stages=16, tensor=8)
    task, cluster = ns.tasks.llama("405B", batch_size=16), ns.Cluster(gpus // 8 * [SERVER])
    return ns.simulate(scheme, task, cluster, check_memory=False, **budget)
