"""Many flows that one link holds back, such as a server's, timed as one.

They all go at the same rate, which changes whenever one starts or ends. So a crowd is a single flow
to the solver, over the links that its members have in common, and keeps one count of the bytes that
each has moved. On its other links a member reserves a steady rate, above the crowd's. It stays a
member while it is below that rate and none of those links is full.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from netsim.network.agenda import Agenda, Entry
from netsim.network.sharing import Flow, Sharing

_LEAST = 16  # flows; fewer are quicker to solve one by one
_SLACK = 1e-9
_FULLEST = 0.8  # the share in use of a link that a member may reserve on

_Place = tuple[float, int, Flow]  # a figure to sort by, the number of the stay, and the member
_Key = tuple[tuple[int, float], ...]  # the links that all members cross, and each one's weight


class Offer(NamedTuple):
    """A flow's place in a crowd."""

    key: _Key
    reserved: float  # its rate on the other links


class _Reservation(Flow):
    __slots__ = ()


class _Crowd(Flow):
    __slots__ = ("by_end", "by_limit", "entry", "key", "moved", "pace", "since", "stays")

    def __init__(self, key: _Key) -> None:
        super().__init__({}, 0.0)
        self.key = key
        self.stays: dict[Flow, _Place] = {}  # with the count at which each ends
        self.by_end: list[_Place] = []  # both heaps may still hold stays that are over
        self.by_limit: list[_Place] = []
        self.moved = self.since = self.pace = 0.0
        self.entry: Entry | None = None

    def count(self, now: float) -> float:
        return self.moved + self.pace * (now - self.since)

    def first(self, heap: list[_Place]) -> _Place:
        if len(heap) > 2 * len(self.stays) + _LEAST:
            heap[:] = sorted(filter(self._lasts, heap))
        while not self._lasts(heap[0]):
            heapq.heappop(heap)
        return heap[0]

    def _lasts(self, place: _Place) -> bool:
        stay = self.stays.get(place[2])
        return stay is not None and stay[1] == place[1]


