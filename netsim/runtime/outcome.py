"""How a run ends, and all that it leaves behind, whichever back end ran it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from netsim.runtime.evaluation import Arrival, Evaluations, Point
from netsim.runtime.job import Job
from netsim.runtime.state import WorkerState
from netsim.training.consensus import Consensus, Piece
from netsim.training.learner import TorchLearner
from netsim.training.memory import Footprint
from netsim.training.weights import Weights

LEARNED_NOTHING = "no step reached the model, so it learned nothing"
UNSERVED_BUFFERS = (
    "The server kept no buffers, such as BatchNorm's statistics, so the model has the mean of all "
    "the workers', however stale. Assign to the served model's buffers."
)


@dataclass
class Traffic:
    """The payload bytes that crossed the network."""

    total: float
    sent: Collection[float]  # by each node
    received: Collection[float]
    links: list[dict[str, object]] = field(default_factory=list)


@dataclass
class Ending:
    """What a back end knows when its run has stopped.

    Attributes:
        holders: The workers whose weights make the run's model.
        fallback: The latest synced weights of the parts that none of them holds.
        faults: The kind, node, start and end of those that struck.
    """

    status: str
    reason: str
    seconds: float
    traffic: Traffic
    footprints: Sequence[Footprint]
    holders: Sequence[Arrival]
    fallback: Sequence[Arrival] = ()
    faults: Sequence[tuple[str, int, float, float]] = ()
    measured: bool = False


@dataclass
class Outcome:
    """With the job's ledger, accounts, curves and records, all that a Run is made of."""

    job: Job
    ending: Ending
    points: list[Point]
    weights: Weights | None
    replicas: dict[int, Piece]


def last_stand(job: Job, state: WorkerState) -> Arrival:
    """A worker at the run's end. Unless a server has the model, its own steps are in it."""
    accounts = job.accounts
    if state.finished or not job.served:
        accounts.keep(accounts.receipt(state.rank, 0 if state.finished else state.unapplied))
    arrival = Arrival.of(job, state, synced=True)
    arrival.step = state.steps - accounts.open_steps(state.rank)
    return arrival


def conclude(job: Job, evaluations: Evaluations, ending: Ending) -> Outcome:
    """Close the accounts, and score the model that the run ends with."""
    accounts, ledger = job.accounts, job.ledger
    standing = [*ending.holders, *ending.fallback]
    weights, kept = evaluations.reached or (_model(job, ending), None)
    accounts.close(kept)
    if job.twins.any:
        ledger.copy(job.twins.leader)
        accounts.copy(job.twins.leader)
    for follower, speaker in job.followers.items():
        accounts.restate(follower, accounts.taken[speaker], accounts.kept[speaker].steps)
        idle = ending.seconds - ledger.compute[follower]  # it waits for the same bytes
        ledger.communication[follower] = min(idle, ledger.communication[speaker])
    accounts.close()
    if evaluations.reached:
        step = evaluations.points[-1].step
    elif job.own_pace:
        step = accounts.total // job.size
    else:
        step = max((each.step for each in standing), default=0)
    evaluations.finish(step, ending.seconds, ending.traffic.total, weights)
    _judge(job, ending, evaluations)
    replicas = {each.rank: each.own for each in ending.holders or ending.fallback}
    replicas |= {rank: replicas[to] for rank, to in job.followers.items() if to in replicas}
    return Outcome(job, ending, evaluations.points, weights, dict(sorted(replicas.items())))


def _model(job: Job, ending: Ending) -> Weights | None:
    if not isinstance(job.learner, TorchLearner):
        return None
    consensus = Consensus(job.learner)
    for each in ending.holders:
        each.add_to(consensus)
    for each in ending.fallback:
        consensus.fill(each.own, each.served)
    return consensus.weights()


def _judge(job: Job, ending: Ending, evaluations: Evaluations) -> None:
    """Say so if a run that came to its end is not what was asked for."""
    accounts, loss = job.accounts, evaluations.points[-1].loss
    lost = any(each.steps for each in accounts.lost)
    struck = lost or bool(ending.faults)
    if lost and not accounts.total:
        job.note(f"{LEARNED_NOTHING.capitalize()}.")
    served = [each.served for each in (*ending.holders, *ending.fallback) if each.served]
    stateful = job.setup.task is not None and job.setup.workload.buffers.names
    if stateful and served and accounts.total and not any(each.buffers for each in served):
        job.note(UNSERVED_BUFFERS)
    if ending.status != "finished":
        return
    if job.setup.task is not None and not math.isfinite(loss):
        ending.status, ending.reason = "diverged", f"the held-out loss became {loss}"
    elif lost and not accounts.total:
        ending.status, ending.reason = "stopped", LEARNED_NOTHING
    elif struck and job.budget.steps and not (job.budget.whole_steps or evaluations.reached):
        budget = job.budget.steps * job.budget.weight
        unit = "batches" if job.setup.accumulate else "worker-steps"
        if accounts.total < budget:
            job.note(f"Only {accounts.total:,} of the budget's {budget:,} {unit} were kept.")
