"""One GPU's way through the budget: claiming steps, counting them, and ending a round."""

from collections.abc import Sequence
from typing import Any

import torch

from netsim.runtime.accounts import Effort
from netsim.runtime.backend import Backend
from netsim.runtime.handles import Handle
from netsim.runtime.job import Job
from netsim.runtime.memo import by_identity
from netsim.runtime.state import WorkerState
from netsim.training.pace import Pace

MOST_IDLE_ROUNDS = 5_000
SECOND_LOOK = (
    "The algorithm read worker.training in the middle of a round's communication, so a loss may be "
    "dated before the sync that it needed. Read it once a round, after the sync."
)


class Rounds:
    """A round ends where the algorithm reads `worker.training`."""

    def __init__(self, job: Job, state: WorkerState, backend: Backend) -> None:
        self._job = job
        self._state = state
        self._backend = backend
        self._ever_communicated = False
        self._sent = False  # these four are of the current round
        self._asked = False
        self._received = False
        self._merged = False
        self._evaluated_at: int | None = None  # its steps, if the latest round ended in one
        self._offered = Effort(state.rank)
        self._total_seen = 0
        self._admissions = 0
        self._since_admission = 0  # rounds

    def sends(self) -> None:
        self._sent = self._ever_communicated = self._job.communicates = True

    def expects(self, handle: Handle[Any]) -> None:
        """Note a communication that makes the round a synced one when it ends."""
        self._asked = self._ever_communicated = self._job.communicates = True
        handle.then(self._receive)

    def joins(self, collective: Handle[Any], alone: bool) -> None:
        """The same for a collective, which passes on the work so far unless it is `alone` in it."""
        state = self._state
        self._asked = self._ever_communicated = self._job.communicates = True
        if alone and self._backend.headcount() != len(self._job.replica(state.rank)):
            collective.then(self._receive)
        elif self._job.accounts.taken[state.rank] - state.underway != self._offered.steps:
            self.offer()
            collective.then(self._merge)
        elif not self._merged:  # most of a step's collectives pass on nothing new
            collective.then(self._merge)

    def offer(self) -> None:
        """All its work so far is in the round's collectives."""
        self._offered = self._job.accounts.receipt(self._state.rank, self._state.underway)

    def end(self) -> bool:
        """Keep the round's work if it has reached the others. Says whether it was synced."""
        job, state = self._job, self._state
        self._check_progress()
        if self._trained_alone():
            self.offer()
            self._received = self._merged = True
        synced = self._received or (self._sent and not self._asked)
        job.ledger.rounds[state.rank] += 1
        self._since_admission = self._since_admission + 1 if state.round == self._admissions else 1
        self._admissions = state.round
        if self._merged:
            job.accounts.keep(self._offered)
        if synced and self._evaluated_at == state.steps:
            job.note(SECOND_LOOK)
        self._evaluated_at = None
        self._sent = self._asked = self._received = self._merged = False
        self._backend.round_ended(synced)
        return synced

    def remains(self) -> bool:
        backend = self._backend
        return self._job.budget.remains(self._state.steps, backend.weight(), backend.now())

    def evaluate_if_due(self, synced: bool) -> None:
        """The evaluation rule: a model is scored only where it has paid for its sync."""
        job, state, backend = self._job, self._state, self._backend
        if not job.begun or not (job.own_pace or synced or not self._ever_communicated):
            return
        job.on_round(state, synced)
        number = job.budget.evaluations_due(job.step_of(state), backend.now())
        if not job.own_pace and number > state.evaluation:
            state.evaluation = number
            self._evaluated_at = state.steps if synced else None
            backend.evaluate(number, synced)
        elif job.own_pace and number > job.evaluation and self._last_of_replica():
            job.evaluation = number
            backend.evaluate(number, True)

    def claim(self, wanted: int, progress: tuple[float, float] | None) -> Sequence[float]:
        """The shares of the budget at which up to `wanted` steps of this GPU's replica stand."""
        job, state, backend = self._job, self._state, self._backend
        budget, gpus = job.budget, len(job.replica(state.rank))
        if progress is not None:
            if not job.own_pace:
                raise ValueError("progress is for an algorithm with own_pace=True; leave it out")
            budget.book(wanted * gpus)
            return [progress[0] + (progress[1] - progress[0]) * i / wanted for i in range(wanted)]
        members, now, step_time = backend.weight(), backend.now(), state.pace.step
        if job.own_pace:
            return budget.claim_at_own_pace(wanted, gpus, members, now, step_time)
        if budget.steps is None and budget.horizon < state.steps + wanted:
            paces = _step_times(job.paces, backend.members()) or [step_time]
            step_time = paces[job.needed(len(paces)) - 1]  # all who are awaited must end in time
        return budget.claim_in_lockstep(state.steps, wanted, members, self._round(), now, step_time)

    def took(self, steps: int, loss: torch.Tensor | None = None) -> None:
        """Count steps that are done, with the training loss if the learner did not note it."""
        job, state = self._job, self._state
        if loss is not None:
            job.curves.trained([job.step_of(state) + 1], [loss.detach()], [job.weights[state.rank]])
        job.stretches += 1
        state.steps += steps
        state.claimed = max(0, state.claimed - steps)
        job.accounts.took(state.rank, steps)
        if job.setup.task is None or state.replica.part is not None:
            job.advance(steps * job.twins.count[state.rank])  # else torch has reported each

    def _round(self) -> tuple[int, int]:
        """A name for the current round, which is the same for a newcomer and the old members."""
        admissions = self._state.round
        return admissions, self._since_admission if admissions == self._admissions else 0

    def _trained_alone(self) -> bool:
        """Whether the round admitted nobody else, so that there was nobody to sync with."""
        job, state = self._job, self._state
        if self._asked or state.round == self._admissions or state.in_pass:
            return False
        return len(self._backend.members()) == len(job.replica(state.rank))

    def _receive(self) -> None:
        self._received = True

    def _merge(self) -> None:
        self._received = self._merged = True
        if self._state.claimed:  # it trains on meanwhile, so its round ends later than its sync
            self._job.accounts.keep(self._offered)

    def _last_of_replica(self) -> bool:
        """Of its GPUs in this process. When that one has ended a round, they all have."""
        job, rank = self._job, self._state.rank
        return rank == [each for each in job.speakers(job.replica(rank)) if each in job.states][-1]

    def _check_progress(self) -> None:
        """Refuse a loop that goes round and round while nobody trains."""
        state, total = self._state, self._job.accounts.total
        state.idle_rounds = state.idle_rounds + 1 if total == self._total_seen else 0
        self._total_seen = total
        if state.idle_rounds > MOST_IDLE_ROUNDS:
            raise ValueError("the loop never trains; is an `await` missing before worker.train()?")


@by_identity
def _step_times(paces: Sequence[Pace], ranks: Sequence[int]) -> list[float]:
    return sorted(paces[rank].step for rank in ranks)
