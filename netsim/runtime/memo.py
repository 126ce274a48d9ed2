"""What thousands of workers would each work out from the same long tuple, worked out once."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_REMEMBERED = 16  # calls of each function


class _Same:
    """Equal only for the same object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def by_identity(function: Function) -> Function:
    """Like `lru_cache`, but it reads no argument other than a number, so a hit takes constant time.

    Nobody may change the arguments or the result. They should hold no tensors, since they are kept.
    """

    @lru_cache(_REMEMBERED)
    def remembered(*keys: object) -> object:
        return function(*(key.value if isinstance(key, _Same) else key for key in keys))

    @wraps(function)
    def call(*arguments: object) -> object:
        return remembered(*[a if isinstance(a, int | float) else _Same(a) for a in arguments])

    return cast(Function, call)
