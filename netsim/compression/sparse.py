"""A few of the numbers, with the rest carried over to the next time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from netsim import checks
from netsim.compression.averaging import Averaging, Outcome, wide
from netsim.compression.protocols import Payload

if TYPE_CHECKING:
    from netsim.runtime.worker import Worker


@dataclass(frozen=True)
class TopK:
    """The largest numbers, with error feedback (Stich et al., arXiv 1809.07599).

    Each worker picks other places, so the values travel with their indices, in an all-gather whose
    cost grows with the number of workers. An index has 32 bits, or 64 where those are too few.

    Args:
        fraction: The share of the numbers that is sent.
    """

    fraction: float = 0.01
    error_feedback: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.fraction(self.fraction, "fraction")

    def encode(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What travels: the values and their indices."""
        flat, size = tensor.reshape(-1), tensor.numel()
        places = flat.abs().topk(kept(size, self.fraction), sorted=False)[1]
        return flat[places], places.to(torch.int32 if size <= 2**31 else torch.int64)

    def decode(self, payload: Payload, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """What arrives of a tensor of this shape and type."""
        values, places = payload
        flat = values.new_zeros(math.prod(shape)).index_add_(0, places, values)
        return flat.reshape(tuple(shape)).to(dtype)

    def work(self, tensor: torch.Tensor) -> tuple[float, float]:
        """The FLOPs and the bytes of memory traffic to encode and decode it."""
        return 0, 12 * tensor.nbytes

    async def average(self, flat: torch.Tensor, how: Averaging) -> Outcome:
        """One worker's side of `Channel.mean`."""
        own = self.encode(flat)
        gathered = await how.worker.all_gather(own, group=how.group)
        total = wide(torch.zeros_like(flat))
        for values, places in gathered.values():
            total.index_add_(0, places, wide(values))
        return (total / len(gathered)).to(flat.dtype), flat.index_fill(0, own[1].long(), 0)


@dataclass(frozen=True)
class RandomK:
    """Numbers picked at random, with error feedback (Stich et al., arXiv 1809.07599).

    The places follow from a common seed, so only the values travel, in an all-reduce.

    Args:
        fraction: The share of the numbers that is sent.
    """

    fraction: float = 0.1
    error_feedback: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.fraction(self.fraction, "fraction")

    def work(self, tensor: torch.Tensor) -> tuple[float, float]:
        """The FLOPs and the bytes of memory traffic to encode and decode it."""
        return 0, 6 * tensor.nbytes

    async def average(self, flat: torch.Tensor, how: Averaging) -> Outcome:
        """One worker's side of `Channel.mean`."""
        places = random_places(how.worker, flat.numel(), self.fraction, *how.keys)
        mean = await how.worker.all_reduce(flat[places], group=how.group)
        return torch.zeros_like(flat).index_copy_(0, places, mean), flat.index_fill(0, places, 0)


@dataclass(frozen=True)
class RandomMessages:
    """RandomK between two workers: the values, and the seed of their places."""

    worker: "Worker"
    fraction: float
    part: slice

    def encode(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        worker = self.worker
        seed = worker.seed("message", worker.rank, draw_key(worker), self.part.start)
        return tensor[random_places(worker, tensor.numel(), self.fraction, seed)], seed

    def decode(self, payload: Payload, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        values, seed = payload
        places = random_places(self.worker, math.prod(shape), self.fraction, seed)
        return values.new_zeros(tuple(shape)).index_copy_(0, places, values).to(dtype)


def kept(size: int, fraction: float) -> int:
    """How many of `size` numbers make up the fraction; at least one, if there is one."""
    return min(size, max(1, round(size * fraction)))


def draw_key(worker: "Worker") -> int:
    """The step. Shapes draw nothing, and a run that doesn't read the step can skip its cycles."""
    return 0 if worker.params.is_meta else worker.steps


def random_places(worker: "Worker", size: int, fraction: float, *keys: object) -> torch.Tensor:
    """A fraction of the indices below `size`, alike on every worker that gives these keys."""
    return worker.random((size,), "places", *keys).topk(kept(size, fraction))[1]
