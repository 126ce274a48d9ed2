"""What is learned: a model, its data, its optimizer and its loss."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parameter import is_lazy

from netsim import checks
from netsim.keywords import known_keywords
from netsim.training import sizes
from netsim.training.batches import Collate, own_copy, tokens_per_sample
from netsim.training.building import own_model, reuses_state, within_memory
from netsim.training.counting import (
    CPU,
    changed_buffers,
    count_pass,
    optimizer_bytes,
    parameter_layout,
    trainable,
)
from netsim.training.muon import newton_schulz_flops, orthogonalized
from netsim.training.optimizers import AtRate, Factory, Several, check_optimizers, whole_optimizers
from netsim.training.precision import widened
from netsim.training.randomness import isolated
from netsim.training.rates import EXAMPLE, Scheduler, makes_scheduler
from netsim.training.schedules_in_steps import check_schedule
from netsim.training.streams import check_data, is_indexed
from netsim.training.survey import Survey, survey
from netsim.training.torch_internals import is_loss_module
from netsim.training.workload import Architecture, Workload

Split = Callable[[Any, int, int], Sequence[Sequence[int]]]
_PRECISIONS = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_PRECISIONS |= {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
_EXAMPLES = {
    "model": "lambda: MyModel()",
    "optimizer": "lambda params: torch.optim.AdamW(params, lr=1e-3)",
    "loss": "lambda model, batch: F.mse_loss(model(batch[0]), batch[1])",
    "schedule": "lambda share: 1 - share",
    "scheduler": EXAMPLE,
    "collate_fn": "lambda samples: pad_sequence(samples, batch_first=True)",
    "split": "ns.tasks.dirichlet(0.5)",
}
UNREPEATABLE = (
    "train or its collate_fn gives other data each time that it is read, so no seed repeats a run; "
    "seed a generator when reading begins, or draw from the global one of torch, NumPy or random"
)
_IGNORES_RANK = (
    "train gives ranks 0 and 1 the same first batch. Divide the data by rank, as a "
    "DistributedSampler does, or take no rank and netsim deals it out."
)


def cross_entropy(model: Callable[..., torch.Tensor], batch: Any) -> torch.Tensor:
    """The default loss, for a batch `(x, y)`. Logits may be per sample or per token."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(
            "the default loss needs samples that are pairs (x, y); for others, give the Task a "
            "loss=lambda model, batch: ..."
        )
    inputs, targets = batch
    logits = model(inputs)
    if logits.dim() > 2 and logits.shape[:-1] == targets.shape:
        logits, targets = logits.flatten(0, -2), targets.flatten()
    return F.cross_entropy(widened(logits), targets)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Task:
    """A training problem, as one replica sees it.

    Args:
        model: Builds an `nn.Module`. All workers start from one seeded call.
        train: A Dataset or an IterableDataset, of which replica r of R owns samples r, r+R, ...; a
            DataLoader, whose batches are dealt out so; or `train(rank, world_size)`, which makes
            one replica's DataLoader, Dataset or generator of batches.
        test: Any of those that ends, on which the held-out loss is measured.
        optimizer: Builds a torch optimizer, or a list of them, from one worker's parameters. An
            argument named `model` gets the model, and one named `named_parameters` those pairs.
        batch_size: Samples in one replica's batch. By default, that of the batches in `train`.
        loss: `loss(model, batch)`, a mean over the batch. By default, cross-entropy on `(x, y)`.
        schedule: Maps the share of the budget spent to a factor on the learning rate.
        scheduler: `scheduler(optimizer)` or `scheduler(optimizer, steps)` builds a torch LR
            scheduler, which takes a step with each of the optimizer's. A list has one for each
            optimizer.
        collate_fn: Makes a batch of a list of samples, as in a DataLoader.
        clip: The largest gradient norm.
        accumulate: Batches averaged into each optimizer step.
        precision: "bf16" or "fp16" runs passes under autocast, without loss scaling. "tf32"
            gives 32-bit matmuls the speed of TF32 on the simulated clock.
        split: `split(train, replicas, seed)` gives each replica's sample indices.
        name: For tables and plots. By default, the model's class.
        static: Whether the model and the loss run the same kernels in every pass, so that a
            batched pass can be recorded once and replayed. By default netsim finds out.
    """

    model: Callable[[], nn.Module]
    train: Any
    test: Any
    optimizer: Factory
    batch_size: int = None  # type: ignore[assignment]
    loss: Callable[[Any, Any], torch.Tensor] = cross_entropy
    schedule: Callable[[float], float] | None = None
    scheduler: Scheduler | Sequence[Scheduler] | None = None
    collate_fn: Collate | None = None
    clip: float | None = None
    accumulate: int = 1
    precision: str | torch.dtype | None = None
    split: Split | None = None
    name: str | None = None
    static: bool | None = None

    def __post_init__(self) -> None:
        if self.loss is None:
            object.__setattr__(self, "loss", cross_entropy)
        if isinstance(self.optimizer, list | tuple) and all(map(callable, self.optimizer)):
            object.__setattr__(self, "optimizer", Several(tuple(self.optimizer)))
        if callable(self.schedule) and makes_scheduler(self.schedule) and self.scheduler is None:
            object.__setattr__(self, "scheduler", self.schedule)
            object.__setattr__(self, "schedule", None)
        _check_functions(self)
        check_data(self.train, "train")
        check_data(self.test, "test")
        if self.split is not None and not is_indexed(self.train):
            raise ValueError(
                "split needs a train with a length and an index; divide a stream in a function, "
                "as in train=lambda rank, world_size: ..."
            )
        size = self.batch_size
        if size is None:
            size = survey(self.train, None, self.collate_fn).batch_size
        object.__setattr__(self, "batch_size", sizes.dimension(size, "batch_size"))
        object.__setattr__(self, "accumulate", sizes.accumulate(self.accumulate))
        if self.clip is not None:
            object.__setattr__(self, "clip", checks.number(self.clip, "clip"))
        if self.name is not None:
            object.__setattr__(self, "name", str(self.name))
        if self.static not in (None, True, False):
            raise TypeError(f"static must be True, False or None, not {self.static!r}")
        _autocast_type(self.precision)

    def replace(self, *, lr: float | None = None, **changes: Any) -> "Task":
        """A variant, such as `task.replace(batch_size=64)`.

        `lr` sets the optimizer's learning rate. If its parameter groups differ, the highest rate
        becomes `lr`, and the others keep their ratio to it. A `schedule` or a `scheduler` takes the
        place of both.
        """
        if changes.get("schedule") or changes.get("scheduler"):
            changes = {"schedule": None, "scheduler": None} | changes
        task = replace(self, **changes)
        if lr is None:
            return task
        return replace(task, optimizer=AtRate(task.optimizer, checks.number(lr, "lr")))

    def __repr__(self) -> str:
        train = f"{len(self.train):,} training samples" if is_indexed(self.train) else "a stream"
        test = f"{len(self.test):,}" if is_indexed(self.test) else "a stream"
        name = self.name or "unnamed"
        return f"Task({name}, {train}, {test} held out, batch_size={self.batch_size})"

    @cached_property
    def workload(self) -> Workload:
        """The task's shapes and costs, counted on one real batch. It runs as a shapes-only task."""
        with isolated(0), within_memory("a step of the task"):
            return _count_workload(self)


