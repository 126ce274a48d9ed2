"""Pipelines against measurements, and range checks. It rewrites their tables in the manual."""

from collections.abc import Iterator, Sequence

import torch

import netsim as ns
from benchmarks.pages import DOCS, replace_section, table
from netsim.algorithms import fsdp, pipeline
from netsim.training.workload import Workload

TARGET = 0.1

# github.com/DS3Lab/Decentralized_FM_alpha, results/gpt3_small.md. GPipe on three V100s.
LINKS = [(0.1, 10), (1, 5), (5, 2), (10, 1), (50, 1)]  # ms from node to node, Gbit/s of egress
SECONDS = {
    torch.float32: (5.91, 6.01, 6.07, 7.90, 8.77),
    torch.float16: (2.25, 2.26, 2.55, 4.01, 4.78),
}


def iteration(dtype: torch.dtype, step_time: float, delay: float, rate: float) -> float:
    """Seconds for one GPipe step. The measured model's embedding and head are negligible."""
    task = ns.tasks.transformer(
        layers=12, width=768, context=2048, vocab=2, batch_size=64, dtype=dtype, recompute=True
    )
    link = ns.Link(up=f"{rate} Gbit/s", down="10 Gbit/s", latency=f"{delay / 2} ms", mtu=9001)
    cluster = ns.Cluster(3 * [ns.Node(ns.Device(step_time=f"{step_time} s"), link)])
    return ns.simulate(pipeline(microbatches=64), task, cluster, steps=1).seconds


def predictions(dtype: torch.dtype) -> list[float]:
    """A time for each link, with the step time that reproduces the first."""
    step_time = first = SECONDS[dtype][0]
    for _ in range(3):
        step_time *= first / iteration(dtype, step_time, *LINKS[0])
    return [iteration(dtype, step_time, *link) for link in LINKS]


def mean_error() -> float:
    """Over the links that the fit did not see."""
    errors = [
        abs(predicted / measured - 1)
        for dtype, row in SECONDS.items()
        for predicted, measured in zip(predictions(dtype)[1:], row[1:], strict=True)
    ]
    return sum(errors) / len(errors)


def pipeline_table() -> str:
    rows = []
    for dtype, row in SECONDS.items():
        name = f"fp{8 * dtype.itemsize}"
        scores = [
            f"{predicted:.2f} ({f'{predicted / measured - 1:+.1%}' if i else 'fitted'})"
            for i, (predicted, measured) in enumerate(zip(predictions(dtype), row, strict=True))
        ]
        rows += [[f"{name}, measured", *(f"{s:.2f}" for s in row)], [f"{name}, netsim", *scores]]
    error = mean_error()
    return (
        table(["Seconds a step", *(f"{ms} ms, {rate} Gbit/s" for ms, rate in LINKS)], rows)
        + f"\n\nThe mean error of the eight predictions is {error:.1%}. The target of {TARGET:.0%} "
        + f"is {'met' if error <= TARGET else 'missed'}."
    )


def scaling(group_size: int | None, batch_size: int) -> float:
    """A step's time on 128 GPUs as a share of its time on 512, with the same batch on each."""
    task: Workload = ns.tasks.transformer(
        layers=80, width=10240, context=2048, batch_size=batch_size, recompute=True
    )
    link = ns.Link("100 Gbit/s", protocol="rdma", mtu=9000, latency="10 us")
    node = ns.Node("A100", link, gpus=8, nics=4, interconnect="nvlink-3")
    small, large = (
        ns.simulate(
            fsdp(group_size=group_size), task, ns.Cluster(n * [node]), steps=1, check_memory=False
        ).seconds
        for n in (16, 64)
    )
    return small / large


def one_stream(round_trip: float) -> float:
    """Gbit/s of one TCP stream with a window of 2.6 MB."""
    link = ns.Link("10 Gbit/s", latency=f"{round_trip / 4} ms", window="2.6 MB")
    return 8 / ns.transfer_time(ns.Cluster(2 * [ns.Node("A100", link)]), [(0, 1, 1e9)])


def range_checks() -> Iterator[list[str]]:
    def row(case: str, reported: float, ends: Sequence[float], form: str) -> list[str]:
        low, high = min(ends), max(ends)
        where = "below" if reported < low else "above" if reported > high else "inside"
        return [case, form.format(reported), f"{form.format(low)} to {form.format(high)}", where]

    for name, group_size, reported in ("MiCS", 128, 0.994), ("ZeRO-3", None, 0.72):
        ends = [scaling(group_size, batch_size) for batch_size in (1, 32)]
        yield row(f"{name}, scaling from 128 to 512 GPUs", reported, ends, "{:.1%}")
    for round_trip, rate in (103, 0.21), (272, 0.07):
        case = f"One TCP stream, {round_trip} ms round trip"
        yield [case, f"{rate} Gbit/s", f"{one_stream(round_trip):.3f} Gbit/s", ""]


def main() -> None:
    ranges = table(["Range check", "Reported", "netsim", "The report lies"], range_checks())
    for name, text in {"pipelines": pipeline_table(), "range checks": ranges}.items():
        replace_section(DOCS / "accuracy.md", name, text)
        print(text)


if __name__ == "__main__":
    main()
