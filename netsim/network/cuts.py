"""Which nodes are parted from which."""

from collections.abc import Iterable

from netsim import checks


class Cuts:
    """Each sets some of a cluster's nodes apart from all others. They may overlap."""

    def __init__(self, nodes: int) -> None:
        self.any = False
        self._nodes = nodes
        self._sides: dict[object, frozenset[int]] = {}
        self._cuts: dict[int, frozenset[object]] = {}  # by node: those that set it apart

    def add(self, side: frozenset[int]) -> object:
        """Gives the token that removes it."""
        for node in side:
            if checks.whole(node, "a node to cut", 0) >= self._nodes:
                raise ValueError(f"there is no node {node}; the last is {self._nodes - 1}")
        token = object()
        self._sides[token] = side
        for node in side:
            self._cuts[node] = self._cuts.get(node, frozenset()) | {token}
        self.any = bool(self._cuts)
        return token

    def remove(self, token: object) -> frozenset[int]:
        """Gives the nodes that it had set apart."""
        side = self._sides.pop(token, frozenset())
        for node in side:
            self._cuts[node] -= {token}
            if not self._cuts[node]:
                del self._cuts[node]
        self.any = bool(self._cuts)
        return side

    def part(self, nodes: Iterable[int]) -> bool:
        """Whether some of these can't reach the others."""
        return len({self._cuts.get(node) for node in nodes}) > 1
