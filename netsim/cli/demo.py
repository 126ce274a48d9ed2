"""`netsim demo`."""

from typing import Any

from netsim import checks
from netsim.cli.output import check_targets, print_runs, progress
from netsim.cli.parsing import Options, command


def add(commands: Any) -> None:
    summary = (
        "Train a small GPT with three kinds of sync, and project a 1B model's days on each link."
    )
    parser = command(commands, "demo", summary, "\n--steps 100 --out plots", execute)
    parser.add_argument("--out", default="out", metavar="FOLDER", help="for plots (default: out)")
    parser.add_argument("--steps", type=int, metavar="N", help="optimizer steps for each worker")


def execute(options: Options) -> None:
    budget = {} if options.steps is None else {"steps": checks.whole(options.steps, "--steps")}
    check_targets({}, folders={"--out": options.out})
    from netsim.demo import PlotsNotWritten, demo, summary

    def show(runs: Any) -> None:
        if options.json:
            print_runs(runs, as_json=True)
        else:
            print(summary(runs))

    try:
        runs = demo(options.out, **budget)
    except PlotsNotWritten as error:
        show(error.runs)
        raise
    progress(f"wrote the plots in {options.out}")
    show(runs)
