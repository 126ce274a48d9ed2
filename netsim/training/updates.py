"""Optimizer steps, each as if on one worker's own parameters."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn, optim

from netsim.training.counting import trainable
from netsim.training.optimizers import build_optimizers, groups_of, whole_optimizers
from netsim.training.rates import Rate, Rates
from netsim.training.replica import Replica
from netsim.training.task import Task
from netsim.training.torch_internals import fused_adam, has_step_hooks

# These treat every element alike, so a flat vector steps exactly as its shaped pieces would.
ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adamax, optim.Adadelta)
Update = tuple[Replica, torch.Tensor, torch.Tensor, Rate]  # with weights and gradient


class _Own(NamedTuple):
    """One worker's optimizers."""

    optimizers: list[optim.Optimizer]
    params: list[nn.Parameter]
    owners: list[optim.Optimizer]  # of each parameter
    groups: list[tuple[str, Any]]  # for each, the name of a parameter in it, and its first rate


class OwnOptimizers:
    """Optimizers for each worker, on shaped views of its flat vector. It suits any optimizer."""

    def __init__(self, task: Task, model: nn.Module, rates: Rates) -> None:
        self.task = task
        self.model = model
        self.rates = rates

    def step(self, updates: Iterable[Update]) -> None:
        for replica, flat, grads, rate in updates:
            optimizers, params, owners, groups = self._own(replica, flat)
            only_read = all(map(_only_reads, optimizers))
            pieces = replica.layout.views(grads if only_read else grads.clone())
            for i, (p, grad) in enumerate(zip(params, pieces, strict=True)):
                p.grad = None if i in replica.unused and not grad.any() else grad
                if p.grad is not None and isinstance(owners[i], optim.SparseAdam):
                    p.grad = grad.to_sparse(1)
            for group, (name, lr) in zip(groups_of(optimizers), groups, strict=True):
                self.rates.apply(rate, group, name, lr)
            for optimizer in optimizers:
                optimizer.step()
            for p, view in zip(params, replica.layout.views(flat), strict=True):
                p.grad = None
                if p.data_ptr() != view.data_ptr():  # some optimizers assign to `p.data`
                    p.data = view.copy_(p.data)

    def state(self, replica: Replica, flat: torch.Tensor) -> list[dict[str, Any]]:
        """The worker's live optimizer state, one dict for each tensor."""
        own = self._own(replica, flat)
        return [owner.state[p] for owner, p in zip(own.owners, own.params, strict=True)]

    def _own(self, replica: Replica, flat: torch.Tensor) -> _Own:
        if replica.optimizer is None:
            params = [nn.Parameter(view) for view in replica.layout.views(flat)]
            named = dict(zip(replica.layout.names, params, strict=True))
            for name, param in named.items():
                vars(param)["name_in_model"] = name
            made = build_optimizers(self.task.optimizer, named, lambda: self.model)
            optimizers = [_fused(optimizer) for optimizer in made]
            owner = {p: o for o in optimizers for group in o.param_groups for p in group["params"]}
            owners = [owner.get(p, optimizers[0]) for p in params]
            groups = [(_name_in(group), group.get("lr")) for group in groups_of(optimizers)]
            replica.optimizer = _Own(optimizers, params, owners, groups)
        return replica.optimizer


class SharedOptimizer:
    """One elementwise optimizer that steps many workers' flat vectors in a single call."""

    def __init__(self, optimizer: optim.Optimizer, name: str, rates: Rates) -> None:
        """`name` is that of any of its parameters."""
        self.name = name
        self.rates = rates
        self.optimizer = _fused(optimizer)
        self.group = optimizer.param_groups[0]
        self.rate = self.group["lr"]
        self.only_reads = _only_reads(optimizer)
        adam = isinstance(optimizer, optim.Adam) and not self.group["amsgrad"]
        self.is_fused_adam = adam and self.only_reads and self.group["fused"]

    def step(self, updates: Iterable[Update]) -> None:
        by_rate = defaultdict(list)
        for replica, flat, grads, rate in updates:
            by_rate[rate].append((flat, grads, self.state(replica, flat)[0]))
        for rate, rows in by_rate.items():
            flats, gradients, states = map(list, zip(*rows, strict=True))
            self.rates.apply(rate, self.group, self.name, self.rate)
            if self.is_fused_adam and all(states):  # the first step makes the state
                fused_adam(self.group, flats, gradients, states)
                continue
            for flat, grads, state in rows:
                flat.grad = grads if self.only_reads else grads.clone()
                self.optimizer.state[flat] = state
            self.group["params"] = flats
            self.optimizer.step()
            for flat in flats:
                flat.grad = None
            self.optimizer.state.clear()

    def state(self, replica: Replica, flat: torch.Tensor) -> list[dict[str, Any]]:
        """The worker's live optimizer state, as one dict."""
        if replica.optimizer is None:
            replica.optimizer = {}
        return [replica.optimizer]


def updater(
    task: Task, model: nn.Module, rates: Rates, uniform: bool
) -> OwnOptimizers | SharedOptimizer:
    """The quicker kind where it is exact. `uniform`: every pass reaches every parameter."""
    optimizers, params = whole_optimizers(task.optimizer, model), trainable(model)
    groups = groups_of(optimizers)
    covers = len(groups) == 1 and set(groups[0]["params"]) >= set(params.values())
    if uniform and covers and type(optimizers[0]) in ELEMENTWISE:
        return SharedOptimizer(optimizers[0], next(iter(params)), rates)
    return OwnOptimizers(task, model, rates)


def clipped(grads: torch.Tensor, limit: float) -> torch.Tensor:
    """What `torch.nn.utils.clip_grad_norm_` makes of one worker's gradient."""
    return grads * (limit / (torch.linalg.vector_norm(grads) + 1e-6)).clamp(max=1.0)


def _name_in(group: dict[str, Any]) -> str:
    """That of one of its parameters which the worker really holds."""
    held = (p for p in group["params"] if p.numel() and hasattr(p, "name_in_model"))
    return next((p.name_in_model for p in held), "")


def _only_reads(optimizer: optim.Optimizer) -> bool:
    """Whether it is known to leave a gradient as it is. Nesterov's foreach path, for one, won't."""
    if has_step_hooks(optimizer):
        return False
    if type(optimizer) is optim.SGD:
        return not any(group["nesterov"] for group in optimizer.param_groups)
    return type(optimizer) in (optim.Adam, optim.AdamW)


def _fused(optimizer: optim.Optimizer) -> optim.Optimizer:
    if type(optimizer) in (optim.Adam, optim.AdamW):
        for group in optimizer.param_groups:
            real = all(p.is_floating_point() for p in group["params"])
            if real and group["fused"] is None and group["foreach"] is None:
                group["fused"] = True
    return optimizer
