"""Where each worker's time went. Totals are exact; a long run's timeline is thinned out."""

import math
from collections.abc import Mapping, Sequence

MOST_SPANS = 100_000
FIRST_ROUNDS = 4  # always kept whole
Span = tuple[int, str, float, float, str, int]  # worker, kind, start, end, label, round
Logged = tuple[Span, bool]  # and whether it lies in a nested step, which is numbered as a round


class Ledger:
    """Books compute and communication. Whatever is left of a worker's time is waiting.

    Attributes:
        nested_steps: The number of the step that each GPU of a `nest` is in, or else 0.
        skipped: The seconds that the clock which it is told of has left out.
        listeners: Lists that get every span, kept or not.
        count: Of those.
    """

    def __init__(self, workers: int) -> None:
        self.compute = [0.0] * workers
        self.communication = [0.0] * workers
        self.rounds = [0] * workers
        self.nested_steps = [0] * workers
        self.spans: list[Span] = []
        self.stride = 1  # the timeline keeps every round whose number this divides
        self.booked_until = [0.0] * workers
        self.skipped = 0.0
        self.listeners: dict[object, list[Logged]] = {}
        self.count = 0
        self.copies = 1
        self._limit = MOST_SPANS

    def computed(self, rank: int, start: float, end: float, label: str) -> None:
        if end > start:
            self.compute[rank] += end - start
            self.booked_until[rank] = max(end, self.booked_until[rank])
            self.span(rank, "compute", start, end, label)

    def blocked(self, rank: int, start: float, end: float) -> None:
        """The worker sat idle while bytes that it needed were moving."""
        start = max(start, self.booked_until[rank])
        if end > start:
            self.communication[rank] += end - start
            self.booked_until[rank] = end
            self.span(rank, "communication", start, end, "")

    def share(self, copies: int) -> None:
        """Each span will stand for about so many."""
        self.copies = copies
        self._limit = MOST_SPANS // copies

    def copy(self, leaders: Sequence[int]) -> None:
        """Each worker has spent its time as its leader has."""
        for totals in self.compute, self.communication:
            totals[:] = [totals[leader] for leader in leaders]

    def number(self, rank: int) -> int:
        """By which the timeline keeps or drops what this GPU does now."""
        return self.nested_steps[rank] or self.rounds[rank]

    def span(self, rank: int, kind: str, start: float, end: float, label: str) -> None:
        """Put something on the timeline."""
        number = self.nested_steps[rank] or self.rounds[rank]
        span = rank, kind, start + self.skipped, end + self.skipped, label, number
        self.count += 1
        if self.listeners:
            self._tell([(span, bool(self.nested_steps[rank]))])
        if number <= FIRST_ROUNDS or not number % self.stride:
            self.spans.append(span)
            if len(self.spans) > self._limit:
                self._thin_out()

    def repeat(
        self,
        log: Sequence[Logged],
        repeats: int,
        seconds: float,
        steps: int,
        rounds: Mapping[int, int],
    ) -> None:
        """Add the spans of a cycle's repeats, in each of which every GPU takes so many `rounds`."""
        series = [(span[5], steps if nested else rounds[span[0]] or 1) for span, nested in log]
        while True:
            kept = {each: self._kept(*each, repeats) for each in set(series)}
            later = sum(len(kept[each][1]) for each in series)
            if not later or len(self.spans) + later <= self._limit:
                break
            self._thin_out()
        places = sorted(
            (repeat, place)
            for place, each in enumerate(series)
            for part in kept[each]
            for repeat in part
        )
        added = []
        for repeat, place in places:
            (rank, kind, start, end, label, number), nested = log[place]
            number += repeat * series[place][1]
            shift = repeat * seconds
            added.append(((rank, kind, start + shift, end + shift, label, number), nested))
        self.spans += [span for span, _ in added]
        self.count += repeats * len(log)
        self._tell(added)
        for rank, count in rounds.items():
            self.rounds[rank] += repeats * count
            self.nested_steps[rank] += repeats * steps if self.nested_steps[rank] else 0

    def _kept(self, number: int, gain: int, repeats: int) -> tuple[range, range]:
        """Of the repeats of a round, those among the first rounds, and the later ones."""
        first = range(1, min(repeats, (FIRST_ROUNDS - number) // gain) + 1)
        common = math.gcd(gain, self.stride)
        if number % common:
            return first, range(0)
        period, least = self.stride // common, len(first) + 1
        multiple = -number // common * pow(gain // common, -1, period)  # it makes the stride divide
        return first, range(least + (multiple - least) % period, repeats + 1, period)

    def _tell(self, logged: Sequence[Logged]) -> None:
        for log in self.listeners.values():
            log += logged

    def _thin_out(self) -> None:
        self.stride *= 2
        self.spans = [s for s in self.spans if s[5] <= FIRST_ROUNDS or not s[5] % self.stride]
        self._limit = max(MOST_SPANS // self.copies, 3 * len(self.spans) // 2)
