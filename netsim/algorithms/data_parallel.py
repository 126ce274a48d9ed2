"""Averaging the gradients of every step."""

import torch

from netsim.compression.aggregates import Aggregate
from netsim.compression.channel import Channel
from netsim.compression.choices import ForGradients
from netsim.runtime.algorithm import Count, Size, algorithm
from netsim.runtime.worker import Worker


@algorithm
async def ddp(
    worker: Worker,
    *,
    bucket: Size = "25 MiB",
    checkpoint_every: Count = 100,
    compress: ForGradients = None,
    aggregate: Aggregate = "mean",
) -> None:
    """Distributed data parallelism, as in torch (Li et al., arXiv 2006.15704).

    Each bucket of gradients is averaged while the backward pass works on the next. If a node is
    lost, all stall until it is back, and then restart from the last checkpoint.

    Args:
        bucket: The size of a bucket. The first closes at 1 MiB.
        checkpoint_every: Steps between checkpoints.
        compress: For each bucket; see `netsim.compression`.
        aggregate: "mean", or against cheaters "trimmed", "median" or "clipped".
    """
    buckets, channel = worker.buckets(bucket), Channel(worker, compress, aggregate)
    weight = worker.batch_weight if aggregate == "mean" else 1

    def weighed(grads: torch.Tensor) -> torch.Tensor:
        return grads if weight == 1 else grads * weight

    while worker.training:
        worker.checkpoint(*channel.state, every=checkpoint_every)
        await worker.forward()
        means = [channel.mean(weighed(await worker.backward(part)), part=part) for part in buckets]
        await worker.step(torch.cat([await mean for mean in reversed(means)], out=worker.grads))
