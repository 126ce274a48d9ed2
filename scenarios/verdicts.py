"""A verdict, and the conditions that the printed tables must meet for it to stand."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Conditions = Iterable[tuple[str, bool]]
_NUMBER = r"([-+]?\d[\d,]*\.?\d*(?:e[-+]?\d+)?|\binf\b)"


class Figure(float):
    """A number in a table, with the range of its seeds or of its projection."""

    low: float
    high: float

    @classmethod
    def read(cls, cell: str) -> "Figure":
        """From "2.1", "2.1 ± 0.1", "2.1 (1.9 to 2.5)" or "never", which is infinite."""
        numbers = [float(each.replace(",", "")) for each in re.findall(_NUMBER, cell)]
        if cell.startswith("never"):
            numbers = [math.inf]
        if not numbers:
            raise ValueError(f"the cell {cell!r} holds no number")
        figure = cls(numbers[0])
        figure.low = figure.high = numbers[0]
        if " ± " in cell:
            figure.low, figure.high = figure - numbers[1], figure + numbers[1]
        elif " to " in cell:
            figure.low, figure.high = numbers[1:3]
        return figure


def below(lower: Figure, higher: Figure) -> bool:
    """Whether the ranges are apart. A difference inside them is no win."""
    return lower.high < higher.low


def beats_bigrams(loss: Figure, bigrams: Figure) -> bool:
    """Whether a language model has learned enough to be evidence."""
    return loss.high < 0.95 * bigrams


class Table:
    """A Markdown table. `table["8B", "sharded", "cable"]` is a row's first cells and a column."""

    def __init__(self, text: str) -> None:
        lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
        self.columns, _, *self.rows = lines

    def __getitem__(self, place: tuple[object, ...]) -> Figure:
        figures = self.all(*place)
        if len(figures) > 1:
            raise KeyError(f"{len(figures)} rows start with {place[:-1]}")
        return figures[0]

    def all(self, *place: object) -> list[Figure]:
        """The column's figures in all the rows that start so."""
        *start, column = map(str, place)
        rows = [row for row in self.rows if row[: len(start)] == start]
        if not rows or column not in self.columns:
            raise KeyError(f"the table has no figure at {place}")
        return [Figure.read(row[self.columns.index(column)]) for row in rows]


@dataclass(frozen=True)
class Verdict:
    """What a script concludes.

    Attributes:
        line: The verdict, in a sentence or two.
        basis: Which of "trained", "timed" and "projected" it rests on.
        conditions: Takes the script's tables in order, and gives each statement with its truth.
    """

    line: str
    basis: str
    conditions: Callable[..., Conditions]

    def checked(self, markdown: str) -> dict[str, bool]:
        """Each statement, and whether the tables in the text bear it out."""
        tables = map(Table, re.findall(r"(?:^\|.*\n?)+", markdown, re.MULTILINE))
        return {statement: bool(holds) for statement, holds in self.conditions(*tables)}
