"""One transfer that stands for several, which equal replicas make at the same moment.

It competes on its own links, with the weight that all of them together put there, and its bytes are
counted on all their links. That is exact while all of them meet the same traffic on their links.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from netsim.network.cluster import Cluster
from netsim.network.plans import Load, Phase, TransferPlan
from netsim.network.routes import Ints
from netsim.network.wiring import Wiring

MOST_SWITCHES = 256  # of one group, between all of which the routes are compared


class Unequal(BaseException):
    """Ranks that were taken to be equal are not. No algorithm may catch it.

    Attributes:
        kinds: For some ranks, a label. Only those with the same one may still be equal.
    """

    def __init__(self, ranks: Iterable[int], kinds: Iterable[Hashable] | None = None) -> None:
        self.kinds = dict(zip(ranks, itertools.count() if kinds is None else kinds, strict=False))


@dataclass(eq=False, slots=True)
class MirroredLoad(Load):
    """`carried` is that of all the transfers, and `weights` are on the first one's links."""

    ranks: list[int]  # one of each transfer
    columns: list[list[int]]  # for each link with a weight, the same link of every transfer
    fits_beside: set[Load] = field(default_factory=set)


class Mirrors:
    """Those of one network. `cluster` is the user's, without a node for its hub."""

    def __init__(self, cluster: Cluster, wiring: Wiring) -> None:
        self._cluster = cluster
        self._wiring = wiring
        self._links: dict[tuple[int, ...], Ints] = {}
        self._loads: dict[Load, MirroredLoad] = {}
        self._alike: dict[Hashable, MirroredLoad] = {}

    def plan(self, plan: TransferPlan, ranks: tuple[int, ...], shifts: Ints) -> TransferPlan:
        """The plan of these ranks, for them and for each shift of them. The first shift is 0."""
        if ranks not in self._links:
            self._links[ranks] = self._routes(np.add.outer(shifts, ranks))
        phases = [self._phase(phase, ranks, shifts) for phase in plan.phases]
        if revise := plan.revise:
            plan = plan._replace(revise=lambda now: self.plan(revise(now), ranks, shifts))
        return plan._replace(phases=phases)

    @property
    def used(self) -> bool:
        return bool(self._alike)

    def check(self, load: Load, flowing: Iterable[Load]) -> None:
        """A load is about to flow beside these."""
        for other in dict.fromkeys(flowing):
            if type(load) is MirroredLoad and other not in load.fits_beside:
                self._check(load, other)
            if type(other) is MirroredLoad and load not in other.fits_beside:
                self._check(other, load)

    def _check(self, mirrored: MirroredLoad, other: Load) -> None:
        if not mirrored.carried.keys().isdisjoint(other.carried.keys()):
            met = [[other.carried.get(link, 0.0) for link in each] for each in mirrored.columns]
            _require_equal(mirrored.ranks, np.array(met).reshape(-1, len(mirrored.ranks)).T)
            if type(other) is MirroredLoad and not _meet_in_the_open(mirrored, other):
                raise Unequal(mirrored.ranks)
        mirrored.fits_beside.add(other)

    def _phase(self, phase: Phase, ranks: tuple[int, ...], shifts: Ints) -> Phase:
        if not phase.load.carried:
            return phase
        if phase.load not in self._loads:
            self._loads[phase.load] = self._load(phase.load, ranks, shifts)
        load, wiring = self._loads[phase.load], self._wiring
        shared = (k for k, weight in load.weights.items() if weight > phase.load.weights[k])
        limits = (wiring.capacity[k] / load.weights[k] for k in shared if k not in wiring.traces)
        return Phase(load, phase.size, min(phase.limit, min(limits, default=np.inf)), phase.delay)

    def _load(self, own: Load, ranks: tuple[int, ...], shifts: Ints) -> MirroredLoad:
        routes = self._links[ranks]
        column = {link: place for place, link in enumerate(routes[0].tolist())}
        if not own.carried.keys() <= column.keys():  # wires that they all have in common
            common = [link for link in own.carried if link not in column]
            column |= {link: routes.shape[1] + place for place, link in enumerate(common)}
            routes = np.hstack([routes, np.tile(common, (len(routes), 1))])
        links = routes[:, [column[link] for link in own.carried]]
        key = links.tobytes(), *own.carried.values(), own.leaving
        if key not in self._alike:
            used, places = np.unique(links, return_inverse=True)
            places = places.reshape(links.shape)
            totals = np.bincount(places.ravel(), np.tile([*own.carried.values()], len(links)))
            fills = np.array([link in own.weights for link in own.carried])
            firsts = (shifts + ranks[0]).tolist()
            _require_equal(firsts, totals[places[:, fills]])
            weights = dict(zip(own.weights, totals[places[0, fills]].tolist(), strict=True))
            self._alike[key] = MirroredLoad(
                carried=dict(zip(used.tolist(), totals.tolist(), strict=True)),
                weights=weights,
                varying=tuple((link, weights[link]) for link, _ in own.varying),
                leaving=own.leaving * len(links),
                ranks=firsts,
                columns=links[:, fills].T.tolist(),
            )
        return self._alike[key]

    def _routes(self, ranks: Ints) -> Ints:
        """For each row of ranks, the links that it may use, in an order that is alike for all."""
        wiring, cluster = self._wiring, self._cluster
        nodes = wiring.node_of[ranks]
        looks = [self._node_kinds[nodes], _pattern(nodes), _pattern(self._sites[ranks])]
        if cluster.order:
            looks.append(np.argsort(cluster.order)[nodes].argsort(axis=1, kind="stable"))
        if wiring.hub is not None:
            nodes = np.hstack([nodes, np.full((len(nodes), 1), wiring.hub)])
        inside = wiring.first_inside + 2 * ranks
        links = [2 * nodes, 2 * nodes + 1, inside, inside + 1]
        if cluster.fabric:
            looks.append(_pattern(wiring.switch_of[nodes]))
        _require_equal(ranks[:, 0].tolist(), np.hstack(looks))
        if cluster.fabric:
            links.append(self._wires(wiring.switch_of[nodes], ranks[:, 0].tolist()))
        return np.hstack(links)

    def _wires(self, switches: Ints, ranks: list[int]) -> Ints:
        """Those between each row's switches. Where all rows have the same, it gives none."""
        wiring = self._wiring
        _, distinct = np.unique(switches[0], return_index=True)
        rows, row_of = np.unique(switches[:, distinct], axis=0, return_inverse=True)
        if len(rows) == 1:
            return np.zeros((len(switches), 0), np.intp)
        if len(distinct) > MOST_SWITCHES:
            raise Unequal(ranks, row_of.ravel().tolist())
        wires, kinds = [], []
        for row in rows.tolist():
            routes = [wiring.between(a, b) for a in row for b in row]
            wires.append([wire for route in routes for wire in route])
            first: dict[int, int] = {}
            pattern = [first.setdefault(wire, len(first)) for wire in wires[-1]]
            each = [(wiring.ends[wire], wiring.capacity[wire]) for wire in first]
            kinds.append((*map(len, routes), *pattern, *each))
        if len(set(kinds)) > 1:
            raise Unequal(ranks, (kinds[row] for row in row_of.ravel()))
        return np.array(wires, np.intp)[row_of.ravel()]

    @cached_property
    def _node_kinds(self) -> Ints:
        return numbered(self._cluster.nodes)

    @cached_property
    def _sites(self) -> Ints:
        """By rank."""
        sites = np.zeros(self._cluster.workers, np.intp)
        for number, site in enumerate(self._cluster.sites):
            sites[list(site)] = number
        return sites


