"""A volunteer in Learning@home: it serves its experts to all, and calls on everyone else's."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from netsim.parallel.experts.batch import Batch, Parcels, count_rows
from netsim.parallel.experts.placement import Key, Placement
from netsim.parallel.experts.values import ExpertPass, Leaves, Rows
from netsim.parallel.updates import mean_loss
from netsim.runtime.errors import PeerLost
from netsim.runtime.gpu import Gpu
from netsim.runtime.memo import by_identity
from netsim.runtime.worker import Worker
from netsim.training.layout import Layout
from netsim.training.replica import Replica

LEFT_OUT = "Experts that did not answer in time were left out; records['left_out'] has the share."
AWAY = "While a volunteer is away, the held-out loss sees its experts with their initial weights."
_REQUESTS = "experts"  # the tag of whatever one volunteer asks of another
_as_set = by_identity(frozenset)


class Host:
    """The weights on one volunteer. Each expert has an optimizer of its own."""

    def __init__(self, worker: Worker, in_flight: int) -> None:
        self.worker = worker
        self.gpu = Gpu(worker)
        self.place = Placement(self.gpu, range(worker.size), in_flight)
        self.layers = range(self.place.shape.layers)
        self._updates = [0 for _ in self.layers]
        self._backups: dict[int, torch.Tensor] = {}
        self._optimized: dict[Key | None, Replica] = {}

    async def serve(self) -> None:
        """Answer requests for as long as the run lasts, in the order in which they come."""
        worker = self.worker
        while True:
            sender, (kind, *request) = await worker.recv_any(tag=_REQUESTS)
            if kind == "mix":
                worker.params[self.place.shared].lerp_(request[0], 0.5)
            elif kind == "keep":
                self._backups[sender] = request[0]
            elif kind == "join":
                state = worker.params[self.place.shared], self._backups.get(sender)
                worker.send(state, sender, tag="join")
            else:
                worker.spawn(self._answer(sender, kind, *request), linger=True)

    async def mix(self) -> None:
        """Send the shared weights to a random peer, which averages them with its own."""
        worker = self.worker
        if others := len(peers := worker.peers) - 1:
            turn = worker.seed("mix", worker.rank, worker.steps) % others
            peer = peers[turn + (peers[turn] >= worker.rank)]
            with suppress(PeerLost):
                await worker.send(("mix", worker.params[self.place.shared]), peer, tag=_REQUESTS)

    async def back_up(self) -> None:
        """Leave a copy of the experts with the next rank."""
        worker, keeper = self.worker, (self.worker.rank + 1) % self.worker.size
        with suppress(PeerLost):
            await worker.send(("keep", worker.params[self.place.own]), keeper, tag=_REQUESTS)

    async def rejoin(self) -> None:
        """Download the shared weights, and the experts' copy if there still is one."""
        worker = self.worker
        for peer in sorted(worker.peers, key=lambda rank: (rank - worker.rank) % worker.size)[1:]:
            worker.send(("join",), peer, tag=_REQUESTS)
            with suppress(PeerLost):
                shared, own = await worker.recv(peer, tag="join")
                worker.params[self.place.shared] = shared
                if own is not None:
                    worker.params[self.place.own] = own
                return

    def step(self, key: Key | None, grads: torch.Tensor) -> None:
        """The optimizer's step for one expert, or with None for the shared weights."""
        learner = self.gpu.learner
        if learner is not None:
            if key not in self._optimized:
                layout, params = self._weights(key)
                self._optimized[key] = Replica(self.worker.rank, layout, params=params)
            learner.step([(self._optimized[key], grads, self.worker.progress, True)])

    def _weights(self, key: Key | None) -> tuple[Layout, torch.Tensor]:
        if key is None:
            return self.place.shared_layout, self.worker.params[self.place.shared]
        return self.place.layouts[key], self.worker.params[self.place.spans[key]]

    async def _answer(
        self, sender: int, kind: str, number: int, layer: int, tokens: Rows, grads: Rows | None
    ) -> None:
        """A host keeps nothing between requests, so a backward one repeats the forward pass."""
        place, pace = self.place, self.place.pace
        seconds, updating = pace.forward, 0.0
        if grads is not None:
            seconds = pace.backward + (0 if place.workload.recompute else pace.forward)
            updating = sum(place.update_seconds(place.spans[layer, expert]) for expert in tokens)
        seconds = seconds * place.row_share * count_rows({sender: tokens}) + updating
        answer = await self.gpu.compute(
            seconds, f"experts {kind}", lambda: self._run(layer, tokens, grads)
        )
        self.worker.send(answer, sender, tag=(kind, number, layer))

    def _run(self, layer: int, tokens: Rows, grads: Rows | None) -> tuple[int, Rows]:
        learner, version = self.gpu.learner, self._updates[layer]
        self._updates[layer] += grads is not None
        if learner is None:
            return version, tokens
        answers = {}
        for expert, rows in tokens.items():
            weights = Leaves(learner, *self._weights((layer, expert)))
            done = ExpertPass(weights, (layer, expert), {0: rows})
            if grads is None:
                answers[expert] = done.outputs()[0]
            else:
                answers[expert] = done.backward({0: grads[expert]})[0]
                self.step((layer, expert), weights.grads())
        return version, answers


