"""All that decides how a paused run goes on, wherever it is: in a coroutine's variables, in a
user's globals, in a message on its way.

The rule is to look at everything, and to give up on what can't be seen. So a new attribute that
keeps changing makes runs slow, and never wrong, until it is listed in `_LEFT_OUT`.
"""

import gc
import types
from collections import deque
from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from netsim.network.plans import Load
from netsim.runtime.accounts import Effort
from netsim.runtime.shortcuts.user_code import Opaque, is_pure, named_by
from netsim.runtime.state import RoundTag
from netsim.training.shapes import ShapeTensor

MOST_USER_ITEMS = 100_000  # in one container or tensor that only a user's code holds

# By class. They are fixed for the run, or are books that a skip brings up to date by itself.
_CONSTANT = {"Algorithm", "Cluster", "Cut", "Device", "Layout", "Pace", "Part", "Task", "Workload"}
_CONSTANT |= {"Group", "Scope", "Sharding", "ShapeLearner", "Planner", "Wiring", "Twins", "Mirrors"}
_CONSTANT |= {"Job", "Accounts", "Budget", "Evaluations", "Checkpoints", "ByteCounters"}
_CONSTANT |= {"Clock", "Agenda"}  # what they have pending is among the roots
# By class and attribute. They are caches, or numbers that only tell one event from another.
_LEFT_OUT = {
    "Machine": ("synced", "rounds_ended"),
    "Recovery": ("backends",),
    "Membership": ("frontier", "_listed", "_rosters"),
    "Exchange": ("_open",),
    "Collective": ("key",),
    "SimulatedBackend": ("_calls", "_internal_calls"),
    "WorkerState": ("round", "evaluation", "claimed", "handed", "idle_rounds"),
    "Rounds": ("_admissions", "_since_admission", "_total_seen", "_evaluated_at"),
    "Replica": ("drawn",),
    "Work": ("first_step",),
    "SkippingNetwork": ("_skipped",),
    "ChangingRates": ("_holds_until",),
    "Transfer": ("entry", "review"),
    "_Crowd": ("entry",),
    "Crowds": ("_stays",),
}
_STEP_NUMBERS = {"WorkerState": ("steps", "train_began"), "Order": ("step",)}
_ALGORITHMS_OWN = ("payload", "tag", "value")  # attributes of the runtime's objects
_RUNTIME = ("netsim.runtime.", "netsim.network.")

_PLAIN = {type(None), bool, int, str, bytes, complex, range, slice, type(...)}
_PLAIN |= {torch.dtype, torch.device, torch.Size}
_CODE = (types.ModuleType, types.CodeType, types.FrameType)
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_DESCRIPTORS += (types.MemberDescriptorType, types.GetSetDescriptorType)  # type: ignore[assignment]
_WRAPPERS = (types.CellType, types.MethodType, partial, property, staticmethod, classmethod)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MISSING = object()

Held = tuple[Sequence[object], bool]  # and whether they are the runtime's


class Count(NamedTuple):
    """An attribute that holds a step's number, or a receipt."""

    owner: object
    name: str
    value: int | Effort

    @property
    def steps(self) -> int:
        return self.value.steps if isinstance(self.value, Effort) else self.value


