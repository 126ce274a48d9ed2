"""The parts of a simulation that all of its GPUs share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from netsim.network.skipping import SkippingNetwork
from netsim.runtime.evaluation import Arrival, Evaluations, Point
from netsim.runtime.job import Job
from netsim.runtime.simulated.admission import Admission
from netsim.runtime.simulated.backlog import Backlog
from netsim.runtime.simulated.checkpoints import Checkpoints
from netsim.runtime.simulated.clock import Clock
from netsim.runtime.simulated.exchange import Exchange
from netsim.runtime.simulated.membership import Membership
from netsim.runtime.simulated.post import Post
from netsim.runtime.simulated.quorum import Quorum
from netsim.runtime.state import WorkerState


class Machine:
    """The clock, the network, and who is there.

    Attributes:
        failure: The error that ends the run.
        synced: In a run with faults, a copy of each part of the model after its latest sync.
    """

    def __init__(self, job: Job, report: Callable[[Point], None]) -> None:
        self.job = job
        self.env = Clock()
        cluster = job.setup.cluster
        if job.setup.schedule != cluster.schedule:
            cluster = cluster.replace(schedule=job.setup.schedule)
        self.network = SkippingNetwork(self.env, cluster, seed=job.setup.seed, replica=job.replica)
        self.evaluations = Evaluations(job, self.reading, report)
        self.backlog = Backlog(job)
        self.exchange = Exchange(self.env, self.network, job)
        self.post = Post(self.env, self.network, job)
        self.checkpoints = Checkpoints(job)
        self.members = Membership((), job.weights)
        self.admission = Admission(job, self.env, self.network, self.members)
        self.quorum = Quorum(job, self.env, self.exchange, lambda each: self.members.ranks(each))
        self.failure: Exception | None = None
        self.synced: dict[object, Arrival] = {}
        self.rounds_ended = 0  # by all the workers together
        self._reading: tuple[float, float] | None = None

    def reading(self) -> tuple[float, float]:
        """The seconds and the bytes sent so far."""
        return self._reading or (self.env.elapsed, self.network.bytes_sent)

    @contextmanager
    def reads(self, seconds: float, bytes_sent: float) -> Iterator[None]:
        """For an evaluation in a stretch that is skipped."""
        self._reading = seconds, bytes_sent
        try:
            yield
        finally:
            self._reading = None

    def evaluated(self) -> Iterator[int]:
        """The GPUs that an evaluation in lockstep waits for."""
        job, members = self.job, self.members.since
        return (
            r for r, s in job.states.items() if s.alive and r in members and r not in job.followers
        )

    def later(self, action: Callable[[], object], delay: float = 0) -> None:
        """With no delay: at this same instant, once the running coroutine has stepped aside."""

        def act(_: object) -> None:
            action()

        self.env.timeout(delay).callbacks.append(act)

    def holders(self) -> list[WorkerState]:
        """The live workers that have the model, or their part of it."""
        job, waiting = self.job, self.admission.applications
        ranks = job.speakers(job.states)
        states = (job.states[rank] for rank in ranks if job.replica(rank)[0] not in waiting)
        return [s for s in states if s.alive and (s.finished or s.rank in self.members.since)]

    def remember(self, state: WorkerState) -> None:
        """Keep a synced worker's weights, in case that all who hold them are lost."""
        part = state.replica.part and state.replica.part.number
        known = self.synced.get(part)
        if not self.job.served and (known is None or known.step < state.steps):
            arrival = self.synced[part] = Arrival.of(self.job, state, synced=True)
            arrival.step = state.steps
            if self.job.setup.task is not None:
                arrival.own = arrival.own.copy()
