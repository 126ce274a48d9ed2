import math
import random

import pytest
from network_cases import MB, Watched, link, star
from pytest import approx

from netsim import transfer_time
from netsim.network import Fabric, both_ways, crowds


def test_unequal_uploads_to_one_server_end_as_they_do_by_hand():
    # Client k sends k MB into 100 MB/s. While m are left, each moves one MB in m ÷ 100 seconds,
    # until the last ten, which their own 10 MB/s holds back.
    network = Watched(star(link(100), *200 * [link(10)]))
    for client in range(1, 201):
        network.send(client, 0, client * MB, network.done(client))
    ends, clock = network.finish(), 0
    for client in range(1, 201):
        clock += max(201 - client, 10) / 100
        assert ends[client] == approx(clock, rel=1e-9)


def test_two_thousand_uploads_keep_the_server_s_link_full_to_the_end():
    draw = random.Random(0).uniform
    flows = [(client, 0, draw(MB, 9 * MB)) for client in range(1, 2001)]
    expected = sum(size for _, _, size in flows) / MB
    assert transfer_time(star(*2001 * [link()]), flows) == approx(expected, rel=1e-9)


def busy_servers(seed):
    """When each transfer ends, and the bytes so far at times, among cancellations and a cut."""
    draw = random.Random(seed)
    rates = (lambda: draw.choice([1, 2])) if seed % 2 else (lambda: 10 ** draw.uniform(-1, 1))
    links = [link(12), link(25), *(link(rates(), rates()) for _ in range(40))]
    cluster = star(*links)
    if seed % 4 > 1:  # households, two of which hold a server
        uplinks = [link(draw.choice([3, 12, 40])) for _ in range(7)]
        houses = [f"house {node % 7}" for node in range(42)]
        wires = [wire for n in range(7) for wire in both_ways(houses[n], "core", uplinks[n])]
        cluster = cluster.replace(fabric=Fabric(houses, wires))
    network, sent = Watched(cluster), []

    def start(name, source, target, size, patience):
        if name % 25:
            transfer = network.send(source, target, size, network.done(name))
        else:
            transfer = network.collective("all_reduce", [source, target], size, network.done(name))
        network.at(network.env.now + patience, transfer.cancel)

    for name in range(200):
        ends = [draw.randrange(2, 42), draw.choice([0, 0, 0, 1, 1, 2 + name % 40])]
        if ends[0] != ends[1]:
            size = draw.choice([MB, draw.uniform(0, 3 * MB)])
            arguments = name, *ends[:: draw.choice([1, 1, -1])], size, draw.expovariate(0.05)
            network.at(draw.choice([0, draw.uniform(0, 9)]), lambda given=arguments: start(*given))
    tokens = []
    network.at(2.345, lambda: tokens.append(network.cut(range(30, 36))))
    network.at(3.456, lambda: network.mend(tokens[0]))
    for second in range(12):
        network.at(second + 0.123, lambda: sent.append(network.bytes_sent))
    return network.finish(), sent


@pytest.mark.parametrize("seed", range(12))
def test_crowds_change_no_time_and_no_byte(monkeypatch, seed):
    results = []
    for least in (math.inf, 2 if seed % 3 else 16):
        monkeypatch.setattr(crowds, "_LEAST", least)
        results.append(busy_servers(seed))
    (ends, sent), (crowded_ends, crowded_sent) = results
    assert len(ends) > 50
    assert crowded_ends == approx(ends, rel=1e-7) and crowded_sent == approx(sent, rel=1e-7)
