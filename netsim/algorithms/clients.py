"""A federated server's dealings with its clients, and a client's side of them."""

import math
import random
from bisect import bisect_left, insort
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import filterfalse
from typing import NamedTuple

import torch

from netsim.compression.channel import Channel
from netsim.runtime.served import Served
from netsim.runtime.worker import PeerLost, Worker

Asked = Mapping[int, Awaitable[None]]  # ends when that client has reported or is lost


class Reply(NamedTuple):
    rank: int
    change: torch.Tensor
    buffers: torch.Tensor
    samples: int


class Clients:
    """Picks idle clients, and shares the budget out among them.

    Attributes:
        busy: The ranks that have not yet answered, each with the steps that it is still owed for.
    """

    def __init__(self, worker: Worker, model: Served, channel: Channel, every: int) -> None:
        self.busy: dict[int, int] = {}
        self._worker = worker
        self._model = model
        self._channel = channel
        self._every = every
        self._random = random.Random(worker.seed("clients", worker.spent))
        self._total = worker.budget * worker.size if worker.budget else None
        self._given = round(worker.spent * (self._total or 0))  # not 0 after a server's restart
        self._asked: Asked = {}
        self._peers: tuple[int, ...] = ()
        self._idle: list[int] = []  # those of them that are not busy, in order
        self._dropped = 0  # steps, since the latest reply that came in time

    def budget_remains(self) -> bool:
        """Ends a round."""
        training = self._worker.training
        if self._total is None:
            return training
        return self._given < self._total and self._dropped < self._total

    def ask(self, count: int, collect: Callable[[Reply], None]) -> Asked:
        """Starts up to `count` clients. `collect` gets each reply."""
        worker, left = self._worker, math.inf if self._total is None else self._total - self._given
        if (peers := worker.peers) is not self._peers:
            self._peers = peers
            self._idle = list(filterfalse(self.busy.__contains__, peers))
        ranks = self._random.sample(self._idle, int(min(count, len(self._idle), left)))
        for rank in ranks:
            del self._idle[bisect_left(self._idle, rank)]
        steps = int(min(len(ranks) * self._every, left))
        if self._total is None:
            span = (worker.spent,) * 2
        else:
            span = self._given / self._total, (self._given + steps) / self._total
        self._given += steps
        self.busy |= {rank: (steps + turn) // len(ranks) for turn, rank in enumerate(ranks)}
        self._asked = {r: worker.spawn(self._visit(r, span, collect)) for r in sorted(ranks)}
        return self._asked

    def drop_the_late(self) -> None:
        """The latest clients' replies that are not in yet will be thrown away."""
        late = {rank: each for rank, each in self._asked.items() if rank in self.busy}
        for rank in late:
            self._given -= self.busy[rank]
            self._dropped += self.busy[rank]
            self.busy[rank] = 0
        self.announce(late)

    def announce(self, asked: Asked) -> None:
        """Have each of these wake `one_is_free` once."""

        async def wake(visit: Awaitable[None]) -> None:
            await visit
            self._worker.send(None, 0, tag="free")

        for visit in asked.values():
            self._worker.spawn(wake(visit))

    def one_is_free(self) -> Awaitable[object]:
        return self._worker.recv_any(tag="free")

    async def _visit(
        self, rank: int, span: tuple[float, float], collect: Callable[[Reply], None]
    ) -> None:
        worker, model = self._worker, self._model
        worker.send((model.params, model.buffers, self.busy[rank], span), rank, tag="order")
        try:
            payload, buffers, samples = await worker.recv(rank, tag="reply")
        except PeerLost:
            self._given -= self._release(rank)
            return
        if self._release(rank):
            self._dropped = 0
            collect(Reply(rank, self._channel.unpack(payload, model.params), buffers, samples))
        else:
            model.reject(rank)

    def _release(self, rank: int) -> int:
        """It is busy no longer. Gives the steps that it was owed for."""
        place = bisect_left(self._peers, rank)
        if self._peers[place : place + 1] == (rank,):
            insort(self._idle, rank)
        return self.busy.pop(rank)


async def be_client(worker: Worker, channel: Channel, forget: bool) -> None:
    """Train whenever rank 0 asks. With `forget`, nothing is kept from one time to the next."""
    while True:
        await _train_once(worker, channel)
        if forget:
            worker.release()


async def _train_once(worker: Worker, channel: Channel) -> None:
    """A function of its own, so that an idle client holds none of these tensors."""
    model, worker.buffers, steps, span = await worker.recv(0, tag="order")
    worker.params[:] = model
    await worker.train(steps, progress=span)
    change = await channel.pack(worker.params - model)
    worker.send((change, worker.buffers, worker.samples), 0, tag="reply")


async def all_of(visits: Iterable[Awaitable[None]]) -> None:
    for visit in visits:
        await visit
