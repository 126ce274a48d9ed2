"""Turns each message and collective into a plan, by the transport's rules, and remembers it."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netsim import checks, limits
from netsim.device import Device
from netsim.network.cluster import Cluster, Node
from netsim.network.collectives import checked_schedule, checked_sizes
from netsim.network.groups import CollectiveCall, RankGroup, Step
from netsim.network.hosts import HostLimits
from netsim.network.hub import download_cost, switch_of, through_hub, upload_cost
from netsim.network.plans import NO_LOAD, Load, Phase, TransferPlan
from netsim.network.routes import Route, one_route
from netsim.network.transports import TRANSPORTS
from netsim.network.untuned import UntunedHosts
from netsim.network.wiring import Wiring

_REMEMBERED = 100_000  # about the ranks in all remembered plans; past it, they are forgotten
_PLANS_A_RANK = 32  # or so many for each rank, on a large cluster
_MOST_CONNECTIONS = 8192

Replica = Callable[[int], Collection[int]] | None  # gives the ranks of a rank's nested replica


class _Connection(NamedTuple):
    """What all messages from one rank to another have in common."""

    load: Load
    limit: float
    tail: float
    jitter: float
    nodes: tuple[int, int]
    route: Route[float] | None = None
    rate: float = math.inf  # like `limit`, but with the mean of the rates that change


class Planner:
    """The plans of one cluster. Its hub is wired as one more node, and has the last rank."""

    def __init__(self, cluster: Cluster, replica: Replica = None) -> None:
        self._cluster = cluster
        self._replica = replica
        self._hub = cluster.workers
        self.transport = TRANSPORTS[cluster.transport]
        self.wiring = _wired(cluster, self.transport.framed)
        self.limits = HostLimits(self.wiring)
        self.untuned = UntunedHosts(self.transport.framed) if cluster.tcp == "untuned" else None
        self._place = {node: place for place, node in enumerate(cluster.order or ())}
        self._connections: dict[tuple[int, int, bool], _Connection] = {}
        self._groups: dict[tuple[int, ...], RankGroup] = {}
        self._plans: dict[Hashable, tuple[TransferPlan, frozenset[int]]] = {}
        self._held = 0
        self._pairs = 0

    def legs(
        self, source: int, target: int, size: float, *, bulk: bool = False
    ) -> tuple[TransferPlan, ...]:
        """One send to a worker that expects it, or else a `bulk` transfer: direct, or by the hub.

        In a bulk transfer, both ends start together and use all of their nodes' NICs.
        """
        self._check_ranks((source, target))
        if self._cluster.hub and self._need_hub((source, target)):
            upload = self._message(source, self._hub, size, bulk)
            return upload, self._message(self._hub, target, size, bulk)
        return (self._message(source, target, size, bulk),)

    def _message(self, source: int, target: int, size: float, bulk: bool) -> TransferPlan:
        connection = self._connections.get(key := (source, target, bulk))
        if connection is None:
            if len(self._connections) > _MOST_CONNECTIONS:
                self._connections.clear()
            connection = self._connections[key] = self._connect(source, target, bulk)
        if not 0 <= size < math.inf:
            checks.number(size, "nbytes", zero=True)
        load, limit, tail, jitter, nodes, route, rate = connection
        phase = Phase(load, size if source != target else 0.0, limit, 0.0)
        plan = TransferPlan((phase,), tail, jitter, nodes)
        if self.untuned and route:
            return self.untuned.message(plan, (source, target), route, rate)
        return plan

    def collective(
        self,
        kind: str,
        ranks: tuple[int, ...],
        nbytes: ArrayLike,
        root: int | None,
        schedule: str | None,
    ) -> tuple[TransferPlan, frozenset[int]]:
        """One collective, and its ranks as a set."""
        if isinstance(nbytes, int | float):
            sizes: Hashable = nbytes
        else:
            array = np.asarray(nbytes, dtype=float)
            sizes = array.shape, array.tobytes()
        key = kind, ranks, sizes, root, schedule
        found = self._plans.get(key)
        if found is None:
            weight = 20 + len(ranks) + np.size(nbytes)
            self._held += weight
            if self._held > max(_REMEMBERED, _PLANS_A_RANK * self._hub):
                self._plans.clear()
                self._groups.clear()
                self._held = weight
            found = self._plans[key] = self._plan(kind, ranks, nbytes, root, schedule)
        return found

    def _connect(self, source: int, target: int, bulk: bool) -> _Connection:
        wiring = self.wiring
        a, b = wiring.cluster.node_of[source], wiring.cluster.node_of[target]
        if source == target:
            return _Connection(NO_LOAD, math.inf, 0.0, 0.0, (a, b))
        links = wiring.links(source, target)
        route = one_route(map(wiring.hops.__getitem__, links), a != b)
        limit = route.flow_cap
        for link in links:
            if wiring.capacity[link] < limit and link not in wiring.traces:
                limit = wiring.capacity[link]
        if a != b and not bulk:
            for node, link in (a, links[0]), (b, links[-1]):
                if wiring.nics_in_use[node] > 1:
                    limit = min(limit, 1 / wiring.nics_in_use[node] * wiring.capacity[link])
        load = Load.on(wiring, dict.fromkeys(links, 1.0), float(a not in (b, wiring.hub)))
        if a == wiring.hub:
            tail = download_cost(route)
        elif b == wiring.hub:
            tail = upload_cost(route) + self._cluster.overhead
        else:
            tail = self.transport.message_cost(route, posted=not bulk) + self._cluster.overhead
        rate = limit
        if load.varying:
            rate = min(limit, *(wiring.capacity[link] for link in links))
        self.limits.see_message(route, rate)
        return _Connection(load, limit, tail, math.sqrt(route.variance), (a, b), route, rate)

    def _plan(
        self,
        kind: str,
        ranks: tuple[int, ...],
        nbytes: ArrayLike,
        root: int | None,
        schedule: str | None,
    ) -> tuple[TransferPlan, frozenset[int]]:
        kind, schedule = checked_schedule(kind, schedule)
        if kind == "all_reduce":
            schedule = schedule or self._cluster.schedule
        self._check_ranks(ranks)
        members = frozenset(ranks)
        if len(members) < max(2, len(ranks)):
            raise ValueError(f"ranks must be two or more different ranks, not {ranks}")
        if root is not None and root not in members:
            raise ValueError(f"root={root!r} must be one of the ranks that take part")
        sizes = checked_sizes(kind, len(ranks), nbytes)
        start = ranks[0] if root is None else root
        if self._place:
            node_of = self._cluster.node_of
            order = sorted(range(len(ranks)), key=lambda i: self._place[node_of[ranks[i]]])
            ranks = tuple(ranks[i] for i in order)
            if isinstance(sizes, np.ndarray):
                sizes = sizes[np.ix_(*sizes.ndim * [order])]
        if ranks not in self._groups:
            self._groups[ranks] = RankGroup(self.wiring, ranks)
        uneven = sizes if isinstance(sizes, np.ndarray) else None
        largest = float(sizes if uneven is None else uneven.max())
        call = CollectiveCall(
            kind, self._groups[ranks], largest, uneven, ranks.index(start), schedule
        )
        if self._cluster.hub and self._need_hub(ranks):
            call = call._replace(group=RankGroup(self.wiring, (*ranks, self._hub)))
            steps = list(through_hub(call))
        else:
            steps = list(self.transport.steps(call))
        plan = self._in_phases(steps, call.group)
        if self.untuned:
            self._held += sum(step.edges.count for step in steps)
            plan = self.untuned.collective(plan, steps, call.group)
        self.limits.see_steps(steps)
        if call.group.has_pairs:  # the routes of all pairs are too large to keep for many groups
            self._pairs += len(ranks) ** 2
            if self._pairs > limits.PAIRED**2 / 4:
                self._groups = {ranks: call.group}
                self._pairs = len(ranks) ** 2
        return plan, members

    def _need_hub(self, ranks: Sequence[int]) -> bool:
        """Whether they are neither of one site nor of one nested replica."""
        if len({self._site_of[rank] for rank in ranks}) == 1:
            return False
        return self._replica is None or not set(ranks).issubset(self._replica(ranks[0]))

    @cached_property
    def _site_of(self) -> dict[int, int]:
        """By rank. Where there is only one site, each node counts as one."""
        sites = self._cluster.sites
        if len(sites) == 1:
            return dict(enumerate(self._cluster.node_of))
        return {rank: number for number, site in enumerate(sites) for rank in site}

    def _in_phases(self, steps: Iterable[Step], group: RankGroup) -> TransferPlan:
        """The plan that takes these steps one after another."""
        *early, last = steps
        tail = min(last.edges.longest, max(last.seconds - last.edges.wire_time(last.sizes), 0.0))
        final = _phase(last, last.seconds - tail)
        delay = final.delay + self._cluster.overhead
        if self.transport.blocking:
            delay += tail
            tail = 0.0
        phases = [*(_phase(step, step.seconds) for step in early), final._replace(delay=delay)]
        variance = sum(step.hops * step.edges.variance for step in (*early, last))
        return TransferPlan(phases, tail, math.sqrt(variance), group.node_set)

    def _check_ranks(self, ranks: Sequence[int]) -> None:
        workers = self._hub
        for rank in ranks:
            if type(rank) is not int:
                checks.whole(rank, "a rank", 0)
            if not 0 <= rank < workers:
                raise ValueError(f"there is no rank {rank}; they run from 0 to {workers - 1}")


def _wired(cluster: Cluster, framed: bool) -> Wiring:
    hub, fabric = cluster.hub, cluster.fabric
    if hub is None:
        return Wiring(cluster, framed)
    if fabric is not None:
        attach = (*fabric.attach, switch_of(hub, fabric))
        fabric = replace(fabric, attach=attach, sites=(*fabric.sites, (len(cluster.nodes),)))
    nodes = [*cluster.nodes, Node(Device(step_time="1 s"), hub.link)]  # it never takes a step
    wider = cluster.replace(nodes=nodes, fabric=fabric, order=None, hub=None)
    return Wiring(wider, framed, hub=len(cluster.nodes))


def _phase(step: Step, seconds: float) -> Phase:
    size = float(step.sizes.max())
    if size == 0:
        return Phase(NO_LOAD, 0.0, math.inf, seconds)
    load, least = step.edges.load(step.sizes / size)
    if step.pipelined and not load.varying:
        return Phase(load, size, min(size / seconds, 1 / least), 0.0)
    gaps = max(seconds - step.edges.wire_time(step.sizes), 0.0)
    return Phase(load, size, 1 / least if least else math.inf, gaps)
