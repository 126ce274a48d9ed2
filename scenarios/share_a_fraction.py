"""Claim 9: small subsets of the weights, shared often enough, may gain more than they lose."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario
from experiment import OUTER, Experiment
from verdicts import Verdict, beats_bigrams

import netsim as ns
from netsim.algorithms import ddp, diloco, sparse_averaging


def conditions(table):
    *losses, bigrams = table.all("loss")
    yield "every run is 5% below the bigrams", all(beats_bigrams(each, bigrams) for each in losses)
    pairs = [table.all(fraction, "loss") for fraction in (0.01, 0.001)]
    yield (
        "at either fraction, SPARTA and DiLoCo end within 3% of each other",
        all(max(pair) < 1.03 * min(pair) for pair in pairs),
    )
    hundredth = table[0.01, "SPARTA", "k tokens to target"] / table[1, "k tokens to target"]
    yield "at a hundredth, SPARTA needs 1.5 to 2.5 times DDP's tokens", 1.5 < hundredth < 2.5


VERDICT = Verdict(
    "Yes, but no more than syncing seldom does: at equal traffic the two end at about the same "
    "loss. On a small model, a hundredth of the traffic costs about twice the tokens.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES, TOKENS = scenario.size((2, 512), (4, 768_000), (8, 3_072_000))
FRACTIONS = scenario.size([0.5], [0.01, 0.001], [0.1, 0.02, 0.005, 0.001])

experiment = Experiment(scenario, TOKENS, trials=8, margin=0.15)
exact = experiment.tuned(ddp(), NODES).assign(fraction=1.0, method="DDP")
rows = []
for fraction in FRACTIONS:
    sparse = experiment.tuned(sparse_averaging(fraction=fraction), NODES)
    seldom = experiment.tuned(diloco(every=round(1 / fraction)), NODES, OUTER)
    rows.append(sparse.assign(fraction=fraction, method="SPARTA"))
    rows.append(seldom.assign(fraction=fraction, method="DiLoCo"))
experiment.show(
    f"a small GPT on {NODES} nodes, by the fraction of the weights that is sent for each step",
    pd.concat([exact, *rows]),
    ["fraction", "method"],
)

figure, ax = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
ns.plot.curves(pd.concat(rows, ignore_index=True), x="fraction", by="method", ax=ax)
ax.axhline(exact["final_loss"].mean(), color="black", linestyle=":", label="DDP")
ax.axhline(experiment.bigrams, color="0.6", linestyle="--", label="bigrams")
ax.legend(frameon=False, fontsize=9)
ax.set_xlabel("Fraction of the weights sent for each step")
scenario.finish(figure)
