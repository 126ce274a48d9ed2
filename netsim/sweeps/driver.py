"""Runs a sweep: decides which cells train and which are retimed, and builds the table."""

import os
import signal
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from tqdm import tqdm

from netsim.results.run import Run
from netsim.resuming.keeping import save_interval
from netsim.rundata.labels import checked_target
from netsim.runtime.algorithm import Algorithm
from netsim.runtime.monitor import Monitor, interrupts_raise
from netsim.runtime.setup import check_cluster, checked_setup
from netsim.sweeps.folder import Folder
from netsim.sweeps.grid import Cell, function_cells, simulation_cells
from netsim.sweeps.runners import Local, Remote, connected
from netsim.sweeps.table import RESERVED, tidy
from netsim.sweeps.work import CellResult
from netsim.training.task import Task
from netsim.training.workload import Workload

Outcomes = dict[Cell, CellResult]


def sweep(
    *what: Any,
    folder: str | os.PathLike[str] | None = None,
    client: Any = None,
    target_loss: float | None = None,
    progress: bool = True,
    **axes: Any,
) -> pd.DataFrame:
    """Simulate every combination of the axes, or call a function on each.

        ns.sweep([ddp(), diloco()], task, {"lab": lab, "homes": homes}, every=[10, 50], steps=600)
        ns.sweep(my_experiment, width=[32, 64], seed=range(3))

    A list, tuple, range or array is an axis. So is a dict, whose keys label its values. Anything
    else is the same in every cell. A grid trains once and retimes wherever only the cluster
    differs. Ctrl-C or SIGTERM returns the table so far, with a warning. After
    `raise_on_interrupt`, Ctrl-C raises a KeyboardInterrupt that has it as its `table`.

    Args:
        what: The algorithm, task and cluster, as for `simulate`; they may be named instead. Or one
            function of the axes, which returns a Run, a value or a dict of columns.
        folder: Each finished cell is saved here at once, and not computed again until something
            changes that decides it. A cell that takes longer than `save_every` carries on from
            its latest save.
        client: A Dask client, cluster or scheduler address. By default cells run in this process.
        target_loss: Adds the column `time_to_loss`.
        progress: Whether to show a progress bar.
        axes: The arguments of `simulate` and the settings of the algorithms. An argument of
            `simulate` may be a function of further axes, such as `cluster=lambda nodes: ...`.

    Returns:
        One row for each cell, with its axes, its figures, `status`, `error`, `how` it was obtained
        and its `run`. A cell that fails or diverges is a row too.
    """
    target_loss = checked_target(target_loss)
    cells = cells_of(what, axes)
    check_cells(cells, remote=client is not None)
    table = partial(tidy, cells, target_loss=target_loss)
    return drive(Work("sweep", len(cells), lambda _: [cells], table), folder, client, progress)


@dataclass(frozen=True)
class Work:
    """Cells in batches. Each batch may depend on the outcomes of those before it."""

    name: str
    cells: int
    batches: Callable[[Outcomes], Iterable[list[Cell]]]
    table: Callable[[Outcomes], pd.DataFrame]


def drive(
    work: Work, folder: str | os.PathLike[str] | None, client: Any, progress: bool
) -> pd.DataFrame:
    """The work's table, also if it is interrupted."""
    store = None if folder is None else Folder(folder)
    outcomes: Outcomes = {}
    with ExitStack() as stack:
        if client is not None:
            client = stack.enter_context(connected(client))
        bar = stack.enter_context(
            tqdm(desc=work.name, total=work.cells, unit="cell", disable=not progress)
        )
        try:
            with _stoppable(), Monitor() as monitor:  # for Ctrl-C, and for SIGTERM
                for cells in work.batches(outcomes):
                    with _runner(cells, store, client) as runner:
                        for cell, outcome in _outcomes(cells, runner, store, monitor):
                            outcomes[cell] = outcome
                            bar.update()
        except (KeyboardInterrupt, _Stop):
            text = f"the sweep was interrupted with {work.cells - len(outcomes)} cells to go"
            if interrupts_raise():
                interrupt = KeyboardInterrupt(text)
                vars(interrupt)["table"] = work.table(outcomes)
                raise interrupt from None
            warnings.warn(text, stacklevel=3)
    table = work.table(outcomes)
    if errors := [outcome.error for outcome in outcomes.values() if outcome.error]:
        message = f"{len(errors)} of {len(table)} cells failed, the first with {errors[0]}"
        warnings.warn(message, stacklevel=3)
    return table


