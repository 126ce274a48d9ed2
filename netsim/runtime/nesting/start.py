"""Sets one GPU to its two algorithms."""

import math
from itertools import accumulate

from netsim.runtime.algorithm import Algorithm
from netsim.runtime.context import Context
from netsim.runtime.job import Division, Ranks
from netsim.runtime.nesting.grouping import Per, replicas_of
from netsim.runtime.nesting.inner import InnerContext
from netsim.runtime.nesting.member import Member
from netsim.runtime.nesting.outer import OuterContext
from netsim.runtime.worker import Worker, context_of


async def run_nested(
    worker: Worker, outer: Algorithm, inner: Algorithm, per: Per, elementwise: bool
) -> None:
    """`elementwise`: the outer algorithm changes each weight by a rule that ignores its place."""
    whole = context_of(worker)
    job, state = whole.job, whole.state
    if type(whole) is not Context:
        raise ValueError("nest can't run inside another nest")
    replicas = job.once("replicas", lambda: replicas_of(job.setup.cluster, per))
    number, before = job.once("places", lambda: _places(replicas))[state.rank]
    if isinstance(per, str):
        job.dependence.cluster["replicas"] = replicas
    within = InnerContext(whole, replicas[number], before)
    started = state.routines.spawn(_endless(inner, Worker(within)), service=True)
    if started.error is not None:  # which has ended the run already
        return
    pieces = _pieces(within, inner, replicas)
    job.divide(Division(job.division.streams, replicas, pieces))
    member = Member(within, pieces, keeps_ties=elementwise and not job.setup.faults)
    if within.rank < pieces:
        await outer.start(Worker(OuterContext(member, number)))
    else:
        state.routines.spawn(member.follow(), service=True)


async def _endless(inner: Algorithm, worker: Worker) -> None:
    await inner.start(worker)
    raise ValueError(f"nest's inner algorithm must train while worker.training; {inner!r} returned")


def _places(replicas: tuple[Ranks, ...]) -> dict[int, tuple[int, int]]:
    """For each GPU, its replica's number and how many GPUs the earlier replicas have."""
    starts = [0, *accumulate(map(len, replicas))]
    return {gpu: (n, starts[n]) for n, gpus in enumerate(replicas) for gpu in gpus}


def _pieces(within: InnerContext, inner: Algorithm, replicas: tuple[Ranks, ...]) -> int:
    """The parts of one copy of the model, which must be the same in every replica."""
    job, part = within.job, within.state.replica.part
    pieces = part.count if part else 1
    if pieces is None:
        raise ValueError(f"{inner.name} gives its workers no fixed parts, so it can't be nested")
    if within.state.life == 0:
        first, size = job.store.agree("pieces", lambda: (pieces, within.size), job.size)
        smallest = min(replicas, key=len) if within.state.rank == 0 else range(pieces)
        if first != pieces or len(smallest) < pieces:
            common = math.gcd(*map(len, replicas))
            remedy = (
                f"group_size={common}" if "group_size" in inner.settings else "stages= or tensor="
            )
            other = f"{pieces} in one of {within.size}"
            other = other if first != pieces else f"fewer in one of {len(smallest)}"
            raise ValueError(
                f"{inner!r} cuts the model into {first} parts in a replica of {size} GPUs, and "
                f"into {other}. Replicas exchange equal parts, so give it "
                f"{remedy} such that every replica holds whole copies, or use ddp()"
            )
    return pieces
