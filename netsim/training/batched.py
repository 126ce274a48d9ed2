"""The passes of many workers at once, with `vmap`."""

import operator
import random
import warnings
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from netsim.training.batch_rules import BatchRules
from netsim.training.batches import again, stack
from netsim.training.containers import nested_entries, tensors_in, with_tensors
from netsim.training.passes import Passes
from netsim.training.precision import WideLosses
from netsim.training.randomness import private_randomness
from netsim.training.tape import Tape, Untapeable
from netsim.training.torch_internals import has_hooks

# Their code does the same in every pass. Of a user's own, only the user can say so.
_STATIC_CODE = ("torch.", "netsim.", "transformers.", "peft.")


class Request(NamedTuple):
    """Some workers' passes. Each tensor of the batch and the buffers has a row for each worker."""

    flats: list[Tensor]
    batch: Any
    buffers: list[Tensor]  # those that training changes
    seeds: list[int]  # empty if the model draws nothing

    def form(self) -> Hashable:
        """Equal for requests that differ only in their values and their number of workers."""
        keys = tuple(key for key, _ in nested_entries(self.batch))
        tensors = tensors_in(self.batch)
        return keys, *((each.shape[1:], each.stride(), each.dtype) for each in tensors)


class BatchedPasses:
    """A worker's results don't depend on who else is in the batch.

    Attributes:
        draws: Whether a pass has drawn random numbers.
    """

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.draws = False
        self.buffer_names = passes.task.workload.buffers.names
        self._taping = False
        self._tapes: dict[Hashable, Tape] = {}
        self._generators: list[torch.Generator] = []
        self._stacked = torch.empty(0)

    def __call__(self, request: Request) -> list[Tensor]:
        """The losses [workers], the gradients [workers, size], and then the new buffers."""
        flats = self._load(request)
        losses = flats.new_empty(len(flats), dtype=torch.promote_types(flats.dtype, torch.float32))
        results = [losses, torch.empty_like(flats), *(each.clone() for each in request.buffers)]
        batch = tensors_in(request.batch)
        compute = partial(self._compute, flats, request.batch)
        key = request.form(), len(flats)
        if key in self._tapes:
            self._tapes[key]([*results, *batch])
        elif not self._taping:
            compute([*results, *batch])
        else:
            try:
                self._tapes[key] = Tape(compute, [*results, *batch])
            except Untapeable:
                self._taping = False
                return self(request)
        return results

    def work(self, flat: Tensor, batch: Any) -> bool:
        """Whether `vmap` takes this model, with no hidden state, unseen draw or slow fallback."""
        before, after = self.passes.buffers(), self.passes.buffers()
        with private_randomness(0, self.passes.device):
            drawn = _unseen_randomness()
            _, _, unused = self.passes.single(flat.clone(), again(batch), after)
            if unused or drawn != _unseen_randomness():
                return False
        changed = {key for key in before if not torch.equal(before[key], after[key])}
        stacked = stack([batch, batch])
        if stacked is None or not changed <= set(self.buffer_names) <= set(before):
            return False
        buffers = [torch.stack(2 * [before[key]]) for key in self.buffer_names]
        try:
            # Checkpointing uses such hooks, and would recompute with the wrong weights.
            with warnings.catch_warnings(), disable_saved_tensors_hooks("not under vmap"):
                warnings.filterwarnings("error", message=".*performance drop.*")
                _, _, *buffers = self(Request([flat, flat], stacked, buffers, [0, 0]))
            for key, rows in zip(self.buffer_names, buffers, strict=True):
                torch.testing.assert_close(rows[1], after[key], rtol=1e-3, atol=1e-5)
        except Exception:  # the plain pass above worked, so the objection is vmap's own
            return False
        self._taping = self.passes.device.type == "cpu" and _is_static(self.passes)
        return True

    def _load(self, request: Request) -> Tensor:
        """The weights go into one buffer for all passes: fresh pages cost more than the copy."""
        flats = request.flats
        if len(self._stacked) < len(flats):
            self._stacked = flats[0].new_empty((len(flats), len(flats[0])))
            self._tapes.clear()  # they read the old one
        while len(self._generators) < len(flats):
            self._generators.append(torch.Generator(self.passes.device))
        for generator, seed in zip(self._generators, request.seeds, strict=False):
            generator.manual_seed(seed)
        return torch.stack(flats, out=self._stacked[: len(flats)])

    def _compute(self, flats: Tensor, batch: Any, tensors: Sequence[Tensor]) -> None:
        """`tensors` are the results to fill in, and then those that go into the `batch`."""
        passes, names = self.passes, self.buffer_names
        all_losses, all_grads, *inputs = tensors

        def loss(params: list[Tensor], inputs: list[Tensor]) -> Tensor:
            buffers = dict(zip(names, inputs, strict=False))
            rules = BatchRules(self._generators[: len(flats)])
            widening = WideLosses() if passes.task.workload.half else nullcontext()
            with passes.holding(params, buffers), rules, widening:
                value = passes.held_loss(with_tensors(batch, inputs[len(names) :]))
            if not all(map(operator.is_, inputs, buffers.values())):
                raise RuntimeError("the model replaced a buffer, so its passes can't be batched")
            self.draws |= rules.drew
            return value

        with torch.enable_grad():
            params = [view.requires_grad_() for view in passes.layout.views(flats.detach())]
            losses = torch.func.vmap(loss)(params, inputs)
            grads = torch.autograd.grad(losses.sum(), params)
        all_losses.copy_(losses.detach())
        torch.cat([grad.reshape(len(flats), -1) for grad in grads], dim=1, out=all_grads)


def _is_static(passes: Passes) -> bool:
    """Whether every pass runs the same kernels."""
    task, model = passes.task, passes.model
    if task.static is not None:
        return task.static
    code: list[object] = [task.loss]
    for module in model.modules():
        code += [type(module), *filter(callable, vars(module).values())]
    known = all(f"{getattr(each, '__module__', '')}.".startswith(_STATIC_CODE) for each in code)
    return known and not any(map(has_hooks, model.modules()))


def _unseen_randomness() -> tuple[Any, ...]:
    """The states of the generators whose use `vmap` does not notice."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
