"""Claim 8: give each worker its own part of the weights, so that updates never overlap."""

import matplotlib.pyplot as plt
from common import Scenario, spread
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import local_sgd, subspaces


def conditions(losses, baseline):
    _, averaging, *partitions = losses.all("loss")
    learned = [
        beats_bigrams(loss, baseline["bigrams", "loss"]) for loss in (averaging, *partitions)
    ]
    yield "no run on several nodes is 5% below the bigrams", not any(learned)
    yield (
        "averaging is ahead of every partition",
        all(below(averaging, loss) for loss in partitions),
    )


VERDICT = Verdict(
    "Can't be told at this size: no run on several nodes beats a table of letter pairs by a clear "
    "margin. In these short runs every partition is behind plain averaging.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES = scenario.size(2, 4, 8)
STEPS, EVERY = scenario.size((2, 1), (160, 10), (4000, 25))
GPT = scenario.short_gpt()
METHODS = {
    "one node": local_sgd(every=STEPS),
    "averaging": local_sgd(every=2 * EVERY),  # an all-reduce sends twice what gathering parts does
    **{
        f"{by}, {'redrawn' if redraw else 'fixed'}": subspaces(by=by, every=EVERY, redraw=redraw)
        for by in ("random", "neuron", "layer")
        for redraw in (False, True)
    },
    "layer, joined once": subspaces(by="layer", every=STEPS),
}


def train(method, lr, seed):
    nodes = 1 if method == "one node" else NODES
    task, cluster = GPT.replace(lr=lr), ns.Cluster(nodes * [ns.Node("RTX 4090", "home-cable")])
    steps = STEPS * NODES // nodes
    return ns.simulate(METHODS[method], task, cluster, steps=steps, seed=seed, eval_every=steps)


table = scenario.tuned(train, search={"lr": (5e-4, 5e-2)}, trials=6, method=list(METHODS))
table["MB sent"] = table["bytes_sent"] / 1e6
scenario.show(
    f"Trained: a character GPT on {NODES} nodes, {STEPS:,} steps each. They share their parts "
    f"every {EVERY} steps, or average all the weights every {2 * EVERY}.",
    table.groupby("method", sort=False).agg(
        **{
            "loss": ("final_loss", spread),
            "settings": ("settings", "first"),
            "MB sent": ("MB sent", "mean"),
        }
    ),
)

figure, ax = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
parts = table["method"].str.extract(r"(?P<part>\w+), (?P<line>.+)")  # the others become levels
table = table.assign(part=parts["part"], line=parts["line"].fillna(table["method"]))
ns.plot.curves(table, x="part", by="line", ax=ax)
ax.set_xlabel("What is dealt out")
scenario.show_bigrams(GPT)
scenario.finish(figure)