@dataclass
class _Call:
    """What a layer's experts were sent in the forward pass, and how often each host had stepped."""

    tokens: Parcels
    versions: dict[int, int]


class Trainer:
    """Takes batches through everyone's experts, one at a time. A volunteer runs several."""

    def __init__(self, host: Host, timeout: str | float) -> None:
        self.host = host
        self.gpu = host.gpu
        self.worker = host.worker
        self.timeout = timeout
        self._batches: list[Batch] = []
        self._calls: dict[int, _Call] = {}
        self._staleness: list[int] = []
        self._unanswered = 0

    async def batches(self) -> AsyncIterator[Batch]:
        """Begins a step, and gives the batches that the task averages into it."""
        await self.gpu.begin_step()
        self._batches, self._staleness, self._unanswered = [], [], 0
        for _ in range(self.host.place.workload.accumulate):
            self._batches.append(Batch(self.gpu, self.host.place))
            yield self._batches[-1]

    def absent(self, layer: int) -> list[int]:
        """The layer's experts whose hosts are known to be gone."""
        place, peers = self.host.place, _as_set(self.worker.peers)
        return [e for e in range(place.shape.experts) if place.host(layer, e) not in peers]

    async def forward(self, layer: int, tokens: Parcels) -> Parcels:
        """The answers of the hosts that reply in time."""
        requests = {rank: (rows, None) for rank, rows in tokens.items()}
        versions, answers = await self._ask("forward", layer, requests)
        self._calls[layer] = _Call(tokens, versions)
        return answers

    async def backward(self, layer: int, grads: Parcels) -> Parcels:
        """Has the experts update themselves; gives the tokens' gradients that come in time."""
        call = self._calls.pop(layer)
        requests = {rank: (call.tokens[rank], rows) for rank, rows in grads.items()}
        versions, answers = await self._ask("backward", layer, requests)
        self._staleness += [max(0, now - call.versions[rank]) for rank, now in versions.items()]
        self._unanswered += count_rows(call.tokens) - count_rows(answers)
        return answers

    async def step(self) -> None:
        """Update the shared weights, and record how the experts served."""
        worker, place, batches = self.worker, self.host.place, self._batches

        def work() -> None:
            self.host.step(None, torch.stack([batch.grads for batch in batches]).mean(0))

        await self.gpu.compute(place.update_seconds(place.shared), "step", work)
        self.gpu.end_step(mean_loss([batch.loss for batch in batches]))
        worker.record(
            staleness=sum(self._staleness) / max(1, len(self._staleness)),
            left_out=self._unanswered / (len(batches) * place.shape.layers * place.rows),
        )
        if self._unanswered:
            self.gpu.note(LEFT_OUT)
        if self.gpu.learner and len(worker.peers) < worker.size:
            self.gpu.note(AWAY)

    async def _ask(
        self, kind: str, layer: int, requests: dict[int, Any]
    ) -> tuple[dict[int, int], Parcels]:
        worker, number = self.worker, self._batches[-1].number
        replies = {}
        for rank, request in requests.items():
            worker.send((kind, number, layer, *request), rank, tag=_REQUESTS)
            replies[rank] = worker.recv(rank, tag=(kind, number, layer), timeout=self.timeout)
        versions, answers = {}, {}
        for rank, reply in replies.items():
            with suppress(TimeoutError, PeerLost):
                versions[rank], answers[rank] = await reply
        return versions, answers
