"""Traffic from every rank of a group to every other, without a flow for each pair."""

from collections.abc import Iterator

import numpy as np

from netsim import limits
from netsim.network.groups import Edges, RankGroup
from netsim.network.routes import Floats, Hop, joined, least_flow_cap, severity
from netsim.network.tiers import Tiers, meshed_switches
from netsim.network.wiring import ClusterLike, Wiring
from netsim.network.witnesses import Pairs, along, farthest, worst

FEW = 64  # ranks; the pairs of so many are quicker to list


def all_pairs(
    group: RankGroup, sent: Floats | float, received: Floats | float = 0.0, *, hosts: bool = False
) -> tuple[Edges, Floats]:
    """The edges and their bytes, where position i sends `sent[i] + received[j]` to each other j.

    With `hosts`, a pair's time may also grow with all that its two ends send and receive.
    """
    out, into = (np.broadcast_to(each, group.size).astype(float) for each in (sent, received))
    if is_listed(group):
        edges = group.pairs
    elif np.ptp(out) == np.ptp(into) == 0:
        edges = group.cached(_even)
    else:
        edges = Witnesses(group, out, into, hosts)
    return edges, out[edges.sources] + into[edges.targets]


def all_pairs_of(group: RankGroup, sizes: Floats, *, hosts: bool = False) -> tuple[Edges, Floats]:
    """The same for each position's input, which it cuts equally, or by sender and receiver."""
    if sizes.ndim == 1:
        return all_pairs(group, sizes / group.size, hosts=hosts)
    if not is_listed(group):
        others = np.roll(group.everyone, 1)
        own = np.eye(group.size, dtype=bool)
        if ((sizes == (sent := sizes[group.everyone, others])[:, None]) | own).all():
            return all_pairs(group, sent, hosts=hosts)
        if ((sizes == (received := sizes[others, group.everyone])) | own).all():
            return all_pairs(group, 0.0, received, hosts=hosts)
    return group.pairs, sizes[group.pairs.sources, group.pairs.targets]


def is_listed(group: RankGroup) -> bool:
    """Whether each pair is an edge."""
    return group.size <= FEW or group.cached(_needs_listing)


def too_many_to_pair(cluster: ClusterLike) -> bool:
    """Whether all of its ranks' pairs would have to be listed, and are past the limit."""
    ranks = range(len(cluster.node_of))
    if len(ranks) <= limits.PAIRED or (cluster.tcp == "tuned" and cluster.fabric is None):
        return False
    return is_listed(RankGroup(Wiring(cluster, framed=True), ranks))


def _needs_listing(group: RankGroup) -> bool:
    """With untuned TCP, each pair has a window with a past of its own."""
    wiring = group.wiring
    if wiring.cluster.tcp == "untuned" and np.isfinite(Hop(*wiring.hop_table.T).segment).any():
        return True
    switches = meshed_switches(wiring, group.nodes)
    return switches == group.size or switches > limits.PAIRED


class Witnesses(Edges):
    """The pairs that may finish last, on links that carry the bytes of all pairs.

    The sizes that its methods take must be in proportion to those that it was made for.
    """

    def __init__(self, group: RankGroup, sent: Floats, received: Floats, hosts: bool) -> None:
        carried = group.cached(Tiers).carried(sent, received)
        pairs = [*group.cached(_farthest), *_extremes(group, sent, received, carried, hosts)]
        sources, targets = (np.concatenate(ends) for ends in zip(*pairs, strict=True))
        super().__init__(group, sources, targets)
        largest = (sent[sources] + received[targets]).max()
        self._unit_totals = carried[self.links] / largest
        self._unit_leaving = carried[: group.wiring.first_inside : 2].sum() / largest
        both = sent + received
        self._unit_handled = ((group.size - 2) * both + both.sum()) / largest

    def handled(self, sizes: Floats) -> Floats:
        return self._unit_handled * sizes.max()

    def _totals(self, sizes: Floats) -> Floats:
        return self._unit_totals * sizes.max()

    def _leaving(self, sizes: Floats) -> float:
        return float(self._unit_leaving * sizes.max())


def _even(group: RankGroup) -> Witnesses:
    return Witnesses(group, np.ones(group.size), np.zeros(group.size), hosts=False)


def _farthest(group: RankGroup) -> list[Pairs]:
    """By latency, and by its variance."""
    tiers, hops = group.cached(Tiers), Hop(*group.wiring.hop_table.T)
    pairs = list(farthest(tiers, np.asarray(hops.latency)))
    if np.any(hops.variance):
        variances = along(tiers, np.append(hops.variance, 0.0), np.add)
        pairs += worst(tiers, [([up], [down]) for up, down in variances])
    return pairs


def _extremes(
    group: RankGroup, sent: Floats, received: Floats, carried: Floats, hosts: bool
) -> Iterator[Pairs]:
    """The pairs with the most bytes, and those that more than a link may hold back."""
    tiers, hops = group.cached(Tiers), group.wiring.hop_table
    capacity = group.wiring.capacities.copy()
    for way in 0, 1:
        capacity[2 * group.nodes + way] *= group.nic_share
    waits = along(tiers, np.append(carried / capacity, 0.0), np.maximum)
    if np.ptp(sent) or np.ptp(received):
        yield from worst(tiers, len(waits) * [([sent], [received])])
    if hosts:  # a busy host at one end, and a full link at the other
        far = along(tiers, np.append(Hop(*hops.T).latency, 0.0), np.add)
        ways, busy = list(zip(far, waits, strict=True)), sent + received
        yield from worst(tiers, [([far[0], busy], [far[1], wait[1]]) for far, wait in ways])
        yield from worst(tiers, [([far[0], wait[0]], [far[1], busy]) for far, wait in ways])
    wires = np.bincount(tiers.mesh.route).max(initial=0) if tiers.mesh else 0
    cap = least_flow_cap(hops, 2 * len(tiers.outside) + wires)
    out, into = (sent + received.max()) / cap, (received + sent.max()) / cap
    capped = [(np.flatnonzero(out > up), np.flatnonzero(into > down)) for up, down in waits]
    if any(len(sources) and len(targets) for sources, targets in capped):
        routes = along(tiers, np.vstack([hops, Hop()]), joined)
        sizes = [sent, received]
        figures = [(severity(up) + sizes, severity(down) + sizes) for up, down in routes]
        yield from worst(tiers, figures, capped)
