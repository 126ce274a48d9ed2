"""Rewrites docs/reference.md from the signatures and docstrings: `python -m benchmarks.reference`.

Each entry of that page is a comment with a directive of mkdocstrings, and then a summary to read in
a checkout. This file is also a hook of mkdocs, which builds the site from the directives alone.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference.md"
ENTRY = re.compile(r"^<!--\n(?P<directives>::: .*?)\n-->\n.*?^<!-- end -->$", re.M | re.S)
DIRECTIVE = re.compile(r"^::: (\S+)(?:\s+options:\s+members: \[(.*)\])?", re.M)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """For mkdocs: the directives in the place of their summaries."""
    return ENTRY.sub(r"\g<directives>", markdown)


def rewritten(page: str) -> str:
    """The page with today's summaries."""

    def entry(match: re.Match[str]) -> str:
        lines = [
            line
            for path, only in DIRECTIVE.findall(match["directives"])
            for line in _summary(path, only.split(", ") if only else None)
        ]
        return "\n".join(["<!--", match["directives"], "-->", "", *lines, "", "<!-- end -->"])

    return ENTRY.sub(entry, page)


def _summary(path: str, only: list[str] | None) -> Iterator[str]:
    value = pkgutil.resolve_name(path)
    if not inspect.ismodule(value):
        yield from _described(path.rpartition(".")[2], value, only)
        return
    for name in only or value.__all__:
        prefix = path.removeprefix("netsim.")
        yield from _described(f"{prefix}.{name}", getattr(value, name))


def _described(name: str, value: Any, only: list[str] | None = None) -> Iterator[str]:
    if not callable(value):
        yield f"- `{name}`"
        return
    source = Path(inspect.getfile(inspect.unwrap(value))).resolve().relative_to(ROOT)
    attributes = _attributes(value)
    built_by_users = not only and not attributes and name != "Worker"
    arguments = f"`{_arguments(value)}`" if built_by_users else ""
    yield f"- [`{name}`](../{source.as_posix()}){arguments}: {_first_line(value)}"
    if inspect.isclass(value):
        yield from (f"  - `{each}`: {text}" for each, text in attributes.items())
        for member, definition in _members(value).items():
            if not only or member in only:
                arguments = _arguments(definition) if inspect.isfunction(definition) else ""
                yield f"  - `{member}{arguments}`: {_first_line(definition)}"


def _attributes(value: Any) -> dict[str, str]:
    """What its docstring lists as attributes, such as a Run's tables with their columns."""
    section = inspect.cleandoc(value.__doc__ or "").partition("\nAttributes:\n")[2]
    unwrapped = re.sub(r"\n {8}", " ", section.partition("\n\n")[0])
    return dict(re.findall(r"^ {4}(\w+): (.*)$", unwrapped, re.M))


def _members(kind: type) -> dict[str, Any]:
    """Its public methods and properties that have a docstring, the inherited ones first."""
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("netsim"):
            members |= {name: getattr(each, "__func__", each) for name, each in vars(base).items()}
    return {
        name: each
        for name, each in members.items()
        if inspect.isfunction(each) or isinstance(each, property | cached_property)
        if not name.startswith("_") and each.__doc__
    }


def _arguments(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def _first_line(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].replace("\n", " ")


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
