"""Spares large tensors their copies and their fresh pages, each of which is a page fault."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from netsim.training.torch_internals import is_lazy_clone, is_sole_holder, lazy_clone

LARGE_BYTES = 2**20
BLOCK = 2**17  # elements; in 64 bits they stay in the cache


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy. A large one on the CPU takes memory only once it or the original changes."""
    large = tensor.nbytes >= LARGE_BYTES and tensor.is_cpu and tensor.is_contiguous()
    if large and tensor.untyped_storage().resizable():  # it is not once NumPy has its address
        with suppress(RuntimeError):  # the memory is not torch's own
            return lazy_clone(tensor.detach())
    return tensor.detach().clone()


def in_own_memory(tensor: torch.Tensor) -> torch.Tensor:
    """The result of `copy_on_write` as a plain tensor, for code that writes to its address."""
    return tensor.clone() if is_lazy_clone(tensor) else tensor


class Recycler:
    """Makes large tensors in the memory of earlier ones that nobody holds any more."""

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []

    def empty_like(self, like: torch.Tensor) -> torch.Tensor:
        if like.nbytes < LARGE_BYTES or not like.is_cpu:
            return torch.empty_like(like)
        free = [each for each in self._storages if is_sole_holder(each)]
        fitting = next((each for each in free if each.nbytes() == like.nbytes), None)
        if fitting is None:
            tensor = torch.empty_like(like)
        else:
            tensor = like.new_empty(0).set_(fitting).view(like.shape).detach()
        held = [each for each in self._storages if each not in free]
        self._storages = [*held, tensor.untyped_storage()]
        return tensor


def blocks(flat: torch.Tensor) -> Iterator[slice]:
    """Its parts, so that arithmetic on them needs no large temporary. A GPU takes it whole."""
    size = BLOCK if flat.is_cpu else max(1, len(flat))
    return (slice(start, start + size) for start in range(0, len(flat), size))


def keep_freed_memory() -> None:
    """Spare each step the page faults of taking its memory from the system afresh.

    glibc keeps free memory up to twice the largest block that it has seen freed, for blocks of up
    to 32 MiB (mallopt(3), M_MMAP_THRESHOLD). So free one. Its pages are never touched.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
