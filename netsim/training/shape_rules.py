"""The result's shape for common operations, without torch's meta kernels.

Those import torch's compiler and SymPy, which takes as long as importing torch itself.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from netsim.training.containers import map_tensors

Shape = tuple[int, ...]
_ARITHMETIC = (
    "add sub rsub mul div truediv rdiv floordiv mod remainder pow neg abs sign sqrt square"
)
_OTHERS = "round clamp lerp nan_to_num zeros_like clone copy"
_ELEMENTWISE = {*_ARITHMETIC.split(), *_OTHERS.split()}


def outcome(
    func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[Shape, torch.dtype] | None:
    """The shape by rule and the type by trying single elements; None where there is no rule."""
    shape = _shape(getattr(func, "__name__", "").strip("_"), args, kwargs)
    if shape is None:
        return None
    if kwargs.get("out") is not None:
        return shape, kwargs["out"].dtype
    if func is torch.nn.functional.pad:
        return shape, args[0].dtype
    small_args, small_kwargs = map_tensors(
        lambda t: torch.ones((1,) * t.dim(), dtype=t.dtype), (args, kwargs)
    )
    return shape, func(*small_args, **small_kwargs).dtype


def _shape(name: str, args: Any, kwargs: dict[str, Any]) -> Shape | None:
    if name in _ELEMENTWISE:
        operands = (*args, *kwargs.values())
        return np.broadcast_shapes(*(t.shape for t in operands if isinstance(t, torch.Tensor)))
    dim: Any = args[1] if len(args) > 1 else kwargs.get("dim")
    if name == "pad" and args and len(dim or ()) == 2:
        return (*args[0].shape[:-1], args[0].shape[-1] + sum(dim))
    if name in ("amax", "mean", "sum") and type(dim) is int and len(args) < 3 and args[0].dim():
        return _along(args[0].shape, dim, [1] if kwargs.get("keepdim") else [])
    if name in ("cat", "stack") and args and args[0] and args[0][0].dim():
        shapes, dim = [tuple(t.shape) for t in args[0]], dim or 0
        if name == "stack" and len(set(shapes)) == 1:
            place = dim % (len(shapes[0]) + 1)
            return (*shapes[0][:place], len(shapes), *shapes[0][place:])
        if name == "cat" and len({_along(shape, dim, []) for shape in shapes}) == 1:
            return _along(shapes[0], dim, [sum(shape[dim] for shape in shapes)])
    return None


def _along(shape: Shape, dim: int, sizes: list[int]) -> Shape:
    """The shape with `sizes` in place of one dimension."""
    place = dim % len(shape)
    return (*shape[:place], *sizes, *shape[place + 1 :])
