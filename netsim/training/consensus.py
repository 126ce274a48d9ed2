"""The mean of replicas, or the join of their parts, gathered one worker at a time."""

from dataclasses import dataclass

import torch

from netsim.training.large import blocks
from netsim.training.learner import TorchLearner
from netsim.training.replica import Replica
from netsim.training.weights import Weights


@dataclass(frozen=True)
class Piece:
    """The weights that one worker holds, and where they lie in the whole model."""

    params: torch.Tensor | None  # None while they are the initial ones
    buffers: dict[str, torch.Tensor]
    index: torch.Tensor | slice | None = None  # None for the whole model

    @classmethod
    def of(cls, replica: Replica) -> "Piece":
        """The replica's own tensors, not copies."""
        index = replica.part.index() if replica.part else None
        return cls(replica.params, replica.buffers, index)

    def copy(self, device: torch.device | str | None = None) -> "Piece":
        params = None if self.params is None else self.params.to(device, copy=True)
        buffers = {key: buffer.to(device, copy=True) for key, buffer in self.buffers.items()}
        return Piece(params, buffers, self.index)


class _Mean:
    """Running sums in float64, so the order in which workers arrive does not show."""

    def __init__(self, initial: Weights) -> None:
        self._initial = initial
        self._total: torch.Tensor | None = None
        self._wholes = 0
        self._parts: torch.Tensor | None = None  # for each element, the parts that had it
        self._buffers: dict[str, tuple[torch.Tensor, int]] = {}

    @property
    def has_params(self) -> bool:
        return self._total is not None

    def add_params(self, piece: Piece) -> None:
        flat = self._initial.flat
        if self._total is None:
            self._total = torch.zeros_like(flat, dtype=_wide(flat[:0]).dtype)
        params = None if piece.params is None else piece.params.to(flat.device)
        if piece.index is None:
            self._wholes += 1
            for part in blocks(flat):
                self._total[part].add_((flat if params is None else params)[part])
            return
        if self._parts is None:
            self._parts = torch.zeros_like(flat, dtype=torch.int32)
        self._total[piece.index] += flat[piece.index] if params is None else params
        self._parts[piece.index] += 1

    def add_buffers(self, piece: Piece) -> None:
        for key, buffer in piece.buffers.items():
            total, count = self._buffers.get(key, (0, 0))
            self._buffers[key] = total + _wide(buffer.to(self._initial.flat.device)), count + 1

    def over(self, below: Weights, params: bool = True) -> Weights:
        """The means, with `below` wherever nothing was added."""
        flat = below.flat
        if params and self._total is not None:
            flat = flat.clone()
            for part in blocks(flat):
                if self._parts is None:
                    flat[part] = self._total[part] / self._wholes
                else:
                    count = self._parts[part] + self._wholes
                    flat[part] = torch.where(count > 0, self._total[part] / count, flat[part])
        buffers = {
            key: (total / count).to(below.buffers[key].dtype)
            for key, (total, count) in self._buffers.items()
        }
        return Weights(flat, below.buffers | buffers)


class Consensus:
    """The run's model: the servers' where there are any, and otherwise the workers' mean."""

    def __init__(self, learner: TorchLearner) -> None:
        self._initial = learner.initial
        self._served = _Mean(learner.initial)
        self._own = _Mean(learner.initial)
        self._spare = _Mean(learner.initial)

    def add(self, own: Piece, served: Piece | None = None) -> None:
        if served is not None:
            self._served.add_params(served)
            self._served.add_buffers(served)
        if not self._served.has_params:
            self._own.add_params(own)
        self._own.add_buffers(own)

    def fill(self, own: Piece, served: Piece | None = None) -> None:
        """Add weights that count only where nobody holds any."""
        if served is not None:
            self._served.add_params(served)
            self._served.add_buffers(served)
        self._spare.add_params(own)
        self._spare.add_buffers(own)

    def weights(self) -> Weights:
        """Whatever nobody holds keeps its initial value."""
        from_workers = not self._served.has_params
        below = self._spare.over(self._initial, from_workers)
        return self._served.over(self._own.over(below, from_workers))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
