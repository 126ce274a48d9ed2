"""Holds an estimate against the simulator, where that is quick."""

import math
from dataclasses import replace

import numpy as np

from netsim.planning.candidates import Candidate
from netsim.planning.effort import Effort, affordable_steps, seconds_with_shortcuts
from netsim.planning.tallies import Tally
from netsim.playing import play_shapes
from netsim.results.energy import seconds_on
from netsim.rundata.data import RunData
from netsim.runtime.monitor import TOO_LONG
from netsim.runtime.setup import checked_setup

FEWEST_DEPARTURES = 50  # in a part of a training, for it to stand for the whole
MOST_CRASHES = 100_000
SPARE = 5  # crashes are drawn for so many times the time that is expected
OVERRUN = 2  # a whole training is given up once it has taken so many times its effort


def rehearsed(candidate: Candidate, effort: float) -> Candidate:
    """With the simulator's figures, if about `effort` seconds of it give them.

    They are those of the whole training, or under churn of as long a part as it can afford.
    """
    scheme, steps, churn = candidate.scheme, candidate.steps, candidate.question.churn
    played = min(steps, affordable_steps(scheme, effort))
    if churn:
        seconds = candidate.total.seconds * played / steps
        departures = len(scheme.grouping.nodes) * seconds / (churn.stay + churn.away)
        if (played < steps and departures < FEWEST_DEPARTURES) or SPARE * departures > MOST_CRASHES:
            return candidate
    if played == steps or churn:
        return _measured(candidate, _play(candidate, played), played)
    if seconds_with_shortcuts(scheme) > effort:
        return candidate
    run = _play(candidate, steps, most_stretches=OVERRUN * effort / Effort.of(scheme).stretch)
    return candidate if run.reason == TOO_LONG else _measured(candidate, run, steps)


def crashes_until(candidate: Candidate, steps: int) -> int:
    """The hours for which crashes are drawn, in a run of so many steps."""
    return math.ceil(SPARE * candidate.total.seconds * steps / candidate.steps / 3600)


def _play(candidate: Candidate, steps: int, most_stretches: float = math.inf) -> RunData:
    scheme, churn = candidate.scheme, candidate.question.churn
    until = 3600 * crashes_until(candidate, steps)
    setup = checked_setup(
        scheme.algorithm,
        scheme.model.workload(scheme.layout.task_recipe),
        scheme.simulated_cluster,
        steps=steps,
        device="cpu",
        faults=churn.crashes(len(scheme.grouping.nodes), until) if churn else (),
        accumulate=None if scheme.layout.even else scheme.layout.passes,
    )
    return play_shapes(setup, most_stretches)


def _measured(candidate: Candidate, run: RunData, steps: int) -> Candidate:
    if run.status != "finished":  # as where a link goes down for good
        return replace(candidate, notes=(f"Its simulation stopped early: {run.reason}.",))
    traffic = run.nodes[["sent", "received"]].to_numpy(float).T
    tally = Tally(run.seconds, run.workers["compute"].to_numpy(float), traffic)
    total, on = tally * (candidate.steps / steps), np.array(seconds_on(run)) / run.seconds
    return replace(candidate, total=total, on=on, simulated=steps, notes=run.notes)
