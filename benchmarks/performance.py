"""`make bench`: measures every row of docs/performance.md, each in a process of its own.

`python -m benchmarks.performance NAME ...` measures only the rows whose names contain these.
With NETSIM_DEVICE=cuda the rows that train do so on the GPU, and fill the page's GPU table.
"""

import importlib
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from typing import NamedTuple

from benchmarks import pages
from netsim.units import format_bytes

PAGE = pages.DOCS / "performance.md"
HEADER = ["Work", "Ratio", "Target", "Measured", "Peak memory", "Detail"]
GB = 1e9


class Row(NamedTuple):
    function: str  # in this package; it returns the ratio, the peak memory and a detail
    work: str
    ratio: str
    at_most: float | None = None
    at_least: float | None = None
    memory: float | None = None
    on_gpu: bool = False


LIMIT = "÷ one plain torch model on all their samples"
PROCESSES = "a process for each worker on gloo ÷ netsim, start-up included"
# fmt: off
ROWS = [
    Row("training_speed.local_sgd_against_limit", "Local SGD, 8 workers, 600 steps", LIMIT, 1.15, memory=GB, on_gpu=True),
    Row("training_speed.ddp_against_limit", "DDP, 8 workers, 600 steps", LIMIT, 1.15, memory=GB, on_gpu=True),
    Row("training_speed.many_workers_against_limit", "Local SGD, 64 workers, batch 2, width 32", LIMIT, 1.3, memory=GB, on_gpu=True),
    Row("training_speed.large_local_sgd_against_limit", "Local SGD, 8 workers, 10M parameters", LIMIT, 1.15, memory=2.1 * GB, on_gpu=True),
    Row("training_speed.large_ddp_against_limit", "DDP, 8 workers, 10M parameters", LIMIT, 1.15, memory=2.1 * GB, on_gpu=True),
    Row("training_speed.small_steps_against_limit", "DiLoCo, 8 workers, batch 2, width 32, 3,000 steps", LIMIT, 1.3, on_gpu=True),
    Row("training_speed.dropout_against_limit", "Local SGD on torch's encoder, with dropout", LIMIT, 1.3, on_gpu=True),
    Row("training_speed.tiny_cells_against_one", "Eight cells of a sweep, width 16, 4 workers", "÷ one of them", 4),
    Row("training_speed.small_cells_against_one", "The same at width 32, 8 workers", "÷ one of them", 4),
    Row("training_speed.local_sgd_against_flower", "Local SGD as a whole script, against Flower", "Flower's simulation engine ÷ netsim, start-up included", at_least=2.2),
    Row("training_speed.local_sgd_against_processes", "Local SGD as a whole script", PROCESSES, at_least=1.5),
    Row("training_speed.ddp_against_processes", "DDP as a whole script", PROCESSES, at_least=2.5),
    Row("training_speed.retime_ddp", "Retiming 600 steps of DDP", "÷ training them", 0.1),
    Row("training_speed.retime_on_fifty_networks", "Retiming DiLoCo on 50 networks", "÷ training it once", 1),
    Row("resuming.resume_diloco", "Resuming DiLoCo with top-k at step 1,900, 8 workers", "÷ training that far"),
    Row("resuming.resume_ddp", "Resuming DDP likewise", "÷ training that far"),
    Row("resuming.save_large_state", "Saving 8 DiLoCo workers of a larger model", "÷ the 5 min between two saves"),
    Row("algorithms.parameter_server_against_ddp", "Asynchronous parameter server", "÷ DDP", 2),
    Row("algorithms.bounded_staleness_against_ddp", "The same with bounded staleness", "÷ DDP", 2),
    Row("algorithms.large_batch_against_ddp", "Large batches among peers", "÷ DDP", 2),
    Row("algorithms.async_diloco_against_ddp", "Asynchronous DiLoCo", "÷ DDP", 2),
    Row("algorithms.fedbuff_against_ddp", "FedBuff", "÷ DDP", 2),
    Row("algorithms.thousand_clients", "1,000 federated clients, 10 a round", "memory ÷ 1 GB", 1),
    Row("split.pipeline_against_plain_torch", "A real pipeline of 4 stages", "÷ plain torch on the same micro-batches", 2),
    Row("launch.one_bucket", "A step of `launch(ddp())`, 2 workers on loopback", "÷ DistributedDataParallel", 1.25),
    Row("launch.two_buckets", "The same, at width 256", "÷ DistributedDataParallel", 1.25),
    Row("capture.ddp_against_torchrun", "`netsim capture` of a DDP script, 2 ranks, 200 steps", "÷ torchrun, start-up included", 1.5),
    Row("capture.fsdp_against_torchrun", "The same with FSDP2", "÷ torchrun, start-up included", 1.5),
    Row("capture.small_kernels_against_torchrun", "The same with DDP on 20 layers of width 64", "÷ torchrun, start-up included", 1.5),
    Row("split.three_kinds_on_512_gpus", "A step of Llama 70B split three ways, 512 GPUs", "÷ 64 GPUs", 10, memory=GB),
    Row("scaling.gossip_with_churn", "Gossip with churn, shapes only, 100,000 volunteers", "÷ 10,000", 12, memory=3 * GB),
    Row("scaling.diloco_with_churn", "DiLoCo over a tree with churn, 10,000 volunteers", "÷ 1,000", 15, memory=2 * GB),
    Row("scaling.every_algorithm", "The worst algorithm on shapes, 1,000 nodes, no shortcuts", "÷ 100 nodes", 13),
    Row("scaling.learning_at_home", "Learning@home, 200 volunteers", "÷ 20", 13),
    Row("scaling.all_pairs", "All-to-all and the butterfly, 100,000 unequal nodes", "÷ 10,000"),
    Row("scaling.all_to_all_log", "Calibrating from an all-to-all log of 16,384 ranks", "÷ 1,024 ranks"),
    Row("shortcuts.long_ddp", "DDP on shapes, 1B, 16 nodes, 300,000 steps", "÷ 200 steps", 3),
    Row("shortcuts.data_centre", "A step of Llama 405B on 16,384 GPUs", "÷ 1,024 GPUs", 3, memory=GB),
    Row("shortcuts.data_centre_against_torch", "The same, as a process's first run", "÷ importing torch", 5, memory=GB),
    Row("shortcuts.whole_405b", "15T tokens there", "÷ one step"),
    Row("shortcuts.fourteen_sites", "1T tokens of an 8B model, DiLoCo over FSDP on 14 sites", "÷ one round"),
    Row("network_speed.ring_against_simgrid", "Ring all-reduce, 1,024 unequal nodes", "SimGrid's C++ core ÷ netsim", at_least=30),
    Row("network_speed.all_to_all_against_simgrid", "All-to-all, 128 unequal nodes", "SimGrid's C++ core ÷ netsim", at_least=3),
    Row("network_speed.trace_scaling", "Simulating a day-long trace", "÷ a tenth of a day"),
    Row("readers.csv_trace_scaling", "Reading a day-long trace", "÷ a tenth of a day"),
    Row("readers.mahimahi_scaling", "Reading a day-long Mahimahi trace", "÷ a tenth of a day"),
    Row("plan.plan_against_torch", "`netsim plan` for a 1B model on 8 homes", "÷ importing torch", 4, memory=GB),
    Row("plan.fourteen_sites", "The same for 10B on 14 nodes of 8 H100s", "÷ importing torch", 8, memory=GB),
    Row("plan.volunteers", "The same for 8B on 200 mixed volunteers", "÷ importing torch", 8, memory=GB),
    Row("plan.data_centre", "The same for 405B on 2,048 H100s", "÷ importing torch", 8, memory=GB),
    Row("network_speed.calibration_against_torch", "Calibrating from an nccl-tests log", "÷ importing torch", 1),
    Row("readers.link_against_torch", "Calibrating from an hour of iperf3 and ping", "÷ importing torch", 1),
]
# fmt: on


