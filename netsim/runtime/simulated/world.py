"""One simulated run, from start to end."""

import math
from dataclasses import replace
from typing import Protocol

from netsim.runtime.cheating import check_cheats
from netsim.runtime.errors import Deadlock, Halt
from netsim.runtime.evaluation import Arrival
from netsim.runtime.job import Job
from netsim.runtime.monitor import TOO_LONG, Monitor
from netsim.runtime.outcome import Ending, Outcome, Traffic, conclude, last_stand
from netsim.runtime.setup import Setup
from netsim.runtime.shortcuts.cycles import Cycles
from netsim.runtime.shortcuts.twins import Symmetry
from netsim.runtime.simulated.injection import Injector
from netsim.runtime.simulated.machine import Machine
from netsim.runtime.simulated.recovery import Recovery
from netsim.training.fitting import FITS_ONLY_LEAN, check_fits
from netsim.training.learner import TorchLearner
from netsim.training.memory import Footprint


class Observer(Protocol):
    """Looks at a run whenever no coroutine is running. It also decides when Ctrl-C ends the run."""

    def begin(self, machine: Machine, world: object) -> None:
        """Before any algorithm starts."""

    def launched(self) -> None:
        """Once each has come to its first wait."""

    def pause(self) -> None:
        """After each event, and between the local steps of one."""


