"""The quickest layout of a replica that fits in memory, with its savers and shares of the batch."""

import heapq
import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from netsim import algorithms
from netsim.planning import pipelines, savers
from netsim.planning.placements import Placement
from netsim.planning.schemes import Layout
from netsim.planning.tallies import Tally
from netsim.runtime.algorithm import Algorithm
from netsim.tasks.recipes import Recipe
from netsim.training.stages import divisors

LARGEST_PASS = 64  # samples
GAIN = 1.005  # a later layout must be so many times as fast to replace a plainer one
MOST_PIPELINES = 8  # that are timed for one batch
MOST_BUTTERFLY = 64  # ranks; its parts take long to work out for more
ONE_BUCKET = "1 GiB"


class Fitted(NamedTuple):
    layout: Layout
    step: Tally

    @property
    def cost(self) -> float:
        """Seconds for a sample."""
        return self.step.seconds / self.layout.samples


def quickest(
    placement: Placement, memories: savers.Memories, samples: float, slack: float
) -> Fitted | None:
    """For about so many samples in a step. Savers that change the values are a last resort."""
    best = _quickest(placement, memories, samples, slack, False)
    if best is None or (best.layout.recipe.offload and not _fits_plainly(placement, memories)):
        lossy = _quickest(placement, memories, samples, slack, True)
        if lossy and (best is None or lossy.cost * GAIN < best.cost):
            return lossy
    return best


def _fits_plainly(placement: Placement, memories: savers.Memories) -> bool:
    return memories.fits_on_devices(math.gcd(*placement.grouping.replicas), placement.devices[0])


def _quickest(
    placement: Placement, memories: savers.Memories, samples: float, slack: float, lossy: bool
) -> Fitted | None:
    """Layouts are timed in the order of what their compute alone allows, while they could win."""
    options = [
        *_data_parallel(placement, memories, samples, slack, lossy),
        *pipelines.options(placement, samples, slack, lossy),
    ]
    best: Fitted | None = None
    cut = 0
    for bound, layouts in sorted(options, key=lambda each: math.log(each[0], GAIN) // 2):
        if best and bound * GAIN > best.cost:
            continue
        staged = not isinstance(layouts, list)
        if staged and cut >= MOST_PIPELINES:
            continue
        cut += staged
        for layout in layouts:
            found = Fitted(layout, placement.step(layout))
            if best is None or found.cost * GAIN < best.cost:
                best = found
            if bound * GAIN > best.cost:
                break
    return best


def _data_parallel(
    placement: Placement, memories: savers.Memories, samples: float, slack: float, lossy: bool
) -> Iterator[pipelines.Option]:
    kinds, of_gpu = placement.devices
    sizes = _pass_sizes(placement, samples, slack)
    for (width, stage), size in product(_shardings(placement, memories, lossy), sizes):
        for recipe in memories.recipes(width, stage, size, kinds, lossy):
            paces = [placement.workshop.pace(recipe, device) for device in kinds]
            each = np.array([pace.forward + pace.backward for pace in paces])[of_gpu]
            updates = np.array([pace.update / width for pace in paces])[of_gpu]
            passes = _shares(placement, each, samples / size, width > 1)
            seconds = max(
                (passes * each + updates).max(), _sending(placement, width, stage, passes)
            )
            bound = float(seconds / (size * passes.sum()))
            yield bound, _variants(placement, width, stage, recipe, tuple(passes.tolist()))


def _sending(placement: Placement, width: int, stage: int, passes: np.ndarray) -> float:
    """The least that a step's traffic takes on the slowest line."""
    node, line = placement.spans
    times = 1.0  # the model's bytes
    if width > node:
        times = {1: 2, 2: 1 + passes.min(), 3: 3 * passes.min()}[stage] * (1 - node / width)
    return times * placement.model.plain.parameter_bytes / line


def _variants(
    placement: Placement, width: int, stage: int, recipe: Recipe, passes: tuple[int, ...]
) -> list[Layout]:
    """Between nodes, DDP may gain from one large bucket, or from another schedule."""
    cluster, replicas = placement.cluster, placement.grouping.replicas
    if stage:
        return [
            Layout(_fsdp(stage, width if max(replicas) > width else None), width, recipe, passes)
        ]
    schedules: list[str | None] = [None]
    buckets = [algorithms.ddp()]
    if placement.grouping.joins:
        buckets.append(algorithms.ddp(bucket=ONE_BUCKET))
    if len(replicas) == 1 < len(cluster.nodes) and not cluster.schedule:
        if 1 < len(cluster.sites) < cluster.workers:
            schedules.append("hierarchical")
        if 2 < cluster.workers <= MOST_BUTTERFLY:
            schedules.append("butterfly")
    return [Layout(each, 1, recipe, passes, how) for how, each in product(schedules, buckets)]


@cache
def _fsdp(stage: int, group_size: int | None) -> Algorithm:
    settings = {"stage": stage} if stage < 3 else {}
    return algorithms.fsdp().replace(
        **settings | ({"group_size": group_size} if group_size else {})
    )


def _shardings(
    placement: Placement, memories: savers.Memories, lossy: bool
) -> Iterator[tuple[int, int]]:
    """Each width with a stage: none, a node, the narrowest that hold the model, and a replica."""
    yield 1, 0
    if placement.model.plain.frozen_bytes:  # which every GPU would keep whole
        return
    widest = math.gcd(*placement.grouping.replicas)
    node = math.gcd(widest, *(node.gpus for node in placement.cluster.nodes))
    fits = partial(memories.fits_on_devices, devices=placement.devices[0], lossy=lossy)
    fitting = [width for width in divisors(widest) if width % node == 0 and fits(width)]
    yield from product(sorted({node, *fitting[:2], widest} - {1}), (1, 2, 3))


def _pass_sizes(placement: Placement, samples: float, slack: float) -> list[int]:
    """Those that leave every GPU a pass, and add up to about the batch."""
    model, gpus = placement.model, placement.cluster.workers
    if model.call is None:
        return [model.recipe.batch_size]
    own = max(1, round(samples / gpus))
    usual = {times * 2**power for power in range(7) for times in (1, 3)}
    if len(placement.devices[0]) > 1:
        return sorted(size for size in usual if size <= min(own, LARGEST_PASS))
    sizes = (size for size in usual | set(divisors(own)) if size <= LARGEST_PASS)
    return sorted(size for size in sizes if abs(round(own / size) * size - own) <= slack * own)


def _shares(placement: Placement, seconds: np.ndarray, passes: float, sharded: bool) -> np.ndarray:
    """Each GPU's passes, so that all end at about the same time. Shards of one model keep step."""
    even = np.full(len(seconds), max(1, round(passes / len(seconds))))
    if seconds.max() < seconds.min() * GAIN:
        return even
    members = np.array(placement.grouping.replicas) if sharded else np.ones(len(seconds), int)
    slowest = np.maximum.reduceat(seconds, np.cumsum(members) - members)
    counts = np.maximum(1, passes / (members / slowest).sum() // slowest).astype(int)
    ends = [(end, unit) for unit, end in enumerate(((counts + 1) * slowest).tolist())]
    heapq.heapify(ends)
    missing = passes - counts @ members
    while missing >= members[ends[0][1]] / 2:
        end, unit = ends[0]
        heapq.heapreplace(ends, (end + slowest[unit], unit))
        counts[unit] += 1
        missing -= members[unit]
    return np.repeat(counts, members)
