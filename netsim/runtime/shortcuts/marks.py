"""How a run stood between two events, and whether it stands so again."""

import math
from typing import NamedTuple

import numpy as np

from netsim.runtime.evaluation import Arrival
from netsim.runtime.ledger import Logged
from netsim.runtime.shortcuts.fingerprint import Fingerprint
from netsim.runtime.simulated.machine import Machine
from netsim.runtime.simulated.recovery import Recovery
from netsim.runtime.state import WorkerState

ROUNDING = 256  # units in the last place of the clock, by which equal times may differ
SAME = 1e-9  # the share by which rates, or bytes that are left, may


class Visit(NamedTuple):
    """A worker at the end of a round, where an evaluation might have been due."""

    state: WorkerState
    arrival: Arrival
    share: float
    seconds: float
    bytes_sent: float

    @classmethod
    def of(cls, machine: Machine, state: WorkerState, synced: bool) -> "Visit":
        job = machine.job
        share = job.budget.share_at(state.steps, machine.env.elapsed)
        return cls(state, Arrival.of(job, state, synced), share, *machine.reading())


class Mark:
    """A run's state and its books. While it listens, it also gets what is logged.

    Attributes:
        steps: Of each live GPU.
        waits: The seconds until each thing that is pending.
    """

    def __init__(self, machine: Machine, recovery: Recovery, pacer: WorkerState) -> None:
        job, clock = machine.job, machine.env
        self._machine = machine
        self._recovery = recovery
        self.now = clock.now
        self.elapsed = clock.elapsed
        self.steps = _steps(recovery)
        self.pacer = pacer.rank
        self.progress = pacer.share
        self.waits, pending = _pending(machine)
        live = [recovery.backends[rank] for rank in self.steps]
        lost = tuple(job.accounts.lost[rank] for rank in self.steps)
        unseen = pending, machine.exchange.open, machine.network.past(), job.accounts.buffered
        self.fingerprint = Fingerprint((machine, recovery, live, job.served, *unseen), pacer.round)
        self.fingerprint.outline.append(lost)
        self.booked = job.budget.booked
        self.horizon = job.budget.horizon
        self.rounds = list(job.ledger.rounds)
        self.times = np.array([job.ledger.compute, job.ledger.communication])
        self.kept = list(job.accounts.kept)
        self.total = job.accounts.total
        self.traffic = machine.network.delivered()
        self.calls = job.dependence.calls, job.dependence.payload, job.dependence.peers
        self.records = len(job.records)
        self.spans: list[Logged] = []
        self.visits: list[Visit] = []
        self.checkpoints: set[tuple[int, int]] = set()

    def listen(self) -> None:
        self._machine.job.ledger.listeners[self] = self.spans
        self._machine.checkpoints.listeners[self] = self.checkpoints

    def stop_listening(self) -> None:
        del self._machine.job.ledger.listeners[self]
        del self._machine.checkpoints.listeners[self]

    def may_recur(self, pacer: WorkerState) -> bool:
        """A quick look: all have taken equally many steps since, and the same waits lie ahead."""
        steps, taken = _steps(self._recovery), pacer.steps - self.steps[pacer.rank]
        if taken <= 0 or steps != {rank: then + taken for rank, then in self.steps.items()}:
            return False
        waits, _ = _pending(self._machine)
        if len(waits) != len(self.waits) or self._machine.env.now <= self.now:
            return False
        return bool((abs(waits - self.waits) <= self._rounding(self._machine.env.now)).all())

    def recurs_in(self, later: "Mark") -> bool:
        """Whether nothing has changed but the time, the step and the share of the budget."""
        before, after = self.fingerprint, later.fingerprint
        if before.outline != after.outline or len(before.numbers) != len(after.numbers):
            return False
        first, second = np.array(before.numbers), np.array(after.numbers)
        differing = first != second
        first, change = first[differing], second[differing] - first[differing]
        same = abs(change) <= SAME * abs(first) + self._rounding(later.now)
        same |= abs(change - (later.now - self.now)) <= self._rounding(later.now)
        for share in self.share_until(later), later.progress - self.progress:
            same |= abs(change - share) <= self._rounding(1.0)
        steps = later.steps[self.pacer] - self.steps[self.pacer]
        counts = zip(before.counts, after.counts, strict=True)
        return bool(same.all()) and {new.steps - old.steps for old, new in counts} <= {0, steps}

    def share_until(self, later: "Mark") -> float:
        """That of the budget which was spent in between."""
        spent = later.horizon - self.horizon, later.booked - self.booked
        return self._machine.job.budget.share_of(*spent, later.elapsed - self.elapsed)

    def _rounding(self, now: float) -> float:
        return ROUNDING * math.ulp(now)


def _steps(recovery: Recovery) -> dict[int, int]:
    return {rank: each.state.steps for rank, each in recovery.backends.items() if each.state.alive}


def _pending(machine: Machine) -> tuple[np.ndarray, list[object]]:
    pending = machine.network.pending(machine.env.pending())
    return np.array([wait for wait, _ in pending]), [what for _, what in pending]
