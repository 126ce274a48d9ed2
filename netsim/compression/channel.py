"""One worker's use of a compressor: its time, and what it has yet to send."""

from collections.abc import Awaitable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, cast, get_args

import torch

from netsim import checks
from netsim.compression import robust
from netsim.compression.aggregates import Aggregate
from netsim.compression.averaging import Averaging, Outcome
from netsim.compression.blocks import Blockwise
from netsim.compression.choices import Choice, codec_for, for_messages
from netsim.compression.demo import DeMo
from netsim.compression.feedback import bare, decayed
from netsim.compression.low_rank import PowerSGD
from netsim.compression.protocols import Dense, Payload
from netsim.compression.runs import Part, overlap, put, runs_of, take
from netsim.compression.sparse import draw_key

if TYPE_CHECKING:
    from netsim.runtime.worker import Worker

WHOLE = slice(None)
Shapes = tuple[tuple[int, ...], ...]


class Channel:
    """Compresses what one worker sends, or with `compress=None` passes it on as it is.

    Its tensors are flat and laid out like `worker.params[part]`. The sender's device is charged
    for encoding and decoding, at once and beforehand.

    Args:
        worker: Whose it is.
        compress: A name or a compressor.
        aggregate: What stands for the mean: "mean", "trimmed", "median" or "clipped".
        butterfly: Whether each member averages one piece, so that a quorum's sync can go on
            where it stood when a member is lost.
    """

    def __init__(
        self,
        worker: "Worker",
        compress: Choice,
        aggregate: Aggregate = "mean",
        *,
        butterfly: bool = False,
    ) -> None:
        self.aggregate = cast(Aggregate, checks.choice(aggregate, get_args(Aggregate), "aggregate"))
        self._worker = worker
        self._codec = codec_for(worker, compress)
        self._bare = None if self._codec is None else bare(self._codec)
        self._butterfly = butterfly
        self._feeds_back = self._codec is not None and self._codec.error_feedback
        self._warm_up = self._bare.warm_up if isinstance(self._bare, PowerSGD) else 0
        self._parts: dict[tuple[object, ...], tuple[Shapes, dict[int, torch.Tensor]]] = {}
        self._latest: Awaitable[torch.Tensor] | None = None
        robust.check_aggregate(self._bare, self.aggregate)

    @property
    def state(self) -> tuple[torch.Tensor, ...]:
        """The errors that wait to be sent, for a checkpoint."""
        return (self._errors,) if self._feeds_back else ()

    def mean(
        self,
        tensor: torch.Tensor,
        *,
        part: Part = WHOLE,
        group: Iterable[int] | None = None,
        key: object = None,
    ) -> Awaitable[torch.Tensor]:
        """Starts to average `tensor` among the group, whose members all get the same result.

        `key` is alike on all members and new in each round; by default, the step number.
        """
        worker = self._worker
        if self._warm_up and worker.steps > self._warm_up:
            self._warm_up = 0
        if (self._codec is None or self._warm_up) and self.aggregate == "mean":
            schedule = "butterfly" if self._butterfly else None
            return worker.all_reduce(tensor, group=group, schedule=schedule)
        runs = runs_of(part)
        if (place := tuple((run.start, run.stop) for run in runs)) not in self._parts:
            self._parts[place] = self._shapes(part) if self._feeds_back else (), {}
        shapes, memory = self._parts[place]
        keys = (draw_key(worker) if key is None else key, runs[0].start)
        how = Averaging(worker, None if group is None else tuple(group), shapes, keys, memory)
        if isinstance(self._bare, DeMo) and self._bare.sign and not tensor.is_meta:
            tensor = worker.rate_factor * tensor
        flat = tensor + take(self._errors, part) if self._feeds_back else tensor.clone()
        self._latest = worker.spawn(self._mean(flat, part, how, self._latest))
        return self._latest

    async def mix(
        self, weights: torch.Tensor, *, group: Iterable[int] | None = None
    ) -> torch.Tensor:
        """These weights, averaged among the group in such a way that rounding loses no step.

        Each member adds the difference between the mean and its own weights as the others saw
        them. So the members' mean is kept, and they differ by what rounding hid.
        """
        worker, codec = self._worker, self._codec
        if codec is None or not weights.numel():
            return await self.mean(weights, group=group)
        if codec.error_feedback:
            raise ValueError("Channel.mix needs a compressor without error feedback")
        how = Averaging(worker, None if group is None else tuple(group), (), (), {})
        await self._spend(weights)
        if self._latest is not None:
            await self._latest
        if self.aggregate == "mean":
            return await cast(Dense, codec).mix(weights, how)
        compressor = for_messages(worker, codec, WHOLE)
        result, seen = await robust.aggregate_gathered(weights, how, compressor, self.aggregate)
        return weights + (result - seen)

    async def pack(self, tensor: torch.Tensor, part: slice = WHOLE) -> Payload:
        """The payload for a message, which the receiver gives to `unpack`."""
        if self._codec is None or not tensor.numel():
            return tensor
        compressor = for_messages(self._worker, self._codec, part)
        await self._spend(tensor)
        if not self._feeds_back:
            return compressor.encode(tensor)
        flat = tensor + self._errors[part]
        payload = compressor.encode(flat)
        self._errors[part] = decayed(self._codec, flat - self.unpack(payload, flat))
        return payload

    def unpack(self, payload: Payload, like: torch.Tensor) -> torch.Tensor:
        """What arrives of a tensor with the shape and type of `like`."""
        if self._codec is None or not like.numel():
            return payload
        return for_messages(self._worker, self._codec, WHOLE).decode(
            payload, like.shape, like.dtype
        )

    @cached_property
    def _errors(self) -> torch.Tensor:
        return torch.zeros_like(self._worker.params)

    async def _mean(
        self,
        flat: torch.Tensor,
        part: Part,
        how: Averaging,
        before: Awaitable[torch.Tensor] | None,
    ) -> torch.Tensor:
        await self._spend(flat)
        if before is not None:
            await before  # so that all members call their collectives in one order
        if not flat.numel():
            return await how.worker.all_reduce(flat, group=how.group)
        mean, errors = await self._average(flat, how)
        if errors is not None:
            put(self._errors, part, errors)
        return mean

    async def _average(self, flat: torch.Tensor, how: Averaging) -> Outcome:
        in_pieces = self._butterfly and isinstance(self._bare, Blockwise)
        if self._codec is not None and self.aggregate == "mean" and not in_pieces:
            return await self._codec.average(flat, how)
        result, seen = await robust.aggregate_among(flat, how, self._bare, self.aggregate)
        return result, decayed(self._codec, flat - seen) if self._feeds_back else None

    async def _spend(self, tensor: torch.Tensor) -> None:
        flops, traffic = (0, 0) if self._codec is None else self._codec.work(tensor)
        if flops or traffic:
            await self._worker.spend(flops=flops, traffic=traffic)

    def _shapes(self, part: Part) -> Shapes:
        size, views, shapes = self._worker.params.numel(), self._worker.views(), []
        for name, place in self._worker.slices.items():
            if inside := overlap(place, part, size):
                whole = inside == place.stop - place.start
                shapes.append(tuple(views[name].shape) if whole else (inside,))
        return tuple(shapes)
