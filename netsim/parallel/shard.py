"""A worker's piece of every layer, as ZeRO and FSDP keep it."""

from collections.abc import Mapping
from functools import cache, partial
from itertools import accumulate

import torch

from netsim.parallel.updates import mean_loss, needs_matrices, step_part
from netsim.runtime.gpu import Gpu
from netsim.runtime.handles import Handle
from netsim.runtime.worker import Worker
from netsim.training.layout import Layout
from netsim.training.memory import sharded
from netsim.training.randomness import keyed_seed, seed_globals
from netsim.training.replica import Part
from netsim.training.shapes import shape_tensor
from netsim.training.sharding import Sharding
from netsim.training.stages import nearest_divisor


class Shard:
    """Makes `worker.params` this worker's piece. Create it before anything else.

    Any model can be sharded, since its layers are never called one by one: each takes its share of
    the time as it arrives, and torch computes the pass once the last is there.

    Attributes:
        units: The numbers of the runs of weights that are gathered together, about one a layer.
        group: The ranks that hold one copy of the model between them.
        copies: The ranks that hold this same piece, one in each group.
        batches: Those that this worker takes in a step.
    """

    def __init__(self, worker: Worker, stage: int, prefetch: int, group_size: int | None) -> None:
        gpu, members = Gpu(worker, own_batches=True), group_size or worker.size
        if worker.size % members:
            whose = "a replica's" if gpu.nested else "the cluster's"
            raise ValueError(
                f"group_size={members} must divide {whose} {worker.size} GPUs; "
                f"try group_size={nearest_divisor(worker.size, members)}"
            )
        workload, task, member = gpu.workload, gpu.task, worker.rank % members

        def share_out() -> Sharding:
            whole = task is not None and needs_matrices(task) is not None
            return Sharding.of(workload.layout, members, whole)

        self._gpu = gpu
        self._worker = worker
        self._learner = gpu.learner
        self._sharding = sharding = gpu.once(("sharding", members), share_out)
        self._ends = [0, *accumulate(map(len, sharding.owned(member)))]
        self._stream, self._streams = gpu.stream(1)
        self.units = range(len(sharding.units))
        self.batches = gpu.pace.accumulate
        self._mean_batches = self.batches / worker.batch_weight
        group = range(worker.rank - member, worker.rank - member + members)
        copies = range(member, worker.size, members)
        self.group = gpu.once(group, partial(tuple, group))
        self.copies = gpu.once(copies, partial(tuple, copies))
        if stage > 1 and self.batches != (first := gpu.batches_of(self.group[0])):
            raise ValueError(
                f"fsdp's stage {stage} communicates in every pass, so accumulate must be the same "
                f"within a group, but one has both {first} and {self.batches}. Use stage=1, or a "
                "group_size= that keeps unequal GPUs apart"
            )
        size, largest = self._ends[-1], max(map(len, sharding.units))
        layout = Layout.of({"all": (size,)})
        if gpu.learner or gpu.nested:  # otherwise nobody looks at the parameters
            layout = gpu.once(("shard", members, member), partial(sharding.member_layout, member))
        part = Part(
            layout=layout,
            index=cache(partial(sharding.index, member)),
            footprint=sharded(workload, size / workload.parameters, stage, largest, prefetch),
            stream=self._stream,
            streams=self._streams,
            number=member,
            count=members,
        )
        gpu.hold(part)
        if sharding.bounds is None:
            gpu.shares_evenly(1, members, (len(unit) % members for unit in sharding.units))
        self._weights: dict[int, torch.Tensor] = {}
        self._grads: torch.Tensor | None = None  # that no reduction has taken yet
        self._losses: list[torch.Tensor] = []
        self._unused: set[int] = set()
        self._reductions: dict[int, list[Handle]] = {}  # by unit, one for each batch
        self._means: dict[int, Handle[torch.Tensor]] = {}  # by unit, over all groups
        if self._learner and self._learner.stateful:
            buffers = self._learner.initial.buffers
            gpu.replica.buffers = {key: buffer.clone() for key, buffer in buffers.items()}

    async def begin(self) -> None:
        """Begins a step."""
        await self._gpu.begin_step()
        self._losses = []
        self._reductions = {unit: [] for unit in self.units}
        self._means = {}

    def gather(self, unit: int) -> Handle[dict[int, torch.Tensor]]:
        """Starts to collect a unit's weights from the group."""
        start, stop = self._ends[unit : unit + 2]
        own = self._worker.params[start:stop] if self._learner else self._shape_only(stop - start)
        return self._worker.all_gather(own, group=self.group, shared=True)

    async def forward(self, unit: int, pieces: Mapping[int, torch.Tensor] | None) -> None:
        """The forward pass through a unit: with the gathered weights, or those that it has."""
        work = None
        if self._learner:
            if pieces is not None:
                self._weights[unit] = torch.cat(list(pieces.values()))
            work = self._pass if unit == self.units[-1] else None
        await self._gpu.compute(self._gpu.pace.forward * self._share(unit), "forward", work)

    async def backward(self, unit: int) -> None:
        """The backward pass through a unit."""
        await self._gpu.compute(self._gpu.pace.backward * self._share(unit), "backward")

    def reduce(self, unit: int, last: bool) -> None:
        """Starts to average a unit's gradient over the group, each piece to its owner.

        In the step's `last` batch, the owners go on to average their pieces between the groups.
        """
        worker, run = self._worker, self._sharding.units[unit]
        if self._grads is None:
            grads: torch.Tensor = self._gpu.shape_only_gradient(len(run))
        else:
            grads = self._grads[run.start : run.stop].clone()
            self._grads[run.start : run.stop] = 0
        handle: Handle
        if self._sharding.bounds is None:
            handle = worker.reduce_scatter(grads, group=self.group)
        else:  # the pieces are uneven
            pieces = {rank: self._sharding.piece(run, k) for k, rank in enumerate(self.group)}
            parcels = {rank: grads[piece.start : piece.stop] for rank, piece in pieces.items()}
            handle = worker.all_to_all(parcels, group=self.group)
        self._reductions[unit].append(handle)
        if last and len(self.copies) > 1:
            self._means[unit] = worker.spawn(self._between_groups(unit))

    async def gradient(self) -> torch.Tensor:
        """This worker's piece of the mean gradient, once every reduction has ended."""
        pieces = [
            await (self._means[unit] if self._means else self._within_group(unit))
            for unit in reversed(self.units)
        ]
        self._weights, self._grads = {}, None
        return torch.cat(pieces[::-1]) if self._learner else self._worker.params

    async def step(self, grads: torch.Tensor) -> None:
        """The optimizer's step on this piece."""
        replica = self._gpu.replica
        if self._learner:
            absent = {i for i, size in enumerate(replica.layout.sizes) if not size}
            replica.unused = self._unused | absent
        await step_part(self._gpu, grads, self.group, lambda own: own.square().sum())
        self._gpu.end_step(mean_loss(self._losses))

    async def _within_group(self, unit: int) -> torch.Tensor:
        """This worker's piece of a unit's gradient, weighed for the mean between the groups."""
        pieces = [await handle for handle in self._reductions[unit]]
        if not self._learner:
            return self._gpu.shape_only_gradient(self._ends[unit + 1] - self._ends[unit])
        if self._sharding.bounds is not None:
            pieces = [torch.stack([*parcels.values()]).mean(0) for parcels in pieces]
        return torch.stack(pieces).sum(0) / self._mean_batches

    async def _between_groups(self, unit: int) -> torch.Tensor:
        piece = await self._within_group(unit)
        return await self._worker.all_reduce(piece, group=self.copies) if piece.numel() else piece

    def _pass(self) -> None:
        learner = self._learner
        assert learner is not None
        flat = torch.cat([self._weights[unit] for unit in self.units])
        if learner.skipping:
            loss, grads, unused = learner.blank_pass(flat)
        else:
            number = self._gpu.first_batch + len(self._losses)
            batch = learner.shards(self._streams).batch(self._stream, number)
            seed_globals(keyed_seed(learner.seed, "pass", self._stream, number), learner.device)
            loss, grads, unused = learner.passes.single(flat, batch, self._gpu.replica.buffers)
        self._unused = self._unused & unused if self._losses else unused
        self._grads = grads if self._grads is None else self._grads + grads
        self._losses.append(loss)

    def _share(self, unit: int) -> float:
        return len(self._sharding.units[unit]) / self._sharding.layout.size

    def _shape_only(self, size: int) -> torch.Tensor:
        return shape_tensor((size,), self._gpu.workload.dtype)
