"""Of all the pairs in a group, a few among which is the last to finish.

A pair takes the time of its fullest link or of its own cap, and then its latency. So of the pairs
that cross a link only the farthest can be last. Of those that a cap holds back, none can be last
if another is at least as badly off in every respect.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np

from netsim import limits
from netsim.network.groups import too_many_pairs
from netsim.network.routes import Floats, Ints, sums_by
from netsim.network.tiers import Tier, Tiers

Pairs = tuple[Ints, Ints]  # sources and targets
Ends = tuple[Floats, Floats]  # a figure or a row of them for each position: as source, and target
Figures = tuple[list[Floats], list[Floats]]  # the same, with an array for each of several


def along(tiers: Tiers, by_link: Floats, join: Callable[[Floats, Floats], Floats]) -> list[Ends]:
    """For the inside tier and each outside one, `by_link` joined on the way to its junctions.

    The last entry of `by_link` stands for no link.
    """
    up = accumulate((by_link[tier.up] for tier in tiers.outside), join)
    down = accumulate((by_link[tier.down] for tier in tiers.outside), join)
    return [(by_link[tiers.inside.up], by_link[tiers.inside.down]), *zip(up, down, strict=True)]


def farthest(tiers: Tiers, latency: Floats) -> Iterator[Pairs]:
    """Pairs that hold, for every link, one with the longest route over it."""
    inside, *outside = along(tiers, np.append(latency, 0.0), np.add)
    for climb in [(tiers.inside, inside)], list(zip(tiers.outside, outside, strict=True)):
        yield _farthest_in(climb)
        targets, sources = _farthest_in([(tier, (down, up)) for tier, (up, down) in climb])
        yield sources, targets
    if mesh := tiers.mesh:
        own = outside[0][0]  # a node's link has one latency for both ways
        ends = _greatest(own, mesh.switch)
        between = sums_by(mesh.route, latency[mesh.wire], mesh.size**2).reshape(mesh.size, -1)
        between = between + own[ends] + own[ends, None] - np.diag(np.full(mesh.size, np.inf))
        if mesh.size > 1:
            everyone = tiers.inside.branch
            yield everyone, ends[between.argmax(axis=1)[mesh.switch]]
            yield ends[between.argmax(axis=0)[mesh.switch]], everyone
            yield _across(ends, ends, np.zeros_like(mesh.switch), mesh.switch)


def worst(
    tiers: Tiers, figures: list[Figures], among: list[Pairs] | None = None
) -> Iterator[Pairs]:
    """Pairs such that for any other, one of them has figures as great at both of its ends.

    Both lists are in the order of `along`. `among` has the only sources and targets that count.
    """
    among = among or len(figures) * [(tiers.inside.branch, tiers.inside.branch)]
    for tier, ends, some in zip((tiers.inside, *tiers.outside), figures, among, strict=True):
        sources, targets = (
            _front(ends[end], some[end], tier.junction, tier.branch) for end in (0, 1)
        )
        yield _across(sources, targets, tier.junction, tier.branch)
    if mesh := tiers.mesh:
        sources, targets = (
            _front(figures[-1][end], among[-1][end], mesh.switch, mesh.switch) for end in (0, 1)
        )
        yield _across(sources, targets, np.zeros_like(mesh.switch), mesh.switch)


def _farthest_in(climb: list[tuple[Tier, Ends]]) -> Pairs:
    """Each position with its farthest partner in each tier, unless a higher one is as far."""
    positions, partners = [], []
    longest = np.full(len(climb[0][0].branch), -np.inf)
    for tier, (own, theirs) in reversed(climb):
        first = _greatest(theirs, tier.junction)[tier.junction]
        elsewhere = tier.branch != tier.branch[first]
        second = _greatest(np.where(elsewhere, theirs, -np.inf), tier.junction)[tier.junction]
        partner = np.where(elsewhere, first, second)
        length = np.where(tier.branch[partner] != tier.branch, own + theirs[partner], -np.inf)
        (longer,) = np.nonzero(length > longest)
        positions.append(longer)
        partners.append(partner[longer])
        longest = np.maximum(longest, length)
    return np.concatenate(positions), np.concatenate(partners)


def _greatest(values: Floats, labels: Ints) -> Ints:
    """For each label, a position that has its greatest value."""
    most = np.full(labels.max() + 1, -np.inf)
    np.maximum.at(most, labels, values)
    (winners,) = np.nonzero(values == most[labels])
    found = np.zeros(len(most), dtype=np.intp)
    found[labels[winners]] = winners
    return found


def _front(columns: list[Floats], among: Ints, junction: Ints, branch: Ints) -> Ints:
    """The Pareto front at each junction, from which any branch can pick a partner on another.

    A position is left out if one of its own branch is as great, or one each of two other branches.
    """
    figures = np.column_stack(columns)
    figures = figures[:, (figures != figures[0]).any(axis=0)]
    left = among[np.lexsort((*-figures[among].T, junction[among]))]
    beaten_from = np.full(len(left), -1)
    front = [left[:0]]
    while len(left):
        leads = np.append(True, np.diff(junction[left]) != 0)
        front.append(left[leads])
        if len(front) > limits.PAIRED + 1:
            raise too_many_pairs(len(branch))
        leader = front[-1][leads.cumsum() - 1]
        beaten = (figures[leader] >= figures[left]).all(axis=1)
        twice = (beaten_from >= 0) & (beaten_from != branch[leader])
        stays = ~(beaten & (twice | (branch[leader] == branch[left])))
        beaten_from = np.where(beaten, branch[leader], beaten_from)[stays]
        left = left[stays]
    return np.concatenate(front)


def _across(sources: Ints, targets: Ints, junction: Ints, branch: Ints) -> Pairs:
    """Each source with every target that is on another branch of its junction."""
    targets = targets[junction[targets].argsort()]
    first = junction[targets].searchsorted(junction[sources])
    counts = junction[targets].searchsorted(junction[sources], side="right") - first
    if counts.sum() > limits.PAIRED**2:
        raise too_many_pairs(len(branch))
    sources = np.repeat(sources, counts)
    targets = targets[np.arange(len(sources)) + np.repeat(first + counts - counts.cumsum(), counts)]
    apart = branch[sources] != branch[targets]
    return sources[apart], targets[apart]
