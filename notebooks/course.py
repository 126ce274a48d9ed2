"""What the notebooks share: their size, colours, tables, sliders and display of source code."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets
import pandas as pd
from IPython.display import Markdown, display
from matplotlib.axes import Axes

import netsim as ns

__all__ = ["coloured", "say", "size", "sliders", "source", "summary"]

ns.raise_on_interrupt()  # the stop button ends the whole cell, and no table shows half a run

# From the palettes of Okabe and Ito, and of Tol, which suit colour-blind readers.
COLOURS = {
    "one GPU": "#222222",
    "DDP": "#0072B2",
    "DiLoCo": "#D55E00",
    "local SGD": "#009E73",
    "SparseLoCo": "#CC79A7",
    "parameter server": "#E69F00",
    "FedAvg": "#56B4E9",
    "merge once": "#882255",
    "overlapped": "#332288",
    "pipeline": "#117733",
    "tensor parallelism": "#AA4499",
    "FSDP": "#999933",
    "work units": "#777777",
    "top-k": "#663333",
    "same start": "#44AA99",
    "different starts": "#CC6677",
}
DASHES, MARKERS = ("-", "--", ":", "-."), "os^D"


def size(full: int, *, small: int) -> int:
    """`full`, or `small` where NETSIM_COURSE=small asks only whether the notebooks run."""
    chosen = os.environ.get("NETSIM_COURSE", "full")
    if chosen not in ("full", "small"):
        raise ValueError(f'NETSIM_COURSE must be "full" or "small", not {chosen!r}')
    return full if chosen == "full" else small


def say(text: str) -> None:
    """Shows a paragraph whose numbers were computed."""
    display(Markdown(text))


def summary(runs: Mapping[Any, ns.Run], **options: Any) -> pd.DataFrame:
    """The columns of `ns.table` that the course needs, each with its unit."""
    table = ns.table(runs, formatted=True, **options)
    columns = ["time", "final loss", "utilization", "sent"]
    if all(run.final_loss is None for run in runs.values()):
        columns.remove("final loss")
    if options:
        columns += [column for column in table if column.startswith("to loss")]
    return table[columns].rename(columns={"final loss": "final loss (nats)"})


def coloured(ax: Axes) -> Axes:
    """Gives each line its method's colour. Those labelled "method, variant" differ in the dash."""
    lines = [line for line in ax.lines if not line.get_label().startswith("_")]
    variants: Counter[str] = Counter()
    for line, key in zip(lines, ax.get_legend().legend_handles, strict=True):
        method = line.get_label().partition(",")[0]
        variant = variants[method] % len(DASHES)
        variants[method] += 1
        for each in line, key:
            each.set(color=COLOURS[method], markerfacecolor=COLOURS[method])
            each.set(linestyle=DASHES[variant], marker=MARKERS[variant])
    for bar in ax.collections:  # the likely range of a run's end
        bar.set_color("0.5")
    return ax


def source(algorithm: Callable[..., object]) -> None:
    """Shows the code that netsim runs for an algorithm."""
    display(Markdown(f"```python\n{inspect.getsource(algorithm)}```"))


def sliders(draw: Callable[..., object], **choices: Sequence[object]) -> None:
    """Calls `draw` with one slider for each of its arguments, and again whenever one moves."""
    controls = {
        name: ipywidgets.SelectionSlider(
            options=values,
            continuous_update=False,
            style={"description_width": "7em"},
            layout={"width": "36em"},
        )
        for name, values in choices.items()
    }
    display(ipywidgets.interactive(draw, **controls))
