"""A cluster as numbered directed links, and the routes over them. Rates here are in bytes/s."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np

from netsim.network.corrections import Correction
from netsim.network.fabric import Fabric, Vertex
from netsim.network.link import Link, free_rate
from netsim.network.routes import Floats, Hop, Ints
from netsim.network.trace import Sampled, Trace
from netsim.network.tree import as_tree, path_in

if TYPE_CHECKING:
    import networkx as nx

_WIRE_COST = 1e-12  # seconds; makes the route of fewest wires win among those of equal latency
_NO_HOP = Hop()
# Over TCP, one thread for each GPU copies NCCL's bytes through the kernel (src/transport/
# net_socket.cc). This is what one sends while it receives as much, in the sweep of two T4s.
_SOCKET_THREAD = 2e9


class NodeLike(Protocol):
    """What is read of a Node."""

    @property
    def link(self) -> Link: ...
    @property
    def gpus(self) -> int: ...
    @property
    def nics(self) -> int: ...
    @property
    def interconnect(self) -> Link | None: ...


class ClusterLike(Protocol):
    """What is read of a Cluster, which lies above this file because it names the transports."""

    @property
    def nodes(self) -> Sequence[NodeLike]: ...
    @property
    def node_of(self) -> Sequence[int]: ...
    @property
    def sites(self) -> Sequence[Sequence[int]]: ...
    @property
    def fabric(self) -> Fabric | None: ...
    @property
    def overhead(self) -> float: ...
    @property
    def corrections(self) -> Sequence[Correction]: ...
    @property
    def bulk_delay(self) -> float: ...
    @property
    def tcp(self) -> str: ...
    @property
    def transport(self) -> str: ...


class Wiring:
    """Node n has links 2n (up) and 2n + 1 (down). Each GPU's pair follows, and then the wires.

    A link that is absent, or that flows do not share, has infinite `capacity`. `hub` is the node
    that stands for a hub, if one does.
    """

    def __init__(self, cluster: ClusterLike, framed: bool, hub: int | None = None) -> None:
        self.cluster = cluster
        self.framed = framed
        self.hub = hub
        self.first_inside = 2 * len(cluster.nodes)
        self.first_wire = self.first_inside + 2 * len(cluster.node_of)
        self.capacity: list[float] = []  # the mean, where it changes
        self.hops: list[Hop] = []
        self.ends: list[tuple[Link | None, int]] = []  # each one's Link, and how many side by side
        self.traces: dict[int, Trace | Sampled] = {}
        self._between: dict[tuple[Vertex, Vertex], tuple[int, ...]] = {}
        self._wire: dict[tuple[Vertex, Vertex], int] = {}
        self.host_rates: dict[int, float] = {}  # of the links that may be faster than their hosts
        self.nics_in_use = [min(node.gpus, node.nics) for node in cluster.nodes]
        self._nics_in_use = np.array(self.nics_in_use)
        fabric = cluster.fabric
        for index, node in enumerate(cluster.nodes):
            absent = fabric is not None and fabric.attach[index] is None
            self._add_pairs(None if absent else node.link, node.nics, 1)
        if cluster.transport == "nccl":
            self._bind_to_hosts()
        for node in cluster.nodes:
            self._add_pairs(node.interconnect if node.gpus > 1 else None, 1, node.gpus)
        for wire in fabric.wires if fabric else ():
            index = self._wire[wire.source, wire.target] = len(self.hops)
            self._add(wire.link, 1, Hop.over(wire.link), wire.link.up, wire.link.up_trace)
            if not wire.shared:
                self.hops[index] = self.hops[index]._replace(flow_cap=self.capacity[index])
                self.capacity[index] = math.inf
        self.tree = as_tree(fabric, self._wire) if fabric else None
        if fabric and not self.tree:
            self._check_routes()

    def payload_rate(self, index: int, line_rate: float) -> float:
        """What is left for us of `line_rate` bit/s on a link."""
        link, count = self.ends[index]
        assert link is not None
        rate = free_rate(link, line_rate) * count * (link.payload_share if self.framed else 1) / 8
        return min(rate, self.host_rates.get(index, math.inf))

    def nic_share(self, nodes: Ints, members: Ints) -> Floats:
        """The share of a node's NICs that `members` of its GPUs reach: one each, or their part."""
        return np.minimum(1.0, members / self._nics_in_use[nodes])

    def links(self, source: int, target: int) -> tuple[int, ...]:
        """The links from one rank to another."""
        a, b = self.cluster.node_of[source], self.cluster.node_of[target]
        if a == b:
            return self.first_inside + 2 * source, self.first_inside + 2 * target + 1
        return 2 * a, *self.between(a, b), 2 * b + 1

    def between(self, a: int, b: int) -> tuple[int, ...]:
        """The wires from node a's switch to node b's."""
        fabric = self.cluster.fabric
        if fabric is None:
            return ()
        ends = fabric.vertex(a), fabric.vertex(b)
        if self.tree:
            return path_in(self.tree, *ends)
        if ends not in self._between:
            if ends in self._wire and (fabric.direct or ends[0] == ends[1]):
                path = list(ends)
            else:
                import networkx as nx

                path = nx.bidirectional_dijkstra(self._graph, *ends)[1]
            self._between[ends] = tuple(self._wire[step] for step in pairwise(path))
        return self._between[ends]

    @cached_property
    def capacities(self) -> Floats:
        """`capacity` as an array."""
        return np.array(self.capacity)

    @cached_property
    def hop_table(self) -> Floats:
        """`hops` as an array, one row for each."""
        return np.fromiter(chain.from_iterable(self.hops), float).reshape(len(self.hops), -1)

    @cached_property
    def beside_acks(self) -> Floats:
        """The share of each node's steady links left for data, if it sends as much as it gets."""
        links = [link for link, _ in self.ends[: self.first_inside : 2]]
        steady = [k if k and not (k.up_trace or k.down_trace) else None for k in links]
        return np.array([1 / (1 + k.ack_share) if k and self.framed else 1.0 for k in steady])

    @cached_property
    def node_of(self) -> Ints:
        """Each rank's node."""
        return np.array(self.cluster.node_of)

    @cached_property
    def site_of(self) -> Ints:
        """Each rank's site."""
        sites = self.cluster.sites
        numbers = np.empty(len(self.node_of), dtype=np.intp)
        numbers[list(chain(*sites))] = np.repeat(np.arange(len(sites)), list(map(len, sites)))
        return numbers

    @cached_property
    def switch_of(self) -> Ints:
        """For each node, the first node at the same place in the fabric."""
        first: dict[Vertex, int] = {}
        fabric = self.cluster.fabric
        assert fabric is not None
        return np.array([first.setdefault(fabric.vertex(n), n) for n in range(len(fabric.attach))])

    @cached_property
    def _graph(self) -> "nx.DiGraph":
        import networkx as nx

        fabric = self.cluster.fabric
        assert fabric is not None
        graph = nx.DiGraph()
        graph.add_nodes_from(map(fabric.vertex, range(len(fabric.attach))))
        graph.add_weighted_edges_from(
            (wire.source, wire.target, wire.link.latency + _WIRE_COST) for wire in fabric.wires
        )
        return graph

    def _check_routes(self) -> None:
        import networkx as nx

        fabric = self.cluster.fabric
        assert fabric is not None
        start = fabric.vertex(0)
        reached, reaching = nx.descendants(self._graph, start), nx.ancestors(self._graph, start)
        for node in range(len(fabric.attach)):
            vertex = fabric.vertex(node)
            if vertex != start and not (vertex in reached and vertex in reaching):
                a, b = (node, 0) if vertex in reached else (0, node)
                raise ValueError(
                    f"the cluster has no route from node {a} to node {b}; add a link to join them"
                )

    def _bind_to_hosts(self) -> None:
        """A ring leaves by each NIC from one GPU and comes in to another, so two threads serve it.

        A link's measured `efficiency` holds what its hosts cost already.
        """
        for index, (link, _) in enumerate(self.ends):
            if (
                link
                and link.protocol == "tcp"
                and link.efficiency is None
                and index // 2 != self.hub
            ):
                node = self.cluster.nodes[index // 2]
                rate = _SOCKET_THREAD * min(node.gpus, 2 * node.nics)
                if rate < self.capacity[index] or index in self.traces:
                    self.host_rates[index] = rate
                    self.capacity[index] = min(rate, self.capacity[index])

    def _add_pairs(self, link: Link | None, count: int, pairs: int) -> None:
        """So many pairs of an up and a down link, each `count` of `link` side by side."""
        if link is None:
            self.capacity += 2 * pairs * [math.inf]
            self.hops += 2 * pairs * [_NO_HOP]
            self.ends += 2 * pairs * [(None, 0)]
            return
        while pairs and not self._repeats(link, count):
            hop = Hop.over(link)
            self._add(link, count, hop, link.up, link.up_trace)
            self._add(link, count, hop, link.down, link.down_trace)
            pairs -= 1
        self.capacity += pairs * self.capacity[-2:]  # thousands would be slow to work out
        self.hops += pairs * self.hops[-2:]
        self.ends += pairs * self.ends[-2:]

    def _repeats(self, link: Link, count: int) -> bool:
        last, beside = self.ends[-1] if self.ends else (None, 0)
        return link is last and count == beside and not (link.up_trace or link.down_trace)

    def _add(
        self, link: Link, count: int, hop: Hop, rate: float, trace: Trace | Sampled | None
    ) -> None:
        index = len(self.hops)
        self.hops.append(hop)
        self.ends.append((link, count))
        self.capacity.append(self.payload_rate(index, rate))
        if trace:
            self.traces[index] = trace
