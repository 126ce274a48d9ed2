"""The default experiment: a small GPT on homes, with every method tuned and held to one target."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
from common import Scenario, spread
from matplotlib.axes import Axes

import netsim as ns
from netsim.plot import style
from netsim.runtime.algorithm import Algorithm

CONTEXT = 32
BATCHES = (8, 16, 32)  # sequences in a step of all the nodes
RATE = {"lr": (2e-3, 3e-2)}
OUTER = {"outer_lr": (0.5, 1.8), "momentum": (0.0, 0.9)}
EVALUATIONS = 12
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Dask workers need not have this file


@dataclass(frozen=True)
class Experiment:
    """Methods on equal tokens.

    Attributes:
        scenario: The script's run.
        tokens: The budget. A method that misses the target gets twice as many.
        trials: For each method.
        margin: The target is this share below the bigrams. With None there is no target.
    """

    scenario: Scenario
    tokens: int
    trials: int
    margin: float | None = None

    @cached_property
    def gpt(self) -> ns.Task:
        """In a shape that suits the scenario's size."""
        width, layers = self.scenario.size((8, 1), (32, 1), (64, 2))
        held_out = self.scenario.size(8, 1024, None)
        return ns.tasks.code_gpt(width, layers, CONTEXT, test_samples=held_out)

    @cached_property
    def bigrams(self) -> float:
        return ns.tasks.bigram_loss(self.gpt)

    def tuned(
        self,
        algorithm: Algorithm,
        nodes: int,
        search: Mapping[str, Any] | None = None,
        batches: Sequence[int] = BATCHES,
        task: ns.Task | None = None,
        link: ns.Link | str = "home-cable",
    ) -> pd.DataFrame:
        """The reported seeds, at the best learning rate, batch and settings in `search`."""
        model = task or self.gpt
        sizes = sorted({max(1, batch // nodes) for batch in batches})
        search = {**RATE, "batch_size": sizes, **(search or {})}
        what = {
            "algorithm": algorithm,
            "task": lambda lr, batch_size: model.replace(lr=lr, batch_size=batch_size),
            "cluster": ns.Cluster(nodes * [ns.Node("RTX 4090", link)]),
        }
        steps = self.tokens // (nodes * CONTEXT)  # at a batch of 1
        often = {"eval_every": lambda batch_size: max(1, steps // (batch_size * EVALUATIONS))}
        rows = self.scenario.tuned(
            **what,
            tokens=self.tokens,
            eval_every=steps,
            search=search,
            trials=self.trials,
            reported=often if self.margin else {},
        )
        if not self.margin:
            return rows
        rows["to target"] = rows["run"].map(self._tokens_to_target)
        if rows["to target"].isna().any():
            longer = self.scenario.sweep(
                **what,
                **often,
                **rows[list(search)].to_dict("records")[0],
                tokens=2 * self.tokens,
                stop_at_loss=self._target,
                seed=self.scenario.seeds,
            )
            rows["to target"] = longer["run"].map(self._tokens_to_target)
        return rows

    def show(self, what: str, table: pd.DataFrame, by: list[str], **columns: Any) -> None:
        """A row for each group, and one for the bigrams. The first group is the baseline."""
        table = table.assign(MB=table["bytes_sent"] / 1e6)
        baseline = table["final_loss"].iloc[: len(self.scenario.seeds)].mean()
        table["above"] = 100 * (table["final_loss"] / baseline - 1)
        figures = {
            "loss": ("final_loss", spread),
            "% above the first": ("above", partial(spread, digits=1)),
        }
        title = f"Trained: {what}, on {self.tokens:,} tokens of Python's library."
        if self.margin:
            figures["k tokens to target"] = ("to target", partial(spread, digits=0))
            title += (
                f" The target is {self._target:.3f}, which is {self.margin:.0%} below the bigrams."
                " A method that misses it gets twice the tokens."
            )
        if table["MB"].any():
            figures["MB sent"] = ("MB", "mean")
        figures |= {**columns, "settings": ("settings", "first")}
        summary = table.groupby(by, sort=False).agg(**figures).reset_index()
        summary = summary.astype(dict.fromkeys(by, object))
        last = pd.DataFrame({by[0]: ["bigrams"], "loss": [f"{self.bigrams:.3f}"]})
        self.scenario.show(title, pd.concat([summary, last], ignore_index=True))

    def draw(self, table: pd.DataFrame, by: str, ax: Axes) -> None:
        """The final loss of each method, beside the bigrams."""
        style.axes(ax)
        ax.plot(table["final_loss"], table[by], "o", color=style.BLUE, alpha=0.6)
        ax.axvline(self.bigrams, color=style.MUTED, linestyle="--")
        ax.text(self.bigrams, -0.4, "bigrams ", ha="right", va="top", color=style.MUTED)
        ax.set(xlabel="Held-out loss", ylim=(table[by].nunique() - 0.5, -0.5))
        style.heading(ax, None, "Loss at equal tokens", [], "trained: a dot for each seed")

    @property
    def _target(self) -> float:
        return (1 - (self.margin or 0)) * self.bigrams

    def _tokens_to_target(self, run: ns.Run) -> float:
        """In thousands, between the two evaluations on either side of it."""
        lowest = run.losses["loss"].cummin()
        return np.interp(-self._target, -lowest, run.losses["tokens"], right=np.nan) / 1e3
