"""Storage that peers upload to and download from, in place of talking to each other."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from netsim import checks
from netsim.keywords import known_keywords
from netsim.network.fabric import Fabric
from netsim.network.groups import CollectiveCall, Edges, Step
from netsim.network.link import Link
from netsim.network.presets import lookup
from netsim.network.routes import Floats, Route, Value
from netsim.network.schedules import exchange


@dataclass(frozen=True, init=False)
class Hub:
    """Object storage, through which a cluster's sites exchange everything. It computes nothing.

    Args:
        link: Its Link, or a name from the catalog, which all peers share. As for a node, `up` is
            the rate at which it sends, and `down` that at which it takes the peers' uploads.
        at: On a `Fabric`, the switch or region that it is attached to. By default the core: the
            one switch that has no nodes.
    """

    link: Link
    at: str | None

    @known_keywords
    def __init__(self, link: Link | str, *, at: str | None = None) -> None:
        if not isinstance(at, str | None):
            raise TypeError(f"at must be the name of a switch or a region, not {at!r}")
        self.__dict__.update(link=lookup.link(link), at=at)

    def __repr__(self) -> str:
        return f"hub{f' at {self.at}' if self.at else ''} on {self.link!r}"


def checked_hub(hub: object, fabric: Fabric | None) -> Hub | None:
    """A Hub that has a place on this fabric, from a Hub or from its link."""
    if hub is None:
        return None
    if not isinstance(hub, Hub | Link | str):
        raise TypeError(f'hub must be a Link, such as Link("10 Gbit/s"), or a Hub, not {hub!r}')
    hub = hub if isinstance(hub, Hub) else Hub(hub)
    if fabric is not None:
        switch_of(hub, fabric)
    elif hub.at not in (None, "core"):
        raise ValueError(f"the hub is at={hub.at!r}, but a star has only its core; leave out at=")
    return hub


def switch_of(hub: Hub, fabric: Fabric) -> str:
    """Where the hub joins the fabric."""
    ends = (end for wire in fabric.wires for end in (wire.source, wire.target))
    switches = dict.fromkeys(name for name in (*fabric.attach, *ends) if isinstance(name, str))
    if not switches:
        raise ValueError(f"a hub needs a switch to join, and this {fabric.name} has none")
    if hub.at is not None:
        return checks.choice(hub.at, switches, "switch for the hub")
    cores = switches.keys() - fabric.attach or switches.keys()
    if len(cores) > 1:
        example = f"hub=netsim.network.Hub(link, at={next(iter(switches))!r})"
        raise ValueError(f"say which of the {len(switches)} switches has the hub, as in {example}")
    return next(iter(cores))


def upload_cost(route: Route[Value]) -> Value:
    """Seconds beyond the bytes."""
    return route.latency


def download_cost(route: Route[Value]) -> Value:
    """A request goes one way, and the bytes come the other."""
    return route.round_trip


def through_hub(call: CollectiveCall) -> Iterator[Step]:
    """All upload, and then all download. The hub has the last position in the call's group."""
    group = call.group
    peers = group.everyone[:-1]
    there = np.full(len(peers), group.size - 1)
    sent, fetched = _volumes(call, len(peers))
    up = down = np.full(len(peers), True)
    if call.kind == "broadcast":
        up = peers == call.root
        down = ~up
    yield exchange(Edges(group, peers[up], there[up]), upload_cost, sent[up])
    yield exchange(Edges(group, there[down], peers[down]), download_cost, fetched[down])


def _volumes(call: CollectiveCall, count: int) -> tuple[Floats, Floats]:
    """The bytes that each of so many peers uploads, and those that it downloads."""
    sizes = np.full(count, call.size) if call.sizes is None else call.sizes
    match call.kind:
        case "all_to_all" if sizes.ndim == 2:
            return sizes.sum(1) - sizes.diagonal(), sizes.sum(0) - sizes.diagonal()
        case "all_to_all" | "reduce_scatter":
            for_others = sizes * (count - 1) / count
            if call.sizes is None:
                return for_others, for_others
            return for_others, (sizes.sum() - sizes) / count
        case "broadcast":
            return sizes, sizes
        case "barrier":
            return np.zeros(count), np.zeros(count)
        case _:  # nobody sums on the way, so an all-reduce is an all-gather
            return sizes, sizes.sum() - sizes
