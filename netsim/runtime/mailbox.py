"""Pairs the messages that reach one worker with its requests for them, each in order."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from netsim.runtime.accounts import Effort
from netsim.runtime.handles import Handle

Item = TypeVar("Item")


@dataclass(eq=False, slots=True)
class Message:
    """From one GPU to another."""

    sender: int  # its rank as the algorithm knows it
    tag: Hashable
    payload: Any
    size: int | None = None  # in bytes; None within a replica's own protocol, which is free
    receipt: Effort | None = None  # of the work that the sender had done


@dataclass(slots=True)
class _Wanted:
    source: int | None
    tag: Hashable

    def __str__(self) -> str:
        sender = "anyone" if self.source is None else f"rank {self.source}"
        return f"a message from {sender}" + ("" if self.tag is None else f" with tag {self.tag!r}")


class _Queue(Generic[Item]):
    """The items of one tag, in the order in which they came, and by the source that each names."""

    __slots__ = ("by_source", "in_order")

    def __init__(self) -> None:
        self.in_order: OrderedDict[Item, int | None] = OrderedDict()
        self.by_source: dict[int | None, list[Item]] = {}


class _Queues(dict[Hashable, _Queue[Item]]):
    """By tag. None is empty."""

    __slots__ = ()

    def add(self, tag: Hashable, source: int | None, item: Item) -> None:
        queue = self.get(tag) or self.setdefault(tag, _Queue())
        queue.in_order[item] = source
        queue.by_source.setdefault(source, []).append(item)

    def remove(self, tag: Hashable, item: Item) -> int | None:
        """Gives its source."""
        queue = self[tag]
        source = queue.in_order.pop(item)
        if not queue.in_order:
            del self[tag]
        elif len(queue.by_source[source]) == 1:
            del queue.by_source[source]
        else:
            queue.by_source[source].remove(item)
        return source


class Mailbox:
    __slots__ = ("_messages", "_requests")

    def __init__(self) -> None:
        self._messages: _Queues[Message] = _Queues()
        self._requests: _Queues[Handle[Any]] = _Queues()

    def request(self, source: int | None, tag: Hashable) -> Handle[Any]:
        """The payload from `source`; with None, the sender and the payload from anyone."""
        handle: Handle[Any] = Handle(_Wanted(source, tag))
        if queue := self._messages.get(tag):
            for message in queue.in_order if source is None else queue.by_source.get(source, ()):
                self._messages.remove(tag, message)
                return handle.settle(_opened(message, source))
        self._requests.add(tag, source, handle)
        return handle

    def deliver(self, origin: int, message: Message, sent: float | None) -> None:
        queue = self._requests.get(message.tag)
        if queue is None or not (origin in queue.by_source or None in queue.by_source):
            self._messages.add(message.tag, origin, message)
            return
        if origin in queue.by_source and None in queue.by_source:
            handle = next(h for h, source in queue.in_order.items() if source in (origin, None))
        else:
            handle = (queue.by_source.get(origin) or queue.by_source[None])[0]
        handle.started = sent
        handle.settle(_opened(message, self._requests.remove(message.tag, handle)))

    def withdraw(self, handle: Handle[Any], tag: Hashable, error: Exception) -> None:
        """Fail a request that is still open, so that it swallows no message."""
        if tag in self._requests and handle in self._requests[tag].in_order:
            self._requests.remove(tag, handle)
            handle.settle(error=error)

    def fail(self, sender: int, error: Exception) -> None:
        """Fail every open request that names this sender."""
        queues = self._requests.items()
        for tag, handle in [(t, h) for t, each in queues for h in each.by_source.get(sender, ())]:
            self.withdraw(handle, tag, error)


def _opened(message: Message, source: int | None) -> Any:
    return (message.sender, message.payload) if source is None else message.payload
