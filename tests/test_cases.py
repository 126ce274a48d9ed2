"""The case studies bear out their verdicts, and are published on their page."""

import runpy
import shutil
import sys

import pytest

from benchmarks import findings

PAGE = findings.DOCS / "case-studies.md"


def run(name, monkeypatch, *flags):
    script = findings.CASES / f"{name}.py"
    monkeypatch.syspath_prepend(findings.CASES)
    monkeypatch.setattr(sys, "argv", [str(script), *map(str, flags)])
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("name", findings.cases())
def test_the_published_numbers_bear_out_the_verdict(name, tmp_path, monkeypatch):
    with pytest.raises(SystemExit) as ended:
        run(name, monkeypatch, "--check", "--out", tmp_path)
    assert ended.value.code == 0
    assert findings.concluded(name, tmp_path)["verdict"] in PAGE.read_text(encoding="utf-8")


def test_other_numbers_fail_the_verdict(tmp_path, monkeypatch):
    changed = PAGE.read_text(encoding="utf-8").replace("| 242 ", "| 300 ")
    (tmp_path / PAGE.name).write_text(changed, encoding="utf-8")
    with pytest.raises(SystemExit, match="within 5%"):
        run("hivemind_run", monkeypatch, "--check", tmp_path / "findings", "--out", tmp_path)


@pytest.mark.parametrize("name", ["open_diloco", "hivemind_run"])
def test_a_case_runs_and_is_published(name, tmp_path, monkeypatch):
    run(name, monkeypatch, "--out", tmp_path)
    (tmp_path / "images").mkdir()
    page = shutil.copy(PAGE, tmp_path)
    findings.publish_case(name, tmp_path, tmp_path)
    with open(page, encoding="utf-8") as written:
        assert (tmp_path / f"{name}.md").read_text(encoding="utf-8").strip() in written.read()
    assert (tmp_path / "images" / f"{name}.png").is_file()