class Fingerprint:
    """A walk from `roots` through all that they refer to. It raises Opaque.

    Attributes:
        outline: All that must be the same at both ends of a cycle.
        numbers: The runtime's own floats, of which some are times or shares of the budget.
        counts: What goes up with the steps.
    """

    def __init__(self, roots: object, round_: int) -> None:
        """Tags count from that round."""
        self._round = round_
        self.outline: list[object] = [torch.get_rng_state().numpy().tobytes()]
        self.numbers: list[float] = []
        self.counts: list[Count] = []
        self.holds_user_code = False
        self._seen: dict[int, tuple[int, object]] = {}  # it holds them, so that no id is used twice
        self._stack: list[Held] = [((roots,), True)]
        while self._stack:
            values, ours = self._stack.pop()
            for value in values:
                if type(value) in _PLAIN:
                    self.outline.append(value)
                elif isinstance(value, float):
                    (self.numbers if ours else self.outline).append(value)
                else:
                    self._visit(value, ours)
        self._seen.clear()

    def _visit(self, value: Any, ours: bool) -> None:
        kind, note = type(value), self.outline.append
        if kind is ShapeTensor:
            note(value.signature)
        elif kind.__name__ in _CONSTANT and kind.__module__.startswith("netsim."):
            note(id(value) if kind.__name__ == "Group" else kind)
        elif kind is RoundTag:
            note(value.number - self._round)
        elif isinstance(value, Load):
            note(value.weights)
        elif kind is tuple and len(value) < 16:  # equal ones may or may not be one object
            note(len(value))
            self._stack.append((value, ours))
        elif id(value) in self._seen:
            note(("again", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = len(self._seen), value
            held = self._held(value, ours)
            note((kind, len(held[0])))
            self._stack.append(held)

    def _held(self, value: Any, ours: bool) -> Held:
        kind = type(value)
        if kind in (tuple, list, dict, set, frozenset, deque):
            return _items(value, ours), ours
        if kind in (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType):
            return _variables(value)
        if kind is types.FunctionType:
            self.holds_user_code |= not is_pure(value.__globals__.get("__name__"))
            return _reached_by(value)
        if isinstance(value, _WRAPPERS):
            return gc.get_referents(value), ours
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return _values(value, ours), ours
        if isinstance(value, type):
            self.outline.append(value)
            return _class_members(value), False
        if _written_in_python(cast(Hashable, kind)):
            return self._attributes(value, ours)
        return _built_in(value), ours

    def _attributes(self, value: Any, ours: bool) -> Held:
        kind: type = type(value)
        held = _items(value, ours) if isinstance(value, tuple | list | dict | deque) else []
        named = dict(getattr(value, "__dict__", ()))
        named.update((name, getattr(value, name, _MISSING)) for name in _slots(kind))
        if not kind.__module__.startswith("netsim."):
            return [kind, *held, *named.items()], False
        for name in _LEFT_OUT.get(kind.__name__, ()):
            named.pop(name, None)
        steps = _STEP_NUMBERS.get(kind.__name__, ())
        self.outline.append(tuple(named))
        for name, each in named.items():
            if type(each) is Effort or (name in steps and each is not None):
                self.counts.append(Count(value, name, each))
            elif name in _ALGORITHMS_OWN:
                self._stack.append(((each,), False))
            else:
                held.append(each)
        return held, kind.__module__.startswith(_RUNTIME)


def _items(container: Any, ours: bool) -> list[object]:
    """Plain ones come as one item, which is quicker to compare than to walk."""
    if not ours and len(container) > MOST_USER_ITEMS:
        raise Opaque("a large container")
    items = [*container, *container.values()] if isinstance(container, dict) else [*container]
    if isinstance(container, set | frozenset) and _PLAIN.issuperset(map(type, items)):
        return [repr(sorted(items, key=repr))]
    return items


def _variables(coroutine: Any) -> Held:
    """Where it stands, its variables, and the loops and expressions that it is in the middle of."""
    frames = (getattr(coroutine, name, None) for name in ("cr_frame", "gi_frame", "ag_frame"))
    frame = next(filter(None, frames), None)
    if frame is None:
        return (), False
    held = [each for each in gc.get_referents(coroutine) if not isinstance(each, _CODE[1:])]
    while held and held[-1] is None:  # it has one more once any code below it has caught an error
        held.pop()
    return [frame.f_lasti, *held], frame.f_globals.get("__name__", "").startswith(_RUNTIME)


def _reached_by(function: types.FunctionType) -> Held:
    module = function.__globals__.get("__name__", "")
    held = [id(function.__code__), function.__closure__]
    if module.startswith("netsim."):
        return held, module.startswith(_RUNTIME)
    if is_pure(module, function.__name__):
        return held, False
    defaults = function.__defaults__, function.__kwdefaults__
    return [*held, defaults, vars(function), *named_by(function)], False


def _values(array: Any, ours: bool) -> list[object]:
    if isinstance(array, torch.Tensor) and array.is_meta:
        return [array.shape, array.dtype]
    if not ours and np.prod(array.shape) > MOST_USER_ITEMS:
        raise Opaque("a large tensor")
    return [tuple(array.shape), str(array.dtype), *array.reshape(-1).tolist()]


def _class_members(kind: type) -> list[object]:
    if is_pure(kind.__module__, kind.__name__):
        return []
    if not _written_in_python(kind):
        raise Opaque(kind.__name__)
    members = vars(kind).items()
    own = [v for name, v in members if callable(v) or not name.startswith(("__", "_abc"))]
    return [*kind.__bases__, *own]


def _built_in(value: Any) -> Sequence[object]:
    """An object of a type that is written in C."""
    kind = type(value)
    if kind is object or isinstance(value, _DESCRIPTORS) or kind.__name__ == "_tuplegetter":
        return []
    if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        if not isinstance(value.__self__, types.ModuleType | None):
            return [value.__name__, value.__self__]
        if is_pure(value.__module__, value.__name__):
            return [value.__name__]
    elif kind.__name__ == "async_generator_asend":
        return gc.get_referents(value)
    elif kind.__name__ == "_lru_cache_wrapper":
        return [value.__wrapped__]
    elif isinstance(value, BaseException | types.SimpleNamespace):
        return [getattr(value, "args", None), vars(value)]
    elif kind.__module__ == "collections" and isinstance(value, dict):
        return [dict(value), getattr(value, "default_factory", None)]
    elif kind.__module__ in ("builtins", "_collections") and hasattr(kind, "__length_hint__"):
        return value.__reduce__()[1:]  # an iterator, with its place
    elif kind in (enumerate, zip, map, filter):
        return value.__reduce__()[1:]
    raise Opaque(kind.__name__)


@cache
def _written_in_python(kind: type) -> bool:
    """Whether its attributes and its items are all of an instance's state."""
    return kind is not object and all(
        each in (object, tuple, list, dict)
        or each.__module__ == "typing"
        or (
            each.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
            and not isinstance(vars(each).get("__new__"), types.BuiltinFunctionType)
        )
        for each in kind.__mro__
    )


@cache
def _slots(kind: type) -> tuple[str, ...]:
    members = (pair for each in kind.__mro__ for pair in vars(each).items())
    return tuple(name for name, each in members if isinstance(each, types.MemberDescriptorType))
