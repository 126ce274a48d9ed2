"""What the scenarios share: their flags, their output, fair tuning, and the verdict's check."""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from verdicts import Verdict

import netsim as ns

Value = TypeVar("Value")
PAGES = Path(__file__).resolve().parents[1] / "docs" / "findings"
TUNING_SEED = 100
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Dask workers need not have this file


class Scenario:
    """One run of a script. It writes NAME.md, NAME.png and NAME.json, and its cells in NAME/."""

    def __init__(
        self, claim: str | None, verdict: Verdict | None = None, tuning_seeds: int = 1
    ) -> None:
        self.flags = _flags(claim, checks=verdict is not None)
        self.flags.out.mkdir(parents=True, exist_ok=True)
        self.stem = self.flags.out / Path(sys.argv[0]).stem
        self.seeds = range(self.flags.seed, self.flags.seed + self.size(1, 3, 5))
        self.tuning_seeds = range(TUNING_SEED, TUNING_SEED + self.size(1, *2 * [tuning_seeds]))
        self._verdict = verdict
        self._tables: list[str] = []
        self._resumed = self.stem.exists()
        if self.flags.check:
            self._conclude(self._published())
            raise SystemExit(0)
        ns.raise_on_interrupt()

    def size(self, quick: Value, default: Value, full: Value) -> Value:
        """The one of the three that the flags ask for."""
        return quick if self.flags.quick else full if self.flags.full else default

    def sweep(self, *what: Any, **axes: Any) -> pd.DataFrame:
        """`ns.sweep`, which resumes. A cell that fails ends the script."""
        return _whole(ns.sweep(*what, **self._running, **axes))

    def tuned(
        self,
        *what: Any,
        search: Mapping[str, Any],
        trials: int,
        minimize: str | None = None,
        reported: Mapping[str, Any] | None = None,
        **axes: Any,
    ) -> pd.DataFrame:
        """Tune each combination of the axes with `ns.tune`, and run its winner on other seeds.

        The table has a row for each reported seed, and a column for each searched setting. Its
        column "settings" has them as text, with "(edge)" after one at an end of its range.
        `reported` replaces some of the axes in those runs.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a best trial lies at the edge")
            tried = ns.tune(
                *what,
                search=search,
                trials=self.size(1, trials, 3 * trials),
                minimize=minimize,
                seed=self.tuning_seeds,
                **self._running,
                **axes,
            )
        tried = _whole(tried)[lambda table: table["seed"] == TUNING_SEED]
        if tried["best"].sum() < (tried["trial"] == 0).sum():
            raise SystemExit(f"a search had no trial with a score; change the ranges {search}")
        tables = []
        for winner in tried[tried["best"]].to_dict("records"):
            settings = {name: winner[name] for name in search if pd.notna(winner[name])}
            own = {**_narrowed(axes, winner), **settings, **(reported or {})}
            table = self.sweep(*what, **own, seed=self.seeds)
            edges = winner["at_edge"].split(", ")
            text = [_setting(name, value, name in edges) for name, value in settings.items()]
            tables.append(table.assign(**settings, settings=", ".join(text)))
        return pd.concat(tables, ignore_index=True)

    def show(self, title: str, table: pd.DataFrame) -> None:
        """Print a table, and keep it as Markdown. A named index is shown as columns."""
        table = table.reset_index() if any(table.index.names) else table
        rows = [list(map(str, table.columns)), *table.astype(object).map(_text).to_numpy()]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
        self._tables.append("\n".join([title, "", *lines, ""]))
        print(self._tables[-1], flush=True)
        self.stem.with_suffix(".md").write_text("\n".join(self._tables), encoding="utf-8")

    def finish(self, figure: Figure) -> None:
        """Write the figure. At the default size, fail unless the tables bear out the verdict."""
        figure.savefig(path := self.stem.with_suffix(".png"), dpi=100)
        plt.close(figure)
        print(f"Saved {path}")
        if self.size(False, True, False):
            self._conclude("\n".join(self._tables))

    @property
    def _running(self) -> dict[str, Any]:
        progress = sys.stderr.isatty()
        return {"folder": self.stem, "client": self.flags.scheduler, "progress": progress}

    def _published(self) -> str:
        return (self.flags.check / f"{self.stem.name}.md").read_text(encoding="utf-8")

    def _conclude(self, tables: str) -> None:
        if self._verdict is None:
            return
        conditions = self._verdict.checked(tables)
        result = {
            "verdict": self._verdict.line,
            "basis": self._verdict.basis,
            "conditions": conditions,
            "cpu_seconds": time.process_time(),
            "resumed": self._resumed,
        }
        self.stem.with_suffix(".json").write_text(json.dumps(result), encoding="utf-8")
        if broken := [statement for statement, holds in conditions.items() if not holds]:
            heading = f"{self.stem.name}: the numbers no longer bear out the verdict. Not true:"
            raise SystemExit("\n- ".join([heading, *broken]))
        print(f"Verdict: {self._verdict.line}", *conditions, sep="\n- ")


def spread(values: pd.Series, digits: int = 3) -> str:
    """The seeds' mean ± half their range, for `groupby(...).agg`. "never" if one has no figure."""
    if values.isna().any():
        return "never"
    return f"{values.mean():z,.{digits}f} ± {(values.max() - values.min()) / 2:,.{digits}f}"


def ranged(value: float, low: float, high: float) -> str:
    """A projection and its range."""
    return f"{_text(value)} ({_text(low)} to {_text(high)})"


def _flags(claim: str | None, checks: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=claim)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="seconds; too small for a verdict")
    size.add_argument("--full", action="store_true", help="for a GPU or a Dask cluster")
    if checks:
        text = "run nothing, and hold the verdict against the published numbers"
        size.add_argument("--check", nargs="?", const=PAGES, type=Path, metavar="PAGES", help=text)
    parser.add_argument("--seed", type=int, default=0, help="the first of the reported seeds")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    parser.add_argument("--scheduler", help="address of a Dask scheduler")
    parser.set_defaults(check=None)
    flags = parser.parse_args()
    if not 0 <= flags.seed <= TUNING_SEED - 5:
        parser.error(f"--seed must be from 0 to {TUNING_SEED - 5}; the tuner has the later ones")
    return flags


def _narrowed(axes: dict[str, Any], row: dict[Any, Any]) -> dict[str, Any]:
    """The axes with only the row's value on each. One that has no bearing on it is left out."""
    narrowed = {}
    for name, values in axes.items():
        if not isinstance(values, list | dict):
            narrowed[name] = values
        elif isinstance(values, dict):
            narrowed[name] = {row[name]: values[row[name]]}
        elif pd.notna(row[name]):
            narrowed[name] = [value for value in values if value == row[name]]
    return narrowed


def _setting(name: str, value: Any, at_edge: bool) -> str:
    text = f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
    return f"{text} (edge)" if at_edge else text


def _whole(table: pd.DataFrame) -> pd.DataFrame:
    for trace in table.attrs["tracebacks"].values():
        raise SystemExit(trace)
    if (table["status"] == "interrupted").any():  # by SIGTERM
        raise KeyboardInterrupt
    return table


def _text(value: Any) -> str:
    if isinstance(value, float) and not pd.isna(value):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return "" if value is None or isinstance(value, float) else str(value)
