"""Checks on arguments. Each error names the argument and the mend."""

import difflib
import importlib
import math
import numbers
import re
from collections.abc import Iterable
from types import ModuleType
from typing import SupportsFloat


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = {_loose(each): each for each in known}
    close = difflib.get_close_matches(_loose(str(name)), names, n=1, cutoff=0.55)
    if close:
        return f"did you mean {names[close[0]]!r}?"
    return f"choose from {', '.join(map(repr, names.values())) or 'nothing'}."


def choice(value: object, known: Iterable[str], argument: str) -> str:
    """The known name that `value` spells, ignoring case, spaces and dashes."""
    names = list(known)
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a name, not {value!r}; {suggestion('', names)}")
    for name in names:
        if _loose(name) == _loose(value):
            return name
    raise ValueError(f"unknown {argument} {value!r}; {suggestion(value, names)}")


def whole(value: object, argument: str, least: int = 1) -> int:
    """`value` as a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{argument} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least}, not {value}")
    return int(value)


def number(value: object, argument: str, *, zero: bool = False) -> float:
    """`value` as a finite positive number; `zero` allows 0 too."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, not {value!r}")
    result = as_float(value)
    if not math.isfinite(result) or result < 0 or (result == 0 and not zero):
        bound = "0 or more" if zero else "above 0"
        raise ValueError(f"{argument} must be finite and {bound}, not {value}")
    return result


def fraction(value: object, argument: str) -> float:
    """`value` as a share in (0, 1]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number in (0, 1], not {value!r}")
    if not 0 < as_float(value) <= 1:
        raise ValueError(f"{argument} must be in (0, 1], such as 0.1 for a tenth, not {value}")
    return float(value)


def as_float(value: SupportsFloat) -> float:
    """`value` as a plain float. An integer too large for one is infinite."""
    try:
        return float(value)
    except OverflowError:
        return math.inf


def extra(module: str, name: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"this needs {module}, from netsim's {name!r} extra; "
            f'in a clone of netsim, run: pip install ".[{name}]"'
        ) from error


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
