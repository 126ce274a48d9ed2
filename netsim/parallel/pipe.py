"""A stage with fixed neighbours, in a grid of replicas, stages and slices."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product

import torch

from netsim import checks
from netsim.compression.choices import Choice
from netsim.parallel.stage import Place, Stage
from netsim.parallel.updates import check_sliceable
from netsim.runtime.gpu import Gpu
from netsim.runtime.worker import Worker
from netsim.training.degrees import degrees
from netsim.training.schedule import lead, passes
from netsim.training.stage_model import Flight
from netsim.training.stages import Cut, cut_model, micro_chain, portion


class Pipe:
    """One worker's place in a pipeline, from which to write a schedule. Create it first of all.

    It makes `worker.params` the stage's weights. Neighbouring ranks are slices of one stage, then
    come the next stages, then the next replica. The arguments are those of `algorithms.pipeline`.

    Args:
        in_flight: The most micro-batches that the first stage holds between their forward and
            their backward pass, for the memory that it needs. Each later stage holds one fewer. By
            default, every stage holds all of a batch. With `interleave`, any number stands for what
            Megatron's schedule holds.

    Attributes:
        stage: This worker's, from 0.
        stages: The length of the pipeline.
        interleave: The chunks of layers that each stage has.
        microbatches: Those of one step, over all the batches that the task accumulates.
        copies: The ranks that hold these same weights, one in each replica.
    """

    def __init__(
        self,
        worker: Worker,
        *,
        microbatches: int = 1,
        stages: int | None = None,
        tensor: int = 1,
        replicas: int | None = None,
        balance: Sequence[int] | None = None,
        recompute: bool = False,
        compress: Choice = None,
        shard_optimizer: bool = False,
        in_flight: int | None = None,
        sequence_parallel: bool = False,
        interleave: int = 1,
    ) -> None:
        gpu = Gpu(worker)
        cut = grid(
            worker, microbatches, stages, tensor, replicas, balance, sequence_parallel, interleave
        )
        width = cut.depth * tensor
        first = worker.rank - worker.rank % width
        self.stage, piece = divmod(worker.rank - first, tensor)
        self.stages = cut.depth
        self.interleave = cut.interleave
        self.microbatches = cut.microbatches * cut.workload.accumulate
        self.copies = tuple(range(worker.rank - first, worker.size, width))
        self._worker = worker
        self._replica = range(first, first + width)
        self._line = [[rank] for rank in self._replica[piece::tensor]]
        self._before = first + (worker.rank - first - tensor) % width
        self._after = first + (worker.rank - first + tensor) % width
        self._last = cut.stages - 1
        self._flights: dict[tuple[int, int], Flight] = {}  # by micro-batch and chunk
        self._passes = 0  # backward, in this step
        self._sharded = shard_optimizer and len(self.copies) > 1
        if self._sharded:
            gpu.once("sharded", lambda: check_sliceable(gpu, "shard_optimizer", "pipeline()"))
            sizes = (cut.layout(*divmod(place, tensor)).size for place in range(width))
            gpu.shares_evenly(width, len(self.copies), (size % len(self.copies) for size in sizes))
        if tensor > 1:
            gpu.shares_evenly(1, tensor, _unlike_slices(cut))
        held = cut.microbatches * cut.interleave
        if in_flight is not None:
            held = max(1, min(held, checks.whole(in_flight, "in_flight") - self.stage))
            held = lead(cut, self.stage) if cut.interleave > 1 else held
        place = Place(
            stage=self.stage,
            slices=tuple(range(worker.rank - piece, worker.rank - piece + tensor)),
            line=self._replica[piece::tensor],
            optimizer_shards=len(self.copies) if self._sharded else 1,
        )
        self._stage = Stage(gpu, cut, place, held, recompute, compress)

    async def begin(self) -> None:
        """Begins a step."""
        self._passes = 0
        await self._stage.begin()

    async def forward(self, number: int, chunk: int = 0) -> None:
        """Receives a micro-batch from the stage before, computes, and sends to the stage after.

        With `interleave`, the last stage sends on to the first one's next `chunk`.
        """
        worker, stage = self._worker, self._stage
        if chunk not in range(self.interleave):
            raise ValueError(f"chunk={chunk!r} must be from 0 to {self.interleave - 1}")
        if (number, chunk) in self._flights or number not in range(self.microbatches):
            last = self.microbatches - 1
            raise ValueError(f"forward({number}): each micro-batch from 0 to {last} passes once")
        arrived, here = [], stage.number_of(chunk)
        if here > 0:
            payload = await worker.recv(self._before, tag=("forward", number, here))
            arrived = await stage.unpack(payload, False, chunk)
        self._flights[number, chunk], outputs = await stage.forward(number, arrived, chunk)
        if here < self._last:
            payload = await stage.pack(outputs, False, chunk)
            worker.send(payload, self._after, tag=("forward", number, here + 1))

    async def backward(self, number: int, chunk: int = 0) -> None:
        """Receives gradients from the stage after, computes, and sends to the stage before."""
        worker, stage = self._worker, self._stage
        if (number, chunk) not in self._flights:
            call = f"({number}, chunk={chunk!r})" if chunk else f"({number})"
            raise ValueError(f"backward{call} must follow forward{call}")
        grads, here = [], stage.number_of(chunk)
        if here < self._last:
            payload = await worker.recv(self._after, tag=("backward", number, here))
            grads = await stage.unpack(payload, True, chunk)
        grads = await stage.backward(self._flights.pop((number, chunk)), grads)
        self._passes += 1
        if here > 0:
            payload = await stage.pack(grads, True, chunk)
            worker.send(payload, self._before, tag=("backward", number, here - 1))

    async def step(self) -> None:
        """Ends the step: the replicas average their gradients, which are clipped and applied."""
        worker, stage = self._worker, self._stage
        if self._passes != self.microbatches * self.interleave:
            chunks = f" in each of {self.interleave} chunks" if self.interleave > 1 else ""
            raise ValueError(
                f"step() needs a backward pass for each of {self.microbatches} micro-batches"
                f"{chunks}, and there were {self._passes}"
            )
        grads = stage.take_gradient() / self.microbatches
        await stage.sum_norms(grads)
        await stage.tie(grads, self._line, 1)
        if self._sharded:
            await self._step_own_shard(grads)
        else:
            if len(self.copies) > 1:
                grads = await worker.all_reduce(grads, group=self.copies)
            await stage.update(grads, self._replica, 1)
        stage.end()

    async def _step_own_shard(self, grads: torch.Tensor) -> None:
        """ZeRO-1: each copy steps its share of the weights, and gathers the others'."""
        worker, copies = self._worker, self.copies
        own = portion(grads.numel(), len(copies), copies.index(worker.rank))
        shard = slice(own.start, own.stop)
        mean = torch.zeros_like(grads)
        mean[shard] = await worker.reduce_scatter(grads, group=copies)
        await self._stage.update(mean, range(worker.size), 1)
        shards = await worker.all_gather(worker.params[shard], group=copies)
        worker.params[:] = torch.cat(list(shards.values()))


