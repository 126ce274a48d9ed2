"""Claim 17: federating many loosely coupled machines is an open problem."""

from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from common import Scenario, spread
from verdicts import Verdict, below

import netsim as ns
from netsim.algorithms import fedavg, fedbuff, train_apart


def conditions(table):
    for trouble in ("+ stragglers", "+ churn"):
        waiting, *others = table.all(trouble, "seconds to target")
        halved = all(each.high < waiting.low / 2 for each in others)
        yield f"with {trouble[2:]}, a deadline and a buffer each halve FedAvg's time", halved
    even, uneven = (min(table.all(each, "seconds to target")) for each in ("none", "+ uneven data"))
    yield (
        "uneven data delays the quickest method, by under 3 times",
        even.high < uneven.low < 3 * even,
    )
    alone = table["", "one node", "loss"]
    troubled = [table.all(each, "loss") for each in ("+ uneven data", "+ stragglers", "+ churn")]
    yield (
        "with uneven data, one node's loss is below every federation's",
        all(below(alone, loss) for losses in troubled for loss in losses),
    )


VERDICT = Verdict(
    "Partly: a deadline or a buffer handles stragglers and churn. Uneven (non-IID) data slows "
    "every method, and with it no federation here matches one node's loss on the same samples.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT, tuning_seeds=2)
CLIENTS, SAMPLES, EVERY = scenario.size((4, 128, 2), (40, 9600, 5), (80, 320_000, 10))
TARGET, SAMPLE_SECONDS = 0.5, 0.0125
DIGITS = ns.tasks.digits(width=scenario.size(8, 64, 256))
DIGITS = DIGITS.replace(optimizer=torch.optim.SGD, schedule=lambda share: 1 - share)
TROUBLES = ["none", "+ uneven data", "+ stragglers", "+ churn"]  # each adds to those before it
METHODS = ["FedAvg", "FedAvg with a deadline", "FedBuff"]
SERVER_RATES = {"sgd": 1.0, "momentum": 0.3, "adam": 0.02}  # which `boost` multiplies
LOCAL = {"lr": (0.05, 2.0), "batch_size": [4, 8, 16]}
SEARCH = LOCAL | {"server": list(SERVER_RATES), "boost": (0.3, 3.0)}


def machines(slow, step_time, clients=CLIENTS):
    device = ns.Device(step_time=f"{step_time} s")
    server = ns.Node(device, ns.Link("10 Gbit/s", latency="1 ms"))
    fast = ns.Node(device, "home-cable")
    straggler = ns.Node(ns.Device(step_time=f"{10 * step_time} s"), "home-dsl")
    return ns.Cluster([server] + (clients - 1 - slow) * [fast] + slow * [straggler])


def federate(trouble, method, lr, batch_size, server, boost, seed, samples=SAMPLES):
    level, step_time = TROUBLES.index(trouble), batch_size * SAMPLE_SECONDS
    settings = {"every": EVERY, "fraction": 0.25, "server_optimizer": server}
    settings["server_lr"] = boost * SERVER_RATES[server]
    algorithm = {
        "FedAvg": fedavg(**settings),
        "FedAvg with a deadline": fedavg(**settings, deadline=f"{EVERY * step_time + 0.5} s"),
        "FedBuff": fedbuff(**settings, buffer=5),
    }[method]
    task, faults = DIGITS.replace(lr=lr, batch_size=batch_size), []
    if level >= 1:
        task = task.replace(split=ns.tasks.dirichlet(0.1, spread=0.5))
    cluster = machines(CLIENTS // 5 if level >= 2 else 0, step_time)
    if level >= 3:
        stays = {"up": "20 s", "down": "10 s", "until": f"{samples / 25} s", "timeout": "2 s"}
        faults = ns.faults.churn(range(1, CLIENTS), **stays, seed=seed)
    return ns.simulate(
        algorithm, task, cluster, tokens=samples, eval_every=1, seed=seed, faults=faults
    )


def alone(method, lr, batch_size, seed):
    task = DIGITS.replace(lr=lr, batch_size=batch_size)
    cluster = machines(0, batch_size * SAMPLE_SECONDS, clients=1)
    return ns.simulate(train_apart(), task, cluster, tokens=SAMPLES, eval_every=20, seed=seed)


def seconds_to_target(row):
    """A federation that misses it gets twice the samples."""
    if (seconds := row["run"].time_to_loss(TARGET)) is not None or not row["trouble"]:
        return seconds
    axes = {name: [row[name]] for name in ("trouble", "method", *SEARCH, "seed")}
    return scenario.sweep(federate, **axes, samples=2 * SAMPLES)["run"][0].time_to_loss(TARGET)


crowd = scenario.tuned(federate, search=SEARCH, trials=14, trouble=TROUBLES, method=METHODS)
single = scenario.tuned(alone, search=LOCAL, trials=14, method=["one node"])
table = pd.concat([single, crowd], ignore_index=True)
rows = table.fillna({"trouble": ""})
table["time_to_loss"] = rows["time_to_loss"] = rows.apply(seconds_to_target, axis=1).astype(float)
scenario.show(
    f"Trained: an MLP for digits on {SAMPLES:,} samples and {CLIENTS} clients, a quarter of them "
    f"at a time, for {EVERY} steps. A sample takes 12.5 ms. Uneven: a client has mostly one or two "
    "digits. Stragglers: a fifth are ten times slower. Churn: a client stays for 20 s and is away "
    f"for 10 s, on average. The target is a loss of {TARGET}. A run that misses it gets twice the "
    "samples.",
    rows.groupby(["trouble", "method"], sort=False).agg(
        loss=("final_loss", spread),
        **{"seconds to target": ("time_to_loss", partial(spread, digits=1))},
        settings=("settings", "first"),
    ),
)

figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
for ax, value in zip(axes, ["final_loss", "time_to_loss"], strict=True):
    ns.plot.curves(table, x="trouble", y=value, by="method", ax=ax)
axes[0].get_legend().remove()
scenario.finish(figure)
