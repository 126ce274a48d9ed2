"""What a split model needs of a worker, beyond what every algorithm sees."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch

from netsim.device import Device
from netsim.faults import Cheat
from netsim.runtime.collectives import Call
from netsim.runtime.handles import Handle
from netsim.runtime.payload import copied, size_of
from netsim.runtime.shortcuts.twins import Axis
from netsim.runtime.worker import Worker, context_of
from netsim.training.layout import Layout
from netsim.training.learner import TorchLearner
from netsim.training.memory import Footprint
from netsim.training.pace import Pace
from netsim.training.replica import Part, Replica
from netsim.training.shapes import shape_tensor
from netsim.training.task import Task
from netsim.training.workload import Workload

Value = TypeVar("Value")
_NO_PART = Part(Layout((), ()), lambda: slice(0), Footprint(0, 0, 0, 0), buffers=frozenset())


class Gpu:
    """A worker's device, on which the caller does the passes and counts the steps itself.

    Attributes:
        task: The real task whose shapes the run has, even if it is only timed.
        learner: What computes the values. With shapes only, there is none.
        replica: The worker's weights, buffers and optimizer state.
        nested: Whether the worker's algorithm is the inner one of a `nest`.
    """

    def __init__(self, worker: Worker, own_batches: bool = False) -> None:
        """`own_batches`: the caller takes as many batches in a step as this GPU's `pace` says."""
        self._context = context = context_of(worker)
        self._job = job = context.job
        if job.setup.accumulate and not own_batches:
            raise ValueError(
                f"{job.setup.algorithm!r} can't take accumulate=: several GPUs work on each of its "
                "batches. Set the task's own accumulate instead"
            )
        self.worker = worker
        self.algorithm = job.setup.algorithm.name
        self.workload: Workload = job.setup.workload
        self.task: Task | None = self.workload.task
        self.learner = job.learner if isinstance(job.learner, TorchLearner) else None
        self.replica: Replica = context.state.replica
        self.device: Device = job.setup.cluster.devices[context.state.rank]
        self.pace: Pace = context.state.pace
        self.nested = context.scope.internal

    def stream(self, gpus: int) -> tuple[int, int]:
        """Whose data this GPU trains on, and of how many, if so many GPUs share each batch."""
        return self._context.stream(gpus)

    @property
    def first_batch(self) -> int:
        """The number in that stream of the current step's first batch."""
        if self.learner is None:  # all batches of shapes are alike
            return 0
        if self.nested:  # each replica goes through its data at its own pace
            return self.replica.drawn
        return self._context.state.steps * self.pace.accumulate

    def shape_only_gradient(self, size: int | None = None) -> torch.Tensor:
        """Of so many elements; by default, of all that it holds."""
        size = self.replica.layout.size if size is None else size
        return shape_tensor((size,), self.workload.gradient_dtype)

    def hold(self, part: Part) -> None:
        """Own only a part of the model. It must come first of all, or after `vacate`."""
        self.replica.layout = part.layout
        self.replica.part = part
        self._job.divide(self._job.division._replace(streams=part.streams))

    def shares_evenly(self, stride: int, length: int, breaks: Iterable[int]) -> None:
        """So many GPUs, `stride` ranks apart, do the same work on pieces of the same size.

        At the places in `breaks`, another size begins. It must come before any communication.
        """
        if self._job.symmetry is not None and self._context.state.rank == 0:
            self._job.symmetry.axes.append(Axis(stride, length, frozenset(breaks)))

    def vacate(self) -> None:
        """Own nothing of the model."""
        self.worker.release()
        self.replica.buffers = {}
        self.hold(_NO_PART)

    async def admit_without_download(self) -> None:
        """`Worker.admit`, where a newcomer will get its part some other way."""
        state = self._context.state
        state.replica = Replica(state.rank, _NO_PART.layout, _NO_PART)
        try:
            await self.worker.admit()
        finally:
            state.replica = self.replica

    @property
    def optimizer_state(self) -> list[dict[str, Any]]:
        """That of its part, as a payload. Assign to it to load another worker's."""
        return self._job.learner.optimizer_state(self.replica)

    @optimizer_state.setter
    def optimizer_state(self, state: list[dict[str, Any]]) -> None:
        self._job.learner.load_optimizer_state(self.replica, state)

    def once(self, key: Hashable, work_out: Callable[[], Value]) -> Value:
        """What follows from the run's inputs and `key`, worked out by the first to ask."""
        return self._job.once(key, work_out)

    def begin_step(self) -> Awaitable[None]:
        """Take a step from the budget. In a `nest`, it waits until the outer algorithm trains."""
        return self._context.begin_step()

    def compute(
        self, seconds: float, label: str, function: Callable[[], Value] | None = None
    ) -> Awaitable[Value]:
        """Occupy the device for so many simulated seconds. Gives the function's result, or None."""
        return cast(Awaitable[Value], self._context.backend.compute(seconds, label, function))

    def end_step(self, loss: torch.Tensor | None) -> None:
        """Count the step, with its training loss if this GPU has it."""
        self._context.rounds.took(1, loss)
        if self.nested:
            self.replica.drawn += self.pace.accumulate
        else:
            self._context.rounds.offer()  # the step's gradients have been exchanged already

    def repeat(
        self, kind: str, payload: torch.Tensor, count: int, group: Sequence[int]
    ) -> Handle[object]:
        """`count` collectives in a row, of which `payload` has all the bytes, at one's cost."""
        context, order = self._context, tuple(group)
        members = context.scope.group(order)
        op = None if kind == "all_gather" else "sum"
        call = Call(kind, context.rank, members, payload, size_of(payload), op, order=order)
        call.pieces = count
        return context.collective(call)

    def tell_everyone(self, payload: object) -> Handle[dict[int, Any]]:
        """An all-to-all with the same payload for each peer. Nobody may change what it gives."""
        context = self._context
        size = size_of(payload) * len(context.peers())
        call = Call("all_to_all", context.rank, context.scope.everyone, copied(payload), size)
        call.shared = True
        return context.collective(call)

    def on_one_node(self, ranks: Sequence[int]) -> bool:
        return len({self._node(rank) for rank in ranks}) == 1

    def batches_of(self, rank: int) -> int:
        """Those that a rank takes in a step."""
        return self._job.paces[self._context.scope.gpus[rank]].accumulate

    def step_seconds(self) -> list[float]:
        """What a step of the whole model would take each rank."""
        return [self._job.paces[gpu].step for gpu in self._context.scope.gpus]

    def back_at(self, rank: int) -> float:
        """When the faults that have struck a rank will all be over."""
        now, node = self.worker.now, self._node(rank)
        absences = (each for each in self._job.setup.faults if not isinstance(each, Cheat))
        struck = (f for f in absences if f.at <= now and node in f.nodes)
        return max((float("inf") if f.back is None else f.back for f in struck), default=now)

    def note(self, text: str) -> None:
        """State an assumption in the run's notes."""
        self._job.note(text)

    def depends_on_values(self, how: str) -> None:
        """Say that shapes alone don't give this run's traffic."""
        self._job.dependence.values = how

    def _node(self, rank: int) -> int:
        return self._job.setup.cluster.node_of[self._context.scope.gpus[rank]]
