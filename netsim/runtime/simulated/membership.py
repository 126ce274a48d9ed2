"""Who takes part in which round."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

Ranks = tuple[int, ...]


class Membership:
    """A newcomer is enrolled for a round before anyone has begun it, so all agree who is in it."""

    def __init__(self, ranks: Iterable[int], weights: Sequence[int]) -> None:
        self.since = dict.fromkeys(ranks, 0)  # each member's first round
        self.weight = sum(weights[rank] for rank in self.since)  # what a step of all counts for
        self._weights = weights
        self.frontier = 0  # the latest round that anyone has begun
        self._latest_entry = 0
        self._in_order = sorted(self.since)
        self._listed: dict[int, Ranks] = {}
        self._rosters: dict[int, Ranks] = {}

    def active(self, rank: int, number: int) -> bool:
        """Whether `rank` takes part in the round of that number."""
        return self.since.get(rank, number + 1) <= number

    def ranks(self, number: int) -> Ranks:
        """The members of a round, in order."""
        number = min(number, self._latest_entry)
        if number not in self._listed:
            ranks = self._in_order
            if number < self._latest_entry:
                ranks = [rank for rank in ranks if self.since[rank] <= number]
            self._listed[number] = tuple(ranks)
        return self._listed[number]

    def roster(self, number: int) -> Ranks:
        """The same as they stood when it was first asked for, with those lost since."""
        if number not in self._rosters:
            self._rosters[number] = self.ranks(number)
        return self._rosters[number]

    def forget_rosters(self, before: int) -> None:
        self._rosters = {n: ranks for n, ranks in self._rosters.items() if n >= before}

    def add(self, ranks: Iterable[int], number: int = 0) -> None:
        for rank in ranks:
            if rank not in self.since:
                insort(self._in_order, rank)
                self.weight += self._weights[rank]
            self.since[rank] = number
        self._latest_entry = max(self._latest_entry, number)
        self._listed.clear()

    def remove(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if self.since.pop(rank, None) is not None:
                del self._in_order[bisect_left(self._in_order, rank)]
                self.weight -= self._weights[rank]
        self._listed.clear()
