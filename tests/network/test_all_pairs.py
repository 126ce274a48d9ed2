"""All-to-all, the butterfly and Hivemind from each link's sums, against a flow for each pair."""

import random

import numpy as np
import pytest
from network_cases import MB, Watched, link, star
from pytest import approx

import netsim as ns
from netsim import topologies
from netsim.network import Cluster, Fabric, Link, Node, Trace, Wire, all_pairs, collective_time
from netsim.runtime.setup import checked_setup


def random_link(draw, capped, traced=False):
    more = {"jitter": f"{draw.uniform(0, 1)} ms"} if draw.random() < 0.2 else {}
    if capped:
        more |= draw.choice(
            [{}, {"window": draw.uniform(2e3, 2e5)}, {"loss": draw.uniform(0, 0.05)}]
        )
        more |= draw.choice([{}, {"streams": 3}, {"mtu": 9000}])
    made = link(draw.uniform(1, 30), draw.uniform(1, 30), draw.uniform(0, 60), **more)
    if traced and draw.random() < 0.3:
        return made.replace(up=Trace([0, draw.uniform(0.1, 1)], [made.up, made.up / 3]))
    return made


def random_fabric(draw, nodes, capped):
    """None, a tree, or a tree with further wires. Some nodes may be switches themselves."""
    shape = draw.choice(["star", "tree", "tree", "mesh"])
    if shape == "star":
        return None
    direct = list(range(draw.choice([0, 0, 2])))
    switches = [f"s{index}" for index in range(draw.randint(1, 6))]
    vertices = switches + direct
    ends = [(vertices[i], draw.choice(vertices[:i])) for i in range(1, len(vertices))]
    ends += [pair[::-1] for pair in ends]
    if shape == "mesh":
        ends += [(draw.choice(switches), draw.choice(switches)) for _ in range(4)]
    wires = [
        Wire(*pair, random_link(draw, capped), shared=not capped or draw.random() < 0.7)
        for pair in dict.fromkeys(ends)
    ]
    return Fabric([None if n in direct else draw.choice(switches) for n in range(nodes)], wires)


def random_case(seed):
    draw = random.Random(seed)
    count, capped = draw.randint(3, 14), draw.random() < 0.5
    kind = draw.choice(["all_to_all", "all_reduce", "all_reduce", "all_gather"])
    transport = draw.choice(["ideal", "nccl", "gloo", "hivemind"])
    transport = "hivemind" if kind == "all_gather" else transport
    balanced = kind == "all_reduce" and transport != "hivemind"
    kinds = [
        Node(
            "T4",
            random_link(draw, capped, traced=not balanced),
            gpus=draw.choice([1, 1, 2, 4]),
            nics=draw.choice([1, 2]),
            interconnect=random_link(draw, capped),
        )
        for _ in range(draw.choice([1, 3, 30]))
    ]
    fabric = random_fabric(draw, count, capped)
    cluster = Cluster(draw.choices(kinds, k=count), transport, fabric=fabric)
    ranks = draw.sample(range(cluster.workers), draw.randint(3, cluster.workers))
    size = 10 ** draw.uniform(3, 8.5)
    parts = np.array([size * draw.choice([0, 1, draw.random()]) for _ in ranks])
    rows = np.tile(parts, (len(ranks), 1))
    uneven = {"all_to_all": [parts, rows, rows.T], "all_gather": [parts]}.get(kind, [])
    return cluster, kind, ranks, draw.choice([size, *uneven]), balanced


def played(cluster, kind, ranks, sizes, balanced):
    """The end, the bytes sent, and those of each link unless other shares would do as well."""
    network = Watched(cluster)
    schedule = "butterfly" if kind == "all_reduce" else None
    network.collective(kind, ranks, sizes, network.done("it"), schedule=schedule)
    end = network.finish()["it"]
    if balanced:
        return [end]
    return [end, network.bytes_sent, *(row["bytes"] for row in network.link_loads())]


@pytest.mark.parametrize("first", range(0, 180, 60))
def test_sums_give_what_the_pairs_give(first, monkeypatch):
    for seed in range(first, first + 60):
        case = random_case(seed)
        monkeypatch.setattr(all_pairs, "FEW", 1000)
        listed = played(*case)
        monkeypatch.setattr(all_pairs, "FEW", 0)
        assert played(*case) == approx(listed, rel=1e-9), seed


def test_an_all_to_all_waits_for_the_slowest_of_thousands():
    # The slow node sends 4,999 of 5,000 parts at 1 MB/s, the last to a node that is 30 ms away.
    cluster = star(link(1, 10, ms=5), link(10, ms=30), *4998 * [link(10, ms=1)])
    assert collective_time(cluster, "all_to_all", 5 * MB) == approx(4.999 + 0.035)


def test_an_all_to_all_fills_the_uplinks_of_a_fat_tree():
    # Each rack sends 40 × 3,960 parts of 1 kB through 10 MB/s.
    nodes = 4000 * [Node("T4", link(1))]
    cluster = topologies.fat_tree(nodes, per_rack=40, oversubscription=4, transport="ideal")
    assert collective_time(cluster, "all_to_all", 4 * MB) == approx(15.84)


def test_windows_cap_the_pairs_of_thousands():
    # Each pair moves its 1 kB as ten windows, one in each round trip of 0.2 s.
    cluster = star(*3000 * [link(1000, ms=50, window=100)])
    assert collective_time(cluster, "all_to_all", 3 * MB) == approx(2 + 0.1)


def test_a_butterfly_of_thousands_gives_near_peers_and_far_ones_what_they_can_take():
    # A peer with a share f moves 1 + 2,998 f MB, and then waits twice for its farthest partner:
    # 0.4 s for the far ones, and 0.2 s for the others. All end together, and the shares make 1.
    cluster = star(*1000 * [link(1, ms=100)], *2000 * [link(1)])
    seconds = (2998 + 3000 + 1000 * 0.4 + 2000 * 0.2) / 3000
    assert collective_time(cluster, "all_reduce", MB, schedule="butterfly") == approx(seconds)


def test_pairs_that_must_be_listed_have_a_limit():
    tuned = star(*2049 * [Link("1 MB/s", latency="1 ms")])
    uneven = np.arange(2049.0**2).reshape(2049, -1)
    for cluster, sizes in (tuned.replace(tcp="untuned"), MB), (tuned, uneven):
        with pytest.raises(ValueError, match="2,048 ranks at most, netsim's limit, not 2,049"):
            collective_time(cluster, "all_to_all", sizes)


def test_an_algorithm_keeps_its_butterfly_on_thousands_or_says_that_it_cannot():
    task = ns.tasks.transformer(layers=1, width=64, context=8)
    algorithm, cluster = ns.algorithms.large_batch(), star(*2049 * [link(1, ms=1)])
    assert checked_setup(algorithm, task, cluster, steps=1).schedule == "butterfly"
    with pytest.warns(UserWarning, match="butterfly takes at most 2,048 ranks"):
        setup = checked_setup(algorithm, task, cluster.replace(tcp="untuned"), steps=1)
    assert setup.schedule is None


@pytest.mark.parametrize(("hub", "seconds"), [(None, 4), (link(1000), 4 + 3)])
def test_an_all_to_all_takes_one_input_for_each_rank(hub, seconds):
    # The first sends 2 × 2 MB. The last gets 2 MB from it and 1 MB from the second.
    cluster = star(*3 * [link(1)], hub=hub)
    assert collective_time(cluster, "all_to_all", [6 * MB, 3 * MB, 0]) == approx(seconds)
