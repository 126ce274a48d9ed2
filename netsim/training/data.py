"""Which samples each replica trains on, and in what order."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from netsim.training.batches import Collate, fetch
from netsim.training.randomness import keyed_seed, seed_globals
from netsim.training.task import Task


def _tensors(dataset: Any) -> Sequence[torch.Tensor] | None:
    """The columns of a TensorDataset, or of a Subset of one, as `random_split` gives."""
    if type(dataset) is TensorDataset:
        return dataset.tensors
    whole = _tensors(dataset.dataset) if type(dataset) is Subset else None
    return whole and [tensor[torch.as_tensor(dataset.indices).long()] for tensor in whole]


class Source:
    """A dataset whose batches arrive on the device. A TensorDataset moves there once."""

    def __init__(self, dataset: Any, device: torch.device, collate_fn: Collate | None) -> None:
        self.dataset, self.device = dataset, device
        self.collate_fn = collate_fn
        tensors = None if collate_fn else _tensors(dataset)
        self.tensors = [tensor.detach().to(device) for tensor in tensors] if tensors else None

    def batch(self, indices: torch.Tensor, seed: int) -> Any:
        """The samples at `indices`; `seed` fixes any augmentation."""
        if self.tensors is not None:
            indices = indices.to(self.device)
            return [tensor[indices] for tensor in self.tensors]
        seed_globals(seed)
        return fetch(self.dataset, indices.tolist(), self.device, self.collate_fn)


class Shards:
    """The training data, divided among replicas. Batch k of a replica depends on nothing else."""

    def __init__(
        self,
        task: Task,
        source: Source,
        replicas: int,
        seed: int,
        shares: Sequence[int] | None = None,
    ) -> None:
        self.source, self.seed, self.batch_size = source, seed, task.batch_size
        self.owned = owned_samples(task, replicas, seed, shares)
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def batch(self, replica: int, number: int) -> Any:
        """The replica's batch of that number."""
        seed = keyed_seed(self.seed, "augment", replica, number)
        return self.source.batch(self.indices(replica, number), seed)

    def stacked(self, batches: Iterable[tuple[int, int]]) -> Any:
        """Those of several replicas and numbers, along a new first dimension. For resident data."""
        indices = np.array([self._indices(*each) for each in batches])
        return self.source.batch(torch.from_numpy(indices), 0)

    def size(self, replica: int) -> int:
        """Its samples."""
        return len(self.owned[replica])

    def indices(self, replica: int, number: int) -> torch.Tensor:
        return torch.from_numpy(self._indices(replica, number))

    def _indices(self, replica: int, number: int) -> np.ndarray:
        """Samples are drawn without replacement; an epoch's last, short batch is dropped."""
        owned = self.owned[replica]
        epoch, position = divmod(number, len(owned) // self.batch_size)
        if self._orders.get(replica, (None,))[0] != epoch:
            generator = np.random.default_rng(keyed_seed(self.seed, "shuffle", replica, epoch))
            self._orders[replica] = epoch, generator.permutation(owned)
        start = position * self.batch_size
        return self._orders[replica][1][start : start + self.batch_size]


def owned_samples(
    task: Task, replicas: int, seed: int, shares: Sequence[int] | None = None
) -> Sequence[np.ndarray]:
    """Each replica's sample indices. Without a `split`, they are in proportion to any `shares`."""
    count = len(task.train)
    if task.split is None and shares:
        owned = _in_proportion(count, shares)
    elif task.split is None:
        owned = [np.arange(replica, count, replicas) for replica in range(replicas)]
    else:
        split = task.split
        if hasattr(split, "at_least"):  # the built-in ones can promise each replica a batch
            split = split.at_least(task.batch_size)
        owned = [np.asarray(part, dtype=np.int64) for part in split(task.train, replicas, seed)]
        if len(owned) != replicas or any(((part < 0) | (part >= count)).any() for part in owned):
            raise ValueError(f"split must return {replicas} lists of indices below {count}")
    fewest = min(len(part) for part in owned)
    if fewest < task.batch_size:
        raise ValueError(
            f"train has {count} samples, which leaves one of {replicas} replicas {fewest}: fewer "
            f"than one batch of batch_size={task.batch_size}. Lower batch_size, use fewer workers "
            "or add data."
        )
    return owned


def _in_proportion(count: int, shares: Sequence[int]) -> list[np.ndarray]:
    """So all end an epoch together. Each one's samples are spread evenly over the data."""
    total = sum(shares)
    ends = [count * end // total for end in accumulate(shares)]
    places = np.concatenate([(np.arange(size) + 0.5) / size for size in np.diff([0, *ends])])
    return np.split(places.argsort(kind="stable").argsort(), ends[:-1])
