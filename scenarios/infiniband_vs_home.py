"""Claim 1: syncing every step needs InfiniBand, and can't work over the internet."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, ranged
from experiment import OUTER, Experiment
from verdicts import Verdict, beats_bigrams, below

from netsim.algorithms import ddp, diloco, sparse_loco
from netsim.demo import projection

LINKS = {
    "InfiniBand, 200 Gbit/s": "infiniband-hdr",
    "Ethernet, 10 Gbit/s": "ethernet-10g",
    "Fibre, 920 Mbit/s": "home-fibre-gigabit",
    "Fibre, 150 Mbit/s": "home-fibre",
    "Cable, 20 Mbit/s up": "home-cable",
    "DSL, 1 Mbit/s up": "home-dsl",
}


def conditions(trained, projected, timed):
    *losses, bigrams = trained.all("loss")
    yield (
        "every trained method is 5% below the bigrams",
        all(beats_bigrams(loss, bigrams) for loss in losses),
    )
    gaps = [trained[method, "% above the first"] for method in ("PowerSGD", "DiLoCo", "SparseLoCo")]
    yield "the three that send less end within 6% of DDP's loss", all(gap.high < 6 for gap in gaps)
    alone = projected["none", "days"]
    best = [projected[link, "best plan", "days"] for link in LINKS]
    yield (
        "on every link, the best plan is ahead of one node",
        all(below(days, alone) for days in best),
    )
    cable = "Cable, 20 Mbit/s up"
    yield "on cable it is 4 to 6 times as quick", 4 < projected[cable, "best plan", "speed-up"] < 6
    yield (
        "on cable, plain DDP is behind one node at its best batch",
        below(alone, projected[cable, "DDP, uncompressed", "days"]),
    )
    yield (
        "on cable, PowerSGD syncs every step at over twice one node's speed",
        timed[cable, "PowerSGD"] > 2,
    )


VERDICT = Verdict(
    "Only plain DDP needs a fast network. With seldom, compressed syncs, eight homes on cable are "
    "projected to reach a 1B model's loss about five times as soon as one node; on a small model "
    "such syncs cost about 3% of loss.",
    "trained, projected",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES, TOKENS = scenario.size((2, 512), (8, 1_536_000), (8, 3_072_000))
POWER_SGD = ddp(compress="powersgd", bucket="1 GiB")
METHODS = {  # the algorithm, and what is searched beside the rate and the batch
    "DDP": (ddp(), {}),
    "PowerSGD": (POWER_SGD, {}),
    "DiLoCo": (diloco(every=15), OUTER),
    "SparseLoCo": (sparse_loco(every=15), {"outer_lr": (0.25, 1.6)}),
}
CHOSEN = scenario.size(dict([*LINKS.items()][:1]), LINKS, LINKS)

experiment = Experiment(scenario, TOKENS, trials=8, margin=0.2)
trained = pd.concat(
    experiment.tuned(algorithm, NODES, search).assign(method=name)
    for name, (algorithm, search) in METHODS.items()
)
experiment.show(
    f"a GPT of {experiment.gpt.workload.parameters:,} parameters on {NODES} nodes",
    trained,
    ["method"],
)

projected = projection.projection(CHOSEN)
scenario.show(
    "Projected: the days that a 1B model on 8 RTX 4090s takes to the loss that data parallelism "
    "gets from 20B tokens. The batch is in millions of tokens.",
    projected[["link", "method"]].assign(
        algorithm="`" + projected["algorithm"] + "`",
        batch=projected["batch"] / 1e6,
        days=[ranged(row.days, row.low, row.high) for row in projected.itertuples()],
        **{"speed-up": projected["speed_up"]},
    ),
)


def speed_up(method, link):
    """At the batch of one node alone."""
    alone = projected["days"][0] * 86400 / projection.TOKENS
    return alone * projection.timed(method, link, 2**19).tokens_per_second


every_step = {"DDP": ddp(), "PowerSGD": POWER_SGD}
timed = scenario.sweep(speed_up, method=every_step, link=CHOSEN)
scenario.show(
    "Timed: the same model's tokens per second ÷ one node's, when every step of 0.5M tokens syncs.",
    timed.pivot_table("value", "link", "method", sort=False),
)

figure, ax = plt.subplots(figsize=(10, 5.6), layout="constrained")
projection.draw(projected, ax)
scenario.finish(figure)
