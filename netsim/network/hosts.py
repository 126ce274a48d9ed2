"""Where the hosts, and not the links, may decide a run's time: the notes that say so."""

from collections.abc import Iterator, Sequence

import numpy as np

from netsim.network.groups import Step
from netsim.network.routes import IN_FLIGHT, Route
from netsim.network.wiring import Wiring
from netsim.units import format_rate, format_time


class HostLimits:
    """Sees each new plan, and keeps the TCP stream that has the most in flight."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._fullest: tuple[float, float] | None = None  # bytes in flight, and the round trip

    def see_message(self, route: Route[float], rate: float) -> None:
        """A pair's messages may follow each other closely enough to fill its route."""
        if route.over_tcp:
            round_trip = route.round_trip
            self._see(rate * round_trip / route.streams, round_trip)

    def see_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            route = step.edges.route
            if step.seconds and np.any(tcp := route.over_tcp):
                share = np.minimum(route.round_trip / step.seconds, 1.0)
                flying = tcp * step.sizes * share / route.streams
                edge = flying.argmax()
                self._see(flying[edge], route.round_trip[edge])

    def notes(self) -> Iterator[str]:
        if self._fullest is None:
            return
        wiring = self._wiring
        flying, round_trip = self._fullest
        if wiring.cluster.tcp == "tuned" and flying > IN_FLIGHT:
            yield (
                f"The hosts' TCP is taken to be tuned. At a round trip of {format_time(round_trip)}"
                f", Linux's default buffers would cap a stream at "
                f"{format_rate(8 * IN_FLIGHT / round_trip)}. For untuned hosts, use "
                'cluster.replace(tcp="untuned") or --tcp untuned.'
            )
        bound = [rate for link, rate in wiring.host_rates.items() if wiring.capacity[link] == rate]
        if bound:
            yield (
                f"NCCL over TCP is bound by the host, at {format_rate(8 * min(bound))} a node. "
                'If the links have RDMA, give them protocol="rdma"; if you have measured more, '
                "give their efficiency."
            )

    def _see(self, flying: float, round_trip: float) -> None:
        if self._fullest is None or flying > self._fullest[0]:
            self._fullest = flying, round_trip