class World:
    def __init__(
        self,
        setup: Setup,
        monitor: Monitor,
        observer: Observer | None = None,
        skips_cycles: bool = False,
        symmetry: Symmetry | None = None,
    ) -> None:
        self.job = Job(setup, symmetry=symmetry)
        self.job.advance = monitor.advance if observer is None else monitor.show
        self._observer = observer
        self._monitor = monitor
        self._machine = machine = Machine(self.job, monitor.report)
        self._recovery = Recovery(machine)
        self._injector = Injector(machine.env, machine.network, setup.cluster, self._recovery)
        machine.quorum.watch(self._injector)
        calls_back = monitor.callback is not None
        self._cycles = Cycles(machine, self._recovery, calls_back) if skips_cycles else None

    def run(self) -> Outcome:
        """Run to the end, or as far as it goes. After an error, `salvage` gives what there is."""
        try:
            self._start()
            self._play()
        except Halt as halt:
            return self._finish(halt.status, halt.reason)
        except KeyboardInterrupt:
            if not self._machine.evaluations.points:  # there is no run yet to keep
                raise
            ending = self._monitor.halt()
            return self._finish(ending.status, ending.reason)
        return self._finish("finished", "")

    def salvage(self, error: Exception) -> Outcome | None:
        """The run up to an error, if it had trained."""
        if self.job.setup.task is None or not self.job.accounts.total:
            return None
        return self._finish("stopped", str(error), in_torch=True)

    def close(self) -> None:
        """Free the tensors now. Its parts refer to each other, and the collector comes seldom."""
        job, machine = self.job, self._machine
        for rank in self._recovery.backends:
            self._recovery.stop(rank)
        machine.exchange.clear()
        machine.post.clear()
        job.served.clear()
        for state in job.states.values():
            replica = state.replica
            replica.params = replica.grads = replica.loss = replica.optimizer = None
        for part in (machine.env, machine.evaluations, machine, self._recovery, job.learner, job):
            vars(part).clear()

    def _start(self) -> None:
        """Run each algorithm up to its first wait, where it has refused bad input or not."""
        job, setup = self.job, self.job.setup
        if self._observer is not None:
            self._machine.backlog.pause = self._observer.pause
            self._observer.begin(self._machine, self)
        self._recovery.launch()
        if self._machine.failure is not None:
            raise self._machine.failure
        check_cheats(job)
        if self._observer is not None:
            self._observer.launched()
        footprints = {rank: job.footprint(rank) for rank in job.states}
        if setup.check_memory:
            self._check_memory(footprints)
        self._footprints = [footprints[leader] for leader in job.twins.leader]
        if isinstance(job.learner, TorchLearner):
            job.learner.check(job.division.streams)
        for fault in sorted(setup.faults, key=lambda fault: fault.at):
            self._injector.schedule(fault)
        job.begun = True
        self._monitor.begin(job)
        self._machine.evaluations.begin()

    def _check_memory(self, footprints: dict[int, Footprint]) -> None:
        job, setup = self.job, self.job.setup
        sizes = {node.gpus for node in setup.cluster.nodes}
        local_steps = "every" in setup.algorithm.settings and job.states[0].replica.part is None
        nesting = None
        if local_steps and not job.division.replicas and len(sizes) == 1:
            nesting = repr(setup.algorithm), sizes.pop()
        for rank, footprint in footprints.items():
            replica = len(job.replica(rank)) if job.division.replicas else None
            memory = setup.cluster.devices[rank].memory or math.inf
            if footprint.total > memory:
                lean = replace(footprint, temporary=0.0)
                check_fits(lean, setup.workload, setup.cluster.devices, rank, replica, nesting)
                footprints[rank] = replace(footprint, temporary=memory - lean.total)
                job.note(FITS_ONLY_LEAN)

    def _play(self) -> None:
        machine, recovery, monitor = self._machine, self._recovery, self._monitor
        env, cycles = machine.env, self._cycles
        while not recovery.over:
            if env.is_idle():
                self._stuck()
            env.step()
            if machine.failure is not None:
                raise machine.failure
            if cycles is not None and cycles.due:
                cycles.look()
            if machine.job.stretches > monitor.most_stretches:
                raise Halt("stopped", TOO_LONG)
            if self._observer is not None:
                self._observer.pause()
            elif monitor.interruption:
                raise KeyboardInterrupt

    def _stuck(self) -> None:
        states, gone = self.job.states, self._recovery.gone
        waits = [
            f"rank {rank} waits for {subject}"
            for rank, state in states.items()
            for subject in state.routines.awaited()
        ]
        for wait in waits:
            if "the network" in wait or "a send" in wait:
                raise Halt("stopped", f"a link stays down for good: {wait}")
        if gone:
            nodes = sorted({self.job.setup.cluster.node_of[rank] for rank in gone})
            raise Halt("stopped", f"the others can't go on without nodes {nodes}, gone for good")
        lines = waits[:10]
        if len(waits) > 10:
            lines.append(f"{len(waits) - 10} more wait")
        finished = [rank for rank in self.job.speakers(states) if states[rank].finished]
        lines += [f"rank {rank} has finished" for rank in finished[:10]]
        raise Deadlock(f"deadlock at {self._machine.env.elapsed:.6g} s: " + "; ".join(lines))

    def _finish(self, status: str, reason: str, in_torch: bool = False) -> Outcome:
        job, machine, recovery = self.job, self._machine, self._recovery
        self._monitor.stand_down()
        seconds = machine.env.now
        if (in_torch or status in ("interrupted", "diverged")) and recovery.awaited is None:
            seconds, holders = self._cut_short()
        else:
            holders = recovery.standing()
        for rank in recovery.backends:
            recovery.stop(rank, seconds)
        seconds += machine.env.skipped
        held = {each.rank for each in holders}
        servers = [Arrival.of(job, job.states[r], True) for r in job.served if r not in held]
        stalled = status == "stopped" or recovery.awaited is not None
        network = machine.network
        job.notes |= dict.fromkeys(network.notes())
        traffic = Traffic(network.bytes_sent, *network.node_bytes(), network.link_loads())
        ending = Ending(
            status=status,
            reason=reason,
            seconds=seconds,
            traffic=traffic,
            footprints=self._footprints,
            holders=holders,
            fallback=[*servers, *(machine.synced.values() if stalled or not holders else ())],
            faults=self._injector.struck(job.setup.faults, seconds),
        )
        return conclude(job, machine.evaluations, ending)

    def _cut_short(self) -> tuple[float, list[Arrival]]:
        """Torch stopped in the middle of local steps: set the clock back to where it got."""
        job, machine, backends = self.job, self._machine, self._recovery.backends
        holders, reached, done = machine.holders(), [], dict.fromkeys(backends, 0)
        for rank, backend in backends.items():
            for start, end, _, work in backend.running:
                if job.setup.task and work is not None and work.passes:
                    done[rank] += work.done if work.updates else 0
                    if work.done < len(work.shares):
                        reached.append(start + (end - start) * work.done / len(work.shares))
        seconds = machine.env.now
        if reached:
            earliest = max(*job.ledger.booked_until, machine.evaluations.points[-1].seconds)
            seconds = min(seconds, max(earliest, *reached))
        for rank, backend in backends.items():
            by_the_clock = backend.stop(seconds)
            steps = done[rank] if job.setup.task else by_the_clock
            job.accounts.took(rank, steps)
            job.states[rank].steps += steps
        return seconds, [last_stand(job, state) for state in holders]
