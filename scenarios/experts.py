"""Claim 13: experts buy a factor of 8 and no more. Learning@home spreads them over volunteers."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario
from experiment import CONTEXT, Experiment
from verdicts import Verdict, beats_bigrams

import netsim as ns
from netsim.algorithms import ddp, expert_parallel, learning_at_home
from netsim.tasks.code import library_source


def conditions(grown, hidden, trained):
    one, *_, most = grown.all("infiniband-hdr")
    yield "on InfiniBand, 32 experts keep over half the speed of one", most > 0.5 * one
    kept = {name: hidden[name, 100] / hidden[name, 1] for name in ("in step", "16 in flight")}
    yield "at 100 ms, 16 batches in flight keep over half their speed", kept["16 in flight"] > 0.5
    yield "synchronous experts keep under a fifth of theirs", kept["in step"] < 0.2
    alone = hidden["one node", 1]
    yield "one node that holds them all is quicker than any four", max(hidden.all(1)[1:]) < alone
    dense, eight, _, bigrams = trained.all("loss")
    yield "the model with one expert is 5% below the bigrams", beats_bigrams(dense, bigrams)
    yield "8 experts change its loss by under 5%", abs(eight - dense) < 0.05 * dense
    tokens = "k tokens to target"
    yield (
        "Learning@home needs over twice one node's tokens",
        trained["Learning@home, experts=8", tokens].low
        > 2 * trained["one node, experts=8", tokens].high,
    )


VERDICT = Verdict(
    "A factor of 8 can't be told at this size: experts hardly change a small model's loss. They "
    "cost little time on InfiniBand. Between volunteers, batches in flight hide the latency, but "
    "one node that can hold the model is quicker and learns more from each token.",
    "timed, trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES, TOKENS = scenario.size((2, 512), (4, 768_000), (8, 3_072_000))
WIDTH, LAYERS = scenario.size((8, 1), (32, 1), (64, 2))
COUNTS = scenario.size([1, 8], [1, 8, 32], [1, 2, 4, 8, 16, 32, 64, 128])
DELAYS = scenario.size([1], [1, 10, 100], [1, 3, 10, 30, 100, 300])  # ms from node to node


def homes(nodes, milliseconds):
    link = ns.Link("1 Gbit/s", latency=f"{milliseconds / 2} ms")
    return ns.Cluster(nodes * [ns.Node("RTX 4090", link)])


def grow(experts, link):
    task = ns.tasks.transformer(
        layers=scenario.size(1, 12, 12), experts=experts, experts_per_token=1
    )
    run = ns.simulate(expert_parallel(), task, ns.Cluster(8 * [ns.Node("A100", link)]), steps=1)
    return {"run": run, "parameters": f"{task.parameters / 1e6:,.0f}M"}


grown = scenario.sweep(grow, experts=COUNTS, link=["infiniband-hdr", "home-fibre-gigabit"])
scenario.show(
    "Timed: tokens per second of GPT-2 small with experts, one to a token, in step on 8 A100s.",
    grown.pivot_table("tokens_per_second", ["experts", "parameters"], "link", sort=False),
)


def hide(method, milliseconds):
    task = ns.tasks.transformer(
        layers=4, width=512, context=256, vocab=256, batch_size=1, experts=8
    )
    (algorithm, nodes), steps = method, scenario.size(1, 32, 128)
    run = ns.simulate(algorithm, task, homes(nodes, milliseconds), steps=steps)
    return {"run": run, "left out": max(run.records.get("left_out", [0]))}


methods = {"one node": (ddp(), 1), "in step": (expert_parallel(), NODES)}
methods |= {f"{n} in flight": (learning_at_home(in_flight=n), NODES) for n in (1, 4, 16)}
hidden = scenario.sweep(hide, method=methods, milliseconds=DELAYS)
assert not hidden["left out"].any()  # skipping late experts would flatter the throughput
scenario.show(
    f"Timed: tokens per second of 4 layers of 8 experts on {NODES} RTX 4090s at 1 Gbit/s, by the "
    "milliseconds from one node to another.",
    hidden.pivot_table("tokens_per_second", "method", "milliseconds", sort=False),
)

experiment = Experiment(scenario, TOKENS, trials=6, margin=0.15)


def mixture(experts):
    shape = {"experts": experts, "experts_per_token": 1}
    task = ns.tasks.char_moe(WIDTH, LAYERS, CONTEXT, text=library_source(), **shape)
    return task.replace(test=experiment.gpt.test)


rows = {
    f"one node, experts={count}": experiment.tuned(ddp(), 1, None, (16, 32, 64), mixture(count))
    for count in scenario.size([1, 8], [1, 8], COUNTS)
}
rows["Learning@home, experts=8"] = experiment.tuned(
    learning_at_home(in_flight=4),
    NODES,
    {"lr": (1e-3, 2e-2)},
    batches=(32, 64),
    task=mixture(8),
    link=ns.Link("1 Gbit/s", latency="50 ms"),
)
trained = pd.concat(each.assign(method=name) for name, each in rows.items())
experiment.show(
    f"a small GPT with one expert to a token (Learning@home has {NODES} nodes 100 ms apart, each "
    "with 4 batches in flight)",
    trained,
    ["method"],
)

figure, axes = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
ns.plot.curves(
    hidden,
    x="milliseconds",
    y="tokens_per_second",
    by="method",
    title="Throughput against latency",
    ax=axes[0],
)
experiment.draw(trained, "method", axes[1])
scenario.finish(figure)
