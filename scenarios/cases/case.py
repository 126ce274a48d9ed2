"""What the case studies share. Importing it puts the scenarios and benchmarks on the path."""

import sys
from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "scenarios")]

from common import Scenario, ranged  # noqa: E402
from verdicts import Verdict, below  # noqa: E402

__all__ = ["Case", "Verdict", "bars", "below", "ranged"]


class Case(Scenario):
    """A scenario whose numbers are a section of the page of case studies."""

    def _published(self) -> str:
        page = (self.flags.check.parent / "case-studies.md").read_text(encoding="utf-8")
        section = page.partition(f"<!-- begin {self.stem.name} numbers -->")[2]
        return section.partition("<!-- end ")[0]


def bars(figures: Mapping[str, tuple[float, float, float]], title: str, unit: str) -> Figure:
    """A bar for each value, with a line from its low to its high. The first is the team's own."""
    figure, ax = plt.subplots(figsize=(8, 1.2 + 0.45 * len(figures)), layout="constrained")
    values, lows, highs = zip(*figures.values(), strict=True)
    edge = 1.05 * min(max(highs), 3 * max(values))
    ax.barh(list(figures), values, color=["#999999"] + (len(values) - 1) * ["#56B4E9"])
    ax.hlines(list(figures), lows, [min(high, edge) for high in highs], color="#222222")
    ax.set(xlabel=unit, xlim=(0, edge))
    figure.suptitle(title)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    return figure
