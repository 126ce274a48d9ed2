"""A swarm's peer that moves to the stage where it is needed most."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from netsim.compression.choices import Choice
from netsim.parallel.peer import Peer
from netsim.parallel.teams import Teams
from netsim.runtime.errors import PeerLost
from netsim.runtime.handles import Handle
from netsim.runtime.worker import Worker
from netsim.training.memory import staged

LEAST_GAIN = 1.05  # of a move, so that noise in the links' estimates sends nobody to and fro

Rates = Mapping[int, Sequence[float]]  # each peer's micro-batches a second, at each stage


class MovingPeer(Peer):
    """Each note says where its writer serves, so all work out the same moves from the notes."""

    def __init__(
        self,
        worker: Worker,
        stages: int,
        microbatches: int,
        recompute: bool,
        compress: Choice,
        resend: bool,
        every: int,
    ) -> None:
        super().__init__(worker, stages, microbatches, recompute, compress, resend)
        self._every = every
        self._fitting = {number for number in range(stages) if self._fits(number)} | {self._number}
        self._moves: dict[int, int] = {}  # the stages that peers are on their way to
        self._download: Handle[Any] | None = None
        self._compared = 0  # times in this step
        self._placed = not worker.returned
        # By step, each rank's stage in the checkpoints. Like them, it outlasts a restart.
        first = {rank: number for number, team in enumerate(self._teams) for rank in team}
        self._saved: dict[int, dict[int, int]] = self._gpu.once("saved stages", lambda: {0: first})
        self._gpu.vacate()
        if self._placed:
            self._take(self._saved[worker.steps][worker.rank])
            for later in [step for step in self._saved if step > worker.steps]:
                del self._saved[later]

    def checkpoint(self) -> None:
        super().checkpoint()
        if self._placed:
            self._saved.setdefault(self._worker.steps, {})[self._worker.rank] = self._number

    async def admit(self) -> None:
        """A newcomer learns its stage from the notes, and downloads it then."""
        self._compared = 0
        await self._gpu.admit_without_download()

    async def compare_notes(self) -> list[int]:
        while True:
            await self._arrive()
            waiting = await super().compare_notes()
            if waiting or not self._moves:
                return waiting

    def _fits(self, number: int) -> bool:
        footprint = staged(self._cut, number, 0, self._in_flight[number], self._recompute)
        return footprint.least <= (self._gpu.device.memory or math.inf)

    def _note(self) -> tuple[Any, ...]:
        stages = range(self._cut.stages)
        rates = [(number in self._fitting) / max(self._cost(number), 1e-12) for number in stages]
        return *super()._note(), self._number if self._placed else None, rates

    def _serving(self, notes: Mapping[int, Any]) -> Teams:
        worker, stages = self._worker, range(self._cut.stages)
        teams = [tuple(rank for rank, note in notes.items() if note[2] == s) for s in stages]
        for number in stages:
            if not teams[number]:
                raise self._restart_with(self._saved_by(number))
        rates = {rank: note[3] for rank, note in notes.items()}
        newcomers = [rank for rank, note in notes.items() if note[2] is None]
        self._moves = placements(teams, rates, newcomers)
        if not (self._moves or self._compared or worker.steps % self._every):
            self._moves = best_move(teams, rates)
        self._compared += 1
        self._teams = [tuple(rank for rank in team if rank not in self._moves) for team in teams]
        self._start_downloads()
        return self._teams

    def _saved_by(self, number: int) -> list[int]:
        """The ranks that have this stage in the latest checkpoint that is complete."""
        latest = max(step for step, each in self._saved.items() if len(each) == self._worker.size)
        return [rank for rank, saved in self._saved[latest].items() if saved == number]

    def _start_downloads(self) -> None:
        worker = self._worker
        tag = "stage", worker.steps, self._compared
        for turn, (mover, number) in enumerate(self._moves.items()):
            donor = self._teams[number][turn % len(self._teams[number])]
            if worker.rank == donor:
                state = worker.params, worker.buffers, self._gpu.optimizer_state
                worker.send(state, mover, tag=tag)
            elif worker.rank == mover:
                self._download = worker.recv(donor, tag=tag)

    async def _arrive(self) -> None:
        """If its donor is lost, it stays where it was."""
        worker, download = self._worker, self._download
        self._download = None
        if download is None:
            return
        with suppress(PeerLost):
            params, buffers, optimizer_state = await download
            self._gpu.vacate()
            self._take(self._moves[worker.rank])
            worker.params = params
            worker.buffers = buffers
            self._gpu.optimizer_state = optimizer_state
            self._placed = True


def placements(teams: Teams, rates: Rates, newcomers: Sequence[int]) -> dict[int, int]:
    """For each newcomer in turn, the slowest stage that it can serve."""
    totals, chosen = _totals(teams, rates), {}
    for rank in newcomers:
        possible = (number for number, rate in enumerate(rates[rank]) if rate)
        number = chosen[rank] = min(possible, key=totals.__getitem__)
        totals[number] += rates[rank][number]
    return chosen


def best_move(teams: Teams, rates: Rates) -> dict[int, int]:
    """The peer that helps the slowest stage most, and that stage; or none."""
    totals = _totals(teams, rates)
    slowest = totals.index(min(totals))
    after = {
        rank: min(totals[number] - rates[rank][number], totals[slowest] + rates[rank][slowest])
        for number, team in enumerate(teams)
        for rank in team
    }
    best = max(after, key=after.__getitem__)
    return {best: slowest} if after[best] > LEAST_GAIN * totals[slowest] else {}


def _totals(teams: Teams, rates: Rates) -> list[float]:
    return [sum(rates[rank][number] for rank in team) for number, team in enumerate(teams)]
