"""One process's part in a real run: connecting, keeping in touch with the others, and parting."""

import sys
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from netsim.runtime.collectives import Call, results
from netsim.runtime.errors import Deadlock, Halt, PeerLost, WorkerError, name_ranks
from netsim.runtime.handles import Handle
from netsim.runtime.job import Job
from netsim.runtime.mailbox import Mailbox, Message
from netsim.runtime.real.loop import Loop
from netsim.runtime.real.messenger import Messenger
from netsim.runtime.real.process_group import ProcessGroup, Sent
from netsim.runtime.real.report import Bulletin, Event, Report
from netsim.runtime.real.roll_call import roll_call
from netsim.runtime.real.store import SharedStore
from netsim.runtime.real.wire import Rendezvous
from netsim.runtime.setup import Setup
from netsim.training.large import in_own_memory

Ring = tuple[int, ...]
SWITCH_INTERVAL = 2e-4  # Python's own 5 ms would hold up the threads that pass messages on
BRIEF = 2e-4  # seconds too few for a span of their own on the timeline
ANSWER_SECONDS = 2.0  # for a peer to say how far it has got


@dataclass(frozen=True)
class PendingCall:
    """A collective that this worker has called."""

    ring: Ring
    number: int
    kind: str

    def __str__(self) -> str:
        return f"{self.kind} number {self.number} of ranks {list(self.ring)}"


