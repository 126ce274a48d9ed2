"""Randomness keyed by purpose, so that the order of events never changes a value."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_TURN = threading.RLock()


def keyed_seed(seed: int, *keys: object) -> int:
    """A 63-bit seed that depends on the run's seed and on the keys, in any process."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *keys))).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed the generators that a user's model, dataset or loss draws from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def private_randomness(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, and hand the caller's states back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device is not None and device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=gpus):
            seed_globals(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class GlobalStates:
    """Where the global generators of torch's CPU, Python and NumPy stand."""

    def __init__(self) -> None:
        kind, key, *position = np.random.get_state()
        self._numpy: Any = kind, np.asarray(key).tolist(), *position  # a list is quicker to set
        self._torch = torch.get_rng_state()
        self._python = random.getstate()

    def restore(self) -> None:
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        random.setstate(self._python)


class Draws:
    """Within it the global generators go on from where they stood when it was last left."""

    def __init__(self, seed: int) -> None:
        with private_randomness(seed):
            self._states = GlobalStates()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        other, self._states = self._states, GlobalStates()
        other.restore()


@contextmanager
def isolated(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Private randomness, and autograd on whatever the caller's mode.

    Threads take turns, since they share the global generators.
    """
    with _TURN, torch.inference_mode(False), torch.enable_grad(), private_randomness(seed, device):
        yield
