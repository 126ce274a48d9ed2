"""A collective's value, computed once from every member's input."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from netsim import checks
from netsim.runtime.memo import by_identity
from netsim.runtime.payload import copied, is_constant
from netsim.training.large import copy_on_write
from netsim.training.shapes import ShapeTensor

_QUICK_TO_HASH = 200  # ranks


class Group:
    """A set of ranks. A run has one object for each, so it compares by identity."""

    def __init__(self, order: Iterable[int], scope: "Scope") -> None:
        self.scope = scope
        self.ranks = tuple(sorted(order))
        self.set = frozenset(self.ranks)
        self.gpus = tuple(scope.gpus[rank] for rank in self.ranks)
        self.checksum = checksum(self.gpus)


def checksum(gpus: Iterable[int]) -> int:
    """What stands for a group in the fingerprint of a run's communication."""
    return zlib.crc32(str(tuple(sorted(gpus))).encode())


class Scope:
    """The GPUs that an algorithm knows as its ranks, and the groups that it forms of them.

    Attributes:
        gpus: For each rank, its GPU's number in the whole cluster.
        internal: Whether they lie within one nested replica, and so come and go together.
    """

    def __init__(self, gpus: tuple[int, ...], internal: bool) -> None:
        self.gpus = gpus
        self.internal = internal
        self.everyone = Group(range(len(gpus)), self)
        self._groups = {self.everyone.ranks: self.everyone}

    def group(self, order: tuple[int, ...] | None) -> Group:
        if order is None:
            return self.everyone
        return self._group_of_long(order) if len(order) > _QUICK_TO_HASH else self._group(order)

    def _group(self, order: tuple[int, ...]) -> Group:
        if order not in self._groups:
            ranks = [checks.whole(rank, "a rank in group", least=0) for rank in order]
            if len(set(ranks)) < len(ranks) or not self.everyone.set.issuperset(ranks):
                last = len(self.gpus) - 1
                raise ValueError(f"group={list(order)} must hold distinct ranks from 0 to {last}")
            group = Group(ranks, self)
            self._groups[order] = self._groups.setdefault(group.ranks, group)
        return self._groups[order]

    _group_of_long = by_identity(_group)


@dataclass(slots=True)
class Call:
    """One worker's side of a collective. Its ranks are those of the group's scope."""

    kind: str
    rank: int
    group: Group
    payload: Any
    size: int
    op: str | None = None
    root: int | None = None
    schedule: str | None = None
    order: tuple[int, ...] | None = None  # of the ring, where the caller gave one
    pieces: int = 1  # the payload stands for so many equal collectives, one after another
    shared: bool = False  # the payload is for every member, and all get one dict of the payloads

    def terms(self) -> tuple[Any, ...]:
        """What all members must agree on."""
        tensor = None
        if type(self.payload) is ShapeTensor and self.op:
            tensor = self.payload.signature
        elif self.op:
            tensor = (tuple(self.payload.shape), self.payload.dtype)
        return self.kind, self.op, self.root, self.schedule, tensor

    def __str__(self) -> str:
        kind, op, root, schedule, tensor = self.terms()
        details = [f"shape {tensor[0]}, {tensor[1]}, op={op!r}"] if tensor else []
        if root is not None:
            details.append(f"root={root}")
        if schedule:
            details.append(f"{schedule=}")
        return f"{kind}({', '.join(details)})"


def results(calls: dict[int, Call]) -> dict[int, Any]:
    """What each rank gets. `calls` is in rank order, so sums never depend on who came first."""
    first = next(iter(calls.values()))
    inputs = {rank: call.payload for rank, call in calls.items()}
    if all(call.shared for call in calls.values()):
        return dict.fromkeys(inputs, inputs)
    if first.kind == "all_to_all":
        return {to: {by: sent[to] for by, sent in inputs.items() if to in sent} for to in inputs}
    if first.kind == "reduce_scatter":
        pieces = reduced(list(inputs.values()), first.op).tensor_split(len(inputs))
        return dict(zip(inputs, copied(pieces), strict=True))
    common: Any = None
    if first.kind == "all_reduce":
        common = reduced(list(inputs.values()), first.op)
        if type(common) is not ShapeTensor:
            for call in calls.values():
                call.payload = None  # or its original could not change without a copy
            return {rank: copy_on_write(common) for rank in inputs}
    elif first.kind == "all_gather":
        common = inputs
        if all(map(is_constant, inputs.values())):
            return {rank: dict(inputs) for rank in inputs}
    elif first.root is not None:
        common = inputs[first.root]
    return {rank: copied(common) for rank in inputs}


def reduced(tensors: list[torch.Tensor], op: str | None) -> torch.Tensor:
    """The sum or the mean. Tensors of 16 bits are added in 32."""
    first = tensors[0]
    if type(first) is ShapeTensor:
        return first
    narrow = first.is_floating_point() and first.element_size() < 4
    total = first.to(torch.float32 if narrow else first.dtype, copy=True)
    for tensor in tensors[1:]:
        total += tensor
    if op == "mean":
        total = total.div_(len(tensors)) if total.is_floating_point() else total / len(tensors)
    return total.to(first.dtype) if narrow else total
