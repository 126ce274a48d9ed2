"""Run the scenarios at their default size, and write their numbers and verdicts into the manual.

python -m benchmarks.findings [--jobs 2] [names]

It fails if a script's numbers part from its verdict. It resumes from the cells in out/.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.pages import DOCS, replace_section

SCENARIOS = DOCS.parent / "scenarios"
CASES = SCENARIOS / "cases"


def names() -> list[str]:
    """The names of the scenarios that settle a claim, in the order of the claims."""
    scripts = {path.stem: path.read_text(encoding="utf-8") for path in SCENARIOS.glob("*.py")}
    claims = {name: re.match(r'"""Claim (\d+)', text) for name, text in scripts.items()}
    numbers = {name: int(claim[1]) for name, claim in claims.items() if claim}
    return sorted(numbers, key=numbers.__getitem__)


def cases() -> list[str]:
    """The names of the case studies."""
    scripts = {path.stem: path.read_text(encoding="utf-8") for path in CASES.glob("*.py")}
    return sorted(name for name, text in scripts.items() if text.startswith('"""Case study'))


def concluded(name: str, out: Path) -> dict[str, Any]:
    """The verdict that a scenario wrote in `out`, with its conditions and its cost."""
    return json.loads((out / f"{name}.json").read_text(encoding="utf-8"))


def publish(name: str, out: Path, docs: Path = DOCS) -> None:
    """Copy what a scenario wrote in `out` into its page."""
    page, result = docs / "findings" / f"{name}.md", concluded(name, out)
    replace_section(page, "numbers", (out / f"{name}.md").read_text(encoding="utf-8"))
    publish_verdict(name, result, docs)
    _shrink(out / f"{name}.png", page.with_suffix(".png"))


def publish_case(name: str, out: Path, docs: Path = DOCS) -> None:
    """Copy what a case study wrote in `out` into its section of their page."""
    page = docs / "case-studies.md"
    replace_section(page, f"{name} verdict", _verdict_text(concluded(name, out)))
    replace_section(page, f"{name} numbers", (out / f"{name}.md").read_text(encoding="utf-8"))
    _shrink(out / f"{name}.png", docs / "images" / f"{name}.png")


def _verdict_text(result: dict[str, Any]) -> str:
    statements = "".join(f"\n- {statement}" for statement in result["conditions"])
    return f"**{result['verdict']}**\n\nThe script checks that:\n{statements}"


def _shrink(source: Path, target: Path) -> None:
    """A palette keeps the figure small."""
    with Image.open(source) as image:
        small = image.convert("RGB").quantize(
            256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE
        )
    small.save(target, optimize=True)


def publish_verdict(name: str, result: dict[str, Any], docs: Path = DOCS) -> None:
    """Write the verdict on its own page, and in its row of the table of all."""
    replace_section(docs / "findings" / f"{name}.md", "verdict", _verdict_text(result))
    index, link = docs / "findings.md", f"](findings/{name}.md) |"
    head, found, rest = index.read_text(encoding="utf-8").partition(link)
    if not found:
        raise ValueError(f"{index} needs a row whose claim links to findings/{name}.md")
    _, _, tail = rest.partition("\n")
    row = f"{link} {result['verdict']} | {result['basis']} |\n"
    index.write_text(head + row + tail, encoding="utf-8")


def run(name: str, out: Path) -> str:
    """Run a scenario on one core. Gives what it printed."""
    environment = {"OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg"} | dict(os.environ)
    folder = CASES if name in cases() else SCENARIOS
    command = [sys.executable, str(folder / f"{name}.py"), "--out", str(out)]
    done = subprocess.run(command, check=True, env=environment, stdout=subprocess.PIPE, text=True)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="by default, all of them")
    parser.add_argument("--jobs", type=int, default=2, help="scenarios that run at once")
    options = parser.parse_args()
    known = names() + cases()
    chosen = options.names or known
    if unknown := set(chosen) - set(known):
        parser.error(f"no scenario {min(unknown)!r}; choose from {', '.join(known)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    out, failed, costs = DOCS.parent / "out", [], []
    pool = ThreadPoolExecutor(options.jobs)
    try:
        runs = {pool.submit(run, name, out): name for name in chosen}
        for done in as_completed(runs):  # only this thread writes the pages
            name = runs[done]
            if error := done.exception():
                print(getattr(error, "stdout", error), flush=True)
                failed.append(name)
                continue
            (publish_case if name in cases() else publish)(name, out, DOCS)
            result = concluded(name, out)
            remark = ", resumed" if result["resumed"] else ""
            costs.append(f"{name}: {result['cpu_seconds']:,.0f} CPU seconds{remark}")
            print(done.result(), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(*costs, sep="\n")
    if failed:
        sys.exit(f"these failed, and keep their old pages: {', '.join(failed)}")


if __name__ == "__main__":
    main()