Task.__init__ = known_keywords(Task.__init__)  # type: ignore[method-assign]
_REUSES: WeakKeyDictionary[Task, bool] = WeakKeyDictionary()  # what `reuses_state` found
_SURVEYS: WeakKeyDictionary[Task, Survey] = WeakKeyDictionary()


def _check_functions(task: Task) -> None:
    for argument, example in _EXAMPLES.items():
        value = getattr(task, argument)
        if value is None and argument not in ("model", "optimizer"):
            continue
        several = argument == "scheduler" and isinstance(value, list | tuple)
        for each in value if several else [value]:
            if not callable(each) or (argument == "model" and isinstance(each, nn.Module)):
                kind = type(each).__name__
                if isinstance(each, torch.optim.lr_scheduler.LRScheduler):
                    example = f"scheduler={EXAMPLE}"
                raise TypeError(f"{argument} must be a function, such as {example}; got a {kind}")
    if is_loss_module(task.loss) or inspect.getmodule(task.loss) is F:
        raise TypeError(f"loss takes the model and a batch, such as {_EXAMPLES['loss']}")
    if task.schedule is not None:
        check_schedule(task.schedule)


def surveyed(task: Task) -> Survey:
    """What the task's first batches show."""
    if task not in _SURVEYS:
        _SURVEYS[task] = survey(task.train, task.batch_size, task.collate_fn)
    return _SURVEYS[task]


