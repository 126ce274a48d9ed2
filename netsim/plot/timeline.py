"""What each worker did, and when."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from netsim import checks, units
from netsim.plot import style
from netsim.plot.breakdown import FILLS
from netsim.rundata.data import RunData
from netsim.rundata.labels import Runs, labelled

_FILLS: dict[str, dict[str, Any]] = {
    "waiting": FILLS["waiting"],
    "communication": FILLS["communication"],
    "compute": FILLS["compute"],
    "backward": {"facecolor": style.SKY},
    "transfer": {"facecolor": style.INK},
    "down": {"facecolor": "white", "edgecolor": style.VERMILION, "hatch": "/////"},
}
_NAMES = {"backward": "backward pass", "transfer": "bytes in flight"}
_MOST_ROWS_APART, _MOST_NUMBERS, _MOST_OUTLINES = 48, 1500, 150


def timeline(
    runs: Runs,
    *,
    start: float | str | None = None,
    end: float | str | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One row for each worker: its compute, communication, waiting and downtime.

    A thin line under a row shows bytes in flight, also where compute hides them. Micro-batches
    carry their numbers.

    Args:
        runs: A Run, or a list or dict of them. Each gets a panel with its own clock.
        start: In seconds, or such as "2 min".
        end: Likewise. By default the window holds a few rounds, or the first fault.
        title: In place of one run's label, or in front of each of several.
        ax: Where to draw. It is divided among several runs, and returned as the lowest panel.
    """
    named = labelled(runs)
    first, last = _seconds(start, "start"), _seconds(end, "end")
    if last is not None and last <= (first or 0):
        raise ValueError(f"end={end!r} must come after start={start or 0!r}")
    for label, run in named.items():
        if first and first >= run.seconds:
            took = units.format_time(run.seconds)
            raise ValueError(f"start={start!r} is past the end of {label}, which took {took}")
    tallest = 4.0 if len(named) == 1 else 1.3
    heights = [np.clip(0.3 * len(run.workers), 0.6, tallest) for run in named.values()]
    ax = style.axes(ax, (9, sum(heights) + 1.05 * len(named) + 0.4))
    drawn: set[str] = set()
    for (label, run), panel in zip(named.items(), _panels(ax, heights), strict=True):
        if title is not None:
            label = f"{title}: {label}" if len(named) > 1 else title
        drawn |= _draw(style.axes(panel), label, run, *_window(run, first, last))
    entries: list[tuple[Artist, str]] = [
        (Patch(linewidth=0, **_FILLS[kind]), _NAMES.get(kind, kind))
        for kind in ("compute", "backward", "communication", "waiting", "transfer", "down")
        if kind in drawn
    ]
    style.legend(ax, entries, below=True)
    return ax


def _seconds(value: float | str | None, argument: str) -> float | None:
    if isinstance(value, str):
        return units.parse_time(value, argument)
    return None if value is None else checks.number(value, argument, zero=True)


def _panels(ax: Axes, heights: list[float]) -> list[Axes]:
    if len(heights) == 1:
        return [ax]
    if (place := ax.get_subplotspec()) is None:
        raise ValueError("for several runs, ax must come from plt.subplots; or plot one at a time")
    grid = place.subgridspec(len(heights), 1, height_ratios=heights)
    ax.set_subplotspec(grid[-1])
    return [*(ax.figure.add_subplot(grid[row]) for row in range(len(heights) - 1)), ax]


def _window(run: RunData, start: float | None, end: float | None) -> tuple[float, float]:
    if end is not None:
        return start or 0.0, end
    spans, whole = run.timeline, run.seconds or 1.0
    length = max(_few_rounds(spans) or whole, _outer_round(run))
    down = spans[spans["kind"] == "down"]
    if start is None and len(down):
        if whole < 25 * length:
            return 0.0, whole
        start, length = max(0.0, down["start"].min() - length), 4 * length
    return start or 0.0, min(whole, (start or 0.0) + length)


def _outer_round(run: RunData) -> float:
    """Under `nest`, a little over one round of the outer algorithm, so that its sync shows."""
    every = run.settings["algorithm_settings"].get("every")
    if run.settings["algorithm"] != "nest" or not isinstance(every, int):
        return 0.0
    return 1.2 * run.seconds * every / max(run.steps, 1)


