"""Claim 14: inference distributes well, and needs no special interconnect."""

import matplotlib.pyplot as plt
from common import Scenario
from verdicts import Verdict

import netsim as ns
from netsim.algorithms import pipeline


def conditions(rates, shares):
    served = min(shares["ethernet-1g", use] for use in ("one client", "64 clients"))
    yield "on 1G Ethernet, inference keeps over 85% of its speed on InfiniBand", served > 85
    yield (
        "pipelined training keeps under 60% there, even in 8 bits",
        shares["ethernet-1g", "training, int8"] < 60,
    )
    homes = [shares[link, "one client"] for link in ("home-fibre", "home-cable", "home-dsl")]
    yield "between homes, one client keeps under 30%", max(homes) < 30


VERDICT = Verdict(
    "Right on a local network, where 1G Ethernet serves almost as fast as InfiniBand. Between "
    "homes one client gets a small part of that speed.",
    "timed",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
MODEL, GPUS, CLIENTS, TOKENS = scenario.size(
    ("1B", 2, 2, 2), ("7B", 8, 64, 32), ("13B", 20, 256, 128)
)
LINKS = ["infiniband-hdr", "ethernet-1g", "home-fibre", "home-cable", "home-dsl"]
ONE, MANY = "one client", f"{CLIENTS} clients"


def speeds(link):
    """The same model in the same stages on the same machines, serving and then training."""
    cluster = ns.Cluster(GPUS * [ns.Node("RTX 4090", link)])
    model = ns.tasks.llama(MODEL)
    one, many = (
        ns.infer(model, cluster, prompt=128, tokens=TOKENS, clients=clients, batch=clients)
        for clients in (1, CLIENTS)
    )
    task = ns.tasks.llama(MODEL, batch_size=4 * GPUS, recompute=True)
    stages = pipeline(microbatches=4 * GPUS, schedule="1f1b")
    run, rounded = (
        ns.simulate(stages.replace(compress=compress), task, cluster, steps=1)
        for compress in (None, "int8")
    )
    return {
        "run": run,
        "first token (s)": one.time_to_first_token,
        ONE: one.tokens_per_second,
        MANY: many.throughput,
        "training": run.tokens_per_second,
        "training, int8": rounded.tokens_per_second,
    }


table = scenario.sweep(speeds, link=LINKS)
uses = [ONE, MANY, "training", "training, int8"]
rates = table.set_index("link")[uses]
shares = 100 * rates / rates.iloc[0]
scenario.show(
    f"Timed: tokens per second of Llama {MODEL}, split over {GPUS} RTX 4090s. A client sends 128 "
    f"tokens and gets {TOKENS}. The figure for many clients is their sum, prompts' time included.",
    table.set_index("link")[["first token (s)", *uses]],
)
scenario.show("The same, in percent of the speed on InfiniBand.", shares)

figure, axes = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
for ax, values, name in zip(axes, (rates, shares), ("tokens/s", "% of InfiniBand"), strict=True):
    rows = values.assign(run=table["run"].to_numpy()).reset_index()
    rows = rows.melt(["link", "run"], var_name="use", value_name=name)
    ns.plot.curves(
        rows, x="link", y=name, by="use", title=f"Llama {MODEL} in {GPUS} stages: {name}", ax=ax
    )
scenario.finish(figure)
