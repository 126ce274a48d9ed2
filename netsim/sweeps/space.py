"""The settings that are searched, and the next place to try among them."""

import itertools
import math
import numbers
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import qmc

from netsim import checks, limits

Places = dict[str, float]  # for each setting, a number in its range or the index of a choice
EDGE = 0.05  # of a range
DRAWS = 1024  # in which a place that is new must turn up


@dataclass(frozen=True)
class Span:
    """The numbers from `low` to `high`."""

    low: float
    high: float
    whole: bool

    @property
    def ends(self) -> Sequence[float]:
        return self.low, self.high

    def at(self, share: float) -> float:
        """The place so far along."""
        if self.low > 0:
            return self.rounded(self.low * (self.high / self.low) ** share)
        return self.rounded(self.low + share * (self.high - self.low))

    def rounded(self, place: float) -> float:
        """To a hundredth of the range or finer, in few digits."""
        if self.whole:
            return round(place)
        digits = 3 + max(0, math.floor(math.log10((abs(place) or 1e-300) / (self.high - self.low))))
        return min(self.high, max(self.low, float(f"{place:.{digits}g}")))

    def value(self, place: float) -> Any:
        return place

    def at_edge(self, place: float) -> bool:
        return not self.at(EDGE) <= place <= self.at(1 - EDGE) or place in self.ends

    def distribution(self, optuna: Any) -> Any:
        kind = "IntDistribution" if self.whole else "FloatDistribution"
        return getattr(optuna.distributions, kind)(self.low, self.high, log=self.low > 0)


@dataclass(frozen=True)
class Choices:
    """Numbers are taken as a scale, and anything else as unrelated."""

    values: tuple[Any, ...]
    ordered: bool

    @property
    def ends(self) -> Sequence[float]:
        return range(len(self.values))

    def at(self, share: float) -> float:
        return int(share * len(self.values))

    def rounded(self, place: float) -> float:
        return place

    def value(self, place: float) -> Any:
        return self.values[int(place)]

    def at_edge(self, place: float) -> bool:
        return self.ordered and len(self.values) > 2 and place in (0, len(self.values) - 1)

    def distribution(self, optuna: Any) -> Any:
        if self.ordered:
            return optuna.distributions.IntDistribution(0, len(self.values) - 1)
        return optuna.distributions.CategoricalDistribution(list(self.ends))


Dimension = Span | Choices


def dimension(name: str, values: object) -> Dimension:
    """What `search` gives for one setting."""
    argument = f"search[{name!r}]"
    if isinstance(values, tuple) and len(values) == 2 and all(map(_is_number, values)):
        whole = all(isinstance(each, numbers.Integral) for each in values)
        low, high = map(checks.as_float, values)
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"{argument} must be (low, high), finite and rising, not {values}")
        return Span(int(low), int(high), True) if whole else Span(low, high, False)
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if not isinstance(values, list | tuple | range) or not values:
        raise TypeError(f"{argument} must be (low, high) or a list of choices, not {values!r}")
    listed = limits.listed(values, limits.CHOICES, argument)
    if all(map(_is_number, listed)):
        return Choices(tuple(sorted(set(listed))), True)
    return Choices(tuple(listed), False)


def blind_trials(space: dict[str, Dimension]) -> int:
    """How many places `suggest` gives before it looks at any score."""
    return len(space) + 2


def suggest(space: dict[str, Dimension], tried: list[Places], scores: list[float]) -> Places | None:
    """A place that is new, or None. It follows from the arguments alone, so a search can resume.

    The first is the middle, and the next few are spread evenly. Then a Gaussian process chooses.
    """
    if not space:
        return None if tried else {}
    finite = {score for score in scores if score < math.inf}
    if len(tried) >= blind_trials(space) and len(finite) > 1:
        places = _most_promising(space, tried, scores)
        if places not in tried:
            return places
    spread = qmc.Sobol(len(space), seed=0).random(DRAWS)
    for shares in itertools.chain([len(space) * [0.5]], spread):
        pairs = zip(space.items(), shares, strict=True)
        if (places := {name: each.at(float(share)) for (name, each), share in pairs}) not in tried:
            return places
    return None


def _most_promising(
    space: dict[str, Dimension], tried: list[Places], scores: list[float]
) -> Places:
    optuna = checks.extra("optuna", "tune")
    distributions = {name: each.distribution(optuna) for name, each in space.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.GPSampler(seed=len(tried), n_startup_trials=1)
            study = optuna.create_study(sampler=sampler)
            for places, score in zip(tried, _evened(scores), strict=True):
                trial = optuna.create_trial(params=places, distributions=distributions, value=score)
                study.add_trial(trial)
            found = study.ask(distributions).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {name: each.rounded(found[name]) for name, each in space.items()}


def _evened(scores: list[float]) -> list[float]:
    """On a scale on which a run that blew up doesn't hide the differences among the good ones."""
    values = np.array(scores)
    finite = values[np.isfinite(values)]
    above = np.minimum(values, finite.max()) - finite.min()
    usual = np.median(above[np.isfinite(values) & (above > 0)])
    return (np.log1p(above / usual) + np.isinf(values)).tolist()


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
