"""Claim 1: syncing every step needs InfiniBand, and can't work over the internet."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from common import Scenario, ranged, spread
from verdicts import Verdict, beats_bigrams, below

import netsim as ns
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
    gaps = [trained[method, "% above DDP"] for method in ("DiLoCo", "SparseLoCo")]
    yield "DiLoCo and SparseLoCo end 1% to 6% above DDP's loss", all(1 < gap < 6 for gap in gaps)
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
GPT = scenario.gpt()
BIGRAMS = ns.tasks.bigram_loss(GPT)
TARGET = 0.8 * BIGRAMS
HOMES = ns.Cluster(NODES * [ns.Node("RTX 4090", "home-cable")])
METHODS = {"DDP": ddp(), "DiLoCo": diloco(every=15), "SparseLoCo": sparse_loco(every=15)}
POWER_SGD = ddp(compress="powersgd", bucket="1 GiB")
SEARCH = {
    "lr": (2.5e-3, 2.5e-2),
    "batch_size": [1, 2, 4],
    "outer_lr": (0.6, 1.6),
    "momentum": (0.35, 0.9),
}
CHOSEN = scenario.size(dict([*LINKS.items()][:1]), LINKS, LINKS)


def gpt(lr, batch_size):
    return GPT.replace(lr=lr, batch_size=batch_size)


def tokens_to_target(run):
    """In thousands, between the two evaluations on either side of it."""
    lowest = run.losses["loss"].cummin()
    return np.interp(-TARGET, -lowest, run.losses["tokens"], right=np.nan) / 1e3


def twice_as_long(method, like):
    """The reported seeds, with the settings of the tuned rows `like`."""
    settings = {name: like[name].iloc[0] for name in SEARCH if like[name].notna().all()}
    return scenario.sweep(
        METHODS[method],
        gpt,
        HOMES,
        tokens=2 * TOKENS,
        eval_every=150,
        seed=scenario.seeds,
        **settings,
    )


trained = scenario.tuned(
    algorithm=METHODS,
    task=gpt,
    cluster=HOMES,
    tokens=TOKENS,
    eval_every=150,
    search=SEARCH,
    trials=6,
)
exact = trained[trained["algorithm"] == "DDP"]
trained["to target"] = trained["run"].map(tokens_to_target)
for name, rows in trained.groupby("algorithm"):
    if rows["to target"].isna().any():
        longer = twice_as_long(name, rows)
        trained.loc[rows.index, "to target"] = longer["run"].map(tokens_to_target).to_numpy()
trained["above"] = 100 * (trained["final_loss"] / exact["final_loss"].mean() - 1)
trained["MB"] = trained["bytes_sent"] / 1e6
summary = trained.groupby("algorithm", sort=False).agg(
    **{
        "loss": ("final_loss", spread),
        "% above DDP": ("above", partial(spread, digits=1)),
        "k tokens to target": ("to target", partial(spread, digits=0)),
        "MB sent": ("MB", "mean"),
        "settings": ("settings", "first"),
    }
)
summary.loc["bigrams", "loss"] = f"{BIGRAMS:.3f}"
scenario.show(
    f"Trained: a GPT of {GPT.workload.parameters:,} parameters on {NODES} nodes and {TOKENS:,} "
    f"tokens. The target is {TARGET:.3f}, a fifth below the bigrams. A method that misses it gets "
    "twice the tokens.",
    summary,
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
