"""Claim 16: millions of idle GPUs could train an open model, at perhaps ten times the energy."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, ranged
from experiment import Experiment
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import ddp, sparse_loco
from netsim.demo.projection import BATCHES, GPU, MODEL, TOKENS, days_to_match, timed


def conditions(trained, others, crowds, compressed):
    *losses, bigrams = trained.all("loss")
    yield (
        "on four nodes, the small model is 5% below the bigrams",
        beats_bigrams(losses[1], bigrams),
    )
    one, four, sixteen = (trained[nodes, "k tokens to target"] for nodes in (1, 4, 16))
    yield (
        "more nodes need more tokens: sixteen over twice as many as four",
        below(one, four) and sixteen.low > 2 * four.high,
    )
    yield "offered 1,024 volunteers, no best plan uses 100", max(crowds.all("used")) < 100
    alone = others["one RTX 4090, always on", "days"]
    days = crowds.all("days")
    yield (
        "every crowd takes under a week, and is ahead of one GPU",
        all(each < 7 and below(each, alone) for each in days),
    )
    yield (
        "each needs 1.5 to 4.5 times the data centre's energy",
        all(1.5 < each < 4.5 for each in crowds.all("× energy")),
    )


VERDICT = Verdict(
    "A 1B model has work for dozens of volunteers, not millions. They are projected to reach a "
    "data centre's loss in a few days, for two to four times its energy. Whether millions could "
    "train a far larger model can't be told.",
    "trained, projected",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
CROWDS = scenario.size([2], [8, 32, 1024], [8, 32, 128, 1024, 4096])
LINKS = scenario.size(["home-cable"], *2 * [["home-cable", "home-fibre"]])
PRESENCE = {"always on": {}, "come and go": {"stay": "8 h", "away": "4 h"}}
PRESENCE = scenario.size({"always on": {}}, PRESENCE, PRESENCE)
TRIED = BATCHES[: scenario.size(1, 5, 5)]
HOME = ns.Prices(per_kwh=0.2, host_power=100)
RENTED = ns.Prices(per_kwh=0, per_gpu_hour=2.5, host_power=2000)
BATCH = 256  # sequences in a step: the law's best for these tokens
REPLICAS = scenario.size([2], [4, 16], [4, 16, 64])
SEARCH = {"outer_lr": (0.25, 1.6), "every": [5, 15, 45]}

experiment = Experiment(scenario, scenario.size(512, 768_000, 3_072_000), trials=8, margin=0.15)
rows = [experiment.tuned(ddp(), 1).assign(nodes=1)]
rows += [experiment.tuned(sparse_loco(), nodes, SEARCH).assign(nodes=nodes) for nodes in REPLICAS]
experiment.show("a small GPT on one node, and with SparseLoCo on more", pd.concat(rows), ["nodes"])


def every_step(cluster, prices):
    """The days, energy and cost of all the tokens, at the pace of two steps."""
    task = ns.tasks.transformer(**MODEL, batch_size=2, accumulate=BATCH // (2 * cluster.workers))
    run = ns.simulate(ddp(), task, cluster, steps=2)
    cost, runs = run.cost(prices), TOKENS / run.tokens
    return {"days": run.seconds * runs / 86400, "kWh": cost.kwh * runs, "cost": cost.total * runs}


def volunteer(link, presence, offered):
    """The best plan. Its energy and cost include the tokens that make up its loss."""
    plans = ns.plan("1B", nodes=offered, gpu=GPU, link=link, tokens=TOKENS, prices=HOME, **presence)
    best = plans.best
    days = {"days": best.days_to_match, "low": best.match_low, "high": best.match_high}
    return days | {
        "used": best.nodes,
        "best plan": f"`{best.algorithm}`",
        "kWh": best.kwh * best.days_to_match / best.days,
        "cost": best.cost * best.days_to_match / best.days,
    }


def compress(link, nodes):
    """At its quickest batch, if compression cost no loss and only the batch did."""
    options = []
    for batch in TRIED:
        run = timed(ddp(compress="powersgd", bucket="1 GiB"), link, batch, rounds=2, nodes=nodes)
        days, cost = days_to_match(run, ddp(), batch)["days"], run.cost(HOME)
        runs = days * 86400 / run.seconds
        options.append({"days": days, "kWh": cost.kwh * runs, "cost": cost.total * runs})
    return min(options, key=lambda option: option["days"])


server = ns.Node("H100", "infiniband-ndr", gpus=8, nics=8, interconnect="nvlink-4")
PLACES = {
    "data centre, 64 H100s": (ns.Cluster(8 * [server]), RENTED),
    "one RTX 4090, always on": (ns.Cluster([ns.Node(GPU, LINKS[0])]), HOME),
}
others = scenario.sweep(lambda machines: every_step(*machines), machines=PLACES)
crowds = scenario.sweep(volunteer, link=LINKS, presence=PRESENCE, offered=CROWDS)
compressed = scenario.sweep(compress, link=LINKS, nodes=scenario.size([2], [32, 128], [32, 128]))
for table in (others, crowds, compressed):
    table["× energy"] = table["kWh"] / others["kWh"][0]
FIGURES = ["days", "kWh", "cost", "× energy"]
scenario.show(
    "Projected: a 1B model on 20B tokens, with data parallelism at its best batch.",
    others[["machines", *FIGURES]],
)
scenario.show(
    "Projected: volunteers' RTX 4090s reach that same loss, with the best plan of `ns.plan`.",
    crowds[["link", "presence", "offered", "used", "best plan", *FIGURES]].assign(
        days=[ranged(row.days, row.low, row.high) for row in crowds.itertuples()]
    ),
)
scenario.show(
    "Projected, at best: PowerSGD on every step, if it costs no loss and nobody leaves.",
    compressed[["link", "nodes", *FIGURES]],
)

figure, axes = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
for ax, name in zip(axes, ("days", "kWh"), strict=True):
    for key, rows in crowds.groupby(["link", "presence"]):
        ax.plot(rows["offered"], rows[name], "o-", label=", ".join(key))
    for label, level, dash in zip(others["machines"], others[name], "-:", strict=True):
        ax.axhline(level, color="black", linestyle=dash, label=label)
    ax.set(xscale="log", xlabel="Volunteers on offer", ylabel=f"{name} to the same loss")
    ax.xaxis.set_major_formatter("{x:,g}")
axes[0].set_yscale("log")
axes[0].yaxis.set_major_formatter("{x:,g}")
axes[1].set_ylim(bottom=0)
figure.suptitle("Projected: a 1B model, with the best plan for each crowd", weight="bold")
figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
scenario.finish(figure)
