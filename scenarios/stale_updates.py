"""Claim 7: a volunteer's update is stale on arrival, so asynchronous training can't work."""

from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from common import Scenario, spread
from verdicts import Verdict, below

import netsim as ns
from netsim.algorithms import async_diloco, diloco, parameter_server


def conditions(table):
    def figures(crowd, column):
        stale = ("asynchronous SGD", "DC-ASGD, AdamW", "DC-ASGD, plain SGD", "asynchronous DiLoCo")
        waiting = min(table[crowd, method, column] for method in ("synchronous SGD", "DiLoCo"))
        return waiting, min(table[crowd, method, column] for method in stale)

    losses = [figures(crowd, "loss") for crowd in ("all near", "half far")]
    yield (
        "the best asynchronous loss is within 0.07 of the best synchronous one",
        all(stale < waiting + 0.07 for waiting, stale in losses),
    )
    waiting, stale = figures("all near", "seconds to target")
    yield "with all near, a synchronous method is first at the target", below(waiting, stale)
    waiting, stale = figures("half far", "seconds to target")
    yield (
        "with half far, an asynchronous one takes under half its time",
        stale.high < waiting.low / 2,
    )


VERDICT = Verdict(
    "Wrong: asynchronous training works. With equal links it is slower than synchronous training, "
    "but where half the links are slow it reaches the target in under half the time.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
HALF, STEPS, EVERY = scenario.size((1, 2, 1), (8, 100, 4), (16, 1000, 10))
TARGET = 0.2
DIGITS = ns.tasks.digits(width=scenario.size(8, 64, 512)).replace(
    schedule=lambda share: min(0.1 + 9 * share, (1 - share) / 0.9)  # up for a tenth, then down
)
DEVICE = ns.Device(step_time="100 ms")
SERVER = ns.Node(DEVICE, ns.Link("10 Gbit/s", latency="1 ms"))
NEAR = ns.Node(DEVICE, "home-cable")
FAR = ns.Node(DEVICE, ns.Link("1 Mbit/s", latency="300 ms"))
CROWDS = {
    "all near": ns.Cluster([SERVER] + (2 * HALF - 1) * [NEAR]),
    "half far": ns.Cluster([SERVER] + (HALF - 1) * [NEAR] + HALF * [FAR]),
}
OUTER = {"lr": (2e-3, 6e-2), "outer_lr": (0.2, 1.5), "momentum": (0.0, 0.9)}
ADAPTIVE, STRENGTH = parameter_server(correction="adaptive"), {"strength": (0.2, 200.0)}
METHODS = {  # the algorithm, its optimizer, and what is searched
    "synchronous SGD": (parameter_server(synchronous=True), "AdamW", {"lr": (4e-3, 0.2)}),
    "DiLoCo": (diloco(every=EVERY), "AdamW", OUTER),
    "asynchronous SGD": (parameter_server(), "AdamW", {"lr": (2e-4, 1e-2)}),
    "DC-ASGD, AdamW": (ADAPTIVE, "AdamW", {"lr": (4e-4, 2e-2)} | STRENGTH),
    "DC-ASGD, plain SGD": (ADAPTIVE, "SGD", {"lr": (0.02, 1.0)} | STRENGTH),
    "asynchronous DiLoCo": (async_diloco(every=EVERY), "AdamW", OUTER),
}


def digits(optimizer, lr):
    return DIGITS.replace(optimizer=getattr(torch.optim, optimizer), lr=lr)


def tuned(method, algorithm, optimizer, search):
    rows = scenario.tuned(
        algorithm=algorithm,
        task=digits,
        optimizer=optimizer,
        cluster=CROWDS,
        steps=STEPS,
        eval_every=EVERY,
        search=search,
        trials=8,
    )
    return rows.assign(method=method)


table = pd.concat([tuned(name, *method) for name, method in METHODS.items()], ignore_index=True)
table["time_to_loss"] = [run.time_to_loss(TARGET) for run in table["run"]]
table["staleness"] = [pd.Series(run.records.get("staleness", [0])).mean() for run in table["run"]]
scenario.show(
    f"Trained: an MLP on handwritten digits, with {2 * HALF} workers and {2 * HALF * STEPS:,} "
    "batches in all. A step takes 100 ms. Near is home cable, and far is 1 Mbit/s with a latency "
    f"of 300 ms. The target is a loss of {TARGET}.",
    table.groupby(["cluster", "method"]).agg(
        loss=("final_loss", spread),
        **{"seconds to target": ("time_to_loss", partial(spread, digits=1))},
        **{"mean staleness": ("staleness", "mean")},
        settings=("settings", "first"),
    ),
)

figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained", sharey=True)
labels = {"final_loss": "Held-out loss at equal samples", "time_to_loss": "Seconds to the target"}
for ax, (value, label) in zip(axes, labels.items(), strict=True):
    for shift, (crowd, rows) in zip((-0.1, 0.1), table.groupby("cluster"), strict=True):
        places = rows["method"].map(list(METHODS).index) + shift
        ax.plot(rows[value], places, "o", alpha=0.7, label=crowd)
    ax.set(xlabel=label, xlim=0, ylim=(len(METHODS) - 0.5, -0.5))
    ax.set_yticks(range(len(METHODS)), list(METHODS))
    ax.grid(axis="y", alpha=0.3)
axes[1].legend(frameon=False)
figure.suptitle("Trained, on a simulated clock: a dot for each seed", weight="bold")
scenario.finish(figure)
