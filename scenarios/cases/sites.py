"""A team that ran DiLoCo between sites: its rounds in netsim, and what else it could do."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd
from case import Case, bars

import netsim as ns
from benchmarks.accuracy_plan import DAY, LAW, Team, team_batch, team_cluster
from netsim.algorithms import nest

COMPUTING = "Compute between two syncs, s"
PENALTY = "Loss penalty, %"


class Round(NamedTuple):
    """Seconds of local steps between two syncs, and of a sync."""

    compute: float
    sync: float

    @property
    def utilization(self) -> float:
        return self.compute / (self.compute + self.sync)


def timed(team: Team, cluster: ns.Cluster, outer: Any = None) -> Round:
    """Rounds of one step and of two give the time of a step and that of a sync."""
    outer = outer or team.outer
    one, two = (
        ns.simulate(nest(outer.replace(every=n), team.inner), team.task, cluster, steps=n).seconds
        for n in (1, 2)
    )
    return Round(outer.settings["every"] * (two - one), 2 * one - two)


def with_gpus(cluster: ns.Cluster, **changes: Any) -> ns.Cluster:
    gpu = cluster.devices[0].replace(**changes)
    return cluster.replace(nodes=[node.replace(device=gpu) for node in cluster.nodes])


class Study:
    """One team, at both ends of the rates that it reports."""

    def __init__(self, case: Case, team: Team) -> None:
        self.case, self.team = case, team
        self.clusters = [team_cluster(team, rate) for rate in team.rates]
        self.slow, self.fast = (timed(team, cluster) for cluster in self.clusters)

    def compare(
        self, compute: float, syncs: Mapping[str, float], more: Mapping[str, Any] | None = None
    ) -> None:
        """Shows the published figures, beside netsim's at both ends of what is not known."""
        tuned = timed(self.team, with_gpus(self.clusters[1], software="hand-tuned"))
        rows = {COMPUTING: (float(compute), tuned.compute, self.fast.compute)}
        rows |= {name: (each, self.fast.sync, self.slow.sync) for name, each in syncs.items()}
        columns = ["Published", "netsim, lowest", "netsim, highest"]
        table = pd.DataFrame(rows | dict(more or {}), index=columns, dtype=object).T
        self.case.show("From the catalog and the reported rates:", table.rename_axis("Figure"))

    def as_it_ran(self, published: Round) -> ns.Cluster:
        """With the step time and the one rate that give the published round."""
        slow, fast = (1 / cluster.nodes[0].link.up for cluster in self.clusters)
        share = (published.sync - self.fast.sync) / (self.slow.sync - self.fast.sync)
        rate = 1 / (fast + share * (slow - fast))
        batches = self.team.outer.settings["every"] * self.team.task.accumulate
        cluster = team_cluster(self.team, f"{rate} bit/s")
        guess = published.compute / batches
        found = timed(self.team, with_gpus(cluster, step_time=f"{guess} s"))
        return with_gpus(cluster, step_time=f"{guess * published.compute / found.compute} s")

    def gains(self, published: Round, others: Mapping[str, Any]) -> None:
        """Shows each scheme's days, for the tokens and to data parallelism's loss, and finishes."""
        team, cluster = self.team, self.as_it_ran(published)
        rows, matches = {}, {}
        for name, outer in ({"As it ran": team.outer} | dict(others)).items():
            each = timed(team, cluster, outer)
            rounds = team.tokens / team_batch(team) / outer.settings["every"]
            days = rounds * sum(each) / DAY
            penalty = LAW.penalty(
                outer, parameters=team.task.parameters, replicas=team.nodes, tokens=team.tokens
            )
            matches[name] = tuple(
                days * (1 + max(0, extra) / team.tokens) for extra in penalty.extra_tokens
            )
            rows[name] = {
                "Sync, s": each.sync,
                "Utilization, %": 100 * each.utilization,
                "Days for the tokens": days,
                PENALTY: _points(penalty),
                "Days to equal loss": matches[name][0],
                "At least": matches[name][1],
                "At most": "never" if math.isinf(matches[name][2]) else matches[name][2],
            }
        rate = cluster.nodes[0].link.up / 1e6
        self.case.show(
            f"Projected, with the published compute, and links of {rate:.0f} Mbit/s, "
            f"which give the published sync of {published.sync} s:",
            pd.DataFrame(rows).T.rename_axis("Scheme"),
        )
        unit = "Days to data parallelism's loss; a line is the law's range"
        self.case.finish(bars(matches, f"{team.name}, projected", unit))


def side(figures: Any, row: str) -> str:
    """Where a published figure lies against netsim's range."""
    published = figures[row, "Published"]
    if published > figures[row, "netsim, highest"]:
        return "above"
    return "below" if published < figures[row, "netsim, lowest"] else "inside"


def overlapping(gains: Any) -> bool:
    """Whether every scheme's range of days to equal loss meets every other's."""
    return min(gains.all("At most")) >= max(gains.all("At least"))


def _points(penalty: Any) -> str:
    return f"{100 * penalty.value:+.1f} ({100 * penalty.low:+.1f} to {100 * penalty.high:+.1f})"
