"""Claim 5: between two trained copies lies a loss barrier, since a network is not linear."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, spread
from torch import nn
from verdicts import Verdict

import netsim as ns
from netsim.algorithms import train_apart


def conditions(table):
    one, two, matched = (
        [table[network, 300, f"barrier, {case}"] for network in ("linear", "relu", "tanh")]
        for case in ("one start", "two starts", "matched")
    )
    yield (
        "after 300 steps from one start, no barrier reaches 0.1",
        all(each.high < 0.1 for each in one),
    )
    yield (
        "from two starts, linear, ReLU and tanh networks have one above 0.1",
        all(each.low > 0.1 for each in two),
    )
    removed = [after.high < before.low / 2 for before, after in zip(two, matched, strict=True)]
    yield "matching removes over half of each", all(removed)


VERDICT = Verdict(
    "Only between copies from different starts, and the activation is not the cause: a deep "
    "linear network has the barrier too, and matching the hidden units removes most of it.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT, tuning_seeds=2)
NETWORKS = scenario.size(["one layer", "relu"], *2 * [["one layer", "linear", "relu", "tanh"]])
LENGTHS = scenario.size([4], [30, 300], [20, 100, 400, 2000])
TUNING = {"search": {"lr": (1e-3, 0.3)}, "trials": 6}
WIDTH = scenario.size(8, 64, 512)


def digits(network):
    if network == "one layer":  # its loss is convex in the weights, so it can have no barrier
        model = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10))  # noqa: E731
        return ns.tasks.digits().replace(model=model)
    return ns.tasks.digits(WIDTH, activation=network)


TASKS = {network: digits(network) for network in NETWORKS}


def simulate(task, nodes, steps, seed, same_start=True):
    cluster = ns.Cluster(nodes * [ns.Node("RTX 4090", "home-cable")])
    algorithm = train_apart(same_start=same_start)
    return ns.simulate(algorithm, task, cluster, steps=steps, seed=seed, eval_every=steps)


def alone(network, steps, lr, seed):
    return simulate(TASKS[network].replace(lr=lr), 1, 2 * steps, seed)


def pair(network, steps, lr, seed):
    """The loss along the line between two copies, in three cases."""
    task = TASKS[network].replace(lr=lr)
    twins = simulate(task, 2, steps, seed).replicas
    first, second = simulate(task, 2, steps, seed, same_start=False).replicas.values()
    matched = second if network == "one layer" else ns.merging.match_units(task, second, to=first)
    ends = {"one start": twins.values(), "two starts": (first, second), "matched": (first, matched)}
    lines = {case: ns.merging.loss_along_line(task, *models) for case, models in ends.items()}
    return {
        "copy": lines["one start"]["loss"].iloc[[0, -1]].mean(),
        **{case: line["barrier"].iloc[len(line) // 2] for case, line in lines.items()},
        "lines": {case: line[["share", "loss"]].to_dict("list") for case, line in lines.items()},
    }


CASES = ["one start", "two starts", "matched"]
table = scenario.tuned(pair, **TUNING, minimize="copy", network=NETWORKS, steps=LENGTHS)
single = scenario.tuned(alone, **TUNING, network=NETWORKS, steps=LENGTHS)
table[["one node", "its settings"]] = single[["final_loss", "settings"]]
scenario.show(
    "Trained: two copies of an MLP for digits, each on half the images. A barrier is the loss of "
    "their mean, less the mean of their losses. One node takes twice the steps.",
    table.groupby(["network", "steps"], sort=False).agg(
        **{"one node's loss": ("one node", spread), "its settings": ("its settings", "first")},
        **{"a copy's loss": ("copy", spread), "settings": ("settings", "first")},
        **{f"barrier, {case}": (case, spread) for case in CASES},
    ),
)

figure, axes = plt.subplots(1, len(NETWORKS), figsize=(13, 4), layout="constrained", sharey=True)
for ax, network in zip(axes, NETWORKS, strict=True):
    rows = table[(table["network"] == network) & (table["steps"] == LENGTHS[-1])]
    lines = [pd.DataFrame(each[case]).assign(case=case) for each in rows["lines"] for case in CASES]
    ns.plot.curves(
        pd.concat(lines, ignore_index=True),
        x="share",
        y="loss",
        by="case",
        title=f"{network}, {LENGTHS[-1]} steps",
        ax=ax,
    )
    ax.set(xlabel="From one copy to the other", ylabel="Held-out loss")
    ax.label_outer()
figure.suptitle("Trained: the loss between two copies", weight="bold")
scenario.finish(figure)
