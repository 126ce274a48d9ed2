"""A route's properties, from those of its links. Nothing else works them out.

A message has one route, of floats. A collective has many at once, with an array for each property.
Rates are in bytes/s.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from netsim.network.link import TCP_HEADERS, Link

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Value = TypeVar("Value", float, Floats)

SEND_BUFFER = 4 * 2**20  # the most that Linux gives a socket by default: net.ipv4.tcp_wmem
# A writer sleeps until a third of that is free (sk_stream_min_wspace), so less is in flight.
IN_FLIGHT = SEND_BUFFER * 2 / 3
_MATHIS = math.sqrt(1.5)  # Mathis et al. 1997: a stream keeps this ÷ √loss packets in flight
_SUMMED = 3  # the first fields of a Hop add up along a route; of the others, the least counts


class Hop(NamedTuple):
    """What one directed link adds to a route."""

    latency: float = 0.0
    variance: float = 0.0  # of the latency
    loss: float = 0.0
    window: float = math.inf
    segment: float = math.inf  # payload bytes in a TCP packet
    per_stream: float = 1.0  # 1 ÷ streams, so that the end which opens the most decides
    flow_cap: float = math.inf  # the most for any one flow

    @staticmethod
    def over(link: Link) -> "Hop":
        """The hop over this link, in either direction."""
        if link.protocol != "tcp":
            return Hop(link.latency, link.jitter**2)
        window = link.window or math.inf
        segment = link.mtu - TCP_HEADERS
        return Hop(link.latency, link.jitter**2, link.loss, window, segment, 1 / link.streams)


class Route(NamedTuple, Generic[Value]):
    """The way from one rank to another."""

    latency: Value  # one way
    variance: Value  # of the latency
    flow_cap: Value  # the most for one flow, however much room the links have
    remote: bool | NDArray[np.bool_]  # whether it leaves the node
    segment: Value  # payload bytes in a TCP packet; infinite without TCP
    streams: Value

    @property
    def round_trip(self) -> Value:
        """Seconds there and back."""
        return 2 * self.latency

    @property
    def over_tcp(self) -> bool | NDArray[np.bool_]:
        """Whether it is a TCP connection between two nodes."""
        return self.remote & (self.segment < math.inf)


def one_route(hops: Iterable[Hop], remote: bool) -> Route[float]:
    """The route over these hops."""
    latency = variance = loss = 0.0
    window = segment = per_stream = flow_cap = math.inf
    for hop in hops:
        latency += hop.latency
        variance += hop.variance
        loss += hop.loss
        window = hop.window if hop.window < window else window
        segment = hop.segment if hop.segment < segment else segment
        per_stream = hop.per_stream if hop.per_stream < per_stream else per_stream
        flow_cap = hop.flow_cap if hop.flow_cap < flow_cap else flow_cap
    return _route((latency, variance, loss, window, segment, per_stream, flow_cap), remote, min)


def many_routes(hops: Floats, used: Ints, starts: Ints, remote: NDArray[np.bool_]) -> Route[Floats]:
    """`hops` has a Hop in each row, and route i takes the rows `used[starts[i]:starts[i + 1]]`."""
    totals = [
        (np.add if index < _SUMMED else np.minimum).reduceat(column[used], starts)
        for index, column in enumerate(hops.T)
    ]
    return _route(totals, remote, np.minimum)


def sums_by(labels: Ints, values: Floats, least: int = 0) -> Floats:
    """The sum of the values with each label from 0, for at `least` so many labels."""
    return np.bincount(labels, values, least).astype(float, copy=False)


def joined(first: Floats, second: Floats) -> Floats:
    """Both have a Hop in each row. The Hops that stand for one after the other."""
    summed = np.arange(first.shape[1]) < _SUMMED
    return np.where(summed, first + second, np.minimum(first, second))


def severity(hops: Floats) -> list[Floats]:
    """For a Hop in each row, the figures that slow a flow, with signs such that more is slower."""
    latency, _, loss, window, segment, per_stream, flow_cap = hops.T
    return [latency, loss, -window, -segment, per_stream, -flow_cap]


def least_flow_cap(hops: Floats, length: int) -> float:
    """No route of up to `length` of these Hops has a lower cap."""
    most, least = Hop(*hops.max(axis=0).tolist()), Hop(*hops.min(axis=0).tolist())
    worst = most._replace(window=least.window, segment=least.segment, flow_cap=least.flow_cap)
    return one_route(length * [worst], remote=True).flow_cap


def _route(
    totals: Sequence[Value],
    remote: bool | NDArray[np.bool_],
    lesser: Callable[[Value, Value], Value],
) -> Route[Value]:
    latency, variance, loss, window, segment, per_stream, flow_cap = totals
    # Each TCP stream moves one window in a round trip. The tiny terms spare a division by zero.
    congestion_window = segment * _MATHIS / (loss + 1e-300) ** 0.5
    tcp_cap = lesser(window, congestion_window) / per_stream / (2 * latency + 1e-100)
    return Route(latency, variance, lesser(flow_cap, tcp_cap), remote, segment, 1 / per_stream)
