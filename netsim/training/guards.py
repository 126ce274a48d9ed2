"""Tells whether the Python state that a pass can read has changed, so that its tape is stale."""

import dis
import enum
import functools
import numbers
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from netsim.training.torch_internals import storage_id, writes

# What their functions do follows from their arguments.
_LIBRARIES = {"torch", "netsim", "transformers", "peft", "torchvision", "timm", "einops", "numpy"}
_LIBRARIES |= {"builtins", "math", "operator", "functools", "typing", "collections", "abc", "enum"}
_CONSTANTS: tuple[type, ...] = (type(None), type(...), numbers.Number, str, bytes, range, slice)
_CONSTANTS += (enum.Enum, torch.dtype, torch.device, np.ufunc, types.GetSetDescriptorType)
_IMPURE = {"print", "open", "input", "eval", "exec", "globals", "breakpoint", "__import__"}
MOST_ITEMS = 4096


class Unguardable(Exception):
    """The code reaches something whose changes can't be seen, such as a clock or a file."""


class Guards:
    """Watches every attribute, container, global and closure that `roots` can reach."""

    def __init__(self, *roots: object) -> None:
        self._collections: list[Collection[object]] = []  # live views
        self._getters: list[Callable[[], object]] = []
        self._tensors: list[torch.Tensor] = []
        self._scalars: list[torch.Tensor] = []
        self._names = {"forward"}  # that the user's code mentions
        self._members: dict[str, list[object]] = defaultdict(list)  # of the user's classes, unread
        seen: dict[int, object] = {}
        stack = list(roots)
        while stack := stack or self._mentioned():
            value = stack.pop()
            if not isinstance(value, _CONSTANTS) and id(value) not in seen:
                seen[id(value)] = value
                stack += self._watch(value)
        self._held = list(self._values())  # so that no id is used twice
        self._state = self._read()

    def hold(self) -> bool:
        """Whether all is as it was."""
        return self._read() == self._state

    def _values(self) -> Iterator[object]:
        return chain(chain.from_iterable(self._collections), (get() for get in self._getters))

    def _read(self) -> list[object]:
        lengths = map(len, self._collections)
        tensors = *map(writes, self._tensors), *map(storage_id, self._tensors)
        scalars = (each.item() for each in self._scalars)  # a write to `.data` is not counted
        return [*map(id, self._values()), *lengths, *tensors, *scalars]

    def _mentioned(self) -> list[object]:
        return [
            each for name in self._names & self._members.keys() for each in self._members.pop(name)
        ]

    def _watch(self, value: Any) -> Iterable[object]:
        """Note it, and give what it refers to."""
        if isinstance(value, torch.Tensor):
            if value.is_inference() or value.layout != torch.strided:
                raise Unguardable("a tensor that keeps no count of its changes")
            self._tensors.append(value)
            self._scalars += [value] if value.numel() == 1 and value.is_cpu else []
            return ()
        if isinstance(value, dict | list | set | tuple | frozenset):
            if len(value) > MOST_ITEMS:
                raise Unguardable("a container that would take longer to watch than a pass")
            held = value.values() if isinstance(value, dict) else value
            self._collections.append(held)
            return *held, type(value), getattr(value, "__dict__", None) or None
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod | property):
            return (getattr(value, "fget", None) or value.__wrapped__,)  # type: ignore[union-attr]
        if isinstance(value, types.ModuleType | types.BuiltinFunctionType):
            module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if _is_library(module) and value.__name__ not in _IMPURE:
                return ()
        elif isinstance(value, types.SimpleNamespace):
            return (vars(value),)
        elif hasattr(value, "__dict__"):
            return vars(value), type(value)
        raise Unguardable(type(value).__name__)

    def _function(self, function: types.FunctionType) -> Iterable[object]:
        scope = function.__globals__
        getters = [functools.partial(_contents, cell) for cell in function.__closure__ or ()]
        if not _is_library(scope.get("__name__")):
            for step in _instructions(function.__code__):
                name = step.argval if isinstance(step.argval, str) else ""
                is_global = step.opname.endswith("_GLOBAL")
                if step.opname == "IMPORT_NAME" or (is_global and name in _IMPURE):
                    raise Unguardable(name)
                self._names.add(name)
                getters += [functools.partial(scope.get, name)] if is_global else []
        self._getters += getters
        defaults = function.__defaults__, function.__kwdefaults__
        return vars(function), *defaults, *(get() for get in getters)

    def _class(self, kind: type) -> Iterable[object]:
        """A member counts if the user's code mentions it, or if a library may call it."""
        if _is_library(kind.__module__):
            return ()
        self._collections.append(vars(kind).values())
        library = [base for base in kind.__mro__ if _is_library(base.__module__)]
        for name, member in vars(kind).items():
            special = name.startswith("__")
            if name == "__init__" and issubclass(kind, torch.nn.Module):
                continue
            if special and not isinstance(member, types.FunctionType):
                continue
            self._members[name].append(member)
            if special or any(hasattr(base, name) for base in library):
                self._names.add(name)
        return kind.__bases__


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
