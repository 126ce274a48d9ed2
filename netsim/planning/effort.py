"""How long the simulator would take over a plan, roughly, in seconds of one core."""

from typing import NamedTuple

from netsim.planning.idle import links_of
from netsim.planning.schemes import Scheme
from netsim.planning.steps import unit_sizes

# For one GPU's part in each of these.
_START, _BUCKET, _UNIT, _PASS, _SLICED_PASS = 2e-3, 2e-5, 6e-5, 1.5e-4, 3e-4
_SYNC, _ENCODED, _PEER = 1.5e-4, 5e-4, 1.2e-5
TO_PROVE = 4  # rounds, or steps of a nested round, that are simulated around a skip


class Effort(NamedTuple):
    """For one GPU that is simulated.

    Attributes:
        stretch: One of a round's `stretches`: a step, or all local steps of a replica of one GPU.
    """

    stretch: float
    stretches: int

    @classmethod
    def of(cls, scheme: Scheme) -> "Effort":
        layout, replicas = scheme.layout, scheme.grouping.replicas
        units, settings = len(unit_sizes(scheme.model.plain.layout)), layout.algorithm.settings
        sync = 0.0
        if scheme.sync:
            plain = scheme.sync.name == "diloco" and not scheme.sync.settings["compress"]
            each = _SYNC if plain else _ENCODED + len(replicas) * _PEER
            sync = scheme.sync.settings.get("fragments", 1) * each
        if scheme.sync and max(replicas) == 1:
            streamed = 2 * scheme.sync.settings.get("fragments", 0) or 1
            return cls(sync / streamed, streamed)
        if layout.staged:
            each = _SLICED_PASS if settings["tensor"] > 1 else _PASS
            step = 2 * layout.passes[0] * settings["interleave"] * each
        elif layout.width > 1:
            step = max(layout.passes) * units * _UNIT
        else:
            step = 4 * units * _BUCKET
        return cls(step + sync / scheme.every, scheme.every)


def affordable_steps(scheme: Scheme, seconds: float) -> int:
    """Those of whole rounds, if every one is simulated on every GPU."""
    effort, gpus = Effort.of(scheme), scheme.cluster.workers
    rounds = (seconds / gpus - _START) / (effort.stretch * effort.stretches)
    return scheme.every * max(0, int(rounds))


def seconds_with_shortcuts(scheme: Scheme) -> float:
    """For a training of any length without faults. It is infinite if its rounds are not alike."""
    cluster, effort = scheme.cluster, Effort.of(scheme)
    varies = any(k.jitter or k.up_trace or k.down_trace for k in links_of(cluster))
    varies |= any(node.device.jitter for node in cluster.nodes)
    if varies or (scheme.sync and scheme.sync.settings.get("quorum", 1) < 1):
        return float("inf")
    kinds = len(set(cluster.nodes))
    running = min(cluster.workers, kinds * scheme.layout.width)
    stretches = effort.stretches if kinds > 1 else min(effort.stretches, TO_PROVE)
    return running * (_START + TO_PROVE * stretches * effort.stretch)
