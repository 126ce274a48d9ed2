"""Each peer's share of a butterfly all-reduce: those with which the last byte arrives soonest.

Every byte between two peers belongs to the share of one of them, so the time of each link and of
each capped flow is linear in the shares. The best shares solve a linear program. A faster link only
loosens that program, so it never slows the butterfly.
"""

from typing import TYPE_CHECKING

import numpy as np

from netsim.network.all_pairs import all_pairs, is_listed
from netsim.network.groups import Edges, RankGroup
from netsim.network.routes import Floats, Ints
from netsim.network.share_limits import Delay, ShareLimits, by_link
from netsim.network.tiers import Tiers

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_TOLERANCE = 1e-9  # times this close count as equal
_MOST_KINDS = 256


def best_shares(group: RankGroup, size: float, delay: Delay) -> Floats:
    """The shares of `size` bytes. Each route takes its `delay` on top of its bytes."""
    if size == 0 or group.size == 2 or _interchangeable(group):
        return np.full(group.size, 1 / group.size)
    guess = _shares_by_speed(_speeds(group))
    if is_listed(group):
        return _by_pairs(group, size, delay, guess)
    # No shares beat those that suit the links of the tiers. Mostly nothing else binds.
    limits, unit = ShareLimits(group, size, delay), _seconds(group, size * guess, delay)
    if not limits.allow(unit * (1 - _TOLERANCE)):
        return guess
    shares, finish = limits.soonest(unit)
    if _seconds(group, size * shares, delay) < finish * (1 + _TOLERANCE):
        return shares
    kinds = _kinds(group)
    if kinds.max() < _MOST_KINDS:
        return _by_kinds(group, size / unit, lambda route: delay(route) / unit, kinds)
    return _by_pairs(group, size, delay, guess)


def _seconds(group: RankGroup, parts: Floats, delay: Delay) -> float:
    edges, sizes = all_pairs(group, parts, parts)
    return float((edges.drain(sizes) + delay(edges.route)).max())


def _by_kinds(group: RankGroup, size: float, delay: Delay, kinds: Ints) -> Floats:
    """The program with one unknown for each kind of position, whose members share it equally."""
    from scipy.sparse import csr_array

    members = np.bincount(kinds)
    each = np.diag(size / members)  # the bytes of one member, if its kind has the whole
    capacity, delays = by_link(group, delay)
    loads = (group.cached(Tiers).carried(row[kinds], row[kinds]) for row in each)
    rows = np.unique(np.column_stack([*(load / capacity for load in loads), delays]), axis=0)
    while True:
        totals, finish = _minimax(csr_array(rows[:, :-1]), rows[:, -1])
        shares = (totals / members)[kinds]
        edges, sizes = all_pairs(group, size * shares, size * shares)
        delays, cap = delay(edges.route), edges.route.flow_cap
        late = sizes / cap + delays > finish + _TOLERANCE
        slopes = (each[kinds[edges.sources[late]]] + each[kinds[edges.targets[late]]]).T / cap[late]
        more = np.unique(np.vstack([rows, np.column_stack([*slopes, delays[late]])]), axis=0)
        if len(more) == len(rows):
            return shares
        rows = more


def _kinds(group: RankGroup) -> Ints:
    """A number for each position, the same for those that could change places."""
    wiring = group.wiring
    links = 2 * group.nodes, 2 * group.nodes + 1, wiring.first_inside + 2 * group.ranks
    figures = [
        wiring.switch_of[group.nodes] if wiring.cluster.fabric else np.zeros(group.size),
        np.bincount(group.nodes)[group.nodes],
        group.nic_share,
        *(wiring.capacities[link] for link in (*links, links[-1] + 1)),
        *(wiring.hop_table[link] for link in links[::2]),
    ]
    return np.unique(np.column_stack(figures), axis=0, return_inverse=True)[1].ravel()


