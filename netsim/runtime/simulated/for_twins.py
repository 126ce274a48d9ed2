"""A collective's sizes and results where only the leaders among its members have called it."""

from typing import Any

import numpy as np

from netsim.network.mirrors import Unequal
from netsim.runtime.collectives import Call, results
from netsim.runtime.payload import size_of

Members = dict[int, int]  # for each rank that takes part, its leader's


def sizes_of(calls: dict[int, Call], ring: Members) -> int | np.ndarray:
    """As the network takes them. `ring` is in the ring's order."""
    first = next(iter(calls.values()))
    if first.kind == "all_to_all" and first.shared:
        return len(ring) * np.array([size_of(calls[leader].payload) for leader in ring.values()])
    if first.kind == "all_to_all":
        rows = {
            rank: [size_of(call.payload.get(to)) for to in ring] for rank, call in calls.items()
        }
        for row in rows.values() if len(calls) < len(ring) else ():
            _require_alike(first, ring, dict(zip(ring, row, strict=True)))
        return np.array([rows[leader] for leader in ring.values()])
    sizes = {rank: call.size for rank, call in calls.items()}
    if first.kind == "all_gather" and len(set(sizes.values())) > 1:
        return np.array([sizes[leader] for leader in ring.values()])
    return max(sizes.values())


def results_of(calls: dict[int, Call], members: Members) -> dict[int, Any]:
    """What each leader gets. `members` is in rank order, and the payloads have no values."""
    first = next(iter(calls.values()))
    if first.kind in ("all_gather", "all_to_all"):
        sent = {by: calls[leader].payload for by, leader in members.items()}
        if all(call.shared for call in calls.values()):
            return dict.fromkeys(calls, sent)
        if first.kind == "all_gather":
            return {rank: dict(sent) for rank in calls}
        return {to: {by: each[to] for by, each in sent.items() if to in each} for to in calls}
    if first.kind == "reduce_scatter":
        pieces = dict(zip(members, first.payload.tensor_split(len(members)), strict=True))
        if len(first.payload) % len(members):
            _require_alike(first, members, {rank: size_of(each) for rank, each in pieces.items()})
        return {rank: pieces[rank] for rank in calls}
    return results(calls)


def _require_alike(call: Call, members: Members, sizes: dict[int, int]) -> None:
    if any(sizes[rank] != sizes[leader] for rank, leader in members.items()):
        raise Unequal((call.group.scope.gpus[rank] for rank in sizes), sizes.values())
