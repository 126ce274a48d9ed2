"""Reads a student's answers in whatever form they come, and turns every slip into a hint."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

import netsim as ns
from netsim.runtime.algorithm import Algorithm

Kind = TypeVar("Kind")


class NotYet(AssertionError):
    """A wrong answer, with a hint."""

    def _render_traceback_(self) -> list[str]:
        return [f"Not yet. {self}"]  # in a notebook, the hint without the traceback


class Unanswered(Exception):
    """An answer, or what it returns, is still None."""


def require(condition: object, hint: str) -> None:
    if not condition:
        raise NotYet(hint)


def given(answer: Any) -> Any:
    if answer is None or answer is ...:
        raise Unanswered
    return answer


def shown(answer: Any) -> str:
    if inspect.isfunction(answer) or inspect.isclass(answer):
        return f"`{answer.__name__}` itself"
    text = " ".join(repr(answer).split())
    return text if len(text) <= 40 else f"this {type(answer).__name__}"


def number(answer: Any, unit: str = "") -> float:
    """Any one finite number. Text may have the `unit` after it, and "%" means hundredths."""
    value, scale = _single(given(answer)), 1.0
    if isinstance(value, str):
        value = value.strip()
        if unit and value.lower().endswith(unit.lower()):
            value, scale = value[: -len(unit)], 0.01 if unit == "%" else 1.0
        value = re.sub(r"(?<=[1-9]),(?=\d{3}\b)|(?<=\d0),(?=\d{3}\b)", "", value)
    if not isinstance(value, bool | bytes):
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(result := float(value) * scale):
                return result
    wanted = {"": "", "%": ", such as 0.5 for 50%"}.get(unit, f", in {unit}")
    raise NotYet(f"Give one finite number{wanted}, and not {shown(answer)}.")


def numbers(answer: Any) -> list[float]:
    """A list, or a tuple, an array, a tensor or a generator."""
    many = isinstance(answer, Iterable) and not isinstance(answer, str | bytes | Mapping | set)
    many = many and getattr(answer, "ndim", 1) == 1
    require(many, f"Return a list of numbers, and not {shown(answer)}.")
    return [number(each) for each in attempt("Reading the list", list, answer)]


def yes_or_no(answer: Any) -> bool:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    word = str(_single(given(answer))).strip().lower().removesuffix(".0")
    require(word in words, f"Answer True or False, and not {shown(answer)}.")
    return words[word]


def a(kind: type[Kind], answer: Any, what: str) -> Kind:
    require(isinstance(given(answer), kind), f"That should be {what}, and is {shown(answer)}.")
    return answer


def call(function: Any, *arguments: Any) -> Any:
    """What the student's function returns."""
    require(callable(function), f"Give `check` the function itself, and not {shown(function)}.")
    name = getattr(function, "__name__", "it")
    return given(attempt(f"{name}({', '.join(map(shown, arguments))})", function, *arguments))


def algorithm(answer: Any, **settings: Any) -> Algorithm:
    """An algorithm, called or not, with those of the `settings` that it has."""
    if inspect.iscoroutinefunction(answer):
        answer = attempt("@ns.algorithm", ns.algorithm, answer)
    if hasattr(answer, "own_pace") and callable(answer):
        known = {key: settings[key] for key in settings.keys() & answer.__signature__.parameters}
        answer = attempt(f"{answer.__name__}()", answer, **known)
    made = a(Algorithm, answer, "an algorithm")
    return made.replace(**{key: settings[key] for key in settings.keys() & made.settings})


def attempt(what: str, action: Callable[..., Kind], *arguments: Any, **settings: Any) -> Kind:
    """Runs code that is partly the student's. Its error becomes the hint."""
    try:
        return action(*arguments, **settings)
    except (NotYet, Unanswered):
        raise
    except Exception as error:
        raise NotYet(f"{what} raised {type(error).__name__}: {error}") from None


def near(answer: float, measured: float, hint: str, *, within: float = 0.03) -> None:
    side = "high" if answer > measured else "low"
    require(math.isclose(answer, measured, rel_tol=within), f"{answer:.6g} is too {side}. {hint}")


def _single(value: Any) -> Any:
    """The plain value of an array, a tensor, a list or a tuple of one."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if hasattr(value, "item") and not inspect.isclass(value) and np.prod(value.shape) == 1:
        return value.item()
    return value
