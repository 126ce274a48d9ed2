"""Tunes several settings at once, with the same number of trials for each method."""

import math
import os
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from netsim import checks, limits
from netsim.rundata.labels import checked_target
from netsim.sweeps.driver import Outcomes, Work, cells_of, check_cells, drive
from netsim.sweeps.grid import Cell
from netsim.sweeps.space import Dimension, Places, blind_trials, dimension, suggest
from netsim.sweeps.table import tidy
from netsim.training.task import Task

_FIGURES = ("final_loss", "time_to_loss", "seconds", "bytes_sent")
_COLUMNS = ("trial", "best", "at_edge")


@dataclass
class _Search:
    """The trials of one combination of the axes. A trial has a cell for each seed."""

    seeds: list[Cell]
    space: dict[str, Dimension]  # the settings that have a bearing on it
    places: list[Places] = field(default_factory=list)
    trials: list[list[Cell]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    def cells(self, places: Places, built: dict[Hashable, Any]) -> list[Cell]:
        values = {name: each.value(places[name]) for name, each in self.space.items()}
        return [cell.changed(values, built) for cell in self.seeds]

    def score(self, outcomes: Outcomes, minimize: str | None, target_loss: float | None) -> None:
        """Score the trials that have no score yet. One that is unfinished is the worst."""
        for cells in self.trials[len(self.scores) :]:
            self.scores.append(_score(tidy(cells, outcomes, target_loss), minimize))


def tune(
    *what: Any,
    search: Mapping[str, tuple[float, float] | list[Any]],
    trials: int = 20,
    minimize: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    client: Any = None,
    target_loss: float | None = None,
    progress: bool = True,
    **axes: Any,
) -> pd.DataFrame:
    """A sweep in which some settings are searched, with Optuna. It needs the "tune" extra.

        ns.tune([ddp(), diloco()], lambda lr: char_gpt(lr=lr), cluster, steps=600,
                search={"lr": (1e-3, 3e-2), "outer_lr": (0.2, 1.0)})

    Each combination of the axes is tuned apart, with the same number of trials, on the settings
    that it takes. A `seed` axis is not tuned apart: a trial's score is the mean over its seeds.

    Args:
        what: As for `sweep`: the algorithm, task and cluster, or one function.
        search: For each setting, `(low, high)` or a list of choices. A range above 0 is searched on
            a logarithmic scale, and one of two ints holds only whole numbers.
        trials: For each combination. A search ends sooner only if no new choice is left.
        minimize: The column that scores a trial; by default `final_loss`, or a function's `value`.
            A trial that fails, diverges or has no such figure is the worst.
        folder: As for `sweep`. The same call carries on from there, also with more `trials`.
        client: As for `sweep`. The combinations and seeds of one trial run side by side.
        target_loss: Adds the column `time_to_loss`.
        progress: Whether to show a progress bar.
        axes: As for `sweep`.

    Returns:
        A sweep's table, with a row for each trial and seed. `best` marks each combination's winner.
        Its `at_edge` names the settings that lie at an end of their range, which should be widened.
    """
    space = _space(search, axes)
    trials = checks.whole(trials, "trials")
    target_loss = checked_target(target_loss)
    first = {name: [each.value(each.ends[0])] for name, each in space.items()}
    cells = cells_of(what, axes | first)
    limits.at_most(trials * len(cells), limits.CELLS, "trials × the combinations of the axes")
    if not cells[0].function:
        _check_figure(cells, minimize or "final_loss", target_loss)
    searches = _searches(cells, space)
    _check_ends(searches, remote=client is not None)
    checks.extra("optuna", "tune")
    batches = partial(_batches, searches, trials, minimize, target_loss)
    work = Work(
        "tune", trials * len(cells), batches, partial(_table, searches, minimize, target_loss)
    )
    table = drive(work, folder, client, progress)
    edges = (name for names in table["at_edge"] if names for name in names.split(", "))
    if names := ", ".join(dict.fromkeys(edges)):
        warnings.warn(f"a best trial lies at the edge of {names}; widen that range", stacklevel=2)
    return table


def _space(search: object, axes: Mapping[str, object]) -> dict[str, Dimension]:
    if not isinstance(search, Mapping) or not search:
        raise TypeError(f'search must be a dict such as {{"lr": (1e-4, 1e-1)}}, not {search!r}')
    for name in search.keys() & axes.keys():
        raise ValueError(f"{name!r} is both searched and an axis; leave out one of them")
    for name in {*search, *axes}.intersection(_COLUMNS):
        raise ValueError(f"{name!r} is a column of the result; give that setting another name")
    if "seed" in search:
        raise ValueError("a seed is not to be tuned; make it an axis, such as seed=range(3)")
    return {name: dimension(name, values) for name, values in search.items()}


def _check_figure(cells: list[Cell], minimize: str, target_loss: float | None) -> None:
    if minimize not in _FIGURES:
        raise ValueError(f"unknown minimize {minimize!r}; {checks.suggestion(minimize, _FIGURES)}")
    if "loss" in minimize and not all(isinstance(cell.arguments["task"], Task) for cell in cells):
        raise ValueError('a task of shapes has no loss; give a real one, or minimize="seconds"')
    if minimize == "time_to_loss" and target_loss is None:
        raise ValueError('minimize="time_to_loss" needs target_loss=')


def _searches(cells: list[Cell], space: dict[str, Dimension]) -> list[_Search]:
    searches: dict[Hashable, _Search] = {}
    for cell in cells:
        taken = [name for name in space if cell.function or cell.labels[name] is not None]
        own = {name: space[name] for name in taken}
        key = tuple(label for name, label in cell.labels.items() if name != "seed")
        searches.setdefault(key, _Search([], own)).seeds.append(cell)
    return list(searches.values())


def _check_ends(searches: list[_Search], remote: bool) -> None:
    """Refuses a range or a choice that `simulate` would, before any trial."""
    turns = max(len(each.ends) for search in searches for each in search.space.values())
    for turn in range(turns):
        built: dict[Hashable, Any] = {}
        for search in searches:
            places = {name: each.ends[turn % len(each.ends)] for name, each in search.space.items()}
            check_cells(search.cells(places, built), remote=remote)


def _batches(
    searches: list[_Search],
    trials: int,
    minimize: str | None,
    target_loss: float | None,
    outcomes: Outcomes,
) -> Iterator[list[Cell]]:
    """One trial of every search at a time, so that an interruption leaves them equally tuned.

    The first few need no scores, so they are one batch, whose cells can run side by side.
    """
    together = min([trials, *(blind_trials(search.space) for search in searches if search.space)])
    for count in [together] + [1] * (trials - together):
        cells = []
        for search in count * searches:
            if (places := suggest(search.space, search.places, search.scores)) is not None:
                search.trials.append(search.cells(places, {}))
                search.places.append(places)
                cells += search.trials[-1]
        yield cells
        for search in searches:
            search.score(outcomes, minimize, target_loss)


def _score(rows: pd.DataFrame, minimize: str | None) -> float:
    if (rows["status"] != "finished").any():
        return math.inf
    column = minimize or next((name for name in ("final_loss", "value") if name in rows), None)
    if column not in rows:
        known = ", ".join(rows.select_dtypes("number"))
        raise ValueError(f"minimize= must name a column of the result, which has {known}")
    score = pd.to_numeric(rows[column]).mean(skipna=False)
    return float(score) if math.isfinite(score) else math.inf


def _table(
    searches: list[_Search], minimize: str | None, target_loss: float | None, outcomes: Outcomes
) -> pd.DataFrame:
    cells, marks = [], []
    for search in searches:
        search.score(outcomes, minimize, target_loss)
        lowest = min(search.scores, default=math.inf)
        winner = search.scores.index(lowest) if lowest < math.inf else None
        for trial, (places, own) in enumerate(zip(search.places, search.trials, strict=False)):
            edges = [name for name, each in search.space.items() if each.at_edge(places[name])]
            cells += own
            best = trial == winner
            marks += len(own) * [(trial, best, ", ".join(edges) if best else "")]
    table = tidy(cells or searches[0].seeds, outcomes, target_loss)
    table[list(_COLUMNS)] = pd.DataFrame(marks or [(0, False, "")] * len(table))
    return table
