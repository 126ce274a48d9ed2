"""The course runs, its checks give hints, and what it stores is fit to read."""

import importlib
import inspect
import json
import re
import runpy
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import Image

import netsim as ns
from netsim import algorithms

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "notebooks"
LESSONS = sorted(FOLDER.glob("*.ipynb"), key=lambda path: int(path.name.partition("-")[0]))
SOLUTIONS = [FOLDER / "solutions" / lesson.name for lesson in LESSONS]


def name(path):
    return path.relative_to(FOLDER).as_posix()


def cells(path, kind):
    every = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in every if cell["cell_type"] == kind]


def text(path, kind):
    return "\n".join("".join(cell["source"]) for cell in cells(path, kind))


def exercises_of(lesson):
    return re.findall(r"^\*\*(\d+\.\d)\*\*", text(lesson, "markdown"), re.MULTILINE)


@pytest.fixture(autouse=True)
def small_course(monkeypatch):
    monkeypatch.setenv("NETSIM_COURSE", "small")
    monkeypatch.syspath_prepend(FOLDER)


def execute(path, monkeypatch):
    """Runs the code cells in this process, which spares each notebook the import of torch."""
    monkeypatch.chdir(path.parent)
    namespace = {"__name__": "__main__"}
    for number, cell in enumerate(cells(path, "code"), 1):
        exec(compile("".join(cell["source"]), f"{name(path)}, cell {number}", "exec"), namespace)
        look_at_the_figures()


def look_at_the_figures():
    """A method has its one colour, and timelines that stand together have one clock."""
    colours = importlib.import_module("course").COLOURS
    for figure in map(plt.figure, plt.get_fignums()):
        assert len({ax.get_xlim() for ax in figure.axes if ax.get_ylabel() == "Worker"}) <= 1
        for line in (line for ax in figure.axes for line in ax.lines):
            method = line.get_label().partition(",")[0]
            if not method.startswith("_") and method not in ns.catalog.links():
                assert line.get_color() == colours[method]
    plt.close("all")


def test_the_lessons_are_numbered_and_listed():
    assert [int(lesson.name.partition("-")[0]) for lesson in LESSONS] == list(range(1, 12))
    readme = (FOLDER / "README.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| \[.*\]\((.*?)\)", readme, re.M) == [each.name for each in LESSONS]


@pytest.mark.parametrize("lesson", LESSONS, ids=name)
def test_a_lesson_runs_with_its_exercises_unanswered(lesson, monkeypatch, capsys):
    def both_ends(draw, **choices):  # a widget would swallow the errors of `draw`
        for end in (0, -1):
            draw(**{argument: values[end] for argument, values in choices.items()})

    monkeypatch.setattr("course.sliders", both_ends)
    execute(lesson, monkeypatch)
    unanswered = re.findall(r"Exercise (\S+) is not answered", capsys.readouterr().out)
    assert unanswered == exercises_of(lesson) != []


def other_forms(answer):
    """The same answer, as a student might also give it."""
    if isinstance(answer, bool):
        return [np.bool_(answer), torch.tensor(answer), int(answer), "yes" if answer else "no"]
    if isinstance(answer, int | float):
        exact = [float(answer), Fraction(answer), Decimal(answer), f" {answer:,} ", [answer]]
        return [*exact, np.float32(answer), np.array([answer]), torch.tensor(answer)]
    if hasattr(answer, "own_pace") and callable(answer):
        return [answer(), answer(every=7), answer.__wrapped__]
    if inspect.isclass(answer):
        return [answer()]
    if inspect.isfunction(answer):
        return [converting(answer, kind) for kind in (tuple, iter, np.array, torch.tensor)]
    return []


def converting(function, kind):
    def converted(*arguments):
        result = function(*arguments)
        if isinstance(result, float):
            return np.array(result) if kind in (tuple, iter) else kind(result)
        return kind(result) if isinstance(result, list) else result

    return converted


