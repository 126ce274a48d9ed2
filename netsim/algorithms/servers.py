"""Workers push gradients to a server, and pull its weights."""

import math
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

import torch

from netsim import checks
from netsim.algorithms.fragments import fragments
from netsim.compression.channel import Channel
from netsim.compression.choices import ForMessages
from netsim.compression.protocols import Payload
from netsim.runtime.algorithm import Count, Positive, algorithm
from netsim.runtime.served import Served
from netsim.runtime.worker import PeerLost, Worker

CHECKPOINT_EVERY = 100  # steps of a synchronous server
SQUARES_DECAY, SQUARES_FLOOR = 0.95, 1e-7  # Zheng et al.'s m and ε


@algorithm(own_pace=lambda settings: not settings["synchronous"])
async def parameter_server(
    worker: Worker,
    *,
    synchronous: bool = False,
    max_lead: Annotated[int, partial(checks.whole, least=0)] | None = None,
    correction: Literal["scale", "taylor", "adaptive"] | None = None,
    strength: Positive = 0.04,
    servers: Count = 1,
    compress: ForMessages = None,
) -> None:
    """A server applies each gradient as it arrives (Dean et al., NeurIPS 2012).

    The first ranks serve and also train. `run.records` has each update's staleness: the updates
    that its server applied between the worker's pull and its push.

    Args:
        synchronous: Wait for every worker's gradient and apply the mean, which is DDP.
        max_lead: Bounded staleness (Ho et al., NeurIPS 2013): a worker waits while it is more than
            this many steps ahead of the slowest.
        correction: "scale" divides an update by its staleness (Zhang et al., arXiv 1511.05950).
            "taylor" adds λ g² (weights now - weights pulled), which is the DC-ASGD-c of Zheng et
            al. (arXiv 1609.08326). "adaptive" is their DC-ASGD-a, which divides λ by the root of a
            running mean of g². As in their code, the server keeps one such mean for each worker.
        strength: That λ. The default is the paper's for "taylor"; for "adaptive" the paper has 2.
        servers: Each holds one run of the parameters, and clips and steps on its own.
        compress: For the gradients; see `netsim.compression`. The weights come back whole.
    """
    parts, channel = _shards(worker, servers), Channel(worker, compress)
    if synchronous:
        if max_lead is not None or correction is not None:
            raise ValueError("with synchronous=True nothing is stale; drop max_lead and correction")
        if worker.batch_weight != 1:
            raise ValueError(
                "a synchronous parameter_server can't take unequal accumulate=; use ddp(), which "
                "weighs the gradients"
            )
        return await _in_step(worker, parts, channel)
    if worker.rank < servers:
        bound = max_lead if worker.rank == 0 else None  # one gate can't deadlock with another
        server = _Server(worker, _serve(worker, parts, False), channel, bound, correction, strength)
        worker.spawn(server.run(), linger=True)
    if worker.returned:
        for rank in range(servers):
            worker.send(None, rank, tag="join")
        await _pull(worker, servers)
    while worker.training:
        grads = await worker.gradient()
        for rank, part in enumerate(parts):
            payload = await channel.pack(grads[part], part)
            worker.send((payload, _buffers(worker, rank), worker.progress), rank, tag="push")
        await _pull(worker, servers)
    worker.send(None, 0, tag="push")  # so that nobody waits for this worker to catch up


