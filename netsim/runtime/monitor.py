"""The user's side of a running job: the progress bar, the callback, Ctrl-C and SIGTERM."""

import math
import multiprocessing
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from netsim.runtime.errors import Halt
from netsim.runtime.evaluation import Point
from netsim.runtime.job import Job

Callback = Callable[[dict[str, float]], object]
TOO_LONG = "it would have taken too long to simulate"
_DEFAULTS: Mapping[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@dataclass
class _Process:
    raises: bool = False
    terminated: bool = False


_PROCESS = _Process()


def raise_on_interrupt(enabled: bool = True) -> None:
    """From now on, have Ctrl-C or a notebook's stop button stop the caller of `simulate` too.

    The KeyboardInterrupt then has the run so far as its `run`. By default, that run is returned
    with a warning, and the program goes on. A sweep's has the table so far as its `table`.
    """
    if enabled not in (True, False):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    _PROCESS.raises = bool(enabled)


def interrupts_raise(unasked: bool = False) -> bool:
    """SIGTERM never does, so that the program gets as far as saving."""
    return (_PROCESS.raises or unasked) and not _PROCESS.terminated


class Monitor:
    """A context in which the first Ctrl-C ends the run between two steps, and a second at once.

    SIGTERM does the same, so that the program can save what it has. No further run begins.
    Unless it is `patient`, a step that takes long is not waited for.

    Attributes:
        interruption: "Ctrl-C" or "SIGTERM", once one has come.
        most_stretches: The job's `stretches` after which a simulation is given up as TOO_LONG.
    """

    def __init__(
        self, progress: bool = False, callback: Callback | None = None, patient: bool = False
    ) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one dict, not {callback!r}")
        self.progress = progress
        self.callback = callback
        self.interruption = ""
        self.patient = patient
        self.most_stretches = math.inf
        self._bar: Any = None
        self._caught: list[signal.Signals] = []
        self._timer: threading.Timer | None = None
        self._failures: list[str] = []
        self._reported = self._repeats = 0

    def __enter__(self) -> "Monitor":
        if _PROCESS.terminated:
            raise SystemExit(128 + signal.SIGTERM)
        self._reported = 0
        if threading.current_thread() is threading.main_thread():
            self._caught = [n for n, default in _DEFAULTS.items() if signal.getsignal(n) is default]
        if multiprocessing.parent_process() and signal.SIGTERM in self._caught:
            self._caught.remove(signal.SIGTERM)  # which is how a pool ends its processes
        for number in self._caught:
            signal.signal(number, self._interrupt)
        return self

    def __exit__(self, *_: object) -> None:
        self.stand_down()
        for number in self._caught:
            signal.signal(number, _DEFAULTS[number])
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def stand_down(self) -> None:
        """The run has stopped, and may now collect its results in peace."""
        if self._timer is not None:
            self._timer.cancel()

    def begin(self, job: Job) -> None:
        """Where a run is played again, the callback hears no point twice."""
        self.close()
        self._repeats = self._reported
        if self.progress:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=repr(job.setup.algorithm),
                total=job.budget.steps and job.budget.steps * job.size,
                unit=" batches",
                leave=False,
                mininterval=0.2 if sys.stderr.isatty() else 5,  # a log keeps every update
            )

    def show(self, worker_steps: int) -> None:
        if self._bar is not None:
            self._bar.update(worker_steps)

    def advance(self, worker_steps: int) -> None:
        self.show(worker_steps)
        if self.interruption:
            raise KeyboardInterrupt

    def halt(self) -> Halt:
        """The end of a run that is interrupted."""
        return Halt("interrupted", f"it was stopped by {self.interruption or 'Ctrl-C'}")

    def report(self, point: Point) -> None:
        """Tell the callback. A logger that is down is no reason to lose the training."""
        self._repeats -= 1
        if self.callback is None or self._repeats >= 0:
            return
        self._reported += 1
        try:
            self.callback(point._asdict())
        except Exception as error:
            self._failures.append(f"at step {point.step} with {type(error).__name__}: {error}")
            if len(self._failures) == 1:
                warn(f"callback failed {self._failures[0]}. The training goes on.")

    def notes(self) -> list[str]:
        if not self._failures:
            return []
        return [
            f"The callback failed in {len(self._failures)} of its calls, first {self._failures[0]}."
        ]

    def _interrupt(self, number: int, _: FrameType | None) -> None:
        if self.interruption:
            raise KeyboardInterrupt
        _PROCESS.terminated = number == signal.SIGTERM
        self.interruption = "SIGTERM" if _PROCESS.terminated else "Ctrl-C"
        if hasattr(signal, "pthread_kill") and not self.patient:
            self._timer = threading.Timer(1.0, signal.pthread_kill, (threading.get_ident(), number))
            self._timer.start()


def warn(text: str) -> None:
    """A warning that shows each time, and that no filter can turn into the loss of a run."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", RuntimeWarning)
        warnings.warn(text, RuntimeWarning, stacklevel=4)
