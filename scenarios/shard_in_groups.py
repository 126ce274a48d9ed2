"""Claim 12: keeping traffic inside small groups scales almost linearly (Amazon's MiCS)."""

import matplotlib.pyplot as plt
from common import Scenario
from verdicts import Verdict

import netsim as ns
from netsim.algorithms import diloco, fsdp, nest


def conditions(small, large):
    yield (
        "on 400 Gbit/s, every scheme is over 95% efficient on 128 GPUs",
        min(small.all("400 Gbit/s", 128)) > 95,
    )
    groups, over_all, seldom = small.all("10 Gbit/s", 128)
    yield (
        "on 10 Gbit/s, groups are over three times as efficient as sharding over all",
        groups > 3 * over_all,
    )
    yield "yet they are under 50% efficient", groups < 50
    yield "with DiLoCo between them they are over 85% efficient", seldom > 85


VERDICT = Verdict(
    "On 400 Gbit/s yes, but there sharding over all scales too. On 10 Gbit/s groups are far "
    "better than that, and close to linear only if they also sync seldom.",
    "timed",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODE = ns.Node("A100 40GB", "aws-efa", gpus=8, nics=4, interconnect="nvlink-3")  # AWS's p4d
NODES = {
    "400 Gbit/s": NODE,
    "100 Gbit/s": NODE.replace(nics=1),
    "10 Gbit/s": NODE.replace(link="ethernet-10g", nics=1),
}
SMALL = ns.tasks.llama(scenario.size("1B", "7B", "7B"), batch_size=2, accumulate=4, recompute=True)
GPUS = scenario.size([8, 16], [8, 16, 32, 128], [8, 16, 32, 64, 128, 256, 512])
EVERY = scenario.size(1, 30, 30)
# The paper's case: 100B in groups of 128. Its layers and its batch are assumed.
layers, width, GROUP = scenario.size((2, 1024, 8), (80, 10240, 128), (80, 10240, 128))
LARGE = ns.tasks.transformer(layers=layers, width=width, context=2048, batch_size=2, recompute=True)


def step(sharding, node, gpus, task):
    algorithm, steps = sharding
    run = ns.simulate(algorithm, task, ns.Cluster(gpus // 8 * [node]), steps=steps)
    return {"run": run, "per GPU": run.tokens_per_second / gpus}


def scaling(task, group, nodes, gpus):
    """Each GPU keeps its batch. Efficiency is its pace ÷ its pace on the fewest GPUs."""
    shardings = {f"in groups of {group}": (fsdp(group_size=group), 1), "over all": (fsdp(), 1)}
    if task is SMALL:
        seldom = nest(diloco(every=EVERY, compress="int8"), fsdp(), per=group)
        shardings["in groups, DiLoCo between"] = seldom, EVERY
    table = scenario.sweep(step, node=nodes, sharding=shardings, gpus=gpus, task=task)
    first = table.groupby(["node", "sharding"])["per GPU"].transform("first")
    table["efficiency"] = 100 * table["per GPU"] / first
    scenario.show(
        f"Timed: scaling efficiency in percent by the number of A100s, for {task.name} on nodes "
        f"of 8 with this network. A GPU takes {task.tokens_per_step:,} tokens a step.",
        table.pivot_table("efficiency", ["node", "sharding"], "gpus", sort=False),
    )
    return table


table = scaling(SMALL, 8, NODES, GPUS)
scaling(LARGE, GROUP, {"400 Gbit/s": NODE}, [GROUP, 4 * GROUP])

figure, ax = plt.subplots(figsize=(8.5, 4.8), layout="constrained")
ns.plot.curves(
    table, x="gpus", y="efficiency", by=["node", "sharding"], title=f"Sharding {SMALL.name}", ax=ax
)
ax.set(xlabel="GPUs", ylabel="Scaling efficiency (%)", yscale="linear", ylim=(0, 105))
scenario.finish(figure)