def measured(row: Row) -> list[str]:
    """The row's cells. A process of its own gives it a peak memory of its own."""
    command = [sys.executable, "-m", "benchmarks.performance", "--one", row.function]
    done = subprocess.run(command, capture_output=True, text=True)
    bounds = [("≤", row.at_most), ("≥", row.at_least)]
    targets = [f"{sign} {bound:g}" for sign, bound in bounds if bound is not None]
    targets += [f"under {format_bytes(row.memory)}"] if row.memory else []
    cells = [row.work, row.ratio, ", ".join(targets) or "in proportion"]
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return [*cells, "not measured", "", ""]
    ratio, peak, detail = json.loads(done.stdout.splitlines()[-1])
    met = (row.at_least or 0) <= ratio <= (row.at_most or ratio) and peak <= (row.memory or peak)
    figure = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
    return [
        *cells,
        figure + ("" if met else ", **missed**"),
        format_bytes(peak) if peak else "",
        detail,
    ]


def main(names: list[str]) -> None:
    gpu = os.environ.get("NETSIM_DEVICE", "cpu") != "cpu"
    section, rows = "gpu" if gpu else "cpu", [row for row in ROWS if row.on_gpu or not gpu]
    before = PAGE.read_text(encoding="utf-8").split(f"<!-- begin {section} -->")[1].split("<!--")[0]
    lines = [line[2:-2].split(" | ") for line in before.splitlines() if line.startswith("| ")]
    cells = {line[0]: line for line in lines}
    machine = f"{os.cpu_count()} {platform.machine()} cores"
    if gpu:
        machine = importlib.import_module("torch").cuda.get_device_name()
    software = f"Python {platform.python_version()} and torch {version('torch')}"
    for row in rows:
        if not names or any(name in row.function for name in names):
            cells[row.work] = measured(row)
            print(" | ".join(cells[row.work]), flush=True)
            table = pages.table(HEADER, [cells[each.work] for each in rows if each.work in cells])
            pages.replace_section(PAGE, section, f"Measured on {machine}, {software}.\n\n{table}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        module, function = sys.argv[2].split(".")
        print(json.dumps(getattr(importlib.import_module(f"benchmarks.{module}"), function)()))
    else:
        main(sys.argv[1:])
