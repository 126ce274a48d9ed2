"""The latest state that every worker has saved."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from netsim.runtime.accounts import Effort
from netsim.runtime.evaluation import Arrival
from netsim.runtime.job import Job
from netsim.runtime.snapshot import Snapshot
from netsim.runtime.state import WorkerState


@dataclass
class Checkpoint:
    step: int
    workers: dict[int, Snapshot] = field(default_factory=dict)
    served: dict[int, Snapshot] = field(default_factory=dict)
    efforts: dict[int, Effort] = field(default_factory=dict)  # the work behind it
    parts: dict[object, Arrival] = field(default_factory=dict)  # one copy of the model


class Checkpoints:
    """The first worker to find one due begins it, and the others add theirs at the same step.

    Attributes:
        listeners: Sets that get the step and the `every` of each visit that could begin one.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.latest = Checkpoint(0)
        self.listeners: dict[object, set[tuple[int, int]]] = {}
        self._partial: dict[int, Checkpoint] = {}
        self._begun_at = 0
        self._unrestored: set[int] = set()

    def restart(self, ranks: Iterable[int]) -> None:
        """The next visit of each of these restores its state. Any other joins as a newcomer."""
        self._partial.clear()
        self._begun_at = self.latest.step
        self._unrestored = self.latest.workers.keys() & set(ranks)

    def forget(self, rank: int) -> None:
        """Drop those that a lost worker can't complete."""
        self._unrestored.discard(rank)
        self._partial = {step: each for step, each in self._partial.items() if rank in each.workers}

    def skip(
        self, visits: Collection[tuple[int, int]], length: int, steps: Collection[int], most: int
    ) -> int:
        """How many repeats of a cycle, up to `most`, leave the last checkpoint in them to be made.

        The cycle has these `visits` in its `length` of steps, and the workers stand at `steps`.
        """
        ((_, every), *_), slowest, quickest = visits, min(steps), max(steps)
        phases = {step % length for step, _ in visits}

        def following(begun: int) -> int:
            due = max(begun + every, quickest)
            return due + min((phase - due) % length for phase in phases)

        before, last = self._begun_at, following(self._begun_at)
        if last > quickest + most * length:
            return 0 if self._partial else most
        while following(last) < slowest + most * length:
            before, last = last, following(last)
        repeats = (last - 1 - quickest) // length
        if repeats <= 0 or (self._partial and last >= slowest + most * length):
            return 0
        self._begun_at = before
        self._partial.clear()
        return repeats

    def visit(
        self, worker: WorkerState, state: Sequence[torch.Tensor], every: int, all_there: bool
    ) -> None:
        """Restore the worker, or add it to a checkpoint that is due."""
        rank, learner, served = worker.rank, self.job.learner, self.job.served.get(worker.rank)
        if rank in self._unrestored:
            self._unrestored.remove(rank)
            self.latest.workers[rank].restore(learner, worker.replica, state)
            worker.replica.drawn = self.latest.workers[rank].drawn
            if served is not None:
                self.latest.served[rank].restore(learner, served, ())
            return
        for visits in self.listeners.values() if all_there else ():
            visits.add((worker.steps, every))
        if all_there and worker.steps >= self._begun_at + every:
            self._begun_at = worker.steps
            self._partial[worker.steps] = Checkpoint(worker.steps)
        partial = self._partial.get(worker.steps)
        if partial is None or rank in partial.workers:
            return
        saved = partial.workers[rank] = Snapshot.of(learner, worker.replica, state, True)
        part = worker.replica.part and worker.replica.part.number
        if not self.job.served and rank not in self.job.followers and part not in partial.parts:
            arrival = partial.parts[part] = Arrival.of(self.job, worker, synced=True)
            arrival.step = worker.steps
            arrival.own = replace(arrival.own, params=saved.params, buffers=saved.buffers)
        partial.efforts[rank] = self.job.accounts.standing(rank)
        if served is not None:
            partial.served[rank] = Snapshot.of(learner, served, (), True)
        if len(partial.workers) == len(self.job.states):
            self.latest = partial
            self._partial = {s: each for s, each in self._partial.items() if s > partial.step}
