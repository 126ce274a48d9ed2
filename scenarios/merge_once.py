"""Claim 3: you can't copy a model, train the copies on different data, and merge them once."""

from statistics import fmean

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, spread
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import train_apart


def conditions(losses, baseline):
    one, several = (
        losses[400, f"merged, {case}", "loss"] for case in ("one start", "several starts")
    )
    copy = losses[400, "merged, one start", "a copy alone"]
    yield (
        "no merged model is 5% below the bigrams",
        not beats_bigrams(one, baseline["bigrams", "loss"]),
    )
    yield "after 400 steps, the merge from one start is no better than a copy", not below(one, copy)
    yield "the merge from several starts is worse than that from one", below(one, several)


VERDICT = Verdict(
    "Can't be told at this size: the copies hardly beat a table of letter pairs. In these short "
    "runs a merge from one start gains nothing, and one from several starts fails.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
COPIES = 4
LENGTHS = scenario.size([2, 4], [25, 100, 400], [100, 400, 1600, 6400])
GPT = scenario.short_gpt()
RATES = {"lr": (1e-3, 0.1)}
METHODS = {  # the nodes, and whether they start from the same weights
    "merged, one start": (COPIES, True),
    "merged, several starts": (COPIES, False),
    "one node": (1, True),
}


def train(method, steps, lr, seed):
    nodes, same_start = METHODS[method]
    task, cluster = GPT.replace(lr=lr), ns.Cluster(nodes * [ns.Node("RTX 4090", "home-cable")])
    steps = steps * COPIES // nodes
    algorithm = train_apart(same_start=same_start)  # its final loss is that of the copies' mean
    run = ns.simulate(algorithm, task, cluster, steps=steps, seed=seed, eval_every=steps)
    return {"run": run, "copy": fmean(ns.merging.loss(task, c) for c in run.replicas.values())}


table = scenario.tuned(train, search=RATES, trials=6, method=list(METHODS), steps=LENGTHS)
scenario.show(
    f"Trained: {COPIES} copies of a character GPT, each on its own share of the text, for so many "
    f"steps each. One node takes {COPIES} times the steps.",
    table.groupby(["steps", "method"]).agg(
        **{
            "loss": ("final_loss", spread),
            "a copy alone": ("copy", spread),
            "settings": ("settings", "first"),
        }
    ),
)

copies = table[table["method"] == "merged, one start"]
copies = copies.assign(method="a copy alone, one start", final_loss=copies["copy"])
figure, ax = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
ns.plot.curves(pd.concat([table, copies], ignore_index=True), x="steps", by="method", ax=ax)
ax.set_xlabel("Steps of each copy before the merge")
scenario.show_bigrams(GPT)
scenario.finish(figure)
