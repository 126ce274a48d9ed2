"""Claim 10: synchronous peer-to-peer averaging may work with very large batches."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, ranged
from experiment import Experiment
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import ddp, gossip
from netsim.demo import projection


def conditions(trained, best, by_batch):
    small, middling, large = (trained[batch, "k tokens to target"] for batch in (8, 32, 128))
    learned = beats_bigrams(trained[128, "loss"], trained["bigrams", "loss"])
    yield "even at its largest batch, the small model is 5% below the bigrams", learned
    yield (
        "four times its batch costs under a quarter more tokens, and sixteen times over half more",
        middling < 1.25 * small and large > 1.5 * small,
    )
    alone = best["none", "days"]
    fibre = best["home-fibre-gigabit", "all-reduce", "days"]
    yield (
        "on gigabit fibre, all-reduce at its quickest batch is ahead of one node",
        below(fibre, alone),
    )
    yield (
        "that batch is at least twice one node's",
        best["home-fibre-gigabit", "all-reduce", "batch"] >= 2 * best["none", "batch"],
    )
    plain = [best["home-cable", method, "days"] for method in ("all-reduce", "gossip, at best")]
    yield (
        "on cable, all-reduce and gossip are behind one node at every batch",
        all(below(alone, days) for days in plain),
    )
    yield "no method is quickest at a batch above 8M tokens", max(best.all("batch")) <= 8
    yield (
        "on cable, PowerSGD is ahead of one node if it costs no loss",
        below(best["home-cable", "PowerSGD, at best", "days"], alone),
    )


VERDICT = Verdict(
    "On gigabit fibre, yes: a large batch lets eight homes beat one node. On cable no batch is "
    "enough without compression, since a batch past a few million tokens wastes more than it "
    "saves.",
    "trained, projected",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
BATCHES = scenario.size(projection.BATCHES[:2], *2 * [projection.BATCHES])
LINKS = scenario.size(["home-cable"], *2 * [["home-fibre-gigabit", "home-fibre", "home-cable"]])
METHODS = {  # the algorithm, and the one whose loss the law gives it
    "all-reduce": (ddp(), ddp()),
    "DeMo": (ddp(compress="demo"), ddp(compress="demo")),
    "PowerSGD, at best": (ddp(compress="powersgd", bucket="1 GiB"), ddp()),
    "gossip, at best": (gossip(), ddp()),
}
SEQUENCES = scenario.size([2], [8, 32, 128], [8, 16, 32, 64, 128, 256])

experiment = Experiment(scenario, scenario.size(512, 768_000, 3_072_000), trials=6, margin=0.15)
trained = pd.concat(
    experiment.tuned(ddp(), 1, {"lr": (3e-3, 6e-2)}, batches=[batch]).assign(batch=batch)
    for batch in SEQUENCES
)
experiment.show("a small GPT, by the sequences in a step", trained, ["batch"])


def project(link, method, batch):
    algorithm, like = method
    return projection.days_to_match(projection.timed(algorithm, link, batch, rounds=3), like, batch)


alone = ns.plan("1B", nodes=1, gpu=projection.GPU, link="home-cable", tokens=projection.TOKENS).best
table = scenario.sweep(project, link=LINKS, method=METHODS, batch=BATCHES)
table["batch"] /= 2**20
table["text"] = [ranged(row.days, row.low, row.high) for row in table.itertuples()]
best = table.loc[table.groupby(["link", "method"], sort=False)["days"].idxmin()]
best = best.set_index(["link", "method"])[["batch", "text"]].set_axis(["batch", "days"], axis=1)
one = ranged(alone.days_to_match, alone.match_low, alone.match_high)
best.loc[("none", "one node"), :] = alone.batch / 2**20, one
scenario.show(
    "Projected: the days that a 1B model on 8 RTX 4090s takes to the loss that the best batch gets "
    "from 20B tokens, at each method's quickest batch, in units of 2²⁰ tokens. Every step syncs.",
    best,
)
scenario.show(
    "Projected: the same days, by the batch.",
    table.pivot_table("days", ["link", "method"], "batch", sort=False).rename(
        columns="{:g}".format
    ),
)

figure = plt.figure(figsize=(12, 4.6), layout="constrained")
axes = figure.subplots(1, len(LINKS), sharey=True, squeeze=False)[0]
for ax, (link, own) in zip(axes, table.groupby("link", sort=False), strict=True):
    for method, rows in own.groupby("method", sort=False):
        ax.plot(rows["batch"], rows["days"], "o-", label=method)
        ax.fill_between(rows["batch"], rows["low"], rows["high"].clip(upper=1e4), alpha=0.12)
    ax.axhline(alone.days_to_match, color="black", linestyle=":", label="one node")
    ax.set(xscale="log", yscale="log", ylim=(1, 1000), title=link)
    ax.set(xlabel="Batch, in 2²⁰ tokens", ylabel="Days to the same loss")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.label_outer()
figure.suptitle("Projected: a 1B model on 8 homes that sync every step", weight="bold")
figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=5, frameon=False)
scenario.finish(figure)
