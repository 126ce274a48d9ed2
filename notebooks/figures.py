"""The exercises that ask for numbers. netsim measures each, so no solution stands here."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

import netsim as ns
from netsim import algorithms

EXACT = 1e-9


class Figure(NamedTuple):
    """What was measured, and the share by which an answer may miss it."""

    value: float
    hint: str
    unit: str = ""
    within: float = 0.03


FIGURES: dict[str, Callable[[], list[Figure]]] = {}


def exercise(name: str) -> Callable[[Callable[[], list[Figure]]], None]:
    return lambda measure: FIGURES.update({name: cache(measure)})


def ideal(count: int, link: ns.Link | str = "infiniband-ndr", step: str = "1 s") -> ns.Cluster:
    return ns.Cluster(count * [ns.Node(ns.Device(step_time=step), link)], transport="ideal")


def uneven(*step_times: int) -> ns.Cluster:
    return ns.Cluster([ideal(1, step=f"{time} s").nodes[0] for time in step_times])


def training_state(run: ns.Run) -> float:
    """The bytes on the first GPU, without activations."""
    return run.workers[["memory_weights", "memory_gradients", "memory_optimizer"]].iloc[0].sum()


@exercise("1.1")
def _() -> list[Figure]:
    def with_homes(count: int) -> Figure:
        server, home = ns.Node("T4", ns.Link("1 Gbit/s")), ns.Node("T4", ns.Link("50 Mbit/s"))
        cluster = ns.Cluster([server] + count * [home], transport="ideal")
        seconds = ns.transfer_time(cluster, [(0, to + 1, "500 MB") for to in range(count)])
        return Figure(seconds, f"With {count} homes, which link is full? A byte has 8 bits.", "s")

    return [with_homes(10), with_homes(100)]


@exercise("1.2")
def _() -> list[Figure]:
    def rate(count: int) -> float:
        link = ns.Link("10 Gbit/s", latency="25 ms", window="4 MB", streams=count)
        return 8e15 / ns.transfer_time(ideal(2, link), [(0, 1, 1e15)])

    fewest = next(count for count in range(1, 100) if rate(count) > 0.999 * 10e9)
    return [Figure(fewest, "A round trip is there and back. Round up.", "streams", EXACT)]


@exercise("2.2")
def _() -> list[Figure]:
    cluster = ideal(8, ns.Link("1 Gbit/s"), step="2 s")
    run = ns.simulate(algorithms.local_sgd(every=1), ns.tasks.llama("1B"), cluster, steps=2)
    return [Figure(run.least_bandwidth(0.8) / 1e9, "How long may the all-reduce take?", "Gbit/s")]


@exercise("4.1")
def _() -> list[Figure]:
    cluster, llama = ideal(8, ns.Link("20 Mbit/s"), step="10 s"), ns.tasks.llama("1B")
    fewest = ns.simulate(algorithms.local_sgd(), llama, cluster, steps=25).shortest_interval(0.9)
    return [Figure(fewest, "At 90%, how many all-reduces long is a round's compute?", "steps")]


@exercise("4.2")
def _() -> list[Figure]:
    def sent(compress: Any) -> float:
        algorithm = algorithms.local_sgd(every=1, compress=compress)
        return ns.simulate(algorithm, ns.tasks.transformer(layers=1), ideal(16), steps=1).bytes_sent

    even = sent(None) / sent(ns.compression.TopK(1.0))
    hint = "Count one worker's bytes for each number of the tensor. Write 50% as 0.5."
    return [Figure(even, hint, "%", within=0.05)]


@exercise("5.1")
def _() -> list[Figure]:
    tiny = ns.tasks.transformer(layers=1, width=64, vocab=64)
    run = ns.simulate(algorithms.parameter_server(), tiny, uneven(1, 1, 2, 2, 10), steps=100)
    staleness = run.records["staleness"]
    slowest = staleness[run.records["sender"] == 4].median()
    return [
        Figure(slowest, "What do the others deliver during the slowest's step?", "updates", 0.06),
        Figure(staleness.mean(), "Fast workers send more of all the gradients.", "updates", 0.06),
    ]


@exercise("6.1")
def _() -> list[Figure]:
    run = ns.simulate(algorithms.ddp(), ns.tasks.llama("70B"), ideal(1), steps=1)
    gpus = math.ceil(training_state(run) / 24e9)
    return [Figure(gpus, "Count Adam's state too, and round up.", "GPUs", EXACT)]


@exercise("6.2")
def _() -> list[Figure]:
    def enough(count: int) -> bool:
        task = ns.tasks.transformer(layers=4, width=1024, context=64, vocab=2, batch_size=count)
        algorithm = algorithms.pipeline(microbatches=count)
        return ns.simulate(algorithm, task, ideal(4, step="100 s"), steps=1).utilization > 0.8985

    fewest = bisect_left(range(64), True, lo=1, key=enough)
    return [Figure(fewest, "The bubble is P − 1 micro-batches long.", "micro-batches", EXACT)]


@exercise("6.3")
def _() -> list[Figure]:
    home = ns.Node("RTX 4090", ns.Link("1 Gbit/s", latency="12.5 ms"))
    served = ns.infer(ns.tasks.llama("70B"), ns.Cluster(10 * [home]), prompt=4, tokens=4)
    return [Figure(served.tokens_per_second, "Nothing overlaps.", "tokens/s", within=0.15)]


@exercise("7.1")
def _() -> list[Figure]:
    departures = ns.faults.churn(100, up="8 h", down="2 h", until="30 days")
    minutes = 30 * 24 * 60 / len(departures)
    return [Figure(minutes, "Only those who are there can leave.", "minutes", within=0.1)]


@exercise("7.2")
def _() -> list[Figure]:
    def project(count: int, units: int, flops: float) -> Any:
        cluster = ns.Cluster(count * [ns.Node("T4", ns.Link("100 Mbit/s"))], transport="ideal")
        return ns.work_units(
            cluster, units=units, flops=flops, download="50 MB", upload="1 kB", prefetch=2
        )

    ten_minutes = 1e15 * 600 / project(1, 1, 1e15).seconds
    most = project(200, 4000, ten_minutes).speedup
    return [Figure(most, "How long does one unit occupy the server's link?", "volunteers", 0.15)]


@exercise("7.3")
def _() -> list[Figure]:
    @ns.algorithm
    async def a_quarter_of_the_day(worker: ns.Worker) -> None:
        while worker.training:
            await worker.train(1)
            await worker.sleep("18 h")

    home = ns.Node(ns.Device(step_time="6 h", power=450, idle_power=20), "home-cable")
    run = ns.simulate(a_quarter_of_the_day(), ns.tasks.llama("1B"), ns.Cluster(8 * [home]), steps=1)
    kwh = run.cost(ns.Prices(host_power=100)).kwh
    return [Figure(kwh, "What is one home's mean power?", "kWh")]


@exercise("8.3")
def _() -> list[Figure]:
    cluster = ideal(8, ns.Link("20 Mbit/s"), step="11 s")
    llama = ns.tasks.llama("1B", batch_size=64)
    run = ns.simulate(algorithms.diloco(every=200), llama, cluster, steps=200)
    days = 20e9 / run.tokens_per_second / 86400
    return [Figure(days, "How many rounds, and how long is each?", "days")]


@exercise("9.1")
def _() -> list[Figure]:
    def sent(compress: Any) -> float:
        return ns.simulate(algorithms.ddp(compress=compress), task, ideal(2), steps=1).bytes_sent

    batch = torch.empty(1, 2048, device="meta")
    task = ns.tasks.from_module(lambda: torch.nn.Linear(2048, 8192, bias=False), batch)
    saving = sent(None) / sent(ns.compression.PowerSGD(rank=4))
    return [Figure(saving, "How many numbers are in the two thin matrices together?", "times")]


def _sites(count: int, link: ns.Link) -> ns.Cluster:
    site = ns.Node(ns.Device(step_time="1 s"), link, gpus=4, interconnect="nvlink-4")
    return ns.Cluster(count * [site], transport="ideal")


@cache
def _one_nested_step() -> ns.Run:
    scheme = algorithms.nest(algorithms.diloco(every=1, compress="int8"), algorithms.fsdp())
    return ns.simulate(scheme, ns.tasks.llama("8B"), _sites(6, ns.Link("500 Mbit/s")), steps=1)


@exercise("10.1")
def _() -> list[Figure]:
    whole = ns.simulate(algorithms.ddp(), ns.tasks.llama("8B"), ideal(1), steps=1)
    part, all_of_it = (run.workers["memory_optimizer"][0] for run in (_one_nested_step(), whole))
    gigabytes = training_state(whole) * part / all_of_it / 1e9
    return [Figure(gigabytes, "Every site holds a whole copy. Who shares it?", "GB")]


@exercise("10.2")
def _() -> list[Figure]:
    seconds = _one_nested_step().seconds - 1
    return [Figure(seconds, "The ring joins sites, and a site's GPUs share its uplink.", "s", 0.05)]


def _script(accumulate: int) -> ns.Run:
    """As a script without `no_sync`: an all-reduce of 25 million floats after each micro-batch."""
    batch = torch.empty(1, 5000, device="meta")
    task = ns.tasks.from_module(lambda: torch.nn.Linear(5000, 5000, bias=False), batch)
    homes = ideal(4, ns.Link("100 Mbit/s"), step="0.5 s")
    return ns.simulate(algorithms.local_sgd(every=1), task, homes, steps=accumulate)


@exercise("11.1")
def _() -> list[Figure]:
    run = _script(accumulate=8)
    return [
        Figure(run.bytes_sent / 4 / 1e6, "DDP syncs at every `backward`.", "MB"),
        Figure(run.seconds, "Add the compute of all micro-batches to their all-reduces.", "s"),
    ]


@exercise("11.2")
def _() -> list[Figure]:
    cluster = ideal(2, ns.Link("1 Gbit/s"))
    run = ns.simulate(algorithms.diloco(every=50), ns.tasks.llama("1B"), cluster, steps=50)
    days = run.seconds * 100_000 / 50 / 86400
    return [Figure(days, "How many syncs are there, and how long does each take?", "days")]
