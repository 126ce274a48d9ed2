"""A GPU whose compute and communication take simulated time."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from netsim.runtime.collectives import Call, Group, results
from netsim.runtime.errors import PeerLost
from netsim.runtime.evaluation import Arrival
from netsim.runtime.handles import Handle
from netsim.runtime.mailbox import Message
from netsim.runtime.routines import Routine
from netsim.runtime.simulated.jitter import Jitter
from netsim.runtime.simulated.machine import Machine
from netsim.runtime.state import WorkerState
from netsim.runtime.work import Work
from netsim.training.randomness import keyed_seed

Value = TypeVar("Value")


class Busy(NamedTuple):
    """A stretch of the device's time."""

    start: float
    end: float
    label: str
    work: Work | None


class SimulatedBackend:
    """A `Backend` for one life of a rank."""

    def __init__(
        self,
        machine: Machine,
        state: WorkerState,
        finished: Callable[[WorkerState, PeerLost | None], None],
    ) -> None:
        self.state = state
        self.running: list[Busy] = []
        self._machine = machine
        self._job = machine.job
        self._env = machine.env
        self._finished = finished
        self._busy_until = self._warm_until = machine.env.now
        self._owed = 0.0  # seconds that messages add to the next computation
        self._calls: dict[Group, int] = {}  # in this round
        self._internal_calls: dict[Group, int] = {}
        setup = machine.job.setup
        spread = setup.cluster.devices[state.rank].jitter
        self._jitter = spread and Jitter(
            spread, keyed_seed(setup.seed, "jitter", state.rank, state.life)
        )

    def stop(self, now: float) -> int:
        """End this life, in the middle of whatever it does. Gives the steps done of that."""
        state, steps = self.state, 0
        state.alive = False
        state.routines.cancel()
        for start, end, label, work in self.running:
            self._job.ledger.computed(state.rank, start, min(end, now), label)
            if work is not None and work.passes and start < now:
                steps += int(len(work.shares) * (min(now, end) - start) / (end - start) + 1e-9)
        self.running.clear()
        self._machine.backlog.waiting.pop(state.rank, None)
        return steps

    def now(self) -> float:
        return self._env.elapsed

    def sleep(self, seconds: float) -> Handle[None]:
        handle: Handle[None] = Handle("a timer")
        self._machine.later(handle.settle, seconds)
        return handle

    async def compute(
        self, seconds: float, label: str, function: Callable[[], Value] | None
    ) -> Value | None:
        if self._jitter and self._jitter.step != self.state.steps:
            self._jitter.draw(self.state.steps, 1)
        await self._occupy(seconds, label, None)
        return None if function is None else function()

    def run(self, work: Work, seconds: float, label: str) -> Handle[None]:
        if self._job.setup.task is not None:
            self._machine.backlog.add(work)
        if self._jitter and work.passes:
            self._jitter.draw(self.state.steps + len(work.shares), len(work.shares))
        return self._occupy(seconds, label, work)

    def backward(self, bucket: slice, seconds: float) -> Handle[None]:
        return self._occupy(seconds, "backward", None)

    def finish_pass(self) -> None:
        """The backlog computes both halves of a pass together."""

    def collective(self, call: Call) -> Handle[Any]:
        state, group = self.state, call.group
        if state.pace.message and len(group.ranks) > 1:
            self._owed += state.pace.message
        if group.scope.internal:
            number = self._internal_calls[group] = self._internal_calls.get(group, 0) + 1
            return self._machine.exchange.join(state.rank, call, (group, 0, number), self._all_of)
        if state.rank not in self._machine.members.since:  # a newcomer has no peers before `admit`
            alone = call.root is None or call.root == call.rank
            return Handle().settle(results({call.rank: call})[call.rank] if alone else None)
        number = self._calls[group] = self._calls.get(group, 0) + 1
        key = (group, state.round, number)
        return self._machine.exchange.join(state.rank, call, key, self._expected)

    def send(self, message: Message, to: int, internal: bool) -> Handle[None]:
        if message.size is not None:
            self._owed += self.state.pace.message / 2
        if not (internal or self._machine.members.active(to, self.state.round)):
            return Handle[None]().settle(error=PeerLost(to))
        return self._machine.post.send(self.state.rank, to, message)

    def recv(
        self, source: int | None, tag: Hashable, timeout: float | None, internal: bool
    ) -> Handle[Any]:
        state, members = self.state, self._machine.members
        self._owed += state.pace.message / 2
        lost = not (source is None or internal or members.active(source, state.round))
        return self._machine.post.recv(state.rank, source, tag, timeout, lost)

    def members(self) -> tuple[int, ...]:
        return self._machine.members.ranks(self.state.round)

    def headcount(self) -> int:
        since = self._machine.members.since
        return len(since) if self.state.rank in since else 0

    def weight(self) -> int:
        members = self._machine.members
        return members.weight if self.state.rank in members.since else 0

    async def admit(
        self, state: Sequence[torch.Tensor], optimizer: bool, group: Group
    ) -> tuple[int, ...]:
        self._calls.clear()
        return await self._machine.admission.admit(self.state, state, optimizer, group)

    def checkpoint(self, state: Sequence[torch.Tensor], every: int) -> None:
        if self._job.setup.faults:
            all_there = self.headcount() == self._job.size
            self._machine.checkpoints.visit(self.state, state, every, all_there)

    def step_fits(self) -> bool:
        return self._machine.quorum.step_fits(self.state)

    def stop_stepping(self) -> None:
        self._machine.quorum.report(self.state)

    def round_ended(self, synced: bool) -> None:
        self._machine.rounds_ended += 1
        if synced and self._job.setup.faults:
            self._machine.remember(self.state)

    def evaluate(self, number: int, synced: bool) -> None:
        job, machine = self._job, self._machine
        if job.own_pace:
            states = machine.holders() if job.setup.task else [self.state]
            expected: Iterable[int] = [state.rank for state in states]
        else:
            states = [self.state]
            expected = machine.evaluated()
        for state in states:
            machine.evaluations.arrive(number, Arrival.of(job, state, synced), expected)
        machine.evaluations.halt_if_reached()

    def blocks(self, routine: Routine[Any]) -> None:
        routine.since = self._env.now

    def resumes(self, routine: Routine[Any]) -> None:
        started = routine.awaiting.started if routine.awaiting else None
        if started is not None:
            start = max(routine.since, started, self._busy_until)
            self._job.ledger.blocked(self.state.rank, start, self._env.now)

    def fail(self, error: Exception) -> None:
        self._machine.failure = self._machine.failure or error

    def finish(self, lost: PeerLost | None) -> None:
        self._finished(self.state, lost)

    def _occupy(self, seconds: float, label: str, work: Work | None) -> Handle[None]:
        state, backlog, now = self.state, self._machine.backlog, self._env.now
        handle: Handle[None] = Handle("its own device")
        start = max(now, self._busy_until)
        if seconds:
            seconds *= self._jitter.factor if self._jitter else 1
            seconds += self._owed + state.pace.waking(start - self._warm_until)
            self._owed = 0.0
            self._warm_until = start + seconds
        delay = start - now + seconds
        self._busy_until = now + delay
        busy = Busy(start, self._busy_until, label, work)
        self.running.append(busy)

        def finish(_: object) -> None:
            if state.alive:
                if work is not None and backlog.waiting.get(state.rank) is work:
                    backlog.flush(pausing=True)
                self.running.remove(busy)
                self._job.ledger.computed(state.rank, start, busy.end, label)
                handle.settle()

        self._env.timeout(delay).callbacks.append(finish)
        return handle

    def _expected(self, group: Group) -> Iterable[int]:
        members = self._machine.members
        if len(members.since) == self._job.size == len(self.members()):
            return self._all_of(group)
        return [gpu for gpu in self._all_of(group) if members.active(gpu, self.state.round)]

    def _all_of(self, group: Group) -> Iterable[int]:
        twins = self._job.twins
        return twins.of_group(group).leaders if twins.any else group.gpus
