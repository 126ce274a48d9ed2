"""What travels: tensors and plain values, alone or in tuples, lists and dicts."""

import numbers
from collections.abc import Callable
from typing import Any

import torch

from netsim.training.shapes import ShapeTensor

NUMBER_BYTES = 8
_SEQUENCES = tuple, list


def size_of(payload: Any) -> int:
    """The bytes on the wire."""
    if type(payload) is ShapeTensor:
        return payload.size_in_bytes
    if payload is None:
        return 0
    if isinstance(payload, _SEQUENCES):
        return sum(map(size_of, payload))
    if isinstance(payload, torch.Tensor):
        return payload.nbytes
    if isinstance(payload, dict):
        return sum(map(size_of, payload.values()))
    if isinstance(payload, numbers.Number):
        return NUMBER_BYTES
    if isinstance(payload, str | bytes):
        return len(payload)
    raise TypeError(
        f"a {type(payload).__name__} can't be sent; send tensors, numbers or strings, "
        "alone or in tuples, lists and dicts"
    )


def is_constant(payload: Any) -> bool:
    """Whether it needs no copy, since nothing in it can change."""
    if isinstance(payload, tuple):
        return all(map(is_constant, payload))
    return payload is None or isinstance(payload, ShapeTensor | int | float | str | bytes)


def copied(payload: Any) -> Any:
    """A copy that later changes to the original can't reach."""
    return mapped(payload, lambda tensor: tensor.detach().clone())


def mapped(payload: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The payload with `change` applied to each tensor that has values."""
    if type(payload) is ShapeTensor or payload is None:
        return payload
    if isinstance(payload, _SEQUENCES):
        items = [mapped(item, change) for item in payload]
        return getattr(payload, "_make", type(payload))(items)
    if isinstance(payload, torch.Tensor):
        return change(payload)
    if isinstance(payload, dict):
        return {key: mapped(item, change) for key, item in payload.items()}
    return payload
