"""Claim 8: give each worker its own part of the weights, so that updates never overlap."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario
from experiment import OUTER, Experiment
from verdicts import Verdict, beats_bigrams, below

from netsim.algorithms import diloco, subspaces


def conditions(table):
    averaging, *partitions, once, bigrams = table.all("loss")
    yield (
        "every partition that syncs is 5% below the bigrams",
        all(beats_bigrams(loss, bigrams) for loss in partitions),
    )
    yield (
        "at equal traffic, DiLoCo is ahead of each",
        all(below(averaging, loss) for loss in partitions),
    )
    rival = table["DiLoCo", "k tokens to target"]
    others = [table[f"by {part}", "k tokens to target"] for part in ("weight", "neuron", "layer")]
    yield "each needs over 1.3 times its tokens", all(each > 1.3 * rival for each in others)
    yield "layers that are joined only once are worse than the bigrams", below(bigrams, once)


VERDICT = Verdict(
    "It learns, but it does not pay: at equal traffic every partition is behind DiLoCo, in which "
    "all train all the weights. Layers that are trained apart and joined once fail.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES, TOKENS, EVERY = scenario.size((2, 512, 1), (4, 768_000, 10), (8, 3_072_000, 10))
DEALT = {"lr": (7e-4, 2e-2), "redraw": [False, True]}
METHODS = {  # the algorithm, and what is searched beside the rate and the batch
    "DiLoCo": (diloco(every=2 * EVERY), OUTER),  # an all-reduce sends twice what gathering does
    "by weight": (subspaces(by="random", every=EVERY), DEALT),
    "by neuron": (subspaces(by="neuron", every=EVERY), DEALT),
    "by layer": (subspaces(by="layer", every=EVERY), DEALT),
    "by layer, joined once": (subspaces(by="layer", every=TOKENS), {"lr": (1e-4, 1e-2)}),
}

experiment = Experiment(scenario, TOKENS, trials=8, margin=0.15)
table = pd.concat(
    experiment.tuned(algorithm, NODES, search).assign(method=name)
    for name, (algorithm, search) in METHODS.items()
)
experiment.show(
    f"a small GPT on {NODES} nodes, which share their parts every {EVERY} steps, or with DiLoCo "
    f"all the weights every {2 * EVERY}",
    table,
    ["method"],
)

figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
experiment.draw(table, "method", ax)
scenario.finish(figure)
