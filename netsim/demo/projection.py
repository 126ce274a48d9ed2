"""The days that a 1B model takes to one loss: timed on shapes, with the published law's loss."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

import netsim as ns
from netsim.algorithms import ddp
from netsim.planning.figures import Plan
from netsim.plot import style
from netsim.runtime.algorithm import Algorithm

NODES, GPU, TOKENS = 8, "RTX 4090", 20e9
# The shape that `ns.plan` gives "1B".
MODEL: dict[str, Any] = {"layers": 21, "width": 1920, "context": 2048, "vocab": 32768}
MICRO_BATCH = 2
BATCHES = tuple(2**power for power in range(19, 26))  # tokens in a step of all the nodes
ALONE, PLAIN, BEST = "one node", "DDP, uncompressed", "best plan"
_COLOURS = {ALONE: style.MUTED, PLAIN: style.VERMILION, BEST: style.BLUE}


def timed(
    algorithm: Algorithm, link: ns.Link | str, batch: int, rounds: int = 1, nodes: int = NODES
) -> ns.Run:
    """So many rounds of the 1B model, on shapes."""
    accumulate = batch // (nodes * MICRO_BATCH * MODEL["context"])
    task = ns.tasks.transformer(**MODEL, batch_size=MICRO_BATCH, accumulate=accumulate)
    steps = rounds * algorithm.settings.get("every", 1)
    return ns.simulate(algorithm, task, ns.Cluster(nodes * [ns.Node(GPU, link)]), steps=steps)


def days_to_match(run: ns.Run, algorithm: Algorithm, batch: int) -> dict[str, float]:
    """At the run's pace, with the further tokens that the law asks of `algorithm` at this batch."""
    penalty = ns.LossLaw.published().penalty(
        algorithm,
        parameters=run.workload.parameters,
        replicas=len(run.workers),
        tokens=TOKENS,
        batch=batch,
    )
    extra, (quickest, slowest) = penalty.extra_tokens, run.seconds_range
    if extra is None:
        raise ValueError(f"the published law has no figure for {algorithm}")

    def days(seconds: float, further: float) -> float:
        return seconds / 86400 * (TOKENS + max(0, further)) / run.tokens

    return {
        "days": days(run.seconds, extra.value),
        "low": days(quickest, extra.low),
        "high": days(slowest, extra.high),
    }


def projection(links: Mapping[str, str]) -> pd.DataFrame:
    """One node alone, and for each link plain DDP at its best batch and the best of `ns.plan`."""
    rows: list[dict[str, Any]] = []
    for name, link in links.items():
        plans = ns.plan("1B", nodes=NODES, gpu=GPU, link=link, tokens=TOKENS)
        if plans.alone and not rows:
            rows.append({"link": "none", "method": ALONE} | _figures(plans.alone))
        plain = [
            {"algorithm": "ddp()", "batch": batch}
            | days_to_match(timed(ddp(), link, batch), ddp(), batch)
            for batch in BATCHES
        ]
        rows.append({"link": name, "method": PLAIN} | min(plain, key=lambda row: row["days"]))
        rows.append({"link": name, "method": BEST} | _figures(plans.best))
    table = pd.DataFrame(rows)
    return table.assign(speed_up=table["days"][0] / table["days"])


def draw(table: pd.DataFrame, ax: Axes) -> None:
    """A bar for each row of a `projection`."""
    style.axes(ax)
    links = list(dict.fromkeys(table["link"]))
    shifts = {ALONE: 0, PLAIN: -0.2, BEST: 0.2}
    longest = 30 * table["days"].max()
    for method, rows in table.groupby("method", sort=False):
        places = rows["link"].map(links.index) + shifts[method]
        ax.barh(places, rows["days"], 0.38, color=_COLOURS[method], label=method)
        ends = rows["high"].clip(upper=4 * rows["days"])
        ax.hlines(places, rows["low"], rows["high"].clip(upper=longest), style.INK, linewidth=1)
        for place, end, row in zip(places, ends, rows.itertuples(), strict=True):
            text = f"{row.days:,.{1 if row.days < 100 else 0}f} days"
            text += f": {row.algorithm}" if method == BEST else ""
            paper = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            ax.text(1.08 * end, place, text, va="center", size=9, bbox=paper)
    ax.axvline(table["days"][0], color=style.MUTED, linestyle=":", zorder=0)
    ax.set_yticks(range(len(links)), ["One node alone", *links[1:]])
    ax.set(xscale="log", xlim=(1, longest), ylim=(len(links) - 0.5, -0.5))
    ax.set_xlabel("Days to the same loss (log scale)")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.legend(loc="upper right", frameon=False, fontsize=9)
    title = f"A 1B model on {NODES} {GPU}s: time to an equal loss"
    remark = "projected: simulated time, and loss from published scaling laws; a line is the range"
    style.heading(ax, None, title, [], remark)


def _figures(plan: Plan) -> dict[str, object]:
    return {
        "algorithm": plan.algorithm,
        "batch": plan.batch,
        "days": plan.days_to_match,
        "low": plan.match_low,
        "high": plan.match_high,
    }
