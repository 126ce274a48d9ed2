"""Where code and data come from: a library, netsim itself, or the user's own files."""

import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from netsim.rundata.provenance import versions

Stamps = dict[str, list[int] | None]  # by path: the size and the time of the last change

_PACKAGE = Path(__file__).resolve().parents[1]
_LISTENERS: ContextVar[Sequence[tuple[Stamps, set[str]]]] = ContextVar("listeners", default=())


@cache
def software() -> str:
    """A digest of netsim's source, and of the versions of Python and the libraries under it."""
    releases = {name: version.partition("+")[0] for name, version in versions().items()}
    digest = hashlib.sha256(repr(releases | {"python": sys.version_info[:2]}).encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        if not path.is_relative_to(_PACKAGE / "plot"):
            digest.update(path.relative_to(_PACKAGE).as_posix().encode())
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


def is_library(module: str | None) -> bool:
    """Whether a module is part of Python, of netsim or of an installed package."""
    top = (module or "__main__").partition(".")[0]
    if top == "__main__" or top not in sys.modules:
        return False
    home = vars(sys.modules[top])
    path = home.get("__file__") or next(iter(home.get("__path__", ())), None)
    return _installed(path) if path else top in sys.stdlib_module_names


def stamp(path: str) -> list[int] | None:
    """What changes when a file does; None if there is no such file."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            status = os.stat(path)
            return [status.st_size, status.st_mtime_ns]
    return None


@contextmanager
def files_read(earlier: Stamps | None = None) -> Iterator[Stamps]:
    """The user's files that this context has read so far and not written, and the `earlier`."""
    _listen()
    read: Stamps = {}
    written: set[str] = set()
    listeners = [*_LISTENERS.get(), (read, written)]
    for files, _ in listeners:
        files.update(earlier or {})
    with _heard_by(listeners):
        yield read


def unheard() -> AbstractContextManager[None]:
    """What is read in this context has no bearing on the results."""
    return _heard_by([])


@contextmanager
def _heard_by(listeners: list[tuple[Stamps, set[str]]]) -> Iterator[None]:
    before = _LISTENERS.set(listeners)
    try:
        yield
    finally:
        _LISTENERS.reset(before)


@cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not (listeners := _LISTENERS.get()):
        return
    if isinstance(arguments[0], int):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))
    data = not path.endswith((".py", ".pyc")) and not path.startswith(("/proc/", "/sys/"))
    data = data and not _installed(path)
    for read, written in listeners:
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(path)
            read.pop(path, None)
        elif data and path not in read and path not in written and (at := stamp(path)):
            read[path] = at


@cache
def _installed(path: str) -> bool:
    return os.path.realpath(path).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(_PACKAGE)]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
