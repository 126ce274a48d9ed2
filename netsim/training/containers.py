"""Tensors inside whatever holds them: a tuple, any Mapping, a dataclass or a namespace."""

import copy
import dataclasses
from collections import UserDict, UserList
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from netsim.training.torch_internals import tree_leaves, tree_map

Tree = TypeVar("Tree")


def entries(value: object) -> dict[Any, Any] | None:
    """What a container holds, by name or else by position. None if `value` is no container."""
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list | UserList):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_entries(like: Any, held: dict[Any, Any]) -> Any:
    """A container of the same kind that holds these instead. `like` stays as it is."""
    if isinstance(like, dict | UserDict | list | UserList):
        container = copy.copy(like)
        for key, value in held.items():
            container[key] = value
        return container
    if isinstance(like, Mapping):
        try:
            return type(like)(held)  # type: ignore[call-arg]
        except TypeError:  # a DataLoader then gives a dict too
            return held
    if isinstance(like, tuple):
        return type(like)(*held.values()) if hasattr(like, "_fields") else type(like)(held.values())
    container = copy.copy(like)
    for name, value in held.items():
        object.__setattr__(container, name, value)  # it may be frozen
    return container


def nested_entries(value: object) -> Iterator[tuple[Hashable, Any]]:
    """The entries at every depth, each with its name or position."""
    for key, entry in (entries(value) or {}).items():
        yield key, entry
        yield from nested_entries(entry)


def leaves(tree: object) -> list[Any]:
    """Everything in it that is no container."""
    found = []
    for node in tree_leaves(tree):
        held = entries(node)
        found += [node] if held is None else leaves(held)
    return found


def tensors_in(tree: object) -> list[torch.Tensor]:
    if type(tree) is list and all(isinstance(each, torch.Tensor) for each in tree):  # most batches
        return list(tree)
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], object], tree: Tree) -> Tree:
    """The same containers, with `function` of each tensor."""

    def visit(node: object) -> object:
        if isinstance(node, torch.Tensor):
            return function(node)
        held = entries(node)
        if held is None or not tensors_in(held):
            return node
        return with_entries(node, tree_map(visit, held))

    return tree_map(visit, tree)


def with_tensors(like: Tree, tensors: Iterable[torch.Tensor]) -> Tree:
    """The containers of `like`, with these in the places of `tensors_in(like)`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), like)
