"""Claim 9: small subsets of the weights, shared often enough, may gain more than they lose."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, spread
from verdicts import Verdict, beats_bigrams

import netsim as ns
from netsim.algorithms import local_sgd, sparse_averaging, train_apart


def conditions(losses, baseline):
    pairs = [losses.all(fraction, "loss") for fraction in (0.01, 0.1)]
    learned = [beats_bigrams(loss, baseline["bigrams", "loss"]) for pair in pairs for loss in pair]
    yield "no run that shares a tenth or less is 5% below the bigrams", not any(learned)
    yield (
        "at equal traffic the two schedules are within 2%",
        all(max(pair) < 1.02 * min(pair) for pair in pairs),
    )


VERDICT = Verdict(
    "Can't be told at this size: no run that shares a fraction beats a table of letter pairs by a "
    "clear margin. In these short runs small subsets do about as well as local SGD at equal "
    "traffic.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES, STEPS = scenario.size((2, 4), (4, 200), (8, 4000))
FRACTIONS = scenario.size([0.25, 1.0], [0.01, 0.1, 1.0], [0.001, 0.005, 0.02, 0.1, 1.0])
GPT = scenario.short_gpt()
TUNING = {"search": {"lr": (1e-3, 0.1)}, "trials": 6}
METHODS = {  # at equal traffic
    "a part, each step": lambda fraction: sparse_averaging(fraction=fraction),
    "all, now and then": lambda fraction: local_sgd(every=round(1 / fraction)),
    "one node": lambda fraction: train_apart(),
}


def train(method, fraction, lr, seed):
    nodes = 1 if method == "one node" else NODES
    cluster, steps = ns.Cluster(nodes * [ns.Node("RTX 4090", "home-cable")]), STEPS * NODES // nodes
    algorithm, task = METHODS[method](fraction), GPT.replace(lr=lr)
    return ns.simulate(algorithm, task, cluster, steps=steps, seed=seed, eval_every=steps)


shared = scenario.tuned(train, **TUNING, fraction=FRACTIONS, method=list(METHODS)[:2])
alone = scenario.tuned(train, **TUNING, fraction=[0], method=["one node"])
table = pd.concat([alone, shared], ignore_index=True)
summary = table.groupby(["fraction", "method"]).agg(
    loss=("final_loss", spread), settings=("settings", "first")
)
scenario.show(
    f"Trained: the loss of a character GPT on {NODES} nodes, {STEPS:,} steps each.",
    summary,
)

figure, ax = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
table["fraction"] = table["fraction"].where(table["fraction"] > 0)  # one node is drawn as a level
ns.plot.curves(table, x="fraction", by="method", ax=ax)
ax.set_xlabel("Fraction of the weights averaged per step")
scenario.show_bigrams(GPT)
scenario.finish(figure)
