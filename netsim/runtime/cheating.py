"""What a cheating worker's steps and gradients yield in place of the true ones."""

from collections.abc import Awaitable

import torch

from netsim.faults import Cheat
from netsim.runtime.context import Context, Value
from netsim.runtime.job import Job
from netsim.training.randomness import keyed_seed


def forged_steps(context: Context, steps: Awaitable[Value]) -> Awaitable[Value]:
    """These local steps, whose change of the weights a cheater then replaces."""
    return _forging(context, steps) if _cheats(context) else steps


async def _forging(context: Context, steps: Awaitable[Value]) -> Value:
    job, replica = context.job, context.state.replica
    before = job.learner.params(replica).clone()
    result = await steps
    params = job.learner.params(replica)
    params.copy_(before - _passed_off(context, before - params))
    return result


def forge_gradient(context: Context) -> None:
    """After a pass."""
    replica = context.state.replica
    if _cheats(context) and replica.grads is not None:
        replica.grads = _passed_off(context, replica.grads)


def check_cheats(job: Job) -> None:
    """Refuse a cheater that has no update of its own to forge."""
    for rank, state in () if job.division.replicas else job.states.items():
        for cheat in job.cheats(rank) if state.replica.part else ():
            raise ValueError(
                f"faults has {cheat!r}, but {job.setup.algorithm.name} splits the model, and only "
                "a whole replica can cheat; use an algorithm that keeps the model whole, or one "
                "such as nest(diloco(), fsdp())"
            )


def _cheats(context: Context) -> list[Cheat]:
    """Within a nested replica nobody is deceived, and shapes have nothing to forge."""
    job = context.job
    return [] if context.scope.internal or not job.setup.task else job.cheats(context.state.rank)


def _passed_off(context: Context, update: torch.Tensor) -> torch.Tensor:
    state, now = context.state, context.backend.now()
    for cheat in _cheats(context):
        if cheat.at <= now and (cheat.back is None or now < cheat.back):
            seed = keyed_seed(context.job.setup.seed, "cheat", state.rank, state.life, state.steps)
            update = _forged(cheat, update, seed)
    return update


def _forged(cheat: Cheat, update: torch.Tensor, seed: int) -> torch.Tensor:
    if cheat.how == "flip":
        return -cheat.factor * update
    if cheat.how == "scale":
        return cheat.factor * update
    noise = torch.randn(update.shape, generator=torch.Generator().manual_seed(seed))
    length = cheat.factor * torch.linalg.vector_norm(update)
    return (noise / noise.norm()).to(update) * length
