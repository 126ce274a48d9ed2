"""Training or sharing only a part of the weights."""

import math
import random
from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate
from typing import Literal

import torch

from netsim.algorithms.buffers import average_buffers
from netsim.compression.channel import Channel
from netsim.compression.choices import ForValues
from netsim.compression.sparse import draw_key, random_places
from netsim.runtime.algorithm import Count, Fraction, algorithm
from netsim.runtime.worker import Worker


@algorithm
async def subspaces(
    worker: Worker,
    *,
    by: Literal["random", "neuron", "layer"] = "random",
    every: Count = 25,
    redraw: bool = False,
    compress: ForValues = None,
) -> None:
    """Each worker updates only its own part of the weights, and then shares that part.

    It is parallel block coordinate descent (Richtárik and Takáč, arXiv 1212.0873) with local
    steps. Every worker computes the whole model. When workers come or go, parts are dealt again.

    Args:
        by: What is dealt out: single weights, rows of a matrix with their biases, or modules.
        every: Local steps in a round.
        redraw: Deal again in each round.
        compress: For each part's change: "fp16", "bf16", "int8", "int4" or your own.
    """
    channel, size = Channel(worker, compress), worker.size
    order, ends = _deal(worker, by, 0, size)

    def places(rank: int) -> torch.Tensor:
        turn = bisect_left(members, rank)
        return order[ends[turn] : ends[turn + 1]]

    while worker.training:
        members = await worker.admit()
        if len(members) != size or (redraw and worker.steps):
            size = len(members)
            order, ends = _deal(worker, by, worker.steps if redraw else 0, size)
        anchor, own = worker.params.clone(), places(worker.rank)
        for _ in range(every):
            if not await worker.train(1):
                break
            worker.params[:] = anchor.index_copy(0, own, worker.params[own])
        await average_buffers(worker)
        change = await channel.pack(worker.params[own] - anchor[own])
        changes = await worker.all_gather(change, shared=True)
        for rank, payload in () if anchor.is_meta else changes.items():  # shapes add up to nothing
            anchor[places(rank)] += channel.unpack(payload, anchor[places(rank)])
        worker.params[:] = anchor


@algorithm
async def sparse_averaging(
    worker: Worker, *, fraction: Fraction = 0.01, every: Count = 1, compress: ForValues = None
) -> None:
    """Average a small random part of the weights after each step (SPARTA; Beton et al., 2025).

    The part follows from a common seed, so no indices travel.

    Args:
        fraction: The share of the weights in each average.
        every: Local steps between two averages.
        compress: For those weights: "fp16", "bf16", "int8", "int4" or your own.
    """
    channel = Channel(worker, compress)
    while worker.training:
        await worker.admit()
        await worker.train(every)
        await average_buffers(worker)
        places = random_places(worker, worker.params.numel(), fraction, draw_key(worker))
        worker.params[places] = await channel.mix(worker.params[places])


def _deal(worker: Worker, by: str, draw: int, size: int) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The flat weights' indices by owner, and where each one's begin.

    Units go round the `size` owners in a random order.
    """
    views = {"": worker.params} if by == "random" else worker.views()
    modules = {name: name.rpartition(".")[0] or name for name in views}
    rows = {
        name: 1 if by == "layer" or not view.dim() else view.shape[0]
        for name, view in views.items()
    }
    kinds = list(dict.fromkeys((modules[name], rows[name]) for name in views))
    random.Random(worker.seed("deal", draw)).shuffle(kinds)
    first, dealt = {}, 0
    for kind in kinds:
        first[kind], dealt = dealt, dealt + kind[1]
    held_whole = all(place.stop > place.start for place in worker.slices.values())
    if dealt < size and held_whole:
        raise ValueError(
            f"by={by!r} cuts this model into {dealt} parts, too few for {size} workers; "
            "use fewer workers or a finer cut"
        )
    owners, hands = [], []
    for name, view in views.items():
        kind = module, count = modules[name], rows[name]
        width = math.prod(view.shape) // max(1, count)
        turns = worker.random((count,), "deal", draw, module).argsort(stable=True)
        owners.append(((turns + first[kind]) % size)[:, None].expand(count, width).reshape(-1))
        hands.append((first[kind], count, width))
    return torch.cat(owners).argsort(stable=True), _ends(tuple(hands), size)


@lru_cache(maxsize=4)
def _ends(hands: tuple[tuple[int, int, int], ...], size: int) -> tuple[int, ...]:
    """Each of `hands` has who gets its first unit, its units, and the weights in one."""
    counts = (
        sum(width * len(range((turn - first) % size, count, size)) for first, count, width in hands)
        for turn in range(size)
    )
    return 0, *accumulate(counts)
