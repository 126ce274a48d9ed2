"""The training loss and the replicas' drift, step by step."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from netsim.runtime.errors import Halt
from netsim.training.large import blocks


class _Spread:
    """Offsets from the first replica, so that nothing large cancels. In 64 bits, order is moot."""

    def __init__(self, first: torch.Tensor) -> None:
        self._first = first.clone()
        self._total = torch.zeros_like(first, dtype=torch.float64)
        self._squares = self._total.new_zeros(())
        self.count = 0

    def add(self, weights: torch.Tensor) -> None:
        offset = weights.double() - self._first
        self._total += offset
        self._squares += offset.dot(offset)
        self.count += 1

    def variance(self) -> torch.Tensor:
        mean = self._total / self.count
        return self._squares / self.count - mean.dot(mean)


class Curves:
    def __init__(self, workers: int) -> None:
        self.train_losses: dict[int, list[float]] = defaultdict(lambda: [0.0, 0])  # sum and count
        self.drift: list[tuple[int, torch.Tensor]] = []
        self._workers = workers
        self._spreads: dict[tuple[int, int], _Spread] = {}  # by step and block

    def trained(
        self, steps: Sequence[int], losses: Sequence[torch.Tensor], weights: Sequence[int] = ()
    ) -> None:
        """Note the losses of batches. One that is not finite ends the run there, on any device."""
        values = torch.stack(list(losses)).tolist()
        for step, loss, weight in zip(steps, values, weights or [1] * len(steps), strict=True):
            if not math.isfinite(loss):
                raise Halt("diverged", f"the training loss became {loss} at step {step}")
            self.train_losses[step][0] += loss * weight
            self.train_losses[step][1] += weight

    def stepped(self, step: int, replicas: Sequence[torch.Tensor]) -> None:
        """Note some replicas' weights after a step, before any sync, for the drift."""
        variances = []
        for part in blocks(replicas[0]):
            key = step, part.start
            spread = self._spreads.pop(key, None) or _Spread(replicas[0][part])
            for params in replicas:
                spread.add(params[part])
            if spread.count == self._workers:
                variances.append(spread.variance())
            else:
                self._spreads[key] = spread
        if variances:
            self.drift.append((step, torch.stack(variances).sum().clamp(min=0).sqrt().float()))
            self._spreads = {key: each for key, each in self._spreads.items() if key[0] > step}
