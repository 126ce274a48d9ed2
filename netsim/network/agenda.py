"""Things to do at set times, which can be called off, behind one SimPy timer."""

import heapq
import math
from collections.abc import Callable
from typing import Any

import simpy

Entry = list[Any]  # time, order of entry, action (None once called off), argument

_SAME_TIME = 1 + 1e-14  # flows that end together but for rounding are handled together


class Agenda:
    """Runs each action when it is due, and then `settle`, once for all that were due together."""

    def __init__(self, env: simpy.Environment, settle: Callable[[], None]) -> None:
        self._env = env
        self._settle = settle
        self._entries: list[Entry] = []
        self._count = 0
        self._tidy_at = 1024
        self._timers = [math.inf]  # a stack: each timer is set before those under it
        self._running = False

    def at(self, time: float, action: Callable[[Any], None], argument: object) -> Entry:
        """Do `action(argument)` at `time`."""
        self._count += 1
        entry = [time, self._count, action, argument]
        heapq.heappush(self._entries, entry)
        if time < self._timers[-1]:
            self.wake(time)
        return entry

    def call_off(self, entry: Entry | None) -> None:
        """Drop an entry, if it has not run."""
        if entry:
            entry[2] = entry[3] = None

    def wake(self, time: float) -> None:
        """Make sure that `settle` runs by `time`."""
        if time < self._timers[-1] and not self._running:
            self._timers.append(time)
            self._env.timeout(max(time - self._env.now, 0.0)).callbacks.append(self._run)

    def pending(self) -> list[tuple[float, Any, object]]:
        """The seconds until each entry, its action and its argument, in their order."""
        now = self._env.now
        live = sorted(entry for entry in self._entries if entry[2])
        return [(time - now, action, argument) for time, _, action, argument in live]

    def is_timer(self, callback: object) -> bool:
        """Whether a SimPy event with this callback only wakes it."""
        return callback == self._run

    def skip(self, seconds: float) -> None:
        """The clock has brought the timers beyond so many seconds nearer by as much."""
        beyond = self._env.now + seconds
        self._timers = sorted(
            (t - seconds if t > beyond else t for t in self._timers), reverse=True
        )

    def _run(self, _: object) -> None:
        entries = self._entries
        due = max(self._timers.pop(), self._env.now) * _SAME_TIME
        self._running = True
        try:
            while entries and entries[0][0] <= due:
                entry = heapq.heappop(entries)
                action, argument = entry[2:]
                entry[2] = entry[3] = None  # no cycle is left for the garbage collector
                if action:
                    action(argument)
            self._settle()
        finally:
            self._running = False
        if len(entries) > self._tidy_at:
            entries[:] = sorted(entry for entry in entries if entry[2])
            self._tidy_at = 1024 + 3 * len(entries)
        while entries and not entries[0][2]:
            heapq.heappop(entries)
        if entries:
            self.wake(entries[0][0])
