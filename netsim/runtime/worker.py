"""What an algorithm sees: one worker's weights, its compute and its peers."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from netsim import checks, units
from netsim.runtime.backend import Backend
from netsim.runtime.cheating import forge_gradient, forged_steps
from netsim.runtime.communicator import Communicator, Ranks, Value
from netsim.runtime.context import Context
from netsim.runtime.errors import PeerLost, blame
from netsim.runtime.job import Job
from netsim.runtime.quorum import train_to_quorum
from netsim.runtime.rounds import Rounds
from netsim.runtime.routines import Routine, Routines
from netsim.runtime.served import Served
from netsim.runtime.state import RoundTag, WorkerState
from netsim.training.buffers import read_buffers, write_buffers
from netsim.training.learner import TorchLearner
from netsim.training.pace import kernel_seconds
from netsim.training.randomness import keyed_seed

__all__ = ["PeerLost", "Worker"]


class Worker(Communicator):
    """One GPU's view of a run. Compute blocks; for communication, see `Communicator`.

    With shapes only, its tensors have no values, and everything else is the same.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._job = context.job
        self._state = context.state
        self._replica = context.state.replica

    @property
    def steps(self) -> int:
        """The batches that this worker has trained on. In lockstep, the run's step number."""
        self._job.glances += 1
        return self._state.steps

    def phase(self, period: int) -> int:
        """`steps % period`. Unlike reading `steps`, it lets a run on shapes skip its cycles."""
        return self._context.phase(checks.whole(period, "period"))

    @property
    def round_tag(self) -> Hashable:
        """A tag for messages that is new after each `admit`, and alike on all the members."""
        return RoundTag(self._state.round)

    @property
    def returned(self) -> bool:
        """Whether it has come back after a fault, with only the initial weights."""
        return self._state.returned

    @property
    def params(self) -> torch.Tensor:
        """The trainable weights as one flat tensor. Change it in place."""
        return self._job.learner.params(self._replica)

    @params.setter
    def params(self, value: torch.Tensor) -> None:
        self.params.copy_(value)

    @property
    def buffers(self) -> torch.Tensor:
        """A flat copy of the buffers that training changes, such as BatchNorm's statistics.

        Assign to it to change them. For most models it is empty.
        """
        return read_buffers(self._job.learner, self._replica)

    @buffers.setter
    def buffers(self, value: torch.Tensor) -> None:
        write_buffers(self._job.learner, self._replica, value)

    @property
    def grads(self) -> torch.Tensor:
        """The flat gradient of the latest batch."""
        self._context.backend.finish_pass()
        return self._context.latest("grads")

    @property
    def loss(self) -> torch.Tensor:
        """The loss on the latest batch."""
        return self._context.latest("loss")

    @property
    def slices(self) -> dict[str, slice]:
        """Where each named parameter lies in a flat tensor."""
        return self._replica.layout.slices

    def views(self, flat: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        """Named, shaped views of a flat tensor; by default, of `params`."""
        layout = self._replica.layout
        views = layout.views(self.params if flat is None else flat)
        return dict(zip(layout.names, views, strict=True))

    def buckets(self, size: str | float = "25 MiB") -> list[slice]:
        """Runs of parameters of about this size, in the order that `backward` finishes them.

        As in torch, they take a second copy of the gradient in the GPU's memory.
        """
        self._state.bucketed = self.size > 1
        item = self._job.setup.workload.gradient_dtype.itemsize
        return self._replica.layout.buckets(units.parse_bytes(size, "size"), item)

    @property
    def budget(self) -> int | None:
        """The run's steps per worker, or None if it is limited by time."""
        return self._job.budget.steps

    @property
    def progress(self) -> float:
        """The share of the budget at which the latest step stood."""
        self._job.glances += 1
        return self._state.share

    @property
    def spent(self) -> float:
        """The share of the budget that has been handed out, to any worker."""
        self._job.glances += 1
        context = self._context
        return context.agreed("spent", lambda: self._job.budget.share(context.backend.now()))

    @property
    def rate_factor(self) -> float:
        """The task's factor on the learning rate at `progress`."""
        return self._job.learner.rates.factor(self.progress)

    @property
    def samples(self) -> int:
        """The size of this worker's shard of the data; with shapes only, 1."""
        return self._context.samples()

    @property
    def batch_weight(self) -> float:
        """Its samples in a step ÷ the mean of all the workers': the factor for a weighted mean."""
        return self._context.batch_weight()

    @property
    def sites(self) -> tuple[tuple[int, ...], ...]:
        """The ranks, grouped by site. A run that reads this retimes only on the same grouping."""
        return self._context.sites()

    @property
    def training(self) -> bool:
        """Whether budget remains. Ask once a round, after the sync: the model is evaluated here."""
        return self._context.end_round()

    async def train(self, steps: int = 1, *, progress: tuple[float, float] | None = None) -> int:
        """Takes whole local steps, fewer if the budget ends, and says how many.

        An algorithm at its own pace may hand out the budget itself: the steps are then all taken,
        and span the shares of the budget from `progress[0]` to `progress[1]`.
        """
        wanted = checks.whole(steps, "steps", least=0)
        return await forged_steps(self._context, self._context.train(wanted, progress))

    async def train_to_quorum(
        self,
        steps: int,
        quorum: float,
        *,
        after: Awaitable[object] | None = None,
        shared: bool = False,
    ) -> dict[int, int]:
        """Takes local steps until this share of the workers has taken them all. Call `admit` first.

        From then on, a sync goes on where it stood when a member is lost, and waits for no timeout
        while the rest make a quorum. It ends with a roll call, `after` any sync that is under way.

        Returns:
            Each member's steps. `worker.steps` is the same for all afterwards. For `shared`, see
            `all_gather`.
        """
        wanted, share = checks.whole(steps, "steps"), checks.fraction(quorum, "quorum")
        context = self._context
        counts = await forged_steps(context, train_to_quorum(context, wanted, share, after))
        return counts if shared else counts.copy()

    async def forward(self) -> None:
        """The forward pass on the next batch. It counts as a step of the budget."""
        await self._context.forward()
        forge_gradient(self._context)

    async def backward(self, bucket: slice = slice(None)) -> torch.Tensor:
        """The backward pass through one of `buckets()`, or through all; gives that gradient."""
        await self._context.backward(bucket)
        return self._context.latest("grads")[bucket]

    async def gradient(self) -> torch.Tensor:
        """The forward and the backward pass; gives the flat gradient."""
        await self.forward()
        return await self.backward()

    async def step(
        self, grads: torch.Tensor | None = None, *, clip: bool = True, progress: float | None = None
    ) -> None:
        """The optimizer's step on these gradients, by default its own, after the task's `clip`.

        The learning rate is that for `progress`; by default, for the latest batch's.
        """
        if progress is not None:
            self._state.share = progress
        grads = self.grads if grads is None else grads
        if not isinstance(grads, torch.Tensor) or grads.shape != self.params.shape:
            raise ValueError(f"grads must be a flat tensor of {self.params.numel()} elements")
        await self._context.step(grads, clip)

    async def spend(self, *, flops: float = 0, traffic: float = 0, label: str = "encode") -> None:
        """Occupies the device for work of so many FLOPs and bytes of memory traffic."""
        device = self._job.setup.cluster.devices[self._state.rank]
        await self._context.backend.compute(kernel_seconds(device, flops, traffic, 1), label, None)

    def serve(self, names: Iterable[str] | None = None, *, buffered: bool = False) -> Served:
        """A second copy of the model, or of these parameters, with an optimizer of its own.

        It becomes the run's model: the one that is evaluated and returned. A worker's steps count
        as kept when its next message arrives. A server that holds updates back, or drops them, is
        `buffered`, and says with `accept` and `reject` what became of them.
        """
        job = self._job
        replica = self._context.serve(names, buffered)
        return Served(job.learner, replica, job.accounts, lambda steps: job.budget.book(-steps))

    def release(self) -> None:
        """Frees the weights and the optimizer state, as a federated client does between rounds."""
        self._context.release()

    def reinitialize(self) -> None:
        """Replaces the common initial weights with a draw of this worker's own."""
        learner, part = self._job.learner, self._replica.part
        if isinstance(learner, TorchLearner):
            self.params = learner.fresh_weights(self.rank)[part.index() if part else slice(None)]

    def once(self, key: Hashable, work_out: Callable[[], Value]) -> Value:
        """What every worker would find from the run's inputs and `key`, found by the first to ask.

        They may all get the same object, so it must not be changed, nor hold the weights.
        """
        return self._job.once(("algorithm", key), work_out)

    def seed(self, *keys: object) -> int:
        """A seed that depends on the run's seed and the keys. Add `rank` to make it private."""
        if repr(self.round_tag) in repr(keys):
            raise TypeError("round_tag is only for messages; key a draw by worker.steps")
        return keyed_seed(self._job.setup.seed, "algorithm", *keys)

    def random(self, shape: Sequence[int], *keys: object, normal: bool = False) -> torch.Tensor:
        """Uniform or normal 32-bit numbers, drawn from `seed(*keys)` alike on any device."""
        if not isinstance(self._job.learner, TorchLearner):
            return self.params.new_empty(tuple(shape), dtype=torch.float32)
        generator = torch.Generator().manual_seed(self.seed(*keys))
        draw = torch.randn if normal else torch.rand
        numbers = draw(tuple(shape), generator=generator, dtype=torch.float32)
        return numbers.to(self._job.learner.device)

    def record(self, **values: Any) -> None:
        """Adds a row to the run's `records` table, such as `record(staleness=3)`."""
        self._context.record(values)

    async def admit(
        self, *state: torch.Tensor, optimizer: bool = False, group: Ranks = None
    ) -> tuple[int, ...]:
        """Begins a round. An algorithm that calls this carries on when a worker is lost.

        A newcomer waits here, and downloads `params`, `buffers`, the `state` tensors and, if asked,
        the optimizer's state from a member of `group`.

        Returns:
            The round's ranks, on which all of them agree. One may be lost by now.
        """
        donors = self._context.scope.group(None if group is None else tuple(group))
        return await self._context.admit(state, optimizer, donors)

    def checkpoint(self, *state: torch.Tensor, every: int = 100) -> None:
        """Saves weights, optimizer and `state`, at no cost, if `every` steps have passed.

        An algorithm that can't carry on restarts from the latest checkpoint that all workers have
        saved, once all are back. The first call then restores `state` in place.
        """
        self._context.checkpoint(state, checks.whole(every, "every"))


def context_of(worker: Worker) -> Context:
    """For the runtime's own use."""
    return worker._context


def start_algorithm(job: Job, state: WorkerState, backend: Backend) -> None:
    """Run one GPU's algorithm up to its first wait."""

    def blocks(routine: Routine[Any]) -> None:
        if job.dependence.time:  # it may be polling
            state.idle_rounds = 0
        backend.blocks(routine)

    def failed(error: Exception) -> None:
        backend.fail(blame(error, state.rank, job.begun))

    def returned(lost: PeerLost | None) -> None:
        if lost is None:
            job.accounts.keep(job.accounts.receipt(state.rank))
        backend.finish(lost)

    state.routines = Routines(blocks, backend.resumes, failed, returned)
    context = Context(job, state, backend, Rounds(job, state, backend), job.everyone, state.rank)
    state.routines.start(job.setup.algorithm.start(Worker(context)))
