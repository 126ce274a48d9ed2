"""Claim 3: you can't copy a model, train the copies on different data, and merge them once."""

from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario
from experiment import Experiment
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
from netsim.algorithms import ddp, merge_once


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
