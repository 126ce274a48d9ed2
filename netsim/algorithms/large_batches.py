"""One large batch, to which each peer adds what it can."""

import heapq
from typing import NamedTuple

import torch

from netsim.compression.aggregates import Aggregate
from netsim.compression.channel import Channel
from netsim.compression.choices import ForGradients
from netsim.parallel.buffers import weigh_buffers
from netsim.runtime.algorithm import Count, algorithm
from netsim.runtime.memo import by_identity
from netsim.runtime.worker import Worker


class _Report(NamedTuple):
    batches: int
    pace: float  # seconds for a batch; 0 until it is known
    spent: float


@algorithm(own_pace=True, schedule="butterfly")
async def large_batch(
    worker: Worker,
    *,
    batches: Count = 32,
    compress: ForGradients = None,
    aggregate: Aggregate = "mean",
) -> None:
    """Accumulate until a common batch is full, then average (Diskin et al., arXiv 2106.10207).

    As in Hivemind, the peers report their progress and pace, and each works out from those when
    the batch will be full. The others make up for a peer that is lost. Each batch counts as a step
    of the budget, and `run.records` has how many a peer gave to each update. It averages
    with the butterfly, unless the cluster names another schedule.

    Args:
        batches: The common batch, in batches of the task's `batch_size`.
        compress: For the accumulated gradients; see `netsim.compression`.
        aggregate: "mean", or against cheaters "trimmed", "median" or "clipped".
    """
    if getattr(getattr(compress, "compress", compress), "warm_up", 0):
        raise ValueError("warm_up counts steps, which differ between these peers; leave it out")
    channel, pace = Channel(worker, compress, aggregate), 0.0
    while worker.training:
        await worker.admit(optimizer=True)
        total, count = torch.zeros_like(worker.params), 0
        reports = await worker.all_gather(_Report(count, pace, worker.spent), shared=True)
        spent, target = _total(reports).spent, batches
        if worker.budget is not None:
            target = max(1, min(batches, round((1 - spent) * worker.budget * worker.size)))
        while (missing := target - _total(reports).batches) > 0:
            for _ in range(_quotas(reports, missing).get(worker.rank, 0)):
                start = worker.now
                total += await worker.gradient()
                count, pace = count + 1, worker.now - start
            reports = await worker.all_gather(_Report(count, pace, spent), shared=True)
        await weigh_buffers(worker, count)
        mean = await channel.mean(total * (len(reports) / target), key=spent)
        left = _among(reports, worker.peers)  # one that is lost in the sync takes its batches along
        if counted := _total(left).batches:
            await worker.step(
                mean * (len(left) * target / (len(reports) * counted)), progress=spent
            )
        worker.record(batches=count)


@by_identity
def _total(reports: dict[int, _Report]) -> _Report:
    """All their batches, and the most that any has seen spent."""
    spent = max((report.spent for report in reports.values()), default=0.0)
    return _Report(sum(report.batches for report in reports.values()), 0.0, spent)


@by_identity
def _among(reports: dict[int, _Report], ranks: tuple[int, ...]) -> dict[int, _Report]:
    return {rank: reports[rank] for rank in ranks if rank in reports}


@by_identity
def _quotas(reports: dict[int, _Report], missing: int) -> dict[int, int]:
    """How many of the next `missing` batches to be finished are each rank's."""
    if not all(report.pace for report in reports.values()):  # one each, to learn the paces
        return dict.fromkeys(sorted(reports, key=lambda each: reports[each].pace)[:missing], 1)
    seconds = missing / sum(1 / report.pace for report in reports.values())
    quotas = {each: int(seconds / report.pace) for each, report in reports.items()}
    ends = [((quotas[each] + 1) * report.pace, each) for each, report in reports.items()]
    heapq.heapify(ends)
    for _ in range(missing - sum(quotas.values())):
        end, each = ends[0]
        quotas[each] += 1
        heapq.heapreplace(ends, (end + reports[each].pace, each))
    return quotas
