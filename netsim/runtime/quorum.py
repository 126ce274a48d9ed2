"""Rounds that end when enough of the replicas have taken their steps."""

import math
from collections.abc import Awaitable

from netsim.runtime.collectives import Call
from netsim.runtime.context import Context
from netsim.runtime.payload import size_of


async def train_to_quorum(
    context: Context, steps: int, quorum: float, after: Awaitable[object] | None
) -> dict[int, int]:
    """`Worker.train_to_quorum`."""
    job, state, backend = context.job, context.state, context.backend
    if job.own_pace or context.scope.internal:
        raise ValueError("a quorum is for whole replicas in lockstep, without own_pace=True")
    job.quorum = quorum
    context.asks_time("ends a round when a quorum is ready")
    shares = await context.claim(steps)
    end = state.steps + len(shares)

    def step_fits() -> bool:
        return backend.now() < (job.setup.seconds or math.inf) and backend.step_fits()

    state.train_began = state.steps
    while state.steps < end and context.agreed("step fits", step_fits):
        await context.take([shares[state.underway]])
    taken, state.train_began = state.underway, None
    backend.stop_stepping()
    if after is not None:
        await after
    # The roll call carries none of the steps, so the accounts are not told of it.
    everyone = context.scope.everyone
    call = Call("all_gather", context.rank, everyone, taken, size_of(taken), shared=True)
    context.count(call.size, everyone)
    counts: dict[int, int] = await context.backend.collective(call)
    if not job.budget.is_settled(end):  # by the first to hear the roll call
        weights = {rank: job.weight(job.gpus_of_worker(rank)) for rank in counts}
        done = sum(weights[rank] * count for rank, count in counts.items())
        job.budget.settle(end, len(shares), len(shares) * sum(weights.values()) - done)
    state.steps = end
    state.claimed = 0
    return counts
