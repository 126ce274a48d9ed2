"""What becomes of a run when workers are lost, return or finish.

An algorithm that calls `admit`, or goes at its own pace, carries on among the survivors. Any
other stops once the loss is noticed, and restarts from its checkpoint when all are back. A nested
replica comes and goes whole; any other GPU is a replica of its own. Each is named by its first GPU.
"""

import math
from collections.abc import Iterable

from netsim.runtime.accounts import Effort
from netsim.runtime.errors import Halt, PeerLost
from netsim.runtime.evaluation import Arrival
from netsim.runtime.job import Ranks
from netsim.runtime.outcome import last_stand
from netsim.runtime.simulated.backend import SimulatedBackend
from netsim.runtime.simulated.machine import Machine
from netsim.runtime.simulated.membership import Membership
from netsim.runtime.state import WorkerState
from netsim.runtime.worker import start_algorithm
from netsim.training.consensus import Consensus, Piece
from netsim.training.learner import TorchLearner


class Recovery:
    """The lives of a run's GPUs.

    Attributes:
        down: The GPUs whose nodes are down.
        gone: Those of them that will not return.
        awaited: While the job is stopped, the GPUs without which it can't restart.
        survivors: The workers that held the model when it stopped.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.job = machine.job
        self.backends: dict[int, SimulatedBackend] = {}
        self.down: set[int] = set()
        self.gone: set[int] = set()
        self.awaited: set[int] | None = None
        self.survivors: list[Arrival] = []
        self._unnoticed: dict[int, int] = {}  # with the GPUs' steps that go back into the budget
        self._running: set[int] = set()  # the GPUs whose algorithm is a member's, and has not ended
        self._finished: set[int] = set()
        machine.admission.admitted = self._enlist

    @property
    def carries_on(self) -> bool:
        return self.machine.admission.used or self.job.own_pace

    @property
    def over(self) -> bool:
        if self._running or not self._finished:
            return False
        if any(self.job.replica(rank)[0] in self._unnoticed for rank in self.job.served):
            return False
        return self.carries_on or len(self._finished) == len(self.job.speakers(self.job.states))

    def launch(self, step: int = 0, new_data: bool = False) -> None:
        """Start the algorithm on every replica that is up. With `new_data`, no batch repeats."""
        job, machine = self.job, self.machine
        ranks = [rank for rank in range(job.size) if self._is_up(rank)]
        machine.members = Membership(ranks, job.weights)
        machine.admission.restart(machine.members)
        machine.quorum.clear()
        self._running = set()
        self._finished = set()
        if job.symmetry is not None and not job.begun:  # the first says which others are its twins
            self._begin([ranks.pop(0)], step, new_data)
        if machine.failure is None:
            self._begin(job.twins.leaders(ranks), step, new_data)

    def _begin(self, ranks: list[int], step: int, new_data: bool) -> None:
        job, machine = self.job, self.machine
        self._running.update(ranks)
        for rank in ranks:
            state = self._enter(rank, new_data)
            state.steps = step
            state.evaluation = machine.evaluations.done
        for rank in ranks:
            start_algorithm(job, job.states[rank], self.backends[rank])

    def kill(self, rank: int, for_good: bool) -> None:
        """A GPU stops without a word, and with it the rest of its replica."""
        job, machine, ranks = self.job, self.machine, self.job.replica(rank)
        self.down.add(rank)
        if for_good:
            self.gone.add(rank)
        if rank not in job.states or not job.states[rank].alive or self._has_left(ranks):
            return
        states = [job.states[speaker] for speaker in job.speakers(ranks)]
        booked = max(state.steps + state.claimed for state in states) if job.own_pace else 0
        refund = 0
        for each in ranks:
            interrupted = self.stop(each)
            if self.carries_on:
                lost = job.accounts.lose(each) - interrupted
                refund += job.accounts.weights[each] * (lost + booked - job.states[each].steps)
            machine.exchange.silence(each)
            machine.post.silence(each)
            machine.checkpoints.forget(each)
        self._unnoticed[ranks[0]] = refund
        self._running.difference_update(ranks)
        self._finished.difference_update(ranks)
        machine.admission.silence(ranks[0])
        self._await_no_longer(ranks)

    def notice(self, rank: int) -> None:
        """The others learn of a loss."""
        job, ranks = self.job, self.job.replica(rank)
        if ranks[0] not in self._unnoticed:
            return
        refund = self._unnoticed.pop(ranks[0])
        if not self.carries_on:
            self._stop_job(range(job.size))
        elif ranks[0] in job.served:
            self._stop_job(ranks)
        else:
            self._expel(ranks, refund)
            if not self.machine.members.since and not self._finished:
                self._stop_job(())

    def revive(self, rank: int) -> None:
        """A node is back, with nothing but the initial weights."""
        job, ranks = self.job, self.job.replica(rank)
        self.notice(rank)
        self.down.remove(rank)
        if self.awaited is not None:
            self._restart_if_ready()
        elif rank in job.states and self._is_up(rank) and not job.states[rank].alive:
            for each in ranks:
                self._enter(each, new_data=True).returned = True
            if not self.machine.admission.used:
                self.machine.members.add(ranks)
                self._enlist(ranks[0])
            for each in ranks:
                start_algorithm(job, job.states[each], self.backends[each])

    def stop(self, rank: int, now: float | None = None) -> int:
        """End a life. The steps that it was in the middle of count as taken; gives their number."""
        steps = self.backends[rank].stop(self.machine.env.now if now is None else now)
        self.job.accounts.took(rank, steps)
        return steps

    def standing(self) -> list[Arrival]:
        """The workers whose weights make the model if the run ends now.

        One that is in the middle of its local steps has no definite weights, and is left out.
        """
        if self.awaited is not None:
            return self.survivors
        states = [s for s in self.machine.holders() if s.finished or not self._in_steps(s.rank)]
        return [last_stand(self.job, state) for state in states]

    def _in_steps(self, rank: int) -> bool:
        works = (busy.work for busy in self.backends[rank].running)
        return any(work is not None and work.passes and work.updates for work in works)

    def _enter(self, rank: int, new_data: bool) -> WorkerState:
        weights = self.job.weights
        lives = (self.job.states[each] for each in self.job.replica(rank) if new_data)
        places = (life.replica.drawn * weights[rank] // weights[life.rank] for life in lives)
        drawn = max(places, default=0)
        state = self.job.enter(rank)
        state.replica.drawn = drawn
        self.backends[rank] = SimulatedBackend(self.machine, state, self._returned)
        return state

    def _enlist(self, replica: int) -> None:
        self._running.update(self.job.speakers(self.job.replica(replica)))

    def _is_up(self, rank: int) -> bool:
        return self.down.isdisjoint(self.job.replica(rank))

    def _has_left(self, ranks: Ranks) -> bool:
        states = (self.job.states[rank] for rank in ranks)
        return all(state.finished and not state.routines.lingering for state in states)

    def _returned(self, state: WorkerState, lost: PeerLost | None) -> None:
        job, machine, ranks = self.job, self.machine, self.job.replica(state.rank)
        if lost is not None and (peer := job.gpus_of_worker(lost.rank))[0] not in self._finished:
            machine.later(lambda: self._stop_job(peer) if state.alive else None)
            return
        state.finished = True
        self._running.discard(state.rank)
        if state.rank not in job.followers:
            self._finished.add(state.rank)
        if job.own_pace and self._has_left(ranks):
            machine.later(lambda: self._leave(ranks) if state.alive else None)

    def _await_no_longer(self, ranks: Ranks) -> None:
        for rank in ranks:
            self.machine.evaluations.forget(rank)
        self.machine.evaluations.halt_if_reached()

    def _expel(self, ranks: Ranks, refund: int) -> None:
        """The budget gets back the `refund`, and in lockstep all steps up to its horizon."""
        job, machine = self.job, self.machine
        if ranks[0] in machine.members.since:
            job.budget.book(-refund - job.weight(ranks) * job.budget.horizon)
        self._strike(ranks)
        for rank in ranks:
            machine.exchange.drop(rank)
        for rank in ranks:
            machine.post.drop(rank)

    def _leave(self, ranks: Ranks) -> None:
        self._strike(ranks)
        for rank in self.job.speakers(ranks):
            self.machine.exchange.drop(rank)
            self.machine.post.after_delivery(rank)
            self.machine.post.leave(rank)

    def _strike(self, ranks: Ranks) -> None:
        """Take a replica off the members. The newcomers that lose their donor apply again."""
        machine = self.machine
        machine.members.remove(ranks)
        for application in machine.admission.drop(ranks[0]):
            if not application.silent:
                steps = 0 if self.job.own_pace else self.job.states[application.ranks[0]].steps
                self._await_no_longer(application.ranks)
                self._expel(application.ranks, -self.job.weight(application.ranks) * steps)
                machine.admission.reapply(application)

    def _stop_job(self, awaited: Iterable[int]) -> None:
        """End every worker, to restart once the awaited ones are up."""
        job, machine = self.job, self.machine
        self.survivors = self.standing()
        for rank in self.backends:
            self.stop(rank)
        machine.admission.restart(machine.members)
        machine.exchange.clear()
        machine.post.clear()
        self._unnoticed.clear()
        self._running = set()
        self._finished = set()
        self.awaited = {*awaited, *(gpu for rank in job.served for gpu in job.replica(rank))}
        self._restart_if_ready()

    def _run_out_of_time(self) -> None:
        """A job that is stopped has no time left to restart, and keeps the model as it stood."""
        if self.awaited is not None:
            self.job.note("The time ran out while a fault had stalled the run.")
            raise Halt("finished", "")

    def _restart_if_ready(self) -> None:
        job, machine = self.job, self.machine
        assert self.awaited is not None
        if len(self.gone) == job.size:
            raise Halt("stopped", "every node is gone for good")
        for rank in sorted(self.awaited & self.gone):
            serves = job.replica(rank)[0] in job.served
            role = "the server" if serves else f"which {job.setup.algorithm.name} needs"
            raise Halt(
                "stopped", f"node {job.setup.cluster.node_of[rank]}, {role}, is gone for good"
            )
        if all(not self.gone.isdisjoint(job.replica(rank)) for rank in range(job.size)):
            raise Halt("stopped", "every replica has a node that is gone for good")
        left = math.inf if job.setup.seconds is None else job.setup.seconds - machine.env.elapsed
        if left <= 0:
            self._run_out_of_time()
        if self.awaited & self.down or not any(map(self._is_up, range(job.size))):
            if left < math.inf:
                machine.later(self._run_out_of_time, left)
            return
        self.awaited = None
        self.survivors = []
        self._restart()

    def _restart(self) -> None:
        job, machine, checkpoint = self.job, self.machine, self.machine.checkpoints.latest
        served = job.own_pace and bool(job.served)  # a server keeps its model on its disk
        if served:
            job.accounts.close()
            if isinstance(job.learner, TorchLearner):
                consensus = Consensus(job.learner)
                for each in job.served.values():
                    consensus.fill(Piece.of(each), Piece.of(each))
                job.learner.initial = consensus.weights()
        else:
            nothing = {rank: Effort(rank) for rank in range(job.size)}
            job.accounts.close(nothing | checkpoint.efforts)
            machine.checkpoints.restart(filter(self._is_up, range(job.size)))
            machine.synced = dict(checkpoint.parts)
        job.budget.rewind(checkpoint.step, job.accounts.total)
        if not served:
            job.evaluation = job.budget.evaluations_due(checkpoint.step, machine.env.elapsed)
        machine.evaluations.rewind(job.evaluation)
        job.served.clear()
        self.launch(checkpoint.step, new_data=served)
