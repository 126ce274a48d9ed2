"""Claim 4: averaging works until the copies diverge. How many nodes, and for how long?"""

import math
from itertools import pairwise

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, ranged
from experiment import OUTER, Experiment
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import ddp, diloco, sparse_loco
from netsim.demo import projection


def conditions(trained, projected):
    *losses, bigrams = trained.all("loss")
    yield "every run is 5% below the bigrams", all(beats_bigrams(each, bigrams) for each in losses)
    two, eight = (trained.all(nodes, "% above the first") for nodes in (2, 8))
    yield "two nodes lose under 4% at 384 steps", two[0].high < 4
    yield "eight lose under 5% at 24 steps, and over 15% at 1,536", eight[0] < 5 and eight[3] > 15
    yield "at an equal interval, eight lose more than two", all(map(below, two, eight[2:]))
    rises = [later - sooner for sooner, later in pairwise(eight)]
    yield (
        "on eight, each fourfold interval adds to the loss, and none twice what another does",
        0 < max(rises) < 2 * min(rises),
    )
    rows = zip(*(projected.all(every) for every in (10, 30, 100, 300, 1000)), strict=True)
    yield (
        "in no projected row is the range at 1,000 steps apart from the quickest",
        not any(below(min(days), days[-1]) for days in rows),
    )


VERDICT = Verdict(
    "On a small model, two nodes bear hundreds of steps between syncs, and eight only a few dozen. "
    "Tuned for each interval, their loss rises steadily, with no cliff up to 1,536 steps. For a 1B "
    "model the law can't tell which interval is best.",
    "trained, projected",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
TOKENS = scenario.size(512, 1_536_000, 3_072_000)
INTERVALS = scenario.size(  # for each number of nodes
    {2: [2]},
    {2: [384, 1536], 8: [24, 96, 384, 1536]},
    {nodes: [6, 24, 96, 384, 1536] for nodes in (2, 4, 8, 16)},
)

experiment = Experiment(scenario, TOKENS, trials=10, margin=0.2)
exact = experiment.tuned(ddp(), 1).assign(nodes=1, every=1)
grid = pd.concat(
    (
        experiment.tuned(diloco(every=every), nodes, OUTER).assign(nodes=nodes, every=every)
        for nodes, intervals in INTERVALS.items()
        for every in intervals
    ),
    ignore_index=True,
)
grid["rounds"] = [math.ceil(row.run.steps / row.every) for row in grid.itertuples()]
experiment.show(
    "DiLoCo on a small GPT, by the steps between syncs",
    pd.concat([exact, grid]),
    ["nodes", "every"],
    rounds=("rounds", "mean"),
)


def project(link, nodes, every):
    """The quicker of two methods, each at the quicker of two batches."""
    options = [
        projection.days_to_match(projection.timed(method, link, batch, nodes=nodes), method, batch)
        for method in (diloco(every=every, compress="fp4"), sparse_loco(every=every))
        for batch in projection.BATCHES[:2]
    ]
    return min(options, key=lambda option: option["days"])


LINKS = scenario.size(["home-cable"], *2 * [["infiniband-hdr", "home-fibre", "home-cable"]])
projected = scenario.sweep(
    project,
    link=LINKS,
    nodes=scenario.size([2], [2, 8, 32], [2, 4, 8, 16, 32, 64]),
    every=scenario.size([10], *2 * [[10, 30, 100, 300, 1000]]),
)
projected["text"] = [ranged(row.days, row.low, row.high) for row in projected.itertuples()]
scenario.show(
    "Projected: the days that a 1B model on RTX 4090s takes to the loss that data parallelism gets "
    "from 20B tokens, by the steps between syncs. Each is the quicker of DiLoCo in 4 bits and "
    "SparseLoCo.",
    projected.pivot_table("text", ["link", "nodes"], "every", aggfunc="first", sort=False),
)

figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
first, *others = axes.flat
lines = grid.assign(nodes=grid["nodes"].map("{} nodes".format))
ns.plot.curves(lines, x="every", by="nodes", title="Loss against the interval", ax=first)
first.axhline(exact["final_loss"].mean(), color="black", linestyle=":", label="one node")
first.axhline(experiment.bigrams, color="0.6", linestyle="--", label="bigrams")
first.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(0, 0.93))
for ax, (link, rows) in zip(others, projected.groupby("link", sort=False), strict=False):
    ns.plot.heatmap(rows, x="every", y="nodes", value="days", title=f"Projected: {link}", ax=ax)
scenario.finish(figure)
