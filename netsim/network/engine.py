"""The network at run time: messages and collectives that share links, on a SimPy clock."""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import simpy
from numpy.typing import ArrayLike

from netsim.network.agenda import Agenda
from netsim.network.changes import ChangingRates
from netsim.network.cluster import Cluster
from netsim.network.collectives import SCHEDULES
from netsim.network.counters import ByteCounters
from netsim.network.crowds import Crowds
from netsim.network.cuts import Cuts
from netsim.network.mirrors import Mirrors
from netsim.network.planner import Planner, Replica
from netsim.network.plans import Load, TransferPlan
from netsim.network.routes import Floats, Ints
from netsim.network.sharing import Sharing
from netsim.network.transfers import Transfer, TransferQueue, TransferQueues

__all__ = ["SCHEDULES", "Network", "Transfer"]

_MOST_OUTAGES = 100_000  # in a row, after which a route's links count as never up together


class Network:
    """Times the traffic of one run. It schedules nothing while idle or stalled for good.

    `replica` gives the ranks that a rank reaches without the cluster's hub, wherever they are.

    Raises:
        ValueError: Two nodes have no route between them.
    """

    def __init__(
        self, env: simpy.Environment, cluster: Cluster, seed: int = 0, replica: Replica = None
    ) -> None:
        self.env = env
        self.cluster = cluster
        self._seed = seed
        self._planner = Planner(cluster, replica)
        self._wiring = self._planner.wiring
        self._counters = ByteCounters(self._wiring)
        self._skipped = 0.0  # seconds that the clock has left out
        self.rates = ChangingRates(self._wiring)
        self._sharing = Sharing(self.rates.capacity)
        self._agenda = Agenda(env, self._share)
        self._crowds = Crowds(self._sharing, self._agenda, self._flowed)
        self._mirrors = Mirrors(cluster, self._wiring)
        self._queues = TransferQueues()
        self._draws: dict[Hashable, int] = {}
        self._moving: dict[Transfer, None] = {}
        self._stalled: dict[Transfer, Callable[[Transfer], None]] = {}  # with how each goes on
        self._cuts = Cuts(len(cluster.nodes))

    def send(
        self,
        source: int,
        target: int,
        nbytes: float,
        done: Callable[[], object],
        gone: Callable[[], object] | None = None,
        shifts: Ints | None = None,
    ) -> Transfer:
        """Send from one rank to another, after their earlier messages.

        Calls `gone` when the last byte has left, and `done` on arrival. For `shifts`, see
        `collective`.
        """
        legs = self._planner.legs(source, target, nbytes)
        if shifts is not None:
            legs = tuple(self._mirrors.plan(leg, (source, target), shifts) for leg in legs)
        transfer = self._enqueue((source, target), done, *legs)
        transfer.gone = gone
        return transfer

    def send_between_nodes(
        self, source: int, target: int, nbytes: float, done: Callable[[], object]
    ) -> Transfer:
        """Like `send`, but over all of the nodes' NICs, and to a receiver that starts only now."""
        legs = self._planner.legs(source, target, nbytes, bulk=True)
        return self._enqueue((source, target), done, *legs)

    def collective(
        self,
        kind: str,
        ranks: Sequence[int],
        nbytes: ArrayLike,
        done: Callable[[], object],
        *,
        root: int | None = None,
        schedule: str | None = None,
        channel: tuple[int, ...] = (),
        shifts: Ints | None = None,
    ) -> Transfer:
        """Run a collective, after the group's earlier ones. Calls `done` when the last rank ends.

        Args:
            kind: "all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all" or
                "barrier".
            ranks: Two or more, in ring order, unless the cluster has an `order`.
            nbytes: Each rank's input. All-gather also takes one size for each of `ranks`, and
                all-to-all a matrix by sender and receiver.
            done: Called once, with no arguments.
            root: The rank that broadcasts; by default the first.
            schedule: One of `SCHEDULES`; by default the cluster's, or the transport's choice.
            channel: Collectives of the same ranks on different channels run side by side.
            shifts: It stands for the same collective among the ranks plus each of these, from 0.
                It raises Unequal, now or later, where they would not take the same time.
        """
        plan, members = self._planner.collective(kind, tuple(ranks), nbytes, root, schedule)
        if shifts is not None:
            plan = self._mirrors.plan(plan, tuple(ranks), shifts)
        return self._enqueue((members, channel) if channel else members, done, plan)

    def cut(self, nodes: Iterable[int]) -> object:
        """Part these nodes from all others, until `mend` gets the token that this returns."""
        side = frozenset(nodes)
        token = self._cuts.add(side)
        for transfer in [each for each in self._moving if not side.isdisjoint(each.plan.nodes)]:
            if self._severed(transfer):
                self._halt(transfer)
                self._stalled[transfer] = self._flow
        return token

    def mend(self, token: object) -> None:
        """Undo one cut."""
        side = self._cuts.remove(token)
        for transfer in [each for each in self._stalled if not side.isdisjoint(each.plan.nodes)]:
            if not self._severed(transfer):
                transfer.entry = self._agenda.at(
                    self.env.now, self._stalled.pop(transfer), transfer
                )

    @property
    def bytes_sent(self) -> float:
        """The payload that has left any node so far."""
        return self._counters.bytes_sent + sum(
            load.leaving * size for load, size in self._progress()
        )

    def notes(self) -> list[str]:
        """What the times so far assume of the hosts."""
        return list(self._planner.limits.notes())

    def node_bytes(self) -> tuple[Floats, Floats]:
        """The payload that each node has sent, and that each has received."""
        carried = self._counters.carried(self._progress())[: 2 * len(self.cluster.nodes)]
        return carried[0::2], carried[1::2]

    def link_loads(self) -> list[dict[str, Any]]:
        """One dict for each directed link.

        Its keys: `name`; `kind` ("up", "down", "wire", "hub" or "interconnect"); `from` and `to` (a
        node's index, or the name of a switch or a GPU); `capacity` in bit/s; `shared` (if not, each
        flow may have the capacity); `bytes` of payload; and `busy`, those bytes as a share of all
        that it could have carried so far.
        """
        carried = self._counters.carried(self._progress())
        return self._counters.rows(carried, self.env.now + self._skipped)

    # A transfer's life: _enqueue, _start, then _flow and _flowed for each phase, and _arrive.

    def _enqueue(self, key: Hashable, done: Callable[[], object], *legs: TransferPlan) -> Transfer:
        return self._line_up(Transfer(self._queues[key], legs, done, self._cancel))

    def _line_up(self, transfer: Transfer) -> Transfer:
        transfer.queue.waiting.append(transfer)
        if transfer.queue.current is None:
            self._start(transfer.queue)
        return transfer

    def _start(self, queue: TransferQueue) -> None:
        while queue.waiting and not queue.waiting[0].done:
            queue.waiting.pop(0)
        transfer = queue.current = queue.waiting.pop(0) if queue.waiting else None
        if transfer is None:
            self._drop_if_idle(queue)
            return
        if revise := transfer.plan.revise:
            transfer.follow(revise(max(self.env.now, queue.ahead()[0])))
        if queue.flying and (free_at := queue.ahead()[0]) > self.env.now:
            transfer.entry = self._agenda.at(free_at, self._flow, transfer)
        else:
            self._flow(transfer)

    def _flow(self, transfer: Transfer) -> None:
        now, phase = self.env.now, transfer.phase
        if self._cuts.any and self._severed(transfer):
            self._stalled[transfer] = self._flow
        elif transfer.left <= 0:
            transfer.entry = self._agenda.at(now, self._next, transfer)
        else:
            transfer.weights, transfer.limit = phase.load.weights, phase.limit
            if phase.load.varying:
                self._read_rates(transfer)
            if self._mirrors.used:
                self._mirrors.check(phase.load, (each.phase.load for each in self._moving))
            self._moving[transfer] = None
            self._compete(transfer)
            if self._crowds.members:
                self._single_out(self._crowds.in_the_way_of(transfer))

    def _compete(self, transfer: Transfer) -> None:
        transfer.since, transfer.pace = self.env.now, 0.0
        self._sharing.add(transfer)
        if transfer.shared:
            self._agenda.wake(self.env.now)
        else:
            self._pace(transfer)

    def _single_out(self, members: Iterable[Any]) -> None:
        for transfer in members:
            transfer.left = self._left(transfer)
            self._crowds.leave(transfer)
            self._compete(transfer)

    def _flowed(self, transfer: Transfer) -> None:
        self._halt(transfer)
        transfer.left = 0.0
        self._next(transfer)

    def _next(self, transfer: Transfer) -> None:
        plan, queue, phase = transfer.plan, transfer.queue, transfer.phase
        self._counters.add(phase.load, phase.size)
        free_at = self.env.now + phase.delay
        transfer.index += 1
        if transfer.index < len(plan.phases):
            transfer.phase = plan.phases[transfer.index]
            transfer.left = transfer.phase.size
            transfer.entry = self._agenda.at(free_at, self._flow, transfer)
            return
        arrival = free_at + plan.tail
        if plan.ended:
            plan.ended(arrival)
        if plan.jitter:
            arrival = max(self.env.now, arrival + plan.jitter * self._draw(queue.key))
        if queue.flying:
            arrival = max(arrival, queue.ahead()[1])
        queue.flying[transfer] = min(free_at, arrival), arrival
        transfer.entry = self._agenda.at(arrival, self._arrive, transfer)
        self._start(queue)
        if gone := transfer.gone:
            transfer.gone = None
            gone()

    def _arrive(self, transfer: Transfer) -> None:
        if self._cuts.any and self._severed(transfer):
            self._stalled[transfer] = self._arrive
            return
        del transfer.queue.flying[transfer]
        self._drop_if_idle(transfer.queue)
        if transfer.onward:  # it is at the hub, and the pair's downloads have a queue of their own
            transfer.go_on(self._queues[transfer.queue.key, len(transfer.onward)])
            self._line_up(transfer)
            return
        done, transfer.done = transfer.done, None
        assert done is not None
        done()

    def _drop_if_idle(self, queue: TransferQueue) -> None:
        if not (queue.current or queue.flying):
            del self._queues[queue.key]

    def _cancel(self, transfer: Transfer) -> None:
        queue = transfer.queue
        self._agenda.call_off(transfer.entry)
        self._stalled.pop(transfer, None)
        if transfer in queue.flying:
            free_at, _ = queue.flying.pop(transfer)
            if queue.current and free_at > self.env.now:  # it was waiting for this one
                self._agenda.call_off(queue.current.entry)
                queue.waiting.insert(0, queue.current)
                self._start(queue)
            else:
                self._drop_if_idle(queue)
        elif transfer is queue.current:
            if transfer in self._moving:
                self._halt(transfer)
            self._counters.add(transfer.phase.load, transfer.phase.size - transfer.left)
            self._start(queue)

    def _halt(self, transfer: Transfer) -> None:
        """Take a transfer off its links."""
        transfer.left, transfer.pace = self._left(transfer), 0.0
        self._agenda.call_off(transfer.entry)
        self._agenda.call_off(transfer.review)
        del self._moving[transfer]
        if transfer in self._crowds.members:
            self._crowds.leave(transfer)
        else:
            self._sharing.remove(transfer)
        if self._sharing.stale or self._crowds.changed:
            self._agenda.wake(self.env.now)

    def _share(self) -> None:
        crowds = self._crowds
        singles: dict[Any, None] = {}
        while self._sharing.stale or crowds.changed:
            solved, leaving = crowds.solve(self.env.now)
            singles |= solved
            if leaving:
                self._single_out(leaving)
                continue
            joining = crowds.offers(flow for flow in singles if not flow.phase.load.varying)
            for flow in singles:
                if flow in joining:
                    self._agenda.call_off(flow.entry)
                    crowds.join(flow, joining[flow], self._left(flow), self.env.now)
                elif abs(flow.rate - flow.pace) > 1e-12 * flow.rate:
                    self._pace(flow)
            singles.clear()

    def _pace(self, transfer: Transfer) -> None:
        """Go on at the rate that the sharing gave."""
        now = self.env.now
        transfer.left, transfer.since, transfer.pace = self._left(transfer), now, transfer.rate
        self._agenda.call_off(transfer.entry)
        if transfer.pace:
            end = now + transfer.left / transfer.pace
            transfer.entry = self._agenda.at(end, self._flowed, transfer)

    def _left(self, transfer: Transfer) -> float:
        if transfer in self._crowds.members:
            return self._crowds.left(transfer, self.env.now)
        return max(transfer.left - transfer.pace * (self.env.now - transfer.since), 0.0)

    def _read_rates(self, transfer: Transfer) -> None:
        """Set a transfer's limit from the links whose rates change, and say when to look again."""
        limit, change = self.rates.limit(transfer.phase, self.env.now + self._skipped)
        transfer.limit, transfer.outages = limit, 0 if limit else transfer.outages + 1
        if change < math.inf and transfer.outages < _MOST_OUTAGES:
            transfer.review = self._agenda.at(change - self._skipped, self._review, transfer)

    def _review(self, transfer: Transfer) -> None:
        self._read_rates(transfer)
        self._sharing.stale[transfer] = None

    def _severed(self, transfer: Transfer) -> bool:
        return self._cuts.part(transfer.plan.nodes)

    def _progress(self) -> Iterator[tuple[Load, float]]:
        for queue in self._queues.values():
            if transfer := queue.current:
                yield transfer.phase.load, transfer.phase.size - self._left(transfer)

    def _draw(self, key: Hashable) -> float:
        """A normal draw that depends on the seed, on who talks, and on how often they have."""
        count = self._draws[key] = self._draws.get(key, 0) + 1
        return random.Random(hash((self._seed, key, count))).gauss(0.0, 1.0)
