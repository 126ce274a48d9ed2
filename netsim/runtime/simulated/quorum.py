"""Tells the replicas when enough of them are ready, and goes on without those who don't answer.

It stands for a coordinator beside the run, such as torchft's lighthouse. Telling it takes no time.
Replicas are named by their first GPU, and rounds by the step at which they end.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field

import simpy

from netsim.runtime.job import Job, Ranks
from netsim.runtime.simulated.exchange import Exchange
from netsim.runtime.simulated.injection import Injector
from netsim.runtime.state import WorkerState


@dataclass(eq=False)
class _Round:
    admission: int  # the members' count of `admit` calls
    reached: bool = False
    latest_of: set[WorkerState] = field(default_factory=set)  # the GPUs that have begun none since
    members: Ranks = ()
    replicas: set[int] = field(default_factory=set)  # of those members
    ready: set[int] = field(default_factory=set)
    stopped: set[int] = field(default_factory=set)  # those, and the others that step no further
    began: dict[int, float] = field(default_factory=dict)  # each one's latest step
    expected: dict[int, float] = field(default_factory=dict)  # when each should be ready
    times: list[float] = field(default_factory=list)  # the same for all its replicas, in order
    earliest: float = -math.inf  # the quorum is not expected before this

    def expect(self, replica: int, time: float) -> None:
        if replica in self.replicas:
            del self.times[bisect_left(self.times, self.expected.get(replica, math.inf))]
            insort(self.times, time)
        self.expected[replica] = time

    def sort_times(self) -> None:
        self.times = sorted(self.expected.get(replica, math.inf) for replica in self.replicas)


class Quorum:
    """For a run whose algorithm calls `train_to_quorum`; otherwise it has no rounds.

    `members` gives the GPUs of the round with that count of `admit` calls.
    """

    def __init__(
        self, job: Job, env: simpy.Environment, exchange: Exchange, members: Callable[[int], Ranks]
    ) -> None:
        self._job = job
        self._env = env
        self._exchange = exchange
        self._members = members
        self._rounds: dict[int, _Round] = {}
        self._where: dict[int, _Round] = {}  # each GPU's latest round
        self._paces: dict[int, float] = {}  # each replica's quickest step
        self._quickest = math.inf  # of those

    def watch(self, faults: Injector) -> None:
        self._faults = faults
        faults.struck_now = self._check

    def clear(self) -> None:
        self._rounds.clear()
        self._where.clear()

    def step_fits(self, state: WorkerState) -> bool:
        """Whether its next step should end before the quorum is ready, or one quick step later."""
        job, round_, now = self._job, self._round(state), self._env.now
        replica = job.replica(state.rank)[0]
        if not (self._paces or job.division.replicas):  # a nested step must be timed first
            self._paces = {rank: pace.step for rank, pace in enumerate(job.paces)}
            self._quickest = min(self._paces.values())
        self._time_step(round_, replica)
        if round_.reached:
            return False
        if not round_.expected:
            round_.expected = {r: now + state.claimed * pace for r, pace in self._paces.items()}
            round_.sort_times()
        if (pace := self._paces.get(replica)) is not None:
            needed = job.needed(len(self._replicas(round_)))
            round_.expect(replica, now + state.claimed * pace)
            if now + pace > round_.earliest:
                round_.earliest = round_.times[needed - 1] + self._quickest
            if now + pace > round_.earliest:
                return False
        round_.began[replica] = now
        return True

    def report(self, state: WorkerState) -> None:
        """This GPU takes no more steps in its round. It is ready if it has none left."""
        round_, replica = self._round(state), self._job.replica(state.rank)[0]
        if state.rank == replica:
            self._time_step(round_, replica)
            if replica in self._replicas(round_):
                round_.stopped.add(replica)
                if not state.claimed:
                    round_.ready.add(replica)
            self._check()

    def _check(self) -> None:
        for round_ in self._rounds.values():
            silent, count = self._silent(round_), len(self._replicas(round_))
            enough = len(round_.ready) - len(silent & round_.ready) >= self._job.needed(count)
            round_.reached |= enough or len(round_.stopped) + len(silent - round_.stopped) == count
            if self._goes_without_some(round_):  # it takes a barrier's time to find out who answers
                wait = self._exchange.idle_seconds("barrier", self._members(round_.admission), 0)
                self._env.timeout(wait).callbacks.append(lambda _: self._give_up())

    def _give_up(self) -> None:
        if any(map(self._goes_without_some, self._rounds.values())):
            self._faults.notice_now()

    def _goes_without_some(self, round_: _Round) -> bool:
        """Whether its sync is due, some don't answer, and the rest are enough."""
        silent, count = len(self._silent(round_)), len(self._replicas(round_))
        return round_.reached and silent > 0 and count - silent >= self._job.needed(count)

    def _silent(self, round_: _Round) -> set[int]:
        gpus = self._faults.unanswering()
        return self._replicas(round_).intersection(self._job.replica(gpu)[0] for gpu in gpus)

    def _replicas(self, round_: _Round) -> set[int]:
        if (members := self._members(round_.admission)) is not round_.members:
            round_.members = members
            round_.replicas = {self._job.replica(gpu)[0] for gpu in members}
            round_.ready &= round_.replicas
            round_.stopped &= round_.replicas
            round_.sort_times()
        return round_.replicas

    def _time_step(self, round_: _Round, replica: int) -> None:
        if (began := round_.began.pop(replica, None)) is not None:
            self._paces[replica] = min(self._env.now - began, self._paces.get(replica, math.inf))
            self._quickest = min(self._quickest, self._paces[replica])

    def _round(self, state: WorkerState) -> _Round:
        """A round is forgotten once all who are left have begun a later one."""
        end = state.steps + state.claimed
        if end not in self._rounds:
            self._rounds[end] = _Round(state.round)
        round_ = self._rounds[end]
        if state not in round_.latest_of:
            self._where.get(state.rank, round_).latest_of.discard(state)
            self._where[state.rank] = round_
            round_.latest_of.add(state)
            for at in sorted(self._rounds):
                if any(each.alive for each in self._rounds[at].latest_of):
                    break
                del self._rounds[at]
        return round_