def _few_rounds(spans: pd.DataFrame) -> float | None:
    """How long the first rounds take: fewer of them, the more each one holds."""
    compute = spans[spans["kind"] == "compute"].sort_values("start", kind="stable")
    if compute.empty:
        return None
    slowest = compute.groupby("worker").size().idxmin()
    own = compute[compute["worker"] == slowest]
    starts = np.flatnonzero(own["label"] == own["label"].iloc[0])
    if len(starts) < 2:
        return None
    rounds = 4 if starts[1] <= 8 else 2 if starts[1] <= 24 else 1
    if len(starts) <= rounds:
        return None
    moved = spans["end"][spans["kind"].isin(["transfer", "communication"])]
    # Past the rounds that a long run keeps whole, the next start on record may lie far ahead.
    before = spans[(spans["worker"] == slowest) & (spans["kind"] != "down")]
    length = before["end"][before["start"] < own["start"].iloc[starts[rounds]]].max()
    return float(2.1 * moved.min() if moved.min() > length else length)


def _draw(ax: Axes, label: str, run: RunData, start: float, end: float) -> set[str]:
    """Draw one run, and return the kinds of span that it shows."""
    spans, workers = run.timeline, run.workers
    workers = workers[workers["worker"].isin(spans["worker"].unique()) | (workers["compute"] == 0)]
    count = max(workers["worker"], default=0) + 1
    compute = spans[spans["kind"] == "compute"]
    kept = (compute["end"] - compute["start"]).sum() / (workers["compute"].sum() or np.nan)
    spans = spans[(spans["end"] > start) & (spans["start"] < end)]
    backward = (spans["kind"] == "compute") & spans["label"].astype(str).str.startswith("backward")
    spans = spans.assign(kind=spans["kind"].mask(backward, "backward"))
    idle = pd.DataFrame({"worker": workers["worker"], "start": 0.0, "end": run.seconds})
    apart = count <= _MOST_ROWS_APART
    drawn = set()
    for kind, fill in _FILLS.items():
        rows = idle if kind == "waiting" else spans[spans["kind"] == kind]
        if rows.empty:
            continue
        top, bottom = (-0.4, 0.26) if apart else (-0.5, 0.5)
        if kind == "transfer":
            top, bottom = (0.29, 0.38) if apart else (0.4, 0.5)
        corners = [("start", top), ("end", top), ("end", bottom), ("start", bottom)]
        points = np.stack([np.c_[rows[x], rows["worker"] + y] for x, y in corners], axis=1)
        look: dict[str, Any] = {"linewidth": 0, "antialiased": apart or kind == "transfer"} | fill
        if kind in ("compute", "backward") and apart:
            # Wide spans are parted by a white line. Narrow ones get an outline, or they'd vanish.
            wide = (rows["end"] - rows["start"]).to_numpy() > (end - start) / _MOST_OUTLINES
            sparse = len(rows) < count * _MOST_OUTLINES
            edges = np.where(wide, "white", fill["facecolor"]).tolist()
            look |= {"edgecolor": edges, "linewidth": 0.6 * sparse}
        ax.add_collection(PolyCollection(list(points), label=kind, rasterized=not apart, **look))
        drawn.add(kind)
    ax.set(xlim=(start, end), ylim=(count - 0.5, -0.5), ylabel="Worker")
    ax.yaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, min_n_ticks=1))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    style.time_scale(ax.xaxis, style.clock_name([run]), log=False)
    ax.grid(False)
    if count <= _MOST_ROWS_APART / 2:
        _number(ax, spans, start, end)
    shown, whole = min(end, run.seconds) - start, units.format_time(run.seconds)
    remarks = [f"{units.format_time(shown)} of {whole}"] if shown < run.seconds else []
    remarks.append(f"utilization {100 * run.utilization:.3g}%")
    if len(workers) < len(run.workers):
        remarks.append(f"{len(workers):,} of {len(run.workers):,} workers")
    if kept < 0.999:
        remarks.append("rounds thinned out")
    style.heading(ax, None, style.qualified(label, run, []), [run], *remarks)
    return drawn


def _number(ax: Axes, spans: pd.DataFrame, start: float, end: float) -> None:
    """Write each micro-batch's number on its span, where there is room."""
    spans = spans[spans["kind"].isin(["compute", "backward"])]
    numbers = spans["label"].astype(str).str.extract(r" (\d+)$")[0].fillna("")
    left, right = spans["start"].clip(lower=start), spans["end"].clip(upper=end)
    points = (right - left) / (end - start) * ax.bbox.width * 72 / ax.figure.dpi
    fits = (numbers != "") & (points > 6 * numbers.map(len))
    for row in spans.index[fits][:_MOST_NUMBERS]:
        ink = "white" if spans["kind"][row] == "compute" else style.INK
        x, y = (left[row] + right[row]) / 2, spans["worker"][row] - 0.07
        ax.text(x, y, numbers[row], ha="center", va="center_baseline", size=7, color=ink)
