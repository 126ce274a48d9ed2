"""What a user's function or class can reach, apart from its arguments."""

import builtins
import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType

# Their functions depend only on their arguments and torch's generator, and leave no other trace,
_PURE_PACKAGES = {"builtins", "netsim", "torch", "numpy", "simpy", "math", "operator", "_operator"}
_PURE_PACKAGES |= {"abc", "bisect", "_bisect", "collections", "contextlib", "dataclasses", "enum"}
_PURE_PACKAGES |= {"functools", "_functools", "heapq", "_heapq", "itertools", "types", "typing"}
# but for those with one of these words in their full name.
_IMPURE = {"print", "open", "input", "breakpoint", "eval", "exec", "id", "hash"}
_IMPURE |= {"getattr", "globals", "locals", "vars", "random", "seed", "distributed", "utils"}
_IMPURE |= {"__import__"}
_IMPURE |= {"save", "savez", "savetxt", "load", "loadtxt", "fromfile", "memmap", "datetime64"}


class Opaque(Exception):
    """The run holds something whose state can't be seen, or that acts outside the run."""


def is_pure(module: str | None, name: str = "") -> bool:
    """Whether it needs no looking into. Raises Opaque if it is known not to be pure."""
    words = f"{module}.{name}".split(".")
    if words[0] in _PURE_PACKAGES and not _IMPURE.isdisjoint(words):
        raise Opaque(f"{module}.{name}")
    return words[0] in _PURE_PACKAGES


def named_by(function: FunctionType) -> Iterator[object]:
    """The values of the global names in its code. A module gives the members that it names."""
    variables, names = _names(function.__code__)
    for variable in variables:
        value = function.__globals__.get(variable, vars(builtins).get(variable))
        if isinstance(value, ModuleType):
            yield from _members(value, names, set())
        else:
            yield value


def _members(module: ModuleType, names: tuple[str, ...], seen: set[ModuleType]) -> Iterator[object]:
    seen.add(module)
    for name in names:
        if name not in vars(module):
            is_pure(module.__name__, name if name in dir(module) else "")  # it may load late
            continue
        value, pure = vars(module)[name], is_pure(module.__name__, name)
        if not isinstance(value, ModuleType):
            yield None if pure else value
        elif value not in seen:
            yield from _members(value, names, seen)


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The global variables of the code and of that within it; and all their names."""
    variables, names = set(), set(code.co_names)
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            raise Opaque(f"import {instruction.argval}")
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            variables.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            variables.update(_names(inner)[0])
            names.update(_names(inner)[1])
    return tuple(sorted(variables)), tuple(sorted(names))
