"""The present rates of the links that follow a trace."""

import math

from netsim.network.plans import Phase
from netsim.network.trace import Sampled
from netsim.network.wiring import Wiring

_NUDGE = 1 + 1e-13  # so that rounding never puts a moment of change before itself


class ChangingRates:
    """A trace is read only while its link is in use. Its times count from the run's start.

    Attributes:
        capacity: Of every link, as it was last read.
    """

    def __init__(self, wiring: Wiring) -> None:
        self.capacity = list(wiring.capacity)
        self._wiring = wiring
        self._holds_until = dict.fromkeys(wiring.traces, -1.0)

    def limit(self, phase: Phase, time: float) -> tuple[float, float]:
        """The phase's top rate at this time, and when to look again."""
        wiring = self._wiring
        limit, change, back = phase.limit, math.inf, 0.0
        for link, weight in phase.load.varying:
            if self._holds_until[link] <= time * _NUDGE:
                rate, self._holds_until[link] = wiring.traces[link].at(time * _NUDGE)
                self.capacity[link] = wiring.payload_rate(link, rate)
            limit = min(limit, self.capacity[link] / weight)
            change = min(change, self._holds_until[link])
            if not self.capacity[link]:
                back = max(back, self._holds_until[link])
        return limit, back or change

    def steady_until(self, start: float, end: float, most_reads: float = math.inf) -> float:
        """The first change between these times, of a link that may have been used in them.

        If it takes more reads of the traces to tell, it gives the time that it got to.
        """
        used = (link for link, until in self._holds_until.items() if until > start)
        for trace in dict.fromkeys(self._wiring.traces[link] for link in used):
            rate, until = trace.at(start)
            while until < end:
                following, later = trace.at(until * _NUDGE)
                most_reads -= (later - until) / trace.step if isinstance(trace, Sampled) else 1
                if following != rate or most_reads < 0:
                    end = until
                until = later
        return end
