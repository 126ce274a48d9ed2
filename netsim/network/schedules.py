"""The textbook schedules, in which a message waits for the one that it depends on.

Each takes a group, and `cost`: for some routes, the seconds that a message costs beyond its bytes.
See Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in
MPICH" (2005).
"""

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from netsim.network.all_pairs import all_pairs, all_pairs_of
from netsim.network.balancing import best_shares
from netsim.network.groups import CollectiveCall, Edges, RankGroup, Step
from netsim.network.routes import Floats, Ints, Route

MessageCost = Callable[[Route[Floats]], Floats]


def textbook(call: CollectiveCall, cost: MessageCost) -> Iterator[Step]:
    """The steps of any collective. Where it names no schedule, the ring."""
    group = call.group
    match call.kind, call.schedule:
        case "all_reduce", "tree":
            return tree(group, cost, call.size)
        case "all_reduce", "halving-doubling":
            return halving_doubling(group, cost, call.size)
        case "all_reduce", "hierarchical":
            return hierarchical(group, cost, call.size)
        case "all_reduce", "butterfly":
            return butterfly(group, cost, call.size)
        case "all_reduce", _:
            return ring(group, cost, call.size)
        case "broadcast", "tree":
            return binomial_broadcast(group, cost, call.size, call.root)
        case "broadcast", _:
            return chain_broadcast(group, cost, call.size, call.root)
        case "all_to_all", _:
            return all_to_all(
                group, cost, call.size / group.size if call.sizes is None else call.sizes
            )
        case "barrier", _:
            return barrier(group, cost)
        case _:  # all-gather and reduce-scatter
            return ring_gather(group, cost, call.parts)


def exchange(edges: Edges, cost: MessageCost, sizes: Floats | float, times: Ints | int = 1) -> Step:
    """Every edge sends its bytes, `times` over."""
    total = np.broadcast_to(sizes * times, edges.count).astype(float)
    seconds = (edges.drain(total) + times * cost(edges.route)).max()
    return Step(edges, total, float(seconds), float(np.max(times)))


def ring(group: RankGroup, cost: MessageCost, size: float) -> Iterator[Step]:
    """Everyone passes a chunk to the next, until each has gone round twice."""
    yield exchange(group.ring, cost, size / group.size, 2 * (group.size - 1))


def ring_gather(group: RankGroup, cost: MessageCost, sizes: Floats) -> Iterator[Step]:
    """Everyone's part goes round the ring. The largest may take longer than the slowest edge."""
    edges = group.ring
    steps = group.size - 1
    step = exchange(edges, cost, gathered(sizes) / steps, steps)
    journey = sizes.max() * edges.pace + cost(edges.route)
    unused = journey[sizes.argmax() - 1]
    yield step._replace(seconds=max(step.seconds, float(journey.sum() - unused)))


def gathered(sizes: Floats) -> Floats:
    """The bytes on each edge of a ring all-gather: all parts but the receiver's own."""
    return sizes.sum() - np.roll(sizes, -1)


def chain_broadcast(group: RankGroup, cost: MessageCost, size: float, root: int) -> Iterator[Step]:
    """A broadcast along the ring, in which everyone forwards bytes as they come."""
    order = np.roll(group.everyone, -root)
    edges = Edges(group, order[:-1], order[1:])
    sizes = np.full(edges.count, size)
    yield Step(edges, sizes, edges.wire_time(sizes) + float(cost(edges.route).sum()), edges.count)


def binomial_broadcast(
    group: RankGroup, cost: MessageCost, size: float, root: int
) -> Iterator[Step]:
    """A broadcast down a binomial tree: those who have the bytes double each round."""
    order = np.roll(group.everyone, -root)
    for distance in _doublings(group.size):
        targets = order[distance : 2 * distance]
        yield exchange(Edges(group, order[: len(targets)], targets), cost, size)


def tree(group: RankGroup, cost: MessageCost, size: float) -> Iterator[Step]:
    """Sum up a binomial tree, nearest neighbours first, and broadcast down it."""
    levels = [(group.everyone[d :: 2 * d], d) for d in _doublings(group.size)]
    for children, distance in levels:
        yield exchange(Edges(group, children, children - distance), cost, size)
    for children, distance in reversed(levels):
        yield exchange(Edges(group, children - distance, children), cost, size)