@contextmanager
def _runner(cells: list[Cell], folder: Folder | None, client: Any) -> Iterator[Local | Remote]:
    if folder is not None:
        folder.add(cells)
    runner = Local(folder) if client is None else Remote(client, cells, folder)
    try:
        yield runner
    finally:
        runner.cancel()


def cells_of(what: tuple[Any, ...], axes: dict[str, Any]) -> list[Cell]:
    for name in RESERVED & axes.keys():
        raise ValueError(f"{name!r} is a column of every sweep; give that axis another name")
    function = bool(what) and callable(what[0]) and not hasattr(what[0], "own_pace")
    if function and len(what) == 2 and "cluster" not in axes:
        raise TypeError("give a function's axes by name, such as ns.sweep(train, width=[32, 64])")
    if function and len(what) == 1:
        if not axes:
            raise ValueError("the grid is empty; name the function's axes, such as seed=range(3)")
        return function_cells(what[0], axes)
    named = dict(zip(("algorithm", "task", "cluster"), what, strict=False))
    if len(what) > 3 or named.keys() & axes.keys():
        raise TypeError("give the algorithm, task and cluster once each, and all else by name")
    cells = simulation_cells(named | axes)
    for cell in cells:
        check_cluster(cell.arguments["cluster"])
    return cells


def check_cells(cells: list[Cell], *, remote: bool) -> None:
    """Refuse arguments that `simulate` would, before any cell has trained."""
    for cell in cells:
        if cell.function:
            continue
        arguments: dict[str, Any] = {"steps": None, **cell.arguments}
        save_interval(arguments.pop("save_every", 0))
        if remote:  # only the workers need have the GPU
            arguments["device"] = "cpu"
        if not isinstance(timed_as := arguments.pop("timed_as", None), Workload | None):
            raise TypeError(f"timed_as must be a shapes-only task, not {timed_as!r}")
        if isinstance(task := arguments["task"], Task):
            try:
                _ = task.workload
            except Exception:
                continue  # a model that can't be built fails its own cells, and no others
        checked_setup(**arguments)


def _outcomes(
    cells: list[Cell], runner: Local | Remote, folder: Folder | None, monitor: Monitor
) -> Iterator[tuple[Cell, CellResult]]:
    """Each cell's outcome as it comes. Of the cells that share a training, one goes ahead."""
    families: dict[Hashable, list[Cell]] = {}
    for cell in cells:
        if saved := folder and folder.find(cell):
            yield cell, saved
        else:
            families.setdefault(_family(cell), []).append(cell)
    followers: dict[Cell, list[Cell]] = {}
    foreign: set[Cell] = set()

    def start(family: list[Cell], trainings: Iterator[Run]) -> None:
        while family and (run := next(trainings, None)):
            served = [cell for cell in family if _serves(run, cell)]
            family = [cell for cell in family if cell not in served]
            for cell in served:
                followers[cell] = []
                runner.start(cell, run)
        if family:
            followers[family[0]] = family[1:]
            runner.start(family[0], None)

    for family in families.values():
        start(family, folder.trainings(family[0]) if folder and family[0].training else iter(()))
    while followers:
        cell, outcome = runner.finished()
        if monitor.interruption:  # a function may have made its result from half a run
            raise KeyboardInterrupt
        if folder and not outcome.error and outcome.how != "loaded":
            folder.keep(cell, replace(outcome, foreign=True) if cell in foreign else outcome)
        yield cell, outcome
        family = followers.pop(cell)
        if outcome.foreign:  # what is retimed from it must not be saved either
            foreign.update(family)
        start(family, iter([outcome.run] if outcome.run else []))


def _family(cell: Cell) -> Hashable:
    if cell.training is None:
        return cell
    return tuple(map(_identity, cell.training.values()))


def _identity(value: Any) -> Any:
    """The same for equal values, also where a function of the axes has built them twice."""
    if isinstance(value, Algorithm):
        return value.factory, tuple((name, _identity(each)) for name, each in value.given)
    if isinstance(value, list):
        return tuple(map(_identity, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def _serves(run: Run, cell: Cell) -> bool:
    """Whether to start the cell from this run. If `retime` refuses, it is simulated after all."""
    if run.cluster is None or not run._origin.dependence.cluster:
        return True
    return run.cluster.sites == cell.arguments["cluster"].sites


class _Stop(BaseException):
    """Ctrl-C. `simulate` would catch a KeyboardInterrupt, and hand a function half a run."""


@contextmanager
def _stoppable() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _Stop

    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
