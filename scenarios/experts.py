"""Claim 13: experts buy a factor of 8 and no more. Learning@home spreads them over volunteers."""

import matplotlib.pyplot as plt
from common import Scenario, spread
from verdicts import Verdict, beats_bigrams

import netsim as ns
from netsim.algorithms import ddp, expert_parallel, learning_at_home


def conditions(grown, hidden, losses, baseline):
    one, *_, most = grown.all("infiniband-hdr")
    yield "on InfiniBand, 32 experts keep over half the speed of one", most > 0.5 * one
    kept = {name: hidden[name, 100] / hidden[name, 1] for name in ("in step", "16 in flight")}
    yield "at 100 ms, 16 batches in flight keep over half their speed", kept["16 in flight"] > 0.5
    yield "synchronous experts keep under a fifth of theirs", kept["in step"] < 0.2
    learned = [beats_bigrams(loss, baseline["bigrams", "loss"]) for loss in losses.all("loss")[3:]]
    yield "no run on several nodes is 5% below the bigrams", not any(learned)


VERDICT = Verdict(
    "What experts gain in loss can't be told at this size. Their capacity costs little time on "
    "InfiniBand, and between volunteers many batches in flight hide the latency.",
    "timed, trained",
    conditions,
)
scenario = Scenario(__doc__, VERDICT)
NODES, STEPS = scenario.size((2, 1), (4, 40), (8, 4000))
WIDTH, LAYERS, CONTEXT = scenario.size((8, 1, 16), (32, 1, 16), (128, 4, 64))
HELD_OUT = scenario.short_gpt().test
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

METHODS = {  # the experts, the algorithm and the cluster
    **{f"one node, experts={count}": (count, ddp(), homes(1, 1)) for count in COUNTS},
    "in step": (8, expert_parallel(), homes(NODES, 100)),
    "1 in flight": (8, learning_at_home(in_flight=1), homes(NODES, 100)),
    "4 in flight": (8, learning_at_home(in_flight=4), homes(NODES, 100)),
    "4 in flight, 1 ms": (8, learning_at_home(in_flight=4), homes(NODES, 1)),
}


def train(method, lr, seed):
    experts, algorithm, cluster = METHODS[method]
    task = ns.tasks.char_moe(
        WIDTH, LAYERS, CONTEXT, 32, experts=experts, experts_per_token=1, lr=lr
    )
    task, steps = task.replace(test=HELD_OUT), STEPS * NODES // cluster.workers
    return ns.simulate(algorithm, task, cluster, steps=steps, seed=seed, eval_every=steps)


trained = scenario.tuned(train, search={"lr": (1e-3, 0.1)}, trials=6, method=list(METHODS))
scenario.show(
    f"Trained: a character GPT with so many experts, one to a token, for {STEPS * NODES} batches "
    f"in all. The {NODES} nodes share 8 experts, and are 100 ms apart unless stated.",
    trained.groupby("method", sort=False).agg(
        loss=("final_loss", spread), settings=("settings", "first")
    ),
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
axes[1].plot(trained["final_loss"], trained["method"], "o", alpha=0.6)
axes[1].set(xlabel="Held-out loss of each seed, trained")
axes[1].set_title("Loss at equal tokens", loc="left", pad=19, weight="bold")
axes[1].spines[["top", "right"]].set_visible(False)
axes[1].invert_yaxis()
scenario.show_bigrams(scenario.short_gpt())
scenario.finish(figure)
