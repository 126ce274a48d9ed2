"""The learners: what computes every worker's values, or only their shapes."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from netsim.training.batched import BROKER, BatchedPasses
from netsim.training.batches import own_copy, stack
from netsim.training.containers import map_tensors
from netsim.training.counting import trainable
from netsim.training.data import Shards, Source
from netsim.training.dealing import StreamShards
from netsim.training.held_out import HeldOut
from netsim.training.large import keep_freed_memory
from netsim.training.passes import Passes
from netsim.training.precision import widened
from netsim.training.randomness import keyed_seed, seed_globals
from netsim.training.rates import Rates, Timetable
from netsim.training.replica import Replica
from netsim.training.requests import Request
from netsim.training.shapes import shape_tensor
from netsim.training.streams import is_indexed
from netsim.training.task import Task, autocast, build_model, surveyed
from netsim.training.updates import clipped, updater
from netsim.training.weights import StateDicts, Weights
from netsim.training.workload import Workload


class ShapeLearner:
    """Stands in for training where only time and traffic matter."""

    task = None
    rates = Rates(None, None)

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.device = torch.device("meta")

    def params(self, replica: Replica) -> torch.Tensor:
        if replica.params is None:
            replica.params = shape_tensor((replica.layout.size,), self.workload.dtype)
            replica.grads = shape_tensor((replica.layout.size,), self.workload.gradient_dtype)
            replica.loss = shape_tensor((), torch.promote_types(self.workload.dtype, torch.float32))
        return replica.params

    def optimizer_state(self, replica: Replica) -> list[dict[str, Any]]:
        share = replica.layout.size / self.workload.parameters
        return [
            {"state": shape_tensor((round(self.workload.optimizer_bytes * share),), torch.uint8)}
        ]

    def load_optimizer_state(self, replica: Replica, state: list[dict[str, Any]]) -> None:
        """There are no values to load."""


class TorchLearner:
    """Real training for all of a run's workers, batched where the model allows."""

    def __init__(
        self,
        task: Task,
        workers: int,
        seed: int,
        device: torch.device,
        accumulate: Sequence[int] | None = None,
    ) -> None:
        """`accumulate`: each worker's batches in a step, in place of the task's."""
        self.accumulate = accumulate or (task.accumulate,) * workers
        self.task, self.workers, self.seed, self.device = task, workers, seed, device
        self.workload = task.workload
        keep_freed_memory()
        model = build_model(task, seed)
        self.passes = Passes(task, model, device)
        self.initial = Weights(_flatten(model), self.passes.buffers())
        self._train = None
        if is_indexed(task.train):
            self._train = Source(task.train, device, task.collate_fn)
        self._test = HeldOut(task, device)
        self._shards: dict[int, Shards | StreamShards] = {}
        found = surveyed(task)
        first = own_copy(found.typical, device)
        self._capacity = self.passes.capacity()
        self.batched = BatchedPasses(self.passes, min(workers, self._capacity))
        batchable = self._capacity > 1 and self.batched.work(self.initial.flat, first)
        self.chunk = self._capacity if batchable and workers > 1 and not found.varies else 0
        # A pass may change buffers, so each worker has its own.
        self.stateful = not batchable or bool(self.workload.buffers.names)
        # A batched pass gives a worker the same bits whoever else is in the batch. A plain pass
        # is quicker for a few workers but rounds differently, which would let the network change
        # the values. So this is raised only where they depend on time anyway.
        self.smallest_batch = 1
        self.skipping = False  # in a replay, each pass gives zeros and reads no data
        timetable = partial(Timetable, task.scheduler or (), task.optimizer, model)
        self.rates = Rates(task.schedule, timetable if task.scheduler else None)
        self._updater = updater(task, model, self.rates, batchable)
        views = self.workload.layout.views(self.initial.flat)
        for param, view in zip(trainable(model).values(), views, strict=True):
            param.data = view  # no pass reads them, so they need no memory of their own

    def shards(self, replicas: int) -> Shards | StreamShards:
        """The training data, divided among so many replicas."""
        if replicas not in self._shards:
            shares = self.accumulate if len(set(self.accumulate)) > 1 else None
            self._shards[replicas] = (
                Shards(self.task, self._train, replicas, self.seed, shares)
                if self._train
                else StreamShards(self.task, self.device, replicas, self.seed, shares)
            )
        return self._shards[replicas]

    def close_data(self) -> None:
        """Let go of any open stream, which ends a DataLoader's processes."""
        self._shards.clear()

    def check(self, replicas: int) -> None:
        """Refuse too little data for so many replicas, or a scheduler that won't last."""
        shards = self.shards(replicas)
        for replica in range(replicas) if isinstance(shards, StreamShards) else ():
            shards.batch(replica, 0)
        _ = self.rates.timetable

    def params(self, replica: Replica) -> torch.Tensor:
        """The worker's flat weights, which begin as its piece of the initial model."""
        if replica.params is None:
            index = replica.part.index() if replica.part else slice(None)
            replica.params = self.initial.flat[index].clone()
            if self.stateful and replica.part is None and not replica.buffers:
                replica.buffers = {key: t.clone() for key, t in self.initial.buffers.items()}
        return replica.params

    def fresh_weights(self, rank: int) -> torch.Tensor:
        """Another initialization, of this rank's own."""
        return _flatten(build_model(self.task, keyed_seed(self.seed, "init", rank))).to(self.device)

    def blank_pass(self, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, set[int]]:
        """What stands for `passes.single` while the passes are skipped."""
        return widened(flat.new_zeros(())), torch.zeros_like(flat), set(self.passes.never_used)

    def gradients(self, replicas: Sequence[Replica]) -> None:
        """Set each worker's `grads` and `loss` from its next batches."""
        size = max(self.chunk, 1)
        for start in range(0, len(replicas), size):
            self._accumulate(replicas[start : start + size])

    def step(self, steps: Iterable[tuple[Replica, torch.Tensor, float | None, bool]]) -> None:
        """Apply gradients, given with the share of the budget spent and whether to clip."""
        limit = self.task.clip
        updates = (
            (
                replica,
                self.params(replica),
                clipped(grads, limit) if limit and clip else grads.contiguous(),
                self.rates.at(share),
            )
            for replica, grads, share, clip in steps
        )
        self._updater.step(updates)

    def optimizer_state(self, replica: Replica) -> list[dict[str, Any]]:
        """The worker's live optimizer state."""
        return self._updater.state(replica, self.params(replica))

    def load_optimizer_state(self, replica: Replica, state: list[dict[str, Any]]) -> None:
        for own, given in zip(self.optimizer_state(replica), state, strict=True):
            own.clear()
            own.update(map_tensors(torch.clone, given))

    def evaluate(self, weights: Weights) -> float:
        """The mean loss over the held-out data."""
        count, total = 0, torch.zeros((), dtype=torch.float64, device=self.device)
        params = self.workload.layout.views(weights.flat)
        seed = keyed_seed(self.seed, "evaluate")
        batches = self._test.batches(self.workload.dtype, min(16, self._capacity), seed)
        seed_globals(seed, self.device)
        modes = [(module, module.training) for module in self.passes.model.modules()]
        # A change of mode may read the weights, as where an adapter is merged for evaluation.
        with torch.no_grad(), self.passes.holding(params, dict(weights.buffers)) as model:
            model.eval()
            try:
                for batch, samples in batches:
                    count += samples
                    with autocast(self.task, self.device):
                        total += self.task.loss(model, batch).reshape(()).double() * samples
            finally:
                model.train()
                for module, mode in modes:
                    module.training = mode
        return float(total) / count

    def state_dict(self, weights: Weights) -> dict[str, torch.Tensor]:
        """The model's `state_dict()` with these weights, on the CPU."""
        params = self.workload.layout.views(weights.flat)
        with self.passes.holding(params, dict(weights.buffers)) as model:
            return map_tensors(lambda t: t.cpu().clone(), dict(model.state_dict()))

    def state_dicts(self, common: dict[str, Any], held: dict[int, Weights]) -> StateDicts:
        """Workers' own weights, to be laid over the `common` state of what does not train."""
        on_cpu = {
            rank: Weights(each.flat.cpu(), {key: t.cpu() for key, t in each.buffers.items()})
            for rank, each in held.items()
        }
        return StateDicts(common, self.workload.layout, self.passes.places(), on_cpu)

    def culprit(self, replicas: Sequence[Replica]) -> tuple[int, Exception] | None:
        """After `gradients` has raised: the first worker whose pass fails alone, and its error."""
        shards = self.shards(self.workers)
        for replica in replicas:
            try:
                self._single(replica, shards.batch(replica.rank, replica.drawn))
            except Exception as error:
                return replica.rank, error
        return None

    def _accumulate(self, replicas: Sequence[Replica]) -> None:
        for replica in replicas:
            replica.grads = None  # so that the pass can use their memory
        totals = dict(zip(replicas, self._passes(replicas), strict=True))
        done = 1
        while left := [replica for replica in replicas if self.accumulate[replica.rank] > done]:
            for replica, (loss, grads) in zip(left, self._passes(left), strict=True):
                losses, earlier = totals[replica]
                totals[replica] = losses + loss, widened(earlier).add_(grads)
            done += 1
        for replica, (loss, grads) in totals.items():
            if (count := self.accumulate[replica.rank]) > 1:
                loss = loss / count
                grads = grads.div_(count).to(self.workload.dtype)
            replica.loss = loss
            replica.grads = grads

    def _passes(self, replicas: Sequence[Replica]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        results = self._blank(replicas) if self.skipping else self._computed(replicas)
        for replica in replicas:
            replica.drawn += 1
        return results

    def _blank(self, replicas: Sequence[Replica]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        results = []
        for replica in replicas:
            loss, grads, replica.unused = self.blank_pass(self.params(replica))
            results.append((loss, grads))
        return results

    def _computed(self, replicas: Sequence[Replica]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        shards = self.shards(self.workers)
        batched = self.chunk > 1 and len(replicas) >= self.smallest_batch
        batched = batched and not self.batched.draws_unseen
        if batched and isinstance(shards, Shards) and shards.source.tensors is not None:
            return self._together(replicas, shards.stacked((r.rank, r.drawn) for r in replicas))
        batches = [shards.batch(r.rank, r.drawn) for r in replicas]
        if batched and (stacked := stack(batches)) is not None:
            return self._together(replicas, stacked)
        return [self._single(*pair) for pair in zip(replicas, batches, strict=True)]

    def _together(
        self, replicas: Sequence[Replica], batch: Any
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        flats, names = [self.params(each) for each in replicas], self.batched.buffer_names
        buffers = [torch.stack([each.buffers[name] for each in replicas]) for name in names]
        seeds = [self._pass_seed(each) for each in replicas]
        losses, grads, *buffers = BROKER.get()(self.batched, Request(flats, batch, buffers, seeds))
        for name, rows in zip(names, buffers, strict=True):
            for replica, row in zip(replicas, rows, strict=True):
                replica.buffers[name] = row.clone()
        return list(zip(losses.unbind(), grads.unbind(), strict=True))

    def _pass_seed(self, replica: Replica) -> int:
        return keyed_seed(self.seed, "pass", replica.rank, replica.drawn)

    def _single(self, replica: Replica, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        seed_globals(self._pass_seed(replica), self.device)
        loss, grads, unused = self.passes.single(self.params(replica), batch, replica.buffers)
        first = replica.drawn % self.accumulate[replica.rank] == 0
        replica.unused = unused if first else replica.unused & unused
        return loss, grads


Learner = ShapeLearner | TorchLearner


def choose_device(device: str | torch.device) -> torch.device:
    """Where the values are computed. It has no bearing on simulated time."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = torch.device("meta")
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(
            f'device={device!r} must be "auto", "cpu" or "cuda". It says where this machine '
            "computes; the simulated GPU belongs in ns.Node."
        )
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f'device={device!r}, but torch finds no such CUDA GPU; use device="cpu"')
    return torch.device(
        "cuda", torch.cuda.current_device() if chosen.index is None else chosen.index
    )


def _flatten(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([p.detach().reshape(-1) for p in trainable(model).values()])
