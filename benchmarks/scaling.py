"""How the cost of a simulation grows with the nodes. Times are CPU seconds."""

import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import netsim as ns
from benchmarks.network_speed import Result
from netsim import algorithms as a
from netsim import playing
from netsim.runtime.algorithm import Algorithm
from netsim.units import Seconds, format_time

SHAPES = {"layers": 2, "width": 128, "vocab": 1000, "context": 128}
SUSPECTS = 6
# The settings make each take a few rounds. `sparse_loco` is left out: its traffic grows with N².
ALGORITHMS = [
    *(each(every=2) for each in (a.async_diloco, a.diloco, a.fedavg, a.fedbuff, a.local_sgd)),
    *(each(every=2) for each in (a.hierarchical_diloco, a.subspaces)),
    *(each() for each in (a.ddp, a.fsdp, a.gossip, a.large_batch, a.merge_once, a.moshpit)),
    *(each() for each in (a.parameter_server, a.push_sum, a.sparse_averaging, a.swarm)),
    a.diloco(every=2, quorum=0.8),
    a.expert_parallel(group=4),
    a.nest(a.diloco(every=2), a.fsdp(), per=4),
    a.pipeline(stages=2),
    a.streaming_diloco(every=4),
    a.tensor_parallel(tensor=2),
    a.train_apart(),
]


def gossip_with_churn() -> Result:
    return _with_churn(a.gossip(every=10), 100_000)


def diloco_with_churn() -> Result:
    return _with_churn(a.diloco(every=10), 10_000)


def every_algorithm() -> Result:
    """The worst of them, on 1,000 nodes ÷ on 100, equal or unequal, with no shortcut.

    The worst of fifty single measurements is mostly noise, so the worst few get a median of three.
    """
    playing.SHORTCUTS = False
    crowds = _equal, _unequal
    cases = [partial(_tenfold, each, crowd, 1000) for each in ALGORITHMS for crowd in crowds]
    results = sorted(((case(), case) for case in cases), key=lambda pair: pair[0])
    medians = [sorted([first, case(), case()])[1] for first, case in results[-SUSPECTS:]]
    worst = max(*medians, results[-SUSPECTS - 1][0])
    return worst._replace(peak_bytes=_peak())


def learning_at_home() -> Result:
    """Its flows cross several full links, so that each change alters many rates."""
    return _tenfold(a.learning_at_home(), _unequal, 200)


def all_pairs() -> Result:
    """All-to-all and the butterfly on 100,000 unequal nodes ÷ on 10,000."""

    def seconds(cluster: ns.Cluster) -> float:
        time_of = partial(ns.collective_time, cluster, nbytes="1 GB")
        return _seconds(
            lambda: (time_of("all_to_all"), time_of("all_reduce", schedule="butterfly"))
        )

    return _ratio(seconds(_unequal(100_000)), seconds(_unequal(10_000)))


def all_to_all_log() -> Result:
    """Calibrating from a log of 16,384 ranks ÷ from one of 1,024."""

    def seconds(ranks: int) -> float:
        lines = ["# Collective test starting: alltoall_perf", "# Using devices"]
        lines += [
            f"#  Rank {rank} Group 0 Pid {rank} on host{rank // 4} device {rank % 4} [0x07] A100"
            for rank in range(ranks)
        ]
        lines += ["#  size  count  type  redop  root" + 2 * "  time  algbw  busbw #wrong"]
        for size in (2**power for power in range(14, 31)):
            micros = 2000 + size / 4e3
            rate = size / micros / 1e3
            half = f" {micros:.1f} {rate:.2f} {rate * (1 - 1 / ranks):.2f} 0"
            lines += [f"{size} {size // 4} float none -1{half}{half}"]
        lines += ["# Avg bus bandwidth : 1"]
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "nccl.log")).write_text("\n".join([*lines, ""]), encoding="utf-8")
            return _seconds(partial(ns.calibrate.cluster, path))

    seconds(8)
    return _ratio(seconds(16_384), seconds(1024))


def _with_churn(algorithm: Algorithm, nodes: int) -> Result:
    """Rounds of about a minute, in which 2% of the nodes crash."""
    task, device = ns.tasks.transformer(**SHAPES), ns.Device(step_time="5 s")

    def seconds(count: int) -> float:
        cluster = ns.topologies.volunteers(count, devices=device).replace(schedule="tree")
        faults = ns.faults.churn(count, up="50 min", down="5 min", until=Seconds(1200))
        return _seconds(partial(ns.simulate, algorithm, task, cluster, steps=200, faults=faults))

    seconds(20)
    small = seconds(nodes // 10)
    return _ratio(seconds(nodes), small)


def _tenfold(algorithm: Algorithm, crowd: Callable[[int], ns.Cluster], nodes: int) -> Result:
    experts = {"experts": 4} if algorithm.name in ("expert_parallel", "learning_at_home") else {}
    task = ns.tasks.transformer(**SHAPES, **experts)

    def run(count: int) -> Callable[[], object]:
        # Otherwise ten times the peers would also make ten times the updates.
        scaled = algorithm.replace(batches=count) if algorithm.name == "large_batch" else algorithm
        return partial(ns.simulate, scaled, task, crowd(count), steps=4)

    few, many = run(nodes // 10), run(nodes)
    few()
    small = _seconds(lambda: [few() for _ in range(3)]) / 3
    result = _ratio(_seconds(many), small)
    return result._replace(detail=f"`{algorithm!r}` on {crowd.__name__[1:]} nodes: {result.detail}")


def _equal(nodes: int) -> ns.Cluster:
    return ns.Cluster(nodes * [ns.Node("RTX 4090", "home-fibre")])


def _unequal(nodes: int) -> ns.Cluster:
    return ns.topologies.volunteers(nodes)


def _ratio(large: float, small: float) -> Result:
    return Result(large / small, _peak(), f"{format_time(large)} against {format_time(small)}")


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
