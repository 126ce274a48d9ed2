import errno
import os
import signal
from pathlib import Path

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side, on tiny tensors


@pytest.fixture
def samples():
    """A folder of real measurement files. They are other people's, so the project holds none."""
    default = Path(__file__).resolve().parents[2] / "shared" / "samples"
    folder = Path(os.environ.get("NETSIM_SAMPLES", default))
    if not folder.is_dir():
        pytest.skip("no folder of real sample files; point NETSIM_SAMPLES at one")
    return folder


@pytest.fixture
def check_page(monkeypatch):
    """`check_page(path, *names)` opens a page that this test wrote in Chromium. See `browser`."""
    import browser

    with browser.checking(monkeypatch) as check:
        yield check


@pytest.fixture
def fill_disk(monkeypatch):
    """`fill_disk(ending)` makes every file fail to be written whose name ends so."""
    replace = os.replace

    def fill(ending):
        def refuse(draft, target):
            if str(target).endswith(ending):
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(draft, target)

        monkeypatch.setattr(os, "replace", refuse)

    return fill


@pytest.fixture
def made(monkeypatch):
    """The namespaces that this test makes. It skips where none can be made."""
    from netsim.emulation import namespaces

    try:
        namespaces.check_host()
        with namespaces.namespaces(["trial"]):
            pass
    except (OSError, RuntimeError) as error:
        pytest.skip(str(error))
    names, batch = [], namespaces.batch

    def noting(program, namespace, lines):
        names.extend(line.split()[-1] for line in lines if line.startswith("netns add"))
        batch(program, namespace, lines)

    monkeypatch.setattr(namespaces, "batch", noting)
    return names


@pytest.fixture(autouse=True)
def default_interrupts():
    """The course and the scenarios change this for their whole process.

    A shell starts a background job with SIGINT ignored, which would hide the tests' Ctrl-C.
    """
    import netsim as ns

    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    ns.raise_on_interrupt(False)
