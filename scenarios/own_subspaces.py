"""Claim 8: give each worker its own part of the weights, so that updates never overlap."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario
from experiment import OUTER, Experiment
from verdicts import Verdict, beats_bigrams, below

from netsim.algorithms import ddp, diloco, subspaces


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
NODES, TOKENS, EVERY = scenario.size((2, 512, 1), (4, 768_000, 10), (8, 3_072_000, 10))
DEALT = {"lr": (7e-4, 2e-2), "redraw": [False, True]}
METHODS = {  # the algorithm, and what is searched beside the rate and the batch
    "DDP": (ddp(), {}),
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
