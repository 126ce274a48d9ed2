"""Where cells are computed: in this process, or on a Dask cluster."""

import asyncio
import queue
import sys
import uuid
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from netsim import checks
from netsim.results.run import Run
from netsim.resuming.sources import is_library, software
from netsim.sweeps.folder import Folder
from netsim.sweeps.grid import Cell
from netsim.sweeps.pool import Pool
from netsim.sweeps.work import CellResult, compute, detached, failure

CONNECT_SECONDS = 10
_SENT_ONCE_FROM = 100_000  # bytes; a smaller argument travels with each cell


class Local:
    """Computes cells when an outcome is asked for: small ones side by side, others in turn."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self._pool = Pool()
        self._waiting: deque[tuple[Cell, Run | None]] = deque()

    def start(self, cell: Cell, base: Run | None) -> None:
        # A retiming is quick, so it goes before the next training.
        (self._waiting.appendleft if base else self._waiting.append)((cell, base))

    def finished(self) -> tuple[Cell, CellResult]:
        while self._waiting:
            cell, base = self._waiting[0]
            pooled = base is None and self._pool.takes(cell)
            if self._pool and base is None and not pooled:
                break
            self._waiting.popleft()
            if saved := self._folder and self._folder.find(cell):  # another sweep got there first
                return cell, saved
            folder = self._folder.unfinished(cell) if self._folder else None
            if not (pooled and (self._pool or self._waiting)):
                return cell, compute(cell, base, folder)
            self._pool.add(cell, partial(compute, cell, None, folder))
        return self._pool.finished()

    def cancel(self) -> None:
        """Abandon the cells that are under way."""
        self._pool.close()


class Remote:
    """Computes cells on Dask's workers. Dask starts a cell again if its worker dies."""

    def __init__(self, client: Any, cells: list[Cell], folder: Folder | None) -> None:
        self._client, self._folder = client, folder
        self._running: dict[Any, Run | None] = {}  # each future, and the run that it may retime
        self._done: queue.SimpleQueue[tuple[Cell, Any]] = queue.SimpleQueue()
        self._packed: dict[int, Any] = {}
        for cell in cells:
            for name, value in [("the function", cell.function), *cell.arguments.items()]:
                if id(value) not in self._packed:
                    self._packed[id(value)] = _pack(value, name)

    def start(self, cell: Cell, base: Run | None) -> None:
        # Retiming leaves the weights as they are, so they stay here.
        light = base and replace(detached(base), state_dict={}, timeline=base.timeline[:0])
        try:
            future = self._submit(
                _compute_packed,
                cloudpickle.dumps((cell.labels, list(cell.arguments), light)),
                self._folder and self._folder.unfinished(cell),
                software(),
                *map(self._shared, [cell.function, *cell.arguments.values()]),
            )
        except Exception as error:  # the scheduler has gone
            self._done.put((cell, failure(error)))
            return
        self._running[future] = base
        future.add_done_callback(lambda done: self._done.put((cell, done)))

    def finished(self) -> tuple[Cell, CellResult]:
        while True:
            with suppress(queue.Empty):  # Windows can't interrupt a wait without an end
                cell, future = self._done.get(timeout=1)
                break
        if isinstance(future, CellResult):
            return cell, future
        try:
            outcome = cloudpickle.loads(future.result())
        except Exception as error:  # it killed one worker after another, or the scheduler has gone
            outcome = failure(error)
        base = self._running.pop(future)
        if base and outcome.run and outcome.how == "retimed":
            outcome.values["run"] = replace(outcome.run, state_dict=base.state_dict)
        future.release()
        return cell, outcome

    def cancel(self) -> None:
        """Take back every cell that has not finished, and the data that was sent."""
        sent = [each for each in self._packed.values() if not isinstance(each, bytes)]
        if self._client.status == "running":
            self._client.cancel([*self._running, *sent])

    def _shared(self, value: Any) -> Any:
        """Large data becomes a task, not scattered data, so that it outlives any worker."""
        packed = self._packed[id(value)]
        if isinstance(packed, bytes) and len(packed) > _SENT_ONCE_FROM:
            packed = self._packed[id(value)] = self._submit(bytes, packed)
        return packed

    def _submit(self, function: Any, *arguments: Any) -> Any:
        key = f"netsim_{'data' if function is bytes else 'cell'}-{uuid.uuid4().hex}"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, key=key)


@contextmanager
def connected(client: Any) -> Iterator[Any]:
    """A Dask client that answers. One that was made here from an address is closed afterwards."""
    distributed = checks.extra("distributed", "dask")
    if isinstance(client, distributed.Client):
        if client.status != "running":
            raise ValueError(f"client is {client.status}; connect a new one with Client(address)")
        yield _announced(client)
        return
    address = getattr(client, "scheduler_address", client)
    if not isinstance(address, str):
        raise TypeError(
            "client must be a Dask Client, a Dask cluster or an address "
            f'such as "tcp://host:8786", not {client!r}'
        )
    try:
        with ThreadPoolExecutor(1) as apart:  # a notebook's own thread already runs a loop
            apart.submit(asyncio.run, _greet(distributed, address)).result()
        own = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"client={address!r}: no Dask scheduler answers there ({error!r}); start one with "
            "`dask scheduler`, or leave client= out to run on this machine"
        ) from error
    try:
        yield _announced(own)
    finally:
        own.close()


async def _greet(distributed: Any, address: str) -> None:
    """A Client would wait for ever on a port that takes the connection and then says nothing."""
    security = distributed.Security().get_connection_args("client")
    async with distributed.rpc(address, connection_args=security) as scheduler:
        await asyncio.wait_for(scheduler.identity(), CONNECT_SECONDS)


def _announced(client: Any) -> Any:
    if not client.nthreads():
        warnings.warn(
            "the Dask scheduler has no workers yet; the sweep waits for one", stacklevel=1
        )
    return client


def _pack(value: Any, name: str) -> bytes:
    """The value with the code of the user's own modules, which a worker may lack or hold stale."""
    already = cloudpickle.list_registry_pickle_by_value()
    own = [
        module
        for key, module in list(sys.modules.items())
        if module and "." not in key and key not in already and not is_library(key)
        if getattr(module, "__name__", None) == key
    ]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        with suppress(Exception):  # then the workers have to import those modules
            return cloudpickle.dumps(value)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise TypeError(
            f"{name} can't be sent to Dask's workers ({error}); create that object where it is used"
        ) from error


def _compute_packed(head: bytes, folder: Path | None, expected: str, *packed: bytes) -> bytes:
    try:
        labels, names, base = cloudpickle.loads(head)
        function, *values = map(cloudpickle.loads, packed)
        cell = Cell(labels, function, dict(zip(names, values, strict=True)))
        outcome = compute(cell, base, folder, saves=software() == expected)
        light = {
            column: detached(value) if isinstance(value, Run) else value
            for column, value in outcome.values.items()
        }
        return cloudpickle.dumps(replace(outcome, values=light, foreign=software() != expected))
    except (Exception, KeyboardInterrupt) as error:
        return cloudpickle.dumps(failure(error))
