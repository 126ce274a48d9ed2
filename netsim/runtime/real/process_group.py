"""One group's collectives on gloo, and its reductions on NCCL where there are GPUs.

Reductions and barriers are the library's own. The others take payloads whose sizes the receivers
can't know, so they follow gloo's schedules by sends and receives.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from netsim.runtime.collectives import Call
from netsim.runtime.payload import size_of
from netsim.runtime.real.nccl import NcclGroup
from netsim.runtime.real.wire import (
    Disconnected,
    Incoming,
    Outgoing,
    Rendezvous,
    SerialThread,
    decode,
    encode,
)

Sent = dict[int, float]  # the payload bytes that this worker sent, by receiver


class ProcessGroup:
    """`members` are in the order of their ring, as the algorithm numbers them. `gpus` are theirs.

    The collectives queue, as in simulation and on an NCCL stream, in a thread that calls back.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        members: tuple[int, ...],
        gpus: tuple[int, ...],
        device: torch.device,
        failed: Callable[[Exception], Any],
    ) -> None:
        self._rendezvous = rendezvous
        self._members = members
        self._gpus = gpus
        self._device = device
        self._failed = failed
        self._me = gpus.index(rendezvous.rank)
        self._size = len(members)
        self._gloo: Any = None
        self._nccl: NcclGroup | None = None
        self._calls = 0
        self._thread = SerialThread(self._broke)

    def connect(self) -> None:
        """Connect now. Otherwise the first collective does, in the background."""
        name = f"{self._members} on {self._gpus}"
        self._gloo = self._rendezvous.gloo(name, self._gpus)
        if self._rendezvous.nccl:
            store = self._rendezvous.prefixed(f"nccl {name}")
            self._nccl = NcclGroup(store, self._me, self._size, self._device)

    def start(self, call: Call, done: Callable[[Any, Sent], Any]) -> None:
        def perform(tag: int) -> None:
            if self._gloo is None:
                self.connect()
            done(*getattr(self, f"_{call.kind}")(call, tag))

        self._calls += 1
        self._thread.submit(partial(perform, 2 * self._size * self._calls))

    def meet(self) -> None:
        """A barrier that blocks."""
        self._gloo.barrier().wait()

    def close(self) -> None:
        self._thread.close()

    def _barrier(self, call: Call, tag: int) -> tuple[Any, Sent]:
        self.meet()
        return None, {}

    def _all_reduce(self, call: Call, tag: int) -> tuple[Any, Sent]:
        total, nccl = self._terms(call), self._nccl_for(call)
        if nccl is None:
            self._gloo.allreduce([total]).wait()
        else:
            nccl.all_reduce(total)
        neighbour = self._member(-1 if nccl is None else 1)  # gloo's ring runs backwards
        return self._result(call, total), {neighbour: 2 * self._one_round(call)}

    def _reduce_scatter(self, call: Call, tag: int) -> tuple[Any, Sent]:
        ranks, nccl = call.group.ranks, self._nccl_for(call)
        if nccl is None:  # as torch does on gloo: all is summed, and a part is kept
            total, traffic = self._all_reduce(call, tag)
            return total.tensor_split(self._size)[ranks.index(call.rank)].clone(), traffic
        pieces = dict(zip(ranks, self._terms(call).tensor_split(self._size), strict=True))
        total = nccl.reduce_scatter([pieces[rank] for rank in self._members])
        return self._result(call, total), {self._member(1): self._one_round(call)}

    def _nccl_for(self, call: Call) -> NcclGroup | None:
        return self._nccl if call.payload.device == self._device else None

    def _terms(self, call: Call) -> torch.Tensor:
        terms = call.payload.contiguous()
        return terms.div_(self._size) if _divides_first(call) else terms

    def _result(self, call: Call, total: torch.Tensor) -> torch.Tensor:
        if call.op != "mean" or _divides_first(call):
            return total
        return total.div_(self._size) if total.is_floating_point() else total / self._size

    def _one_round(self, call: Call) -> float:
        """The bytes that each member sends while every piece goes round the ring once."""
        return call.size * (self._size - 1) / self._size

    def _all_gather(self, call: Call, tag: int) -> tuple[Any, Sent]:
        """Each payload goes round the ring in two halves."""
        halves = np.array_split(encode(call.payload), 2)
        after, before = (self._me + 1) % self._size, (self._me - 1) % self._size
        moving: deque[tuple[Outgoing, Incoming]] = deque()
        for i in range(2 * self._size):
            if i >= 2:
                outgoing, incoming = moving.popleft()
                halves.append(incoming.wait())
                outgoing.wait()
            if i < 2 * (self._size - 1):
                incoming = Incoming(self._gloo, before, tag + i)  # its "ready" must go first
                moving.append((Outgoing(self._gloo, after, tag + i, halves[i]), incoming))
        payloads = {call.rank: call.payload}
        for back in range(1, self._size):
            data = np.concatenate(halves[2 * back : 2 * back + 2])
            payloads[self._member(-back)] = decode(data, self._device)
        forwarded = size_of(payloads) - size_of(payloads[self._member(1)])
        return dict(sorted(payloads.items())), {self._member(1): forwarded}

    def _all_to_all(self, call: Call, tag: int) -> tuple[Any, Sent]:
        others = {rank: i for i, rank in enumerate(self._members) if i != self._me}
        sent = dict.fromkeys(self._members, call.payload) if call.shared else call.payload
        parcels = {to: [sent[to]] if to in sent else [] for to in self._members}
        incoming = {rank: Incoming(self._gloo, i, tag) for rank, i in others.items()}
        outgoing = [Outgoing(self._gloo, i, tag, encode(parcels[to])) for to, i in others.items()]
        received = {rank: decode(each.wait(), self._device) for rank, each in incoming.items()}
        received[call.rank] = parcels[call.rank]
        for each in outgoing:
            each.wait()
        value = {rank: received[rank][0] for rank in sorted(received) if received[rank]}
        return value, {to: size_of(parcels[to]) for to in others}

    def _broadcast(self, call: Call, tag: int) -> tuple[Any, Sent]:
        """A binomial tree: in each step, all who have the payload pass it on."""
        place = (self._me - self._members.index(call.root)) % self._size
        if place:
            parent = (self._me - 2 ** (place.bit_length() - 1)) % self._size
            data = Incoming(self._gloo, parent, tag).wait()
        else:
            data = encode(call.payload)
        steps = range(place.bit_length(), (self._size - 1).bit_length())
        children = [2**step for step in steps if place + 2**step < self._size]
        outgoing = [Outgoing(self._gloo, (self._me + c) % self._size, tag, data) for c in children]
        value = decode(data, self._device) if place else call.payload
        for each in outgoing:
            each.wait()
        return value, {self._member(child): size_of(value) for child in children}

    def _member(self, ahead: int) -> int:
        return self._members[(self._me + ahead) % self._size]

    def _broke(self, error: Exception) -> None:
        self._failed(Disconnected(f"a collective of ranks {list(self._gpus)} failed: {error}"))


def _divides_first(call: Call) -> bool:
    """A sum in fp16 could overflow where the mean does not."""
    return call.op == "mean" and call.payload.dtype == torch.float16
