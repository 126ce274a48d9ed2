"""SparseLoCo's loss and bytes against dense DiLoCo's. It rewrites its table in the manual."""

import statistics

import netsim as ns
from benchmarks.pages import DOCS, replace_section, table
from netsim.algorithms import diloco, sparse_loco
from netsim.runtime.algorithm import Algorithm
from netsim.tasks.code import library_source

SEEDS = (0, 1, 2)
EVERY = 30
DENSE_SETTINGS = ((0.7, 0.9), (1.0, 0.6), (0.4, 0.9))  # outer_lr and momentum; defaults first


def measure(algorithm: Algorithm, task: ns.Task, workers: int, steps: int) -> tuple[float, float]:
    """The mean final loss, and the bytes of a run."""
    cluster = ns.Cluster(workers * [ns.Node("RTX 4090", "home-cable")])
    runs = [
        ns.simulate(algorithm, task, cluster, steps=steps, eval_every=steps, seed=seed)
        for seed in SEEDS
    ]
    return statistics.mean(run.final_loss for run in runs), runs[0].bytes_sent


def row(name: str, task: ns.Task, workers: int, steps: int) -> list[object]:
    dense = [
        measure(diloco(every=EVERY, outer_lr=rate, momentum=momentum), task, workers, steps)
        for rate, momentum in DENSE_SETTINGS
    ]
    (default, dense_bytes), best = dense[0], min(loss for loss, _ in dense)
    loss, sent = measure(sparse_loco(every=EVERY, fraction=0.03), task, workers, steps)
    cells = [name, f"{steps:,}", workers, f"{default:.3f}", f"{best:.3f}", f"{loss:.3f}"]
    cells += [f"{loss / default - 1:+.1%}", f"{loss / best - 1:+.1%}", f"{sent / dense_bytes:.1%}"]
    print(*cells, flush=True)
    return cells


def main() -> None:
    small = ns.tasks.char_gpt(32, 1, batch_size=2, text=library_source(), test_samples=2048)
    cases = (("small", small, 3000), ("default", ns.tasks.char_gpt(), 300))
    rows = [row(name, task, workers, steps) for name, task, steps in cases for workers in (8, 4)]
    header = ["Model", "Steps", "Workers", "DiLoCo", "Its best", "SparseLoCo"]
    header += ["Against DiLoCo", "Against its best", "Share of its bytes"]
    replace_section(DOCS / "diloco.md", "sparse_loco", table(header, rows))


if __name__ == "__main__":
    main()
