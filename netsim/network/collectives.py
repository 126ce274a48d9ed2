"""The collectives and schedules that there are, and the checks on their arguments."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim import checks

SCHEDULES = ("ring", "tree", "halving-doubling", "hierarchical", "butterfly")
# Each collective, with the schedules that it can be asked to follow.
KINDS: dict[str, tuple[str, ...]] = {
    "all_reduce": SCHEDULES,
    "reduce_scatter": ("ring",),
    "all_gather": ("ring",),
    "broadcast": ("ring", "tree"),
    "all_to_all": (),
    "barrier": (),
}


def checked_schedule(kind: str, schedule: str | None) -> tuple[str, str | None]:
    """The names of a collective and of a schedule that it can follow."""
    if not isinstance(kind, str) or kind not in KINDS:
        kind = checks.choice(kind, KINDS, "collective")
    if schedule is not None and schedule not in KINDS[kind]:
        schedule = checks.choice(schedule, SCHEDULES, "schedule")
        if schedule not in KINDS[kind]:
            choices = "".join(f", or choose {name!r}" for name in KINDS[kind])
            raise ValueError(f"{kind} has no schedule {schedule!r}; leave it out{choices}")
    return kind, schedule


def checked_sizes(kind: str, count: int, nbytes: ArrayLike) -> float | NDArray[np.float64]:
    """One size; for an all-gather or an all-to-all one for each rank; or the latter's matrix."""
    sizes = np.asarray(nbytes, dtype=float)
    if sizes.ndim == 0:
        return checks.number(float(sizes), "nbytes", zero=True)
    dimensions = {"all_gather": [1], "all_to_all": [2, 1]}.get(kind, [])
    shapes = [each * (count,) for each in dimensions]
    if sizes.shape not in shapes:
        also = f", or of shape {' or '.join(map(str, shapes))}" if shapes else ""
        raise ValueError(f"nbytes for {kind} must be one number{also}, not of shape {sizes.shape}")
    if not (np.isfinite(sizes).all() and sizes.min() >= 0):
        raise ValueError("every size in nbytes must be finite and 0 or more")
    return sizes
