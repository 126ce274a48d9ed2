"""Claim 15: SETI@home scales since it sends little and computes long. Training is the opposite."""

import matplotlib.pyplot as plt
from common import Scenario
from verdicts import Verdict

import netsim as ns
from netsim.algorithms import ddp, diloco


def conditions(by_nodes, by_ratio):
    yield (
        "long work units gain over 55 times on 64 nodes",
        by_nodes["work units, 1e10 FLOPs a byte", 64] > 55,
    )
    yield (
        "plain training that syncs every step is slower than one GPU there",
        by_nodes["training, sync every step", 64] < 1,
    )
    units, training = by_ratio.all("1e+07")
    yield (
        "at 10⁷ FLOPs a byte, work units gain over five times what training does",
        units > 5 * training,
    )
    yield (
        "with PowerSGD every 500 steps, training gains over 50 times",
        by_nodes["PowerSGD, sync every 500", 64] > 50,
    )


VERDICT = Verdict(
    "Right for plain training, which also waits for its slowest line. Compressed and seldom syncs "
    "together give it nearly the speed-up of work units, at a cost in loss that is not measured "
    "here.",
    "timed",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES = scenario.size([2, 4], [2, 4, 8, 16, 32, 64], [2, 4, 16, 64, 256, 1024])
GPT2 = ns.tasks.transformer(accumulate=8)
RATIOS = [1e5, 1e6, 1e7, 1e8, 1e9, 1e10]  # FLOPs for each byte that a node sends or receives
PER_STEP = GPT2.flops * GPT2.accumulate / (2 * GPT2.parameter_bytes)  # the weights go up and down
UNIT = 360e3  # bytes: 350 kB down and 10 kB up


def crowd(nodes):
    """A server on gigabit fibre, and volunteers on cable, fibre and DSL. All have one GPU."""
    others = ns.topologies.volunteers(nodes - 1, devices="RTX 3090").nodes
    return ns.Cluster([ns.Node("RTX 3090", "home-fibre-gigabit"), *others])


def speed_up(job, nodes, flops_per_byte):
    if job == "work units":
        sizes = {"flops": flops_per_byte * UNIT, "download": "350 kB", "upload": "10 kB"}
        return ns.work_units(crowd(nodes), units=20 * nodes, **sizes).speedup
    every = max(1, round(flops_per_byte / PER_STEP))
    compress = "powersgd" if "PowerSGD" in job else None
    algorithm = diloco(every=every, compress=compress) if every > 1 else ddp(compress=compress)
    run = ns.simulate(algorithm, GPT2, crowd(nodes), steps=every)
    return run.tokens_per_second / ALONE


ALONE = ns.simulate(ddp(), GPT2, ns.Cluster(crowd(2).nodes[:1]), steps=1).tokens_per_second
CASES = {
    "work units, 1e10 FLOPs a byte": ("work units", 1e10),
    "training, sync every step": ("training", PER_STEP),
    "training, sync every 500": ("training", 500 * PER_STEP),
    "PowerSGD, sync every step": ("PowerSGD", PER_STEP),
    "PowerSGD, sync every 30": ("PowerSGD", 30 * PER_STEP),
    "PowerSGD, sync every 500": ("PowerSGD", 500 * PER_STEP),
}
by_nodes = scenario.sweep(
    lambda job, nodes: speed_up(job[0], nodes, job[1]), job=CASES, nodes=NODES
)
scenario.show(
    "Timed: the speed-up over one GPU, by the number of nodes. Training is of GPT-2 small, where a "
    f"step does {PER_STEP:,.0f} FLOPs for each byte of a sync.",
    by_nodes.pivot_table("value", "job", "nodes", sort=False),
)
JOBS = ["work units", "training"]
by_ratio = scenario.sweep(speed_up, job=JOBS, nodes=NODES[-1], flops_per_byte=RATIOS)
scenario.show(
    f"Timed: the speed-up of {NODES[-1]} nodes, by the FLOPs for each byte.",
    by_ratio.pivot_table("value", "job", "flops_per_byte", sort=False).rename(
        columns="{:.0e}".format
    ),
)

figure, axes = plt.subplots(1, 2, figsize=(12, 5.2), sharey=True, layout="constrained")
titles = "More volunteers (timed only)", f"Longer jobs, on {NODES[-1]} nodes (timed only)"
ns.plot.curves(by_nodes, x="nodes", y="value", by="job", title=titles[0], ax=axes[0])
ns.plot.curves(by_ratio, x="flops_per_byte", y="value", by="job", title=titles[1], ax=axes[1])
for ax in axes:
    ax.axhline(1, color="black", linestyle=":")
    ax.set_ylabel("Speed-up over one GPU")
axes[0].legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False, fontsize=9)
axes[1].set_xlabel("FLOPs for each byte")
scenario.finish(figure)
