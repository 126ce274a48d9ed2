"""How a replica that has come back gets the state, and a place in a round."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import simpy
import torch

from netsim.network.engine import Network, Transfer
from netsim.runtime.collectives import Group
from netsim.runtime.handles import Handle
from netsim.runtime.job import Job, Ranks
from netsim.runtime.simulated.membership import Membership
from netsim.runtime.snapshot import Snapshot
from netsim.runtime.state import WorkerState

ROSTERS_PRUNED_EVERY = 64  # rounds


@dataclass(eq=False)
class Application:
    """A newcomer's wait. Each of its GPUs downloads from the one that holds the same weights."""

    ranks: Ranks
    group: Group  # whose state suits it
    handles: dict[int, Handle[Snapshot]] = field(default_factory=dict)
    donor: Ranks | None = None
    transfers: list[Transfer] = field(default_factory=list)
    arrived: dict[int, Snapshot] = field(default_factory=dict)
    silent: bool = False  # it has crashed, and nobody knows yet


class Admission:
    """Replicas are named by their first GPU.

    Attributes:
        used: Whether the algorithm admits newcomers at all.
        admitted: Is told of each that has all its state.
    """

    def __init__(
        self, job: Job, env: simpy.Environment, network: Network, members: Membership
    ) -> None:
        self.job = job
        self.env = env
        self.network = network
        self.members = members
        self.used = False
        self.admitted: Callable[[int], None] = lambda replica: None
        self.applications: dict[int, Application] = {}
        self._owed: dict[int, list[Application]] = defaultdict(list)
        self._turn = 0

    def restart(self, members: Membership) -> None:
        for application in self.applications.values():
            self._stall(application)
        self.members = members
        self.applications.clear()
        self._owed.clear()
        self._turn = 0

    async def admit(
        self, worker: WorkerState, state: Sequence[torch.Tensor], optimizer: bool, group: Group
    ) -> Ranks:
        """`Backend.admit`."""
        self.used = True
        ranks = self.job.replica(worker.rank)
        if worker.rank not in self.members.since:
            application = self.applications.setdefault(ranks[0], Application(ranks, group))
            handle = application.handles[worker.rank] = Handle("a member to admit it")
            (await handle).restore(self.job.learner, worker.replica, state)
            return self.members.roster(worker.round)
        worker.round += 1
        if worker.round > self.members.frontier:
            self._open_round(worker)
        for application in self._owed.get(ranks[0], ()):
            if self.members.since[application.ranks[0]] == worker.round and not application.silent:
                self._upload(worker, application, state, optimizer)
        return self.members.roster(worker.round)

    def silence(self, replica: int) -> None:
        """It has crashed: downloads to it or from it stall."""
        for application in self._owed.get(replica, ()):
            self._stall(application)
        if (own := self.applications.get(replica)) is not None:
            own.silent = True
            self._stall(own)
            if own.donor is None:
                del self.applications[replica]

    def drop(self, replica: int) -> list[Application]:
        """It is no member any more. Gives the applications that it leaves without a donor."""
        own = self.applications.pop(replica, None)
        if own is not None:
            self._stall(own)
            self._close(own)
        return list(self._owed.get(replica, ()))

    def reapply(self, application: Application) -> None:
        self.applications[application.ranks[0]] = application

    def _open_round(self, first: WorkerState) -> None:
        """Enrol those who wait, each with a donor."""
        job, members = self.job, self.members
        members.frontier = first.round
        donors: dict[Group, list[int]] = {}
        for each in self.applications.values():
            if each.donor is not None or len(each.handles) < len(job.speakers(each.ranks)):
                continue
            if each.group not in donors:
                present = {job.replica(gpu)[0] for gpu in each.group.gpus if gpu in members.since}
                donors[each.group] = sorted(present - self.applications.keys())
            if donors[each.group]:
                self._turn += 1  # spread the downloads over the members' uplinks
                self._enrol(each, donors[each.group][self._turn % len(donors[each.group])], first)
        if first.round % ROSTERS_PRUNED_EVERY == 0:
            rounds = (job.states[rank].round for rank in job.speakers(members.since))
            members.forget_rosters(min(rounds))

    def _enrol(self, application: Application, donor: int, first: WorkerState) -> None:
        job = self.job
        application.donor = job.replica(donor)
        job.twins.require_single(application.donor)
        self._owed[donor].append(application)
        self.members.add(application.ranks, first.round)
        for rank in application.ranks:
            job.states[rank].round = first.round
            job.states[rank].steps = first.steps
        if not job.own_pace:  # it takes the steps that are booked already, too
            ahead = max(0, job.budget.horizon - first.steps)
            job.budget.book(job.weight(application.ranks) * ahead)

    def _upload(
        self,
        donor: WorkerState,
        application: Application,
        state: Sequence[torch.Tensor],
        optimizer: bool,
    ) -> None:
        job = self.job
        to = application.ranks[job.replica(donor.rank).index(donor.rank)]
        snapshot = Snapshot.of(job.learner, donor.replica, state, optimizer)
        receipt = job.accounts.receipt(donor.rank)
        started = self.env.now

        def arrived() -> None:
            job.ledger.span(to, "transfer", started, self.env.now, "download")
            job.accounts.keep(receipt)
            application.handles[to].started = started
            application.arrived[to] = snapshot
            if len(application.arrived) == len(application.handles):
                self._complete(application)

        application.transfers.append(self.network.send(donor.rank, to, snapshot.size, arrived))
        job.states[to].steps = donor.steps
        job.states[to].evaluation = donor.evaluation

    def _complete(self, application: Application) -> None:
        arrived = application.arrived
        del self.applications[application.ranks[0]]
        application.transfers = []
        self._close(application)
        self.admitted(application.ranks[0])
        for rank, handle in application.handles.items():
            handle.settle(arrived[rank])

    def _stall(self, application: Application) -> None:
        for transfer in application.transfers:
            transfer.cancel()
        application.transfers = []
        application.arrived = {}

    def _close(self, application: Application) -> None:
        if application.donor is not None:
            self._owed[application.donor[0]].remove(application)
        application.donor = None
