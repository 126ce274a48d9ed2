"""The inputs of some workers' passes, which can be cut up and joined."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netsim.training.containers import map_tensors, nested_entries, tensors_in, with_tensors


class Request(NamedTuple):
    """Each list, and each tensor of the batch and the buffers, has a row for each worker."""

    flats: list[Tensor]
    batch: Any
    buffers: list[Tensor]  # those that training changes
    seeds: list[int]

    def form(self) -> Hashable:
        """Equal for requests that differ only in their values and their number of workers."""
        return tuple(
            (key, each.shape[1:], each.stride(), each.dtype) if isinstance(each, Tensor) else key
            for key, each in nested_entries([self.batch])
        )

    def rows(self, chosen: list[int]) -> "Request":
        return Request(
            [self.flats[row] for row in chosen],
            map_tensors(lambda tensor: tensor[chosen], self.batch),
            [each[chosen] for each in self.buffers],
            [self.seeds[row] for row in chosen],
        )


def joined(requests: Sequence[Request]) -> Request:
    """Requests of one form as one."""
    columns = zip(*(tensors_in(each.batch) for each in requests), strict=True)
    return Request(
        [flat for each in requests for flat in each.flats],
        with_tensors(requests[0].batch, map(torch.cat, columns)),
        [torch.cat(column) for column in zip(*(each.buffers for each in requests), strict=True)],
        [seed for each in requests for seed in each.seeds],
    )
