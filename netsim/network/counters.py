"""How many bytes each link has carried."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from netsim.network.plans import Load
from netsim.network.routes import Floats
from netsim.network.wiring import Wiring


class ByteCounters:
    """Adds up bytes by load, and spreads them over the links only when asked."""

    def __init__(self, wiring: Wiring) -> None:
        self.bytes_sent = 0.0
        self._wiring = wiring
        self._carried = [0.0] * len(wiring.capacity)
        self._pending: dict[Load, float] = {}

    def add(self, load: Load, size: float) -> None:
        """Note that the largest flow of `load` has moved `size` bytes."""
        left = load.leaving * size
        whole = round(left)  # N parts of S/N should come to S
        self.bytes_sent += whole if abs(left - whole) < 1e-12 * left else left
        self._pending[load] = self._pending.get(load, 0.0) + size
        if len(self._pending) > 2048:
            self._settle()

    def add_totals(self, bytes_sent: float, carried: Floats) -> None:
        """Note traffic that is known only by its sums."""
        self.bytes_sent += bytes_sent
        self._carried = (self._carried + carried).tolist()

    def carried(self, moving: Iterable[tuple[Load, float]]) -> Floats:
        """Bytes by link, with those of the flows that are under way."""
        self._settle()
        totals = list(self._carried)
        _spread(moving, totals)
        return np.array(totals)

    def rows(self, carried: Floats, seconds: float) -> list[dict[str, Any]]:
        """One row for each directed link that exists."""
        wiring, rows = self._wiring, []
        for index, (link, count) in enumerate(wiring.ends):
            if link is None:
                continue
            kind, source, target = self._ends(index)
            rate = link.down if index % 2 and kind != "wire" else link.up
            shared = wiring.capacity[index] < math.inf
            room = wiring.payload_rate(index, rate) * seconds
            names = [f"node {end}" if isinstance(end, int) else end for end in (source, target)]
            rows.append(
                {
                    "name": " → ".join(names),
                    "kind": kind,
                    "from": source,
                    "to": target,
                    "capacity": float(rate * count),
                    "shared": shared,
                    "bytes": float(carried[index]),
                    "busy": min(1.0, float(carried[index]) / room) if room else 0.0,
                }
            )
        return rows

    def _ends(self, index: int) -> tuple[str, int | str, int | str]:
        wiring, cluster = self._wiring, self._wiring.cluster
        if cluster.fabric and index >= wiring.first_wire:
            wire = cluster.fabric.wires[index - wiring.first_wire]
            return "wire", wire.source, wire.target
        near: int | str
        if index >= wiring.first_inside:
            rank = (index - wiring.first_inside) // 2
            kinds, near = ("interconnect", "interconnect"), f"GPU {rank}"
            far: int | str = cluster.node_of[rank]
        else:
            kinds, near = ("up", "down"), index // 2
            far = cluster.fabric.vertex(index // 2) if cluster.fabric else "core"
            if near == wiring.hub:
                kinds, near = ("hub", "hub"), "hub"
        return (kinds[1], far, near) if index % 2 else (kinds[0], near, far)

    def _settle(self) -> None:
        _spread(self._pending.items(), self._carried)
        self._pending.clear()


def _spread(amounts: Iterable[tuple[Load, float]], totals: list[float]) -> None:
    for load, size in amounts:
        for link, weight in load.carried.items():
            totals[link] += weight * size
