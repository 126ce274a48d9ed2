"""Records the kernels of a pass once, and runs them again without the model, autograd or `vmap`.

A small model's pass spends more time in those than in its kernels. The shapes never change, so each
view is a fixed window on the memory of an earlier result, and only those that are read are made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from netsim.training.torch_internals import BareDispatchMode, is_view, operator_call, storage_id

Window = tuple[tuple[int, ...], tuple[int, ...], int]  # sizes, strides and offset
Read = Callable[[list[Any]], Any]  # gives an argument from the slots
_MOVES_MEMORY = ("resize_", "resize_as_", "set_")


class Untapeable(Exception):
    """The function does something that a tape can't repeat."""


@dataclass(slots=True)
class _Kernel:
    call: Callable[..., Any]
    args: list[Any]
    reads: list[tuple[int, Read]]  # the arguments that differ in each replay
    writes: list[tuple[int | None, int]] = field(default_factory=list)  # a result and its slot
    frees: list[int] = field(default_factory=list)


class Tape:
    """Stands for a function of tensors, on others that have the same shapes and strides.

    The function is called once, and writes its results into some of those tensors. Any other that
    it reads is held by reference.
    """

    def __init__(self, function: Callable[[list[Tensor]], None], inputs: list[Tensor]) -> None:
        recorder = _Recorder(inputs)
        with recorder:
            function(inputs)
        self._kernels = recorder.kernels
        self._blank = [None] * (len(recorder.last_reader) - len(inputs))
        for slot, number in enumerate(recorder.last_reader):
            self._kernels[number].frees.append(slot)

    @torch.inference_mode()
    def __call__(self, inputs: list[Tensor]) -> None:
        slots: list[Any] = inputs + self._blank
        for kernel in self._kernels:
            args = kernel.args.copy()
            for place, read in kernel.reads:
                args[place] = read(slots)
            result = kernel.call(*args)
            for index, slot in kernel.writes:
                slots[slot] = result if index is None else result[index]
            for slot in kernel.frees:
                slots[slot] = None


class _Recorder(BareDispatchMode):
    """Each piece of memory that is an input or that a kernel makes has a slot."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.kernels: list[_Kernel] = []
        self.last_reader: list[int] = []  # of each slot
        self._slots: dict[int, tuple[int, Window, torch.dtype]] = {}  # by storage
        self._alive: list[object] = []  # so that no storage's id is used twice
        for tensor in inputs:
            self._add(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in _MOVES_MEMORY or set(types) - {Tensor}:
            raise Untapeable(name)
        if name == "lift_fresh":  # of `torch.tensor(...)`, whose result may be changed in place
            func = torch.ops.aten.clone.default
        if is_view(func) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        call, given = _positional(operator_call(func), args, kwargs)
        reads = {place: self._read(value) for place, value in enumerate(given) if self._has(value)}
        constants = [None if place in reads else value for place, value in enumerate(given)]
        kernel = _Kernel(call, constants, list(reads.items()))
        result = func(*args, **kwargs)
        several = isinstance(result, tuple | list)
        for index, each in enumerate(result) if several else [(None, result)]:
            if isinstance(each, Tensor) and _storage(each) not in self._slots:
                kernel.writes.append((index, self._add(each)))
        self.kernels.append(kernel)
        return result

    def _has(self, value: object) -> bool:
        """Whether any of it lies in a slot."""
        if isinstance(value, list | tuple):
            return any(map(self._has, value))
        return isinstance(value, Tensor) and _storage(value) in self._slots

    def _read(self, value: Any) -> Read:
        """What gives this argument in a replay."""
        if not self._has(value):
            return lambda slots: value
        if isinstance(value, list | tuple):
            parts = [self._read(each) for each in value]
            return lambda slots: [part(slots) for part in parts]
        slot, whole, dtype = self._slots[storage_id(value)]
        if value.dtype != dtype or value.is_conj() or value.is_neg():
            raise Untapeable("a view of another type")
        self.last_reader[slot] = len(self.kernels)
        if _window(value) == whole:
            return itemgetter(slot)
        sizes, strides, offset = _window(value)
        return lambda slots: slots[slot].as_strided(sizes, strides, offset)

    def _add(self, tensor: Tensor) -> int:
        slot = len(self.last_reader)
        self._slots[storage_id(tensor)] = slot, _window(tensor), tensor.dtype
        self._alive.append(tensor.untyped_storage())
        self.last_reader.append(len(self.kernels))
        return slot


def _positional(
    call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """The same call, with every tensor given by position."""
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    if fixed := {name: value for name, value in kwargs.items() if name not in names}:
        call = partial(call, **fixed)
    if not names:
        return call, list(args)
    count = len(args)

    def by_name(*given: Any) -> Any:
        return call(*given[:count], **dict(zip(names, given[count:], strict=True)))

    return by_name, [*args, *(kwargs[name] for name in names)]


def _storage(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Untapeable("a tensor that is not dense")
    return storage_id(tensor)


def _window(tensor: Tensor) -> Window:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