@pytest.mark.parametrize("lesson", LESSONS, ids=name)
def test_the_solutions_pass_every_check_in_any_form(lesson, monkeypatch, capsys):
    check, solved = importlib.import_module("exercises").check, {}
    monkeypatch.setattr("exercises.check", lambda each, *answers: solved.update({each: answers}))
    execute(FOLDER / "solutions" / lesson.name, monkeypatch)
    assert list(solved) == exercises_of(lesson)
    for exercise, answers in solved.items():
        for form in [answers, *zip(*map(other_forms, answers), strict=False)]:
            capsys.readouterr()
            check(exercise, *form)
            assert capsys.readouterr().out == f"Exercise {exercise} is correct.\n"


@pytest.mark.parametrize(
    "answers",
    [
        ("1.1", ("80 s", "400s")),
        ("2.2", "69 Gbit/s"),
        ("4.2", "4%"),
        ("4.2", "4.17 %"),
        (6.2, 0.9 * 3 / (1 - 0.9)),
    ],
)
def test_an_answer_may_have_its_unit_or_a_rounding_error(answers, capsys):
    importlib.import_module("exercises").check(*answers)
    assert "is correct" in capsys.readouterr().out


@ns.algorithm
async def never_syncs(worker, *, every=5):
    while worker.training:
        await worker.train(every)


@ns.algorithm
async def deadlocks(worker):
    await worker.recv(worker.rank ^ 1)


@ns.algorithm
async def returns_at_once(worker):
    pass


class Unchanged:
    def encode(self, tensor):
        return tensor

    def decode(self, payload, shape, dtype):
        return payload


# The slips that a student is likely to make.
WRONG = {
    "1.1": (10, 50),
    "1.2": (16,),
    "1.3": (lambda capacity, limits: [min(x, capacity / len(limits)) for x in limits],),
    "2.1": (lambda workers, size, rate, latency: 2 * (workers - 1) * size / workers * 8 / rate,),
    "2.2": (79,),
    "2.3": (lambda task: task,),
    "3.1": (lambda models: models[0],),
    "3.2": (lambda model: model,),
    "3.3": (0.15, False),
    "4.1": (173,),
    "4.2": (1 / 3,),
    "4.3": (0, 0),
    "5.1": (30, 10),
    "5.2": (lambda values, number: values,),
    "5.3": (15,),
    "6.1": (6,),
    "6.2": (36,),
    "6.3": (4,),
    "7.1": (4.8,),
    "7.2": (1200,),
    "7.3": (24.5,),
    "8.1": (never_syncs,),
    "8.2": (never_syncs,),
    "8.3": (2.4,),
    "9.1": (512,),
    "9.2": (lambda gradient, error: (gradient, error),),
    "9.3": (Unchanged,),
    "10.1": (5.35,),
    "10.2": (246,),
    "10.3": (algorithms.nest(algorithms.local_sgd(every=5), algorithms.ddp()),),
    "11.1": (150, 16),
    "11.2": (1.16,),
    "11.3": ("train.py",),
}


ODD_VALUES = [
    *(-1, 1e-300, 1e300, 10**400, float("nan"), float("inf"), 2j, "", "many", "3 parsecs", b"7"),
    *([], [[1, 2], [3]], (1, 2, 3), {"a": 1}, {0.5}, object(), np.zeros((2, 2)), torch.ones(5)),
]
ODD = [
    *ODD_VALUES,
    *(lambda *_, value=value: value for value in ODD_VALUES),
    *(lambda: 0, lambda *_: 1 / 0, lambda *_: torch.nn.ReLU(), lambda *_: torch.nn.Linear(1, 1)),
    *(int, torch.Tensor, algorithms.nest, deadlocks, returns_at_once()),
]


