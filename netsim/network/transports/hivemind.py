"""Hivemind: a butterfly over one TCP connection a pair, fed in small parts by a Python process.

It follows hivemind/averaging/{matchmaking,load_balancing,partition,allreduce}.py.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from netsim.network.all_pairs import all_pairs, all_pairs_of
from netsim.network.groups import CollectiveCall, RankGroup, Step
from netsim.network.routes import Floats, Route, Value
from netsim.network.schedules import exchange, textbook

_PER_MESSAGE = 1e-3  # seconds through asyncio and the libp2p daemon, on both sides; assumed
_JOINING = 2  # round trips: one to find the leader in the DHT, and one to join its group
_OPENS_A_ROUND = ("all_reduce", "reduce_scatter", "all_to_all")


@dataclass(frozen=True)
class Hivemind:
    """The library for training among volunteers.

    Its two figures are fitted by benchmarks/accuracy_hivemind.py, to runs of two cloud machines.

    Attributes:
        matchmaking: Seconds from when the last peer is ready until its group has formed.
        serializing: Bytes/s that a peer can send, and as many receive. Its CPU compresses, packs,
            encrypts and sums them.
    """

    matchmaking: float = 2.7
    serializing: float = 95e6

    framed = True
    blocking = True  # an averager runs one round at a time

    def message_cost(self, route: Route[Value], posted: bool = False) -> Value:
        return route.latency + _PER_MESSAGE

    def steps(self, call: CollectiveCall) -> Iterable[Step]:
        if call.kind in _OPENS_A_ROUND:
            yield self._forming(call.group)
        for step in self._exchanges(call):
            yield self._serialized(step)

    def _forming(self, group: RankGroup) -> Step:
        """Any peer may be the leader, so the farthest pair sets the pace."""
        edges, nothing = all_pairs(group, 0.0)
        seconds = self.matchmaking + _JOINING * float(edges.route.round_trip.max())
        return Step(edges, nothing, seconds, 2 * _JOINING)

    def _exchanges(self, call: CollectiveCall) -> Iterable[Step]:
        """Peers talk directly. They sum equal parts, as they do unless they state a bandwidth."""
        group = call.group
        match call.kind, call.schedule:
            case "all_reduce", None | "butterfly":
                # A connection carries the receiver's part, and the answers for the sender's.
                edges, sizes = all_pairs(group, call.size / group.size)
                return [exchange(edges, self.message_cost, sizes, 2)]
            case "reduce_scatter" | "all_gather", None:
                edges, sizes = all_pairs(group, call.parts, hosts=True)
                return [exchange(edges, self.message_cost, sizes)]
            case "all_to_all", _ if call.sizes is not None:
                edges, sizes = all_pairs_of(group, call.sizes, hosts=True)
                return [exchange(edges, self.message_cost, sizes)]
            case _:
                return textbook(call, self.message_cost)

    def _serialized(self, step: Step) -> Step:
        """The step with each stream slowed by the busier CPU of its two ends."""
        if not step.sizes.any():
            return step
        edges = step.edges
        busy = edges.handled(step.sizes) / 2 / self.serializing
        cpu = np.maximum(busy[edges.sources], busy[edges.targets])
        streaming = _in_tandem(cpu, edges.drain(step.sizes))
        seconds = float((streaming + step.hops * self.message_cost(edges.route)).max())
        return step._replace(seconds=max(step.seconds, seconds), pipelined=True)


def _in_tandem(cpu: Floats, wire: Floats) -> Floats:
    """Seconds for two stages that would take these alone.

    The CPU prepares only one part ahead (`prefetch=1`), so each stage at times waits for the other.
    This is the throughput of an M/M/1 queue with two places: 1.5 times either where they are equal.
    """
    total = cpu + wire
    return total - np.divide(cpu * wire, total, out=np.zeros_like(total), where=total > 0)
