"""Hands out steps, and says what share of the budget each one stands at."""

import itertools
import math
from collections.abc import Hashable, Sequence

from netsim.runtime.setup import Setup
from netsim.runtime.store import Store

EVALUATIONS = 20  # in a run, unless `eval_every` says otherwise
ROUNDING = 1e-9  # of a span of time. Steps that add up to it in theory do so on the clock too.


class Budget:
    """`steps` × workers in all, or a span of time. Steps that are lost go back into it.

    In lockstep, the first worker to reach a step books it for all the members, so that all stop
    at the same step however faults fall. At their own pace, each books only its own.

    Where the GPUs take unequal batches, a worker-step counts once for each of its batches.

    Attributes:
        weight: What one step of all the GPUs counts for.
    """

    def __init__(self, setup: Setup, streams: int, store: Store) -> None:
        self.weight = sum(setup.accumulate) if setup.accumulate else setup.cluster.workers
        self.seconds = setup.seconds
        self.own_pace = setup.algorithm.own_pace
        # All the workers share each batch, so a step is a whole one whoever is away.
        self.whole_steps = streams == 1 < setup.cluster.workers and not self.own_pace
        self._tokens_per_step = setup.workload.tokens_per_step * streams
        if setup.accumulate:
            self._tokens_per_step = setup.batch_tokens * self.weight
        self.steps = setup.steps
        if setup.tokens is not None:
            self.steps = math.ceil(setup.tokens / self._tokens_per_step)
        self.eval_every = setup.eval_every or max(1, (self.steps or 0) // EVALUATIONS)
        self._eval_by_share = setup.eval_every is None and (self.steps is None or self.own_pace)
        self._rounding = ROUNDING if self.steps is None else 0.0
        self._store = store
        self._shares: list[float] = []  # of each lockstep step so far
        self._skipped = 0  # the steps before those
        self._cut_short: dict[Hashable, int] = {}  # the rounds in which it ran out, and where
        self._settled = 0  # the step at which the latest round with a quorum ended
        self._untaken = 0.0  # worker-steps in each of its steps
        self._closed = False

    @property
    def booked(self) -> int:
        """The worker-steps that are handed out and not lost."""
        return self._store.add("booked", 0)

    @property
    def horizon(self) -> int:
        """The latest lockstep step that is booked."""
        return self._skipped + len(self._shares)

    def book(self, worker_steps: int) -> int:
        """Add to what is booked, or with a negative number give it back."""
        return self._store.add("booked", worker_steps)

    def tokens(self, step: int, worker_steps: int) -> int:
        """The tokens behind a model at this step, to which the workers gave so many."""
        if self.whole_steps:
            return step * self._tokens_per_step
        return round(worker_steps * self._tokens_per_step / self.weight)

    def share(self, now: float) -> float:
        """How much is spent."""
        return self.share_of(self.horizon, self.booked, now)

    def share_of(self, steps: int, worker_steps: int, seconds: float) -> float:
        """How much a stretch of the run spends."""
        if self.steps is None:
            return seconds / (self.seconds or math.inf)
        if self.whole_steps:
            return steps / self.steps
        return worker_steps / (self.steps * self.weight)

    def share_at(self, step: int, now: float) -> float:
        """That of the next step, where all must agree on it."""
        in_step = not self.own_pace and step < self.horizon
        return self._shares[step - self._skipped] if in_step else self.share(now)

    def evaluations_due(self, step: int, now: float) -> int:
        """The number of evaluations that have come due by this step."""
        return self.evaluations_at(step, self.share_at(step, now))

    def evaluations_at(self, step: int, share: float) -> int:
        """The same where the share is known."""
        if not self._eval_by_share:
            return step // self.eval_every
        return int(EVALUATIONS * (share + self._rounding))

    def remains(self, taken: int, members: int, now: float) -> bool:
        """Whether a worker that has taken so many steps may begin another round."""
        if self.own_pace:
            return self._is_within(self.share(now))
        if taken >= self.horizon and not self._closed:
            self._closed = not self._extend(members, now)
        return taken < self.horizon

    def claim_in_lockstep(
        self, taken: int, wanted: int, members: int, round_: Hashable, now: float, step_time: float
    ) -> Sequence[float]:
        """The shares at which up to `wanted` further steps stand, alike for all in that round."""
        end = min(taken + wanted, self._cut_short.get(round_, taken + wanted))
        while self.horizon < end:
            ahead = self.horizon - taken
            if self._closed or not self._extend(members, now + ahead * step_time, ahead):
                end = self._cut_short[round_] = self.horizon
        return self._shares[taken - self._skipped : end - self._skipped]

    def claim_at_own_pace(
        self, wanted: int, gpus: int, members: int, now: float, step_time: float
    ) -> Sequence[float]:
        """The same for one worker, whose every step takes so many `gpus`."""
        if self.steps is None:
            shares = (self.share(now + i * step_time) for i in range(wanted))
            granted = list(itertools.takewhile(self._is_within, shares))
            self.book(len(granted) * gpus)
            return granted
        total = self.steps * self.weight
        before = self.book(wanted * gpus) - wanted * gpus  # in one move, since others book too
        count = min(wanted, max(0, math.ceil((total - before) / gpus)))
        if count < wanted:
            self.book((count - wanted) * gpus)
        return [min(1.0, (before + i * members) / total) for i in range(count)]

    def is_settled(self, end: int) -> bool:
        """Whether the round with a quorum that ends at this step is."""
        return end <= self._settled

    def settle(self, end: int, steps: int, untaken: int) -> None:
        """Take back the worker-steps that a round of `steps` went without."""
        if steps:
            self._settled = end
            self._untaken = untaken / steps
            self.book(-untaken)

    def rewind(self, step: int, kept: int) -> None:
        """Go back to lockstep step `step`, with so many worker-steps kept."""
        self.book(kept - self.booked)
        self._skipped = min(self._skipped, step)
        del self._shares[step - self._skipped :]
        self._cut_short.clear()
        self._settled = step
        self._closed = False

    def repeats_left(self, steps: int, share: float) -> int:
        """How often the latest so many lockstep steps, which spent `share`, could follow whole."""
        left = 1 - 2 * self._rounding - max(self._shares[-steps:])
        return 0 if self._closed else math.floor(left / share - 1e-6)

    def skip(self, oldest: int, steps: int, worker_steps: int, share: float) -> None:
        """Book a stretch in lockstep at once. No worker is behind the `oldest` step."""
        self._shares = [each + share for each in self._shares[oldest - self._skipped :]]
        self._skipped = oldest + steps
        self.book(worker_steps)

    def _extend(self, members: int, at: float, ahead: int = 0) -> bool:
        """Book one more step. Stragglers will leave a part of the round's `ahead` before it."""
        share = self.share(at)
        if self._untaken and self.steps:
            share -= ahead * self._untaken / (self.steps * self.weight)
        if within := self._is_within(share):
            self._shares.append(share)
            self.book(members)
        return within

    def _is_within(self, share: float) -> bool:
        return share + self._rounding < 1
