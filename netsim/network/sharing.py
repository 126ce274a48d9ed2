"""Max-min fair rates, kept up to date by solving only the flows that a change can reach.

A flow at rate r puts r × weight on each of its links. Rates are max-min fair exactly when every
flow is at its own limit or has a bottleneck: a full link on which no flow is faster. After a
change, the flows that lost their bottleneck are filled again with all others held still. Any flow
whose bottleneck that disturbs joins them, until none is left. This file knows no networking.
"""

import heapq
import math
from collections.abc import Mapping, Sequence

_SLACK = 1e-9  # rates this close count as equal
_NONE = -1


class Flow:
    """Something that takes a share. Its `limit` must not exceed what any one link allows it."""

    __slots__ = ("bottleneck", "limit", "rate", "shared", "weights")

    def __init__(self, weights: Mapping[int, float], limit: float) -> None:
        self.weights = weights
        self.limit = limit
        self.rate = 0.0
        self.bottleneck = _NONE
        self.shared: dict[int, float] = {}  # the weights on links that others use too


class Sharing:
    """The flows on a set of links. Dicts stand in for sets, so that the order is repeatable."""

    def __init__(self, capacity: Sequence[float]) -> None:
        self.capacity = capacity
        self.stale: dict[Flow, None] = {}  # flows whose rate must be found again
        self._count = 0
        self._alone: Flow | None = None  # a lone flow is not entered on its links
        self._users: dict[int, dict[Flow, float]] = {}
        self._used: dict[int, float] = {}  # for shared links only, as is the next
        self._held: dict[int, dict[Flow, None]] = {}  # the flows whose bottleneck a link is

    def add(self, flow: Flow) -> None:
        """Start a flow. Unless it becomes `stale`, it has its rate at once."""
        self._count += 1
        if self._count == 1:
            self._alone = flow
        else:
            if self._alone:
                self._enter(self._alone)
                self._alone = None
            self._enter(flow)
        if flow.shared:
            self.stale[flow] = None
        else:
            flow.rate = flow.limit

    def remove(self, flow: Flow) -> None:
        """End a flow."""
        self._count -= 1
        self._assign(flow, 0.0, _NONE)
        if flow is self._alone:
            self._alone = None
        else:
            for link in flow.weights:
                users = self._users[link]
                del users[flow]
                if not users:
                    del self._users[link]
                    continue
                for other in self._held[link]:
                    self.stale[other], other.bottleneck = None, _NONE
                self._held[link] = {}
                if len(users) == 1:
                    (other,) = users
                    del other.shared[link], self._used[link], self._held[link]
            flow.shared.clear()
        self.stale.pop(flow, None)

    def solve(self) -> dict[Flow, None]:
        """Make the rates fair again. Returns the flows whose rate may have changed."""
        free, self.stale = self.stale, {}
        while disturbed := self._disturbed(free, self._fill(free)):
            free.update(disturbed)
        return free

    def held_by(self, link: int) -> int:
        """How many flows have this shared link as their bottleneck."""
        return len(self._held[link])

    def users(self, link: int) -> int:
        """How many flows cross this shared link."""
        return len(self._users[link])

    def in_use(self, link: int) -> float:
        """The share of this shared link's capacity that its flows take."""
        return max(self._used[link], 0.0) / self.capacity[link]

    def _enter(self, flow: Flow) -> None:
        for link, weight in flow.weights.items():
            users = self._users.get(link)
            if users is None:
                self._users[link] = {flow: weight}
                continue
            if len(users) == 1:
                ((other, share),) = users.items()
                other.shared[link] = share
                self._used[link], self._held[link] = other.rate * share, {}
            users[flow] = flow.shared[link] = weight

    def _assign(self, flow: Flow, rate: float, bottleneck: int) -> None:
        if change := rate - flow.rate:
            for link, weight in flow.shared.items():
                self._used[link] += change * weight
            flow.rate = rate
        if bottleneck != flow.bottleneck:
            if flow.bottleneck != _NONE:
                del self._held[flow.bottleneck][flow]
            if bottleneck != _NONE:
                self._held[bottleneck][flow] = None
            flow.bottleneck = bottleneck

    def _fill(self, free: dict[Flow, None]) -> dict[int, list[Flow]]:
        """Raise the free flows together, stopping each at its first full link or its limit."""
        members: dict[int, list[Flow]] = {}
        room: dict[int, float] = {}
        demand: dict[int, float] = {}
        for flow in free:
            for link, weight in flow.shared.items():
                if link in members:
                    members[link].append(flow)
                    room[link] += flow.rate * weight
                    demand[link] += weight
                else:
                    members[link] = [flow]
                    room[link] = self.capacity[link] - self._used[link] + flow.rate * weight
                    demand[link] = weight
        levels = [(room[link] / demand[link], link) for link in members]
        heapq.heapify(levels)
        by_limit = sorted(free, key=lambda flow: -flow.limit)
        rising = set(free)
        while rising:
            while by_limit[-1] not in rising:
                by_limit.pop()
            if not levels or by_limit[-1].limit <= levels[0][0]:
                level, full, stopped = by_limit[-1].limit, _NONE, by_limit[-1:]
            else:
                noted, full = heapq.heappop(levels)
                if demand[full] < 1e-6:  # too little is left of the running sum to trust it
                    demand[full] = sum(f.shared[full] for f in members[full] if f in rising)
                if not demand[full]:
                    continue
                level, stopped = max(room[full] / demand[full], 0.0), members[full]
                if level > noted:
                    heapq.heappush(levels, (level, full))
                    continue
            for flow in stopped:
                if flow in rising:
                    rising.remove(flow)
                    self._assign(flow, level, full)
                    for link, weight in flow.shared.items():
                        room[link] -= level * weight
                        demand[link] -= weight
        return members

    def _disturbed(
        self, free: dict[Flow, None], members: dict[int, list[Flow]]
    ) -> dict[Flow, None]:
        """The flows held still whose rates are not fair beside the new rates of the free ones."""
        found: dict[Flow, None] = {}
        for link, flows in members.items():
            held = self._held[link]
            if not held or len(flows) == len(self._users[link]):
                continue
            level, fastest, stopped = math.inf, 0.0, 0
            for flow in flows:
                fastest = max(fastest, flow.rate)
                if flow.bottleneck == link:
                    level, stopped = flow.rate * (1 + _SLACK), stopped + 1
            if stopped:
                found.update({f: None for f in self._users[link] if f.rate > level})
            if stopped < len(held):
                full = self._used[link] >= self.capacity[link] * (1 - _SLACK)
                least = fastest * (1 - _SLACK) if full else math.inf
                found.update({f: None for f in held if f.rate < least})
        return {flow: None for flow in found if flow not in free}
