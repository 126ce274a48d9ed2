"""The main job: what syncing seldom costs a small model in loss, and gains a large one in time."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import netsim as ns
from netsim import checks, units
from netsim.algorithms import ddp, diloco
from netsim.demo import projection
from netsim.rundata.data import RunData
from netsim.rundata.files import atomically
from netsim.rundata.labels import labelled
from netsim.runtime.algorithm import Algorithm

WORKERS = 8
# Each with its learning rate: the best at the task's batch among six trials of `ns.tune` on seed
# 100, with lr (2.5e-3, 2.5e-2), batch_size [1, 2, 4], outer_lr (0.6, 1.6) and momentum (0.35, 0.9).
# The compressed one takes DiLoCo's.
METHODS = {
    "DDP": (ddp(), 0.00791),
    "DiLoCo": (diloco(every=15, outer_lr=0.98, momentum=0.561), 0.00791),
    "DiLoCo in 4 bits": (diloco(every=15, outer_lr=0.98, momentum=0.561, compress="fp4"), 0.00791),
}
LINKS = {
    "InfiniBand, 200 Gbit/s": "infiniband-hdr",
    "Fibre, 150 Mbit/s": "home-fibre",
    "Cable, 20 Mbit/s up": "home-cable",
}


class PlotsNotWritten(OSError):
    """The runs are whole, but some of their plots could not be saved."""

    def __init__(self, runs: dict[str, RunData], errors: list[str]) -> None:
        super().__init__("; ".join(errors))
        self.runs = runs


def demo(folder: str | os.PathLike[str] = "out", steps: int = 3000) -> dict[str, RunData]:
    """Train a small GPT in four ways, project a 1B model's days, and save plots in `folder`."""
    checks.whole(steps, "steps")
    out = Path(folder)
    out.mkdir(parents=True, exist_ok=True)
    task = ns.tasks.code_gpt()
    lab = ns.Cluster(WORKERS * [ns.Node("A100", "infiniband-hdr")])
    homes = ns.Cluster(WORKERS * [ns.Node("RTX 4090", "home-cable")])

    runs = {}
    for name, (algorithm, lr) in METHODS.items():
        run = _trained(algorithm, task.replace(lr=lr), lab, steps)
        runs[name, "InfiniBand"], runs[name, "home cable"] = run, run.retime(homes)
    # The same tokens in the same number of steps: all eight batches at once.
    alone = task.replace(batch_size=WORKERS * task.batch_size, lr=METHODS["DDP"][1])
    runs["one RTX 4090", "alone"] = _trained(ddp(), alone, ns.Cluster(homes.nodes[:1]), steps)

    trained = {name: runs[name, "InfiniBand"] for name in METHODS}
    errors = _saved(
        out,
        loss=lambda ax: _draw_losses(trained, ns.tasks.bigram_loss(task), ax),
        projection=lambda ax: projection.draw(_projected(), ax),
        throughput=_draw_throughput,
        timeline=_draw_timeline,
    )
    if errors:
        raise PlotsNotWritten(labelled(runs), errors)
    return labelled(runs)


def summary(runs: dict[str, RunData]) -> str:
    """The answer that the runs of `demo` and the projection give, as text."""
    shown = {name: (runs[f"{name}, InfiniBand"], lr) for name, (_, lr) in METHODS.items()}
    shown["one node"] = runs["one RTX 4090, alone"], METHODS["DDP"][1]
    losses = {name: float(run.losses["loss"].iloc[-1]) for name, (run, _) in shown.items()}
    trained = {
        name: {
            "loss": f"{losses[name]:.3f}",
            "above best": f"{losses[name] / min(losses.values()) - 1:.1%}",
            "sent": units.format_bytes(run.bytes_sent),
            "lr": lr,
            "algorithm": run.name,
        }
        for name, (run, lr) in shown.items()
    }
    projected = {
        (row.link, row.method): {
            "days": f"{row.days:,.1f}",
            "range": f"{row.low:,.1f} to {row.high:,.1f}",
            "speed-up": f"{row.speed_up:.2f}",
            "algorithm": row.algorithm,
        }
        for row in _projected().itertuples()
    }
    task, run = ns.tasks.code_gpt(), shown["DDP"][0]
    parts = [
        f"Trained: a GPT of {task.workload.parameters:,} parameters on {WORKERS} nodes, for "
        f"{run.steps:,} steps of {task.batch_size} sequences each.\nThe settings are from ns.tune. "
        f"A table of letter pairs has a loss of {ns.tasks.bigram_loss(task):.3f}.",
        pd.DataFrame.from_dict(trained, orient="index").to_string(),
        "Projected: the days that a 1B model on 8 RTX 4090s takes to the loss that DDP gets from "
        "20B tokens.\nTime is simulated. Loss is from published scaling laws, not the small model.",
        pd.DataFrame.from_dict(projected, orient="index").to_string(),
    ]
    return "\n\n".join(parts)


@cache
def _projected() -> pd.DataFrame:
    return projection.projection(LINKS)


def _trained(algorithm: Algorithm, task: ns.Task, cluster: ns.Cluster, steps: int) -> ns.Run:
    run = ns.simulate(algorithm, task, cluster, steps=steps, eval_every=150, progress=True)
    if run.status == "interrupted":  # part of a run can't be retimed or compared
        raise KeyboardInterrupt
    return run


def _draw_losses(runs: dict[str, ns.Run], bigrams: float, ax: Axes) -> None:
    named = {
        f"{name}: {units.format_bytes(run.bytes_sent)} sent": run for name, run in runs.items()
    }
    ns.plot.loss(named, x="tokens", title=f"A small GPT on {WORKERS} nodes", ax=ax)
    ax.axhline(bigrams, color="0.4", linestyle=":")
    ax.text(
        0.99, bigrams, "letter pairs", transform=ax.get_yaxis_transform(), ha="right", va="bottom"
    )


def _draw_throughput(ax: Axes) -> None:
    links = [ns.Link(f"{10**power} Mbit/s", latency="10 us") for power in range(6)]
    lines = {
        name: [projection.timed(algorithm, link, projection.BATCHES[0]) for link in links]
        for name, (algorithm, _) in METHODS.items()
    }
    ns.plot.throughput(lines, title=f"A 1B model on {WORKERS} RTX 4090s", ax=ax)


def _draw_timeline(ax: Axes) -> None:
    run = projection.timed(METHODS["DiLoCo in 4 bits"][0], "home-fibre", projection.BATCHES[0], 3)
    ns.plot.timeline(run, title="A 1B model on home fibre: DiLoCo in 4 bits", ax=ax)


def _saved(out: Path, **pictures: Callable[[Axes], object]) -> list[str]:
    """Gives what went wrong, for each picture that could not be written."""
    errors = []
    for name, draw in pictures.items():
        figure = Figure(figsize=(9, 4.5), layout="constrained")
        draw(figure.subplots())
        path = out / f"{name}.png"
        try:
            with atomically(path) as file:
                figure.savefig(file, format="png", dpi=120)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            errors.append(f"{path} was not written: {reason}")
    return errors