def halving_doubling(group: RankGroup, cost: MessageCost, size: float) -> Iterator[Step]:
    """Swap halves, quarters and so on with ever farther partners, and then the reverse.

    Ranks beyond a power of two hand their input to a neighbour, and get the result from it.
    """
    power = 1 << (group.size.bit_length() - 1)
    extra = 2 * np.arange(group.size - power) + 1
    core = np.delete(group.everyone, extra)
    halvings = [
        exchange(Edges(group, core, core[np.arange(power) ^ distance]), cost, size / distance / 2)
        for distance in _doublings(power)
    ]
    if len(extra):
        yield exchange(Edges(group, extra, extra - 1), cost, size)
    yield from halvings
    yield from reversed(halvings)
    if len(extra):
        yield exchange(Edges(group, extra - 1, extra), cost, size)


def hierarchical(group: RankGroup, cost: MessageCost, size: float) -> Iterator[Step]:
    """Reduce-scatter in each site, all-reduce each shard among the sites, and all-gather."""
    sites = _sites(group)
    if len(sites) in (1, group.size):
        yield from ring(group, cost, size)
        return
    rings = [site for site in sites if len(site) > 1]
    members = np.concatenate([np.full(len(site), len(site)) for site in rings])
    inside = Edges(group, np.concatenate(rings), np.concatenate([np.roll(s, -1) for s in rings]))
    within = exchange(inside, cost, size / members, members - 1)

    # Sites of different sizes cut the tensor differently. Each piece has one owner in each site.
    counts = {len(site) for site in sites}
    cuts = sorted({Fraction(shard, count) for count in counts for shard in range(count)})
    owners = np.array([[site[int(cut * len(site))] for site in sites] for cut in cuts])
    pieces = np.repeat(np.diff([*map(float, cuts), 1.0]), len(sites)) * size
    keys = (owners * group.size + np.roll(owners, -1, axis=1)).ravel()
    pairs, which = np.unique(keys, return_inverse=True)
    across = Edges(group, pairs // group.size, pairs % group.size)
    yield within
    yield exchange(across, cost, np.bincount(which, pieces) / len(sites), 2 * (len(sites) - 1))
    yield within


def butterfly(group: RankGroup, cost: MessageCost, size: float) -> Iterator[Step]:
    """Everyone sums one part for all, and faster peers take larger parts.

    Diskin et al., "Distributed Deep Learning in Open Collaborations" (arXiv 2106.10207).
    """
    parts = size * best_shares(group, size, lambda route: 2 * cost(route))
    # Sums go back while inputs still come in, so both directions of a link are busy together.
    edges, sizes = all_pairs(group, parts, parts)
    yield Step(edges, sizes, float((edges.drain(sizes) + 2 * cost(edges.route)).max()), 2)


def all_to_all(group: RankGroup, cost: MessageCost, sizes: Floats | float) -> Iterator[Step]:
    """Everyone sends to everyone at once: the same bytes to each, or those of a matrix."""
    uneven = isinstance(sizes, np.ndarray)
    edges, each = all_pairs_of(group, np.asarray(sizes)) if uneven else all_pairs(group, sizes)
    yield exchange(edges, cost, each)


def barrier(group: RankGroup, cost: MessageCost) -> Iterator[Step]:
    """Signal the ranks 1, 2, 4 and so on places ahead."""
    for distance in _doublings(group.size):
        yield exchange(Edges(group, group.everyone, np.roll(group.everyone, -distance)), cost, 0.0)


def _doublings(size: int) -> list[int]:
    return [1 << power for power in range((size - 1).bit_length())]


def _sites(group: RankGroup) -> list[Ints]:
    """The group's positions by site, or by node if they are all in one site."""
    labels = group.wiring.site_of[group.ranks].tolist()
    sites: dict[int, list[int]] = {}
    for position, label in enumerate(labels if len(set(labels)) > 1 else group.nodes.tolist()):
        sites.setdefault(label, []).append(position)
    return [np.array(site) for site in sites.values()]
