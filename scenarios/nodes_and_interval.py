"""Claim 4: averaging works until the copies diverge. How many nodes, and for how long?"""

from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, spread
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import ddp, diloco, sparse_loco
from netsim.demo import projection


def conditions(trained, projected):
    two, eight = (trained.all(nodes, "loss") for nodes in (2, 8))
    bigrams = trained["bigrams", "loss"]
    yield (
        "every run on two nodes is 5% below the bigrams",
        all(beats_bigrams(loss, bigrams) for loss in two),
    )
    yield (
        "a sync every 10 steps is ahead of one every 500",
        below(two[0], two[-1]) and below(eight[0], eight[-1]),
    )
    yield (
        "that difference is larger on eight nodes than on two",
        eight[-1] - eight[0] > two[-1] - two[0],
    )
    yield (
        "eight nodes with two rounds learn too little to be evidence",
        not beats_bigrams(eight[-1], bigrams),
    )
    rows = zip(*(projected.all(every) for every in (10, 30, 100, 300, 1000)), strict=True)
    yield "no projected row is quickest at 1,000 steps", all(days[-1] > min(days) for days in rows)


VERDICT = Verdict(
    "The loss rises with the interval, and faster with more nodes; whether there is a cliff can't "
    "be told at this size. For a 1B model, the law's best guess is a sync every few hundred "
    "steps or sooner.",
    "trained, projected",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
STEPS, BATCH = scenario.size(4, 1000, 12_000), 16  # the batch is of all the nodes together
NODES = scenario.size([2], [2, 8], [2, 4, 8, 16])
INTERVALS = scenario.size([2], [10, 100, 500], [10, 30, 100, 300, 1000, 3000])
GPT, TRIALS = scenario.gpt(), 6
BIGRAMS = ns.tasks.bigram_loss(GPT)


def cluster(nodes):
    return ns.Cluster(nodes * [ns.Node("RTX 4090", "home-cable")])


def gpt(nodes, lr):
    return GPT.replace(lr=lr, batch_size=BATCH // nodes)


budget = {"task": gpt, "cluster": cluster, "steps": STEPS, "eval_every": STEPS, "trials": TRIALS}
exact = scenario.tuned(algorithm=ddp(), nodes=[1], search={"lr": (3e-3, 3e-2)}, **budget)
grid = scenario.tuned(
    algorithm=diloco(),
    nodes=NODES,
    every=INTERVALS,
    lr=exact["lr"][0],
    search={"outer_lr": (0.6, 1.6), "momentum": (0.0, 0.9)},
    **budget,
)
grid["drift"] = [run.drift["drift"].max() for run in grid["run"]]
table = pd.concat([exact.assign(every=1, drift=0.0), grid], ignore_index=True)
table["above"] = 100 * (table["final_loss"] / exact["final_loss"].mean() - 1)
summary = table.groupby(["nodes", "every"]).agg(
    loss=("final_loss", spread),
    **{"% above one node": ("above", partial(spread, digits=1))},
    drift=("drift", "mean"),
    settings=("settings", "first"),
)
summary.loc[("bigrams", ""), "loss"] = f"{BIGRAMS:.3f}"
scenario.show(
    f"Trained: DiLoCo on a GPT of {GPT.workload.parameters:,} parameters, for {STEPS:,} steps of "
    f"{BATCH} sequences over all the nodes. All have the inner rate that was tuned on one node.",
    summary,
)


def project(link, nodes, every):
    """The quicker of two methods, each at the quicker of two batches."""
    options = [
        projection.days_to_match(projection.timed(method, link, batch, nodes=nodes), method, batch)
        for method in (diloco(every=every, compress="fp4"), sparse_loco(every=every))
        for batch in projection.BATCHES[:2]
    ]
    return {"days": min(option["days"] for option in options)}


LINKS = scenario.size(["home-cable"], *2 * [["infiniband-hdr", "home-fibre", "home-cable"]])
projected = scenario.sweep(
    project,
    link=LINKS,
    nodes=scenario.size([2], [2, 8, 32], [2, 4, 8, 16, 32, 64]),
    every=scenario.size([10], *2 * [[10, 30, 100, 300, 1000]]),
)
scenario.show(
    "Projected: the days that a 1B model on RTX 4090s takes to the loss that data parallelism gets "
    "from 20B tokens, by the steps between syncs. Each is the quicker of DiLoCo in 4 bits and "
    "SparseLoCo.",
    projected.pivot_table("days", ["link", "nodes"], "every", sort=False),
)

figure, axes = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
for ax, value in zip(axes[0], ["final_loss", "drift"], strict=False):
    ns.plot.heatmap(grid, x="every", y="nodes", value=value, ax=ax)
lines = grid.assign(nodes=grid["nodes"].map("{} nodes".format))
ns.plot.curves(lines, x="every", by="nodes", title="Loss against the interval", ax=axes[0, 2])
axes[0, 2].axhline(exact["final_loss"].mean(), color="black", linestyle=":", label="one node")
axes[0, 2].axhline(BIGRAMS, color="0.6", linestyle="--", label="bigrams")
axes[0, 2].legend(frameon=False, fontsize=9)
for ax, (link, rows) in zip(axes[1], projected.groupby("link", sort=False), strict=False):
    ns.plot.heatmap(rows, x="every", y="nodes", value="days", title=f"Projected: {link}", ax=ax)
scenario.finish(figure)
