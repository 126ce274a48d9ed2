"""A fabric with only one way between any two switches, so that no route needs a search."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from netsim.network.fabric import Fabric, Vertex


class Place(NamedTuple):
    """A switch's place in the tree. The root is its own parent."""

    parent: Vertex
    depth: int
    up: int  # the link to its parent
    down: int


Tree = dict[Vertex, Place]


def as_tree(fabric: Fabric, links: Mapping[tuple[Vertex, Vertex], int]) -> Tree | None:
    """None unless all wires are cables that form one tree. `links` numbers them by their ends."""
    neighbours: dict[Vertex, list[Vertex]] = defaultdict(list)
    for source, target in links:
        if (target, source) not in links:
            return None
        neighbours[source].append(target)
    root = max(neighbours, key=lambda vertex: len(neighbours[vertex]), default=fabric.vertex(0))
    tree = {root: Place(root, 0, -1, -1)}
    reached = [root]
    for parent in reached:
        for child in neighbours[parent]:
            if child not in tree:
                depth = tree[parent].depth + 1
                tree[child] = Place(parent, depth, links[child, parent], links[parent, child])
                reached.append(child)
    whole = all(fabric.vertex(node) in tree for node in range(len(fabric.attach)))
    return tree if whole and len(links) == 2 * (len(tree) - 1) else None


def path_in(tree: Tree, source: Vertex, target: Vertex) -> tuple[int, ...]:
    """The links from one switch to another."""
    up, down = [], []
    while source != target:
        here, there = tree[source], tree[target]
        if here.depth >= there.depth:
            up.append(here.up)
            source = here.parent
        else:
            down.append(there.down)
            target = there.parent
    return (*up, *reversed(down))
