"""DiLoCo's rounds where they wait neither for the slowest replica nor for the sync."""

from collections.abc import Awaitable

import torch

from netsim.algorithms.buffers import average_buffers
from netsim.algorithms.outer import Outer
from netsim.compression.channel import Channel
from netsim.runtime.memo import by_identity
from netsim.runtime.worker import Worker


async def rounds_without_waiting(
    worker: Worker, outer: Outer, channel: Channel, every: int, quorum: float, eager: bool
) -> None:
    await (_eager_rounds if eager else _quorum_rounds)(worker, outer, channel, every, quorum)


async def _quorum_rounds(
    worker: Worker, outer: Outer, channel: Channel, every: int, quorum: float
) -> None:
    """Each ends when a quorum is ready, and the others give the steps that they have taken."""
    while worker.training:
        await worker.admit(*outer.state)
        anchor = worker.params.clone()
        weight = await _train(worker, channel, every, quorum)
        await average_buffers(worker)
        delta = await channel.mean(weight * (anchor - worker.params))
        worker.params[:] = outer.step(anchor, delta)


async def _eager_rounds(
    worker: Worker, outer: Outer, channel: Channel, every: int, quorum: float
) -> None:
    """Each round's changes travel during the next.

    A replica steps on the mean of the round before, with its own share of that brought up to date.
    """
    change, share = torch.zeros_like(worker.params), torch.zeros(())
    undo = None
    while worker.training:
        members = await worker.admit(change, share, *outer.state)
        anchor, own = worker.params.clone(), share.item() * change
        await average_buffers(worker)
        travelling = channel.mean(change) if undo is not None or worker.steps else None
        weight = await _train(worker, channel, every, quorum, travelling)
        change = weight * (anchor - worker.params)
        share.fill_(1 / len(members))
        others = -own if travelling is None else await travelling - own
        undo = [tensor.clone() for tensor in outer.state]
        worker.params[:] = outer.step(anchor, others + share.item() * change)
    if undo is not None:  # the last step is taken again, once all of its changes are there
        for tensor, before in zip(outer.state, undo, strict=True):
            tensor.copy_(before)
        await average_buffers(worker)
        worker.params[:] = outer.step(anchor, others + await channel.mean(change))


async def _train(
    worker: Worker,
    channel: Channel,
    every: int,
    quorum: float,
    travelling: Awaitable[torch.Tensor] | None = None,
) -> float:
    """Takes the round's steps, and gives the factor that weighs this replica's change by them.

    A robust mean believes nobody's count.
    """
    if quorum == 1:
        await worker.train(every)
        return 1.0
    taken = await worker.train_to_quorum(every, quorum, after=travelling, shared=True)
    total = _total(taken)
    return taken[worker.rank] * len(taken) / total if total and channel.aggregate == "mean" else 1.0


@by_identity
def _total(steps: dict[int, int]) -> int:
    return sum(steps.values())
