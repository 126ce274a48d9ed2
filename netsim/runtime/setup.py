"""A run's inputs, checked once, and what the algorithm turned out to depend on."""

import warnings
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from netsim import checks, limits, units
from netsim.faults import Fault, check_faults
from netsim.network.all_pairs import too_many_to_pair
from netsim.network.cluster import Cluster
from netsim.runtime.algorithm import Algorithm, as_algorithm
from netsim.training import sizes
from netsim.training.learner import choose_device
from netsim.training.pace import Pace, pace
from netsim.training.rates import Timetable
from netsim.training.task import Task, build_model
from netsim.training.workload import Workload


@dataclass(frozen=True)
class Setup:
    """Everything that decides a run."""

    algorithm: Algorithm
    task: Task | None  # None with shapes only
    workload: Workload
    cluster: Cluster
    device: torch.device
    seed: int = 0
    steps: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    stop_at_loss: float | None = None
    stop_at_step: int | None = None  # where shapes alone repeat a run that stopped at a loss
    eval_every: int | None = None
    faults: tuple[Fault, ...] = ()
    check_memory: bool = True
    accumulate: tuple[int, ...] | None = None  # for each GPU, in place of the workload's

    @property
    def batches(self) -> tuple[int, ...]:
        """Those that each GPU takes in one step."""
        return self.accumulate or (self.workload.accumulate,) * self.cluster.workers

    @property
    def batch_tokens(self) -> int:
        return self.workload.batch_size * self.workload.tokens_per_sample

    def paces(self) -> list[Pace]:
        """Each GPU's, for its own batches."""
        gpus = list(zip(self.cluster.devices, self.batches, strict=True))
        known = {gpu: replace(pace(self.workload, gpu[0]), accumulate=gpu[1]) for gpu in set(gpus)}
        return [known[gpu] for gpu in gpus]

    @property
    def schedule(self) -> str | None:
        """All-reduce's schedule: the cluster's, or else the algorithm's if it can be timed."""
        cluster, own = self.cluster, self.algorithm.schedule
        if cluster.schedule is None and own == "butterfly" and too_many_to_pair(cluster):
            return None
        return cluster.schedule or own


@dataclass
class Dependence:
    """What a run's values rest on besides the task, the algorithm and the seed."""

    time: str | None = None  # how the algorithm asked about time
    values: str | None = None  # how its traffic depends on values
    cluster: dict[str, Any] = field(default_factory=dict)  # what it read of the cluster
    # A fingerprint of its communication, which a run on shapes alone must reproduce.
    calls: int = 0
    payload: int = 0
    peers: int = 0


def checked_setup(
    algorithm: Algorithm,
    task: Task | Workload,
    cluster: Cluster,
    *,
    steps: int | None,
    tokens: int | float | str | None = None,
    seconds: float | str | None = None,
    stop_at_loss: float | None = None,
    accumulate: Iterable[int] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    faults: Any = (),
    eval_every: int | None = None,
    check_memory: bool = True,
) -> Setup:
    """Refuse bad input, naming the argument, before any work."""
    algorithm = as_algorithm(algorithm)
    if not isinstance(task, Task | Workload):
        raise TypeError(f"task must be an ns.Task or come from ns.tasks, not {task!r}")
    check_cluster(cluster)
    if sum(budget is not None for budget in (steps, tokens, seconds)) != 1:
        raise TypeError("give exactly one budget: steps=, tokens= or seconds=")
    if isinstance(seconds, str):
        seconds = units.parse_time(seconds, "seconds", zero=False)
    if stop_at_loss is not None:
        stop_at_loss = checks.number(stop_at_loss, "stop_at_loss", zero=True)
        if not isinstance(task, Task):
            raise ValueError("stop_at_loss needs a real task, since shapes have no loss; drop it")
    setup = Setup(
        algorithm=algorithm,
        cluster=cluster,
        device=choose_device(device),
        seed=checks.whole(seed, "seed", least=0),
        steps=None if steps is None else checks.whole(steps, "steps"),
        tokens=None if tokens is None else units.parse_count(tokens, "tokens"),
        seconds=None if seconds is None else checks.number(seconds, "seconds"),
        stop_at_loss=stop_at_loss,
        eval_every=None if eval_every is None else checks.whole(eval_every, "eval_every"),
        faults=check_faults(faults, len(cluster.nodes)),
        check_memory=bool(check_memory),
        accumulate=None if accumulate is None else _per_gpu(accumulate, algorithm, cluster),
        task=task if isinstance(task, Task) else None,
        workload=task.workload if isinstance(task, Task) else task,
    )
    _check_length(setup)
    _check_scheduler(setup)
    if algorithm.schedule and not setup.schedule:
        warnings.warn(
            f"on this cluster the butterfly takes at most {limits.PAIRED:,} ranks, so the "
            f"transport chooses for {algorithm.name}; or give the cluster a schedule=",
            stacklevel=3,
        )
    return setup


def _per_gpu(accumulate: object, algorithm: Algorithm, cluster: Cluster) -> tuple[int, ...]:
    """`simulate`'s `accumulate`, as plain numbers."""
    if not isinstance(accumulate, Iterable) or isinstance(accumulate, str | bytes | Mapping | Set):
        raise TypeError(
            f"accumulate must list a whole number for each GPU, such as [3, 1, 1], not "
            f"{accumulate!r}; one number for all of them belongs in the task"
        )
    counts = limits.listed(accumulate, limits.GPUS, "the numbers in accumulate")
    if len(counts) != cluster.workers:
        raise ValueError(
            f"accumulate must have one number for each GPU, in the order of their ranks; it has "
            f"{len(counts)}, and the cluster has {cluster.workers}"
        )
    if algorithm.own_pace:
        raise ValueError(
            f"{algorithm!r} can't take accumulate=: its workers go at their own pace, so a quick "
            "one takes more steps already. Leave it out"
        )
    return tuple(map(sizes.accumulate, counts))


def _check_length(setup: Setup) -> None:
    """Refuse a budget of more steps than anyone takes, however it is spelled."""
    if setup.steps is not None:
        limits.at_most(setup.steps, limits.STEPS, "steps")
    if setup.tokens is not None:
        steps = setup.tokens // (setup.batch_tokens * sum(setup.batches))
        limits.at_most(steps, limits.STEPS, "the steps that these tokens take")
    if setup.seconds is not None:
        quickest = min(each.step for each in setup.paces())
        limits.at_most(
            setup.seconds // quickest, limits.STEPS, "the steps that fit in these seconds"
        )


def _check_scheduler(setup: Setup) -> None:
    """With `tokens`, the steps are known only once the algorithm has divided the data."""
    task = setup.task
    if task is None or not task.scheduler:
        return
    if setup.seconds is not None:
        raise ValueError(
            "the task's scheduler counts steps, and a budget of seconds has no number of them; "
            "give steps= or tokens=, or the task a schedule=lambda share: ... instead"
        )
    if setup.steps is not None:
        Timetable(task.scheduler, task.optimizer, build_model(task, 0), setup.steps)


def check_cluster(cluster: object) -> None:
    if not isinstance(cluster, Cluster):
        raise TypeError(
            'cluster must be an ns.Cluster, such as ns.Cluster(8 * [ns.Node("A100", '
            f'"infiniband-hdr")]), not a {type(cluster).__name__}'
        )
