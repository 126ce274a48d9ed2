"""The passes of many workers at once, with `vmap`."""

import random
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from netsim.training.batch_rules import BatchRules
from netsim.training.batches import again, stack
from netsim.training.containers import tensors_in, with_tensors
from netsim.training.guards import Guards, Unguardable
from netsim.training.passes import Passes
from netsim.training.precision import WideLosses
from netsim.training.randomness import private_randomness
from netsim.training.requests import Request
from netsim.training.tape import Tape, Untapeable
from netsim.training.torch_internals import global_module_hooks, vmapped

USUAL_WORKERS = 8  # in a batch whose bits those of any other size must match
MOST_CHANGES = 100  # of the Python state that a tape depends on; then recording no longer pays


class BatchedPasses:
    """A worker's bits don't depend on who else is in the batch.

    Some kernels, such as convolutions, round otherwise for another number of workers. So each
    number is tried once, and one that differs is padded, or cut up, to one that does not.

    Attributes:
        usual: The number that the others are held against.
        draws_unseen: Whether the pass has begun to draw from NumPy or `random`, and so must not be
            batched any more.
    """

    def __init__(self, passes: Passes, most_workers: int) -> None:
        self.passes = passes
        self.usual = min(most_workers, USUAL_WORKERS)
        self.buffer_names = passes.task.workload.buffers.names
        self.draws_unseen = False
        self._taping = False
        self._guards: Guards | None = None
        self._changes = 0
        self._tapes: dict[Hashable, Tape] = {}
        self._generators: list[torch.Generator] = []
        self._stacked = torch.empty(0)
        self._alike = {self.usual: True}

    def work(self, flat: Tensor, batch: Any) -> bool:
        """Whether `vmap` gives this model's plain pass, with no unseen draw or slow fallback."""
        before, after = self.passes.buffers(), self.passes.buffers()
        with private_randomness(0, self.passes.device):
            drawn = _unseen_randomness()
            _, grads, unused = self.passes.single(flat.clone(), again(batch), after)
            if unused or drawn != _unseen_randomness():
                return False
        changed = {key for key in before if not torch.equal(before[key], after[key])}
        stacked = stack([batch])
        if stacked is None or not changed <= set(self.buffer_names) <= set(before):
            return False
        self._trial = Request(
            [flat], stacked, [before[key][None] for key in self.buffer_names], [0]
        )
        guards = self._new_guards()
        try:
            # Checkpointing uses such hooks, and would recompute with the wrong weights.
            with warnings.catch_warnings(), disable_saved_tensors_hooks("not under vmap"):
                warnings.filterwarnings("error", message=".*performance drop.*")
                _, both, *buffers = self._run(self._trial.rows([0, 0]))
            for key, rows in zip(self.buffer_names, buffers, strict=True):
                torch.testing.assert_close(rows[1], after[key], rtol=1e-3, atol=1e-5)
        except Exception:  # the plain pass above worked, so the objection is vmap's own
            return False
        pure = guards is not None and guards.hold()  # otherwise two passes may differ anyway
        precise = flat.is_cpu and not self.passes.task.workload.half  # a GPU draws otherwise, too
        if pure and precise and (both[1] - grads).norm() > 1e-3 * grads.norm():
            return False
        static = self.passes.task.static
        self._taping = flat.is_cpu and (pure if static is None else static)
        self._guards = guards if static is None else None
        return True

    def _new_guards(self) -> Guards | None:
        with suppress(Unguardable):
            return Guards(self.passes.model, self.passes.task.loss, *global_module_hooks())
        return None

    def __call__(self, request: Request) -> list[Tensor]:
        """The losses [workers], the gradients [workers, size], and then the new buffers."""
        count = size = len(request.flats)
        while not self._rounds_alike(size):
            size = min(2 * size, self.usual)
        if size == count:
            return self._run(request)
        pieces = [
            self._run(request.rows([min(start + i, count - 1) for i in range(size)]))
            for start in range(0, count, size)
        ]
        return [torch.cat(column)[:count] for column in zip(*pieces, strict=True)]

    def _rounds_alike(self, count: int) -> bool:
        """The weights get some noise, since zeros among them would hide any difference."""
        if count in self._alike:
            return self._alike[count]
        flat = self._trial.flats[0]
        noise = torch.randn(len(flat), generator=torch.Generator().manual_seed(0), device="cpu")
        trial = self._trial._replace(flats=[flat + 0.01 * noise.to(flat)])
        usual, other = (self._run(trial.rows([0] * size)) for size in (self.usual, count))

        def like_the_first(results: list[Tensor]) -> bool:
            pairs = zip(results, usual, strict=True)
            return all(bool((rows == first[0]).all()) for rows, first in pairs)

        # Where the place in a batch matters, no other number would help.
        self._alike[count] = like_the_first(other) or not like_the_first(usual)
        return self._alike[count]

    def _run(self, request: Request) -> list[Tensor]:
        flats = self._load(request)
        losses = flats.new_empty(len(flats), dtype=torch.promote_types(flats.dtype, torch.float32))
        grads = self.passes.recycler.empty_like(flats)
        results = [losses, grads, *(each.clone() for each in request.buffers)]
        tensors = [*results, *tensors_in(request.batch)]
        compute = partial(self._compute, flats, request.batch)
        if self._taping and self._guards and not self._guards.hold():
            self._tapes.clear()
            self._changes += 1
            self._guards = self._new_guards()
            self._taping = self._guards is not None and self._changes < MOST_CHANGES
        if not self._taping:
            compute(tensors)
        elif (key := (request.form(), len(flats))) in self._tapes:
            self._tapes[key](tensors)
        else:
            try:
                drawn = _unseen_randomness()
                self._tapes[key] = Tape(compute, tensors)
                self.draws_unseen = drawn != _unseen_randomness()
            except Untapeable:
                self._taping = False
                return self._run(request)
        return results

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

        def loss(rows: list[Tensor]) -> list[Tensor]:
            params, inputs = rows[: len(passes.layout.names)], rows[len(passes.layout.names) :]
            buffers = dict(zip(names, inputs, strict=False))
            rules = BatchRules(self._generators[: len(flats)])
            widening = WideLosses() if passes.task.workload.half else nullcontext()
            with passes.holding(params, buffers), rules, widening:
                value = passes.held_loss(with_tensors(batch, inputs[len(names) :]))
            return [value, *buffers.values()]

        with torch.enable_grad():
            params = [view.requires_grad_() for view in passes.layout.views(flats.detach())]
            losses, *buffers = vmapped(loss, [*params, *inputs])
            grads = torch.autograd.grad(losses.sum(), params)
        all_losses.copy_(losses.detach())
        for old, new in zip(inputs, buffers, strict=False):  # the model may have replaced one
            old.copy_(new.detach())
        torch.cat([grad.reshape(len(flats), -1) for grad in grads], dim=1, out=all_grads)


# How this context's runs get their passes. A sweep joins those of several cells.
BROKER: ContextVar[Callable[[BatchedPasses, Request], list[Tensor]]] = ContextVar(
    "BROKER", default=BatchedPasses.__call__
)


def _unseen_randomness() -> tuple[Any, ...]:
    """The states of the generators whose use `vmap` does not notice."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
