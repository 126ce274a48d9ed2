"""What spares thousands of workers the same work must give each what it would have found."""

import random

import netsim as ns
from netsim.runtime.mailbox import Mailbox, Message
from netsim.runtime.memo import by_identity

SHAPES = ns.tasks.transformer(layers=1, width=64, context=8)
CLUSTER = ns.Cluster(3 * [ns.Node("T4", "ethernet-10g")])


def gathered(shares):
    """What each of three workers gets, if those in `shares` pass `shared`."""
    got = []

    @ns.algorithm
    async def gather(worker):
        got.append(await worker.all_gather([10 * worker.rank], shared=worker.rank in shares))

    ns.simulate(gather(), SHAPES, CLUSTER, steps=1)
    assert got == 3 * [{0: [0], 1: [10], 2: [20]}]
    return got


def test_a_gathered_dict_is_shared_only_if_all_ask():
    assert len(set(map(id, gathered({0, 1, 2})))) == 1
    assert len({id(each[0]) for each in gathered({0, 1})}) == 3


def test_once_is_once_in_each_run():
    found = []

    @ns.algorithm
    async def first(worker):
        found.append(worker.once("who", lambda: (worker.rank, len(found))))

    for _ in range(2):
        ns.simulate(first(), SHAPES, CLUSTER, steps=1)
    assert found == 3 * [(0, 0)] + 3 * [(0, 3)]


def test_by_identity_tells_equal_objects_apart_and_equal_numbers_not():
    calls = []
    function = by_identity(lambda items, number: calls.append(number) or sum(items) + number)
    items = [1, 2]
    assert [function(items, int("1000")), function(items, int("1000"))] == [1003, 1003]
    assert function([1, 2], 1000) == 1003
    assert calls == [1000, 1000]


def test_a_mailbox_pairs_each_with_the_oldest_that_fits():
    draw, box = random.Random(0), Mailbox()
    messages, requests, expected = [], [], {}

    def oldest(items, source, tag):
        fits = (e for e in items if e[1] == tag and (e[0] == source or None in (e[0], source)))
        if found := next(fits, None):
            items.remove(found)
        return found

    for number in range(2000):
        source, tag = draw.randrange(4), draw.randrange(2)
        if draw.random() < 0.5:
            box.deliver(source, Message(source, tag, number), None)
            message, request = (source, tag, number), oldest(requests, source, tag)
        else:
            source = draw.choice([source, source, None])
            request = source, tag, box.request(source, tag)
            message = oldest(messages, source, tag)
        if message and request:
            expected[request[2]] = message[::2] if request[0] is None else message[2]
        else:
            (messages if message else requests).append(message or request)
    assert {handle: handle.value for handle in expected} == expected
    assert not any(handle.settled for _, _, handle in requests)
