"""Forward and backward passes of one model with many workers' weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from netsim.training.counting import trainable
from netsim.training.large import LARGE_BYTES, Recycler
from netsim.training.precision import widened
from netsim.training.task import Task, autocast
from netsim.training.torch_internals import buffer_slots, parameter_slots
from netsim.training.workload import Workload

CPU_BATCHING_BYTES = 2**28  # beyond this a batched pass gains nothing and only takes memory
GPU_BATCHING_SHARE = 1 / 4  # of its memory; the rest is for the workers' state and the data


class Passes:
    """Computes flat gradients for one worker at a time."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device) -> None:
        self.task, self.model, self.device = task, model.to(device), device
        self.layout = task.workload.layout
        self.recycler = Recycler()  # for gradients
        self.never_used = set(range(len(self.layout.names)))  # parameters, by any pass so far
        position = {id(p): i for i, p in enumerate(trainable(model).values())}
        # Every place that refers to a trainable parameter; a tied one has several.
        self._slots = [
            (parameter_slots(module), name, position[id(p)])
            for module in model.modules()
            for name, p in parameter_slots(module).items()
            if id(p) in position
        ]
        self._buffer_slots = {
            f"{prefix}.{name}".lstrip("."): (buffer_slots(module), name)
            for prefix, module in model.named_modules()
            for name, buffer in buffer_slots(module).items()
            if buffer is not None
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        """A copy of the model's own buffers."""
        return {key: _get(slot).clone() for key, slot in self._buffer_slots.items()}

    @contextmanager
    def holding(
        self, params: Sequence[torch.Tensor], buffers: dict[str, torch.Tensor] | None = None
    ) -> Iterator[nn.Module]:
        """The model with these tensors in place of its own. `buffers` sees any update."""
        swaps: list[tuple[Any, str, Any]] = [(d, name, params[i]) for d, name, i in self._slots]
        swaps += [(*self._buffer_slots[key], buffer) for key, buffer in (buffers or {}).items()]
        originals = [holder[name] for holder, name, _ in swaps]
        try:
            for holder, name, tensor in swaps:
                holder[name] = tensor
            yield self.model
            for key in buffers or {}:
                buffers[key] = _get(self._buffer_slots[key])  # type: ignore[index]
        finally:
            for (holder, name, _), original in zip(swaps, originals, strict=True):
                holder[name] = original

    def loss(
        self,
        params: Sequence[torch.Tensor],
        batch: Any,
        buffers: dict[str, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        with self.holding(params, buffers), anchored(params):
            return self.held_loss(batch)

    def held_loss(self, batch: object) -> torch.Tensor:
        """With whatever weights the model is `holding`."""
        with autocast(self.task, self.device):
            return widened(self.task.loss(self.model, batch).reshape(()))

    def single(
        self, flat: torch.Tensor, batch: Any, buffers: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor, set[int]]:
        """One worker's loss and flat gradient, and the parameters that the loss did not use."""
        flat_grads = self.recycler.empty_like(flat)
        params = [view.requires_grad_() for view in self.layout.views(flat.detach())]
        homes = self.layout.views(flat_grads)
        for param, home in zip(params, homes, strict=True):
            if home.nbytes >= LARGE_BYTES // 8:  # moved at once, while it is still in the cache
                param.register_post_accumulate_grad_hook(partial(_move_gradient, home))
        # Activation checkpointing runs the model again during the backward pass, and its reentrant
        # kind works with `backward` alone.
        with torch.enable_grad(), self.holding(params, buffers), anchored(params):
            loss = self.held_loss(batch)
            loss.backward()
        unused = {i for i, param in enumerate(params) if param.grad is None}
        for param, home in zip(params, homes, strict=True):
            _move_gradient(home, param)
        self.never_used &= unused
        return loss.detach(), flat_grads, unused

    def places(self) -> dict[str, str]:
        """For each name under which the model has a trainable parameter, its name in the layout."""
        names = {id(p): name for name, p in trainable(self.model).items()}
        every = self.model.named_parameters(remove_duplicate=False)
        return {key: names[id(p)] for key, p in every if id(p) in names}

    def capacity(self) -> int:
        """How many workers' passes fit in memory at once.

        It never depends on how much is free, since another number would round differently.
        """
        each = pass_bytes(self.task.workload)
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
            return int(total * GPU_BATCHING_SHARE // each)
        return int(CPU_BATCHING_BYTES // each)


def pass_bytes(workload: Workload) -> float:
    """The memory that one worker takes in a batched pass."""
    return 2 * workload.activation_bytes + 3 * workload.parameter_bytes


@contextmanager
def anchored(weights: Sequence[torch.Tensor]) -> Iterator[None]:
    """Afterwards these views of a flat vector are views of it again, with their latest values.

    A model may point a weight at other memory, as cuDNN's LSTM and a max-norm constraint do.
    """
    homes = [weight.data for weight in weights]
    try:
        yield
    finally:
        for weight, home in zip(weights, homes, strict=True):
            if weight.data_ptr() != home.data_ptr():
                weight.data = home.copy_(weight.data)


def _move_gradient(home: torch.Tensor, param: torch.Tensor) -> None:
    if param.grad is None:
        home.zero_()
    elif param.grad is not home:
        param.grad = home.copy_(param.grad.to_dense())


def _get(slot: tuple[Any, str]) -> torch.Tensor:
    holder, name = slot
    return holder[name]
