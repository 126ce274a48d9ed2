"""Averaging with a few others at a time."""

from bisect import bisect_left
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Annotated

import torch

from netsim import checks
from netsim.algorithms.buffers import average_buffers
from netsim.algorithms.graphs import Graph, neighbours
from netsim.compression.aggregates import Aggregate, aggregated
from netsim.compression.channel import Channel
from netsim.compression.choices import ForValues
from netsim.runtime.algorithm import Count, algorithm
from netsim.runtime.worker import PeerLost, Worker


@algorithm
async def gossip(
    worker: Worker,
    *,
    graph: Graph = "exponential",
    every: Count = 1,
    compress: ForValues = None,
    aggregate: Aggregate = "mean",
) -> None:
    """Average the weights with the neighbours' (Lian et al., arXiv 1705.09056).

    When workers come or go, the graph is mended from the next round on.

    Args:
        graph: "exponential" sends to the rank 1, 2, 4, ... ahead, one in each round (Ying et al.,
            arXiv 2110.13363). "random" draws new pairs. Or "ring", "complete", a list of pairs of
            ranks, or a NetworkX graph.
        every: Local steps in a round.
        compress: For the weights: "fp16", "bf16", "int8", "int4" or your own.
        aggregate: "mean", or against cheaters "trimmed", "median" or "clipped".
    """
    if aggregate != "mean" and graph in ("exponential", "random"):
        raise ValueError(f'aggregate={aggregate!r} needs two neighbours or more; try graph="ring"')
    around, channel = neighbours(worker, graph, every), Channel(worker, compress)
    sends: list[Awaitable[None]] = []
    has_buffers = worker.buffers.numel() > 0
    while worker.training:
        targets, sources = around(await worker.admit())
        tag = worker.round_tag
        await worker.train(every)
        params = worker.params
        buffers = worker.buffers if has_buffers else None
        payload = await channel.pack(params)
        await _arrival(sends)  # last round's, which these would hold up on the uplink
        sends = [worker.send((payload, buffers), target, tag=tag) for target in targets]
        own = channel.unpack(payload, params).clone()  # as the others see it, which keeps the mean
        offsets = []
        for source, weight in sources.items():
            with suppress(PeerLost):
                theirs, their_buffers = await worker.recv(source, tag=tag)
                if aggregate == "mean":
                    params.add_(channel.unpack(theirs, params) - own, alpha=weight)
                else:
                    offsets.append(channel.unpack(theirs, params) - own)
                if has_buffers:
                    worker.buffers += weight * (their_buffers - buffers)
        if offsets:
            params += aggregated(torch.stack([torch.zeros_like(own), *offsets]), aggregate)
    await _arrival(sends)


async def _arrival(sends: list[Awaitable[None]]) -> None:
    for send in sends:
        with suppress(PeerLost):
            await send


@algorithm
async def push_sum(
    worker: Worker, *, graph: Graph = "exponential", every: Count = 1, compress: ForValues = None
) -> None:
    """Stochastic gradient push (Assran et al., arXiv 1811.10792): gossip along one-way edges.

    A worker divides its weights and a mass equally between itself and those it sends to. Where
    some receive more than others, dividing by the mass takes the bias out.

    Args:
        graph: As for `gossip`, but a pair (a, b) leads from a to b only.
        every: Local steps in a round.
        compress: For the weights: "fp16", "bf16", "int8", "int4" or your own.
    """
    around = neighbours(worker, graph, every, directed=True)
    channel = Channel(worker, compress)
    mass = 1.0
    while worker.training:
        targets, sources = around(await worker.admit())
        tag = worker.round_tag
        before = worker.params.clone()
        await worker.train(every)
        stepped = before + (worker.params - before) / mass  # the step applies to weights × mass
        payload, share = await channel.pack(stepped), mass / (len(targets) + 1)
        sends = [worker.send((payload, worker.buffers, share), to, tag=tag) for to in targets]
        own = channel.unpack(payload, stepped)  # as the others see it; what rounding hid stays here
        total = share * stepped + share * len(targets) * (stepped - own)
        mass = share
        for source in sources:
            with suppress(PeerLost):
                theirs, buffers, weight = await worker.recv(source, tag=tag)
                total = total + weight * channel.unpack(theirs, stepped)
                mass += weight
                worker.buffers = worker.buffers.lerp(buffers, weight / mass)
        for send in sends:
            try:
                await send
            except PeerLost:  # its share stays here
                total, mass = total + share * own, mass + share
        worker.params[:] = total / mass


@algorithm
async def moshpit(
    worker: Worker,
    *,
    group_size: Annotated[int, partial(checks.whole, least=2)] = 4,
    every: Count = 1,
    compress: ForValues = None,
    aggregate: Aggregate = "mean",
) -> None:
    """Average in small groups that change each round (Ryabinin et al., arXiv 2103.03239).

    The workers stand on a grid, and each round averages along the next axis. On a full grid, one
    round for each axis gives everyone the exact mean. The workers keep their order on the grid,
    where Hivemind draws new places within each group. They close ranks when one is lost.

    Args:
        group_size: The grid's side; the paper's M.
        every: Local steps in a round.
        compress: For the weights: "fp16", "bf16", "int8", "int4" or your own.
        aggregate: "mean", or against cheaters "trimmed", "median" or "clipped".
    """
    channel = Channel(worker, compress, aggregate)
    while worker.training:
        members, strides = await worker.admit(), [1]
        while strides[-1] * group_size < len(members):
            strides.append(strides[-1] * group_size)
        stride = strides[worker.phase(every * len(strides)) // every]
        own = bisect_left(members, worker.rank)
        first = own - own // stride % group_size * stride
        group = members[first : first + group_size * stride : stride]
        await worker.train(every)
        await average_buffers(worker, group)
        worker.params[:] = await channel.mix(worker.params, group=group)
