"""Where one GPU stands in a run."""

from dataclasses import dataclass, field

from netsim.runtime.routines import Routines
from netsim.training.pace import Pace
from netsim.training.replica import Replica


@dataclass(frozen=True, slots=True)
class RoundTag:
    """Equal only to that of the same round. A skip leaves the numbers of rounds as they are."""

    number: int

    def __repr__(self) -> str:
        return "worker.round_tag"


@dataclass(eq=False, slots=True)
class WorkerState:
    """One life of a rank. A node that comes back begins new ones."""

    rank: int
    life: int
    replica: Replica
    pace: Pace
    routines: Routines = field(default_factory=Routines)
    steps: int = 0
    claimed: int = 0  # steps that are booked and not yet done
    handed: list[float] = field(default_factory=list)  # to nest's inner algorithm; the next is last
    unapplied: int = 0  # steps whose gradients no optimizer step has followed
    in_pass: bool = False  # between a forward pass and its first gradients
    share: float = 0.0  # of the budget, at the latest step
    round: int = 0  # the calls of `admit`, counted alike by all the members
    evaluation: int = 0  # the latest that it has reached
    idle_rounds: int = 0
    bucketed: bool = False
    returned: bool = False
    alive: bool = True
    finished: bool = False
    train_began: int | None = None  # `steps` when a `train` of several stretches began

    @property
    def underway(self) -> int:
        """The steps of such a `train` that has not ended. Nothing sent meanwhile carries them."""
        return 0 if self.train_began is None else self.steps - self.train_began
