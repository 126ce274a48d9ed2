"""Every scenario runs at its quick size, and every published verdict follows from its numbers."""

import importlib
import math
import re
import runpy
import shutil
import sys
from concurrent.futures import Executor, Future

import matplotlib.pyplot as plt
import pytest

from benchmarks import findings

PAGES = findings.DOCS / "findings"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a scenario with these flags, and gives its exit code."""
    monkeypatch.syspath_prepend(findings.SCENARIOS)

    def run(name, *flags):
        path = str(findings.SCENARIOS / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path, "--out", str(tmp_path), *map(str, flags)])
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as end:
            return end.code
        return 0

    return run


@pytest.fixture
def docs(tmp_path):
    """A copy of the findings."""
    shutil.copytree(PAGES, tmp_path / "docs" / "findings")
    shutil.copy(findings.DOCS / "findings.md", tmp_path / "docs")
    return tmp_path / "docs"


def text(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", findings.names())
def test_scenario_prints_a_table_and_saves_a_figure(name, script, tmp_path, capsys):
    assert script(name, "--quick") == 0
    row = re.search(r"^\| -.*\n(\|.*\d.*)$", capsys.readouterr().out, re.M)
    assert row[1] in text(tmp_path / f"{name}.md")
    assert plt.imread(tmp_path / f"{name}.png")[..., :3].std() > 0.02


@pytest.mark.parametrize("name", findings.names())
def test_the_published_verdict_is_the_scripts_and_its_numbers_bear_it_out(
    name, script, tmp_path, docs
):
    assert script(name, "--check") == 0
    result = findings.concluded(name, tmp_path)
    assert len(result["conditions"]) >= 2
    findings.publish_verdict(name, result, docs)
    assert text(docs / "findings.md") == text(findings.DOCS / "findings.md")
    assert text(docs / "findings" / f"{name}.md") == text(PAGES / f"{name}.md")


def test_a_verdict_that_parts_from_its_numbers_fails(script, docs):
    page = docs / "findings" / "merge_once.md"
    swapped = {"one start": "several starts", "several starts": "one start"}
    altered = re.sub("|".join(swapped), lambda match: swapped[match[0]], text(page))
    page.write_text(altered, encoding="utf-8")
    assert "\n- the merge from several starts is worse" in script(
        "merge_once", "--check", page.parent
    )


CHEAP = '''"""Claim 2: a cheap one."""
import matplotlib.pyplot as plt
from common import Scenario
from verdicts import Verdict
verdict = Verdict("It is small.", "timed", lambda table: [("under 5", table["a", "x"] < 5)])
scenario = Scenario(__doc__, verdict)
table = scenario.sweep(lambda name: {{"x": {value}}}, name=["a"])
scenario.show("Timed: a table.", table[["name", "x", "how"]])
scenario.finish(plt.figure())
'''


class InTurn(Executor):
    """Runs a job in this thread, where pyplot and the signal handlers belong."""

    def __init__(self, jobs):
        pass

    def submit(self, job, *arguments):
        future = Future()
        try:
            future.set_result(job(*arguments))
        except RuntimeError as error:
            future.set_exception(error)
        return future


def test_make_findings_publishes_resumes_and_fails_with_a_verdict(
    script, docs, monkeypatch, capsys
):
    page = docs / "findings" / "two_gpus.md"
    monkeypatch.setattr(findings, "SCENARIOS", docs.parent)
    monkeypatch.setattr(findings, "CASES", docs.parent / "cases")
    monkeypatch.setattr(findings, "DOCS", docs)

    def run_here(name, out):
        if code := script(name, "--out", out):
            raise RuntimeError(code)
        return ""

    def make(value):
        source = CHEAP.format(value=value)
        (docs.parent / "two_gpus.py").write_text(source, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["findings"])
        findings.main()

    monkeypatch.setattr(findings, "run", run_here)
    monkeypatch.setattr(findings, "ThreadPoolExecutor", InTurn)
    make(4)
    assert "| a    | 4   | called |" in text(page) and "- under 5" in text(page)
    assert "two_gpus.md) | It is small. | timed |" in text(docs / "findings.md")
    make(4)
    assert "| a    | 4   | loaded |" in text(page)
    assert re.search(r"two_gpus: [\d,]+ CPU seconds, resumed", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="keep their old pages: two_gpus"):
        make(6)
    assert "| a    | 4   | loaded |" in text(page)


def test_cells_are_read_with_their_ranges(script):
    verdicts = importlib.import_module("verdicts")
    table = verdicts.Table(
        "| way | size | days |\n| --- | --- | --- |\n| a | 1 | 1,200 ± 50 |\n"
        "| a | 2 | 1.3e+03 (1,240 to 1,500) |\n| b | 1 | never |"
    )
    first, second, last = table.all("days")
    assert [(each, each.low, each.high) for each in (first, second)] == [
        (1200, 1150, 1250),
        (1300, 1240, 1500),
    ]
    assert table["b", "days"] == math.inf
    assert verdicts.below(second, last) and not verdicts.below(first, second)
    assert verdicts.Figure.read("30 (1.8 to inf)").high == math.inf
    with pytest.raises(KeyError, match="2 rows"):
        table["a", "days"]


def test_each_cell_is_tuned_alone_and_reported_on_other_seeds(script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--out", str(tmp_path)])
    scenario = importlib.import_module("common").Scenario(None, tuning_seeds=2)

    def train(ideal, lr, seed):  # the reported seeds would prefer the lowest rate
        return {"final_loss": lr if seed in (0, 1, 2) else abs(lr - ideal)}

    table = scenario.tuned(train, search={"lr": [1, 8, 32]}, trials=3, ideal=[8, 1000])
    assert table["seed"].tolist() == 2 * [0, 1, 2]
    assert table["final_loss"].tolist() == 3 * [8] + 3 * [32]
    assert table["settings"].tolist() == 3 * ["lr=8"] + 3 * ["lr=32 (edge)"]
