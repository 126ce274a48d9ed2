"""What schedules and transports work with: a group of ranks, its edges, and steps over them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from netsim import limits
from netsim.network.plans import Load
from netsim.network.routes import Floats, Ints, many_routes, sums_by
from netsim.network.wiring import Wiring

Built = TypeVar("Built")


class CollectiveCall(NamedTuple):
    """One collective, with checked arguments."""

    kind: str
    group: "RankGroup"
    size: float  # bytes in each rank's input; the most, where they differ
    sizes: Floats | None = None  # where they differ: by position, or by sender and receiver
    root: int = 0  # a position
    schedule: str | None = None  # None leaves the choice to the transport

    @property
    def parts(self) -> Floats:
        """The bytes that each position ends a reduce-scatter with, or brings to an all-gather."""
        if self.sizes is not None:
            return self.sizes
        count = self.group.size
        return np.full(count, self.size / count if self.kind == "reduce_scatter" else self.size)


class Step(NamedTuple):
    """A phase as a schedule sees it, with the network to itself."""

    edges: "Edges"
    sizes: Floats  # bytes on each edge
    seconds: float
    hops: float = 1  # messages one after another
    pipelined: bool = False  # whether the bytes flow all the while, or latencies leave gaps
    together: int = 1  # how many of the `hops` are in flight at once


class RankGroup:
    """Some ranks in ring order. Schedules name them by position."""

    def __init__(self, wiring: Wiring, ranks: Sequence[int]) -> None:
        self.wiring = wiring
        self.size = len(ranks)
        self.ranks = np.array(ranks)
        self.nodes = wiring.node_of[self.ranks]
        nodes = self.nodes.tolist()
        members = Counter(nodes)
        self.node_set = frozenset(members)
        self.nic_share = wiring.nic_share(self.nodes, np.array([members[node] for node in nodes]))
        self.everyone = np.arange(self.size)
        self._cache: dict[object, object] = {}

    @cached_property
    def ring(self) -> "Edges":
        """From each position to the next."""
        return self._ring(self.everyone)

    @cached_property
    def ring_backwards(self) -> "Edges":
        """From each position to the one before, starting with the last."""
        return self._ring(self.everyone[::-1])

    @cached_property
    def pairs(self) -> "Edges":
        """From each position to every other."""
        if self.size > limits.PAIRED:
            raise too_many_pairs(self.size)
        sources, targets = np.nonzero(~np.eye(self.size, dtype=bool))
        return Edges(self, sources, targets)

    @property
    def has_pairs(self) -> bool:
        """Whether it holds the routes of all pairs."""
        return "pairs" in vars(self)

    def cached(self, build: Callable[["RankGroup"], Built]) -> Built:
        """`build(self)`, worked out once: what a schedule or a transport needs at every size."""
        if build not in self._cache:
            self._cache[build] = build(self)
        return cast(Built, self._cache[build])

    def _ring(self, order: Ints) -> "Edges":
        # Between two nodes, acknowledgements ride on the data that goes the other way.
        return Edges(self, order, np.roll(order, -1), acks=len(self.node_set) > 2)


class Edges:
    """Flows from some positions of a group to others, with their routes as arrays."""

    def __init__(self, group: RankGroup, sources: Ints, targets: Ints, acks: bool = False) -> None:
        wiring = self.wiring = group.wiring
        self._positions = group.size
        self.sources = sources
        self.targets = targets
        self.count = len(sources)
        a, b = group.nodes[sources], group.nodes[targets]
        remote = a != b
        self._counted = remote & (a != wiring.hub)  # as sent by a node
        first = np.where(remote, 2 * a, wiring.first_inside + 2 * group.ranks[sources])
        last = np.where(remote, 2 * b, wiring.first_inside + 2 * group.ranks[targets]) + 1
        each = np.arange(self.count)
        edge = [each, each]
        link = [first, last]
        share = group.nic_share * (wiring.beside_acks[group.nodes] if acks else 1)
        reach = [np.where(remote, share[end], 1.0) for end in (sources, targets)]
        if wiring.cluster.fabric and remote.any():
            crossing, wires = wires_between(wiring, a[remote], b[remote])
            edge.append(each[remote][crossing])
            link.append(wires)
            reach.append(np.ones(len(wires)))

        # One entry for each link of each route, sorted by edge, so that `reduceat` joins a route.
        order = np.argsort(np.concatenate(edge), kind="stable")
        self._edge = np.concatenate(edge)[order]
        used = np.concatenate(link)[order]
        self._starts = self._edge.searchsorted(each)
        self.links, self._slot = np.unique(used, return_inverse=True)
        self._capacity = wiring.capacities[used] * np.concatenate(reach)[order]
        self.route = many_routes(wiring.hop_table, used, self._starts, remote)
        self.longest = float(self.route.latency.max())
        self.variance = float(self.route.variance.max())
        # A link whose rate changes is left to the engine, unless some of its NICs are unused.
        self._steady: slice | NDArray[np.bool_] = slice(None)
        if wiring.traces:
            changing = np.array([link in wiring.traces for link in self.links.tolist()])
            self._steady = ~changing[self._slot] | (self._capacity < wiring.capacities[used])

    @property
    def crossings(self) -> tuple[Ints, Ints, Floats]:
        """For each link of each route: the edge, the link numbered from 0, and its capacity."""
        return self._edge, self._slot, self._capacity

    def drain(self, sizes: Floats) -> Floats:
        """Seconds for each edge to send its bytes, at the pace of the fullest link on its route."""
        waits = np.maximum.reduceat(self._waits(sizes), self._starts)
        return np.maximum(waits, sizes / self.route.flow_cap)

    def wire_time(self, sizes: Floats) -> float:
        """Seconds until all edges have sent their bytes."""
        return float(self.drain(sizes).max())

    def handled(self, sizes: Floats) -> Floats:
        """The bytes that each position sends and receives."""
        sent = sums_by(self.sources, sizes, self._positions)
        return sent + sums_by(self.targets, sizes, self._positions)

    @cached_property
    def pace(self) -> Floats:
        """Seconds a byte on each edge, when all send alike."""
        return self.drain(np.ones(self.count))

    @cached_property
    def alone(self) -> Floats:
        """Seconds a byte on each edge, when no other sends."""
        return 1 / np.minimum(
            np.minimum.reduceat(self._capacity, self._starts), self.route.flow_cap
        )

    def load(self, shares: Floats) -> tuple[Load, float]:
        """The load of these bytes on each edge, and the least seconds that steady links allow."""
        if (shares == 1).all():
            return self._even_load
        return self._load(shares)

    @cached_property
    def _even_load(self) -> tuple[Load, float]:
        return self._load(np.ones(self.count))

    def _load(self, shares: Floats) -> tuple[Load, float]:
        totals = self._totals(shares)
        some = totals > 0
        carried = dict(zip(self.links[some].tolist(), totals[some].tolist(), strict=True))
        least = max(
            self._waits(shares)[self._steady].max(initial=0), (shares / self.route.flow_cap).max()
        )
        return Load.on(self.wiring, carried, self._leaving(shares)), float(least)

    def _waits(self, sizes: Floats) -> Floats:
        return self._totals(sizes)[self._slot] / self._capacity

    def _totals(self, sizes: Floats) -> Floats:
        return sums_by(self._slot, sizes[self._edge])

    def _leaving(self, sizes: Floats) -> float:
        return float(sizes[self._counted].sum())


def too_many_pairs(ranks: int) -> ValueError:
    return ValueError(
        "all-to-all, the butterfly and Hivemind have to be timed pair by pair here, for "
        f"{limits.PAIRED:,} ranks at most, netsim's limit, not {ranks:,}; docs/limits.md says "
        'when. Use smaller groups, or for all-reduce schedule="tree" with another transport '
        'than "hivemind"'
    )


def wires_between(wiring: Wiring, a: Ints, b: Ints) -> tuple[Ints, Ints]:
    """For each wire on each route from nodes `a` to nodes `b`: the route's index, and the wire."""
    nodes = len(wiring.cluster.nodes)
    keys, which = np.unique(wiring.switch_of[a] * nodes + wiring.switch_of[b], return_inverse=True)
    routes = [wiring.between(*divmod(key, nodes)) for key in keys.tolist()]
    flat = np.array([wire for route in routes for wire in route], dtype=np.intp)
    lengths = np.array([len(route) for route in routes])
    counts = lengths[which]
    route = np.repeat(np.arange(len(a)), counts)
    along = np.arange(len(route)) - (counts.cumsum() - counts)[route]
    return route, flat[(lengths.cumsum() - lengths)[which][route] + along]
