"""Runs small cells side by side, so that all their workers go through the model together.

Each cell is an ordinary `simulate` in a greenlet, which stops whenever it needs a batched pass.
That is safe only while the cells' own code changes nothing that it can reach. A cell that does so
runs on to its end alone. The others have changed nothing yet, and so begin again, one by one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import fields
from weakref import WeakKeyDictionary

import torch
from greenlet import getcurrent, greenlet

from netsim.resuming.fingerprint import fingerprint
from netsim.resuming.sources import unheard
from netsim.runtime.algorithm import Algorithm
from netsim.sweeps.grid import Cell
from netsim.sweeps.work import CellResult
from netsim.training.batched import BROKER, BatchedPasses
from netsim.training.guards import Guards, Unguardable
from netsim.training.learner import choose_device
from netsim.training.passes import CPU_BATCHING_BYTES, pass_bytes
from netsim.training.randomness import GlobalStates, isolated
from netsim.training.requests import Request, joined
from netsim.training.task import Task

MOST_CELLS = 16
Results = list[torch.Tensor]


class _Member:
    """A cell that has begun.

    Attributes:
        asks: While it waits: what must be equal to share a pass, its model and its request.
        answer: What it will go on with. None has it take the pass by itself.
        alone: Whether it stops for no other cell.
    """

    def __init__(self, cell: Cell, compute: Callable[[], CellResult], alone: bool = False) -> None:
        self.cell = cell
        self.compute = compute
        self.alone = alone
        self._guards: list[Guards] = []
        self.asks: tuple[Hashable, BatchedPasses, Request] | None = None
        self.answer: Results | None = None
        self._digests: WeakKeyDictionary[BatchedPasses, str | None] = WeakKeyDictionary()
        self._greenlet = greenlet(compute)
        self._greenlet.gr_context = context = copy_context()
        context.run(BROKER.set, self._pass)

    def resume(self) -> CellResult | None:
        """Up to its next pass, or to its end."""
        self.asks = None
        if not self._greenlet:  # it has yet to begin
            self._watch(*_own_code(self.cell))
        outcome = self._greenlet.switch()
        if outcome:
            self._look()
        return outcome

    def cancel(self) -> None:
        self._greenlet.throw()

    def _pass(self, batched: BatchedPasses, request: Request) -> Results:
        """Its first pass is its own, and shows whether a pass changes the model or the loss."""
        self._look()
        if self.alone:
            return batched(request)
        if batched not in self._digests:
            before, results = _digest(batched), batched(request)
            self._digests[batched] = before if before == _digest(batched) else None
            self._watch(batched.passes.model)
            return results
        if (digest := self._digests[batched]) is not None:
            self.asks = (digest, request.form()), batched, request
            own = GlobalStates()
            getcurrent().parent.switch(None)
            own.restore()
        answer, self.answer = self.answer, None
        return answer or batched(request)

    def _watch(self, *roots: object) -> None:
        try:
            self._guards.append(Guards(*roots))
        except Unguardable:
            self.alone = True

    def _look(self) -> None:
        self.alone = self.alone or not all(guards.hold() for guards in self._guards)


class Pool:
    """The cells that are under way."""

    def __init__(self) -> None:
        self._members: list[_Member] = []

    def __len__(self) -> int:
        return len(self._members)

    def takes(self, cell: Cell) -> bool:
        """Whether it is small, has the others' shapes, and finds room."""
        if not _is_small(cell) or len(self) == MOST_CELLS:
            return False
        cells = [cell, *(each.cell for each in self._members)]
        layouts = {each.arguments["task"].workload.layout for each in cells}
        return len(layouts) == 1 and sum(map(_bytes, cells)) <= CPU_BATCHING_BYTES

    def add(self, cell: Cell, compute: Callable[[], CellResult]) -> None:
        self._members.append(_Member(cell, compute))

    def finished(self) -> tuple[Cell, CellResult]:
        """Run them until one ends."""
        # Each cell puts back the generators and modes that it found, which may be another's.
        with isolated(0):
            while True:
                for member in self._members:
                    if member.asks is None and (outcome := member.resume()):
                        self._members.remove(member)
                        if member.alone:
                            self._begin_again()
                        return member.cell, outcome
                self._answer()

    def close(self) -> None:
        """Abandon those that have not ended."""
        with isolated(0):
            while self._members:
                self._members.pop().cancel()

    def _begin_again(self) -> None:
        for member in self._members:
            member.cancel()
        self._members = [_Member(each.cell, each.compute, alone=True) for each in self._members]

    def _answer(self) -> None:
        groups = defaultdict(list)
        for member in self._members:
            assert member.asks is not None
            key, batched, request = member.asks
            groups[key].append((member, batched, request))
            member.asks = None
        for group in (each for each in groups.values() if len(each) > 1):
            members, (batched, *_), requests = zip(*group, strict=True)
            with suppress(Exception):  # then each tries alone, and only the culprit fails
                sizes = [len(request.flats) for request in requests]
                columns = [result.split(sizes) for result in batched(joined(requests))]
                for member, *answer in zip(members, *columns, strict=True):
                    member.answer = answer


def _is_small(cell: Cell) -> bool:
    """Whether it trains on the CPU, and leaves room for another like it."""
    if cell.function or not isinstance(cell.arguments["task"], Task):
        return False
    try:
        on_cpu = choose_device(cell.arguments.get("device", "auto")).type == "cpu"
        return on_cpu and 2 * _bytes(cell) <= CPU_BATCHING_BYTES
    except Exception:  # its model can't be built, which its own row will say
        return False


def _own_code(cell: Cell) -> list[object]:
    """All of its arguments that may hold a user's functions or objects."""
    task, code = cell.arguments["task"], [cell.arguments.get("callback")]
    settings = [cell.arguments["algorithm"]]
    while settings:
        if isinstance(setting := settings.pop(), Algorithm):
            settings += [setting.factory.__wrapped__, *dict(setting.given).values()]
        else:
            code.append(setting)
    return [*code, *(getattr(task, each.name) for each in fields(task))]


def _bytes(cell: Cell) -> float:
    workload = cell.arguments["task"].workload
    return cell.arguments["cluster"].workers * pass_bytes(workload) + workload.frozen_bytes


def _digest(batched: BatchedPasses) -> str | None:
    """Of all that decides a pass, apart from its request. None if that can't be read."""
    passes, task = batched.passes, batched.passes.task
    blanks = [torch.empty(0) for _ in passes.layout.names]
    with suppress(Exception), unheard(), passes.holding(blanks) as model:
        return fingerprint((model, task.loss, task.precision, task.static, batched.usual))
    return None
