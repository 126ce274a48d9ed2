"""The congestion windows of untuned TCP connections, as Linux grows and shrinks them.

A connection sends one window in a round trip, and the window grows by what is acknowledged. It
follows tcp_slow_start in net/ipv4/tcp_cong.c, and tcp_cwnd_restart and tcp_cwnd_validate in
tcp_output.c. Each array has one entry for each connection.
"""

from typing import NamedTuple

import numpy as np

from netsim.network.routes import IN_FLIGHT, Floats

_INITIAL_WINDOW = 10  # packets: TCP_INIT_CWND
_LEAST_TIMEOUT = 0.2  # seconds, on top of the round trip: TCP_RTO_MIN


class Paths(NamedTuple):
    """What some connections cross."""

    round_trip: Floats
    segment: Floats  # payload bytes in a packet
    streams: Floats

    @property
    def initial_window(self) -> Floats:
        return _INITIAL_WINDOW * self.segment * self.streams

    @property
    def buffer(self) -> Floats:
        return IN_FLIGHT * self.streams

    @property
    def timeout(self) -> Floats:
        return self.round_trip + _LEAST_TIMEOUT


class RoundTrips(NamedTuple):
    """How some bytes leave: in full windows, each of which waits for its answer, and a rest."""

    full: list[tuple[Floats, Floats]]  # bytes, and the least seconds until more may follow
    rest: Floats
    room: Floats  # what the last window has to spare

    def seconds(self, pace: Floats) -> Floats:
        """Until the last byte has left, over links that take `pace` seconds a byte."""
        return sum((np.maximum(sent * pace, wait) for sent, wait in self.full), self.rest * pace)


class Connections:
    """Connections that are used together. They begin as after a long pause."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._window = self._room = paths.initial_window  # of the next round, and left in this one
        self._flying = self._wait = np.zeros_like(paths.round_trip)
        self._sent_at = self._needed_at = self._acked_at = np.zeros_like(paths.round_trip)

    def resume(self, now: float) -> None:
        """Be ready to send. A new round begins if the last has been acknowledged."""
        paths, over = self._paths, self._acked_at <= now
        self._window = self._halved(self._sent_at, now)
        self._needed_at = np.where(now - self._sent_at >= paths.timeout, now, self._needed_at)
        self._room = np.where(over, np.minimum(self._window, paths.buffer), self._room)
        self._flying = np.where(over, 0.0, self._flying)
        self._wait = np.where(
            over, paths.round_trip, np.minimum(self._acked_at - now, paths.round_trip)
        )

    def rounds(self, sizes: Floats) -> RoundTrips:
        """How these bytes would leave now."""
        round_trip, buffer = self._paths.round_trip, self._paths.buffer
        window, room, wait = self._window, self._room, self._wait
        full = []
        while (stalled := sizes > room).any():
            # Windows that have stopped growing are all alike, and count as one.
            count = np.where((room == buffer) & (wait == round_trip), _whole(sizes, buffer), 1.0)
            sent = stalled * count * room
            full.append((sent, stalled * count * wait))
            sizes, window, wait = sizes - sent, window + sent, round_trip
            room = np.where(stalled, np.minimum(window, buffer), room)
        return RoundTrips(full, sizes, room - sizes)

    def open_seconds(self, sizes: Floats, pace: Floats) -> Floats:
        """The seconds for these bytes once slow start is over."""
        buffer = self._paths.buffer
        stall = np.maximum(self._paths.round_trip - buffer * pace, 0.0)
        return sizes * pace + _whole(sizes, buffer) * stall

    def send(self, sizes: Floats, pace: Floats, bursts: Floats, now: float, end: float) -> None:
        """Note that these bytes leave between now and `end`, at most `bursts` in a round trip."""
        paths, rounds = self._paths, self.rounds(sizes)
        # A window grows to twice what is in flight, which the line and the buffer both limit.
        flying = np.minimum(
            self._flying + bursts, np.minimum(paths.round_trip / pace, paths.buffer)
        )
        reached = np.minimum(self._window + sizes, 2 * flying)
        stalled = rounds.rest < sizes
        last_round = now + rounds.seconds(pace) - rounds.rest * pace
        self._acked_at = last_round + np.where(stalled, paths.round_trip, self._wait)
        self._flying = np.where(stalled, 0.0, self._flying) + rounds.rest
        self._room = rounds.room
        # A window that is in use but larger than needed shrinks too.
        window = np.maximum(self._halved(self._needed_at, end), reached)
        changed = (window == reached) | (window < self._window)
        self._needed_at = np.where(changed, end, self._needed_at)
        self._sent_at = np.full_like(sizes, end)
        self._window = window

    def postpone(self, seconds: float) -> None:
        """The last bytes left this much later than `send` was told."""
        self._sent_at = self._sent_at + seconds
        self._needed_at = self._needed_at + seconds
        self._acked_at = self._acked_at + seconds

    def is_cold(self, now: float) -> bool:
        """Whether new connections would do the same."""
        shrunk = self._halved(self._sent_at, now) == self._paths.initial_window
        return bool((shrunk & (self._acked_at <= now)).all())

    def past(self, now: float) -> list[Floats]:
        """All that their next sends depend on, with the times counted from now."""
        grown = self._window > self._paths.initial_window
        times = (
            self._sent_at - now,
            grown * (self._needed_at - now),
            np.maximum(self._acked_at - now, 0),
        )
        return [self._window, self._room, self._flying, *times]

    def _halved(self, since: Floats, now: float) -> Floats:
        """The window, halved for each retransmission timeout between these times."""
        halvings = np.maximum(now - since, 0.0) // self._paths.timeout
        return np.maximum(self._window * 0.5**halvings, self._paths.initial_window)


def _whole(sizes: Floats, window: Floats) -> Floats:
    """The windows that come before the last."""
    return np.maximum(np.ceil(sizes / window) - 1, 0.0)
