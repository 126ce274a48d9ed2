"""Claim 6: merging works from one base on similar tasks. Unrelated models can't be summed."""

from copy import deepcopy
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from common import Scenario, spread
from torch.utils.data import TensorDataset
from verdicts import Verdict, below

import netsim as ns
from netsim.algorithms import train_apart


def conditions(table):
    def best(tasks):
        return min(
            table[tasks, f"one base, {how}", "loss"] for how in ("averaged", "task arithmetic")
        )

    same, similar, dissimilar = map(best, ("the same", "similar", "dissimilar"))
    right = table["the same", "one base, averaged", "% right"]
    yield "on one task, the mean from one base reads over 90% of the digits", right > 90
    rises = below(same, similar) and below(similar, dissimilar)
    yield "the loss of the best merge from one base rises as the tasks differ", rises
    unrelated = table["the same", "unrelated, averaged", "loss"]
    yield (
        "on one task, the mean of unrelated models has over twice that loss",
        unrelated.low > 2 * same.high,
    )
    matched = table["the same", "unrelated, matched", "% right"]
    yield "once they are matched, it reads over 90% too", matched > 90


VERDICT = Verdict(
    "Partly: a merge is good when the fine-tunes' task is the same, and falls behind as the tasks "
    "differ. The mean of unrelated models is poor, but these small ones merge well once their "
    "hidden units are matched.",
    "trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT, tuning_seeds=2)
BASE_STEPS, SAMPLES = scenario.size((2, 64), (200, 3200), (2000, 32_000))
DIGITS = ns.tasks.digits(width=scenario.size(8, 64, 512))
TASKS = {  # each is two ways to alter the images
    "the same": 2 * [lambda images: images.roll(1, -1)],
    "similar": [lambda images: images.roll(1, -1), lambda images: images.roll(1, -2)],
    "dissimilar": [lambda images: images.flip(-2), lambda images: 1 - images.mT],
}
CHOSEN = list(TASKS)[: scenario.size(1, 3, 3)]
SEARCH = {"lr": (1e-3, 0.05), "batch_size": [16, 32, 64]}
SCALED = "one base, task arithmetic"
UNSCALED = ["one base, averaged", "unrelated, averaged", "unrelated, matched"]
UNSCALED += ["one fine-tune alone", "one node on both"]


def altered(changes):
    """The digits, once with each change."""

    def data(part):
        images, labels = part.tensors
        return TensorDataset(torch.cat([f(images) for f in changes]), labels.repeat(len(changes)))

    return DIGITS.replace(train=data(DIGITS.train), test=data(DIGITS.test))


def train(task, steps, seed):
    node = ns.Cluster([ns.Node("RTX 4090", "home-cable")])
    return ns.simulate(train_apart(), task, node, steps=steps, seed=seed, eval_every=steps).model


SEEDS = [*scenario.seeds, *scenario.tuning_seeds]
BASES = {seed: [train(DIGITS, BASE_STEPS, s) for s in (seed, seed + 1000)] for seed in SEEDS}


def fine_tune(base, changes, lr, batch_size, seed):
    task = altered(changes).replace(model=lambda: deepcopy(base).train())
    steps = SAMPLES * len(changes) // batch_size
    return train(task.replace(lr=lr, batch_size=batch_size), steps, seed)


def merge(tasks, method, lr, batch_size, seed, scale=None):
    changes, (base, unrelated) = TASKS[tasks], BASES[seed]
    both = altered(changes)
    if method.startswith(("one base", "unrelated")):
        first = fine_tune(base, changes[:1], lr, batch_size, seed)
        other = unrelated if method.startswith("unrelated") else base
        second = fine_tune(other, changes[1:], lr, batch_size, seed + 1000)
        if method == "unrelated, matched":
            second = ns.merging.match_units(both, second, to=first)
        if method == SCALED:
            merged = ns.merging.add_differences(base, [first, second], scale=scale)
        else:
            merged = ns.merging.average([first, second])
    else:
        own = changes if method == "one node on both" else changes[:1]
        merged = fine_tune(base, own, lr, batch_size, seed)
    images, labels = both.test.tensors
    right = 100 * (merged(images).argmax(1) == labels).float().mean()
    return {"final_loss": ns.merging.loss(both, merged), "% right": right}


tuned = partial(scenario.tuned, merge, trials=10, tasks=CHOSEN)
scaled = tuned(search=SEARCH | {"scale": (0.25, 1.2)}, method=[SCALED])
table = pd.concat([scaled, tuned(search=SEARCH, method=UNSCALED)], ignore_index=True)
table = table.sort_values("tasks", key=lambda tasks: tasks.map(CHOSEN.index), kind="stable")
scenario.show(
    f"Trained: an MLP for digits, fine-tuned on {SAMPLES:,} samples of each of two tasks. The "
    "loss is over both. The same: images moved right. Similar: moved right, or down. "
    "Dissimilar: upside down, or transposed negatives.",
    table.groupby(["tasks", "method"], sort=False).agg(
        loss=("final_loss", spread),
        **{"% right": ("% right", lambda shares: spread(shares, 0))},
        settings=("settings", "first"),
    ),
)

figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
for ax, value in zip(axes, ["final_loss", "% right"], strict=True):
    ns.plot.curves(table, x="tasks", y=value, by="method", ax=ax)
axes[1].get_legend().remove()
figure.suptitle("Trained: merges of two fine-tunes", weight="bold")
scenario.finish(figure)
