"""The largest inputs that netsim takes. Each is well above what people use, so that one past it
is a slip, which is refused at once rather than left to fill the memory.

docs/limits.md has a row for each.
"""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from netsim import checks

_Item = TypeVar("_Item")

NODES = 1_000_000
GPUS = 1_000_000
WIRES = 5_000_000  # of a fabric; a full mesh of 2,048 nodes has 4.2 million
PAIRED = 2_048  # ranks that all talk to each other, where each pair is timed: four million routes
PARALLEL = 1_000_000  # NICs of a node, or TCP streams of a link
MTU = 2**32  # bytes in an IPv6 jumbogram
LAYERS = 10_000
EXPERTS = 200_000  # of all layers together
TENSORS = 1_000_000  # of a real model's parameters
DIMENSION = 100_000_000  # a width, a context, a vocabulary or a batch
PARAMETERS = 10**15
ACCUMULATED = 1_000_000  # batches in one step
HELD_OUT = 100_000  # samples of a stream that has no length
STEPS = 1_000_000_000
PROCESSES = 256  # of a script, on this machine
CELLS = 1_000_000
CHOICES = 1_000  # of one setting that is tuned
NESTING = 100
FILE_BYTES = 256_000_000  # of a file of measurements
TABLE_COLUMNS = 10_000
TABLE_CELLS = 100_000_000
FAULTS = 10_000_000
MACHINES = 100_000  # of a machines file
PLACES = 1_000  # of a machines file; each two have their wires
PLAN_GPUS = 131_072
PLAN_TOKENS = 10**18
PLAN_BATCH = 10**10
CLIENTS = 100_000
INFERENCE_TOKENS = 100_000_000
WORK_UNITS = 10_000_000
PREFETCH = 10_000


def at_most(value: float, limit: float, argument: str) -> None:
    """Refuse a `value` past `limit`, as in `at_most(steps, STEPS, "steps")`."""
    if value > limit:
        raise ValueError(f"{argument} must be at most {limit:,}, netsim's limit, not {value:,}")


def whole(value: object, limit: int, argument: str, least: int = 1) -> int:
    """`value` as a plain whole number from `least` to `limit`."""
    number = checks.whole(value, argument, least)
    at_most(number, limit, argument)
    return number


def listed(items: Iterable[_Item], limit: int, argument: str) -> list[_Item]:
    """`items` as a list. No more are read than it takes to refuse them, since some never end."""
    result = list(islice(items, limit + 1))
    if len(result) > limit:
        raise ValueError(f"{argument} must hold at most {limit:,}, netsim's limit, but holds more")
    return result