def numbered(values: Sequence[Hashable]) -> Ints:
    """The same number for equal values. Thousands are often one object, which is hashed once."""
    numbers: dict[Hashable, int] = {}
    distinct = {id(each): each for each in values}
    by_id = {key: numbers.setdefault(each, len(numbers)) for key, each in distinct.items()}
    return np.array([by_id[id(each)] for each in values])


def _meet_in_the_open(load: MirroredLoad, other: MirroredLoad) -> bool:
    """Whether they compete for each link that both use, or for an earlier one that is like it."""
    unseen = load.weights.keys() & other.carried.keys() - other.weights.keys()
    for first, *rest in other.columns if unseen else ():
        if first in load.weights:
            unseen.difference_update(link for link in rest if link > first)
    return not unseen


def _pattern(rows: Ints) -> Ints:
    """For each entry, the first place in its row that has the same."""
    apart = rows + np.arange(len(rows))[:, None] * (rows.max() + 1)
    _, first, which = np.unique(apart, return_index=True, return_inverse=True)
    return first[which].reshape(rows.shape) % rows.shape[1]


def _require_equal(ranks: list[int], rows: np.ndarray) -> None:
    if not np.allclose(rows, rows[0], rtol=1e-12, atol=0):
        raise Unequal(ranks, (row.astype(np.float32).tobytes() for row in rows))
