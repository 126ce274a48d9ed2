"""Plays a Setup on the simulated clock."""

import gc
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

from netsim.algorithms.symmetry import treats_parts_alike, treats_replicas_alike
from netsim.network.mirrors import Unequal, numbered
from netsim.rundata.building import build
from netsim.rundata.data import RunData
from netsim.runtime.monitor import Monitor
from netsim.runtime.setup import Setup
from netsim.runtime.shortcuts.twins import Symmetry
from netsim.runtime.simulated.injection import victims
from netsim.runtime.simulated.world import Observer, World
from netsim.training.randomness import isolated

SHORTCUTS = True  # tests turn them off, to hold them against the plain simulation


def play(setup: Setup, monitor: Monitor, observer: Observer | None = None) -> RunData:
    """Run the setup to its end. An error after some training has what there is as its `run`."""
    collection = _rare_garbage_collection() if setup.task is None else nullcontext()
    alone = isolated(setup.seed, setup.device if setup.task else None)
    skips_cycles = SHORTCUTS and _is_regular(setup)
    symmetry = _symmetry(setup) if skips_cycles else None
    with alone, monitor, collection:
        while True:
            try:
                return _played(World(setup, monitor, observer, skips_cycles, symmetry), monitor)
            except Unequal as unequal:
                symmetry = symmetry and symmetry.refined(unequal.kinds)


def _is_regular(setup: Setup) -> bool:
    """Whether it has only shapes, its workers go in lockstep, and no time is drawn at random."""
    if setup.task is not None or setup.algorithm.own_pace:
        return False
    cluster = setup.cluster
    nodes = {id(node): node for node in cluster.nodes}.values()
    links = [link for node in nodes for link in (node.link, node.interconnect) if link]
    links += [wire.link for wire in cluster.fabric.wires] if cluster.fabric else []
    links += [cluster.hub.link] if cluster.hub else []
    return not any(link.jitter for link in links) and not any(node.device.jitter for node in nodes)


def _symmetry(setup: Setup) -> Symmetry | None:
    """GPUs begin as equal if they compute alike, and no fault ever takes them away."""
    if not treats_replicas_alike(setup.algorithm):
        return None
    cluster = setup.cluster
    struck = {node for fault in setup.faults for node in victims(fault, len(cluster.nodes))}
    apart = [node if node in struck else -1 for node in cluster.node_of]
    ranks = frozenset(rank for rank, node in enumerate(apart) if node >= 0)
    kinds = zip(numbered(cluster.devices).tolist(), setup.batches, apart, strict=True)
    return Symmetry(
        numbered(list(kinds)), ranks, treats_parts_alike(setup.algorithm) and not struck
    )


def _played(world: World, monitor: Monitor) -> RunData:
    with closing(world):
        try:
            outcome = world.run()
        except Exception as error:
            with suppress(Exception):  # as where it is the evaluation that fails
                if (rest := world.salvage(error)) is not None:
                    vars(error)["run"] = build(rest, monitor.notes())
            raise
        return build(outcome, monitor.notes())


def play_shapes(setup: Setup, most_stretches: float = math.inf) -> RunData:
    """A shapes-only run that is of no use in part, so Ctrl-C is passed on."""
    monitor = Monitor()
    monitor.most_stretches = most_stretches
    run = play(setup, monitor)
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
