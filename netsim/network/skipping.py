"""What a run that skips its cycles needs of the network."""

from collections.abc import Iterable
from typing import Any

from netsim.network.engine import Network
from netsim.network.routes import Floats


class SkippingNetwork(Network):
    """It shows all that is under way, and books traffic that is not simulated."""

    def is_timer(self, callback: object) -> bool:
        """Whether a SimPy event with this callback only wakes the network."""
        return self._agenda.is_timer(callback)

    def pending(self, events: Iterable[tuple[float, list[Any]]]) -> list[tuple[float, object]]:
        """SimPy's events, with its own in place of its timers, but for the changes of rate."""
        others = [each for each in events if not any(map(self.is_timer, each[1]))]
        own = self._agenda.pending()
        return [*others, *((wait, (do, it)) for wait, do, it in own if do != self._review)]

    def past(self) -> object:
        """What its hosts remember of earlier traffic."""
        return self._planner.untuned and self._planner.untuned.past(self.env.now)

    def delivered(self) -> tuple[float, Floats]:
        """The bytes of the phases that have ended: those that left any node, and by link."""
        return self._counters.bytes_sent, self._counters.carried(())

    def skip(self, seconds: float, bytes_sent: float, carried: Floats) -> None:
        """The clock leaves out a stretch, in which so much was `delivered` and no rate changed."""
        self._skipped += seconds
        self._agenda.skip(seconds)
        self._counters.add_totals(bytes_sent, carried)
        for transfer in self._moving:
            if transfer.phase.load.varying:
                self._agenda.call_off(transfer.review)
                self._read_rates(transfer)
