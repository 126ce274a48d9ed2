"""Claim 7: a volunteer's update is stale on arrival, so asynchronous training can't work."""

import math
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from common import Scenario, spread
from verdicts import Verdict, below

import netsim as ns
from netsim.algorithms import async_diloco, diloco, parameter_server


def conditions(table):
    def quickest(crowd, methods):
        return min(table[crowd, method, "seconds to target"] for method in methods)

    waiting = ("synchronous SGD", "DiLoCo")
    stale = ("asynchronous SGD", "DC-ASGD, AdamW", "DC-ASGD, plain SGD", "asynchronous DiLoCo")
    yield "every method reaches the target", max(table.all("seconds to target")) < math.inf
    yield (
        "with all near, no asynchronous method is ahead of the best synchronous one",
        not below(quickest("all near", stale), quickest("all near", waiting)),
    )
    best = quickest("half far", stale)
    yield (
        "with half far, an asynchronous one takes under a fifth of the time",
        best.high < quickest("half far", waiting).low / 5,
    )
    yield (
        "it is not ahead of synchronous training on the near half alone",
        not below(best, quickest("the near half alone", waiting)),
    )


VERDICT = Verdict(
    "Wrong: asynchronous training works. Where half the links are slow it is many times as quick "
    "as waiting for them, but no quicker than a synchronous run that leaves those workers out.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT, tuning_seeds=2)
HALF, SAMPLES = scenario.size((1, 128), (8, 102_400), (16, 1_024_000))
TARGET = scenario.size(3, 0.2, 0.1)
DIGITS = ns.tasks.digits(width=scenario.size(8, 64, 512)).replace(
    schedule=lambda share: min(0.1 + 45 * share, 1 - share)  # up for a fiftieth, then down
)
SAMPLE_SECONDS = 0.003
FAR = ns.Link("1 Mbit/s", latency="300 ms")
CROWDS = {  # the links of all but the server
    "all near": (2 * HALF - 1) * ["home-cable"],
    "half far": (HALF - 1) * ["home-cable"] + HALF * [FAR],
    "the near half alone": (HALF - 1) * ["home-cable"],
}
BATCHES = {"batch_size": [8, 16, 32, 64]}
LOCAL = {"lr": (4e-3, 0.1), "outer_lr": (0.2, 1.5), "momentum": (0.0, 0.9), "every": [2, 4, 8, 16]}
STRENGTH = {"strength": (0.2, 200.0)}
server = partial(parameter_server, compress="int8")
WAITING = {  # the algorithm, its optimizer, and what is searched beside the batch
    "synchronous SGD": (server(synchronous=True), "AdamW", {"lr": (4e-3, 0.2)}),
    "DiLoCo": (diloco(compress="int8"), "AdamW", LOCAL),
}
STALE = {
    "asynchronous SGD": (server(), "AdamW", {"lr": (3e-4, 2e-2)}),
    "DC-ASGD, AdamW": (server(correction="adaptive"), "AdamW", {"lr": (6e-4, 3e-2)} | STRENGTH),
    "DC-ASGD, plain SGD": (server(correction="adaptive"), "SGD", {"lr": (0.02, 1.0)} | STRENGTH),
    "asynchronous DiLoCo": (async_diloco(compress="int8"), "AdamW", LOCAL),
}
METHODS = WAITING | STALE


def digits(optimizer, lr, batch_size):
    return DIGITS.replace(optimizer=getattr(torch.optim, optimizer), lr=lr, batch_size=batch_size)


def cluster(crowd, batch_size):
    device = ns.Device(step_time=f"{batch_size * SAMPLE_SECONDS} s")
    links = [ns.Link("10 Gbit/s", latency="1 ms"), *CROWDS[crowd]]
    return ns.Cluster([ns.Node(device, link) for link in links], schedule="butterfly")


def tuned(crowd, method):
    algorithm, optimizer, search = METHODS[method]
    rows = scenario.tuned(
        algorithm=algorithm,
        task=digits,
        cluster=cluster,
        optimizer=optimizer,
        crowd=crowd,
        tokens=SAMPLES,
        eval_every=2,
        stop_at_loss=TARGET,
        target_loss=TARGET,
        minimize="time_to_loss",
        search=search | BATCHES,
        trials=16,
    )
    return rows.assign(crowd=crowd, method=method)


cells = [(crowd, method) for crowd in ("all near", "half far") for method in METHODS]
cells += [("the near half alone", method) for method in WAITING]
table = pd.concat([tuned(*cell) for cell in cells], ignore_index=True)
table["staleness"] = [pd.Series(run.records.get("staleness", [0])).mean() for run in table["run"]]
scenario.show(
    f"Trained: an MLP on handwritten digits, with {2 * HALF} workers, until a loss of {TARGET} or "
    f"{SAMPLES:,} samples. A sample takes 3 ms, and updates travel in 8 bits. Near is home cable, "
    "and far is 1 Mbit/s with a latency of 300 ms.",
    table.groupby(["crowd", "method"], sort=False).agg(
        **{"seconds to target": ("time_to_loss", partial(spread, digits=1))},
        **{"mean staleness": ("staleness", "mean")},
        settings=("settings", "first"),
    ),
)

figure, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
for shift, (crowd, rows) in zip((-0.2, 0, 0.2), table.groupby("crowd"), strict=True):
    places = rows["method"].map(list(METHODS).index) + shift
    ax.plot(rows["time_to_loss"], places, "o", alpha=0.7, label=crowd)
ax.set(xlabel="Seconds to the target", xlim=0, ylim=(len(METHODS) - 0.5, -0.5))
ax.set_yticks(range(len(METHODS)), list(METHODS))
ax.grid(axis="y", alpha=0.3)
ax.legend(frameon=False)
ax.set_title("Trained, on a simulated clock: a dot for each seed", weight="bold")
scenario.finish(figure)