def build_model(task: Task, seed: int) -> nn.Module:
    """The model that `torch.manual_seed(seed); task.model()` gives, on the CPU."""
    if task not in _REUSES:
        with isolated(seed):
            _REUSES[task] = reuses_state(task.model)
    with isolated(seed):
        model = own_model(task.model, _REUSES[task]).cpu()
        # A part in evaluation mode, such as a frozen BatchNorm, stays so in a model that trains.
        frozen = [part for part in model.modules() if model.training and not part.training]
        if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
            with torch.no_grad():
                task.loss(model.eval(), own_copy(surveyed(task).typical))
        model.train()
        for part in frozen:
            part.training = False
        counted = vars(task).get("workload")  # perhaps under another default dtype
        if counted and any(p.dtype != counted.dtype for p in trainable(model).values()):
            model.to(counted.dtype)
    return model


def _count_workload(task: Task) -> Workload:
    """Take one step of a throw-away model, which also shows that the task's parts fit together."""
    found = surveyed(task)
    if not found.repeats:
        warnings.warn(UNREPEATABLE, stacklevel=4)
    if found.ignores_rank:
        warnings.warn(_IGNORES_RANK, stacklevel=4)
    model = build_model(task, 0)
    layout, dtype = parameter_layout(model)
    batch = own_copy(found.typical)

    def loss() -> torch.Tensor:
        with autocast(task, CPU):
            return task.loss(model, batch)

    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    counts = count_pass(model, loss)
    optimizers = whole_optimizers(task.optimizer, model)
    check_optimizers(optimizers, model)
    stated = getattr(model, "architecture", None)
    everything = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    return Workload(
        name=task.name or type(model).__name__,
        layout=layout,
        dtype=dtype,
        batch_size=task.batch_size,
        tokens_per_sample=tokens_per_sample(found.typical),
        flops=counts.flops,
        traffic=counts.traffic,
        kernels=counts.kernels,
        activation_bytes=counts.activation_bytes,
        optimizer_bytes=sum(map(optimizer_bytes, optimizers)),
        update_flops=sum(newton_schulz_flops(orthogonalized(each)) for each in optimizers),
        frozen_bytes=everything - layout.size * dtype.itemsize,
        half=dtype.itemsize == 2 or _autocast_type(task.precision) is not None,
        accumulate=task.accumulate,
        task=task,
        kinds=counts.kinds,
        matmul="tf32" if str(task.precision).lower() == "tf32" else None,
        buffers=changed_buffers(model, before, counts.written),
        architecture=stated if isinstance(stated, Architecture) else None,
    )


def autocast(task: Task, device: torch.device) -> torch.autocast:
    """The context for the task's passes. Never hold it across an `await`."""
    dtype = _autocast_type(task.precision)
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)


def _autocast_type(precision: str | torch.dtype | None) -> torch.dtype | None:
    name = "fp32" if precision is None else str(precision).removeprefix("torch.")
    return _PRECISIONS[checks.choice(name, _PRECISIONS, "precision")]
