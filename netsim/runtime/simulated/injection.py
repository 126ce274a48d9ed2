"""Plays a run's faults on the clock."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from netsim.faults import Cheat, Crash, Fault
from netsim.network import Cluster
from netsim.network.engine import Network
from netsim.runtime.simulated.clock import Clock


class Victims(Protocol):
    """Whatever runs on the cluster's GPUs."""

    def kill(self, rank: int, for_good: bool) -> None: ...
    def notice(self, rank: int) -> None: ...
    def revive(self, rank: int) -> None: ...


def victims(fault: Fault, nodes: int) -> Sequence[int]:
    """Those of so many nodes that a fault takes away: of a partition, the smaller side."""
    if len(fault.nodes) == 1 or 2 * len(fault.nodes) <= nodes:
        return fault.nodes
    return sorted(set(range(nodes)) - set(fault.nodes))


@dataclass(eq=False)
class _Absence:
    fault: Fault
    cut: object = None  # the network's token, if its nodes still run
    down: bool = False


class Injector:
    """Faults may overlap: a node is down for as long as any of them holds it.

    Attributes:
        struck_now: Is called when a fault has struck.
    """

    def __init__(self, env: Clock, network: Network, cluster: Cluster, recovery: Victims) -> None:
        self.env, self.network, self.recovery = env, network, recovery
        self.ranks: dict[int, list[int]] = defaultdict(list)
        for rank, node in enumerate(cluster.node_of):
            self.ranks[node].append(rank)
        self._holds: Counter[int] = Counter()
        self._unnoticed: dict[_Absence, None] = {}
        self.struck_now: Callable[[], None] = lambda: None

    def schedule(self, fault: Fault) -> None:
        if not isinstance(fault, Cheat):
            self.env.at(fault.at, lambda: self._strike(_Absence(fault)))

    def unanswering(self) -> set[int]:
        """The GPUs that a fault has taken away, and whose timeout has not passed."""
        nodes = (node for each in self._unnoticed for node in self.victims(each.fault))
        return {rank for node in nodes for rank in self.ranks[node]}

    def notice_now(self) -> None:
        """Wait for none of those timeouts."""
        for absence in list(self._unnoticed):
            self._notice(absence)

    def victims(self, fault: Fault) -> Sequence[int]:
        return victims(fault, len(self.ranks))

    def struck(self, faults: Sequence[Fault], end: float) -> list[tuple[str, int, float, float]]:
        """The kind, node, start and end of those that began before the run's end."""
        return [
            (type(fault).__name__.lower(), node, fault.at, fault.back or math.nan)
            for fault in faults
            if fault.at <= end
            for node in self.victims(fault)
        ]

    def _strike(self, absence: _Absence) -> None:
        fault = absence.fault
        self._unnoticed[absence] = None
        if isinstance(fault, Crash):
            self._take(absence)
        else:
            absence.cut = self.network.cut(fault.nodes)
        if fault.back is None or fault.back > fault.at + fault.timeout:
            self.env.at(fault.at + fault.timeout, lambda: self._notice(absence))
        if fault.back is not None:
            self.env.at(fault.back, lambda: self._end(absence))
        self.struck_now()

    def _take(self, absence: _Absence) -> None:
        absence.down = True
        for node in self.victims(absence.fault):
            self._holds[node] += 1
            for rank in self.ranks[node]:
                self.recovery.kill(rank, for_good=absence.fault.back is None)

    def _notice(self, absence: _Absence) -> None:
        if absence not in self._unnoticed:
            return
        del self._unnoticed[absence]
        if not absence.down:
            self._take(absence)
        for node in self.victims(absence.fault):
            for rank in self.ranks[node]:
                self.recovery.notice(rank)

    def _end(self, absence: _Absence) -> None:
        self._unnoticed.pop(absence, None)
        if absence.cut is not None:
            self.network.mend(absence.cut)
        if absence.down:
            self._return(absence.fault)

    def _return(self, fault: Fault) -> None:
        freed = []
        for node in self.victims(fault):
            self._holds[node] -= 1
            freed += [] if self._holds[node] else self.ranks[node]
        for action in (self.recovery.notice, self.recovery.revive):
            for rank in freed:
                action(rank)
