"""The algorithm between the replicas, to which each replica is one worker."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from netsim.runtime.collectives import Call, Group
from netsim.runtime.context import Context, Ranks
from netsim.runtime.handles import Handle
from netsim.runtime.mailbox import Message
from netsim.runtime.memo import by_identity
from netsim.runtime.nesting.mail import ReplicaMail
from netsim.runtime.nesting.member import Member, Order
from netsim.runtime.nesting.sequencer import Sequencer
from netsim.training.learner import TorchLearner

Value = TypeVar("Value")
WHOLE_STEPS = (
    "nest's outer algorithm must take whole steps with worker.train(), since the inner one "
    "computes and applies the gradients"
)


class OuterContext(Context):
    """Its ranks are the speakers that hold this same part, one in each replica."""

    def __init__(self, member: Member, rank: int) -> None:
        inner = member.inner
        job, division = inner.job, inner.job.division
        line = job.once(("line", inner.rank), lambda: [g[inner.rank] for g in division.replicas])
        super().__init__(
            job, inner.state, inner.backend, inner.rounds, job.scope(tuple(line)), rank
        )
        self._member = member
        self._inner = inner
        self._pieces = division.pieces
        self._sequencer = Sequencer(inner, division.pieces)
        self._mail = ReplicaMail(self, self._sequencer)
        self._order = Order()  # for the next steps, as far as it is known
        self._turn: Handle[None] = Handle[None]().settle()  # ends with the latest call of `train`

    # Who is there

    def ranks_of(self, gpus: Ranks) -> Ranks:
        if len(gpus) == self.job.size:
            return self.scope.everyone.ranks
        return _present(self.job.division.replicas, gpus)

    def batch_weight(self) -> float:
        job = self.job
        return job.weight(job.replica(self.state.rank)) * self.size / job.budget.weight

    def samples(self) -> int:
        job, inner = self.job, self._inner
        if not isinstance(job.learner, TorchLearner):
            return 1
        shards = job.learner.shards(job.division.streams)
        width = job.size // job.division.streams
        first = inner.stream(width)[0] - inner.rank // width
        streams = inner.scope.gpus if width == 1 else range(first, first + inner.size // width)
        return sum(map(shards.size, streams))

    async def admit(self, state: Sequence[torch.Tensor], optimizer: bool, group: Group) -> Ranks:
        part = self.state.replica.part
        if optimizer and part and part.optimizer_shards > 1:
            raise ValueError(
                "admit(optimizer=True) can't download what shard_optimizer has divided"
            )
        every, newcomer = self._inner.checkpoint_every, not self.backend.headcount()
        if every and not newcomer and not self.job.store.add("outer checkpoints", 0):
            self._save(state, every)  # for when every replica is lost
        self._order.copy_optimizer |= optimizer and newcomer
        return await super().admit(state, optimizer, group)

    def checkpoint(self, state: Sequence[torch.Tensor], every: int) -> None:
        if self.job.setup.faults:
            self.job.store.add("outer checkpoints", 1)
            self._save(state, every)

    def _save(self, state: Sequence[torch.Tensor], every: int) -> None:
        self.backend.checkpoint((*state, *self._inner.saved), every)
        self._order.checkpoint_every = every

    # Time

    def agreed(self, question: str, answer: Callable[[], Value]) -> Value:
        if self._pieces == 1:
            return answer()
        key = self.rank, self.state.life, self._sequencer.name(question)
        return self.job.store.agree(key, answer, self._pieces)

    def ordered(self, handle: Handle[Value]) -> Handle[Value]:
        return self._sequencer.ordered(self._sequencer.name("wait"), handle)

    def sleep(self, seconds: float) -> Handle[None]:
        name = self._sequencer.name("sleep", seconds)
        return self._sequencer.ordered(name, self.backend.sleep(seconds))

    # Communication

    def collective(self, call: Call) -> Handle[Any]:
        if self.size == 1:  # a lone replica's calls are no part of the run's fingerprint
            handle = self.backend.collective(call)
            self.rounds.joins(handle, alone=True)
            return handle
        return super().collective(call)

    def transmit(self, message: Message, to: int) -> Handle[None]:
        return self._mail.send(message, to)

    def request(self, source: int | None, tag: Hashable, timeout: float | None) -> Handle[Any]:
        return self._mail.recv(source, tag, timeout)

    # Training

    async def train(self, steps: int, progress: tuple[float, float] | None) -> int:
        before, self._turn = self._turn, Handle()
        turn, taken = self._turn, 0
        await before
        self.state.train_began = self.state.steps
        # Nobody knows beforehand how long a nested step takes, and so how many fit in the time.
        at_once = 1 if self.job.budget.steps is None and progress is None else steps
        while taken < steps and (shares := await self.claim(at_once, progress)):
            await self.take(shares)
            taken += len(shares)
            if len(shares) < at_once:
                break
        self.state.train_began = None
        turn.settle()
        return taken

    async def take(self, shares: Sequence[float]) -> None:
        order, self._order = self._order, Order()
        order.shares = shares
        order.step = self.state.steps
        order.weights = not self.state.underway
        await self._member.lead(order)

    async def forward(self) -> NoReturn:
        raise ValueError(WHOLE_STEPS)

    async def begin_step(self) -> NoReturn:
        raise ValueError(WHOLE_STEPS)

    async def step(self, grads: torch.Tensor, clip: bool) -> NoReturn:
        raise ValueError(WHOLE_STEPS)

    def record(self, values: dict[str, object]) -> None:
        if self._inner.rank == 0:
            super().record(values)

    def release(self) -> None:
        """The inner algorithm keeps views of the weights, so only the optimizer goes."""
        self.state.replica.optimizer = None
        self._order.reset_optimizer = True


@by_identity
def _present(replicas: tuple[Ranks, ...], gpus: Ranks) -> Ranks:
    present = set(gpus)
    return tuple(number for number, each in enumerate(replicas) if each[0] in present)
