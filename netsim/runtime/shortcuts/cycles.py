"""Finds out when a run on shapes has settled into a cycle.

It compares the run with how it stood at the end of an earlier round, and moves that mark on at
doubling distances (Brent, BIT 20, 1980). The steps within a round of `nest` are watched likewise.
"""

import math
import operator
from typing import NamedTuple

from netsim.runtime.shortcuts.jump import Cycle
from netsim.runtime.shortcuts.marks import Mark, Visit
from netsim.runtime.shortcuts.user_code import Opaque
from netsim.runtime.simulated.machine import Machine
from netsim.runtime.simulated.recovery import Recovery
from netsim.runtime.state import WorkerState

FEWEST_SPANS = 20_000  # A shorter run is quick, and keeps the very bits of a trained run's clock.
LONGEST = 256  # rounds in a cycle, or times the period that the algorithm has named
WORTH_IT = 3  # rounds that must lie ahead with no change in sight, besides those that pay for this:
PROOF = 60  # the spans that could be simulated in the time that a proof takes, for each GPU
EAGER = 8  # marks stay for up to so many rounds without a rest between them
MOST_LOGGED = 500_000  # spans of a cycle, for each hundred GPUs
REST = 16  # then the rests are so many times as long as the watches, which bounds their cost


class _Counts(NamedTuple):
    """So far, or in one round."""

    seconds: float
    steps: int
    spans: int
    glances: int


class _Watch:
    """Looks at the run each time that one worker, the pacer, has come round."""

    def __init__(
        self, machine: Machine, recovery: Recovery, calls_back: bool, nested: bool
    ) -> None:
        self.mark: Mark | None = None
        self.due = False
        self._machine = machine
        self._recovery = recovery
        self._calls_back = calls_back
        self._nested = nested
        self._pacer: WorkerState | None = None
        self._patience = 1  # the rounds for which a mark stays
        self._left = 0.0  # of those, or of a rest
        self._last = _Counts(0.0, 0, 0, 0)  # one round ago
        self._appointment = math.inf

    def see(self, state: WorkerState) -> None:
        if self._pacer is None or not self._pacer.alive:
            self._pacer = state
            self.start_over()
        self.due |= state is self._pacer

    def look(self) -> None:
        machine, pacer = self._machine, self._pacer
        assert pacer is not None
        self.due = False
        before, self._last = self._last, self._counts(pacer)
        round_ = _Counts(*map(operator.sub, self._last, before))
        if self._appointment != machine.env.next_appointment:
            self._appointment = machine.env.next_appointment
            self.start_over()
        if self.mark is not None and round_.glances:
            self._give_up()
        try:
            if self.mark is not None:
                self._compare(self.mark, pacer)
            else:
                self._left -= 1
            free = self.mark is None and self._left <= 0 and not round_.glances
            if free and self._is_worth_it(pacer, round_):
                self.mark = self._marked(pacer)
                self.mark.listen()
                self._left = self._patience
        except Opaque:
            self._patience = max(self._patience, 2 * EAGER)
            self._give_up()

    def _marked(self, pacer: WorkerState) -> Mark:
        mark = Mark(self._machine, self._recovery, pacer)
        if self._calls_back and mark.fingerprint.holds_user_code:
            raise Opaque("the callback may change what the algorithm reads")
        return mark

    def _counts(self, pacer: WorkerState) -> _Counts:
        job = self._machine.job
        return _Counts(self._machine.env.elapsed, pacer.steps, job.ledger.count, job.glances)

    def _is_worth_it(self, pacer: WorkerState, round_: _Counts) -> bool:
        """Judging by the latest round."""
        clock, job = self._machine.env, self._machine.job
        rounds = WORTH_IT + PROOF * len(job.states) // max(1, round_.spans)
        budget, soon = job.budget, clock.elapsed + rounds * round_.seconds
        done = budget.share_of(pacer.steps, pacer.steps * budget.weight, clock.elapsed)
        spans = job.ledger.count * job.ledger.copies
        if not pacer.alive or not done or spans < FEWEST_SPANS * done:
            return False
        left = len(pacer.handed) if self._nested else (budget.steps or math.inf) - pacer.steps
        change = min(clock.next_appointment, budget.seconds or math.inf)
        if left < rounds * round_.steps or change < soon:
            return False
        rates = self._machine.network.rates
        reads = rounds * round_.spans  # one costs about as much as a span
        if rates.steady_until(clock.elapsed - round_.seconds, soon, reads) < soon:
            self._left = rounds  # which bounds the time that goes to reading ahead
            return False
        return True

    def _compare(self, mark: Mark, pacer: WorkerState) -> None:
        job = self._machine.job
        if len(mark.spans) > MOST_LOGGED * (1 + len(mark.steps) // 100):
            raise Opaque("a cycle too long to keep")
        period = job.nested_period if self._nested else job.period
        in_phase = not (pacer.steps - mark.steps[pacer.rank]) % period
        if in_phase and mark.may_recur(pacer):
            later = self._marked(pacer)
            if mark.recurs_in(later):
                self.start_over()
                Cycle(self._machine, mark, later).skip()
                self._last = self._counts(pacer)
                self._left = 1
                return
        self._left -= 1 if in_phase else 1 / period
        if self._left <= 0:
            self._give_up()

    def _give_up(self) -> None:
        rest = REST * self._patience if self._patience >= EAGER else 0
        patience = min(2 * self._patience, LONGEST)
        self.start_over()
        self._patience = patience
        self._left = rest

    def start_over(self) -> None:
        if self.mark is not None:
            self.mark.stop_listening()
        self.mark = None
        self._patience = 1
        self._left = 0


class Cycles:
    """Skips the cycles of one run. `due` says that `look` should be called after this event."""

    def __init__(self, machine: Machine, recovery: Recovery, calls_back: bool) -> None:
        """`calls_back`: a user's function is told of each evaluation."""
        self.due = False
        self._machine = machine
        self._rounds = _Watch(machine, recovery, calls_back, nested=False)
        self._steps = _Watch(machine, recovery, calls_back, nested=True)
        machine.job.on_round = self._round_ended
        machine.job.on_nested_step = self._step_begins

    def look(self) -> None:
        self.due = False
        for watch in self._steps, self._rounds:
            if watch.due:
                watch.look()

    def _round_ended(self, state: WorkerState, synced: bool) -> None:
        self._rounds.see(state)
        self.due |= self._rounds.due
        self._steps.start_over()
        if self._rounds.mark is not None:
            self._rounds.mark.visits.append(Visit.of(self._machine, state, synced))

    def _step_begins(self, state: WorkerState) -> None:
        self._steps.see(state)
        self.due |= self._steps.due
