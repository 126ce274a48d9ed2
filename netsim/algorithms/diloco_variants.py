"""DiLoCo in fragments, without waiting, and in two tiers."""

import math
from bisect import bisect_right
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

import torch

from netsim import checks
from netsim.algorithms.buffers import average_buffers
from netsim.algorithms.fragments import fragments as sequential_fragments
from netsim.algorithms.fragments import strided_fragments
from netsim.algorithms.outer import Nesterov, Outer, OuterOptimizer, make_outer, one_outer_optimizer
from netsim.compression.aggregates import Aggregate
from netsim.compression.channel import Channel
from netsim.compression.choices import ForChanges, ForMessages
from netsim.compression.runs import put, take
from netsim.runtime.algorithm import Count, Fraction, NonNegative, Positive, algorithm
from netsim.runtime.memo import by_identity
from netsim.runtime.worker import PeerLost, Worker

Ranks = tuple[int, ...]


@one_outer_optimizer
@algorithm
async def streaming_diloco(
    worker: Worker,
    *,
    every: Count = 24,
    fragments: Count = 4,
    overlap: Annotated[int, partial(checks.whole, least=0)] = 1,
    mix: Fraction = 0.5,
    outer_lr: Positive = 0.7,
    momentum: NonNegative = 0.9,
    outer_optimizer: OuterOptimizer = None,
    compress: ForChanges = None,
    aggregate: Aggregate = "mean",
    pattern: Literal["sequential", "strided"] = "sequential",
) -> None:
    """Sync one fragment at a time, while training goes on (Douillard et al., arXiv 2501.18512).

    Args:
        every: Steps between two syncs of one fragment; the paper's H.
        fragments: Runs of whole parameters, which take turns; at most one for each parameter.
        overlap: Steps taken while a fragment travels, the paper's τ; at most `every // fragments`.
        mix: The share of the outer weights in the merged fragment; the paper's 1 - α.
        outer_lr: The outer optimizer's learning rate.
        momentum: The outer optimizer's momentum.
        outer_optimizer: Builds a torch optimizer from the parameters, in place of those two.
        compress: For each fragment's change; see `netsim.compression`. The paper has "fp4".
        aggregate: "mean", or against cheaters "trimmed", "median" or "clipped".
        pattern: With "strided", which the paper prefers, the layers are dealt out in turn.
    """
    cut = strided_fragments if pattern == "strided" else sequential_fragments
    parts, channel = cut(worker, fragments), Channel(worker, compress, aggregate)
    if every < len(parts) * max(1, overlap):
        raise ValueError(
            f"every={every} is too few steps for fragments={len(parts)} to take turns with "
            f"overlap={overlap}; raise every to {len(parts) * max(1, overlap)}, or lower those"
        )
    if overlap == every and mix == 1:
        raise ValueError(
            f"with overlap={overlap} every step is taken while the weights travel, and mix=1 then "
            "overwrites it, so nothing is learned; lower overlap or mix, or raise every"
        )
    ends = [every * (turn + 1) // len(parts) for turn in range(len(parts))]
    outers = [make_outer(worker, outer_optimizer, outer_lr, momentum, part) for part in parts]
    anchor = worker.params.clone()
    while worker.training:
        await worker.admit(anchor, *(tensor for outer in outers for tensor in outer.state))
        turn = bisect_right(ends, worker.phase(every))
        part = parts[turn]
        steps = ends[turn] - worker.phase(every)  # fewer after a round that was cut short
        await worker.train(max(0, steps - overlap))
        if turn == len(parts) - 1:
            await average_buffers(worker)
        travelling = channel.mean(take(anchor, part) - take(worker.params, part), part=part)
        await worker.train(min(steps, overlap))
        stepped = outers[turn].step(take(anchor, part), await travelling)
        put(anchor, part, stepped)
        put(worker.params, part, take(worker.params, part).lerp(stepped, mix))


@one_outer_optimizer
@algorithm(own_pace=True)
async def async_diloco(
    worker: Worker,
    *,
    every: Count = 25,
    outer_lr: Positive = 0.7,
    momentum: NonNegative = 0.9,
    outer_optimizer: OuterOptimizer = None,
    match_pace: bool = True,
    compress: ForMessages = None,
) -> None:
    """DiLoCo in which nobody waits for another (Liu et al., arXiv 2401.09135).

    Rank 0 serves and also trains. It applies each change on arrival, and the momentum once for
    every N changes of N workers: the paper's delayed Nesterov update, without its grace period.
    An `outer_optimizer` steps on each arrival, on 1/N of the change. `run.records` has each
    change's staleness.

    Args:
        every: Local steps of the fastest worker; the paper's H.
        outer_lr: The outer optimizer's learning rate.
        momentum: The outer optimizer's momentum.
        outer_optimizer: Builds a torch optimizer from the parameters, in place of those two.
        match_pace: Slower workers take fewer steps, so that all report about equally often.
        compress: For each worker's change; see `netsim.compression`.
    """
    channel = Channel(worker, compress)
    steps = min(every, worker.budget or every)
    if worker.rank == 0:
        outer: Outer
        if outer_optimizer is None:
            outer = _DelayedNesterov(worker.params, outer_lr, momentum, worker.size)
        else:
            outer = make_outer(worker, outer_optimizer, outer_lr, momentum)
        worker.spawn(_serve(worker, channel, outer), linger=True)
    if worker.returned:
        worker.send(None, 0, tag="push")
        worker.params[:], worker.buffers, _ = await worker.recv(0, tag="pull")
    while worker.training:
        anchor, start = worker.params.clone(), worker.now
        taken = await worker.train(steps)
        pace = (worker.now - start) / max(1, taken)
        change = await channel.pack(anchor - worker.params)
        worker.send((change, worker.buffers, pace), 0, tag="push")
        worker.params[:], worker.buffers, fastest = await worker.recv(0, tag="pull")
        steps = max(1, round(every * fastest / pace)) if match_pace and pace else every


class _DelayedNesterov(Nesterov):
    """Nesterov's step in two halves: the gradient at once, and the momentum after `delay` steps."""

    def __init__(self, like: torch.Tensor, rate: float, momentum: float, delay: int) -> None:
        super().__init__(like, rate, momentum)
        self._delay = delay
        self._recent = torch.zeros_like(like)
        self._steps = 0

    def step(self, weights: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
        weights = weights - self.rate * delta
        self._recent += delta
        self._steps += 1
        if self._steps % self._delay == 0:
            weights -= self.rate * self.momentum * self.velocity(self._recent)
            self._recent.zero_()
        return weights


async def _serve(worker: Worker, channel: Channel, outer: Outer) -> None:
    served = worker.serve()
    model = served.params
    latest: deque[torch.Tensor] = deque(maxlen=worker.size)  # the buffers that came with changes
    version = 0
    pulled = [0] * worker.size  # the version that each worker started from
    fastest = math.inf
    while True:
        rank, push = await worker.recv_any(tag="push")
        if push is not None:
            payload, buffers, pace = push
            fastest = min(fastest, pace)
            worker.record(sender=rank, staleness=version - pulled[rank])
            model[:] = outer.step(model, channel.unpack(payload, model) / worker.size)
            if buffers.numel():
                latest.append(buffers)
                served.buffers = torch.stack(list(latest)).mean(0)
            version += 1
        pulled[rank] = version
        worker.send((model, served.buffers, fastest), rank, tag="pull")


@one_outer_optimizer
@algorithm
async def hierarchical_diloco(
    worker: Worker,
    *,
    every: Count = 25,
    site_every: Count = 1,
    outer_lr: Positive = 0.7,
    momentum: NonNegative = 0.9,
    outer_optimizer: OuterOptimizer = None,
    compress: ForChanges = None,
    aggregate: Aggregate = "mean",
) -> None:
    """Average often within a site, and run DiLoCo between the sites.

    The tiers are those of hierarchical local SGD (Lin et al., arXiv 1808.07217). One worker speaks
    for each site. The sites are the cluster's; on a star, each node is one.

    Args:
        every: Steps between two syncs across the sites.
        site_every: Steps between two averages within a site.
        outer_lr: The outer optimizer's learning rate.
        momentum: The outer optimizer's momentum.
        outer_optimizer: Builds a torch optimizer from the parameters, in place of those two.
        compress: For what crosses between sites; see `netsim.compression`.
        aggregate: Of the sites: "mean", or against cheaters "trimmed", "median" or "clipped".
    """
    site = _site_of(worker.sites)[worker.rank]
    outer = make_outer(worker, outer_optimizer, outer_lr, momentum)
    channel = Channel(worker, compress, aggregate)
    while worker.training:
        await worker.admit(*outer.state)
        anchor = worker.params.clone()
        for done in range(0, every, site_every):
            if not await worker.train(min(site_every, every - done)):
                break
            worker.params[:] = await worker.all_reduce(worker.params, group=site)
        await average_buffers(worker)
        delta = await _across_sites(worker, channel, site, anchor - worker.params)
        worker.params[:] = outer.step(anchor, delta)


async def _across_sites(
    worker: Worker, channel: Channel, site: Ranks, delta: torch.Tensor
) -> torch.Tensor:
    """The mean of the sites' changes, by their numbers of workers. All get it, or all try again."""
    unsent = [errors.clone() for errors in channel.state]
    await worker.barrier()  # after which all know the same peers
    while True:
        peers, mean = worker.peers, None
        sites, speakers = _live_sites(worker.sites, peers)
        own = _site_of(sites)[worker.rank]
        if worker.rank == own[0]:
            weight = len(own) * len(sites) / len(peers)
            mean = await channel.mean(weight * delta, group=speakers)
        with suppress(PeerLost):
            mean = await worker.broadcast(mean, root=own[0], group=site)
        await worker.barrier()
        if mean is not None and len(worker.peers) == len(peers):
            return mean
        for errors, before in zip(channel.state, unsent, strict=True):
            errors.copy_(before)


@by_identity
def _site_of(sites: tuple[Ranks, ...]) -> dict[int, Ranks]:
    return {rank: site for site in sites for rank in site}


@by_identity
def _live_sites(sites: tuple[Ranks, ...], peers: Ranks) -> tuple[tuple[Ranks, ...], Ranks]:
    """The peers of each site that has any, and the first of each."""
    present = set(peers)
    live = tuple(filter(None, (tuple(sorted(present.intersection(site))) for site in sites)))
    return live, tuple(site[0] for site in live)
