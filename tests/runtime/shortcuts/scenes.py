"""Seeded random runs on shapes, and their comparison with the plain simulation."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np

import netsim as ns
from netsim import algorithms as a
from netsim import playing
from netsim.runtime.shortcuts import cycles
from netsim.runtime.simulated.clock import Clock

TASK = ns.tasks.transformer(layers=4, width=64, heads=4, context=16, vocab=101, batch_size=4)


@ns.algorithm
async def passing_on(worker, *, period=3):
    """A user's own: a counter that comes round, a message under way, and a record."""
    turn, sent = 0, None
    while worker.training:
        await worker.train(1 + turn)
        turn = (turn + 1) % period
        if sent is not None:
            await worker.recv((worker.rank - 1) % worker.size)
        sent = worker.send(worker.params[: 1000 * (1 + turn)], (worker.rank + 1) % worker.size)
        worker.record(turn=turn)


def draw_algorithm(rng, gpus):
    compress = rng.choice([None, None, "fp16", "int8", "top-k", "powersgd", "random-k"])
    every, often = rng.choice([1, 3, 8]), rng.choice([5, 100])
    outers = [
        a.diloco(every=every, compress=compress, eager=rng.random() < 0.3),
        a.diloco(every=12),
        a.local_sgd(every=every, compress=compress),
        a.streaming_diloco(every=6, fragments=2, overlap=rng.choice([0, 2])),
        a.sparse_loco(every=every),
        a.sparse_averaging(every=every, compress=rng.choice([None, "fp16", "int8"])),
        a.moshpit(group_size=2, every=every),
        a.hierarchical_diloco(every=4, site_every=2),
        a.gossip(every=every, graph=rng.choice(["ring", "exponential"])),
        a.push_sum(every=every),
        passing_on(),
    ]
    width = rng.choice([2, 4])
    inners = [
        a.ddp(bucket="200 kB", compress=compress, checkpoint_every=often),
        a.fsdp(stage=rng.choice([1, 3]), checkpoint_every=often),
        a.fsdp(group_size=2, checkpoint_every=often),
        a.pipeline(stages=2, microbatches=2, schedule="1f1b", checkpoint_every=often),
        a.pipeline(stages=width // 2, tensor=2, microbatches=2, shard_optimizer=True),
        a.tensor_parallel(tensor=2, sequence_parallel=rng.random() < 0.5),
    ]
    outer, inner = rng.choice(outers), rng.choice(inners)
    return rng.choice([outer, inner, inner, a.nest(outer, inner, per=min(width, gpus))])


def draw_link(rng, traced):
    rate = f"{rng.choice([103, 997, 9973])} Mbit/s"
    if traced:
        rates = [rng.choice([0, 1.1e8, 1.1e8, 7.7e8]) for _ in range(2)]
        rate = ns.network.Trace(
            [0, 0.713, 0.937],
            [3.1e8, *rates],
            duration=rng.uniform(1.1, 4),
            repeat=rng.random() < 0.7,
        )
    return ns.Link(rate, latency=rng.choice(["13 us", "1.3 ms"]))


def draw_cluster(rng):
    gpus, count = rng.choice([(1, 8), (1, 12), (2, 4), (2, 6), (4, 3), (4, 4)])
    link = draw_link(rng, traced=rng.random() < 0.2)
    device = ns.Device(step_time=f"{rng.uniform(5, 20)} ms")
    node = ns.Node(device, link, gpus=gpus, nics=rng.choice([1, gpus]), interconnect="nvlink-3")
    nodes = count * [node]
    if rng.random() < 0.3:
        nodes[rng.randrange(count)] = node.replace(device=ns.Device(step_time="23.7 ms"))
    if rng.random() < 0.3:
        nodes[rng.randrange(count)] = node.replace(link=draw_link(rng, rng.random() < 0.3))
    halves = {"west": nodes[: count // 2], "east": nodes[count // 2 :]}
    cluster = rng.choice(
        [
            lambda: ns.Cluster(nodes),
            lambda: ns.Cluster(nodes, order=rng.sample(range(count), count)),
            lambda: ns.Cluster(nodes, hub=ns.Link("2.3 Gbit/s")),
            lambda: ns.topologies.fat_tree(nodes, per_rack=rng.choice([2, 3]), oversubscription=3),
            lambda: ns.topologies.sites(halves, draw_link(rng, traced=False)),
            lambda: ns.topologies.ring(nodes),
        ]
    )()
    return cluster.replace(
        transport=rng.choice(["nccl", "nccl", "gloo", "ideal"]),
        tcp=rng.choice(["tuned", "tuned", "untuned"]),
        schedule=rng.choice([None, None, "ring", "tree"]),
    )


def _partition(node, at, back, timeout):
    return ns.faults.Partition({0, node}, at, back, timeout=timeout)


def draw_faults(rng, nodes):
    faults = []
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.uniform(0.05, 2)
        back = rng.choice([at + rng.uniform(0.01, 0.5), at + rng.uniform(0.01, 0.5), None])
        kind = rng.choice([ns.Crash, ns.faults.Outage, _partition])
        faults.append(
            kind(rng.randrange(nodes), f"{at} s", back and f"{back} s", timeout="103.7 ms")
        )
    return faults


def draw(seed, most_steps):
    """The arguments of `simulate`."""
    rng = random.Random(seed)
    cluster = draw_cluster(rng)
    steps = rng.randrange(most_steps // 2, most_steps)
    budget = {"steps": steps} if rng.random() < 0.75 else {"seconds": 0.0213 * steps}
    return {
        "algorithm": draw_algorithm(rng, cluster.workers),
        "task": TASK,
        "cluster": cluster,
        "faults": draw_faults(rng, len(cluster.nodes)),
        "eval_every": rng.choice([None, None, 1, 7]),
        **budget,
    }


@contextmanager
def counting_events():
    """Gives a list that gets an entry for each event that is simulated."""
    events, step = [], Clock.step
    with mock.patch.object(Clock, "step", lambda clock: (events.append(None), step(clock))):
        yield events


def both_ways(**scene):
    """The run, the plain one, and the share of the plain one's events that were simulated."""
    with mock.patch.multiple(cycles, FEWEST_SPANS=0, PROOF=0), counting_events() as quick:
        run = ns.simulate(**scene)
    with mock.patch.object(playing, "SHORTCUTS", False), counting_events() as slow:
        plain = ns.simulate(**scene)
    return run, plain, len(quick) / len(slow)


def assert_same(run, plain):
    assert (run.status, run.reason, run.notes) == (plain.status, plain.reason, plain.notes)
    assert run._origin.dependence == plain._origin.dependence
    totals = [[each.seconds, each.bytes_sent, each.steps, each.tokens] for each in (run, plain)]
    np.testing.assert_allclose(*totals, rtol=1e-9)
    for name in ("losses", "workers", "nodes", "links", "faults", "records"):
        _assert_close(getattr(run, name), getattr(plain, name), name, plain.seconds)
    if len(plain.timeline) < 40_000:  # longer ones are thinned out
        _assert_close(_spans(run), _spans(plain), "timeline", plain.seconds)


def _spans(run):
    spans = run.timeline[run.timeline["end"] - run.timeline["start"] > 1e-10]
    spans = spans.assign(first=spans["start"].round(7), last=spans["end"].round(7))
    return spans.sort_values(["worker", "kind", "label", "first", "last"]).drop(
        columns=["first", "last"]
    )


def _assert_close(table, expected, name, seconds):
    assert table.shape == expected.shape, name
    for column in expected:
        ours, theirs = table[column].to_numpy(), expected[column].to_numpy()
        if theirs.dtype.kind == "f":
            where = f"{name}.{column}"
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9 * seconds, err_msg=where)
        else:
            assert list(ours) == list(theirs), f"{name}.{column}"
