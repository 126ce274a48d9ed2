"""Who talks to whom in a round of gossip."""

import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Annotated, Any

from netsim import checks
from netsim.runtime.memo import by_identity
from netsim.runtime.worker import Worker

NAMES = ("exponential", "ring", "random", "complete")
Edges = tuple[tuple[int, int], ...]
Ranks = tuple[int, ...]
Place = tuple[Sequence[int], dict[int, float]]  # the ranks to send to, and each sender's weight
Links = dict[int, list[int]]


def _parsed(graph: Any, argument: str) -> str | Edges:
    if isinstance(graph, str):
        return checks.choice(graph, NAMES, argument)
    edges = getattr(graph, "edges", graph)  # a NetworkX graph has them
    try:
        pairs = [(a, b) for a, b in edges] if iter(edges) is not edges else None
    except (TypeError, ValueError):
        pairs = None
    if pairs is None:
        raise TypeError(
            f'{argument} must be a name such as "ring", or pairs of ranks such as '
            f"[(0, 1), (1, 2)], not {graph!r}"
        )
    name = f"a rank in {argument}"
    return tuple((checks.whole(a, name, 0), checks.whole(b, name, 0)) for a, b in pairs)


Graph = Annotated[Any, _parsed]


def neighbours(
    worker: Worker, graph: object, every: int, *, directed: bool = False
) -> Callable[[Ranks], Place]:
    """This worker's place in the graph, given the ranks of a round of `every` steps.

    Given edges run both ways unless `directed`.
    """
    shape = worker.once("gossip's graph", partial(_checked, graph, worker.size, directed))

    def place(ranks: Ranks) -> Place:
        if isinstance(shape, str):
            targets, sources = _named(worker, shape, every, ranks)
            return targets, dict.fromkeys(sources, 1 / (len(sources) + 1))
        to, into = _adjacency(shape, ranks, directed)
        own = into[worker.rank]
        # Metropolis weights are symmetric, so they keep the workers' mean.
        return to[worker.rank], {rank: 1 / (1 + max(len(own), len(into[rank]))) for rank in own}

    return place


def _named(worker: Worker, name: str, every: int, ranks: Ranks) -> tuple[list[int], list[int]]:
    """The targets and the sources, in a graph that is laid over those who are there."""
    own, size = bisect_left(ranks, worker.rank), len(ranks)
    if name == "exponential" and size > 1:
        distance = 2 ** (worker.phase(every * (size - 1).bit_length()) // every)
        return [ranks[(own + distance) % size]], [ranks[(own - distance) % size]]
    near = {(own - 1) % size, (own + 1) % size}
    if name == "random":
        near = {_partners(worker.seed("pairs", worker.steps // every), size)[own]}
    elif name == "complete":
        near = set(range(size))
    both_ways = [ranks[each] for each in sorted(near - {own})]
    return both_ways, both_ways


@lru_cache(maxsize=64)
def _partners(seed: int, size: int) -> list[int]:
    """A random matching, drawn once for all the workers. The odd one out is its own partner."""
    order, partners = random.Random(seed).sample(range(size), size), list(range(size))
    for a, b in zip(order[::2], order[1::2], strict=False):
        partners[a], partners[b] = b, a
    return partners


@by_identity
def _adjacency(edges: Edges, ranks: Ranks, directed: bool) -> tuple[Links, Links]:
    """Each rank's targets and sources. A path through ranks that are away becomes an edge."""
    links, present = _links(edges, directed), set(ranks)
    targets: Links = {}
    sources: Links = {rank: [] for rank in ranks}
    for rank in ranks:
        targets[rank] = sorted(_reached(links, rank, stops=present) & present)
        targets[rank].remove(rank)
        for target in targets[rank]:
            sources[target].append(rank)
    return targets, sources


def _checked(graph: object, size: int, directed: bool) -> str | Edges:
    if isinstance(edges := _parsed(graph, "graph"), str):
        return edges
    for a, b in edges:
        if max(a, b) >= size:
            raise ValueError(f"graph joins {a} and {b}, but the ranks run from 0 to {size - 1}")
    backwards = tuple((b, a) for a, b in edges)
    for pairs, way in (edges, "from rank 0 to rank {}"), (backwards, "from rank {} to rank 0"):
        if missing := set(range(size)) - _reached(_links(pairs, directed), 0, stops=set()):
            path = way.format(min(missing))
            raise ValueError(f"graph is in pieces: no path leads {path}; add an edge")
    return edges


def _links(edges: Edges, directed: bool) -> Links:
    links: Links = defaultdict(list)
    for a, b in edges:
        links[a].append(b)
        if not directed:
            links[b].append(a)
    return links


def _reached(links: Links, start: int, stops: set[int]) -> set[int]:
    """The ranks to which a path leads that passes through none of the `stops`."""
    reached, frontier = {start}, {start}
    while frontier:
        found = {b for a in frontier for b in links[a]} - reached
        reached |= found
        frontier = found - stops
    return reached
