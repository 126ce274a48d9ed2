"""How some of torch's functions run for many workers at once, where `vmap` is slow or refuses.

A rule gets a function's arguments as one worker sees them. It gives None to leave them to `vmap`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from netsim.training import torch_internals as internals
from netsim.training.stacked_layers import Linear, layer_norm

_multi_head_attention = internals.unguarded(F.multi_head_attention_forward)


class BatchRules(TorchFunctionMode):
    """Enter it within `vmap`.

    Args:
        generators: One for each worker, so that its draws don't depend on who else is there.
    """

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators
        self._level = internals.vmap_level() or 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _RULES and internals.vmap_level() == self._level:
            result = _RULES[func](self, *args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)

    def differs(self, tensor: Tensor) -> bool:
        """Whether each worker has its own."""
        return internals.unwrap_batched(tensor, self._level)[1] is not None

    def stacked(self, function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
        """`function` of all the workers' tensors. They and its result have the workers first."""
        rows = (None if each is None else self._rows(each) for each in tensors)
        result = internals.outside_vmap(lambda: function(*rows))
        return internals.wrap_batched(result, self._level)

    def drawn(self, like: Tensor, fill: Callable[..., object]) -> Tensor:
        """A new tensor, which `fill(tensor, generator=...)` has filled for each worker."""
        order = sorted(range(like.dim()), key=like.stride, reverse=True)  # as they lie in memory
        shape = [like.shape[dimension] for dimension in order]

        def draw() -> Tensor:
            rows = torch.empty(len(self._generators), *shape, dtype=like.dtype, device=like.device)
            for row, generator in zip(rows, self._generators, strict=True):
                fill(row, generator=generator)
            return rows.movedim(tuple(range(1, rows.dim())), tuple(each + 1 for each in order))

        return self.stacked(draw)

    def _rows(self, tensor: Tensor) -> Tensor:
        real, dimension = internals.unwrap_batched(tensor, self._level)
        if dimension is None:
            return real.expand(len(self._generators), *real.shape)
        return real.movedim(dimension, 0) if dimension else real


def _linear(
    rules: BatchRules, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    usual = weight.dim() == 2 and weight.is_floating_point() and input.numel() and weight.numel()
    usual = usual and (bias is None or bias.shape == weight.shape[:1])
    if not (usual and rules.differs(weight)) or torch.is_autocast_enabled(input.device.type):
        return None
    return rules.stacked(Linear.apply, input, weight, bias)


def _embedding(
    rules: BatchRules,
    input: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None,
    norm_type: float,
    **options: object,
) -> Tensor | None:
    """`vmap` joins the tables too, but pads only the first, and lets an id run into the next."""
    if any(options.values()) or not rules.differs(weight):
        return None

    def look_up(ids: Tensor, tables: Tensor) -> Tensor:
        workers, rows, width = tables.shape
        places = torch.arange(workers * rows, device=ids.device).view(workers, rows)
        chosen = places.gather(1, ids.reshape(workers, -1).long()).view(ids.shape)
        found = F.embedding(chosen, tables.reshape(-1, width))
        if padding_idx is None:
            return found
        return found.where((ids != padding_idx % rows).unsqueeze(-1), found.detach())

    return None if input.is_floating_point() else rules.stacked(look_up, input, weight)


def _layer_norm(
    rules: BatchRules,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor | None:
    if weight is None or not rules.differs(weight) or len(shape) != 1:
        return None
    if input.dtype != weight.dtype or input.itemsize < 4 or input.shape[-1:] != weight.shape:
        return None
    return rules.stacked(partial(layer_norm, eps=eps), input, weight, bias)


def _cross_entropy(
    rules: BatchRules,
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **options: object,
) -> Tensor | None:
    plain = not label_smoothing and all(value is None for value in options.values())
    if not plain or reduction != "mean" or (input.dim(), target.dim()) != (2, 1):
        return None

    def means(logits: Tensor, targets: Tensor) -> Tensor:
        losses = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=ignore_index, reduction="none"
        )
        return losses.view(targets.shape).sum(1) / (targets != ignore_index).sum(1)

    return rules.stacked(means, input, target)


def _attention(
    rules: BatchRules,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The fused kernel, with the workers as more samples. It has no dropout by generator."""
    alike = query.dim() == key.dim() == value.dim() == 4 and len(query) == len(key) == len(value)
    if alike and not dropout_p:

        def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            q, k, v = (each.flatten(0, 1) for each in (q, k, v))
            mask = None if mask is None else mask.flatten(0, 1)
            mixed = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
            )
            return mixed.unflatten(0, (-1, samples))

        samples = len(query)
        if attn_mask is not None:
            attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())].expand(samples, -1, -1, -1)
        return rules.stacked(fused, query, key, value, attn_mask)
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        future = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=key.device)
        scores = scores + future.triu(1)
    if attn_mask is None:
        weights = scores.softmax(-1)
    elif attn_mask.dtype == torch.bool:
        weights = rules.stacked(internals.safe_softmax, scores.where(attn_mask, -math.inf))
    else:
        weights = rules.stacked(internals.safe_softmax, scores + attn_mask)
    dropped = _dropout(rules, weights, dropout_p)
    return (weights if dropped is None else dropped) @ value


def _attention_layer(rules: BatchRules, *args: Any, **kwargs: Any) -> object:
    with rules:
        return _multi_head_attention(*args, **kwargs)


def _dropout(
    rules: BatchRules,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    spatial: int = 0,
) -> Tensor | None:
    """The same draws as torch's on the CPU. The last `spatial` dimensions share one."""
    if not (training and 0 < p < 1) or (spatial and input.dim() != 2 + spatial):
        return None
    like = input.new_empty((*input.shape[:2], *spatial * (1,))) if spatial else input
    kept = rules.drawn(like, partial(Tensor.bernoulli_, p=1 - p)).div_(1 - p)
    return input.mul_(kept) if inplace else input * kept


def _noise_like(
    rules: BatchRules, input: Tensor, fill: Callable[..., object], **options: object
) -> Tensor | None:
    return None if options else rules.drawn(input, fill)


def _fill(
    rules: BatchRules, tensor: Tensor, *args: object, fill: Callable[..., object], **options: object
) -> Tensor | None:
    """Such as `x.new_empty(shape).bernoulli_(0.9)`, which is how stochastic depth is written."""
    if options or not rules.differs(tensor) or any(map(torch.is_tensor, args)):
        return None
    return tensor.copy_(rules.drawn(tensor, lambda t, **kw: fill(t, *args, **kw)))


_RULES: dict[object, Callable[..., object]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.cross_entropy: _cross_entropy,
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _attention_layer,
    F.dropout: _dropout,
    F.dropout1d: partial(_dropout, spatial=1),
    F.dropout2d: partial(_dropout, spatial=2),
    F.dropout3d: partial(_dropout, spatial=3),
    torch.rand_like: partial(_noise_like, fill=Tensor.uniform_),
    torch.randn_like: partial(_noise_like, fill=Tensor.normal_),
    Tensor.bernoulli_: partial(_fill, fill=Tensor.bernoulli_),
    Tensor.normal_: partial(_fill, fill=Tensor.normal_),
    Tensor.uniform_: partial(_fill, fill=Tensor.uniform_),
}
