"""The butterfly's shares that the links of a star or a tree allow by a given time.

A branch of n of the N ranks that owns a share f moves n + (N - 2n) f tensors each way. So a time
bounds each branch's share, and the bounds add up from the nodes to the top.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netsim.network.all_pairs import all_pairs
from netsim.network.groups import RankGroup
from netsim.network.routes import Floats, Ints, Route, sums_by
from netsim.network.tiers import Tiers

Delay = Callable[[Route[Floats]], Floats]  # the seconds that routes take beyond their bytes

_HALVINGS = 48  # of the span of time


def by_link(group: RankGroup, delay: Delay) -> tuple[Floats, Floats]:
    """What the group may use of each link, and the longest delay of a route over it."""
    edges, _ = all_pairs(group, 1.0)
    edge, slot, rates = edges.crossings
    capacity = np.full(len(group.wiring.capacity), np.inf)
    capacity[edges.links[slot]] = rates
    delays = np.zeros(len(capacity))
    np.maximum.at(delays, edges.links[slot], delay(edges.route)[edge])
    return capacity, delays


class _Branches(NamedTuple):
    """Those of one tier. A link is done at `offsets + slopes × share`, with a row for each link."""

    offsets: Floats
    slopes: Floats
    parent: Ints  # among the branches of the next tier


class ShareLimits:
    """It leaves out the flows' own caps, and the wires of a fabric that is no tree."""

    def __init__(self, group: RankGroup, size: float, delay: Delay) -> None:
        tiers = group.cached(Tiers)
        capacity, delays = by_link(group, delay)
        pace = np.append(size / capacity, 0.0)  # the last is for no link
        delays = np.append(delays, 0.0)
        _, self._node, self._members = np.unique(
            group.nodes, return_inverse=True, return_counts=True
        )
        self._tiers: list[_Branches] = []
        above = [tier.branch for tier in tiers.outside[1:]] + [np.zeros_like(group.nodes)]
        for tier, parents in zip(tiers.outside, above, strict=True):
            _, first, count = np.unique(tier.branch, return_index=True, return_counts=True)
            links = np.array([tier.up[first], tier.down[first]])
            offsets = delays[links] + pace[links] * count
            slopes = pace[links] * (group.size - 2 * count)
            if not self._tiers:  # each of a node's ranks has an equal part of its share
                links = np.array([tiers.inside.up[first], tiers.inside.down[first]])
                offsets = np.vstack([offsets, delays[links]])
                slopes = np.vstack([slopes, pace[links] * 2 * (count - 1) / count])
            parent = np.unique(parents[first], return_inverse=True)[1]
            self._tiers.append(_Branches(offsets, slopes, parent))

    def allow(self, seconds: float) -> bool:
        """Whether some shares are done by then."""
        return self._bounds(seconds) is not None

    def soonest(self, allowed: float) -> tuple[Floats, float]:
        """The shares that are done soonest, and when. It is no later than `allowed`."""
        refused = 0.0
        for _ in range(_HALVINGS):
            middle = (refused + allowed) / 2
            refused, allowed = (refused, middle) if self.allow(middle) else (middle, allowed)
        bounds = self._bounds(allowed)
        assert bounds is not None
        shares = np.ones(1)
        for tier, (least, most) in zip(self._tiers[::-1], bounds[::-1], strict=True):
            spare = shares - sums_by(tier.parent, least)
            room = sums_by(tier.parent, most - least)
            filled = np.divide(spare, room, out=np.zeros_like(room), where=room > 0)
            shares = least + (most - least) * np.clip(filled, 0, 1)[tier.parent]
        return (shares / self._members)[self._node], allowed

    def _bounds(self, seconds: float) -> list[tuple[Floats, Floats]] | None:
        """The least and the most that each branch of each tier may own."""
        bounds = []
        least, most = np.zeros(1), np.ones(1)
        for offsets, slopes, parent in self._tiers:
            if ((offsets > seconds) & (slopes >= 0)).any():
                return None
            limit = (seconds - offsets) / np.where(slopes == 0, 1.0, slopes)
            least = np.maximum(least, np.where(slopes < 0, limit, 0.0).max(axis=0))
            most = np.minimum(most, np.where(slopes > 0, limit, 1.0).min(axis=0))
            if (least > most).any():
                return None
            bounds.append((least, most))
            least, most = sums_by(parent, least), sums_by(parent, most)
        return bounds if least[0] <= 1 <= most[0] else None
