"""What the workers in one process share, in simulation and for real."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from netsim.faults import Cheat
from netsim.generations import SOFTWARE
from netsim.runtime.accounts import Accounts
from netsim.runtime.budget import Budget
from netsim.runtime.collectives import Scope
from netsim.runtime.curves import Curves
from netsim.runtime.ledger import Ledger
from netsim.runtime.served import served_copy
from netsim.runtime.setup import Dependence, Setup
from netsim.runtime.shortcuts.twins import Symmetry, Twins
from netsim.runtime.state import WorkerState
from netsim.runtime.store import LocalStore, Store
from netsim.training.learner import Learner, ShapeLearner, TorchLearner
from netsim.training.memory import Footprint, whole_model
from netsim.training.replica import Replica
from netsim.training.shapes import ShapeTensor
from netsim.training.survey import SURVEYED
from netsim.training.task import surveyed

Value = TypeVar("Value")
Ranks = tuple[int, ...]

_VARIED = (
    "The batches differ in shape. Each step's time and tokens are those of a typical one of the "
    f"first {SURVEYED}."
)


class Division(NamedTuple):
    """How an algorithm has divided the data and the GPUs."""

    streams: int  # of data. GPUs that share each batch have one between them.
    replicas: tuple[Ranks, ...] = ()  # under `nest`
    pieces: int = 1  # the first so many GPUs of a replica hold one copy of the model


class Job:
    """A run's learner, budget and accounts, and what its algorithm has declared or recorded.

    Attributes:
        weights: What a step of each GPU counts for in the budget and the accounts: one, or with
            the setup's `accumulate` its batches.
        states: The latest life of each rank that lives in this process.
        served: The servers' copies of the model, by rank.
        followers: Under `nest`, each GPU that another speaks for, and that other.
        quorum: The share of the replicas that ends a round.
        evaluation: Where workers go at their own pace, the latest that was begun.
        advance: Called with the number of batches that have just been trained on.
        on_round: Called where a worker could be evaluated, with whether it is synced.
        on_nested_step: Called where nest's inner algorithm begins a step.
        stretches: How often a GPU has really gone through a step, or through several at once.
        glances: How often the algorithm has asked for the step, its progress or the time.
        period: The steps after which every phase that it has asked for comes round.
        nested_period: The same for nest's inner algorithm alone.
    """

    def __init__(
        self, setup: Setup, store: Store | None = None, symmetry: Symmetry | None = None
    ) -> None:
        self.symmetry = symmetry
        self.setup = setup
        self.size = setup.cluster.workers
        self.own_pace = setup.algorithm.own_pace
        self.learner: Learner = (
            ShapeLearner(setup.workload)
            if setup.task is None
            else TorchLearner(setup.task, self.size, setup.seed, setup.device, setup.accumulate)
        )
        self.paces = setup.paces()
        self.weights = setup.accumulate or (1,) * self.size
        self.store = store or LocalStore()
        self._counters = self.store if self.own_pace else LocalStore()  # in lockstep, all count
        self.ledger = Ledger(self.size)
        self.accounts = Accounts(self.ledger.compute, self._counters, self.weights)
        self.curves = Curves(self.size)
        self.dependence = Dependence()
        if setup.seconds is not None:
            self.dependence.time = "its budget is a span of time"
        if setup.faults:
            self.dependence.time = "it has faults, which strike at set times"
        self.states: dict[int, WorkerState] = {}
        self.division = Division(self.size)
        self.served: dict[int, Replica] = {}
        self.followers: dict[int, int] = {}
        self.records: list[dict[str, Any]] = []
        self.notes: dict[str, None] = {}  # assumptions that the run's outputs must state
        self.quorum = 1.0
        self.evaluation = 0
        self.communicates = False  # whether any replica has talked to another
        self.begun = False
        self.advance: Callable[[int], None] = lambda steps: None
        self.on_round: Callable[[WorkerState, bool], None] = lambda state, synced: None
        self.on_nested_step: Callable[[WorkerState], None] = lambda state: None
        self.stretches = 0
        self.glances = 0
        self.period = self.nested_period = 1
        self._replicas: dict[int, Ranks] = {}
        self._cheats = [each for each in setup.faults if isinstance(each, Cheat)]
        self._known: dict[Hashable, Any] = {}
        self.everyone = self.scope(tuple(range(self.size)))
        if setup.task is not None:
            self.learner.rates.budget = lambda: self.budget.steps
            if surveyed(setup.task).varies:
                self.note(_VARIED)

    @cached_property
    def budget(self) -> Budget:
        """Made on first use, since a step's tokens depend on how the model is split."""
        return Budget(self.setup, self.division.streams, self._counters)

    @cached_property
    def twins(self) -> Twins:
        """Made on first use, by when the first GPU's algorithm has divided the model."""
        if self.symmetry is None:
            return Twins(self.size)
        first, returns = self.states[0], sum(each.back is not None for each in self.setup.faults)
        width = (first.replica.part and first.replica.part.count) or 1
        donors = len(self.setup.faults) + returns + 1 if returns and first.round else 0
        axes = self.symmetry.axes_of(self.division.replicas, width, donors)
        twins = Twins(self.size, self.symmetry.kinds, axes)
        self.accounts.speak_for(twins.count)
        self.ledger.share(self.size // len(twins.leaders(range(self.size))))
        return twins

    def once(self, key: Hashable, work_out: Callable[[], Value]) -> Value:
        """Something that follows from the run's inputs, so that all workers would find the same."""
        if key not in self._known:
            self._known[key] = work_out()
        return self._known[key]

    def scope(self, gpus: Ranks, internal: bool = False) -> Scope:
        return self.once(("scope", gpus, internal), lambda: Scope(gpus, internal))

    def enter(self, rank: int) -> WorkerState:
        """Begin a life, with the initial weights."""
        life = self.states[rank].life + 1 if rank in self.states else 0
        replica = Replica(rank, self.setup.workload.layout)
        self.states[rank] = WorkerState(rank, life, replica, self.paces[rank])
        return self.states[rank]

    def divide(self, division: Division) -> None:
        self.division, pieces = division, division.pieces
        for ranks in () if self._replicas else division.replicas:
            for position, rank in enumerate(ranks):
                self._replicas[rank] = ranks
                copies = ranks[position::pieces] if position < pieces else ()
                self.accounts.weights[rank] = self.weight(copies)
                if position >= pieces:
                    self.followers[rank] = ranks[position % pieces]

    def weight(self, gpus: Collection[int]) -> int:
        """What one step of all these GPUs counts for."""
        if self.setup.accumulate is None:
            return len(gpus)
        if len(gpus) == self.size:
            return self.once("weight", lambda: sum(self.weights))
        return sum(self.weights[gpu] for gpu in gpus)

    def replica(self, rank: int) -> Ranks:
        """The GPUs that come and go together with this one."""
        return self._replicas.get(rank) or (rank,)

    def gpus_of_worker(self, worker: int) -> Ranks:
        """The replica that the algorithm between the replicas knows by this rank."""
        return self.division.replicas[worker] if self._replicas else (worker,)

    def speakers(self, ranks: Iterable[int]) -> Ranks:
        """Those of these GPUs that run the algorithm between the replicas."""
        return tuple(rank for rank in self.twins.leaders(ranks) if rank not in self.followers)

    def needed(self, replicas: int) -> int:
        """How many of so many replicas make the quorum."""
        return max(1, math.ceil(self.quorum * replicas - 1e-9))

    def cheats(self, rank: int) -> list[Cheat]:
        """Those of this GPU's replica."""
        if not self._cheats:
            return []
        nodes = {self.setup.cluster.node_of[gpu] for gpu in self.replica(rank)}
        return [cheat for cheat in self._cheats if cheat.node in nodes]

    def serve(self, state: WorkerState, names: Iterable[str] | None, buffered: bool) -> Replica:
        if state.rank not in self.served:
            self.served[state.rank] = served_copy(state.replica, names)
            self.accounts.servers.add(state.rank)
            self.store.add(f"serves {state.rank}", 1)
        if buffered:
            self.accounts.buffering.add(state.rank)
        return self.served[state.rank]

    def step_of(self, state: WorkerState) -> int:
        """The run's step number, as this worker sees it."""
        return self.accounts.total // self.size if self.own_pace else state.steps

    def footprint(self, rank: int) -> Footprint:
        state = self.states[rank]
        part = state.replica.part
        eager = part.footprint if part else whole_model(self.setup.workload, state.bucketed)
        copies = SOFTWARE[self.setup.cluster.devices[rank].software].copies
        return eager if copies == 1 else replace(eager, temporary=copies * eager.temporary)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def record(self, state: WorkerState, now: float, values: dict[str, object]) -> None:
        self.glances += "step" in values or "seconds" in values  # a skip would move those on
        row = {name: _plain(value) for name, value in values.items()}
        self.records.append({"worker": state.rank, "step": state.steps, "seconds": now} | row)


def _plain(value: object) -> object:
    if isinstance(value, ShapeTensor):
        return math.nan
    if hasattr(value, "item"):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"record() takes numbers and strings, not a {type(value).__name__}")
