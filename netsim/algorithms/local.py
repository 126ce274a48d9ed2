"""Many local steps between two syncs."""

from netsim.algorithms.buffers import average_buffers
from netsim.algorithms.not_waiting import rounds_without_waiting
from netsim.algorithms.outer import OuterOptimizer, make_outer, one_outer_optimizer
from netsim.compression.aggregates import Aggregate
from netsim.compression.channel import Channel
from netsim.compression.choices import ForChanges
from netsim.runtime.algorithm import Count, Fraction, NonNegative, Positive, algorithm
from netsim.runtime.worker import Worker


@algorithm
async def local_sgd(
    worker: Worker, *, every: Count = 25, compress: ForChanges = None, aggregate: Aggregate = "mean"
) -> None:
    """Train apart, and average the weights now and then (Stich, arXiv 1805.09767).

    Args:
        every: Local steps between two averages; the paper's H.
        compress: For each worker's change since the last average; see `netsim.compression`.
        aggregate: "mean", or against cheaters "trimmed", "median" or "clipped".
    """
    channel = Channel(worker, compress, aggregate)
    sends_changes = compress is not None or aggregate != "mean"
    while worker.training:
        await worker.admit()
        anchor = worker.params.clone() if sends_changes else None
        await worker.train(every)
        await average_buffers(worker)
        if anchor is None:
            worker.params[:] = await channel.mean(worker.params)
        else:
            worker.params[:] = anchor + await channel.mean(worker.params - anchor)


@one_outer_optimizer
@algorithm
async def diloco(
    worker: Worker,
    *,
    every: Count = 25,
    outer_lr: Positive = 0.7,
    momentum: NonNegative = 0.9,
    outer_optimizer: OuterOptimizer = None,
    compress: ForChanges = None,
    aggregate: Aggregate = "mean",
    quorum: Fraction = 1.0,
    eager: bool = False,
) -> None:
    """Nesterov momentum on each round's mean change (Douillard et al., arXiv 2311.08105).

    Args:
        every: Local steps in a round; the paper's H.
        outer_lr: The outer optimizer's learning rate.
        momentum: The outer optimizer's momentum.
        outer_optimizer: Builds a torch optimizer from the parameters, in place of those two.
        compress: For each worker's change; see `netsim.compression`.
        aggregate: "mean", or against cheaters "trimmed", "median" or "clipped".
        quorum: A round ends once this share of the replicas is ready, and the others give the steps
            that they have. A replica that leaves doesn't make the sync start afresh.
        eager: A round's changes travel during the next (Kale et al., arXiv 2502.12996).
    """
    outer = make_outer(worker, outer_optimizer, outer_lr, momentum)
    channel = Channel(worker, compress, aggregate, butterfly=quorum < 1)
    if eager or quorum < 1:
        return await rounds_without_waiting(worker, outer, channel, every, quorum, eager)
    while worker.training:
        await worker.admit(*outer.state)  # a newcomer joins here, and downloads this too
        anchor = worker.params.clone()
        await worker.train(every)
        await average_buffers(worker)
        delta = await channel.mean(anchor - worker.params)
        worker.params[:] = outer.step(anchor, delta)