class Crowds:
    """The crowds of one network. `ended` is called with each member that has moved its bytes."""

    def __init__(self, sharing: Sharing, agenda: Agenda, ended: Callable[[Any], None]) -> None:
        self.members: dict[Flow, _Crowd] = {}
        self.changed: dict[_Crowd, None] = {}  # those that must be solved again
        self._sharing, self._agenda, self._ended = sharing, agenda, ended
        self._crowds: dict[_Key, _Crowd] = {}
        self._reservations: dict[Flow, _Reservation] = {}  # by member
        self._reserving: dict[int, dict[Flow, None]] = {}  # the members, by link
        self._through: Counter[int] = Counter()  # the members of the crowds that cross each link
        self._stays = 0

    def offers(self, flows: Iterable[Flow]) -> dict[Flow, Offer]:
        """For those of these flows that should join a crowd. Their rates must be fair."""
        offers = {flow: offer for flow in flows if (offer := self._offer(flow))}
        if not offers:
            return {}
        alike = Counter(offer.key for offer in offers.values())
        return {f: o for f, o in offers.items() if o.key in self._crowds or alike[o.key] >= _LEAST}

    def _offer(self, flow: Any) -> Offer | None:
        if flow.bottleneck not in flow.shared or flow.rate >= flow.limit * (1 - 10 * _SLACK):
            return None
        new = not flow.pace and self._through[flow.bottleneck]  # others have had their offer
        if not new and self._sharing.held_by(flow.bottleneck) < _LEAST:
            return None
        many = max(min(_LEAST, self._users(flow.bottleneck)), self._users(flow.bottleneck) / _LEAST)
        common = {link: weight for link, weight in flow.shared.items() if self._users(link) >= many}
        in_use = max(map(self._sharing.in_use, flow.shared.keys() - common), default=0.0)
        if in_use > _FULLEST:
            return None
        # That leaves as much room, by ratio, for its crowd to speed up as for others to come.
        room = flow.rate / math.sqrt(in_use) if in_use else math.inf
        return Offer(tuple(sorted(common.items())), min(room, flow.limit)) if room else None

    def join(self, flow: Flow, offer: Offer, left: float, now: float) -> None:
        """Take a flow from the solver, with `left` bytes to go."""
        key, reserved = offer
        self._sharing.remove(flow)
        if key not in self._crowds:
            self._crowds[key] = _Crowd(key)
        crowd = self.members[flow] = self._crowds[key]
        self._stays += 1
        crowd.stays[flow] = crowd.count(now) + left, self._stays, flow
        heapq.heappush(crowd.by_end, crowd.stays[flow])
        heapq.heappush(crowd.by_limit, (reserved, self._stays, flow))
        others = dict(flow.weights)
        for link, _ in key:
            self._through[link] += 1
            del others[link]
        self._reservations[flow] = _Reservation(others, reserved)
        self._sharing.add(self._reservations[flow])
        for link in others:
            self._reserving.setdefault(link, {})[flow] = None
        self.changed[crowd] = None

    def leave(self, flow: Flow) -> None:
        """Let a member go. The solver does not get it back."""
        crowd = self.members.pop(flow)
        del crowd.stays[flow]
        for link, _ in crowd.key:
            self._through[link] -= 1
        reservation = self._reservations.pop(flow)
        self._sharing.remove(reservation)
        for link in reservation.weights:
            del self._reserving[link][flow]
            if not self._reserving[link]:
                del self._reserving[link]
        self.changed[crowd] = None

    def left(self, flow: Flow, now: float) -> float:
        """The bytes that a member has to go."""
        crowd = self.members[flow]
        return max(crowd.stays[flow][0] - crowd.count(now), 0.0)

    def in_the_way_of(self, flow: Flow) -> dict[Flow, None]:
        """The members that have reserved too much of a new flow's links for it to join them."""
        links = (link for link in flow.shared if 0 < len(self._reserving.get(link, ())) < _LEAST)
        tight = [link for link in links if self._sharing.in_use(link) > _FULLEST]
        return {member: None for link in tight for member in self._reserving[link]}

    def solve(self, now: float) -> tuple[dict[Flow, None], dict[Flow, None]]:
        """The single flows whose rate may have changed, and the members that must leave.

        If any must, the rates are not yet the fair ones.
        """
        changed, self.changed = self.changed, {}
        for crowd in changed:
            self._enter(crowd)
        singles: dict[Flow, None] = {}
        leaving: dict[Flow, None] = {}
        full: dict[int, None] = {}
        for flow in self._sharing.solve() | {c: None for c in changed if c.stays}:
            if flow.bottleneck in self._reserving:
                full[flow.bottleneck] = None
            if isinstance(flow, _Reservation):
                continue
            if not isinstance(flow, _Crowd):
                singles[flow] = None
                continue
            flow.moved, flow.since, flow.pace = flow.count(now), now, flow.rate
            self._agenda.call_off(flow.entry)
            if flow.rate:
                count, _, first = flow.first(flow.by_end)
                end = now + max(count - flow.moved, 0.0) / flow.rate
                flow.entry = self._agenda.at(end, self._end, first)
            limit, _, slowest = flow.first(flow.by_limit)
            if limit <= flow.rate * (1 + _SLACK):
                leaving[slowest] = None
        for link in full:
            leaving |= self._reserving[link]
        return singles, leaving

    def _users(self, link: int) -> int:
        return self._sharing.users(link) + self._through[link]

    def _enter(self, crowd: _Crowd) -> None:
        if crowd.weights:
            self._sharing.remove(crowd)
        if not crowd.stays:
            self._agenda.call_off(crowd.entry)
            del self._crowds[crowd.key]
            return
        crowd.weights = {link: weight * len(crowd.stays) for link, weight in crowd.key}
        rates = (self._sharing.capacity[link] / weight for link, weight in crowd.weights.items())
        crowd.limit = min(crowd.first(crowd.by_limit)[0], *rates)
        self._sharing.add(crowd)

    def _end(self, first: Flow) -> None:
        """End a member, if it still is one, and those that are level with it."""
        if crowd := self.members.get(first):
            count = crowd.stays[first][0] * (1 + 1e-14)
            while crowd.stays and (place := crowd.first(crowd.by_end))[0] <= count:
                self._ended(place[2])
