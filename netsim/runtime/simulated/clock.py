"""SimPy's clock, from which stretches of time can be left out."""

import heapq
import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import simpy
from simpy.events import NORMAL


class Clock(simpy.Environment):
    """`now` counts only the time that was simulated, so a skip moves nothing that is under way.

    What happens at a set time of the run, such as a fault, is an appointment, and comes nearer.

    Attributes:
        skipped: The seconds that were left out.
    """

    now = property(attrgetter("_now"))  # SimPy's own runs Python code, twenty times a message

    def __init__(self) -> None:
        super().__init__()
        self.skipped = 0.0
        self._appointments: list[tuple[float, int, Callable[[], object]]] = []
        vars(self)["timeout"] = partial(simpy.Timeout, self)  # SimPy binds it for no subclass

    @property
    def elapsed(self) -> float:
        """The seconds since the run began."""
        return self._now + self.skipped

    @property
    def next_appointment(self) -> float:
        return self._appointments[0][0] if self._appointments else math.inf

    def at(self, elapsed: float, action: Callable[[], object]) -> None:
        """Make an appointment."""
        heapq.heappush(self._appointments, (elapsed, next(self._eid), action))

    def skip(self, seconds: float, is_set: Callable[[object], bool]) -> None:
        """Events beyond the stretch come nearer too, if they are set for a time of the run."""
        self.skipped += seconds
        for place, (time, priority, number, event) in enumerate(self._queue):
            if time > self.now + seconds and any(map(is_set, event.callbacks)):
                self._queue[place] = time - seconds, priority, number, event
        heapq.heapify(self._queue)

    def pending(self) -> list[tuple[float, list[Any]]]:
        """The other events in their order: the seconds until each, and what it calls."""
        return [(time - self.now, event.callbacks) for time, _, _, event in sorted(self._queue)]

    def peek(self) -> float:
        return min(super().peek(), self.next_appointment - self.skipped)

    def is_idle(self) -> bool:
        """Whether nothing more will ever happen."""
        return not (self._queue and self._queue[0][0] < math.inf) and self.peek() == math.inf

    def step(self) -> None:
        if self._appointments:
            elapsed, number, action = self._appointments[0]
            time = elapsed - self.skipped
            place = time if time > self._now else self._now, NORMAL, number
            if not self._queue or place < self._queue[0]:
                heapq.heappop(self._appointments)
                self._now = place[0]
                action()
                return
        super().step()
