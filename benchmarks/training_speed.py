"""Whole runs, each beside its yardstick in the same process. `benchmarks.performance` runs them."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch

import netsim as ns
from benchmarks import plain_torch
from benchmarks.network_speed import Result
from netsim import algorithms
from netsim.training.learner import choose_device
from netsim.units import format_bytes, format_time

DEVICE = os.environ.get("NETSIM_DEVICE", "cpu")
STEPS = 600
LARGE_STEPS = 25
FLOWER_SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "ERROR",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, it keeps Ray on loopback
    "RAY_enable_metrics_collection": "0",
    "OMP_NUM_THREADS": "1",
}


def local_sgd_against_limit() -> Result:
    return _against_limit(algorithms.local_sgd(), ns.tasks.char_gpt(), 8)


def ddp_against_limit() -> Result:
    return _against_limit(algorithms.ddp(), ns.tasks.char_gpt(), 8)


def many_workers_against_limit() -> Result:
    return _against_limit(algorithms.local_sgd(), ns.tasks.char_gpt(width=32, batch_size=2), 64)


def large_local_sgd_against_limit() -> Result:
    return _large_against_limit(algorithms.local_sgd(every=LARGE_STEPS))


def large_ddp_against_limit() -> Result:
    return _large_against_limit(algorithms.ddp())


def small_steps_against_limit() -> Result:
    task = ns.tasks.char_gpt(width=32, layers=1, batch_size=2)
    return _against_limit(algorithms.diloco(), task, 8, steps=3000)


def dropout_against_limit() -> Result:
    """A model as a user writes it: torch's encoder with its dropout, and no `static`."""
    task = ns.tasks.char_gpt(batch_size=4)
    model = partial(plain_torch.Encoder, **task.model.keywords)
    return _against_limit(algorithms.local_sgd(), task.replace(model=model), 8)


def tiny_cells_against_one() -> Result:
    return _cells_against_one(4, 1000, width=16, context=16)


def small_cells_against_one() -> Result:
    return _cells_against_one(8, 1000, width=32)


def local_sgd_against_flower() -> Result:
    """NETSIM_FLOWER_PYTHON may name another interpreter, which has torch and flwr[simulation]."""
    python = os.environ.get("NETSIM_FLOWER_PYTHON", sys.executable)
    found = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ['flwr', 'ray'])))"
    if subprocess.run([python, "-c", found]).returncode:
        sys.exit("flwr[simulation] is not installed")
    task, script = ns.tasks.char_gpt(), partial(_script, "local_sgd(every=25)", 8)
    before, memory = script()
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/task.pt"
        torch.save((task.model.keywords, task.batch_size, *task.train.tensors), file)
        call = f"from benchmarks.flower_clients import main; main({file!r}, 8, {STEPS}, 25)"
        tuned = os.environ | FLOWER_SETTINGS | {"FLWR_HOME": folder, "RAY_TMPDIR": folder}
        start = time.perf_counter()
        loss = float(subprocess.check_output([python, "-c", call], env=tuned).split()[-1])
        theirs = time.perf_counter() - start
    ours = (before + script()[0]) / 2
    return Result(theirs / ours, memory, f"{_beside(ours, theirs)}, whose loss ends at {loss:.2f}")


def local_sgd_against_processes() -> Result:
    return _against_processes("local_sgd(every=25)", 25)


def ddp_against_processes() -> Result:
    return _against_processes("ddp()", 1)


def retime_on_fifty_networks() -> Result:
    return _retiming(algorithms.diloco(), 50)


def retime_ddp() -> Result:
    return _retiming(algorithms.ddp(), 1)