def _by_pairs(group: RankGroup, size: float, delay: Delay, guess: Floats) -> Floats:
    """The program with one unknown for each position."""
    from scipy import sparse

    edges = group.pairs
    owners = _owners(edges, group.size)
    delays = delay(edges.route)
    # Times are in units of the guess's time, which keeps the program near 1.
    unit = float((edges.drain(size * (owners @ guess)) + delays).max())
    size = size / unit
    delays = delays / unit
    slopes, offsets = _link_times(edges, owners, size, delays)
    # There are too many flows to list, so each joins the program once it turns out to be late.
    alone = size / edges.route.flow_cap
    listed = np.zeros(edges.count, dtype=bool)
    while True:
        shares, finish = _minimax(
            sparse.vstack([slopes, owners[listed] * alone[listed, None]]),
            np.append(offsets, delays[listed]),
        )
        if finish > 1 - _TOLERANCE:  # of equally good shares, the guess leaves most room on links
            return guess
        lateness = np.where(listed, 0, alone * (owners @ shares) + delays - finish)
        if lateness.max() < _TOLERANCE:
            return shares
        by_sender = lateness.reshape(group.size, -1)
        latest = by_sender.argmax(axis=1) + group.everyone * (group.size - 1)
        listed[latest] |= lateness[latest] > 0


def _interchangeable(group: RankGroup) -> bool:
    """Whether it is as many ranks on each of some equal nodes in a star."""
    cluster = group.wiring.cluster
    nodes, members = np.unique(group.nodes, return_counts=True)
    first = cluster.nodes[nodes[0]]
    alike = (
        cluster.nodes[node] is first or cluster.nodes[node] == first for node in nodes.tolist()
    )
    return cluster.fabric is None and members.min() == members.max() and all(alike)


def _speeds(group: RankGroup) -> Floats:
    """Each position's rate in its slower direction, when all talk to all."""
    edges, _ = all_pairs(group, 1.0)
    speeds = np.zeros(group.size)
    np.maximum.at(speeds, edges.sources, 1 / edges.pace)
    inward = np.zeros(group.size)
    np.maximum.at(inward, edges.targets, 1 / edges.pace)
    capacity = group.wiring.capacities
    own = np.minimum(capacity[2 * group.nodes], capacity[2 * group.nodes + 1]) * group.nic_share
    own /= np.bincount(group.nodes)[group.nodes]
    # A node that is wired directly has no link of its own, so its best route speaks for it.
    return np.where(np.isfinite(own), own, np.minimum(speeds, inward) * (group.size - 1))


def _shares_by_speed(speeds: Floats) -> Floats:
    """The best shares if only the peers' own rates count.

    The owner of a share f moves 1 + (N - 2) f tensors each way. Those who own any finish together.
    """
    count = len(speeds)
    fastest = np.sort(speeds)[::-1]
    seconds = ((count - 2 + np.arange(1, count + 1)) / fastest.cumsum()).min()
    return np.maximum(seconds * speeds - 1, 0) / (count - 2)


def _owners(edges: Edges, positions: int) -> "csr_array":
    """A row for each edge, with a 1 for the two positions whose shares it carries."""
    from scipy.sparse import csr_array

    ends = np.column_stack([edges.sources, edges.targets]).ravel()
    starts = 2 * np.arange(edges.count + 1)
    return csr_array((np.ones(len(ends)), ends, starts), shape=(edges.count, positions))


def _link_times(
    edges: Edges, owners: "csr_array", size: float, delays: Floats
) -> tuple["csr_array", Floats]:
    """Each link's last byte arrives at `slopes @ shares + offsets`."""
    from scipy.sparse import csr_array

    edge, link, capacity = edges.crossings
    slopes = csr_array((size / capacity, (link, edge)), (link.max() + 1, edges.count)) @ owners
    offsets = np.zeros(slopes.shape[0])
    np.maximum.at(offsets, link, delays[edge])
    # The shares add up to 1, so what all have in common is an offset. That empties most of a row.
    common = slopes.min(axis=1).toarray().ravel()
    slopes.data -= np.repeat(common, np.diff(slopes.indptr))
    slopes.eliminate_zeros()
    return slopes, offsets + common


def _minimax(slopes: "csr_array", offsets: Floats) -> tuple[Floats, float]:
    """The shares that make the largest of `slopes @ shares + offsets` least, and that value."""
    from scipy import optimize, sparse

    rows, count = slopes.shape
    only_finish = np.append(np.zeros(count), 1.0)  # the unknowns are the shares and the finish
    result = optimize.linprog(
        only_finish,
        A_ub=sparse.hstack([slopes, np.full((rows, 1), -1.0)]),
        b_ub=-offsets,
        A_eq=[1 - only_finish],
        b_eq=[1.0],
    )
    shares = np.maximum(result.x[:count], 0)
    return shares / shares.sum(), float(result.fun)
