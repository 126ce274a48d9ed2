"""How long some traffic takes on a cluster that is otherwise idle."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netsim import checks, limits, units
from netsim.network.cluster import Cluster
from netsim.network.collectives import checked_schedule, checked_sizes

if TYPE_CHECKING:
    from netsim.network.engine import Network


def transfer_time(
    cluster: Cluster, transfers: Iterable[tuple[int, int, float | str]], *, seed: int = 0
) -> float:
    """Seconds until the last of these transfers, all started at once, has arrived.

    It is infinite if a link goes down for good before that.

    Args:
        cluster: The network.
        transfers: Each is (source node, target node, bytes), such as `(0, 1, "25 MB")`. Those of
            one pair leave in order. A transfer uses all the NICs of its nodes.
        seed: For the links' jitter.
    """
    network = _network(cluster, seed)
    shape = 'a list of (source, target, bytes), such as [(0, 1, "25 MB")]'
    if not isinstance(transfers, Iterable):
        raise TypeError(f"transfers must be {shape}")
    first_rank = [0, *np.cumsum([node.gpus for node in cluster.nodes]).tolist()]
    arrivals: list[float] = []
    count = 0
    for transfer in transfers:
        if not isinstance(transfer, Sequence | np.ndarray) or len(transfer) != 3:
            raise TypeError(f"transfers must be {shape}, but it holds {transfer!r}")
        source, target = (first_rank[_node(cluster, end)] for end in transfer[:2])
        size = units.parse_bytes(transfer[2], "a transfer's bytes", zero=True)
        network.send_between_nodes(source, target, size, lambda: arrivals.append(network.env.now))
        count += 1
    network.env.run()
    return float(max(arrivals, default=0.0)) if len(arrivals) == count else math.inf


def collective_time(
    cluster: Cluster,
    kind: str,
    nbytes: Any = None,
    *,
    schedule: str | None = None,
    ranks: Iterable[int] | None = None,
    root: int | None = None,
    seed: int = 0,
) -> float:
    """Seconds for one collective. It is infinite if a link goes down for good before the end.

    Args:
        cluster: The network.
        kind: "all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all" or "barrier".
        nbytes: Each rank's input, such as "1 GB". All-gather and all-to-all also take one number
            for each rank, and all-to-all a matrix by sender and receiver. A barrier needs none.
        schedule: "ring", "tree", "halving-doubling", "hierarchical" or "butterfly". By default the
            cluster's, or else the transport's choice.
        ranks: Those that take part, in ring order. By default all GPUs.
        root: The rank that broadcasts; by default the first.
        seed: For the links' jitter.
    """
    network = _network(cluster, seed)
    kind, schedule = checked_schedule(kind, schedule)
    if not isinstance(ranks, Iterable | None):
        raise TypeError(f"ranks must be a list of ranks, such as range(4), not {ranks!r}")
    given = range(cluster.workers) if ranks is None else limits.listed(ranks, limits.GPUS, "ranks")
    members = tuple(checks.whole(rank, "a rank", 0) for rank in given)
    if root is not None and kind != "broadcast":
        raise ValueError(f"{kind} has no root; leave it out")
    if nbytes is None and kind == "barrier":
        nbytes = 0
    sizes = checked_sizes(kind, len(members), _bytes(nbytes))
    if len(members) == 1 and members[0] in range(cluster.workers) and root in (None, *members):
        return 0.0
    ends: list[float] = []
    network.collective(
        kind, members, sizes, lambda: ends.append(network.env.now), root=root, schedule=schedule
    )
    network.env.run()
    return float(ends[0]) if ends else math.inf


def _bytes(nbytes: Any) -> Any:
    """One size or an array of them, each of which may have a unit."""
    if isinstance(nbytes, np.ndarray) and nbytes.dtype.kind in "iuf":
        return nbytes
    parse = np.vectorize(lambda size: units.parse_bytes(size, "nbytes", zero=True), otypes=[float])
    return parse(np.array(nbytes, dtype=object))


def _network(cluster: Cluster, seed: int) -> "Network":
    import simpy  # only here, so that describing a cluster needs no clock

    from netsim.network.engine import Network

    if not isinstance(cluster, Cluster):
        raise TypeError(f"cluster must be a Cluster, not a {type(cluster).__name__}")
    return Network(simpy.Environment(), cluster, checks.whole(seed, "seed", 0))


def _node(cluster: Cluster, index: object) -> int:
    if isinstance(index, np.floating) and index.is_integer():  # an array has one type for all
        index = int(index)
    node, count = checks.whole(index, "a transfer's node", 0), len(cluster.nodes)
    if node >= count:
        raise ValueError(f"a transfer names node {node}, but they run from 0 to {count - 1}")
    return node