class _Server:
    """One shard's asynchronous server, with a coroutine for each worker that it attends to."""

    def __init__(
        self,
        worker: Worker,
        model: Served,
        channel: Channel,
        max_lead: int | None,
        correction: str | None,
        strength: float,
    ) -> None:
        ranks = range(worker.size)
        self.worker = worker
        self.model = model
        self.channel = channel
        self.max_lead = max_lead
        self.correction = correction
        self.strength = strength
        self.version = 0
        self.clocks = dict.fromkeys(ranks, 0)
        self.at_clock = Counter(self.clocks.values())  # how many workers are at each
        self.limit = 0.0  # the latest clock at which a worker was allowed to pull
        self.pulled = dict.fromkeys(ranks, (0, self._backup()))
        self.waiting: dict[int, None] = {}
        self.mean_squares: dict[int, torch.Tensor] = {}

    async def run(self) -> None:
        for rank in range(self.worker.size):
            self.worker.spawn(self._attend(rank), linger=True)
        while True:
            rank, _ = await self.worker.recv_any(tag="join")
            self._set_clock(rank, min(self.at_clock, default=0))
            self._answer(rank)
            self.worker.spawn(self._attend(rank), linger=True)

    async def _attend(self, rank: int) -> None:
        with suppress(PeerLost):
            while (push := await self.worker.recv(rank, tag="push")) is not None:
                self._apply(rank, *push)
                self._set_clock(rank, self.clocks[rank] + 1)
                self._answer(rank)
        self._set_clock(rank, None)
        self.waiting.pop(rank, None)
        self._answer()

    def _apply(self, rank: int, payload: Payload, buffers: torch.Tensor, progress: float) -> None:
        params, (version, backup) = self.model.params, self.pulled[rank]
        grads, staleness = self.channel.unpack(payload, params), self.version - version
        if backup is not None:
            grads = grads + self._strength_for(rank, grads) * grads * grads * (params - backup)
        before = params.clone() if self.correction == "scale" and staleness > 1 else None
        self.model.step(grads, progress=progress)
        if before is not None:  # the step is scaled, since Adam would undo a scaled gradient
            params.lerp_(before, 1 - 1 / staleness)
        if buffers.numel():
            self.model.buffers = buffers
        self.version += 1
        self.worker.record(sender=rank, staleness=staleness)

    def _strength_for(self, rank: int, grads: torch.Tensor) -> torch.Tensor | float:
        if self.correction != "adaptive":
            return self.strength
        before = self.mean_squares.get(rank, 0.0)
        self.mean_squares[rank] = SQUARES_DECAY * before + (1 - SQUARES_DECAY) * grads * grads
        return self.strength / (self.mean_squares[rank] + SQUARES_FLOOR).sqrt()

    def _set_clock(self, rank: int, clock: int | None) -> None:
        if (before := self.clocks.pop(rank, None)) is not None:
            self.at_clock[before] -= 1
            if not self.at_clock[before]:
                del self.at_clock[before]
        if clock is not None:
            self.clocks[rank] = clock
            self.at_clock[clock] += 1

    def _answer(self, *asking: int) -> None:
        """Those who were waiting already can go on only if the slowest has moved."""
        self.waiting |= dict.fromkeys(asking)
        before, self.limit = self.limit, math.inf
        if self.max_lead is not None:
            self.limit = min(self.at_clock, default=0) + self.max_lead
        ranks = self.waiting if self.limit > before else asking
        for rank in [rank for rank in ranks if self.clocks[rank] <= self.limit]:
            del self.waiting[rank]
            self.pulled[rank] = self.version, self._backup()
            _send_model(self.worker, self.model, rank)

    def _backup(self) -> torch.Tensor | None:
        return self.model.params.clone() if self.correction in ("taylor", "adaptive") else None


async def _in_step(worker: Worker, parts: list[slice], channel: Channel) -> None:
    model = _serve(worker, parts, worker.rank == 0) if worker.rank < len(parts) else None
    while worker.training:
        if worker.steps % CHECKPOINT_EVERY == 0:
            worker.checkpoint(*channel.state, every=CHECKPOINT_EVERY)
        members = await worker.admit()
        grads = await worker.gradient()
        for rank, part in enumerate(parts):
            payload = await channel.pack(grads[part], part)
            worker.send((payload, _buffers(worker, rank)), rank, tag=("push", worker.steps))
        if model is not None:
            await _apply_mean(worker, model, channel, members)
        await _pull(worker, len(parts))


async def _apply_mean(
    worker: Worker, model: Served, channel: Channel, members: tuple[int, ...]
) -> None:
    total, buffers = torch.zeros_like(model.params), {}
    for rank in members:
        with suppress(PeerLost):
            payload, buffers[rank] = await worker.recv(rank, tag=("push", worker.steps))
            total += channel.unpack(payload, total)
    model.step(total / len(buffers), progress=worker.progress)
    if buffers[worker.rank].numel():
        model.buffers = torch.stack(list(buffers.values())).mean(0)
    worker.record(staleness=0)
    for rank in buffers:
        model.accept(rank)
        _send_model(worker, model, rank)


def _shards(worker: Worker, servers: int) -> list[slice]:
    parameters = sum(place.stop > place.start for place in worker.slices.values())
    if servers > min(worker.size, parameters):
        raise ValueError(
            f"servers={servers} needs as many workers and parameters, and there are {worker.size} "
            f"and {parameters}; use fewer servers"
        )
    return fragments(worker, servers)


def _serve(worker: Worker, parts: list[slice], buffered: bool) -> Served:
    own = parts[worker.rank]
    names = [name for name, place in worker.slices.items() if own.start <= place.start < own.stop]
    return worker.serve(names if len(parts) > 1 else None, buffered=buffered)


def _buffers(holder: Worker | Served, server: int) -> torch.Tensor:
    """Those that pass to or from this server. The first keeps them all."""
    return holder.buffers if server == 0 else holder.buffers[:0]


def _send_model(worker: Worker, model: Served, to: int) -> None:
    worker.send((model.params, _buffers(model, worker.rank)), to, tag="pull")


async def _pull(worker: Worker, servers: int) -> None:
    pulled = [await worker.recv(rank, tag="pull") for rank in range(servers)]
    worker.params[:] = torch.cat([params for params, _ in pulled])
    worker.buffers = pulled[0][1]