def grid(
    worker: Worker,
    microbatches: int,
    stages: int | None,
    tensor: int,
    replicas: int | None,
    balance: Sequence[int] | None,
    sequence_parallel: bool,
    interleave: int,
) -> Cut:
    """The cut of the model that fills the workers with such a grid."""
    gpu = Gpu(worker)
    for name, count in (
        ("microbatches", microbatches),
        ("tensor", tensor),
        ("interleave", interleave),
    ):
        checks.whole(count, name)
    for name, given in ("stages", stages), ("replicas", replicas):
        checks.whole(1 if given is None else given, name)
    if balance is not None:
        check_balance(balance, "balance")
        stages = stages or max(1, len(balance) // interleave)
    workload, task = gpu.workload, gpu.task
    chain = gpu.once(("chain", microbatches), partial(micro_chain, workload, task, microbatches))
    whose = "a replica's" if gpu.nested else "the cluster's"
    stages, tensor, _ = degrees(workload, chain, worker.size, stages, tensor, replicas, whose)
    settings = (
        stages,
        tensor,
        microbatches,
        balance and tuple(balance),
        sequence_parallel,
        interleave,
    )
    return gpu.once(("cut", *settings), partial(cut_model, workload, task, *settings))


def _unlike_slices(cut: Cut) -> Iterator[int]:
    """Those whose weights differ in shape from the slice's before, as where heads don't divide."""
    for stage, piece in product(range(cut.depth), range(1, cut.tensor)):
        if cut.layout(stage, piece).shapes != cut.layout(stage, piece - 1).shapes:
            yield piece


def order(cut: Cut, stage: int, alternates: bool) -> Iterable[tuple[bool, int, int]]:
    """A stage's passes in one step, under 1F1B or else GPipe."""
    return passes(cut, lead(cut, stage) if alternates else cut.microbatches)


def check_balance(value: object, argument: str) -> None:
    """Refuses anything but a count of layers for each stage."""
    if not isinstance(value, tuple | list) or not value:
        raise TypeError(f"{argument} must list each stage's layers, such as (3, 2), not {value!r}")
    for count in value:
        checks.whole(count, f"each count in {argument}")
