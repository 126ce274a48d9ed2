"""Plays a Setup on the simulated clock."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

from netsim.rundata.building import build
from netsim.rundata.data import RunData
from netsim.runtime.monitor import Monitor
from netsim.runtime.setup import Setup
from netsim.runtime.simulated.world import Observer, World
from netsim.training.randomness import isolated

SHORTCUTS = True  # tests turn them off, to hold them against the plain simulation


def play(setup: Setup, monitor: Monitor, observer: Observer | None = None) -> RunData:
    """Run the setup to its end. An error after some training has what there is as its `run`."""
    collection = _rare_garbage_collection() if setup.task is None else nullcontext()
    alone = isolated(setup.seed, setup.device if setup.task else None)
    with alone, monitor, collection, closing(World(setup, monitor, observer, SHORTCUTS)) as world:
        try:
            outcome = world.run()
        except Exception as error:
            with suppress(Exception):  # as where it is the evaluation that fails
                if (rest := world.salvage(error)) is not None:
                    vars(error)["run"] = build(rest, monitor.notes())
            raise
        return build(outcome, monitor.notes())


def play_shapes(setup: Setup) -> RunData:
    """A shapes-only run that is of no use in part, so Ctrl-C is passed on."""
    run = play(setup, Monitor())
    if run.status == "interrupted":
        raise KeyboardInterrupt
    return run


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """With thousands of workers the collector is slow, and shapes weigh next to nothing."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
