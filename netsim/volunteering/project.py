"""A server and its volunteers on the simulated clock."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from netsim.faults import Fault
from netsim.network import Cluster
from netsim.network.engine import Network
from netsim.runtime.simulated.clock import Clock
from netsim.runtime.simulated.injection import Injector
from netsim.volunteering.server import Copy, Server

SERVER = 0  # its rank, and its node


@dataclass(frozen=True)
class Jobs:
    """What there is to do. Sizes are in bytes and times in seconds."""

    units: int
    seconds: Sequence[float]  # that one takes on each rank
    download: float
    upload: float
    redundancy: int
    deadline: float | None
    prefetch: int


@dataclass
class Volunteer:
    """One GPU, and what it has done in all its lives."""

    up: bool = True
    held: dict[Copy, tuple[float, float]] = field(default_factory=dict)  # with when it computes
    unnoticed: list[Copy] = field(default_factory=list)  # lost, and the server doesn't know yet
    requests: list[Any] = field(default_factory=list)
    busy_until: float = 0.0
    compute: float = 0.0
    accepted: int = 0
    late: int = 0
    lost: int = 0


class Project:
    """A volunteer asks for a unit, downloads it, computes, and uploads, which asks for the next."""

    def __init__(self, jobs: Jobs, cluster: Cluster, faults: Sequence[Fault], seed: int) -> None:
        self.jobs, self.cluster, self.env = jobs, cluster, Clock()
        self.network = Network(self.env, cluster, seed=seed)
        self.server = Server(jobs.units, jobs.redundancy)
        self.volunteers = [Volunteer() for _ in range(cluster.workers)]
        self.seconds = 0.0  # when anything last got done
        self._idle: list[int] = []  # ranks whose request found nothing to do
        self._server_down: object = None
        injector = Injector(self.env, self.network, cluster, self)
        for fault in sorted(faults, key=lambda fault: fault.at):
            injector.schedule(fault)

    def run(self) -> None:
        """Until every unit is done, or nothing more can happen."""
        self._after(0.0, self._begin)  # after the faults of time zero
        while len(self.server.done) < self.jobs.units and self.env.peek() < math.inf:
            self.env.step()
        for volunteer in self.volunteers:
            self._drop_work(volunteer, self.seconds)

    # What the Injector calls.

    def kill(self, rank: int, for_good: bool) -> None:
        volunteer = self.volunteers[rank]
        if not volunteer.up:
            return
        volunteer.up = False
        volunteer.lost += len(volunteer.held)
        volunteer.unnoticed += volunteer.held
        self.seconds = self.env.now if volunteer.held else self.seconds
        for transfer in [*volunteer.requests, *(copy.transfer for copy in volunteer.held)]:
            transfer.cancel()
        self._drop_work(volunteer, self.env.now)
        self._idle = [each for each in self._idle if each != rank]
        if rank == SERVER:  # its books are on its disk, and the volunteers wait
            self._server_down = self.network.cut([SERVER])

    def notice(self, rank: int) -> None:
        lost, self.volunteers[rank].unnoticed = self.volunteers[rank].unnoticed, []
        for copy in lost:
            self.server.lose(copy)
        if lost:
            self._offer()

    def revive(self, rank: int) -> None:
        if rank == SERVER:
            self.network.mend(self._server_down)
        self.volunteers[rank].up = True
        self._ask(rank)

    # A copy's life.

    def _begin(self) -> None:
        for rank, volunteer in enumerate(self.volunteers):
            if volunteer.up:
                self._ask(rank)

    def _ask(self, rank: int) -> None:
        """One request for each unit that it may hold. They go in turn with everyone else's."""

        def arrived(more: int) -> None:
            self._assign(rank)
            if more:
                send(more - 1)

        def send(more: int) -> None:
            request = self.network.send(rank, SERVER, 0, partial(arrived, more))
            self.volunteers[rank].requests = [request]

        send(self.jobs.prefetch)

    def _assign(self, rank: int) -> None:
        copy = self.server.hand_out(rank, self.cluster.node_of[rank], self.env.now)
        if copy is None:
            self._idle.append(rank)
            return
        self.volunteers[rank].held[copy] = (0.0, 0.0)
        downloaded = partial(self._compute, copy)
        copy.transfer = self.network.send(SERVER, rank, self.jobs.download, downloaded)
        if self.jobs.deadline is not None:
            self._after(self.jobs.deadline, partial(self._expire, copy))

    def _compute(self, copy: Copy) -> None:
        volunteer = self.volunteers[copy.rank]
        start = max(self.env.now, volunteer.busy_until)
        volunteer.busy_until = start + self.jobs.seconds[copy.rank]
        volunteer.held[copy] = (start, volunteer.busy_until)
        self._after(volunteer.busy_until - self.env.now, partial(self._upload, copy))

    def _upload(self, copy: Copy) -> None:
        if copy in self.volunteers[copy.rank].held:
            self.seconds, returned = self.env.now, partial(self._returned, copy)
            copy.transfer = self.network.send(copy.rank, SERVER, self.jobs.upload, returned)

    def _returned(self, copy: Copy) -> None:
        volunteer, self.seconds = self.volunteers[copy.rank], self.env.now
        del volunteer.held[copy]
        volunteer.compute += self.jobs.seconds[copy.rank]
        volunteer.accepted += self.server.accept(copy, self.env.now)
        self._assign(copy.rank)

    def _expire(self, copy: Copy) -> None:
        volunteer = self.volunteers[copy.rank]
        volunteer.late += copy in volunteer.held
        if copy in volunteer.held or copy in volunteer.unnoticed:
            self.server.replace(copy)
            self._offer()

    def _offer(self) -> None:
        idle, self._idle = self._idle, []
        for rank in idle:
            self._assign(rank)

    def _drop_work(self, volunteer: Volunteer, now: float) -> None:
        for start, end in volunteer.held.values():
            volunteer.compute += max(0.0, min(end, now) - start)
        volunteer.held, volunteer.busy_until = {}, now

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self.env.timeout(seconds).callbacks.append(lambda _: action())
