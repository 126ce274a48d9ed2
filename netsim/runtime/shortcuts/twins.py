"""GPUs that do the same things at the same times. The first of them, their leader, runs for all.

The ranks lie on a grid. One axis counts the replicas, and another may count the GPUs that share a
replica's work evenly. Two GPUs are twins if their places on each axis are of one kind.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from netsim.network.mirrors import Unequal, numbered
from netsim.network.routes import Ints
from netsim.runtime.collectives import Group, checksum

MOST_SPLITS = 8  # then every GPU runs


class Axis(NamedTuple):
    """A rank's place on it is `rank // stride % length`."""

    stride: int
    length: int
    breaks: frozenset[int] = frozenset()  # places that do other work than the one before
    alone: frozenset[int] = frozenset()  # places that are like no other


@dataclass
class Symmetry:
    """What is known of a run whose algorithm treats its replicas alike.

    Attributes:
        kinds: For each rank. Those that differ in it are no twins.
        struck: The ranks that a fault takes away. Their replicas have no twins.
        within_nest: Whether nest's outer algorithm treats a replica's parts alike, too.
        axes: Those that the algorithm has declared.
    """

    kinds: Ints
    struck: frozenset[int]
    within_nest: bool
    splits: int = 0
    axes: list[Axis] = field(default_factory=list)

    def axes_of(self, replicas: Sequence[Sequence[int]], width: int, donors: int) -> list[Axis]:
        """`replicas` are those of a nest. One copy of the model takes `width` GPUs.

        The first so many replicas may be `donors` to newcomers.
        """
        size = len(self.kinds)
        if not replicas:
            across = next((a for a in self.axes if a[:2] == (width, size // width)), None)
            parts = [axis for axis in self.axes if axis is not across]
            return [self._with_faults(across or Axis(width, size // width), donors), *parts]
        in_order = [gpu for replica in replicas for gpu in replica] == list(range(size))
        if not in_order or len(set(map(len, replicas))) > 1:
            return []
        parts = [
            axis
            for axis in self.axes
            if self.within_nest and width % (axis.stride * axis.length) == 0
        ]
        return [self._with_faults(Axis(len(replicas[0]), len(replicas)), donors), *parts]

    def refined(self, kinds: Mapping[int, Hashable]) -> "Symmetry | None":
        """For a run that begins again, now that these ranks have turned out to differ."""
        if self.splits == MOST_SPLITS:
            return None
        pairs = [(kind, kinds.get(rank, ...)) for rank, kind in enumerate(self.kinds.tolist())]
        return Symmetry(numbered(pairs), self.struck, self.within_nest, self.splits + 1)

    def _with_faults(self, replicas: Axis, donors: int) -> Axis:
        struck = (rank // replicas.stride for rank in self.struck)
        return replicas._replace(alone=frozenset([*struck, *range(min(donors, replicas.length))]))


class Mirrored(NamedTuple):
    """How a group that holds a leader is simulated."""

    leaders: tuple[int, ...]  # its GPUs that run
    shifts: Ints | None  # of the groups that it stands for, from its own 0; None if no others
    ranks: dict[int, int]  # for each of its ranks, its leader's


class Twins:
    """With no axes, or too little to gain, every GPU runs.

    Attributes:
        leader: Of each GPU.
        count: For each leader, the GPUs that it stands for, itself included.
    """

    def __init__(self, size: int, kinds: Ints | None = None, axes: Iterable[Axis] = ()) -> None:
        ranks = np.arange(size)
        self._axes = [] if kinds is None else [(axis, _firsts(axis, kinds)) for axis in axes]
        leader = ranks.copy()
        for axis, firsts in self._axes:
            place = ranks // axis.stride % axis.length
            leader += (firsts[place] - place) * axis.stride
        if 2 * len(np.unique(leader)) > size:
            leader, self._axes = ranks, []
        self.any = bool(self._axes)
        self.leader: list[int] = leader.tolist()
        self.count: list[int] = np.bincount(leader, minlength=size).tolist()
        self._groups: dict[Group, Mirrored] = {}
        self._shifts: dict[tuple[int, ...], Ints | None] = {}
        self._sums: dict[Hashable, int] = {}

    def leaders(self, gpus: Iterable[int]) -> list[int]:
        return [gpu for gpu in gpus if self.count[gpu]]

    def of_group(self, group: Group) -> Mirrored:
        """It holds all twins of its members along an axis, or lies at one place on it."""
        if group not in self._groups:
            shifts, leaders = self._shifts_of(group.gpus), tuple(self.leaders(group.gpus))
            stood_for = sum(self.count[gpu] for gpu in leaders)
            rank_of = dict(zip(group.gpus, group.ranks, strict=True))
            whole = rank_of.keys() >= {self.leader[gpu] for gpu in group.gpus}
            if not whole or stood_for != len(group.gpus) * (1 if shifts is None else len(shifts)):
                raise Unequal(group.gpus)
            ranks = {rank: rank_of[self.leader[gpu]] for gpu, rank in rank_of.items()}
            self._groups[group] = Mirrored(leaders, shifts, ranks)
        return self._groups[group]

    def of_pair(self, source: int, target: int) -> Ints | None:
        """The shifts of the messages that one stands for."""
        pair = source, target
        if pair not in self._shifts:
            shifts = self._shifts_of(pair)
            if {self.count[source], self.count[target]} != {1 if shifts is None else len(shifts)}:
                raise Unequal(pair)
            self._shifts[pair] = shifts
        return self._shifts[pair]

    def require_single(self, replica: Sequence[int]) -> None:
        """It does something that no other does."""
        if self.count[replica[0]] != 1:
            raise Unequal(replica)

    def fingerprint(self, gpu: int, peers: Group | int) -> int:
        """The sum, over a leader's twins, of what names their group or receiver × (GPU + 1)."""
        if (gpu, peers) not in self._sums:
            shifts = (
                self.of_group(peers).shifts
                if isinstance(peers, Group)
                else self.of_pair(gpu, peers)
            )
            gpus = peers.gpus if isinstance(peers, Group) else (gpu,)
            twins = [each + 1 for each in gpus if self.leader[each] == gpu]
            total = 0
            for shift in [0] if shifts is None else shifts.tolist():
                name = (
                    checksum(g + shift for g in gpus) if isinstance(peers, Group) else peers + shift
                )
                total += name * (sum(twins) + shift * len(twins))
            self._sums[gpu, peers] = total
        return self._sums[gpu, peers]

    def _shifts_of(self, gpus: Sequence[int]) -> Ints | None:
        shifts = [np.zeros(1, np.intp)]
        for axis, firsts in self._axes:
            place, *others = np.unique(np.array(gpus) // axis.stride % axis.length)
            if not others:
                shifts.append((np.flatnonzero(firsts == firsts[place]) - place) * axis.stride)
        combined = reduce(np.add.outer, shifts).ravel()
        return combined if len(combined) > 1 else None


def _firsts(axis: Axis, kinds: Ints) -> Ints:
    """For each place on the axis, the first at which the GPUs are of the same kinds."""
    rows = kinds.reshape(-1, axis.length, axis.stride).swapaxes(0, 1).reshape(axis.length, -1)
    work = np.searchsorted(sorted(axis.breaks), np.arange(axis.length), side="right")
    work[list(axis.alone)] = -1 - np.arange(len(axis.alone))
    _, first, which = np.unique(np.c_[rows, work], axis=0, return_index=True, return_inverse=True)
    return first[which.ravel()]
