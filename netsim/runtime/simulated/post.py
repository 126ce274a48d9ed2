"""Carries messages from one worker to another."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import simpy

from netsim.network.engine import Network, Transfer
from netsim.runtime.errors import PeerLost
from netsim.runtime.handles import Handle
from netsim.runtime.job import Job
from netsim.runtime.mailbox import Mailbox, Message


@dataclass(eq=False, slots=True)
class _Letter:
    source: int
    to: int
    message: Message
    sent: float
    handle: Handle[None]
    transfer: Transfer | None = None


class Post:
    """A message travels whether or not its receiver has asked for it yet."""

    def __init__(self, env: simpy.Environment, network: Network, job: Job) -> None:
        self.env = env
        self.network = network
        self.job = job
        self._boxes: dict[int, Mailbox] = defaultdict(Mailbox)
        self._silent: set[int] = set()  # crashed, and not yet noticed
        self._moving: dict[int, dict[_Letter, None]] = defaultdict(dict)  # under both their ends
        self._listeners: dict[int, set[int]] = defaultdict(set)  # who has waited for each rank

    def send(self, source: int, to: int, message: Message) -> Handle[None]:
        letter = _Letter(source, to, message, self.env.now, Handle(f"a send to rank {to}"))
        self._moving[source][letter] = self._moving[to][letter] = None
        size, twins = message.size, self.job.twins
        shifts = twins.of_pair(source, to) if twins.any else None
        if source == to or size is None:
            self.env.timeout(0).callbacks.append(lambda _: self._deliver(letter))
        elif to not in self._silent:
            letter.transfer = self.network.send(
                source, to, size, lambda: self._deliver(letter), shifts=shifts
            )
        return letter.handle

    def recv(
        self, rank: int, source: int | None, tag: Hashable, timeout: float | None, lost: bool
    ) -> Handle[Any]:
        """`lost`: the source is known to be gone, so only what it has already sent can come."""
        box = self._boxes[rank]
        handle = box.request(source, tag)
        if source is not None and not handle.settled:
            self._listeners[source].add(rank)
            coming = (each.to == rank and each.message.tag == tag for each in self._moving[source])
            if lost and not any(coming):
                box.withdraw(handle, tag, PeerLost(source))
        if timeout is not None and not handle.settled:
            expired = TimeoutError(f"no message came within {timeout} s")
            self.env.timeout(timeout).callbacks.append(lambda _: box.withdraw(handle, tag, expired))
        return handle

    def silence(self, rank: int) -> None:
        """A worker has crashed: its mailbox is gone, and what it sends or is sent stalls."""
        self._silent.add(rank)
        self._boxes.pop(rank, None)
        for letter in self._moving[rank]:
            self._stall(letter)

    def drop(self, rank: int) -> None:
        """A worker is no member any more: whoever waits for it is told."""
        self._silent.discard(rank)
        for letter in list(self._moving[rank]):
            self._stall(letter)
            self._strike(letter)
            letter.handle.settle(error=PeerLost(rank))
        self.leave(rank)

    def leave(self, rank: int) -> None:
        """A worker will send no more. What it has sent still arrives."""
        for listener in sorted(self._listeners.pop(rank, ())):
            if any(letter.to == listener for letter in self._moving[rank]):
                self._listeners[rank].add(listener)
            elif listener in self._boxes:
                self._boxes[listener].fail(rank, PeerLost(rank))

    def after_delivery(self, rank: int) -> None:
        """Tell those who wait for a worker that has left, once its last message is in."""
        for letter in self._moving[rank]:
            if letter.source == rank:
                letter.handle.callbacks.append(lambda: self.leave(rank))

    def clear(self) -> None:
        for letters in self._moving.values():
            for letter in letters:
                self._stall(letter)
        for collection in (self._boxes, self._silent, self._moving, self._listeners):
            collection.clear()

    def _stall(self, letter: _Letter) -> None:
        if letter.transfer is not None:
            letter.transfer.cancel()
            letter.transfer = None

    def _strike(self, letter: _Letter) -> None:
        self._moving[letter.source].pop(letter, None)
        self._moving[letter.to].pop(letter, None)

    def _deliver(self, letter: _Letter) -> None:
        if letter not in self._moving[letter.source] or letter.to in self._silent:
            return
        self._strike(letter)
        message = letter.message
        if letter.transfer is not None:
            self.job.ledger.span(letter.source, "transfer", letter.sent, self.env.now, "send")
        letter.transfer = None  # a cycle would keep the tensors
        self.job.accounts.receive(letter.to, message.sender, message.receipt)
        self._boxes[letter.to].deliver(letter.source, message, letter.sent)
        letter.handle.started = letter.sent
        letter.handle.settle()
