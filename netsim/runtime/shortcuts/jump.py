"""Enters a cycle's repeats in the books, up to the next thing that changes."""

import math
from bisect import bisect_left
from dataclasses import replace

from netsim import limits
from netsim.runtime.accounts import Effort
from netsim.runtime.shortcuts.marks import Mark, Visit
from netsim.runtime.simulated.machine import Machine

MOST_ENTRIES = 5000
FEWEST_REPEATS = 32


class Cycle:
    """What a run did between two marks at which it stood alike. It stands at the second.

    Attributes:
        steps: Those that each live GPU took.
        efforts: The same with the compute, by rank.
    """

    def __init__(self, machine: Machine, first: Mark, second: Mark) -> None:
        self._machine = machine
        self._job = machine.job
        self._first = first
        self._second = second
        self.seconds = second.elapsed - first.elapsed
        self.steps = second.steps[first.pacer] - first.steps[first.pacer]
        self.share = first.share_until(second)
        self.nested = not first.visits  # it lies within a round, whose steps are booked already
        self._times = second.times - first.times
        self.efforts = {r: Effort(r, self.steps, float(self._times[0, r])) for r in second.steps}

    def skip(self) -> None:
        if self._is_regular() and (repeats := self._repeats()) > 0:
            self._evaluate(repeats)
            self._book(repeats)
            self._count(repeats)
            self._pass_time(repeats)
            self._job.advance(repeats * self.steps * len(self._machine.members.since))

    def _is_regular(self) -> bool:
        """Whether its books are of a kind that can be carried on."""
        first, second, states = self._first, self._second, self._job.states
        visits = {(visit.state.rank, visit.arrival.step) for visit in first.visits}
        kept = {second.kept[rank].steps - first.kept[rank].steps for rank in second.steps}
        members = self._machine.members
        behind = min(states[rank].round for rank in self._job.speakers(second.steps))
        return (
            second.horizon - first.horizon == (0 if self.nested else self.steps)
            and len(visits) == len(first.visits)
            and kept <= {0, self.steps}
            and len({every for _, every in first.checkpoints}) <= 1
            and all(members.active(rank, behind) for rank in second.steps)
        )

    def _repeats(self) -> int:
        """As many as change nothing, with one to spare before a fault or another rate."""
        job, machine, now = self._job, self._machine, self._second.elapsed
        if self.nested:
            most = min(len(job.states[rank].handed) for rank in self._second.steps) // self.steps
        else:
            most = job.budget.repeats_left(self.steps, self.share)
        most = min(most, self._at_once())
        if job.setup.stop_at_step is not None:
            left = job.setup.stop_at_step - 1 - max(self._second.steps.values())
            most = min(most, left // self.steps)
        change = min(machine.env.next_appointment, now + (most + 2) * self.seconds)
        change = machine.network.rates.steady_until(self._first.elapsed, change)
        most = min(most, math.floor((change - now) / self.seconds) - 1)
        if most > 0 and self._first.checkpoints and machine.env.next_appointment < math.inf:
            steps = self._second.steps.values()
            return machine.checkpoints.skip(self._first.checkpoints, self.steps, steps, most)
        return most

    def _at_once(self) -> int:
        """So many repeats that Ctrl-C need wait only a moment for their evaluations and records."""
        first, every = self._first, self._job.setup.eval_every
        entries = len(first.visits) * min(1, self.steps / every) if every else 0
        entries += (self._second.records - first.records) / 10
        return max(FEWEST_REPEATS, int(MOST_ENTRIES / entries)) if entries else limits.STEPS

    def _evaluate(self, repeats: int) -> None:
        """The workers reach each evaluation as they would have in the repeat in which it is due."""
        visits = self._first.visits
        latest = {visit.state: visit for visit in visits}.values()

        def number(visit: Visit, repeat: int) -> int:
            step = visit.arrival.step + repeat * self.steps
            return self._job.budget.evaluations_at(step, visit.share + repeat * self.share)

        def is_due(repeat: int) -> bool:
            return any(number(visit, repeat) > visit.state.evaluation for visit in latest)

        repeat = 1
        while repeat <= repeats:
            if not is_due(repeat):
                repeat = bisect_left(range(repeats + 1), True, repeat, key=is_due)
                continue
            for visit in visits:
                if (due := number(visit, repeat)) > visit.state.evaluation:
                    self._arrive(visit, repeat, due)
            repeat += 1

    def _arrive(self, visit: Visit, repeat: int, number: int) -> None:
        first, second, then = self._first, self._second, visit.arrival
        arrival = replace(
            then,
            step=then.step + repeat * self.steps,
            standing=then.standing.plus(self.efforts[then.rank], repeat),
            total=then.total + repeat * (second.total - first.total),
        )
        sent = visit.bytes_sent + repeat * (second.traffic[0] - first.traffic[0])
        visit.state.evaluation = number
        with self._machine.reads(visit.seconds + repeat * self.seconds, sent):
            self._machine.evaluations.arrive(number, arrival, self._machine.evaluated())

    def _book(self, repeats: int) -> None:
        job, first, second = self._job, self._first, self._second
        rounds = {rank: second.rounds[rank] - first.rounds[rank] for rank in second.steps}
        job.ledger.repeat(first.spans, repeats, self.seconds, self.steps, rounds)
        for rank, effort in self.efforts.items():
            job.ledger.compute[rank] += repeats * effort.seconds
            job.ledger.communication[rank] += repeats * float(self._times[1, rank])
            kept = second.kept[rank] != first.kept[rank]
            job.accounts.repeat(effort, repeats, kept)
        if not self.nested:
            oldest, booked = min(second.steps.values()), second.booked - first.booked
            job.budget.skip(oldest, repeats * self.steps, repeats * booked, repeats * self.share)
        calls, payload, peers = (b - a for a, b in zip(first.calls, second.calls, strict=True))
        job.dependence.calls += repeats * calls
        job.dependence.payload += repeats * payload
        job.dependence.peers += repeats * peers
        rows = job.records[first.records :]
        for repeat in range(1, repeats + 1) if rows else ():
            steps, seconds = repeat * self.steps, repeat * self.seconds
            job.records += [
                row | {"step": row["step"] + steps, "seconds": row["seconds"] + seconds}
                for row in rows
            ]

    def _count(self, repeats: int) -> None:
        """Move on the step numbers and receipts that the runtime holds, where they did move."""
        before, after = self._first.fingerprint.counts, self._second.fingerprint.counts
        for (_, _, old), (owner, name, new) in zip(before, after, strict=True):
            if old != new and isinstance(new, Effort):
                setattr(owner, name, new.plus(self.efforts[new.rank], repeats))
            elif old != new and isinstance(new, int):
                setattr(owner, name, new + repeats * self.steps)
        for state in map(self._job.states.__getitem__, self._second.steps):
            if self.nested:
                state.share = state.handed[-repeats * self.steps]
                del state.handed[-repeats * self.steps :]
                state.claimed = max(0, state.claimed - repeats * self.steps)
            else:
                state.share += repeats * self.share

    def _pass_time(self, repeats: int) -> None:
        machine, seconds = self._machine, repeats * self.seconds
        (sent, carried), (sent_later, carried_later) = self._first.traffic, self._second.traffic
        machine.env.skip(seconds, machine.network.is_timer)
        machine.job.ledger.skipped += seconds
        machine.network.skip(
            seconds, repeats * (sent_later - sent), repeats * (carried_later - carried)
        )
