"""A worker's stage of a model: its weights, its passes and what crosses its borders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from netsim.compression.channel import Channel
from netsim.compression.choices import Choice
from netsim.parallel.passes import output_shapes, passes_for
from netsim.parallel.updates import check_sliceable, mean_loss, step_part, summed
from netsim.runtime.gpu import Gpu
from netsim.runtime.memo import by_identity
from netsim.training.memory import staged
from netsim.training.pace import stage_seconds
from netsim.training.replica import Part, Tie
from netsim.training.shapes import shape_tensor
from netsim.training.stage_model import Flight, StageModel, Tensors
from netsim.training.stages import Cut
from netsim.training.task import surveyed

_SHAPE = "unusual shape"


@dataclass(frozen=True)
class Place:
    """Where a worker stands."""

    stage: int  # the position in the pipeline
    slices: tuple[int, ...]  # the ranks that compute the stage together, this one included
    # This slice's rank at each stage. Without fixed neighbours, all workers share each batch.
    line: Sequence[int] | None = None
    optimizer_shards: int = 1


class Stage:
    """Makes `worker.params` the weights of its place. Create it before anything else.

    Attributes:
        batches: The batches in a step: the task's `accumulate`.
    """

    def __init__(
        self, gpu: Gpu, cut: Cut, place: Place, in_flight: int, recompute: bool, compress: Choice
    ) -> None:
        self.cut = cut
        self.place = place
        self.first = place.stage == 0
        self.last = place.stage == cut.depth - 1
        self.batches = cut.workload.accumulate
        self._depth = cut.depth
        self._gpu = gpu
        self._worker = gpu.worker
        self._piece = place.slices.index(gpu.worker.rank)
        self._recompute = recompute or cut.workload.recompute
        self._channel = Channel(gpu.worker, compress)
        if cut.tensor > 1:
            remedy = "pipeline(tensor=1)"
            gpu.once("sliced", partial(check_sliceable, gpu, "tensor parallelism", remedy))
            if gpu.learner and not surveyed(gpu.learner.task).even:
                raise ValueError(
                    "tensor parallelism needs batches of one shape; pad train's to one length and "
                    f"give its DataLoader drop_last=True, or use {remedy}"
                )
        gpu.hold(self._part(in_flight, recompute))
        self._model = None
        if gpu.learner is not None:
            self._model = StageModel(gpu.learner, gpu.replica, cut, place.stage)
        hosted = cut.hosted(place.stage)
        self._passes = {s: passes_for(gpu, cut, s, self._model, place.slices) for s in hosted}
        self._times = {stage: stage_seconds(cut, stage, gpu.device) for stage in hosted}
        self._losses: list[torch.Tensor] = []

    def number_of(self, chunk: int) -> int:
        """Which of the cut's stages this worker's chunk is."""
        return self.place.stage + chunk * self._depth

    async def begin(self) -> None:
        """Begins a step."""
        await self._gpu.begin_step()
        self._losses = []

    def end(self) -> None:
        """Counts it."""
        self._gpu.end_step(mean_loss(self._losses))

    async def forward(
        self, number: int, arrived: Tensors, chunk: int = 0
    ) -> tuple[Flight, Tensors]:
        """The forward pass of the step's micro-batch of that number, and what it hands on."""
        batch, within = divmod(number, self.cut.microbatches)
        stage = self.number_of(chunk)
        self._gpu.replica.mid_step = True
        flight = Flight(stage, self._gpu.first_batch + batch, within, arrived)
        keep, label = not self._recompute, f"forward {number}"
        outputs = await self._passes[stage].forward(flight, keep, self._times[stage][0], label)
        if flight.loss is not None:
            self._losses.append(flight.loss)
        return flight, outputs

    async def backward(self, flight: Flight, grads: Tensors) -> Tensors:
        """The backward pass of a micro-batch, and the gradients that it hands back."""
        label = f"backward {flight.batch % self.batches * self.cut.microbatches + flight.number}"
        passes, (forward, backward) = self._passes[flight.stage], self._times[flight.stage]
        if self._recompute:
            flight.again = True
            await passes.forward(flight, True, forward, label)
        return await passes.backward(flight, grads, backward, label)

    async def pack(self, tensors: Tensors, gradients: bool, chunk: int = 0) -> list[Any]:
        """What travels. Slices hold the same tensor, so each sends only its share of it."""
        if self.cut.tensor > 1 and not self.cut.sequence_parallel:
            tensors = [self._share_of(tensor) for tensor in tensors]
        payload = [await self._channel.pack(t) if t.is_floating_point() else t for t in tensors]
        if self._model and self.cut.tensor == 1:
            likes = output_shapes(self.cut, self.number_of(chunk) - gradients, gradients)
            return [self._with_shape(*each) for each in zip(payload, tensors, likes, strict=True)]
        return payload

    async def unpack(self, payload: list[Any], gradients: bool, chunk: int = 0) -> Tensors:
        """The activations from the stage before, or the gradients from the stage after."""
        likes = output_shapes(self.cut, self.number_of(chunk) - (not gradients), gradients)
        if self.cut.tensor > 1:
            own = self._channel.unpack(payload[0], self._share_of(likes[0]))
            if self.cut.sequence_parallel:
                return [own]
            pieces = await self._worker.all_gather(own, group=self.place.slices)
            return [torch.cat([*pieces.values()]).view(likes[0].shape)] if self._model else likes
        return [self._unpacked(*pair) for pair in zip(payload, likes, strict=True)]

    def take_gradient(self) -> torch.Tensor:
        """The flat sum of the gradients of the step's micro-batches."""
        self._gpu.replica.mid_step = False
        return self._model.take_gradient() if self._model else self._gpu.shape_only_gradient()

    async def tie(self, grads: torch.Tensor, ranks: Sequence[Sequence[int]], copies: int) -> None:
        """Adds up the gradients of tied weights among the `ranks` of the stages that use them."""
        for name, stages in self.cut.tied.items():
            if self.place.stage in stages:
                where, group = self._worker.slices[name], _joined(ranks, stages)
                grads[where] = await summed(self._worker, grads[where] / copies, group)

    async def sum_norms(self, grads: torch.Tensor) -> None:
        """Adds up the norms' gradients, where each slice has that of its own tokens only."""
        if self.cut.sequence_parallel:
            places = [self._worker.slices[name] for name in self.cut.unsliced(self.place.stage)]
            own = torch.cat([grads[place] for place in places])
            total = await summed(self._worker, own, self.place.slices)
            sizes = [place.stop - place.start for place in places]
            for place, values in zip(places, total.split(sizes), strict=True):
                grads[place] = values

    async def update(self, grads: torch.Tensor, group: Sequence[int], copies: int) -> None:
        """The optimizer's step. `group` holds the whole model, with `copies` of this part."""

        def squares(own: torch.Tensor) -> torch.Tensor:
            counted = own.clone()
            for name, where in self._worker.slices.items():
                if where.stop > where.start and self.cut.repeats(name, stage, self._piece):
                    counted[where] = 0
            return counted.square().sum() / copies

        stage = self.place.stage
        await step_part(self._gpu, grads, group, squares, 1 / self.place.optimizer_shards)

    def _with_shape(self, packed: Any, tensor: torch.Tensor, like: torch.Tensor) -> Any:
        """Batches may differ in shape, which a compressed tensor doesn't show."""
        if tensor.shape == like.shape:
            return packed
        self._gpu.depends_on_values("its batches differ in shape, and so does what the stages send")
        return packed if packed is tensor else {_SHAPE: tuple(tensor.shape), "packed": packed}

    def _unpacked(self, payload: Any, like: torch.Tensor) -> torch.Tensor:
        if isinstance(payload, dict) and _SHAPE in payload:
            return self._channel.unpack(
                payload["packed"], shape_tensor(tuple(payload[_SHAPE]), like.dtype)
            )
        return self._channel.unpack(payload, like) if like.is_floating_point() else payload

    def _part(self, in_flight: int, recompute: bool) -> Part:
        cut, place, stage, piece = self.cut, self.place, self.place.stage, self._piece
        footprint = staged(cut, stage, piece, in_flight, recompute)
        width = cut.depth * cut.tensor
        stream, streams = self._gpu.stream(width if place.line else self._worker.size)
        return Part(
            layout=cut.layout(stage, piece),
            index=cache(partial(cut.index, stage, piece)),
            footprint=replace(footprint, optimizer=footprint.optimizer / place.optimizer_shards),
            stream=stream,
            streams=streams,
            number=stage * cut.tensor + piece,
            count=width if place.line else None,
            buffers=frozenset(key for layer in cut.hosted_layers(stage) for key in layer.buffers),
            ties=self._ties() if self._gpu.nested else (),
            optimizer_shards=place.optimizer_shards,
            staged=True,
        )

    def _ties(self) -> tuple[Tie, ...]:
        """Weights that other stages use too, and then those that every slice has whole."""
        cut, place = self.cut, self.place
        slices, line = cut.layout(place.stage, self._piece).slices, place.line or ()
        ties = [
            Tie((slices[name],), tuple(line[stage] for stage in stages))
            for name, stages in cut.tied.items()
            if line and place.stage in stages
        ]
        if whole := cut.unsliced(place.stage):
            ties.append(Tie(tuple(slices[name] for name in whole), place.slices))
        return tuple(ties)

    def _share_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.cut.sequence_parallel:
            return tensor.reshape(self.cut.tensor, -1, tensor.shape[-1])[self._piece]
        return tensor.reshape(self.cut.tensor, -1)[self._piece]


def microbatch_seconds(gpu: Gpu, cut: Cut, stage: int, recompute: bool) -> float:
    """What one micro-batch would take this GPU at a stage, forward and backward."""
    forward, backward = stage_seconds(cut, stage, gpu.device)
    return forward * (1 + (recompute or cut.workload.recompute)) + backward


@by_identity
def _joined(ranks: Sequence[Sequence[int]], stages: Sequence[int]) -> tuple[int, ...]:
    return tuple(rank for stage in stages for rank in ranks[stage])
