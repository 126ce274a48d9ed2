"""The Python that reproduces a plan, and that measures its loss."""

import re
import textwrap

from netsim.planning.absences import DAY
from netsim.planning.candidates import Candidate
from netsim.planning.effort import affordable_steps, seconds_with_shortcuts
from netsim.planning.question import unnamed
from netsim.planning.rehearsal import crashes_until
from netsim.planning.source import NotWritable, cluster_source
from netsim.rundata.source import algorithm_source

SMALL_STEPS, SMALL_ROUNDS = 600, 6
PATIENCE, GLANCE = 600, 30  # about the seconds that a script may take in full, and for a part


def reproduction(candidate: Candidate) -> str:
    """It ends with `run` and `days`."""
    scheme, churn = candidate.scheme, candidate.question.churn
    model, layout, steps = scheme.model, scheme.layout, _steps(candidate)
    lines = _imports(scheme.call)
    if model.call is None:
        comment = "# `task` is your own, as shapes: for an ns.Task, its .workload"
        lines = ["import dataclasses", *lines, comment]
    lines += [
        f"task = {model.source(layout.task_recipe)}",
        _cluster(candidate),
        f"algorithm = {scheme.call}",
    ]
    arguments = f"steps={steps}"
    if not layout.even:
        shares = textwrap.fill(str(list(layout.passes)), 90, subsequent_indent="    ")
        lines.append(f"shares = {shares}  # each GPU's batches in a step")
        arguments += ", accumulate=shares"
    if churn:
        times = f'up="{churn.stay!r} s", down="{churn.away!r} s"'
        until = f'until="{crashes_until(candidate, steps)} h"'
        lines.append(f"faults = ns.faults.churn({len(scheme.grouping.nodes)}, {times}, {until})")
        arguments += ", faults=faults"
    days = f"run.seconds / {DAY}"
    if steps < candidate.steps:
        lines.append(
            f"# All {candidate.steps:,} steps would take long to simulate; these stand for them."
        )
        days += f" * {candidate.steps} / {steps}"
    if candidate.hours < 24:
        days += f" * 24 / {candidate.hours:.5g}  # it trains for so many hours a day"
    lines += [f"run = ns.simulate(algorithm, task, cluster, {arguments})", "print(run)"]
    return "\n".join([*lines, f"days = {days}", 'print(f"{days:,.2f} days")'])


def measurement(candidate: Candidate) -> str:
    """Real training of a small model, against data parallelism on the same tokens."""
    scheme = candidate.scheme
    assert scheme.sync is not None
    call = algorithm_source(scheme.sync)
    steps = max(SMALL_STEPS, SMALL_ROUNDS * scheme.every)
    replicas = len(scheme.grouping.replicas)
    return "\n".join(
        [
            *_imports(f"ddp() {call}"),
            "task = ns.tasks.char_gpt()  # or a small model that is like yours",
            f'cluster = ns.Cluster({replicas} * [ns.Node("T4", "home-fibre")])',
            f"runs = [ns.simulate(each, task, cluster, steps={steps}) for each in (ddp(), {call})]",
            "print(ns.table(runs, formatted=True).to_string())",
        ]
    )


def _steps(candidate: Candidate) -> int:
    scheme, churn = candidate.scheme, candidate.question.churn
    if churn and candidate.simulated:
        return candidate.simulated
    skips = not churn and seconds_with_shortcuts(scheme) <= PATIENCE
    if skips or affordable_steps(scheme, PATIENCE) >= candidate.steps:
        return candidate.steps
    return max(scheme.every, affordable_steps(scheme, PATIENCE if churn else GLANCE))


def _imports(call: str) -> list[str]:
    names = ", ".join(sorted(set(re.findall(r"(\w+)\(", call))))
    return ["import netsim as ns", f"from netsim.algorithms import {names}", ""]


def _cluster(candidate: Candidate) -> str:
    question, scheme = candidate.question, candidate.scheme
    nodes = scheme.grouping.nodes
    names = [question.group.machines[node].name for node in nodes]
    whole = nodes == tuple(range(len(nodes))) and len(set(question.cluster.nodes)) == 1
    plain = whole and names == [each.name for each in unnamed(scheme.cluster).machines]
    try:
        return f"cluster = {cluster_source(scheme.simulated_cluster, None if plain else names)}"
    except NotWritable as why:
        return f"# `cluster` is your own, with its nodes {list(nodes)} in this order: {why}"
