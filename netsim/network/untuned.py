"""Slows the plans of tuned hosts down to what untuned ones do, given their connections' past."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from netsim.network.congestion import Connections, Paths
from netsim.network.groups import RankGroup, Step
from netsim.network.plans import Phase, TransferPlan
from netsim.network.routes import Floats, Route

_FEW = 1024  # sets of connections; among more, the cold ones are forgotten


class _TcpStep(NamedTuple):
    """The part of a step that crosses TCP."""

    key: Hashable  # the same wherever a group uses the same pairs
    paths: Paths
    sizes: Floats
    pace: Floats  # seconds a byte
    bursts: float  # how often a sender waits for others before it goes on
    wire: float  # the seconds for which the step's fullest edge sends


class UntunedHosts:
    """The connections of one run. Each pair has its own for messages, and for each group."""

    def __init__(self, framed: bool) -> None:
        self._notices = int(framed)  # a library announces each message, in a packet of its own
        self._connections: dict[Hashable, Connections] = {}
        self._most = _FEW

    def message(
        self, plan: TransferPlan, pair: tuple[int, int], route: Route[float], rate: float
    ) -> TransferPlan:
        """The plan of a message whose links allow `rate`, to be revised when it starts."""
        if not (route.over_tcp and route.latency):
            return plan
        paths = Paths(*np.array([[route.round_trip], [route.segment], [route.streams]]))
        return plan._replace(revise=partial(self._message, plan, pair, paths, np.array([1 / rate])))

    def collective(
        self, plan: TransferPlan, steps: Sequence[Step], group: RankGroup
    ) -> TransferPlan:
        """The plan that has a phase for each of these steps, to be revised when it starts."""
        parts = [(step.seconds, _over_tcp(step, group)) for step in steps]
        if not any(part for _, part in parts):
            return plan
        return plan._replace(revise=partial(self._collective, plan, parts))

    def past(self, now: float) -> dict[Hashable, list[Floats]]:
        """What is remembered of the connections that are not cold."""
        known = self._connections.items()
        return {key: each.past(now) for key, each in known if not each.is_cold(now)}

    def _message(
        self, plan: TransferPlan, pair: tuple[int, int], paths: Paths, pace: Floats, now: float
    ) -> TransferPlan:
        """A phase for each window, so that messages which share a link fill each other's gaps."""
        (whole,) = plan.phases
        notice = self._notices * paths.segment.item()
        sizes = np.array([notice + whole.size])
        connection = self._resumed(pair, paths, now)
        rounds = connection.rounds(sizes)
        end = now + rounds.seconds(pace).item()
        connection.send(sizes, pace, sizes, now, end)
        phases, left = [], whole.size
        for window, wait in rounds.full:
            sent = max(window.item() - notice, 0.0) // 1  # whole bytes, which add up exactly
            notice = max(notice - window.item(), 0.0)
            left -= sent
            phases.append(_window(whole, sent, wait.item()))
        phases.append(whole._replace(size=left))
        return plan._replace(phases=phases, ended=partial(_ended, [connection], end + plan.tail))

    def _collective(
        self, plan: TransferPlan, parts: Sequence[tuple[float, _TcpStep | None]], now: float
    ) -> TransferPlan:
        phases, used, clock = [], {}, now
        for phase, (seconds, step) in zip(plan.phases, parts, strict=True):
            lost = 0.0
            if step:
                connections = used[step.key] = self._resumed(step.key, step.paths, now, clock)
                lost = _lost(connections, step, seconds)
                in_a_round_trip = step.sizes * step.paths.round_trip / seconds
                bursts = np.clip(in_a_round_trip, step.sizes / step.bursts, step.sizes)
                end = clock + seconds + lost - float(step.paths.round_trip.min()) / 2
                connections.send(step.sizes, step.pace, bursts, clock, end)
            phases.append(_slowed(phase, lost))
            clock += seconds + lost
        return plan._replace(phases=phases, ended=partial(_ended, list(used.values()), clock))

    def _resumed(self, key: Hashable, paths: Paths, now: float, at: float = 0.0) -> Connections:
        """The connections with this key, ready to send now, or `at` a later time."""
        if key not in self._connections:
            if len(self._connections) >= self._most:
                known = self._connections.items()
                self._connections = {k: each for k, each in known if not each.is_cold(now)}
                self._most = _FEW + 2 * len(self._connections)
            self._connections[key] = Connections(paths)
        self._connections[key].resume(max(now, at))
        return self._connections[key]


def _over_tcp(step: Step, group: RankGroup) -> _TcpStep | None:
    edges, route = step.edges, step.edges.route
    (tcp,) = np.nonzero(route.over_tcp & (route.latency > 0))
    if not step.sizes[tcp].any():
        return None
    pairs = group.ranks[edges.sources[tcp]] << 32 | group.ranks[edges.targets[tcp]]
    tcp = tcp[pairs.argsort()]
    key = frozenset(group.ranks.tolist()), np.sort(pairs).tobytes()
    paths = Paths(route.round_trip[tcp], route.segment[tcp], route.streams[tcp])
    drain, sizes = edges.drain(step.sizes), step.sizes[tcp]
    pace = np.divide(drain[tcp], sizes, out=edges.alone[tcp], where=sizes > 0)
    bursts = max(1.0, step.hops / step.together)
    return _TcpStep(key, paths, sizes, pace, bursts, float(drain.max()))


def _lost(connections: Connections, step: _TcpStep, seconds: float) -> float:
    """The seconds that windows add to a step which takes `seconds` without them.

    Its first burst opens them, and each later one may still fill the buffer. And the step is never
    quicker than all of an edge's bytes in one stream.
    """
    burst = step.sizes / step.bursts
    first = connections.rounds(burst).seconds(step.pace).max()
    later = connections.open_seconds(burst, step.pace).max()
    stalls = np.maximum([first, later], step.wire / step.bursts) - step.wire / step.bursts
    stream = connections.rounds(step.sizes).seconds(step.pace) + step.paths.round_trip / 2
    return float(max(stalls[0] + (step.bursts - 1) * stalls[1], stream.max() - seconds))


def _window(whole: Phase, sent: float, wait: float) -> Phase:
    if not sent:
        return whole._replace(size=0.0, delay=wait)
    return whole._replace(size=sent, limit=min(whole.limit, sent / wait))


def _slowed(phase: Phase, lost: float) -> Phase:
    """A lower rate leaves the links to others meanwhile. Where rates change, it is a wait."""
    if phase.load.varying or not lost:
        return phase._replace(delay=phase.delay + lost)
    return phase._replace(limit=phase.size / (phase.size / phase.limit + lost))


def _ended(used: Sequence[Connections], expected: float, arrival: float) -> None:
    for connections in used:
        connections.postpone(arrival - expected)
