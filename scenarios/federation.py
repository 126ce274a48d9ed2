"""Claim 17: federating many loosely coupled machines is an open problem."""

import matplotlib.pyplot as plt
import pandas as pd
import torch
from common import Scenario, spread
from verdicts import Verdict, below

import netsim as ns
from netsim.algorithms import fedavg, fedbuff, train_apart


def conditions(table):
    for trouble in ("+ stragglers", "+ churn"):
        waiting, *others = table.all(trouble, "seconds")
        halved = all(each.high < waiting.low / 2 for each in others)
        yield f"with {trouble[2:]}, a deadline and a buffer each halve FedAvg's time", halved
    pairs = zip(table.all("none", "loss"), table.all("+ uneven data", "loss"), strict=True)
    yield (
        "uneven data raises every method's loss by half",
        all(uneven.low > 1.5 * even.high for even, uneven in pairs),
    )
    alone, *federated = table.all("loss")
    yield "one node is ahead of every federation", all(below(alone, loss) for loss in federated)


VERDICT = Verdict(
    "Partly: a deadline or a buffer handles stragglers and churn, but uneven (non-IID) data "
    "raises the loss steeply, and no federation here matches one node on the same samples.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT, tuning_seeds=2)
CLIENTS, STEPS, EVERY = scenario.size((4, 2, 2), (40, 30, 5), (80, 500, 10))
TUNING = {"search": {"lr": (0.1, 3.0)}, "trials": 6}
DIGITS = ns.tasks.digits(width=scenario.size(8, 64, 256), batch_size=8)
DIGITS = DIGITS.replace(optimizer=torch.optim.SGD, schedule=lambda share: 1 - share)
SERVER = ns.Node(ns.Device(step_time="100 ms"), ns.Link("10 Gbit/s", latency="1 ms"))
FAST = ns.Node(ns.Device(step_time="100 ms"), "home-cable")
SLOW = ns.Node(ns.Device(step_time="1 s"), "home-dsl")
TROUBLES = ["none", "+ uneven data", "+ stragglers", "+ churn"]  # each adds to those before it
METHODS = {
    "FedAvg": fedavg(every=EVERY, fraction=0.25),
    "FedAvg with a deadline": fedavg(every=EVERY, fraction=0.25, deadline=f"{0.2 * EVERY} s"),
    "FedBuff": fedbuff(every=EVERY, fraction=0.25, buffer=5),
}


def federate(trouble, method, lr, seed):
    level, task, faults = TROUBLES.index(trouble), DIGITS.replace(lr=lr), []
    if level >= 1:
        task = task.replace(split=ns.tasks.dirichlet(0.1, spread=0.5))
    slow = CLIENTS // 5 if level >= 2 else 0
    cluster = ns.Cluster([SERVER] + (CLIENTS - 1 - slow) * [FAST] + slow * [SLOW])
    if level >= 3:
        stays = {"up": "20 s", "down": "10 s", "until": f"{10 * STEPS} s", "timeout": "2 s"}
        faults = ns.faults.churn(range(1, CLIENTS), **stays, seed=seed)
    budget = {"steps": STEPS, "eval_every": STEPS}
    return ns.simulate(METHODS[method], task, cluster, **budget, seed=seed, faults=faults)


def alone(method, lr, seed):
    task, cluster, steps = DIGITS.replace(lr=lr), ns.Cluster([SERVER]), STEPS * CLIENTS
    return ns.simulate(train_apart(), task, cluster, steps=steps, seed=seed, eval_every=steps)


crowd = scenario.tuned(federate, **TUNING, trouble=TROUBLES, method=list(METHODS))
single = scenario.tuned(alone, **TUNING, method=["one node"])
table = pd.concat([single, crowd], ignore_index=True)
table["samples"] = [run.tokens for run in table["run"]]
rows = table.fillna({"trouble": ""}).groupby(["trouble", "method"], sort=False)
scenario.show(
    f"Trained: an MLP for digits on {CLIENTS} clients, a quarter of them at a time, for {EVERY} "
    "steps of 100 ms. Uneven: a client has mostly one or two digits. Stragglers: a fifth are ten "
    "times slower. Churn: a client stays for 20 s and is away for 10 s, on average.",
    rows.agg(
        loss=("final_loss", spread),
        settings=("settings", "first"),
        samples=("samples", "mean"),
        seconds=("seconds", lambda seconds: spread(seconds, 0)),
    ),
)

figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
for ax, value in zip(axes, ["final_loss", "seconds"], strict=True):
    ns.plot.curves(table, x="trouble", y=value, by="method", ax=ax)
scenario.finish(figure)