@pytest.mark.parametrize("exercise", [e for lesson in LESSONS for e in exercises_of(lesson)])
def test_a_wrong_or_odd_answer_gets_a_hint(exercise):
    exercises, wrong = importlib.import_module("exercises"), WRONG[exercise]
    miscounted = [(*wrong, 1), *([wrong[:1]] if len(wrong) > 1 else [])]
    last_is_odd = [(*wrong[:-1], odd) for odd in ODD]
    all_are_odd = [len(wrong) * (odd,) for odd in ODD if len(wrong) > 1]
    for answers in [wrong, *miscounted, *last_is_odd, *all_are_odd]:
        with pytest.raises(exercises.NotYet, match=r"\w+ \w+"):
            exercises.check(exercise, *answers)


@pytest.mark.parametrize("path", LESSONS + SOLUTIONS, ids=name)
def test_what_is_stored_is_one_clean_execution(path):
    code = cells(path, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert path in SOLUTIONS or any("image/png" in o.get("data", {}) for o in outputs)
    assert not re.search(
        r"site-packages|[\s\"'(]/(home|tmp|usr|work|Users)/", path.read_text("utf-8")
    )
    assert path.stat().st_size < 500_000


@pytest.mark.parametrize("path", [FOLDER / "README.md", *LESSONS, *SOLUTIONS], ids=name)
def test_every_link_is_to_a_file_that_jupyterlab_serves(path):
    """Anchors and folders are left out, since JupyterLab and code hosts treat them differently."""
    root = re.search(r"root_dir=(\S+)", (ROOT / "Makefile").read_text(encoding="utf-8"))[1]
    prose = path.read_text(encoding="utf-8") if path.suffix == ".md" else text(path, "markdown")
    for target in re.findall(r"\]\(([^)]+)\)", prose):
        file = (path.parent / target).resolve()
        assert file.is_file() and file.is_relative_to(ROOT / root), target


def stored(lesson, kind):
    outputs = [output for cell in cells(lesson, "code") for output in cell["outputs"]]
    return ["".join(each["data"][kind]) for each in outputs if kind in each.get("data", {})]


@pytest.mark.parametrize("lesson", LESSONS, ids=name)
def test_a_column_of_bare_numbers_has_its_unit_in_the_heading(lesson):
    for table in stored(lesson, "text/html"):
        heading, *rows = re.findall(r"<tr.*?</tr>", table, re.S)
        for row in rows:
            values = re.findall(r"<td>(.*?)</td>", row)
            names = re.findall(r"<th>(.*?)</th>", heading)
            for value, column in zip(reversed(values), reversed(names), strict=False):
                assert not re.fullmatch(r"[-\d.,]+", value) or re.search(r"\(.+\)", column), column


@pytest.mark.parametrize("lesson", [*LESSONS[1:7], LESSONS[8]], ids=name)
def test_the_source_that_a_lesson_shows_is_todays(lesson):
    sources = "".join(stored(lesson, "text/markdown"))
    shown = re.findall(r"^async def (\w+)", sources, re.MULTILINE)
    assert shown
    for algorithm in shown:
        assert inspect.getsource(getattr(algorithms, algorithm)) in sources, (
            "run notebooks/refresh.py"
        )


def test_a_slider_redraws_when_it_moves(monkeypatch):
    course, shown, drawn = importlib.import_module("course"), [], []
    monkeypatch.setattr(course, "display", shown.append)
    course.sliders(lambda rate: drawn.append(rate), rate=["1 Mbit/s", "1 Gbit/s"])
    shown[0].children[0].index = 1
    assert drawn[-1] == "1 Gbit/s"


def test_the_animation_shows_a_ring_all_reduce(tmp_path):
    ring = runpy.run_path(str(FOLDER / "ring.py"))
    states = list(ring["states"]())
    assert len(states) == 1 + 2 * (4 - 1)
    assert [pieces.count("abcd") for pieces in states[3]] == [1, 1, 1, 1]
    assert states[-1] == 4 * [4 * ["abcd"]]
    ring["animate"](tmp_path / "ring.gif", moves=1)
    with Image.open(tmp_path / "ring.gif") as image:
        assert image.n_frames == 2 + 2 * 6
