"""What stands behind a Worker: one GPU, the ranks that it knows, and its share of the budget."""

import math
from collections.abc import Callable, Coroutine, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from netsim.runtime.backend import Backend
from netsim.runtime.collectives import Call, Group, Scope
from netsim.runtime.handles import Handle
from netsim.runtime.job import Job
from netsim.runtime.mailbox import Message
from netsim.runtime.rounds import Rounds
from netsim.runtime.state import WorkerState
from netsim.runtime.work import Work
from netsim.training.learner import TorchLearner
from netsim.training.replica import Replica

Value = TypeVar("Value")
Ranks = tuple[int, ...]


class Context:
    """Here every GPU of the cluster is a worker. `nest` has one for each of its two algorithms.

    The Worker has checked the arguments and copied the payloads.
    """

    def __init__(
        self,
        job: Job,
        state: WorkerState,
        backend: Backend,
        rounds: Rounds,
        scope: Scope,
        rank: int,
    ) -> None:
        self.job = job
        self.state = state
        self.backend = backend
        self.rounds = rounds
        self.scope = scope
        self.rank = rank
        self.size = len(scope.gpus)

    # Who is there

    def ranks_of(self, gpus: Ranks) -> Ranks:
        """The ranks that these GPUs of the cluster make up."""
        return gpus

    def peers(self) -> Ranks:
        return self.ranks_of(self.backend.members())

    def sites(self) -> tuple[Ranks, ...]:
        sites = self.job.dependence.cluster["sites"] = self.job.setup.cluster.sites
        own = filter(None, map(self.ranks_of, sites))
        return self.job.once(("sites", self.scope), lambda: tuple(own))

    def stream(self, gpus: int) -> tuple[int, int]:
        """Whose data this GPU trains on, and of how many, if so many GPUs share each batch."""
        return self.state.rank // gpus, self.job.size // gpus

    def batch_weight(self) -> float:
        job = self.job
        total = job.once(("weight", self.scope), lambda: job.weight(self.scope.gpus))
        return job.weights[self.state.rank] * self.size / total

    def samples(self) -> int:
        learner = self.job.learner
        if not isinstance(learner, TorchLearner):
            return 1
        return learner.shards(self.job.size).size(self.state.rank)

    async def admit(self, state: Sequence[torch.Tensor], optimizer: bool, group: Group) -> Ranks:
        return self.ranks_of(await self.backend.admit(state, optimizer, group))

    def checkpoint(self, state: Sequence[torch.Tensor], every: int) -> None:
        self.backend.checkpoint(state, every)

    # Time

    def asks_time(self, how: str) -> None:
        self.job.glances += 1
        dependence = self.job.dependence
        dependence.time = dependence.time or f"the algorithm {how}"

    def phase(self, period: int) -> int:
        job = self.job
        job.period = math.lcm(job.period, period)
        if self.scope.internal:
            job.nested_period = math.lcm(job.nested_period, period)
        elif self.state.train_began is not None:  # from a coroutine beside the nested steps
            job.glances += 1
        return self.state.steps % period

    def agreed(self, question: str, answer: Callable[[], Value]) -> Value:
        """An answer that depends on the clock, and is alike for all GPUs that play this worker."""
        return answer()

    def ordered(self, handle: Handle[Value]) -> Handle[Value]:
        """A handle that all of them see end before the same timers."""
        return handle

    def sleep(self, seconds: float) -> Handle[None]:
        return self.backend.sleep(seconds)

    def spawn(self, coroutine: Coroutine[Any, Any, Value], linger: bool) -> Handle[Value]:
        return self.state.routines.spawn(coroutine, linger)

    # Communication

    def collective(self, call: Call) -> Handle[Any]:
        self.count(call.size, call.group)
        handle = self.backend.collective(call)
        if not self.scope.internal:
            self.rounds.joins(handle, alone=len(call.group.ranks) == 1)
        return handle

    def send(self, payload: Any, size: int, to: int, tag: Hashable) -> Handle[None]:
        self.count(size, self.scope.gpus[to])
        message = Message(self.rank, tag, payload, size)
        if not self.scope.internal:
            unfinished = self.state.underway or int(self.state.in_pass)
            message.receipt = self.job.accounts.receipt(self.state.rank, unfinished)
            self.rounds.sends()
        return self.transmit(message, to)

    def recv(self, source: int | None, tag: Hashable, timeout: float | None) -> Handle[Any]:
        handle = self.request(source, tag, timeout)
        if not self.scope.internal:
            self.rounds.expects(handle)
        return handle

    def transmit(self, message: Message, to: int) -> Handle[None]:
        return self.backend.send(message, self.scope.gpus[to], self.scope.internal)

    def request(self, source: int | None, tag: Hashable, timeout: float | None) -> Handle[Any]:
        gpu = None if source is None else self.scope.gpus[source]
        return self.backend.recv(gpu, tag, timeout, self.scope.internal)

    def count(self, size: int, peers: Group | int) -> None:
        """Add to the fingerprint of the run's communication. `peers` may be a receiver's GPU."""
        dependence, twins, gpu = self.job.dependence, self.job.twins, self.state.rank
        dependence.calls += twins.count[gpu]
        dependence.payload += twins.count[gpu] * size
        if twins.any:
            dependence.peers += twins.fingerprint(gpu, peers)
        else:
            dependence.peers += (peers.checksum if isinstance(peers, Group) else peers) * (gpu + 1)

    # Training

    def end_round(self) -> bool:
        """Whether budget remains."""
        if not self.backend.headcount():
            return True  # a newcomer, on its way to `admit`
        synced = self.rounds.end()
        if self.job.own_pace:
            remains = self.agreed("remains", self.rounds.remains)
        else:
            remains = self.rounds.remains()
        if remains:
            self.rounds.evaluate_if_due(synced)
        return remains

    async def claim(
        self, wanted: int, progress: tuple[float, float] | None = None
    ) -> Sequence[float]:
        """Begin up to so many steps, and give the shares of the budget at which they stand."""
        if self.job.own_pace:
            if progress is None:
                self.asks_time("lets each worker go at its own pace")
            shares = self.agreed("claim", lambda: self.rounds.claim(wanted, progress))
        else:
            shares = self.rounds.claim(wanted, progress)
        self.state.claimed += len(shares)
        if shares:
            self.state.share = shares[-1]
        return shares

    async def begin_step(self) -> None:
        """Begin one step, also if the budget has none left."""
        if not await self.claim(1):
            self.state.share = 1.0

    async def train(self, steps: int, progress: tuple[float, float] | None) -> int:
        if shares := await self.claim(steps, progress):
            await self.take(shares)
        return len(shares)

    async def take(self, shares: Sequence[float]) -> None:
        """Whole steps that have been claimed."""
        state = self.state
        work = Work(state.replica, self.job.step_of(state) + 1, shares, True, True)
        await self.backend.run(work, len(shares) * state.pace.step, "train")
        self.rounds.took(len(shares))

    async def forward(self) -> None:
        state = self.state
        await self.begin_step()
        work = Work(state.replica, self.job.step_of(state) + 1, [state.share], True, False)
        # The optimizer's time is charged here, so that all workers can step at the same instant.
        await self.backend.run(work, state.pace.step - state.pace.backward, "forward")
        state.unapplied += 1
        state.in_pass = True
        self.rounds.took(1)

    async def backward(self, bucket: slice) -> None:
        size = self.state.replica.layout.size
        seconds = self.state.pace.backward * len(range(size)[bucket]) / size
        await self.backend.backward(bucket, seconds)
        self.state.in_pass = False

    async def step(self, grads: torch.Tensor, clip: bool) -> None:
        state = self.state
        work = Work(state.replica, state.steps, [state.share], False, True, grads, clip)
        await self.backend.run(work, 0.0, "step")
        state.unapplied = 0

    def latest(self, name: str) -> torch.Tensor:
        """The "grads" or the "loss" of the latest batch."""
        self.job.learner.params(self.state.replica)
        value = getattr(self.state.replica, name)
        if value is None:
            raise ValueError(f"worker.{name} exists only after `await worker.gradient()`")
        return value

    def serve(self, names: Iterable[str] | None, buffered: bool) -> Replica:
        return self.job.serve(self.state, names, buffered)

    def record(self, values: dict[str, object]) -> None:
        self.job.record(self.state, self.backend.now(), values)

    def release(self) -> None:
        replica = self.state.replica
        replica.params = replica.grads = replica.loss = replica.optimizer = None
