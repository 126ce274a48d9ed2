"""Where the routes between a group's ranks meet, and the bytes on each link when all talk to all.

In a star or a tree, a route climbs from its source to a junction and comes down another branch.
So a link carries what the ranks below it exchange with all others, which is a few sums. On any
other fabric that holds up to the switches, and the routes between those are listed.
"""

from typing import NamedTuple

import numpy as np

from netsim.network.groups import RankGroup, wires_between
from netsim.network.routes import Floats, Ints, sums_by
from netsim.network.wiring import Wiring

_DEEPEST = 16  # wires from a tree's root to a switch


class Tier(NamedTuple):
    """One step of the climb. Each array has an entry for each position."""

    branch: Ints  # where it has got to
    junction: Ints  # where it gets next; the same place, if it joins the tree higher up
    up: Ints  # the link between the two, or -1
    down: Ints


class Mesh(NamedTuple):
    """The switches of a fabric that is no tree, and the route from each to each."""

    switch: Ints  # of each position, numbered from 0
    size: int
    route: Ints  # for each wire of each route: source × size + target
    wire: Ints


def meshed_switches(wiring: Wiring, nodes: Ints) -> int:
    """How many switches these nodes are on, if the routes between those have to be listed."""
    if wiring.cluster.fabric is None:
        return 0
    if wiring.tree and max(place.depth for place in wiring.tree.values()) <= _DEEPEST:
        return 0
    return len(np.unique(wiring.switch_of[nodes]))


class Tiers:
    """`inside` leads from the ranks to their nodes, and `outside` from there to the top."""

    def __init__(self, group: RankGroup) -> None:
        wiring = self._wiring = group.wiring
        nodes = group.nodes
        own = wiring.first_inside + 2 * group.ranks
        self.inside = Tier(group.everyone, nodes, own, own + 1)
        self.mesh: Mesh | None = None
        switch = np.zeros_like(nodes)
        if count := meshed_switches(wiring, nodes):
            first, switch = np.unique(wiring.switch_of[nodes], return_inverse=True)
            routes = wires_between(wiring, np.repeat(first, count), np.tile(first, count))
            self.mesh = Mesh(switch, count, *routes)
        if wiring.cluster.fabric is None or self.mesh:
            self.outside = [Tier(nodes, switch, 2 * nodes, 2 * nodes + 1)]
        else:
            self.outside = _climb(wiring, nodes)

    def carried(self, sent: Floats, received: Floats) -> Floats:
        """The bytes on every link, if position i sends `sent[i] + received[j]` to each other j."""
        totals = np.zeros(len(self._wiring.capacity) + 1)  # the last is for no link
        ones = np.ones(len(sent))
        count, out, into = (_sums(self.inside.junction, each) for each in (ones, sent, received))
        totals[self.inside.up] = sent * (count - 1) + (into - received)
        totals[self.inside.down] = received * (count - 1) + (out - sent)
        within_node = count * sent + into  # a rank's bytes to those of its node, and to itself
        for tier in self.outside:
            count, out, into = (sums_by(tier.branch, each) for each in (ones, sent, received))
            totals[tier.up] = (out * (len(sent) - count) + count * (into.sum() - into))[tier.branch]
            totals[tier.down] = (into * (len(sent) - count) + count * (out.sum() - out))[
                tier.branch
            ]
        if mesh := self.mesh:
            count, out, into = (sums_by(mesh.switch, each) for each in (ones, sent, received))
            between = np.outer(out, count) + np.outer(count, into)
            between -= np.diag(sums_by(mesh.switch, within_node))
            totals += sums_by(mesh.wire, between.ravel()[mesh.route], len(totals))
        return np.maximum(totals[:-1], 0.0)


def _sums(labels: Ints, values: Floats) -> Floats:
    """For each position, the sum over all that have its label."""
    return sums_by(labels, values)[labels]


def _climb(wiring: Wiring, nodes: Ints) -> list[Tier]:
    """The tiers of a tree. Its places are the nodes and then the switches."""
    fabric, tree = wiring.cluster.fabric, wiring.tree
    assert fabric is not None and tree is not None
    each = np.arange(len(fabric.attach))
    number = {vertex: len(each) + index for index, vertex in enumerate(tree)}
    switch = np.array([number[fabric.vertex(node)] for node in range(len(each))])
    parent = np.append(switch, [number[place.parent] for place in tree.values()])
    depth, up, down = np.array([(p.depth, p.up, p.down) for p in tree.values()]).T
    depth = np.append(depth[switch - len(each)] + 1, depth)
    up = np.append(2 * each, up)
    down = np.append(2 * each + 1, down)
    tiers, at = [], nodes
    for level in range(depth[nodes].max(), 0, -1):
        moves = depth[at] == level
        links = (np.where(moves, way[at], -1) for way in (up, down))
        tiers.append(Tier(at, np.where(moves, parent[at], at), *links))
        at = tiers[-1].junction
    return tiers