class Session:
    """Everything that passes between this worker and the others.

    Besides the algorithm's own messages they tell each other that they have "finished", must
    "halt" or have "failed", and answer a "probe" with the collectives that they have called.
    """

    def __init__(self, setup: Setup, rendezvous: Rendezvous, timeout: float) -> None:
        self.job = Job(setup, SharedStore(rendezvous.store))
        self.rendezvous = rendezvous
        self.timeout = timeout
        self.rank = rendezvous.rank
        self.loop = Loop()
        self.mailbox = Mailbox()
        self.report = Report(rendezvous.rank)
        self.running = True
        self.bytes_sent = 0.0
        self.take_bulletin: Callable[[Bulletin], None] = self.report.bulletins.append
        self.finished: set[int] = set()
        self.left: set[int] = set()  # those of them that will send and take nothing more
        self.results: dict[int, Any] = {}  # what each has sent once the run was over
        self._calls: dict[Ring, int] = {}
        self._theirs: dict[int, dict[Ring, int]] = {}
        self._expected: dict[Handle[Any], tuple[int, Hashable]] = {}  # fail if the sender leaves
        self._open: set[PendingCall] = set()
        self._groups: dict[tuple[Ring, Ring], ProcessGroup] = {}
        self._messenger: Messenger | None = None
        self._one_clock = self._started = False
        self._interval = sys.getswitchinterval()

    @property
    def messenger(self) -> Messenger:
        assert self._messenger is not None
        return self._messenger

    def connect(self, one_clock: bool) -> None:
        """Find the others. With `one_clock`, they are all on this machine."""
        self._roll_call("here")
        sys.setswitchinterval(SWITCH_INTERVAL)
        self._messenger = Messenger(
            self.rendezvous, self.job.setup.device, self._arrived, self.loop.fail
        )
        self._messenger.open()
        self._everyone().connect()
        self._one_clock = one_clock

    def now(self) -> float:
        """The first reading starts the clock, once all have come that far.

        So an algorithm's own set-up, such as cutting a model, takes no time, as in simulation.
        """
        if not self._started:
            self._started = True
            try:
                self._start_clock()
            except Exception as error:
                self.loop.fail(error)  # as it is, before the algorithm can be blamed for it
                raise
        return self.loop.now()

    def fail(self, text: str) -> None:
        """Tell the others why this worker ends, whether or not their clocks have started."""
        self.rendezvous.store.set("failed", text)
        self.messenger.tell_all(("failed", text))

    def part(self) -> bool:
        """Close the connections once the others do, and say if no collective was left hanging."""
        self.messenger.close()
        if self._open:
            return False
        for group in self._groups.values():
            group.close()
        return True

    def restore(self) -> None:
        """Undo what `connect` did to the interpreter."""
        sys.setswitchinterval(self._interval)

    def collective(self, call: Call) -> Handle[Any]:
        now = self.now()
        if len(call.group.ranks) == 1:
            return Handle().settle(results({call.rank: call})[call.rank])
        if call.op:
            call.payload = in_own_memory(call.payload)
        if call.schedule not in (None, "ring"):
            self.job.note(
                f"All-reduce ran on the library's own schedule, not as a {call.schedule}."
            )
        gpus = call.group.scope.gpus
        ranks = self._in_ring_order(call.order or call.group.ranks, gpus)
        ring = tuple(gpus[rank] for rank in ranks)
        number = self._calls[ring] = self._calls.get(ring, 0) + 1
        pending = PendingCall(ring, number, call.kind)
        handle: Handle[Any] = Handle(pending)
        self.report.called[ring, number] = now
        self._open.add(pending)
        self._check_company()

        def settle(value: Any, traffic: Sent, ended: float) -> None:
            self._open.remove(pending)
            self._count({gpus[rank]: size for rank, size in traffic.items()}, ended)
            self.note("transfer", 0.0, ended, call.kind, (ring, number))
            handle.settle(value)

        def done(value: Any, traffic: Sent) -> None:
            self.loop.soon(partial(settle, value, traffic, self.loop.now()))

        self._group(ranks, gpus).start(call, done)
        return handle

    def send(self, message: Message, to: int) -> Handle[None]:
        handle, now = Handle[None](f"a send to rank {to}"), self.now()
        handle.started = now
        if to == self.rank:
            self.loop.soon(partial(self._deliver, to, message, now))
            self.loop.soon(handle.settle)
        else:
            self._count({to: message.size or 0}, now)
            self.messenger.send(to, ("mail", message, now), lambda: self.loop.soon(handle.settle))
        return handle

    def recv(self, source: int | None, tag: Hashable, timeout: float | None) -> Handle[Any]:
        self.now()
        handle = self.mailbox.request(source, tag)
        if handle.settled:
            return handle
        if timeout is not None:
            expired = TimeoutError(f"no message came within {timeout} s")
            self.loop.after(timeout, partial(self.mailbox.withdraw, handle, tag, expired))
        if source is not None and (timeout is None or self.job.own_pace):
            self._expected[handle] = source, tag
            handle.callbacks.append(partial(self._expected.__delitem__, handle))
            self._check_company()
        return handle

    def all_finished(self) -> bool:
        return len(self.finished) == self.job.size

    def finish(self, leaving: bool) -> None:
        """This worker's algorithm has returned."""
        self.finished.add(self.rank)
        self.messenger.tell_all(("finished", self._calls, leaving))

    def note(
        self, kind: str, start: float, end: float, label: str = "", moving: Hashable = None
    ) -> None:
        events = self.report.events
        if (
            label == "train"
            and events
            and events[-1].label == label
            and start < events[-1].end + BRIEF
        ):
            start = events.pop().start  # local steps make one span
        events.append(Event(self.job.ledger.number(self.rank), kind, start, end, label, moving))

    def latecomers(self) -> str:
        """Who keeps this worker's collectives waiting."""
        if not self._open:
            return ""
        self._theirs = {rank: self._theirs[rank] for rank in self.finished - {self.rank}}
        self.messenger.tell_all(("probe",))
        self.loop.run(lambda: len(self._theirs) == self.rendezvous.size - 1, ANSWER_SECONDS)
        late = sorted({rank for pending in self._open for rank in self._absent(pending)})
        if not late:
            return "; every member has called one, so the calls differ or the link is too slow"
        return f"; {name_ranks(late)} never arrived there"

    def _start_clock(self) -> None:
        store, loop = self.rendezvous.store, self.loop
        self._roll_call("ready")
        self._everyone().meet()
        loop.zero = time.monotonic()
        if self._one_clock:  # over long links, a barrier ends at a different time for each
            store.set(f"met {self.rank}", repr(loop.zero))
            met = [float(store.get(f"met {rank}")) for rank in range(self.rendezvous.size)]
            loop.zero = max(met) + 0.05  # the store is polled every 10 ms
            time.sleep(max(0.0, -loop.now()))

    def _everyone(self) -> ProcessGroup:
        gpus = self.job.everyone.gpus
        return self._group(self._in_ring_order(gpus, gpus), gpus)

    def _roll_call(self, stage: str) -> None:
        roll_call(self.rendezvous.store, self.rank, self.rendezvous.size, stage, self.timeout)

    def _in_ring_order(self, ranks: Ring, gpus: Ring) -> Ring:
        cluster = self.job.setup.cluster
        if (order := cluster.order) is None:
            return ranks
        return tuple(sorted(ranks, key=lambda rank: order.index(cluster.node_of[gpus[rank]])))

    def _group(self, ranks: Ring, gpus: Ring) -> ProcessGroup:
        """For a ring of these ranks, where `gpus` has each rank's GPU."""
        ring = tuple(gpus[rank] for rank in ranks)
        if (ranks, ring) not in self._groups:
            device = self.job.setup.device
            group = ProcessGroup(self.rendezvous, ranks, ring, device, self.loop.fail)
            self._groups[ranks, ring] = group
        return self._groups[ranks, ring]

    def _deliver(self, source: int, message: Message, sent: float) -> None:
        self.job.accounts.receive(self.rank, message.sender, message.receipt)
        self.mailbox.deliver(source, message, None if message.size is None else sent)

    def _count(self, traffic: Sent, when: float) -> None:
        node_of = self.job.setup.cluster.node_of
        for to, size in traffic.items():
            if node_of[to] != node_of[self.rank]:
                self.report.sent.append((when, to, size))
                self.bytes_sent += size

    def _absent(self, pending: PendingCall) -> list[int]:
        others = (rank for rank in pending.ring if rank != self.rank)
        return [r for r in others if self._theirs.get(r, {}).get(pending.ring, 0) < pending.number]

    def _check_company(self) -> None:
        """End any wait for a worker that has left."""
        for handle, (source, tag) in list(self._expected.items()) if self.left else ():
            if source in self.left:
                self.mailbox.withdraw(handle, tag, PeerLost(source))
        for pending in self._open if self.left else ():
            if gone := sorted(self.left.intersection(self._absent(pending))):
                self.loop.fail(
                    Deadlock(
                        f"rank {self.rank} waits in {pending}; {name_ranks(gone)} has finished"
                    )
                )

    def _arrived(self, source: int, message: tuple[Any, ...]) -> None:
        if message[0] == "probe":  # answered from here, since the loop may be stuck in compute
            self.messenger.send(source, ("calls", dict(self._calls)))
        else:
            self.loop.soon(partial(self._read, source, message, self.loop.now()))

    def _read(self, source: int, message: tuple[Any, ...], arrived: float) -> None:
        match message:
            case "mail", mail, sent:
                if mail.size is not None:
                    self.note("transfer", sent, arrived, str(source))
                self._deliver(source, mail, sent)
            case "finished", calls, leaving:
                self.finished.add(source)
                self._theirs[source] = calls
                if leaving:
                    self.left.add(source)
                    self._check_company()
            case "calls", calls:
                self._theirs[source] = calls
            case "result", result:
                self.results[source] = result
            case "bulletin", bulletin:
                self.take_bulletin(bulletin)
            case "halt", status, reason:
                if self.running:
                    raise Halt(status, reason)
            case "failed", text:
                raise WorkerError(text)
