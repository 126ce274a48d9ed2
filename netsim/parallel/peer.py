"""One of several unreliable workers that serve the same stage."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from netsim.compression.choices import Choice
from netsim.parallel.buffers import weigh_buffers
from netsim.parallel.stage import Place, Stage, microbatch_seconds
from netsim.parallel.teams import (
    Teams,
    among,
    even_teams,
    read_notes,
    routes_by_start,
    share_out,
    stage_of,
)
from netsim.parallel.updates import summed
from netsim.runtime.errors import PeerLost
from netsim.runtime.gpu import Gpu
from netsim.runtime.handles import Handle
from netsim.runtime.routines import Routine
from netsim.runtime.worker import Worker
from netsim.training.stage_model import Tensors
from netsim.training.stages import cut_model, micro_chain

SMOOTHING = 0.5  # the weight of the latest step in a peer's estimate of its link

Caller = tuple[int, tuple[int, ...]]  # the rank that waits for an answer, and under which tag


class Peer:
    """One worker's place in a swarm. Create it before anything else.

    Attributes:
        microbatches: The numbers of a step's micro-batches.
    """

    def __init__(
        self,
        worker: Worker,
        stages: int,
        microbatches: int,
        recompute: bool,
        compress: Choice,
        resend: bool,
    ) -> None:
        self._gpu = gpu = Gpu(worker)
        if stages > worker.size:
            layers = len(micro_chain(gpu.workload, gpu.task, microbatches).layers)
            raise ValueError(
                f"stages={stages} is more than the cluster's {worker.size} GPUs; "
                f"try stages={min(layers, max(1, worker.size // 2))}, so that a stage has peers to "
                "spare"
            )
        arguments = gpu.workload, gpu.task, stages, 1, microbatches
        self._cut = cut = gpu.once("cut", partial(cut_model, *arguments))
        self._teams = gpu.once("teams", lambda: even_teams(gpu.step_seconds(), stages))
        self._worker = worker
        self.microbatches = range(microbatches * cut.workload.accumulate)
        self._recompute = recompute or resend
        self._compress = compress
        self._resend = resend
        self._in_flight = [
            1 if resend else math.ceil(len(self.microbatches) / len(team)) for team in self._teams
        ]
        self._seconds = [microbatch_seconds(gpu, cut, s, self._recompute) for s in range(stages)]
        self._take(stage_of(self._teams)[worker.rank])
        self._costs: dict[int, float] = {}  # each live peer's seconds for a micro-batch
        self._heard: tuple[int, ...] = ()  # those peers
        self._live = self._teams
        self._link: float | None = None  # seconds to send one message
        self._gaps: list[float] = []
        self._done: list[int] = []
        self._errands: list[Handle[Any]] = []
        self._count = self._calls = 0
        self._open = self._listening = False

    def checkpoint(self) -> None:
        """Saves its stage, or after a restart restores it."""
        self._worker.checkpoint(every=1)

    async def admit(self) -> None:
        """Begins a round. A newcomer downloads its stage from a mate."""
        await self._worker.admit(optimizer=True, group=self._teams[self._number])

    async def begin(self) -> None:
        """Begins a step, and from now on serves whoever asks."""
        await self._stage.begin()
        self._done, self._count, self._open = [], 0, True
        if self._gaps:  # the quickest send is the one that was least held up by others
            before = min(self._gaps) if self._link is None else self._link
            self._link, self._gaps = before + SMOOTHING * (min(self._gaps) - before), []
        if not self._listening:
            self._listening = True
            self._worker.spawn(self._listen())

    async def compare_notes(self) -> list[int]:
        """Tells everyone this peer's speed and progress. Gives the micro-batches still to do.

        Raises:
            PeerLost: A stage has lost its last peer, and with it its weights.
        """
        notes = await self._gpu.tell_everyone(self._note())
        self._costs, self._heard, waiting = read_notes(notes, len(self.microbatches))
        self._live = self._serving(notes)
        return waiting

    def routes(self, numbers: Sequence[int]) -> dict[int, list[int]]:
        """Of these micro-batches, those that start here, with the peer for each stage.

        That is the one which would finish it first.
        """
        return routes_by_start(numbers, self._live, self._costs).get(self._worker.rank, {})

    async def carry(self, number: int, route: Sequence[int]) -> None:
        """Takes a micro-batch from the first stage to the last and back."""
        if await self._pass(number, route, [], None) is not None:
            self._done.append(number)

    async def step(self) -> None:
        """Averages the gradients that the stage's peers have left, and takes the step."""
        worker, stage, self._open = self._worker, self._stage, False
        for errand in self._errands:  # whoever asked for these is gone
            if isinstance(errand, Routine) and not errand.settled:
                errand.cancel()
        self._errands = []
        worker.record(stage=self._number, microbatches=self._count)
        own, live = stage.take_gradient(), self._live[self._number]
        await weigh_buffers(worker, self._count, live)
        total = await summed(worker, torch.cat([own, own.new_full((1,), self._count)]), live)
        grads = total[:-1] / total[-1:].clamp(min=1)
        await stage.tie(grads, self._live, self._copies())
        await stage.update(grads, self._heard, self._copies())
        stage.end()

    def _take(self, number: int) -> None:
        """Serve this stage, with its initial weights."""
        self._number = number
        place, held = Place(number, (self._worker.rank,)), self._in_flight[number]
        self._stage = Stage(self._gpu, self._cut, place, held, self._recompute, self._compress)

    def _cost(self, number: int) -> float:
        """Its seconds for a micro-batch at that stage: of its device, or of its link."""
        messages = (number > 0) + (number < self._cut.stages - 1) * (1 + self._resend)
        return max(self._seconds[number], messages * (self._link or 0.0))

    def _note(self) -> tuple[Any, ...]:
        return self._cost(self._number), self._done

    def _serving(self, notes: Mapping[int, Any]) -> Teams:
        """Those who take micro-batches until the next notes."""
        live = among(self._teams, notes)
        for present, team in zip(live, self._teams, strict=True):
            if not present:
                raise self._restart_with(team)
        return live

    def _restart_with(self, team: Iterable[int]) -> PeerLost:
        """The restart waits for whichever of these is back first."""
        return PeerLost(min(team, key=self._gpu.back_at))

    def _copies(self) -> int:
        """The stage's peers that have stayed in this step so far."""
        return len(among(self._live, self._worker.peers)[self._number])

    async def _listen(self) -> None:
        worker = self._worker
        while True:
            sender, request = await worker.recv_any()
            if request is not None and self._open and request[0][0] == worker.steps:
                self._errands.append(worker.spawn(self._serve(sender, *request)))

    async def _serve(
        self, sender: int, tag: Any, number: int, route: Sequence[int], payload: list[Any]
    ) -> None:
        arrived = await self._stage.unpack(payload, False)
        grads = await self._pass(number, route, arrived, (sender, tuple(tag)))
        reply = None if grads is None else await self._stage.pack(grads, True)
        self._send(reply, sender, tuple(tag))

    async def _pass(
        self, number: int, route: Sequence[int], arrived: Tensors, caller: Caller | None
    ) -> Tensors | None:
        """The gradients for the stage before, or None if no way leads on."""
        stage = self._stage
        flight, outputs = await stage.forward(number, arrived)
        payload = [] if stage.last else await stage.pack(outputs, False)
        reply = [] if stage.last else await self._ask(number, route, payload)
        if reply is None:
            return None
        if self._resend and caller is not None:
            flight.arrived = await self._input_again(*caller)
        grads = await stage.backward(flight, await stage.unpack(reply, True))
        self._count += 1
        return grads

    async def _input_again(self, sender: int, tag: tuple[int, ...]) -> Tensors:
        self._worker.send([], sender, tag=tag)
        return await self._stage.unpack(await self._worker.recv(sender, tag=("again", *tag)), False)

    async def _ask(self, number: int, route: Sequence[int], payload: list[Any]) -> Any:
        worker, to = self._worker, route[self._number + 1]
        others: Sequence[int] = self._teams[self._number + 1]
        while True:
            self._calls += 1
            tag = worker.steps, self._calls
            self._send((tag, number, route, payload), to, None)
            try:
                if (
                    self._resend
                ):  # the first answer asks for the input, or says that there is no way
                    if await worker.recv(to, tag=tag) is None:
                        return None
                    self._send(payload, to, ("again", *tag))
                return await worker.recv(to, tag=tag)
            except PeerLost:
                others = [rank for rank in others if rank != to and rank in worker.peers]
                if not others:
                    return None
                to = share_out(number + 1, others, self._costs)[number]

    def _send(self, payload: Any, to: int, tag: Any) -> None:
        """An empty message goes first, so the gap between their arrivals is free of latency."""
        worker = self._worker

        async def time(first: Handle[None], second: Handle[None]) -> None:
            await first
            start = worker.now
            await second
            self._gaps.append(worker.now - start)

        worker.spawn(time(worker.send(None, to), worker.send(payload, to, tag=tag)))
