"""Claim 11: big models don't fit one device, and splitting them fails on ordinary networks."""

import matplotlib.pyplot as plt
from common import Scenario
from verdicts import Verdict

import netsim as ns
from netsim.algorithms import ddp, diloco, fsdp, nest, pipeline, sparse_loco


def conditions(memory, speeds, nested):
    def kept(scheme, link):
        return [
            speeds[size, scheme, link] / speeds[size, scheme, "nvlink-3"] for size in ("8B", "70B")
        ]

    yield "the 8B doesn't fit one A100", memory["8B", "unsplit"] > 85.9
    yield (
        "on 10G, tensor parallelism and sharding keep under 15% of their speed on NVLink",
        max(*kept("tensor", "ethernet-10g"), *kept("sharded", "ethernet-10g")) < 0.15,
    )
    yield (
        "the 8B's and the 70B's pipelines keep over 70% there",
        min(kept("pipeline", "ethernet-10g")) > 0.7,
    )
    yield (
        "on cable they keep under 5%, even in 4 bits",
        max(kept("pipeline, int4", "home-cable")) < 0.05,
    )
    yield (
        "sites with SparseLoCo between them keep over half on cable",
        nested["SparseLoCo", "home-cable"] > 0.5 * nested["SparseLoCo", "infiniband-hdr"],
    )


VERDICT = Verdict(
    "Right for tensor parallelism and sharding. Pipelines keep most of their speed on 10G "
    "Ethernet and next to none on cable. Sites that each hold the whole model, and sync seldom, "
    "keep most of theirs even there.",
    "timed",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
GPUS = scenario.size({"1B": 2}, {"1B": 8, "8B": 8, "70B": 32}, {"1B": 16, "8B": 32, "70B": 64})
LINKS = ["nvlink-3", "infiniband-hdr", "ethernet-10g", "home-fibre-gigabit", "home-cable"]
SCHEMES = ["pipeline", "pipeline, int8", "pipeline, int4", "sharded", "tensor"]
EACH = 4  # sequences in a step, for each GPU


def step(model, scheme, link):
    """One step on A100s, each with a link of its own. Every scheme has the same batch."""
    gpus = GPUS[model]
    batch = EACH * gpus
    algorithm, sequences = {
        "whole": (ddp(), EACH),
        "sharded": (fsdp(), EACH),
        "pipeline": (pipeline(microbatches=batch, schedule="1f1b"), batch),
        "pipeline, int8": (pipeline(microbatches=batch, schedule="1f1b", compress="int8"), batch),
        "pipeline, int4": (pipeline(microbatches=batch, schedule="1f1b", compress="int4"), batch),
        # A Llama's 8 key-value heads allow 8 slices. Further GPUs become stages.
        "tensor": (pipeline(microbatches=gpus // 2, schedule="1f1b", tensor=min(gpus, 8)), batch),
    }[scheme]
    task = ns.tasks.llama(model, batch_size=sequences, recompute=True)
    cluster = ns.Cluster(gpus * [ns.Node("A100", link)])
    run = ns.simulate(algorithm, task, cluster, steps=1, check_memory=scheme != "whole")
    return {"run": run, "GPUs": gpus, "GB": run.workers["memory"].max() / 1e9}


whole = scenario.sweep(step, model=list(GPUS), scheme=["whole"], link=LINKS[:1])
table = scenario.sweep(step, model=list(GPUS), scheme=SCHEMES, link=LINKS)
memory = table.pivot_table("GB", ["model", "GPUs"], "scheme", sort=False)
memory.insert(0, "unsplit", whole["GB"].to_numpy())
scenario.show(
    "Counted: GB on the fullest GPU, to train a Llama with Adam. An A100 has 85.9.", memory
)
scenario.show(
    f"Timed: tokens per second, with {EACH} sequences of 2,048 tokens in a step for each GPU.",
    table.pivot_table("tokens_per_second", ["model", "scheme"], "link", sort=False),
)

SITES, SHARDED = scenario.size((2, "1B"), (4, "8B"), (8, "8B"))
EVERY = scenario.size(1, 100, 100)
ACROSS = {  # the algorithm, and the steps in its round
    "sharded over all": (fsdp(), 1),
    "DiLoCo in int8": (nest(diloco(every=EVERY, compress="int8"), fsdp(), per="node"), EVERY),
    "SparseLoCo": (nest(sparse_loco(every=EVERY), fsdp(), per="node"), EVERY),
}


def across_sites(between, link):
    algorithm, steps = between
    task = ns.tasks.llama(SHARDED, batch_size=EACH, accumulate=4, recompute=True)
    sites = ns.Cluster(SITES * [ns.Node("A100", link, gpus=8, interconnect="nvlink-3")])
    return {"pace": ns.simulate(algorithm, task, sites, steps=steps).tokens_per_second}


nested = scenario.sweep(
    across_sites, between=ACROSS, link=scenario.size(LINKS[1:2], *2 * [LINKS[1:]])
)
scenario.show(
    f"Timed: tokens per second of Llama {SHARDED} on {SITES} sites of 8 A100s, with one link for "
    f"each site. The last two rows shard within a site, and sync every {EVERY} steps.",
    nested.pivot_table("pace", "between", "link", sort=False),
)

figure = plt.figure(figsize=(13, 4.5), layout="constrained")
axes = figure.subplots(1, len(GPUS), sharey=True, squeeze=False)[0]
for ax, (model, rows) in zip(axes, table.groupby("model", sort=False), strict=True):
    ns.plot.curves(
        rows,
        x="link",
        y="tokens_per_second",
        by="scheme",
        title=f"Llama {model} on {GPUS[model]} A100s",
        ax=ax,
    )
scenario.finish(figure)
