"""Which steps have reached the run's model, and which are lost. Nothing else counts them.

A step is kept once others have its result: when a message sent after it arrives, when a round with
a collective ends, or when the algorithm returns. Where a server has the model, the message must
reach a server, and a buffered one says for itself what it keeps. A step that is not kept when its
worker is lost, or when the run ends, is lost. One that is kept stays so if those others are lost
too, unless the job goes back to a checkpoint.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from netsim.runtime.store import Store


class Effort(NamedTuple):
    """An amount of one worker's steps and compute, or a place in the sequence of them."""

    rank: int
    steps: int = 0
    seconds: float = 0.0

    def plus(self, other: "Effort", times: int = 1) -> "Effort":
        steps = self.steps + times * other.steps
        return Effort(self.rank, steps, self.seconds + times * other.seconds)


class Accounts:
    """Each worker's steps are kept, lost, or still open.

    Attributes:
        weights: For each rank, what its steps count for; see `Job.weights`. In a nested replica,
            one GPU speaks for all that hold the same part, and those count for nothing.
        servers: The GPUs that serve the model.
        buffering: Those that say for themselves what they keep.
    """

    def __init__(self, compute: list[float], store: Store, weights: Iterable[int]) -> None:
        self._compute = compute
        self._store = store
        self.taken = [0] * len(compute)
        self.kept = [Effort(rank) for rank in range(len(compute))]
        self.lost = list(self.kept)
        self.weights = self._own_weights = list(weights)
        self.servers: set[int] = set()
        self.buffering: set[int] = set()
        self._decided = list(self.kept)  # up to where a server or the rules have had their say
        self._buffered: dict[tuple[int, int], list[Effort]] = defaultdict(list)

    @property
    def total(self) -> int:
        """The weighted steps of all the GPUs, apart from those that are lost."""
        return self._store.add("steps", 0)

    @property
    def buffered(self) -> dict[tuple[int, int], list[int]]:
        """The steps that wait for a server's word, by server and sender."""
        return {key: [each.steps for each in efforts] for key, efforts in self._buffered.items()}

    def took(self, rank: int, steps: int) -> None:
        self.taken[rank] += steps
        self._store.add("steps", steps * self.weights[rank])

    def receipt(self, rank: int, without: int = 0) -> Effort:
        """All that a worker has done so far, `without` its latest so many steps."""
        return Effort(rank, self.taken[rank] - without, self._compute[rank])

    def standing(self, rank: int) -> Effort:
        """The same without what it has lost."""
        _, steps, seconds = self.lost[rank]
        return Effort(rank, self.taken[rank] - steps, self._compute[rank] - seconds)

    def open_steps(self, rank: int) -> int:
        """Those that are neither kept nor lost."""
        return self.taken[rank] - self.kept[rank].steps - self.lost[rank].steps

    def keep(self, receipt: Effort) -> None:
        """The work up to a receipt has reached the others, or the run's model."""
        rank, steps, seconds = receipt
        decided = self._decided[rank]
        if not self.buffering and receipt > decided:
            self._decided[rank], kept = receipt, self.kept[rank]
            steps += kept.steps - decided.steps
            self.kept[rank] = Effort(rank, steps, kept.seconds + (seconds - decided.seconds))

    def receive(self, receiver: int, sender: int, receipt: Effort | None) -> None:
        """A message has arrived. `sender` is its worker's rank as the algorithm knows it."""
        if receipt is None or (self.servers and receiver not in self.servers):
            return
        if receiver in self.buffering:
            self._buffered[receiver, sender].append(self._decide(receipt))
        else:
            self.keep(receipt)

    def accept(self, server: int, sender: int) -> None:
        for effort in self._buffered.pop((server, sender), ()):
            self._keep(effort)

    def reject(self, server: int, sender: int) -> int:
        """Gives the GPUs' steps that are lost by it."""
        efforts = self._buffered.pop((server, sender), ())
        return sum(self._lose(effort) * self.weights[effort.rank] for effort in efforts)

    def lose(self, rank: int) -> int:
        """A worker is lost with whatever it had not passed on. Gives the number of those steps."""
        return self._lose(self._decide(self.receipt(rank)))

    def close(self, kept: Mapping[int, Effort] | None = None) -> None:
        """Lose all that is not kept. `kept` replaces what the workers have kept so far."""
        self._buffered.clear()
        for rank in range(len(self.taken)):
            self.kept[rank] = (kept or {}).get(rank, self.kept[rank])
            self._decided[rank] = self.receipt(rank)
            self.lost[rank] = self._decided[rank].plus(self.kept[rank], -1)
        total = sum(each.steps * times for each, times in zip(self.kept, self.weights, strict=True))
        self._store.add("steps", total - self.total)

    def repeat(self, effort: Effort, times: int, kept: bool) -> None:
        """A worker does the same again. If it is `kept`, as much as before stays open."""
        rank = effort.rank
        self.took(rank, times * effort.steps)
        if kept:
            self.kept[rank] = self.kept[rank].plus(effort, times)
            self._decided[rank] = self._decided[rank].plus(effort, times)

    def speak_for(self, counts: Sequence[int]) -> None:
        """Each worker's steps count for so many workers', until `copy` has told them."""
        self._own_weights = self.weights
        self.weights = [weight * count for weight, count in zip(self.weights, counts, strict=True)]

    def copy(self, leaders: Sequence[int]) -> None:
        """Each worker has done what its leader has."""
        self.weights = self._own_weights
        for rank, leader in enumerate(leaders):
            self.taken[rank] = self.taken[leader]
            for efforts in self.kept, self.lost, self._decided:
                efforts[rank] = Effort(rank, *efforts[leader][1:])

    def restate(self, rank: int, taken: int, kept: int) -> None:
        """Enter counts that were kept elsewhere. Each step has an equal share of the compute."""
        share = kept / taken if taken else 1.0
        self.taken[rank] = taken
        self.kept[rank] = Effort(rank, kept, share * self._compute[rank])

    def _decide(self, receipt: Effort) -> Effort:
        """The work up to the receipt that was still undecided."""
        decided = self._decided[receipt.rank]
        if receipt <= decided:
            return Effort(receipt.rank)
        self._decided[receipt.rank] = receipt
        return receipt.plus(decided, -1)

    def _keep(self, effort: Effort) -> None:
        self.kept[effort.rank] = self.kept[effort.rank].plus(effort)

    def _lose(self, effort: Effort) -> int:
        self.lost[effort.rank] = self.lost[effort.rank].plus(effort)
        self._store.add("steps", -effort.steps * self.weights[effort.rank])
        return effort.steps
