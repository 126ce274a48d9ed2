"""Claim 3: you can't copy a model, train the copies on different data, and merge them once."""

from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario
from experiment import Experiment
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import ddp, merge_once


def conditions(table):
    alone, bigrams = table["one copy alone", "loss"], table["bigrams", "loss"]
    yield "one copy alone is 5% below the bigrams", beats_bigrams(alone, bigrams)
    one, several = (table[f"merged, {case}", "loss"] for case in ("one start", "several starts"))
    yield "the merge from one start is behind that copy", below(alone, one)
    yield "the merge from several starts is worse than the bigrams", below(bigrams, several)
    late = "merged, 50% together"
    yield "after half the run together, the merge is ahead of it", below(table[late, "loss"], alone)
    yield "that merge ends within 6% of DDP", table[late, "% above the first"].high < 6


VERDICT = Verdict(
    "Right for copies that part at the start: their merge is worse than one copy alone. Copies "
    "that first train together for half the run merge well, a few percent behind DDP.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
COPIES, TOKENS = scenario.size((2, 512), (4, 768_000), (4, 3_072_000))
SHARES = scenario.size([0.5], *2 * [[0.1, 0.5]])
SCALE = {"scale": (0.5, 2.0)}


@ns.algorithm
async def branch(worker, *, together=0.5, scale=1.0):
    """Sync every step for a share of the run. Then train apart, and merge once."""
    while worker.progress < together:
        await worker.step(await worker.all_reduce(await worker.gradient()))
    base = worker.params.clone()
    while worker.training:
        await worker.train()
    worker.params[:] = base + scale * await worker.all_reduce(worker.params - base)


experiment = Experiment(scenario, TOKENS, trials=8)
quarter = replace(experiment, tokens=TOKENS // COPIES)
rows = {
    "DDP": experiment.tuned(ddp(), COPIES),
    "one copy alone": quarter.tuned(ddp(), 1, batches=(2, 4, 8)),
    "merged, several starts": experiment.tuned(merge_once(same_start=False), COPIES, SCALE),
    "merged, one start": experiment.tuned(merge_once(), COPIES, SCALE),
}
for share in SHARES:
    rows[f"merged, {share:.0%} together"] = experiment.tuned(branch(together=share), COPIES, SCALE)
table = pd.concat(each.assign(method=name) for name, each in rows.items())
experiment.show(f"{COPIES} copies of a small GPT, each with its own share", table, ["method"])

figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
experiment.draw(table, "method", ax)
scenario.finish(figure)
