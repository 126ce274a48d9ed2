"""Matches the workers' collective calls, and has the network time them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import simpy

from netsim.network.engine import Network, Transfer
from netsim.network.mirrors import Unequal
from netsim.network.routes import Ints
from netsim.runtime.collectives import Call, Group, results
from netsim.runtime.errors import PeerLost, name_ranks
from netsim.runtime.handles import Handle
from netsim.runtime.job import Job, Ranks
from netsim.runtime.simulated.for_twins import Members, results_of, sizes_of

Key = tuple[Group, int, int]  # a group's nth collective of a round


class _Padding:
    """Time that a collective takes after its bytes have arrived."""

    def cancel(self) -> None:
        """It holds no link."""


@dataclass(eq=False)
class Collective:
    """From its first call to its end. Its members are keyed by their GPUs."""

    key: Key
    missing: set[int]
    terms: tuple[Any, ...]
    calls: dict[int, Call] = field(default_factory=dict)
    handles: dict[int, Handle[Any]] = field(default_factory=dict)
    transfer: Transfer | _Padding | None = None
    started: float = 0.0
    left: float = 1.0  # the share of its bytes that has yet to travel

    def __str__(self) -> str:
        return f"{name_ranks(self.missing) or 'the network'} in {next(iter(self.calls.values()))}"


class Exchange:
    """A collective starts when its last member arrives, and ends for all of them at once."""

    def __init__(self, env: simpy.Environment, network: Network, job: Job) -> None:
        self.env = env
        self.network = network
        self.job = job
        self.silent: set[int] = set()  # crashed, and not yet noticed
        self._open: dict[Key, Collective] = {}

    @property
    def open(self) -> list[Collective]:
        return list(self._open.values())

    def join(
        self, rank: int, call: Call, key: Key, members: Callable[[Group], Iterable[int]]
    ) -> Handle[Any]:
        collective = self._open.get(key)
        if collective is None:
            collective = self._open[key] = Collective(key, set(members(call.group)), call.terms())
        elif collective.terms != call.terms():
            other, theirs = next(iter(collective.calls.items()), ("?", None))
            raise RuntimeError(
                f"mismatched collectives: rank {rank} called {call} where rank {other} called "
                f"{theirs}; a group's members must make the same calls in the same order"
            )
        collective.calls[rank] = call
        handle = collective.handles[rank] = Handle(collective)
        collective.missing.discard(rank)
        if not collective.missing:
            self._start(collective)
        return handle

    def silence(self, rank: int) -> None:
        """A worker has crashed: whatever it takes part in stalls."""
        self.silent.add(rank)
        for collective in self._open.values():
            if rank in collective.calls:
                self._stall(collective)

    def drop(self, rank: int) -> None:
        """A worker's loss is known: its collectives start afresh among the others.

        With a quorum, those in which the pairs don't depend on each other go on where they stood.
        A butterfly's lost piece is averaged anew.
        """
        self.silent.discard(rank)
        affected = [m for m in self._open.values() if rank in m.calls or rank in m.missing]
        for collective in affected:
            self._stall(collective)
            if rank in collective.calls and collective.calls[rank].kind == "all_reduce":
                collective.left += (1 - collective.left) / len(collective.calls)
            collective.missing.discard(rank)
            collective.calls.pop(rank, None)
            collective.handles.pop(rank, None)
            if not collective.calls:
                del self._open[collective.key]
        for collective in affected:
            if self._open.get(collective.key) is collective:
                self._start(collective)

    def clear(self) -> None:
        for collective in self._open.values():
            self._stall(collective)
        self._open.clear()
        self.silent.clear()

    def _stall(self, collective: Collective) -> None:
        if collective.transfer is not None:
            collective.transfer.cancel()
            if self.job.quorum < 1 and isinstance(collective.transfer, Transfer):
                call = next(iter(collective.calls.values()))
                if call.kind in ("all_to_all", "all_gather") or call.schedule == "butterfly":
                    collective.left *= 1 - collective.transfer.share_sent()
            collective.transfer = None

    def _start(self, collective: Collective) -> None:
        if collective.missing or collective.transfer is not None:
            return
        if self.silent and not self.silent.isdisjoint(collective.calls):
            return
        by_rank = sorted(collective.calls.items(), key=lambda pair: pair[1].rank)
        calls = {call.rank: call for _, call in by_rank}
        collective.calls = dict(by_rank)
        collective.started = self.env.now
        first = by_rank[0][1]
        ring, ranks, shifts = self._ring(first, calls)
        if len(ring) == 1 or (first.root is not None and first.root not in ring):
            self._finish(collective)
            return
        sizes = sizes_of(calls, ring)
        collective.transfer = self.network.collective(
            first.kind,
            ranks,
            sizes if collective.left == 1 else np.multiply(sizes, collective.left),
            lambda: self._finish(collective) if first.pieces == 1 else self._pad(collective, ranks),
            root=None if first.root is None else first.group.scope.gpus[first.root],
            schedule=first.schedule,
            shifts=shifts,
        )

    def _ring(self, first: Call, calls: dict[int, Call]) -> tuple[Members, Ranks, Ints | None]:
        """The ranks that take part, in the ring's order; their GPUs; and those that it mirrors."""
        group, twins = first.group, self.job.twins

        def in_order(leaders: Members) -> tuple[Members, Ranks]:
            ring = {r: leaders[r] for r in first.order or leaders if leaders.get(r) in calls}
            return ring, tuple(group.scope.gpus[rank] for rank in ring)

        if not twins.any:
            return *in_order(dict(zip(calls, calls, strict=True))), None
        leaders, shifts, ranks = twins.of_group(group)
        if first.root is not None and len(leaders) < len(ranks):
            raise Unequal(group.gpus)
        key = "ring", group, first.order, tuple(calls)
        return *self.job.once(key, lambda: in_order(ranks)), shifts

    def _pad(self, collective: Collective, ranks: tuple[int, ...]) -> None:
        """Several collectives' bytes have travelled as one. Add the time that this saved."""
        call = next(iter(collective.calls.values()))
        padding = collective.transfer = _Padding()
        apart = call.pieces * self.idle_seconds(call.kind, ranks, call.size // call.pieces)
        saved = max(0.0, apart - self.idle_seconds(call.kind, ranks, call.size))

        def finish(_: object) -> None:
            if collective.transfer is padding:  # and so it has not stalled since
                self._finish(collective)

        self.env.timeout(saved).callbacks.append(finish)

    def idle_seconds(self, kind: str, ranks: tuple[int, ...], size: int) -> float:
        """What a collective takes with no other traffic."""
        job = self.job

        def measure() -> float:
            cluster = self.network.cluster
            idle = job.once("idle network", lambda: Network(simpy.Environment(), cluster))
            start, done = idle.env.now, idle.env.event()
            idle.collective(kind, ranks, size, done.succeed)
            idle.env.run(done)
            return idle.env.now - start

        return job.once((kind, ranks, size), measure)

    def _finish(self, collective: Collective) -> None:
        del self._open[collective.key]
        calls = {call.rank: call for call in collective.calls.values()}
        handles = collective.handles
        # Emptied, or cycles would keep the tensors until the garbage collector comes by.
        collective.calls, collective.handles, collective.transfer = {}, {}, None
        first = next(iter(calls.values()))
        if first.root is not None and first.root not in calls:
            for handle in handles.values():
                handle.settle(error=PeerLost(first.root))
            return
        now, gpus = self.env.now, first.group.scope.gpus
        values = results(calls) if not self.job.twins.any else self._results_of_twins(first, calls)
        for rank, value in values.items():
            if now > collective.started:
                self.job.ledger.span(gpus[rank], "transfer", collective.started, now, first.kind)
            handle = handles[gpus[rank]]
            handle.started = collective.started
            handle.settle(value)

    def _results_of_twins(self, first: Call, calls: dict[int, Call]) -> dict[int, Any]:
        leaders, _, ranks = self.job.twins.of_group(first.group)
        if len(leaders) == len(ranks):
            return results(calls)
        if len(calls) < len(leaders):
            ranks = {rank: leader for rank, leader in ranks.items() if leader in calls}
        return results_of(calls, ranks)
