"""Layers whose inputs and weights have the workers as their first dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Linear(torch.autograd.Function):
    """torch's own backward pass gives the weights' gradient transposed, which is slow to copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = _rows(x)
        ctx.save_for_backward(rows, weight)
        ctx.shape = x.shape
        result = rows.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(rows, weight.mT)
        return _shaped(result, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad = _rows(grad)
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            grad.bmm(weight).view(ctx.shape) if for_x else None,
            grad.mT.bmm(rows) if for_weight else None,
            grad.sum(1) if for_bias else None,
        )


class _Affine(torch.autograd.Function):
    """`x * weight + bias` in one kernel, and without the extra ones of `addcmul`'s backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, weight = _rows(x), weight[:, None]
        ctx.save_for_backward(rows, weight)
        return _shaped(rows * weight if bias is None else bias[:, None].addcmul(rows, weight), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        shape, grad = grad.shape, _rows(grad)
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            (grad * weight).view(shape) if for_x else None,
            (grad * rows).sum(1) if for_weight else None,
            grad.sum(1) if for_bias else None,
        )


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension. The CPU's kernel is twice as quick with weights as without."""
    width = x.shape[-1:]
    ones = torch.ones(width, dtype=x.dtype, device=x.device)
    return _Affine.apply(F.layer_norm(x, width, ones, torch.zeros_like(ones), eps), weight, bias)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1, x.shape[-1])


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    """Detached, since a Function's result that is a view may not be changed in place."""
    return rows.view(*like.shape[:-1], -1).detach()
