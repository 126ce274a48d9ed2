"""Real Hivemind runs across continents. It rewrites their table in the manual.

The figures are from github.com/cirquit/hivemind-multi-cloud @654cc023d1 (arXiv 2306.03163).
"""

import math
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from scipy.optimize import least_squares

import netsim as ns
from benchmarks.accuracy_rows import csv_rows
from benchmarks.pages import DOCS, replace_section, table
from netsim.algorithms import large_batch
from netsim.network.routes import Floats
from netsim.network.transports import TRANSPORTS
from netsim.network.transports.hivemind import Hivemind

TARGET = 0.12
FITTED_PEERS = 2  # runs with more are scored
SITES = ("US", "EU", "ASIA", "AUS")


class Measured(NamedTuple):
    """One real run."""

    model: str
    parameters: int
    peers: dict[str, int]  # by site
    batches: int  # in the common batch
    batch_seconds: float
    seconds: float  # a round

    @property
    def count(self) -> int:
        return sum(self.peers.values())

    @property
    def averaging(self) -> float:
        """What a round takes beyond its compute."""
        return self.seconds - self.computing

    @property
    def computing(self) -> float:
        return self.batches * self.batch_seconds / self.count


def measurements() -> list[Measured]:
    return [
        Measured(
            model=row["model"],
            parameters=int(row["parameters"]),
            peers={site: int(row[site]) for site in SITES if int(row[site])},
            batches=int(row["target_batch"]) // int(row["micro_batch"]),
            batch_seconds=int(row["micro_batch"]) / float(row["peer_samples_per_s"]),
            seconds=float(row["round_s"]),
        )
        for row in csv_rows("hivemind-runs.csv")
    ]


def cluster(case: Measured, streams: int = 1) -> ns.Cluster:
    """Each pair of peers has its measured round trip, and each TCP stream its measured rate."""
    links = {(row["a"], row["b"]): row for row in csv_rows("hivemind-links.csv")}
    rates = {pair: float(row["one_stream_gbit_s"]) for pair, row in links.items()}
    node = ns.Node(ns.Device(step_time=f"{case.batch_seconds} s"), ns.Link("7 Gbit/s"))
    return ns.topologies.regions(
        {site: count * [node] for site, count in case.peers.items()},
        round_trip={pair: f"{row['round_trip_ms']} ms" for pair, row in links.items()},
        bandwidth={pair: f"{streams * rate} Gbit/s" for pair, rate in rates.items()},
        transport="hivemind",
    )


def simulated(case: Measured, peers: ns.Cluster | None = None) -> ns.Run:
    """One round. The step time is given, so of the model only its size matters."""
    width = 64
    task = ns.tasks.transformer(
        layers=1, width=width, context=1, vocab=case.parameters // width, dtype=torch.float32
    )
    algorithm = large_batch(batches=case.batches, compress="fp16")
    return ns.simulate(algorithm, task, peers or cluster(case), steps=case.batches // case.count)


def scored() -> list[tuple[ns.Run, float]]:
    """Each run that the fit did not see, with its measured seconds."""
    return [(simulated(case), case.seconds) for case in measurements() if case.count > FITTED_PEERS]


def fit() -> Hivemind:
    """The library's figures that best give the time spent averaging in the runs of two peers."""
    cases = [case for case in measurements() if case.count <= FITTED_PEERS]

    def errors(logs: Floats) -> list[float]:
        with mock.patch.dict(TRANSPORTS, hivemind=Hivemind(*np.exp(logs))):
            return [math.log(_all_reduce(case) / case.averaging) for case in cases]

    return Hivemind(*np.exp(least_squares(errors, np.log([1.0, 1e8])).x).tolist())


def report() -> str:
    rows = []
    errors = []
    averaging_errors = []
    for case in sorted(measurements(), key=lambda each: each.count):
        seconds = simulated(case).seconds
        averaging = seconds - case.computing
        error = seconds / case.seconds - 1
        if case.count > FITTED_PEERS:
            errors.append(error)
            averaging_errors.append(averaging / case.averaging - 1)
        peers = ", ".join(f"{count} {site}" for site, count in case.peers.items())
        times = (f"{s:.1f} s" for s in (case.seconds, seconds, case.averaging, averaging))
        score = f"{error:+.1%}" if case.count > FITTED_PEERS else "fitted"
        rows.append([case.model, peers, *times, score])
    header = ["Model", "Peers", "Round, measured", "netsim", "Averaging, measured", "netsim"]
    fitted = fit()
    return (
        f"{table([*header, 'Error in the round'], rows)}\n\n"
        f"The fit gives {fitted.matchmaking:.1f} s of matchmaking and "
        f"{fitted.serializing / 1e6:.0f} MB/s for the CPU. Over the other {len(errors)} runs the "
        f"mean error of a round is {_mean_size(errors):.1%}, and the target of {TARGET:.0%} is "
        f"{'met' if _mean_size(errors) <= TARGET else '**missed**'}. That of the averaging alone "
        f"is {_mean_size(averaging_errors):.1%}."
    )


def _all_reduce(case: Measured) -> float:
    return ns.collective_time(cluster(case), "all_reduce", 2 * case.parameters)


def _mean_size(errors: Sequence[float]) -> float:
    return mean(map(abs, errors))


def main() -> None:
    text = report()
    replace_section(DOCS / "accuracy.md", "hivemind", text)
    print(text)


if __name__ == "__main__":
    main()
