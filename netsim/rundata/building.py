"""Builds a run's data from what the runtime booked, whichever back end ran it."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from netsim.rundata import provenance
from netsim.rundata.data import Origin, RunData
from netsim.runtime.job import Job
from netsim.runtime.outcome import Outcome
from netsim.training.learner import TorchLearner
from netsim.training.memory import Footprint
from netsim.training.weights import Weights

MOST_ROWS = 500_000  # of a timeline, beyond which it leaves out GPUs that were not simulated


def build(outcome: Outcome, notes: Sequence[str] = ()) -> RunData:
    """`notes` come before the run's own."""
    job, ending, traffic = outcome.job, outcome.ending, outcome.ending.traffic
    setup, learner, curves = job.setup, job.learner, job.curves
    basis, state, replicas = "timed", None, None
    if isinstance(learner, TorchLearner) and outcome.weights is not None:
        basis = "measured" if ending.measured else "trained"
        state = learner.state_dict(outcome.weights)
        if all(piece.index is None for piece in outcome.replicas.values()):
            held = {
                rank: Weights(piece.params, piece.buffers)
                for rank, piece in outcome.replicas.items()
                if piece.params is not None
            }
            replicas = learner.state_dicts(state, held)
    means = [(step, total / count) for step, (total, count) in sorted(curves.train_losses.items())]
    nodes = {"node": range(len(traffic.sent)), "sent": traffic.sent, "received": traffic.received}
    no_links = frame([], name=str, kind=str, capacity=float, bytes=float, busy=float)
    timeline = _timeline(outcome)  # which may add a note
    return RunData(
        name=repr(setup.algorithm),
        basis=basis,
        status=ending.status,
        reason=ending.reason,
        notes=tuple(dict.fromkeys([*notes, *job.notes])),
        settings=provenance.settings(setup),
        seconds=float(ending.seconds),
        bytes_sent=float(traffic.total),
        losses=frame(outcome.points, step=int, seconds=float, tokens=int, bytes=float, loss=float),
        train_losses=frame(means, step=int, loss=float),
        drift=frame([(step, float(drift)) for step, drift in curves.drift], step=int, drift=float),
        workers=_workers(outcome),
        nodes=pd.DataFrame(nodes),
        links=pd.DataFrame(traffic.links) if traffic.links else no_links,
        timeline=timeline,
        faults=frame(ending.faults, kind=str, node=int, at=float, back=float),
        records=_records(job.records),
        cluster=setup.cluster,
        workload=setup.workload,
        state_dict=state,
        _origin=Origin(job.dependence, setup.algorithm, setup.task, replicas, setup.faults),
    )


def frame(rows: Iterable[Sequence[Any]], **types: type) -> pd.DataFrame:
    """A table with these columns and types, also when it has no rows."""
    columns = list(zip(*rows, strict=True)) or [()] * len(types)
    return pd.DataFrame(
        {
            name: pd.Series(list(values), dtype=None if kind is str else kind)
            for (name, kind), values in zip(types.items(), columns, strict=False)
        }
    )


def _workers(outcome: Outcome) -> pd.DataFrame:
    job, footprints = outcome.job, outcome.ending.footprints
    compute, communication = np.array(job.ledger.compute), np.array(job.ledger.communication)
    columns = {
        "worker": np.arange(job.size),
        "node": np.array(job.setup.cluster.node_of),
        "steps": np.array(job.accounts.taken),
        "compute": compute,
        "communication": communication,
        "waiting": np.maximum(outcome.ending.seconds - compute - communication, 0.0),
        "lost_steps": np.array([each.steps for each in job.accounts.lost]),
        "lost_seconds": np.array([each.seconds for each in job.accounts.lost]).round(12),
        "memory": np.array([each.total for each in footprints], dtype=float),
    }
    for part in fields(Footprint):
        sizes = [getattr(each, part.name) for each in footprints]
        columns[f"memory_{part.name}"] = np.array(sizes, dtype=float)
    return pd.DataFrame(columns)


def _timeline(outcome: Outcome) -> pd.DataFrame:
    job, end = outcome.job, outcome.ending.seconds
    ranks: dict[int, list[int]] = {}
    for rank, node in enumerate(job.setup.cluster.node_of):
        ranks.setdefault(node, []).append(rank)
    downtime = [
        (rank, "down", at, back if back < end else end, kind, 0)
        for kind, node, at, back in outcome.ending.faults
        for rank in ranks[node]
        if kind != "cheat"
    ]
    downtime = [span for span in downtime if job.twins.count[span[0]]]
    spans = job.ledger.spans + downtime
    timeline = frame(spans, worker=int, kind=str, start=float, end=float, label=str)
    return _with_twins(timeline, job) if job.twins.any else timeline


def _with_twins(timeline: pd.DataFrame, job: Job) -> pd.DataFrame:
    """A row for each twin of a row's worker, or for as many of the first ranks as there is room."""
    leader, workers = np.array(job.twins.leader), timeline["worker"].to_numpy()
    rows = np.bincount(workers, minlength=job.size)[leader].cumsum()
    shown = np.flatnonzero((rows <= MOST_ROWS) | (leader == np.arange(job.size)))
    if len(shown) < job.size:
        job.note(f"The timeline leaves out {job.size - len(shown):,} GPUs that do as others do.")
    twins = pd.DataFrame({"worker": leader[shown], "twin": shown})
    timeline = timeline.merge(twins, on="worker", how="left")
    return timeline.assign(worker=timeline.pop("twin"))


def _records(records: list[dict[str, Any]]) -> pd.DataFrame:
    """By worker, so that the rows' order does not depend on the clock."""
    if not records:
        return frame([], worker=int, step=int, seconds=float)
    return pd.DataFrame(sorted(records, key=lambda row: row["worker"]))
