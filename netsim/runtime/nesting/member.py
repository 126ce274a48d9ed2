"""One GPU of a nested replica.

The first GPUs of a replica hold one copy of the model between them. They are its speakers, and each
runs the outer algorithm on its own part. Any further GPU holds a copy of one of those parts, and
follows that speaker: it is told when to train, and is sent the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from netsim.runtime.handles import Handle
from netsim.runtime.mailbox import Message
from netsim.runtime.nesting.inner import InnerContext
from netsim.runtime.worker import Worker

_ORDER, _DONE = "nest: train", "nest: trained"


@dataclass
class Order:
    """What a speaker's followers need to take the same steps as it does."""

    shares: Sequence[float] = ()
    step: int = 0
    weights: bool = True  # whether the outer algorithm may have changed them
    checkpoint_every: int | None = None
    reset_optimizer: bool = False
    copy_optimizer: bool = False


class Member:
    """Takes the steps that the outer algorithm asks for.

    Attributes:
        copies: The inner algorithm's ranks that hold this part, beginning with its speaker.
    """

    def __init__(self, inner: InnerContext, pieces: int, keeps_ties: bool) -> None:
        """`keeps_ties`: the outer algorithm changes equal weights alike, wherever they lie."""
        self.inner = inner
        self.copies = tuple(range(inner.rank % pieces, inner.size, pieces))
        self._worker = Worker(inner)
        part = inner.state.replica.part
        self._ties = part.ties if part and not keeps_ties else ()

    async def lead(self, order: Order) -> None:
        for follower in self.copies[1:]:
            self._tell(follower, _ORDER, order)
        await self._train(order)
        for follower in self.copies[1:]:
            await self._hear(follower, _DONE)

    async def follow(self) -> None:
        inner, speaker = self.inner, self.copies[0]
        while True:
            order = await self._hear(speaker, _ORDER)
            inner.state.steps = order.step
            inner.job.ledger.rounds[inner.state.rank] += 1
            if order.checkpoint_every is not None:
                inner.backend.checkpoint(inner.saved, order.checkpoint_every)
            if order.reset_optimizer:
                inner.state.replica.optimizer = None
            await self._train(order)
            self._tell(speaker, _DONE, None)

    async def _train(self, order: Order) -> None:
        if order.weights:
            await self._tie()
            await self._share_weights(order.copy_optimizer)
        await self.inner.take_steps(order.shares)

    async def _tie(self) -> None:
        """Make weights equal again that several parts hold, such as a tied embedding."""
        worker = self._worker
        for places, ranks in self._ties if worker.rank == self.copies[0] else ():
            own = torch.cat([worker.params[place] for place in places])
            mean = await worker.all_reduce(own, group=ranks)
            sizes = [place.stop - place.start for place in places]
            for place, values in zip(places, mean.split(sizes), strict=True):
                worker.params[place] = values

    async def _share_weights(self, optimizer: bool) -> None:
        if len(self.copies) == 1:
            return
        worker, speaker = self._worker, self.copies[0]
        learner, replica = self.inner.job.learner, self.inner.state.replica
        held = (
            worker.params,
            worker.buffers,
            learner.optimizer_state(replica) if optimizer else None,
        )
        params, buffers, state = await worker.broadcast(held, root=speaker, group=self.copies)
        if worker.rank != speaker:
            worker.params[:] = params
            worker.buffers = buffers
            if optimizer:
                learner.load_optimizer_state(replica, state)

    def _tell(self, rank: int, tag: str, payload: Order | None) -> None:
        self.inner.transmit(Message(self.inner.rank, tag, payload), rank)

    def _hear(self, rank: int, tag: str) -> Handle[Order]:
        handle: Handle[Order] = Handle()  # without a subject: a deadlock's cause lies elsewhere
        heard = self.inner.request(None if tag == _ORDER else rank, tag, None)
        heard.then(lambda: handle.settle(heard.value[1] if tag == _ORDER else None, heard.error))
        return handle
