"""Who serves which stage of a swarm, and which micro-batch. All peers find the same."""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from netsim.runtime.memo import by_identity

Teams = list[tuple[int, ...]]  # the ranks at each stage


def even_teams(step_times: Sequence[float], stages: int) -> Teams:
    """Equally many peers for each stage, and as far as that allows, equal speed."""
    teams: list[list[int]] = [[] for _ in range(stages)]
    speeds = [0.0] * stages
    for rank in sorted(range(len(step_times)), key=step_times.__getitem__):
        stage = min(range(stages), key=lambda each: (len(teams[each]), speeds[each]))
        teams[stage].append(rank)
        speeds[stage] += 1 / step_times[rank]
    return [tuple(sorted(team)) for team in teams]


def share_out(count: int, ranks: Iterable[int], costs: Mapping[int, float]) -> list[int]:
    slowest = max(costs.values(), default=0.0) or 1.0
    turns = {rank: costs.get(rank) or slowest for rank in ranks}
    ends = sorted((turn, place, rank) for place, (rank, turn) in enumerate(turns.items()))
    chosen = []
    for _ in range(count):
        end, place, rank = ends[0]
        chosen.append(rank)
        heapq.heapreplace(ends, (end + turns[rank], place, rank))
    return chosen


@by_identity
def stage_of(teams: Teams) -> dict[int, int]:
    return {rank: stage for stage, team in enumerate(teams) for rank in team}


@by_identity
def among(teams: Teams, ranks: Collection[int]) -> Teams:
    present = set(ranks)
    return [tuple(rank for rank in team if rank in present) for team in teams]


@by_identity
def read_notes(
    notes: Mapping[int, Any], microbatches: int
) -> tuple[dict[int, float], tuple[int, ...], list[int]]:
    """Each writer's seconds for a micro-batch, the writers, and the micro-batches still to do."""
    done = {number for note in notes.values() for number in note[1]}
    waiting = [number for number in range(microbatches) if number not in done]
    return {rank: note[0] for rank, note in notes.items()}, tuple(sorted(notes)), waiting


@by_identity
def routes_by_start(
    numbers: Sequence[int], teams: Teams, costs: Mapping[int, float]
) -> dict[int, dict[int, list[int]]]:
    """Each micro-batch's route, by the rank at which it starts."""
    shares = [share_out(len(numbers), team, costs) for team in teams]
    routes: dict[int, dict[int, list[int]]] = {}
    for number, *route in zip(numbers, *shares, strict=True):
        routes.setdefault(route[0], {})[number] = route
    return routes
