"""Steps of the whole model, and how torch takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from netsim.runtime.errors import blame
from netsim.runtime.job import Job
from netsim.training.learner import TorchLearner
from netsim.training.replica import Replica


@dataclass(eq=False)
class Work:
    """Steps for one worker: passes, updates or both."""

    replica: Replica
    first_step: int
    shares: Sequence[float]
    passes: bool
    updates: bool
    grads: torch.Tensor | None = None  # in place of the worker's own
    clip: bool = True
    done: int = 0


def advance(job: Job, active: Sequence[Work]) -> None:
    """Take the next step of each, together."""
    learner = job.learner
    assert isinstance(learner, TorchLearner)
    passing = [work for work in active if work.passes]
    updating = [work for work in active if work.updates]
    if passing:
        replicas = [work.replica for work in passing]
        try:
            learner.gradients(replicas)
        except Exception as error:
            rank, cause = learner.culprit(replicas) or (replicas[0].rank, error)
            raise blame(cause, rank, begun=True) from cause
        losses = [replica.loss for replica in replicas if replica.loss is not None]
        weights = [job.weights[replica.rank] for replica in replicas]
        job.curves.trained([work.first_step + work.done for work in passing], losses, weights)
    steps = []
    for work in updating:
        grads = work.replica.grads if work.grads is None else work.grads
        assert grads is not None
        steps.append((work.replica, grads, work.shares[work.done], work.clip))
    learner.step(steps)
    if updating and _measures_drift(job):
        due: dict[int, list[torch.Tensor]] = {}
        for work in updating:
            step = work.first_step + work.done
            if step % job.budget.eval_every == 0 and work.replica.part is None:
                due.setdefault(step, []).append(learner.params(work.replica))
        for step, flats in due.items():
            job.curves.stepped(step, flats)
    for work in active:
        work.done += 1
    job.advance(len(passing))


def _measures_drift(job: Job) -> bool:
    """It needs every worker at the same step, in this process."""
    in_step = not (job.own_pace or job.setup.faults or job.budget.steps is None)
    return in_step and job.quorum == 1 and len(job.states) == job.size
