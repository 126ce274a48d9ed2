"""The held-out loss over a run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from netsim.runtime.accounts import Effort
from netsim.runtime.errors import Halt
from netsim.runtime.job import Job
from netsim.runtime.state import WorkerState
from netsim.training.consensus import Consensus, Piece
from netsim.training.learner import TorchLearner
from netsim.training.replica import Replica
from netsim.training.weights import Weights

_NOTHING = Piece(None, {})


class Point(NamedTuple):
    step: int
    seconds: float
    tokens: int
    bytes: float
    loss: float


@dataclass(slots=True)
class Arrival:
    """A worker as it stands when it reaches an evaluation."""

    rank: int
    step: int
    standing: Effort  # its work that is not lost
    total: int  # the same in steps, of all the GPUs
    synced: bool
    own: Piece
    served: Piece | None
    honest: bool

    @classmethod
    def of(cls, job: Job, state: WorkerState, synced: bool) -> "Arrival":
        rank, served = state.rank, job.served.get(state.rank)
        piece = _no_piece if job.setup.task is None else Piece.of
        return cls(
            rank=rank,
            step=job.step_of(state),
            standing=job.accounts.standing(rank),
            total=job.accounts.total,
            synced=synced,
            own=piece(state.replica),
            served=piece(served) if served else None,
            honest=not job.cheats(rank),
        )

    def add_to(self, consensus: Consensus) -> None:
        """A cheater's weights count only where no honest worker holds any."""
        (consensus.add if self.honest else consensus.fill)(self.own, self.served)


def _no_piece(replica: Replica) -> Piece:
    """With shapes only."""
    return _NOTHING


@dataclass
class _Pending:
    missing: set[int]
    consensus: Consensus | None
    standings: dict[int, Effort] = field(default_factory=dict)
    step: int = 0
    total: int = 0
    synced: bool = False
    served: bool = False


class Evaluations:
    """Scores the consensus of the workers as they stand between two rounds.

    Each worker adds its weights when it gets there, so the loss does not depend on the clock. The
    point's time is that of the last to arrive.

    Args:
        job: Of the process that evaluates.
        reading: Gives the seconds and the bytes sent so far.
        report: Is told of each point.

    Attributes:
        reached: Once a point is where the run should stop, its weights and the work behind them.
        replayed: During a replay, the losses that are known already. None of them is reported.
    """

    def __init__(
        self, job: Job, reading: Callable[[], tuple[float, float]], report: Callable[[Point], None]
    ) -> None:
        self._job = job
        self._learner = job.learner if isinstance(job.learner, TorchLearner) else None
        self._reading = reading
        self._report = report
        self.points: list[Point] = []
        self.done = 0  # the latest number
        self.reached: tuple[Weights | None, dict[int, Effort]] | None = None
        self.replayed: list[float] | None = None
        self._pending: dict[int, _Pending] = {}
        self._unsynced: set[int] = set()  # places in `points`

    def begin(self) -> None:
        self._add(0, 0, self._learner.initial if self._learner else None)

    def arrive(self, number: int, arrival: Arrival, expected: Iterable[int]) -> None:
        """A worker has reached the evaluation of that number, for which `expected` are awaited."""
        if number <= self.done or self.reached:
            return
        if number not in self._pending:
            consensus = Consensus(self._learner) if self._learner else None
            self._pending[number] = _Pending(set(expected), consensus)
        # At its own pace, a worker may pass several numbers in one round.
        passed = [n for n in sorted(self._pending) if n < number] if self._job.own_pace else []
        for each in *passed, number:
            pending = self._pending.get(each)
            if pending is None or arrival.rank not in pending.missing:
                continue
            pending.standings[arrival.rank] = arrival.standing
            pending.step = max(pending.step, arrival.step)
            pending.total = max(pending.total, arrival.total)
            pending.synced |= arrival.synced
            pending.served |= arrival.served is not None
            if pending.consensus is not None:
                arrival.add_to(pending.consensus)
            self._strike(each, arrival.rank)

    def halt_if_reached(self) -> None:
        if self.reached:
            raise Halt("finished", "")

    def forget(self, rank: int) -> None:
        """Wait no longer for a worker that is lost."""
        for number in sorted(self._pending):
            if number in self._pending:
                self._strike(number, rank)

    def rewind(self, number: int) -> None:
        self.done = number
        self._pending.clear()

    def finish(self, step: int, seconds: float, sent: float, weights: Weights | None) -> None:
        """Add the run's last point, once its accounts are closed."""
        job = self._job
        if job.communicates and not (self.reached and len(self.points) - 1 in self._unsynced):
            # points from before the first sync show progress that was not paid for
            self.points = [p for place, p in enumerate(self.points) if place not in self._unsynced]
        last, tokens = self.points[-1], job.budget.tokens(step, job.accounts.total)
        if self.reached:
            self.points[-1] = last._replace(tokens=tokens)
            return
        if len(self.points) > 1 and (last.step, last.tokens) == (step, tokens):
            self.points.pop()
        self._reading = lambda: (seconds, sent)
        self._add(step, job.accounts.total, weights)

    def _add(self, step: int, worker_steps: int, weights: Weights | None) -> Point:
        loss = math.nan
        if self.replayed is None and self._learner and weights:
            loss = self._learner.evaluate(weights)
        elif self.replayed and len(self.points) < len(self.replayed):
            loss = self.replayed[len(self.points)]
        seconds, sent = self._reading()
        tokens = self._job.budget.tokens(step, worker_steps) if worker_steps else 0
        self.points.append(Point(step, seconds, tokens, sent, loss))
        if self.replayed is None:
            self._report(self.points[-1])
        return self.points[-1]

    def _strike(self, number: int, rank: int) -> None:
        job, pending = self._job, self._pending[number]
        pending.missing.discard(rank)
        if pending.missing:
            return
        self.done = number
        self._pending = {later: each for later, each in self._pending.items() if later > number}
        weights = pending.consensus.weights() if pending.consensus else None
        total = pending.total if job.own_pace else self._total(pending.standings)
        point = self._add(pending.step, total, weights)
        if not pending.synced:
            self._unsynced.add(len(self.points) - 1)
        alone = len(job.replica(rank)) == job.size
        goal, last_step = job.setup.stop_at_loss, job.setup.stop_at_step or math.inf
        there = (goal is not None and point.loss <= goal) or point.step >= last_step
        if there and (pending.synced or alone):
            # A server has only what has reached it, which the accounts know.
            self.reached = weights, {} if pending.served and job.own_pace else pending.standings
            self._pending.clear()

    def _total(self, standings: dict[int, Effort]) -> int:
        """The steps behind an evaluation, without those that quick workers have taken since."""
        accounts = self._job.accounts
        return sum(
            weight * (standings.get(rank) or accounts.standing(rank)).steps
            for rank, weight in enumerate(accounts.weights)
            if weight
        )