def _against_limit(algorithm, task: ns.Task, workers: int, steps: int = STEPS) -> Result:
    model = task.model().to(choose_device(DEVICE))
    plain = partial(plain_torch.train, task, model, workers * task.batch_size)
    ours = partial(ns.simulate, algorithm, task, _lab(workers), eval_every=steps, device=DEVICE)
    plain(5), ours(steps=5)
    # Half of the limit's steps go before and half after, in case the machine's speed drifts.
    limit = _seconds(partial(plain, steps // 2))
    simulated = _seconds(partial(ours, steps=steps))
    limit += _seconds(partial(plain, steps // 2))
    return Result(simulated / limit, _peak(), _beside(simulated, limit))


def _large_against_limit(algorithm) -> Result:
    """The second of two rounds counts, with its evaluation: the first also fills the memory."""
    torch.optim.AdamW([torch.zeros(1)])  # it loads the rest of torch
    torch_itself, times = _peak(), []
    task = ns.tasks.char_gpt(width=384, layers=6, test_samples=64)
    ours = partial(ns.simulate, algorithm, task, _lab(8), eval_every=LARGE_STEPS, device=DEVICE)
    ours(steps=2 * LARGE_STEPS, callback=lambda _: times.append(time.perf_counter()))
    peak, state = _peak(), 8 * 4 * task.workload.parameter_bytes  # weights, gradients and moments
    model = task.model().to(choose_device(DEVICE))
    plain = partial(plain_torch.train, task, model, 8 * task.batch_size)
    plain(2)
    limit = _seconds(partial(plain, LARGE_STEPS))
    first, second = (later - earlier for earlier, later in pairwise(times))
    detail = (
        f"{_beside(second, limit)}, after a first round of {format_time(first)}; memory is torch's "
        f"{format_bytes(torch_itself)} and {(peak - torch_itself) / state:.2f} times the replicas' "
        f"{format_bytes(state)}"
    )
    return Result(second / limit, peak, detail)


def _cells_against_one(workers: int, steps: int, **sizes: int) -> Result:
    """DiLoCo at two rates and four seeds."""
    task = partial(ns.tasks.char_gpt, layers=1, batch_size=2, test_samples=64, **sizes)
    cells = partial(
        ns.sweep,
        algorithms.diloco(),
        lambda lr: task(lr=lr),
        _lab(workers),
        eval_every=steps,
        device="cpu",
        progress=False,
    )
    one = partial(cells, lr=[3e-3], seed=[0], steps=steps)
    one(steps=5)
    before = _seconds(one)
    eight = _seconds(partial(cells, lr=[1e-3, 3e-3], seed=range(4), steps=steps))
    alone = (before + _seconds(one)) / 2
    return Result(eight / alone, _peak(), _beside(eight, alone))


def _script(algorithm: str, workers: int) -> tuple[float, int]:
    """The seconds and the peak memory of a whole process."""
    script = (
        "import resource, netsim as ns; from netsim.algorithms import *;"
        f"lab = ns.Cluster({workers} * [ns.Node('A100', 'infiniband-hdr')]);"
        f"ns.simulate({algorithm}, ns.tasks.char_gpt(), lab, steps={STEPS}, eval_every={STEPS},"
        " device='cpu'); print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"
    )
    return _processes([["-c", script]], os.environ)


def _against_processes(algorithm: str, every: int, workers: int = 8) -> Result:
    before, memory = _script(algorithm, workers)
    threads = str(max(1, (os.cpu_count() or 1) // workers))
    tuned = os.environ | {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        common = [str(workers), str(STEPS), str(every), f"{folder}/store"]
        commands = [["-m", plain_torch.__name__, str(rank), *common] for rank in range(workers)]
        theirs, their_memory = _processes(commands, tuned)
    ours = (before + _script(algorithm, workers)[0]) / 2  # against drift, as above
    share = f"{memory / their_memory:.2f} of their {format_bytes(their_memory)}"
    return Result(theirs / ours, memory, f"{_beside(ours, theirs)}, in {share}")


def _processes(commands: list[list[str]], environment) -> tuple[float, int]:
    """The seconds until all have ended, and the sum of what they print."""
    start = time.perf_counter()
    started = [
        subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, env=environment)
        for command in commands
    ]
    total = sum(int(process.communicate()[0]) for process in started)
    return time.perf_counter() - start, total


def _retiming(algorithm, networks: int) -> Result:
    task, runs = ns.tasks.char_gpt(), []
    train = partial(ns.simulate, algorithm, task, _lab(8), device=DEVICE)
    train(steps=2)
    trained = _seconds(lambda: runs.append(train(steps=STEPS)))
    links = [ns.Link(f"{10 * 1.2**i} Mbit/s", latency="10 ms") for i in range(networks)]
    clusters = [ns.Cluster(8 * [ns.Node("RTX 4090", link)]) for link in links]
    retimed = _seconds(lambda: [runs[0].retime(cluster) for cluster in clusters])
    return Result(retimed / trained, _peak(), _beside(retimed, trained))


def _lab(nodes: int) -> ns.Cluster:
    return ns.Cluster(nodes * [ns.Node("A100", "infiniband-hdr")])


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _beside(ours: float, theirs: float) -> str:
    return f"{format_time(ours)} against {format_time(theirs)}"
