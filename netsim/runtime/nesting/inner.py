"""The algorithm within a replica, which takes a step whenever the outer one has handed it one."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch

from netsim.runtime.collectives import Group
from netsim.runtime.context import Context, Ranks
from netsim.runtime.handles import Handle


class InnerContext(Context):
    """Its ranks are the replica's GPUs. It never ends, and waits at the start of each step.

    Attributes:
        saved: The tensors that it has named for a checkpoint.
        checkpoint_every: How often it asked for one, if it did.
    """

    def __init__(self, whole: Context, gpus: Ranks, before: int) -> None:
        """`before`: the GPUs of the earlier replicas."""
        job, state = whole.job, whole.state
        scope = job.scope(gpus, internal=True)
        super().__init__(job, state, whole.backend, whole.rounds, scope, gpus.index(state.rank))
        self.saved: Sequence[torch.Tensor] = ()
        self.checkpoint_every: int | None = None
        self._before = before
        self._work: Handle[None] = Handle()  # ends when there are steps to take
        self._idle: Handle[None] = Handle()  # ends when it asks for a step and none is left

    async def take_steps(self, shares: Sequence[float]) -> None:
        """Have the algorithm take a step at each of these shares of the budget."""
        await self._idle
        self._idle = Handle()
        self.state.handed = [*reversed(shares)]
        self._work.settle()
        await self._idle
        self.job.ledger.nested_steps[self.state.rank] = 0

    async def claim(
        self, wanted: int, progress: tuple[float, float] | None = None
    ) -> Sequence[float]:
        state = self.state
        while not state.handed:
            self._work = Handle()
            self._idle.settle()
            await self._work
        # A long run's timeline then keeps every so many steps, rather than whole rounds.
        self.job.ledger.nested_steps[state.rank] = state.steps + 1
        self.job.on_nested_step(state)
        shares = [state.handed.pop() for _ in range(min(wanted, len(state.handed)))]
        state.share = shares[-1] if shares else state.share
        return shares

    def end_round(self) -> bool:
        return True

    def checkpoint(self, state: Sequence[torch.Tensor], every: int) -> None:
        self.saved = state
        self.checkpoint_every = every

    def ranks_of(self, gpus: Ranks) -> Ranks:
        return tuple(rank for rank, gpu in enumerate(self.scope.gpus) if gpu in gpus)

    def peers(self) -> Ranks:
        return self.scope.everyone.ranks

    def stream(self, gpus: int) -> tuple[int, int]:
        if gpus == 1:
            return super().stream(1)
        return (self._before + self.rank) // gpus, self.job.size // gpus

    async def admit(self, state: Sequence[torch.Tensor], optimizer: bool, group: Group) -> NoReturn:
        raise ValueError(
            "a replica's GPUs come and go together, so nest's inner algorithm can't call admit()"
        )

    def serve(self, names: Iterable[str] | None, buffered: bool) -> NoReturn:
        raise ValueError("nest's inner algorithm can't serve(); make the server the outer one")
