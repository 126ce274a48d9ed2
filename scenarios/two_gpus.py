"""Claim 2: two GPUs gain nothing over a network cable. They must share a motherboard."""

import matplotlib.pyplot as plt
from common import Scenario, ranged
from verdicts import Verdict, below

import netsim as ns
from netsim.algorithms import ddp, diloco, sparse_loco


def conditions(lab, home, projected):
    yield "on 1G, plain DDP with 32 sequences is slower than one GPU", home["1G Ethernet", 32] < 1
    yield (
        "on 10G, with 512 sequences, it is over 1.7 times as fast",
        min(lab["10G Ethernet", 512], home["10G Ethernet", 512]) > 1.7,
    )
    yield (
        "so are PowerSGD and SparseLoCo on 1G, with 32",
        min(home["1G, PowerSGD", 32], home["1G, SparseLoCo every 30", 32]) > 1.7,
    )
    hours, alone = projected["ethernet-1g", "hours"], projected["ethernet-1g", "one GPU's hours"]
    yield (
        "to an equal loss, the best plan on 1G is over 1.7 times as quick",
        below(hours, alone) and alone > 1.7 * hours,
    )


VERDICT = Verdict(
    "Wrong: plain DDP needs a large batch or 10G Ethernet, but with compression or seldom syncs "
    "two GPUs on a 1G cable are nearly twice as fast as one.",
    "timed, projected",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
BATCHES = scenario.size([2, 32], [2, 8, 32, 128, 512], [2**power for power in range(1, 13)])


def one_board(gpu, interconnect):
    return ns.Cluster([ns.Node(gpu, "ethernet-1g", gpus=2, interconnect=interconnect)])


def two_machines(gpu, link):
    return ns.Cluster(2 * [ns.Node(gpu, link)])


PLACES = {
    "two A100s": {
        "NVLink": (ddp(), one_board("A100", "nvlink-3")),
        "PCIe 4": (ddp(), one_board("A100", "pcie-4")),
        **{
            f"{rate}G Ethernet": (ddp(), two_machines("A100", f"ethernet-{rate}g"))
            for rate in (100, 25, 10, 1)
        },
    },
    "two RTX 4090s at home": {
        "PCIe 4": (ddp(), one_board("RTX 4090", "pcie-4")),
        "10G Ethernet": (ddp(), two_machines("RTX 4090", "ethernet-10g")),
        "1G Ethernet": (ddp(), two_machines("RTX 4090", "ethernet-1g")),
        "1G, PowerSGD": (ddp(compress="powersgd"), two_machines("RTX 4090", "ethernet-1g")),
        "1G, DiLoCo every 30": (diloco(every=30), two_machines("RTX 4090", "ethernet-1g")),
        "1G, SparseLoCo every 30": (sparse_loco(every=30), two_machines("RTX 4090", "ethernet-1g")),
    },
}


def gpt2(sequences):
    """GPT-2 small, taking so many sequences a step, at most 16 at a time."""
    return ns.tasks.transformer(batch_size=min(sequences, 16), accumulate=max(1, sequences // 16))


def speed_up(link, batch):
    """Two GPUs with half of the batch each, against one with all of it."""
    algorithm, pair = link
    steps = algorithm.settings.get("every", 1)
    run = ns.simulate(algorithm, gpt2(batch // 2), pair, steps=steps)
    single = ns.Cluster([pair.nodes[0].replace(gpus=1)])
    alone = ns.simulate(ddp(), gpt2(batch), single, steps=1)
    return {"run": run, "speed-up": run.tokens_per_second / alone.tokens_per_second}


figure, axes = plt.subplots(1, 2, figsize=(12, 5.2), sharey=True, layout="constrained")
for ax, (place, links) in zip(axes, PLACES.items(), strict=True):
    table = scenario.sweep(speed_up, link=links, batch=BATCHES)
    scenario.show(
        f"Timed: GPT-2 small on {place} against one, by the sequences of 1,024 tokens in a step.",
        table.pivot_table("speed-up", "link", "batch", sort=False),
    )
    ns.plot.curves(table, x="batch", y="speed-up", title=f"GPT-2 small on {place}", ax=ax)
    ax.axhline(1, color="black", linestyle=":", label="one GPU alone")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, frameon=False)
    ax.set(xlabel="Sequences in a step", ylabel="Speed-up", yscale="linear", ylim=(0, 2.1))


def best_plan(link):
    plans = ns.plan("124M", nodes=2, gpu="RTX 4090", link=link)
    best, alone = plans.best, plans.alone
    return {
        "best plan": f"`{best.algorithm}`",
        "hours": ranged(24 * best.days_to_match, 24 * best.match_low, 24 * best.match_high),
        "one GPU's hours": ranged(24 * alone.days, 24 * alone.days_low, 24 * alone.days_high),
        "speed-up": alone.days / best.days_to_match,
    }


planned = scenario.sweep(best_plan, link=["ethernet-1g", *scenario.size([], *2 * [["100mbps"]])])
scenario.show(
    "Projected: two RTX 4090s train a model of 124M parameters to the loss that one gets from 20 "
    "tokens a parameter.",
    planned[["link", "best plan", "hours", "one GPU's hours", "speed-up"]],
)
scenario.finish(figure)
