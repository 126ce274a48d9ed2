"""The half of a worker that talks to the others."""

from collections.abc import Coroutine, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from netsim import checks, units
from netsim.network.collectives import SCHEDULES
from netsim.runtime.collectives import Call
from netsim.runtime.context import Context
from netsim.runtime.handles import Handle
from netsim.runtime.payload import copied, mapped, size_of
from netsim.training.large import copy_on_write

Value = TypeVar("Value")
Ranks = Iterable[int] | None
Time = str | float


class Communicator:
    """Communication starts when called, copies its input and returns a handle to `await`.

    A payload is a tensor, a number or a string, or tuples, lists and dicts of them. A `group` is
    any ranks that include this worker's, in the order of their ring; by default, everyone. In an
    algorithm that carries on through faults, a collective is retried among the survivors.

    Attributes:
        rank: This worker's number, from 0.
        size: The number of workers, present or not.
    """

    rank: int
    size: int

    def __init__(self, context: Context) -> None:
        self.rank = context.rank
        self.size = context.size
        self._context = context

    def all_reduce(
        self,
        tensor: torch.Tensor,
        *,
        op: str = "mean",
        group: Ranks = None,
        schedule: str | None = None,
    ) -> Handle[torch.Tensor]:
        """The mean or the sum of the members' tensors.

        `schedule` is "ring", "tree", "halving-doubling", "hierarchical" or "butterfly". It
        changes the cost and never the value. By default the transport chooses.
        """
        if schedule is not None and schedule not in SCHEDULES:
            schedule = checks.choice(schedule, SCHEDULES, "schedule")
        return self._call("all_reduce", tensor, group, op=_op(op, tensor), schedule=schedule)

    def reduce_scatter(
        self, tensor: torch.Tensor, *, op: str = "mean", group: Ranks = None
    ) -> Handle[torch.Tensor]:
        """This worker's piece of the mean or sum, cut by `tensor_split` in rank order."""
        return self._call("reduce_scatter", tensor, group, op=_op(op, tensor))

    def all_gather(
        self, payload: Any, *, group: Ranks = None, shared: bool = False
    ) -> Handle[dict[int, Any]]:
        """Every member's payload, by rank and in rank order.

        If all pass `shared`, they may get the same dict, and must change nothing in it. That spares
        a simulation of thousands a copy for each.
        """
        return self._call("all_gather", payload, group, shared=shared)

    def all_to_all(
        self, payloads: Mapping[int, Any], *, group: Ranks = None
    ) -> Handle[dict[int, Any]]:
        """Sends `payloads[rank]` to each member; gives what was sent here, by sender."""
        if not isinstance(payloads, Mapping):
            raise TypeError("payloads must be a dict from each receiver's rank to its payload")
        return self._call("all_to_all", dict(payloads), group)

    def broadcast(self, payload: Any, *, root: int = 0, group: Ranks = None) -> Handle[Any]:
        """The payload of rank `root`. What the others pass is ignored."""
        return self._call("broadcast", payload if root == self.rank else None, group, root=root)

    def barrier(self, *, group: Ranks = None) -> Handle[None]:
        """Ends once every member has arrived."""
        return self._call("barrier", None, group)

    def send(self, payload: Any, to: int, *, tag: Hashable = None) -> Handle[None]:
        """Sends to one rank. The handle ends on arrival, and need not be awaited."""
        size = size_of(payload)
        return self._context.send(copied(payload), size, self._peer(to, "to"), tag)

    def recv(
        self, source: int, *, tag: Hashable = None, timeout: Time | None = None
    ) -> Handle[Any]:
        """The next payload with this tag from one rank. Raises PeerLost if that rank is lost.

        After `timeout` (seconds, or such as "5 s") it raises TimeoutError, and takes no message.
        """
        return self._context.recv(self._peer(source, "source"), tag, self._deadline(timeout))

    def recv_any(
        self, *, tag: Hashable = None, timeout: Time | None = None
    ) -> Handle[tuple[int, Any]]:
        """The sender and the payload of the next message with this tag, from anyone."""
        self._context.asks_time("receives from whoever is first")
        return self._context.recv(None, tag, self._deadline(timeout))

    def wait(self, handle: Handle[Value], *, timeout: Time) -> Handle[Value]:
        """The handle's result, or TimeoutError. The communication itself goes on."""
        timer = self.sleep(self._deadline(timeout) or 0)
        first = Handle[Value](handle.subject)
        handle = self._context.ordered(handle)

        def forward() -> None:
            first.started = handle.started
            first.settle(handle.value, handle.error)

        timer.callbacks.append(lambda: first.settle(error=TimeoutError(timeout)))
        handle.callbacks.append(forward)
        return handle if handle.settled else first

    @property
    def now(self) -> float:
        """Seconds since the run began. A run that reads this can't be retimed."""
        self._context.asks_time("reads the clock")
        return self._context.agreed("now", self._context.backend.now)

    def sleep(self, duration: Time) -> Handle[None]:
        """Ends after so many seconds, or such as "5 s"."""
        return self._context.sleep(_seconds(duration, "duration"))

    def spawn(
        self, coroutine: Coroutine[Any, Any, Value], *, linger: bool = False
    ) -> Handle[Value]:
        """Starts another coroutine on this worker, at once. They take turns on the device.

        It is cancelled when the algorithm returns, unless it is to `linger` until all have.
        """
        return self._context.spawn(coroutine, linger)

    @property
    def peers(self) -> tuple[int, ...]:
        """The ranks that take part, this one included, as far as this worker knows."""
        return self._context.peers()

    def _call(
        self,
        kind: str,
        payload: Any,
        ranks: Ranks,
        op: str | None = None,
        root: int | None = None,
        schedule: str | None = None,
        shared: bool = False,
    ) -> Handle[Any]:
        order = None if ranks is None else tuple(ranks)
        group = self._context.scope.group(order)
        named = [self.rank] if root is None else [self.rank, root]
        for rank in [*named, *payload] if kind == "all_to_all" else named:
            if rank not in group.set:
                raise ValueError(f"{kind} involves rank {rank}, so its group must include it")
        size = size_of(payload)
        copy = mapped(payload, copy_on_write) if op else copied(payload)
        call = Call(kind, self.rank, group, copy, size, op, root, schedule, order)
        call.shared = shared
        return self._context.collective(call)

    def _peer(self, rank: int, argument: str) -> int:
        if rank not in self._context.scope.everyone.set:
            raise ValueError(f"{argument}={rank!r} must be a rank from 0 to {self.size - 1}")
        return int(rank)

    def _deadline(self, timeout: Time | None) -> float | None:
        if timeout is None:
            return None
        self._context.asks_time("sets a deadline")
        return _seconds(timeout, "timeout")


def _seconds(value: Time, argument: str) -> float:
    if isinstance(value, str):
        return units.parse_time(value, argument)
    return checks.number(value, argument, zero=True)


def _op(op: str, tensor: torch.Tensor) -> str:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"only a tensor can be reduced, not a {type(tensor).__name__}")
    return op if op in ("mean", "sum") else checks.choice(op, ("mean", "sum"), "op")
